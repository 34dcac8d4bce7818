"""Reading a person's folders and labels."""

import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import blobs, paint, paint_classes, unit
from PIL import Image
from sklearn.datasets import load_sample_images

from ssr2_vlc.data import DataError, load_split
from ssr2_vlc.discovery import fitting
from ssr2_vlc.inputs.copies import comparing
from ssr2_vlc.inputs.labels import read_labels
from ssr2_vlc.photos.collection import collect


@pytest.mark.parametrize(("link", "target"), [("class0/see also", "class1"), ("class1/up", "."), ("class0/sub/x", "class1")])
def test_a_link_between_class_folders_changes_no_class(link, target, tmp_path):
    paint_classes(tmp_path / "train", 2, 4)
    paint_classes(tmp_path / "inbox", 1, 2, seed=1)

    def splits():
        mine = collect(tmp_path / "train", tmp_path / "inbox")[0]
        return [(split.paths, split.labels.tolist(), split.old_classes) for split in (mine, load_split("folder", tmp_path, 2))]

    before = splits()
    (tmp_path / "train" / link).parent.mkdir(exist_ok=True)
    (tmp_path / "train" / link).symlink_to(tmp_path / "train" / target)
    assert splits() == before


@pytest.mark.parametrize(("labelled", "unlabelled"), [("all/sorted", "all"), ("all", "all/inbox")])
def test_one_folder_inside_the_other(labelled, unlabelled, tmp_path):
    paint_classes(tmp_path / labelled, 2, 3)
    paint_classes(tmp_path / unlabelled / "loose", 1, 4, seed=1)
    split = collect(tmp_path / labelled, tmp_path / unlabelled)[0]
    assert split.old_classes == ["class0", "class1"] and split.labels.tolist() == [0, 0, 0, 1, 1, 1, -1, -1, -1, -1]


@pytest.mark.parametrize(
    "text",
    [
        'path,label\n"a, b.jpg",\'=1+1\nsub/c.PNG,café\n',
        "\ufeffa, b.jpg;=1+1\r\n\r\nsub/c.PNG; cafe\u0301 \r\nd.jpg;\r\n",
        "My photos\nLabel\tFile\n=1+1\ta, b.jpg\ncafé\tsub/c.PNG",
        'path,cluster,name,known,confidence\n"a, b.jpg",0,\'=1+1,true,0.9\nsub/c.PNG,1,café,false,0.8\n',
    ],
)
def test_a_csv_as_people_save_it(text, tmp_path):
    (tmp_path / "labels.csv").write_bytes(text.encode())
    assert read_labels(tmp_path / "labels.csv") == {
        str(tmp_path / "a, b.jpg"): "=1+1",
        str(tmp_path / "sub/c.PNG"): "café",
    }


@pytest.mark.parametrize(
    ("content", "cure"),
    [
        (b"a.jpg,caf\xe9", "UTF-8"),
        (b"a.jpg,x\na.jpg,y", "keep one label"),
        (b"a.jpg,x,y", "header"),
        (b"path,label\na.jpg,x, y", "quote"),
        (b"", "path,label"),
    ],
)
def test_an_ambiguous_csv_is_refused(content, cure, tmp_path):
    (tmp_path / "labels.csv").write_bytes(content)
    with pytest.raises(DataError, match=cure):
        read_labels(tmp_path / "labels.csv")


@pytest.mark.parametrize(
    ("folders", "classes"),
    [
        ("train/cat train/dog val/cat test", ["cat", "dog"]),
        ("Train/cat Train/dog", ["cat", "dog"]),
        ("train/2024 bus/2024", ["bus", "train"]),
        ("cat #recycle $RECYCLE.BIN/S-1-5 @Recycle", ["cat"]),
    ],
)
def test_sets_and_recycle_bins_are_no_classes(folders, classes, tmp_path):
    rng = np.random.default_rng(0)
    for file in [*(f"sorted/{folder}" for folder in folders.split()), "inbox", "inbox/$RECYCLE.BIN", "inbox/#recycle"]:
        paint(tmp_path / file / "0.png", 0, rng)
    split = collect(tmp_path / "sorted", tmp_path / "inbox").split
    assert split.old_classes == classes and (split.labels < 0).sum() == 1


def test_a_shrunken_copy_is_known_and_a_photo_with_one_more_thing_in_it_is_none(tmp_path):
    paint_classes(tmp_path / "sorted", 1, 2)
    (tmp_path / "inbox").mkdir()
    for name, pixels in zip("ab", load_sample_images().images, strict=True):
        photo = Image.fromarray(pixels)
        photo.save(tmp_path / f"inbox/{name}2.jpg", quality=92)
        photo.reduce(2).save(tmp_path / f"inbox/{name}1.jpg", quality=40)
        photo.paste("magenta", (300, 300, 340, 340))
        photo.save(tmp_path / f"inbox/{name}3.jpg", quality=92)
    assert collect(tmp_path / "sorted", tmp_path / "inbox").originals().tolist() == [
        0,
        1,
        3,
        3,
        4,
        6,
        6,
        7,
    ]


def test_a_photo_has_one_row_however_often_it_is_listed(tmp_path):
    known, loose = paint_classes(tmp_path / "sorted", 2, 2), paint_classes(tmp_path / "inbox", 2, 2, seed=1)
    copies = {known[0]: "inbox/a.png", known[1]: "sorted/class0/b.png", loose[0]: "inbox/c.png"}
    for original, copy in copies.items():
        shutil.copy(original, tmp_path / copy)
    collection = collect(tmp_path / "sorted", tmp_path / "inbox")
    rows = collection.rows()
    assert collection.split.labels.tolist() == [0, 0, 1, 1, -1, -1, -1, -1] and len(rows) == 11
    assert all(rows[str(original)] == rows[str(tmp_path / copy)] for original, copy in copies.items())


def test_other_subjects_on_one_scene_are_no_burst_though_the_encoder_cannot_tell():
    scene, rng = Image.fromarray(load_sample_images().images[0]), np.random.default_rng(0)
    pictures = [scene.crop((shift, shift, 600 + shift, 400 + shift)) for shift in (0, 3, 6)]
    for place, colour in enumerate(["red", "blue", "black"]):
        pictures.append(scene.crop((0, 0, 600, 400)))
        pictures[-1].paste(colour, (200 + 130 * place, 20, 300 + 130 * place, 100))
    x, _, y = blobs(4, 12, 2, spread=0.08)
    x = torch.cat([x[-1] + 0.01 * unit(6, 32, seed=5).float(), x[:-1]])
    sources = [*map(np.asarray, pictures), *rng.integers(0, 256, (47, 16, 16, 3), dtype=np.uint8)]

    fit = fitting.fit(x, F.pad(y[:-1], (6, 0), value=-1), None, hints=fitting.Hints(are_alike=comparing(sources)))
    for answers in (fit.answers, fit.model.sort(x, comparing(sources))):
        assert len(answers.representatives[:3].unique()) == 1 and answers.representatives[3:6].tolist() == [3, 4, 5]
