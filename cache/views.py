"""A frozen encoder's output for each view of each image: from the card's memory, from the disk, or computed afresh."""

import os
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

import data
import hardware
import parallel
from console import WORKERS, progress, say
from data import Source
from encoders import Framing

from . import cutting
from .store import Store

AHEAD = 2  # batches that are prepared while a card works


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


@dataclass
class _Prepared:
    """The host's half of a batch. Each row is in one of four parts, and `order` restores the rows' own order from theirs."""

    resident: Tensor | None = None  # (2, n): images and view numbers
    from_disk: Tensor | None = None
    pixels: Tensor | None = None  # views that were cut on the host
    names: list[str | None] = field(default_factory=list)  # under which those are to be stored
    canvas: cutting.Canvas | None = None  # views to be cut on the card
    order: Tensor | None = None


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
        self.sources = sources
        self.hashes = hashes
        self.encode = encode
        self.store = store
        self.size = size
        self.device = device
        self.kept = kept
        self.jitter = jitter
        self.framing = framing or Framing()
        self.stored = kept  # the highest view number that goes to disk
        self.on_card = device.type != "cpu"
        self.chunk = 128 if self.on_card else 8  # few enough, on a CPU, to stay in its caches
        self.example = encode(torch.zeros(1, size, size, 3, dtype=torch.uint8, device=device))[0]
        self.resident: Tensor | None = None  # (images, views, ...) on the card: all kept views, or the plain ones alone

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
        out = torch.empty(len(rows), *self.example.shape, dtype=self.example.dtype, pin_memory=self.device.type == "cuda")
        names = [self._name(*row) for row in rows.values()]
        found = list((pool.map if self.on_card else map)(self.store.read, names, out))
        if not all(found):
            out = hardware.staged(out[torch.tensor(found)], self.device)
        return out, [position for position, is_found in zip(rows, found, strict=True) if is_found]

    def _cut_on_host(self, rows: dict[int, list[int]], pool: ThreadPoolExecutor) -> tuple[Tensor, list[int]]:
        """The rows' pixels and their positions. Each image is decoded once."""
        by_image = defaultdict(list)
        for position, (image, _) in rows.items():
            by_image[image].append(position)

        def cut(image: int) -> list[np.ndarray]:
            photo = data.load_image(self.sources[image], 2 * self.size)
            rngs = [data.view_rng(self.hashes[image], rows[position][1]) for position in by_image[image]]
            return [data.view(photo, self.size, rng, self.jitter, *self.framing) for rng in rngs]

        pixels = np.stack([view for views in pool.map(cut, by_image) for view in views])
        return hardware.staged(pixels, self.device), [position for positions in by_image.values() for position in positions]

    def _canvas(self, rows: dict[int, list[int]], pool: ThreadPoolExecutor) -> cutting.Canvas:
        slots = {image: slot for slot, image in enumerate(dict.fromkeys(image for image, _ in rows.values()))}
        photos = list(pool.map(lambda image: cutting.decode(self.sources[image], self.size), slots))
        views = []
        for image, number in rows.values():
            rng = data.view_rng(self.hashes[image], number)
            cut = data.draw_cut(photos[slots[image]].size, rng, self.jitter, self.framing.squash, self.framing.crop)
            views.append((slots[image], cut))
        return cutting.lay_out(photos, views, self.device, pool)

    def prepare(self, batch: Tensor, pool: ThreadPoolExecutor) -> _Prepared:
        """It touches no card, so another thread can do it."""
        prepared, order = _Prepared(), list[int]()
        waiting = dict(enumerate(batch.tolist()))

        def up_to(number: float) -> dict[int, list[int]]:
            return {position: row for position, row in waiting.items() if row[1] <= number}

        def settle(positions: Iterable[int]) -> None:
            for position in positions:
                order.append(position)
                del waiting[position]

        if self.resident is not None and (rows := up_to(self.resident.shape[1] - 1)):
            prepared.resident = hardware.staged(batch[list(rows)].T, self.device)
            settle(rows)
        if rows := up_to(self.stored):
            prepared.from_disk, positions = self._read(rows, pool)
            settle(positions)
        # A view that is reused is always cut by Pillow, so that it is the same whether it could be stored or not.
        if rows := up_to(self.kept if self.on_card else torch.inf):
            prepared.pixels, positions = self._cut_on_host(rows, pool)
            prepared.names = [self._name(*rows[i]) if rows[i][1] <= self.stored else None for i in positions]
            settle(positions)
        if waiting:
            prepared.canvas = self._canvas(waiting, pool)
            settle(list(waiting))
        if order != sorted(order):
            prepared.order = hardware.staged(np.argsort(order), self.device)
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
            parts.append(self.resident[hardware.put(prepared.resident, self.device).unbind()])
        if prepared.from_disk is not None:
            parts.append(hardware.put(prepared.from_disk, self.device))
        if prepared.pixels is not None:
            encoded = torch.cat([self._encode(chunk) for chunk in hardware.put(prepared.pixels, self.device).split(self.chunk)])
            if self.store.writable and any(prepared.names):
                for name, value in zip(prepared.names, encoded.cpu(), strict=True):
                    if name:
                        self.store.write(name, value)
            parts.append(encoded)
        if prepared.canvas:
            parts += map(self._encode, cutting.cut(prepared.canvas, self.size, self.framing.resample, self.device, self.chunk))

        out = parts[0] if len(parts) == 1 else torch.cat(parts)
        return out if prepared.order is None else out.index_select(0, hardware.put(prepared.order, self.device))

    def stream(self, batches: Iterable[Tensor]) -> Iterator[Tensor]:
        """The output for each batch of rows (n, 2) of image and view number."""
        with ThreadPoolExecutor(WORKERS) as pool, hardware.thread_ahead(self.device) as ahead:
            waiting: deque[Future[_Prepared]] = deque()
            for batch in batches:
                if not self.on_card:  # preparing ahead would only take a core from the step
                    yield self._complete(self.prepare(batch, pool))
                    continue
                waiting.append(ahead.submit(self.prepare, batch, pool))
                if len(waiting) > AHEAD:
                    yield self._complete(waiting.popleft().result())
            while waiting:
                yield self._complete(waiting.popleft().result())

    def _rows(self, views: int) -> Tensor:
        return torch.cartesian_prod(torch.arange(len(self)), torch.arange(views))

    def fill(self, label: str) -> "Views":
        """Compute what the disk lacks. If that would not fit, keep the plain views or none, and compute the rest at each use."""

        def take_stock() -> tuple[Tensor, int]:
            rows = self._rows(self.kept + 1)
            lacking = [not os.path.exists(self.store.path(self._name(*row))) for row in rows.tolist()]
            return rows[lacking], self.store.free_bytes()

        absent, free = parallel.on_first(take_stock)
        entry = max(self.example.nbytes, 4096)
        if len(absent):
            say(f"{label}: caching {len(absent):,} views, {len(absent) * entry / 1e9:.2f} GB, in {self.store.folder}")
        if len(absent) and len(absent) * entry > free:
            self.stored = 0 if int((absent[:, 1] == 0).sum()) * entry <= free else -1
            absent = absent[absent[:, 1] <= self.stored]
            say(f"only {max(free, 0) / 1e9:.2f} GB are free there: views will be computed afresh, slowly; see --cache-dir")
        own = absent[parallel.rank() :: parallel.size()]
        batches = own.split(2 * self.chunk if self.on_card else 8 * self.chunk) if len(own) else ()
        for _ in progress(self.stream(batches), label, len(batches)):
            if not self.store.writable:
                break
        parallel.wait()
        return self

    def make_resident(self, room: int) -> None:
        """Hold all kept views on the card if they fit into `room` bytes, or else the plain ones if those do."""
        fitting = [views for views in (self.kept + 1, 1) if len(self) * views * self.example.nbytes <= room]
        if not fitting:
            return
        rows = self._rows(fitting[0])
        resident = self.example.new_empty(len(rows), *self.example.shape)
        for part, values in zip(resident.split(256), self.stream(rows.split(256)), strict=True):
            part.copy_(values)
        self.resident = resident.unflatten(0, (len(self), -1))

    @torch.no_grad()
    def embed(self, tail: Callable[[Tensor], Tensor] = lambda x: x, label: str = "embedding") -> Tensor:
        """tail(output) of every image's plain view: (N, ...) in float32 on the CPU."""
        batches = self._rows(1).split((256 if self.on_card else 64) * parallel.size())
        result, start = torch.empty(0), 0
        for batch, values in zip(progress(batches, label), self.stream(map(parallel.share, batches)), strict=True):
            embedded = parallel.gather(tail(values).float(), len(batch))
            if start == 0:
                result = torch.empty(len(self), *embedded.shape[1:])
            result[start : start + len(batch)] = embedded
            start += len(batch)
        return result
