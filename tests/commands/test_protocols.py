"""Other splits than the benchmarks': long tails, domains, classes without a label, test sets, and stages."""

import csv
import shutil

import numpy as np
import pytest
import torch
from helpers import SHARED, paint_classes, read_csv, refusal
from miniatures import miniature
from PIL import Image
from scipy.optimize import linear_sum_assignment

from ssr2_vlc import data
from ssr2_vlc.data import DataError
from ssr2_vlc.inputs import splits


def write_split(file, rows, header=("path", "class", "labelled", "set", "group")):
    with open(file, "w", newline="") as stream:
        csv.writer(stream).writerows([header[: len(rows[0])], *rows])
    return ["--split", file]


def rows_of(colours, classes, old, parts=("train",)):
    """Every other training image of the old classes is labelled."""
    files = [(file, c, part) for part in parts for c in classes for file in sorted((colours / part / f"class{c}").iterdir())]
    return [(file, f"class{c}", c in old and int(file.stem) % 2 == 0, part) for file, c, part in files]


def assert_scores_follow_from_the_predictions(finished, old):
    truth, clusters, groups = (np.array([row[key] for row in finished.predictions]) for key in ("true_class", "cluster", "group"))
    classes, numbers = np.unique(truth), np.array(sorted(set(clusters), key=int))
    counts = (truth[:, None] == classes).T.astype(int) @ (clusters[:, None] == numbers)
    table = {row["class"]: row for row in read_csv(finished.folder / "per_class.csv")}
    best = counts[linear_sum_assignment(counts, maximize=True)].sum()
    assert finished.results["all"] == pytest.approx(100 * best / len(truth))

    # Several matches may be equally good, so the one that gives per_class.csv's counts is sought among them.
    hits = np.array([int(table[name]["right"]) for name in classes])
    by_group = [
        (truth[groups == name, None] == classes).T.astype(int) @ (clusters[groups == name, None] == numbers) for name in "ab"
    ]
    rows, columns = linear_sum_assignment(counts * (counts == hits[:, None]), maximize=True)
    assert hits.sum() == best == counts[rows, columns].sum()
    assert [int(table[name]["images"]) for name in classes] == counts.sum(1).tolist()
    for key, chosen in {"all": hits >= 0, "old": np.isin(classes, old), "new": ~np.isin(classes, old)}.items():
        assert finished.results[key] == pytest.approx(100 * hits[chosen].sum() / counts[chosen].sum())
        assert finished.results["balanced"][key] == pytest.approx(100 * (hits / counts.sum(1))[chosen].mean())
    in_groups = [finished.results["groups"][name] for name in "ab"]
    assert [scores["n"] for scores in in_groups] == [part.sum() for part in by_group]
    assert sum(scores["all"] * scores["n"] for scores in in_groups) == pytest.approx(100 * best)
    for scores, part in zip(in_groups, by_group, strict=True):  # a group is made of whole classes
        assert scores["all"] == pytest.approx(100 * hits[part.any(1)].sum() / part.sum())


@pytest.mark.parametrize(("script", "source"), [("ssr2", "cifar"), ("vlc", "painted")])
def test_a_long_tailed_split_is_trained_on_and_scored(script, source, train, tmp_path):
    root = SHARED / "photos/cifar100/train" if source == "cifar" else tmp_path / "painted"
    if source == "painted":
        paint_classes(root, 10, 50)
    if not root.exists():
        pytest.skip("needs the shared CIFAR photos")
    folders, rows = sorted(root.iterdir())[:10], []
    for rank, (folder, size) in enumerate(zip(folders, np.geomspace(50, 4, 10).astype(int), strict=True)):
        for i, file in enumerate(sorted(folder.iterdir())[:size]):
            rows.append((file, folder.name, rank % 2 == 0 and i % 2 == 0, "train", "a" if rank < 3 else "b"))
    finished = train(script, "--epochs", 1, data=write_split(tmp_path / "tail.csv", rows))
    assert {row["path"]: row["true_class"] for row in finished.predictions} == {str(r[0]): r[1] for r in rows if not r[2]}
    assert finished.results["k"] == 10 and finished.results["all"] != finished.results["balanced"]["all"]
    assert_scores_follow_from_the_predictions(finished, [folder.name for folder in folders[::2]])


def test_the_classes_of_unlabelled_images_reach_only_the_scores(train, colours, tmp_path):
    rows = rows_of(colours, range(6), range(3))
    loose = np.random.default_rng(0).permutation([name for _, name, labelled, _ in rows if not labelled]).tolist()
    shuffled = [(file, name if labelled else loose.pop(), labelled) for file, name, labelled, _ in rows]
    true, false = (train("ssr2", data=write_split(tmp_path / f"{i}.csv", x), small=True) for i, x in enumerate([rows, shuffled]))
    assert true.same_weights(false) and true.results["all"] > 95 > 60 > false.results["all"]


