"""CMS and SelEx against values from their official code (sua-choi/CMS 3ed860e, SarahRastegar/SelEx 58b553c), in float64."""

from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, blobs, parsed, unit
from hypothesis import given
from hypothesis import strategies as st

from ssr2_vlc import cluster, data
from ssr2_vlc.baselines import cms, selex
from ssr2_vlc.features.towers import Features

GOLDEN = {name: torch.from_numpy(x) for name, x in np.load(ROOT / "tests/golden/baselines.npz").items()}


def check(loss, x, name):
    torch.testing.assert_close(loss, GOLDEN[name], atol=1e-6, rtol=0)
    torch.testing.assert_close(torch.autograd.grad(loss, x, retain_graph=True)[0], GOLDEN[f"{name}_dx"], atol=1e-6, rtol=0)


def test_cms_s_losses_and_gradients():
    x = GOLDEN["cms.x"].clone().requires_grad_()
    terms = cms.loss_terms(cms.Settings(), F.normalize(x, dim=1), GOLDEN["cms.bank"], GOLDEN["cms.labels"].repeat(2))
    check(terms["mean_shift"] / 0.65, x, "cms.mean_shift")
    check(terms["supervised"] / 0.35, x, "cms.supervised")
    check(sum(terms.values()), x, "cms.total")


def test_cms_s_final_shift():
    torch.testing.assert_close(cms.mean_shift(cms.Settings(), GOLDEN["cms.bank"], GOLDEN["cms.bank"]), GOLDEN["cms.shifted"])


@pytest.mark.parametrize(
    ("accuracies", "rounds", "kept"),
    [([5, 4, 3, 9], 3, 0), ([5, 6, 6, 4, 9], 4, 2), ([5, 4, 6, 1, 1], 5, 2), (range(30), 20, 19)],
)
def test_cms_stops_after_two_rounds_without_a_gain_and_keeps_the_last_best(accuracies, rounds, kept):
    x, _, labels = blobs(4, 10, 2)
    with (
        mock.patch.object(cms, "are_right", side_effect=[np.array(a) for a in accuracies]),
        mock.patch.object(cluster, "ward", side_effect=[(torch.full((40,), i), None) for i in range(30)]) as ward,
    ):
        clusters = cms.final_clustering(cms.Settings(), labels, x, 30)[0]
    assert (ward.call_count, int(clusters[0])) == (rounds, kept)


@pytest.mark.parametrize(("case", "smoothing", "scale"), [("near", 0.1, 1), ("far", 1.0, 25)])
def test_selex_s_losses_and_gradients(case, smoothing, scale):
    x, h = GOLDEN["selex.x"].clone().requires_grad_(), scale * GOLDEN["selex.backbone"]
    distance = selex.distances(x, selex.grams(torch.eye(32, dtype=x.dtype), 3))
    labels, pseudo_labels = GOLDEN["selex.labels"].repeat(2), GOLDEN["selex.pseudo"].repeat(1, 2)
    radius = selex.radii([selex.Level(pseudo_labels[i], GOLDEN[f"selex.cluster.centres{i}"]) for i in range(3)])
    torch.testing.assert_close(selex.smoothing_weights(h, radius), GOLDEN[f"selex.{case}.weights"], atol=1e-7, rtol=0)
    terms = selex.loss_terms(selex.Settings(smoothing=smoothing), h, distance, labels, pseudo_labels, radius)
    check(terms["unsupervised"] / 0.65, x, f"selex.{case}.unsupervised")
    check(terms["supervised"] / 0.175, x, "selex.supervised")
    check(sum(terms.values()), x, f"selex.{case}.total")
    for level in range(3):
        check(selex.supervised_loss(distance[1 + level], pseudo_labels[level]), x, f"selex.level{level}")


@given(st.integers(0, 100), st.integers(1, 6))
def test_selex_s_distances_and_their_gradients_are_those_of_the_wide_rows(seed, levels):
    u, w = unit(10, 8, seed=seed).requires_grad_(), (3 * unit(200, 8, seed=seed + 1)).requires_grad_()
    z = F.normalize(u @ F.normalize(w, dim=1).T, dim=1)
    plain = torch.stack([torch.cdist(z[:, : 200 >> level], z[:, : 200 >> level]) for level in range(1 + levels)])
    ours, weights = selex.distances(u, selex.grams(w, levels)), unit(*plain.shape, seed=seed)
    torch.testing.assert_close(ours, plain, atol=2e-6, rtol=0)
    torch.testing.assert_close(*(torch.autograd.grad((x * weights).sum(), [u, w]) for x in (ours, plain)))


def from_golden_seeds(level, labels, cap=True):
    x, seeds = GOLDEN["selex.cluster.features"], GOLDEN[f"selex.cluster.seeds{level}"]
    centres = torch.cat([cluster.class_means(x, labels, int(labels.max()) + 1)[0], x[seeds]])
    return selex.balanced_kmeans(x, labels, centres, cap)[0]


