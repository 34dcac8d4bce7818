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
from ssr2_vlc.discovery.space import Graph, components, nearest
from ssr2_vlc.discovery.widths import class_widths, guessed_width

# The weight of each of `Evidence`'s measures in the log-odds, from scripts/fit_discovery.py.
WEIGHTS = {
    "distance": -1.06,
    "distance_by_own_width": -0.99,
    "excess": -0.3,
    "cosine": 1.42,
    "gap": -0.59,
    "links": 0.98,
    "smaller": -0.48,
    "outgrows_others": -0.96,
    "among_labels": 0.91,
    "clarity": -0.16,
    "known_classes": -0.3,
    "few_labels": 0.42,
    "constant": 2.62,
}
ROUND = 0.1  # of the clusters, at most, are merged before the odds are worked out again
CLEAR = 3.0  # log-odds beyond which a pair is simply one class, or two
DOUBT = 1.0  # the plausible range of K is what moving all log-odds by this much would give
CONTINUITY = 1.5  # the log-odds that two rows gain from having been in one class before, or lose from not
Measures = dict[str, Tensor]


def _scales(unit: Tensor, labels: Tensor, isolation: Tensor) -> tuple[float, float]:
    """The mean distance between two rows of a known class, and how much further those of its nearest other class lie.

    Each has a prior that weighs as one class, so that no label is needed.
    """
    means, sizes = class_means(unit, labels, int(labels.max()) + 1)
    widths = class_widths(means, sizes)
    trust = (sizes - 1).clamp(max=5)
    prior = 1.3 * float(isolation.median())
    if trust.sum() < 5:
        prior = guessed_width(unit, prior)
    width = max(1e-6, float(((widths * trust).sum() + prior) / (trust.sum() + 1)))
    if len(sizes) < 2:
        return width, 0.5 * width
    widths = (widths * (sizes - 1) + 2 * width) / (sizes + 1)
    further = (1 - means @ means.T - (widths[:, None] + widths) / 2).fill_diagonal_(math.inf).amin(1)
    logarithms = F.pad(further.clamp(min=0.02 * width), (0, 1), value=0.5 * width).log()
    return width, float(logarithms.mean().exp())


