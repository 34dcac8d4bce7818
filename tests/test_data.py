import json
import random
import shutil

import numpy as np
import pytest
import scipy.io
import torch
import torchvision
from helpers import ROOT, SHARED, refusal
from miniatures import cifar_tree, miniature
from PIL import Image

from ssr2_vlc import data
from ssr2_vlc.inputs import images

EXPECTED = json.loads((ROOT / "tests/golden/splits.json").read_text())
ANNOTATIONS = SHARED / "protocol/annotations"
needs_annotations = pytest.mark.skipif(not ANNOTATIONS.exists(), reason="needs the annotation files in ../shared/protocol")


@pytest.mark.parametrize("name", [*EXPECTED, "herbarium19"])
def test_each_loader_reads_its_real_layout(name, tmp_path, monkeypatch):
    files, targets = miniature(tmp_path, name, monkeypatch, painted=False)
    split, spec = data.load_split(name, tmp_path), data.DATASETS[name]
    order = spec.order() if spec.order else list(range(spec.total))
    assert sorted(order) == list(range(spec.total))
    assert [order[c] for c in split.truth] == targets and (files is None or split.sources == files)
    assert (split.labels >= 0).sum() == len(split.old_classes) == spec.old
    for part in (split, data.load_split(name, tmp_path, train=False)):
        assert images.load_image(part.sources[-1]).mode == "RGB"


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
    printed, warned = capsys.readouterr()
    assert json.loads(printed).items() >= EXPECTED[name].items() and not warned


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


def test_digits_need_no_flag():
    assert data.describe(data.load_split("digits")).items() >= {"labelled": 450, "unlabelled": 1347, "old_classes": 5}.items()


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


@pytest.mark.parametrize("workers", [0, 1])
def test_the_sampler_serves_a_data_loader_for_several_epochs(workers):
    sampler = data.balanced_batches(torch.arange(50) < 10, 16, np.random.default_rng(0))
    loader = torch.utils.data.DataLoader(list(range(50)), batch_sampler=sampler, num_workers=workers)
    epochs = [torch.stack(list(loader)).tolist() for _ in range(3)]
    assert [len(epoch) for epoch in epochs] == [len(loader)] * 3 == [3] * 3 and epochs[0] != epochs[1] != epochs[2]


@pytest.mark.parametrize("size", [(500, 375), (32, 32), (300, 700)])
def test_an_augmented_view_is_a_crop_of_torchvision_s_resize(size):
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 20, 3), dtype=np.uint8)).resize(size)
    resized = torchvision.transforms.Resize(256, torchvision.transforms.InterpolationMode.BICUBIC)(photo)
    for seed in range(4):
        drawn = data.draw_augmentation(resized.size, random.Random(seed), 0, False, 1)
        expected = torchvision.transforms.functional.crop(resized, round(drawn.box[1]), round(drawn.box[0]), 224, 224)
        expected = np.asarray(expected)[:, :: -1 if drawn.flip else 1]
        for source in (photo, resized):
            np.testing.assert_array_equal(data.view(source, 224, random.Random(seed)), expected)


@needs_annotations
@pytest.mark.parametrize("name", ["cub", "scars", "aircraft", "pets", "flowers"])
def test_the_test_splits_have_the_sizes_of_the_official_lists(name):
    assert len(data.load_split(name, ANNOTATIONS / name, train=False).paths) == data.SIZES[name][1]


def test_imagenet_s_usual_mishaps_are_named(tmp_path, monkeypatch, capsys):
    miniature(tmp_path, "imagenet100", monkeypatch, painted=False)
    data.main(["--dataset", "imagenet100", "--data-root", str(tmp_path)])
    assert "127,115 images, and --data-root holds 200" in capsys.readouterr().err
    for file in list(tmp_path.glob("val/*/*")):
        file.rename(tmp_path / "val" / file.name)
        file.parent.rmdir()
    with pytest.raises(data.DataError, match="val/ has no class folders: move each"):
        data.load_split("imagenet100", tmp_path, train=False)
    (tmp_path / "train" / data.IMAGENET100[3]).rename(tmp_path / "train/n00000001")
    with pytest.raises(data.DataError, match="GCD's hundred differ"):
        data.load_split("imagenet100", tmp_path)


def test_cars_as_kaggle_has_them(tmp_path, monkeypatch):
    miniature(tmp_path, "scars", monkeypatch, painted=False)
    root = tmp_path / "stanford_cars"
    shutil.move((root / "cars_train").rename(tmp_path / "inner"), root / "cars_train/cars_train")
    assert images.load_image(data.load_split("scars", tmp_path).sources[0]).mode == "RGB"
    records = np.array([("1.jpg",), ("2.jpg",)], dtype=[("fname", "O")])
    scipy.io.savemat(root / "cars_test_annos_withlabels.mat", {"annotations": records})
    with pytest.raises(data.MissingData, match=r"cars_test_annos_withlabels\.mat has no labels"):
        data.load_split("scars", tmp_path, train=False)


def test_known_classes_follow_the_benchmark_s_order_and_say_so(tmp_path, monkeypatch):
    miniature(tmp_path, "cub", monkeypatch, painted=False)
    assert data.load_split("cub", tmp_path, 160).old_classes[:100] == data.load_split("cub", tmp_path).old_classes
    with pytest.raises(data.DataError, match="in the benchmark's order"):
        data.load_split("cub", tmp_path, 201)
