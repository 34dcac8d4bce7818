"""Rows that must not make a class of their own: near-duplicates, outliers, and rows of classes that the fit never saw.

Distances are 1 - cosine, and a row's isolation is its mean distance to its nearest neighbours. A burst is a group of
near-duplicates. Labels are (N,), -1 where unlabelled.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ssr2_vlc.cluster import class_means, sample
from ssr2_vlc.discovery.space import NARROW, components, labelled_rows, nearest
from ssr2_vlc.discovery.widths import guessed_width

BURST_WIDTHS = (0.02, 0.05, 0.1, 0.17, 0.25)  # as shares of the distance between two images of one class
KNN = 3  # neighbours in a row's isolation
SMALLEST_CLASS = 4  # so many rows that lie together are a class
TOGETHER = 0.6  # their distance to each other, at most, as a share of that to the labels
CLOSER = 0.06  # the least `_closer` of a row of an unseen class
AreAlike = Callable[[Tensor, Tensor], Tensor]  # whether the pictures of these pairs of rows (P,) are nearly the same


def class_width(z: Tensor, labels: Tensor, has_pictures: bool = False) -> float:
    """The median distance between two labelled rows of one class. With few such pairs, twice that to a row's near neighbours.

    Then only the pictures could tell a small, clear class from a burst. Without them it is a class.
    """
    known = labelled_rows(labels, 3000)
    first, second = (labels[known, None] == labels[known]).triu(1).nonzero().T
    pairs = sample(len(first), 20_000)
    distances = (z[known[first[pairs]]] - z[known[second[pairs]]]).square().sum(1) / 2
    within = distances[distances > 1e-10]  # copies say nothing of a class
    if len(within) >= 3:
        return float(within.median())
    distinct = z[sample(len(z), 3000)].unique(dim=0)
    width = 2 * float(1 - nearest(distinct, distinct, KNN, skip_self=len(distinct) > 1)[0][:, -1].median())
    return width if has_pictures else min(width, guessed_width(distinct, width))


def _components(is_linked: Tensor, neighbours: Tensor) -> Tensor:
    return components(is_linked.nonzero()[:, 0], neighbours[is_linked], len(is_linked))


def _first_of_each(groups: Tensor, rank: Tensor) -> Tensor:
    """For each row (N,), the row of its group with the lowest rank; of several, the first."""
    order = rank.argsort(stable=True)
    first = np.unique(groups[order].numpy(), return_index=True)[1]
    return order[first][groups.unique(return_inverse=True)[1]]


def bursts(z: Tensor, width: float, are_alike: AreAlike | None = None) -> Tensor:
    """A number (N,) that near-duplicates share. z: distinct unit rows. width: that of a class.

    A burst is much narrower than a class, and stands apart: it gains no row when the reach grows by half. An encoder hardly
    sees a small subject on a fixed scene, so where there are pictures, they must be alike too.
    """
    groups = torch.arange(len(z))
    if len(z) < 2 or z.shape[1] <= NARROW:  # in few dimensions, distinct points often lie that near by chance
        return groups
    cosines, neighbours = nearest(z, z, 16, skip_self=True)
    if are_alike:
        is_near = 1 - cosines < 1.5 * max(BURST_WIDTHS, default=0) * width
        cosines[is_near] = cosines[is_near].where(are_alike(is_near.nonzero()[:, 0], neighbours[is_near]), -torch.inf)
    for share in BURST_WIDTHS:
        reach = share * width
        near, wider = (_components(1 - cosines < within, neighbours) for within in (reach, 1.5 * reach))
        means, sizes = class_means(z, near, int(near.max()) + 1)
        is_narrow = 1 - means.square().sum(1) < reach  # the mean distance between its rows
        is_burst = is_narrow[near] & (sizes[near] == torch.bincount(wider)[wider])
        groups = torch.where(is_burst, _first_of_each(near, torch.zeros(len(z))), groups)
    return groups


def representatives_of(groups: Tensor, labels: Tensor, rank: Tensor) -> Tensor:
    """For each row (N,), the row that stands for its group: a labelled one if there is any, and then by `rank`, from 0 to 2.

    A labelled row never follows a row with another label.
    """
    chosen = _first_of_each(groups, rank + 3 * (labels < 0))
    own_label = _first_of_each(groups * (int(labels.max()) + 2) + labels + 1, rank)
    return torch.where(labels >= 0, own_label, chosen)


def _thresholds(neighbours: Tensor, candidates: Tensor, isolation: Tensor) -> Tensor:
    """Each row's outlier threshold (n,): the greatest isolation in its group, or 0 if that is too small for a class.

    A group is made of the candidates (n,) that are among each other's `neighbours` (n, m).
    """
    is_mutual = (neighbours[neighbours] == torch.arange(len(neighbours))[:, None, None]).any(2)
    groups = _components(is_mutual & candidates[:, None] & candidates[neighbours], neighbours)
    is_class = torch.bincount(groups) >= SMALLEST_CLASS
    greatest = torch.zeros(len(is_class)).scatter_reduce(0, groups, isolation, "amax")
    return (greatest * is_class)[groups]


class Neighbourhood(NamedTuple):
    """The unit rows that others are measured against, and what is usual among them."""

    rows: Tensor  # (n, d)
    labelled: Tensor  # (n,) bool
    limits: Tensor  # (3,): alone, somewhat alone, and far from every labelled row
    thresholds: Tensor  # (n,): each row's outlier threshold, from `_thresholds`

    @classmethod
    def fit(cls, unit: Tensor, labels: Tensor) -> tuple["Neighbourhood", Tensor]:
        """Also returns which of the rows (n,) are outliers."""
        known = labels >= 0
        if len(unit) < 4 * KNN:
            return cls(unit, known, torch.full((3,), torch.inf), torch.zeros(len(unit))), torch.zeros_like(known)
        cosines, neighbours = nearest(unit, unit, 2 * KNN, skip_self=True)
        isolation = 1 - cosines[:, :KNN].mean(1)
        median = isolation.median()
        spread = isolation.quantile(0.75) - isolation.quantile(0.25)

        # A labelled row's distance to the other classes shows how far from all labels a new class may lie.
        far = torch.tensor(2.0)
        if known.any():
            some = labelled_rows(labels, 1000)
            to_others = (1 - unit[some] @ unit[known].T).masked_fill(labels[some, None] == labels[known], 2).amin(1)
            far = to_others.quantile(0.5) + 1.7 * (to_others.quantile(0.9) - to_others.quantile(0.5))

        limits = torch.stack([median + (2.5 * spread).maximum(0.5 * median), median + 0.3 * spread, far])
        neighbourhood = cls(unit, known, limits, torch.zeros(len(unit)))
        to_labels = neighbourhood._to_labels(unit)
        is_outlier = neighbourhood._are_outliers(to_labels, isolation) & ~known

        # A whole class can be far from the labels and more varied than the others.
        thresholds = _thresholds(neighbours, isolation < TOGETHER * to_labels, isolation)
        return neighbourhood._replace(thresholds=thresholds), is_outlier & (isolation > thresholds)

    def _to_labels(self, unit: Tensor) -> Tensor:
        if not self.labelled.any():
            return torch.ones(len(unit))
        return 1 - nearest(unit, self.rows[self.labelled], 1)[0][:, 0]

    def _are_outliers(self, to_labels: Tensor, isolation: Tensor) -> Tensor:
        isolated, somewhat_isolated, far = self.limits
        return (isolation > isolated) | ((to_labels > far) & (isolation > somewhat_isolated))

    def of(self, rows: Tensor) -> "Neighbourhood":
        return Neighbourhood(self.rows[rows], self.labelled[rows], self.limits, self.thresholds[rows])

    def outliers(self, unit: Tensor) -> Tensor:
        """Which other rows (m,) are isolated from these, or somewhat isolated and far from every labelled row."""
        cosines, neighbours = nearest(unit, self.rows, KNN)
        isolation = 1 - cosines.mean(1)
        return self._are_outliers(self._to_labels(unit), isolation) & (isolation > self.thresholds[neighbours[:, 0]])


def _closer(z: Tensor, peers: Tensor, others: Tensor) -> Tensor:
    """log(distance to the nearest `others` / distance to the nearest of z[peers]) (m,), averaged with that of those nearest."""
    cosines, found = nearest(z, z[peers], KNN + 1)
    is_itself = peers[found] == torch.arange(len(z))[:, None]
    cosines, places = cosines.masked_fill(is_itself, -2).topk(KNN)
    to_each_other = (1 - cosines.mean(1)).clamp(min=1e-6)
    to_others = (1 - nearest(z, others, KNN)[0].mean(1)).clamp(min=1e-6)
    closer = (to_others / to_each_other).log()
    return (closer + closer[peers[found.gather(1, places)]].mean(1)) / 2


def _some_of_each(clusters: Tensor, counts: Tensor) -> Tensor:
    """Up to counts[c] random rows of each cluster c."""
    rows = torch.randperm(len(clusters), generator=torch.Generator().manual_seed(0))
    return torch.cat([rows[clusters[rows] == c][:count] for c, count in enumerate(counts.tolist())])


def of_unseen_classes(z: Tensor, clusters: Tensor, is_distinct: Tensor, fitted: Tensor, members: Tensor) -> Tensor:
    """Which further rows (m,) are nearer to each other than to the fitted rows, as those of an unseen class are.

    z, fitted: unit rows. clusters, members: their clusters. Many rows of a fitted class lie close by their number alone. So no
    more of them count than were fitted, and the fitted rows, split in the same proportions, show how close chance brings them.
    """
    sizes = torch.bincount(members, minlength=int(clusters.max()) + 1)
    peers = _some_of_each(clusters.masked_fill(~is_distinct, -1), sizes)
    if len(peers) <= KNN:
        return torch.zeros_like(is_distinct)

    further = torch.bincount(clusters[peers], minlength=len(sizes))
    as_if_further = _some_of_each(members, sizes * further // (sizes + further).clamp(min=1))
    limit = CLOSER
    if len(as_if_further) > KNN:
        rest = fitted[~torch.isin(torch.arange(len(fitted)), as_if_further)]
        limit = max(limit, float(_closer(fitted[as_if_further], torch.arange(len(as_if_further)), rest).quantile(0.92)))
    return _closer(z, peers, fitted) > limit
