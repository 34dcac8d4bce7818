"""A person's photos as formats 1 and 2 stored them. upgrade.py has the rest of the older formats."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ssr2_vlc import files
from ssr2_vlc.data import Split
from ssr2_vlc.inputs import tables
from ssr2_vlc.inputs.labels import JUNK
from ssr2_vlc.photos.collection import Collection, place
from ssr2_vlc.settings import Common


def listed(settings: Common, collection: Collection) -> Split:
    """A person's files as formats 1 and 2 listed them. Only discover.py with a table listed a labelled file twice."""
    split = collection.listed
    if settings.method == "discover" and not os.path.isdir(settings.labelled):
        return split
    pairs = list(zip(split.paths, split.labels, strict=True))
    taken = {place(path) for path, label in pairs if label >= 0}
    return split.subset(np.flatnonzero([label >= 0 or place(path) not in taken for path, label in pairs]))


def _photos_by_row(split: Split, collection: Collection) -> list[str]:
    """Each `listed` file had a row, but for those of junk and of conflicts, which had one only among the unlabelled."""
    in_conflict = dict.fromkeys(collection.hashes[path] for path, _ in collection.conflicts)
    labelled, unlabelled = [], []
    for path, label in zip(split.paths, split.labels, strict=True):
        content = collection.hashes[path]
        if label < 0:
            unlabelled.append(content)
        elif content not in in_conflict and split.old_classes[label].casefold() != JUNK:
            labelled.append(content)
    unsettled = in_conflict.keys() - unlabelled
    return labelled + unlabelled + [content for content in in_conflict if content in unsettled]


def with_a_row_a_photo(
    stored: dict[str, Tensor], facts: Mapping[str, Any], settings: Common, collection: Collection
) -> dict[str, Tensor]:
    """A checkpoint, for today's rows. A photo that had no row is an outlier."""
    if facts["format"] > 2:
        return stored
    before = _photos_by_row(listed(settings, collection), collection)
    row_then = {content: row for row, content in reversed(list(enumerate(before)))}
    row_now = {collection.hashes[path]: row for row, path in enumerate(collection.split.paths)}
    rows = torch.tensor([row_then.get(content, -1) for content in row_now])

    fillers = {"model.teacher": 0, "answers.clusters": 0, "answers.second": -1, "answers.confidence": 0, "answers.outliers": 1}
    moved = {name: F.pad(stored[name], (0, 1), value=filler)[rows] for name, filler in fillers.items() if name in stored}
    if "answers.stand_ins" in stored:
        representatives = torch.tensor([row_now[content] for content in before])[stored["answers.stand_ins"]]
        moved["answers.stand_ins"] = representatives[rows].where(rows >= 0, torch.arange(len(rows)))
    return stored | moved


def _predictions(folder: Path) -> dict[str, dict[str, str]]:
    """The rows of predictions.csv by their paths."""
    table = tables.read_table(folder / "predictions.csv", errors="surrogateescape")
    header, *rows = ([files.unescape(cell) for cell in cells] for _, cells in table)
    return {cells[0]: dict(zip(header, cells, strict=False)) for cells in rows}


def _known_by_path(folder: Path, hashes: Mapping[str, str]) -> dict[str, np.ndarray]:
    rows = _predictions(folder)
    paths = [path for path in rows if path in hashes]
    return {
        "paths": np.array(paths, dtype=str),
        "hashes": np.array([hashes[path] for path in paths], dtype=str),
        "clusters": np.array([int(rows[path]["cluster"]) for path in paths], dtype=int),
        "labelled": np.zeros(len(paths), dtype=bool),
        "image": np.zeros((len(paths), 1)),
    }


def _outliers_and_bursts(folder: Path, paths: list[str]) -> dict[str, np.ndarray]:
    """Up to format 2, predictions.csv alone had them."""
    by_path = _predictions(folder) if (folder / "predictions.csv").exists() else {}
    rows, index = [by_path.get(path, {}) for path in paths], {path: row for row, path in enumerate(paths)}
    return {
        "outliers": np.array([row.get("outlier", "").lower() == "true" for row in rows], dtype=bool),
        "stand_ins": np.array([index.get(row.get("duplicate_of", ""), own) for own, row in enumerate(rows)], dtype=int),
    }


def embeddings(folder: Path, result: Mapping[str, Any], hashes: Mapping[str, str]) -> dict[str, np.ndarray]:
    """A run's embeddings.npz. One that wrote none knows a photo by its path, whose hash is today's, in `hashes`."""
    if result.get("knows_photos_by_path"):
        stored = _known_by_path(folder, hashes)
    else:
        with np.load(folder / "embeddings.npz") as file:
            stored = dict(file)
    if "outliers" not in stored:
        stored |= _outliers_and_bursts(folder, stored["paths"][-len(stored["hashes"]) :].tolist())
    return stored
