"""How wide a class is, where the labels are too few to say. Distances are 1 - cosine."""

import numpy as np
import torch
from torch import Tensor

from ssr2_vlc.cluster import WardTree, class_means, sample, silhouettes
from ssr2_vlc.discovery.space import NARROW

ROWS = 2000  # at most, in the tree
FEWEST, MOST = 8, 30  # clusters of a coarse cut. In embeddings, fewer are kinds of classes, such as fruit and cartons
FAINT, PLAIN, CLEAR = 0.1, 0.3, 0.7  # silhouettes
CAUTION = 0.85  # since a plain cluster may still hold several classes


def class_widths(means: Tensor, sizes: Tensor) -> Tensor:
    """The mean distance (K,) between two unit rows of each class, from its mean (K, d) and its size (K,)."""
    return (1 - means.square().sum(1)) * sizes / (sizes - 1).clamp(min=1)


def _within(unit: Tensor, clusters: Tensor) -> float:
    """The mean distance between two rows of a typical cluster."""
    means, sizes = class_means(unit, clusters, int(clusters.max()) + 1)
    widths = class_widths(means, sizes)
    return float(widths[clusters][sizes[clusters] > 1].median())


def _finest_of_the_best(values: Tensor) -> int:
    best = values.max()
    return int((values >= best - 0.1 * best.abs()).nonzero().max())


def guessed_width(unit: Tensor, by_neighbours: float) -> float:
    """The mean distance between two rows of one class, for unit rows (N, d).

    The guess `by_neighbours` shrinks as rows are added, and is far too large for classes of three. So one Ward tree is cut too.
    Where a cut is clear, its clusters are the classes. Otherwise a coarse cut keeps the width from shrinking.
    """
    unit = unit[sample(len(unit), ROWS)].unique(dim=0)
    if len(unit) < 3 * FEWEST:
        return by_neighbours
    tree = WardTree(unit)
    counts = torch.from_numpy(np.geomspace(2, len(unit) / 2.5, 40)).round().long().unique()
    cuts = [tree.cut(k) for k in counts.tolist()]
    values = torch.tensor(silhouettes(unit, cuts))
    if values.max() >= CLEAR:
        return _within(unit, cuts[_finest_of_the_best(values)])

    fewest = FEWEST if unit.shape[1] > NARROW else 2
    values[(counts < fewest) | (counts > MOST)] = -1
    belief = CAUTION * min(1, (float(values.max()) - FAINT) / (PLAIN - FAINT))
    return max(by_neighbours, belief * _within(unit, cuts[_finest_of_the_best(values)]))
