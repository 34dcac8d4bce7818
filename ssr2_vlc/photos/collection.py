"""A person's own photos: reading the sorted ones and the unlabelled ones."""

import functools
import json
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ssr2_vlc.data import IMAGE_SUFFIXES, DataError, Split, list_files, suffix
from ssr2_vlc.inputs import copies
from ssr2_vlc.inputs.copies import Skipped
from ssr2_vlc.inputs.images import UNREAD_SUFFIXES
from ssr2_vlc.inputs.labels import JUNK, OUTLIERS, UNLABELLED, one_spelling, read_rows
from ssr2_vlc.photos import sorted_folder
from ssr2_vlc.photos.sorted_folder import SortedFolder
from ssr2_vlc.rta import clean
from ssr2_vlc.store import Store
from ssr2_vlc.system import say

MARKER = ".gcd-export"  # of an exported folder: it holds hashes of the predictions that the folder was laid out from
NAMES = ".gcd-names"  # and this, in JSON, the name of the class that each of its folders was made for
SETS = ("train", "training", "val", "valid", "validation", "dev", "test", "testing")  # folders that hold class folders


def announce(skipped: Skipped, most: int = 10) -> None:
    for path, reason in skipped[:most]:
        say(f"skipped {path}: {reason}")
    if len(skipped) > most:
        say(f"skipped {len(skipped) - most:,} more: see skipped.csv")


def _outside_exports(folder: Path, paths: list[str]) -> list[str]:
    """An export below a folder only repeats photos that are elsewhere."""

    @functools.cache
    def is_exported(parent: Path) -> bool:
        if parent in (folder, parent.parent):
            return False
        if (parent / MARKER).exists():
            say(f"passed over the export {parent}: to use its corrections, give it as --labelled")
            return True
        return is_exported(parent.parent)

    return [path for path in paths if not is_exported(Path(path).parent)]


def list_photos(folder: Path) -> list[str]:
    """The images below a folder. Photos that cannot be read, such as camera raw files, are counted aloud."""
    found = _outside_exports(folder, list_files(folder, IMAGE_SUFFIXES | UNREAD_SUFFIXES))
    unread = Counter(suffix(path) for path in found if suffix(path) in UNREAD_SUFFIXES)
    if unread:
        kinds = ", ".join(sorted(unread))
        say(f"passed over {unread.total():,} {kinds} files in {folder}, which are not read: export them as JPEG to sort them")
    return [path for path in found if suffix(path) in IMAGE_SUFFIXES]


def place(path: str) -> str:
    """Where a file is, whichever way its folder was reached. A link to a photo is a file of its own."""
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


class Collection(NamedTuple):
    """A photo is its content. It has one row of the split, under however many paths it is listed."""

    split: Split
    skipped: Skipped
    hashes: dict[str, str]  # by path
    thumbnails: dict[str, Tensor]  # by path: see copies.py
    listed: Split  # the labelled files, with their labels as written, and then all of the inbox's
    marks: list[str]  # for each row: JUNK, OUTLIERS or UNLABELLED, if it is listed so and has no other label
    conflicts: list[tuple[str, str]]  # paths and labels of the photos that have several labels
    missing: list[tuple[str, str]]  # and of the labelled photos that cannot be read
    other_paths: dict[str, str]  # the hashes of labelled photos, by paths at which they no longer are
    sorted_folder: SortedFolder | None

    def rows(self) -> dict[str, int]:
        """Of every file."""
        by_content = {self.hashes[path]: row for row, path in enumerate(self.split.paths)}
        return {path: by_content[self.hashes[path]] for path in [*self.listed.paths, *self.split.paths]}

    def inbox(self) -> list[str]:
        return [path for path, label in zip(self.listed.paths, self.listed.labels, strict=True) if label < 0]

    def from_elsewhere(self) -> list[int]:
        """The rows of the photos that are not in the inbox."""
        in_inbox = {self.hashes[path] for path in self.inbox()}
        return [row for row, path in enumerate(self.split.paths) if self.hashes[path] not in in_inbox]

    def are_junk(self) -> Tensor:
        return torch.tensor([mark == JUNK for mark in self.marks])

    def originals(self) -> Tensor:
        """For each row, the row of which it is a copy, or its own."""
        paths = self.split.paths
        return copies.originals(
            torch.stack([self.thumbnails[path] for path in paths]), torch.tensor([*map(os.path.getsize, paths)])
        )


