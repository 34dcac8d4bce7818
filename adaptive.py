"""The `adaptive` recipe: a clustering better than semi-supervised k-means to start from and to teach with, and how far to
trust the text. Every choice is made on labelled images whose labels were held out. Labels are -1 where unlabelled.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cluster import BLOCK, SAMPLE, class_means, kmeans, known_first, sample
from rta import nearest

TEMPERATURE = 0.04  # of the soft assignment, on cosines


@dataclass(frozen=True)
class Ingredients:
    whiten: bool = True  # shrink the directions in which labelled classes vary: pose, light, background
    smooth: bool = True  # average each image with its nearest neighbours
    balance: bool = False  # favour clusters of equal size


class Clustering(NamedTuple):
    """The clusters (N,) of some embeddings, and the rule that places others."""

    mean: Tensor
    matrix: Tensor
    centres: Tensor
    bias: Tensor
    clusters: Tensor
    anchors: Tensor  # the unit rows among which neighbours are sought: none without smoothing

    def place(self, h: Tensor) -> tuple[Tensor, Tensor]:
        """The cluster (n,) and confidence (n,) of each embedding: softmax((z·centresᵀ + bias)/τ), z whitened and smoothed."""
        z = smooth(F.normalize((h - self.mean) @ self.matrix, dim=1), len(self.centres), self.anchors)
        best = [((block @ self.centres.T + self.bias) / TEMPERATURE).softmax(1).max(1) for block in z.split(BLOCK)]
        return torch.cat([part.indices for part in best]), torch.cat([part.values for part in best])

    @classmethod
    def nearest_centre(cls, clusters: Tensor, centres: Tensor) -> "Clustering":
        """The rule of plain k-means."""
        d = centres.shape[1]
        return cls(torch.zeros(d), torch.eye(d), centres, -centres.square().sum(1) / 2, clusters, torch.zeros(0, d))


def hold_out(labels: Tensor, seed: int) -> Tensor:
    """A mask of a fifth of each class's labelled images, rounded so that a class of one or two keeps them all."""
    held, order = (
        torch.zeros_like(labels, dtype=torch.bool),
        torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed)),
    )
    shuffled = labels[order]
    for label in range(int(labels.max()) + 1):
        rows = order[shuffled == label]
        held[rows[: round(len(rows) / 5)]] = True
    return held


def text_trust(image_right: Tensor, text_right: Tensor, prior: int = 10) -> float:
    """The text's weight, from 0 to 1, given which held-out images each modality got right.

    Each modality weighs as the square of its odds of being right. The text is first charged with `prior` mistakes that the
    image did not make, so a handful of held-out images cannot earn it much.
    """
    n, image, text = len(image_right), int(image_right.sum()), int(text_right.sum())
    image_odds, text_odds = (image + prior + 1) / (n - image + 1), (text + 1) / (n - text + prior + 1)
    return text_odds**2 / (image_odds**2 + text_odds**2)


def weigh(right: dict[str, Tensor]) -> tuple[dict[str, float], dict[str, float]]:
    """Each modality's trust, given which held-out images it got right, and the figures behind that for the log."""
    notes = {f"{name}_held_out": 100 * float(mask.float().mean()) for name, mask in right.items() if len(mask)}
    if "text" not in right:
        return {"image": 1.0}, notes
    text = text_trust(right["image"], right["text"])
    return {"image": 1 - text, "text": text}, notes | {"text_trust": text}


