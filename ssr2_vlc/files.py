"""Writing files whole or not at all, locks, and CSV in which a user's text stays text."""

import contextlib
import csv
import errno
import hashlib
import io
import json
import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import filelock

LEASE = 30.0  # seconds without a sign of life, after which a lock's holder counts as dead
_FORMULA = ("=", "+", "-", "@", "\t", "\r")


@contextlib.contextmanager
def writing(file: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """A stream that replaces the file in one step. Without `durable`, a power cut may damage it: the cache checks for that."""
    temporary = file.with_name(f".{file.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("wb") as stream:
            yield stream
            if durable:
                stream.flush()
                os.fsync(stream.fileno())
        temporary.replace(file)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(file)) from error
    finally:
        if temporary.exists():
            temporary.unlink()


def write(file: Path, *parts: bytes | memoryview, durable: bool = True) -> None:
    with writing(file, durable) as stream:
        stream.writelines(parts)


def write_json(file: Path, value: Any) -> None:
    write(file, (json.dumps(value, indent=2) + "\n").encode())


def lock(file: Path, wait: bool = False) -> filelock.BaseFileLock | None:
    """An acquired lock, which a killed process does not keep. None if another process has it."""
    try:
        try:
            return filelock.FileLock(file, fallback_to_soft=False).acquire(blocking=wait).lock
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
        # Some clusters' file systems have no flock. A lease is renewed by its holder, and has to be watched to expire.
        lease = filelock.SoftFileLease(f"{file}-lease", lease_duration=LEASE)
        return lease.acquire(timeout=-1 if wait else 1.5 * LEASE).lock
    except filelock.Timeout:
        return None


def escape(cell: object) -> object:
    """A leading ' stops a spreadsheet from running text as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip("'").startswith(_FORMULA) else cell


def unescape(cell: str) -> str:
    return cell.removeprefix("'") if cell.lstrip("'").startswith(_FORMULA) else cell


def write_csv(file: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(header)
    writer.writerows(map(escape, row) for row in rows)
    write(file, text.getvalue().encode(errors="surrogateescape"))  # a file's name need not be valid UTF-8


def digest(*parts: object) -> str:
    """A name for a file, from plain values."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
