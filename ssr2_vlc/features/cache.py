"""A frozen encoder's output for the views of some images: from the GPU's memory, from the disk, or computed afresh.

An entry is named by the hash of its view's pixels, so no edit of an augmentation can find another view's entry. For the
library's own views those hashes are remembered too, for as long as none of its code changes.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import PIL
import torch
from torch import Tensor

from ssr2_vlc import source, system
from ssr2_vlc.features.loader import FEW, Input, Loader
from ssr2_vlc.features.pixels import Pixels
from ssr2_vlc.inputs.images import content_hash
from ssr2_vlc.store import Store
from ssr2_vlc.system import progress, say

NAME_BYTES = 32


class _Prepared(NamedTuple):
    """The CPU's part of a batch. Each row is in one of three parts, and `order` restores the rows' own order from theirs."""

    resident: np.ndarray  # (2, n): the images and view numbers of those that are on the GPU
    stored: Tensor | None
    pixels: Tensor | None
    order: np.ndarray
    rows: np.ndarray  # the batch's, in the order of the parts
    names: np.ndarray  # of their entries; empty for a view that is never reused


@dataclass
class _Reader:
    """Reads cached entries, and makes the other rows' pixels, on the CPU."""

    pixels: Pixels
    store: Store
    example: Tensor  # one entry, on the CPU
    names: np.ndarray  # (images, reused views): their entries' names, or empty where those are not known yet
    resident: int = 0  # views of each image that are on the GPU

    def __call__(self, rows: np.ndarray) -> _Prepared:
        is_reused, is_resident = rows[:, 1] < self.names.shape[1], rows[:, 1] < self.resident
        names = np.zeros(len(rows), dtype=f"U{NAME_BYTES}")
        names[is_reused] = self.names[rows[is_reused, 0], rows[is_reused, 1]]
        stored = self.example.new_empty(int((is_reused & ~is_resident).sum()), *self.example.shape)
        found: list[int] = []

        def read(position: int) -> bool:
            is_found = bool(names[position]) and self.store.read(names[position], stored[len(found)])
            if is_found:
                found.append(position)
            return is_found

        lacking = [position for position in np.flatnonzero(~is_resident).tolist() if not read(position)]
        pixels = self.pixels(rows[lacking]) if lacking else None
        if pixels is not None and is_reused[lacking].any():  # their pixels may have an entry after all
            for position, view in zip(lacking, pixels, strict=True):
                names[position] = content_hash(view.numpy()) if is_reused[position] else ""
            is_new = [not read(position) for position in lacking]
            lacking = np.array(lacking)[is_new].tolist()
            pixels = pixels if all(is_new) else pixels[torch.tensor(is_new)]

        positions = [*np.flatnonzero(is_resident).tolist(), *found, *lacking]
        parts = stored[: len(found)] if found else None, pixels if lacking else None
        return _Prepared(rows[is_resident, :2].T, *parts, np.argsort(positions), rows[positions], names[positions])


