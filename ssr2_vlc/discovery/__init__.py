"""Discovery without training: its steps in order, on any embeddings. It loads no encoder.

Labels are (N,), -1 where unlabelled, and count from 0 without gaps.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ssr2_vlc.cluster import SAMPLE, class_means, sample

from . import count, mixture, space, strays
from .count import Count
from .placing import Clusters, Placed, calibrate
from .space import Graph, Projection, Sphere
from .strays import Surroundings

VOTERS = 6
UNSEEN = 0.005  # the share of a run's own rows that fit their classes as badly as a row that is flagged


class Switches(NamedTuple):
    whiten: bool = True
    smooth: bool = True
    balance: bool | None = None  # None: as the known classes suggest


class Answers(NamedTuple):
    """For each row (n,)."""

    clusters: Tensor
    second: Tensor  # the next likeliest cluster, or -1
    confidence: Tensor
    outliers: Tensor
    stand_ins: Tensor  # the row that stands for its burst; its own if it is in none

    @classmethod
    def plain(cls, clusters: Tensor, confidence: Tensor) -> "Answers":
        """Of a method that knows no second classes, outliers or bursts."""
        rows = torch.arange(len(clusters))
        return cls(clusters, torch.full_like(rows, -1), confidence, rows < 0, rows)

    @property
    def duplicate_of(self) -> Tensor:
        """The same, with -1 for a row's own."""
        return self.stand_ins.masked_fill(self.stand_ins == torch.arange(len(self.stand_ins)), -1)


class Model(NamedTuple):
    """All that is needed to sort further rows."""

    sphere: Sphere
    principal: Projection
    whitened: Projection
    surroundings: Surroundings
    clusters: Clusters
    evidence_weights: Tensor
    own_answers: Answers  # of the fitted rows
    usual_fit: Tensor  # (k,)
    limits: Tensor  # (2,): the worst fit that is not flagged, and the width of a class

    def tensors(self) -> dict[str, Tensor]:
        """For a checkpoint."""
        flat = {}
        for name, part in self._asdict().items():
            if isinstance(part, Tensor):
                flat[f"discovery.{name}"] = part
            else:
                flat |= {f"discovery.{name}.{key}": x for key, x in part._asdict().items()}
        return flat

    @classmethod
    def stored(cls, flat: Mapping[str, Tensor]) -> "Model":
        """From a checkpoint."""
        parts: dict[str, Any] = {}
        for name, kind in cls.__annotations__.items():
            if kind is Tensor:
                parts[name] = flat[f"discovery.{name}"]
            else:
                parts[name] = kind(*(flat[f"discovery.{name}.{key}"] for key in kind._fields))
        return cls(**parts)

    def sort(self, x: Tensor) -> Answers:
        """Further rows (n, d). Those that fit their class worse than nearly all fitted rows, and strangers, are outliers too."""
        unit = self.sphere(x)
        placed = self.clusters.place(unit, self.whitened, self.surroundings)
        stand_ins = _stand_ins(self.principal(unit), torch.full((len(x),), -1), float(self.limits[1]))
        is_distinct = stand_ins == torch.arange(len(x))
        fits = _fits(unit, self.surroundings.rows) - self.usual_fit[placed.clusters]
        outliers = self.surroundings.outliers(unit) | (fits < self.limits[0])
        outliers |= strays.strangers(self.whitened(unit), placed.clusters, is_distinct, self.clusters.rows, self.clusters.members)
        answers = _answers(placed, self.evidence_weights, outliers)

        # A row that was fitted gets the answer that it got then.
        closest = space.nearest(unit, self.surroundings.rows, 1)[1][:, 0]
        distances = (unit - self.surroundings.rows[closest]).square().sum(1) / 2
        is_fitted = distances <= 0.02 * (1 - 2 * self.usual_fit[self.clusters.members[closest]]).clamp(min=1e-8)
        answers = Answers(*(own[closest].where(is_fitted, new) for own, new in zip(self.own_answers, answers, strict=True)))
        return _following(answers, stand_ins)


def _fits(unit: Tensor, fitted: Tensor) -> Tensor:
    """Each row's mean cosine (n,) to the two nearest fitted rows. Whitening would flatter the rows that it was fitted on."""
    return space.nearest(unit, fitted, 2, skip_self=unit is fitted and len(unit) > 1)[0].mean(1)


def _answers(placed: Placed, weights: Tensor, outliers: Tensor) -> Answers:
    return Answers(placed.clusters, placed.second, (placed.evidence @ weights).sigmoid(), outliers, torch.arange(len(outliers)))


def _following(answers: Answers, stand_ins: Tensor) -> Answers:
    """A burst follows the row that stands for it."""
    return Answers(*(column[stand_ins] for column in answers))._replace(stand_ins=stand_ins)


