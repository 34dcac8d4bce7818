"""SelEx (Rastegar et al., 2024): contrastive learning from a hierarchy of pseudo-labels, which balanced k-means gives.

python train_vlc.py --dataset cub --method selex
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import ssr2_vlc.threads  # noqa: F401

import torch
import torch.nn.functional as F
from sklearn.cluster import KMeans
from torch import Tensor, nn

from ssr2_vlc import cluster, settings, system, training
from ssr2_vlc.encoders.tower import Tail
from ssr2_vlc.features.views import image_embedding
from ssr2_vlc.models import Classifier, ProjectionHead, unit_gram
from ssr2_vlc.parsing import parse
from ssr2_vlc.run import endings, experiment
from ssr2_vlc.run.predictor import Predictor
from ssr2_vlc.settings import flag

WIDTH = 65_536  # of the head's last layer
ITERATIONS = 10  # of each of the two stages of balanced k-means


@dataclass(frozen=True)
class Settings(settings.Common):
    smoothing: float = flag(1.0, "α, the share of the unsupervised target that is not the other view", most=1)
    supervised_weight: float = flag(0.35, "λ, the share of the terms with labels and pseudo-labels", most=1)
    cap: bool = flag(True, "let k-means cap the clusters' sizes")
    train_blocks: int = 2
    weight_decay: float = 1e-4
    image_encoder: str = "facebook/dino-vitb16"
    preprocessing: str = "crop"

    def defaults(self) -> dict[str, Any]:
        values = super().defaults()
        if self.dataset.startswith(("cifar", "imagenet")):
            values["smoothing"] = 0.1
        if self.dataset in ("aircraft", "pets"):
            values["smoothing"] = 0.5
        if self.dataset == "scars":
            values["train_blocks"] = 3
        if self.dataset == "herbarium19":
            values["cap"] = False
        if self.backbone != "dino":
            values["encoder_lr"] = 1e-2 if self.backbone == "clip" else 1e-3  # as docs/methods.md chooses it
        return values


class Model(nn.Module):
    def __init__(self, tail: Tail) -> None:
        super().__init__()
        self.tails = nn.ModuleDict({"image": tail})
        self.head = nn.ModuleList([ProjectionHead(tail.dim), Classifier(256, WIDTH, train_gain=False)])

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Trunk tokens -> the unit embeddings (n, d) that are clustered, the same as they came, and the last layer's input."""
        h = self.tails["image"](tokens).float()
        return F.normalize(h, dim=1), h, self.head[0](h).float()


# Pseudo-labels. Rows are x (N, d), and labels (N,) are -1 for none.


class Level(NamedTuple):
    clusters: Tensor  # (N,)
    centres: Tensor  # (k, d)


def first_centres(x: Tensor, labels: Tensor, k: int, generator: torch.Generator) -> Tensor:
    """The labelled classes' means, and for the other clusters unlabelled rows, drawn by k-means++."""
    centres, sizes = cluster.class_means(x, labels, k)
    unlabelled = x[labels < 0] if (labels < 0).any() else x
    nearest = centres[sizes > 0][cluster.assign(unlabelled, centres[sizes > 0])]
    squares = (unlabelled - nearest).square().sum(1)
    for new in (sizes == 0).nonzero()[:, 0]:
        centres[new] = unlabelled[torch.multinomial(squares + 1e-12, 1, generator=generator)[0]]
        squares = squares.minimum((unlabelled - centres[new]).square().sum(1))
    return centres


def balanced(x: Tensor, labels: Tensor, clusters: Tensor, centres: Tensor) -> Tensor:
    """One pass: each cluster of more than ⌈N/k⌉ rows releases its farthest unlabelled ones, to the nearest cluster with room."""
    k, unlabelled = len(centres), labels < 0
    room = math.ceil(len(x) / k) - torch.bincount(labels[~unlabelled], minlength=k)
    sizes = torch.bincount(clusters[unlabelled], minlength=k)
    is_open = (sizes < room) | (sizes == 1)
    if not is_open.any():
        return clusters
    surplus = torch.where(room < 0, -room, sizes - room)
    farthest_first = (x - centres[clusters]).norm(dim=1).argsort(descending=True)
    farthest_first = farthest_first[unlabelled[farthest_first]]
    released = [farthest_first[clusters[farthest_first] == c][: surplus[c]] for c in (~is_open).nonzero()[:, 0]]
    rows = torch.cat([farthest_first[:0], *released])
    return clusters.index_put((rows,), is_open.nonzero()[:, 0][cluster.assign(x[rows], centres[is_open])])


