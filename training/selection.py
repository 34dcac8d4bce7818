"""For methods that cluster their embedding: validation after each epoch, which gives K and the best epoch, and the result.

Their model takes trunk tokens to a pair: the embedding h, and the unit vector v that is clustered.
"""

import copy
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import parallel
import rta
from cache import Views
from cluster import Clustering, assign, estimate_k, kmeans, known_first
from run import prefixed
from settings import Settings
from text import Words

from .job import Job, Outcome

Record = dict[str, Any]  # an epoch's line of the log


def validate(v: Tensor, labels: Tensor, held: Tensor | None, n_old: int, seed: int, rule: str = "silhouette") -> dict[str, float]:
    """K, and the accuracy that ranks this epoch: of all labelled images, or of the `held` ones if training saw the others."""
    k, accuracy, clusters = estimate_k(v, labels, n_old, seed=seed, rule=rule)
    in_tree = clusters >= 0
    n = max(1, int(((labels >= 0) & in_tree).sum()))
    if held is not None and (held & in_tree).any():
        held = held & in_tree
        n = int(held.sum())
        matched = known_first(clusters, labels.masked_fill(~in_tree, -1), k)
        accuracy = 100 * float((matched[labels[held]] == clusters[held]).float().mean())
    return {"k": k, "validation": accuracy, "standard_error": math.sqrt(accuracy * (100 - accuracy) / n)}


class Features:
    """What is computed once: the trunk's tokens of the three sets of images, the frozen embeddings, and the word memory."""

    def __init__(self, job: Job) -> None:
        settings, backend = job.settings, job.backend
        self.tower = backend.image_tower()
        self.pool = backend.tokens(self.tower, job.pool, settings.views if settings.epochs else 0)
        self.validation = self.pool if job.validation is job.pool else backend.tokens(self.tower, job.validation)
        self.scored = self.pool if job.scored is job.pool else backend.tokens(self.tower, job.scored)
        self.frozen = self.frozen_scored = F.normalize(self.pool.embed(self.tower.tail), dim=1)
        if self.scored is not self.pool:
            self.frozen_scored = F.normalize(self.scored.embed(self.tower.tail), dim=1)
        self.words = Words(job, self.frozen, self.frozen_scored) if settings.retriever else None
        self.word_dim = self.words.keys.shape[1] if self.words else self.tower.tail.dim


class Recipe:
    """The plain rules: train on all labels, keep the most accurate epoch, and finish with k-means."""

    keeps_own_clusters = False  # instead of giving each image to the nearest centre

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.frozen_competes = settings.epochs == 0  # as epoch 0
        self.held: Tensor | None = None  # the labelled images that training does not see
        self.text_scale = 1.0
        self.summary: dict[str, Any] = {}  # for results.json

    def training_labels(self, job: Job, features: Features) -> Tensor:
        return job.pool.labels

    def best(self, log: list[Record]) -> Record:
        """The first epoch with the best validation accuracy. Epoch 0 has a start of one standard error."""
        return max(log, key=lambda record: record["validation"] + record["standard_error"] * (record["epoch"] == 0))

    def estimate(self, v: Tensor, labels: Tensor, validated: int) -> int:
        """K, given the pool's v and the K of the validation set."""
        return validated

    def cluster(self, v: Tensor, labels: Tensor, k: int, k_given: bool) -> tuple[Clustering, dict[str, Any]]:
        """The pool's clusters, numbered old classes first, and what results.json should say of them; or discovery's "fit"."""
        return Clustering.old_classes_first(*kmeans(v, k, seed=self.settings.seed), labels), {}


def clustered(model: nn.Module, views: Views) -> Tensor:
    """Every image's v (N, d)."""
    return views.embed(lambda tokens: model(tokens)[1])