def _stand_ins(reduced: Tensor, labels: Tensor, width: float) -> Tensor:
    distinct, copies = reduced.unique(dim=0, return_inverse=True)
    groups = strays.bursts(distinct, width)[copies]
    means = class_means(reduced, groups, len(distinct))[0]
    return strays.stand_ins(groups, labels, rank=(1 - (reduced * means[groups]).sum(1)).round(decimals=4))


def _fitted_rows(labels: Tensor, stand_ins: Tensor, seed: int) -> Tensor:
    """One row of each burst. Of more than SAMPLE, a random sample, and three labelled rows of each class."""
    rows = (stand_ins == torch.arange(len(labels))).nonzero()[:, 0]
    if len(rows) <= SAMPLE:
        return rows
    by_class = rows[labels[rows].argsort(stable=True)].split(torch.bincount(labels[rows] + 1).tolist())
    return torch.cat([rows[sample(len(rows), SAMPLE, seed)], *(members[:3] for members in by_class[1:])]).unique()


class _Rows:
    """The rows that are clustered, in their principal components, and the steps that work on them."""

    def __init__(self, reduced: Tensor, switches: Switches, seed: int) -> None:
        self.reduced = reduced
        self.switches = switches
        self.seed = seed
        self.scatter = space.neighbour_scatter(reduced)

    def whiten(self, labels: Tensor) -> tuple[Tensor, Graph]:
        matrix = torch.eye(self.reduced.shape[1])
        if self.switches.whiten:
            matrix = space.whitening(self.reduced, labels, self.scatter)
        return matrix, Graph(F.normalize(self.reduced @ matrix, dim=1), self.switches.smooth)

    def estimate(self, graph: Graph, labels: Tensor) -> Count:
        plain, unsupervised = Graph(self.reduced, self.switches.smooth), self.whiten(torch.full_like(labels, -1))[1]
        return count.estimate(plain, unsupervised, graph, labels, self.seed)

    def cluster(self, graph: Graph, labels: Tensor, k: int, voters: int) -> Clusters:
        fitted, agreement = mixture.cluster(graph, labels, k, self.seed, voters, self.switches.balance)
        return Clusters.of(graph, fitted, agreement)


