"""Our own additions to the two papers, which put discover.py's clustering to use.

`--start clusters` starts SSR²-GCD's classifiers from it. `--recipe adaptive` also trusts the text only as far as it classifies
the labelled images, lets the clustering teach, and takes K and the result from it. Labels are -1 where unlabelled.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ssr2_vlc import system
from ssr2_vlc.cluster import SAMPLE, TEMPERATURE, class_means
from ssr2_vlc.discovery import fitting, mixture
from ssr2_vlc.discovery.fitting import Answers, Fit
from ssr2_vlc.discovery.fusion import Fusion
from ssr2_vlc.discovery.left_out import left_out_distances, within_classes
from ssr2_vlc.discovery.space import Graph, labelled_rows
from ssr2_vlc.features.views import Modal, Views, embeddings
from ssr2_vlc.inputs import copies
from ssr2_vlc.inputs.datasets import Sets
from ssr2_vlc.models import weighted_votes
from ssr2_vlc.run import endings
from ssr2_vlc.run.experiment import Run
from ssr2_vlc.run.outcome import Outcome
from ssr2_vlc.run.predictor import Predictor
from ssr2_vlc.settings import Common, flag
from ssr2_vlc.storage import prefixed

ROUNDING = 0.003  # of a unit embedding, in bf16
_SWITCH = ("auto", "on", "off")


@dataclass(frozen=True)
class Settings(Common):
    """For a method that can use the recipe."""

    recipe: str = flag("paper", "paper: as docs/methods.md reads the paper; adaptive: ours, for weak text", ("paper", "adaptive"))
    whiten: str = flag("auto", "in our clustering, shrink the directions in which labelled classes vary", _SWITCH)
    smooth: str = flag("auto", "in our clustering, average each image with its neighbours", _SWITCH)
    balance: str = flag("auto", "in our clustering, favour clusters of equal size", _SWITCH)

    @property
    def uses_discovery(self) -> bool:
        return self.recipe == "adaptive"

    def defaults(self) -> dict[str, Any]:
        values = super().defaults()
        if self.preset == "small" or not self.dataset:  # where the text may be weak
            values["recipe"] = "adaptive"
        if self.recipe == "adaptive" and self.preset != "paper":  # a good clustering needs little training
            values["epochs"] = 5
        return values

    def problem(self) -> str:
        if not self.uses_discovery and {self.whiten, self.smooth, self.balance} != {"auto"}:
            return "--whiten, --smooth and --balance need a clustering: give --recipe adaptive"
        return super().problem()


# The clustering


def _fit(run: Run[Any], x: Tensor, k: int | None, n_old: int = 0) -> Fit:
    """discover.py's clustering of the pool's embeddings x (N, d), under the run's flags."""
    s = run.settings
    switches = fitting.Switches(s.whiten != "off", s.smooth != "off", {"auto": None, "on": True, "off": False}[s.balance])
    hints = copies.hints(run.pool, n_old)
    return system.on_first(lambda: fitting.fit(x, run.pool.labels, k, s.seed, switches=switches, hints=hints))


def _ingredients(settings: Settings, fit: Fit) -> dict[str, bool]:
    """Which of the three steps that a flag can fix the clustering took."""
    expects_sizes = bool((fit.model.clusters.bias > 0).any())
    return {"whiten": settings.whiten != "off", "smooth": settings.smooth != "off", "balance": expects_sizes}


def _of_the_scored(run: Run[Any], fit: Fit, x: Tensor) -> Answers:
    """x: the scored images' rows, which are the fitted ones unless the run is inductive."""
    if run.settings.inductive:
        return fit.model.sort(x, copies.comparing(run.images.scored.sources))
    return fit.answers


def estimate_k(run: Run[Any], z: Tensor) -> int:
    """From the pool's unit embeddings (N, d): the clustering's own in the recipe, unless VLC's rule is asked for."""
    if run.settings.recipe != "adaptive" or run.settings.k_rule == "accuracy":
        return run.estimate_k(z)
    return _fit(run, z, None, len(run.known_classes)).n_classes.k


