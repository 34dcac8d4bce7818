"""A pretrained tower: a frozen trunk, a trained tail, the layers that they are made of, and what they expect of their inputs."""

import copy
import hashlib
import uuid
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from ssr2_vlc.encoders.graphs import Graphs
from ssr2_vlc.files import digest
from ssr2_vlc.models import is_plain
from ssr2_vlc.system import UserError

Tokenize = Callable[[list[str]], list[list[int]]]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}  # of a trunk's matrices, by precision
LEAST_COSINE = 0.9995  # to float32 on the samples, for a 16-bit residual stream: a dataset's worst image should stay above 0.999
SAMPLE_TEXTS = [
    "",
    "A photo of a bird",
    "tiger lily",
    "2012 Audi S4 sedan",
    "pug which has a short, wrinkled muzzle",
    "a brwn fx",
]


class Framing(NamedTuple):
    """The arguments of `data.view`."""

    squash: bool = False  # stretch the whole photo, instead of cutting a square from it
    crop: float = 1.0  # the share of each side that the plain view keeps
    resample: int = 3  # Pillow's number for bicubic


def hash_of(tensors: Iterable[Tensor]) -> str:
    sha256 = hashlib.sha256()
    for tensor in tensors:
        sha256.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    return sha256.hexdigest()[:16]


def fingerprint(module: nn.Module) -> str:
    """A hash of the weights, which differs between precisions too."""
    return hash_of(module.state_dict().values())


def quick_gelu(x: Tensor) -> Tensor:
    """x·sigmoid(1.702·x), OpenAI's approximation of GELU. In place where no gradient is needed."""
    if x.requires_grad:
        return F.silu(1.702 * x).div_(1.702)
    return F.silu(x.mul_(1.702), inplace=True).div_(1.702)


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
        self.kinds = {name: type(layer) for name, layer in self.named_children()}  # the libraries have subclasses of their own

    @torch.no_grad()
    def fold_quick_gelu(self) -> None:
        """QuickGELU is SiLU(1.702·x)/1.702, and a frozen block's matrices can take both factors."""
        if self.activation is not quick_gelu or self.gate:
            return
        for parameter in self.fc1.parameters():
            parameter.data = 1.702 * parameter
        self.fc2.weight.data = self.fc2.weight / 1.702
        self.activation = nn.SiLU(inplace=True)

    def _add(self, x: Tensor, branch: Tensor, index: int) -> Tensor:
        return torch.addcmul(x, branch, self.scales[index]) if self.scales else x + branch

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (self.heads, -1)).transpose(1, 2)  # (n, T, d) -> (n, H, T, d/H)

    def _mlp(self, h: Tensor) -> Tensor:
        h = h.to(next(self.fc1.parameters()).dtype)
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
        h = h.to(torch.bfloat16 if torch.is_autocast_enabled(x.device.type) else next(self.q.parameters()).dtype)
        q, k, v = (self._by_head(layer(h)) for layer in (self.q, self.k, self.v))
        if self.rotary:
            q, k = self.rotary(q), self.rotary(k)
        attended = F.scaled_dot_product_attention(q, k, v, None if mask is None else mask[:, None, None], is_causal=causal)
        return self._feed_forward(self._add(x, self.out(attended.transpose(1, 2).flatten(2)), 0))

    def has_plain_layers(self) -> bool:
        """Whether `one_query` is exact. It calls no layer on all the tokens, which a wrapper or a hook may need to see."""
        return all(is_plain(getattr(self, name), kind) for name, kind in self.kinds.items())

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

    def _attend(self, q: Tensor, x: Tensor) -> Tensor:
        """The heads' values (n, d), given their scaled queries (H, d/H)."""
        if not (is_plain(self.k) and is_plain(self.v)):
            k, v = (layer(x).unflatten(2, (self.heads, -1)) for layer in (self.k, self.v))
            return torch.einsum("nht,nthe->nhe", torch.einsum("he,nthe->nht", q, k).softmax(2), v).flatten(1)
        keys = torch.einsum("he,hed->hd", q, self.k.weight.unflatten(0, (self.heads, -1)))
        pooled = torch.bmm(keys.expand(len(x), -1, -1), x.mT).softmax(2) @ x  # (n, H, d)
        return torch.einsum("nhd,hed->nhe", pooled, self.v.weight.unflatten(0, (self.heads, -1))).flatten(1) + self.v.bias

    def forward(self, x: Tensor) -> Tensor:
        q = self.q(self.probe).view(self.heads, -1)
        h = self.out(self._attend(q * q.shape[1] ** -0.5, x))
        return h + self.fc2(self.activation(self.fc1(self.norm(h))))


