"""From many small clusters to classes: the likeliest pairs are merged, for as long as they are more likely one class than two.

The odds come from a logistic regression. Its evidence is relative to what the labels teach: how wide a class is, and how far
apart classes lie. Labels are (N,), -1 where unlabelled, and number the known classes from 0 without gaps. Class c is cluster c.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ssr2_vlc.cluster import class_means

from .space import Graph, components, nearest

# The weight of each of `Evidence`'s measures in the log-odds, as scripts/fit_discovery.py finds them.
WEIGHTS = {
    "distance": -0.8,
    "separation": 0.18,
    "loneliness": -1.13,
    "gap": -0.89,
    "mixing": 0.47,
    "smaller_s_links": 0.4,
    "larger_s_links": 0.31,
    "among_labels": 0.74,
    "outgrows_labels": -0.95,
    "outgrows_others": -0.72,
    "smaller": -0.57,
    "known_classes": -0.59,
    "few_labels": 1.18,
    "unevenness": -0.56,
    "constant": 3.0,
}
ROUND = 0.1  # of the clusters, at most, are merged before the odds are worked out again
CLEAR = 3.0  # log-odds beyond which a pair is simply one class, or two
DOUBT = 1.0  # the plausible range of K is what moving all log-odds by this much would give
LOYALTY = 1.5  # the log-odds that two rows gain from having been in one class before, or lose from not
Measures = dict[str, Tensor]


def _scales(unit: Tensor, labels: Tensor, loneliness: Tensor) -> tuple[float, float]:
    """The mean distance between two rows of a known class, and how much further those of its nearest other class lie.

    Each starts from one imagined class, a little wider than the distance between neighbours, so that no label is needed.
    """
    means, sizes = class_means(unit, labels, int(labels.max()) + 1)
    widths = (1 - means.square().sum(1)) * sizes / (sizes - 1).clamp(min=1)
    trust = (sizes - 1).clamp(max=5)
    width = max(1e-6, float(((widths * trust).sum() + 1.3 * loneliness.median()) / (trust.sum() + 1)))
    if len(sizes) < 2:
        return width, 0.5 * width
    widths = (widths * (sizes - 1) + 2 * width) / (sizes + 1)
    further = (1 - means @ means.T - (widths[:, None] + widths) / 2).fill_diagonal_(math.inf).amin(1)
    logarithms = F.pad(further.clamp(min=0.02 * width), (0, 1), value=0.5 * width).log()
    return width, float(logarithms.mean().exp())


def _links(clusters: Tensor, neighbours: Tensor, k: int) -> Tensor:
    """How many of each cluster's rows' neighbours lie in each cluster (k, k)."""
    pairs = (clusters[:, None] * k + clusters[neighbours]).flatten()
    return torch.zeros(k * k).index_add_(0, pairs, torch.ones(len(pairs))).view(k, k)


class Evidence:
    """For and against two clusters being one class. Distances are 1 - cosine.

    unit: the rows (N, d) as they came. neighbours: their nearest (N, LINKS) before whitening. graph: of the whitened ones.
    """

    def __init__(self, unit: Tensor, neighbours: Tensor, graph: Graph, labels: Tensor) -> None:
        self.unit = unit
        self.graph = graph
        self.labels = labels
        self.n_labelled = torch.bincount(labels + 1)[1:].float()
        # Whitening draws labelled rows together, so whatever compares them with the others is measured before it.
        self.plain_neighbours = neighbours
        self.labelled_around = (labels[self.plain_neighbours] >= 0).float().mean(1)
        closest = self.plain_neighbours[:, :3]
        self.loneliness = torch.stack([1 - (unit * unit[column]).sum(1) for column in closest.T]).mean(0).clamp(min=0)
        self.width, self.separation = _scales(unit, labels, self.loneliness)

    def _of_distances(self, clusters: Tensor, k: int, a: Tensor, b: Tensor) -> Measures:
        means, smoothed = (class_means(z, clusters, k)[0] for z in (self.unit, self.graph.smoothed))
        loneliness = class_means(self.loneliness[:, None], clusters, k)[0][:, 0]
        return {
            # Between the two clusters' rows, and from those to their neighbours, in widths of a class.
            "distance": ((1 - (means[a] * means[b]).sum(1)) / self.width).clamp(min=0.01).log(),
            "loneliness": ((loneliness[a] + loneliness[b]) / (2 * self.width)).clamp(0.3, 3).log(),
            "separation": torch.tensor(self.separation / self.width + 0.03).log(),
            "gap": ((smoothed[a] - smoothed[b]).square().sum(1) + 1e-4).log(),
        }

    def _of_neighbours(self, clusters: Tensor, sizes: Tensor, small: Tensor, large: Tensor) -> Measures:
        plain, white = (_links(clusters, found, len(sizes)) for found in (self.plain_neighbours, self.graph.neighbours))
        across, joined = plain[small, large] + plain[large, small], sizes[small] + sizes[large]
        within = plain.diagonal()[small] + plain.diagonal()[large] + across
        leaving = white.sum(1) - white.diagonal()
        return {
            # The links across, against what they would be if the rows were shuffled between the two.
            "mixing": ((across + 0.5) / (2 * sizes[small] * sizes[large]) * joined * (joined - 1) / (within + 1)).log(),
            # Of the links that leave one, the share that goes to the other.
            "smaller_s_links": ((white[small, large] + 0.5) / (leaving[small] + 1)).log(),
            "larger_s_links": ((white[large, small] + 0.5) / (leaving[large] + 1)).log(),
        }

    def _of_labels(self, clusters: Tensor, sizes: Tensor, a: Tensor, b: Tensor) -> Measures:
        """Only `a` can be a known class."""
        n_old, is_known = len(self.n_labelled), a < len(self.n_labelled)
        around = class_means(self.labelled_around[:, None], clusters, len(sizes))[0][:, 0]
        usually_around = self.labelled_around[self.labels >= 0].sum() / self.n_labelled.sum().clamp(min=1)
        rows_a_label = (sizes[a] + sizes[b]) / F.pad(self.n_labelled, (0, len(sizes) - n_old), value=1)[a]
        usual_rows_a_label = sizes[:n_old].sum().clamp(min=1) / self.n_labelled.sum().clamp(min=1)
        return {
            # The rows of a known class have as many labelled neighbours as its labelled rows have.
            "among_labels": is_known * ((around[b] + 0.03) / (usually_around + 0.03)).log(),
            "outgrows_labels": is_known * (rows_a_label / usual_rows_a_label).log().clamp(-2, 2),
            "known_classes": torch.tensor(min(n_old or len(sizes) / 2, 60)).log(),
            "few_labels": (self.n_labelled.sum() / max(n_old, 1)).clamp(min=1).rsqrt(),
        }

    def _of_sizes(self, sizes: Tensor, small: Tensor, large: Tensor) -> Measures:
        """A size counts against a merge only as far as the other clusters' sizes are alike."""
        logarithms, shares, n_old = sizes.log(), sizes / sizes.sum(), len(self.n_labelled)
        usual = shares @ logarithms
        excess = ((sizes[small] + sizes[large]).log() - usual).clamp(min=0)
        known_scatter = (logarithms[:n_old] - logarithms[:n_old].mean()).square().sum()
        return {
            "outgrows_others": (excess.square() / (shares @ (logarithms - usual).square() + 0.1)).log1p(),
            "smaller": sizes[small].clamp(max=40).log(),
            "unevenness": ((known_scatter + 1) / (n_old + 1) + 0.03).log(),
        }

    def measures(self, clusters: Tensor, a: Tensor, b: Tensor) -> Measures:
        """For the pairs a < b (P,) of these clusters (N,): each measure (P,), or one value for all pairs."""
        sizes = torch.bincount(clusters).float()
        small, large = a.where(sizes[a] < sizes[b], b), b.where(sizes[a] < sizes[b], a)
        return {
            **self._of_distances(clusters, len(sizes), a, b),
            **self._of_neighbours(clusters, sizes, small, large),
            **self._of_labels(clusters, sizes, a, b),
            **self._of_sizes(sizes, small, large),
            "constant": torch.ones(()),
        }


