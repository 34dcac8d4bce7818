"""For train_vlc.py's methods, which cluster their embedding: validation, which gives K and the best epoch, and the result.

Their model takes trunk tokens to a pair: the embedding h, and the unit vector v that is clustered.
"""

import copy
import math
import statistics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssr2_vlc import adaptive, baselines, cluster, rta, system
from ssr2_vlc.cluster import estimate_k, known_first
from ssr2_vlc.config import Settings
from ssr2_vlc.datasets import Sets
from ssr2_vlc.experiment import Run
from ssr2_vlc.features.cache import CachedImages
from ssr2_vlc.features.retrieval import Words
from ssr2_vlc.outputs import Outcome


def validate(v: Tensor, labels: Tensor, held: Tensor | None, n_old: int, seed: int, rule: str) -> dict[str, float]:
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


def best_epoch(settings: Settings, log: list[dict[str, Any]], holds_out: bool = False) -> dict[str, Any]:
    """The log's line for the epoch with the best validation accuracy. Epoch 0 has a head start of one standard error."""
    if settings.method == "gcd" and settings.recipe == "paper":  # GCD reports its last
        return log[-1]
    if holds_out and settings.recipe == "paper":  # a few held-out images are all right long before training is done
        log = log[::-1]
    return max(log, key=lambda record: record["validation"] + record["standard_error"] * (record["epoch"] == 0))


def agreed_k(log: list[dict[str, Any]], chosen: dict[str, Any]) -> int:
    """The median K of the epochs that validate within one standard error of the chosen one: trees differ by chance."""
    least = chosen["validation"] - chosen["standard_error"]
    return statistics.median_high(record["k"] for record in log if record["validation"] >= least)


def clustered(model: nn.Module, images: CachedImages) -> Tensor:
    """Every image's v (N, d)."""
    return images.embed(lambda tokens: model(tokens)[1])


