"""The number of classes, from two kinds of evidence: how much of the data the known classes take up, and gaps in the data.

Labels are (N,), -1 where unlabelled, and number the known classes from 0 without gaps.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from ssr2_vlc.cluster import class_means, sample
from ssr2_vlc.cluster import silhouettes as _s

from .mixture import merges, overcluster
from .space import Graph

MOST = 2000  # classes that an estimate can give
FOLDS = 3
GAPS = 50  # the weight of a silhouette against the log-likelihood of the sizes, where the gaps are perfect


class Count(NamedTuple):
    k: int
    low: int
    high: int


def folds(labels: Tensor, seed: int) -> Tensor:
    """Each labelled row's fold (N,), dealt evenly within its class. A class's only label is in none (-1), like the unlabelled."""
    known = (labels >= 0).nonzero()[:, 0]
    known = known[torch.bincount(labels[known])[labels[known]] > 1]
    shuffled = known[torch.randperm(len(known), generator=torch.Generator().manual_seed(seed))]
    by_class = shuffled[labels[shuffled].argsort(stable=True)]
    return torch.full_like(labels, -1).index_put_((by_class,), torch.arange(len(known)) % FOLDS)


def _likeness(graph: Graph, labels: Tensor, n_old: int) -> list[Tensor]:
    """Three measures (N, n_old) of how like each labelled class a row is: two cosines, and the reach of a random walk."""
    measures = [z @ F.normalize(class_means(z, labels, n_old)[0], dim=1).T for z in (graph.z, graph.smoothed)]
    walkers = F.one_hot(labels + 1, n_old + 1)[:, 1:].float()
    visits = torch.zeros_like(walkers)
    for _ in range(8):
        walkers = graph.walk @ walkers
        visits += walkers
    return [*measures, (visits / visits.topk(min(5, len(visits)), dim=0).values.mean(0)).sqrt()]


def known_sizes(graph: Graph, labels: Tensor, seed: int) -> Tensor | None:
    """How many unlabelled rows each known class holds (n_old,), or None if the labels are too few to tell.

    A held-out labelled row shows what a row of a known class looks like. With its own class taken away too, it shows what a
    row of a new class looks like. A classifier tells the two apart, and its count among the unlabelled rows is corrected
    for both kinds of its errors: share = (rate on unlabelled - rate on new)/(rate on known - rate on new).
    """
    n_old, loose, fold = int(labels.max()) + 1, labels < 0, folds(labels, seed)
    if n_old < 2 or (fold >= 0).sum() < 4:
        return None
    density = graph.cosines.mean(1)
    as_known, as_new, unlabelled, classes = [], [], [], []
    for hidden in (fold == index for index in range(FOLDS)):
        measures = _likeness(graph, labels.masked_fill(hidden, -1), n_old)
        features = torch.stack([*(measure.amax(1) for measure in measures), density], 1)
        without_own = [measure[hidden].scatter(1, labels[hidden, None], -1.0).amax(1) for measure in measures]
        as_known.append(features[hidden])
        as_new.append(torch.stack([*without_own, density[hidden]], 1))
        unlabelled.append(features[loose])
        classes.append(labels[hidden])

    examples = torch.cat(as_known + as_new)
    mean, deviation = examples.mean(0), examples.std(0).clamp(min=1e-6)
    examples, candidates = (examples - mean) / deviation, (torch.stack(unlabelled) - mean) / deviation
    is_known = torch.arange(len(examples)) < len(examples) // 2
    nearest_class = (graph.smoothed[loose] @ F.normalize(class_means(graph.smoothed, labels, n_old)[0], dim=1).T).argmax(1)

    # The examples must stand for the unlabelled rows, so a class's labels weigh as much as it seems to hold of those.
    chances = torch.ones(int(loose.sum()))
    for _ in range(2):
        held = torch.bincount(nearest_class, chances, n_old).float() + 0.5
        weights = (held / torch.bincount(labels[~loose]))[torch.cat(classes)]
        weights = weights / weights.mean()
        model = LogisticRegression(C=0.3).fit(examples.numpy(), is_known.numpy(), weights.repeat(2).numpy())
        slope, offset = torch.tensor(model.coef_[0]).float(), float(model.intercept_[0])
        chances = (candidates @ slope + offset).sigmoid().mean(0)

    def clearly_known(features: Tensor) -> Tensor:
        return (2 * (features @ slope + offset - 1)).sigmoid()

    on_known, on_new = ((clearly_known(half) * weights).mean() for half in examples.chunk(2))
    if on_known < 1.5 * on_new:
        return None
    share = ((clearly_known(candidates).mean() - on_new) / (on_known - on_new)).clamp(0, 1)
    held = torch.bincount(nearest_class, chances, n_old).float()
    return held * share * len(chances) / held.sum().clamp(min=1e-6)


def by_sizes(graph: Graph, labels: Tensor, seed: int) -> tuple[float, float]:
    """K if new classes are as large as the known ones on average, and the standard deviation of its logarithm."""
    n_old = int(labels.max()) + 1
    loose_sizes = known_sizes(graph, labels, seed)
    if loose_sizes is None:
        return 2 * n_old, 1.0
    labelled = torch.bincount(labels[labels >= 0])
    sizes = labelled + loose_sizes
    variance = 0.1**2 + float(sizes.var() / sizes.mean() ** 2) / n_old / 2
    if loose_sizes.sum() < 0.3 * labelled.sum():  # then the labelled rows were gathered apart, and their numbers say little
        variance += 0.5**2
    return n_old * len(labels) / float(sizes.sum()), math.sqrt(variance)


def estimate(plain: Graph, unsupervised: Graph, graph: Graph, labels: Tensor, seed: int) -> Count:
    """The K that best joins the two kinds of evidence, and the range of those that come near it.

    Sizes are judged in the `plain` rows and in those whitened without labels: in `graph`, labelled rows look tighter than the
    rest of their classes. A cut scores by its silhouette, and the clearer the gaps the more that counts against Student's t.
    """
    n_old, n_loose = int(labels.max()) + 1, int((labels < 0).sum())
    if n_loose == 0:
        return Count(n_old, n_old, n_old)
    estimates, deviations = np.array([by_sizes(rows, labels, seed) for rows in (plain, unsupervised)]).T
    expected = np.exp(np.average(np.log(estimates), weights=deviations**-2))
    deviation = np.mean(deviations**-2) ** -0.5
    most = max(2 * expected, 3 * n_old + 10, 2 * math.sqrt(n_loose))
    most = int(min(most, n_old + n_loose // 2, max(MOST, n_old)))
    tried = set(np.geomspace(n_old, most, 100).round().astype(int))

    rows = sample(len(labels), max(5000, 5 * most), seed)
    silhouettes: dict[int, float] = {}
    for k, clusters in merges(graph.smoothed, overcluster(graph.smoothed, labels, most, seed), n_old):
        if k in tried or not silhouettes:
            present = clusters[rows].unique(return_inverse=True)[1]
            silhouettes[k] = sum(_s(g.smoothed[rows], [present])[0] for g in (plain, graph)) / 2
    ks, clarity = np.array(list(silhouettes)), np.array(list(silhouettes.values()))
    surprise = 2 * np.log1p((np.log(ks / expected) / deviation) ** 2 / 3)
    scores = GAPS * max(clarity.max(), 0) ** 2 * clarity - surprise
    plausible = ks[scores >= scores.max() - 2]
    return Count(int(ks[scores.argmax()]), int(plausible.min()), int(plausible.max()))
