"""The layers that every family's weights are poured into, each with a cheap way to compute one token alone."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def quick_gelu(x: Tensor) -> Tensor:
    """x·sigmoid(1.702·x), OpenAI's approximation of GELU. In place where no gradient is needed."""
    if x.requires_grad:
        return F.silu(1.702 * x).div_(1.702)
    return F.silu(x.mul_(1.702), inplace=True).div_(1.702)


def unfuse(weight: Tensor, bias: Tensor | None, parts: int = 3) -> list[nn.Linear]:
    """The separate layers of a fused one, such as q, k and v."""
    layers = []
    for index, matrix in enumerate(weight.chunk(parts)):
        layer = nn.Linear(matrix.shape[1], matrix.shape[0], bias=bias is not None, device="meta")
        layer.weight = nn.Parameter(matrix.detach().clone())
        if bias is not None:
            layer.bias = nn.Parameter(bias.chunk(parts)[index].detach().clone())
        layers.append(layer)
    return layers


class Block(nn.Module):
    """A transformer block.

    linears: q, k, v, the attention's output, and the MLP's two. scales: DINOv2's gains on the two branches.
    post_norm: BERT's order of layer norms. gate: makes the MLP fc2(activation(gate(x))·fc1(x)), as in SwiGLU.
    rotary: turns queries and keys (n, H, T, d/H) by their positions, as in DINOv3; it must leave the first token alone.
    """

    def __init__(
        self,
        linears: Sequence[nn.Linear],
        norms: Sequence[nn.LayerNorm],
        heads: int,
        activation: Callable[[Tensor], Tensor],
        scales: Sequence[nn.Parameter] = (),
        post_norm: bool = False,
        gate: nn.Linear | None = None,
        rotary: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out, self.fc1, self.fc2 = linears
        self.norm1, self.norm2 = norms
        self.scales = nn.ParameterList(scales)
        self.heads = heads
        self.activation = activation
        self.post_norm = post_norm
        self.gate = gate
        self.rotary = rotary

    def _add(self, x: Tensor, branch: Tensor, index: int) -> Tensor:
        return torch.addcmul(x, branch, self.scales[index]) if self.scales else x + branch

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (self.heads, -1)).transpose(1, 2)  # (n, T, d) -> (n, H, T, d/H)

    def _mlp(self, h: Tensor) -> Tensor:
        h = h.to(self.fc1.weight.dtype)
        if self.gate:
            return self.fc2(self.activation(self.gate(h)) * self.fc1(h))
        return self.fc2(self.activation(self.fc1(h)))

    def _feed_forward(self, x: Tensor) -> Tensor:
        if self.post_norm:
            h = self.norm1(x)
            return self.norm2(h + self._mlp(h))
        return self._add(x, self._mlp(self.norm2(x)), 1)

    def forward(self, x: Tensor, mask: Tensor | None = None, causal: bool = False) -> Tensor:
        """x: (n, T, d). mask: (n, T), false on padding. -> (n, T, d)"""
        h = x if self.post_norm else self.norm1(x)
        h = h.to(torch.bfloat16 if torch.is_autocast_enabled(x.device.type) else self.q.weight.dtype)
        q, k, v = (self._by_head(layer(h)) for layer in (self.q, self.k, self.v))
        if self.rotary:
            q, k = self.rotary(q), self.rotary(k)
        attended = F.scaled_dot_product_attention(q, k, v, None if mask is None else mask[:, None, None], is_causal=causal)
        return self._feed_forward(self._add(x, self.out(attended.transpose(1, 2).flatten(2)), 0))

    def one_query(self, x: Tensor, query: Tensor, mask: Tensor | None = None) -> Tensor:
        """The block's output (n, d) at one token, `query` (n, d), of zero-mean tokens x (n, T, d).

        The key matrix is folded into the query and the value matrix is applied after pooling, so no matrix multiplies all
        the tokens. The layer norm is folded too: what is left of it is one number a token.
        """
        norm = self.norm1
        variance = torch.linalg.vector_norm(x, dim=2).to(query.dtype).square() / x.shape[2]
        inverse_std = (variance + norm.eps).rsqrt()[:, None]  # (n, 1, T)
        q = self.q(norm(query)).unflatten(1, (self.heads, -1))  # (n, H, d/H)
        scale = q.shape[2] ** -0.5
        if self.rotary:  # each key turns by its own angle, so the key matrix cannot be folded
            keys = self.rotary(self._by_head(self.k(norm(x.to(query.dtype)))))
            scores = torch.einsum("nhe,nhte->nht", q * scale, keys)
        else:
            keys = (self.k.weight * (norm.weight * scale)).unflatten(0, (self.heads, -1))
            scores = torch.einsum("nhe,hed->nhd", q, keys) @ x.mT * inverse_std  # (n, H, T); biases shift all T scores alike
        if mask is not None:
            scores = scores.masked_fill(~mask[:, None], -torch.inf)
        pooled = (scores.softmax(2) * inverse_std) @ x  # (n, H, d)
        values = torch.einsum("nhd,hed->nhe", pooled, (self.v.weight * norm.weight).unflatten(0, (self.heads, -1)))
        return self._feed_forward(self._add(query, self.out(values.flatten(1) + self.v(norm.bias)), 0))


class PoolingHead(nn.Module):
    """SigLIP's head: attention from one learnt query, the probe, then a residual MLP. Tokens (n, T, d) -> (n, d).

    linears: as in `Block`. The key matrix is folded into the probe, once for the whole batch.
    """

    def __init__(
        self, probe: Tensor, linears: Sequence[nn.Linear], norm: nn.Module, heads: int, activation: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__()
        self.probe = nn.Parameter(probe.detach())
        self.q, self.k, self.v, self.out, self.fc1, self.fc2 = linears
        self.norm = norm
        self.heads = heads
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        q = self.q(self.probe).view(self.heads, -1)  # (H, d/H)
        keys = torch.einsum("he,hed->hd", q * q.shape[1] ** -0.5, self.k.weight.unflatten(0, (self.heads, -1)))
        pooled = torch.bmm(keys.expand(len(x), -1, -1), x.mT).softmax(2) @ x  # (n, H, d)
        values = torch.einsum("nhd,hed->nhe", pooled, self.v.weight.unflatten(0, (self.heads, -1)))
        h = self.out(values.flatten(1) + self.v.bias)
        return h + self.fc2(self.activation(self.fc1(self.norm(h))))
