"""The phases that grow with the number of images, on synthetic embeddings of ImageNet-1K's shape."""

import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

import losses
import rta
from cluster import BLOCK, estimate_k, kmeans

DIM, TAGS = 512, 22_131


def phases(n: int, k: int, peak: Callable[[], float]) -> dict[str, float]:
    """Each phase's seconds and the peak of memory so far, and the K that was estimated."""
    torch.manual_seed(0)
    centres, truth, z = F.normalize(torch.randn(k, DIM), dim=1), torch.randint(k, (n,)), torch.empty(n, DIM)
    for block, classes in zip(z.split(BLOCK), truth.split(BLOCK), strict=True):
        block.copy_(F.normalize(centres[classes] + torch.randn_like(block) * 1.5 / DIM**0.5, dim=1))
    labels, tags = truth.where((truth < k // 2) & (torch.rand(n) < 0.5), -1), F.normalize(torch.randn(TAGS, DIM), dim=1)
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
