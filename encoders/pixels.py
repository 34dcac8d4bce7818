"""What an image model expects of a photo: its size, how it is made square, and its colour statistics."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

IMAGENET_COLOURS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CLIP_COLOURS = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
RESAMPLING = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3}  # Pillow's numbers


class Framing(NamedTuple):
    """The arguments of `data.view`."""

    squash: bool = False  # stretch the whole photo, instead of cutting a square from it
    crop: float = 1.0  # the share of each side that the plain view keeps
    resample: int = RESAMPLING["bicubic"]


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


class Preprocessing(NamedTuple):
    colours: Colours
    size: int = 224
    framing: Framing = Framing()
    notes: Sequence[str] = ()

    def facts(self, size: int = 0) -> dict[str, Any]:
        """The fields of a `Tower`. A model that takes one `size` only is given that."""
        return {"size": size or self.size, "framing": self.framing, "notes": list(self.notes)}
