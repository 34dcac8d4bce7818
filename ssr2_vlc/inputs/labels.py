"""A table of paths and labels, as people write it and as spreadsheets save it."""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from ssr2_vlc import files
from ssr2_vlc.data import IMAGE_SUFFIXES, DataError, suffix
from ssr2_vlc.inputs.images import UNREAD_SUFFIXES
from ssr2_vlc.inputs.tables import LOOKED_AT, Row, finder, heading, read_table
from ssr2_vlc.rta import clean
from ssr2_vlc.system import say

Key = TypeVar("Key")

JUNK = "(junk)"  # as a label, or a class folder's name, it marks photos that belong to no class
OUTLIERS = "(outliers)"  # an export's folder for the photos that fit no class: it is no label
UNLABELLED = "(unlabelled)"  # nor is this, by which the report keeps a photo from outside the inbox among the unlabelled ones
NO_LABEL = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "None", "NULL", "null", "-1", "-1.0", "-100", "-", "?")
_SURE = ("label", "class")  # headings that settle which column is the label
_LIKELY = ("name", "species", "category", "tag", "breed", "type", "kind")
_FOLDERS = ("folder", "subfolder", "directory", "dir", "path", "relativepath", "relative path", "folder path", "rel path")
_IN_AN_ARCHIVE = re.compile(r"\w+/(train|test)/\d+")  # as an image of CIFAR is called


def is_photo(cell: str) -> bool:
    return suffix(cell.strip()) in IMAGE_SUFFIXES | UNREAD_SUFFIXES or bool(_IN_AN_ARCHIVE.fullmatch(cell))


def _names_a_photo(cells: list[str]) -> bool:
    return len(cells) > 1 and any(map(is_photo, cells))


