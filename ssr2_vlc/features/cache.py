"""Frozen encoders' outputs for images, cached by image content, weights and augmentation.

Each entry is one file, written atomically and ending in its checksum. So runs can share a cache without locks, and an entry
that is cut short or damaged is computed again.
"""

import functools
import os
import shutil
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ssr2_vlc import data, files, system
from ssr2_vlc.encoders.tower import Framing
from ssr2_vlc.features import gpu_images
from ssr2_vlc.files import digest
from ssr2_vlc.inputs.images import Images, load_image, view_rng
from ssr2_vlc.system import progress, say

FORMAT = 1  # part of every key, so a change to what is stored just starts new entries
RESERVE = 2**30  # bytes that the cache leaves free on its disk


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

    def read_bytes(self, name: str) -> bytes | None:
        """An entry whose length is not known beforehand."""
        if not os.path.isfile(self.path(name)):
            return None
        out = torch.empty(max(0, os.path.getsize(self.path(name)) - 4), dtype=torch.uint8)
        return out.numpy().tobytes() if len(out) and self.read(name, out) else None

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


@dataclass
class _Prepared:
    """The host's half of a batch. Each row is in one of four parts, and `order` restores the rows' own order from theirs."""

    resident: Tensor | None = None  # (2, n): images and view numbers
    from_disk: Tensor | None = None
    pixels: Tensor | None = None  # views that were cut on the host
    names: list[str | None] = field(default_factory=list)  # under which those are to be stored
    canvas: gpu_images.Canvas | None = None  # views to be cut on the GPU
    order: Tensor | None = None


