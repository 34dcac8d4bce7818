"""Correcting a run in its report, in a real browser, and running the next round."""

import csv
import io
import json
import os
import random
import shlex
import shutil
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, Finished, Trainer, paint, paint_classes, unit
from PIL import Image

import discover
from ssr2_vlc.data import Split
from ssr2_vlc.discovery.fitting import Answers
from ssr2_vlc.discovery.outliers import Neighbourhood
from ssr2_vlc.inputs.images import content_hash
from ssr2_vlc.photos.collection import NAMES
from ssr2_vlc.run import report

pytestmark = pytest.mark.slow
SCRIPT, BOLD = "</script>", "<b>x"
# Presses Save, and gives the file that the browser would download.
SAVE = """async () => {
  const [click, address] = [HTMLAnchorElement.prototype.click, URL.createObjectURL];
  let name, blob;
  URL.createObjectURL = (given) => ((blob = given), "");
  HTMLAnchorElement.prototype.click = function () { name = this.download; };
  document.getElementById("save").click();
  [HTMLAnchorElement.prototype.click, URL.createObjectURL] = [click, address];
  return [name, await blob.text()];
}"""
CLASSES = """[...document.querySelectorAll("article:not(#suggested):not([hidden])")].map((card) => [
  { junk: "(junk)", "outlier-card": "(outliers)" }[card.id] ?? card.querySelector("h3").textContent,
  [...card.querySelectorAll("figure")].map((figure) => figure.title),
])"""
ACTIONS = ["move", "new", "junk", "confirm", "off", "accept", "rename", "merge", "undo", "redo", "reload", "tab", "meanwhile"]
NO_CLASS = ("(junk)", "(outliers)")
NO_LABEL = ("(outliers)", "(unlabelled)")


class Tabs:
    """Lends a browser's tabs, since opening one takes longer than most tests do."""

    def __init__(self, context):
        self.context, self.free, self.errors = context, [], {}
        context.set_default_timeout(20_000)

    def lend(self):
        """A tab, and the list to which its script's errors go."""
        if not self.free:
            new = self.context.new_page()
            new.add_init_script("delete Map.groupBy; delete Object.groupBy")  # as in Safari before 17.4
            new.add_init_script(
                "addEventListener('beforeunload', (event) => event.isTrusted && event.stopImmediatePropagation())"
            )
            new.on("pageerror", lambda error: self.errors.get(new, []).append(error))
            self.free.append(new)
        tab = self.free.pop()
        tab.bring_to_front()  # or the browser would hardly draw it
        self.errors[tab] = []
        return tab, self.errors[tab]

    def take_back(self):
        for tab in self.errors:
            tab.evaluate("localStorage.clear()")
            tab.goto("about:blank")
        self.free += self.errors
        self.errors = {}


class Page:
    def __init__(self, tabs, finished):
        self.page, self.errors = tabs.lend()
        self.page.goto((finished.folder / "report.html").as_uri())

    def show_all(self):
        """Until no class has more to show."""
        self.page.evaluate("""() => {
          const buttons = () => [...document.querySelectorAll("article:not([hidden]) button")];
          const more = () => buttons().find((button) => button.textContent === "Show all");
          while (more()) more().click();
        }""")

    def card(self, photo):
        return self.page.locator("article:not(#suggested):not([hidden])", has=self.page.locator(f'figure[title$="/{photo}"]'))

    def photo(self, photo):
        return self.card(photo).locator(f'figure[title$="/{photo}"]')

    def name_of(self, photo):
        return self.card(photo).locator("h3").text_content()

    def on(self, photos, key, answer=None):
        for photo in photos.split():
            self.photo(photo).dispatch_event("click")
        self.page.keyboard.press(key)
        if answer:
            self.answer(answer)

    def press(self, photo, label, answer=None):
        self.card(photo).locator("button", has_text=label).dispatch_event("click")
        if answer:
            self.answer(answer)

    def answer(self, name):
        self.page.fill("#ask input", name)
        self.page.keyboard.press("Enter")

    def status(self):
        return self.page.inner_text("#status")

    def saved(self):
        """The rows of path and label."""
        rows = list(csv.reader(io.StringIO(self.page.evaluate(SAVE)[1])))[1:]
        return sorted((path, label.removeprefix("'")) for path, label in rows)

    def said(self):
        """The labels of the inbox's photos, by their class folder and name."""
        return {path.split("/inbox/")[1]: label for path, label in self.saved() if "/inbox/" in path}

    def classes(self):
        """Each place's name, with its photos' paths."""
        self.show_all()
        return {name: paths for name, paths in self.page.evaluate(CLASSES) if paths}

    def focused(self):
        """A photo's path, or else the element's text."""
        return self.page.evaluate("document.activeElement.title || document.activeElement.textContent")

    def export(self):
        """The next round with the --export that the page suggests, and each exported photo's class by its content."""
        flags = self.page.text_content("#export").split()
        finished = self.next_round(*flags)
        names = json.loads(Path(flags[1], NAMES).read_text())
        photos = [(content_hash(str(file)), names[file.parent.name]) for file in Path(flags[1]).glob("*/*")]
        assert len(photos) == len(dict(photos))
        return finished, dict(photos)

    def next_round(self, *more):
        """Save among the downloads, and give the command that the page shows."""
        name, text = self.page.evaluate(SAVE)
        (Path.home() / "Downloads" / name).write_text(text, encoding="utf-8-sig", newline="")
        python, script, *flags = shlex.split(self.page.text_content("#command code"))
        assert (python, Path(script)) == (sys.executable, ROOT.resolve() / "discover.py")
        runs = Path(flags[1]).parent
        before = set(runs.glob("*/results.json"))
        discover.main([*flags, *more])
        (new,) = set(runs.glob("*/results.json")) - before
        return Finished(new.parent)