class Tree(NamedTuple):
    """The merges in their order, down to the known classes alone."""

    leaves: Tensor  # (N,): each row's first, small cluster
    merges: Tensor  # (M, 2): a leaf of each side
    log_odds: Tensor  # (M,)

    def cut(self, k: int) -> Tensor:
        """The clusters (N,) when k are left."""
        n_leaves = int(self.leaves.max()) + 1
        first, second = self.merges[: max(0, n_leaves - k)].T
        return components(first, second, n_leaves)[self.leaves]

    def count(self, shift: float = 0.0) -> int:
        """The K at which the merges so far have the greatest sum of log-odds, each moved by `shift`."""
        sums = F.pad((self.log_odds + shift).clamp(-CLEAR, CLEAR).cumsum(0), (1, 0))
        return int(self.leaves.max()) + 1 - int(sums.argmax())


def _leaves(graph: Graph, labels: Tensor, earlier: Tensor, at_least: int) -> Tensor:
    """A known class's labelled rows are one leaf. Any other row shares one with its nearest, if that is unlabelled too."""
    rows, n_old = torch.arange(len(labels)), int(labels.max()) + 1
    closest = nearest(graph.smoothed, graph.smoothed, 1, skip_self=len(rows) > 1)[1][:, 0]
    joins = (labels < 0) & (labels[closest] < 0) & (earlier == earlier[closest])
    for groups in (components(rows[joins], closest[joins], len(rows)), rows):
        leaves = torch.where(labels >= 0, labels, n_old + groups).unique(return_inverse=True)[1]
        if leaves.max() + 1 >= at_least:
            break
    return leaves


