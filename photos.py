"""A person's own photos: reading the sorted and the loose ones, and laying a result out as class folders."""

import csv
import io
import os
import re
import shutil
import tempfile
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

import files
from cache import Store
from console import in_threads, say
from data import IMAGE_SUFFIXES, MAX_PIXELS, DataError, Split, content_hash, list_images, load_image

Skipped = list[tuple[str, str]]  # path and reason
MARKER = ".gcd-export"  # holds the hash of the predictions that a folder was laid out from


def readable(paths: Sequence[str], cache_dir: Path | None = None) -> tuple[list[str], Skipped]:
    """The files that decode, and the others with their reasons. The cache remembers those that did."""
    store = cache_dir and Store(cache_dir, "readable", MAX_PIXELS)

    def fault(path: str) -> str:
        try:
            if not os.path.isfile(path):
                return "no such file"
            key = content_hash(path)
            if not (store and store.read(key, torch.empty(1))):
                load_image(path, 64)
                if store:
                    store.write(key, torch.ones(1))
        except OSError as error:
            return f"unreadable ({error.strerror})"
        except DataError as error:
            return str(error).removeprefix(f"{path}: ")
        return ""

    faults = dict(zip(paths, in_threads(fault, paths, "checking images"), strict=True))
    return [path for path in paths if not faults[path]], [(path, reason) for path, reason in faults.items() if reason]


def announce(skipped: Skipped, most: int = 10) -> None:
    for path, reason in skipped[:most]:
        say(f"skipped {path}: {reason}")
    if len(skipped) > most:
        say(f"skipped {len(skipped) - most:,} more: see skipped.csv")


def _is_image(cell: str) -> bool:
    return os.path.splitext(cell.strip())[1].lower() in IMAGE_SUFFIXES


def _name(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def read_labels(file: Path) -> dict[str, str]:
    """Each path's label. Paths may be relative to the file. Only a file of more than two columns needs a header."""
    try:
        text = file.read_text(encoding="utf-8-sig")
        tables = [list(csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)) for delimiter in "\t;,"]
    except (UnicodeDecodeError, csv.Error) as error:
        raise DataError(f"--labelled {file} is not a UTF-8 CSV: save it as CSV UTF-8") from error
    rows = max(tables, key=lambda table: sum(len(row) > 1 and any(map(_is_image, row)) for row in table))
    rows = [[files.unescape(cell.strip()) for cell in row] for row in rows]
    first = next((i for i, row in enumerate(rows) if len(row) > 1 and any(map(_is_image, row))), None)
    if first is None:
        raise DataError(f"--labelled {file} names no image with a label: write rows of path,label")
    path_column = next(i for i, cell in enumerate(rows[first]) if _is_image(cell))
    header = next(([cell.lower() for cell in row] for row in reversed(rows[:first]) if sum(map(bool, row)) > 1), [])
    named = [header.index(word) for word in ("label", "class", "name") if word in header and header.index(word) != path_column]
    others = named[:1] or sorted({i for row in rows[first:] for i, cell in enumerate(row) if cell} - {path_column})
    if len(others) != 1:
        raise DataError(
            f"--labelled {file}: which column is the label? Add the header path,label and quote cells that hold commas"
        )
    labels: dict[str, str] = {}
    for number, row in enumerate(rows[first:], first + 1):
        if any(header) and any(row[len(header) :]):
            raise DataError(f"--labelled {file}, row {number}: more cells than the header has; quote cells that hold commas")
        path, label = (row[i] if i < len(row) else "" for i in (path_column, others[0]))
        if path and label and [cell.lower() for cell in row] != header:
            path = os.path.abspath(file.parent / os.path.expanduser(path))
            if labels.setdefault(path, _name(label)) != _name(label):
                raise DataError(f"--labelled {file}, row {number}: {path} is also labelled {labels[path]!r}; keep one label")
    return labels


def _place(path: str) -> str:
    """Where a file is, whichever way its folder was reached. A link to a photo counts as a photo of its own."""
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


