"""A person's own photos: reading the sorted ones and the loose ones."""

import functools
import json
import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ssr2_vlc.data import IMAGE_SUFFIXES, DataError, Split, list_files, suffix
from ssr2_vlc.inputs import copies
from ssr2_vlc.inputs.images import UNREAD_SUFFIXES, content_hash, load_image
from ssr2_vlc.inputs.labels import JUNK, OUTLIERS, one_spelling, read_rows
from ssr2_vlc.rta import clean
from ssr2_vlc.system import in_threads, say

MARKER = ".gcd-export"  # of an exported folder: it holds hashes of the predictions that the folder was laid out from
NAMES = ".gcd-names"  # and this, in JSON, the name of the class that each of its folders was made for
SETS = ("train", "training", "val", "valid", "validation", "dev", "test", "testing")  # folders that hold class folders
Skipped = list[tuple[str, str]]  # path and reason


class Looks(Protocol):
    """Where the looks of photos that decode are remembered, by their hashes."""

    def read(self, name: str, out: Tensor) -> bool: ...
    def write(self, name: str, tensor: Tensor) -> None: ...


def readable(paths: Sequence[str], store: Looks | None = None) -> tuple[dict[str, str], dict[str, Tensor], Skipped]:
    """The hashes and the looks of the files that decode, and the others with their reasons."""
    hashes, looks = {}, {}

    def fault(path: str) -> str:
        try:
            if not os.path.isfile(path):
                return "no such file"
            key = hashes[path] = content_hash(path)
            looks[path] = torch.empty(copies.LOOK_BYTES, dtype=torch.uint8)
            if not (store and store.read(key, looks[path])):
                looks[path] = copies.look(load_image(path, 128))
                if store:
                    store.write(key, looks[path])
        except OSError as error:
            return f"unreadable ({error.strerror})"
        except DataError as error:
            return str(error).removeprefix(f"{path}: ")
        return ""

    faults = dict(zip(paths, in_threads(fault, paths, "checking images"), strict=True))
    good = [path for path in paths if not faults[path]]
    return {path: hashes[path] for path in good}, looks, [(path, why) for path, why in faults.items() if why]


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


def _place(path: str) -> str:
    """Where a file is, whichever way its folder was reached. A link to a photo is a file of its own."""
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


class Collection(NamedTuple):
    """A photo is its content, under whatever names it is listed."""

    split: Split
    skipped: Skipped
    hashes: dict[str, str]  # by path
    listed: Split  # the same files with their labels as written
    junk: list[str]  # files that are labelled JUNK
    conflicts: list[tuple[str, str]]  # paths and labels of the photos that have several labels
    missing: list[tuple[str, str]]  # and of the labelled photos that cannot be read
    other_paths: dict[str, str]  # the hashes of labelled photos, by the paths that are in no row: former ones, for instance
    looks: dict[str, Tensor]  # by path: see copies.py

    def are_junk(self) -> list[bool]:
        """For each row of the split."""
        marked = {self.hashes[path] for path in self.junk}
        return [self.hashes[path] in marked for path in self.split.paths]

    def originals(self) -> Tensor:
        """For each row of the split, the row of which it is a copy, or its own."""
        paths = self.split.paths
        return copies.originals(torch.stack([self.looks[path] for path in paths]), torch.tensor([*map(os.path.getsize, paths)]))

    def pictures(self) -> list[str]:
        """For each row of the split, the hash of its pixels."""
        return [copies.picture(self.looks[path]) for path in self.split.paths]


class KnownPhotos(NamedTuple):
    """The hashes by which the previous run knew its photos."""

    by_path: Mapping[str, str] = {}
    by_picture: Mapping[str, str] = {}

    def recognise(self, hashes: Mapping[str, str], looks: Mapping[str, Tensor]) -> dict[str, str]:
        """A photo whose tags alone have been edited keeps the hash that it had."""
        known = set(self.by_path.values())
        edited = [path for path, content in hashes.items() if content not in known]
        return {**hashes, **{path: self.by_picture.get(copies.picture(looks[path]), hashes[path]) for path in edited}}


def _split(pairs: Sequence[tuple[str, str]], loose: Sequence[str]) -> Split:
    ids = {name: i for i, name in enumerate(sorted({label for _, label in pairs}))}
    paths = [path for path, _ in pairs] + list(loose)
    return Split([*paths], paths, np.array([ids[label] for _, label in pairs] + [-1] * len(loose)), list(ids))


