"""What the methods that the papers compare with add to the two training loops. Their settings are in config/presets.py.

TextGCD is SSR²-GCD's loop with the CLIP loss for the coding rates, and SimGCD is its image half, with a contrastive loss behind
a projection head. GCD is VLC's loop without words. k-means, semi-supervised k-means and Ward are that loop with no epochs.
"""

import torch.nn.functional as F
from torch import Tensor

from ssr2_vlc import cluster, losses, system
from ssr2_vlc.config import Settings
from ssr2_vlc.datasets import Sets
from ssr2_vlc.fusion import Fusion
from ssr2_vlc.models import ProjectionHead

GCD_WIDTH = 65_536  # of the last layer of GCD's head


def projection_head(settings: Settings, dim: int) -> ProjectionHead | None:
    """The head behind which GCD and SimGCD take their contrastive loss."""
    if settings.method not in ("gcd", "simgcd") or settings.representation != "contrastive":
        return None
    return ProjectionHead(dim, wide=GCD_WIDTH if settings.method == "gcd" else 0)


def gcd_clusters(settings: Settings, v: Tensor, labels: Tensor, k: int | None, n_old: int) -> Tensor:
    """GCD has no classifier, so its own k-means gives the SSR² loss each image's class (N,) for the coming epoch."""

    def find() -> Tensor:
        count = k or cluster.estimate_k(v, labels, n_old, seed=settings.seed, rule=settings.k_rule).k
        return cluster.kmeans(v, count, labels, settings.seed, restarts=1)[0]

    return system.on_first(find)


def gcd_terms(settings: Settings, projected: Tensor, labels: Tensor, clusters: Tensor) -> dict[str, Tensor]:
    """GCD's contrastive loss on the head's output (2B, d), or SSR²'s in its place."""
    z = F.normalize(projected.float(), dim=1)
    if settings.representation == "contrastive":
        return {"contrastive": losses.contrastive_loss(z, labels, settings.contrastive_weight)}
    expansion, compression = losses.ssr2_terms(z, labels, clusters, settings.eps)
    return {"expansion": expansion, "compression": compression}


def final_clustering(method: str, v: Tensor, labels: Tensor, k: int, seed: int) -> tuple[Tensor, Tensor]:
    """The clusters (N,) and centres (k, d) that a method ends with, numbered old classes first. VLC's is plain k-means."""
    if method in ("gcd", "sskmeans"):
        return cluster.kmeans(v, k, labels, seed)
    clusters, centres = cluster.ward(v, k, seed) if method == "ward" else cluster.kmeans(v, k, seed=seed)
    order = cluster.known_first(clusters, labels, k)
    return order.argsort()[clusters], centres[order]


def frozen_clusters(frozen: Sets[dict[str, Tensor]], labels: Tensor, k: int, seed: int) -> dict[str, Tensor]:
    """Every run's baseline: the scored images' clusters (N,) by semi-supervised k-means on the pool's frozen embeddings.

    A method with text has both modalities in its "baseline". Weak text can spoil that, so it gets an "image_baseline" too.
    """

    def clusters(x: Sets[Tensor]) -> Tensor:
        centres = system.on_first(lambda: cluster.kmeans(x.pool, k, labels, seed)[1])
        return cluster.assign(x.scored, centres)

    of_images = clusters(frozen.map(lambda z: z["image"]))
    if "text" not in frozen.pool:
        return {"baseline": of_images}
    return {"baseline": clusters(frozen.map(Fusion.of(frozen.pool))), "image_baseline": of_images}
