import json
import pickle
import random

import numpy as np
import pytest
import scipy.io
import scipy.optimize
import torch
import torchvision
from helpers import ROOT, SHARED, both_scripts, paint, refusal
from PIL import Image

import data

EXPECTED = json.loads((ROOT / "tests/golden/splits.json").read_text())
ANNOTATIONS = SHARED / "protocol/annotations"
needs_annotations = pytest.mark.skipif(not ANNOTATIONS.exists(), reason="needs the annotation files in ../shared/protocol")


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


def miniature(root, name, monkeypatch):
    """Two training images and one test image of each class. Returns each training image's file and class id, in pool order."""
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
        paint(file, c, rng)
    return [str(file) for file in files[: len(targets)]], targets


@pytest.mark.parametrize("name", [*EXPECTED, "herbarium19"])
def test_each_loader_reads_its_real_layout(name, tmp_path, monkeypatch):
    files, targets = miniature(tmp_path, name, monkeypatch)
    split, spec = data.load_split(name, tmp_path), data.DATASETS[name]
    order = spec.order() if spec.order else list(range(spec.total))
    assert sorted(order) == list(range(spec.total))
    assert [order[c] for c in split.truth] == targets and (files is None or split.sources == files)
    assert (split.labels >= 0).sum() == len(split.old_classes) == spec.old
    for part in (split, data.load_split(name, tmp_path, train=False)):
        assert data.load_image(part.sources[-1]).mode == "RGB"


@both_scripts
def test_the_paper_preset_trains_on_a_cub_tree(script, train, tmp_path, monkeypatch):
    miniature(tmp_path, "cub", monkeypatch)
    finished = train(script, "--epochs", 1, "--batch-size", 128, data=["--dataset", "cub", "--data-root", tmp_path])
    result, split = finished.results, data.load_split("cub", tmp_path)
    assert (result["k"], result["n_labelled"], result["n_unlabelled"]) == (200, 100, 300)
    assert result["settings"]["preset"] == result["settings"]["recipe"] == "paper"
    truth, counts = dict(zip(split.paths, split.truth, strict=True)), np.zeros((200, 200))
    for row in finished.predictions:
        counts[int(row["cluster"]), truth[row["path"]]] += 1
    assert result["all"] == pytest.approx(100 * counts[scipy.optimize.linear_sum_assignment(counts, maximize=True)].sum() / 300)


@needs_annotations
@pytest.mark.parametrize("name", EXPECTED)
def test_splits_match_the_reference_image_for_image(name, tmp_path, monkeypatch, capsys):
    root = ANNOTATIONS / name
    if name.startswith("cifar"):
        cifar_tree(root := tmp_path, name, np.loadtxt(ANNOTATIONS / name / "train_labels.txt", dtype=int).tolist(), monkeypatch)
    elif name.startswith("imagenet"):  # 1.3 million files are listed, not made
        counts = dict(line.split() for line in (ANNOTATIONS / "imagenet/train_counts.txt").read_text().splitlines())
        for wnid in counts:
            (tmp_path / "train" / wnid).mkdir(parents=True)
        monkeypatch.setattr(data, "list_images", lambda folder: [folder.name] * int(counts[folder.name]))
        assert [sorted(counts).index(wnid) for wnid in data.IMAGENET100[:5]] == [1, 14, 27, 31, 45]
        root = tmp_path
    data.main(["--dataset", name, "--data-root", str(root)])
    assert json.loads(capsys.readouterr().out).items() >= EXPECTED[name].items()


@needs_annotations
@pytest.mark.parametrize("name", ["cub", "scars", "aircraft", "herbarium19"])
def test_old_classes_are_the_published_lists(name):
    entry, spec = json.loads((SHARED / "protocol/class_splits.json").read_text())[name], data.DATASETS[name]
    assert spec.order()[: spec.old] == entry["splits"][entry["default_split"]]["known"]


def test_the_ssb_splits_need_no_files():
    assert [(data.DATASETS[name].old, data.DATASETS[name].total) for name in ("cub", "scars", "aircraft")] == [
        (100, 200),
        (98, 196),
        (50, 100),
    ]
    assert sorted(data.DATASETS["cub"].order()[:100]) != list(range(100))


