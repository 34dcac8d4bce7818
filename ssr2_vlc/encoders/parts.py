"""What the families' loaders assemble a tower with."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssr2_vlc.encoders.tower import Block, Framing, PoolingHead, Tail, Tower, Trunk

IMAGENET_COLOURS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SIGLIP_2 = "google/siglip2-base-patch16-224"
CLIP_COLOURS = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
RESAMPLING = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3}  # Pillow's numbers


class Reading(NamedTuple):
    """The flags that say how a model's files are read."""

    preprocessing: str = "own"
    gelu: str = "auto"  # of a bare CLIP state dict: "quick" or "exact"

    @property
    def own_preprocessing(self) -> bool:
        """Whether its configuration of colours and framing is read."""
        return self.preprocessing != "standard"

    def framed(self, tower: Tower) -> Tower:
        """The image tower, with the framing that these flags put in place of its own."""
        if self.preprocessing == "whole":
            return replace(tower, framing=tower.framing._replace(squash=True, crop=1.0))
        if self.preprocessing == "crop":
            return replace(tower, framing=Framing(crop=224 / 256))
        return tower


class Colours(nn.Module):
    """8-bit pixels (n, S, S, 3) -> (n, 3, S, S), standardised by the encoder's own statistics."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(mean))
        self.register_buffer("std", 255 * torch.tensor(std))

    def forward(self, pixels: Tensor) -> Tensor:
        return ((pixels - self.mean) / self.std).permute(0, 3, 1, 2)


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


def split(
    stem: Sequence[nn.Module], blocks: list[Block], norm: nn.Module, projection: Tensor | None, read: str, **facts: Any
) -> Tower:
    """A tower whose last block is the tail. One that is read at its last token is causal, unless its texts are padded."""
    trunk = Trunk(nn.Sequential(*stem), blocks[:-1], causal=read == "last" and not facts.get("padded"))
    trunk.centre = not blocks[-1].post_norm
    tail = Tail(blocks[-1], norm, projection, read)
    tail.causal = trunk.causal
    return Tower(trunk.eval(), tail, **facts)


def split_at_head(stem: Sequence[nn.Module], blocks: list[Block], norm: nn.Module, head: PoolingHead, **facts: Any) -> Tower:
    """A tower whose pooling head is the tail."""
    trunk = Trunk(nn.Sequential(*stem), blocks, norm=norm)
    return Tower(trunk.eval(), Tail(head, nn.Identity(), None, "head"), **facts)


class Calling(nn.Module):
    """A library's model, called in a given way."""

    def __init__(self, model: nn.Module, call: Callable[[Any, Tensor], Tensor]) -> None:
        super().__init__()
        self.model = model
        self.call = call

    def forward(self, x: Tensor) -> Tensor:
        return self.call(self.model, x)


def _example(tower: Tower) -> Tensor:
    if tower.tokenize:
        return torch.tensor(tower.tokenize(["a photo of a red fox"]))
    return torch.randint(256, (1, tower.size, tower.size, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def frozen(layers: Sequence[nn.Module], **facts: Any) -> Tower:
    """A model that cannot be split: `layers`, from pixels or token ids to embeddings (n, d), are the trunk."""
    trunk = Trunk(nn.Sequential(*layers, nn.Unflatten(1, (1, -1))), []).eval()
    trunk.centre = False
    tower = Tower(trunk, Tail(None, nn.Identity(), torch.eye(1), "first"), **facts)
    tower.tail = Tail(None, nn.Identity(), torch.eye(trunk(_example(tower)).shape[2]), "first")
    tower.notes = [*tower.notes, "cannot be split, so it stays wholly frozen under a trained projection"]
    return tower


@torch.no_grad()
def split_if_equal(whole: Tower, split: Tower) -> Tower:
    """The split tower if it gives the whole one's embedding. timm and open_clip have more variants than could be listed."""
    ours = F.normalize(split.tail(split.trunk(_example(split))), dim=1)
    theirs = F.normalize(whole.trunk(_example(whole))[:, 0], dim=1)
    return split if ours.shape == theirs.shape and torch.allclose(ours, theirs, atol=1e-4) else whole
