"""The cache's files: many entries in a few large files, which any number of runs share without locks.

A process appends only to segments of its own. An entry's bytes go into SEGMENT.bin, and then its place and checksum into
SEGMENT.index. So a kill leaves at most some bytes that nothing refers to, and a damaged entry is found and computed again.
"""

import contextlib
import errno
import hashlib
import os
import shutil
import struct
import threading
import time
import uuid
import weakref
import zlib
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from ssr2_vlc.files import digest
from ssr2_vlc.system import say

FORMAT = 2  # part of every folder's name, so a change to what is stored just starts a new folder
RESERVE = 2**30  # bytes that the cache leaves free on its disk
SEGMENT = 2**30  # bytes, after which the next segment begins
RECORD = struct.Struct("<16sQQI")  # of an index: the entry's key, offset, length and checksum
NO_SPACE = (errno.ENOSPC, errno.EDQUOT)

_LOCK = threading.Lock()
_OPEN: weakref.WeakSet["Store"] = weakref.WeakSet()
_WRITTEN: list[Path] = []  # the segments that this process has made, in all stores


def _bytes(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


def _key(name: str) -> bytes:
    return hashlib.sha256(name.encode()).digest()[:16]


def _checksum(key: bytes, content: memoryview) -> int:
    return zlib.crc32(content, zlib.crc32(key))


def _delete(segment: Path) -> None:
    for suffix in (".index", ".bin"):
        with contextlib.suppress(OSError):
            segment.with_suffix(suffix).unlink()


def give_back(needed_for: Path) -> bool:
    """Delete what this process has cached or is using on the disk of this folder. Returns whether there was anything."""
    segments = {*_WRITTEN, *(file for store in _OPEN for file in store.folder.glob("*.bin"))}
    segments = {file for file in segments if file.exists() and file.stat().st_dev == needed_for.stat().st_dev}
    for segment in segments:
        _delete(segment)
    if segments:
        say(f"{needed_for} is out of space, so the cache has given its own back: continuing without it; see --cache-dir")
        for store in _OPEN:
            store.writable = False
    return bool(segments)


class Store:
    """Tensors of known shape, by their names, in the folder that `kind` and `key` decide."""

    def __init__(self, cache_dir: Path, kind: str, *key: object) -> None:
        self.folder = cache_dir / kind / digest(FORMAT, *key)[:16]
        self.writable = True
        self._places: dict[bytes, tuple[str, int, int, int]] = {}  # by key: the file, offset, length and checksum
        self._indexed: dict[Path, int] = {}  # the bytes that have been read of each index
        self._verified: set[bytes] = set()
        self._segment: Path | None = None
        _OPEN.add(self)
        self.refresh()

    def __contains__(self, name: str) -> bool:
        return _key(name) in self._places

    def refresh(self) -> None:
        """Take note of the entries that have been added since. Segments sort by age, and the newest entry of a name counts."""
        for index in sorted(self.folder.glob("*.index")):
            with contextlib.suppress(OSError), index.open("rb") as stream:
                start = stream.seek(self._indexed.get(index, 0))
                records = stream.read()
                whole = len(records) - len(records) % RECORD.size
                file = str(index.with_suffix(".bin"))
                for key, offset, length, checksum in RECORD.iter_unpack(records[:whole]):
                    self._places[key] = file, offset, length, checksum
                    self._verified.discard(key)
                self._indexed[index] = start + whole

    def read(self, name: str, out: Tensor) -> bool:
        """Fill `out`, or return False. The checksum is verified on an entry's first read."""
        key, buffer = _key(name), _bytes(out)
        if not (place := self._places.get(key)):
            return False
        file, offset, length, checksum = place
        with contextlib.suppress(OSError, OverflowError), open(file, "rb", buffering=0) as stream:
            stream.seek(offset)
            is_whole = stream.readinto(buffer) == length == len(buffer)
            if is_whole and (key in self._verified or checksum == _checksum(key, buffer)):
                self._verified.add(key)
                return True
        self._places.pop(key, None)
        return False

    def read_bytes(self, name: str) -> bytes | None:
        """An entry whose length is not known beforehand."""
        place = self._places.get(_key(name))
        if not place or not 0 < place[2] <= SEGMENT:
            return None
        out = torch.empty(place[2], dtype=torch.uint8)
        return out.numpy().tobytes() if self.read(name, out) else None

    def write(self, entries: Mapping[str, Tensor]) -> None:
        """Add those that no run has added meanwhile. On a full disk or quota, this process's entries are deleted again."""
        with _LOCK:
            if not (self.writable and entries):
                return
            self.refresh()
            try:
                self._append({_key(name): tensor for name, tensor in entries.items() if name not in self})
            except OSError as error:
                self.writable = False
                say(f"cannot write to the cache {self.folder} ({error.strerror}): continuing without it; see --cache-dir")
                while error.errno in NO_SPACE and _WRITTEN:
                    _delete(_WRITTEN.pop())
            self.refresh()

    def _open_segment(self) -> Path:
        """A segment's name is never used again, so a reader's offsets stay true even if the cache is deleted under it."""
        with contextlib.suppress(FileNotFoundError):
            if self._segment and self._segment.stat().st_size < SEGMENT:
                return self._segment
        self.folder.mkdir(parents=True, exist_ok=True)
        self._segment = self.folder / f"{time.time_ns():x}-{uuid.uuid4().hex[:8]}.bin"
        _WRITTEN.append(self._segment)
        self._segment.touch()
        return self._segment

    def _append(self, entries: Mapping[bytes, Tensor]) -> None:
        if not entries:
            return
        segment, records = self._open_segment(), []
        with segment.open("r+b") as stream:
            stream.seek(0, os.SEEK_END)
            for key, tensor in entries.items():
                content = _bytes(tensor.cpu().contiguous())
                records.append(RECORD.pack(key, stream.tell(), len(content), _checksum(key, content)))
                stream.write(content)
        with segment.with_suffix(".index").open("ab") as stream:
            stream.writelines(records)

    def free_bytes(self) -> int:
        return shutil.disk_usage(next(folder for folder in self.folder.absolute().parents if folder.exists())).free - RESERVE
