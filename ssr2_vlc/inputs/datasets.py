"""The dataset that a run's settings name: downloading it, and dividing it into the sets that a run uses."""

import contextlib
import filecmp
import http.client
import os
import shutil
import socket
import tarfile
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, NamedTuple

import numpy as np

from ssr2_vlc import data, files, rta, system
from ssr2_vlc.data import DataError, MissingData, Split
from ssr2_vlc.inputs import splits
from ssr2_vlc.settings import Common
from ssr2_vlc.system import R, T

TIMEOUT = 60  # seconds of silence after which a download is given up
CUB = "https://data.caltech.edu/records/65de6-vp158/files/CUB_200_2011.tgz", "97eceeb196236b17998738112f37df78"  # and its MD5
ARCHIVES = {  # of the datasets that download, below --data-root
    "cub": "CUB_200_2011.tgz",
    "cifar10": "cifar-10-python.tar.gz",
    "cifar100": "cifar-100-python.tar.gz",
    "aircraft": "fgvc-aircraft-2013b.tar.gz",
    "pets": "oxford-iiit-pet/*.tar.gz",
    "flowers": "flowers-102/102flowers.tgz",
}
IN_TORCHVISION = {
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "aircraft": "FGVCAircraft",
    "pets": "OxfordIIITPet",
    "flowers": "Flowers102",
}


class Sets(NamedTuple, Generic[T]):
    """Something for each of a run's three sets of images. One set often serves as several."""

    pool: T  # that is trained on
    validation: T  # the test split, or else the pool
    scored: T  # the pool, or with --inductive the test split

    def map(self, work: Callable[..., R], *others: "Sets[Any]") -> "Sets[R]":
        """`work` is done once for each distinct set. It also gets what each of the `others` has for that set."""
        distinct = {id(parts[0]): parts for parts in zip(self, *others, strict=True)}
        done = {key: work(*parts) for key, parts in distinct.items()}
        return Sets(*(done[id(part)] for part in self))

    def without_validation(self) -> "Sets[T]":
        """With the pool in its place, for work that only the other two need."""
        return self._replace(validation=self.pool)


def _fetch(dataset: str, folder: Path) -> None:
    from torchvision import datasets

    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(TIMEOUT)  # torchvision sets none
    try:
        if dataset == "cub":
            datasets.utils.download_and_extract_archive(CUB[0], folder, md5=CUB[1])
        else:
            getattr(datasets, IN_TORCHVISION[dataset])(folder, download=True)
    finally:
        socket.setdefaulttimeout(before)


def _merge(entries: Iterable[Path], root: Path) -> None:
    """No file is lost. An archive that is there stays, and any other file that differs is set aside as NAME.old."""
    for entry in entries:
        target = root / entry.name
        if entry.is_dir() and target.is_dir():
            _merge(entry.iterdir(), target)
        elif not target.exists():
            entry.replace(target)
        elif not entry.match("*.t*gz") and not filecmp.cmp(entry, target, shallow=False):
            target.replace(f"{target}.old")
            entry.replace(target)


def _download(dataset: str, root: Path) -> None:
    """It works in a scratch folder, because torchvision takes a cut-off archive or a half-unpacked folder for a whole one.

    Archives that are in `root` already are tried first, as copies: torchvision overwrites one whose checksum is wrong.
    """
    spec, scratch = data.DATASETS[dataset], root / f".downloading-{dataset}"
    archives = list(root.glob(ARCHIVES[dataset]))
    for reused in [archives, []] if archives else [[]]:
        shutil.rmtree(scratch, ignore_errors=True)
        try:
            scratch.mkdir(parents=True)
            for archive in reused:
                copy = scratch / archive.relative_to(root)
                copy.parent.mkdir(exist_ok=True)
                shutil.copyfile(archive, copy)
            _fetch(dataset, scratch)
            own = {Path(spec.layout).parts[0], Path(ARCHIVES[dataset]).parts[0]}  # CUB's archive has an attributes.txt too
            _merge([entry for entry in scratch.iterdir() if entry.name in own], root)
            return
        except (OSError, RuntimeError, EOFError, tarfile.TarError, zlib.error, http.client.HTTPException) as error:
            if not reused:
                cure = f"give the same command again, or put {spec.layout} in --data-root {root} by hand"
                raise DataError(f"cannot download {dataset} ({error}): {cure}") from error
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _read(settings: Common, train: bool) -> Split:
    old_classes = data.read_class_names(Path(settings.old_classes)) if settings.old_classes else ()
    known_classes, share = settings.known_classes or None, settings.labelled_share
    return data.load_split(settings.dataset, settings.data_root, known_classes, train, old_classes, share, settings.split_seed)


