"""The machine: devices and precision, the processes of `torchrun`, and messages to the user."""

import contextlib
import ctypes
import math
import multiprocessing
import os
import platform
import shutil
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import psutil
import torch
import torch.distributed as dist
from threadpoolctl import threadpool_limits
from torch import Tensor
from tqdm import tqdm

from ssr2_vlc.data import DataError
from ssr2_vlc.rta import LexiconError

T = TypeVar("T")
R = TypeVar("R")

_ALONE = threading.Lock()  # held while the first process works alone, so that it then waits for no other
PROCESSES: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")  # how workers are started


class UserError(ValueError):
    """A fault in the input, which ends the command. The message is one line, which names the file or flag, and the cure."""


# Devices


def _first_line(problem: object) -> str:
    return (str(problem).strip() or type(problem).__name__).splitlines()[0].split(" Please ")[0][:200].rstrip(".")


def _another_torch() -> str:
    """How to get the build that suits this machine's GPU."""
    try:
        query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
        capability = float(subprocess.run(query, capture_output=True, text=True).stdout.split()[0])
    except (OSError, ValueError, IndexError):
        return "install the torch that https://pytorch.org/get-started/locally names for this GPU"
    command = "pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl"
    if capability >= 10:  # from the RTX 50 cards on
        return f"with driver 580 or later, `{command}/cu130`"
    return f"`{command}/cu126`"


def _best_device() -> str:
    """A GPU that is there and cannot be used is an error, since the same run takes days on a CPU."""
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return "cuda"
    if told:
        cause = _first_line(told[0].message)
        raise UserError(f"the GPU cannot be used ({cause}): update its driver, or {_another_torch()}, or give --device cpu")
    return "mps" if torch.backends.mps.is_available() else "cpu"


