"""What a researcher does with the scripts: embeddings, going further, live curves, names, edits and her own split."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import parsed, refusal
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ssr2_vlc
from ssr2_vlc import data, losses, storage
from ssr2_vlc import eval as tables
from ssr2_vlc.baselines import simgcd
from ssr2_vlc.encoders.tower import Tail


@pytest.mark.parametrize(
    ("script", "flags", "modalities", "count"),
    [
        ("ssr2", "", {"image", "text"}, 48),
        ("ssr2", "--method simgcd", {"image"}, 48),
        ("vlc", "", {"image", "text"}, 48),
        ("vlc", "--method kmeans", {"image"}, 48),
        ("vlc", "--inductive", {"image", "text"}, 72),
    ],
)
def test_every_run_writes_the_embeddings_of_all_its_images(script, flags, modalities, count, shared_trainer):
    stored = np.load(shared_trainer(script, *flags.split(), small=True).folder / "embeddings.npz")
    assert set(stored) == {
        "format",
        "paths",
        "hashes",
        "clusters",
        "labelled",
        "outliers",
        "stand_ins",
        "labelled_hashes",
        *modalities,
    }
    assert len(set(stored["paths"])) == count
    for modality in modalities:
        np.testing.assert_allclose(np.linalg.norm(stored[modality], axis=1), np.ones(count), atol=1e-5)
    classes = np.array([path.split("/")[-2] for path in stored["paths"]])
    assert tables.consistency(stored["image"], classes, k=3) > 0.95  # so the rows are in the paths' order


@pytest.mark.parametrize(("script", "small"), [("ssr2", False), ("ssr2", True), ("vlc", False)])
def test_init_from_starts_where_the_other_run_ended(script, small, train):
    first = train(script, small=small)
    again = train(script, "--init-from", first.folder, "--epochs", 0, small=small)
    further = train.loop(script, "--init-from", first.folder, small=small)
    prefix = "model" if script == "ssr2" else "model.best"
    trained, started = (storage.section(finished.tensors, prefix) for finished in (first, again))
    assert all(torch.equal(started[name], x) for name, x in trained.items() if name != "teacher")
    assert again.predictions == first.predictions
    assert further.log[0]["loss"] != first.log[0]["loss"] and not further.same_weights(first)


def test_init_from_takes_only_what_fits(train, tmp_path, capsys):
    first = train("ssr2")
    fewer = train.loop("ssr2", "--init-from", first.folder, "--epochs", 0, "--num-classes", 5)
    assert "the classifiers start afresh" in capsys.readouterr().err
    assert torch.equal(*(x.tensors["model.tails.text.projection"] for x in (first, fewer)))
    vlc = train.loop("vlc", "--init-from", first.folder, "--epochs", 0)
    assert torch.equal(vlc.tensors["model.best.tails.image.projection"], first.tensors["model.tails.image.projection"])
    assert "trained on other weights" in refusal(train, "ssr2", "--init-from", first.folder, small=True)
    assert "give --train-blocks 1" in refusal(train, "ssr2", "--init-from", first.folder, "--train-blocks", 2)
    assert "not a finished run" in refusal(train, "ssr2", "--init-from", tmp_path)


@pytest.mark.parametrize(
    ("script", "flags"), [("ssr2", []), ("ssr2", ["--method", "simgcd"]), ("vlc", []), ("vlc", ["--preset", "clip"])]
)
def test_two_blocks_are_trained_and_restored(script, flags, train):
    before, after = (train(script, "--train-blocks", 2, *flags, "--epochs", epochs) for epochs in (0, 1))
    moved = [
        name for name, x in after.tensors.items() if "tails.image" in name and not torch.equal(x, before.tensors.get(name, x))
    ]
    assert any("lower.0.fc1" in name for name in moved) and any("block.fc1" in name for name in moved)
    stored = np.load(after.folder / "embeddings.npz")
    for modality, z in ssr2_vlc.load(after.folder, cache_dir=train.cache).embed(stored["paths"].tolist()).items():
        np.testing.assert_allclose(z, stored[modality], atol=1e-3)


def test_more_blocks_than_the_tower_has_are_refused(train):
    assert "give at most 2" in refusal(train, "ssr2", "--train-blocks", 3)


@pytest.mark.parametrize(("method", "small"), [("ssr2", False), ("ssr2", True), ("vlc", False), ("cms", False), ("selex", True)])
def test_a_loaded_run_embeds_and_predicts_paths_and_pil_images(method, small, train):
    finished = train("vlc" if method == "vlc" else "ssr2", "--method", method, small=small)
    run, paths = ssr2_vlc.load(finished.folder, cache_dir=train.cache), [row["path"] for row in finished.predictions]
    assert isinstance(run.tails["image"], torch.nn.Module) and not run.training
    for photos in (paths, map(Path, paths), [Image.open(path) for path in paths]):
        assert [row["name"] for row in run.predict(photos)] == [row["name"] for row in finished.predictions]
    before = run.embed(paths[0])["image"]
    torch.testing.assert_close(run.embed(Image.open(paths[0]))["image"], before)
    with torch.no_grad():
        run.tails["image"].projection.neg_()
    assert not torch.allclose(run.embed(paths[0])["image"], before, atol=0.01)


@pytest.mark.parametrize("script", ["ssr2", "vlc"])
def test_a_collapsed_run_says_so(script, train, capsys, monkeypatch):
    train(script, small=True)
    assert "has collapsed" not in capsys.readouterr().out
    forward = Tail.forward
    monkeypatch.setattr(Tail, "forward", lambda *inputs: 0 * forward(*inputs) + 1)
    result = train(script, "--method", "simgcd" if script == "ssr2" else "gcd").results
    said = capsys.readouterr().out
    assert "training has collapsed" in said and "are in 1 of those 6 clusters" in said and result["clusters_in_use"] == 1


def board(folder):
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    return {tag: {event.step: event.value for event in events.Scalars(tag)} for tag in events.Tags()["scalars"]}


@pytest.mark.parametrize(("script", "term"), [("ssr2", "image_expansion"), ("vlc", "cross")])
def test_tensorboard_shows_each_step_s_terms_and_each_epoch_s_scores(script, term, train):
    finished = train(script, "--tensorboard", "--curves")
    curves = board(finished.folder)
    assert list(curves[f"loss/{term}"]) == [1, 2, 3, 4]
    assert (curves[f"loss/{term}"][3] + curves[f"loss/{term}"][4]) / 2 == pytest.approx(finished.log[1][term], rel=1e-5)
    for name in ("all", "old", "new"):
        assert curves[f"score/{name}"] == pytest.approx({point["epoch"]: point[name] for point in finished.results["curves"]})
    assert finished.same_weights(train.loop(script)) and "tensorboard" not in finished.results["settings"]


def test_tensorboard_shows_no_score_unasked_and_says_how_to_get_it(train, monkeypatch):
    assert not [tag for tag in board(train("ssr2", "--tensorboard").folder) if tag.startswith("score")]
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert "pip install tensorboard" in refusal(train, "ssr2", "--tensorboard")


def test_a_name_labels_the_folder_and_the_row(train, capsys):
    assert parsed("ssr2", ["--dataset", "cub", "--name", "mine"]).out == os.path.abspath("runs/mine-cub-seed0")
    folder = train("ssr2", "--name", "my loss").folder
    capsys.readouterr()
    tables.main([str(folder), "--format", "csv"])
    assert capsys.readouterr().out.splitlines()[1].startswith("my loss,")


def test_her_own_split(train, colours, tmp_path):
    (tmp_path / "old.txt").write_bytes("\ufeffClass4 \r\n\r\nclass1\r\n".encode())
    own = ["--dataset", "folder", "--data-root", colours, "--old-classes", tmp_path / "old.txt", "--labelled-share", 0.25]
    first, other_seed, other_split = (
        train("ssr2", *flags, data=own, small=True) for flags in ([], ["--seed", 1], ["--split-seed", 1])
    )
    assert first.results["names"][:2] == ["class1", "class4"]
    assert (first.results["n_old"], first.results["n_labelled"], first.results["k"]) == (2, 4, 6)
    loose = [{row["path"] for row in finished.predictions} for finished in (first, other_seed, other_split)]
    assert loose[0] == loose[1] != loose[2]
    assert {path.split("/")[-2] for path in set(data.list_images(colours / "train")) - loose[0]} <= {"class1", "class4"}

    assert "larger --labelled-share" in refusal(train, "ssr2", "--labelled-share", 0.01, data=own)
    (tmp_path / "old.txt").write_text("clas1")
    assert "'clas1' does not name one class" in refusal(train, "ssr2", data=own)


@pytest.mark.parametrize(
    ("script", "context", "flag"),
    [
        ("vlc", "", "--eps 0.1"),
        ("vlc", "", "--representation contrastive"),
        ("vlc", "--method gcd", "--eps 0.1"),
        ("vlc", "--method gcd", "--cross-loss clip"),
        ("vlc", "--method gcd --representation ssr2", "--supervised-weight 0.9"),
        ("vlc", "--method ward", "--lr 1"),
        ("vlc", "--image-branch none", "--residual on"),
        ("ssr2", "", "--nu 2"),
        ("ssr2", "", "--no-text-swap"),
        ("vlc", "", "--knn 3"),
        ("vlc", "--method cms", "--nu 2"),
        ("ssr2", "", "--k-rule accuracy"),
        ("ssr2", "--method textgcd", "--eps 0.1"),
        ("ssr2", "--method simgcd", "--num-tags 2"),
    ],
)
def test_a_flag_that_changes_nothing_warns(script, context, flag, shared_trainer, capsys):
    warning = f"warning: {flag.split()[0].replace('--no-', '--')} has no effect"
    without = shared_trainer.loop(script, "--epochs", 1, *context.split())
    assert warning not in capsys.readouterr().err
    assert shared_trainer.loop(script, "--epochs", 1, *context.split(), *flag.split()).same_weights(without)
    assert warning in capsys.readouterr().err


def test_the_supervised_weight_reaches_simgcd_s_contrastive_term():
    z, labels = torch.nn.functional.normalize(torch.randn(8, 4), dim=1), torch.tensor([0, 0, 1, -1] * 2)
    chosen = parsed("ssr2", ["--dataset", "cub", "--method", "simgcd", "--supervised-weight", "0"])
    terms = simgcd.loss_terms(chosen, 0, z, z, labels)
    assert terms["image_contrastive"] == losses.info_nce(z)


def test_inductive_curves_follow_the_pool(train):
    result = train("vlc", "--inductive", "--curves", "--known-classes", 6, small=True).results
    assert [point["epoch"] for point in result["curves"]] == [1, 2] and result["curves"][-1]["all"] >= 95


def test_both_rules_for_k_are_reported_and_either_can_be_chosen(train):
    ours, papers = (
        train("vlc", "--num-classes", "auto", "--k-rule", rule, small=True).results for rule in ("silhouette", "accuracy")
    )
    assert ours["k_by_rule"] == papers["k_by_rule"]
    for result, rule in [(ours, "silhouette"), (papers, "accuracy")]:
        assert (result["k"], result["all"]) == (result["k_by_rule"][rule]["k"], result["k_by_rule"][rule]["all"])
    assert papers["k"] < ours["k"] == 6


def test_a_residual_start_is_the_frozen_embedding(train):
    def embeddings(*flags):
        return np.load(train("vlc", "--epochs", 0, *flags).folder / "embeddings.npz")["image"]

    frozen = embeddings("--method", "kmeans")
    np.testing.assert_allclose(embeddings(), frozen, atol=1e-5)
    assert not np.allclose(embeddings("--residual", "off"), frozen, atol=0.1)