def by_discovery(run: Run[Any], views: Views, v: Sets[Tensor], predictor: Predictor, k_by_rule: dict[str, int]) -> Outcome:
    """In place of `endings.by_clustering`."""

    def cluster_at(k: int) -> endings.Clustering:
        fit = _fit(run, v.pool, k)
        summary = {"ingredients": _ingredients(run.settings, fit)} | fit.summary()
        return _of_the_scored(run, fit, v.scored), fit.model.tensors(), summary

    estimate = k_by_rule["accuracy"] if run.settings.k_rule == "accuracy" else estimate_k(run, v.pool)
    return endings.clustered(run, views, v, cluster_at, predictor, estimate, k_by_rule)._replace(is_discovered=True)


# Whitening, and trust


def whitening(h: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The mean (d,) and the matrix S^-½ (d, d), scaled to keep the embeddings' length, and so the size of their gradients."""
    mean, rows = h.mean(0), labelled_rows(labels, 5 * SAMPLE)
    matrix = within_classes(h[rows], labels[rows])[0]
    return mean, matrix * h[rows].norm() / ((h[rows] - mean) @ matrix).norm().clamp(min=1e-6)


def text_trust(image_right: Tensor, text_right: Tensor) -> float:
    """The text's weight, from 0 to 1, given which left-out images each modality got right.

    Each weighs as the square of its odds of being right. The text must earn its say, so its log-odds lose a standard error:
    labels that are few, or that both get right, show little of how it will do on new classes.
    """

    def counts(right: Tensor) -> tuple[int, int]:
        return int(right.sum()) + 1, int((~right).sum()) + 1

    image_hits, image_misses = counts(image_right)
    text_hits, text_misses = counts(text_right)
    standard_error = math.sqrt(1 / text_hits + 1 / text_misses)
    image_odds = image_hits / image_misses
    text_odds = text_hits / text_misses * math.exp(-standard_error)
    return text_odds**2 / (image_odds**2 + text_odds**2)


def weigh(z: dict[str, Tensor], labels: Tensor, whiten: bool) -> dict[str, Any]:
    """Each modality's "trust", and its accuracy on the labelled images when each is "left_out". Only images are whitened."""
    right = {}
    for modality, x in z.items():
        distances, classes = left_out_distances(x, labels, whiten and modality == "image")
        right[modality] = distances.argmin(1) == classes
    trust = {"image": 1.0}
    if "text" in z:
        text = text_trust(right["image"], right["text"])
        trust = {"image": 1 - text, "text": text}
    accuracies = {modality: 100 * float(mask.float().mean()) for modality, mask in right.items() if len(mask)}
    return {"trust": trust, "left_out": accuracies}


# The teacher


def _variance_share(h: Tensor) -> float:
    """How much of the rows' squared length is left once their mean is taken away."""
    return max(0.0, 1 - len(h) * float(h.mean(0).norm() / h.norm()) ** 2)


def polished(z: Tensor, labels: Tensor, clusters: Tensor, k: int, uses: dict[str, bool]) -> Tensor:
    """The clusters (N,) of unit rows z after discover.py's expectation-maximisation, which takes a large set in random parts."""
    clusters = clusters.clone()
    order = torch.randperm(len(z), generator=torch.Generator().manual_seed(0))
    for rows in order.tensor_split(math.ceil(len(z) / max(SAMPLE, 50 * k))):
        graph, none_held = Graph(z[rows], uses["smooth"]), torch.full_like(rows, -1)
        clusters[rows] = mixture.polish(graph, labels[rows], clusters[rows], k, none_held, uses["balance"]).clusters
    return clusters


def _affinity_to_inherited(classifier: Any, inherited: list[int], z: Tensor, clusters: Tensor) -> Tensor:
    """The logits (K, K) of the clusters' means, for the classes from --init-from. Counting votes would favour large clusters."""
    k = len(classifier.gain)
    logits = torch.cat(list(classifier.in_blocks(F.normalize(class_means(z, clusters, k)[0], dim=1)))).cpu()
    return logits * torch.isin(torch.arange(k), torch.tensor(inherited))


def _shaken(run: Run[Any], z: Modal) -> Modal:
    """The pool's unit embeddings, moved by the seed about as far as bf16's rounding moves them. Copies move alike.

    Rounding alone changes the clustering's score by points, and the seeds' spread should show that.
    """
    distinct, rows = np.unique(run.pool.hashes, return_inverse=True)
    generator, shaken = torch.Generator().manual_seed(run.settings.seed), {}
    for modality, x in z.items():
        noise = torch.randn(len(distinct), x.shape[1], generator=generator)
        shaken[modality] = x + ROUNDING * F.normalize(noise, dim=1)[rows]
    return shaken


def start_from_clusters(run: Run[Any], model: Any, views: Views, fusion_of: Callable[[Modal], Fusion] = Fusion.of) -> Fit:
    """Cluster the model's embeddings side by side, and turn its `classifiers` to the clusters, whose score is the `start`."""
    z = views.through(model, embeddings)
    fusion = fusion_of(z.pool)
    fit = _fit(run, fusion(_shaken(run, z.pool)), run.number_of_classes())
    if run.inherited:
        classifier, inherited = model.classifiers["image"], run.inherited["image"]
        affinity = _affinity_to_inherited(classifier, inherited, z.pool["image"], fit.answers.clusters)
        fit = fit.matched(affinity, run.pool.labels)
    run.untrained["start"] = _of_the_scored(run, fit, fusion(z.scored)).clusters
    for modality, classifier in model.classifiers.items():
        classifier.start_at(z.pool[modality], fit.answers.clusters, kept=run.inherited.get(modality, ()))
    return fit


class Teacher:
    """In place of co-teaching: the clustering that starts the classifiers is kept up to date, and teaches them.

    It changes the model's image projection and its classifiers, and the run's --entropy-weight and --encoder-lr.
    """

    def __init__(self, run: Run[Any], model: Any, views: Views) -> None:
        self.run = run
        self.model = model
        self.views = views
        settings, tail = run.settings, model.tails["image"]
        self.summary = system.on_first(lambda: weigh(views.frozen.pool, run.pool.labels, settings.whiten != "off"))
        self.trust = self.summary["trust"]
        if settings.whiten != "off" and not run.inherited:
            h = views.tokens.pool.loader().embed(tail)
            mean, matrix = system.on_first(lambda: whitening(h, run.pool.labels))
            tail.append(mean.to(tail.offset.device), matrix.to(tail.offset.device))

        fit = start_from_clusters(run, model, views, self._fusion)
        model.register_buffer("teacher", fit.answers.clusters.to(tail.offset.device, copy=True))  # so that checkpoints hold them
        self.summary["ingredients"] = self.uses = _ingredients(settings, fit)

        # Whitening images that look alike magnifies the towers' steps, and so does a whitening that came with --init-from.
        slowing = _variance_share(views.frozen.pool["image"]) if tail.offset.any() else 1.0
        # The entropy term would even out classes that are not even.
        run.adjust(
            {"entropy_weight": settings.entropy_weight * self.uses["balance"], "encoder_lr": settings.encoder_lr * slowing}
        )

    def _fusion(self, z: Modal) -> Fusion:
        fusion = Fusion.of(z, self.trust)
        if self.model.tails["image"].offset.any():  # the whitening has centred the images already
            fusion.means["image"].zero_()
        return fusion

    def predict(self, logits: Modal) -> Tensor:
        """The classifiers' vote (n,), for the curves. Trust weighs only a vote that is sharp."""
        return weighted_votes(logits, self.trust, TEMPERATURE).argmax(1)

    def pseudo_labels(self) -> Modal:
        """The clusters (N,), brought up to date on both modalities' embeddings, for both of them."""
        z, k = self.views.images.pool.embed(self.model, then=embeddings), self.run.number_of_classes()

        rows = self._fusion(z)(z)
        clusters = system.on_first(lambda: polished(rows, self.run.pool.labels, self.model.teacher.cpu(), k, self.uses))
        self.model.teacher.copy_(clusters)
        return dict.fromkeys(z, clusters)

    def outcome(self) -> Outcome:
        """By a last clustering, in place of the vote. Its classes are numbered like the classifiers'."""
        voted = endings.by_classifier(self.run, self.views, self.model, self.predict)
        fusion = self._fusion(voted.embeddings.pool)
        k = self.run.number_of_classes()
        fit = _fit(self.run, fusion(voted.embeddings.pool), k)
        overlaps = torch.bincount(fit.answers.clusters * k + self.model.teacher.cpu(), minlength=k * k).view(k, k)
        fit = fit.matched(overlaps, self.run.pool.labels)
        tensors = fit.model.tensors() | prefixed("means", fusion.means)
        return voted._replace(
            answers=_of_the_scored(self.run, fit, fusion(voted.embeddings.scored)),
            predictor=Predictor(self.model.tails, None, self.model.classifiers, self.trust, TEMPERATURE, tensors),
            is_discovered=True,
            summary={**voted.summary, **self.summary, **fit.summary()},
        )