@pytest.fixture(scope="module", autouse=True)
def few_outliers():
    """These classes are so narrow that chance would make outliers and bursts of a few of their photos."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ssr2_vlc.discovery.outliers.BURST_WIDTHS", ())
        patch.setattr(Neighbourhood, "_are_outliers", lambda self, unit, isolation: isolation > 5 * self.limits[0])
        yield


@pytest.fixture(scope="module")
def all_tabs(browser):
    with browser.new_context() as opened:
        yield Tabs(opened)


@pytest.fixture
def tabs(all_tabs):
    yield all_tabs
    all_tabs.take_back()


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    """A home with a folder of downloads, and a working folder that holds nothing."""
    (tmp_path / "home/Downloads").mkdir(parents=True)
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path / "elsewhere")


def first_round(train, folder):
    """Two known classes, and an inbox of six with a copy and an outlier."""
    paint_classes(folder / "sorted", 2, 4)
    (folder / "sorted/class1").rename(folder / f"sorted/{BOLD}")
    paint_classes(folder / "inbox", 6, 8, seed=1)
    shutil.copy(folder / "inbox/class0/0.png", folder / 'inbox/class0/=é #, "copy".png')
    Image.new("RGB", (40, 40), (5, 5, 5)).save(folder / "inbox/night.png")
    return train.discover(folder / "sorted", folder / "inbox", "--seed", 3)


@pytest.fixture
def first(train, tmp_path):
    return first_round(train, tmp_path)


@pytest.fixture(scope="module")
def unchanged(weights, colours, tmp_path_factory):
    """The same, for the tests that leave its files alone."""
    folder = tmp_path_factory.mktemp("review")
    return first_round(Trainer(weights, colours, folder), folder)


@pytest.fixture
def shown(tabs, unchanged):
    page = Page(tabs, unchanged)
    page.show_all()
    yield page
    assert not page.errors


def whole(folder):
    return [f"{folder}/{i}.png" for i in range(8)]


def test_every_kind_of_correction_is_honoured_in_three_rounds(first, tabs, tmp_path):
    page = Page(tabs, first)
    page.show_all()
    guess = {c: page.name_of(f"inbox/class{c}/0.png") for c in range(6)}
    assert not page.page.locator(".frames").count()  # a copy is the same photo
    page.on("inbox/class0/0.png", "m", BOLD)
    page.on("inbox/class0/1.png", "j")
    page.press("class2/0.png", "Rename", SCRIPT)
    page.press("class3/0.png", "Rename", "=both")
    page.press("class4/0.png", "Merge", "=Both")
    page.press("class5/0.png", "Accept")
    for photo in ("class5/1.png", "class5/2.png"):
        page.photo(photo).click()
    page.press("class5/0.png", "Split", "half")
    page.press("inbox/class1/0.png", "Rename", "a mistake")
    page.page.click("#undo")

    page.page.reload()
    assert page.status() == "7 corrections, not saved" and page.card("inbox/class0/1.png").get_attribute("id") == "junk"
    assert not page.errors and not page.page.locator("article b").count()
    expected = dict.fromkeys(whole("class2"), SCRIPT) | dict.fromkeys(whole("class3") + whole("class4"), "=both")
    expected |= dict.fromkeys(whole("class5"), guess[5]) | {"class5/1.png": "half", "class5/2.png": "half"}
    expected |= {"class0/0.png": BOLD, "class0/1.png": "(junk)"}
    assert page.said() == expected

    second = page.next_round()
    rows = {str(Path(row["path"]).relative_to(tmp_path / "inbox")): row for row in second.predictions}
    assert len(rows) == 50 and rows.pop("class0/1.png")["outlier"] == "true"
    guessed = dict.fromkeys(whole("class0")[2:], "class0") | dict.fromkeys([*whole("class1"), 'class0/=é #, "copy".png'], BOLD)
    assert {path: row["name"].lstrip("'") for path, row in rows.items()}.items() >= (expected | guessed).items() - {
        ("class0/1.png", "(junk)")
    }
    assert second.results["local"] == first.results["local"] and second.results["seed"] == 3
    assert second.results["settings"]["encoders"] == first.results["settings"]["encoders"]

    # Each photo counts once, though it is both labelled and in the inbox, or has a copy.
    since = second.results["since"]
    assert [guess[4], "=both", 8] in since["moves"] or [guess[3], "=both", 8] in since["moves"]
    assert [guess[5], "half", 2] in since["moves"] and ["class0", BOLD, 1] in since["moves"] and since["added_photos"] == 0

    again = Page(tabs, second)
    assert f"{guess[2]} is now called {SCRIPT}" in again.page.inner_text("body") and "half split from" in again.page.content()
    assert again.saved() == page.saved() and not again.page.locator(".frames").count()
    again.on("inbox/class1/0.png", "c")
    assert Page(tabs, again.next_round()).said() == expected | {"class1/0.png": BOLD}


def test_the_browser_downloads_the_file_that_the_command_names(shown, downloads):
    assert shown.page.text_content("#command code").endswith(f"--labelled {shown.page.evaluate(SAVE)[0]}")
    announced, names = [], set()  # Chromium announces a download, and Firefox writes it under its name
    shown.page.on("download", lambda download: announced.append(download.suggested_filename))
    for photo in ("class2/0.png", "class2/1.png"):
        shown.on(photo, "c")
        shown.page.click("#save")
        name = shown.page.text_content("#command code").split("--labelled ")[1]
        for _ in range(400):
            if name in announced + os.listdir(downloads):
                names.add(name)
                break
            shown.page.wait_for_timeout(50)
    assert len(names) == 2


def test_a_move_labels_its_photo_alone_and_the_label_comes_off_again(shown):
    name = shown.name_of("class2/0.png")
    shown.on("class3/0.png", "m", name.upper())
    assert shown.said() == {"class3/0.png": name.upper()} and shown.name_of("class2/0.png") == name.upper()
    shown.on("class3/0.png", "m", "two   words")
    shown.on("class4/0.png", "m", "Two words")
    assert shown.said() == {"class3/0.png": "two words", "class4/0.png": "two words"}
    shown.on("class3/0.png class4/0.png sorted/class0/0.png", "u")
    assert not shown.said() and shown.name_of("class3/0.png") == shown.name_of("class3/1.png")
    assert [path.split("/sorted/")[1] for path, label in shown.saved() if label == "(unlabelled)"] == ["class0/0.png"]


def test_a_class_called_na_is_saved_as_a_class(shown):
    shown.on("class3/0.png", "m", "NA")
    assert shown.said() == {"class3/0.png": "NA"} and "'NA" in shown.page.evaluate(SAVE)[1]


def test_a_class_that_got_one_photo_is_held_by_anchors_that_stay_guesses(first, tabs):
    page = Page(tabs, first)
    page.show_all()
    name = page.name_of("class2/0.png")
    page.on("class3/0.png", "m", name)
    for _ in range(2):
        finished = page.next_round()
        rows = [row for row in finished.predictions if "/class2/" in row["path"]]
        assert {row["name"] for row in rows} == {name} and all(float(row["confidence"]) < 1 for row in rows)
        page = Page(tabs, finished)
        assert page.said() == {"class3/0.png": name} and finished.results["n_labelled"] == 9


def test_merge_needs_a_class_and_rename_a_free_name_and_split_parts_what_merge_joined(shown):
    other = shown.name_of("class3/0.png")
    for action, name, reason in [("Merge", other + "x", "No other class"), ("Rename", other.upper(), "use Merge")]:
        shown.press("class2/0.png", action, name)
        assert reason in shown.page.inner_text("#objection") and shown.status() == "0 corrections"
        shown.page.click("#ask button[formnovalidate]")

    shown.press("class2/0.png", "Merge", other)
    assert shown.said() == dict.fromkeys(whole("class2"), other)
    shown.press("class2/0.png", "Split")
    assert shown.status() == "8 selected" and shown.said() == dict.fromkeys(whole("class2"), other)
    shown.press("class2/0.png", "Split", "apart")
    assert shown.said() == dict.fromkeys(whole("class2"), "apart")


def test_split_shows_its_choice_and_leaves_out_what_was_sorted_by_hand(tabs, unchanged):
    page = Page(tabs, unchanged)
    before = page.saved()
    page.page.locator("#c0 button", has_text="Split").dispatch_event("click")
    chosen = [photo.get_attribute("title") for photo in page.page.locator("#c0 figure[aria-checked=true]").all()]
    assert page.status() == f"{len(chosen)} selected" and all("/inbox/" in path for path in chosen) and page.saved() == before


def test_two_tabs_keep_each_other_s_corrections(shown, tabs, unchanged):
    other = Page(tabs, unchanged)
    other.show_all()
    shown.on("class2/0.png", "m", "one")
    other.on("class3/0.png", "m", "two")
    for tab in (shown, other):
        tab.page.locator("#status", has_text="2 corrections").wait_for()
        assert tab.said() == {"class2/0.png": "one", "class3/0.png": "two"}


def test_corrections_outlast_a_renaming_that_gives_their_names_to_other_classes(first, tabs, train, tmp_path):
    page = Page(tabs, first)
    page.show_all()
    name = page.name_of("class2/0.png")
    page.on("class3/0.png", "m", name)
    page.press("class4/0.png", "Accept")
    before = page.said()

    (tmp_path / "names.txt").write_text(f"{name}\n")
    train.discover(tmp_path / "sorted", tmp_path / "inbox", "--seed", 3, "--vocabulary", tmp_path / "names.txt", out=first.folder)
    page.page.reload()
    page.show_all()
    assert page.said() == before and page.name_of("class2/0.png") == page.name_of("class3/0.png") == name
    assert page.page.locator("article:not([hidden]) h3").all_text_contents().count(name) == 1


def test_labels_follow_moved_photos_and_outlast_missing_ones_and_conflicts(first, tabs, tmp_path, capsys):
    page = Page(tabs, first)
    page.press("class2/0.png", "Rename", "mine")
    (tmp_path / "inbox/class2").rename(tmp_path / "inbox/renamed")
    (tmp_path / "inbox/renamed/0.png").rename(tmp_path / "away.png")
    page = Page(tabs, page.next_round())
    assert "1 labelled photos are missing" in capsys.readouterr().err and "class2/0.png" in page.page.inner_text("body")
    assert page.said() == dict.fromkeys(["class2/0.png", *whole("renamed")[1:]], "mine")

    page.press("renamed/1.png", "Rename", "ours")
    (tmp_path / "away.png").rename(tmp_path / "inbox/back.png")
    assert Page(tabs, page.next_round()).said() == dict.fromkeys(["back.png", *whole("renamed")[1:]], "ours")


def labels_of(page):
    return {"/".join(Path(path).parts[-3:]): label for path, label in page.saved()}


def test_a_sorted_folder_that_is_renamed_after_saving_keeps_its_labels_and_renames_its_class(first, tabs, tmp_path):
    page = Page(tabs, first)
    page.show_all()
    page.on("inbox/class0/0.png", "c")
    page.on("sorted/class0/3.png", "j")
    (tmp_path / "sorted/class0").rename(tmp_path / "sorted/towhee")
    second = page.next_round()
    expected = {f"sorted/towhee/{i}.png": "towhee" for i in range(3)} | {"sorted/towhee/3.png": "(junk)"}
    assert labels_of(Page(tabs, second)).items() >= (expected | {"inbox/class0/0.png": "towhee"}).items()
    assert second.results["n_labelled"] == 8 and second.results["since"]["renamed"] == [["class0", "towhee"]]


def test_photos_that_are_added_to_the_sorted_folder_or_moved_in_it_are_labelled_in_every_round(first, tabs, tmp_path):
    page, rng = Page(tabs, first), np.random.default_rng(7)
    page.show_all()
    page.on("sorted/class0/0.png", "u")
    page.press("sorted/class0/1.png", "Rename", "chat")
    paint(tmp_path / "sorted/class0/added.png", 0, rng)
    paint(tmp_path / "sorted/wren/added.png", 2, rng)
    second = page.next_round()
    expected = {"sorted/class0/added.png": "chat", "sorted/wren/added.png": "wren", "sorted/class0/0.png": "(unlabelled)"}
    assert labels_of(Page(tabs, second)).items() >= expected.items()

    discover.main(["--previous", str(second.folder), "--out", str(tmp_path / "with the same table")])
    page = Page(tabs, Finished(tmp_path / "with the same table"))
    assert labels_of(page).items() >= expected.items()
    (tmp_path / "sorted/class0/2.png").rename(tmp_path / "sorted/wren/moved.png")
    labels = labels_of(Page(tabs, page.next_round()))
    assert labels.items() >= (expected | {"sorted/wren/moved.png": "wren"}).items() and "sorted/class0/2.png" not in labels


def test_junk_takes_a_whole_burst(train, tabs, tmp_path):
    paint_classes(tmp_path / "sorted", 2, 4)
    paint_classes(tmp_path / "inbox", 3, 8, seed=1)
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 255, (4, 4, 3), np.uint8)).resize((120, 120))
    for side in (120, 100, 80):
        photo.resize((side, side)).save(tmp_path / f"inbox/{side}.png")
    page = Page(tabs, train.discover(tmp_path / "sorted", tmp_path / "inbox"))
    page.show_all()
    assert page.photo("120.png").locator(".frames").text_content() == "×3"
    page.on("120.png", "j")
    exported = page.export()[1]
    assert [exported[content_hash(str(tmp_path / f"inbox/{side}.png"))] for side in (120, 100, 80)] == ["(junk)"] * 3
    again = Page(tabs, Finished(max(tmp_path.glob("*/results.json"), key=os.path.getmtime).parent))
    assert again.classes()["(junk)"] == [str(tmp_path / "inbox/120.png")] and "(outliers)" not in again.classes()


def test_both_labels_of_a_conflict_are_saved_until_it_is_corrected(train, tabs, tmp_path):
    paint_classes(tmp_path / "sorted", 2, 4)
    paint_classes(tmp_path / "inbox", 2, 4, seed=1)
    shutil.copy(tmp_path / "sorted/class0/0.png", tmp_path / "sorted/class1/same.png")
    page = Page(tabs, train.discover(tmp_path / "sorted", tmp_path / "inbox"))
    page.show_all()
    assert len(page.saved()) == 9
    page.on("sorted/class0/0.png", "m", "class1")
    assert len(page.saved()) == 8 and (str(tmp_path / "sorted/class0/0.png"), "class1") in page.saved()


def test_outliers_and_junk_stay_in_sight_and_the_headings_and_the_map_follow(first, tabs):
    page = Page(tabs, first)
    assert page.card("night.png").get_attribute("id") == "outlier-card"
    assert page.page.inner_text("h1") == "4 new and 2 known classes"
    nearest = page.photo("night.png").locator("figcaption").text_content().removesuffix("?")
    page.on("night.png", "c")
    assert page.said() == {"night.png": nearest} and page.name_of("night.png") == nearest
    assert page.page.inner_text("#counts") == "57 photos, 9 labelled."

    page.show_all()
    page.press("class2/0.png", "Merge", "class0")
    page.on("sorted/class0/0.png", "j")
    assert page.page.inner_text("h1") == page.page.title() == "3 new and 2 known classes"
    assert page.page.locator('.map a[href="#c1"]').count() >= 9 + 8
    again = Page(tabs, page.next_round())
    assert again.card("sorted/class0/0.png").get_attribute("id") == "junk"
    again.on("sorted/class0/0.png", "m", BOLD)
    assert [label for path, label in again.saved() if path.endswith("sorted/class0/0.png")] == [BOLD]


def test_by_keyboard_alone(tabs, unchanged):
    report = Page(tabs, unchanged)
    page, keys = report.page, report.page.keyboard
    is_stop = "(element) => element.tabIndex >= 0 && !element.disabled && !element.closest('dialog')"
    assert page.evaluate(f"[...document.querySelectorAll('a, button, figure')].filter({is_stop}).length") < 20
    while not page.evaluate("document.activeElement.matches('figure')"):
        keys.press("Tab")
    for key in ("Space", "ArrowRight", "ArrowRight", "Shift+Space"):
        keys.press(key)
    assert report.status() == "3 selected"
    keys.press("m")
    report.answer("mine")
    assert page.locator("article", has=page.locator("h3", has_text="mine")).locator("figure").count() == 3

    box = "(({ left, top }) => [left, top + scrollY])(document.activeElement.getBoundingClientRect())"
    above = page.evaluate(box)
    keys.press("ArrowDown")
    below = page.evaluate(box)
    assert below[1] > above[1] + 90 and abs(below[0] - above[0]) < 50

    keys.press("Enter")
    page.wait_for_function("() => document.querySelector('#large img').naturalWidth > 0")
    one = page.inner_text("#large-path")
    for key in ("ArrowRight", "j", "ArrowLeft"):
        keys.press(key)
    assert page.inner_text("#large-path") == one and [label for _, label in report.saved()].count("(junk)") >= 1
    keys.press("ArrowRight")
    assert (page.inner_text("#large-path"), "(junk)") in report.saved() and "(junk)" in page.inner_text("#large-class")
    keys.press("Escape")

    corrected = report.saved()
    for key in ("z", "Control+z"):
        keys.press(key)
    assert report.status() == "0 corrections" and "mine" not in page.inner_text("#new-classes")
    for key in ("y", "Control+Shift+Z"):
        keys.press(key)
    assert report.saved() == corrected and not report.errors


def test_in_a_narrow_window_the_bar_never_hides_the_focused_photo(shown, request):
    page, wide = shown.page, shown.page.viewport_size
    request.addfinalizer(lambda: page.set_viewport_size(wide))
    page.set_viewport_size({"width": 340, "height": 480})
    page.locator("article figure").first.focus()
    for _ in range(15):
        page.keyboard.press("ArrowDown")
        page.wait_for_function("() => document.activeElement.getBoundingClientRect().bottom <= bar.getBoundingClientRect().top")


@pytest.fixture
def narrow(shown):
    wide = shown.page.viewport_size
    shown.page.set_viewport_size({"width": 360, "height": 640})
    yield shown
    shown.page.set_viewport_size(wide)


def test_in_a_narrow_window_a_notice_has_two_lines_at_most(narrow):
    narrow.on("class2/0.png", "j")
    narrow.page.keyboard.press("z")
    narrow.photo("class2/1.png").dispatch_event("click")
    notice, bar = (narrow.page.locator(part).bounding_box() for part in ("#notice", "#bar"))
    assert "Undone" in narrow.page.inner_text("#notice") and notice["height"] < 45 < notice["width"] and bar["height"] < 200


def test_in_a_narrow_window_split_brings_its_proposal_into_view(train, narrow, tabs, tmp_path):
    paint_classes(tmp_path / "sorted", 2, 4)
    paint_classes(tmp_path / "inbox", 2, 30, seed=1)
    narrow.page.goto((train.discover(tmp_path / "sorted", tmp_path / "inbox").folder / "report.html").as_uri())
    narrow.show_all()
    narrow.card("inbox/class0/0.png").get_by_role("button", name="Split").click()
    narrow.page.wait_for_function("""() => [...document.querySelectorAll("article:not(#suggested) [aria-checked=true]")]
      .map((photo) => photo.getBoundingClientRect())
      .some(({ top, bottom }) => top >= 0 && bottom <= bar.getBoundingClientRect().top)""")


def test_tab_in_the_bar_does_not_move_the_page(narrow):
    page = narrow.page
    narrow.photo("class2/0.png").click()
    page.locator("#confirm").evaluate("(button) => button.focus({ preventScroll: true })")
    before = page.evaluate("scrollY")
    for _ in range(3):
        page.keyboard.press("Tab")
    assert narrow.focused() == "Take their labels off" and page.evaluate("scrollY") == before


def test_split_leaves_what_another_tab_has_moved_and_offers_a_free_name(shown, tabs, unchanged):
    other, name = Page(tabs, unchanged), shown.name_of("class2/0.png")
    other.show_all()
    for photo in ("class2/1.png", "class2/2.png"):
        shown.photo(photo).dispatch_event("click")
    shown.press("class2/0.png", "Split")
    other.on("class2/1.png", "j")
    shown.page.wait_for_function("() => document.querySelector('#junk figure')")
    shown.page.click("#ask button.main")
    shown.photo("class2/3.png").dispatch_event("click")
    shown.press("class2/0.png", "Split")
    shown.page.click("#ask button.main")
    assert shown.said() == {"class2/1.png": "(junk)", "class2/2.png": f"{name} 2", "class2/3.png": f"{name} 3"}


def test_a_dialog_takes_the_class_as_another_tab_has_left_it_and_undo_says_what_it_undid(shown, tabs, unchanged):
    other = Page(tabs, unchanged)
    other.show_all()
    for folder, action, name in [("class2", "Rename", "mine"), ("class3", "Merge", "mine")]:
        shown.press(f"{folder}/0.png", action)
        other.on(f"{folder}/1.png", "j")
        shown.page.wait_for_function(f"() => document.querySelector('#junk figure[title$=\"/{folder}/1.png\"]')")
        shown.answer(name)
    junk = dict.fromkeys(["class2/1.png", "class3/1.png"], "(junk)")
    assert shown.said() == dict.fromkeys(whole("class2") + whole("class3"), "mine") | junk

    other.on("class4/5.png", "j")
    shown.page.locator("#status", has_text="5 corrections").wait_for()
    shown.page.keyboard.press("z")
    assert shown.page.inner_text("#notice") == "Undone: mark 5.png as junk"


@pytest.mark.parametrize("name", ["(outliers)", "(Unlabelled)"])
def test_a_name_that_means_no_label_is_refused(name, shown):
    shown.press("class2/0.png", "Rename", name)
    assert "Unlabel" in shown.page.inner_text("#objection") and not shown.said()


def test_an_outlier_follows_its_nearest_class_through_a_merge_whose_name_is_free_again(shown):
    def below():
        return shown.photo("night.png").locator("figcaption").text_content().removesuffix("?")

    nearest, classes = below(), shown.classes()
    into, third = [name for name in classes if name not in (nearest, *NO_CLASS)][:2]
    shown.press(classes[nearest][0][1:], "Merge", into)
    shown.press(classes[third][0][1:], "Rename", nearest)
    assert below() == into
    shown.on("night.png", "c")
    assert shown.said()["night.png"] == into and shown.page.locator("h3:visible").all_text_contents().count(nearest) == 1


def test_a_class_that_was_junked_is_gone_and_not_merged(first, tabs):
    page = Page(tabs, first)
    name = page.name_of("class2/0.png")
    page.show_all()
    page.on(" ".join(whole("class2")), "j")
    since = page.next_round().results["since"]
    assert (since["gone"], since["merged"], since["moves"]) == ([name], [], [[name, "(junk)", 8]])


def test_a_sorted_photo_stays_in_the_rounds_once_its_label_is_off(first, tabs, tmp_path):
    page, photo = Page(tabs, first), str(tmp_path / "sorted/class0/0.png")
    page.show_all()
    page.on("sorted/class0/0.png", "u")
    for place in ("(outliers)", "class0"):
        finished, exported = page.export()
        assert exported[content_hash(photo)] == place and finished.results["n_labelled"] == 7
        assert [row["name"] for row in finished.predictions if row["path"] == photo] == ["class0"]
        page = Page(tabs, finished)


def test_a_run_that_is_reviewed_to_the_last_photo_can_be_exported(first, tabs):
    page = Page(tabs, first)
    for name, paths in page.classes().items():
        if name == "(outliers)":
            page.on("night.png", "c")
        else:
            page.press(paths[0][1:], "Accept")
    finished, exported = page.export()
    assert finished.results["n_labelled"] == len(exported) == 57 and len(finished.predictions) == 50


def test_the_focus_is_never_lost_and_never_lands_on_another_button(tabs, unchanged):
    while tabs.free:  # in Firefox only a new tab is sure to have the window's focus, without which Enter presses no button
        tabs.free.pop().close()
    report = Page(tabs, unchanged)
    page, keys = report.page, report.page.keyboard
    report.card("class2/0.png").get_by_role("button", name="Split").focus()
    keys.press("Enter")
    assert report.focused() == "Split…"
    keys.press("Enter")
    assert "that leave" in page.inner_text("#ask[open]")
    keys.press("Escape")

    photo = report.card("class3/0.png").locator("figure").nth(1)
    path = photo.get_attribute("title")
    photo.focus()
    keys.press("Escape")
    keys.press("Space")
    page.focus("#confirm")
    keys.press("Enter")
    assert report.focused() == path

    for key in ("Enter", "j", "Escape"):  # the photo has left its class by the time that it is closed
        keys.press(key)
    page.wait_for_function("() => document.activeElement.title.includes('/class3/')")
    page.focus("nav a[href='#known']")
    keys.press("Enter")
    assert page.evaluate("document.activeElement.matches('.known figure')")

    page.focus("#save")
    keys.press("Tab")
    keys.press("Tab" if report.focused() != "Copy" else "Shift")  # some browsers stop at a line that scrolls
    keys.press("Enter")
    assert page.evaluate("getSelection().toString()") == page.text_content("#command code") and not report.errors


def test_unsaved_corrections_are_shown_and_guarded(shown):
    is_guarded = "!dispatchEvent(new Event('beforeunload', { cancelable: true }))"
    assert not shown.page.evaluate(is_guarded)
    for photo in ("class2/0.png", "class2/1.png"):
        shown.on(photo, "c")
        assert "not saved" in shown.status() and shown.page.evaluate(is_guarded)
        shown.saved()
        shown.page.reload()
        shown.show_all()
        assert "not saved" not in shown.status() and not shown.page.evaluate(is_guarded)


def assert_since_tells_what_changed(since, before, after, labelled):
    """before, after: each photo's place by its content, at the start of two rounds. A class is known by its name."""
    now_called = dict(since["renamed"])
    moves = Counter()
    for photo, place in before.items():
        is_the_same = after[photo] in NO_CLASS if place in NO_CLASS else now_called.get(place, place) == after[photo]
        if not is_the_same:
            moves["no class" if place in NO_CLASS else place, after[photo]] += 1
    assert {(old, new): count for old, new, count in since["moves"]} == moves
    assert (since["moved_photos"], since["added_photos"]) == (moves.total(), 0)
    assert all(moves[old, new] for old, new in since["merged"] + since["split"])
    gone = {place for place in before.values() if place not in NO_CLASS and now_called.get(place, place) not in after.values()}
    assert gone == {*since["gone"], *dict(since["merged"])} and labelled.items() <= after.items()