def cell_at(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _is_utf8(text: str) -> bool:
    return not re.search("[\udc80-\udcff]", text)


def one_spelling(labels: dict[Key, str]) -> dict[Key, str]:
    """Labels that differ only in letter case, or as 1 and 1.0 do, are one class, under its commonest spelling."""
    keys = {label: re.sub(r"^(-?\d+)\.0+$", r"\1", clean(label).casefold()) for label in set(labels.values())}
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for label in sorted(labels.values()):
        spellings[keys[label]][label] += 1
    chosen = {key: counts.most_common(1)[0][0] for key, counts in spellings.items()}
    for key, counts in spellings.items():
        if len(counts) > 1:
            listed = " and ".join(map(repr, counts))
            say(f"{listed} differ only in how they are written: taking them as one class, {chosen[key]!r}")
    return {path: chosen[keys[label]] for path, label in labels.items()}


def _without_placeholders(file: Path, labels: dict[int, str]) -> dict[int, str]:
    """What programs write for a missing value is no label. With a ' before it, it is one."""
    for mark, count in Counter(label for label in labels.values() if label in NO_LABEL).items():
        say(f"{file}: taking {mark} as no label, in {count:,} rows; if it is a class, write '{mark}")
    kept = {number: label for number, label in labels.items() if label not in NO_LABEL}
    return {number: label[1:] if label[0] == "'" and label[1:] in NO_LABEL else label for number, label in kept.items()}


def _path_column(rows: list[Row], find: Callable[[str], str]) -> int:
    """Of the columns that name photos, the one whose files exist."""

    def found(column: int) -> int:
        return sum(os.path.isfile(find(written_path(cells, [column]))) for _, cells in rows[:LOOKED_AT])

    return max((i for i, cell in enumerate(rows[0][1]) if is_photo(cell)), key=found)


def _label_column(file: Path, header: list[str], rows: list[Row], path_column: int) -> int:
    def repeats_the_file_name(column: int) -> bool:
        for _, cells in rows:
            name = Path(cell_at(cells, path_column).replace("\\", "/"))
            if cell_at(cells, column) and not (is_photo(cells[column]) or files.unescape(cells[column]) == name.stem):
                return False
        return True

    def headed(words: Iterable[str], columns: list[int]) -> list[int]:
        return [i for i in columns if heading(cell_at(header, i)) in words]

    for word in _SURE:
        if exact := [i for i, cell in enumerate(header) if cell.casefold() == word and i != path_column]:
            return exact[0]
    filled = sorted({i for _, cells in rows for i, cell in enumerate(cells) if cell} - {path_column})
    candidates = [i for i in filled if not repeats_the_file_name(i)] or filled
    candidates = [i for i in candidates if i not in headed(_FOLDERS, candidates)] or candidates
    candidates = headed(_SURE, candidates) or headed(_LIKELY, candidates) or candidates
    if len(candidates) != 1:
        raise DataError(f"{file}: which column is the label? Give it the header `label`, and quote cells that hold commas")
    return candidates[0]


def read_photo_table(file: Path) -> tuple[list[str], list[Row]]:
    """The header, if there is one, and the rows from the first that names an image."""
    table = list(read_table(file, fits=_names_a_photo, errors="surrogateescape"))  # a file's name need not be UTF-8
    first = next((i for i, (_, cells) in enumerate(table) if _names_a_photo(cells)), None)
    if first is None:
        raise DataError(f"{file} names no image with a label: write rows of path,label, each path with its extension")
    header = next((cells for _, cells in reversed(table[:first]) if sum(map(bool, cells)) > 1), [])
    rows = [(number, cells) for number, cells in table[first:] if cells != header]
    for number, cells in rows:
        if header and any(cells[len(header) :]):
            raise DataError(f"{file}, row {number}: more cells than the header has; quote cells that hold commas")
    return header, rows


def written_path(cells: list[str], columns: Sequence[int]) -> str:
    return os.path.join(*(files.unescape(cell_at(cells, column)) for column in columns))


def with_folders(header: list[str], rows: list[Row], of_names: int, of_labels: int, find: Callable[[str], str]) -> list[int]:
    """The columns that make a path: a file's name, and before it the one or two that hold its folders, if there are any."""
    some = [cells for _, cells in rows[:: math.ceil(len(rows) / LOOKED_AT)]]
    if any(re.search(r"[/\\]", cell_at(cells, of_names)) for cells in some):
        return [of_names]
    others = [i for i in range(max(map(len, some))) if not any(is_photo(cell_at(cells, i)) for cells in some)]

    def leads_to_a_folder(columns: list[int]) -> bool:
        return any(cell_at(cells, columns[-1]) and os.path.isdir(find(written_path(cells, columns))) for cells in some)

    def merit(folders: list[int]) -> tuple[int, bool, int]:
        found = sum(os.path.isfile(find(written_path(cells, [*folders, of_names]))) for cells in some)
        return found, of_labels not in folders, len(folders)

    outer = [[i] for i in others if leads_to_a_folder([i])]
    nested = [[*folder, i] for folder in outer for i in others if leads_to_a_folder([*folder, i])]
    folders = max([[], *outer, *nested], key=merit)
    for i in others:
        # Where such folders are missing, files of the same names elsewhere are other photos.
        is_headed = heading(cell_at(header, i)) in _FOLDERS and i != of_labels
        if not folders and is_headed and len({cell_at(cells, i) for cells in some}) > 1:
            folders = [i]
    return [*folders, of_names]


def class_names(file: Path, cells: dict[int, str], has_placeholders: bool = True) -> dict[int, str]:
    """From the cells of a column of labels, by their rows' numbers, to the classes of the rows that have one."""
    for number, label in cells.items():
        if re.search(r"[\r\n]", label) and any(map(is_photo, re.split(r"[\t;|,\r\n]", label))):
            raise DataError(f"{file}, row {number}: the label runs on into the next rows; close its quote")
    labels = {number: label for number, label in cells.items() if label}
    if has_placeholders:
        if garbled := [number for number, label in labels.items() if not _is_utf8(label)]:
            raise DataError(f"{file}, row {garbled[0]} is not UTF-8 text: save the file as CSV UTF-8")
        labels = _without_placeholders(file, labels)
    return one_spelling({number: clean(files.unescape(label)) for number, label in labels.items()})


def read_rows(file: Path) -> list[tuple[int, str, str]]:
    """Each row's number, path and label. Paths may be relative to the file. Only more than two columns need a header."""
    header, rows = read_photo_table(file)
    find = finder(file.parent)
    path_column = _path_column(rows, find)
    label_column = _label_column(file, header, rows, path_column)
    path_columns = with_folders(header, rows, path_column, label_column, find)

    named = {number: cells for number, cells in rows if cell_at(cells, path_column)}
    written = {number: cell_at(cells, label_column) for number, cells in named.items()}
    labels = class_names(file, written, has_placeholders="cluster" not in header)  # in predictions.csv, every name is a class's
    found = []
    for number, label in labels.items():
        path = find(written_path(named[number], path_columns))
        if not (_is_utf8(named[number][path_column]) or os.path.lexists(path)):
            raise DataError(f"{file}, row {number} is not UTF-8 text: save the file as CSV UTF-8")
        found.append((number, path, label))
    return found


def read_labels(file: Path) -> dict[str, str]:
    """Each path's one label."""
    labels: dict[str, str] = {}
    for number, path, label in read_rows(file):
        if labels.setdefault(path, label) != label:
            raise DataError(f"{file}, row {number}: {path} is also labelled {labels[path]!r}; keep one label")
    return labels