class CachedImages:
    """encode(pixels) of each image's plain view and of `kept` augmentations is stored. Other views are encoded at their use."""

    def __init__(self, pixels: Pixels, encode: Callable[[Tensor], Tensor], store: Store, device: torch.device, kept: int) -> None:
        self.pixels = pixels
        self.encode = encode
        self.store = store
        self.device = device
        self.kept = kept
        self.stored = kept  # the highest view number that goes to disk
        self.chunk = 8 if device.type == "cpu" else 128  # few enough, on a CPU, to stay in its caches
        self.example = encode(torch.zeros(1, pixels.size, pixels.size, 3, dtype=torch.uint8, device=device))[0]
        self.resident: Tensor | None = None  # (images, views, ...) on the GPU: all kept views, or the plain ones alone
        self._reader = _Reader(pixels, store, self.example.cpu(), np.zeros((len(pixels), kept + 1), dtype=f"S{NAME_BYTES}"))

    def __len__(self) -> int:
        return len(self.pixels)

    def as_input(self) -> Input:
        is_all_resident = self.kept and self._reader.resident > self.kept
        row_bytes = 0 if is_all_resident else max(self.example.nbytes, 3 * self.pixels.size**2)
        return Input(self._reader, self._complete, row_bytes, self._reader.resident)

    def loader(self) -> Loader:
        return Loader([self.as_input()], len(self), self.device)

    def _encode(self, pixels: Tensor) -> Tensor:
        """Rounding can depend on a batch's shape, so the shape is fixed: an entry is the same whichever run made it."""
        count = len(pixels)
        if count < self.chunk:
            pixels = torch.cat([pixels, pixels[:1].expand(self.chunk - count, -1, -1, -1)])
        return self.encode(pixels)[:count]

    def _encode_and_store(self, pixels: Tensor, rows: np.ndarray, names: np.ndarray) -> Tensor:
        encoded = torch.cat([self._encode(chunk) for chunk in system.put(pixels, self.device).split(self.chunk)])
        is_stored = rows[:, 1] <= self.stored
        if self.store.writable and is_stored.any():
            self.store.write(dict(zip(names[is_stored], encoded.cpu()[torch.from_numpy(is_stored)], strict=True)))
        return encoded

    def _complete(self, prepared: _Prepared) -> Tensor:
        parts = []
        if self.resident is not None and prepared.resident.size:
            parts.append(self.resident[system.put(prepared.resident, self.device).unbind()])
        if prepared.stored is not None:
            parts.append(system.put(prepared.stored, self.device))
        if prepared.pixels is not None:
            count = len(prepared.pixels)
            parts.append(self._encode_and_store(prepared.pixels, prepared.rows[-count:], prepared.names[-count:]))

        out = parts[0] if len(parts) == 1 else torch.cat(parts)
        if np.array_equal(prepared.order, np.arange(len(out))):
            return out
        return out.index_select(0, system.put(prepared.order, self.device))

    def _rows(self, views: int) -> np.ndarray:
        return np.stack(np.divmod(np.arange(len(self) * views), views), 1)

    def _plan_space(self, lacking: np.ndarray, count: int, label: str) -> None:
        """If `count` entries would not fit, keep the plain views or none, and compute the rest at each use."""
        size, free = self.example.nbytes, self.store.free_bytes()
        say(f"{label}: caching {count:,} views, {count * size / 1e9:.2f} GB, in {self.store.folder}")
        if count * size > free:
            self.stored = 0 if int((lacking[:, 1] == 0).sum()) * system.size() * size <= free else -1
            say(f"only {max(free, 0) / 1e9:.2f} GB are free there: views will be computed afresh, slowly; see --cache-dir")

    def fill(self, label: str) -> None:
        """Find each kept view's name, and compute the entries that the disk lacks. Several processes share the work."""
        hashes = Store(self.store.folder.parents[1], "view-hashes", source.code_hash(), PIL.__version__)
        signatures = [self.pixels.signature(augmented) for augmented in ([False, True] if self.kept else [False])]

        def title(image: int, number: int) -> str:
            signature = signatures[number > 0]
            return f"{self.pixels.hashes[image]}-{number}-{signature}" if signature else ""

        def names_of(rows: Sequence[list[int]]) -> list[str]:
            names = {(image, number): (hashes.read_bytes(title(image, number)) or b"").decode() for image, number in rows}
            lacking = np.array([row for row, name in names.items() if name not in self.store]).reshape(-1, 2)
            for done in self._compute(lacking, label):
                names |= done
                known = {title(*row): torch.tensor(list(name.encode()), dtype=torch.uint8) for row, name in done.items()}
                hashes.write({name: value for name, value in known.items() if name and self.store.writable})
            return list(names.values())

        self._reader.names[:] = np.reshape(system.in_shares(names_of, self._rows(self.kept + 1).tolist()), (len(self), -1))
        self.store.refresh()

    def _compute(self, rows: np.ndarray, label: str) -> Iterator[dict[tuple[int, int], str]]:
        """Make these rows' pixels, and store the output for those that have no entry. Yields their names, batch by batch."""
        loader, found, is_planned = self.loader(), 0, False
        batches = [rows[start : start + loader.batch_size] for start in range(0, len(rows), loader.batch_size)]
        for (prepared,) in progress(loader.prepared(batches, len(batches) <= FEW), label, len(batches)):
            count = 0 if prepared.pixels is None else len(prepared.pixels)
            found += len(prepared.rows) - count
            if count and not is_planned:
                self._plan_space(rows, (len(rows) - found) * system.size(), label)
                is_planned = True
            if self.stored < 0 or not self.store.writable:
                return
            wanted = np.flatnonzero(prepared.rows[len(prepared.rows) - count :, 1] <= self.stored) - count
            if len(wanted):
                self._encode_and_store(prepared.pixels[wanted], prepared.rows[wanted], prepared.names[wanted])
            yield dict(zip(map(tuple, prepared.rows.tolist()), prepared.names.tolist(), strict=True))

    def is_complete(self) -> bool:
        """Whether the disk has every kept view."""
        return all(name.decode() in self.store for name in self._reader.names.flat)

    def make_resident(self, room: int) -> None:
        """Hold all kept views on the GPU if they fit into `room` bytes, or else the plain ones if those do."""
        fitting = [views for views in (self.kept + 1, 1) if len(self) * views * self.example.nbytes <= room]
        if not fitting:
            return
        rows = self._rows(fitting[0])
        resident = self.example.new_empty(len(rows), *self.example.shape)
        batches = [rows[start : start + 256] for start in range(0, len(rows), 256)]
        for part, (values,) in zip(resident.split(256), self.loader().stream(batches, is_brief=True), strict=True):
            part.copy_(values)
        self.resident = resident.unflatten(0, (len(self), -1))
        self._reader.resident = fitting[0]
