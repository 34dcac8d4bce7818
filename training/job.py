"""What a method is given, and what it gives back."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

import discovery
import parallel
import rta
from backend import Backend, Images
from cluster import estimate_k, sample
from console import say
from run import Run, save
from settings import Settings, option
from text import Vocabulary
from text.naming import Named

from .earlier import EarlierRun
from .forecast import Forecast
from .sgd import LossLog

WATCHED = 10_000  # images that --curves follows


def neighbours(z: Tensor, k: int, rows: Tensor | None = None) -> Tensor:
    """The k nearest other rows of each unit row, or of `rows`. Images with the same text tie, so a row need not come first."""
    rows = torch.arange(len(z)) if rows is None else rows
    found = rta.nearest(z[rows.to(z.device)], z, k + 1).cpu()
    itself_last = (found == rows[:, None]).argsort(dim=1, stable=True)
    return found.gather(1, itself_last[:, :-1])


@dataclass(frozen=True)
class Job:
    """All that a method is given. No label of an unlabelled image is here."""

    s: Settings
    backend: Backend
    run: Run
    pool: Images
    validation: Images  # the pool itself where there is no other
    scored: Images  # the pool itself, or in the inductive setting the test split
    k: int | None  # None: estimate it
    n_old: int
    dropped_names: list[str]  # for --drop-class-names
    earlier: EarlierRun | None = None  # for --init-from
    junk: Tensor | None = None  # (N,): the pool's photos that their owner has marked as junk
    staying: Tensor | None = None  # (N,): the clusters of a --previous run with the same labels, -1 for added photos

    @property
    def settings(self) -> Settings:
        return self.s

    @property
    def watched(self) -> bool:
        """Whether --curves is on, and there is a ground truth to score them by."""
        return self.settings.curves and bool(self.settings.dataset)

    def without_class_names(self, entries: list[str], single_words: bool = False) -> list[str]:
        if not self.dropped_names:
            return entries
        kept = rta.without_names(entries, self.dropped_names, single_words)
        if not kept:
            raise rta.LexiconError("--drop-class-names leaves no text to retrieve: give a larger lexicon")
        return kept

    def discover(self, x: Tensor, labels: Tensor, k: int | None, **options: Any) -> discovery.Fit:
        """discover.py's clustering of the pool's embeddings, under this run's switches."""
        settings = self.settings
        balance = {"auto": None, "on": True, "off": False}[settings.balance]
        switches = discovery.Switches(settings.whiten != "off", settings.smooth != "off", balance)
        return discovery.fit(x, labels, k, settings.seed, switches=switches, junk=self.junk, **options)

    def number_of_classes(self, z: Tensor) -> int:
        """The given K, or else its estimate from the pool's unit embeddings."""
        seed, rule = self.settings.seed, self.settings.k_rule
        if self.settings.discovers and not self.k and rule != "accuracy":
            return parallel.on_first(lambda: self.discover(z, self.pool.labels, None).n_classes.k)
        return self.k or parallel.on_first(lambda: estimate_k(z, self.pool.labels, self.n_old, seed=seed, rule=rule).k)

    def initialise(self, model: nn.Module) -> set[str]:
        """Give the model the layers of the --init-from run, if there is one, and return their names."""
        return self.earlier.load_into(model, self.backend) if self.earlier else set()

    def adjust(self, **values: Any) -> Settings:
        """The settings with a recipe's changes, which are told, and recorded in config.json."""
        changed = {name: value for name, value in values.items() if value != getattr(self.settings, name)}
        for name, value in changed.items():
            say(f"the recipe changes {option(name)} from {getattr(self.settings, name):g} to {value:.3g}")
        self.run.config["in_effect"] = changed
        return replace(self.settings, **changed)

    def confirm_weights(self) -> None:
        self.run.confirm("weights", dict(self.backend.weights), "pretrained weights or in another precision")
        self.run.config["precision"] = self.backend.precision

    def resume(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
        """The number of epochs already done."""
        self.confirm_weights()
        done = self.run.resume(model, optimizer)
        if done:
            say(f"going on after epoch {done}")
        return done

    @functools.cached_property
    def _forecast(self) -> Forecast:
        return Forecast(self.settings, self.backend.device.type == "cpu")

    def loss_log(self, optimizer: torch.optim.Optimizer, epoch: int, steps: int) -> LossLog:
        return LossLog(optimizer, epoch, steps, self.run.board, self._forecast)

    def record(self, **values: Any) -> None:
        self.run.log.append(values)
        self.run.board.add("epoch", {name: value for name, value in values.items() if name != "epoch"}, values.get("epoch", 0))
        say("  ".join(f"{name} {value:.4g}" for name, value in values.items()))

    def watch(self, epoch: int, z: Mapping[str, Tensor], clusters: Tensor) -> None:
        """Write down the clusters of some unlabelled images, and their neighbours among all, to be scored outside the method."""
        if parallel.rank() > 0:
            return
        loose = (self.pool.labels < 0).nonzero()[:, 0]
        some = sample(len(loose), WATCHED)
        graphs = {name: loose[neighbours(self.backend.put(x[loose]), 10, some)].int() for name, x in z.items()}
        content = graphs | {"rows": loose[some], "clusters": clusters[loose[some]]}
        save(self.run.folder / "curves" / f"{epoch:05d}.safetensors", content, {"neighbours_are_pool_rows": True})


@dataclass(frozen=True)
class Outcome:
    """A method's result. Tensors have a row for each scored image."""

    k: int
    clusters: Tensor
    confidence: Tensor
    baseline: Tensor  # the clusters of semi-supervised k-means on the frozen image features
    embeddings: dict[str, Tensor]  # unit rows, by modality
    frozen: dict[str, Tensor]  # the same before training
    vocabulary: Vocabulary | None
    facts: dict[str, Any] = field(default_factory=dict)  # for results.json
    cluster_at: Callable[[int, bool], Tensor] | None = None  # the final clustering at any K, given (True) or estimated
    unscored: list[dict[str, Tensor]] = field(default_factory=list)  # if inductive: the pool's and validation set's embeddings
    answers: discovery.Answers | None = None  # the same clusters and confidences, with outliers, seconds and bursts
    naming: Callable[[list[str]], Named] | None = None  # known classes' names -> all names and words, in place of `vocabulary`
