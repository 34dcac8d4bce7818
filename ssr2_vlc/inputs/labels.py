"""A table of paths and labels, as people write it and as spreadsheets save it."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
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
NO_LABEL = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "None", "NULL", "null", "-1", "-1.0", "-100", "-", "?")
_SURE = ("label", "class")  # headings that settle which column is the label
_LIKELY = ("name", "species", "category", "tag", "breed", "type", "kind")


def _is_photo(cell: str) -> bool:
    return suffix(cell.strip()) in IMAGE_SUFFIXES | UNREAD_SUFFIXES


def _names_a_photo(cells: list[str]) -> bool:
    return len(cells) > 1 and any(map(_is_photo, cells))


def _cell(cells: list[str], column: int) -> str:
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
    columns = [i for i, cell in enumerate(rows[0][1]) if _is_photo(cell)]
    return max(columns, key=lambda i: sum(os.path.isfile(find(files.unescape(_cell(cells, i)))) for _, cells in rows[:LOOKED_AT]))


def _label_column(file: Path, header: list[str], rows: list[Row], path_column: int) -> int:
    def repeats_the_file_name(column: int) -> bool:
        for _, cells in rows:
            name = Path(_cell(cells, path_column).replace("\\", "/"))
            if _cell(cells, column) and not (_is_photo(cells[column]) or files.unescape(cells[column]) == name.stem):
                return False
        return True

    def headed(words: Iterable[str], columns: list[int]) -> list[int]:
        return [i for i in columns if heading(_cell(header, i)) in words]

    for word in _SURE:
        if exact := [i for i, cell in enumerate(header) if cell.casefold() == word and i != path_column]:
            return exact[0]
    filled = sorted({i for _, cells in rows for i, cell in enumerate(cells) if cell} - {path_column})
    candidates = [i for i in filled if not repeats_the_file_name(i)] or filled
    candidates = headed(_SURE, candidates) or headed(_LIKELY, candidates) or candidates
    if len(candidates) != 1:
        raise DataError(f"{file}: which column is the label? Give it the header `label`, and quote cells that hold commas")
    return candidates[0]


def read_rows(file: Path) -> list[tuple[int, str, str]]:
    """Each row's number, path and label. Paths may be relative to the file. Only more than two columns need a header."""
    table = list(read_table(file, fits=_names_a_photo, errors="surrogateescape"))  # a file's name need not be UTF-8
    first = next((i for i, (_, cells) in enumerate(table) if _names_a_photo(cells)), None)
    if first is None:
        raise DataError(f"{file} names no image with a label: write rows of path,label, each path with its extension")
    header = next((cells for _, cells in reversed(table[:first]) if sum(map(bool, cells)) > 1), [])
    rows = [(number, cells) for number, cells in table[first:] if cells != header]
    for number, cells in rows:
        if header and any(cells[len(header) :]):
            raise DataError(f"{file}, row {number}: more cells than the header has; quote cells that hold commas")

    find = finder(file.parent)
    path_column = _path_column(rows, find)
    label_column = _label_column(file, header, rows, path_column)
    paths, labels = {}, {}
    for number, cells in rows:
        written, label = _cell(cells, path_column), _cell(cells, label_column)
        if not (written and label):
            continue
        path = find(files.unescape(written))
        if re.search(r"[\r\n]", label) and any(map(_is_photo, re.split(r"[\t;|,\r\n]", label))):
            raise DataError(f"{file}, row {number}: the label runs on into the next rows; close its quote")
        if not (_is_utf8(written) or os.path.lexists(path)) or not (_is_utf8(label) or "cluster" in header):
            raise DataError(f"{file}, row {number} is not UTF-8 text: save the file as CSV UTF-8")
        paths[number], labels[number] = path, label
    if "cluster" not in header:  # in predictions.csv, every name is a class's
        labels = _without_placeholders(file, labels)
    labels = {number: clean(files.unescape(label)) for number, label in labels.items()}
    return [(number, paths[number], label) for number, label in one_spelling(labels).items()]


def read_labels(file: Path) -> dict[str, str]:
    """Each path's one label."""
    labels: dict[str, str] = {}
    for number, path, label in read_rows(file):
        if labels.setdefault(path, label) != label:
            raise DataError(f"{file}, row {number}: {path} is also labelled {labels[path]!r}; keep one label")
    return labels
