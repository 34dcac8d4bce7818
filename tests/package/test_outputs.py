"""Names, curves and scores."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import blobs, unit
from scipy.linalg import svdvals
from scipy.stats import entropy
from sklearn.neighbors import kneighbors_graph

from ssr2_vlc.eval import cluster_accuracy
from ssr2_vlc.features.retrieval import Vocabulary
from ssr2_vlc.inputs.datasets import Sets
from ssr2_vlc.photos import rounds
from ssr2_vlc.run import baseline, experiment, scoring
from ssr2_vlc.run.naming import name_classes


def test_names_are_matched_one_to_one_and_never_a_known_class_s():
    queries, clusters = torch.tensor([[1.0, 0, 0], [1, 0.9, 0.8], [1, 0.9, 0.1]]), torch.arange(3)
    vocabulary = Vocabulary(["Sweet pea", "a photo of a rose", "tulip"], torch.eye(3), queries)
    names, words = name_classes(vocabulary, clusters, 4, ["004_sweet_pea"])
    assert names == ["004_sweet_pea", "tulip", "rose", "cluster 3"] and words == [[], ["rose", "tulip"], ["rose", "tulip"], []]
    only_known = Vocabulary(["rose"], torch.eye(3)[:1], queries)
    assert name_classes(only_known, clusters, 3, ["Rose"])[0] == ["Rose", "cluster 1", "cluster 2"]


def test_sampled_curves_seek_neighbours_among_all_images(train, monkeypatch):
    monkeypatch.setattr(scoring, "FOLLOWED", 12)
    monkeypatch.setattr(scoring, "MEASURED", 12)
    result = train("ssr2", "--curves", small=True).results
    assert result["n_measured"] == 12 and result["curves"][-1]["rho_image"] == result["measures"]["image"]["rho"] > 0.4


def test_an_image_is_not_its_own_neighbour_among_identical_ones():
    x = blobs(5, 20, 0, spread=0.3)[0]
    expected = kneighbors_graph(x, 10, metric="cosine").tolil().rows
    assert scoring.neighbours(x, 10).sort().values.tolist() == expected.tolist()
    for row, found in enumerate(scoring.neighbours(x[:2].repeat(15, 1), 10).tolist()):
        assert row not in found and len(set(found)) == 10 and {other % 2 for other in found} == {row % 2}


def test_predictions_on_labelled_images_are_not_scored(train, monkeypatch):
    honest, finish = train("ssr2", small=True).results, experiment.Run.finish

    def spoil(run, outcome):
        outcome.answers.clusters[run.pool.labels >= 0] = 5
        finish(run, outcome)

    monkeypatch.setattr(experiment.Run, "finish", spoil)
    assert train("ssr2", small=True).results["all"] == honest["all"]


@pytest.mark.parametrize(
    ("windows", "program", "expected"),
    [
        (False, "/my env/python", "'/my env/python' --previous 'C:\\a&b c'"),
        (True, "C:\\Program Files\\Python\\python.exe", 'C:\\"Program Files"\\Python\\python.exe --previous "C:\\a&b c"'),
    ],
)
def test_a_command_is_quoted_for_its_system_s_shells(windows, program, expected):
    assert rounds.shell_line(program, ["--previous", "C:\\a&b c"], windows) == expected


def test_old_and_new_classes_have_their_effective_ranks_in_the_measures_and_the_curves(train):
    finished = train("ssr2", "--curves")
    stored, result = np.load(finished.folder / "embeddings.npz"), finished.results
    classes = np.array([int(path.split("/")[-2][-1]) for path in stored["paths"]])
    for modality, (name, members) in itertools.product(("image", "text"), [("rank_old", (0, 1, 2)), ("rank_new", (3, 4, 5))]):
        ranks = [np.exp(entropy(svdvals(stored[modality][(classes == c) & ~stored["labelled"]]))) for c in members]
        assert result["measures"][modality][name] == pytest.approx(np.mean(ranks), rel=1e-4)
        assert result["curves"][-1][f"{name}_{modality}"] == pytest.approx(np.mean(ranks), rel=1e-2)
        assert result["curves"][0][f"{name}_{modality}"] == pytest.approx(
            result["measures"][f"frozen_{modality}"][name], rel=1e-2
        )


def test_the_baseline_of_a_method_with_text_uses_the_text():
    text, truth, labels = blobs(8, 10, 4)
    z = {"image": unit(80, 32, seed=9).float(), "text": F.normalize(text + 3, dim=1)}  # the text's mean dwarfs its classes
    found = baseline.frozen_clusters(Sets(z, z, z), None, labels, 8, 0)
    with_text, without = (cluster_accuracy(truth, found[key], truth < 4)[0] for key in ("baseline", "image_baseline"))
    assert with_text == 100 and without < 60


@pytest.mark.parametrize(
    ("script", "flags", "rows"),
    [
        (
            "ssr2",
            "--start clusters",
            ["its start, untrained", "frozen k-means, with text", "frozen k-means, image", "frozen k-means, retriever"],
        ),
        ("vlc", "", ["frozen k-means, with text", "frozen k-means, image"]),
        ("vlc", "--method gcd", ["frozen k-means, image"]),
    ],
)
def test_a_run_prints_what_needed_no_training(script, flags, rows, train, capsys):
    page = (train(script, *flags.split()).folder / "report.html").read_text(encoding="utf-8")
    printed = [line[:26].strip() for line in capsys.readouterr().out.splitlines() if "untrained" in line or "frozen" in line]
    assert printed == rows and all(row in page for row in rows)
