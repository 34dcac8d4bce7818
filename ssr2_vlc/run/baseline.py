"""The clustering of the frozen embeddings that every run is compared with."""

from torch import Tensor

from ssr2_vlc import cluster, system
from ssr2_vlc.discovery.fusion import Fusion
from ssr2_vlc.features.views import Modal
from ssr2_vlc.inputs.datasets import Sets


def frozen_clusters(frozen: Sets[Modal], labels: Tensor, k: int, seed: int) -> dict[str, Tensor]:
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
