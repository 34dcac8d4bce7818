"""Which photos to label next."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssr2_vlc.cluster import sample
from ssr2_vlc.discovery import space

CANDIDATES = 1500
AFFECTED = 5000
REACHED = 10  # the neighbours that a label speaks for


def _as_clustered(z: Tensor, labels: Tensor) -> Tensor:
    """The rows whitened and smoothed, so that near ones are of one class and not merely of one pose or background."""
    known = labels >= 0
    labels = labels.masked_scatter(known, labels[known].unique(return_inverse=True)[1])
    reduced = space.principal(z)(z)
    whitened = reduced @ space.whitening(reduced, labels, space.nearest(reduced, reduced, 3, skip_self=True)[1])
    return space.Graph(F.normalize(whitened, dim=1)).smoothed


def label_next(z: Tensor, confidence: Tensor, labels: Tensor, is_open: Tensor, count: int) -> Tensor:
    """Up to `count` of the open rows, the most telling first. z: unit rows (N, d). labels: (N,), -1 where unlabelled.

    A label helps the doubtful rows that are nearer to it than to any earlier label. Each pick is the row i with the largest
    Σⱼ (1 - confidenceⱼ)·max(0, s(i, j) - s(j, its nearest label)), and then counts as a label, which keeps the list varied.
    s = exp(-distance / the usual distance to a row's tenth neighbour).
    """
    rows, known = is_open.nonzero()[:, 0], (labels >= 0).nonzero()[:, 0]
    if len(rows) < 2:
        return rows
    rows, known = rows[sample(len(rows), AFFECTED)], known[sample(len(known), AFFECTED)]
    used = torch.cat([rows, known])
    affected, labelled = _as_clustered(z[used], labels[used]).split([len(rows), len(known)])
    reach = (1 - space.nearest(affected, affected, REACHED, skip_self=True)[0][:, -1].median()).clamp(min=1e-6)

    def likeness(cosines: Tensor) -> Tensor:
        return ((cosines - 1) / reach).exp()

    candidates = sample(len(rows), CANDIDATES)
    helps = likeness(affected[candidates] @ affected.T)
    covered = likeness(space.nearest(affected, labelled, 1)[0][:, 0]) if len(known) else torch.zeros(len(rows))
    doubt = 1.001 - confidence[rows]
    picks: list[int] = []
    for _ in range(min(count, len(candidates))):
        gains = (helps - covered).clamp_(min=0) @ doubt
        gains[picks] = -1
        picks.append(int(gains.argmax()))
        covered = covered.maximum(helps[picks[-1]])
    return rows[candidates[picks]]
