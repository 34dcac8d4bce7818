"""An epoch's batches, SGD with its schedule, and the account of the loss terms."""

import math
import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import parallel
from cache import Views, draw_views
from console import progress
from data import balanced_batches
from run import Board, RunError
from settings import Settings
from text import Prompts

from .forecast import Forecast

CHECK_EVERY = 50  # steps; looking at a loss waits for the GPU, so it is done seldom
_CURE = "lower --lr and --encoder-lr, or in fp16 give --precision fp32; and give another --out"


class Batch(NamedTuple):
    """2B rows: all first views, then all second views."""

    rows: Tensor  # (2B, 2): the image's index and the view's number
    typos: Tensor  # (2B,): the typo variant's number
    swap: Tensor  # (B,): whether an image's two views exchange their words

    @property
    def images(self) -> Tensor:
        return self.rows[:, 0]


def draw_batches(s: Settings, labels: Tensor, epoch: int) -> list[Batch]:
    """An epoch depends only on the seed and its number, so a resumed run and every process draw the same."""
    rng = np.random.default_rng([s.seed, epoch])
    batches = []
    for images in balanced_batches(labels >= 0, s.batch_size, rng):
        views = draw_views(rng, len(images), s.views, s.rules.plain_first_view)
        typos = draw_views(rng, len(images), s.typos)
        swap = torch.from_numpy(rng.random(len(images)) < 0.5)
        batches.append(Batch(torch.stack([images.repeat(2), views], 1), typos, swap))
    return batches


def own_rows(batches: list[Batch]) -> list[Tensor]:
    """This process's share of each batch."""
    return [parallel.share(batch.rows) for batch in batches]


def with_tokens(batches: list[Batch], views: Views, epoch: int, prompts: Prompts | None = None) -> Iterable[tuple[Batch, Tensor]]:
    """Each batch and the trunk tokens of this process's share of it, under a progress bar. `prompts` are told what is coming."""
    if prompts:
        prompts.expect((parallel.share(batch.images), parallel.share(batch.typos)) for batch in batches)
    return progress(zip(batches, views.stream(own_rows(batches)), strict=True), f"epoch {epoch + 1}", len(batches))


def make_optimizer(s: Settings, model: nn.Module) -> torch.optim.SGD:
    """The parameters under `model.tails` have the towers' learning rate."""
    groups: dict[tuple[bool, bool], list[Tensor]] = {}
    for name, parameter in model.named_parameters():
        in_tower = name.startswith("tails.")
        decays = s.rules.decays_vectors or parameter.ndim != 1
        groups.setdefault((in_tower, decays), []).append(parameter)
    described = [
        {"params": parameters, "tower": in_tower, "weight_decay": s.weight_decay if decays else 0}
        for (in_tower, decays), parameters in groups.items()
    ]
    return torch.optim.SGD(described, s.lr, s.momentum)


def set_rates(optimizer: torch.optim.Optimizer, s: Settings, epoch: int) -> None:
    """The learning rates fall on a cosine to a thousandth, the towers' only with --cosine-encoder."""
    cosine = 1e-3 + (1 - 1e-3) * (1 + math.cos(math.pi * epoch / s.epochs)) / 2
    for group in optimizer.param_groups:
        if group["tower"]:
            group["lr"] = s.encoder_lr * (cosine if s.cosine_encoder else 1)
        else:
            group["lr"] = s.lr * cosine


def _parameters(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class LossLog:
    """One epoch's loss terms. It stops the run if one is not finite, and hands each step's to the live curves."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        epoch: int,
        steps: int,
        board: Board | None = None,
        forecast: Forecast | None = None,
    ) -> None:
        self.optimizer = optimizer
        self.epoch = epoch
        self.steps = steps
        self.board = board or Board()
        self.forecast = forecast
        self.started = time.perf_counter()
        self.names: list[str] = []
        self.history: list[Tensor] = []  # each step's values, still on the device
        self.checked = 0

    def add(self, terms: Mapping[str, Tensor]) -> None:
        self.names = list(terms)
        self.history.append(torch.stack([term.detach().float() for term in terms.values()]))
        done = len(self.history)
        due = done % CHECK_EVERY == 0 or done == self.steps
        if due:
            self._check()
        if self.forecast:
            self.forecast.step(self.epoch, done, self.steps, self.started, caught_up=due or self.history[-1].is_cpu)

    def _check(self) -> None:
        for values in torch.stack(self.history[self.checked :]).tolist():
            self.checked += 1
            terms = dict(zip(self.names, values, strict=True))
            for name, value in terms.items():
                if not math.isfinite(value):
                    raise RunError(f"the loss term {name} is not finite in epoch {self.epoch + 1}: {_CURE}")
            self.board.add("loss", terms | {"total": sum(values)}, self.epoch * self.steps + self.checked)

    def means(self) -> dict[str, float]:
        """Of each term and of their sum, with the epoch's seconds."""
        if not all(parameter.isfinite().all() for parameter in _parameters(self.optimizer)):
            raise RunError(f"the weights are not finite after epoch {self.epoch + 1}: {_CURE}")
        means = dict(zip(self.names, torch.stack(self.history).mean(0).tolist(), strict=True))
        return {"loss": sum(means.values()), **means, "seconds": time.perf_counter() - self.started}


def descend(optimizer: torch.optim.Optimizer, terms: Mapping[str, Tensor]) -> Tensor:
    """One step on the sum of the terms. Returns their values, still on the device."""
    values = torch.stack([term.float() for term in terms.values()])
    optimizer.zero_grad()
    values.sum().backward()
    parallel.average_gradients(_parameters(optimizer))
    optimizer.step()
    return values.detach()


def train_epoch(
    s: Settings, optimizer: torch.optim.Optimizer, epoch: int, steps: Iterable[Mapping[str, Tensor]], total: int
) -> dict[str, float]:
    """A whole epoch, for a loop that need not show its steps: descend on each step's terms, and return their means."""
    set_rates(optimizer, s, epoch)
    log = LossLog(optimizer, epoch, total)
    for terms in progress(steps, f"epoch {epoch + 1}", total):
        descend(optimizer, terms)
        log.add(terms)
    return log.means()
