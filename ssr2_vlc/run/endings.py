"""The two ways in which a method ends: its classifiers vote, or its embedding is clustered."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from ssr2_vlc import cluster, system
from ssr2_vlc.discovery.fitting import Answers, Fit
from ssr2_vlc.discovery.fusion import Fusion
from ssr2_vlc.features.views import Modal, Views
from ssr2_vlc.inputs.copies import comparing
from ssr2_vlc.inputs.datasets import Sets
from ssr2_vlc.models import vote
from ssr2_vlc.run import clustering
from ssr2_vlc.run.experiment import Run
from ssr2_vlc.run.outcome import Outcome
from ssr2_vlc.run.predictor import Predictor

Find = Callable[[Tensor, int], tuple[Tensor, Tensor]]  # the pool's unit rows (N, d) and K -> clusters (N,) and centres (K, d)


def _of_the_scored(run: Run[Any], fit: Fit, x: Tensor) -> Answers:
    """x: their rows, which are the fitted ones unless the run is inductive."""
    if run.settings.inductive:
        return fit.model.sort(x, comparing(run.images.scored.sources))
    return fit.answers


class Voting:
    """For a model with `tails` and `classifiers`, by modality. A teacher is one of these that gives pseudo-labels."""

    temperature = 1.0

    def __init__(self, run: Run[Any], model: Any, views: Views) -> None:
        self.run = run
        self.model = model
        self.views = views
        self.k = len(model.classifiers["image"].weight)
        self.trust = dict.fromkeys(model.classifiers, 1 / len(model.classifiers))
        self.untrained: dict[str, Tensor] = {}

    def vote(self, z: Modal) -> Answers:
        return Answers.plain(*vote(self.model.classifiers, z, self.trust, self.temperature))

    def fusion(self, z: Modal) -> Fusion:
        """For the pool's embeddings."""
        return Fusion.of(z, self.trust)

    def cluster(self, z: Sets[Modal], numbered_as: Tensor | None) -> tuple[Fusion, Fit, Answers]:
        """discover.py's clustering of the pool's modalities side by side, and its answers for the scored images.

        numbered_as: the pool's clusters (N,) whose numbers the new classes take, if there are any.
        """
        run, fusion = self.run, self.fusion(z.pool)
        fit = clustering.discover(run.settings, fusion(z.pool), run.pool, self.k)
        if numbered_as is not None:
            fit = fit.numbered_as(numbered_as, run.pool.labels)
        return fusion, fit, _of_the_scored(run, fit, fusion(z.scored))

    def first_clustering(self) -> tuple[Modal, Fit]:
        """The pool's embeddings as they are now, and their clustering, whose score is the run's `start`."""
        z = self.views.embed(self.model.tails)
        inherited = self.vote({"image": z.pool["image"]}).clusters if self.run.inherited else None
        _, fit, answers = self.cluster(z, inherited)
        self.untrained["start"] = answers.clusters
        return z.pool, fit

    def pseudo_labels(self, epoch: int) -> Modal:
        """For each modality that gets some in this epoch: (N,), -1 for none."""
        return {}

    def record_curves(self, epochs: int) -> None:
        if self.run.has_curves:
            z = self.views.embed_pool(self.model.tails)
            self.run.record_curves(epochs, z, self.vote(z).clusters)

    def outcome(self) -> Outcome:
        """The last epoch's."""
        views, z = self.views, self.views.embed(self.model.tails)
        if self.run.has_curves:
            self.run.record_curves(self.run.settings.epochs, z.pool, self.vote(z.pool).clusters)
        predictor = Predictor(self.model.tails, None, self.model.classifiers, self.trust, self.temperature)
        summary: dict[str, Any] = {"trust": self.trust}
        if views.text:
            summary["removed"] = views.text.removed
        return Outcome(self.k, self.vote(z.scored), z, views.frozen, views.vocabulary, predictor, False, summary, self.untrained)


def _by_discovery(run: Run[Any], v: Sets[Tensor], k: int) -> tuple[Answers, Mapping[str, Tensor], dict[str, Any]]:
    fit = clustering.discover(run.settings, v.pool, run.pool, k)
    summary = {"ingredients": clustering.ingredients(run.settings, fit)} | fit.summary()
    return _of_the_scored(run, fit, v.scored), fit.model.tensors(), summary


def _by_centres(run: Run[Any], v: Sets[Tensor], k: int, find: Find) -> tuple[Answers, Mapping[str, Tensor], dict[str, Any]]:
    clusters, centres = system.on_first(lambda: find(v.pool, k))
    order = cluster.known_first(clusters, run.pool.labels, k)
    nearest, confidence = cluster.place(v.scored, centres[order])
    answers = Answers.plain(nearest if run.settings.inductive else order.argsort()[clusters], confidence)
    return answers, {"rule.centres": centres[order]}, {}


def by_clustering(run: Run[Any], views: Views, v: Sets[Tensor], find: Find, predictor: Predictor, estimate: int = 0) -> Outcome:
    """Cluster the unit rows v, which the predictor's layers made, with the given K and with its `estimate`.

    By default that is made from v. The adaptive recipe has its own clustering in place of `find`.
    """
    is_adaptive = clustering.is_adaptive(run.settings)
    cluster_at = functools.partial(_by_discovery, run, v) if is_adaptive else functools.partial(_by_centres, run, v, find=find)
    estimate = estimate or run.estimate_k(v.pool)
    k = run.k or estimate
    answers, tensors, summary = cluster_at(k)
    return Outcome(
        k=k,
        answers=answers,
        embeddings=v.map(lambda rows: {"image": rows}),
        frozen=views.frozen,
        vocabulary=views.vocabulary,
        predictor=predictor._replace(tensors=tensors),
        is_discovered=is_adaptive,
        summary=summary | {"k_estimate": estimate},
        cluster_at=lambda k: cluster_at(k)[0].clusters,
    )


def record_curves(run: Run[Any], epochs: int, views: Views, model: Callable[[Tensor], Tensor], k: int | None = None) -> None:
    """For --curves, where a method has no classifier: k-means on model(tokens), with this K or the run's."""
    if run.has_curves:
        v = views.images.pool.embed(model)
        clusters = cluster.kmeans(v, k or run.k or run.estimate_k(v), seed=run.settings.seed, restarts=1)[0]
        run.record_curves(epochs, {"image": v}, clusters)
