"""The files of --cache-dir.

Each entry is one file, written atomically and ending in its checksum. So runs can share a cache without locks, and an entry
that is cut short or damaged is computed again.
"""

import os
import shutil
import zlib
from pathlib import Path

import torch
from torch import Tensor

from ssr2_vlc import files
from ssr2_vlc.files import digest
from ssr2_vlc.system import say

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
