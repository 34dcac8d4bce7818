"""--split: any protocol, as a table with a row for each image."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ssr2_vlc import data, files
from ssr2_vlc.data import DataError, MissingData, Source, Split
from ssr2_vlc.inputs import tables
from ssr2_vlc.rta import clean

IN_ARCHIVES = ("cifar10", "cifar100", "digits")  # their images have no files, and go by their paths in predictions.csv
_HEADINGS = {
    "path": ("path", "file", "filename", "image", "image path", "file path"),
    "class": ("class", "true class", "label"),
    "labelled": ("labelled", "labeled", "is labelled", "is labeled"),
    "set": ("set", "split"),
    "group": ("group", "domain"),
}
_IS_LABELLED = dict.fromkeys(("1", "1.0", "true", "yes"), True) | dict.fromkeys(("0", "0.0", "false", "no", ""), False)
_IS_TRAINED_ON = {"train": True, "": True, "test": False}


class _Row(NamedTuple):
    number: int
    path: str
    name: str
    labelled: bool
    train: bool
    group: str


def _columns(file: Path, header: list[str]) -> dict[str, int]:
    found = [" ".join(cell.casefold().replace("_", " ").split()) for cell in header]
    columns = {}
    for role, words in _HEADINGS.items():
        if present := [found.index(word) for word in words if word in found]:
            columns[role] = present[0]
        elif role in ("path", "class", "labelled"):
            raise DataError(f"{file} has no column `{role}`: give it the header path,class,labelled")
    return columns


def _read(file: Path) -> list[_Row]:
    table = tables.read_table(file)
    _, header = next(table, (0, []))
    columns, rows = _columns(file, header), []
    for number, cells in table:
        if any(cells[len(header) :]):
            raise DataError(f"{file}, row {number}: more cells than the header has; quote cells that hold commas")
        cell = dict.fromkeys(_HEADINGS, "") | {role: files.unescape(cells[i]) for role, i in columns.items() if i < len(cells)}
        labelled, train = _IS_LABELLED.get(cell["labelled"].casefold()), _IS_TRAINED_ON.get(cell["set"].casefold())
        if not (cell["path"] and cell["class"]):
            raise DataError(f"{file}, row {number}: give a path and a class, which scores an unlabelled image too")
        if labelled is None:
            raise DataError(f"{file}, row {number}: labelled is {cell['labelled']!r}; write true or false")
        if train is None:
            raise DataError(f"{file}, row {number}: set is {cell['set']!r}; write train or test")
        rows.append(_Row(number, cell["path"], clean(cell["class"]), labelled, train, clean(cell["group"])))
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
    table = _read(file)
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
    labels = np.where(np.array([row.labelled for row in rows]) & (truth < len(old)), truth, -1)
    groups = np.array([row.group for row in rows]) if any(row.group for row in rows) else None
    return Split([source for _, source in images], [path for path, _ in images], labels, old, truth, new, groups)
