"""Which epoch is kept."""

from unittest import mock

import numpy as np
import pytest
import torch
from helpers import paint_classes, refusal
from pretend import pretend

import train_vlc
from ssr2_vlc import cluster, training
from ssr2_vlc.run.experiment import Run


@pytest.mark.parametrize(
    ("scores", "holds_out", "kept"),
    [([90, 91], False, 0), ([90, 91, 93, 93], False, 2), ([90, 91, 93, 93], True, 3), ([90, 95, 80], False, 1)],
)
def test_the_first_best_epoch_is_kept_if_it_beats_the_frozen_one_by_a_standard_error(scores, holds_out, kept):
    log = [{"epoch": epoch, "validation": score, "standard_error": 2} for epoch, score in enumerate(scores)]
    assert train_vlc.best_epoch(train_vlc.Settings(), log, holds_out)["epoch"] == kept


def test_gcd_trains_on_every_label_and_builds_no_tree_before_its_end(train, tmp_path):
    paint_classes(tmp_path / "data/train", 6, 20)
    with (
        mock.patch.object(training, "draw_epoch", wraps=training.draw_epoch) as drawing,
        mock.patch.object(cluster, "WardTree", wraps=cluster.WardTree) as tree,
    ):
        result = train("vlc", "--method", "gcd", "--retriever", "", "--data-root", tmp_path / "data", "--epochs", 3).results
    assert (drawing.call_args.args[1] >= 0).sum() == result["n_labelled"] == 30
    assert tree.call_count == len(result["k_by_rule"]) == 2


@pytest.mark.parametrize("stopped", [False, True])
def test_on_a_gpu_a_tree_is_built_in_another_process_during_the_next_epoch_with_the_same_result(stopped, train, tmp_path):
    flags = "--epochs", 4, "--lr", 0.01, "--encoder-lr", 0.01, "--views", 1, "--curves"
    on_cpu, logs, checkpoint = train("vlc", *flags), [], Run.checkpoint

    def noting(run, epochs):
        checkpoint(run, epochs)
        logs.append(["k" in record for record in run.folder.log])
        if stopped and len(logs) == 2:
            raise SystemExit("stopped")

    with pretend(), mock.patch.object(Run, "checkpoint", noting), mock.patch("ssr2_vlc.run.experiment.SLOW_CHECKPOINT", 1000):
        if stopped:
            refusal(train, "vlc", *flags, "--device", "cuda", out=tmp_path / "gpu")
        with mock.patch.object(cluster, "WardTree", wraps=cluster.WardTree) as tree:
            on_gpu = train("vlc", *flags, "--device", "cuda", out=tmp_path / "gpu")
    assert logs == [[False], [True, False], [True, True, False], [True] * 4] and tree.call_count == 2  # the pool's, at the end
    for ours, expected in zip(on_gpu.log, on_cpu.log, strict=True):
        assert ours | {"seconds": 0} == pytest.approx(expected | {"seconds": 0}, rel=1e-3)
    assert on_gpu.results["best_epoch"] == on_cpu.results["best_epoch"]
    assert [point["epoch"] for point in on_gpu.results["curves"]] == [1, 2, 3, 4]


def test_the_result_comes_from_the_kept_epoch_s_weights(train, monkeypatch):
    def validating(*scores):
        left = iter([*scores, 0])
        monkeypatch.setattr(train_vlc, "validation_figures", lambda *_: {"k": 6, "validation": next(left), "standard_error": 0})

    flags = "--lr", 0.01, "--encoder-lr", 0.01
    validating(50)
    after_one = train("vlc", *flags, "--epochs", 1)
    validating(50, 40)
    after_two = train("vlc", *flags)
    assert after_two.results["best_epoch"] == 1
    np.testing.assert_array_equal(*(np.load(run.folder / "embeddings.npz")["image"] for run in (after_one, after_two)))
    assert not torch.equal(*(after_two.tensors[f"model.{which}.image.attention.q.weight"] for which in ("now", "best")))


@pytest.mark.parametrize(("rule", "expected"), [("silhouette", 7), ("accuracy", 4)])
def test_k_is_the_median_of_the_best_epochs_or_by_the_paper_s_rule_the_best_s_own(rule, expected, train, tmp_path, monkeypatch):
    paint_classes(tmp_path / "data/train", 6, 8)
    epochs = iter([(3, 50), (7, 89), (4, 90), (9, 88), (3, 87)])

    def validating(*_):
        k, score = next(epochs)
        return {"k": k, "validation": score, "standard_error": 2}

    monkeypatch.setattr(train_vlc, "validation_figures", validating)
    results = train("vlc", "--epochs", 5, "--k-rule", rule, "--num-classes", "auto", "--data-root", tmp_path / "data").results
    assert results["k"] == results["k_by_rule"][rule]["k"] == expected


@pytest.mark.parametrize("has_test_split", [False, True])
def test_no_label_that_was_trained_on_validates_and_all_labels_give_the_result(has_test_split, train, tmp_path):
    paint_classes(tmp_path / "data/train", 6, 20)
    if has_test_split:
        paint_classes(tmp_path / "data/test", 6, 4, seed=1)
    with (
        mock.patch.object(training, "draw_epoch", wraps=training.draw_epoch) as drawing,
        mock.patch.object(train_vlc, "validation_figures", wraps=train_vlc.validation_figures) as validating,
        mock.patch.object(cluster, "known_first", wraps=cluster.known_first) as numbering,
    ):
        train("vlc", "--data-root", tmp_path / "data", "--epochs", 1)
    trained_on, held, at_the_end = drawing.call_args.args[1] >= 0, validating.call_args.args[2], numbering.call_args.args[1] >= 0
    assert at_the_end.sum() == 30
    if has_test_split:
        assert not held.any() and torch.equal(trained_on, at_the_end)
    else:
        assert 4 <= held.sum() <= 8 and torch.equal(trained_on, at_the_end & ~held)


def test_with_two_labels_a_class_the_run_says_that_none_is_held_out_and_keeps_the_first_best_epoch(train, tmp_path, capsys):
    paint_classes(tmp_path / "sorted", 3, 2)
    paint_classes(tmp_path / "inbox", 6, 8, seed=1)
    photos = "--labelled", tmp_path / "sorted", "--unlabelled", tmp_path / "inbox"
    finished = train("vlc", "--recipe", "paper", "--epochs", 3, data=photos, small=True)
    assert {record["validation"] for record in finished.log} == {100} and finished.results["best_epoch"] == 1
    assert "the labels that training sees" in capsys.readouterr().err
