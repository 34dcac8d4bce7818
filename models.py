"""The new layers that sit on the pretrained towers: classifiers, a projection head and VLC's attention prototypes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _check(**inputs: tuple[Tensor, str]) -> None:
    """Each tensor must have its pattern's axes, such as "n d", and an axis must have one length throughout."""
    lengths: dict[str, int] = {}
    for tensor, pattern in inputs.values():
        axes = list(zip(pattern.split(), tensor.shape, strict=False))
        fits = all(lengths.setdefault(axis, length) == length for axis, length in axes)
        if not fits or tensor.ndim != len(pattern.split()):
            wanted = ", ".join(f"{name} ({', '.join(pattern.split())})" for name, (_, pattern) in inputs.items())
            got = ", ".join(f"{name} {tuple(tensor.shape)}" for name, (tensor, _) in inputs.items())
            raise ValueError(f"expected the shapes {wanted}, but got {got}")


def is_plain(layer: nn.Module, kind: type[nn.Module] = nn.Linear) -> bool:
    """Whether nothing wraps, patches or hooks the layer, so that a shortcut may read its weights instead of calling it."""
    hooks = layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks
    return type(layer) is kind and "forward" not in vars(layer) and not any(hooks)


class _Widened(torch.autograd.Function):
    """a·x for a 16-bit x, of which a few matrices at a time are converted, so that they stay in the CPU's caches."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return torch.cat([left @ right.to(left) for left, right in zip(a.split(8), x.split(8), strict=True)])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        return _times_frozen(grad, x.mT), None


def _times_frozen(a: Tensor, x: Tensor) -> Tensor:
    """a (n, H, T) times x (n, T, d), in a's precision. On a CPU a frozen x is kept for the backward pass as it was cached."""
    if x.dtype == a.dtype or torch.is_autocast_enabled(x.device.type):
        return a @ x
    if x.is_cpu and not x.requires_grad:
        return _Widened.apply(a, x)
    return a @ x.to(a)


class Classifier(nn.Module):
    """A bias-free, weight-normalised linear layer: logits = gain · cos(z, weight). Unit rows (n, d) -> (n, K)."""

    def __init__(self, dim: int, classes: int, train_gain: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(classes, dim).uniform_(-(dim**-0.5), dim**-0.5))
        self.gain = nn.Parameter(torch.ones(classes), requires_grad=train_gain)

    def forward(self, z: Tensor) -> Tensor:
        _check(z=(z, "n d"), weight=(self.weight, "K d"))
        return z @ F.normalize(self.weight, dim=1).T * self.gain

    @torch.no_grad()
    def start_at(self, z: Tensor, clusters: Tensor, kept: Sequence[int] = ()) -> None:
        """Turn the row of each of the clusters (N,) to its mean of z (N, d), less the mean of all. The `kept` rows stay.

        A row gets 1/√3, the length of a random one, since its length sets how fast it turns.
        """
        _check(z=(z, "N d"), clusters=(clusters, "N"), weight=(self.weight, "K d"))
        sums = z.new_zeros(self.weight.shape).index_add_(0, clusters, z - z.mean(0))
        means = sums / clusters.bincount(minlength=len(sums)).clamp(min=1)[:, None]
        is_set = means.norm(dim=1) > 1e-5  # an empty cluster has no direction, nor have embeddings that are all the same
        is_set[list(kept)] = False
        self.weight[is_set] = 3**-0.5 * F.normalize(means[is_set], dim=1).to(self.weight.device)

    @torch.no_grad()
    def in_blocks(self, z: Tensor) -> Iterator[Tensor]:
        """The logits of any number of rows, a block at a time, since N·K of them need not fit in memory."""
        for block in z.split(8192):
            yield self(block.to(self.weight.device))


def weighted_votes(logits: Mapping[str, Tensor], trust: Mapping[str, float], temperature: float) -> Tensor:
    """Σₘ trustₘ·softmax(logitsₘ/τ) (n, K), over the modalities' logits (n, K)."""
    return torch.stack([trust[modality] * (x / temperature).softmax(1) for modality, x in logits.items()]).sum(0)


def confidence(logits: Mapping[str, Tensor], classes: Tensor, trust: Mapping[str, float] | None = None) -> Tensor:
    """Σₘ trustₘ·softmax(logitsₘ/0.04) at each row's class (n,). By default the modalities, each (n, K), count alike."""
    trust = trust or dict.fromkeys(logits, 1 / len(logits))
    return weighted_votes(logits, trust, 0.04).gather(1, classes[:, None])[:, 0]


