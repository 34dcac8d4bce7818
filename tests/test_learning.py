"""Training must earn its score: a task that frozen k-means fails, and the values that the recipes teach with."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import COLOURS, blobs, unit
from PIL import Image

import adaptive
import cluster
import encoders
import settings
import train_ssr2
from backend import Backend
from models import Attention
from text import retrieval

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
    model, colours = transformers.ResNetForImageClassification(config), encoders.Colours(*encoders.IMAGENET_COLOURS)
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
    untrained, result = (train("ssr2", *flags, "--epochs", epochs).results for epochs in (0, 40))
    assert result["settings"]["recipe"] == "paper" and result["baseline"]["all"] < 45 and untrained["all"] < 45
    assert result["all"] >= 80 and result["new"] >= 75
    assert result["measures"]["image"]["rho"] > result["measures"]["frozen_image"]["rho"] + 0.2


def test_vlc_solves_what_frozen_k_means_fails(train, tints):
    flags = "--data-root", tints, "--known-classes", 5, "--views", 4, "--lr", 0.01, "--encoder-lr", 0.01
    untrained, result = (train("vlc", *flags, "--epochs", epochs).results for epochs in (0, 40))
    assert result["settings"]["recipe"] == "paper" and result["baseline"]["all"] < 45 and untrained["all"] < 45
    assert result["all"] >= 85 and result["new"] >= 85


def model_that_reads_logits_off_its_input(k):
    tail = encoders.Tail(None, torch.nn.Identity(), torch.eye(k), "first")
    model = train_ssr2.Model(settings.Settings(), {"image": tail, "text": tail}, k)
    for classifier in model.classifiers.values():
        classifier.weight.data = torch.eye(k)
    return model


def test_each_modality_is_taught_the_other_s_most_confident_unlabelled_images():
    # Eight unlabelled images and K = 2, so a class names ⌊0.6·8/2⌋ = 2. The first two are labelled, and would win.
    labels = torch.tensor([0, 1, *[-1] * 8])
    lead_of_class_0 = {
        "image": torch.tensor([9, -9, 4, 3, 2, 1, -1, -2, -3, -4]) / 200,
        "text": torch.tensor([9, -9, 1, -4, 4, -1, 2, 3, -3, -2]) / 200,
    }
    z = {modality: torch.stack([lead, 0 * lead], 1) for modality, lead in lead_of_class_0.items()}
    by_text = [-1, -1, -1, 1, 0, -1, -1, 0, 1, -1]
    by_image = [-1, -1, 0, 0, -1, -1, -1, -1, 1, 1]
    model = model_that_reads_logits_off_its_input(2)
    for epoch, expected in {
        10: {},
        11: {"image": by_text},
        15: {"image": by_text},
        16: {"image": by_text, "text": by_image},
    }.items():
        taught = train_ssr2.coteaching_labels(model, z, labels, 2, epoch)
        assert {modality: x.tolist() for modality, x in taught.items()} == expected


def test_the_vote_averages_probabilities_without_a_temperature():
    # The image is sure of class 0 only once sharpened. Unsharpened, both modalities' second choice wins.
    z = {"image": torch.tensor([[0.6, 0.5, -0.6]]), "text": torch.tensor([[-0.6, 0.5, 0.55]])}
    model = model_that_reads_logits_off_its_input(3)
    clusters, confidence = model.predict(settings.Settings(), z, {"image": 0.5, "text": 0.5})
    assert clusters.tolist() == [1]
    assert confidence.item() == pytest.approx((1 / (1 + np.exp(2.5)) + 1 / (1 + np.exp(1.25))) / 2, abs=1e-5)
    for trust, winner in [({"image": 0.9, "text": 0.1}, 0), ({"image": 0.1, "text": 0.9}, 2)]:
        assert model.predict(settings.Settings(recipe="adaptive"), z, trust)[0].tolist() == [winner]


class AxisRetriever:
    def keys(self, entries):
        return torch.eye(3)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("aggregate", [["A pet", "fox", "jay", "red fur"], ["A pet", "frog", "fox", "wet skin"]]),
        (
            "joined",
            [
                ["A pet, most likely fox, probably jay. Likely red fur."],
                ["A pet, most likely frog, probably fox. Likely wet skin."],
            ],
        ),
    ],
)
def test_the_prompt_table_holds_each_image_s_nearest_entries_in_rank_order(text, expected, weights):
    flags = {"text_encoder": str(weights / "bert"), "base_prompt": "A pet", "num_tags": 2, "num_attributes": 1, "text": text}
    backend = Backend(settings.Settings(device="cpu", precision="fp32", **flags))
    lexicons = [[f"a photo of a {name}" for name in NAMES[:3]], ["red fur", "wet skin", "blue wings"]]
    queries, encoder = torch.tensor([[0.8, 0, 0.6], [0.6, 0.8, 0]]), backend.text_encoder()
    prompts = retrieval.retrieve_prompts(backend, encoder, AxisRetriever(), queries, lexicons)
    assert [[prompts.texts[i] for i in row] for row in prompts.table.tolist()] == expected
    shares = torch.tensor([0.1, 0.65 * 0.5, 0.65 * 0.5, 0.35] if text == "aggregate" else [1.0])
    by_hand = torch.stack([F.normalize(shares @ encoder.unit(row), dim=0) for row in expected])
    torch.testing.assert_close(prompts.embed(), by_hand, atol=1e-4, rtol=0)


def test_balancing_evens_the_clusters_out():
    """Two classes of 30 and 70 along an arc."""
    angles = torch.cat([torch.linspace(0, 0.3, 30), torch.linspace(0.6, 0.9, 70)])
    z, start = torch.stack([angles.cos(), angles.sin()], 1), (angles > 0.45).long()
    for balance, expected in [(False, [30, 70]), (True, [50, 50])]:
        centres, bias, _ = adaptive.soft_kmeans(z, torch.full((100,), -1), start, 2, balance)
        sizes = ((z @ centres.T + bias) / adaptive.TEMPERATURE).softmax(1).sum(0)
        assert sizes.tolist() == pytest.approx(expected, abs=3)


def test_the_rehearsal_switches_balance_on_where_it_helps_and_leaves_it_off_where_it_harms():
    x, truth, labels = blobs(15, 60, 10, spread=0.25)
    assert adaptive.choose(x, labels, 15, 0, {"whiten": False, "smooth": False}).balance
    x, truth, labels = blobs(10, 100, 6)
    uneven = torch.arange(len(x)) % 100 < torch.where(truth % 2 == 0, 100, 10)
    assert not adaptive.choose(x[uneven], labels[uneven], 10, 0, {}).balance


def test_k_means_takes_label_ids_with_gaps():
    x, truth, _ = blobs(6, 20, 0)
    labels = truth.where(torch.isin(truth, torch.tensor([1, 5])) & (torch.arange(120) % 2 == 0), -1)
    clusters = cluster.kmeans(x, 6, labels)[0].view(6, 20)
    assert (clusters == clusters[:, :1]).all() and sorted(clusters[:, 0].tolist()) == list(range(6))
    assert clusters[[1, 5], 0].tolist() == [1, 5]
    with pytest.raises(ValueError, match="label 50 must be below k = 6"):
        cluster.kmeans(x, 6, labels.where(labels < 0, 10 * labels))


def test_frozen_tokens_act_as_if_joined_on():
    attention, tokens = Attention(16, 4), unit(3, 7, 16).float()
    torch.testing.assert_close(attention(tokens[:, 0], tokens[:, :1], tokens[:, 1:]), attention(tokens[:, 0], tokens))
