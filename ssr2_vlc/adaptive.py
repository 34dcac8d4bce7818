"""The `adaptive` recipe: start from discover.py's clustering of the frozen embedding, and trust the text only as far as it
classifies labelled images whose labels were held out. Labels are -1 where unlabelled.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ssr2_vlc import system
from ssr2_vlc.cluster import BLOCK, SAMPLE, TEMPERATURE, assign, class_means, sample, smooth
from ssr2_vlc.config import Settings
from ssr2_vlc.datasets import Sets
from ssr2_vlc.features.cache import CachedImages
from ssr2_vlc.features.text import Prompts
from ssr2_vlc.images import Images
from ssr2_vlc.training import hold_out

if TYPE_CHECKING:
    from ssr2_vlc.discovery import Answers, Fit


def discover(settings: Settings, x: Tensor, pool: Images, k: int | None, n_old: int = 0) -> Fit:
    """discover.py's clustering of the pool's embeddings x (N, d), under the run's switches."""
    from ssr2_vlc import discovery  # the papers' recipes do without it

    balance = {"auto": None, "on": True, "off": False}[settings.balance]
    switches = discovery.Switches(settings.whiten != "off", settings.smooth != "off", balance)
    hints = discovery.Hints(junk=pool.junk, originals=pool.originals, n_old=n_old)
    return system.on_first(lambda: discovery.fit(x, pool.labels, k, settings.seed, switches=switches, hints=hints))


def ingredients(settings: Settings, fit: Fit) -> dict[str, bool]:
    """Which of the three steps that a flag can fix the clustering took."""
    expects_sizes = bool((fit.model.clusters.bias > 0).any())
    return {"whiten": settings.whiten != "off", "smooth": settings.smooth != "off", "balance": expects_sizes}


# Trust


def text_trust(image_right: Tensor, text_right: Tensor, prior: int = 10) -> float:
    """The text's weight, from 0 to 1, given which held-out images each modality got right.

    Each modality weighs as the square of its odds of being right. The count starts with `prior` imagined images that the
    image got right and the text wrong, so a handful of held-out images cannot earn the text much.
    """
    n, image, text = len(image_right), int(image_right.sum()), int(text_right.sum())
    image_odds, text_odds = (image + prior + 1) / (n - image + 1), (text + 1) / (n - text + prior + 1)
    return text_odds**2 / (image_odds**2 + text_odds**2)


def weigh(right: dict[str, Tensor]) -> tuple[dict[str, float], dict[str, float]]:
    """Each modality's trust, given which held-out images it got right, and the figures behind that for the log."""
    figures = {f"{name}_held_out": 100 * float(mask.float().mean()) for name, mask in right.items() if len(mask)}
    if "text" not in right:
        return {"image": 1.0}, figures
    text = text_trust(right["image"], right["text"])
    return {"image": 1 - text, "text": text}, figures | {"text_trust": text}


def weigh_by_class_means(z: dict[str, Tensor], labels: Tensor, held: Tensor) -> dict[str, Any]:
    """VLC has no classifiers, so each modality's frozen embeddings classify by the nearest mean. -> "trust" and its figures"""
    shown, n_old = labels.masked_fill(held, -1), int(labels.max()) + 1
    right = {modality: assign(x[held], class_means(x, shown, n_old)[0]) == labels[held] for modality, x in z.items()}
    trust, figures = weigh(right)
    return figures | {"trust": trust}


def vote_temperature(settings: Settings) -> float:
    """The paper's vote has none. Trust weighs only a vote that is sharp."""
    return TEMPERATURE if settings.recipe == "adaptive" else 1.0


def fuse(z: dict[str, Tensor], trust: dict[str, float]) -> Tensor:
    """The modalities' unit embeddings side by side, so that a cosine is theirs weighted by trust."""
    return torch.cat([z[name] * math.sqrt(trust[name]) for name in z], 1)


# SSR²-GCD's teacher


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


def _variance_share(h: Tensor) -> float:
    """How much of the rows' squared length is left once their mean is taken away."""
    return max(0.0, 1 - len(h) * float(h.mean(0).norm() / h.norm()) ** 2)


