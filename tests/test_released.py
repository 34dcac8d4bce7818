"""The promises to users of the released commit: its names, arguments and flags, and the runs that it stored."""

import functools
import importlib
import json
import shutil
import subprocess
import sys

import interface
import pytest
from helpers import RELEASED_MODULES, ROOT, Finished, Trainer, read_csv

import eval as tables
import predict
import train_ssr2
import train_vlc

RELEASED = "d68a9cf"
FLAGS = json.loads((ROOT / "tests/golden/interface.json").read_text())["flags"]


@pytest.fixture
def narrow_gcd_head():
    """Here the head keeps its true width."""


@pytest.mark.parametrize("name", RELEASED_MODULES)
def test_released_names_keep_their_place_and_their_arguments(name):
    module = importlib.import_module(name)
    for path, released in RELEASED_MODULES[name].items():
        value = functools.reduce(getattr, path.split("."), module)
        if released is not None:
            before, now = (text.split(" | ") if text else [] for text in (released, interface.arguments(value)))
            if path.count(".") and before[:1] == ["self"]:
                now[0] = "self"
            assert now[: len(before)] == before, path
            assert all("=" in added or added.startswith("*") for added in now[len(before) :]), path


@pytest.mark.parametrize("script", FLAGS)
def test_released_flags_keep_their_choices(script):
    now = interface.flags(script)
    for flag, choices in FLAGS[script].items():
        assert set(choices.split()) <= set(now[flag].split()), flag


# Every method under every recipe that it takes. With "small", a DINOv2, a BERT and a ResNet stand for the CLIPs.
CASES = {
    "ssr2": "ssr2 --epochs 18 --views 2 --typos 2",
    "ssr2-fresh": "ssr2 --curves --alignment cico --num-classes auto",
    "ssr2-adaptive": "ssr2 small",
    "textgcd": "ssr2 --method textgcd --epochs 12 --views 1 --typos 1",
    "textgcd-adaptive": "ssr2 small --method textgcd --recipe adaptive --epochs 1",
    "simgcd": "ssr2 --method simgcd",
    "simgcd-adaptive": "ssr2 small --method simgcd --recipe adaptive --representation ssr2",
    "vlc": "vlc --curves",
    "vlc-inductive": "vlc small --inductive --recipe paper",
    "vlc-adaptive": "vlc small --num-classes auto",
    "gcd": "vlc --method gcd --epochs 1",
    "gcd-adaptive": "vlc small --method gcd --recipe adaptive --representation ssr2",
    "kmeans": "vlc --method kmeans",
    "sskmeans": "vlc --method sskmeans",
    "sskmeans-adaptive": "vlc small --method sskmeans --recipe adaptive",
    "ward": "vlc --method ward",
}
# Runs each command with the released code, and keeps a copy of the folder as it was after the first epoch.
RELEASED_WORK = """
import contextlib, json, shutil, sys, eval, predict, run, train_ssr2, train_vlc
checkpoint = run.Run.checkpoint
def keeping(self, epochs, *args, **kwargs):
    checkpoint(self, epochs, *args, **kwargs)
    if epochs == 1 < self.s.epochs:
        shutil.copytree(self.folder, f"{self.folder}-begun")
run.Run.checkpoint = keeping
for script, flags, out, new_images in json.load(sys.stdin):
    {"ssr2": train_ssr2, "vlc": train_vlc}[script].main(flags)
    predict.main([out, *new_images, "--out", out + ".csv"])
    with open(out + ".txt", "w") as table, contextlib.redirect_stdout(table):
        eval.main([out])
"""


class Stored:
    """The released commit's run folders, and the commands that made them."""

    def __init__(self, trainer):
        self.trainer = trainer
        self.folder = trainer.folder
        self.new_images = [str(trainer.colours / "test"), "--device", "cpu", "--cache-dir", str(trainer.folder / "cache")]

    def command(self, case, out):
        script, *flags = CASES[case].split()
        return script, self.trainer.flags(script, *(flag for flag in flags if flag != "small"), out=out, small="small" in flags)

    def train_again(self, case, out, *more):
        script, flags = self.command(case, out)
        {"ssr2": train_ssr2, "vlc": train_vlc}[script].main([*flags, *map(str, more)])
        return Finished(out)


