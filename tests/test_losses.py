"""Each loss against its formula written as loops, and the invariants of the rates."""

import math

import pytest
import torch
import torch.nn.functional as F
from helpers import unit
from hypothesis import given
from hypothesis import strategies as st

import losses
from models import Attention, ImagePrototype, TextPrototype
from scripts import plain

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


def multihead(ours, token_dim):
    theirs = torch.nn.MultiheadAttention(16, 4, kdim=token_dim, vdim=token_dim, batch_first=True).double()
    with torch.no_grad():
        theirs.in_proj_bias.normal_()
        matrices = theirs.in_proj_weight.chunk(3) if token_dim == 16 else [getattr(theirs, f"{x}_proj_weight") for x in "qkv"]
        for layer, matrix, bias in zip([ours.q, ours.k, ours.v], matrices, theirs.in_proj_bias.chunk(3), strict=True):
            layer.load_state_dict({"weight": matrix} | ({} if layer is ours.k else {"bias": bias}))
        ours.out.load_state_dict(theirs.out_proj.state_dict())
    return theirs


@pytest.mark.parametrize("token_dim", [16, 10])
def test_cross_attention_is_multihead_attention(token_dim):
    ours, h, words = TextPrototype(16, token_dim, 4).double(), unit(5, 16), 3 * unit(5, 7, token_dim)
    expected, weights = multihead(ours.attention, token_dim)(h[:, None], words, words)
    torch.testing.assert_close(ours(h, words), (F.normalize(expected[:, 0], dim=1).float(), weights[:, 0]))


def test_self_attention_is_multihead_attention_at_the_class_token():
    ours, tokens = ImagePrototype(16, 4).double(), (3 * unit(5, 7, 16)).requires_grad_()
    assert isinstance(ours.attention, Attention)
    expected = F.normalize(multihead(ours.attention, 16)(tokens, tokens, tokens)[0][:, 0], dim=1).float()
    torch.testing.assert_close(ours(tokens), expected)
    grads = [torch.autograd.grad(v[:, 0].sum(), tokens) for v in (ours(tokens), expected)]
    torch.testing.assert_close(*grads, atol=1e-6, rtol=0)


def test_the_residual_prototype_starts_as_the_class_token():
    tokens = unit(5, 7, 16).float()
    torch.testing.assert_close(ImagePrototype(16, 4, residual=True)(tokens), tokens[:, 0])
