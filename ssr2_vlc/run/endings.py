"""The two ways in which a method ends: its classifier predicts, or its embedding is clustered. Both go through its `forward`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from ssr2_vlc import cluster, models, removed, system
from ssr2_vlc.discovery.fitting import Answers
from ssr2_vlc.features.views import Modal, Views, by_modality, embeddings, image_embedding
from ssr2_vlc.inputs.datasets import Sets
from ssr2_vlc.run.experiment import Run
from ssr2_vlc.run.outcome import Outcome
from ssr2_vlc.run.predictor import Predictor

Find = Callable[[Tensor, int], tuple[Tensor, Tensor]]  # the pool's unit rows (N, d) and K -> clusters (N,) and centres (K, d)
Clustering = tuple[Answers, Mapping[str, Tensor], dict[str, Any]]  # for the scored images, the checkpoint and results.json
Predict = Callable[[Any], Tensor]  # the logits (n, K), as `forward` gives them -> clusters (n,)

__getattr__ = removed.names_of(__name__)


def by_classifier(run: Run[Any], views: Views, model: nn.Module, predict: Predict) -> Outcome:
    """For a `forward` whose first two outputs are unit embeddings and logits, each a tensor or a dict by modality."""
    widths: set[int] = set()

    def classify(output: Any) -> tuple[Modal, Tensor, Tensor]:
        logits, clusters = by_modality(output[1]), predict(output[1])
        widths.update(x.shape[1] for x in logits.values())
        return embeddings(output), clusters, models.confidence(logits, clusters)

    outputs = views.through(model, classify)
    z = outputs.map(lambda output: output[0])
    if run.has_curves:
        run.record_curves(run.settings.epochs, *outputs.pool[:2])
    trust = dict.fromkeys(z.pool, 1 / len(z.pool))
    summary: dict[str, Any] = {"trust": trust}
    if views.text:
        summary["removed"] = views.text.removed
    return Outcome(
        k=max(widths),
        answers=Answers.plain(*outputs.scored[1:]),
        embeddings=z,
        frozen=views.frozen,
        vocabulary=views.vocabulary,
        predictor=Predictor(getattr(model, "tails", {}), None, getattr(model, "classifiers", None), trust),
        summary=summary,
    )


def _by_centres(run: Run[Any], v: Sets[Tensor], find: Find, k: int) -> Clustering:
    clusters, centres = system.on_first(lambda: find(v.pool, k))
    order = cluster.known_first(clusters, run.pool.labels, k)
    nearest, confidence = cluster.place(v.scored, centres[order])
    answers = Answers.plain(nearest if run.settings.inductive else order.argsort()[clusters], confidence)
    return answers, {"rule.centres": centres[order]}, {}


def by_clustering(
    run: Run[Any],
    views: Views,
    v: Sets[Tensor],
    find: Find,
    predictor: Predictor,
    estimate: int = 0,
    k_by_rule: Mapping[str, int] | None = None,
) -> Outcome:
    """Cluster the unit rows v, with the given K and with its `estimate`, which by default is made from v.

    k_by_rule: each --k-rule's estimate, if all are to be scored.
    """
    estimate = estimate or (k_by_rule[run.settings.k_rule] if k_by_rule else run.estimate_k(v.pool))
    return clustered(run, views, v, functools.partial(_by_centres, run, v, find), predictor, estimate, k_by_rule or {})


def clustered(
    run: Run[Any],
    views: Views,
    v: Sets[Tensor],
    cluster_at: Callable[[int], Clustering],
    predictor: Predictor,
    estimate: int,
    k_by_rule: Mapping[str, int],
) -> Outcome:
    """`by_clustering`, for a clustering that has more to store than centres."""
    k = run.k or estimate
    answers, tensors, summary = cluster_at(k)
    return Outcome(
        k=k,
        answers=answers,
        embeddings=v.map(by_modality),
        frozen=views.frozen,
        vocabulary=views.vocabulary,
        predictor=predictor._replace(tensors=tensors),
        summary=summary | {"k_estimate": estimate, "k_by_rule": k_by_rule},
        cluster_at=lambda k: cluster_at(k)[0].clusters,
    )


def record_curves(
    run: Run[Any], epochs: int, views: Views, model: Callable[..., Any], k: int | None = None, predict: Predict | None = None
) -> None:
    """For --curves: the pool's clusters after this many epochs, by `predict`, or else by k-means with this K or the run's."""
    if not run.has_curves:
        return
    if predict:
        z, clusters = views.images.pool.embed(model, then=lambda output: (embeddings(output), predict(output[1])))
    else:
        v = views.images.pool.embed(model, then=image_embedding)
        z, clusters = {"image": v}, cluster.kmeans(v, k or run.k or run.estimate_k(v), seed=run.settings.seed, restarts=1)[0]
    run.record_curves(epochs, z, clusters)
