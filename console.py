"""Messages and progress bars. They go to standard error, from the first process alone."""

import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tqdm import tqdm

import hardware
import parallel

T = TypeVar("T")
R = TypeVar("R")

WORKERS = hardware.workers()


def say(message: str) -> None:
    if parallel.rank() == 0:
        tqdm.write(message, file=sys.stderr)


def warn(message: str) -> None:
    say(f"warning: {message}")


def progress(items: Iterable[T], label: str, total: int | None = None) -> Iterable[T]:
    """A bar for phases that last; into a log file it is drawn twice a minute."""
    pace = 0.2 if sys.stderr.isatty() else 30
    return tqdm(items, label, total, leave=False, delay=max(1, pace), mininterval=pace, disable=parallel.rank() > 0)


def in_threads(work: Callable[[T], R], items: Sequence[T], label: str) -> list[R]:
    """`work` on each item, under a bar."""
    with ThreadPoolExecutor(WORKERS) as pool:
        results = (result for i in range(0, len(items), 256) for result in pool.map(work, items[i : i + 256]))
        return list(progress(results, label, len(items)))
