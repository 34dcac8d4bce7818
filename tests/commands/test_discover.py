"""discover.py as a command, and the loop of correcting a result and running again."""

import itertools
import os
import shutil
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from helpers import both_scripts, paint, paint_classes, parsed, read_csv, refusal
from PIL import Image, PngImagePlugin

import predict
from ssr2_vlc import data, files
from ssr2_vlc import eval as tables
from ssr2_vlc.inputs import images
from ssr2_vlc.photos.collection import MARKER
from ssr2_vlc.run import writing
from ssr2_vlc.system import UserError


@pytest.fixture
def home(tmp_path):
    """Three known classes, and an inbox of five."""
    paint_classes(tmp_path / "sorted", 3, 4)
    paint_classes(tmp_path / "inbox", 5, 8, seed=1)
    return tmp_path / "sorted", tmp_path / "inbox"


def names_of(finished):
    return {row["path"]: row["name"] for row in finished.predictions}


def groups(finished):
    return {(Path(row["path"]).parent.name, row["cluster"], row["name"]) for row in finished.predictions}


def exported(folder):
    """Each photo's content, with its class folder."""
    return sorted((images.content_hash(path), Path(path).parent.name) for path in data.list_images(folder))


def test_a_run_and_further_photos(cold, home, tmp_path):
    burst = shutil.copy(home[1] / "class4/0.png", home[1] / "class4/copy.png")
    finished = cold.discover(*home)
    assert list(finished.predictions[0]) == [*writing.COLUMNS, "outlier", "second", "duplicate_of"]
    assert finished.results["k"] == len(groups(finished)) == 5 and len(set(finished.results["names"])) == 5
    assert {row["path"]: row["duplicate_of"] for row in finished.predictions}[str(burst)] == str(home[1] / "class4/0.png")
    assert all(row["second"] in set(finished.results["names"]) - {row["name"]} for row in finished.predictions)
    with np.load(finished.folder / "embeddings.npz") as stored:
        assert len(stored["paths"]) == len(stored["image"]) == 53
    assert len({row["path"] for row in read_csv(finished.folder / "label_next.csv")}) == 20
    assert {folder.name.split("-")[0] for folder in (tmp_path / "cache").iterdir()} == {"embeddings", "lexicon", "readable"}

    paint_classes(tmp_path / "later", 6, 4, seed=2)
    predict.main([str(part) for part in (finished.folder, tmp_path / "later", "--out", tmp_path / "new.csv", "--device", "cpu")])
    later = read_csv(tmp_path / "new.csv")
    assert {(Path(row["path"]).parent.name, row["cluster"], row["name"]) for row in later[:20]} == groups(finished)
    assert [row["outlier"] for row in later[20:]] == ["true"] * 4 and sum(row["outlier"] == "true" for row in later[:20]) < 8


def test_a_dataset_is_scored_and_tabled(train, colours, capsys):
    finished = train.discover(None, None, "--dataset", "folder", "--data-root", colours, "--known-classes", 3)
    assert (finished.results["all"], finished.results["k"], finished.results["k_source"]) == (100, 6, "estimated")
    tables.main([str(finished.folder)])
    assert "discover" in capsys.readouterr().out


def test_a_new_vocabulary_renames_without_clustering(train, home, tmp_path, monkeypatch):
    first = train.discover(*home)
    monkeypatch.setattr("ssr2_vlc.discovery.fitting.fit", None)
    (tmp_path / "names.txt").write_text("Class0\nplum\n")
    again = train.discover(*home, "--vocabulary", tmp_path / "names.txt", out=first.folder)
    assert [row["cluster"] for row in again.predictions] == [row["cluster"] for row in first.predictions]
    assert sorted(name.split()[0] for name in again.results["names"][3:]) == ["cluster", "plum"]

    with (first.folder / "predictions.csv").open("a") as stream:
        stream.write("a.jpg,0,mine\n")
    assert "has been edited" in refusal(train.discover, *home, out=first.folder)


