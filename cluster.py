"""k-means, semi-supervised k-means, Ward's method and the estimate of K.

Features are unit rows (N, d) and labels are (N,), -1 where unlabelled. Either may be NumPy's, and a wrong shape raises a
ValueError. Memory grows as N, never as N·K or N².
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 8192  # rows at a time
SAMPLE = 20_000  # Ward's tree, and the restarts of k-means, see at most this many rows
TEMPERATURE = 0.04  # of a soft assignment, on cosines

Array = Tensor | np.ndarray


def _with_labels(x: Array, labels: Array | None = None) -> tuple[Tensor, Tensor]:
    """As tensors on one device. Without labels, no row has one."""
    x = torch.as_tensor(x)
    labels = torch.full(x.shape[:1], -1) if labels is None else torch.as_tensor(labels)
    if x.ndim != 2 or labels.shape != x.shape[:1]:
        raise ValueError(f"x must be (N, d) and its labels (N,), not {tuple(x.shape)} and {tuple(labels.shape)}")
    return x, labels.to(x.device, torch.long)


def _with_centres(x: Array, centres: Array) -> tuple[Tensor, Tensor]:
    x, centres = torch.as_tensor(x), torch.as_tensor(centres)
    if x.ndim != 2 or centres.shape[1:] != x.shape[1:]:
        raise ValueError(f"x must be (N, d) and the centres (k, d), not {tuple(x.shape)} and {tuple(centres.shape)}")
    return x, centres.to(x)


def sample(n: int, limit: int, seed: int = 0) -> Tensor:
    """Ascending indices of at most `limit` of n rows."""
    return torch.randperm(n, generator=torch.Generator().manual_seed(seed))[:limit].sort().values


def class_means(x: Array, labels: Array, k: int) -> tuple[Tensor, Tensor]:
    """The means (k, d), zero for an empty class, and the sizes (k,)."""
    x, labels = _with_labels(x, labels)
    sizes = torch.bincount(labels + 1, minlength=k + 1)[1:]
    return x.new_zeros(k + 1, x.shape[1]).index_add_(0, labels + 1, x)[1:] / sizes.clamp(min=1)[:, None], sizes


def assign(x: Array, centres: Array) -> Tensor:
    """Each row's nearest centre (N,), by Euclidean distance."""
    x, centres = _with_centres(x, centres)
    bias = -centres.square().sum(1) / 2
    return torch.cat([torch.addmm(bias, block, centres.T).argmax(1) for block in x.split(BLOCK)])


