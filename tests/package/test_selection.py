"""Which epoch is kept."""

from unittest import mock

import numpy as np
import pytest
import torch
from helpers import paint_classes

import train_vlc
from ssr2_vlc import cluster, training
from ssr2_vlc.run import selection


@pytest.mark.parametrize(
    ("scores", "holds_out", "kept"),
    [([90, 91], False, 0), ([90, 91, 93, 93], False, 2), ([90, 91, 93, 93], True, 3), ([90, 95, 80], False, 1)],
)
def test_the_first_best_epoch_is_kept_if_it_beats_the_frozen_one_by_a_standard_error(scores, holds_out, kept):
    log = [{"epoch": epoch, "validation": score, "standard_error": 2} for epoch, score in enumerate(scores)]
    assert train_vlc.best_epoch(train_vlc.Settings(), log, holds_out)["epoch"] == kept


def test_gcd_keeps_its_last_epoch(train, monkeypatch):
    scores = iter([95, 80, 0])
    monkeypatch.setattr(selection, "validate", lambda *_: {"k": 6, "validation": next(scores), "standard_error": 0})
    assert train("vlc", "--method", "gcd", "--retriever", "").results["best_epoch"] == 2


def test_the_result_comes_from_the_kept_epoch_s_weights(train, monkeypatch):
    def validating(*scores):
        left = iter([*scores, 0])
        monkeypatch.setattr(selection, "validate", lambda *_: {"k": 6, "validation": next(left), "standard_error": 0})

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

    monkeypatch.setattr(selection, "validate", validating)
    results = train("vlc", "--epochs", 5, "--k-rule", rule, "--num-classes", "auto", "--data-root", tmp_path / "data").results
    assert results["k"] == results["k_by_rule"][rule]["k"] == expected


@pytest.mark.parametrize("has_test_split", [False, True])
def test_no_label_that_was_trained_on_validates_and_all_labels_give_the_result(has_test_split, train, tmp_path):
    paint_classes(tmp_path / "data/train", 6, 20)
    if has_test_split:
        paint_classes(tmp_path / "data/test", 6, 4, seed=1)
    with (
        mock.patch.object(training, "draw_epoch", wraps=training.draw_epoch) as drawing,
        mock.patch.object(selection, "validate", wraps=selection.validate) as validating,
        mock.patch.object(cluster, "known_first", wraps=cluster.known_first) as numbering,
    ):
        train("vlc", "--data-root", tmp_path / "data", "--epochs", 1)
    trained_on, held, at_the_end = drawing.call_args.args[1] >= 0, validating.call_args.args[2], numbering.call_args.args[1] >= 0
    assert at_the_end.sum() == 30
    if has_test_split:
        assert held is None and torch.equal(trained_on, at_the_end)
    else:
        assert 4 <= held.sum() <= 8 and torch.equal(trained_on, at_the_end & ~held)


def test_with_two_labels_a_class_the_run_says_that_none_is_held_out_and_keeps_the_first_best_epoch(train, tmp_path, capsys):
    paint_classes(tmp_path / "sorted", 3, 2)
    paint_classes(tmp_path / "inbox", 6, 8, seed=1)
    photos = "--labelled", tmp_path / "sorted", "--unlabelled", tmp_path / "inbox"
    finished = train("vlc", "--recipe", "paper", "--epochs", 3, data=photos, small=True)
    assert {record["validation"] for record in finished.log} == {100} and finished.results["best_epoch"] == 1
    assert "the labels that training sees" in capsys.readouterr().err