@pytest.mark.parametrize("how", ["link", "copy"])
def test_the_loop_through_exported_folders(how, train, home, tmp_path):
    first = train.discover(*home, "--export", tmp_path / "one", "--export-as", how)
    new = first.results["names"][3]
    (tmp_path / "one" / new).rename(tmp_path / "one/mine")
    (tmp_path / "one/(junk)").mkdir()
    for source, target in (("class0", "class1"), ("class2", "(junk)")):
        (tmp_path / "one" / source / "6.png").rename(tmp_path / "one" / target / "moved.png")
    for outlier in (tmp_path / "one").glob("(outliers)/*"):
        outlier.rename(tmp_path / "one/(junk)" / outlier.name)
    corrected = exported(tmp_path / "one")

    second = train.discover(
        tmp_path / "one", home[1], "--export", tmp_path / "two", "--export-as", how, "--previous", first.folder
    )
    assert exported(tmp_path / "two") == corrected and len(dict(corrected)) == len(corrected) == 52
    rows = {row["path"]: row for row in second.predictions}
    assert len(rows) == 40 and rows[str(home[1] / "class0/6.png")]["name"] == "class1"
    before, after = ({row["path"] for row in run.predictions if row["outlier"] == "true"} for run in (first, second))
    assert after == before | {str(home[1] / "class2/6.png")}
    assert second.results["names"][3] == "mine" and second.results["since"]["renamed"] == [[new, "mine"]]


@both_scripts
def test_a_label_wins_in_training_too(script, train, home, tmp_path):
    (home[0] / "class0/link.png").symlink_to(home[1] / "class4/0.png")
    data_flags = "--labelled", home[0], "--unlabelled", home[1]
    finished = train(script, "--export", tmp_path / "classes", "--recipe", "paper", data=data_flags, small=True)
    assert names_of(finished)[str(home[1] / "class4/0.png")] == "class0"
    assert len(exported(tmp_path / "classes")) == 52


@pytest.mark.parametrize("inside", [0, 1])
def test_an_earlier_export_is_no_class_and_doubles_nothing(inside, train, home, capsys):
    first = train.discover(*home, "--export", home[inside] / "classes", "--export-as", "copy")
    assert train.discover(*home).predictions == first.predictions
    assert "passed over the export" in capsys.readouterr().err


@pytest.mark.parametrize("as_csv", [False, True])
def test_a_photo_with_two_labels_is_listed_and_unlabelled(as_csv, train, home, tmp_path):
    labelled, photo = home[0], home[0] / "class0/0.png"
    if as_csv:
        labelled = tmp_path / "labels.csv"
        labelled.write_text("".join(f"{path},{path.parent.name}\n" for path in home[0].rglob("*.png")) + f"{photo},class1\n")
    else:
        shutil.copy(photo, home[0] / "class1/same.png")
    finished = train.discover(labelled, home[1])
    assert sorted(row["label"] for row in read_csv(finished.folder / "conflicts.csv")) == ["class0", "class1"]
    assert (finished.results["n_labelled"], len(finished.predictions), finished.predictions[-1]["name"]) == (11, 41, "class0")


