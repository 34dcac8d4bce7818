"""Several processes under `torchrun`. In a single process every function here does the obvious nothing.

Every process draws the same batch and embeds its own share of the rows. The embeddings are gathered with their gradients,
because the rate and contrastive losses couple the whole batch.
"""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from threadpoolctl import threadpool_limits
from torch import Tensor

import hardware

T = TypeVar("T")
R = TypeVar("R")


def start(device: torch.device) -> torch.device:
    """Join the process group if `torchrun` made one, and return this process's device."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        if device.type == "cuda":
            device = torch.device("cuda", device.index or int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(device)
        # The others wait while the first process clusters or writes, which takes long on a large set.
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=6))
    return device


def stop() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def share(rows: Tensor) -> Tensor:
    """This process's rows. Shares are of equal length: the last row is repeated to fill them, and `gather` drops the repeats."""
    each = -(-len(rows) // size())
    return (
        rows[torch.arange(rank() * each, (rank() + 1) * each, device=rows.device).clamp(max=len(rows) - 1)]
        if size() > 1
        else rows
    )


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor) -> Tensor:
        parts = [torch.empty_like(part) for _ in range(size())]
        dist.all_gather(parts, part)
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        # Every process computes the whole loss, so each holds this same gradient; `average_gradients` divides the factor out.
        return grad.chunk(size())[rank()] * size()


def gather(part: Tensor, n: int) -> Tensor:
    """All n rows, from every process's share."""
    return _Gather.apply(part.contiguous())[:n] if size() > 1 else part


def average_gradients(parameters: Iterable[Tensor]) -> None:
    if size() > 1:
        grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
        flat = torch.cat([grad.flatten() for grad in grads]) / size()
        dist.all_reduce(flat)
        for grad, part in zip(grads, flat.split([grad.numel() for grad in grads]), strict=True):
            grad.copy_(part.view_as(grad))


@contextlib.contextmanager
def _all_cores() -> Iterator[None]:
    """`torchrun` gives each process one thread."""
    threads = torch.get_num_threads()
    torch.set_num_threads(hardware.cores())
    try:
        with threadpool_limits(hardware.cores(), "blas"):
            yield
    finally:
        torch.set_num_threads(threads)


def on_first(work: Callable[[], T]) -> T:
    """Do the work in the first process alone, on the cores that the others leave idle, and give all of them its result."""
    if size() == 1:
        return work()
    result: list[Any] = [None]
    if rank() == 0:
        with _all_cores():
            result = [work()]
    dist.broadcast_object_list(result)
    return result[0]


def in_shares(work: Callable[[Sequence[T]], list[R]], items: Sequence[T]) -> list[R]:
    """work(items), of which each process does a part."""
    if size() == 1:
        return work(items)
    each = -(-len(items) // size())
    parts: list[Any] = [None] * size()
    dist.all_gather_object(parts, work(items[rank() * each : (rank() + 1) * each]))
    return [result for part in parts for result in part]


@contextlib.contextmanager
def first_goes_first() -> Iterator[None]:
    """Around a download: one process of each machine fetches the file, and the others then find it."""
    is_first = int(os.environ.get("LOCAL_RANK", 0)) == 0
    if not is_first:
        wait()
    yield
    if is_first:
        wait()


def wait() -> None:
    if size() > 1:
        dist.barrier()
