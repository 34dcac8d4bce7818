"""Correcting a run in its report, in a real browser."""

import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import Finished, paint_classes, read_csv, unit

import discover
from ssr2_vlc.data import Split
from ssr2_vlc.discovery import Answers
from ssr2_vlc.outputs import report

SCRIPT, BOLD = "</script>", "<b>x"


class Page:
    def __init__(self, browser, finished):
        self.page = browser.new_context().new_page()
        self.page.set_default_timeout(10_000)
        self.errors = []
        self.page.on("pageerror", lambda error: self.errors.append(error))
        self.page.on("console", lambda message: message.type == "error" and self.errors.append(message.text))
        self.page.goto((finished.folder / "report.html").as_uri())

    def GPU(self, photo):
        return self.page.locator("article:not(#suggested)", has=self.page.locator(f'figure[title$="/inbox/{photo}"]'))

    def photo(self, photo):
        return self.GPU(photo).locator(f'figure[title$="/inbox/{photo}"]')

    def press(self, photo, label, answer=None):
        self.GPU(photo).get_by_role("button", name=label).click()
        if answer:
            self.answer(answer)

    def answer(self, name):
        self.page.keyboard.type(name)
        self.page.keyboard.press("Enter")

    def save(self, file):
        with self.page.expect_download() as download:
            self.page.click("#save")
        download.value.save_as(file)
        return file


@pytest.fixture
def first(train, tmp_path):
    paint_classes(tmp_path / "sorted", 2, 4)
    (tmp_path / "sorted/class1").rename(tmp_path / f"sorted/{BOLD}")
    paint_classes(tmp_path / "inbox", 6, 8, seed=1)
    shutil.copy(tmp_path / "inbox/class0/0.png", tmp_path / 'inbox/class0/=é #, "copy".png')
    return train.discover(tmp_path / "sorted", tmp_path / "inbox")


def test_every_kind_of_correction_is_honoured(first, browser, tmp_path, monkeypatch):
    names = {Path(row["path"]).parent.name: row["name"] for row in first.predictions}
    report = Page(browser, first)
    page = report.page
    assert report.photo("class0/0.png").locator(".frames").inner_text() == "×2"

    report.photo("class0/0.png").click()
    page.click("#move")
    report.answer(BOLD)
    report.photo("class0/1.png").click()
    page.click("#mark")
    report.press("class2/0.png", "Rename", SCRIPT)
    report.press("class3/0.png", "Merge", "=both")
    report.press("class4/0.png", "Merge", "=Both")
    report.press("class5/0.png", "Accept")
    for photo in ("class5/1.png", "class5/2.png"):
        report.photo(photo).click()
    report.press("class5/0.png", "Split", "half")
    report.press("class1/0.png", "Rename", "a mistake")
    page.click("#undo")

    page.reload()
    assert page.inner_text("#status") == "7 corrections" and report.GPU("class0/1.png").get_attribute("id") == "junk"
    assert set(page.locator("article:not([hidden]) h3").all_text_contents()) == {
        "class0",
        BOLD,
        SCRIPT,
        "=both",
        names["class5"],
        "half",
        "Junk",
    }
    assert not report.errors and not page.locator("article b").count()

    # The command that the page shows, on the file that it saves
    report.save(tmp_path / "labels.csv")
    monkeypatch.chdir(tmp_path)
    command = shlex.split(page.inner_text("#command code"))
    assert command[:2] == ["python", "discover.py"]
    discover.main([*command[2:], "--device", "cpu", "--cache-dir", str(tmp_path / "cache")])
    second = Finished(Path(command[command.index("--out") + 1]))

    expected = {
        "class0": "class0",
        "class1": BOLD,
        "class2": SCRIPT,
        "class3": "'=both",
        "class4": "'=both",
        "class5": names["class5"],
    }
    apart = {"class0/0.png": BOLD, 'class0/=é #, "copy".png': BOLD, "class5/1.png": "half", "class5/2.png": "half"}
    rows = {str(Path(row["path"]).relative_to(tmp_path / "inbox")): row for row in second.predictions}
    assert len(rows) == 49 and rows.pop("class0/1.png")["outlier"] == "true"
    assert {path: row["name"] for path, row in rows.items()} == {path: expected[path[:6]] for path in rows} | apart

    # The next report tells what changed, and saves the same labels again.
    again = Page(browser, second)
    assert (
        f"{names['class2']} is now called {SCRIPT}" in again.page.inner_text("body") and "half split from" in again.page.content()
    )
    saved = [{(row["label"], next(iter(row.values()))) for row in read_csv(file)} for file in (again.save("2.csv"), "labels.csv")]
    assert saved[0] == saved[1] and not again.errors


def test_by_keyboard_alone(first, browser):
    report = Page(browser, first)
    page, keys = report.page, report.page.keyboard
    while not page.evaluate("document.activeElement.matches('figure')"):
        keys.press("Tab")
    for key in ("Space", "ArrowRight", "ArrowRight", "Shift+Space"):
        keys.press(key)
    assert page.inner_text("#status") == "3 selected"
    keys.press("m")
    report.answer("mine")
    assert page.locator("article", has=page.locator("h3", has_text="mine")).locator("figure").count() == 3

    keys.press("Enter")
    page.wait_for_function("document.querySelector('#large img').naturalWidth === 48")
    assert page.get_attribute("#large img", "src").startswith("file://")
    for key in ("Escape", "Space", "j"):
        keys.press(key)
    assert page.inner_text("#status") == "2 corrections"
    for key in ("z", "Control+z"):
        keys.press(key)
    assert page.inner_text("#status") == "0 corrections" and "mine" not in page.inner_text("body") and not report.errors


def test_every_photo_can_be_seen_from_its_file(train, browser, tmp_path, monkeypatch):
    monkeypatch.setattr("ssr2_vlc.outputs.report.THUMBNAILS", 8)
    paint_classes(tmp_path / "sorted", 2, 4)
    paint_classes(tmp_path / "inbox/100% #1?", 3, 30, seed=1)
    page = Page(browser, train.discover(tmp_path / "sorted", tmp_path / "inbox")).page
    while (more := page.get_by_role("button", name="Show all")).count():
        more.first.click()
    photos = page.locator("article:not(#suggested) figure")
    in_bursts = [int(count[1:]) for count in photos.locator(".frames").all_inner_texts()]
    assert photos.count() - len(in_bursts) + sum(in_bursts) == 98
    page.evaluate("Promise.all([...document.querySelectorAll('figure img')].map(i => (i.loading = 'eager', i.decode())))")


def test_the_report_s_size_is_bounded(monkeypatch):
    monkeypatch.setattr(report, "POINTS", 50)
    n, k = 100_000, 400
    split = Split([np.zeros((8, 8), np.uint8)] * n, ["x.jpg"] * n, np.full(n, -1), [])
    result = {"k": k, "n_old": 0, "names": ["x"] * k, "all": None, "n_unlabelled": n, "n_labelled": 0, "settings": {}}
    page = report.render(
        split, Answers.plain(torch.arange(n) % k, torch.rand(n)), unit(n, 8).float(), [[]] * k, result, [], [], report.Review()
    )
    assert page.count("<img") == report.THUMBNAILS and page.count("<circle") == 50 and page.count("<article") == k
