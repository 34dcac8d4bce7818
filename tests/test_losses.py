"""Each loss against its formula written as loops, and the invariants of the rates."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import unit
from hypothesis import given
from hypothesis import strategies as st

from scripts import plain
from ssr2_vlc import losses

N = 12
LABELS = torch.tensor([0, 1, 1, -1, 2, -1]).repeat(2)
sizes = {"n": st.integers(1, 40), "d": st.integers(2, 12), "seed": st.integers(0, 1000)}


def other(i):
    return (i + N // 2) % N


def loop_supervised(v, supcon):
    rows, total = [i for i in range(N) if LABELS[i] >= 0], 0
    for i in rows:
        positives = [p for p in rows if p != i and LABELS[p] == LABELS[i]]
        below = sum(torch.exp(v[i] @ v[j] / 0.07) for j in rows if (j != i if supcon else LABELS[j] != LABELS[i]))
        total -= sum(torch.log(torch.exp(v[i] @ v[p] / 0.07) / below) for p in positives) / len(positives)
    return total / len(rows)


def loop_pairs(*spaces, temperature=1.0):
    def term(i, j):
        return torch.exp(sum(z[i] @ z[j] for z in spaces) / temperature)

    return -sum(torch.log(term(i, other(i)) / sum(term(i, j) for j in range(N) if j != i)) for i in range(N)) / N


def loop_clip(v, t):
    return -sum(torch.log(torch.exp(20 * v[i] @ t[i]) / sum(torch.exp(20 * v[i] @ t[j]) for j in range(N))) for i in range(N)) / N


def loop_cico(v, t):
    def s(z, i):
        return torch.stack([z[i] @ F.normalize(z[c == LABELS].mean(0).detach(), dim=0) / 0.4 for c in range(3)]).softmax(0)

    def kl(p, q):
        return (p * (p / q).log()).sum()

    return sum(kl(s(t, i), s(v, i)) + kl(s(v, i), s(t, i)) for i in range(N)) / (2 * N)


def loop_simgcd(logits):
    p, q = (logits / 0.1).softmax(1), (logits.detach() / 0.07).softmax(1)
    labelled = [-p[i, LABELS[i]].log() for i in range(N) if LABELS[i] >= 0]
    entropy = math.log(logits.shape[1]) + (p.mean(0) * p.mean(0).log()).sum()
    return 0.35 * sum(labelled) / len(labelled) + 0.65 * (-sum(q[other(i)] @ p[i].log() for i in range(N)) / N + 4 * entropy)


PAIRS = {
    "Eq. 1": (lambda v, t: losses.vlc_supervised_loss(v, LABELS, 0.07), lambda v, t: loop_supervised(v, False)),
    "SupCon": (lambda v, t: losses.vlc_supervised_loss(v, LABELS, supcon=True), lambda v, t: loop_supervised(v, True)),
    "Eq. 2": (lambda v, t: losses.cross_fusion_loss(v, t, 0.7), lambda v, t: loop_pairs(v, t, v + t, temperature=0.7)),
    "separate": (losses.separate_fusion_loss, lambda v, t: loop_pairs(v) + loop_pairs(t) + loop_pairs(v + t)),
    "GCD": (lambda v, t: losses.contrastive_loss(v, LABELS), lambda v, t: 0.65 * loop_pairs(v) + 0.35 * loop_supervised(v, True)),
    "CLIP": (lambda v, t: losses.clip_loss(v, t, 20), loop_clip),
    "CICO": (lambda v, t: losses.cico_loss(v, t, LABELS), loop_cico),
    "SimGCD": (lambda v, t: losses.classifier_loss(v, LABELS, 0.07, 0.1, 0.35, 4), lambda v, t: loop_simgcd(v)),
}


@pytest.mark.parametrize("name", PAIRS)
def test_value_and_gradient_match_the_loops(name):
    inputs = unit(N, 8).requires_grad_(), unit(N, 8, seed=1).requires_grad_()
    ours, theirs = (loss(*inputs) for loss in PAIRS[name])
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(x, inputs, materialize_grads=True) for x in (ours, theirs)))


@given(**sizes)
def test_rates_match_a_determinant_for_each_class(n, d, seed):
    z, p = unit(n, d, seed=seed), (3 * unit(n, 4, seed=seed + 1)).softmax(1)
    torch.testing.assert_close(losses.class_coding_rate(z, p), plain.compression(z, p))
    torch.testing.assert_close(losses.class_coding_rate(z, p.argmax(1)), plain.compression(z, F.one_hot(p.argmax(1)).double()))


@given(**sizes)
def test_rates_ignore_rotation_and_compression_never_exceeds_expansion(n, d, seed):
    z, p = unit(n, d, seed=seed), (3 * unit(n, 4, seed=seed + 1)).softmax(1)
    torch.testing.assert_close(losses.coding_rate(z @ torch.linalg.qr(unit(d, d, seed=seed + 2)).Q), losses.coding_rate(z))
    assert 0 <= losses.class_coding_rate(z, p) <= losses.coding_rate(z) + 1e-6


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rows", [unit(1, 64).repeat(16, 1), unit(8, 64), unit(200, 16)], ids=["identical", "wide", "tall"])
def test_rates_stay_finite_and_accurate(rows, dtype):
    z, p = rows.to(dtype).requires_grad_(), F.one_hot(torch.arange(len(rows)) % 2, 3).float().requires_grad_()  # class 2 is empty
    values = [losses.coding_rate(z), losses.class_coding_rate(z, p)]
    sum(values).backward()
    assert z.grad.isfinite().all() and p.grad.isfinite().all()
    exact = z.detach().double()
    expected = [plain.logdet(exact, exact.new_ones(len(z))).item() / 2, plain.compression(exact, p.double()).item()]
    assert [value.item() for value in values] == pytest.approx(expected, rel=1e-4)


def test_orthogonal_classes_score_lower_than_shuffled_labels():
    z, labels = torch.block_diag(*(unit(10, 4, seed=c) for c in range(3))), torch.arange(3).repeat_interleave(10)
    assert sum(losses.ssr2_terms(z, labels)) < sum(losses.ssr2_terms(z, torch.arange(30) % 3))


@pytest.mark.parametrize("supcon", [False, True])
def test_anchors_without_positives_or_labels(supcon):
    v = unit(4, 8).requires_grad_()
    assert losses.vlc_supervised_loss(v, torch.tensor([0, 1, 1, 3]), supcon=supcon).isfinite()
    none = torch.full((4,), -1)
    loss = losses.vlc_supervised_loss(v, none, supcon=supcon) + losses.label_loss(v, none) + losses.cico_loss(v, v, none)
    loss.backward()
    assert loss == 0 and not v.grad.any()


@pytest.mark.parametrize("n", [41, 135])
def test_the_soft_compression_of_many_rows_and_its_gradients_are_the_plain_ones(n):
    """These sizes are halved before they are factorised. One class is empty, and one row is all but absent from another."""
    z, membership = unit(n, 140).requires_grad_(), unit(n, 4, seed=1).square()
    membership[:, 0], membership[3, 1] = 0, 1e-9
    membership.requires_grad_()
    ours, theirs = losses.class_coding_rate(z.float(), membership.float()), plain.compression(z, membership)
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-5)
    for found, expected in zip(*(torch.autograd.grad(value, (z, membership)) for value in (ours, theirs)), strict=True):
        torch.testing.assert_close(found, expected, atol=1e-4 * float(expected.abs().max()), rtol=0)
