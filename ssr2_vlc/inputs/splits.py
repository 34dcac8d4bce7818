"""--split: any protocol, as a table with a row for each image."""

import functools
import os
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ssr2_vlc import data, files
from ssr2_vlc.data import DataError, MissingData, Source, Split
from ssr2_vlc.inputs import labels, tables
from ssr2_vlc.inputs.images import content_hash
from ssr2_vlc.rta import clean
from ssr2_vlc.system import warn

IN_ARCHIVES = ("cifar10", "cifar100", "digits")  # their images have no files, and go by their paths in predictions.csv
_HEADINGS = {
    "path": ("file", "filename", "image", "image path", "file path", "filepath", "path"),
    "class": ("class", "true class", "label", "species", "category"),
    "labelled": ("labelled", "labeled", "is labelled", "is labeled"),
    "set": ("set", "split", "subset", "partition"),
    "group": ("group", "domain"),
}
_OF_SETS = re.compile(r"(?<![a-z])(train(ing)?|test(ing)?|val(id|idation)?|eval|holdout|fold|set|split|phase)(?![a-z])")
_IS_LABELLED = dict.fromkeys(("1", "1.0", "true", "yes"), True) | dict.fromkeys(("0", "0.0", "false", "no", ""), False)
_IS_TRAINED_ON = {"train": True, "": True, "test": False}


class _Row(NamedTuple):
    number: int
    path: str
    name: str
    labelled: bool
    train: bool
    group: str


def _columns(file: Path, header: list[str], first_row: list[str]) -> dict[str, int]:
    found = [tables.heading(cell) for cell in header]
    columns = {}
    for role, words in _HEADINGS.items():
        present = [found.index(word) for word in words if word in found]
        if role == "path":  # of a folder and a name, the name; of a name and a whole path, the path
            present.sort(key=lambda i: (not labels.is_photo(labels.cell_at(first_row, i)), found[i] != "path"))
        if present:
            columns[role] = present[0]
        elif role in ("path", "class", "labelled"):
            raise DataError(f"{file} has no column `{role}`: give it the header path,class,labelled")
    return columns


def _check_unread(file: Path, title: str, values: set[str]) -> None:
    """A column that is not understood may be the one that keeps test images out of training."""
    values = {value.casefold() for value in values} - {""}
    names_sets = len(values) <= 5 and any(map(_OF_SETS.search, values))
    if values and (names_sets or _OF_SETS.search(title.casefold())):
        cure = "head it `set`, with train or test in each row, or delete it"
        raise DataError(f"{file}: the column `{title}` seems to tell training images from others; {cure}")
    if values:
        warn(f"{file}: the column `{title}` is not read; those that are: {', '.join(_HEADINGS)}")


@functools.lru_cache(1)  # so that what there is to say of a table is said once, though both of its sets are read
def _read(file: Path, content: str, root: Path) -> list[_Row]:
    header, table = labels.read_photo_table(file)
    columns = _columns(file, header, table[0][1])
    path_columns = labels.with_folders(header, table, columns["path"], columns["class"], tables.finder(root))
    for column, title in enumerate(header):
        if column not in (*columns.values(), *path_columns):
            _check_unread(file, title, {labels.cell_at(cells, column) for _, cells in table})

    names = labels.class_names(file, {number: labels.cell_at(cells, columns["class"]) for number, cells in table})
    cells_of_groups = {number: labels.cell_at(cells, columns.get("group", len(header))) for number, cells in table}
    groups = labels.one_spelling({number: clean(files.unescape(group)) for number, group in cells_of_groups.items()})
    rows = []
    for number, cells in table:
        cell = {"set": ""} | {role: labels.cell_at(cells, column) for role, column in columns.items()}
        labelled, train = _IS_LABELLED.get(cell["labelled"].casefold()), _IS_TRAINED_ON.get(cell["set"].casefold())
        if not (cell["path"] and number in names):
            raise DataError(f"{file}, row {number}: give a path and a class, which scores an unlabelled image too")
        if labelled is None:
            raise DataError(f"{file}, row {number}: labelled is {cell['labelled']!r}; write true or false")
        if train is None:
            raise DataError(f"{file}, row {number}: set is {cell['set']!r}; write train or test")
        rows.append(_Row(number, labels.written_path(cells, path_columns), names[number], labelled, train, groups[number]))
    return rows


def _images(file: Path, rows: list[_Row], dataset: str, root: Path) -> list[tuple[str, Source]]:
    """Each row's path and source."""
    archived: dict[str, Source] = {}
    if dataset in IN_ARCHIVES:
        for train in (True,) if dataset == "digits" else (True, False):
            whole = data.load_split(dataset, root, train=train)
            archived |= zip(whole.paths, whole.sources, strict=True)

    find = tables.finder(root)
    found: dict[str, Source] = {}
    for row in rows:
        path = row.path if archived else find(row.path)
        if path in found:
            raise DataError(f"{file}, row {row.number}: {row.path} is listed twice; keep one row")
        if archived and path not in archived:
            raise DataError(f"{file}, row {row.number}: {dataset} has no image {path}; write it as {dataset}/train/0 is written")
        if not archived and not os.path.isfile(path):
            raise DataError(f"{file}, row {row.number}: {path} is not a file; give --data-root the folder where the paths start")
        found[path] = archived.get(path, path)
    return list(found.items())


def load(file: Path, dataset: str, root: Path, train: bool) -> Split:
    """The table's training pool or its test split. The old classes are those with a labelled image in the pool."""
    table = _read(file, content_hash(str(file)), root)
    rows = [row for row in table if row.train == train]
    if not rows:
        raise MissingData(f"{file} has no row whose set is {'train' if train else 'test'}: add some")
    old = sorted({row.name for row in table if row.train and row.labelled})
    if not old or all(row.labelled for row in table if row.train):
        raise DataError(f"{file} needs both labelled and unlabelled images to train on: check its column `labelled`")
    new = sorted({row.name for row in table if row.train} - set(old))
    new += sorted({row.name for row in rows} - {*old, *new})  # of the test split alone
    numbers = {name: number for number, name in enumerate(old + new)}

    images = [image for image, row in zip(_images(file, table, dataset, root), table, strict=True) if row.train == train]
    truth = np.array([numbers[row.name] for row in rows])
    known = np.where(np.array([row.labelled for row in rows]) & (truth < len(old)), truth, -1)
    groups = np.array([row.group for row in rows]) if any(row.group for row in rows) else None
    return Split([source for _, source in images], [path for path, _ in images], known, old, truth, new, groups)