def choose_device(name: str) -> torch.device:
    """Under `torchrun` the processes of a machine take the GPUs from `cuda:N` upwards, and touch no other."""
    if name == "auto":
        name = _best_device()
    try:
        device = torch.device(name)
        if device.type == "cuda":
            device = torch.device("cuda", (device.index or 0) + int(os.environ.get("LOCAL_RANK", 0)))
            if device.index:
                torch.cuda.set_device(device)
        return torch.ones(1, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = _first_line(error)
        cure = "give cpu, or leave the flag out"
        if "kernel image" in cause or "too old" in cause:  # a GPU or a driver that this build of torch has left behind
            cure = f"{_another_torch()}, or give --device cpu"
        raise UserError(f"--device {name} is not available here ({cause}): {cure}") from error


def choose_precision(device: torch.device) -> str:
    """bf16 where the hardware has it: emulated, it is several times slower than fp32. Older GPUs run the trunks in fp16."""
    if device.type == "cuda":
        with torch.cuda.device(device if device.index else -1):  # -1 leaves the current GPU
            return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "fp32"


def why_no_gpu() -> str:
    if torch.version.cuda is None and shutil.which("nvidia-smi"):
        return f"this torch was built without CUDA: {_another_torch()}"
    return "no GPU was found"


def cores() -> int:
    """Those that this job may use, which a scheduler or a container can limit."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    if os.environ.get("SLURM_CPUS_PER_TASK", "").isdecimal():
        limits.append(int(os.environ["SLURM_CPUS_PER_TASK"]))
    with contextlib.suppress(OSError, ValueError):  # no such file, or "max" for no limit
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limits.append(math.ceil(int(quota) / int(period)))
    return max(1, min(limits))


def _processes_here() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def workers() -> int:
    """This process's share of the cores, and at most 16."""
    return max(1, min(16, cores() // _processes_here()))


def memory() -> int:
    """This process's share of the bytes that the job may use."""
    limits = [psutil.virtual_memory().total]
    for name, count in [("SLURM_MEM_PER_NODE", 1), ("SLURM_MEM_PER_CPU", cores())]:
        if megabytes := int(os.environ.get(name) or 0):
            limits.append(megabytes * count * 2**20)
    with contextlib.suppress(OSError, ValueError):  # no such file, or "max" for no limit
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits) // _processes_here()


def shared_memory() -> float:
    """This process's share of the bytes through which workers can hand it tensors. A container may have only 64 MB."""
    return shutil.disk_usage("/dev/shm").free // _processes_here() if os.path.isdir("/dev/shm") else math.inf


def reuse_freed_memory() -> None:
    """glibc hands large blocks back to the system at once, so a CPU step would spend a seventh of its time on page faults."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # the numbers of these two settings
        mallopt = ctypes.CDLL(None).mallopt
        if mallopt(mmap_threshold, 2**29):  # glibc before 2.35 refuses it, and the other setting alone is far slower than none
            mallopt(trim_threshold, 2**30)


def put(values: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """On the device. To a CUDA GPU they go through pinned memory, so that the host need not wait."""
    x = torch.as_tensor(values)
    if device.type != "cuda" or not x.is_cpu:
        return x.to(device)
    if not x.is_pinned():
        x = torch.empty(x.shape, dtype=x.dtype, pin_memory=True).copy_(x)
    return x.to(device, non_blocking=True)


def map_tensors(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """`function` on each tensor of a model's output, which may be nested in tuples and dicts, and on its peers in `others`."""
    if isinstance(first, Tensor):
        return function(first, *others)
    if isinstance(first, dict):
        return {key: map_tensors(function, value, *(other[key] for other in others)) for key, value in first.items()}
    if isinstance(first, tuple | list):
        parts = [map_tensors(function, *peers) for peers in zip(first, *others, strict=True)]
        return getattr(first, "_make", type(first))(parts)  # a named tuple keeps its names
    return first


# Several processes. In a single one, each of these functions is a no-op.


def join_processes(device: torch.device) -> None:
    """`choose_device` has made the device current."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        # The others wait while the first process clusters or writes, which takes long on a large set.
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=6))


def leave_processes() -> None:
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


@contextlib.contextmanager
def _all_cores() -> Iterator[None]:
    """`torchrun` gives each process one thread."""
    threads = torch.get_num_threads()
    torch.set_num_threads(cores())
    try:
        with threadpool_limits(cores(), "blas"):
            yield
    finally:
        torch.set_num_threads(threads)


def on_first(work: Callable[[], T]) -> T:
    """Do the work in the first process alone, on the cores that the others leave idle, and give all of them its result."""
    if size() == 1 or _ALONE.locked():
        return work()
    result: list[Any] = [None]
    if rank() == 0:
        with _ALONE, _all_cores():
            result = [work()]
    dist.broadcast_object_list(result)
    return result[0]


def from_all(part: T) -> list[T]:
    """Every process's part."""
    if size() == 1:
        return [part]
    parts: list[Any] = [None] * size()
    dist.all_gather_object(parts, part)
    return parts


def in_shares(work: Callable[[Sequence[T]], list[R]], items: Sequence[T]) -> list[R]:
    """work(items), of which each process does a part."""
    each = -(-len(items) // size())
    own = items[rank() * each : (rank() + 1) * each]
    return [result for part in from_all(work(own) if own else []) for result in part]


def share(rows: np.ndarray) -> np.ndarray:
    """This process's part of a batch. The parts are of equal length: the last row is repeated to fill them."""
    each = -(-len(rows) // size())
    return rows[(each * rank() + np.arange(each)).clip(max=len(rows) - 1)]


def wait() -> None:
    if size() > 1:
        dist.barrier()


# Messages. They go to standard error, from the first process alone.


def say(message: str) -> None:
    if rank() == 0:
        tqdm.write(message, file=sys.stderr)


def warn(message: str) -> None:
    say(f"warning: {message}")


def progress(items: Iterable[T], label: str, total: int | None = None) -> Iterable[T]:
    """A bar for phases that last; into a log file it is drawn twice a minute."""
    pace = 0.2 if sys.stderr.isatty() else 30
    return tqdm(items, label, total, leave=False, delay=max(1, pace), mininterval=pace, disable=rank() > 0)


def in_threads(work: Callable[[T], R], items: Sequence[T], label: str) -> list[R]:
    """`work` on each item, under a bar."""
    with ThreadPoolExecutor(workers()) as pool:
        results = (result for i in range(0, len(items), 256) for result in pool.map(work, items[i : i + 256]))
        return list(progress(results, label, len(items)))


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except (DataError, LexiconError, UserError) as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        what = f"{error.filename}: {error.strerror}" if error.filename else error
        sys.exit(f"error: {what}; check the path and the free space, then give the same command again")
    except KeyboardInterrupt:
        print("stopped: give the same command to resume", file=sys.stderr)
        sys.exit(130)