class CachedImages:
    """A frozen encoder's output for any row (image, view number): from the GPU's memory, from the disk, or computed afresh.

    View 0 is the image itself. Any other is an augmentation, which depends only on the image's content and that number.
    """

    def __init__(
        self,
        images: Images,
        encode: Callable[[Tensor], Tensor],
        store: Store,
        size: int,
        framing: Framing,
        device: torch.device,
        kept: int,
        jitter: float,
    ) -> None:
        self.sources = images.sources
        self.hashes = images.hashes
        self.encode = encode
        self.store = store
        self.size = size
        self.device = device
        self.kept = kept
        self.jitter = jitter
        self.framing = framing
        self.stored = kept  # the highest view number that goes to disk
        self.on_gpu = device.type != "cpu"
        self.pins = device.type == "cuda"  # from pinned memory, a tensor goes to the GPU without a wait
        self.chunk = 128 if self.on_gpu else 8  # few enough, on a CPU, to stay in its caches
        self.example = encode(torch.zeros(1, size, size, 3, dtype=torch.uint8, device=device))[0]
        self.resident: Tensor | None = None  # (images, views, ...) on the GPU: all kept views, or the plain ones alone

    def __len__(self) -> int:
        return len(self.sources)

    def _name(self, image: int, number: int) -> str:
        name = f"{self.hashes[image]}-{self.size}-{number}"
        if number:
            name += f"-{self.jitter}"
        if self.framing != Framing():
            name += "-{:d}-{}-{}".format(*self.framing)
        return name

    def _read(self, rows: dict[int, list[int]], pool: ThreadPoolExecutor) -> tuple[Tensor, list[int]]:
        """What the disk has of these rows, and their positions."""
        out = torch.empty(len(rows), *self.example.shape, dtype=self.example.dtype, pin_memory=self.pins)
        names = [self._name(*row) for row in rows.values()]
        found = list((pool.map if self.on_gpu else map)(self.store.read, names, out))
        if not all(found):
            out = system.staged(out[torch.tensor(found)], self.device)
        return out, [position for position, is_found in zip(rows, found, strict=True) if is_found]

    def _cut_on_host(self, rows: dict[int, list[int]], pool: ThreadPoolExecutor) -> tuple[Tensor, list[int]]:
        """The rows' pixels and their positions. Each image is decoded once."""
        by_image = defaultdict(list)
        for position, (image, _) in rows.items():
            by_image[image].append(position)

        def cut(image: int) -> list[np.ndarray]:
            photo = load_image(self.sources[image], 2 * self.size)
            rngs = [view_rng(self.hashes[image], rows[position][1]) for position in by_image[image]]
            return [data.view(photo, self.size, rng, self.jitter, *self.framing) for rng in rngs]

        pixels = np.stack([view for views in pool.map(cut, by_image) for view in views])
        return system.staged(pixels, self.device), [position for positions in by_image.values() for position in positions]

    def _canvas(self, rows: dict[int, list[int]], pool: ThreadPoolExecutor) -> gpu_images.Canvas:
        slots = {image: slot for slot, image in enumerate(dict.fromkeys(image for image, _ in rows.values()))}
        photos = list(pool.map(lambda image: gpu_images.decode(self.sources[image], self.size), slots))
        views = []
        for image, number in rows.values():
            rng = view_rng(self.hashes[image], number)
            cut = data.draw_augmentation(photos[slots[image]].size, rng, self.jitter, self.framing.squash, self.framing.crop)
            views.append((slots[image], cut))
        return gpu_images.lay_out(photos, views, self.device, pool)

    def prepare(self, batch: Tensor, pool: ThreadPoolExecutor) -> _Prepared:
        """It touches no GPU, so another thread can do it."""
        prepared, order = _Prepared(), list[int]()
        waiting = dict(enumerate(batch.tolist()))

        def up_to(number: float) -> dict[int, list[int]]:
            return {position: row for position, row in waiting.items() if row[1] <= number}

        def settle(positions: Iterable[int]) -> None:
            for position in positions:
                order.append(position)
                del waiting[position]

        if self.resident is not None and (rows := up_to(self.resident.shape[1] - 1)):
            prepared.resident = system.staged(batch[list(rows)].T, self.device)
            settle(rows)
        if rows := up_to(self.stored):
            prepared.from_disk, positions = self._read(rows, pool)
            settle(positions)
        # A view that is reused is always cut by Pillow, so that it is the same whether it could be stored or not.
        if rows := up_to(self.kept if self.on_gpu else torch.inf):
            prepared.pixels, positions = self._cut_on_host(rows, pool)
            prepared.names = [self._name(*rows[i]) if rows[i][1] <= self.stored else None for i in positions]
            settle(positions)
        if waiting:
            prepared.canvas = self._canvas(waiting, pool)
            settle(list(waiting))
        if order != sorted(order):
            prepared.order = system.staged(np.argsort(order), self.device)
        return prepared

    def _encode(self, pixels: Tensor) -> Tensor:
        """Rounding can depend on a batch's shape, so the shape is fixed: an entry is the same whichever run made it."""
        count = len(pixels)
        if count < self.chunk:
            pixels = torch.cat([pixels, pixels[:1].expand(self.chunk - count, -1, -1, -1)])
        return self.encode(pixels)[:count]

    def _complete(self, prepared: _Prepared) -> Tensor:
        parts = []
        if self.resident is not None and prepared.resident is not None:
            parts.append(self.resident[system.put(prepared.resident, self.device).unbind()])
        if prepared.from_disk is not None:
            parts.append(prepared.from_disk.to(self.device, non_blocking=self.pins))
        if prepared.pixels is not None:
            encoded = torch.cat([self._encode(chunk) for chunk in system.put(prepared.pixels, self.device).split(self.chunk)])
            if self.store.writable and any(prepared.names):
                for name, value in zip(prepared.names, encoded.cpu(), strict=True):
                    if name:
                        self.store.write(name, value)
            parts.append(encoded)
        if prepared.canvas:
            parts += map(self._encode, gpu_images.cut(prepared.canvas, self.size, self.framing.resample, self.device, self.chunk))

        out = parts[0] if len(parts) == 1 else torch.cat(parts)
        return out if prepared.order is None else out.index_select(0, system.put(prepared.order, self.device))

    def stream(self, batches: Iterable[Tensor]) -> Iterator[Tensor]:
        """The output for each batch of rows (n, 2) of image and view number."""
        with ThreadPoolExecutor(system.workers()) as pool:
            yield from map(self._complete, system.ahead(functools.partial(self.prepare, pool=pool), batches, self.device))

    def _rows(self, views: int) -> Tensor:
        return torch.cartesian_prod(torch.arange(len(self)), torch.arange(views))

    def fill(self, label: str) -> None:
        """Compute what the disk lacks. If that would not fit, keep the plain views or none, and compute the rest at each use."""

        def take_stock() -> tuple[Tensor, int]:
            rows = self._rows(self.kept + 1)
            lacking = [not os.path.exists(self.store.path(self._name(*row))) for row in rows.tolist()]
            return rows[lacking], self.store.free_bytes()

        absent, free = system.on_first(take_stock)
        entry = max(self.example.nbytes, 4096)
        if len(absent):
            say(f"{label}: caching {len(absent):,} views, {len(absent) * entry / 1e9:.2f} GB, in {self.store.folder}")
        if len(absent) and len(absent) * entry > free:
            self.stored = 0 if int((absent[:, 1] == 0).sum()) * entry <= free else -1
            absent = absent[absent[:, 1] <= self.stored]
            say(f"only {max(free, 0) / 1e9:.2f} GB are free there: views will be computed afresh, slowly; see --cache-dir")
        own = absent[system.rank() :: system.size()]
        batches = own.split(2 * self.chunk if self.on_gpu else 8 * self.chunk) if len(own) else ()
        for _ in progress(self.stream(batches), label, len(batches)):
            if not self.store.writable:
                break
        system.wait()

    def make_resident(self, room: int) -> None:
        """Hold all kept views on the GPU if they fit into `room` bytes, or else the plain ones if those do."""
        fitting = [views for views in (self.kept + 1, 1) if len(self) * views * self.example.nbytes <= room]
        if not fitting:
            return
        rows = self._rows(fitting[0])
        resident = self.example.new_empty(len(rows), *self.example.shape)
        for part, values in zip(resident.split(256), self.stream(rows.split(256)), strict=True):
            part.copy_(values)
        self.resident = resident.unflatten(0, (len(self), -1))

    @torch.no_grad()
    def embed(self, tail: Callable[[Tensor], Tensor] = lambda x: x, views: Tensor | None = None) -> Tensor:
        """tail(output) of every image, unaugmented or in its view of `views` (N,): (N, ...) in float32 on the CPU."""
        rows = self._rows(1)
        if views is not None:
            rows[:, 1] = views

        def of(images: Sequence[int]) -> list[Tensor]:
            batches = rows[list(images)].split(256 if self.on_gpu else 64)
            result, start = torch.empty(0), 0
            for values in progress(self.stream(batches), "embedding", len(batches)):
                embedded = tail(values)
                if start == 0:
                    result = torch.empty(len(images), *embedded.shape[1:])
                result[start : start + len(embedded)] = embedded
                start += len(embedded)
            return [result]

        return torch.cat(system.in_shares(of, range(len(self))))
