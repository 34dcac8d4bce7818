"""Datasets with their standard GCD splits, the augmentation and the balanced sampler.

    python data.py --dataset cub --data-root datasets     # prints the split as JSON, reading no image

The split is that of Vaze et al., "Generalized Category Discovery" (2022), image for image.
"""

import argparse
import csv
import difflib
import functools
import hashlib
import heapq
import json
import os
import random
import re
import sys
import unicodedata
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageEnhance

Source = str | np.ndarray  # an image file, or 8-bit pixels

IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jif", ".jfif", ".mpo", ".jp2", ".png", ".webp", ".heic", ".heif", ".hif", ".avif"),
    *(".tif", ".tiff", ".bmp", ".gif", ".ppm", ".pgm", ".pbm", ".pnm"),
}


_SYSTEM_FOLDERS = {  # recycle bins, snapshots and thumbnails
    *("__macosx", "$recycle.bin", "recycler", "system volume information", "lost+found", "network trash folder"),
    *("@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "@__thumb"),
}


class DataError(ValueError):
    """The data cannot be used as it is. The message names the file or flag, and the cure."""


class MissingData(DataError):
    pass


class UnlabelledTestSplit(MissingData):
    """The test images are there, but their classes are not."""


@dataclass(frozen=True)
class Split:
    """Images in pool order. Classes are numbered old first.

    Training may read `labels` (-1 where unlabelled) and `old_classes`. `truth` and `new_classes` are for scoring.
    """

    sources: list[Source]
    paths: list[str]
    labels: np.ndarray
    old_classes: list[str]
    truth: np.ndarray | None = None
    new_classes: Sequence[str] = ()
    groups: np.ndarray | None = None  # a name for each image, such as its domain: scores are also given for each

    def subset(self, index: np.ndarray) -> "Split":
        return replace(
            self,
            sources=[self.sources[i] for i in index],
            paths=[self.paths[i] for i in index],
            labels=self.labels[index],
            truth=None if self.truth is None else self.truth[index],
            groups=None if self.groups is None else self.groups[index],
        )


# Listing each dataset in its official order


class Pool(NamedTuple):
    sources: Sequence[Source]
    targets: Sequence[int] | np.ndarray  # the dataset's own 0-based class ids
    classes: Sequence[str]


def list_files(folder: Path | str, suffixes: Collection[str]) -> list[str]:
    """The files with these suffixes below a folder, sorted. Hidden files and folders (.DS_Store, ._*) are left out.

    A folder that can be reached in several ways is listed once, by the way with the fewest links and then the shortest.
    """
    files, seen = [], set()
    waiting = [(0, 0, str(folder))]  # links passed, depth, path
    while waiting:
        links, depth, parent = heapq.heappop(waiting)
        real = os.path.realpath(parent)
        if real in seen:
            continue
        seen.add(real)
        _, folders, names = next(os.walk(parent), ("", [], []))
        for path in (os.path.join(parent, name) for name in folders if not _hidden(name)):
            heapq.heappush(waiting, (links + os.path.islink(path), depth + 1, path))
        files += [os.path.join(parent, name) for name in names if not _hidden(name) and suffix(name) in suffixes]
    return sorted(files)


def list_images(folder: Path | str) -> list[str]:
    return list_files(folder, IMAGE_SUFFIXES)


def suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def _hidden(name: str) -> bool:
    return name.startswith(".") or name.casefold() in _SYSTEM_FOLDERS


def class_folders(folder: Path) -> list[str]:
    return sorted(entry.name for entry in folder.iterdir() if entry.is_dir() and not _hidden(entry.name))


def _plain(name: str) -> list[str]:
    """The words of a class's name, however they are written."""
    return unicodedata.normalize("NFC", name).casefold().replace("_", " ").replace("-", " ").split()


def _tree(folder: Path, classes: Sequence[str]) -> Pool:
    """A link from one class's folder into another's adds nothing to the first."""
    homes = {os.path.realpath(folder / name) for name in classes}

    @functools.cache
    def home_of(directory: str) -> str | None:
        real = Path(os.path.realpath(directory))
        return next((str(parent) for parent in (real, *real.parents) if str(parent) in homes), None)

    files = []
    for name in classes:
        own = (os.path.realpath(folder / name), None)
        files.append([file for file in list_images(folder / name) if home_of(os.path.dirname(file)) in own])
    return Pool(
        [file for group in files for file in group], np.repeat(np.arange(len(files)), [len(group) for group in files]), classes
    )


def _test_tree(folder: Path, classes: Sequence[str]) -> Pool:
    """A folder may spell its class otherwise than the training pool does. One of a further class adds that class."""
    tree, all_classes = _tree(folder, class_folders(folder)), list(classes)
    numbers = np.zeros(len(tree.classes), dtype=int)
    for found in np.unique(tree.targets):
        name = tree.classes[found]
        alike = [other for other in classes if _plain(other) == _plain(name)]
        if len(alike) == 1:
            name = alike[0]
        if name not in all_classes:
            all_classes.append(name)
        numbers[found] = all_classes.index(name)
    targets = numbers[tree.targets]
    order = targets.argsort(stable=True)
    return Pool([tree.sources[i] for i in order], targets[order], all_classes)


def _folder(root: Path, train: bool, names: tuple[str, str] = ("train", "test"), only: Sequence[str] = ()) -> Pool:
    """only: the classes, where they are some of those in the folders."""
    folder, classes = root / names[not train], only or class_folders(root / names[0])
    if not train and not class_folders(folder):
        if list_images(folder):
            raise UnlabelledTestSplit(f"{folder}/ has no class folders: move each image into {folder.name}/<its class>/")
        raise FileNotFoundError(2, "no class folders", str(folder))
    pool = _tree(folder, classes) if train or only else _test_tree(folder, classes)
    if train and (empty := set(range(len(classes))) - set(np.unique(pool.targets))):
        raise FileNotFoundError(2, "no images", str(folder / classes[min(empty)]))
    if not train and not pool.sources:
        raise FileNotFoundError(2, "no images", str(folder))
    return pool


def _imagenet100(root: Path, train: bool) -> Pool:
    present = set(class_folders(root / "train"))
    if present and (absent := [name for name in IMAGENET100 if name not in present]):
        raise DataError(
            f"{root / 'train'} lacks {len(absent)} classes, such as {absent[0]}: GCD's hundred differ from other papers' "
            "ImageNet-100. Give --data-root the whole of ImageNet-1K, or the folders of data.IMAGENET100"
        )
    return _folder(root, train, ("train", "val"), IMAGENET100)


def _digits(root: Path, train: bool) -> Pool:
    from sklearn.datasets import load_digits

    if not train:
        raise FileNotFoundError(2, "no test split", "digits")
    digits = load_digits()
    order = np.argsort(digits.target, kind="stable")
    return Pool(list((digits.images[order] * (255 / 16)).astype(np.uint8)), digits.target[order], [str(i) for i in range(10)])


def _cifar(name: str, root: Path, train: bool) -> Pool:
    """The archives are pickles: torchvision opens them only if they have the official checksums."""
    from torchvision import datasets

    try:
        dataset = getattr(datasets, name)(root, train=train)
    except RuntimeError as error:
        raise FileNotFoundError(2, str(error), str(root / getattr(datasets, name).base_folder)) from error
    return Pool(list(dataset.data), dataset.targets, dataset.classes)


def _columns(file: Path) -> list[list[str]]:
    """Each line split at its first space: names hold spaces too."""
    return [line.strip().split(" ", 1) for line in file.read_text(encoding="utf-8-sig").splitlines() if line.strip()]


def _cub(root: Path, train: bool) -> Pool:
    root = root / "CUB_200_2011"
    labels, is_train = dict(_columns(root / "image_class_labels.txt")), dict(_columns(root / "train_test_split.txt"))
    rows = [(key, name) for key, name in _columns(root / "images.txt") if (is_train[key] == "1") == train]
    classes = [name for _, name in _columns(root / "classes.txt")]
    return Pool([str(root / "images" / name) for _, name in rows], [int(labels[key]) - 1 for key, _ in rows], classes)


def _mat(file: Path) -> dict[str, np.ndarray]:
    import scipy.io

    with file.open("rb") as stream:
        try:
            return scipy.io.loadmat(stream, squeeze_me=True)
        except scipy.io.matlab.MatReadError as error:
            raise ValueError(f"{file.name}: {error}") from error


def _scars(root: Path, train: bool) -> Pool:
    root = root / "stanford_cars"
    file = root / ("devkit/cars_train_annos.mat" if train else "cars_test_annos_withlabels.mat")
    if not file.exists():
        file = root / "devkit" / file.name
    records = _mat(file)["annotations"]
    if not train and "class" not in (records.dtype.names or ()):
        raise UnlabelledTestSplit(f"{file} has no labels: replace it with the real cars_test_annos_withlabels.mat")
    folder = root / ("cars_train" if train else "cars_test")
    if (folder / folder.name).is_dir():  # as Kaggle's copies have it
        folder /= folder.name
    classes = [str(name) for name in _mat(root / "devkit/cars_meta.mat")["class_names"]]
    return Pool([str(folder / str(name)) for name in records["fname"]], [int(label) - 1 for label in records["class"]], classes)


def _aircraft(root: Path, train: bool) -> Pool:
    root = root / "fgvc-aircraft-2013b/data"
    rows = _columns(root / f"images_variant_{'trainval' if train else 'test'}.txt")
    classes = sorted(" ".join(row) for row in _columns(root / "variants.txt"))
    return Pool([str(root / "images" / f"{key}.jpg") for key, _ in rows], [classes.index(name) for _, name in rows], classes)


def _pets(root: Path, train: bool) -> Pool:
    root = root / "oxford-iiit-pet"
    rows = _columns(root / "annotations" / ("trainval.txt" if train else "test.txt"))
    targets = [int(rest.split()[0]) - 1 for _, rest in rows]
    breeds = {target: name.rsplit("_", 1)[0] for (name, _), target in zip(rows, targets, strict=True)}
    return Pool([str(root / "images" / f"{name}.jpg") for name, _ in rows], targets, [breeds.get(i, str(i)) for i in range(37)])


def _flowers(root: Path, train: bool) -> Pool:
    root = root / "flowers-102"
    numbers = _mat(root / "setid.mat")["trnid" if train else "tstid"].astype(int)
    targets = _mat(root / "imagelabels.mat")["labels"].astype(int)[numbers - 1] - 1
    return Pool([str(root / "jpg" / f"image_{n:05d}.jpg") for n in numbers], targets, [f"{i + 1:03d}" for i in range(102)])


# The Semantic Shift Benchmark's classes (Vaze et al., 2022): the old ones, then the hard, medium and easy new ones.
_CUB_ORDER = """
150 70 34 178 199 131 129 147 134 11 26 93 95 121 123 99 149 167 18 31 69 198 116 158 126 17 5 179 111 163 184 81 174 42 53 89 77
55 23 48 43 44 56 28 193 143 0 176 84 15 38 154 141 190 172 124 189 19 80 157 12 9 79 30 94 67 197 97 168 137 119 76 98 88 40 106
171 87 166 186 27 51 144 135 161 64 177 7 146 61 50 162 133 82 39 74 72 91 196 136 29 110 3 8 13 58 142 25 145 63 59 65 24 140 120
32 114 107 160 130 118 101 115 128 117 71 156 112 36 122 104 102 90 125 152 195 132 83 22 192 153 175 191 155 49 194 73 66 170 151
169 96 103 37 181 127 78 21 10 164 62 2 183 85 45 60 92 185 20 159 173 148 1 57 113 165 52 109 14 4 180 6 182 68 33 108 46 35 75
188 187 100 47 105 41 86 16 54 139 138
"""
_SCARS_ORDER = """
1 11 25 38 46 50 53 75 84 100 105 117 123 129 133 134 135 136 137 138 140 144 145 146 147 149 150 151 153 160 161 162 163 164 167
168 169 174 175 180 185 186 187 192 193 0 81 97 104 122 139 141 142 143 148 152 154 155 156 157 158 159 165 166 170 171 172 173
176 177 181 184 188 191 194 195 2 7 9 16 20 26 28 44 54 95 98 102 127 178 182 22 41 82 93 112 125 189 23 42 83 94 113 126 190 3 8
10 17 21 27 29 45 55 96 99 103 128 179 183 4 5 6 12 13 14 15 18 19 24 30 31 32 33 34 35 36 37 39 40 43 47 48 49 51 52 56 57 58 59
60 61 62 63 64 65 66 67 68 69 70 71 72 73 74 76 77 78 79 80 85 86 87 88 89 90 91 92 101 106 107 108 109 110 111 114 115 116 118
119 120 121 124 130 131 132
"""
_AIRCRAFT_ORDER = """
0 1 2 3 4 5 10 11 14 16 17 19 21 22 23 24 27 28 29 30 33 36 37 38 39 41 43 44 45 46 47 48 52 53 56 57 58 63 64 65 66 67 71 73 76
77 79 92 95 99 6 7 8 9 12 13 31 32 25 26 18 20 15 78 82 51 49 50 54 55 59 60 61 68 69 70 85 86 87 88 80 81 42 84 40 90 74 75 97 98
34 35 93 94 96 72 91 83 62 89
"""
# RandomState(0).choice(1000, 100, replace=False) of ImageNet's classes, by name so that only these folders need exist.
IMAGENET100 = """
n01443537 n01537544 n01631663 n01644373 n01692333 n01729977 n01775062 n01873310 n01914609 n02028035 n02033041 n02091635 n02097047
n02098105 n02105855 n02106030 n02107142 n02107683 n02109525 n02110341 n02110627 n02112350 n02112706 n02113186 n02113799 n02114548
n02114855 n02120079 n02133161 n02137549 n02138441 n02174001 n02219486 n02226429 n02256656 n02268443 n02326432 n02480855 n02481823
n02504458 n02514041 n02704792 n02747177 n02749479 n02804610 n02869837 n02879718 n02978881 n02988304 n03017168 n03026506 n03028079
n03045698 n03197337 n03337140 n03372029 n03404251 n03417042 n03447447 n03450230 n03461385 n03481172 n03534580 n03617480 n03706229
n03710637 n03724870 n03729826 n03769881 n03792972 n03873416 n03877845 n03899768 n03908714 n03982430 n03991062 n03995372 n04070727
n04153751 n04154565 n04200800 n04204238 n04229816 n04296562 n04317175 n04442312 n04456115 n04487081 n04522168 n04591157 n04596742
n06785654 n07579787 n07590611 n07768694 n09229709 n10148035 n12144580 n13037406 n13052670
""".split()  # noqa: SIM905
# The official files of Flowers only number its classes. These are their usual names, in that order.
FLOWERS = """
pink_primrose hard-leaved_pocket_orchid canterbury_bells sweet_pea english_marigold tiger_lily moon_orchid bird_of_paradise
monkshood globe_thistle snapdragon colt's_foot king_protea spear_thistle yellow_iris globe-flower purple_coneflower
peruvian_lily balloon_flower giant_white_arum_lily fire_lily pincushion_flower fritillary red_ginger grape_hyacinth corn_poppy
prince_of_wales_feathers stemless_gentian artichoke sweet_william carnation garden_phlox love_in_the_mist mexican_aster
alpine_sea_holly ruby-lipped_cattleya cape_flower great_masterwort siam_tulip lenten_rose barbeton_daisy daffodil sword_lily
poinsettia bolero_deep_blue wallflower marigold buttercup oxeye_daisy common_dandelion petunia wild_pansy primula sunflower
pelargonium bishop_of_llandaff gaura geranium orange_dahlia pink-yellow_dahlia cautleya_spicata japanese_anemone
black-eyed_susan silverbush californian_poppy osteospermum spring_crocus bearded_iris windflower tree_poppy gazania azalea
water_lily rose thorn_apple morning_glory passion_flower lotus toad_lily anthurium frangipani clematis hibiscus columbine
desert-rose tree_mallow magnolia cyclamen watercress canna_lily hippeastrum bee_balm ball_moss foxglove bougainvillea camellia
mallow mexican_petunia bromelia blanket_flower trumpet_creeper blackberry_lily
""".split()  # noqa: SIM905


def _order(ids: str) -> list[int]:
    return [int(i) for i in ids.split()]


def _herbarium_order() -> list[int]:
    old = np.random.RandomState(0).choice(683, 341, replace=False).tolist()
    return old + sorted(set(range(683)) - set(old))


class Dataset(NamedTuple):
    read: Callable[[Path, bool], Pool]
    old: int
    total: int
    layout: str  # below --data-root
    origin: str
    order: Callable[[], list[int]] | None = None  # class ids, old first; ascending if None


_DOWNLOAD = "the training scripts download it"
_IMAGENET = "train/<wnid>/*.JPEG and, optionally, val/<wnid>/*.JPEG", "register at https://image-net.org"
DATASETS = {
    "cifar10": Dataset(
        functools.partial(_cifar, "CIFAR10"), 5, 10, "cifar-10-batches-py/{data_batch_1..5,test_batch,batches.meta}", _DOWNLOAD
    ),
    "cifar100": Dataset(functools.partial(_cifar, "CIFAR100"), 80, 100, "cifar-100-python/{train,test,meta}", _DOWNLOAD),
    "imagenet100": Dataset(_imagenet100, 50, 100, *_IMAGENET),
    "imagenet1k": Dataset(functools.partial(_folder, names=("train", "val")), 500, 1000, *_IMAGENET),
    "cub": Dataset(
        _cub,
        100,
        200,
        "CUB_200_2011/{images/,images.txt,image_class_labels.txt,train_test_split.txt,classes.txt}",
        _DOWNLOAD,
        lambda: _order(_CUB_ORDER),
    ),
    "scars": Dataset(
        _scars,
        98,
        196,
        "stanford_cars/{cars_train/,cars_test/,devkit/cars_train_annos.mat,devkit/cars_meta.mat,cars_test_annos_withlabels.mat}",
        "the official links are dead; https://github.com/pytorch/vision/issues/7545 lists mirrors",
        lambda: _order(_SCARS_ORDER),
    ),
    "aircraft": Dataset(
        _aircraft,
        50,
        100,
        "fgvc-aircraft-2013b/data/{images/,variants.txt,images_variant_trainval.txt}",
        _DOWNLOAD,
        lambda: _order(_AIRCRAFT_ORDER),
    ),
    "herbarium19": Dataset(
        functools.partial(_folder, names=("small-train", "small-validation")),
        341,
        683,
        "small-train/<class>/* and, optionally, small-validation/<class>/*",
        "get it from Kaggle's competition herbarium-2019-fgvc6",
        _herbarium_order,
    ),
    "pets": Dataset(_pets, 19, 37, "oxford-iiit-pet/{images/,annotations/trainval.txt}", _DOWNLOAD),
    "flowers": Dataset(_flowers, 51, 102, "flowers-102/{jpg/,setid.mat,imagelabels.mat}", _DOWNLOAD),
    "digits": Dataset(_digits, 5, 10, "nothing", "scikit-learn ships only one pool"),
    "folder": Dataset(
        _folder, 0, 0, "train/<class>/* and, optionally, test/<class>/*", "give --data-root the folder that holds train/"
    ),
}


SIZES = {  # the images of each benchmark's training pool and test split
    "cifar10": (50_000, 10_000),
    "cifar100": (50_000, 10_000),
    "imagenet100": (127_115, 5_000),
    "imagenet1k": (1_281_167, 50_000),
    "cub": (5_994, 5_794),
    "scars": (8_144, 8_041),
    "aircraft": (6_667, 3_333),
    "herbarium19": (34_225, 2_679),
    "pets": (3_680, 3_669),
    "flowers": (1_020, 6_149),
}


def wrong_size(dataset: str, count: int, train: bool = True) -> str:
    """A line for a benchmark that has another number of images, and otherwise nothing. One missing image moves many labels."""
    if dataset not in SIZES or count == SIZES[dataset][not train]:
        return ""
    part = f"{dataset}'s {'training pool' if train else 'test split'} has {SIZES[dataset][not train]:,} images"
    return f"{part}, and --data-root holds {count:,}: this is another split, which no published figure fits. Restore the dataset"


def missing(dataset: str, root: Path, file: str) -> MissingData:
    spec = DATASETS[dataset]
    return MissingData(
        f"{file} is missing or empty: --dataset {dataset} expects, in --data-root {root}, {spec.layout}; {spec.origin}"
    )


def draw_labelled(truth: np.ndarray | torch.Tensor, n_old: int, share: float = 0.5, seed: int = 0) -> np.ndarray:
    """Labels with -1 for the unlabelled: one draw of a share of all old-class images, from NumPy's legacy generator."""
    truth = np.asarray(truth)
    if truth.ndim != 1:
        raise ValueError(f"truth must be (N,), not {truth.shape}")
    old = np.flatnonzero(truth < n_old)
    count = int(round(len(old) * share, 6))  # so that 0.29 of 100 is 29
    chosen = old[np.random.RandomState(seed).choice(len(old), count, replace=False)]
    labels = np.full(len(truth), -1)
    labels[chosen] = truth[chosen]
    return labels


def read_class_names(file: Path | str) -> list[str]:
    """One name a line, or a table's column of names: the one below a header such as `name` or `class`, or else the first.

    Only a title, narrower or set apart, can stand above a header, and none above a plain list's.
    """
    file = Path(file)
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise DataError(f"{file} is not UTF-8 text: save it as UTF-8") from error
    separator = max(",;\t", key=text.count) if suffix(file.name) == ".csv" else "\t"
    rows = [[cell.strip() for cell in row] for row in csv.reader(text.splitlines(), delimiter=separator)]
    heading = re.compile(r"((class|common|old)[ _])?(name|label|class|species|category)(e?s)?", re.IGNORECASE)
    first, column = 0, 0
    for line, row in enumerate(rows[:5]):
        width, above = sum(map(bool, row)), [sum(map(bool, other)) for other in rows[:line]]
        is_below_a_title = max(above, default=0) < width or (width > 1 and above[-1] == 0)
        headed = [i for i, cell in enumerate(row) if heading.fullmatch(cell)]
        if headed and is_below_a_title:
            first, column = line + 1, headed[0]
            break
    if names := [row[column] for row in rows[first:] if any(row[column : column + 1])]:
        return names
    raise DataError(f"{file} is empty: write one class's name a line")


def _class_ids(names: Sequence[str], classes: Sequence[str]) -> set[int]:
    """A name need not be exact: "sooty albatross" finds "003.Sooty_Albatross", if it finds nothing else."""

    def plain(name: str) -> list[str]:
        return _plain(re.sub(r"^\d+[._]", "", name))

    ids = set()
    for name in names:
        found = [i for i, other in enumerate(classes) if other == name]
        found = found or [i for i, other in enumerate(classes) if plain(other) == plain(name)]
        if len(found) != 1:
            closest = difflib.get_close_matches(name, classes, 1, 0)[0]
            raise DataError(
                f"--old-classes: {name!r} does not name one class of this dataset; write it as {closest!r} is written"
            )
        ids.add(found[0])
    return ids


def load_split(
    dataset: str,
    root: Path | str = "datasets",
    known_classes: int | None = None,
    train: bool = True,
    old_classes: Sequence[str] = (),
    labelled_share: float = 0.5,
    split_seed: int = 0,
) -> Split:
    """A dataset's training pool, or its test split, with a share of the old classes' images labelled. Reads no image file.

    The old classes are those named in `old_classes`, or the first `known_classes` in the benchmark's order, or its own.
    """
    spec, root = DATASETS[dataset], Path(root)
    try:
        pool = spec.read(root, train)
    except (FileNotFoundError, NotADirectoryError) as error:
        raise missing(dataset, root, error.filename) from error
    except DataError:
        raise
    except (ValueError, KeyError, IndexError) as error:
        raise DataError(f"the annotation files of {dataset} in {root} are damaged ({error!r}); {spec.origin}") from error
    total, n_old = len(pool.classes), spec.old if known_classes is None else known_classes
    if spec.total and total != spec.total:
        raise DataError(f"{root} holds {total} classes and {dataset} has {spec.total}: --data-root must hold just {spec.layout}")
    order = spec.order() if spec.order else list(range(total))
    if old_classes:
        old = _class_ids(old_classes, pool.classes)
        order, n_old = sorted(order, key=lambda i: i not in old), len(old)
    if not 1 <= n_old <= total:
        first = "the first N by name" if dataset == "folder" else "the first N in the benchmark's order, its own old ones first,"
        raise DataError(
            f"give --known-classes N, from 1 to the {total} classes in {root}: {first} are old; or give --old-classes"
        )
    truth = np.argsort(order)[np.asarray(pool.targets, dtype=int)]
    classes = [pool.classes[i] for i in order]
    paths = [
        source if isinstance(source, str) else f"{dataset}/{'train' if train else 'test'}/{i}"
        for i, source in enumerate(pool.sources)
    ]
    labels = draw_labelled(truth, n_old, labelled_share, split_seed)
    return Split(list(pool.sources), paths, labels, classes[:n_old], truth, classes[n_old:])


def describe(split: Split) -> dict[str, int | str]:
    """The counts, and the SHA-256 of the labelled images' pool indices joined by commas."""
    labelled = np.flatnonzero(split.labels >= 0)
    return {
        "labelled": len(labelled),
        "unlabelled": len(split.labels) - len(labelled),
        "labelled_sha256": hashlib.sha256(",".join(map(str, labelled)).encode()).hexdigest(),
        "old_classes": len(split.old_classes),
        "new_classes": len(split.new_classes),
    }


# Augmentation and sampling


class Augmentation(NamedTuple):
    """All that is random about a view."""

    box: tuple[float, float, float, float]  # left, top, right and bottom, in the image's pixels
    flip: bool
    colour_changes: list[tuple[int, float]]  # in order: 0 for brightness, 1 for contrast or 2 for saturation, and its factor


def draw_augmentation(
    image_size: tuple[int, int], rng: random.Random | None, jitter: float, squash: bool, crop: float
) -> Augmentation:
    """A square of the image, or with `squash` a part that has the image's own shape.

    Without `rng`: the centre, `crop` of the short side long. With it: a random part 224/256 of that side long, a flip with
    probability ½, and brightness, contrast and saturation each scaled by 1 ± `jitter`.
    """
    share = 224 / 256 if rng else crop
    width, height = (share * (length if squash else min(image_size)) for length in image_size)
    x = (image_size[0] - width) * (rng.random() if rng else 0.5)
    y = (image_size[1] - height) * (rng.random() if rng else 0.5)
    flip = bool(rng and rng.random() < 0.5)
    changes = [(kind, rng.uniform(1 - jitter, 1 + jitter)) for kind in rng.sample(range(3), 3)] if rng and jitter else []
    return Augmentation((x, y, x + width, y + height), flip, changes)


def shrink(image: Image.Image, size: int, squash: bool = False, resample: int = Image.Resampling.BICUBIC) -> Image.Image:
    """The image that augmented views are cropped from: its short side, or with `squash` both sides, is 256/224 of `size`.

    A strip of more than 16 to 1 is squeezed to that shape.
    """
    side = round(size * 256 / 224)
    width, height = (side if squash else min(16 * side, round(side * length / min(image.size))) for length in image.size)
    return image if image.size == (width, height) else image.resize((width, height), resample)


def view(
    image: Image.Image,
    size: int,
    rng: random.Random | None = None,
    jitter: float = 0.0,
    squash: bool = False,
    crop: float = 1.0,
    resample: int = Image.Resampling.BICUBIC,
) -> np.ndarray:
    """8-bit pixels (size, size, 3) of what `draw_augmentation` draws: the plain view, or with `rng` an augmented one."""
    if rng:
        image = shrink(image, size, squash, resample)
    drawn = draw_augmentation(image.size, rng, jitter, squash, crop)
    if rng:  # at whole pixels, which as a rule leaves nothing to resample
        image = image.crop(drawn.box)
    else:
        image = image.resize((size, size), resample, box=drawn.box)
    if image.size != (size, size):
        image = image.resize((size, size), resample)

    if drawn.flip:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    for kind, factor in drawn.colour_changes:
        enhancer = (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color)[kind]
        image = enhancer(image).enhance(factor)
    return np.asarray(image)


class BalancedBatches:
    """A `batch_sampler`. Each loop over it draws a new epoch, with replacement, by the images' `probabilities` (N,)."""

    def __init__(self, probabilities: np.ndarray, batch_size: int, rng: np.random.Generator) -> None:
        self.probabilities = probabilities
        self.batch_size = batch_size
        self.rng = rng
        self._epoch: Iterator[torch.Tensor] | None = None  # the one that `next` steps through

    def __len__(self) -> int:
        return max(1, len(self.probabilities) // self.batch_size)

    def __iter__(self) -> Iterator[torch.Tensor]:
        n = len(self.probabilities)
        draws = torch.from_numpy(self.rng.choice(n, n, p=self.probabilities))
        yield from draws.split(self.batch_size)[: len(self)]

    def __next__(self) -> torch.Tensor:
        self._epoch = self._epoch or iter(self)
        return next(self._epoch)


def balanced_batches(
    labelled: np.ndarray | torch.Tensor, batch_size: int, rng: np.random.Generator, unlabelled_weight: float = 1.0
) -> BalancedBatches:
    """Batches of pool indices, in which labelled and unlabelled images are equally likely.

    labelled: (N,) booleans, or labels with -1 for none. The last partial batch is dropped; a pool smaller than a batch gives
    one batch of its own size. `unlabelled_weight` multiplies the odds of drawing an unlabelled image.
    """
    known = np.asarray(labelled)
    if known.ndim != 1:
        raise ValueError(f"labelled must be (N,), not {known.shape}")
    if known.dtype != bool:
        known = known >= 0
    weights = 1 / np.where(known, known.sum(), (~known).sum() / unlabelled_weight)
    return BalancedBatches(weights / weights.sum(), batch_size, rng)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Print a dataset's GCD split as JSON, reading no image.")
    parser.add_argument("--dataset", required=True, choices=DATASETS)
    parser.add_argument("--data-root", type=Path, default=Path("datasets"))
    parser.add_argument("--known-classes", type=int)
    parser.add_argument("--old-classes", type=Path, help="a text file of names, one a line")
    parser.add_argument("--labelled-share", type=float, default=0.5)
    parser.add_argument("--split-seed", type=int, default=0)
    args = parser.parse_args(argv)
    if not (0 <= args.labelled_share <= 1 and 0 <= args.split_seed < 2**32):
        parser.error("--labelled-share must be from 0 to 1, and --split-seed from 0 to 2³² - 1")
    try:
        names = read_class_names(args.old_classes) if args.old_classes else []
        split = load_split(args.dataset, args.data_root, args.known_classes, True, names, args.labelled_share, args.split_seed)
        print(json.dumps(describe(split), indent=2))
        if fault := wrong_size(args.dataset, len(split.paths)):
            print(f"warning: {fault}", file=sys.stderr)
    except (DataError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
