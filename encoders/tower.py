"""A pretrained tower: a frozen trunk, a trained tail, and what it expects of its inputs."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .blocks import Block, PoolingHead
from .pixels import Framing

Tokenize = Callable[[list[str]], list[list[int]]]
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}  # of a trunk's matrices, by precision


class WeightsError(ValueError):
    """Pretrained weights cannot be had or used."""


class Reading(NamedTuple):
    """The flags that say how a model's files are read."""

    own_preprocessing: bool = True  # its configuration of colours and framing is followed
    gelu: str = "auto"  # of a bare CLIP state dict: "quick" or "exact"; "assumed" reads models as older runs did


def choose_precision(device: torch.device) -> str:
    """bf16 where the hardware has it: emulated, it is several times slower than fp32. Older cards run the trunks in fp16."""
    if device.type == "cuda":
        with torch.cuda.device(device if device.index else -1):  # -1 leaves the current card
            return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"


def fingerprint(module: nn.Module) -> str:
    """A hash of the weights, which differs between precisions too."""
    digest = hashlib.sha256()
    for tensor in module.state_dict().values():
        digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


class Trunk(nn.Module):
    """Everything below the tail: 8-bit pixels (n, S, S, 3) or token ids (n, T) -> tokens (n, T, d).

    `norm` is a frozen layer norm after the blocks, for a tail that is not a block.
    """

    def __init__(self, stem: nn.Module, blocks: Iterable[Block], causal: bool = False, norm: nn.Module | None = None) -> None:
        super().__init__()
        self.stem = stem
        self.blocks = nn.ModuleList(blocks)
        self.norm = norm
        self.causal = causal
        self.centre = norm is None
        self.requires_grad_(False)

    def use_dtype(self, dtype: torch.dtype) -> None:
        """Only the matrices: the residual stream and the layer norms stay in float32."""
        for layer in self.blocks.modules():
            if isinstance(layer, nn.Linear):
                layer.to(dtype)

    def use_bf16(self) -> None:
        self.use_dtype(torch.bfloat16)

    @torch.no_grad()
    def forward(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor:
        """mask: (n, T), false on padding at the end, which a causal tower never reads anyway."""
        with torch.autocast(inputs.device.type, enabled=False):
            x = self.stem(inputs).contiguous()
            for block in self.blocks:
                x = block(x, None if self.causal else mask, self.causal)
            if self.norm:
                x = self.norm(x)
        # In a pre-norm tower only layer norms read the residual stream, so a token's mean never matters.
        return x - x.mean(2, keepdim=True) if self.centre else x


class Tail(nn.Module):
    """The trained part: the last block, a frozen layer norm and a projection.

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
        self.read = read
        self.skip = skip
        if projection is None:  # DINO and MiniLM have none of their own
            projection = torch.eye(self.block.q.in_features)
        self.projection = nn.Parameter(projection.detach().contiguous())
        self.dim = self.projection.shape[1]
        self.register_buffer("offset", torch.zeros(self.dim))

    def _project(self, x: Tensor) -> Tensor:
        return self.norm(x) @ self.projection - self.offset

    def _computable(self, x: Tensor) -> Tensor:
        """Autocast takes 16-bit tokens as they are."""
        return x if torch.is_autocast_enabled(x.device.type) else x.to(self.projection.dtype)

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Trunk tokens (n, T, d), padded past `lengths` (n,) -> embeddings (n, dim), not normalised."""
        dtype = self.projection.dtype
        if self.block is None:
            return self._project(x[:, 0].to(dtype))
        if self.read == "head":
            return self._project(self.block(self._computable(x)))

        mask = None
        if lengths is None:
            lengths = torch.full((len(x),), x.shape[1], device=x.device)
        else:
            mask = torch.arange(x.shape[1], device=x.device) < lengths[:, None]
        if self.read == "mean":
            h = self.block(x.to(dtype), mask)
            if mask is not None:
                h = h * mask[..., None]
            return self._project(h[:, self.skip :].sum(1) / (lengths[:, None] - self.skip))
        query = x[:, 0] if self.read == "first" else x[torch.arange(len(x), device=x.device), lengths - 1]
        return self._project(self.block.one_query(self._computable(x), query.to(dtype), mask))

    def all_tokens(self, x: Tensor) -> Tensor:
        """An image's trunk tokens (n, T, d) -> the tower's output tokens (n, T or T + 1, dim), its embedding first."""
        x = x.to(self.projection.dtype)
        if self.block is None:
            return self._project(x)
        if self.read == "head":  # the tokens that the head pools never meet the projection
            return torch.cat([self(x)[:, None].to(x.dtype), x], 1)
        tokens = self.block(x)
        if self.read == "mean":
            tokens = torch.cat([tokens[:, self.skip :].mean(1, keepdim=True), tokens], 1)
        return self._project(tokens)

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
    tokenize: Tokenize | None = None  # a text tower's: cut to fit, with the end token kept
    logit_scale: float = 100.0
    framing: Framing = field(default_factory=Framing)  # how an image tower's photos are made square
    padded: bool = False  # whether a text tower needs every text at full length, which makes it slow
    notes: list[str] = field(default_factory=list)  # what its user should be told

    def resized(self, size: int, asked: str) -> "Tower":
        """The same tower for images of another size. `asked` words the flag that asks for it."""
        if self.patch and size % self.patch:
            raise WeightsError(f"{asked}: give a multiple of {self.patch}")
        if not self.patch and size != self.size:
            raise WeightsError(f"{asked}: give {self.size}")
        return replace(self, size=size, framing=self.framing._replace(crop=1.0))  # the model's margin belongs to its own size

    def to(self, device: torch.device, precision: str = "fp32") -> "Tower":
        self.trunk.use_dtype(DTYPES[precision])
        self.trunk.to(device)
        self.tail.to(device)
        return self


def split(
    stem: Sequence[nn.Module], blocks: list[Block], norm: nn.Module, projection: Tensor | None, read: str, **facts: Any
) -> Tower:
    """A tower whose last block is the tail. One that is read at its last token is causal, unless its texts are padded."""
    trunk = Trunk(nn.Sequential(*stem), blocks[:-1], causal=read == "last" and not facts.get("padded"))
    trunk.centre = not blocks[-1].post_norm
    return Tower(trunk.eval(), Tail(blocks[-1], norm, projection, read), **facts)


def split_at_head(stem: Sequence[nn.Module], blocks: list[Block], norm: nn.Module, head: PoolingHead, **facts: Any) -> Tower:
    """A tower whose pooling head is the tail."""
    trunk = Trunk(nn.Sequential(*stem), blocks, norm=norm)
    return Tower(trunk.eval(), Tail(head, nn.Identity(), None, "head"), **facts)
