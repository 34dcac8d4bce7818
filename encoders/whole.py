"""Models that cannot be split: the library's own forward pass is the trunk, and a new projection the tail."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .tower import Tail, Tower, Trunk

NOTE = "cannot be split, so it stays wholly frozen under a trained projection"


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
    """`layers` take pixels or token ids to embeddings (n, d)."""
    trunk = Trunk(nn.Sequential(*layers, nn.Unflatten(1, (1, -1))), []).eval()
    trunk.centre = False
    tower = Tower(trunk, Tail(None, nn.Identity(), torch.eye(1), "first"), **facts)
    tower.tail = Tail(None, nn.Identity(), torch.eye(trunk(_example(tower)).shape[2]), "first")
    tower.notes = [*tower.notes, NOTE]
    return tower


@torch.no_grad()
def split_if_equal(whole: Tower, split: Callable[[], Tower]) -> Tower:
    """The split tower if it gives the whole one's embedding. timm and open_clip have more variants than could be listed."""
    try:
        tower = split()
        ours = tower.tail(tower.trunk(_example(tower)))
        theirs = whole.trunk(_example(whole))[:, 0]
        equal = torch.allclose(F.normalize(ours, dim=1), F.normalize(theirs, dim=1), atol=1e-4)
    except (AttributeError, RuntimeError, TypeError, ValueError):  # a part is absent, or has another shape
        equal = False
    return tower if equal else whole