def test_what_is_saved_exported_and_told_is_what_the_person_did_whatever_happens(browser, first, tabs, tmp_path):
    """The person knows a photo by its content, and a class by the name that the page shows."""
    rng, finished, inbox = random.Random(int(browser.browser_type.name == "firefox")), first, tmp_path / "inbox"
    while tabs.free:  # Firefox may not give a used tab the keyboard again
        tabs.free.pop().close()
    open_tabs = [Page(tabs, finished), Page(tabs, finished)]
    history = [{content_hash(path): label for path, label in open_tabs[0].saved()}]  # what was said, after each correction
    redoable, known = [], {}

    def content(path):
        return known.get(path) or known.setdefault(path, content_hash(path))

    def look(tab):
        tab.page.locator("#status", has_text=f"{len(history) - 1} correction").wait_for()
        return tab.classes()

    def agree(tab):
        """Until all tabs have heard of this one's corrections, which give the saved file its name."""
        name = tab.page.text_content("#command code").split()[-1]
        for each in open_tabs:
            each.page.locator("#command code", has_text=name).wait_for()

    def places(classes):
        return {content(path): name for name, paths in classes.items() for path in paths}

    def say(labels):
        history.append({photo: label for photo, label in (history[-1] | labels).items() if label})
        redoable.clear()

    def by_keyboard(tab, element, *keys, answer=None):
        tab.page.bring_to_front()
        tab.page.wait_for_function("() => document.hasFocus()")
        element.focus()
        for key in keys:
            tab.page.keyboard.press(key)
        if answer:
            tab.answer(answer)

    at_the_start = places(look(open_tabs[0]))
    for step in range(60):
        tab, other = rng.sample(open_tabs, 2)
        classes = look(tab)
        name = rng.choice([name for name in classes if name not in NO_CLASS])
        one, fresh = rng.choice(classes[name]), f"name {step}"
        target = rng.choice([other for other in classes if other not in (name, "(outliers)")])
        action = "round" if step % 20 == 19 else rng.choice(ACTIONS)
        on_one = {"move": ("m", target), "new": ("m", fresh), "junk": ("j", "(junk)"), "confirm": ("c", name), "off": ("u", None)}
        on_class = {"accept": name, "rename": fresh, "merge": target}

        if action in on_one:
            key, label = on_one[action]
            by_keyboard(tab, tab.photo(one[1:]), "Space", key, answer=label if key == "m" else None)
            say({content(one): label})
        elif action in on_class:
            if action == "accept" and all(content(path) in history[-1] for path in classes[name]):
                continue
            button = tab.card(one[1:]).locator("button", has_text=action.title())
            by_keyboard(tab, button, "Enter", answer=None if action == "accept" else on_class[action])
            say(dict.fromkeys(map(content, classes[name]), on_class[action]))
        elif action == "meanwhile" and len(classes[name]) > 1:
            action = rng.choice(["rename", "merge"])
            tab.press(one[1:], action.title())
            look(other)
            other.on(one[1:], "j")
            say({content(one): "(junk)"})
            agree(other)
            tab.answer(on_class[action])
            say({content(path): on_class[action] for path in classes[name] if path != one})
        elif action == "undo" and len(history) > 1:
            tab.page.keyboard.press("z")
            redoable.append(history.pop())
        elif action == "redo" and redoable:
            tab.page.keyboard.press("y")
            history.append(redoable.pop())
        elif action == "reload":
            tab.page.reload()
        elif action == "tab":
            open_tabs = [tab, Page(tabs, finished)]
        elif action == "round":
            reviewed = places(classes)
            os.rename(rng.choice(sorted(inbox.glob("*/"))), inbox / f"renamed-{step}")
            finished, exported = tab.export()
            assert exported == reviewed

            open_tabs, history, redoable = [Page(tabs, finished), Page(tabs, finished)], history[-1:], []
            tab = open_tabs[0]
            before, at_the_start = at_the_start, places(look(tab))
            assert_since_tells_what_changed(finished.results["since"], before, at_the_start, history[-1])
            assert not tab.page.locator(".frames").count()

        if action in on_one or action in on_class:
            tab.page.wait_for_function("() => document.activeElement.closest('article:not([hidden])')")
        look(tab)
        agree(tab)
        saved = {(content(path), label) for path, label in tab.saved() if label not in NO_LABEL}
        assert saved == set(history[-1].items()) and not tab.errors, (step, action)


def test_every_photo_can_be_seen_from_its_file(train, tabs, tmp_path, monkeypatch):
    monkeypatch.setattr("ssr2_vlc.run.report.THUMBNAILS", 8)
    paint_classes(tmp_path / "sorted", 2, 4)
    paint_classes(tmp_path / "inbox/100% #1?", 3, 30, seed=1)
    page = Page(tabs, train.discover(tmp_path / "sorted", tmp_path / "inbox")).page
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
        split, Answers.plain(torch.arange(n) % k, torch.rand(n)), unit(n, 8).float(), [[]] * k, result, [], report.Review()
    )
    assert page.count("<img") == report.THUMBNAILS and page.count("<circle") == 50 and page.count("<article") == k
