"""Each benchmark's real layout, with a few painted images."""

import pickle

import numpy as np
import scipy.io
import torchvision
from helpers import paint

from ssr2_vlc import data


def write(file, lines):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(f"{line}\n" for line in lines))


def cifar_tree(root, name, labels, monkeypatch):
    """The real layout. Only the official archives have the checksums that torchvision asks for."""
    monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *args: True)
    ten = name == "cifar10"
    folder = root / ("cifar-10-batches-py" if ten else "cifar-100-python")
    folder.mkdir(parents=True)
    parts = (
        dict(zip([f"data_batch_{i}" for i in range(1, 6)], np.array_split(labels, 5), strict=True)) if ten else {"train": labels}
    )
    for file, part in (parts | {"test_batch" if ten else "test": labels[:100]}).items():
        batch = {"data": np.zeros((len(part), 3072), np.uint8), "labels" if ten else "fine_labels": list(part)}
        (folder / file).write_bytes(pickle.dumps(batch))
    names = {"label_names" if ten else "fine_label_names": [f"c{i}" for i in range(10 if ten else 100)]}
    (folder / ("batches.meta" if ten else "meta")).write_bytes(pickle.dumps(names))


def miniature(root, name, monkeypatch, painted=True):
    """Two training images and one test image of each class. Returns each training image's file and class id, in pool order.

    Without `painted`, all are links to one picture.
    """
    total, rng = data.DATASETS[name].total, np.random.default_rng(0)
    targets = [*range(total), *range(total)]
    rows = [(i, target, i < len(targets)) for i, target in enumerate([*targets, *range(total)])]
    if name.startswith("cifar"):
        cifar_tree(root, name, targets, monkeypatch)
        return None, targets
    if name == "cub":
        root /= "CUB_200_2011"
        files = [root / f"images/{c + 1:03d}.Bird/{i}.jpg" for i, c, _ in rows]
        write(root / "images.txt", [f"{i + 1} {file.relative_to(root / 'images')}" for i, file in enumerate(files)])
        write(root / "image_class_labels.txt", [f"{i + 1} {c + 1}" for i, c, _ in rows])
        write(root / "train_test_split.txt", [f"{i + 1} {int(train)}" for i, _, train in rows])
        write(root / "classes.txt", [f"{c + 1} {c + 1:03d}.Bird" for c in range(total)])
    elif name == "scars":
        root /= "stanford_cars"
        files = [root / f"cars_{'train' if train else 'test'}/{i:05d}.jpg" for i, _, train in rows]
        (root / "devkit").mkdir(parents=True)
        for file, wanted in [("devkit/cars_train_annos.mat", True), ("cars_test_annos_withlabels.mat", False)]:
            records = [(c + 1, f"{i:05d}.jpg") for i, c, train in rows if train == wanted]
            scipy.io.savemat(root / file, {"annotations": np.array(records, dtype=[("class", "O"), ("fname", "O")])})
        scipy.io.savemat(
            root / "devkit/cars_meta.mat", {"class_names": np.array([f"Ram C/V {c}" for c in range(total)], dtype=object)}
        )
    elif name == "aircraft":
        root /= "fgvc-aircraft-2013b/data"
        files = [root / f"images/{i:07d}.jpg" for i, _, _ in rows]
        write(root / "variants.txt", [f"F/A {c:03d}" for c in range(total)])
        for part, wanted in [("trainval", True), ("test", False)]:
            write(root / f"images_variant_{part}.txt", [f"{i:07d} F/A {c:03d}" for i, c, train in rows if train == wanted])
    elif name == "pets":
        root /= "oxford-iiit-pet"
        files = [root / f"images/breed_{c}_{i}.jpg" for i, c, _ in rows]
        for part, wanted in [("trainval", True), ("test", False)]:
            write(root / f"annotations/{part}.txt", [f"breed_{c}_{i} {c + 1} 1 1" for i, c, train in rows if train == wanted])
    elif name == "flowers":
        root /= "flowers-102"
        files, numbers = [root / f"jpg/image_{i + 1:05d}.jpg" for i, _, _ in rows], np.arange(1, len(rows) + 1, dtype=np.uint16)
        root.mkdir()
        scipy.io.savemat(root / "setid.mat", {"trnid": numbers[: len(targets)], "tstid": numbers[len(targets) :]})
        scipy.io.savemat(root / "imagelabels.mat", {"labels": np.array([c + 1 for _, c, _ in rows], dtype=np.uint8)})
    else:
        parts = ("small-validation", "small-train") if name == "herbarium19" else ("val", "train")
        classes = data.IMAGENET100 if name == "imagenet100" else sorted(map(str, range(total)))
        rows.sort(key=lambda row: (not row[2], row[1], f"{row[0]}.JPEG"))
        files, targets = [root / parts[train] / classes[c] / f"{i}.JPEG" for i, c, train in rows], sorted(targets)
    for file, (_, c, _) in zip(files, rows, strict=True):
        if painted or file == files[0]:
            paint(file, c, rng)
        else:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.hardlink_to(files[0])
    return [str(file) for file in files[: len(targets)]], targets