def load(labelled: Path, unlabelled: Path, cache_dir: Path, export: str = "") -> tuple[Split, Skipped]:
    """If one folder lies inside the other, its images belong to the inner one alone. The export's are never read."""
    if not labelled.exists():
        raise DataError(f"--labelled {labelled} does not exist: give a folder of class folders, or a CSV of path,label")
    if not unlabelled.is_dir():
        raise DataError(f"--unlabelled {unlabelled} is not a folder: give the folder of your loose photos")
    if labelled.resolve() == unlabelled.resolve():
        raise DataError("--labelled and --unlabelled are the same folder: give the sorted photos a folder of their own")

    def listing(folder: Path, *inner: Path) -> list[str]:
        apart = tuple(f"{part.resolve()}{os.sep}" for part in inner if folder.resolve() in part.resolve().parents)
        return [path for path in list_images(folder) if not (apart and _place(path).startswith(apart))]

    exported, skipped = [Path(export)] if export else [], Skipped()
    if labelled.is_dir():
        parts = {path: Path(path).relative_to(labelled).parts for path in listing(labelled, unlabelled, *exported)}
        labels = {path: _name(part[0]) for path, part in parts.items() if len(part) > 1}
        skipped += [(path, "not in a class folder") for path in parts if path not in labels]
    else:
        labels = read_labels(labelled)
    taken = set(map(_place, labels))
    loose = [path for path in listing(unlabelled, labelled, *exported) if _place(path) not in taken]
    known, bad_known = readable(sorted(labels, key=lambda path: (labels[path], path)), cache_dir)
    if not known:
        example = f" ({bad_known[0][0]}: {bad_known[0][1]})" if bad_known else ""
        raise DataError(
            f"--labelled {labelled} gives no readable image of a class{example}: it needs <class>/<photos>, or rows of path,label"
        )
    loose, bad_loose = readable(loose, cache_dir)
    announce(skipped := skipped + bad_known + bad_loose)
    if not loose:
        raise DataError(f"--unlabelled {unlabelled} holds no readable image that is not labelled already: add some")
    ids = {name: i for i, name in enumerate(sorted({labels[path] for path in known}))}
    return Split(
        [*known, *loose], known + loose, np.array([ids[labels[path]] for path in known] + [-1] * len(loose)), list(ids)
    ), skipped


def _free_name(name: str, suffix: str, taken: set[str]) -> str:
    """One visible path component, unlike those `taken` even where the disk ignores case."""
    name = re.sub(r"^[.\s]|^__MACOSX$|^@eaDir$|[/\\\x00-\x1f]|[.\s]$", "_", name)
    name = os.fsencode(name)[:200].decode(errors="ignore") or "_"
    candidates = (f"{name}{f' {n}' if n > 1 else ''}{suffix}" for n in range(1, len(taken) + 2))
    result = next(candidate for candidate in candidates if _name(candidate).casefold() not in taken)
    taken.add(_name(result).casefold())
    return result


def check_export(folder: Path, split: Split) -> None:
    if not all(isinstance(source, str) for source in split.sources):
        raise DataError("--export needs images that are files, and this dataset's are not: leave it out")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())) and not (folder / MARKER).exists():
        raise DataError(f"--export {folder} is not empty: give a new folder")


def export(folder: Path, split: Split, predictions: Path, copy: bool) -> None:
    """A folder for each class, with the labelled photos too, so that it can be corrected and given as --labelled."""
    mark = content_hash(str(predictions))
    if (folder / MARKER).exists():  # it may hold corrections by now
        if (folder / MARKER).read_text() != mark:
            raise DataError(f"--export {folder} holds another run's export: give a new folder")
        return
    with predictions.open(encoding="utf-8", errors="surrogateescape", newline="") as stream:
        rows = [(files.unescape(row["path"]), files.unescape(row["name"])) for row in csv.DictReader(stream)]
    rows = [(path, split.old_classes[label]) for path, label in zip(split.paths, split.labels, strict=True) if label >= 0] + rows
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as scratch:
        draft, taken, classes = Path(scratch) / "draft", set[str](), dict[str, tuple[Path, set[str]]]()
        for path, name in rows:
            if name not in classes:
                classes[name] = draft / _free_name(name, "", taken), set()
                classes[name][0].mkdir(parents=True)
            target = classes[name][0] / _free_name(Path(path).stem, Path(path).suffix, classes[name][1])
            if copy:
                shutil.copy2(path, target)
            else:
                target.symlink_to(os.path.realpath(path))
        (draft / MARKER).write_text(mark)
        draft.replace(folder)
    say(f"{len(rows):,} photos in {len(classes)} class folders: {folder}")
