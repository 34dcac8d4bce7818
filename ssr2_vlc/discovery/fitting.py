"""Discovery without training: its steps in order, on any embeddings. It loads no encoder.

Labels are (N,), -1 where unlabelled. Class c is cluster c.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from ssr2_vlc.cluster import SAMPLE, class_means, sample
from ssr2_vlc.discovery import left_out, merging, mixture, space
from ssr2_vlc.discovery.outliers import AreAlike, Neighbourhood, bursts, class_width, of_unseen_classes, representatives_of
from ssr2_vlc.discovery.placing import Clusters, Placed, dataset_features, evidence_weights
from ssr2_vlc.discovery.space import Graph, Projection, Sphere

CLOSE = 0.2  # the most that the sizes of the classes move K, as a share of it
DOUBTFUL = 0.3  # the most confidence that an outlier gets, or a label that is questioned
UNSEEN = 0.005  # the share of a run's own rows that fit their classes as badly as a row that is flagged
_KEYS = {"representatives": "stand_ins", "neighbourhood": "surroundings", "thresholds": "allowed"}  # in stored files


class Switches(NamedTuple):
    whiten: bool = True
    smooth: bool = True
    balance: bool | None = None  # None: where the clusters are of about one size anyway


class Hints(NamedTuple):
    """What is known of the rows (N,) beside their labels."""

    previous: Tensor | None = None  # each one's cluster in an earlier run, or -1. It stays unless it clearly belongs elsewhere
    junk: Tensor | None = None  # those that are outliers in any case
    originals: Tensor | None = None  # the row that each is a copy of, or its own
    n_old: int = 0  # the number of known classes, if the last ones have no label
    are_alike: AreAlike | None = None  # if the rows are of pictures


def _stored(part: Any) -> dict[str, Any]:
    return {_KEYS.get(name, name): x for name, x in part._asdict().items()}


def _restored(kind: Any, tensors: Mapping[str, Tensor], prefix: str) -> Any:
    return kind(*(tensors[f"{prefix}.{_KEYS.get(name, name)}"] for name in kind._fields))


class Answers(NamedTuple):
    """For each row (n,)."""

    clusters: Tensor
    second: Tensor  # the next likeliest cluster, or -1
    confidence: Tensor
    outliers: Tensor
    representatives: Tensor  # the row that represents its burst of near-duplicates; its own if it is in none

    @classmethod
    def plain(cls, clusters: Tensor, confidence: Tensor) -> "Answers":
        """Of a method that knows no second classes, outliers or bursts."""
        rows = torch.arange(len(clusters))
        return cls(clusters, torch.full_like(rows, -1), confidence, rows < 0, rows)

    def tensors(self) -> dict[str, Tensor]:
        """For a checkpoint."""
        return {f"answers.{key}": x for key, x in _stored(self).items()}

    @classmethod
    def stored(cls, flat: Mapping[str, Tensor]) -> "Answers":
        return _restored(cls, flat, "answers")

    @property
    def duplicate_of(self) -> Tensor:
        """The representatives, with -1 for a row that is its own."""
        return self.representatives.masked_fill(self.representatives == torch.arange(len(self.representatives)), -1)


class Model(NamedTuple):
    """All that is needed to sort further rows."""

    sphere: Sphere
    principal: Projection
    whitened: Projection
    neighbourhood: Neighbourhood
    clusters: Clusters
    evidence_weights: Tensor
    own_answers: Answers  # of the fitted rows
    usual_fit: Tensor  # (k,)
    limits: Tensor  # (3,): the worst fit that is not flagged, the width of a class, and the most confidence of an outlier

    def tensors(self) -> dict[str, Tensor]:
        """For a checkpoint."""
        flat = {}
        for name, part in _stored(self).items():
            if isinstance(part, Tensor):
                flat[f"discovery.{name}"] = part
            else:
                flat |= {f"discovery.{name}.{key}": x for key, x in _stored(part).items()}
        return flat

    @classmethod
    def stored(cls, flat: Mapping[str, Tensor]) -> "Model":
        """From a checkpoint."""
        parts: dict[str, Any] = {}
        for name, kind in cls.__annotations__.items():
            key = f"discovery.{_KEYS.get(name, name)}"
            parts[name] = flat[key] if kind is Tensor else _restored(kind, flat, key)
        return cls(**parts)

    def sort(self, x: Tensor, are_alike: AreAlike | None = None) -> Answers:
        """Further rows (n, d). Those that fit their class worse than nearly all fitted rows, or seem unseen, are outliers."""
        unit = self.sphere(x)
        placed = self.clusters.place(unit, self.whitened, self.neighbourhood)
        rows = torch.arange(len(x))
        representatives = _representatives(
            self.principal(unit), torch.full_like(rows, -1), float(self.limits[1]), rows, are_alike
        )
        is_distinct = representatives == rows
        fits = _fits(unit, self.neighbourhood.rows) - self.usual_fit[placed.clusters]
        outliers = self.neighbourhood.outliers(unit) | (fits < self.limits[0])
        outliers |= of_unseen_classes(
            self.whitened(unit), placed.clusters, is_distinct, self.clusters.rows, self.clusters.members
        )
        answers = _answers(placed, self.evidence_weights, outliers, float(self.limits[2]))

        # A row that was fitted gets the answer that it got then.
        closest = space.nearest(unit, self.neighbourhood.rows, 1)[1][:, 0]
        distances = (unit - self.neighbourhood.rows[closest]).square().sum(1) / 2
        is_fitted = distances <= 0.02 * (1 - 2 * self.usual_fit[self.clusters.members[closest]]).clamp(min=1e-8)
        answers = Answers(*(own[closest].where(is_fitted, new) for own, new in zip(self.own_answers, answers, strict=True)))
        return _following(answers, representatives)

    def renumbered(self, numbers: Tensor) -> "Model":
        """With cluster c as numbers[c]."""
        order, clusters = numbers.argsort(), self.clusters
        clusters = clusters._replace(sums=clusters.sums[order], bias=clusters.bias[order], members=numbers[clusters.members])
        return self._replace(
            clusters=clusters, own_answers=_renumbered(self.own_answers, numbers), usual_fit=self.usual_fit[order]
        )


def _fits(unit: Tensor, fitted: Tensor) -> Tensor:
    """Each row's mean cosine (n,) to the two nearest fitted rows. Whitening would flatter the rows that it was fitted on."""
    return space.nearest(unit, fitted, 2, skip_self=unit is fitted and len(unit) > 1)[0].mean(1)