def soft_kmeans(z: Tensor, labels: Tensor, clusters: Tensor, k: int, balance: bool, iterations: int = 5) -> Tensor:
    """`clusters` (N,) after a few steps of expectation-maximisation on the sphere, with labelled rows held in their classes.

    With `balance`, a bias on the cosines follows Sinkhorn's update towards clusters of equal size.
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
    return torch.where(labels >= 0, labels, nearest_centre)


class Teacher:
    """In place of co-teaching: a clustering of the embeddings starts both classifiers and, kept up to date, teaches them."""

    def __init__(self, settings: Settings, model: Any, pool: Images, k: int) -> None:
        self.settings = settings
        self.model = model
        self.pool = pool
        self.k = k
        self.held = hold_out(pool.labels, settings.seed)
        self.labels = pool.labels.masked_fill(self.held, -1)  # those that training sees
        self.summary: dict[str, Any] = {}  # for results.json
        self.figures: dict[str, float] = {}  # for the log

    @torch.no_grad()
    def initialise(
        self, images: CachedImages, prompts: Prompts | None, pretrained: Tensor, inherited: Mapping[str, list[int]]
    ) -> dict[str, float]:
        """Fold a whitening into the model's image projection, and put its classifiers at the clusters' centres.

        pretrained: the image embeddings (N, d) before --init-from, not normalised. The classes that each modality has
        `inherited` from there stay. Returns the settings to train with.
        """
        model, tail, settings = self.model, self.model.tails["image"], self.settings
        h = images.embed(tail) if settings.init_from else pretrained
        fit = discover(settings, h, self.pool._replace(labels=self.labels), self.k)
        self.summary["ingredients"] = self.uses = ingredients(settings, fit)

        # Whitening images that look alike magnifies the towers' steps, and so does a whitening that came with --init-from.
        slowing = _variance_share(pretrained) if tail.offset.any() else 1.0
        if inherited:
            fit = fit.numbered_as(self._guess("image", F.normalize(h, dim=1)), self.labels)
        elif self.uses["whiten"]:
            mean, matrix = system.on_first(lambda: whitening(h, self.labels))
            tail.append(mean.to(tail.offset.device), matrix.to(tail.offset.device))
            slowing *= _variance_share(h)
            h = (h - mean) @ matrix

        z, clusters = {"image": F.normalize(h, dim=1)}, fit.answers.clusters
        if prompts:
            z["text"] = prompts.embed(model.tails["text"])
        for modality, x in z.items():
            means = class_means(x, clusters, self.k)[0] + 1e-3 * x[0]  # so that an empty cluster has a direction
            fresh = sorted(set(range(self.k)) - set(inherited.get(modality, ())))
            model.classifiers[modality].weight[fresh] = F.normalize(means[fresh], dim=1).to(tail.offset.device)
        model.teacher = clusters.to(tail.offset.device)

        # The entropy term would even out classes that are not even.
        return {"entropy_weight": settings.entropy_weight * self.uses["balance"], "encoder_lr": settings.encoder_lr * slowing}

    def _guess(self, modality: str, z: Tensor) -> Tensor:
        return torch.cat([logits.argmax(1) for logits in self.model.classifiers[modality].in_blocks(z)]).cpu()

    def trust(self, z: dict[str, Tensor]) -> dict[str, float]:
        """Each modality's weight, by its classifier's answers on the held-out images."""
        answers = self.pool.labels[self.held]
        trust, self.figures = weigh({modality: self._guess(modality, x[self.held]) == answers for modality, x in z.items()})
        return trust

    def pseudo_labels(self, epoch: int, embed: Callable[[int], dict[str, Tensor]]) -> dict[str, Tensor]:
        """The clusters (N,), brought up to date on both modalities' embeddings, for both of them."""
        z = embed(epoch)
        fused = fuse(z, self.trust(z))

        def update() -> Tensor:
            rows = smooth(fused, self.k) if self.uses["smooth"] else fused
            return soft_kmeans(rows, self.labels, self.model.teacher.cpu(), self.k, self.uses["balance"])

        clusters = system.on_first(update)
        self.model.teacher.copy_(clusters)
        return dict.fromkeys(z, clusters)

    def final_answers(self, z: Sets[dict[str, Tensor]], trust: dict[str, float]) -> tuple[Answers, dict[str, Tensor]]:
        """For the scored images, by a last clustering with all labels, and that clustering's tensors for the checkpoint."""
        fit = discover(self.settings, fuse(z.pool, trust), self.pool, self.k)
        fit = fit.numbered_as(self.model.teacher.cpu(), self.pool.labels)  # so that the classifiers' numbers are the same
        answers = fit.answers if z.scored is z.pool else fit.model.sort(fuse(z.scored, trust))
        return answers, fit.model.tensors()