class Selection:
    """Keeps a copy of the best epoch's model beside the one in training. `held` (N,) marks labels that training does not see."""

    def __init__(self, run: Run, model: nn.Module, tokens: Sets[CachedImages], words: Words | None, held: Tensor | None) -> None:
        self.run = run
        self.settings = run.settings
        self.tokens = tokens
        self.words = words
        self.held = held
        self.model = model
        self.best: Any = copy.deepcopy(model)
        self.models = nn.ModuleDict({"now": model, "best": self.best})  # for checkpoints

    def _validate(self, v: Tensor, rule: str) -> dict[str, float]:
        labels, n_old = self.run.images.validation.labels, len(self.run.known_classes)
        return system.on_first(lambda: validate(v, labels, self.held, n_old, self.settings.seed, rule))

    def validate(self) -> dict[str, float]:
        """K and the accuracy, from one Ward tree of the validation set's v."""
        return self._validate(clustered(self.model, self.tokens.validation), self.settings.k_rule)

    def keep_if_best(self) -> None:
        """After an epoch has been recorded."""
        log = self.run.folder.log
        if best_epoch(self.settings, log, self.held is not None) is log[-1]:
            self.best.load_state_dict(self.model.state_dict())

    @torch.no_grad()
    def _embeddings(self, images: CachedImages) -> dict[str, Tensor]:
        """The best epoch's v and, where there is text, t."""
        h, v = images.embed(lambda tokens: torch.cat(self.best(tokens), 1)).chunk(2, 1)
        is_only_validated = images is not self.tokens.pool and not self.settings.inductive
        if not (self.words and self.settings.has_text) or is_only_validated:
            return {"image": v.contiguous()}
        t = [self._attend(h[rows], images, rows)[1].cpu() for rows in torch.arange(len(h)).split(4096)]
        return {"image": v.contiguous(), "text": torch.cat(t)}

    def _attend(self, h: Tensor, images: CachedImages, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """These rows' words (n, k), their text prototypes t, and the attention that each word gets."""
        words = self.words
        assert words
        queries = words.queries[self.tokens.index(images)][rows] if words.cached_queries else F.normalize(h, dim=1)
        found = rta.nearest(queries, words.keys, self.settings.num_words)
        t, attention = self.best.text(h.to(words.keys.device), words.keys[found])
        return found, t, attention

    @torch.no_grad()
    def _examples(self, words: Words) -> list[dict[str, Any]]:
        rows = cluster.sample(len(self.tokens.scored), 8)
        (tokens,) = self.tokens.scored.stream([torch.stack([rows, torch.zeros_like(rows)], 1)])
        found, _, attention = self._attend(self.best(tokens)[0], self.tokens.scored, rows)
        return [
            {"row": row, "words": [words.memory[i] for i in index], "attention": weights}
            for row, index, weights in zip(rows.tolist(), found.tolist(), attention.tolist(), strict=True)
        ]

    def _cluster(self, v: Sets[Tensor], k: int) -> tuple[dict[str, Any], dict[str, Tensor], dict[str, Any]]:
        """Cluster the pool -> the outcome's fields for the scored images, the checkpoint's tensors, and results.json's entries"""
        settings, pool = self.settings, self.run.pool
        if settings.recipe == "adaptive":
            fit = adaptive.discover(settings, v.pool, pool, k)
            answers = fit.model.sort(v.scored) if settings.inductive else fit.answers
            fields = {"clusters": answers.clusters, "confidence": answers.confidence, "answers": answers}
            return fields, fit.model.tensors(), {"ingredients": adaptive.ingredients(settings, fit)}
        own, centres = system.on_first(lambda: baselines.final_clustering(settings.method, v.pool, pool.labels, k, settings.seed))
        nearest, confidence = cluster.place(v.scored, centres)
        keeps_own = settings.method == "ward" and not settings.inductive  # the tree's clusters are not those of their means
        return {"clusters": own if keeps_own else nearest, "confidence": confidence}, {"rule.centres": centres}, {}

    def outcome(self, frozen: Sets[Tensor]) -> tuple[Outcome, dict[str, Tensor]]:
        """The best epoch's v is clustered, with the estimate of K unless one was given. Also returns what predict.py needs."""
        settings, run, words = self.settings, self.run, self.words
        embeddings = self.tokens.map(self._embeddings)
        v = embeddings.map(lambda z: z["image"])
        chosen = best_epoch(settings, run.folder.log, self.held is not None)
        of_trees = chosen["k"] if settings.k_rule == "accuracy" else agreed_k(run.folder.log, chosen)
        estimate = of_trees
        if settings.recipe == "adaptive" and settings.k_rule != "accuracy":
            estimate = adaptive.discover(settings, v.pool, run.pool, None, len(run.known_classes)).n_classes.k
        k = run.k or estimate
        fields, stored, choices = self._cluster(v, k)

        other_rule = "accuracy" if settings.k_rule == "silhouette" else "silhouette"
        summary = choices | {"best_epoch": chosen["epoch"], "k_estimate": estimate}
        summary["k_by_rule"] = {settings.k_rule: of_trees, other_rule: self._validate(v.validation, other_rule)["k"]}
        # The validation set plays no part in what follows.
        before = frozen._replace(validation=frozen.pool).map(lambda z: {"image": z})
        compared = before
        if words:
            text = words.queries._replace(validation=words.queries.pool).map(
                lambda queries: rta.mean_words(queries, words.keys, settings.num_words)
            )
            before = before.map(lambda z, t: z | {"text": t}, text)
            compared = before if settings.has_text else compared
            summary["removed"] = {"words": words.removed}
            summary["examples"] = self._examples(words) if settings.has_text else []
        outcome = Outcome(
            k=k,
            embeddings=embeddings,
            frozen=before.scored,
            untrained=baselines.frozen_clusters(compared, run.pool.labels, k, settings.seed),
            vocabulary=words.vocabulary if words else None,
            summary=summary,
            cluster_at=lambda k: self._cluster(v, k)[0]["clusters"],
            **fields,
        )
        return outcome, stored