@pytest.fixture(scope="module")
def stored(weights, colours, tmp_path_factory):
    archive = subprocess.run(["git", "archive", RELEASED], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs commit {RELEASED} in the git history")
    checkout = tmp_path_factory.mktemp("released")
    subprocess.run(["tar", "x"], input=archive.stdout, cwd=checkout, check=True)
    runs = Stored(Trainer(weights, colours, tmp_path_factory.mktemp("stored")))
    work = [[*runs.command(case, runs.folder / case), str(runs.folder / case), runs.new_images] for case in CASES]
    subprocess.run([sys.executable, "-E", "-c", RELEASED_WORK], input=json.dumps(work), text=True, cwd=checkout, check=True)
    runs.untouched_cache = shutil.copytree(runs.folder / "cache", runs.folder / "untouched-cache")
    return runs


def scores(finished):
    return {key: finished.results.get(key) for key in ("all", "old", "new", "k", "baseline", "true_k", "estimated_k", "names")}


@pytest.mark.parametrize("case", CASES)
def test_the_same_command_trains_the_released_weights_bit_for_bit(case, stored, tmp_path):
    theirs = Finished(stored.folder / case)
    ours = stored.train_again(case, tmp_path / "run", "--cache-dir", tmp_path / "cache", "--clustering", "kmeans")
    assert ours.same_weights(theirs)
    assert ours.predictions == theirs.predictions and scores(ours) == scores(theirs)


@pytest.mark.parametrize("case", CASES)
def test_a_released_run_is_found_finished_and_gives_what_it_gave(case, stored, tmp_path, capsys):
    folder = stored.folder / case
    before = {file: file.read_bytes() for file in folder.iterdir()}
    stored.train_again(case, folder)
    assert "is finished" in capsys.readouterr().err
    assert {file: file.read_bytes() for file in folder.iterdir()} == before

    predict.main([str(folder), *stored.new_images, "--out", str(tmp_path / "new.csv")])
    assert read_csv(tmp_path / "new.csv") == read_csv(f"{folder}.csv")
    capsys.readouterr()
    tables.main([str(folder)])
    assert capsys.readouterr().out == (stored.folder / f"{case}.txt").read_text()


@pytest.mark.parametrize("case", ["ssr2-fresh", "ssr2-adaptive", "vlc", "vlc-adaptive"])
def test_a_run_that_the_release_began_goes_on_to_the_same_end(case, stored, capsys):
    theirs, ours = Finished(stored.folder / case), stored.train_again(case, stored.folder / f"{case}-begun")
    assert "going on after epoch 1" in capsys.readouterr().err
    assert ours.same_weights(theirs) and ours.results["curves"] == theirs.results["curves"]


def test_a_released_run_keeps_the_colours_that_it_was_trained_with(stored, weights, tmp_path):
    """The release never read a model's preprocessor_config.json."""
    model = shutil.copytree(weights / "dinov2", tmp_path / "dinov2")
    config = {"image_processor_type": "ViTImageProcessor", "image_mean": [0.5] * 3, "image_std": [0.5] * 3, "size": 28}
    (model / "preprocessor_config.json").write_text(json.dumps(config))
    folder = stored.folder / "vlc-adaptive"
    predict.main([str(folder), *stored.new_images, "--image-encoder", str(model), "--out", str(tmp_path / "new.csv")])
    assert read_csv(tmp_path / "new.csv") == read_csv(f"{folder}.csv")


def test_the_release_s_cached_views_are_not_used(stored, tmp_path, capsys):
    """It decoded some photos wrongly, and an entry does not say whether its photo was one."""
    assert list(stored.untouched_cache.glob("tokens-*"))
    stored.train_again("vlc-adaptive", tmp_path / "run", "--cache-dir", stored.untouched_cache)
    told = capsys.readouterr().err
    assert "image trunk: caching 96 views" in told and "retrieval: caching 96 views" in told
