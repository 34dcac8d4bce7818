"""The phases that grow with the number of images, on synthetic embeddings of ImageNet-1K's shape."""

import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ssr2_vlc import losses, rta
from ssr2_vlc.cluster import BLOCK, estimate_k, kmeans
from ssr2_vlc.discovery import fitting

DIM, TAGS = 512, 22_131
WIDTHS = (768, 384)


def blobs(n: int, k: int, dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """Unit rows, their labels, and the classes' centres."""
    torch.manual_seed(0)
    centres, truth, z = F.normalize(torch.randn(k, dim), dim=1), torch.randint(k, (n,)), torch.empty(n, dim)
    for block, classes in zip(z.split(BLOCK), truth.split(BLOCK), strict=True):
        block.copy_(F.normalize(centres[classes] + torch.randn_like(block) * 1.5 / dim**0.5, dim=1))
    return z, truth.where((truth < k // 2) & (torch.rand(n) < 0.5), -1), centres


def discovering(n: int, k: int, peak: Callable[[], float]) -> dict[str, float]:
    """All of discover.py's clustering, on rows that join two encoders' embeddings, with K not given."""
    z, labels, _ = blobs(n, k, sum(WIDTHS))
    data_mb, start = peak(), time.perf_counter()
    found = fitting.fit(z, labels, None, widths=WIDTHS).n_classes.k
    return {"data_mb": data_mb, "discovery_s": time.perf_counter() - start, "discovery_mb": peak(), "k_estimate": found}


def phases(n: int, k: int, peak: Callable[[], float]) -> dict[str, float]:
    """Each phase's seconds and the peak of memory so far, and the K that was estimated."""
    z, labels, centres = blobs(n, k, DIM)
    tags = F.normalize(torch.randn(TAGS, DIM), dim=1)
    figures = {"data_mb": peak()}
    work: dict[str, Callable[[], object]] = {
        "kmeans": lambda: kmeans(z, k, labels),
        "retrieval": lambda: rta.nearest(z, tags, 4),
        "selection": lambda: losses.select_confident((block @ centres.T for block in z.split(BLOCK)), int(0.6 * n / k)),
        "estimate": lambda: figures.update(k_estimate=estimate_k(z, labels).k),
    }
    for name, phase in work.items():
        start = time.perf_counter()
        phase()
        figures |= {f"{name}_s": time.perf_counter() - start, f"{name}_mb": peak()}
    return figures