def test_a_split_as_a_spreadsheet_saves_it_is_the_same_split(colours, tmp_path):
    rows = rows_of(colours, range(4), range(2))
    write_split(tmp_path / "clean.csv", rows)
    lines = [
        f"{str(labelled).upper()};{file.relative_to(colours)}; {name} ;".replace("/", "\\") for file, name, labelled, _ in rows
    ]
    (tmp_path / "saved.csv").write_text(
        "\r\n".join(["\ufeffIs_Labeled;File;Label;", *lines, ";;;"]), encoding="utf-8", newline=""
    )
    clean, saved = (splits.load(tmp_path / name, "folder", colours, True) for name in ("clean.csv", "saved.csv"))
    assert (saved.paths, saved.old_classes, saved.new_classes) == (clean.paths, ["class0", "class1"], ["class2", "class3"])
    assert (saved.labels == clean.labels).all() and (saved.labels >= 0).sum() == 8


def test_a_split_finds_files_whose_accents_a_mac_wrote_apart(tmp_path):
    files = [tmp_path / "caf\u00e9.jpg", tmp_path / "owl.jpg"]
    for file in files:
        file.touch()
    (tmp_path / "split.csv").write_text("path,class,labelled\ncafe\u0301.jpg,fox,1\nowl.jpg,owl,0\n", encoding="utf-8")
    assert splits.load(tmp_path / "split.csv", "folder", tmp_path, True).paths == list(map(str, files))


@pytest.mark.parametrize(
    ("text", "cure"),
    [
        ("path,class\n0.png,a", "no column `labelled`"),
        ("path,class,labelled\n0.png,a,maybe", "row 2: labelled is 'maybe'"),
        ("path,class,labelled,set\n0.png,a,1,val", "row 2: set is 'val'"),
        ("path,class,labelled\n0.png,a,1\n1.png,,0", "row 3: give a path and a class"),
        ("path,class,labelled\n0.png,a,1\n./0.png,a,0", "row 3: ./0.png is listed twice"),
        ("path,class,labelled\n0.png,a,1\nabsent.png,a,0", "row 3: .* give --data-root"),
        ("path,class,labelled\n0.png,a,1\n1.png,NA,0", "row 3: give a path and a class"),
        ("path,class,labelled,usage\n0.png,a,1,train\n1.png,a,0,test", "column `usage`"),
        ("path,class,labelled,is_test\n0.png,a,1,0\n1.png,a,0,1", "column `is_test`"),
        ("path,class,labelled\n0.png,a,1", "both labelled and unlabelled"),
    ],
)
def test_a_bad_split_is_refused_with_its_row(text, cure, colours, tmp_path):
    (tmp_path / "split.csv").write_text(text)
    with pytest.raises(DataError, match=cure):
        splits.load(tmp_path / "split.csv", "folder", colours / "train/class0", True)


@pytest.mark.parametrize("small", [False, True])
def test_ssr2_scores_a_test_set_that_it_never_trained_on(small, train, colours, tmp_path):
    rows = rows_of(colours, range(6), range(3), ("train", "test"))
    whole = train("ssr2", "--inductive", data=write_split(tmp_path / "whole.csv", rows), small=small)
    assert [row["path"] for row in whole.predictions] == [str(file) for file, *_, part in rows if part == "test"]
    assert whole.results["scored_on"] == "the test split" and (whole.results["all"] >= 95 or not small)
    assert whole.same_weights(train("ssr2", "--inductive", data=write_split(tmp_path / "less.csv", rows[:-6]), small=small))


@pytest.mark.parametrize(
    ("script", "flags"), [("ssr2", "--num-classes auto"), ("ssr2", "--balance on"), ("vlc", "--num-classes auto --recipe paper")]
)
def test_an_old_class_without_a_label_is_discovered(script, flags, train, capsys):
    finished = train(script, "--labelled-share", 0.13, "--split-seed", 3, *flags.split(), small=True)
    assert "old classes have no labelled image" in capsys.readouterr().err
    assert finished.results["k"] == 6 and finished.results["all"] >= 95


