"""The disk cache of frozen encoders' outputs, keyed by image content, weights and view.

Each entry is one file, written atomically and ending in its checksum. So runs can share a cache without locks, and an entry
that is cut short or damaged is computed again.
"""

import hashlib
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import files
import parallel
from console import WORKERS, R, T, in_threads, progress, say  # noqa: F401 (all were released here)
from data import Source, seeded_view
from encoders import Framing

FORMAT = 1  # part of every key, so a change to what is stored just starts new entries
RESERVE = 2**30  # bytes that the cache leaves free on its disk


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


class Store:
    """Tensors of known shape under one key."""

    def __init__(self, cache_dir: Path, kind: str, *key: object) -> None:
        self.folder = cache_dir / f"{kind}-{digest(FORMAT, *key)[:16]}"
        self.writable = True
        self._checked: set[str] = set()

    def path(self, name: str) -> str:
        return f"{self.folder}/{name[:2]}/{name}"

    def read(self, name: str, out: Tensor) -> bool:
        """Fill `out`, or return False. The checksum is verified on an entry's first read."""
        buffer = _bytes(out)
        try:
            with open(self.path(name), "rb", buffering=0) as file:
                size, checksum = file.readinto(buffer), file.read(5)
        except OSError:
            return False
        if (
            size != len(buffer)
            or len(checksum) != 4
            or (name not in self._checked and checksum != zlib.crc32(buffer).to_bytes(4))
        ):
            return False
        self._checked.add(name)
        return True

    def write(self, name: str, tensor: Tensor) -> None:
        if self.writable:
            buffer = _bytes(tensor.cpu().contiguous())
            try:
                files.write(Path(self.path(name)), buffer, zlib.crc32(buffer).to_bytes(4), durable=False)
            except OSError as error:
                self.writable = False
                say(f"cannot write to the cache {self.folder} ({error.strerror}): going on without it; see --cache-dir")

    def free_bytes(self) -> int:
        return shutil.disk_usage(next(folder for folder in self.folder.absolute().parents if folder.exists())).free - RESERVE


def draw_views(rng: np.random.Generator, n: int, kept: int, plain_first: bool = False) -> Tensor:
    """Numbers (2n,) for two different views of n items.

    View 0 is the item itself, and 1 to `kept` are reused. With kept = 0 each view is new.
    """
    if kept == 0:
        first, second = rng.integers(2**20, 2**62, (2, n))
        first = first * (not plain_first)
    else:
        first = rng.integers(0, 1 if plain_first else kept + 1, n)
        second = (first + rng.integers(1, kept + 1, n)) % (kept + 1)
    return torch.from_numpy(np.concatenate([first, second]))


