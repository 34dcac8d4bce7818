"""A rough SigLIP text embedding for a third of the work, good enough to tell which texts are worth embedding exactly.

SigLIP's padding cannot be cut, but it uses few of the pads to think with. So only the words and those pads are computed. At all
other positions every block attends to the keys and values that they have on average.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssr2_vlc.encoders.tower import Tower
from ssr2_vlc.rta import TAG_PREFIX

TOKENS = 18  # that are computed, of 64
EXAMPLES = ("dog", "red car", "mountain lake", "tool", "oak tree", "musical instrument", "beetle", "woman")


class Sketch:
    """For a tower that reads its padded texts at the last position."""

    @torch.no_grad()
    def __init__(self, tower: Tower) -> None:
        assert tower.tokenize
        self.tower = tower
        self.blocks = [*tower.trunk.blocks, tower.tail.block]
        ids = torch.tensor(tower.tokenize([f"{TAG_PREFIX}{example}." for example in EXAMPLES]))
        self.usual_ids = ids.mode(0).values  # (T,)
        self.usual: list[tuple[Tensor, Tensor]] = []  # each block's keys and values (H, T, d/H)
        self.importance = torch.zeros(ids.shape[1])  # how much of what the last position reads there depends on the text

        x = tower.trunk.stem(ids)
        for block in self.blocks:
            q, k, v = block.before_attention(x)
            attention = (q[:, :, -1:] @ k.mT * q.shape[3] ** -0.5).softmax(3).mean((0, 2))  # (H, T)
            self.importance += (attention * v.std(0).norm(dim=2)).sum(0)
            self.usual.append((k.mean(0), v.mean(0)))
            x = block(x)

    @torch.no_grad()
    def __call__(self, ids: Tensor) -> Tensor:
        """Token ids (n, T) -> embeddings (n, dim), not normalised."""
        priority = self.importance + self.importance.max() * (ids != self.usual_ids)
        priority[:, -1] = torch.inf
        positions = priority.topk(min(TOKENS, ids.shape[1])).indices  # (n, TOKENS), the last position first
        x = self.tower.trunk.stem(ids).take_along_dim(positions[..., None], 1)
        for block, usual in zip(self.blocks, self.usual, strict=True):
            q, *own = block.before_attention(x)
            places = positions[:, None, :, None].expand_as(q)
            k, v = (mean.expand(len(x), -1, -1, -1).scatter(2, places, part) for mean, part in zip(usual, own, strict=True))
            x = block.after_attention(x, F.scaled_dot_product_attention(q, k, v))
        return self.tower.tail.project(x[:, 0])