def whitening(h: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The mean (d,) and the matrix S^-½ (d, d), with S the labelled rows' within-class covariance shrunk towards I.

    The matrix is scaled to keep the embeddings' length, and with it the size of their gradients.
    """
    mean, d = h.mean(0), h.shape[1]
    rows = (labels >= 0).nonzero()[:, 0]
    rows = rows[sample(len(rows), 5 * SAMPLE)]
    means, sizes = class_means(h[rows], labels[rows], int(labels.max()) + 1)
    residuals = (h[rows] - means[labels[rows]]).double()
    scatter = residuals.T @ residuals
    shrinkage = max(0.5, d / (d + len(rows) - int((sizes > 0).sum())))
    values, vectors = torch.linalg.eigh(
        (1 - shrinkage) * d * scatter / scatter.trace().clamp(min=1e-12) + shrinkage * torch.eye(d)
    )
    matrix = (vectors * values.rsqrt() @ vectors.T).float()
    return mean, matrix * h[rows].norm() / ((h[rows] - mean) @ matrix).norm().clamp(min=1e-6)


def smooth(z: Tensor, k: int, anchors: Tensor | None = None) -> Tensor:
    """Each unit row plus the mean of its nearest neighbours: half as many as a cluster holds, and at most ten."""
    anchors = z[sample(len(z), SAMPLE)] if anchors is None else anchors
    count = min(10, len(anchors) // (2 * k))
    if count < 1:
        return z
    result = torch.empty_like(z)
    for block, out in zip(z.split(BLOCK), result.split(BLOCK), strict=True):
        out.copy_(F.normalize(block + anchors[nearest(block, anchors, count + 1)[:, 1:]].mean(1), dim=1))
    return result


def soft_kmeans(
    z: Tensor, labels: Tensor, clusters: Tensor, k: int, balance: bool, iterations: int = 30
) -> tuple[Tensor, Tensor, Tensor]:
    """Expectation-maximisation on the sphere, started from `clusters`, with labelled rows held in their classes.

    Returns unit centres (k, d), a bias (k,) on their cosines, and each row's cluster. With `balance` the bias follows
    Sinkhorn's update towards clusters of equal size; without, it is zero.
    """
    rows = sample(len(z), max(SAMPLE, 50 * k))
    loose = z[rows[labels[rows] < 0]]
    known_means, known_sizes = class_means(z[rows], labels[rows], k)
    centres, bias = F.normalize(class_means(z, clusters, k)[0], dim=1), z.new_zeros(k)
    for _ in range(iterations):
        cosines = loose @ centres.T
        for _ in range(5):
            p = ((cosines + bias) / TEMPERATURE).softmax(1)
            if not balance:
                break
            bias = bias - TEMPERATURE * ((p.sum(0) + known_sizes + 1e-3) * k / len(rows)).log()
        centres = F.normalize(p.T @ loose + known_means * known_sizes[:, None] + 1e-6 * centres, dim=1)
    nearest_centre = torch.cat([(block @ centres.T + bias).argmax(1) for block in z.split(BLOCK)])
    return centres, bias, torch.where(labels >= 0, labels, nearest_centre)


def cluster(h: Tensor, labels: Tensor, k: int, use: Ingredients, seed: int, restarts: int | None = None) -> Clustering:
    """Semi-supervised k-means of the embeddings h (N, d), with the chosen ingredients, polished by soft k-means."""
    mean, matrix = whitening(h, labels) if use.whiten else (h.new_zeros(h.shape[1]), torch.eye(h.shape[1]))
    z = F.normalize(torch.addmm(-mean @ matrix, h, matrix), dim=1)
    anchors = z[sample(len(z), SAMPLE if use.smooth else 0)]
    z = smooth(z, k, anchors)
    return Clustering(mean, matrix, *soft_kmeans(z, labels, kmeans(z, k, labels, seed, restarts)[0], k, use.balance), anchors)


def _rehearse(h: Tensor, labels: Tensor, k: int, use: Ingredients, seed: int, folds: int = 3) -> Tensor:
    """Which labelled images are clustered rightly while their labels are hidden.

    Each fold hides a fifth of the old classes whole, to stand in for new classes, and a third of the other labels.
    """
    right = []
    generator = torch.Generator().manual_seed(seed)
    class_fold, image_fold = (torch.randperm(n, generator=generator) for n in (int(labels.max()) + 1, len(labels)))
    for fold in range(folds):
        hidden = (labels >= 0) & ((class_fold[labels] % 5 == fold) | (image_fold % folds == fold))
        shown = (labels >= 0) & ~hidden
        if shown.any() and hidden.any():
            renumbered = torch.full_like(labels, -1).masked_scatter(shown, labels[shown].unique(return_inverse=True)[1])
            clusters = cluster(h, renumbered, k, use, seed, restarts=2).clusters
            right.append((known_first(clusters, labels, k)[labels] == clusters)[hidden])
    return torch.cat(right) if right else torch.zeros(0, dtype=torch.bool)


def fixed(whiten: str, smooth: str, balance: str, k_given: bool) -> dict[str, bool]:
    """The ingredients that are not left to `choose`. Equal sizes mean little when K is a guess, so then "auto" balance is off."""
    switches = {"whiten": whiten, "smooth": smooth, "balance": balance if k_given or balance != "auto" else "off"}
    return {name: value == "on" for name, value in switches.items() if value != "auto"}


def choose(h: Tensor, labels: Tensor, k: int, seed: int, fixed: dict[str, bool]) -> Ingredients:
    """Start from the defaults and switch each ingredient that is not `fixed`, if that wins a rehearsal by one standard error."""
    rows = sample(len(h), SAMPLE, seed)
    h, labels, use = h[rows], labels[rows], Ingredients(**fixed)
    free = [name for name in ("balance", "whiten", "smooth") if name not in fixed]
    if free:
        right = _rehearse(h, labels, k, use, seed)
        for name in free:
            other = replace(use, **{name: not getattr(use, name)})
            other_right = _rehearse(h, labels, k, other, seed)
            if int(other_right.sum() - right.sum()) > math.sqrt((other_right != right).sum()):
                use, right = other, other_right
    return use


def teach(z: dict[str, Tensor], trust: dict[str, float], labels: Tensor, clusters: Tensor, k: int, use: Ingredients) -> Tensor:
    """The last epoch's `clusters` (N,), brought up to date on the modalities' unit embeddings, each weighted by its trust."""
    fused = torch.cat([z[name] * math.sqrt(trust[name]) for name in z], 1)
    return soft_kmeans(smooth(fused, k) if use.smooth else fused, labels, clusters, k, use.balance, iterations=5)[2]