def _dots(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """x[a]·x[b] (P,), a few pairs at a time so that they stay in a CPU's caches."""
    return torch.cat([(x[first] * x[second]).sum(1) for first, second in zip(a.split(128), b.split(128), strict=True)])


class Evidence:
    """For and against two clusters being one class. Distances are 1 - cosine.

    unit: the rows (N, d) as they came. neighbours: their nearest (N, LINKS) before whitening. graph: of the whitened ones.
    """

    def __init__(self, unit: Tensor, neighbours: Tensor, graph: Graph, labels: Tensor) -> None:
        self.unit = unit
        self.graph = graph
        self.labels = labels
        self.n_old = int(labels.max()) + 1
        # Whitening draws labelled rows together, so whatever compares them with the others is measured before it.
        self.labelled_around = (labels[neighbours] >= 0).float().mean(1)
        self.around_labels = class_means(self.labelled_around[:, None], labels, self.n_old)[0][:, 0]  # (n_old,)
        isolation = torch.stack([1 - (unit * unit[column]).sum(1) for column in neighbours[:, :3].T]).mean(0)
        self.width, self.separation = _scales(unit, labels, isolation.clamp(min=0))
        self.clarity = math.log(self.separation / self.width + 0.03)

    def _of_distances(self, clusters: Tensor, sizes: Tensor, a: Tensor, b: Tensor) -> Measures:
        means, whitened, smoothed = (
            class_means(z, clusters, len(sizes))[0] for z in (self.unit, self.graph.z, self.graph.smoothed)
        )
        distance = 1 - _dots(means, a, b)  # the mean between a row of each
        widths = 1 - means.square().sum(1) + self.width / sizes
        own_width = (widths[a] + widths[b]) / 2
        return {
            "distance": (distance / self.width).clamp(min=0.01).log(),
            "distance_by_own_width": (distance / own_width).clamp(min=0.5).log(),
            "excess": ((distance - own_width).clamp(min=0) / self.separation + 0.05).log().clamp(max=1.5),
            "cosine": _dots(F.normalize(whitened, dim=1), a, b),
            "gap": ((smoothed[a] - smoothed[b]).square().sum(1) + 1e-4).log(),
        }

    def _of_sizes(self, clusters: Tensor, sizes: Tensor, small: Tensor, large: Tensor) -> Measures:
        k = len(sizes)
        ends = (clusters[:, None] * k + clusters[self.graph.neighbours]).flatten()
        links = torch.zeros(k * k).index_add_(0, ends, torch.ones(len(ends))).view(k, k)
        leaving = links.sum(1) - links.diagonal()

        logarithms, shares = sizes.log(), sizes / sizes.sum()
        usual = shares @ logarithms
        too_large = ((sizes[small] + sizes[large]).log() - usual).clamp(min=0)
        return {
            # Of the links to neighbours that leave the smaller one, the share that goes to the larger.
            "links": ((links[small, large] + 0.5) / (leaving[small] + 1)).log(),
            "smaller": sizes[small].clamp(max=40).log(),
            # A size counts against a merge only as far as the other clusters' sizes are alike.
            "outgrows_others": (too_large.square() / (shares @ (logarithms - usual).square() + 0.1)).log1p(),
        }

    def _of_labels(self, clusters: Tensor, k: int, a: Tensor, b: Tensor) -> Measures:
        """Only `a` can be a known class."""
        n_labelled = (self.labels >= 0).sum().clamp(min=1)
        around = class_means(self.labelled_around[:, None], clusters, k)[0][:, 0]
        around_labels = F.pad(self.around_labels, (0, k - self.n_old))
        return {
            # The rows of a known class have as many labelled neighbours as its labelled rows have.
            "among_labels": (a < self.n_old) * ((around[b] + 0.03) / (around_labels[a] + 0.03)).log(),
            "clarity": torch.tensor(self.clarity),
            "known_classes": torch.tensor(min(self.n_old or k / 2, 60)).log(),
            "few_labels": (n_labelled / max(self.n_old, 1)).rsqrt(),
        }

    def measures(self, clusters: Tensor, a: Tensor, b: Tensor) -> Measures:
        """For the pairs a < b (P,) of these clusters (N,): each measure (P,), or one value for all pairs."""
        sizes = torch.bincount(clusters).float()
        small, large = a.where(sizes[a] < sizes[b], b), b.where(sizes[a] < sizes[b], a)
        return {
            **self._of_distances(clusters, sizes, a, b),
            **self._of_sizes(clusters, sizes, small, large),
            **self._of_labels(clusters, len(sizes), a, b),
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


def _leaves(graph: Graph, labels: Tensor, previous: Tensor, at_least: int) -> Tensor:
    """A known class's labelled rows are one leaf. Any other row shares one with its nearest, if that is unlabelled too."""
    rows, n_old = torch.arange(len(labels)), int(labels.max()) + 1
    closest = nearest(graph.smoothed, graph.smoothed, 1, skip_self=len(rows) > 1)[1][:, 0]
    joins = (labels < 0) & (labels[closest] < 0) & (previous == previous[closest])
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


def _continuity(clusters: Tensor, previous: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """From -1 to 1 (P,): how many of two clusters' pairs of rows were in one class, less how many were not."""
    shares = class_means(F.one_hot(previous + 1)[:, 1:].float(), clusters, int(clusters.max()) + 1)[0]
    return 2 * (shares[a] * shares[b]).sum(1) - shares[a].sum(1) * shares[b].sum(1)


def grow(evidence: Evidence, previous: Tensor, at_least: int, watch: Callable[..., None] | None = None) -> Tree:
    """previous: each row's class (N,) in an earlier run, or -1. The tree has `at_least` so many leaves, if there are the rows.

    `watch` is shown each round's clusters, its pairs in their order, the ranks of those that are merged, and the measures.
    """
    n_old = evidence.n_old
    clusters = leaves = _leaves(evidence.graph, evidence.labels, previous, at_least)
    leaf_of = torch.arange(int(leaves.max()) + 1)  # one leaf of each cluster
    merges, odds = [torch.zeros(0, 2, dtype=torch.long)], [torch.zeros(0)]
    while (k := len(leaf_of)) > max(n_old, 1):
        a, b = _candidates(evidence.graph.smoothed, clusters, n_old)
        measures = evidence.measures(clusters, a, b)
        log_odds = CONTINUITY * _continuity(clusters, previous, a, b)
        for name, weight in WEIGHTS.items():
            log_odds += weight * measures[name]

        # Merging the likeliest first would let large clusters swallow their neighbours, so a cost like Ward's has a say too.
        sizes = torch.bincount(clusters).float()
        cost = measures["gap"] - 0.7 * (1 / sizes[a] + 1 / sizes[b]).log()
        order = (log_odds - 2 * cost).argsort(descending=True, stable=True)
        order = order[log_odds[order] > min(0, float(log_odds.max()) - CLEAR)]  # unlikely pairs wait for far likelier ones
        a, b, log_odds = a[order], b[order], log_odds[order]

        ranks = torch.arange(len(a))
        first = torch.full((k,), len(a)).scatter_reduce(0, torch.cat([a, b]), ranks.repeat(2), "amin")
        # A pair must come first for both of its sides, except that a known class takes all its clear pairs at once.
        chosen = ranks[(first[b] == ranks) & ((first[a] == ranks) | ((a < n_old) & (log_odds > CLEAR)))]
        chosen = chosen[: max(1, int(ROUND * k), int((log_odds[chosen] > CLEAR).cumprod(0).sum()))]
        if watch:
            watch(clusters, a, b, chosen, {name: values.expand(len(cost))[order] for name, values in measures.items()})
        merges.append(torch.stack([leaf_of[a[chosen]], leaf_of[b[chosen]]], 1))
        odds.append(log_odds[chosen])
        kept, renumbered = torch.arange(k).index_put_((b[chosen],), a[chosen]).unique(return_inverse=True)
        clusters, leaf_of = renumbered[clusters], leaf_of[kept]
    return Tree(leaves, torch.cat(merges), torch.cat(odds))