def test_added_photos_leave_names_and_numbers_alone(cold, home, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    first = cold.discover(*home, out=tmp_path / "runs/discover-inbox-seed0")
    rng = np.random.default_rng(5)
    for i in range(8):
        paint(home[1] / f"class5/{i}.png", 5, rng)
    paint(home[1] / "class3/more.png", 3, rng)
    os.rename(home[1] / "class4/0.png", home[1] / "class4/renamed.png")
    capsys.readouterr()

    cold.discover(*home, "--previous", first.folder, out=first.folder)
    second = type(first)(tmp_path / "runs/discover-inbox-seed0-2")
    assert "encoding 9 of 61 photos" in capsys.readouterr().err
    assert groups(second) - groups(first) == {("class5", "5", second.results["names"][5])}
    since = second.results["since"]
    before, after = ({row["path"].replace("renamed", "0"): row["outlier"] for row in run.predictions} for run in (first, second))
    reflagged = sum(after[path] != flag for path, flag in before.items())  # the threshold moves with the added photos
    assert (since["added_photos"], since["moved_photos"], since["new"]) == (9, reflagged, [second.results["names"][5]])


def test_numbers_outlast_a_new_label_and_a_merge(train, home, tmp_path):
    first = train.discover(*home)
    shutil.copytree(home[1] / "class4", home[0] / "aaa")
    shutil.copytree(home[1] / "class3", home[0] / "class2/more")
    shutil.copytree(home[1] / "class2", home[0] / "class2/own")
    second = train.discover(*home, "--previous", first.folder)
    before, after = ({folder: int(number) for folder, number, _ in groups(run)} for run in (first, second))
    assert after == before | {"class3": 2}
    assert second.results["since"]["merged"] == [[first.results["names"][before["class3"]], "class2"]]

    predict.main([str(part) for part in (second.folder, home[1], "--out", tmp_path / "new.csv", "--device", "cpu")])
    assert Counter((row["cluster"], row["name"], row["known"]) for row in read_csv(tmp_path / "new.csv")) == Counter(
        (row["cluster"], row["name"], row["known"]) for row in second.predictions
    )


def test_bad_flags_name_their_cure(train, home, weights, tmp_path, capsys):
    assert "multiple of 14" in refusal(train.discover, *home, "--encoders", f"{weights / 'dinov2'}@30")
    assert "cannot read names" in refusal(train.discover, *home, "--retriever", weights / "resnet")
    with pytest.raises(SystemExit):
        train.discover(*home, "--previous", tmp_path)
    assert "is not a finished run" in capsys.readouterr().err


def test_an_export_keeps_outliers_out_of_the_classes_and_takes_names_that_windows_allows(train, home, tmp_path):
    Image.new("RGB", (40, 40), (5, 5, 5)).save(home[1] / "night.png")
    (home[0] / "class0").rename(home[0] / 'a<b>:"c"|d?*')
    (home[0] / "class1").rename(home[0] / "aux")
    first = train.discover(*home, "--export", tmp_path / "one")
    flagged = [row for row in first.predictions if row["outlier"] == "true"]
    assert (tmp_path / "one/(outliers)/night.png").exists() and len(list(tmp_path.glob("one/(outliers)/*"))) == len(flagged)
    assert {"a_b___c__d__", "_aux"} < {folder.name for folder in (tmp_path / "one").iterdir()}
    again = train.discover(tmp_path / "one", home[1]).results
    assert again["n_labelled"] == 53 - len(flagged) and set(again["names"]) == set(first.results["names"])

    guess = next(row for row in flagged if row["path"].endswith("night.png"))
    rows = [row | {"name": "night"} if row is guess else row for row in first.predictions]
    files.write_csv(first.folder / "predictions.csv", list(guess), (row.values() for row in rows))
    train.discover(*home, "--export", tmp_path / "two", out=first.folder)
    assert (tmp_path / "two/night/night.png").exists()


def test_a_round_takes_the_previous_one_s_flags_unless_it_is_given_others(cold, home, tmp_path, capsys):
    first = cold.discover(*home, "--seed", 4, "--num-classes", 5)
    again = parsed("discover", ["--previous", str(first.folder)])
    assert (again.labelled, again.unlabelled) == tuple(map(str, home)) and again.cache_dir == str(tmp_path / "cache")
    assert (again.seed, again.device, again.num_classes, again.out) == (4, "cpu", "auto", str(tmp_path / "discover-inbox-seed4"))
    assert (again.encoders, again.vocabulary) == (first.results["settings"]["encoders"], str(cold.weights / "tags.csv"))
    other = parsed("discover", ["--previous", str(first.folder), "--seed", "0", "--encoders", "best"])
    assert (other.seed, other.encoders) == (0, "best")
    assert parsed("vlc", ["--previous", str(first.folder)]).retriever == "backbone"
    with pytest.raises(SystemExit):
        parsed("discover", ["--previous", str(first.folder), "--labelled", "labels-never0saved.csv"])
    assert "press Save" in capsys.readouterr().err


def test_edited_tags_change_nothing(cold, home, capsys):
    first = cold.discover(*home)
    for file in home[1].rglob("*.png"):
        tags = PngImagePlugin.PngInfo()
        tags.add_text("Comment", "holiday")
        Image.open(file).save(file, pnginfo=tags)
    capsys.readouterr()
    second = cold.discover(*home, "--previous", first.folder)
    assert "encoding" not in capsys.readouterr().err and names_of(second) == names_of(first) and groups(second) == groups(first)
    assert (second.results["since"]["added_photos"], second.results["since"]["moved_photos"]) == (0, 0)
    assert cold.discover(*home).predictions == first.predictions


def test_the_clusters_are_written_before_they_are_named(train, home, tmp_path):
    with mock.patch("ssr2_vlc.photos.sorting._vocabulary", side_effect=UserError("no names")):
        refusal(train.discover, *home, out=tmp_path / "run")
    draft = read_csv(tmp_path / "run/predictions.csv")
    assert {row["name"] for row in draft} == {"class0", "class1", "class2", "cluster 3", "cluster 4"}
    named = train.discover(*home, out=tmp_path / "run").predictions
    assert [row["cluster"] for row in named] == [row["cluster"] for row in draft] and "cluster" not in named[-1]["name"]


def test_a_subject_at_one_end_of_a_wide_photo_is_seen(train, home, weights):
    rng = np.random.default_rng(0)
    for file in sorted([*home[0].rglob("*.png"), *home[1].rglob("*.png")]):
        canvas = Image.fromarray(rng.integers(96, 160, (20, 24, 3), dtype=np.uint8)).resize((144, 40), Image.Resampling.NEAREST)
        canvas.paste(Image.open(file))
        canvas.save(file)
    finished = train.discover(*home, "--encoders", f"{weights / 'dinov2'}@28", "--retriever", "", "--vocabulary", "")
    assert finished.results["k"] == len(groups(finished)) == 5


@pytest.mark.parametrize("filler", ["0", "unknown"])
def test_a_table_that_labels_every_photo_is_refused_with_the_cause(filler, train, home, tmp_path):
    rows = [(path, path.parent.name if path.stem < "2" else filler) for path in home[1].rglob("*.png")]
    files.write_csv(tmp_path / "all.csv", ("path", "label"), rows)
    told = refusal(train.discover, tmp_path / "all.csv", home[1])
    assert "nothing is left to sort" in told and f"30 of them as '{filler}'" in told


def test_a_run_counts_each_photo_once_and_names_its_known_classes(train, home, tmp_path, capsys):
    rows = [(home[1] / f"class{c}/{i}.png", f"class{c}") for c in range(2) for i in range(2 + c)]
    files.write_csv(tmp_path / "some.csv", ("path", "label"), rows)
    finished = train.discover(tmp_path / "some.csv", home[1])
    told = capsys.readouterr().err
    assert "5 labelled and 35 unlabelled images" in told and "2 known classes: class0 (2), class1 (3)" in told
    assert len(finished.predictions) == 40

    shutil.copytree(home[0], tmp_path / "deeper/birds")
    train.discover(tmp_path / "deeper", home[1])
    assert "1 known class: birds (12)" in capsys.readouterr().err


def test_a_label_that_fits_badly_stays_and_is_the_first_to_label_next(train, home):
    wrong = shutil.move(home[1] / "class4/0.png", home[0] / "class0/wrong.png")
    finished = train.discover(*home)
    assert read_csv(finished.folder / "label_next.csv")[0] == {"path": str(wrong), "label": "", "guess": "class0"}
    assert finished.results["k"] == len(groups(finished)) == len(set(names_of(finished).values())) == 5


def test_labels_that_do_not_predict_each_other_get_a_line_and_a_low_confidence(train, home, capsys):
    rng = np.random.default_rng(0)
    for name, colour, i in itertools.product("abcd", range(3), range(2)):
        paint(home[0].with_name("by chance") / name / f"{colour}-{i}.png", colour, rng)
    finished = train.discover(home[0].with_name("by chance"), home[1])
    assert "can hardly tell the known classes apart" in capsys.readouterr().out
    assert "can hardly tell" in (finished.folder / "report.html").read_text(encoding="utf-8")
    assert np.mean([float(row["confidence"]) for row in finished.predictions]) < 0.4


def test_a_used_export_folder_is_refused_before_the_work(train, home, tmp_path):
    first = train.discover(*home, "--export", tmp_path / "classes")
    told = refusal(train.discover, *home, "--previous", first.folder, "--export", tmp_path / "classes", out=tmp_path / "second")
    assert "give a new folder" in told and not (tmp_path / "second/config.json").exists()


@both_scripts
@pytest.mark.parametrize("recipe", ["paper", "adaptive"])
def test_an_export_that_labels_every_photo_can_be_trained_on(script, recipe, train, home):
    shutil.copytree(home[1], home[0], dirs_exist_ok=True)
    (home[0] / MARKER).touch()
    finished = train(script, "--recipe", recipe, data=["--labelled", home[0], "--unlabelled", home[1]], small=True)
    assert finished.results["n_unlabelled"] == 0 and len(finished.predictions) == 40
    assert all(name == Path(path).parent.name for path, name in names_of(finished).items())