@pytest.mark.parametrize("name", [*EXPECTED, "herbarium19"])
def test_missing_data_gives_the_layout_and_the_source(name, tmp_path):
    message = refusal(data.main, ["--dataset", name, "--data-root", str(tmp_path)])
    assert data.DATASETS[name].layout in message and data.DATASETS[name].origin in message
    assert not list(tmp_path.iterdir())


def test_training_downloads_only_what_torchvision_can(train, tmp_path, monkeypatch):
    monkeypatch.setattr(torchvision.datasets, "OxfordIIITPet", lambda root, download: miniature(root, "pets", monkeypatch))
    assert train("ssr2", data=["--dataset", "pets", "--data-root", tmp_path / "pets"]).results["k"] == 37
    assert "links are dead" in refusal(train, "ssr2", data=["--dataset", "scars", "--data-root", tmp_path])


def test_digits_need_no_flag():
    assert data.describe(data.load_split("digits")).items() >= {"labelled": 450, "unlabelled": 1347, "old_classes": 5}.items()


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        ("P", "GIF"),
        ("L", "JPEG"),
        ("CMYK", "JPEG"),
        ("RGBA", "PNG"),
        ("LA", "PNG"),
        ("RGB", "WEBP"),
        ("RGB", "HEIF"),
        ("I;16", "PNG"),
        ("I;16", "TIFF"),
    ],
)
def test_every_kind_of_file_loads_as_the_same_rgb(mode, kind, tmp_path):
    data._prepare_pillow()
    grey = Image.new("RGB", (64, 48), (102, 102, 102))
    (Image.new(mode, grey.size, 102 * 257) if mode == "I;16" else grey.convert(mode)).save(tmp_path / "x.jpg", kind)
    np.testing.assert_allclose(np.asarray(data.load_image(str(tmp_path / "x.jpg"))), np.asarray(grey, dtype=float), atol=3)


def test_exif_rotation_and_transparency(tmp_path):
    upright, exif = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 9, 3), dtype=np.uint8)), Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "x.png", exif=exif)
    assert data.load_image(str(tmp_path / "x.png")).tobytes() == upright.tobytes()
    Image.new("RGBA", (4, 4)).save(tmp_path / "clear.png")
    assert data.load_image(str(tmp_path / "clear.png")).getpixel((0, 0)) == (255, 255, 255)


def test_cut_and_huge_files_are_refused_by_name(tmp_path, monkeypatch):
    file = paint(tmp_path / "cut.jpg", 0, np.random.default_rng(0))
    with monkeypatch.context() as patch, pytest.raises(data.DataError, match=r"cut\.jpg: over the limit of 100 pixels"):
        patch.setattr(data, "MAX_PIXELS", 100)
        data.load_image(str(file))
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(data.DataError, match=r"cut\.jpg: unreadable"):
        data.load_image(str(file))


def test_views_match_torchvision():
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (8, 12, 3), dtype=np.uint8)).resize((672, 448))
    resized = torchvision.transforms.Resize(224, torchvision.transforms.InterpolationMode.BICUBIC)(image)
    np.testing.assert_allclose(
        data.view(image, 224), np.asarray(torchvision.transforms.CenterCrop(224)(resized), dtype=float), atol=2
    )
    ramp = Image.fromarray(np.tile(np.arange(256, dtype=np.uint8), (256, 1))).convert("RGB")
    spans = [int(v[0, -1, 0]) - int(v[0, 0, 0]) for v in (data.view(ramp, 224, random.Random(seed)) for seed in range(20))]
    assert all(222 <= abs(span) <= 224 for span in spans) and min(spans) < 0 < max(spans)


def test_the_sampler_draws_labelled_and_unlabelled_alike():
    labelled, rng = torch.arange(10_000) < 500, np.random.default_rng(0)
    batches = torch.stack(list(data.balanced_batches(labelled, 128, rng)))
    assert batches.shape == (78, 128) and labelled[batches].float().mean() == pytest.approx(0.5, abs=0.02)
    assert [len(batch) for batch in data.balanced_batches(torch.arange(9) < 3, 128, rng)] == [9]
