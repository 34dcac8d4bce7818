"""What the training loops share: an epoch's batches, several processes, learning rates, and the log of the loss."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from ssr2_vlc import system
from ssr2_vlc.data import balanced_batches
from ssr2_vlc.features.cache import CachedImages
from ssr2_vlc.features.loader import Loader
from ssr2_vlc.features.views import Views, image_embedding
from ssr2_vlc.settings import Common
from ssr2_vlc.system import T, UserError, say

CHECK_EVERY = 50  # steps; looking at a loss waits for the GPU, so it is done seldom
LONG = 3600  # seconds; a longer run is told of cheaper flags
FRESH_FLOPS = 80e9  # an image in an epoch: what a fresh step on CLIP ViT-B/16 takes, at the speed of a large matrix product
_CURE = "lower --lr and --encoder-lr, or in fp16 give --precision fp32; and give another --out"


# Batches. One of B images has 2B rows: all first views, then all second views.


class Draw(NamedTuple):
    """All that is random about a batch."""

    rows: np.ndarray  # (2B, 3): the image's index, the view's number and the typo variant's number
    swap: Tensor  # (B,): whether an image's two views exchange their words


class Batch(NamedTuple):
    images: Tensor  # (2B,): indices into the pool
    labels: Tensor  # (2B,), -1 for none
    swap: Tensor  # (B,)
    # On the device, for this process's share of the rows, and None where the method has not asked for it:
    tokens: Any = None  # (n, T, d): the image trunk's output
    pixels: Any = None  # (n, S, S, 3), 8-bit: its input
    prompts: Any = None  # the text trunk's output, as `PromptTokens`
    queries: Any = None  # (n, d): the retriever's output, where it finds VLC's words


def draw_views(rng: np.random.Generator, n: int, kept: int, plain_first: bool = False) -> np.ndarray:
    """Numbers (2n,) for two different views of n items.

    View 0 is the item itself, and 1 to `kept` are reused. With kept = 0 each view is new.
    """
    if kept == 0:
        first, second = rng.integers(2**20, 2**62, (2, n))
        first = first * (not plain_first)
    else:
        first = rng.integers(0, 1 if plain_first else kept + 1, n)
        second = (first + rng.integers(1, kept + 1, n)) % (kept + 1)
    return np.concatenate([first, second])


def draw_epoch(
    settings: Common, labels: Tensor, epoch: int, plain_first: bool = False, unlabelled_weight: float = 1.0
) -> list[Draw]:
    """An epoch depends only on the seed and its number, so a resumed run and every process draw the same.

    plain_first: an image's first view is the image itself. unlabelled_weight: as in `data.balanced_batches`.
    """
    rng = np.random.default_rng([settings.seed, epoch])
    draws = []
    for images in balanced_batches(labels >= 0, settings.batch_size, rng, unlabelled_weight):
        views = draw_views(rng, len(images), settings.views, plain_first)
        typos = draw_views(rng, len(images), settings.typos)
        swap = torch.from_numpy(rng.random(len(images)) < 0.5)
        draws.append(Draw(np.stack([np.tile(images.numpy(), 2), views, typos], 1), swap))
    return draws


def embed_augmented(settings: Common, images: Loader, model: Callable[..., Any], epoch: int, count: int) -> Tensor:
    """Before an epoch: the model's embedding of one augmented view of every image (N, d), or if `count` is 2, of two (2N, d)."""
    rng = np.random.default_rng([settings.seed, epoch, 1])
    views = torch.from_numpy(draw_views(rng, len(images), settings.views, plain_first=count == 1)).view(2, -1)
    return torch.cat([images.embed(model, numbers, image_embedding) for numbers in views[-count:]])


