"""A model's inputs, batch by batch. For a GPU, a `DataLoader`'s workers do the CPU's part ahead of time.

A batch is asked for by its rows (n, 3): each has an image's index, a view's number and a typo variant's number.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from ssr2_vlc import system
from ssr2_vlc.data import DataError
from ssr2_vlc.system import UserError, progress, say

PREFETCH = 2  # batches that each worker is ahead by
FEW = 2  # batches, up to which a pass starts no worker


class Input(NamedTuple):
    """How one argument of a model is made."""

    prepare: Callable[[np.ndarray], Any]  # rows -> the CPU's part. It touches no GPU, and can be pickled
    complete: Callable[[Any], Any]  # that part -> the argument, on the device
    row_bytes: int = 0  # the most that a worker returns
    on_device: int = 0  # the views with lower numbers need no work on the host


class _Work(Dataset[Any]):
    """What a worker does."""

    def __init__(self, inputs: Sequence[Input]) -> None:
        self.steps = [each.prepare for each in inputs]

    def __getitem__(self, rows: np.ndarray) -> Any:
        try:
            return [prepare(rows) for prepare in self.steps]
        except (DataError, UserError) as error:  # torch would wrap the one line in a traceback
            return error


class _Batches:
    """A sampler whose batches can be exchanged while the workers live on."""

    rows: Iterable[np.ndarray] = ()

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter(self.rows)


def _as_it_is(prepared: Any) -> Any:
    return prepared


@contextlib.contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Without gradients, and a module in eval mode."""
    modes = {layer: layer.training for layer in model.modules()} if isinstance(model, nn.Module) else {}
    try:
        if modes:
            model.eval()
        with torch.no_grad():
            yield
    finally:
        for layer, was_training in modes.items():
            layer.training = was_training


class Loader:
    """Makes the `inputs` of a set of `count` images. Its workers start when first needed, and last as long as it does."""

    def __init__(self, inputs: Sequence[Input], count: int, device: torch.device, batch_size: int = 0) -> None:
        self.inputs = inputs
        self.count = count
        self.device = device
        # A CPU takes few enough images to stay in its caches, unless they have prompts, of which many recur.
        self.batch_size = batch_size or (64 if device.type == "cpu" and len(inputs) == 1 else 256)
        self._batches = _Batches()
        self._loader: DataLoader[Any] | None = None

    def __len__(self) -> int:
        return self.count

    def worker_count(self) -> int:
        """One for each of this process's cores but its own. On a CPU they would only take cores from the step."""
        if self.device.type == "cpu":
            return 0
        batch_bytes = max(1, self.batch_size * sum(each.row_bytes for each in self.inputs))
        wanted = max(1, system.workers() - 1)
        count = int(min(wanted, system.shared_memory() / (2 * (PREFETCH + 1) * batch_bytes)))  # two loaders may be running
        if count < min(wanted, 2):
            say(f"/dev/shm has room for {count} workers, so the GPU will wait for its batches: in Docker, give --shm-size 8g")
        return count

    def _data_loader(self) -> DataLoader[Any]:
        workers = self.worker_count()
        options = {"prefetch_factor": PREFETCH, "persistent_workers": True, "multiprocessing_context": system.PROCESSES}
        return DataLoader(
            _Work(self.inputs),
            batch_size=None,
            sampler=self._batches,
            collate_fn=_as_it_is,
            num_workers=workers,
            pin_memory=self.device.type == "cuda",
            generator=torch.Generator(),  # or it would draw from the model's
            **options if workers else {},
        )

    def prepared(self, batches: Iterable[np.ndarray], is_brief: bool = False) -> Iterator[list[Any]]:
        """The CPU's part of each input, for each batch of rows. is_brief: the work is not worth a worker."""
        if is_brief:
            results: Iterable[Any] = map(_Work(self.inputs).__getitem__, batches)
        else:
            self._batches.rows = batches
            results = self._loader = self._data_loader() if self._loader is None else self._loader
        return map(_checked, results)

    def stream(self, batches: Iterable[np.ndarray], is_brief: bool = False) -> Iterator[list[Any]]:
        """The inputs on the device, for each batch of rows."""
        return map(self._complete, self.prepared(batches, is_brief))

    def _complete(self, prepared: list[Any]) -> list[Any]:
        return [each.complete(part) for each, part in zip(self.inputs, prepared, strict=True)]

    def outputs(
        self,
        model: Callable[..., Any],
        views: Tensor | None = None,
        then: Callable[..., Any] = _as_it_is,
        blocks: int | None = None,
    ) -> Iterator[Any]:
        """then(model(*inputs)) on the CPU, a block of images at a time, of their plain views or of `views` (N,).

        Several processes share each block. blocks: how many, if not all.
        """
        rows = np.zeros((self.count, 3), dtype=np.int64)
        rows[:, 0] = np.arange(self.count)
        rows[:, 1] = 0 if views is None else views.numpy()
        size = self.batch_size * system.size()
        batches = [rows[start : start + size] for start in range(0, self.count, size)][:blocks]
        is_brief = len(batches) <= FEW or rows[:, 1].max() < self.inputs[0].on_device
        stream = self.stream(list(map(system.share, batches)), is_brief)
        for batch in progress(batches, "embedding"):
            with evaluating(model):
                output = system.map_tensors(_on_cpu, then(model(*next(stream))))
            yield system.map_tensors(functools.partial(_joined, len(batch)), *system.from_all(output))

    def embed(
        self, model: Callable[..., Any] = _as_it_is, views: Tensor | None = None, then: Callable[..., Any] = _as_it_is
    ) -> Any:
        """The `outputs` of all images: each tensor in them is (N, ...)."""
        result, start, size = None, 0, self.batch_size * system.size()
        for output in self.outputs(model, views, then):
            if result is None:
                result = system.map_tensors(lambda x: x.new_empty(self.count, *x.shape[1:]), output)
            system.map_tensors(lambda whole, x, start=start: whole[start : start + size].copy_(x), result, output)
            start += size
        return result


class Background(Loader):
    """One piece of CPU work at a time, beside a GPU's. A thread would hold the interpreter's lock against the steps."""

    def __init__(self, device: torch.device) -> None:
        super().__init__([Input(operator.methodcaller("__call__"), _as_it_is)], 0, device)

    def worker_count(self) -> int:
        return min(1, super().worker_count())

    def start(self, work: Any) -> Callable[[], Any]:
        """Returns the function that waits for work()."""
        results = self.prepared([work])
        return lambda: next(results)[0]


def _checked(result: Any) -> list[Any]:
    if isinstance(result, Exception):
        raise result
    return result


def _joined(count: int, *shares: Tensor) -> Tensor:
    return torch.cat(shares)[:count]


def _on_cpu(x: Tensor) -> Tensor:
    return x.float().cpu() if x.is_floating_point() else x.cpu()
