"""--start clusters."""

import numpy as np
import pytest
import torch
from helpers import unit

from ssr2_vlc.discovery import fitting
from ssr2_vlc.models import Classifier


def unit_rows(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


@pytest.mark.parametrize("method", ["ssr2", "textgcd"])
def test_each_row_is_its_cluster_s_mean_less_the_overall_mean(method, train):
    finished = train("ssr2", "--method", method, "--start", "clusters", "--epochs", 0)
    stored = np.load(finished.folder / "embeddings.npz")
    centred = {modality: stored[modality] - stored[modality].mean(0) for modality in ("image", "text")}
    labels = torch.from_numpy(np.where(stored["labelled"], stored["clusters"], -1))
    side_by_side = np.hstack([unit_rows(x) for x in centred.values()])
    clusters = fitting.fit(torch.from_numpy(side_by_side), labels, 6).answers.clusters.numpy()
    for modality, x in centred.items():
        expected = 0.577 * unit_rows(np.stack([x[clusters == c].mean(0) for c in range(6)]))
        rows = finished.tensors[f"model.classifiers.{modality}.weight"].numpy()
        np.testing.assert_allclose(rows[:3], expected[:3], atol=1e-3)
        np.testing.assert_allclose(*(part[3:][part[3:, 0].argsort()] for part in (rows, expected)), atol=1e-3)
    assert finished.results["all"] == finished.results["start"]["all"] == 100


def test_the_start_changes_the_classifiers_and_nothing_else(train):
    clustered, random = (train.loop("ssr2", "--start", start, "--epochs", 0).tensors for start in ("clusters", "random"))
    differing = {name for name, x in random.items() if not torch.equal(x, clustered[name])}
    assert differing == {"model.classifiers.image.weight", "model.classifiers.text.weight"}
    assert random["model.classifiers.image.weight"].norm(dim=1).mean() == pytest.approx(0.577, rel=0.1)


def test_an_empty_cluster_an_inherited_class_and_text_that_never_varies_keep_their_rows():
    def changed(z, kept):
        classifier = Classifier(4, 4)
        before = classifier.weight.clone()
        classifier.start_at(z.float(), torch.tensor([0, 0, 1, 1, 3, 3]), kept)
        return (classifier.weight != before).any(1).tolist()

    assert changed(unit(6, 4), kept=[1]) == [True, False, False, True]
    assert changed(unit(1, 4).repeat(6, 1), kept=[]) == [False] * 4


def test_inductively_the_start_is_scored_on_the_test_images(train):
    result = train("ssr2", "--start", "clusters", "--inductive", "--known-classes", 4).results
    assert result["n_unlabelled"] == 24 and result["start"]["all"] >= 95
