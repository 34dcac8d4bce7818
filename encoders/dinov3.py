"""DINOv3's ViTs, whose positions enter every block as a rotation of the patches' queries and keys."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from . import hub
from .pixels import IMAGENET_COLOURS
from .tower import Reading, Tower, split


class Rotary(nn.Module):
    """(n, H, T, d/H) -> the same, with the patches turned. The class token and the registers come first, and stay."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.angles = model.rotary_emb
        self.prefix = 1 + model.config.num_register_tokens
        self.patch = model.config.patch_size

    def forward(self, x: Tensor) -> Tensor:
        prefix, patches = x[:, :, : self.prefix], x[:, :, self.prefix :]
        side = math.isqrt(patches.shape[2]) * self.patch
        cos, sin = self.angles(x.new_empty(0, 3, side, side))  # it reads only the images' shape
        first, second = patches.chunk(2, 3)
        return torch.cat([prefix, patches * cos + torch.cat([-second, first], 3) * sin], 2)


def load(name: str, reading: Reading) -> dict[str, Tower]:
    model = hub.load_model(name)
    pixels = hub.preprocessing(name, reading.own_preprocessing, IMAGENET_COLOURS)
    stem = [pixels.colours, model.embeddings]
    blocks = hub.blocks(model, Rotary(model))
    return {"image": split(stem, blocks, model.norm, None, "first", patch=model.config.patch_size, **pixels.facts())}
