"""Which photos to label next."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cluster import sample

from .space import nearest

CANDIDATES = 1500
AFFECTED = 5000


def label_next(z: Tensor, confidence: Tensor, is_labelled: Tensor, is_open: Tensor, count: int) -> Tensor:
    """Up to `count` of the open rows, the most telling first. z: unit rows (N, d).

    A label helps the doubtful rows that are nearer to it than to any earlier label. Each pick is the row i with the largest
    Σⱼ (1 - confidenceⱼ)·max(0, cos(i, j) - cos(j, its nearest label)), and then counts as a label, which keeps the list varied.
    """
    rows = is_open.nonzero()[:, 0]
    if not len(rows):
        return rows
    z = F.normalize(z - z.mean(0), dim=1)
    candidates, affected = rows[sample(len(rows), CANDIDATES)], rows[sample(len(rows), AFFECTED)]
    cosines = z[candidates] @ z[affected].T
    covered = nearest(z[affected], z[is_labelled], 1)[0][:, 0] if is_labelled.any() else torch.zeros(len(affected))
    doubt = 1.001 - confidence[affected]
    picks: list[int] = []
    for _ in range(min(count, len(candidates))):
        gains = (cosines - covered).clamp_(min=0) @ doubt
        gains[picks] = -1
        picks.append(int(gains.argmax()))
        covered = covered.maximum(cosines[picks[-1]])
    return candidates[picks]