@pytest.mark.parametrize("small", [False, True])
def test_a_further_stage_keeps_the_earlier_one_s_classes(small, train, colours, tmp_path):
    """The added classes are the larger ones, and must not take the earlier ones' numbers for that."""
    earlier = rows_of(colours, range(4), range(2))
    added = [(file, name, False, "train") for file, name, _, _ in rows_of(colours, [4, 5], (), ("train", "test"))]
    first = train("ssr2", data=write_split(tmp_path / "1.csv", earlier), small=small)
    stage = write_split(tmp_path / "2.csv", earlier + added)
    second = train("ssr2", "--init-from", first.folder, "--epochs", 0, data=stage, small=small)
    for name in ("image.weight", "image.gain", "text.weight"):
        before, after = (x.tensors[f"model.classifiers.{name}"] for x in (first, second))
        assert len(after) == 6 and torch.equal(after[:4], before)
    if small:
        now = {row["path"]: row["cluster"] for row in second.predictions}
        assert all(now[row["path"]] == row["cluster"] for row in first.predictions) and second.results["all"] >= 95


def test_flowers_class_names_leave_the_lexicon(train, tmp_path, monkeypatch):
    miniature(tmp_path, "flowers", monkeypatch)
    kept = [f"a photo of a {name}" for name in ("pink primrose", "fox", "kettle", "violin")]
    (tmp_path / "tags.csv").write_text("\n".join([*kept, "a photo of a Blackberry Lily", "a photo of a watercress"]))
    flowers, flags = ["--dataset", "flowers", "--data-root", tmp_path], ["--drop-class-names", "--epochs", 0]
    assert train("ssr2", *flags, "--tags", tmp_path / "tags.csv", data=flowers).results["removed"]["tags"] == 2
    assert "--drop-class-names" in refusal(train, "ssr2", *flags, data=flowers)


@pytest.mark.parametrize("heading", ["subset", "Partition"])
def test_a_split_is_read_as_a_table_of_labels_is(heading, colours, tmp_path, capsys):
    rows = ["0.png,Fox,1,train,x", "1.png,fox,0,train,x", "2.png,1,1,train,x", "3.png,1.0,0,train,x", "4.png,fox,1,test,x"]
    (tmp_path / "split.csv").write_text("\n".join(["My split", "", f"path,class,labelled,{heading},notes", *rows]))
    pool, test = (splits.load(tmp_path / "split.csv", "folder", colours / "train/class0", train) for train in (True, False))
    assert (pool.old_classes, pool.new_classes, pool.truth.tolist(), len(test.paths)) == (["1", "fox"], [], [1, 1, 0, 0], 1)
    assert capsys.readouterr().err.count("the column `notes` is not read") == 1


def test_copies_of_training_images_are_not_scored(train, colours, tmp_path, capsys):
    root = shutil.copytree(colours, tmp_path / "data")
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 255, (6, 6, 3), np.uint8)).resize((200, 200))
    photo.save(root / "train/class1/large.png")
    photo.resize((120, 120)).save(root / "test/class1/small.jpg", quality=90)
    shutil.copy(root / "train/class0/0.png", root / "test/class0/copy.png")
    flags = "vlc", "--method", "kmeans", "--inductive", "--data-root", root
    assert len(train(*flags).predictions) == 24 and "2 of the 26 test images are copies" in capsys.readouterr().err
    shutil.rmtree(root / "test")
    shutil.copytree(root / "train", root / "test")
    assert "49 of the 49 test images are copies" in refusal(train, *flags)


def test_no_test_folder_is_dropped(train, colours, tmp_path, capsys):
    root = shutil.copytree(colours, tmp_path / "data")
    (root / "train/class4").rename(root / "train/class_4")
    (root / "test/class4").rename(root / "test/Class 4")
    shutil.rmtree(root / "train/class5")
    assert data.load_split("folder", root, 3, train=False).new_classes == ["class3", "class_4", "class5"]
    finished = train("vlc", "--method", "kmeans", "--inductive", "--data-root", root)
    assert len(finished.predictions) == 24 and finished.results["all"] < 90 and "['class5']" in capsys.readouterr().err


def test_four_images_are_too_few_to_be_inductive(train, tmp_path):
    paint_classes(tmp_path / "data/train", 2, 2)
    paint_classes(tmp_path / "data/test", 2, 2, seed=1)
    assert "--inductive cannot" in refusal(train, "vlc", "--inductive", "--data-root", tmp_path / "data", "--known-classes", 1)


@pytest.mark.parametrize("method", ["vlc", "kmeans"])
def test_k_is_the_pool_s_whatever_the_test_split_holds(method, train, colours, tmp_path):
    rows = rows_of(colours, range(6), range(3)) + rows_of(colours, range(3), range(3), ("test",))
    flags = "--method", method, "--recipe", "paper", "--num-classes", "auto"
    assert train("vlc", *flags, data=write_split(tmp_path / "split.csv", rows), small=True).results["k"] == 6