def _answers(placed: Placed, weights: Tensor, outliers: Tensor, most_for_outliers: float = DOUBTFUL) -> Answers:
    confidence = (placed.evidence @ weights).sigmoid()
    confidence[outliers] = confidence[outliers].clamp(max=most_for_outliers)
    return Answers(placed.clusters, placed.second, confidence, outliers, torch.arange(len(outliers)))


def _as_labelled(answers: Answers, labels: Tensor) -> Answers:
    """A label stays as given. It is questioned if its row would have been an outlier, or in the class that now comes second."""
    is_elsewhere = (labels >= 0) & (answers.clusters != labels)
    return answers._replace(
        clusters=labels.where(is_elsewhere, answers.clusters),
        second=answers.clusters.where(is_elsewhere, answers.second),
        confidence=answers.confidence.where(labels < 0, torch.where(is_elsewhere | answers.outliers, DOUBTFUL, 1.0)),
        outliers=answers.outliers & (labels < 0),
    )


def _renumbered(answers: Answers, numbers: Tensor) -> Answers:
    return answers._replace(clusters=numbers[answers.clusters], second=F.pad(numbers, (0, 1), value=-1)[answers.second])


def _following(answers: Answers, representatives: Tensor) -> Answers:
    """Each row gets its representative's answer."""
    return Answers(*(column[representatives] for column in answers))._replace(representatives=representatives)


def _checksums(x: Tensor) -> Tensor:
    """A number (N,) for each row of float32 that depends on its bits alone."""
    factors = torch.randint(2**62, x.shape[1:], generator=torch.Generator().manual_seed(0)) * 2 + 1
    return torch.cat([(block.contiguous().view(torch.int32) * factors).sum(1) for block in x.split(1024)])


def _among(are_alike: AreAlike | None, rows: Tensor) -> AreAlike | None:
    """For pairs that are numbered by their places among these rows."""
    if not are_alike:
        return None
    return lambda first, second: are_alike(rows[first], rows[second])


def _representatives(reduced: Tensor, labels: Tensor, width: float, originals: Tensor, are_alike: AreAlike | None) -> Tensor:
    """For each row (N,), the row that stands for its burst. `originals` (N,) has the row that each is a copy of, or its own."""
    rows = torch.arange(len(originals))
    originals = originals.where(1 - (reduced * reduced[originals]).sum(1) < width, rows)  # the encoders must agree
    is_copy = originals != rows
    _, first, copies = np.unique(_checksums(reduced)[originals].numpy(), return_index=True, return_inverse=True)
    distinct = originals[first]
    groups = bursts(reduced[distinct], width, _among(are_alike, distinct))[copies]
    means = class_means(reduced, groups, len(first))[0]
    untypical = (1 - (reduced * means[groups]).sum(1)).round(decimals=4)
    return representatives_of(groups, labels, rank=untypical.masked_fill(is_copy, 2))


