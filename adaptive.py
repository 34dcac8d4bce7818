"""The `adaptive` recipe: a clustering better than semi-supervised k-means to start from and to teach with, and how far to
trust the text. Every choice is made on labelled images whose labels were held out. Labels are -1 where unlabelled.

The functions take plain tensors. The two classes at the end apply them to the two training loops.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import discovery
import parallel
import rta
from cache import Views
from cluster import BLOCK, SAMPLE, TEMPERATURE, Clustering, assign, class_means, kmeans, known_first, sample, smooth
from encoders import Tail
from settings import Settings
from text import Prompts
from training import Job
from training.selection import Features, Recipe


@dataclass(frozen=True)
class Ingredients:
    whiten: bool = True  # shrink the directions in which labelled classes vary: pose, light, background
    smooth: bool = True  # average each image with its nearest neighbours
    balance: bool = False  # favour clusters of equal size


def hold_out(labels: Tensor, seed: int) -> Tensor:
    """A mask of a fifth of each class's labelled images, rounded so that a class of one or two keeps them all."""
    held = torch.zeros_like(labels, dtype=torch.bool)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    shuffled = labels[order]
    for label in range(int(labels.max()) + 1):
        rows = order[shuffled == label]
        held[rows[: round(len(rows) / 5)]] = True
    return held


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


def fuse(z: dict[str, Tensor], trust: dict[str, float]) -> Tensor:
    """The modalities' unit embeddings side by side, so that a cosine is theirs weighted by trust."""
    return torch.cat([z[name] * math.sqrt(trust[name]) for name in z], 1)


def teach(z: dict[str, Tensor], trust: dict[str, float], labels: Tensor, clusters: Tensor, k: int, use: Ingredients) -> Tensor:
    """The last epoch's `clusters` (N,), brought up to date on the modalities' unit embeddings, each weighted by its trust."""
    fused = fuse(z, trust)
    return soft_kmeans(smooth(fused, k) if use.smooth else fused, labels, clusters, k, use.balance, iterations=5)[2]


def _switches(settings: Settings, k_given: bool) -> dict[str, bool]:
    return fixed(settings.whiten, settings.smooth, settings.balance, k_given)


def _ingredients(settings: Settings, fit: discovery.Fit) -> Ingredients:
    expects_sizes = bool((fit.model.clusters.bias > 0).any())
    return Ingredients(settings.whiten != "off", settings.smooth != "off", expects_sizes)


def _first_clustering(job: Job, h: Tensor, labels: Tensor, k: int) -> tuple[Ingredients, Clustering]:
    """The ingredients, and the clusters with their centres behind a whitening that can be folded into the projection."""
    settings = job.settings
    if not settings.discovers:
        use = choose(h, job.pool.labels, k, settings.seed, _switches(settings, bool(job.k)))
        return use, cluster(h, labels, k, use, settings.seed)
    fit = job.discover(h, labels, k)
    use, clusters = _ingredients(settings, fit), fit.answers.clusters
    mean, matrix = whitening(h, labels) if use.whiten else (h.new_zeros(h.shape[1]), torch.eye(h.shape[1]))
    z = F.normalize((h - mean) @ matrix, dim=1)
    centres = F.normalize(class_means(z, clusters, k)[0] + 1e-3 * z[0], dim=1)  # so that an empty cluster has a direction
    return use, Clustering(mean, matrix, centres, torch.zeros(k), clusters, z[:0])