def vote(
    classifiers: Mapping[str, Classifier], z: Mapping[str, Tensor], trust: Mapping[str, float], temperature: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Each row's class (N,), by Σₘ trustₘ·softmax(logitsₘ/τ) over the modalities, and its `confidence`. z: unit rows (N, d)."""
    _check(**{modality: (x, f"N d_{modality}") for modality, x in z.items()})
    classes, confidences = [], []
    for blocks in zip(*(classifiers[modality].in_blocks(z[modality]) for modality in z), strict=True):
        logits = dict(zip(z, blocks, strict=True))
        classes.append(weighted_votes(logits, trust, temperature).argmax(1))
        confidences.append(confidence(logits, classes[-1], trust))
    return torch.cat(classes).cpu(), torch.cat(confidences).cpu()


class _UnitGram(torch.autograd.Function):
    """A CPU takes a few rows at a time, which stay in its caches. That is four times as fast as autograd."""

    @staticmethod
    def forward(ctx: Any, w: Tensor) -> Tensor:
        ctx.save_for_backward(w)
        ctx.rows = 1024 if w.is_cpu else max(1, len(w))
        products = [part.T @ part for part in map(F.normalize, w.split(ctx.rows))]
        ctx.dtype = products[0].dtype  # which autocast has chosen
        return torch.stack(products).sum(0, dtype=w.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (w,) = ctx.saved_tensors
        symmetric = (grad + grad.T).to(ctx.dtype)
        result = torch.empty_like(w)
        for part, out in zip(w.split(ctx.rows), result.split(ctx.rows), strict=True):
            length = part.norm(dim=1, keepdim=True)
            unit = part / length
            of_unit = (unit.to(ctx.dtype) @ symmetric).to(w.dtype)
            torch.div(of_unit - unit * (of_unit * unit).sum(1, keepdim=True), length, out=out)
        return result


def unit_gram(w: Tensor) -> Tensor:
    """WᵀW (d, d), where W is w (D, d) with each row over its length."""
    _check(w=(w, "D d"))
    return _UnitGram.apply(w)


class ProjectionHead(nn.Module):
    """DINO's head: three linear layers with GELU between them. (n, dim) -> unit rows (n, out).

    GCD adds `wide` = 65,536: a last, bias-free layer W with unit-norm rows, normalised again. A contrastive loss reads only
    inner products, and with L·Lᵀ = WᵀW the rows u·L have those of u·Wᵀ. So the result stays `out` wide, which is far faster.
    """

    def __init__(self, dim: int, out: int = 256, hidden: int = 2048, wide: int = 0) -> None:
        super().__init__()
        self.arguments = {"dim": dim, "out": out, "hidden": hidden, "wide": wide}  # that make another like it
        layers = [nn.Linear(dim, hidden), nn.Linear(hidden, hidden), nn.Linear(hidden, out)]
        for layer in layers:
            nn.init.trunc_normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)
        self.mlp = nn.Sequential(layers[0], nn.GELU(), layers[1], nn.GELU(), layers[2])
        self.last = Classifier(out, wide, train_gain=False) if wide else None

    def forward(self, x: Tensor) -> Tensor:
        _check(x=(x, "n d"))
        u = F.normalize(self.mlp(x), dim=1)
        if self.last is None:
            return u
        root = torch.linalg.cholesky_ex(unit_gram(self.last.weight)).L
        return F.normalize(u @ root, dim=1)


class Attention(nn.Module):
    """Multi-head attention with one query a sequence, equal to `nn.MultiheadAttention`.

    The key matrix is folded into the query and the value matrix is applied after pooling, so no matrix multiplies all the
    tokens. A key bias would shift all of a query's scores alike, so there is none.
    """

    def __init__(self, dim: int, heads: int, token_dim: int | None = None) -> None:
        super().__init__()
        self.heads = heads
        self.q, self.k = nn.Linear(dim, dim), nn.Linear(token_dim or dim, dim, bias=False)
        self.v, self.out = nn.Linear(token_dim or dim, dim), nn.Linear(dim, dim)
        for layer in (self.q, self.k, self.v):
            nn.init.xavier_uniform_(layer.weight, gain=0.5**0.5)
        for layer in (self.q, self.v, self.out):
            nn.init.zeros_(layer.bias)

    def forward(self, query: Tensor, tokens: Tensor, frozen_tokens: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """query (n, dim), tokens (n, T, token_dim) -> the output (n, dim) and the weights (n, T), averaged over heads.

        `frozen_tokens` act as if joined to the end of `tokens`. Kept apart, they are spared a gradient.
        """
        _check(query=(query, "n d"), tokens=(tokens, "n T e"))
        if frozen_tokens is not None:
            _check(tokens=(tokens, "n T e"), frozen_tokens=(frozen_tokens, "n P e"))
        q = self.q(query).unflatten(1, (self.heads, -1))  # (n, H, dim/H)
        if not (is_plain(self.k) and is_plain(self.v)):
            return self._unfolded(q, tokens if frozen_tokens is None else torch.cat([tokens, frozen_tokens.to(tokens)], 1))

        folded = torch.einsum("nhe,hed->nhd", q * q.shape[2] ** -0.5, self.k.weight.unflatten(0, (self.heads, -1)))
        if frozen_tokens is None:
            weights = (folded @ tokens.mT).softmax(2)  # (n, H, T)
            pooled = weights @ tokens
        else:
            count = tokens.shape[1]
            if torch.is_autocast_enabled("cpu"):  # each of its products would copy a slice anew
                frozen_tokens = frozen_tokens.contiguous()
            weights = torch.cat([folded @ tokens.mT, _times_frozen(folded, frozen_tokens.mT)], 2).softmax(2)
            pooled = weights[..., :count] @ tokens + _times_frozen(weights[..., count:], frozen_tokens)
        values = torch.einsum("nhd,hed->nhe", pooled, self.v.weight.unflatten(0, (self.heads, -1)))
        return self.out(values.flatten(1) + self.v.bias), weights.mean(1)

    def _unfolded(self, q: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        k, v = (layer(tokens).unflatten(2, (self.heads, -1)) for layer in (self.k, self.v))
        weights = torch.einsum("nhe,nthe->nht", q * q.shape[2] ** -0.5, k).softmax(2)
        return self.out(torch.einsum("nht,nthe->nhe", weights, v).flatten(1)), weights.mean(1)


class ImagePrototype(nn.Module):
    """VLC's v: self-attention over an image's output tokens (n, T, d), read at the class token -> unit rows (n, d).

    With `residual` the layer's output starts at zero and is added to the class token, so v starts as the frozen embedding.
    `kind` gives Table 4's other rows: "head" is a projection head on the class token, "none" the class token itself.
    """

    def __init__(self, dim: int, heads: int = 8, kind: str = "attention", residual: bool = False) -> None:
        super().__init__()
        self.arguments = {"dim": dim, "heads": heads, "kind": kind, "residual": residual}  # that make another like it
        self.residual = residual
        self.attention = Attention(dim, math.gcd(dim, heads)) if kind == "attention" else None
        self.head = ProjectionHead(dim, dim) if kind == "head" else nn.Identity()
        if residual and self.attention:
            nn.init.zeros_(self.attention.out.weight)

    def forward(self, tokens: Tensor, frozen_tokens: Tensor | None = None) -> Tensor:
        _check(tokens=(tokens, "n T d"))
        h = tokens[:, 0]
        if self.attention is None:
            return F.normalize(self.head(h).float(), dim=1)
        v = self.attention(h, tokens, frozen_tokens)[0]
        return F.normalize((h + v if self.residual else v).float(), dim=1)


class TextPrototype(nn.Module):
    """VLC's t: cross-attention from the image embedding h (n, d) to its k words (n, k, word_dim).

    Returns unit rows (n, d) and the words' weights (n, k). `kind` gives Table 4's other rows: "mean" averages the words
    (and needs word_dim = d), "mean-head" adds a projection head.
    """

    def __init__(self, dim: int, word_dim: int, heads: int = 8, kind: str = "attention") -> None:
        super().__init__()
        self.attention = Attention(dim, math.gcd(dim, heads), word_dim) if kind == "attention" else None
        self.head = ProjectionHead(word_dim, dim) if kind == "mean-head" else nn.Identity()

    def forward(self, h: Tensor, words: Tensor) -> tuple[Tensor, Tensor]:
        _check(h=(h, "n d"), words=(words, "n k e"))
        if self.attention is None:
            t, weights = self.head(words.mean(1)), words.new_full(words.shape[:2], 1 / words.shape[1])
        else:
            t, weights = self.attention(h, words)
        return F.normalize(t.float(), dim=1), weights