def balanced_kmeans(x: Tensor, labels: Tensor, centres: Tensor, cap: bool) -> tuple[Level, float]:
    """First with the cap and the old centres held, then as semi-supervised k-means. -> the best iteration, and its inertia"""
    k = len(centres)
    is_new = torch.bincount(labels[labels >= 0], minlength=k) == 0
    best, least = Level(labels, centres), math.inf
    for is_first_stage in (True, False):
        for iteration in range(ITERATIONS):
            clusters = torch.where(labels >= 0, labels, cluster.assign(x, centres))
            inertia = float((x - centres[clusters]).square().sum())
            if is_first_stage and cap:
                for _ in range(iteration):
                    clusters = balanced(x, labels, clusters, centres)
            means, sizes = cluster.class_means(x, clusters, k)
            moves = (sizes > 0) & is_new if is_first_stage else sizes > 0
            before, centres = centres, torch.where(moves[:, None], means, centres)
            if inertia < least:
                best, least = Level(clusters, centres), inertia
            if (centres - before).norm(dim=1).sum() < 1e-2:
                break
    return best, least


def hierarchy(s: Settings, x: Tensor, labels: Tensor, n_old: int, k: int, generator: torch.Generator) -> list[Level]:
    """Level 0 has K clusters. Each further one has half as many old and new ones, until one old cluster is left."""
    finest = balanced_kmeans(x, labels, first_centres(x, labels, k, generator), s.cap)[0]
    levels, old, new = [finest], n_old, k - n_old
    while old > 1:
        old, new = old // 2, max(1, new // 2)
        groups = torch.from_numpy(KMeans(old, n_init=10, random_state=0).fit_predict(finest.centres[:n_old].numpy())).long()
        grouped = F.pad(groups, (0, k - n_old), value=-1)[finest.clusters]
        levels.append(balanced_kmeans(x, grouped, first_centres(x, grouped, old + new, generator), s.cap)[0])
    return levels


def radii(levels: Sequence[Level]) -> Tensor:
    """ρ (levels, N): how far the centre of each image's cluster is from the nearest other centre."""
    gaps = [torch.cdist(level.centres, level.centres).fill_diagonal_(math.inf).amin(1) for level in levels]
    return torch.stack([gap[level.clusters] for gap, level in zip(gaps, levels, strict=True)])


# The loss


