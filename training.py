"""What the two training loops share: the job and its outcome, SGD with its schedule, and one epoch of steps."""

import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import parallel
import rta
from backend import Backend, Images
from cache import draw_views, progress, say
from cluster import sample
from data import balanced_batches
from run import Run, RunError, save
from settings import Settings

WATCHED = 10_000  # images that --curves follows


def neighbours(z: Tensor, k: int) -> Tensor:
    """Each unit row's k nearest other rows (N, k). Images with the same text tie, so a row need not come first."""
    found = rta.nearest(z, z, k + 1)
    return found.gather(1, (found == torch.arange(len(z))[:, None]).argsort(dim=1, stable=True)[:, :-1])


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

    def without_class_names(self, entries: list[str], single_words: bool = False) -> list[str]:
        if kept := rta.without_names(entries, self.dropped_names, single_words) if self.dropped_names else entries:
            return kept
        raise rta.LexiconError("--drop-class-names leaves no text to retrieve: give a larger lexicon")

    def resume(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
        self.run.confirm("weights", self.backend.weights, "pretrained weights or in another precision")
        self.run.config["precision"] = self.backend.precision
        if done := self.run.resume(model, optimizer):
            say(f"going on after epoch {done}")
        return done

    def record(self, **values: Any) -> None:
        self.run.log.append(values)
        say("  ".join(f"{name} {value:.4g}" for name, value in values.items()))

    def watch(self, epoch: int, z: Mapping[str, Tensor], clusters: Tensor) -> None:
        """Keep this epoch's clusters and nearest neighbours of the unlabelled images, to be scored when training is over."""
        if parallel.rank() == 0:
            rows = (self.pool.labels < 0).nonzero()[:, 0]
            rows = rows[sample(len(rows), WATCHED)]
            graphs = {name: neighbours(x[rows], 10).short() for name, x in z.items()}
            save(self.run.folder / "curves" / f"{epoch:05d}.safetensors", graphs | {"rows": rows, "clusters": clusters[rows]}, {})


class Vocabulary(NamedTuple):
    """What clusters are named from: the scored images' unit queries (N, d) and the entries' unit keys (m, d)."""

    queries: Tensor
    keys: Tensor
    entries: list[str]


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


class Batch(NamedTuple):
    """2B rows: all first views, then all second views."""

    rows: Tensor  # (2B, 2): the image's index and the view's number
    typos: Tensor  # (2B,): the typo variant's number
    swap: Tensor  # (B,): whether VLC's two views exchange their words

    @property
    def images(self) -> Tensor:
        return self.rows[:, 0]


def draw_batches(s: Settings, labels: Tensor, epoch: int) -> list[Batch]:
    """An epoch depends only on the seed and its number, so a resumed run and every process draw the same."""
    rng, batches = np.random.default_rng([s.seed, epoch]), []
    for images in balanced_batches(labels >= 0, s.batch_size, rng):
        views, typos = draw_views(rng, len(images), s.views, plain_first=s.method == "vlc"), draw_views(rng, len(images), s.typos)
        batches.append(Batch(torch.stack([images.repeat(2), views], 1), typos, torch.from_numpy(rng.random(len(images)) < 0.5)))
    return batches


def make_optimizer(s: Settings, model: nn.Module) -> torch.optim.SGD:
    """The parameters under `model.tails` learn at the towers' rate. SimGCD alone spares vectors from weight decay."""
    groups: dict[tuple[bool, bool], list[Tensor]] = {}
    for name, parameter in model.named_parameters():
        groups.setdefault((name.startswith("tails."), s.method == "simgcd" and parameter.ndim == 1), []).append(parameter)
    described = [
        {"params": p, "tower": tower, "weight_decay": 0 if spared else s.weight_decay} for (tower, spared), p in groups.items()
    ]
    return torch.optim.SGD(described, s.lr, s.momentum)


def set_rates(optimizer: torch.optim.Optimizer, s: Settings, epoch: int) -> None:
    cosine = 1e-3 + (1 - 1e-3) * (1 + math.cos(math.pi * epoch / s.epochs)) / 2
    for group in optimizer.param_groups:
        group["lr"] = s.encoder_lr * (cosine if s.cosine_encoder else 1) if group["tower"] else s.lr * cosine


def descend(optimizer: torch.optim.Optimizer, terms: Mapping[str, Tensor]) -> Tensor:
    """One step on the sum of the terms. Returns their values, still on the device."""
    values = torch.stack([term.float() for term in terms.values()])
    optimizer.zero_grad()
    values.sum().backward()
    parallel.average_gradients(parameter for group in optimizer.param_groups for parameter in group["params"])
    optimizer.step()
    return values.detach()


def train_epoch(
    s: Settings, optimizer: torch.optim.Optimizer, epoch: int, steps: Iterable[Mapping[str, Tensor]], total: int
) -> dict[str, float]:
    """Descend on each step's loss terms, and return their means."""
    set_rates(optimizer, s, epoch)
    started, history, checked = time.perf_counter(), [], 0
    cure = "lower --lr and --encoder-lr, and give another --out"
    for terms in progress(steps, f"epoch {epoch + 1}", total):
        history.append(descend(optimizer, terms))
        if len(history) % 50 == 0 or len(history) == total:  # looking waits for the GPU, so it is done seldom
            for _, term in (~torch.stack(history[checked:]).isfinite()).nonzero()[:1].tolist():
                raise RunError(f"the loss term {list(terms)[term]} is not finite in epoch {epoch + 1}: {cure}")
            checked = len(history)
    if not all(parameter.isfinite().all() for group in optimizer.param_groups for parameter in group["params"]):
        raise RunError(f"the weights are not finite after epoch {epoch + 1}: {cure}")
    means = dict(zip(terms, torch.stack(history).mean(0).tolist(), strict=True))
    return {"loss": sum(means.values()), **means, "seconds": time.perf_counter() - started}
