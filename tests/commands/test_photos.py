"""A person's own folders, from training to the report, the export and predict.py."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import both_scripts, command, paint, paint_classes, read_csv, refusal, succeed

import predict
from ssr2_vlc import files
from ssr2_vlc.photos.collection import collect
from ssr2_vlc.run import writing

NAMES = ["=1+1", "<b>x", "crème, brûlée"]


def own(root):
    return ["--labelled", root / "sorted", "--unlabelled", root / "inbox"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """Known classes of 1, 4 and 12 photos, and an inbox that has two new classes too."""
    root, rng = tmp_path_factory.mktemp("home"), np.random.default_rng(0)
    for c, (name, count) in enumerate(zip(NAMES, [1, 4, 12], strict=True)):
        for i in range(count):
            paint(root / "sorted" / name / f"2024/{i}.JPG", c, rng, spots=1)
    for c in range(5):
        for i, suffix in enumerate([".png", ".webp", ".JPG", ".tiff", ".bmp"]):
            paint(root / f"inbox/été {c}, <i>/IMG {i % 2}{suffix}", c, rng, spots=1)
    for name in ["inbox/.DS_Store", "inbox/._IMG.JPG", "sorted/.DS_Store", "inbox/notes.txt", "inbox/broken.jpg"]:
        (root / name).write_text("junk")
    (root / "inbox/gone.jpg").symlink_to(root / "nowhere")
    (root / "words.txt").write_text("../../escape\n@home\n")
    return root


@pytest.fixture(scope="module", params=["ssr2", "vlc"])
def sorted_home(request, home, shared_trainer):
    flags = "--vocabulary", home / "words.txt", "--export", home / f"export-{request.param}"
    return shared_trainer(request.param, *flags, data=own(home), small=True)


def test_discovery_in_untidy_folders(sorted_home):
    result, rows = sorted_home.results, sorted_home.predictions
    assert (result["k"], result["all"], result["baseline"]["all"], result["n_labelled"], len(rows)) == (5, None, None, 17, 25)
    groups = {(Path(row["path"]).parent.name, row["name"], row["known"]) for row in rows}
    assert len(groups) == len({name for _, name, _ in groups}) == 5
    assert {name for _, name, known in groups if known == "true"} == {"'=1+1", *NAMES[1:]}
    assert all(name.startswith(("../../escape", "'@home")) for _, name, known in groups if known == "false")
    skipped = {Path(row["path"]).name: row["reason"] for row in read_csv(sorted_home.folder / "skipped.csv")}
    assert skipped == {"broken.jpg": "unreadable (not an image); replace it", "gone.jpg": "no such file"}


def test_the_export_stays_in_its_folder_and_can_be_given_back(sorted_home, home, tmp_path):
    export = home / f"export-{sorted_home.results['settings']['method']}"
    links = list(export.glob("*/*"))
    assert len(links) == 17 + 25 and all(link.is_symlink() and link.exists() for link in links)
    assert not list(home.parent.glob("escape*"))
    split = collect(export, home / "inbox")[0]
    assert len(split.old_classes) == 5 and set(NAMES) < set(split.old_classes)
    assert (split.labels >= 0).sum() == 42 - sorted_home.results["n_outliers"]


def test_an_export_never_overwrites(train, home, tmp_path):
    before = {file: file.read_bytes() for file in home.glob("[si]*/**/*") if file.is_file()}
    out = train("ssr2", data=own(home), small=True).folder
    flags = "--export", tmp_path / "copies", "--export-as", "copy"
    train("ssr2", *flags, data=own(home), out=out, small=True)
    corrected = next((tmp_path / "copies").glob("*/*"))
    assert not corrected.is_symlink() and corrected.read_bytes() in before.values()
    corrected.unlink()
    train("ssr2", *flags, data=own(home), out=out, small=True)
    assert not corrected.exists()
    assert "not empty" in refusal(train, "ssr2", "--export", home / "sorted", data=own(home))
    assert before == {file: file.read_bytes() for file in home.glob("[si]*/**/*") if file.is_file()}


def layout(folder):
    return {(file.parent.name, file.read_bytes()) for file in folder.glob("*/*")}


def test_an_export_after_a_spreadsheet_has_saved_the_predictions(train, home, tmp_path):
    finished = train("ssr2", "--export", tmp_path / "before", data=own(home), small=True)
    with open(finished.folder / "predictions.csv", "w", encoding="utf-8-sig", newline="") as stream:
        writer = csv.DictWriter(stream, list(finished.predictions[0]), delimiter=";")
        writer.writeheader()
        writer.writerows(row | {"known": row["known"].upper()} for row in reversed(finished.predictions))
    for name in ("before", "after"):
        train("ssr2", "--export", tmp_path / name, data=own(home), out=finished.folder, small=True)
    assert layout(tmp_path / "after") == layout(tmp_path / "before") and len(layout(tmp_path / "after")) == 17 + 25


def test_an_export_that_exists_needs_none_of_its_originals(train, home, tmp_path):
    finished = train("ssr2", data=own(home), small=True)
    added = shutil.copy(finished.predictions[0]["path"], tmp_path / "added by hand.jpg")
    with open(finished.folder / "predictions.csv", "a", encoding="utf-8", newline="") as stream:
        csv.DictWriter(stream, list(finished.predictions[0])).writerow({"path": added, "name": "extra"})
    flags = "ssr2", "--export-as", "copy", "--export"
    train(*flags, tmp_path / "classes", data=own(home), out=finished.folder, small=True)
    before = layout(tmp_path / "classes")
    assert ("extra", added.read_bytes()) in before

    added.unlink()
    train(*flags, tmp_path / "classes", data=own(home), out=finished.folder, small=True)
    assert layout(tmp_path / "classes") == before
    assert "does not exist" in refusal(train, *flags, tmp_path / "again", data=own(home), out=finished.folder, small=True)


def test_copies_replace_an_export_s_links_and_keep_its_corrections(train, home, tmp_path):
    export = tmp_path / "classes"
    out = train("ssr2", "--export", export, data=own(home), small=True).folder
    next(export.glob("*/")).rename(export / "corrected")
    before = layout(export)
    train("ssr2", "--export", export, "--export-as", "copy", data=own(home), out=out, small=True)
    assert layout(export) == before and not any(file.is_symlink() for file in export.glob("*/*"))


def test_an_export_that_cannot_work_says_why(train, home, tmp_path, monkeypatch):
    def denied(*arguments):
        raise OSError(1314, "A required privilege is not held by the client")

    out = tmp_path / "runs/mine"
    for export in (out, out.parent):
        assert "the run's own folder" in refusal(train, "ssr2", "--export", export, data=own(home), out=out, small=True)
    assert not out.parent.exists()
    monkeypatch.setattr(Path, "symlink_to", denied)
    assert "--export-as copy" in refusal(train, "ssr2", "--export", out / "classes", data=own(home), out=out, small=True)
    train("ssr2", "--export", out / "classes", "--export-as", "copy", data=own(home), out=out, small=True)
    assert len(layout(out / "classes")) == 17 + 25


def test_predict_overwrites_only_its_own_earlier_output(train, tmp_path):
    known, labels, notes = paint_classes(tmp_path / "sorted", 2, 2), tmp_path / "labels.csv", tmp_path / "notes.csv"
    paint_classes(tmp_path / "inbox", 2, 2, seed=1)
    files.write_csv(labels, writing.COLUMNS, [(file, 0, file.parent.name, "true", 1) for file in known])
    notes.write_text("mine")
    folder = train("vlc", data=["--labelled", labels, "--unlabelled", tmp_path / "inbox"], small=True).folder
    (tmp_path / "link.csv").symlink_to(labels)
    flags = [str(folder), str(tmp_path / "inbox"), "--cache-dir", str(tmp_path / "cache"), "--out"]
    for file in (labels, tmp_path / "link.csv", notes, folder / "predictions.csv"):
        before = file.read_bytes()
        assert "would be overwritten" in refusal(predict.main, [*flags, str(file)]) and file.read_bytes() == before
    for _ in range(2):
        predict.main([*flags, str(tmp_path / "new.csv")])
    assert len(read_csv(tmp_path / "new.csv")) == 4


def test_both_scripts_tell_of_a_finished_run_s_damaged_checkpoint(train, tmp_path):
    folder = train("ssr2").folder
    (folder / "checkpoint.safetensors").write_bytes(b"damaged")
    told = refusal(predict.main, [str(folder), str(train.colours), "--out", str(tmp_path / "new.csv")])
    assert told == refusal(train, "ssr2", out=folder) and "is damaged: restore it, or train again with another --out" in told


def test_an_empty_number_of_classes_is_refused(train, home, capsys):
    with pytest.raises(SystemExit):
        train("ssr2", "--num-classes", "", data=own(home))
    assert "--num-classes takes a whole number or auto" in capsys.readouterr().err


def test_predict_in_a_new_process_from_a_moved_folder(sorted_home, home, tmp_path):
    moved = shutil.copytree(sorted_home.folder, tmp_path / "moved")
    flags = [moved, home / "inbox", "--out", tmp_path / "again.csv", "--cache-dir", tmp_path / "empty", "--device", "cpu"]
    succeed(command("predict", flags))
    for again, row in zip(read_csv(tmp_path / "again.csv"), sorted_home.predictions, strict=True):
        assert again | {"confidence": float(again["confidence"])} == row | {
            "confidence": pytest.approx(float(row["confidence"]), abs=1e-3)
        }


@both_scripts
def test_predict_one_image_with_the_paper_recipe(script, train, weights, tmp_path):
    finished, out = train(script), tmp_path / "one.csv"
    row = finished.predictions[7]
    flags = [str(finished.folder), row["path"], "--out", str(out), "--cache-dir", str(tmp_path / "empty"), "--device", "cpu"]
    predict.main(flags)
    assert [(x["path"], x["name"]) for x in read_csv(out)] == [(row["path"], row["name"])]
    assert "not what this run was trained with" in refusal(predict.main, [*flags, "--image-encoder", str(weights / "dino")])
    assert "not a finished run" in refusal(predict.main, [str(tmp_path), *flags[1:]])


@both_scripts
@pytest.mark.parametrize(("classes", "each", "loose"), [(3, 4, 4), (1, 1, 1), (2, 1, 3)])
def test_tiny_pools_with_no_new_class(script, classes, each, loose, train, tmp_path):
    paint_classes(tmp_path / "sorted", classes, each)
    paint_classes(tmp_path / "inbox", classes, loose, seed=1)
    finished = train(script, data=own(tmp_path), small=True)
    assert finished.results["k"] == classes and all(f"/{row['name']}/" in row["path"] for row in finished.predictions)


def test_a_csv_gives_the_folder_s_split(home, tmp_path):
    folder = collect(home / "sorted", home / "inbox")[0]
    rows = [(path, folder.old_classes[label]) for path, label in zip(folder.paths, folder.labels, strict=True) if label >= 0]
    files.write_csv(tmp_path / "labels.csv", ("path", "label"), reversed(rows))
    listed = collect(tmp_path / "labels.csv", home / "inbox")[0]
    assert (listed.paths, listed.labels.tolist(), listed.old_classes) == (
        folder.paths,
        folder.labels.tolist(),
        folder.old_classes,
    )


@pytest.mark.parametrize("browser", ["chromium"], indirect=True)  # playwright cannot turn an ordinary Firefox's scripts off
@pytest.mark.slow
def test_the_report_reads_without_its_script(sorted_home, browser):
    page = browser.new_context(java_script_enabled=False).new_page()
    page.goto((sorted_home.folder / "report.html").as_uri())
    assert [card.get_attribute("class") for card in page.locator("article[class]").all()] == ["new"] * 2 + ["known"] * 3
    assert set(NAMES) < set(page.locator("h3").all_inner_texts()) and "broken.jpg" in page.inner_text("body")
    assert page.locator('article[class] img[src^="data:image/jpeg"]').count() >= 20 and page.locator(".map circle").count() == 25
    assert page.locator("polyline").count() and not page.locator("button:visible").count()
    assert "http" not in page.content().replace("http-equiv", "")
