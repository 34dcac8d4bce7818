"""Writing files whole or not at all, and CSV in which a user's text stays text."""

import contextlib
import csv
import hashlib
import io
import json
import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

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
