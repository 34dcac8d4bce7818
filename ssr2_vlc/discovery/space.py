"""The space in which images are compared: whitened, so that pose and light count less, with a graph of nearest neighbours.

Labels are (N,), -1 where unlabelled.
"""

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from ssr2_vlc.cluster import SAMPLE, class_means, sample

DIMENSIONS = 256  # principal components that are kept
OFFSET = 0.3  # the share of the mean that is left in the rows. Without it, a class that holds most of them would scatter
WIDE = 1200  # rows of more numbers are reduced even if they are few
EXACT = 6000  # rows up to which neighbours are sought among all
PROBES = 8
NARROW = 16  # rows of fewer numbers are coordinates, whose length matters, and not embeddings
NEIGHBOURS = 6  # that a row is smoothed with
LINKS = 10  # neighbours of a row that tell which clusters touch
REACH = 0.12  # a neighbour whose cosine is this far below the nearest one's counts 1/e as much
SHRINKAGE = (0.3, 0.05)  # of the within-class covariance towards I, with no labels and with very many


def labelled_rows(labels: Tensor, most: int) -> Tensor:
    rows = (labels >= 0).nonzero()[:, 0]
    return rows[sample(len(rows), most)]


def _exactly_nearest(queries: Tensor, keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    found = [(block @ keys.T).topk(count) for block in queries.split(max(1, 2**24 // len(keys)))]
    return torch.cat([part.values for part in found]), torch.cat([part.indices for part in found])


def _nearest_in_cells(queries: Tensor, keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The keys are divided into cells by k-means, and a query searches only the PROBES cells that are nearest to it."""
    n_cells = max(PROBES, int(2 * math.sqrt(len(keys))))
    some = keys[sample(len(keys), 20 * n_cells)]
    centres = some[sample(len(some), n_cells)]
    for _ in range(4):
        centres = F.normalize(class_means(some, (some @ centres.T).argmax(1), n_cells)[0] + 1e-3 * centres, dim=1)
    probes = _exactly_nearest(queries, centres, PROBES)[1]
    cells = probes[:, 0] if queries is keys else _exactly_nearest(keys, centres, 1)[1][:, 0]

    def by_cell(x: Tensor) -> tuple[Tensor, ...]:
        return x.argsort(stable=True).split(torch.bincount(x, minlength=n_cells).tolist())

    cosines = torch.full((probes.numel(), count), -math.inf)
    indices = torch.zeros(probes.numel(), count, dtype=torch.long)
    for members, visits in zip(by_cell(cells), by_cell(probes.flatten()), strict=True):
        if taken := min(count, len(members)) * bool(len(visits)):
            values, places = _exactly_nearest(queries[visits // PROBES], keys[members], taken)
            cosines[visits, :taken], indices[visits, :taken] = values, members[places]
    cosines, places = cosines.view(len(queries), -1).topk(count)
    indices = indices.view(len(queries), -1).gather(1, places)

    lacking = cosines[:, -1] == -math.inf  # their cells held too few
    if lacking.any():
        cosines[lacking], indices[lacking] = _exactly_nearest(queries[lacking], keys, count)
    return cosines, indices


def nearest(queries: Tensor, keys: Tensor, count: int, skip_self: bool = False) -> tuple[Tensor, Tensor]:
    """The cosines and indices (n, count) of each unit row's nearest keys. With `skip_self`, the queries are the keys.

    Where both are more than EXACT, the search is approximate.
    """
    search = _nearest_in_cells if min(len(queries), len(keys)) > EXACT else _exactly_nearest
    cosines, indices = search(queries, keys, min(count + skip_self, len(keys)))
    if not skip_self:
        return cosines, indices
    others = (indices == torch.arange(len(keys))[:, None]).argsort(dim=1, stable=True)[:, :-1]
    return cosines.gather(1, others), indices.gather(1, others)


def components(first: Tensor, second: Tensor, n: int) -> Tensor:
    """The group (n,) of each of n nodes, given the two ends of each link. Groups are numbered by their lowest nodes."""
    links = coo_array((np.ones(len(first)), (first.numpy(), second.numpy())), shape=(n, n))
    return torch.from_numpy(connected_components(links, directed=False)[1]).long()


def _unit(x: Tensor) -> Tensor:
    """Of rows at any scale, whose squares may be too large or too small for float32."""
    return F.normalize(x / x.abs().amax(1, keepdim=True).clamp(min=1e-36), dim=1)


class Sphere(NamedTuple):
    """Puts rows on the unit sphere. Each block of columns, such as one encoder's, gets its own length."""

    widths: Tensor  # (blocks,)
    scales: Tensor  # (blocks,)
    origin: Tensor  # (d,): of narrow rows, and otherwise empty

    @classmethod
    def fit(cls, x: Tensor, widths: Sequence[int], weights: Sequence[float]) -> "Sphere":
        """Block b gets the share weights[b] of the variance."""
        if x.shape[1] < NARROW:
            origin = x.double().mean(0)
            radius = (x - origin).norm(dim=1).mean().clamp(min=1e-36)
            return cls(torch.tensor([x.shape[1]]), (0.5 / radius[None]).float(), origin.float())
        blocks = x[sample(len(x), SAMPLE)].split(list(widths), 1)
        variances = torch.stack([_unit(block).var(0, correction=0).sum() for block in blocks])
        return cls(torch.tensor(widths), (torch.tensor(weights) / variances.clamp(min=1e-12)).sqrt(), torch.zeros(0))

    def __call__(self, x: Tensor) -> Tensor:
        if len(self.origin):  # a plane that touches the sphere
            return F.normalize(F.pad((x - self.origin) * self.scales, (0, 1), value=1), dim=1)
        unit = torch.empty_like(x)
        widths = self.widths.tolist()
        for block, out, scale in zip(x.split(widths, 1), unit.split(widths, 1), self.scales / self.scales.norm(), strict=True):
            out.copy_(_unit(block) * scale)
        return unit


class Projection(NamedTuple):
    """x -> (x - mean)·matrix, made unit."""

    mean: Tensor
    matrix: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return F.normalize(torch.addmm(-self.mean @ self.matrix, x, self.matrix), dim=1)

    def then(self, matrix: Tensor) -> "Projection":
        return Projection(self.mean, self.matrix @ matrix)


def principal(unit: Tensor) -> Projection:
    """Onto the principal components of unit rows. Narrow rows stay as they are."""
    if unit.shape[1] <= NARROW:
        return Projection(torch.zeros(unit.shape[1]), torch.eye(unit.shape[1]))
    rows = unit[sample(len(unit), SAMPLE)]
    mean = rows.mean(0)
    if len(rows) < 2 * DIMENSIONS and unit.shape[1] <= WIDE:  # the components of so few rows would serve badly for others
        matrix = torch.eye(unit.shape[1])
    elif len(rows) < unit.shape[1]:
        matrix = torch.linalg.svd(rows - mean, full_matrices=False).Vh[:DIMENSIONS].T.contiguous()
    else:
        matrix = torch.linalg.eigh(((rows - mean).T @ (rows - mean)).double()).eigenvectors[:, -DIMENSIONS:].float()
    spread = rows.var(0, correction=0).sum().sqrt()
    left = (spread / mean.norm().clamp(min=1e-12)).clamp(max=OFFSET)  # no longer than the spread, which it would drown
    return Projection((1 - left) * mean, matrix)


def _scatter(residuals: Tensor) -> Tensor:
    """Σ r·rᵀ, scaled to the trace of I."""
    scatter = residuals.T @ residuals
    return scatter * len(scatter) / scatter.trace().clamp(min=1e-12)


def _flattening(z: Tensor) -> Tensor:
    """A matrix (d, d) that weakens two kinds of direction in whitened rows: those that hold only noise, and the very strongest.

    The strongest tell fruit from milk cartons, and would drown those that tell one apple from another.
    """
    # With very few rows most directions hold only rounding errors, on which float32's eigh can fail.
    variances, directions = torch.linalg.eigh((z.T @ z / len(z)).double())
    noise = variances[variances >= 1e-4 * variances.max()].median().clamp(min=1e-12)
    ratios = (variances / noise).clamp(min=1e-6)
    signal_share = (1 - 0.8 / ratios).clamp(min=0.02)
    return (directions * (signal_share / (1 + 0.1 * ratios)).sqrt()).float()


def whitening(x: Tensor, labels: Tensor, neighbours: Tensor) -> Tensor:
    """S^-½, and then `_flattening` (d, d).

    S is the labelled classes' within-class covariance. The fewer they are, the more it is mixed with how the rows differ from
    their nearest `neighbours` (N, 3), which needs no label.
    """
    d = x.shape[1]
    if d <= NARROW:
        return torch.eye(d)
    known = labels >= 0
    means, sizes = class_means(x, labels, int(labels.max()) + 1)
    freedom = int(known.sum() - (sizes > 0).sum())
    share = freedom / (freedom + min(d, DIMENSIONS))
    of_neighbours = _scatter((x[:, None] - x[neighbours]).flatten(0, 1))
    scatter = share * _scatter(x[known] - means[labels[known]]) + (1 - share) * of_neighbours
    shrinkage = (1 - share) * SHRINKAGE[0] + share * SHRINKAGE[1]
    values, vectors = torch.linalg.eigh((1 - shrinkage) * scatter + shrinkage * torch.eye(d))
    matrix = vectors * values.rsqrt()
    return matrix @ _flattening(x @ matrix)


class Graph:
    """Unit rows z (N, d), a random walk (N, N) over their nearest neighbours, and the rows smoothed along it."""

    def __init__(self, z: Tensor, smooth: bool = True) -> None:
        n = len(z)
        self.z = z
        cosines, self.neighbours = nearest(z, z, LINKS, skip_self=n > 1)
        count = min(NEIGHBOURS, max(1, n // 10))
        cosines, neighbours = cosines[:, :count], self.neighbours[:, :count].contiguous()
        # A class with fewer rows than there are neighbours must not dissolve in the next one, so far neighbours count less.
        strengths = ((cosines - cosines[:, :1]) / REACH).exp() * smooth

        rows = torch.arange(n)
        links = torch.stack([rows.repeat_interleave(neighbours.shape[1]), neighbours.flatten()])
        links = torch.cat([links, links.flip(0), rows.expand(2, -1)], 1)
        weights = torch.cat([strengths.flatten(), strengths.flatten(), torch.ones(n)])
        chances = weights / torch.bincount(links[0], weights)[links[0]]
        with warnings.catch_warnings(action="ignore"):  # torch calls its sparse rows a beta
            self.walk = torch.sparse_coo_tensor(links, chances, (n, n), check_invariants=False).coalesce().to_sparse_csr()

        smoothed, shares = z, F.normalize(strengths, p=1, dim=1)
        for _ in range(4):
            smoothed = 0.3 * z + 0.7 * F.embedding_bag(neighbours, smoothed, mode="sum", per_sample_weights=shares)
        self.smoothed = F.normalize(smoothed, dim=1)


def _held_out_loss(z: Tensor, labels: Tensor) -> Tensor:
    """Each row's cross-entropy by the nearest class mean, its own class's taken without it, at the best temperature."""
    means, sizes = class_means(z, labels, int(labels.max()) + 1)
    cosines = z @ F.normalize(means, dim=1).T
    others = F.normalize(means[labels] * sizes[labels, None] - z, dim=1)
    cosines.scatter_(1, labels[:, None], (z * others).sum(1, keepdim=True))
    losses = [F.cross_entropy(cosines / t, labels, reduction="none")[sizes[labels] > 1] for t in (0.02, 0.03, 0.05, 0.08, 0.12)]
    return min(losses, key=lambda loss: float(loss.sum()))


def weigh_blocks(x: Tensor, labels: Tensor, widths: Sequence[int]) -> list[float]:
    """Each block's weight, by how well the joined blocks classify held-out labels.

    Equal weights stand unless others do better by a standard error, so that a few labels cannot move them.
    """
    equal = [1 / len(widths)] * len(widths)
    if len(widths) == 1 or x.shape[1] < NARROW or labels.max() < 0:
        return equal
    known = labelled_rows(labels, SAMPLE)
    some = x[sample(len(x), 2000)]

    def loss(weights: Sequence[float]) -> Tensor:
        sphere = Sphere.fit(some, widths, weights)
        return _held_out_loss(F.normalize(sphere(x[known]) - sphere(some).mean(0), dim=1), labels[known])

    candidates = []
    for favourite in range(len(widths)):
        for odds in (2, 5, 20):
            shares = [odds if block == favourite else 1 for block in range(len(widths))]
            candidates.append([share / sum(shares) for share in shares])
    at_equal = loss(equal)

    def sure_gain(weights: Sequence[float]) -> float:
        gains = at_equal - loss(weights)
        return float(gains.sum() - gains.norm() - 1)

    best = max(candidates, key=sure_gain)
    return best if sure_gain(best) > 0 else equal
