"""What the report's script needs to review every photo: their classes and bursts, and hints on the classes."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cluster import class_means
from data import Split
from photos import JUNK


@dataclass(frozen=True)
class Review:
    """Tensors have a row for each photo."""

    outliers: Tensor
    stand_ins: Tensor  # the row that stands for its burst
    label_next: Sequence[int] = ()
    marked: Sequence[int] = ()  # the rows that their owner has marked as junk
    junk: Sequence[str] = ()  # and the files of such photos that are in no row
    conflicts: Sequence[tuple[str, str]] = ()  # paths and labels of photos that have several labels
    command: Sequence[str] = ()  # the next run's

    @classmethod
    def plain(cls, n: int) -> "Review":
        return cls(torch.zeros(n, dtype=torch.bool), torch.arange(n))


def _halves(z: Tensor) -> tuple[Tensor, float]:
    """Which rows lie on the smaller side of the main axis, and the squared distance between the sides, less its noise."""
    centred = z - z.mean(0)
    axis = centred[centred.square().sum(1).argmax()]
    for _ in range(8):
        axis = centred.T @ (centred @ axis)
        axis /= axis.norm().clamp(min=1e-12)
    side = centred @ axis > 0
    side = side if 2 * side.sum() <= len(side) else ~side
    if side.sum() < 3:
        return side, 0.0
    noise = sum(float(part.var(0).sum()) / len(part) for part in (z[side], z[~side]))
    return side, float((z[side].mean(0) - z[~side].mean(0)).square().sum()) - noise


def hints(z: Tensor, clusters: Tensor, k: int) -> tuple[Tensor, list[int], list[bool]]:
    """Each row's half of its class (N,), and for each class one that is unusually close (or -1) and whether it looks mixed.

    A class looks mixed if its halves lie further apart than it lies from any other class. `clusters` is -1 for rows to ignore.
    """
    means, sizes = class_means(z, clusters, k)
    distances = torch.cdist(means, means).square().fill_diagonal_(torch.inf).masked_fill(sizes == 0, torch.inf)
    gaps, closest = distances.min(1)
    is_close = (gaps < 0.6 * gaps[sizes > 0].median()) & (sizes > 0)
    halves, mixed = torch.zeros(len(z), dtype=torch.bool), []
    for rows, gap in zip(
        clusters.argsort(stable=True).split([int((clusters < 0).sum()), *sizes.tolist()])[1:], gaps, strict=True
    ):
        spread = 0.0
        if len(rows) > 1:
            halves[rows], spread = _halves(z[rows])
        mixed.append(spread > float(gap))
    return halves, closest.masked_fill(~is_close, -1).tolist(), mixed


def for_script(
    split: Split, clusters: Tensor, confidence: Tensor, halves: Tensor, cards: list[dict[str, Any]], review: Review
) -> dict[str, Any]:
    """A list for each property, since a record for each of 100,000 photos would be slow to read."""
    places = [os.path.split(os.path.abspath(str(source))) for source in split.sources]
    folders = {folder: number for number, folder in enumerate(dict.fromkeys(folder for folder, _ in places))}
    keys = ("id", "name", "new", "close", "mixed", "typical", "doubtful")
    return {
        "folders": [os.path.join(folder, "") for folder in folders],
        "folder": [folders[folder] for folder, _ in places],
        "file": [name for _, name in places],
        "cluster": clusters.tolist(),
        "confidence": (100 * confidence).round().int().tolist(),
        "labelled": (split.labels >= 0).nonzero()[0].tolist(),
        "outliers": review.outliers.nonzero()[:, 0].tolist(),
        "standIn": review.stand_ins.tolist(),
        "half": halves.int().tolist(),
        "classes": [{key: card[key] for key in keys} for card in cards],
        "labelNext": list(review.label_next),
        "marked": list(review.marked),
        "junk": list(review.junk),
        "junkLabel": JUNK,
        "command": shlex.join(review.command),
    }