def _candidates(smoothed: Tensor, clusters: Tensor, n_old: int) -> tuple[Tensor, Tensor]:
    """The pairs a < b of each cluster and its three nearest. Known classes never merge with each other."""
    k = int(clusters.max()) + 1
    centres = F.normalize(class_means(smoothed, clusters, k)[0], dim=1)
    cosines = (centres @ centres.T).fill_diagonal_(-math.inf)
    cosines[:n_old, :n_old] = -math.inf
    values, others = cosines.topk(min(3, k - 1))
    own = torch.arange(k)[:, None]
    pairs = (own.minimum(others) * k + own.maximum(others))[values > -math.inf].unique()
    return pairs // k, pairs % k


def _loyalty(clusters: Tensor, earlier: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """From -1 to 1 (P,): how many of two clusters' pairs of rows were in one class, less how many were not."""
    shares = class_means(F.one_hot(earlier + 1)[:, 1:].float(), clusters, int(clusters.max()) + 1)[0]
    return 2 * (shares[a] * shares[b]).sum(1) - shares[a].sum(1) * shares[b].sum(1)


def grow(evidence: Evidence, earlier: Tensor, at_least: int, watch: Callable[..., None] | None = None) -> Tree:
    """earlier: each row's class (N,) in an earlier run, or -1. The tree has `at_least` so many leaves, if there are the rows.

    `watch` is shown each round's clusters, its pairs from the first to be merged on, and their measures.
    """
    n_old = len(evidence.n_labelled)
    clusters = leaves = _leaves(evidence.graph, evidence.labels, earlier, at_least)
    leaf_of = torch.arange(int(leaves.max()) + 1)  # one leaf of each cluster
    merges, odds = [torch.zeros(0, 2, dtype=torch.long)], [torch.zeros(0)]
    while (k := len(leaf_of)) > max(n_old, 1):
        a, b = _candidates(evidence.graph.smoothed, clusters, n_old)
        measures = evidence.measures(clusters, a, b)
        log_odds = LOYALTY * _loyalty(clusters, earlier, a, b)
        for name, weight in WEIGHTS.items():
            log_odds += weight * measures[name]

        # Merging the likeliest first would let large clusters swallow their neighbours, so a cost like Ward's has a say too.
        sizes = torch.bincount(clusters).float()
        cost = measures["gap"] - 0.7 * (1 / sizes[a] + 1 / sizes[b]).log()
        order = (log_odds - 2 * cost).argsort(descending=True, stable=True)
        a, b, log_odds = a[order], b[order], log_odds[order]
        if watch:
            watch(clusters, a, b, {name: values.expand(len(a))[order] for name, values in measures.items()})

        ranks = torch.arange(len(a))
        first = torch.full((k,), len(a)).scatter_reduce(0, torch.cat([a, b]), ranks.repeat(2), "amin")
        chosen = ranks[(first[a] == ranks) & (first[b] == ranks)]  # the pairs that come first for both of their sides
        chosen = chosen[: max(1, int(ROUND * k), int((log_odds[chosen] > CLEAR).cumprod(0).sum()))]
        merges.append(torch.stack([leaf_of[a[chosen]], leaf_of[b[chosen]]], 1))
        odds.append(log_odds[chosen])
        kept, renumbered = torch.arange(k).index_put_((b[chosen],), a[chosen]).unique(return_inverse=True)
        clusters, leaf_of = renumbered[clusters], leaf_of[kept]
    return Tree(leaves, torch.cat(merges), torch.cat(odds))