def test_selex_s_balanced_k_means_at_each_level():
    labels = GOLDEN["selex.cluster.labels"]
    finest = from_golden_seeds(0, labels)
    assert torch.equal(finest.clusters, GOLDEN["selex.cluster.assigned"][0])
    assert torch.equal(from_golden_seeds(0, labels, cap=False).clusters, GOLDEN["selex.cluster.uncapped"])
    torch.testing.assert_close(finest.centres, GOLDEN["selex.cluster.centres0"])

    as_returned = (finest.clusters >= 5).int().argsort(stable=True)  # the official code leaves them in this order
    for level in (1, 2):
        coarser = from_golden_seeds(level, F.pad(GOLDEN[f"selex.cluster.groups{level}"], (0, 3), value=-1)[finest.clusters])
        assert torch.equal(coarser.clusters[as_returned], GOLDEN["selex.cluster.assigned"][level])
        torch.testing.assert_close(coarser.centres, GOLDEN[f"selex.cluster.centres{level}"])


@given(st.integers(0, 100))
def test_selex_s_pseudo_labels_belong_to_their_images_in_any_order(seed):
    order = torch.randperm(120, generator=torch.Generator().manual_seed(seed))
    x, _, labels = (part[order] for part in blobs(12, 10, 8))
    levels = selex.hierarchy(selex.Settings(), x, labels, 8, 12, torch.Generator().manual_seed(seed))
    assert [len(level.centres) for level in levels] == [12, 6, 3, 2]
    assert torch.equal(levels[0].clusters[labels >= 0], labels[labels >= 0])
    in_old = levels[0].clusters < 8
    for level in levels[1:]:  # an old cluster stays whole
        assert len(set(zip(levels[0].clusters[in_old].tolist(), level.clusters[in_old].tolist(), strict=True))) == 8


def test_selex_s_sampler_weighs_an_unlabelled_image_by_the_labelled_share():
    labelled = np.arange(40_000) < 10_000
    (drawn,) = data.balanced_batches(labelled, 40_000, np.random.default_rng(0), unlabelled_weight=0.75)
    assert labelled[drawn].mean() == pytest.approx(10_000 / (10_000 + 30_000 * 0.25), abs=0.01)


@pytest.mark.parametrize("method", ["gcd", "simgcd", "cms", "selex"])
def test_a_baseline_crops_224_of_256_whatever_its_backbone_s_own_framing(method, weights):
    flags = ["--dataset", "cub", "--method", method, "--image-encoder", weights / "siglip", "--device", "cpu"]
    assert Features(parsed("vlc", [*flags, "--preprocessing", "own"])).tower("image").framing.squash
    assert tuple(Features(parsed("vlc", flags)).tower("image").framing) == (False, 0.875, 3)


@pytest.mark.parametrize("method", ["cms", "selex"])
def test_no_test_image_or_label_reaches_the_new_baselines(method, train, colours, tmp_path):
    (tmp_path / "only").mkdir()
    (tmp_path / "only/train").symlink_to(colours / "train")
    flags = "--method", method, "--retriever", "", "--lr", 0.001, "--encoder-lr", 0.001
    with_test, without = train("vlc", *flags), train("vlc", *flags, "--data-root", tmp_path / "only")
    assert with_test.same_weights(without) and with_test.results["all"] >= 95
    assert with_test.results["estimated_k"] == without.results["estimated_k"]


def test_a_batch_with_no_label_gives_both_new_baselines_a_finite_gradient():
    x, labels = GOLDEN["selex.x"].clone().requires_grad_(), torch.full((24,), -1)
    z, same_cluster = F.normalize(x, dim=1), torch.zeros(1, 24, dtype=torch.long)
    distance = selex.distances(x, selex.grams(torch.eye(32, dtype=x.dtype), 1))
    terms = selex.loss_terms(selex.Settings(), 0 * z, distance, labels, same_cluster, torch.ones(1, 24))
    terms |= {f"cms_{name}": term for name, term in cms.loss_terms(cms.Settings(), z, z.detach(), labels).items()}
    assert terms["supervised"] == terms["cms_supervised"] == 0
    assert torch.autograd.grad(sum(terms.values()), x)[0].isfinite().all()


@pytest.mark.parametrize(("method", "own"), [("gcd", 0.1), ("simgcd", 0.1), ("cms", 0.05), ("selex", 0.1)])
def test_a_baseline_keeps_its_own_rate_on_dino_and_takes_a_lower_one_on_clip(method, own):
    flags = "--method", method, "--dataset", "cub"
    on_clip = {parsed("vlc", [*flags, *more]).encoder_lr for more in (["--preset", "clip"], ["--image-encoder", "ViT-B/16"])}
    assert parsed("vlc", flags).encoder_lr == own and len(on_clip) == 1 and on_clip.pop() <= own / 10
