"""The machine: which device to use and why one cannot be, how many cores are ours, and moving tensors to a card."""

import contextlib
import ctypes
import math
import os
import platform
import shutil
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import Tensor

CUDA_12 = "pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/cu126"


class DeviceError(ValueError):
    pass


def _first_line(problem: object) -> str:
    return (str(problem).strip() or type(problem).__name__).splitlines()[0].split(" Please ")[0][:200].rstrip(".")


def _best_device() -> str:
    """A card that is there and cannot be used is an error, since the same run takes days on a CPU."""
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return "cuda"
    if told:
        cause = _first_line(told[0].message)
        raise DeviceError(f"the GPU cannot be used ({cause}): update its driver, or `{CUDA_12}`, or give --device cpu")
    return "mps" if torch.backends.mps.is_available() else "cpu"


def choose_device(name: str) -> torch.device:
    """Under `torchrun` the processes of a machine take the cards from `cuda:N` upwards, and touch no other."""
    if name == "auto":
        name = _best_device()
    try:
        device = torch.device(name)
        if device.type == "cuda":
            device = torch.device("cuda", (device.index or 0) + int(os.environ.get("LOCAL_RANK", 0)))
            make_current(device)
        return torch.ones(1, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = _first_line(error)
        cure = "give cpu, or leave the flag out"
        if "kernel image" in cause or "too old" in cause:  # a card or a driver that this build of torch has left behind
            cure = f"`{CUDA_12}`, or give --device cpu"
        raise DeviceError(f"--device {name} is not available here ({cause}): {cure}") from error


def why_no_gpu() -> str:
    if torch.version.cuda is None and shutil.which("nvidia-smi"):
        return f"this torch was built without CUDA: `{CUDA_12}`"
    return "no GPU was found"


def make_current(device: torch.device) -> None:
    """Each thread has its own current card, at first card 0, and opens a context there when it pins memory."""
    if device.type == "cuda" and device.index:
        torch.cuda.set_device(device)


def cores() -> int:
    """Those that this job may use, which a scheduler or a container can limit."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    if os.environ.get("SLURM_CPUS_PER_TASK", "").isdecimal():
        limits.append(int(os.environ["SLURM_CPUS_PER_TASK"]))
    with contextlib.suppress(OSError, ValueError):  # no such file, or "max" for no limit
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limits.append(math.ceil(int(quota) / int(period)))
    return max(1, min(limits))


def workers() -> int:
    """Threads for reading and decoding: this process's share of the cores, and at most 16."""
    return max(1, min(16, cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


def reuse_freed_memory() -> None:
    """glibc hands large blocks back to the system at once, so a CPU step would spend a seventh of its time on page faults."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # the numbers of these two settings
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**30)
        mallopt(mmap_threshold, 2**29)


def thread_ahead(device: torch.device) -> ThreadPoolExecutor:
    """One thread that prepares what the card will need next."""
    return ThreadPoolExecutor(1, initializer=make_current, initargs=(device,))


def staged(values: object, device: torch.device) -> Tensor:
    """The values on the host, in pinned memory if they are bound for a CUDA card, from where they go without a wait."""
    tensor = torch.as_tensor(values)
    if device.type != "cuda":
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)


def put(x: Tensor, device: torch.device) -> Tensor:
    return x.to(device, non_blocking=device.type == "cuda")