def _rehearse(rows: _Rows, labels: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The evidence and rightness of labelled rows, clustered while their labels are hidden.

    Each fold hides a third of the labels, and a sixth of the known classes whole, to stand in for new ones.
    """
    n_old, fold = int(labels.max()) + 1, count.folds(labels, rows.seed)
    class_fold = torch.randperm(n_old, generator=torch.Generator().manual_seed(rows.seed)) % 6
    evidence, right = [torch.zeros(0, 3)], [torch.zeros(0, dtype=torch.bool)]
    for index in range(count.FOLDS if len(labels) < 3000 else 1):
        hidden = (fold == index) | ((labels >= 0) & (class_fold[labels] == index) & (n_old > 2))
        shown = (labels >= 0) & ~hidden
        if hidden.any():
            renumbered = torch.full_like(labels, -1).masked_scatter(shown, labels[shown].unique(return_inverse=True)[1])
            placed = rows.cluster(rows.whiten(renumbered)[1], renumbered, k, VOTERS // 2).own_rows()
            classes = mixture.match(labels[labels >= 0], n_old, placed.clusters[labels >= 0], k)
            evidence.append(placed.evidence[hidden])
            right.append(classes[placed.clusters[hidden]] == labels[hidden])
    return torch.cat(evidence), torch.cat(right)


def _carry_on(fresh: Clusters, graph: Graph, labels: Tensor, earlier: Tensor, k: int | None) -> Clusters:
    """Rows stay in their earlier clusters (n,). The others (-1) join those, or keep a fresh cluster that is mostly their own."""
    n_old, added = int(labels.max()) + 1, (earlier < 0) & (labels < 0)
    share_added, sizes = class_means(added.float()[:, None], fresh.members, len(fresh.bias))
    is_own = (share_added[:, 0] > 0.7) & (sizes >= 3) & (torch.arange(len(sizes)) >= n_old) & (k is None)
    members = torch.where(labels >= 0, labels, earlier)
    members = torch.where(added & is_own[fresh.members], members.max() + 1 + fresh.members, members)
    total = k or int(members.max()) + 1

    means, sizes = class_means(graph.smoothed, members, total)
    nearest = (graph.smoothed @ F.normalize(means, dim=1).T).masked_fill(sizes == 0, -2).argmax(1)
    held = mixture.polish(graph, members, F.one_hot(torch.where(members >= 0, members, nearest), total), 5)
    is_fresh_too = mixture.match(held.clusters, total, fresh.members, len(fresh.bias))[fresh.members] == held.clusters
    return Clusters.of(graph, held, fresh.agreement * is_fresh_too)


def _with_second_looks(clusters: Clusters, labels: Tensor) -> Clusters:
    """A known class can have two looks. A new cluster that would draw a fair share of its labelled rows is its other one."""
    n_old, k, known = int(labels.max()) + 1, len(clusters.bias), labels >= 0
    preferred = clusters.own_cosines()[known].argmax(1)
    drawn = torch.bincount(labels[known] * k + preferred, minlength=n_old * k).view(n_old, k)
    labelled, loose = drawn.sum(1, keepdim=True), torch.bincount(clusters.members[~known], minlength=k)
    expected = loose * (labelled / (loose[:n_old, None] + loose + 1)).clamp(max=0.5)  # if the cluster were of that class
    is_look = (drawn >= 3) & (drawn >= 0.25 * labelled) & (drawn >= 0.7 * expected) & (torch.arange(k) >= n_old)
    target = torch.where(is_look.any(0), (drawn * is_look).argmax(0), torch.arange(k))
    sums = torch.zeros_like(clusters.sums).index_add_(0, target, clusters.sums)
    return clusters._replace(sums=sums, members=target[clusters.members])


def _without_empty(clusters: Clusters) -> Clusters:
    kept, members = clusters.members.unique(return_inverse=True)
    return clusters._replace(sums=clusters.sums[kept], bias=clusters.bias[kept], members=members)


class Fit(NamedTuple):
    model: Model
    answers: Answers
    n_classes: Count
    block_weights: list[float]


@torch.no_grad()
def fit(
    x: Tensor,
    labels: Tensor,
    k: int | None,
    seed: int = 0,
    widths: Sequence[int] = (),
    switches: Switches | None = None,
    earlier: Tensor | None = None,
    junk: Tensor | None = None,
) -> Fit:
    """Sort the rows x (N, d) into k classes, or into as many as there seem to be.

    widths: splits the columns by encoder. earlier: clusters (N,) that rows are to stay in, -1 where there is none.
    junk: which rows (N,) are outliers in any case.
    """
    widths = widths or [x.shape[1]]
    weights = space.weigh_blocks(x, labels, widths)
    sphere = Sphere.fit(x, widths, weights)
    unit = sphere(x)
    principal = space.principal(unit)
    reduced = principal(unit)

    # A burst counts once, and an outlier not at all.
    width = strays.class_width(reduced, labels)
    stand_ins = _stand_ins(reduced, labels, width)
    marked = torch.zeros(len(x), dtype=torch.bool)
    if junk is not None:
        marked[stand_ins[junk]] = labels[stand_ins[junk]] < 0
    fitted = _fitted_rows(labels, stand_ins, seed)
    fitted = fitted[~marked[fitted]]
    surroundings, astray = Surroundings.fit(unit[fitted], labels[fitted])
    outliers = torch.zeros(len(x), dtype=torch.bool).index_put_((fitted,), astray)
    unseen = ~torch.isin(stand_ins, fitted) & (labels < 0)
    if unseen.any():
        outliers[unseen] = surroundings.outliers(unit[unseen])
    fitted = fitted[~astray]
    surroundings = surroundings.of(~astray)

    rows, known = _Rows(reduced[fitted], switches or Switches(), seed), labels[fitted]
    matrix, graph = rows.whiten(known)
    counted = Count(k, k, k) if k else rows.estimate(graph, known)
    clusters = rows.cluster(graph, known, counted.k, VOTERS)
    if not k:
        clusters = _with_second_looks(clusters, known)
    if earlier is not None:
        clusters = _carry_on(clusters, graph, known, earlier[fitted], k)
    rehearsal = _rehearse(rows, known, counted.k)
    if not k:
        clusters = _without_empty(clusters)
        counted = Count(len(clusters.bias), min(counted.low, len(clusters.bias)), max(counted.high, len(clusters.bias)))

    fits = _fits(surroundings.rows, surroundings.rows)
    usual_fit = 0.5 * class_means(fits[:, None], clusters.members, counted.k)[0][:, 0]
    limits = torch.stack([(fits - usual_fit[clusters.members]).quantile(UNSEEN), torch.tensor(width)])
    placed = clusters.own_rows()
    evidence_weights = calibrate(placed.evidence[known < 0], *rehearsal, n_old=int(known.max()) + 1)
    own = _answers(placed, evidence_weights, torch.zeros(len(fitted), dtype=torch.bool))
    own.confidence[known >= 0] = 1
    model = Model(sphere, principal, principal.then(matrix), surroundings, clusters, evidence_weights, own, usual_fit, limits)

    # The rows that were left out are placed like further ones.
    answers = _answers(clusters.place(unit, model.whitened, surroundings), evidence_weights, outliers | marked)
    for whole, part in zip(answers, own, strict=True):
        whole[fitted] = part
    answers.clusters[labels >= 0] = labels[labels >= 0]
    answers.confidence[labels >= 0] = 1
    return Fit(model, _following(answers, stand_ins), counted, weights)
