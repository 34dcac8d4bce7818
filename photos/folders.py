"""Reading the sorted photos and the loose ones."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from cache import Store
from console import in_threads, say
from data import (
    DECODING,
    IMAGE_SUFFIXES,
    MAX_PIXELS,
    UNREAD_SUFFIXES,
    DataError,
    Split,
    content_hash,
    list_files,
    load_image,
    suffix,
)
from rta import clean

from .labels import one_spelling, read_labels

Skipped = list[tuple[str, str]]  # path and reason


def readable(paths: Sequence[str], cache_dir: Path | None = None) -> tuple[list[str], Skipped]:
    """The files that decode, and the others with their reasons. The cache remembers those that did."""
    store = cache_dir and Store(cache_dir, "readable", MAX_PIXELS, DECODING)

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


def list_photos(folder: Path) -> list[str]:
    """The images below a folder. Photos that cannot be read, such as camera raw files, are counted aloud."""
    found = list_files(folder, IMAGE_SUFFIXES | UNREAD_SUFFIXES)
    unread = Counter(suffix(path) for path in found if suffix(path) in UNREAD_SUFFIXES)
    if unread:
        kinds = ", ".join(sorted(unread))
        say(f"passed over {unread.total():,} {kinds} files in {folder}, which are not read: export them as JPEG to sort them")
    return [path for path in found if suffix(path) in IMAGE_SUFFIXES]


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
        return [path for path in list_photos(folder) if not (apart and _place(path).startswith(apart))]

    exported, skipped = [Path(export)] if export else [], Skipped()
    if labelled.is_dir():
        parts = {path: Path(path).relative_to(labelled).parts for path in listing(labelled, unlabelled, *exported)}
        labels = one_spelling({path: clean(part[0]) for path, part in parts.items() if len(part) > 1})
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
    numbers = [ids[labels[path]] for path in known] + [-1] * len(loose)
    return Split([*known, *loose], known + loose, np.array(numbers), list(ids)), skipped