def _fitted_rows(reduced: Tensor, labels: Tensor, rows: Tensor, seed: int) -> Tensor:
    """Of more than SAMPLE rows: a random sample, three labelled rows of each class, and the rows that the sample fits worst.

    A rare class has too few rows in the sample to be near each other, so all of its rows are among the last.
    """
    if len(rows) <= SAMPLE:
        return rows
    some = rows[sample(len(rows), SAMPLE, seed)]
    by_class = rows[labels[rows].argsort(stable=True)].split(torch.bincount(labels[rows] + 1).tolist())
    closeness = space.nearest(reduced[rows], reduced[some], space.LINKS)[0][:, -1]
    worst = rows[closeness.topk(SAMPLE // 20, largest=False).indices]
    return torch.cat([some, worst, *(members[:3] for members in by_class[1:])]).unique()


class Count(NamedTuple):
    """The number of classes, and its plausible range."""

    k: int
    low: int
    high: int


class Fit(NamedTuple):
    model: Model
    answers: Answers
    n_classes: Count
    block_weights: list[float]
    predicted: float | None  # the share of the labels that the others predict, if there are enough to say

    def summary(self) -> dict[str, float]:
        """For results.json."""
        return {} if self.predicted is None else {"labels_predicted": 100 * self.predicted}

    def renumbered(self, numbers: Tensor) -> "Fit":
        """With cluster c as numbers[c]."""
        return self._replace(model=self.model.renumbered(numbers), answers=_renumbered(self.answers, numbers))

    def matched(self, affinity: Tensor, labels: Tensor) -> "Fit":
        """With its new classes renumbered, one to one. affinity (k, k): how well cluster i suits the number j."""
        k = self.n_classes.k
        new = torch.tensor(sorted(set(range(k)) - set(labels.tolist())), dtype=torch.long)
        matched = linear_sum_assignment(affinity[new][:, new].numpy(), maximize=True)[1]
        return self.renumbered(torch.arange(k).index_put_((new,), new[matched]))


def weigh(unit: Tensor, reduced: Tensor, labels: Tensor, switches: Switches) -> tuple[Tensor, merging.Evidence]:
    """The whitening (d, d) of the rows that are clustered, and what there is to know of which of them belong together."""
    neighbours = space.nearest(reduced, reduced, space.LINKS, skip_self=len(reduced) > 1)[1]
    matrix = space.whitening(reduced, labels, neighbours[:, :3]) if switches.whiten else torch.eye(reduced.shape[1])
    graph = Graph(F.normalize(reduced @ matrix, dim=1), switches.smooth)
    return matrix, merging.Evidence(unit, neighbours, graph, labels)


def cluster(
    evidence: merging.Evidence, k: int | None, least: int, previous: Tensor, balance: bool | None
) -> tuple[Clusters, Count]:
    """Into k clusters, or as many as there seem to be, and then at `least` so many."""
    tree = merging.grow(evidence, previous, k or least)
    counts = [max(least, tree.count(float(shift))) for shift in torch.linspace(merging.DOUBT, -merging.DOUBT, 5)]
    if k:  # then the doubt is about which merges come last
        counts = [max(least, round(k * factor)) for factor in (0.8, 0.9, 1, 1.1, 1.25)]
    count = counts[2]
    if not k and evidence.n_old:
        # Sizes only settle a close call: this is K if new classes are as large as known ones.
        even = round(evidence.n_old / float((tree.cut(count) < evidence.n_old).float().mean()))
        if counts[0] <= even <= counts[-1] and abs(even / count - 1) < CLOSE:
            count = even

    fitted = mixture.fit(evidence.graph, evidence.labels, tree.cut(count), count, previous, balance)
    if not k and len(fitted.clusters.unique()) >= least:  # polishing may have emptied some
        kept, members = fitted.clusters.unique(return_inverse=True)
        fitted, count = mixture.Mixture(members, fitted.bias[kept]), len(kept)
    cuts = [tree.cut(other) for other in counts]
    agreeing = [mixture.match(fitted.clusters, count, cut, int(cut.max()) + 1)[cut] == fitted.clusters for cut in cuts]
    clusters = Clusters.of(evidence.graph, fitted, torch.stack(agreeing).float().mean(0))
    return clusters, Count(k, k, k) if k else Count(count, min(counts[0], count), counts[-1])


def _fit(
    x: Tensor,
    labels: Tensor,
    k: int | None,
    least: int,
    seed: int,
    widths: Sequence[int],
    switches: Switches,
    hints: tuple[Tensor, Tensor, Tensor, AreAlike | None],
) -> Fit:
    """`fit`, for labels that count from 0 without gaps."""
    previous, junk, originals, are_alike = hints
    weights = space.weigh_blocks(x, labels, widths)
    sphere = Sphere.fit(x, widths, weights)
    unit = sphere(x)
    principal = space.principal(unit)
    reduced = principal(unit)

    # A burst counts once, an outlier not at all, and a suspect label teaches nothing.
    n_old = int(labels.max()) + 1
    are_informative = left_out.best_accuracy(left_out.predicted_share(reduced, labels), n_old) >= left_out.HARDLY
    width = class_width(reduced, labels if are_informative else torch.full_like(labels, -1), has_pictures=bool(are_alike))
    representatives = _representatives(reduced, labels, width, originals, are_alike)
    is_representative = representatives == torch.arange(len(x))
    predicted = left_out.predicted_share(reduced, labels.where(is_representative, -1))
    is_suspect = torch.zeros_like(is_representative).masked_scatter(
        is_representative, left_out.suspects(reduced[is_representative], labels[is_representative])
    )
    given, labels = labels, labels.masked_fill(is_suspect, -1)
    outliers = torch.zeros(len(x), dtype=torch.bool)
    outliers[representatives[junk]] = labels[representatives[junk]] < 0
    is_distinct = is_representative & ~outliers
    fitted = _fitted_rows(reduced, labels, is_distinct.nonzero()[:, 0], seed)
    neighbourhood, is_outlier = Neighbourhood.fit(unit[fitted], labels[fitted])
    outliers[fitted] = is_outlier
    unseen = (is_distinct & (labels < 0)).index_fill_(0, fitted, False)
    if unseen.any():
        outliers[unseen] = neighbourhood.outliers(unit[unseen])
    fitted, neighbourhood = fitted[~is_outlier], neighbourhood.of(~is_outlier)

    known = labels[fitted]
    matrix, evidence = weigh(neighbourhood.rows, reduced[fitted], known, switches)
    clusters, count = cluster(evidence, k, least, previous[fitted], switches.balance)

    fits = _fits(neighbourhood.rows, neighbourhood.rows)
    usual_fit = 0.5 * class_means(fits[:, None], clusters.members, count.k)[0][:, 0]
    limits = torch.tensor([float((fits - usual_fit[clusters.members]).quantile(UNSEEN)), width, DOUBTFUL])
    placed = clusters.own_rows()
    most = left_out.best_accuracy(predicted, n_old)
    calibrated = evidence_weights(dataset_features(evidence, clusters), placed.evidence[known < 0], most)
    own = _as_labelled(_answers(placed, calibrated, torch.zeros(len(fitted), dtype=torch.bool)), given[fitted])
    model = Model(sphere, principal, principal.then(matrix), neighbourhood, clusters, calibrated, own, usual_fit, limits)

    # The other rows are placed like further ones.
    answers = Answers.plain(labels.clone(), torch.ones(len(x)))
    others = (is_representative & (labels < 0)).index_fill_(0, fitted, False).nonzero()[:, 0]
    parts = [(fitted, own)]
    if len(others):
        placed = clusters.place(unit[others], model.whitened, neighbourhood)
        parts.append((others, _as_labelled(_answers(placed, calibrated, outliers[others]), given[others])))
    for rows, part in parts:
        for whole, values in zip(answers, part, strict=True):
            whole[rows] = values
    return Fit(model, _following(answers, representatives), count, weights, predicted)


@torch.no_grad()
def fit(
    x: Tensor,
    labels: Tensor,
    k: int | None,
    seed: int = 0,
    widths: Sequence[int] = (),
    switches: Switches | None = None,
    hints: Hints | None = None,
) -> Fit:
    """Sort the rows x (N, d) into k classes, or into as many as there seem to be. Their order does not matter.

    widths: splits the columns by encoder.
    """
    rows = torch.arange(len(x))
    previous, junk, originals, n_old, are_alike = hints or Hints()
    previous = torch.full_like(rows, -1) if previous is None else previous
    junk = rows < 0 if junk is None else junk
    originals = rows if originals is None else originals
    order = torch.from_numpy(np.lexsort([labels.numpy(), _checksums(x).numpy()]))
    back = order.argsort()

    present = labels[labels >= 0].unique()
    gapless = torch.searchsorted(present, labels).where(labels >= 0, -1)
    least = max(n_old, int(labels.max()) + 1, 1)
    options = seed, widths or [x.shape[1]], switches or Switches()
    ordered_hints = previous[order], junk[order], back[originals[order]], _among(are_alike, order)
    found = _fit(x[order], gapless[order], k, least, *options, ordered_hints)

    answers = Answers(*(column[back] for column in found.answers))
    others = torch.arange(found.n_classes.k)
    numbers = torch.cat([present, others[~torch.isin(others, present)]])
    return found._replace(answers=answers._replace(representatives=order[answers.representatives])).renumbered(numbers)
