"""The adaptive recipe: trust, whitening and its teacher."""

from unittest import mock

import numpy as np
import pytest
import torch
from helpers import blobs, unit
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import mahalanobis

import train_vlc
from ssr2_vlc import adaptive, cluster, data, training
from ssr2_vlc.encoders.loading import load_tower
from ssr2_vlc.eval import cluster_accuracy
from ssr2_vlc.inputs import images


def test_adaptive_training_moves_away_from_its_start(train):
    start, finished = (train.loop("ssr2", "--epochs", epochs, small=True) for epochs in (0, 2))
    for name in (
        "tails.image.block.fc1.weight",
        "tails.text.block.fc1.weight",
        "classifiers.image.weight",
        "classifiers.text.weight",
    ):
        assert not torch.equal(start.tensors[f"model.{name}"], finished.tensors[f"model.{name}"])


def first_tower_rate(train, *flags):
    """As the optimiser has it at the first step."""
    rates, step = [], torch.optim.SGD.step
    with mock.patch.object(torch.optim.SGD, "step", lambda self: rates.append(self.param_groups[0]["lr"]) or step(self)):
        finished = train("ssr2", "--epochs", 1, *flags, small=True)
    return rates[0], finished


def test_whitening_slows_the_towers_by_the_variance_s_share_also_after_init_from(train, weights, colours):
    tower = load_tower(str(weights / "dinov2"), "image")
    pixels = np.stack([data.view(images.load_image(file), 28) for file in data.list_images(colours / "train")])
    h = tower.tail(tower.trunk(torch.from_numpy(pixels))).detach()
    share = float(h.var(0, correction=0).sum() / h.square().mean(0).sum())

    rate, first = first_tower_rate(train, "--whiten", "on", "--balance", "off")
    assert share < 0.99 and rate == pytest.approx(1e-3 * share, rel=1e-2)
    assert first.results["in_effect"] == {"encoder_lr": rate, "entropy_weight": 0}
    assert first_tower_rate(train, "--whiten", "off")[0] == 1e-3
    assert first_tower_rate(train, "--init-from", first.folder)[0] == rate
    assert first_tower_rate(train, "--init-from", first.folder, "--num-classes", 7)[0] <= rate


@pytest.mark.parametrize("switch", ["on", "off"])
def test_the_adaptive_ingredients_can_be_fixed(switch, train):
    result = train("ssr2", "--whiten", switch, "--smooth", switch, "--balance", switch, small=True).results
    assert result["ingredients"] == dict.fromkeys(["whiten", "smooth", "balance"], switch == "on")


def test_balancing_evens_the_clusters_out():
    """Two classes of 30 and 70 along an arc."""
    angles = torch.cat([torch.linspace(0, 0.3, 30), torch.linspace(0.6, 0.9, 70)])
    z, start = torch.stack([angles.cos(), angles.sin()], 1), (angles > 0.45).long()
    labels = torch.full((100,), -1)
    free, balanced = (adaptive.polished(z, labels, start, 2, {"smooth": False, "balance": flag}) for flag in (False, True))
    assert torch.equal(free, start)
    assert 38 <= (balanced == 0).sum() <= 50 and torch.equal(balanced, balanced.sort().values)  # the border moves along the arc


def test_whitening_beats_kmeans_where_classes_share_a_nuisance():
    x, truth, labels = blobs(12, 60, 8)
    x = torch.nn.functional.normalize(x + 1.2 * unit(len(x), 3, seed=5).float() @ unit(3, 32, seed=6).float(), dim=1)
    mean, matrix = adaptive.whitening(x, labels)
    whitened = torch.nn.functional.normalize((x - mean) @ matrix, dim=1)
    ours, theirs = (cluster_accuracy(truth, cluster.kmeans(z, 12, labels)[0], truth < 8)[0] for z in (whitened, x))
    assert ours > theirs + 5


@given(st.integers(0, 200), st.integers(0, 200))
def test_trust_grows_with_the_text_s_accuracy(image, text):
    def trust(a, b):
        return adaptive.text_trust(torch.arange(201) < a, torch.arange(201) < b)

    assert 0 < trust(image, text) < trust(image, text + 1) < 1
    assert trust(image, image) < 0.5


@pytest.mark.parametrize("count", [0, 4, 1000])
def test_labels_that_both_modalities_get_right_earn_the_text_little(count):
    assert adaptive.text_trust(torch.ones(count, dtype=torch.bool), torch.ones(count, dtype=torch.bool)) < 0.125


@given(st.integers(0, 100), st.booleans())
def test_left_out_distances_are_those_of_fitting_again_without_the_row(seed, whiten):
    labels = torch.tensor([0, 0, 0, 0, 2, 2, 3, 3, 3, 4, -1])  # class 1 has no label, and class 4 only one
    x = unit(len(labels), 6, seed=seed)
    known, y = x[:10].numpy(), labels[:10].numpy()

    def scatter(rows):
        return sum(np.cov(known[rows & (y == c)].T, bias=True) * (rows & (y == c)).sum() for c in (0, 2, 3))

    weight = whiten * 0.5 * 6 / np.trace(scatter(y >= 0))
    distances, classes = adaptive.left_out_distances(x.float(), labels, whiten)
    assert classes.tolist() == y[:9].tolist() and distances[:, 1].isinf().all()
    for row in range(9):
        others = np.arange(10) != row
        inverse = np.linalg.inv(weight * scatter(others) + (0.5 if whiten else 1) * np.eye(6))
        expected = [mahalanobis(known[row], known[others & (y == c)].mean(0), inverse) ** 2 for c in (0, 2, 3, 4)]
        assert distances[row, [0, 2, 3, 4]].tolist() == pytest.approx(expected, rel=1e-3)


def test_the_better_modality_gets_the_trust_whichever_it_is():
    clear, _, labels = blobs(20, 12, 10, spread=0.15)
    blurred = blobs(20, 12, 10, spread=0.5, seed=7)[0]
    assert adaptive.weigh({"image": blurred, "text": clear}, labels, True)["trust"]["text"] > 0.9
    assert adaptive.weigh({"image": clear, "text": blurred}, labels, True)["trust"]["text"] < 0.01


def test_whitening_does_not_flatter_an_image_that_knows_nothing():
    labels = torch.arange(10).repeat(10)
    assert adaptive.weigh({"image": unit(100, 256).float()}, labels, True)["left_out"]["image"] < 20


def test_the_adaptive_recipe_trains_on_every_label(train):
    with mock.patch.object(training, "draw_epoch", wraps=training.draw_epoch) as drawing:
        result = train("ssr2", "--labelled-share", 0.9, small=True).results
    assert (drawing.call_args.args[1] >= 0).sum() == result["n_labelled"] == 21


def test_holding_out_leaves_every_class_a_label():
    labels = torch.tensor([0, 1, 1, -1, *[2] * 10])
    assert labels[train_vlc.hold_out(labels, 0)].tolist() == [2, 2]
