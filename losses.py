"""Every loss of SSR²-GCD, VLC and their baselines, as plain functions of tensors.

Embeddings must have unit-length rows: nothing here normalises them. A batch of B images has 2B rows, all first views and
then all second views. A label of -1 means "none". Labels may be NumPy's, or stay on the CPU, which spares a GPU from
synchronising. A wrong shape raises a ValueError.

References: the SSR²-GCD appendix and released code (hewei98/SSR2-GCD); "Visual category discovery via linguistic
anchoring" (VLC); GCD, SimGCD, TextGCD and GET for the baselines.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from numpy import ndarray
from torch import Tensor

Labels = Tensor | ndarray
_TWO_VIEWS = ". A batch of B images has 2B rows, and as many labels: labels.repeat(2)"


def _check(**inputs: tuple[Tensor, str]) -> None:
    """Each tensor must have its pattern's axes, such as "n d", and an axis must have one length throughout."""
    lengths: dict[str, int] = {}
    for tensor, pattern in inputs.values():
        axes = list(zip(pattern.split(), tensor.shape, strict=False))
        fits = all(lengths.setdefault(axis, length) == length for axis, length in axes)
        if not fits or tensor.ndim != len(pattern.split()) or lengths.get("2B", 0) % 2:
            wanted = ", ".join(f"{name} ({', '.join(pattern.split())})" for name, (_, pattern) in inputs.items())
            got = ", ".join(f"{name} {tuple(tensor.shape)}" for name, (tensor, _) in inputs.items())
            raise ValueError(f"expected the shapes {wanted}, but got {got}" + _TWO_VIEWS)


def _precise(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _beside(x: Tensor, like: Tensor) -> Tensor:
    return x.to(like.device, non_blocking=like.is_cuda)


def _rows(x: Tensor, mask: Tensor) -> Tensor:
    return x.index_select(0, _beside(mask.nonzero()[:, 0], x))


def _eye(x: Tensor) -> Tensor:
    return torch.eye(len(x), dtype=torch.bool, device=x.device)


def _other_view(x: Tensor) -> Tensor:
    return x.roll(len(x) // 2, 0)


# Rate reduction


def _cholesky(a: Tensor) -> Tensor:
    """The factor of I + a. The unchecked form neither synchronises nor hides a NaN behind an exception."""
    return torch.linalg.cholesky_ex(a + torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)).L


def _logdet(factor: Tensor) -> Tensor:
    return 2 * factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)


