"""Validation after each epoch, which gives K and the epoch that is kept, for a method that clusters its embedding."""

import copy
import functools
import math
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ssr2_vlc import system
from ssr2_vlc.cluster import estimate_k, known_first
from ssr2_vlc.features.views import Views
from ssr2_vlc.run import clustering, endings
from ssr2_vlc.run.experiment import Run
from ssr2_vlc.run.outcome import Outcome
from ssr2_vlc.run.predictor import Predictor

Record = dict[str, Any]  # a line of the log


def hold_out(labels: Tensor, seed: int) -> Tensor:
    """A mask of a fifth of each class's labelled images, rounded so that a class of one or two keeps them all."""
    held = torch.zeros_like(labels, dtype=torch.bool)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    shuffled = labels[order]
    for label in range(int(labels.max()) + 1):
        rows = order[shuffled == label]
        held[rows[: round(len(rows) / 5)]] = True
    return held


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


def most_accurate(log: list[Record]) -> Record:
    """The first of the epochs that validate best. Epoch 0, the frozen embedding, has a head start of one standard error."""
    return max(log, key=lambda record: record["validation"] + record["standard_error"] * (record["epoch"] == 0))


def agreed_k(log: list[Record], chosen: Record) -> int:
    """The median K of the epochs that validate within one standard error of the chosen one: trees differ by chance."""
    least = chosen["validation"] - chosen["standard_error"]
    return statistics.median_high(record["k"] for record in log if record["validation"] >= least)


class Selection:
    """Keeps a copy of the `best` epoch's model beside the one in training. The run must have been started with `validates`.

    model: has `tails`, and `embed` from trunk tokens to the unit rows that are clustered.
    choose: picks an epoch from the log, given whether labels are held out.
    labels: those that training may see. Where there is no test split, some are held out to validate it.
    """

    def __init__(self, run: Run[Any], model: Any, views: Views, choose: Callable[[list[Record], bool], Record]) -> None:
        self.run = run
        self.views = views
        self.choose = choose
        self.model = model
        self.best = copy.deepcopy(model)
        self.held: Tensor | None = None
        self.labels = run.pool.labels
        self.validates_on_pool = views.images.validation is views.images.pool
        if run.settings.epochs and self.validates_on_pool:
            self._hold_labels_out()

    def _hold_labels_out(self) -> None:
        held = hold_out(self.labels, self.run.settings.seed)
        if not held.any():
            system.say("no test split, and no class has three labels to spare one: validating on the labels that training sees")
            return
        count = f"{held.sum():,} of its {(self.labels >= 0).sum():,} labels"
        system.say(f"no test split: validating on the training pool, by {count}, which training does not see")
        self.held = held
        self.labels = self.labels.masked_fill(held, -1)

    def _record(self, epochs: int) -> None:
        run, s = self.run, self.run.settings
        v = self.views.images.validation.embed(self.model.embed)
        labels, n_old = run.images.validation.labels, len(run.known_classes)
        run.record(epochs, **system.on_first(lambda: validate(v, labels, self.held, n_old, s.seed, s.k_rule)))

    def _chosen(self) -> Record:
        return self.choose(self.run.folder.log, self.held is not None)

    def resume(self, optimizer: torch.optim.Optimizer | None = None) -> int:
        """In place of the run's. In the adaptive recipe, the frozen embedding competes as epoch 0."""
        run = self.run
        done = run.resume(nn.ModuleDict({"now": self.model, "best": self.best}), optimizer)
        if not run.folder.log and (clustering.is_adaptive(run.settings) or not run.settings.epochs):
            self._record(0)
        return done

    def validate(self, epochs: int) -> None:
        """Record K and the accuracy, from one Ward tree of the validation set, and keep the model if its epoch is chosen."""
        self._record(epochs)
        latest = self.run.folder.log[-1]
        if self._chosen() is latest:
            self.best.load_state_dict(self.model.state_dict())
        endings.record_curves(self.run, epochs, self.views, self.model.embed, latest["k"] if self.validates_on_pool else None)

    def _k_by_rule(self, v: Tensor) -> dict[str, int]:
        """The pool's K, from its embedding v at the best epoch. A test split may hold other classes than the pool does."""
        run, s = self.run, self.run.settings
        found = {}
        for rule in ("silhouette", "accuracy"):
            if rule == s.k_rule and self.validates_on_pool:  # every epoch has cut the pool's tree
                found[rule] = self._chosen()["k"] if rule == "accuracy" else agreed_k(run.folder.log, self._chosen())
            else:
                estimate = functools.partial(estimate_k, v, run.pool.labels, len(run.known_classes), seed=s.seed, rule=rule)
                found[rule] = system.on_first(estimate).k
        return found

    def outcome(self, find: endings.Find, head: nn.Module | None = None) -> Outcome:
        """The best epoch's embedding, clustered. head: that epoch's layer after the tail, if `embed` has one."""
        run, rule = self.run, self.run.settings.k_rule
        v = self.views.through(self.best.embed)
        k_by_rule = self._k_by_rule(v.pool)
        estimate = k_by_rule[rule]
        if clustering.is_adaptive(run.settings) and rule != "accuracy":
            estimate = run.estimate_k(v.pool)
        outcome = endings.by_clustering(run, self.views, v, find, Predictor(self.best.tails, head), estimate)
        return outcome._replace(summary={**outcome.summary, "best_epoch": self._chosen()["epoch"], "k_by_rule": k_by_rule})
