"""Names, curves and scores."""

import pytest
import torch
from helpers import blobs
from sklearn.neighbors import kneighbors_graph

from ssr2_vlc import experiment
from ssr2_vlc.features.retrieval import Vocabulary
from ssr2_vlc.outputs import scoring, writing
from ssr2_vlc.outputs.naming import name_classes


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
        outcome.clusters[run.pool.labels >= 0] = 5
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
    assert writing.shell_line(program, ["--previous", "C:\\a&b c"], windows) == expected
