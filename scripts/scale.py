"""The phases that grow with the number of images, on synthetic embeddings of ImageNet-1K's shape."""

import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

import losses
import rta
from cluster import BLOCK, estimate_k, kmeans

DIM, K, TAGS = 512, 1000, 22_131


def phases(n: int) -> dict[str, float]:
    """Seconds for each phase, and the K that was estimated."""
    torch.manual_seed(0)
    centres, truth, z = F.normalize(torch.randn(K, DIM), dim=1), torch.randint(K, (n,)), torch.empty(n, DIM)
    for block, classes in zip(z.split(BLOCK), truth.split(BLOCK), strict=True):
        block.copy_(F.normalize(centres[classes] + torch.randn_like(block) * 1.5 / DIM**0.5, dim=1))
    labels, tags = truth.where((truth < K // 2) & (torch.rand(n) < 0.5), -1), F.normalize(torch.randn(TAGS, DIM), dim=1)
    figures: dict[str, float] = {}
    work: dict[str, Callable[[], object]] = {
        "retrieval_s": lambda: rta.nearest(z, tags, 4),
        "selection_s": lambda: losses.select_confident((block @ centres.T for block in z.split(BLOCK)), int(0.6 * n / K)),
        "kmeans_s": lambda: kmeans(z, K, labels),
        "estimate_s": lambda: figures.update(k_estimate=estimate_k(z, labels).k),
    }
    for name, phase in work.items():
        start = time.perf_counter()
        phase()
        figures[name] = time.perf_counter() - start
    return figures