class Adaptive:
    """In train_ssr2.py: a clustering of the embeddings starts both classifiers and, kept up to date, teaches them.

    h: the pool's image embeddings (N, d), not normalised. text: its unit text vectors. Classifiers that are named in
    `loaded` have been trained already, and then they give the first clusters.
    """

    @torch.no_grad()
    def __init__(
        self, job: Job, model: Any, tail: Tail, h: Tensor, text: Tensor | None, k: int, loaded: Collection[str] = ()
    ) -> None:
        settings, all_labels = job.settings, job.pool.labels
        self.model = model
        self.k = k
        self.held = hold_out(all_labels, settings.seed)
        self.labels = all_labels.masked_fill(self.held, -1)
        self.answers = all_labels[self.held]
        self.use, start = parallel.on_first(lambda: _first_clustering(job, h, self.labels, k))
        self.summary: dict[str, Any] = {"ingredients": asdict(self.use)}  # for results.json
        self.figures: dict[str, float] = {}  # for the log

        self.spread = 1.0  # how much of the embeddings' squared length is left once their mean is taken away
        if "classifiers.image" in loaded:
            clusters = torch.where(self.labels >= 0, self.labels, self._guess("image", F.normalize(h, dim=1)))
        else:
            tail.append(job.backend.put(start.mean), job.backend.put(start.matrix))  # the whitening joins the projection
            self.spread = max(0.0, 1 - len(h) * float(start.mean.norm() / h.norm()) ** 2)
            model.classifiers["image"].weight.copy_(start.centres)
            clusters = start.clusters
        if text is not None and "classifiers.text" not in loaded:
            means = class_means(text, clusters, k)[0] + 1e-3 * text.mean(0)  # so that an empty cluster has a direction
            model.classifiers["text"].weight.copy_(F.normalize(means, dim=1))
        model.teacher = job.backend.put(clusters)

        self.settings = job.adjust(
            entropy_weight=settings.entropy_weight * self.use.balance,  # that term would even out classes that are not even
            encoder_lr=settings.encoder_lr * self.spread,  # whitening images that look alike magnifies the towers' steps
        )

    @classmethod
    def from_views(
        cls, job: Job, model: Any, k: int, views: Views, prompts: Prompts | None, loaded: Collection[str]
    ) -> "Adaptive":
        tail = model.tails["image"]
        return cls(job, model, tail, views.embed(tail), prompts.embed() if prompts else None, k, loaded)

    def _guess(self, modality: str, z: Tensor) -> Tensor:
        return torch.cat([logits.argmax(1) for logits in self.model.logits(modality, z)]).cpu()

    def weigh(self, z: dict[str, Tensor]) -> tuple[dict[str, float], dict[str, float]]:
        """Each modality's trust, by its classifier's answers on the held-out images, and the figures behind that."""
        return weigh({modality: self._guess(modality, x[self.held]) == self.answers for modality, x in z.items()})

    def trust(self, z: dict[str, Tensor]) -> dict[str, float]:
        trust, self.figures = self.weigh(z)
        return trust

    def teach(self, z: dict[str, Tensor], trust: dict[str, float]) -> dict[str, Tensor]:
        """The clusters, brought up to date, as both modalities' pseudo-labels."""
        clusters = parallel.on_first(lambda: teach(z, trust, self.labels, self.model.teacher.cpu(), self.k, self.use))
        self.model.teacher.copy_(clusters)
        return dict.fromkeys(z, clusters)

    def pseudo_labels(self, epoch: int, embeddings_at: Callable[[int], dict[str, Tensor]]) -> dict[str, Tensor]:
        z = embeddings_at(epoch)
        return self.teach(z, self.trust(z))

    def conclude(self, job: Job, z: dict[str, Tensor], trust: dict[str, float]) -> discovery.Fit | None:
        """discover.py's clustering of the trained embeddings, with all labels."""
        if not self.settings.discovers:
            return None
        return parallel.on_first(lambda: job.discover(fuse(z, trust), job.pool.labels, self.k))


class AdaptiveSelection(Recipe):
    """In train_vlc.py: the frozen embedding competes with the trained epochs, and `cluster` replaces k-means."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.frozen_competes = True

    def training_labels(self, job: Job, features: Features) -> Tensor:
        """Some labels are held out, and t is scaled by how well the mean of an image's words classifies those images."""
        if not self.settings.epochs:
            return job.pool.labels
        held = self.held = hold_out(job.pool.labels, self.settings.seed)
        labels = job.pool.labels.masked_fill(held, -1)
        spaces = {"image": features.frozen}
        if features.words:
            spaces["text"] = rta.mean_words(features.words.pool_queries, features.words.keys, self.settings.num_words)
        guesses = {modality: assign(z[held], class_means(z, labels, job.n_old)[0]) for modality, z in spaces.items()}
        trust, figures = weigh({modality: guess == job.pool.labels[held] for modality, guess in guesses.items()})
        self.text_scale = min(1.0, trust.get("text", 0) / trust["image"])
        self.summary = figures | {"trust": trust}
        return labels

    def cluster(self, v: Tensor, labels: Tensor, k: int, k_given: bool) -> tuple[Clustering, dict[str, Any]]:
        ingredients = choose(v, labels, k, self.settings.seed, _switches(self.settings, k_given))
        return cluster(v, labels, k, ingredients, self.settings.seed), {"ingredients": asdict(ingredients)}


class DiscoverySelection(AdaptiveSelection):
    """The same, ending with discover.py's estimate of K and its clustering."""

    keeps_own_clusters = True
    job: Job | None = None

    def training_labels(self, job: Job, features: Features) -> Tensor:
        self.job = job
        return super().training_labels(job, features)

    def _discover(self, v: Tensor, labels: Tensor, k: int | None) -> discovery.Fit:
        if self.job:
            return self.job.discover(v, labels, k)
        return discovery.fit(v, labels, k, self.settings.seed)

    def estimate(self, v: Tensor, labels: Tensor, validated: int) -> int:
        if self.settings.k_rule == "accuracy":
            return validated
        return self._discover(v, labels, None).n_classes.k

    def cluster(self, v: Tensor, labels: Tensor, k: int, k_given: bool) -> tuple[Clustering, dict[str, Any]]:
        fit = self._discover(v, labels, k)
        clustering = Clustering.nearest_centre(fit.answers.clusters, class_means(v, fit.answers.clusters, k)[0])
        return clustering, {"ingredients": asdict(_ingredients(self.settings, fit)), "fit": fit}
