"""Collections of many shapes, made from labelled datasets: discovery is fitted and scored on them."""

import argparse
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ssr2_vlc import data
from ssr2_vlc import eval as metrics
from ssr2_vlc.discovery import fitting
from ssr2_vlc.features.joined import JoinedEncoders
from ssr2_vlc.features.towers import Features
from ssr2_vlc.inputs.copies import comparing, thumbnail
from ssr2_vlc.inputs.images import Images, content_hash
from ssr2_vlc.photos.sorting import Settings
from ssr2_vlc.settings import CACHE_DIR
from ssr2_vlc.system import in_threads

SHAPES = {
    "half": "half of the classes are old, and half of those classes' images are labelled",
    "three": "as half, with three labels a class",
    "corrected": "as half, and half of the new classes have got one to three labels",
    "small-new": "as half, with the new classes cut down to a quarter",
    "small-old": "as half, with the old classes cut down to a quarter",
    "few-old": "as half, with 15% of the classes old",
    "tail": "as half, with the classes cut down by factors from 1 to 10",
    "rare": "as half, with the new classes cut down to six images",
    "no-new": "as half, with every class old",
    "inbox": "1 to 9 classes of 4 to 40 unlabelled images. Old ones have 3 to 10 labels, and often no unlabelled image",
    "no-label": "every class is new",
}


class Task(NamedTuple):
    x: Tensor
    labels: Tensor
    truth: Tensor  # of the first rows. Those after them are not scored
    thumbnails: Sequence[Tensor] = ()  # of the rows' pictures
    n_junk: int = 0  # the last rows

    @property
    def unlabelled(self) -> Tensor:
        """The rows that are scored."""
        return (self.labels[: len(self.truth)] < 0).nonzero()[:, 0]

    def fit(self, widths: Sequence[int]) -> fitting.Fit:
        """As discover.py does it."""
        hints = fitting.Hints(are_alike=comparing((), self.thumbnails) if self.thumbnails else None)
        return fitting.fit(self.x, self.labels, None, widths=widths, hints=hints)

    def are_right(self, clusters: Tensor) -> Tensor:
        return torch.from_numpy(metrics.are_right(self.truth[self.unlabelled], clusters[self.unlabelled]))

    def accuracy(self, clusters: Tensor) -> float:
        return 100 * float(self.are_right(clusters).float().mean())


def _inbox(sizes: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    sizes = sizes[: rng.integers(1, 10)]
    is_old = np.arange(len(sizes)) < rng.integers(1, len(sizes) + 1)
    labelled = np.minimum(rng.integers(3, 11, len(sizes)), sizes // 2) * is_old
    is_absent = is_old & (rng.random(len(sizes)) < 0.4)
    is_absent[-1] = False
    unlabelled = np.exp(rng.uniform(np.log(4), np.log(40), len(sizes))).round().astype(int) * ~is_absent
    return np.minimum(labelled + unlabelled, sizes), labelled


def _counts(sizes: np.ndarray, shape: str, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """How many images each class keeps, and how many of those are labelled. The old classes are the first."""
    if shape == "inbox":
        return _inbox(sizes, rng)
    share = {"few-old": 0.15, "no-new": 1, "no-label": 0}.get(shape, 0.5)
    is_old = np.arange(len(sizes)) < np.ceil(share * len(sizes))
    factors = np.ones(len(sizes))
    if shape == "small-new":
        factors[~is_old] = 0.25
    if shape == "rare":
        factors[~is_old] = 6 / sizes[~is_old]
    if shape == "small-old":
        factors[is_old] = 0.25
    if shape == "tail":
        factors = rng.permutation(np.geomspace(1, 0.1, len(sizes)))
    kept = np.minimum(sizes, np.ceil(factors * sizes).astype(int).clip(min=2))
    labelled = np.minimum(3, kept - 1) if shape == "three" else kept // 2
    if shape == "corrected":
        is_corrected = ~is_old & (np.arange(len(sizes)) < 0.75 * len(sizes))
        labelled[is_corrected] = np.minimum(rng.integers(1, 4, len(sizes)), kept - 1)[is_corrected]
        is_old |= is_corrected
    return kept, labelled.clip(min=1) * is_old


def shaped(whole: Task, shape: str, rng: np.random.Generator, most_classes: int | None = None) -> Task:
    """The classes are shuffled, and up to `most_classes` of them are used."""
    truth = whole.truth
    usable = np.flatnonzero(np.bincount(truth) > 1)
    members = [rng.permutation(np.flatnonzero(truth == c)) for c in rng.permutation(usable)[:most_classes]]
    kept, labelled = _counts(np.array([len(rows) for rows in members]), shape, rng)
    rows = np.concatenate([rows[:count] for rows, count in zip(members, kept, strict=False)])
    classes = torch.from_numpy(np.repeat(np.arange(len(kept)), kept))
    is_labelled = np.concatenate([np.arange(count) < labels for count, labels in zip(kept, labelled, strict=True)])
    thumbnails = [whole.thumbnails[row] for row in rows] if whole.thumbnails else ()
    return Task(whole.x[rows], classes.where(torch.from_numpy(is_labelled), -1), classes, thumbnails)


def add_dataset_flags(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "shapes:\n" + "\n".join(f"    {name:10} {text}" for name, text in SHAPES.items())
    parser.add_argument("folder", type=Path)
    parser.add_argument("--datasets", nargs="+", default=[], help="some of those in the folder")
    parser.add_argument("--encoders", default="best", help="as discover.py's")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--cache-dir", default=CACHE_DIR)


def thumbnails_of(sources: Sequence[data.Source]) -> list[Tensor]:
    return in_threads(thumbnail, sources, "looking at photos")


class Datasets:
    """Every FOLDER/<name>/train/<class>/*, as discover.py's encoders see it."""

    def __init__(self, args: argparse.Namespace) -> None:
        found = sorted(
            path.parent for path in args.folder.glob("*/train") if path.parent.name in (args.datasets or [path.parent.name])
        )
        if not found:
            raise data.DataError(f"{args.folder} holds no <name>/train/: give a folder of datasets")
        self.splits = {root.name: data.load_split("folder", root, 1) for root in found}
        flags = {"encoders": args.encoders, "retriever": "", "device": args.device, "cache_dir": args.cache_dir}
        self.encoders = JoinedEncoders(Features(Settings.of(flags)), args.encoders)
        self.whole = functools.cache(self._whole)

    def embed(self, sources: list[data.Source]) -> Tensor:
        return self.encoders.embed(Images(sources, list(map(content_hash, sources)), torch.zeros(0)))

    def _whole(self, name: str) -> Task:
        """With every image labelled."""
        split = self.splits[name]
        truth = torch.tensor(split.truth)
        return Task(self.embed(list(split.sources)), truth, truth, thumbnails_of(split.sources))
