"""The clusterings that any run may need: discover.py's, and the one on frozen embeddings that it is compared with."""

import functools
from collections.abc import Sequence

from torch import Tensor

from ssr2_vlc import cluster, system
from ssr2_vlc.discovery import fitting
from ssr2_vlc.discovery.fusion import Fusion
from ssr2_vlc.features.views import Modal
from ssr2_vlc.inputs.copies import comparing
from ssr2_vlc.inputs.datasets import Sets
from ssr2_vlc.inputs.images import Images
from ssr2_vlc.settings import K_RULES, Common, WithRecipe


def is_adaptive(settings: Common) -> bool:
    return isinstance(settings, WithRecipe) and settings.recipe == "adaptive"


def hints(pool: Images, n_old: int, staying: Tensor | None = None) -> fitting.Hints:
    return fitting.Hints(staying, pool.junk, pool.originals, n_old, comparing(pool.sources, pool.looks))


def discover(settings: Common, x: Tensor, pool: Images, k: int | None, n_old: int = 0) -> fitting.Fit:
    """discover.py's clustering of the pool's embeddings x (N, d), under the run's switches."""
    switches = fitting.Switches()
    if isinstance(settings, WithRecipe):
        balance = {"auto": None, "on": True, "off": False}[settings.balance]
        switches = fitting.Switches(settings.whiten != "off", settings.smooth != "off", balance)
    return system.on_first(lambda: fitting.fit(x, pool.labels, k, settings.seed, switches=switches, hints=hints(pool, n_old)))


def ingredients(settings: WithRecipe, fit: fitting.Fit) -> dict[str, bool]:
    """Which of the three steps that a flag can fix the clustering took."""
    expects_sizes = bool((fit.model.clusters.bias > 0).any())
    return {"whiten": settings.whiten != "off", "smooth": settings.smooth != "off", "balance": expects_sizes}


def estimate_k(settings: Common, z: Tensor, pool: Images, n_old: int) -> int:
    """From the pool's unit embeddings (N, d)."""
    if is_adaptive(settings) and settings.k_rule != "accuracy":
        return discover(settings, z, pool, None, n_old).n_classes.k
    return k_by_rule(settings, z, pool, n_old, [settings.k_rule])[settings.k_rule]


def k_by_rule(settings: Common, z: Tensor, pool: Images, n_old: int, rules: Sequence[str] = K_RULES) -> dict[str, int]:
    """Each --k-rule's estimate from the pool's unit embeddings (N, d)."""
    estimate = functools.partial(cluster.estimate_k, z, pool.labels, n_old, seed=settings.seed)
    return system.on_first(lambda: {rule: estimate(rule=rule).k for rule in rules})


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