class Selection:
    """Keeps a copy of the best epoch's model beside the one in training."""

    def __init__(self, job: Job, features: Features, recipe: Recipe, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.job = job
        self.features = features
        self.recipe = recipe
        self.model = model
        self.best = copy.deepcopy(model)
        self.optimizer = optimizer
        self.stored = nn.ModuleDict({"now": model, "best": self.best})

    def resume(self) -> int:
        """The number of epochs already done."""
        done = self.job.resume(self.stored, self.optimizer)
        if self.recipe.frozen_competes and not self.job.run.log:
            self.job.record(epoch=0, **self.validate())
        return done

    def _validate(self, v: Tensor, rule: str) -> dict[str, float]:
        job = self.job
        held = self.recipe.held if job.validation is job.pool else None
        return parallel.on_first(lambda: validate(v, job.validation.labels, held, job.n_old, job.settings.seed, rule))

    def validate(self) -> dict[str, float]:
        """K and the accuracy, from one Ward tree of the validation set's v."""
        return self._validate(clustered(self.model, self.features.validation), self.job.settings.k_rule)

    def checkpoint(self, epochs: int) -> None:
        """After an epoch has been recorded: keep its model if it is the best so far."""
        job = self.job
        if self.recipe.best(job.run.log)["epoch"] == epochs:
            self.best.load_state_dict(self.model.state_dict())
        if job.watched:
            v = clustered(self.model, self.features.pool)
            job.watch(epochs, {"image": v}, kmeans(v, job.run.log[-1]["k"], seed=job.settings.seed, restarts=1)[0])
        job.run.checkpoint(epochs, self.stored, self.optimizer)

    def _embeddings(self, views: Views, queries: Tensor | None) -> dict[str, Tensor]:
        """The best epoch's v and, where there is text, t."""
        settings, words = self.job.settings, self.features.words
        h, v = views.embed(lambda tokens: torch.cat(self.best(tokens), 1)).chunk(2, 1)
        embeddings = {"image": v.contiguous()}
        if words and settings.has_text:
            embeddings["text"] = words.prototypes(self.best, h, queries, settings.num_words)
        return embeddings

    def outcome(self) -> Outcome:
        """The best epoch's v is clustered, with that epoch's K unless one was given."""
        job, features, recipe, words = self.job, self.features, self.recipe, self.features.words
        settings, labels = job.settings, job.pool.labels
        pool = scored = self._embeddings(features.pool, words.pool_queries if words else None)
        validation = pool
        unscored = []
        if settings.inductive:
            scored = self._embeddings(features.scored, words.vocabulary.queries if words else None)
            validation = self._embeddings(features.validation, words.validation_queries if words else None)
            unscored = [pool, validation]
        elif features.validation is not features.pool:
            validation = {"image": clustered(self.best, features.validation)}

        chosen = recipe.best(job.run.log)
        estimate = parallel.on_first(lambda: recipe.estimate(pool["image"], labels, chosen["k"]))
        k = job.k or estimate
        clustering, choices = parallel.on_first(lambda: recipe.cluster(pool["image"], labels, k, bool(job.k)))
        rule = prefixed("rule", clustering._asdict())
        answers = None
        if fit := choices.pop("fit", None):
            rule |= fit.model.tensors()
            answers = fit.answers if scored is pool else fit.model.sort(scored["image"])
        job.run.checkpoint(settings.epochs, self.stored, self.optimizer, rule, word_dim=features.word_dim)

        def place(clustering: Clustering) -> Tensor:
            if recipe.keeps_own_clusters and scored is pool:
                return clustering.clusters
            return clustering.place(scored["image"])[0]

        def cluster_at(k: int, given: bool) -> Tensor:
            return place(recipe.cluster(pool["image"], labels, k, given)[0])

        summary = recipe.summary | choices | {"best_epoch": chosen["epoch"], "k_estimate": estimate}
        other_rule = "accuracy" if settings.k_rule == "silhouette" else "silhouette"
        summary["k_by_rule"] = {settings.k_rule: chosen["k"], other_rule: self._validate(validation["image"], other_rule)["k"]}
        frozen = {"image": features.frozen_scored}
        if words:
            frozen["text"] = rta.mean_words(words.vocabulary.queries, words.keys, settings.num_words)
            summary["removed"] = {"words": words.removed}
            summary["examples"] = words.examples(self.best, features.scored, settings.num_words) if settings.has_text else []
        frozen_centres = parallel.on_first(lambda: kmeans(features.frozen, k, labels, settings.seed)[1])
        return Outcome(
            k=k,
            clusters=answers.clusters if answers else place(clustering),
            confidence=answers.confidence if answers else clustering.place(scored["image"])[1],
            baseline=assign(features.frozen_scored, frozen_centres),
            embeddings=scored,
            frozen=frozen,
            vocabulary=words.vocabulary if words else None,
            facts=summary,
            cluster_at=cluster_at,
            unscored=unscored,
            answers=answers,
        )