def download(settings: Common) -> None:
    """The dataset, if it has an address and is not whole in --data-root."""
    root, dataset = Path(settings.data_root), settings.dataset
    if dataset not in ARCHIVES or (settings.split and dataset not in splits.IN_ARCHIVES):
        return

    def is_whole() -> bool:
        with contextlib.suppress(MissingData):
            return all(os.path.exists(source) for source in _read(settings, True).sources if isinstance(source, str))
        return False

    if not system.on_first(is_whole):
        root.mkdir(parents=True, exist_ok=True)
        lock = files.lock(root / f".{dataset}.lock", wait=True)  # of runs that start together, one downloads
        assert lock
        try:
            if not is_whole():
                _download(dataset, root)
        finally:
            lock.release()


def _check(settings: Common, split: Split, train: bool) -> None:
    if fault := data.wrong_size(settings.dataset, len(split.paths), train):
        system.warn(fault)
    are_listed = settings.dataset in ("cub", "scars", "aircraft", "pets", "flowers")  # by annotations, and not by their folders
    if are_listed and (absent := next((path for path in split.paths if not os.path.exists(path)), None)):
        raise data.missing(settings.dataset, Path(settings.data_root), absent)


def load(settings: Common, train: bool = True) -> Split:
    if train:
        download(settings)
    if settings.split:
        return splits.load(Path(settings.split), settings.dataset, Path(settings.data_root), train)
    split = _read(settings, train)
    if train or settings.inductive:
        _check(settings, split, train)
    return split


def in_words(dataset: str, classes: Sequence[str]) -> list[str]:
    """The classes' names as a lexicon would write them, where the dataset has numbers or WordNet's ids."""
    if dataset == "flowers":
        words = {f"{number:03d}": name for number, name in enumerate(data.FLOWERS, 1)}
    else:
        words = rta.wordnet("lemma")
    return [words.get(name, name) for name in classes]


def _inductive(settings: Common, split: Split) -> Sets[Split]:
    fifth, rest = np.split(np.random.RandomState(0).permutation(len(split.labels)), [len(split.labels) // 5])
    lost = [label for label in range(len(split.old_classes)) if label not in split.labels[rest]]
    moved = (split.labels[fifth, None] == np.array(lost)).any(1)  # a class's last labelled images stay in training
    pool, validation = split.subset(np.sort(np.concatenate([rest, fifth[moved]]))), split.subset(np.sort(fifth[~moved]))
    if not len(validation.labels) or pool.labels.min() >= 0:
        raise DataError(f"--inductive cannot set a fifth of these {len(split.labels)} images aside: give more, or leave it out")

    test = load(settings, train=False)
    if further := [name for name in test.new_classes if name not in split.new_classes]:
        system.warn(f"{len(further)} classes of the test split have no training image, and are scored as New: {further[:5]}")
    return Sets(pool, validation, replace(test, labels=np.full_like(test.labels, -1)))


def three_sets(settings: Common, split: Split, validates: bool) -> Sets[Split]:
    """The test split is the validation set only for a method that `validates`."""
    if settings.inductive:
        return _inductive(settings, split)
    if validates and settings.dataset:
        try:
            test = load(settings, train=False)
            if (test.labels >= 0).any() and all(not isinstance(x, str) or Path(x).exists() for x in test.sources[:1]):
                return Sets(split, test, split)
        except data.UnlabelledTestSplit as error:
            system.warn(str(error))
        except MissingData:
            pass
    return Sets(split, split, split)