def smooth(z: Array, k: int, anchors: Tensor | None = None) -> Tensor:
    """Each unit row plus the mean of its nearest neighbours: half as many as one of k clusters holds, and at most ten."""
    z, anchors = _with_centres(z, z[sample(len(z), SAMPLE)] if anchors is None else anchors)
    count = min(10, len(anchors) // (2 * k))
    if count < 1:
        return z
    result = torch.empty_like(z)
    rows = min(BLOCK, 2**25 // len(anchors))
    for block, out in zip(z.split(rows), result.split(rows), strict=True):
        neighbours = (block @ anchors.T).topk(count + 1).indices[:, 1:]
        out.copy_(F.normalize(block + anchors[neighbours].mean(1), dim=1))
    return result


def place(x: Array, centres: Array, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each row's cluster (N,) and confidence (N,), by softmax((x·centresᵀ + bias)/τ). With no bias, the nearest centre wins."""
    x, centres = _with_centres(x, centres)
    bias = -centres.square().sum(1) / 2 if bias is None else bias
    if bias.shape != centres.shape[:1]:
        raise ValueError(f"the bias must be (k,) beside centres (k, d), not {tuple(bias.shape)} and {tuple(centres.shape)}")
    best = [((block @ centres.T + bias) / TEMPERATURE).softmax(1).max(1) for block in x.split(BLOCK)]
    return torch.cat([part.indices for part in best]), torch.cat([part.values for part in best])


def _seed_centres(x: Tensor, centres: Tensor, k: int, generator: torch.Generator, trials: int = 64) -> Tensor:
    """Greedy k-means++: of `trials` rows drawn by squared distance, add the one that lowers the inertia most."""
    norms = x.square().sum(1)
    distance = (x - centres[assign(x, centres)]).square().sum(1) if len(centres) else torch.full_like(norms, 4.0)
    chosen = [centres]
    for _ in range(k - len(centres)):
        rows = torch.multinomial(distance.cpu() + 1e-12, trials, replacement=True, generator=generator)
        after = torch.addmm(norms, x[rows], x.T, alpha=-2).add_(norms[rows, None]).clamp_(min=0).minimum(distance)
        best = int(after.sum(1).argmin())
        distance = after[best]
        chosen.append(x[rows[best]][None])
    return torch.cat(chosen)


def _lloyd(x: Tensor, labels: Tensor, centres: Tensor, iterations: int) -> tuple[Tensor, float]:
    """The final centres, and a score that is the inertia's negative up to a constant."""
    for _ in range(iterations):
        means, sizes = class_means(x, torch.where(labels >= 0, labels, assign(x, centres)), len(centres))
        previous, centres = centres, torch.where(sizes[:, None] > 0, means, centres)
        if (centres - previous).norm(dim=1).sum() < 1e-2:
            break
    return centres, float(centres.double().square().sum(1) @ sizes.double())


def kmeans(x: Array, k: int, labels: Array | None = None, seed: int = 0, restarts: int | None = None) -> tuple[Tensor, Tensor]:
    """The clusters (N,) and centres (k, d) of the restart with the lowest inertia.

    With `labels` this is GCD's semi-supervised k-means: class c is cluster c, and labelled rows stay in it. A number
    below k that no row is labelled with is a new class's. There are ten restarts by default, and down to one as N·k grows.
    Past SAMPLE rows they run on a sample, and the best is polished on all.
    """
    x, labels = _with_labels(x, labels)
    classes = labels[labels >= 0].unique()
    if k < len(classes):
        raise ValueError(f"k = {k} is below the {len(classes)} labelled classes")
    if labels.max() >= k:
        raise ValueError(f"class c becomes cluster c, so label {int(labels.max())} must be below k = {k}: renumber the labels")
    means, sizes = class_means(x, labels, k)
    known = means[classes]
    position = (sizes == 0).int().argsort(stable=True).argsort()  # of each cluster among the centres as they are seeded

    rows = sample(len(x), max(SAMPLE, 20 * k), seed)
    part, part_labels = x[rows], labels[rows]
    unlabelled = part[part_labels < 0] if (part_labels < 0).any() else part
    generator = torch.Generator().manual_seed(seed)
    restarts = restarts or min(10, max(1, 10**7 // (len(x) * k)))
    tries = [_lloyd(part, part_labels, _seed_centres(unlabelled, known, k, generator)[position], 200) for _ in range(restarts)]
    centres = max(tries, key=lambda attempt: attempt[1])[0]
    if len(part) < len(x):
        centres = _lloyd(x, labels, centres, 10)[0]
    return torch.where(labels >= 0, labels, assign(x, centres)), centres


def known_first(clusters: Array, labels: Array, k: int) -> Tensor:
    """An order (k,) of the clusters in which the c-th is the one that best holds the labelled images of class c."""
    from scipy.optimize import linear_sum_assignment

    clusters, labels = torch.as_tensor(clusters).long(), torch.as_tensor(labels).long()
    if clusters.ndim != 1 or clusters.shape != labels.shape:
        raise ValueError(f"clusters and labels must both be (N,), not {tuple(clusters.shape)} and {tuple(labels.shape)}")
    known = labels >= 0
    counts = torch.zeros(int(labels.max()) + 1, k).index_put_((labels[known], clusters[known]), torch.ones(()), accumulate=True)
    matched = linear_sum_assignment(counts.numpy(), maximize=True)[1].tolist()
    return torch.tensor(matched + sorted(set(range(k)) - set(matched)))


def _distances(x: Tensor) -> np.ndarray:
    """`pdist`, many times faster: by matrix products, in float64 so that near rows lose nothing."""
    x = x.detach().cpu().double()
    norms, n, start = x.square().sum(1), len(x), 0
    distances = np.empty(n * (n - 1) // 2)
    for first in range(0, n, 256):
        rows = slice(first, first + 256)
        block = torch.addmm(norms[first:], x[rows], x[first:].T, alpha=-2).add_(norms[rows, None]).clamp_(min=0).sqrt_()
        for i, row in enumerate(block.numpy()):
            to_later_rows = row[i + 1 :]
            distances[start : start + len(to_later_rows)] = to_later_rows
            start += len(to_later_rows)
    return distances


class WardTree:
    """One Ward linkage. With the rows in `order`, every cluster is a run, and each finer cut splits one run in two."""

    def __init__(self, x: Array) -> None:
        from scipy.cluster.hierarchy import leaves_list, linkage

        x = _with_labels(x)[0]
        n = len(x)
        merges = linkage(_distances(x), "ward")
        self.order = leaves_list(merges)
        sizes, starts = np.concatenate([np.ones(n), merges[:, 3]]).astype(int), np.zeros(2 * n - 1, dtype=int)
        self.splits = []  # (start, middle, end) of the run that is split, from the root down
        for node in range(2 * n - 2, n - 1, -1):
            left, right = merges[node - n, :2].astype(int)
            starts[left], starts[right] = starts[node], starts[node] + sizes[left]
            self.splits.append((starts[node], starts[right], starts[node] + sizes[node]))

    def cut(self, k: int) -> Tensor:
        boundaries = np.sort([middle for _, middle, _ in self.splits[: k - 1]])
        return torch.from_numpy(np.searchsorted(boundaries, np.argsort(self.order), side="right"))


def ward(x: Array, k: int, seed: int = 0) -> tuple[Tensor, Tensor]:
    """The clusters (N,) and their means (k, d). Rows outside the sample go to the nearest mean."""
    x = _with_labels(x)[0]
    rows = sample(len(x), SAMPLE, seed)
    cut = WardTree(x[rows]).cut(k)
    centres = class_means(x[rows], cut, k)[0]
    return assign(x, centres).index_copy(0, rows, cut), centres


def _repair(weights: np.ndarray, u: np.ndarray, v: np.ndarray, u_mate: np.ndarray, v_mate: np.ndarray, root: int) -> None:
    """One phase of the Hungarian method, in place: match row `root`, or bring its dual u[root] down to zero."""
    if u_mate[root] >= 0 or u[root] == 0:
        return
    slack, parent, seen, tree = u[root] + v - weights[root], np.full(len(v), root), np.zeros(len(v), dtype=bool), [root]
    while True:
        open_slack = np.where(seen, np.inf, slack)
        column, row = int(open_slack.argmin()), tree[int(u[tree].argmin())]
        step = min(open_slack[column], u[row])
        u[tree] -= step
        v[seen] += step
        slack -= step
        if u[row] == 0:  # this row can go unmatched at no cost
            column, u_mate[row] = u_mate[row], -1
            break
        if v_mate[column] < 0:
            break
        seen[column], row = True, v_mate[column]
        tree.append(row)
        closer = ~seen & (u[row] + v - weights[row] < slack)
        slack[closer], parent[closer] = (u[row] + v - weights[row])[closer], row
    while column >= 0:
        row = v_mate[column] = parent[column]
        u_mate[row], column = column, u_mate[row]


def cut_scores(tree: WardTree, labels: Array, most: int) -> Iterator[tuple[int, int]]:
    """For K = 1 to `most`: how many labelled rows the best cluster-to-class match gets right, and a bound on that at larger K.

    A finer cut changes two rows of the count matrix, so the previous match is repaired instead of being solved again.
    """
    labels = np.asarray(labels)
    if labels.shape != tree.order.shape:
        raise ValueError(f"labels must be {tree.order.shape}, one for each of the tree's rows, not {labels.shape}")
    classes = max(int(labels.max()) + 1, 1)
    before = np.zeros((len(labels) + 1, classes), dtype=np.int32)  # class counts of the rows before each position
    np.cumsum(labels[tree.order, None] == np.arange(classes), axis=0, out=before[1:])
    counts, u, v = np.zeros((most, classes)), np.zeros(most), np.zeros(classes)
    u_mate, v_mate, row_at = np.full(most, -1), np.full(classes, -1), {0: 0}
    counts[0] = before[-1]
    for new in range(most):
        changed, freed = [new], -1
        if new:
            start, middle, end = tree.splits[new - 1]
            old, row_at[middle] = row_at[start], new
            counts[old], counts[new] = before[middle] - before[start], before[end] - before[middle]
            changed.append(old)
            if (freed := u_mate[old]) >= 0:
                u_mate[old] = v_mate[freed] = -1
        live, duals = counts[: new + 1], u[: new + 1]
        u[changed] = (counts[changed] - v).max(1).clip(min=0)
        for row in changed:
            _repair(live, duals, v, u_mate, v_mate, row)
        if freed >= 0:
            _repair(live.T, v, duals, v_mate, u_mate, freed)
        yield int(duals.sum() + v.sum()), int(live.max(0).sum())


def silhouettes(x: Array, cuts: Sequence[Tensor]) -> list[float]:
    """The mean silhouette, under cosine distance, of each of a tree's cuts (N,), of which the last is the finest.

    A cluster's sum gives the mean distance to its rows, so one product with the finest clusters' sums serves every cut.
    """
    x, finest = _with_labels(x, cuts[-1])
    fine_means, fine_sizes = class_means(x, finest, int(finest.max()) + 1)
    fine_totals = fine_means * fine_sizes[:, None] @ x.T  # (clusters, N)
    values = []
    for clusters in cuts:
        sizes = torch.bincount(clusters)
        parents = torch.zeros_like(fine_sizes).scatter_(0, finest, clusters)
        similarity = x.new_zeros(len(sizes), len(x)).index_add_(0, parents, fine_totals).div_(sizes[:, None])
        size = sizes[clusters]
        own = (1 - similarity.gather(0, clusters[None])[0]) * size / (size - 1).clamp(min=1)
        other = 1 - similarity.scatter_(0, clusters[None], -math.inf).amax(0)
        each = (other - own) / torch.maximum(own, other).clamp(min=1e-6) * (size > 1)
        values.append(float(each.mean()) if len(sizes) > 1 else 0.0)
    return values


class Estimate(NamedTuple):
    k: int
    accuracy: float  # of the best cut on the labelled rows, in percent
    clusters: Tensor  # (N,), the cut at k; -1 for rows outside the sample


def estimate_k(
    x: Array, labels: Array, at_least: int = 1, limit: int = SAMPLE, seed: int = 0, rule: str = "silhouette"
) -> Estimate:
    """VLC's estimate: cut one Ward tree at every K, and keep the cut that best matches the labelled rows.

    The paper's `rule` is "accuracy": the most accurate cut, and of several the coarsest. "silhouette" is our departure from
    it. Splitting new classes apart does not raise the accuracy, so finer cuts count as tied with that one if they lose at
    most one standard error, and at most a quarter of one class's labelled rows. The tie goes to the highest
    silhouette · K^p, which reads no label. The silhouette alone would rather join classes that look alike, so p is ¼.
    Clear clusters need no such help: p falls to 0 as the best silhouette rises from ½ to 1. Nor does K count past a
    tenth of the rows, where chance alone makes clusters look tight.

    K lies between the number of old classes and half the number of rows (5,000 at most). Past `limit` rows, the tree is
    built on a random sample.
    """
    x, labels = _with_labels(x, labels)
    if rule not in ("silhouette", "accuracy"):
        raise ValueError(f'rule must be "silhouette" or "accuracy", not {rule!r}')
    rows, clusters = sample(len(x), limit, seed), torch.full((len(x),), -1)
    least = max(at_least, int(labels.max()) + 1)
    if len(rows) <= least:
        return Estimate(least, 0.0, clusters)
    x, known = x[rows].detach().cpu(), labels[rows].cpu().numpy()
    tree, n = WardTree(x), max(int((known >= 0).sum()), 1)
    scores, best, margin = {}, 0, 0.0
    for k, (score, bound) in enumerate(cut_scores(tree, known, max(least, min(len(x) // 2, 5000))), 1):
        if bound < best - margin:
            break
        if k >= least:
            scores[k], best = score, max(best, score)
            # With few labels a class, one standard error would let many classes be split.
            margin = min(math.sqrt(best * (1 - best / n)), n / least / 4)
    k = max(scores, key=lambda k: scores[k])
    if rule == "silhouette":
        tied = [finer for finer, score in scores.items() if finer >= k and score >= best - margin]
        if len(tied) > 100:
            tied = [tied[i - 1] for i in np.unique(np.geomspace(1, len(tied), 100).round().astype(int))]
        values = silhouettes(x, [tree.cut(k) for k in tied])
        power = min(0.25, (1 - max(values)) / 2)
        k = tied[int(np.argmax(values * np.minimum(tied, len(x) / 10) ** power))]
    return Estimate(k, 100 * best / n, clusters.index_copy(0, rows, tree.cut(k)))
