"""Training must earn its score: a task that frozen k-means fails, and the values that the recipes teach with."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import COLOURS, unit
from PIL import Image

import train_ssr2
import train_vlc
from ssr2_vlc import adaptive, models
from ssr2_vlc.encoders import parts
from ssr2_vlc.encoders.loading import load_tower
from ssr2_vlc.encoders.tower import Tail, fingerprint
from train_ssr2 import Settings

NAMES = ["fox", "frog", "jay", "lemon", "orchid", "iceberg"]


def tinted(label, rng):
    """The class is a faint tint, under a brightness that varies far more."""
    tint = np.array(COLOURS[label]) - np.mean(COLOURS[label])
    pixels = rng.uniform(50, 200) + 0.1 * tint + rng.normal(0, 2, (32, 32, 3))
    return pixels.clip(0, 255).astype(np.uint8)


@pytest.fixture(scope="module")
def tints(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("tints"), np.random.default_rng(0)
    for label in range(6):
        (root / f"train/class{label}").mkdir(parents=True)
        for i in range(16):
            Image.fromarray(tinted(label, rng)).save(root / f"train/class{label}/{i}.png")
    return root


@pytest.fixture(scope="module")
def knowing_retriever(tmp_path_factory):
    """SSR²-GCD assumes a retriever that was pretrained to know the classes. This one is, on other images."""
    torch.manual_seed(0)
    rng = np.random.default_rng(1)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], id2label=dict(enumerate(NAMES)))
    model, colours = transformers.ResNetForImageClassification(config), parts.Colours(*parts.IMAGENET_COLOURS)
    optimizer, labels = torch.optim.Adam(model.parameters(), 0.02), torch.arange(6).repeat(8)
    for _ in range(80):
        pixels = torch.from_numpy(np.stack([tinted(label, rng) for label in labels]))
        optimizer.zero_grad()
        F.cross_entropy(model(colours(pixels)).logits, labels).backward()
        optimizer.step()
    folder = tmp_path_factory.mktemp("retriever")
    model.save_pretrained(folder)
    return folder


def test_ssr2_solves_what_frozen_k_means_fails(train, tints, knowing_retriever, tmp_path):
    names = tmp_path / "names.txt"
    names.write_text("\n".join(NAMES))
    flags = ["--data-root", tints, "--retriever", knowing_retriever, "--image-size", 32, "--views", 1, "--typos", 1]
    flags += ["--tags", names, "--attributes", names, "--num-tags", 1, "--num-attributes", 1, "--encoder-lr", 0.01]
    flags += ["--lr", 0.02]  # at the default rate, batches this small leave the score to the CPU's rounding
    untrained, result = (train("ssr2", *flags, "--epochs", epochs).results for epochs in (0, 60))
    assert result["settings"]["recipe"] == "paper" and result["image_baseline"]["all"] < 45 and untrained["all"] < 45
    assert result["all"] >= 85 and result["new"] >= 85
    assert result["measures"]["image"]["rho"] > result["measures"]["frozen_image"]["rho"] + 0.2


def test_vlc_solves_what_frozen_k_means_fails(train, tints):
    flags = "--data-root", tints, "--known-classes", 5, "--views", 4, "--lr", 0.01, "--encoder-lr", 0.01, "--residual", "off"
    untrained, result = (train("vlc", *flags, "--epochs", epochs).results for epochs in (0, 40))
    assert result["settings"]["recipe"] == "paper" and result["image_baseline"]["all"] < 45 and untrained["all"] < 45
    assert result["all"] >= 85 and result["new"] >= 85


def model_that_reads_logits_off_its_input(k):
    tail = Tail(None, torch.nn.Identity(), torch.eye(k), "first")
    model = train_ssr2.Model(Settings(), tail, tail, k)
    for classifier in model.classifiers.values():
        classifier.weight.data = torch.eye(k)
    return model


def test_each_modality_learns_the_other_s_most_confident_unlabelled_images():
    # Eight unlabelled images and K = 2, so a class names ⌊0.6·8/2⌋ = 2. The first two are labelled, and would win.
    labels = torch.tensor([0, 1, *[-1] * 8])
    lead_of_class_0 = {
        "image": torch.tensor([9, -9, 4, 3, 2, 1, -1, -2, -3, -4]) / 200,
        "text": torch.tensor([9, -9, 1, -4, 4, -1, 2, 3, -3, -2]) / 200,
    }
    logits = {modality: torch.stack([lead, 0 * lead], 1) for modality, lead in lead_of_class_0.items()}
    outputs = [(None, {modality: x[rows] for modality, x in logits.items()}) for rows in torch.arange(10).split([2, 5, 3])]
    by_text = [-1, -1, -1, 1, 0, -1, -1, 0, 1, -1]
    by_image = [-1, -1, 0, 0, -1, -1, -1, -1, 1, 1]
    for epoch, expected in {
        10: {},
        11: {"image": by_text},
        15: {"image": by_text},
        16: {"image": by_text, "text": by_image},
    }.items():
        pseudo_labels = train_ssr2.co_teach(outputs, labels, 2, epoch)
        assert {modality: x.tolist() for modality, x in pseudo_labels.items()} == expected


def test_the_vote_averages_probabilities_without_a_temperature():
    # The image is sure of class 0 only once sharpened. Unsharpened, both modalities' second choice wins.
    z = {"image": torch.tensor([[0.6, 0.5, -0.6]]), "text": torch.tensor([[-0.6, 0.5, 0.55]])}
    model = model_that_reads_logits_off_its_input(3)
    clusters, confidence = models.vote(model.classifiers, z, {"image": 0.5, "text": 0.5})
    assert clusters.tolist() == train_ssr2.vote(z).tolist() == [1]
    assert confidence.item() == pytest.approx((1 / (1 + np.exp(2.5)) + 1 / (1 + np.exp(1.25))) / 2, abs=1e-5)
    for trust, winner in [({"image": 0.9, "text": 0.1}, 0), ({"image": 0.1, "text": 0.9}, 2)]:
        assert adaptive.Teacher.predict(SimpleNamespace(trust=trust), z).tolist() == [winner]


def test_an_image_s_words_change_between_epochs_and_not_within_one(train):
    searchers, nearest_words, forward = [], train_vlc.nearest_words, train_vlc.Model.forward

    def noting_the_model(model, tokens):
        noting_the_model.latest = fingerprint(model.tails["image"])
        return forward(model, tokens)

    def noting(settings, searcher, *rest):
        searchers.append((fingerprint(searcher), noting_the_model.latest))
        return nearest_words(settings, searcher, *rest)

    with mock.patch.object(train_vlc, "nearest_words", noting), mock.patch.object(train_vlc.Model, "forward", noting_the_model):
        train.loop("vlc")
    used, trained = zip(*searchers, strict=True)
    assert len(set(trained)) == 4 and used == (trained[0], trained[0], trained[2], trained[2])


def test_frozen_patches_start_as_the_exact_step_and_differ_only_in_the_block_s_gradient(weights):
    tower = load_tower(str(weights / "clip.pt"), "image")
    model = train_vlc.Model(train_vlc.Settings(residual="off"), tower.tail, 32)
    pixels = torch.randint(256, (4, 32, 32, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))

    def step(forward):
        model.zero_grad()
        v = forward()
        (v * unit(*v.shape).float()).sum().backward()
        return v, {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None and "k.bias" not in name}

    def with_detached_patches():
        tokens = tower.tail.all_tokens(tower.trunk(pixels))
        return model.image(torch.cat([tokens[:, :1], tokens[:, 1:].detach()], 1))

    exact = step(lambda: model(tower.frozen_trunk(torch.float32)(pixels))[0])
    fast = step(lambda: model(tower.with_frozen_patches().frozen_trunk(torch.float32)(pixels))[0])
    torch.testing.assert_close(fast, step(with_detached_patches), atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(fast[0], exact[0])
    differing = {name for name, grad in exact[1].items() if not torch.allclose(grad, fast[1][name], atol=1e-4)}
    assert differing and all(name.startswith("tails.image") for name in differing)
