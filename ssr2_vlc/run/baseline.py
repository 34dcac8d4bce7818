"""The clustering of the frozen embeddings that every run is compared with."""

from torch import Tensor

from ssr2_vlc import cluster, system
from ssr2_vlc.discovery.fusion import Fusion
from ssr2_vlc.features.retrieval import Vocabulary
from ssr2_vlc.features.views import Modal
from ssr2_vlc.inputs.datasets import Sets


def frozen_clusters(frozen: Sets[Modal], vocabulary: Vocabulary | None, labels: Tensor, k: int, seed: int) -> dict[str, Tensor]:
    """Every run's baseline: the scored images' clusters (N,) by semi-supervised k-means on the pool's frozen embeddings.

    A method with text has both modalities in its "baseline". Weak text can spoil that, so it gets an "image_baseline" too.
    A separate retriever may know more than the backbone, and its image embedding gives the "retriever_baseline".
    """

    def clusters(pool: Tensor, scored: Tensor) -> Tensor:
        centres = system.on_first(lambda: cluster.kmeans(pool, k, labels, seed)[1])
        return cluster.assign(scored, centres)

    found = {"baseline": clusters(frozen.pool["image"], frozen.scored["image"])}
    if "text" in frozen.pool:
        joined = frozen.map(Fusion.of(frozen.pool))
        found = {"baseline": clusters(joined.pool, joined.scored), "image_baseline": found["baseline"]}
    if vocabulary and vocabulary.pool_queries is not None:
        found["retriever_baseline"] = clusters(vocabulary.pool_queries, vocabulary.queries)
    return found