class Batches:
    """A run's batches. The loader is given all the remaining epochs' at once, so that it is ahead at an epoch's start too."""

    def __init__(self, settings: Common, views: Views, queries: CachedImages | None = None) -> None:
        self.settings = settings
        self.queries = queries
        pool = views.images.pool
        self.fields = ["pixels" if views.gives_pixels else "tokens"]  # of a `Batch`
        inputs = list(pool.inputs)
        if views.text:
            self.fields.append("prompts")
        if queries:
            self.fields.append("queries")
            inputs.append(queries.as_input())
        self.loader = Loader(inputs, len(pool), pool.device, 2 * settings.batch_size // system.size())
        self.steps = max(1, len(pool) // settings.batch_size)
        self._expected: tuple[Any, ...] = ()  # the arguments with which the next epoch has been begun

    def _begin(self, epoch: int, labels: Tensor, drawing: dict[str, Any]) -> None:
        epochs = range(epoch, max(epoch + 1, self.settings.epochs))
        self._draws, ahead = itertools.tee(draw for each in epochs for draw in draw_epoch(self.settings, labels, each, **drawing))
        self._inputs = self.loader.stream(system.share(draw.rows) for draw in ahead)

    def _next(self, labels: Tensor) -> Batch:
        draw = next(self._draws)
        images = torch.from_numpy(draw.rows[:, 0].copy())
        return Batch(images, labels[images], draw.swap, **dict(zip(self.fields, next(self._inputs), strict=True)))

    def epoch(self, epoch: int, labels: Tensor, **drawing: Any) -> Iterator[Batch]:
        """drawing: the options of `draw_epoch`."""
        arguments = (labels >= 0).numpy().tobytes(), drawing
        if self._expected != (epoch, *arguments):
            self._begin(epoch, labels.clone(), drawing)
        self._expected = ()
        for _ in system.progress(range(self.steps), "training"):
            yield self._next(labels)
        if epoch + 1 < self.settings.epochs:
            self._expected = epoch + 1, *arguments


# Several processes. Each draws the same batch and embeds its own share of the rows. The embeddings are gathered with their
# gradients, because the rate and contrastive losses couple the whole batch.


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor) -> Tensor:
        parts = [torch.empty_like(part) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, part)
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        # Every process computes the whole loss, so each holds this same gradient; `average_gradients` divides the factor out.
        return grad.chunk(dist.get_world_size())[dist.get_rank()] * dist.get_world_size()


def gather(output: T, n: int) -> T:
    """All n rows of each tensor in a model's output, from every process's share."""
    if not dist.is_initialized():
        return output
    return system.map_tensors(lambda part: _Gather.apply(part.contiguous())[:n], output)


def average_gradients(parameters: Iterable[Tensor]) -> None:
    if dist.is_initialized():
        grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
        flat = torch.cat([grad.flatten() for grad in grads]) / dist.get_world_size()
        dist.all_reduce(flat)
        for grad, part in zip(grads, flat.split([grad.numel() for grad in grads]), strict=True):
            grad.copy_(part.view_as(grad))


# The optimiser


def parameter_groups(settings: Common, model: nn.Module, decays_vectors: bool = True) -> list[dict[str, Any]]:
    """For any torch optimiser. The parameters under `model.tails` have the towers' learning rate.

    decays_vectors: weight decay reaches biases and gains too.
    """
    groups: dict[tuple[bool, bool], dict[str, Any]] = {}
    for name, parameter in model.named_parameters():
        in_tower = name.startswith("tails.")
        decays = decays_vectors or parameter.ndim != 1
        group = {
            "params": [],
            "lr": settings.encoder_lr if in_tower else settings.lr,
            "weight_decay": settings.weight_decay if decays else 0,
            "constant": in_tower and not settings.cosine_encoder,
        }
        groups.setdefault((in_tower, decays), group)["params"].append(parameter)
    return list(groups.values())


def set_rates(optimizer: torch.optim.Optimizer, settings: Common, epoch: int, floor: float = 1e-3) -> None:
    """The learning rates fall on a cosine to `floor` times their first values, the towers' only with --cosine-encoder."""
    cosine = floor + (1 - floor) * (1 + math.cos(math.pi * epoch / settings.epochs)) / 2
    for group in optimizer.param_groups:
        first = group.setdefault("initial_lr", group["lr"])
        group["lr"] = first if group.get("constant") else first * cosine


# The log


def _duration(seconds: float) -> str:
    for unit, length in [("days", 86400), ("hours", 3600), ("minutes", 60)]:
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{max(seconds, 2):.0f} seconds"


def forecast_on_cpu(settings: Common, n_images: int, dtype: torch.dtype) -> None:
    """Before anything is downloaded or cached: how long the paper preset's fresh augmentations will take on this CPU."""
    x, times = torch.ones(1024, 1024, dtype=dtype), []
    for _ in range(3):
        started = time.perf_counter()
        x @ x
        times.append(time.perf_counter() - started)
    seconds = settings.epochs * n_images * FRESH_FLOPS * min(times) / (2 * 1024**3)
    say(f"--preset paper will take roughly {_duration(seconds)} on this CPU; --preset clip is far faster")


def draw_curves(board: Any, group: str, values: Mapping[str, float | None], step: int) -> None:
    """`board` is TensorBoard's writer, or None."""
    for name, value in values.items():
        if board and value is not None:
            board.add_scalar(f"{group}/{name}", value, step)


class LossLog:
    """The steps' loss terms. It stops the run if one is not finite, and after the first steps says how long the run will take."""

    def __init__(self, settings: Common, board: Any = None) -> None:
        self.settings = settings
        self.board = board
        self.has_forecast = False
        self.history: list[tuple[list[str], Tensor]] = []  # each step's terms in this epoch, still on the device

    def start(self, epoch: int, steps: int) -> None:
        self.epoch = epoch
        self.steps = steps
        self.times = [time.perf_counter()]  # of the start, and of each step's end
        self.history = []
        self.checked: list[dict[str, float]] = []  # the first steps' terms, as numbers

    def add(self, terms: Mapping[str, Tensor]) -> None:
        values = torch.stack([term.detach().float() for term in terms.values()])
        self.history.append((list(terms), values))
        is_due = len(self.history) % CHECK_EVERY == 0 or len(self.history) == self.steps
        if is_due:
            self._check()
        self.times.append(time.perf_counter())
        if not self.has_forecast and (is_due or values.is_cpu):  # or else the GPU has not caught up
            self._forecast()

    def _check(self) -> None:
        waiting = self.history[len(self.checked) :]
        values = iter(torch.cat([x for _, x in waiting]).tolist() if waiting else [])
        for names, _ in waiting:
            terms = dict(zip(names, values, strict=False))
            self.checked.append(terms)
            for name, value in terms.items():
                if not math.isfinite(value):
                    raise UserError(f"the loss term {name} is not finite in epoch {self.epoch + 1}: {_CURE}")
            draw_curves(self.board, "loss", terms | {"total": sum(terms.values())}, self.epoch * self.steps + len(self.checked))

    def _forecast(self) -> None:
        settings, done = self.settings, len(self.history)
        if done < min(3, self.steps) and self.times[-1] - self.times[0] < 20:
            return
        self.has_forecast = True
        pace = np.diff(self.times[1:] if done > 1 else self.times).mean()  # the first step warms up
        left = pace * ((settings.epochs - self.epoch) * self.steps - done)
        say(f"{pace:.2g} s a step: expect about {_duration(left)} of training, and the evaluations")
        if left > LONG:
            ways = []
            if not settings.views:
                typos = " --typos 4" if "typos" in settings.flags() else ""
                ways.append(f"--views 4{typos}, which reuses augmentations")
            if self.history[-1][1].is_cpu and settings.preset != "small":
                ways.append("--preset clip" if settings.preset == "paper" else "--preset small")
            say(f"to make that shorter, give {', or '.join([*ways, 'fewer --epochs'])}")

    def means(self, model: nn.Module) -> dict[str, float]:
        """The epoch's mean loss, each term's mean over the steps that had it, and the seconds."""
        self._check()
        if not torch.stack([parameter.isfinite().all() for parameter in model.parameters()]).all():
            raise UserError(f"the weights are not finite after epoch {self.epoch + 1}: {_CURE}")
        means = {"loss": statistics.fmean(sum(terms.values()) for terms in self.checked)}
        for name in dict.fromkeys(name for terms in self.checked for name in terms):
            means[name] = statistics.fmean(terms[name] for terms in self.checked if name in terms)
        return means | {"seconds": time.perf_counter() - self.times[0]}
