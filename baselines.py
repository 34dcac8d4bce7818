"""The methods that the papers compare with. Their settings are in settings/presets.py.

GCD, and k-means, semi-supervised k-means and Ward on the frozen embedding, have their loop here and run from train_vlc.py.
TextGCD and SimGCD need none: TextGCD is SSR²-GCD's loop with the CLIP loss for the coding rates, and SimGCD is its image
half, with a contrastive loss behind a projection head.
"""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

import losses
import parallel
import training
from backend import Backend
from cache import Views
from cluster import Clustering, estimate_k, kmeans, ward
from encoders import Tail
from models import ProjectionHead
from settings import Settings
from training import Job, Outcome
from training.selection import Features, Recipe, Record, Selection, clustered

GCD_WIDTH = 65_536  # of the last layer of GCD's head


def projection_head(settings: Settings, dim: int) -> ProjectionHead | None:
    """The head behind which GCD and SimGCD take their contrastive loss."""
    if settings.method not in ("gcd", "simgcd") or settings.representation != "contrastive":
        return None
    return ProjectionHead(dim, wide=GCD_WIDTH if settings.method == "gcd" else 0)


class SemiSupervisedKMeans(Recipe):
    def cluster(self, v: Tensor, labels: Tensor, k: int, k_given: bool) -> tuple[Clustering, dict[str, Any]]:
        return Clustering.nearest_centre(*kmeans(v, k, labels, self.settings.seed)), {}


class GCD(SemiSupervisedKMeans):
    def best(self, log: list[Record]) -> Record:
        return log[-1]


class Ward(Recipe):
    keeps_own_clusters = True

    def cluster(self, v: Tensor, labels: Tensor, k: int, k_given: bool) -> tuple[Clustering, dict[str, Any]]:
        return Clustering.old_classes_first(*ward(v, k, self.settings.seed), labels), {}


RECIPES = {"gcd": GCD, "sskmeans": SemiSupervisedKMeans, "ward": Ward}  # plain k-means has the plain rules


def gcd_clusters(job: Job, model: nn.Module, views: Views, labels: Tensor) -> Tensor:
    """GCD has no classifier, so its own k-means gives the SSR² loss each image's class (N,) for the coming epoch."""
    v, seed = clustered(model, views), job.settings.seed

    def find() -> Tensor:
        k = job.k or estimate_k(v, labels, job.n_old, seed=seed, rule=job.settings.k_rule).k
        return kmeans(v, k, labels, seed, restarts=1)[0]

    return parallel.on_first(find)


def gcd_terms(backend: Backend, model: Any, tokens: Tensor, labels: Tensor, clusters: Tensor) -> dict[str, Tensor]:
    """GCD's contrastive loss, or SSR²'s in its place."""
    settings = backend.settings
    with backend.autocast():
        h = parallel.gather(model(tokens)[0].float(), len(labels))
        z = F.normalize(model.head(h).float(), dim=1)
    if settings.representation == "contrastive":
        return {"contrastive": losses.contrastive_loss(z, labels, settings.contrastive_weight)}
    expansion, compression = losses.ssr2_terms(z, labels, clusters, settings.eps)
    return {"expansion": expansion, "compression": compression}


def train(job: Job, recipe: Recipe, make_model: Callable[[Settings, Tail, int], nn.Module]) -> Outcome:
    """GCD. The frozen baselines are the same with no epochs."""
    settings = job.settings
    features = Features(job)
    labels = recipe.training_labels(job, features)
    model = make_model(settings, features.tower.tail, features.word_dim).to(job.backend.device)
    job.initialise(model)
    optimizer = training.make_optimizer(settings, model)
    selection = Selection(job, features, recipe, model, optimizer)

    for epoch in range(selection.resume(), settings.epochs):
        training.set_rates(optimizer, settings, epoch)
        clusters = gcd_clusters(job, model, features.pool, labels) if settings.representation == "ssr2" else labels
        batches = training.draw_batches(settings, labels, epoch)
        log = job.loss_log(optimizer, epoch, len(batches))
        for batch, tokens in training.with_tokens(batches, features.pool, epoch):
            terms = gcd_terms(job.backend, model, tokens, labels[batch.images], clusters[batch.images])
            training.descend(optimizer, terms)
            log.add(terms)
        job.record(epoch=epoch + 1, **log.means(), **selection.validate())
        selection.checkpoint(epoch + 1)
    return selection.outcome()
