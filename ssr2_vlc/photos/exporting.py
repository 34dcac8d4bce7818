"""Laying a result out as class folders."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ssr2_vlc import files
from ssr2_vlc.data import DataError, Split
from ssr2_vlc.files import digest
from ssr2_vlc.inputs.images import content_hash
from ssr2_vlc.inputs.labels import OUTLIERS, read_labels
from ssr2_vlc.inputs.tables import read_table
from ssr2_vlc.photos.collection import MARKER, NAMES
from ssr2_vlc.rta import clean
from ssr2_vlc.system import say


def _free_name(name: str, suffix: str, taken: set[str]) -> str:
    """One visible path component that Windows allows too, unlike those `taken` even where the disk ignores case."""
    name = re.sub(r"^[.\s]|^__MACOSX$|^@eaDir$|[/\\<>:\"|?*\x00-\x1f]|[.\s]$", "_", name)
    name = re.sub(r"^(?=(CON|PRN|AUX|NUL|COM\d|LPT\d)(\.|$))", "_", name, flags=re.IGNORECASE)
    name = os.fsencode(name)[:200].decode(errors="ignore") or "_"
    candidates = (f"{name}{f' {n}' if n > 1 else ''}{suffix}" for n in range(1, len(taken) + 2))
    result = next(candidate for candidate in candidates if clean(candidate).casefold() not in taken)
    taken.add(clean(result).casefold())
    return result


def check_export(folder: Path, split: Split, in_use: Iterable[Path] = ()) -> None:
    """`in_use` are the folders that the run itself writes to."""
    if not all(isinstance(source, str) for source in split.sources):
        raise DataError("--export needs images that are files, and this dataset's are not: leave it out")
    for other in in_use:
        if other.resolve().is_relative_to(folder.resolve()):
            raise DataError(f"--export {folder} is or holds the run's own folder {other}: give another, such as {other}-classes")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())) and not (folder / MARKER).exists():
        raise DataError(f"--export {folder} is not empty: give a new folder")


def check_unused(folder: Path) -> None:
    """Before a run whose predictions no export can hold yet."""
    if (folder / MARKER).exists():
        raise DataError(f"--export {folder} holds an export of other predictions: give a new folder")


def links_to_copies(folder: Path) -> None:
    """Each photo stays where it is, so corrections are kept."""
    links = [path for path in folder.rglob("*") if path.is_symlink() and not path.is_dir()]
    for link in links:
        with link.open("rb") as original, files.writing(link, durable=False) as copy:
            shutil.copyfileobj(original, copy)
    if links:
        say(f"replaced {len(links):,} links by copies: {folder}")


def _link(path: str, target: Path) -> None:
    try:
        target.symlink_to(os.path.realpath(path))
    except (OSError, NotImplementedError) as error:
        reason = getattr(error, "strerror", None) or error
        raise DataError(f"--export cannot make links there ({reason}): give the same command with --export-as copy") from error


def _lay_out(folder: Path, rows: list[tuple[str, str]], copy: bool) -> int:
    """Returns the number of classes."""
    folder_names: set[str] = set()
    names = {}  # of the classes, by their folders', which cannot hold every character
    classes: dict[str, tuple[Path, set[str]]] = {}  # each class's folder, and the names taken in it
    for path, name in rows:
        key = clean(name).casefold()
        if key not in classes:
            classes[key] = folder / _free_name(name, "", folder_names), set()
            classes[key][0].mkdir(parents=True)
            names[classes[key][0].name] = name
        class_folder, taken = classes[key]
        target = class_folder / _free_name(Path(path).stem, Path(path).suffix, taken)
        if copy:
            shutil.copy2(path, target)
        else:
            _link(path, target)
    files.write_json(folder / NAMES, names)
    return len(classes)


class Predictions(NamedTuple):
    """predictions.csv, as a person may have edited it."""

    file: Path
    names: dict[str, str]  # by path. An outlier's is OUTLIERS
    edited: set[str]  # the paths whose name has been corrected by hand
    marks: list[str]  # hashes by which an export of these is known


def read_predictions(file: Path, class_names: Sequence[str]) -> Predictions:
    names = read_labels(file)
    marks = [content_hash(str(file)), digest(sorted(names.items()))]  # the second outlasts saving from a spreadsheet
    header, *rows = ([files.unescape(cell) for cell in cells] for _, cells in read_table(file, errors="surrogateescape"))
    guesses = {(str(number), clean(name)) for number, name in enumerate(class_names)}
    records = (dict(zip(header, cells, strict=False)) for cells in rows)
    untouched = [record for record in records if (record.get("cluster"), clean(record.get("name", ""))) in guesses]
    outliers = {record["path"]: OUTLIERS for record in untouched if record.get("outlier", "").lower() == "true"}
    return Predictions(file, names | outliers, names.keys() - {record["path"] for record in untouched}, marks)


def places(split: Split, predictions: Predictions, rows: Mapping[str, int], fixed: Mapping[int, str]) -> list[tuple[str, str]]:
    """Each photo's path and class: by its label, or else as edited in the predictions, as `fixed` for its row, or as predicted.

    rows: each file's row of the split.
    """
    if absent := [path for path in predictions.names if not os.path.exists(path)]:
        raise DataError(f"{predictions.file} names {absent[0]}, which does not exist: correct the row, or delete it")
    by_row = {rows[path]: name for path, name in predictions.names.items() if path in rows}
    by_row |= fixed
    by_row |= {rows[path]: name for path, name in predictions.names.items() if path in rows and path in predictions.edited}
    by_row |= {row: split.old_classes[label] for row, label in enumerate(split.labels) if label >= 0}
    if unnamed := len(split.paths) - len(by_row):
        say(f"{unnamed:,} photos have no name in {predictions.file}, and are left out of the export")
    added_by_hand = [(path, name) for path, name in predictions.names.items() if path not in rows]
    return [(split.paths[row], by_row[row]) for row in sorted(by_row)] + added_by_hand


def is_exported(folder: Path, predictions: Predictions) -> bool:
    return (folder / MARKER).exists() and not set((folder / MARKER).read_text().split()).isdisjoint(predictions.marks)


def export(folder: Path, rows: list[tuple[str, str]], marks: list[str], copy: bool) -> None:
    """A folder for each class, with the labelled photos too, so that it can be corrected and given as --labelled."""
    check_unused(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}.", dir=folder.parent) as scratch:
        draft = Path(scratch) / "draft"
        count = _lay_out(draft, rows, copy)
        (draft / MARKER).write_text("\n".join(marks))
        draft.replace(folder)
    say(f"{len(rows):,} photos in {count} class folders: {folder}")