def _inverse_factor(a: Tensor) -> Tensor:
    """L⁻¹ for each matrix a = LLᵀ of (K, n, n).

    A CPU factorises small matrices one by one, and far more slowly than it multiplies them, so there they are halved first.
    """
    n = a.shape[1]
    if n <= 40 or not a.is_cpu:
        return torch.linalg.solve_triangular(torch.linalg.cholesky_ex(a).L, _eye(a[0]).to(a.dtype), upper=False)
    top, bottom = slice(n // 2), slice(n // 2, n)
    inverse = torch.zeros_like(a)
    inverse[:, top, top] = first = _inverse_factor(a[:, top, top])
    corner = a[:, bottom, top] @ first.mT
    inverse[:, bottom, bottom] = second = _inverse_factor(a[:, bottom, bottom].baddbmm(corner, corner.mT, alpha=-1))
    inverse[:, bottom, top] = -(second @ corner @ first)
    return inverse


class _WeightedLogdet(torch.autograd.Function):
    """logdet(I + Diag(wⱼ)·G) for each row wⱼ of w (K, n), with G (n, n) a Gram matrix.

    With M = √W·(I + √W·G·√W)⁻¹·√W, the gradients are M for G, and diag(M·G)/w for w.
    """

    @staticmethod
    def forward(ctx: Any, gram: Tensor, w: Tensor) -> Tensor:
        w = w.clamp(min=1e-12)  # an empty class would divide 0 by 0
        root = w.sqrt()
        a = (root[:, :, None] * gram).mul_(root[:, None, :])
        a.diagonal(dim1=1, dim2=2).add_(1)
        inverse = _inverse_factor(a)
        ctx.save_for_backward(gram, w, inverse * root[:, None, :])
        return -_logdet(inverse)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gram, w, half = ctx.saved_tensors
        with torch.autocast(gram.device.type, enabled=False):
            m = half.mT @ half
            d_gram = torch.tensordot(grad, m, dims=1)
            d_w = m.mul_(gram).sum(2) / w
        return d_gram, d_w * grad[:, None]


def coding_rate(z: Tensor, eps: float = 0.5) -> Tensor:
    """Expansion R(Z) = ½·logdet(I + d/(nε)·ZᵀZ) of unit rows z (n, d), in at least float32. ε is not squared."""
    _check(z=(z, "n d"))
    n, d = z.shape
    with torch.autocast(z.device.type, enabled=False):
        z = _precise(z)
        gram = z @ z.T if n < d else z.T @ z  # both give the same determinant
        return _logdet(_cholesky(gram * (d / (max(n, 1) * eps)))) / 2


def class_coding_rate(z: Tensor, membership: Labels, eps: float = 0.5) -> Tensor:
    """Compression Rc(Z, P) = Σⱼ nⱼ/(2n)·logdet(I + d/(nⱼε)·Zᵀ·Diag(Pⱼ)·Z), with nⱼ = Σᵢ Pᵢⱼ + 1e-8.

    z: unit rows (n, d). membership: P (n, K), or labels (n,). Computed in at least float32; 0 for no rows.
    """
    membership = torch.as_tensor(membership)
    _check(z=(z, "n d"), membership=(membership, "n" if membership.ndim == 1 else "n K"))
    n, d = z.shape
    with torch.autocast(z.device.type, enabled=False):
        z = _precise(z)
        if n == 0:
            return z.sum()
        if membership.ndim == 1 and n <= 2 * d:
            # Hard classes are diagonal blocks of one Gram matrix, so one factorisation holds every determinant.
            same = _beside(torch.eq(membership[:, None], membership), z)
            size = same.sum(1).to(z.dtype) + 1e-8
            factor = _cholesky(z @ z.T * same * (d / (size * eps)))
            return (size * factor.diagonal().log()).sum() / n
        if membership.ndim == 1:
            membership = torch.eq(membership[:, None], membership.unique())
        p = _beside(membership, z).to(z.dtype).T  # (K, n)
        size = p.sum(1) + 1e-8
        w = p * (d / (size[:, None] * eps))
        logdets = _WeightedLogdet.apply(z @ z.T, w) if n <= d else _logdet(_cholesky(z.T * w[:, None] @ z))
        return (size * logdets).sum() / (2 * n)


def ssr2_terms(z: Tensor, labels: Labels, membership: Labels | None = None, eps: float = 0.5) -> tuple[Tensor, Tensor]:
    """The two terms of the SSR² loss, (expansion, compression). Their sum is negative when all is well.

    z: unit rows (2B, d). labels: (2B,). membership: (2B, K) or clusters (2B,), read on unlabelled rows; None in the warm-up.
        warm-up:  -R(all)/(2B),  Rc(labelled)/B
        after it: -R(all)/(2B),  [Rc(labelled) + Rc(unlabelled, membership)]/(2B)
    """
    labels = torch.as_tensor(labels)
    _check(z=(z, "n d"), labels=(labels, "n"))
    known = labels >= 0
    compression = class_coding_rate(_rows(z, known), labels[known], eps)
    if membership is None:
        compression = 2 * compression
    else:
        membership = torch.as_tensor(membership)
        _check(z=(z, "n d"), membership=(membership, "n" if membership.ndim == 1 else "n K"))
        compression = compression + class_coding_rate(_rows(z, ~known), _rows(membership, ~known), eps)
    return -coding_rate(z, eps) / len(z), compression / len(z)


# Classifiers and co-teaching


def label_loss(logits: Tensor, labels: Labels, temperature: float = 0.1) -> Tensor:
    """Mean CE(logits/τ, label) over the rows that have a label, 0 if none has. logits: (n, K). labels: (n,)."""
    labels = _beside(torch.as_tensor(labels), logits).long()
    _check(logits=(logits, "n K"), labels=(labels, "n"))
    total = F.cross_entropy(_precise(logits) / temperature, labels, ignore_index=-1, reduction="sum")
    return total / (labels >= 0).sum().clamp(min=1)


def teacher_temperature(epoch: int, start: float = 0.035, end: float = 0.02) -> float:
    """τₜ: linear from `start` at epoch 0 to `end` at epoch 29, then constant."""
    return start + (end - start) * min(epoch, 29) / 29


def classifier_loss(
    logits: Tensor,
    labels: Labels,
    teacher: float,
    student: float = 0.05,
    supervised_weight: float = 0.2,
    entropy_weight: float = 2.0,
) -> Tensor:
    """λ·CE(logits/0.1, labels) + (1-λ)·(distillation + w·(log K - H(p̄))). logits: (2B, K). labels: (2B,).

    The form is SimGCD's and the defaults are SSR²-GCD's. SimGCD has student = 0.1, λ = 0.35 and w from 1 to 4.
    Distillation is the cross-entropy from the other view's detached softmax(logits/teacher) to p = softmax(logits/student);
    p̄ is the mean of p over the rows.
    """
    _check(logits=(logits, "2B K"), labels=(torch.as_tensor(labels), "2B"))
    n, k = logits.shape
    logits = _precise(logits)
    log_p = (logits / student).log_softmax(1)
    distillation = -((_other_view(logits.detach()) / teacher).softmax(1) * log_p).sum(1).mean()
    log_mean = log_p.logsumexp(0) - math.log(n)
    imbalance = math.log(k) + (log_mean.exp() * log_mean).sum()
    return supervised_weight * label_loss(logits, labels) + (1 - supervised_weight) * (distillation + entropy_weight * imbalance)


class MostConfident:
    """`select_confident` for logits that arrive in consecutive blocks of rows, so that the whole matrix need never exist."""

    def __init__(self, per_class: int, temperature: float = 0.01) -> None:
        self.per_class = per_class
        self.temperature = temperature
        self.n = 0
        self.scores = torch.empty(0)  # (K, per_class): each class's best so far, and their rows
        self.rows = torch.empty(0, dtype=torch.long)

    @torch.no_grad()
    def add(self, logits: Tensor) -> None:
        _check(logits=(logits, "N K"))
        p = (_precise(logits) / self.temperature).softmax(1).T  # (K, rows)
        index = torch.arange(self.n, self.n + len(logits), device=p.device).expand_as(p)
        if self.n:
            p, index = torch.cat([self.scores, p], 1), torch.cat([self.rows, index], 1)
        self.scores, best = p.topk(min(self.per_class, p.shape[1]), sorted=False)
        self.rows = index.gather(1, best)
        self.n += len(logits)

    def labels(self) -> Tensor:
        named = self.rows.cpu()  # MPS cannot reduce integers before macOS 15
        classes = torch.arange(len(named))[:, None].expand_as(named)
        return torch.full((self.n,), -1).scatter_reduce(0, named.flatten(), classes.flatten(), "amax").to(self.rows.device)


def select_confident(logits: Tensor | Iterable[Tensor], per_class: int, temperature: float = 0.01) -> Tensor:
    """Co-teaching labels (N,): each class names the `per_class` rows with its highest softmax(logits/τ), the rest get -1.

    A row named by several classes goes to the highest class index. logits: (N, K), or its consecutive blocks of rows.
    """
    chosen = MostConfident(per_class, temperature)
    for block in [logits] if isinstance(logits, Tensor) else logits:
        chosen.add(block)
    return chosen.labels()


# Contrastive losses


def _pair_loss(similarity: Tensor) -> Tensor:
    """Mean over i of -log(exp(s[i, i']) / Σ_{j≠i} exp(s[i, j])), with i' the other view. similarity: (2B, 2B)."""
    other = _other_view(torch.arange(len(similarity), device=similarity.device))
    return F.cross_entropy(_precise(similarity).masked_fill(_eye(similarity), -math.inf), other)


def info_nce(z: Tensor, temperature: float = 1.0) -> Tensor:
    """GCD's Lᵤ: the mean of -log(exp(zᵢ·zᵢ'/τ) / Σ_{j≠i} exp(zᵢ·zⱼ/τ)). z: unit rows (2B, d)."""
    _check(z=(z, "2B d"))
    return _pair_loss(z @ z.T / temperature)


def vlc_supervised_loss(v: Tensor, labels: Labels, temperature: float = 0.07, supcon: bool = False) -> Tensor:
    """VLC's Eq. 1: the mean over i, and over the other rows p of i's class, of -log(exp(vᵢ·vₚ/τ) / Σⱼ exp(vᵢ·vⱼ/τ)).

    j runs over the other classes, as printed, so the value can be negative. With `supcon` it runs over all rows but i,
    which is GCD's Lₛ. v: unit rows (n, d). labels: (n,). Unlabelled rows take no part, nor does an anchor with no p or no j.
    """
    labels = torch.as_tensor(labels)
    _check(v=(v, "n d"), labels=(labels, "n"))
    v, labels = _precise(_rows(v, labels >= 0)), _beside(labels[labels >= 0], v)
    similarity = v @ v.T / temperature
    same = labels[:, None] == labels
    positive = same & ~_eye(v)
    denominator = ~_eye(v) if supcon else ~same
    valid = positive.any(1) & denominator.any(1)
    log_sum = similarity.masked_fill(~denominator & valid[:, None], -math.inf).logsumexp(1)
    per_row = log_sum - (similarity * positive).sum(1) / positive.sum(1).clamp(min=1)
    return (per_row * valid).sum() / valid.sum().clamp(min=1)


def contrastive_loss(z: Tensor, labels: Labels, supervised_weight: float = 0.35) -> Tensor:
    """GCD's (1-λ)·Lᵤ + λ·Lₛ, at τ = 1 and 0.07. z: unit rows (2B, d). labels: (2B,)."""
    _check(z=(z, "2B d"), labels=(torch.as_tensor(labels), "2B"))
    return (1 - supervised_weight) * info_nce(z) + supervised_weight * vlc_supervised_loss(z, labels, supcon=True)


def cross_fusion_loss(v: Tensor, t: Tensor, temperature: float = 1.0) -> Tensor:
    """VLC's Eq. 2: InfoNCE on the similarity vᵢ·vⱼ + tᵢ·tⱼ + cᵢ·cⱼ, with c = v + t. v, t: unit rows (2B, d)."""
    _check(v=(v, "2B d"), t=(t, "2B d"))
    fused = torch.cat([v, t, v + t], 1)
    return _pair_loss(fused @ fused.T / temperature)


def separate_fusion_loss(v: Tensor, t: Tensor, temperature: float = 1.0) -> Tensor:
    """VLC's Table 3, row 3: the three terms of Eq. 2 as three InfoNCE losses, summed. v, t: unit rows (2B, d)."""
    _check(v=(v, "2B d"), t=(t, "2B d"))
    return info_nce(v, temperature) + info_nce(t, temperature) + info_nce(v + t, temperature)


# Between the modalities


def clip_loss(v: Tensor, t: Tensor, scale: float = 100.0) -> Tensor:
    """TextGCD's alignment, image to text: the mean of -log(exp(s·vᵢ·tᵢ) / Σⱼ exp(s·vᵢ·tⱼ)). v, t: unit rows (2B, d)."""
    _check(v=(v, "n d"), t=(t, "n d"))
    return F.cross_entropy(scale * _precise(v @ t.T), torch.arange(len(v), device=v.device))


def cico_loss(v: Tensor, t: Tensor, labels: Labels, temperature: float = 0.4) -> Tensor:
    """CICO (SSR²-GCD's Eq. 13): the mean of ½·(KL(sᵗ‖sᵛ) + KL(sᵛ‖sᵗ)). v, t: unit rows (2B, d). labels: (2B,).

    s is the softmax of a row's cosines, over τ, to its modality's anchors: the detached means of the batch's labelled classes.
    """
    labels = torch.as_tensor(labels)
    _check(v=(v, "n d"), t=(t, "n e"), labels=(labels, "n"))
    members = _beside(labels[labels >= 0].unique()[:, None] == labels, v)  # (classes, 2B)
    log_v, log_t = (
        (z @ F.normalize(members.to(z.dtype) @ z.detach(), dim=1).T / temperature).log_softmax(1)
        for z in (_precise(v), _precise(t))
    )
    return ((log_v.exp() - log_t.exp()) * (log_v - log_t)).sum(1).mean() / 2