class Views:
    """A frozen encoder's output for any (image, view number). A view depends only on the image's content and its number."""

    def __init__(
        self,
        sources: Sequence[Source],
        hashes: Sequence[str],
        encode: Callable[[Tensor], Tensor],
        store: Store,
        size: int,
        device: torch.device,
        kept: int = 0,
        jitter: float = 0.0,
        framing: Framing | None = None,
    ) -> None:
        self.framing = framing or Framing()
        self.sources, self.hashes, self.encode, self.store = sources, hashes, encode, store
        self.size, self.device, self.kept, self.jitter = size, device, kept, jitter
        self.stored = kept  # the highest view number that goes to disk
        self.chunk = 8 if device.type == "cpu" else 128  # few enough, on a CPU, to stay in its caches
        self.example = encode(torch.zeros(1, size, size, 3, dtype=torch.uint8, device=device))[0]
        self.resident: Tensor | None = None  # (images, kept + 1, ...) on the GPU, where that fits

    def __len__(self) -> int:
        return len(self.sources)

    def _name(self, image: int, number: int) -> str:
        name = f"{self.hashes[image]}-{self.size}-{number}"
        if number:
            name += f"-{self.jitter}"
        if self.framing != Framing():
            name += "-{:d}-{}-{}".format(*self.framing)
        return name

    def _pixels(self, row: Sequence[int]) -> np.ndarray:
        image, number = row
        return seeded_view(self.sources[image], self.hashes[image], number, self.size, self.jitter, **self.framing._asdict())

    def _fetch(self, rows: list[list[int]], pool: ThreadPoolExecutor) -> tuple[Tensor | None, list[int], list[np.ndarray]]:
        """The host's half of the work: what the disk has, the positions that it lacks, and their pixels."""
        out, absent = None, list(range(len(rows)))
        if any(number <= self.stored for _, number in rows):
            out = torch.empty(len(rows), *self.example.shape, dtype=self.example.dtype, pin_memory=self.device.type == "cuda")
            absent = [
                i
                for i, (image, number) in enumerate(rows)
                if number > self.stored or not self.store.read(self._name(image, number), out[i])
            ]
        return out, absent, list(pool.map(self._pixels, [rows[i] for i in absent]))

    def _complete(self, rows: list[list[int]], found: Tensor | None, absent: list[int], pixels: list[np.ndarray]) -> Tensor:
        cuda = self.device.type == "cuda"
        out = (
            self.example.new_empty(len(rows), *self.example.shape) if found is None else found.to(self.device, non_blocking=cuda)
        )
        for start in range(0, len(absent), self.chunk):
            positions, batch = absent[start : start + self.chunk], pixels[start : start + self.chunk]
            # Rounding can depend on a batch's shape, so the shape is fixed: an entry is the same whichever run made it.
            batch = batch + batch[:1] * (self.chunk - len(batch))
            encoded = self.encode(torch.from_numpy(np.stack(batch)).to(self.device, non_blocking=cuda))[: len(positions)]
            out.index_copy_(0, torch.tensor(positions).to(self.device, non_blocking=cuda), encoded)
            for position, value in zip(positions, encoded, strict=True):
                if rows[position][1] <= self.stored:
                    self.store.write(self._name(*rows[position]), value)
        return out

    def stream(self, batches: Iterable[Tensor]) -> Iterator[Tensor]:
        """The output for each batch of rows (n, 2) of image and view number. The next batch is read while this one is used."""
        with ThreadPoolExecutor(1) as ahead, ThreadPoolExecutor(WORKERS) as pool:
            waiting: list[Any] = []
            for batch in batches:
                if self.resident is not None and int(batch[:, 1].max()) <= self.kept:
                    yield self.resident[batch.to(self.device, non_blocking=True).unbind(1)]
                    continue
                rows = batch.tolist()
                waiting.append((rows, ahead.submit(self._fetch, rows, pool)))
                if len(waiting) > (self.device.type != "cpu"):  # on a CPU, reading ahead would only take a core from the step
                    rows, fetched = waiting.pop(0)
                    yield self._complete(rows, *fetched.result())
            for rows, fetched in waiting:
                yield self._complete(rows, *fetched.result())

    def fill(self, label: str) -> "Views":
        """Compute what the disk lacks. If that would not fit, keep the plain views or none, and compute the rest at each use."""
        rows = torch.cartesian_prod(torch.arange(len(self)), torch.arange(self.kept + 1))
        absent, free = parallel.on_first(
            lambda: (
                rows[[not os.path.exists(self.store.path(self._name(*row))) for row in rows.tolist()]],
                self.store.free_bytes(),
            )
        )
        entry = max(self.example.nbytes, 4096)
        if len(absent):
            say(f"{label}: caching {len(absent):,} views, {len(absent) * entry / 1e9:.2f} GB, in {self.store.folder}")
        if len(absent) and len(absent) * entry > free:
            self.stored = 0 if int((absent[:, 1] == 0).sum()) * entry <= free else -1
            absent = absent[absent[:, 1] <= self.stored]
            say(f"only {max(free, 0) / 1e9:.2f} GB are free there: views will be computed afresh, slowly; see --cache-dir")
        batches = absent[parallel.rank() :: parallel.size()].split(8 * self.chunk) if len(absent) > parallel.rank() else ()
        for _ in progress(self.stream(batches), label, len(batches)):
            if not self.store.writable:
                break
        parallel.wait()
        if (
            self.device.type == "cuda"
            and self.kept
            and len(rows) * self.example.nbytes < torch.cuda.mem_get_info(self.device)[0] / 3
        ):
            resident = self.example.new_empty(len(rows), *self.example.shape)
            for part, values in zip(resident.split(256), self.stream(rows.split(256)), strict=True):
                part.copy_(values)
            self.resident = resident.unflatten(0, (len(self), -1))
        return self

    @torch.no_grad()
    def embed(self, tail: Callable[[Tensor], Tensor] = lambda x: x, label: str = "embedding") -> Tensor:
        """tail(output) of every image's plain view: (N, ...) in float32 on the CPU."""
        batches = torch.stack([torch.arange(len(self)), torch.zeros(len(self), dtype=torch.long)], 1).split(
            2 * self.chunk * parallel.size()
        )
        result, start = torch.empty(0), 0
        for batch, values in zip(progress(batches, label), self.stream(map(parallel.share, batches)), strict=True):
            embedded = parallel.gather(tail(values).float(), len(batch))
            result = result if start else torch.empty(len(self), *embedded.shape[1:])
            result[start : start + len(batch)] = embedded
            start += len(batch)
        return result