class Trunk(nn.Module):
    """Everything below the tail: pixels (n, S, S, 3) from 0 to 255, or token ids (n, T) -> tokens (n, T, d).

    `norm` is a frozen layer norm after the blocks, for a tail that is not a block.
    """

    def __init__(self, stem: nn.Module, blocks: Iterable[Block], causal: bool = False, norm: nn.Module | None = None) -> None:
        super().__init__()
        self.stem = stem
        self.blocks = nn.ModuleList(blocks)
        self.norm = norm
        self.causal = causal
        self.centre = norm is None
        self.weights = ""  # the fingerprint by which stored runs know it, once it has its precision
        self.residual_dtype = torch.float32
        self.requires_grad_(False)

    def use_dtype(self, dtype: torch.dtype) -> None:
        """Set the matrices' dtype. The fingerprint is of the pretrained weights in that precision, before anything is folded."""
        linears = [layer for layer in self.blocks.modules() if isinstance(layer, nn.Linear)]
        rounded = {id(parameter) for layer in linears for parameter in layer.parameters()}
        tensors = self.state_dict(keep_vars=True).values()
        self.weights = hash_of(x.detach().to(dtype if id(x) in rounded else x.dtype) for x in tensors)
        for block in self.blocks:
            cast(Block, block).fold_quick_gelu()
        for layer in linears:
            layer.to(dtype)

    def use_residual_dtype(self, dtype: torch.dtype) -> None:
        """Set the dtype of the residual stream and the layer norms."""
        self.residual_dtype = dtype
        for block in cast(Iterable[Block], self.blocks):
            block.scales.to(dtype)
            for name in ("norm1", "norm2"):  # OpenAI's own subclass would compute in float32
                norm = getattr(block, name)
                plain = nn.LayerNorm(norm.normalized_shape, norm.eps, device="meta")
                plain.weight, plain.bias = norm.weight, norm.bias
                setattr(block, name, plain.to(dtype))

    def has_hooks(self) -> bool:
        return not all(is_plain(layer, type(layer)) for layer in self.modules())

    def forward(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        """mask: (n, T), false on padding at the end, which a causal tower never reads anyway. Gradients reach the inputs."""
        with torch.autocast(inputs.device.type, enabled=False):
            x = self.stem(inputs).to(self.residual_dtype).contiguous()
            for block in self.blocks:
                x = block(x, None if self.causal else mask, self.causal)
            x = x.float()
            if self.norm:
                x = self.norm(x)
        # In a pre-norm tower only layer norms read the residual stream, so a token's mean never matters.
        return x - x.mean(2, keepdim=True) if self.centre else x


class Tail(nn.Module):
    """The trained part: any `lower` blocks, the last block, a frozen layer norm and a projection.

    `read` says what the embedding is: the "first" token, the "last", the "mean" of all but the first `skip`, or the output
    of a pooling "head". With no block, the trunk is a whole model and its one token is projected.
    """

    block: Any
    offset: Tensor

    def __init__(
        self, block: Block | PoolingHead | None, norm: nn.Module, projection: Tensor | None, read: str, skip: int = 0
    ) -> None:
        super().__init__()
        self.block = block.requires_grad_(True) if block else None
        self.norm = norm.requires_grad_(False)
        self.lower = nn.ModuleList()
        self.before_head: nn.Module = nn.Identity()  # the frozen layer norm between those and a pooling head
        self.causal = False
        self.read = read
        self.skip = skip
        if projection is None:  # DINO and MiniLM have none of their own
            projection = torch.eye(self.block.q.in_features)
        self.projection = nn.Parameter(projection.detach().contiguous())
        self.width, self.dim = self.projection.shape
        self.register_buffer("offset", torch.zeros(self.dim))

    def last_block_fingerprint(self) -> str:
        """A hash that does not depend on the number of `lower` blocks."""
        return hash_of(x for name, x in self.state_dict().items() if not name.startswith(("lower.", "before_head.")))

    def project(self, x: Tensor) -> Tensor:
        return self.norm(x) @ self.projection - self.offset

    def _computable(self, x: Tensor) -> Tensor:
        """Autocast takes 16-bit tokens as they are, but each of its products would copy a slice anew."""
        return x.contiguous() if torch.is_autocast_enabled(x.device.type) else x.to(self.projection.dtype)

    def _below_last(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """The last block's input."""
        x = x[..., : self.width]
        if not self.lower:
            return x
        x = x.to(self.projection.dtype)
        for block in self.lower:
            x = block(x, None if self.causal else mask, self.causal)
        return self.before_head(x)

    def _one_token(self, x: Tensor, positions: Tensor | int, mask: Tensor | None) -> Tensor:
        """The last block's output (n, d) at one token of each row."""
        rows = slice(None) if isinstance(positions, int) else torch.arange(len(x), device=x.device)
        dtype = self.projection.dtype
        if not (is_plain(self.block, Block) and self.block.has_plain_layers()):
            return self.block(x.to(dtype), None if self.causal else mask, self.causal)[rows, positions]
        if self.lower:  # the trunk's own tokens have a mean of zero already
            x = x - x.mean(2, keepdim=True)
        return self.block.one_query(self._computable(x), x[rows, positions].to(dtype), mask)

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Trunk tokens (n, T, d), padded past `lengths` (n,) -> embeddings (n, dim), not normalised."""
        dtype = self.projection.dtype
        if self.block is None:
            return self.project(x[:, 0].to(dtype))

        mask = None
        if lengths is None:
            lengths = torch.full((len(x),), x.shape[1], device=x.device)
        else:
            mask = torch.arange(x.shape[1], device=x.device) < lengths[:, None]
        x = self._below_last(x, mask)
        if self.read == "head":
            return self.project(self.block(self._computable(x)))
        if self.read == "mean":
            h = self.block(x.to(dtype), mask)
            if mask is not None:
                h = h * mask[..., None]
            return self.project(h[:, self.skip :].sum(1) / (lengths[:, None] - self.skip))
        return self.project(self._one_token(x, 0 if self.read == "first" else lengths - 1, mask))

    def all_tokens(self, x: Tensor) -> Tensor:
        """An image's trunk tokens (n, T, d) -> the tower's output tokens (n, T or T + 1, dim), its embedding first."""
        x = self._below_last(x).to(self.projection.dtype)
        if self.block is None:
            return self.project(x)
        if self.read == "head":  # the tokens that the head pools never meet the projection
            return torch.cat([self.project(self.block(x))[:, None].to(x.dtype), x], 1)
        tokens = self.block(x)
        if self.read == "mean":
            tokens = torch.cat([tokens[:, self.skip :].mean(1, keepdim=True), tokens], 1)
        return self.project(tokens)

    def frozen_patches(self, x: Tensor) -> Tensor | None:
        """Those of `all_tokens` after the first, if no trained layer makes them: a head's inputs, or what x carries."""
        if self.read == "head" and not self.lower:
            return x
        if x.shape[2] > self.width:
            return x[:, 1:, self.width :]
        return None

    @torch.no_grad()
    def append(self, mean: Tensor, matrix: Tensor) -> None:
        """Fold z -> (z - mean)·matrix into the projection."""
        self.projection.copy_(self.projection @ matrix)
        self.offset.copy_((self.offset + mean) @ matrix)


@dataclass
class Tower:
    trunk: Trunk
    tail: Tail
    size: int = 0  # an image tower's own input size
    patch: int = 0  # if not 0, any multiple of this is a valid size too
    tokenize: Tokenize | None = None  # a text tower's: cut to fit, with the end token kept. Workers get it by pickle
    logit_scale: float = 100.0
    framing: Framing = field(default_factory=Framing)  # how an image tower's photos are made square
    padded: bool = False  # whether a text tower needs every text at full length, which makes it slow
    notes: list[str] = field(default_factory=list)  # what its user should be told
    frozen_tail: Tail | None = None  # the tail as it was pretrained, whose output tokens are cached with the trunk's

    def frozen_trunk(self, dtype: torch.dtype) -> Callable[..., Tensor]:
        """The function whose output is cached: inputs -> tokens (n, T, d), each followed by any frozen tail's output."""

        @torch.no_grad()
        def encode(*inputs: Tensor) -> Tensor:
            tokens = self.trunk(*inputs).to(dtype)
            if not self.frozen_tail:
                return tokens
            return torch.cat([tokens, self.frozen_tail.all_tokens(tokens).to(dtype)], 2)

        # A model that stays whole runs its library's code, which may wait for the GPU.
        can_replay = self.tail.projection.is_cuda and len(self.trunk.blocks) > 0 and not self.trunk.has_hooks()
        return Graphs(encode) if can_replay else encode

    def signature(self) -> str:
        """A hash of all that the trunk's output depends on, as it is now. No two calls agree on a trunk that has hooks."""
        hooks = uuid.uuid4() if self.trunk.has_hooks() else None
        layers = [type(layer).__qualname__ for layer in self.trunk.modules()]
        return digest(fingerprint(self.trunk), layers, hooks, self.tail.projection.device.type)

    def train_blocks(self, count: int, asked: str) -> None:
        """Move blocks from the trunk to the tail, until that has `count`. A pooling head counts as one."""
        trunk, tail = self.trunk, self.tail
        if count > len(trunk.blocks) + 1:
            raise UserError(f"{asked}: give at most {len(trunk.blocks) + 1}")
        if count == 1:
            return
        tail.lower = nn.ModuleList(list(trunk.blocks)[1 - count :]).requires_grad_(True)
        del trunk.blocks[1 - count :]
        if trunk.norm:
            tail.before_head, trunk.norm = trunk.norm, None

    def with_frozen_patches(self) -> "Tower":
        """Only a block that is read at its class token has work to be spared."""
        if self.tail.read != "first" or self.tail.block is None:
            return self
        return replace(self, frozen_tail=copy.deepcopy(self.tail).requires_grad_(False))

    def resized(self, size: int, asked: str) -> "Tower":
        """The same tower for images of another size. asked: the flag to name in an error."""
        if self.patch and size % self.patch:
            raise UserError(f"{asked}: give a multiple of {self.patch}")
        if not self.patch and size != self.size:
            raise UserError(f"{asked}: give {self.size}")
        return replace(self, size=size, framing=self.framing._replace(crop=1.0))  # the model's margin belongs to its own size

    def to(self, device: torch.device, precision: str = "fp32") -> "Tower":
        """Ready for use, in place. On a GPU the residual stream gets 16 bits too, if the embeddings hardly change."""
        if self.trunk.weights:
            return self
        self.trunk.to(device)
        self.tail.to(device)
        tries_16_bits = device.type != "cpu" and precision != "fp32" and len(self.trunk.blocks) > 0
        exact = self._embed_samples(self.trunk) if tries_16_bits else None
        self.trunk.use_dtype(DTYPES[precision])
        if exact is not None:
            lean = copy.deepcopy(self.trunk)
            lean.use_residual_dtype(DTYPES[precision])
            if F.cosine_similarity(self._embed_samples(lean), exact).min() > LEAST_COSINE:
                self.trunk = lean
        return self

    @torch.no_grad()
    def _embed_samples(self, trunk: Trunk) -> Tensor:
        """The embeddings of a few texts, or of parts of scikit-learn's two sample photos."""
        if self.tokenize:
            batches = [torch.tensor([ids]) for ids in self.tokenize(SAMPLE_TEXTS)]
        else:
            from sklearn.datasets import load_sample_images

            photos = map(Image.fromarray, load_sample_images().images)
            boxes = [(left, top, left + 224, top + 224) for left in range(0, 417, 104) for top in (0, 100, 200)]
            parts = [photo.resize((self.size, self.size), box=box) for photo in photos for box in boxes]
            batches = [torch.from_numpy(np.array(parts))]
        return torch.cat([self.tail(trunk(inputs.to(self.tail.projection.device))) for inputs in batches])