def _resolve(pairs: list[tuple[str, str]], loose: list[str], hashes: dict[str, str], skipped: Skipped) -> Collection:
    """A photo with two different labels has none."""
    labels_of = defaultdict(set)
    for path, label in pairs:
        labels_of[hashes[path]].add(label)
    conflicts = sorted((pair for pair in pairs if len(labels_of[hashes[pair[0]]]) > 1), key=lambda pair: hashes[pair[0]])
    agreed = [(path, label) for path, label in pairs if len(labels_of[hashes[path]]) == 1]
    for path, label in conflicts[:10]:
        others = ", ".join(map(repr, sorted(labels_of[hashes[path]] - {label})))
        say(f"{path} is labelled {label!r}, and the same photo {others}: it counts as unlabelled; see conflicts.csv")

    is_loose = {hashes[path] for path in loose}
    unsettled = {hashes[path]: path for path, _ in conflicts if hashes[path] not in is_loose}
    split = _split([(path, label) for path, label in agreed if label.casefold() != JUNK], [*loose, *unsettled.values()])
    junk = [path for path, label in agreed if label.casefold() == JUNK]
    return Collection(split, skipped, hashes, _split(pairs, loose), junk, conflicts, [], {}, {})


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


def collect(
    labelled: Path,
    unlabelled: Path,
    store: Looks | None = None,
    export: str = "",
    all_loose: bool = False,
    known: KnownPhotos | None = None,
) -> Collection:
    """If one folder lies inside the other, its images belong to the inner one alone. The export's are never read.

    With `all_loose`, a file below `unlabelled` that a CSV labels is listed among the loose ones too.
    """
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
        found = listing(labelled, unlabelled, *exported)
        labels = _class_folders(labelled, found)
        skipped += [(path, "not in a class folder") for path in found if path not in labels]
        pairs = list(labels.items())
    else:
        pairs = list({(path, label) for _, path, label in read_rows(labelled)})
    written = [(path, label) for path, label in pairs if label.casefold() != OUTLIERS]
    inbox = listing(unlabelled, labelled, *exported)
    hashes, looks, bad = readable(list(dict.fromkeys([*sorted(path for path, _ in written), *inbox])), store)

    known = known or KnownPhotos()
    hashes = known.recognise(hashes, looks)
    former = {} if labelled.is_dir() else known.by_path  # in class folders, a photo's path is its label
    now_at = _followed([path for path, _ in written], hashes, former)
    pairs = sorted({(now_at[path], label) for path, label in written}, key=lambda pair: pair[::-1])
    taken = set() if all_loose and not labelled.is_dir() else {_place(path) for path, _ in pairs}
    loose = [path for path in inbox if path in hashes and _place(path) not in taken]
    bad = [(path, reason) for path, reason in bad if now_at.get(path, path) == path]
    collection = _resolve([pair for pair in pairs if pair[0] in hashes], loose, hashes, skipped + bad)

    in_rows = set(collection.split.paths)
    elsewhere = {path: hashes.get(now) or former.get(path) for path, now in now_at.items() if path not in in_rows}
    collection = collection._replace(
        missing=[pair for pair in pairs if pair[0] not in hashes],
        other_paths={path: content for path, content in elsewhere.items() if content},
        looks=looks,
    )
    if not collection.split.old_classes:
        example = next((f" ({path}: {reason})" for path, reason in bad if path in dict(pairs)), "")
        raise DataError(
            f"--labelled {labelled} gives no readable image of a class{example}: it needs <class>/<photos>, or rows of path,label"
        )
    announce(collection.skipped)
    if moved := sum(now != path for path, now in now_at.items()):
        say(f"{moved:,} labelled photos have moved, and were found by their content")
    if changed := sum(path in hashes and hashes[now] != former.get(path, hashes[now]) for path, now in now_at.items()):
        say(f"{changed:,} labelled files have changed since the previous run, and keep their labels")
    if collection.missing:
        say(f"{len(collection.missing):,} labelled photos are missing or unreadable: their labels are kept")
    if collection.split.labels.min() >= 0:
        raise DataError(f"--unlabelled {unlabelled} holds no readable image that is not labelled already: add some")
    return collection