class KnownPhotos(NamedTuple):
    """The hashes by which the previous run knew its photos."""

    by_path: Mapping[str, str] = {}
    by_picture: Mapping[str, str] = {}

    def recognise(self, hashes: Mapping[str, str], thumbnails: Mapping[str, Tensor]) -> dict[str, str]:
        """A photo whose tags alone have been edited keeps the hash that it had."""
        known = set(self.by_path.values())
        edited = [path for path, content in hashes.items() if content not in known]
        return {**hashes, **{path: self.by_picture.get(copies.pixel_hash(thumbnails[path]), hashes[path]) for path in edited}}


def _with_labels(pairs: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    return [(path, label) for path, label in pairs if label.casefold() not in (OUTLIERS, UNLABELLED)]


def _split(pairs: Sequence[tuple[str, str]], unlabelled: Sequence[str]) -> Split:
    ids = {name: i for i, name in enumerate(sorted({label for _, label in pairs}))}
    paths = [path for path, _ in pairs] + list(unlabelled)
    return Split([*paths], paths, np.array([ids[label] for _, label in pairs] + [-1] * len(unlabelled)), list(ids))


def _resolve(
    pairs: list[tuple[str, str]], inbox: list[str], hashes: dict[str, str]
) -> tuple[Split, list[str], list[tuple[str, str]]]:
    """A `Collection`'s split, marks and conflicts. A photo with two different labels has none."""
    labels_of, marks = defaultdict(set), {}
    for path, label in pairs:
        if label.casefold() in (OUTLIERS, UNLABELLED):
            marks[hashes[path]] = label.casefold()
        else:
            labels_of[hashes[path]].add(label)

    labelled, conflicts = dict[str, tuple[str, str]](), []
    for path, label in _with_labels(pairs):
        content = hashes[path]
        marks.pop(content, None)
        if len(labels_of[content]) > 1:
            conflicts.append((path, label))
        elif label.casefold() == JUNK:
            marks[content] = JUNK
        else:
            labelled.setdefault(content, (path, label))
    conflicts.sort(key=lambda pair: hashes[pair[0]])
    for path, label in conflicts[:10]:
        others = ", ".join(map(repr, sorted(labels_of[hashes[path]] - {label})))
        say(f"{path} is labelled {label!r}, and the same photo {others}: it counts as unlabelled; see conflicts.csv")

    unlabelled: dict[str, str] = {}
    for path in [*inbox, *(path for path, _ in pairs)]:
        if hashes[path] not in labelled:
            unlabelled.setdefault(hashes[path], path)
    split = _split(list(labelled.values()), list(unlabelled.values()))
    return split, [marks.get(hashes[path], "") for path in split.paths], conflicts


def _followed(paths: Sequence[str], hashes: Mapping[str, str], former: Mapping[str, str]) -> dict[str, str]:
    """Where each of these photos is now. One that is no longer at its path is known by the content that it had in `former`."""
    by_content = {content: path for path, content in reversed(list(hashes.items()))}
    gone = [path for path in paths if path in former and hashes.get(path) != former[path]]
    return {path: path for path in paths} | {path: by_content[former[path]] for path in gone if former[path] in by_content}


def _class_folders(folder: Path, paths: Sequence[str]) -> dict[str, str]:
    """The label of each of these photos that is in a class folder. Those may lie below train/, val/ and test/."""
    parts = {path: Path(path).relative_to(folder).parts for path in paths}
    tops = {part[0] for part in parts.values() if len(part) > 1}
    sets = {name for name in tops if name.casefold() in SETS}
    is_nested = any(part[0] in sets and len(part) > 2 for part in parts.values())
    if is_nested and (len(sets) > 1 or sets == tops) and not (folder / MARKER).exists():
        say(f"taking the folders inside {', '.join(sorted(sets))} as the classes")
        parts = {path: part[part[0] in sets :] for path, part in parts.items()}
    names = json.loads((folder / NAMES).read_bytes()) if (folder / NAMES).exists() else {}
    return one_spelling({path: clean(names.get(part[0], part[0])) for path, part in parts.items() if len(part) > 1})


def _photos_in(folder: Path, *others: Path) -> list[str]:
    """Those that are in none of the other folders that lie inside this one."""
    inner = tuple(f"{other.resolve()}{os.sep}" for other in others if folder.resolve() in other.resolve().parents)
    return [path for path in list_photos(folder) if not (inner and place(path).startswith(inner))]


def _in_class_folders(folder: Path, *others: Path) -> tuple[list[tuple[str, str]], Skipped]:
    """Paths with their labels."""
    found = _photos_in(folder, *others)
    labels = _class_folders(folder, found)
    return list(labels.items()), [(path, "not in a class folder") for path in found if path not in labels]


def _check(labelled: Path, unlabelled: Path) -> None:
    if not labelled.exists():
        raise DataError(f"--labelled {labelled} does not exist: give a folder of class folders, or a CSV of path,label")
    if not unlabelled.is_dir():
        raise DataError(f"--unlabelled {unlabelled} is not a folder: give the folder of your unlabelled photos")
    if labelled.resolve() == unlabelled.resolve():
        raise DataError("--labelled and --unlabelled are the same folder: give the sorted photos a folder of their own")


def collect(
    labelled: Path,
    unlabelled: Path,
    store: Store | None = None,
    export: str = "",
    known: KnownPhotos | None = None,
    earlier: SortedFolder | None = None,
) -> Collection:
    """If one folder lies inside the other, its images belong to the inner one alone. The export's are never read.

    earlier: the sorted folder of the round whose report saved the table `labelled`.
    """
    _check(labelled, unlabelled)
    exported = [Path(export)] if export else []
    inbox = _photos_in(unlabelled, labelled, *exported)
    folder = Path(earlier.path) if earlier else labelled
    in_folder, skipped = _in_class_folders(folder, unlabelled, *exported) if folder.is_dir() else ([], [])
    written = in_folder if labelled.is_dir() else list({(path, label) for _, path, label in read_rows(labelled)})
    paths = [*sorted(path for path, _ in written), *(path for path, _ in in_folder), *inbox]
    hashes, thumbnails, bad = copies.readable(list(dict.fromkeys(paths)), store)

    known = known or KnownPhotos()
    hashes = known.recognise(hashes, thumbnails)
    former = {} if labelled.is_dir() else known.by_path  # in class folders, a photo's path is its label
    now_at = _followed([path for path, _ in written], hashes, former)
    pairs = sorted({(now_at[path], label) for path, label in written}, key=lambda pair: pair[::-1])
    if earlier:
        pairs = sorted_folder.merge(pairs, in_folder, hashes, earlier.now)
    bad = [(path, reason) for path, reason in bad if now_at.get(path, path) == path]
    present = [pair for pair in pairs if pair[0] in hashes]
    missing = [pair for pair in _with_labels(pairs) if pair[0] not in hashes]
    inbox = [path for path in inbox if path in hashes]

    split, marks, conflicts = _resolve(present, inbox, hashes)
    if not split.old_classes:
        example = next((f" ({path}: {reason})" for path, reason in bad if path in dict(pairs)), "")
        raise DataError(
            f"--labelled {labelled} gives no readable image of a class{example}: it needs <class>/<photos>, or rows of path,label"
        )
    announce(skipped + bad)
    if not inbox:
        raise DataError(f"--unlabelled {unlabelled} holds no readable image: add some")
    if moved := sum(now != path for path, now in now_at.items()):
        say(f"{moved:,} labelled photos have moved, and were found by their content")
    if changed := sum(path in hashes and hashes[now] != former.get(path, hashes[now]) for path, now in now_at.items()):
        say(f"{changed:,} labelled files have changed since the previous run, and keep their labels")
    if missing:
        say(f"{len(missing):,} labelled photos are missing or unreadable: their labels are kept")
    other_paths = {path: former[path] for path in now_at if path in former and path not in hashes}
    listed = _split(_with_labels(present), inbox)
    record = None
    if earlier or labelled.is_dir():
        record = SortedFolder(str(folder), sorted_folder.classes(in_folder, hashes), earlier.now if earlier else None)
    return Collection(split, skipped + bad, hashes, thumbnails, listed, marks, conflicts, missing, other_paths, record)