def grams(w: Tensor, levels: int) -> Tensor:
    """WᵀW of the first D, D/2, … D/2^levels rows of the head's last layer w (D, e), made unit rows. -> (1 + levels, e, e)"""
    ends = torch.tensor([0, *(len(w) // 2**level for level in range(levels, -1, -1))])
    parts = [unit_gram(part) for part in w.split(ends.diff().tolist())]
    return torch.stack(parts).cumsum(0).flip(0)


def distances(u: Tensor, gram: Tensor) -> Tensor:
    """‖zᵢ - zⱼ‖ (1 + levels, 2B, 2B) over each of those shares of the coordinates, where z is u·Wᵀ over its length.

    u: the last layer's input (2B, e). z would be D wide, and its distances need only the `grams`.
    """
    u = u * ((u @ gram[0]) * u).sum(1, keepdim=True).rsqrt()
    inner = u @ gram @ u.T
    squares = inner.diagonal(dim1=1, dim2=2)
    return (squares[:, :, None] + squares[:, None] - 2 * inner).clamp(min=1e-12).sqrt()


def log_neighbour_probabilities(distance: Tensor, temperature: float = 1.0) -> Tensor:
    """log pᵢⱼ (n, n), with p the softmax over j ≠ i of -‖zᵢ - zⱼ‖/τ. The diagonal is 0."""
    itself = torch.eye(len(distance), dtype=torch.bool, device=distance.device)
    return (-distance / temperature).masked_fill(itself, -math.inf).log_softmax(1).masked_fill(itself, 0)


def supervised_loss(distance: Tensor, labels: Tensor) -> Tensor:
    """GCD's Lₛ on n rows with labels (n,), with minus their distance (n, n) for the inner product. 0 for no rows."""
    same = (labels[:, None] == labels).to(distance.dtype)
    per_row = -(log_neighbour_probabilities(distance, 0.07) * same).sum(1) / (same.sum(1) - 1).clamp(min=1)
    return per_row.sum() / max(1, len(labels))


@torch.no_grad()
def smoothing_weights(h: Tensor, radius: Tensor) -> Tensor:
    """wᵢⱼ = aᵢⱼ/Σₘ aⱼₘ, with aᵢⱼ = Σₗ 2⁻ˡ·[‖hᵢ - hⱼ‖ > ρˡⱼ]. h: the backbone's output (2B, d). radius: ρ (levels, 2B)."""
    distance = torch.cdist(h, h).fill_diagonal_(0)
    apart = torch.stack([(distance > of_level).to(h.dtype) / 2**level for level, of_level in enumerate(radius)]).sum(0)
    return apart / apart.sum(1).where(apart.any(1), math.inf)


def loss_terms(
    s: Settings, h: Tensor, distance: Tensor, labels: Tensor, pseudo_labels: Tensor, radius: Tensor
) -> dict[str, Tensor]:
    """distance: as `distances` gives. labels: (2B,). pseudo_labels, radius: (levels, 2B). Those three may be on the CPU."""
    other_view = torch.eye(len(h), dtype=h.dtype, device=h.device).roll(len(h) // 2, 0)
    targets = (1 - s.smoothing) * other_view + s.smoothing * smoothing_weights(h, system.put(radius, h.device))
    unsupervised = -(targets * log_neighbour_probabilities(distance[0])).sum(1).mean()

    known = system.put((labels >= 0).nonzero()[:, 0], h.device)
    among_known = distance[0].index_select(0, known).index_select(1, known)
    supervised = supervised_loss(among_known, system.put(labels[labels >= 0], h.device))
    by_level = []
    for level, clusters in enumerate(system.put(pseudo_labels, h.device), start=1):
        by_level.append(supervised_loss(distance[level], clusters) / 2**level)  # fewer coordinates, and less weight
    return {
        "unsupervised": (1 - s.supervised_weight) * unsupervised,
        "supervised": s.supervised_weight / 2 * supervised,
        "hierarchy": s.supervised_weight / 2 * torch.stack(by_level).sum(),
    }


def final_clustering(s: Settings, labels: Tensor, v: Tensor, k: int) -> Level:
    """Balanced k-means: the best of ten starts."""
    generator = torch.Generator().manual_seed(s.seed)
    tries = [balanced_kmeans(v, labels, first_centres(v, labels, k, generator), s.cap) for _ in range(10)]
    return min(tries, key=lambda attempt: attempt[1])[0]


def main(argv: Sequence[str] | None = None) -> None:
    with experiment.start(parse(Settings, argv, __doc__)) as run:
        if run.finished:
            return
        s, labels = run.settings, run.pool.labels
        views = run.views(run.features.tower("image"))
        k = run.number_of_classes()
        model = run.initialise(Model(views.tower.tail))
        optimizer = torch.optim.SGD(training.parameter_groups(s, model), momentum=s.momentum, fused=True)

        for epoch in range(run.resume(model, optimizer), s.epochs):
            training.set_rates(optimizer, s, epoch)
            v = training.embed_augmented(s, views.images.pool, model, epoch, count=1)
            generator = torch.Generator().manual_seed(s.seed * s.epochs + epoch)
            levels = system.on_first(functools.partial(hierarchy, s, v, labels, len(run.known_classes), k, generator))
            pseudo_labels, radius = torch.stack([level.clusters for level in levels]), radii(levels)
            for batch in run.batches(epoch, unlabelled_weight=float((labels < 0).float().mean())):
                with run.features.autocast():
                    _, h, u = training.gather(model(batch.tokens), len(batch.images))
                    gram = grams(model.head[1].get_parameter("weight"), len(levels))
                distance = distances(u, gram)
                terms = loss_terms(s, h, distance, batch.labels, pseudo_labels[:, batch.images], radius[:, batch.images])
                optimizer.zero_grad()
                torch.stack(list(terms.values())).sum().backward()
                training.average_gradients(model.parameters())
                optimizer.step()
                run.log(terms)
            endings.record_curves(run, epoch + 1, views, model, k)
            run.checkpoint(epoch + 1)

        find = functools.partial(final_clustering, s, labels)
        estimate = 0 if run.k else k  # the K that was trained with stands
        v_of_sets = views.through(model, image_embedding)
        run.finish(endings.by_clustering(run, views, v_of_sets, find, Predictor(model.tails), estimate))


if __name__ == "__main__":
    main()
