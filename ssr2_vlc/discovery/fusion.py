"""An image's and its text's embeddings as one vector, for clustering."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Fusion:
    """Puts the modalities side by side, so that the cosine of two rows is the mean of theirs, weighted by trust.

    Each is centred first: what all of a modality's embeddings have in common would otherwise decide how much it counts.
    """

    means: dict[str, Tensor]  # (d,) for each modality
    trust: dict[str, float]  # which sums to 1

    @classmethod
    def of(cls, z: Mapping[str, Tensor], trust: Mapping[str, float] | None = None) -> "Fusion":
        """For the pool's unit embeddings (N, d). By default the modalities count alike."""
        means = {modality: x.mean(0) for modality, x in z.items()}
        return cls(means, dict(trust or dict.fromkeys(z, 1 / len(z))))

    def __call__(self, z: Mapping[str, Tensor]) -> Tensor:
        """Unit embeddings (n, d) by modality -> unit rows (n, Σd)."""
        blocks = []
        for modality, x in z.items():
            blocks.append(math.sqrt(self.trust[modality]) * F.normalize(x - self.means[modality], dim=1))
        return torch.cat(blocks, 1)
