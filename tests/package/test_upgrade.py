"""The runs that released commits stored: they open, go on and predict, and the same commands give the same losses."""

import functools
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, Finished, Trainer, paint, paint_classes, parsed, read_csv, refusal, succeed
from PIL import ImageEnhance, ImageOps

import discover
import predict
import train_ssr2
import train_vlc
from ssr2_vlc import data, files, losses, storage, upgrade
from ssr2_vlc import eval as tables
from ssr2_vlc.baselines import gcd, simgcd
from ssr2_vlc.encoders.tower import Block
from ssr2_vlc.models import ProjectionHead

pytestmark = pytest.mark.slow
# With "small", a DINOv2, a BERT and a ResNet stand for the CLIPs, and the recipe is the adaptive one.
CASES = {
    "ssr2": "ssr2 --epochs 18 --views 2 --typos 2 --batch-size 48",
    "ssr2-fresh": "ssr2 --curves --alignment cico --num-classes auto",
    "ssr2-clip": "ssr2 --preset clip",
    "ssr2-adaptive": "ssr2 small",
    "ssr2-kmeans": "ssr2 small --num-classes auto --k-rule accuracy --clustering kmeans",
    "textgcd": "ssr2 --method textgcd --views 1 --typos 1",
    "simgcd": "ssr2 --method simgcd",
    "simgcd-adaptive": "ssr2 small --method simgcd --recipe adaptive",
    "vlc": "vlc --curves --batch-size 48",  # one step an epoch, since those releases sought the words at every step
    "vlc-clip": "vlc --preset clip --train-blocks 2",
    "vlc-inductive": "vlc small --inductive --recipe paper",
    "vlc-adaptive": "vlc small --num-classes auto",
    "vlc-kmeans": "vlc small --clustering kmeans",
    "gcd": "vlc --method gcd",
    "gcd-adaptive": "vlc small --method gcd --recipe adaptive --representation ssr2",
    "kmeans": "vlc --method kmeans",
    "sskmeans": "vlc --method sskmeans",
    "ward": "vlc --method ward",
    "cms": "vlc --method cms",
    "selex": "vlc --method selex --lr 0.001 --encoder-lr 0.001",
    "discover": "discover",
}
# Their clustering has been replaced, or they held labels out to weigh the text.
CHANGED = ("ssr2-adaptive", "simgcd-adaptive", "ssr2-kmeans", "vlc-adaptive", "vlc-kmeans", "gcd-adaptive", "discover")
VALIDATION = ("k", "validation", "standard_error")
RELEASES = {
    "d68a9cf": ["ssr2-fresh", "ssr2-adaptive", "vlc", "vlc-adaptive"],
    "effd5d1": [case for case in CASES if "--preset clip" not in CASES[case] and case not in ("cms", "selex")],
    "0dc3266": [case for case in CASES if "--clustering" not in CASES[case] and case not in ("cms", "selex")],
    "881b81b": [case for case in CASES if "--clustering" not in CASES[case]],
}
# Today's loading draws no random number, so that a release's must not either, for a seed to give the same weights.
# Many images have the same text here, and the last bit would decide which of them co-teaching names.
UNTIED = "lambda x: x.double() + 1e-3 * torch.rand(x.shape, generator=torch.Generator().manual_seed(0))"
COMPARABLE = f"""
import clip, torch
def without_draws(function):
    def calling(*args, **kwargs):
        with torch.random.fork_rng(devices=[]):
            return function(*args, **kwargs)
    return calling
clip.model.build_model = without_draws(clip.model.build_model)

import train_ssr2
select = train_ssr2.losses.select_confident
train_ssr2.losses.select_confident = lambda blocks, *rest: select(map({UNTIED}, blocks), *rest)
"""
# Runs each command with the released code, and keeps a copy of the folder as it was after the first epoch.
FORMAT_1_SETUP = """
import shutil, sys, models, predict, report, run
models.ProjectionHead.__init__.__defaults__ = 256, 256, 0
report.flatten = lambda z: z[:, :2]
if "baselines" in sys.modules:
    sys.modules["baselines"].GCD_WIDTH = 512
checkpoint = run.Run.checkpoint
def keeping(self, epochs, *args, **kwargs):
    checkpoint(self, epochs, *args, **kwargs)
    if epochs == 1 < self.s.epochs:
        shutil.copytree(self.folder, f"{self.folder}-begun")
run.Run.checkpoint = keeping
"""
FORMAT_2_SETUP = """
import shutil
from ssr2_vlc import baselines, models, runs
from ssr2_vlc.outputs import report
models.ProjectionHead.__init__.__defaults__ = 256, 256, 0
report.flatten = lambda z: z[:, :2]
baselines.GCD_WIDTH = 512
checkpoint = runs.Folder.checkpoint
def keeping(self, epochs, *args, **kwargs):
    checkpoint(self, epochs, *args, **kwargs)
    if epochs == 1 < self.settings.epochs:
        shutil.copytree(self.path, f"{self.path}-begun")
runs.Folder.checkpoint = keeping
"""
FORMAT_3_SETUP = """
import functools, shutil
from ssr2_vlc import models
from ssr2_vlc.baselines import gcd, simgcd
from ssr2_vlc.review import report
from ssr2_vlc.run import experiment, folder
gcd.ProjectionHead = simgcd.ProjectionHead = functools.partial(models.ProjectionHead, hidden=256)
report.flatten = lambda z: z[:, :2]
gcd.WIDTH, experiment.SLOW_CHECKPOINT = 512, 1000
checkpoint = folder.Folder.checkpoint
def keeping(self, epochs, *args, **kwargs):
    checkpoint(self, epochs, *args, **kwargs)
    if epochs == 1 < self.settings.epochs:
        shutil.copytree(self.path, f"{self.path}-begun")
folder.Folder.checkpoint = keeping
"""
SETUPS = {"d68a9cf": FORMAT_1_SETUP, "effd5d1": FORMAT_1_SETUP, "0dc3266": FORMAT_2_SETUP, "881b81b": FORMAT_3_SETUP}
RELEASED_WORK = """
import importlib, predict
for script, flags, out, new_images in work:
    importlib.import_module(script if script == "discover" else f"train_{script}").main(flags)
    predict.main([out, *new_images, "--out", out + ".csv"])
"""


class Stored:
    """A released commit's run folders, and the commands that made them. Its CLIP is a bare state dict."""

    def __init__(self, commit, weights, colours, folder):
        archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True)
        if archive.returncode:
            pytest.skip(f"needs commit {commit} in the git history")
        (folder / "code").mkdir()
        subprocess.run(["tar", "x"], input=archive.stdout, cwd=folder / "code", check=True)
        state = torch.load(weights / "clip.pt", weights_only=True)
        torch.save({name: x for name, x in state.items() if name != "input_resolution"}, folder / "bare.pt")

        self.commit = commit
        self.trainer, self.folder = Trainer(weights, colours, folder), folder
        self.new_images = [str(colours / "test"), "--device", "cpu", "--cache-dir", str(folder / "cache")]
        work = [[*self.command(case, folder / case), str(folder / case), self.new_images] for case in RELEASES[commit]]
        succeed(f"work = {work!r}{COMPARABLE}{SETUPS[commit]}{RELEASED_WORK}", folder=folder / "code")
        self.untouched_cache = shutil.copytree(folder / "cache", folder / "untouched-cache")

    def command(self, case, out):
        script, *flags = CASES[case].split()
        if script == "discover":
            dataset = ["--dataset", "folder", "--data-root", self.trainer.colours, "--known-classes", 3]
            return script, self.trainer.discover_flags(*dataset, out=out)
        flags = self.trainer.flags(script, *(flag for flag in flags if flag != "small"), out=out, small="small" in flags)
        if case == "ssr2-fresh" and SETUPS[self.commit] == FORMAT_1_SETUP:
            flags = [str(self.folder / "bare.pt") if flag.endswith("clip.pt") else flag for flag in flags]
        return script, flags

    def train_again(self, case, out, *more):
        script, flags = self.command(case, out)
        if "--clustering" in flags:
            flags = flags[:-2]
        {"ssr2": train_ssr2, "vlc": train_vlc, "discover": discover}[script].main([*flags, *map(str, more)])
        return Finished(out)


@pytest.fixture(autouse=True)
def narrow_heads(monkeypatch):
    """As the released code has them here, which keeps its many runs small."""
    monkeypatch.setattr(gcd, "WIDTH", 512)
    for baseline in (gcd, simgcd):
        monkeypatch.setattr(baseline, "ProjectionHead", functools.partial(ProjectionHead, hidden=256))


def released_view(image, size, rng=None, jitter=0.0, squash=False, crop=1.0, resample=3):
    drawn = data.draw_augmentation(image.size, rng, jitter, squash, crop)
    image = image.resize((size, size), resample, box=drawn.box)
    image = ImageOps.mirror(image) if drawn.flip else image
    for kind, factor in drawn.colour_changes:
        image = (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color)[kind](image).enhance(factor)
    return np.asarray(image)


@pytest.fixture(autouse=True)
def released_views(monkeypatch):
    """The releases cut a view from the whole photo, and not from a shrunk one. With their views, their losses must follow."""
    monkeypatch.setattr(data, "shrink", lambda image, *_: image)
    monkeypatch.setattr(data, "view", released_view)


@pytest.fixture
def released_rounding(monkeypatch):
    """Folding changes the last bit, which many epochs magnify. Nor did the releases shake the start from clusters."""
    monkeypatch.setattr("ssr2_vlc.adaptive.ROUNDING", 0)
    monkeypatch.setattr(Block, "fold_quick_gelu", lambda block: None)
    add = losses.MostConfident.add
    monkeypatch.setattr(losses.MostConfident, "add", lambda self, logits: add(self, eval(UNTIED)(logits)))


@pytest.fixture(scope="module")
def releases(weights, colours, tmp_path_factory):
    return functools.cache(lambda commit: Stored(commit, weights, colours, tmp_path_factory.mktemp(commit)))


def momenta(tensors):
    found = storage.section(tensors, "optimizer.state") | storage.section(tensors, "momentum")
    return {name.split(".")[0]: x for name, x in found.items()}


def assert_same_end(ours, theirs, same_numbers=True):
    """The same, but for rounding, and for the estimate of K: the releases took the test split's, and it ran high.

    Without `same_numbers`, the new classes may be in another order: a clustering's follows the embeddings' last bits.
    """
    logs, tensors = [ours.log, theirs.log], theirs.tensors
    if "best_epoch" not in ours.results:  # the releases validated GCD and the k-means family too, and kept their last epoch
        logs = [[record | dict.fromkeys(VALIDATION, 0) for record in log if record["epoch"]] for log in logs]
        tensors = {name.replace("model.best.", "model."): x for name, x in tensors.items() if "model.now." not in name}
    for record, expected in zip(*logs, strict=True):
        assert record | {"seconds": 0, "k": 0} == pytest.approx(expected | {"seconds": 0, "k": 0}, rel=1e-3, abs=1e-4)
    compared = "model" if same_numbers else "model.tails"
    torch.testing.assert_close(*(storage.section(x, compared) for x in (ours.tensors, tensors)), atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(momenta(ours.tensors), momenta(tensors), atol=1e-3, rtol=1e-3)
    pairs = {(row["cluster"], other["cluster"]) for row, other in zip(ours.predictions, theirs.predictions, strict=True)}
    assert len(pairs) == len(dict(pairs)) == len(set(dict(pairs).values()))
    for key in ("all", "old", "new", "k", "true_k"):
        assert ours.results.get(key) == theirs.results.get(key), key
    assert len({str(run.results.get("image_baseline", run.results["baseline"])) for run in (ours, theirs)}) == 1
    for point, expected in zip(ours.results["curves"], theirs.results["curves"], strict=True):
        assert {key: point[key] for key in expected} == pytest.approx(expected, rel=1e-4)


def assert_same_predictions(ours, theirs):
    for row, expected in zip(read_csv(ours), read_csv(theirs), strict=True):
        assert float(row.pop("confidence")) == pytest.approx(float(expected.pop("confidence")), abs=2e-4)
        assert row == expected


@pytest.mark.parametrize(
    ("commit", "case"),
    [(commit, case) for commit in ("effd5d1", "0dc3266") for case in RELEASES[commit] if case not in CHANGED]
    + [("881b81b", case) for case in RELEASES["881b81b"] if case not in ("gcd-adaptive", "simgcd-adaptive", "discover")],
)
def test_the_same_command_gives_the_released_losses_and_weights(commit, case, releases, released_rounding, tmp_path):
    stored, as_released = releases(commit), ["--preprocessing", "own"] * (commit != "881b81b")
    if commit == "effd5d1" and case in ("vlc", "vlc-inductive"):
        as_released += ["--lr", 0.1, "--encoder-lr", 0.1, "--residual", "off"]
    if case in ("gcd", "simgcd", "cms"):  # they took DINO's rate on a CLIP that was given as a file
        as_released += ["--encoder-lr", 0.05 if case == "cms" else 0.1]
    if case == "simgcd":
        as_released += ["--entropy-weight", 1]
    if case == "ssr2-clip" and commit != "881b81b":
        as_released += ["--start", "random"]
    ours = stored.train_again(case, tmp_path / "run", "--gelu", "quick", *as_released)
    assert_same_end(ours, Finished(stored.folder / case), same_numbers="start" not in ours.results)


@pytest.mark.parametrize(("commit", "case"), [(commit, case) for commit, cases in RELEASES.items() for case in cases])
def test_a_released_run_is_found_finished_and_gives_what_it_gave(commit, case, releases, tmp_path, capsys):
    stored = releases(commit)
    folder = stored.folder / case
    before = {file: file.read_bytes() for file in folder.iterdir()}
    result = stored.train_again(case, folder).results
    assert "is finished" in capsys.readouterr().err
    assert {file: file.read_bytes() for file in folder.iterdir()} == before

    predict.main([str(folder), *stored.new_images, "--out", str(tmp_path / "new.csv")])
    assert_same_predictions(tmp_path / "new.csv", f"{folder}.csv")
    capsys.readouterr()
    tables.main([str(folder), "--columns", "all", "--format", "csv"])
    note = ",1 collapsed" if result.get("collapsed") else ""
    assert capsys.readouterr().out.endswith(f",{result['n_unlabelled']},{result['all']:.10g},{note}\n")


@pytest.mark.parametrize(
    ("commit", "case"),
    [(commit, case) for commit in RELEASES for case in ("ssr2-fresh", "vlc")]
    + [(commit, case) for commit in ("effd5d1", "0dc3266", "881b81b") for case in ("textgcd", "simgcd", "gcd")]
    + [(commit, case) for commit in ("0dc3266", "881b81b") for case in ("ssr2-clip", "vlc-clip")]
    + [("881b81b", case) for case in ("ssr2-adaptive", "vlc-adaptive", "cms", "selex")],
)
def test_a_run_that_a_release_began_goes_on_to_the_same_end(commit, case, releases, released_rounding, capsys):
    stored = releases(commit)
    ours, theirs = stored.train_again(case, stored.folder / f"{case}-begun"), Finished(stored.folder / case)
    assert "resuming after epoch 1" in capsys.readouterr().err
    assert_same_end(ours, theirs)
    stored.train_again(case, ours.folder, *["--gelu", "quick"] * (SETUPS[commit] == FORMAT_1_SETUP))
    assert "is finished" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("commit", "case", "used_kmeans"),
    [
        ("d68a9cf", "ssr2-adaptive", True),
        ("d68a9cf", "vlc-adaptive", True),
        ("effd5d1", "ssr2-kmeans", True),
        ("effd5d1", "ssr2-adaptive", False),
        ("effd5d1", "vlc-adaptive", False),
        ("0dc3266", "ssr2-adaptive", False),
    ],
)
def test_a_run_that_began_with_another_clustering_goes_on_with_today_s(commit, case, used_kmeans, releases, capsys):
    stored = releases(commit)
    ours, theirs = stored.train_again(case, stored.folder / f"{case}-begun"), Finished(stored.folder / case)
    told = capsys.readouterr().err
    assert "resuming after epoch 1" in told and ("--clustering kmeans, which is gone" in told) == used_kmeans
    assert ours.log[:-1] == theirs.log[:-1] and ours.results["k"] == theirs.results["k"]
    assert "outlier" in ours.predictions[0]
    named_rightly = [sum(f"/{row['name']}/" in row["path"] for row in run.predictions) for run in (ours, theirs)]
    assert named_rightly[0] >= named_rightly[1] > 0
    if ours.results["k"] > ours.results["n_old"]:  # or else All only tells which known classes the new ones fell into
        assert ours.results["all"] >= theirs.results["all"] - 3


@pytest.mark.parametrize("commit", ["effd5d1", "0dc3266", "881b81b"])
@pytest.mark.parametrize("case", ["simgcd-adaptive", "gcd-adaptive"])
def test_a_baseline_that_began_with_the_adaptive_recipe_resumes_without_it_and_is_no_other_run(commit, case, releases, capsys):
    stored = releases(commit)
    theirs = Finished(stored.folder / case)
    assert "--recipe 'adaptive'" in refusal(stored.train_again, case, theirs.folder, "--recipe", "paper")
    ours = stored.train_again(case, stored.folder / f"{case}-begun")
    told = capsys.readouterr().err
    assert "resuming after epoch 1" in told and "baselines no longer have" in told
    assert ours.log[:-1] == theirs.log[:-1] and ours.results["all"] >= theirs.results["all"] - 3


def test_the_first_release_s_run_keeps_the_colours_that_it_was_trained_with(releases, weights, tmp_path):
    """That release never read a model's preprocessor_config.json."""
    stored, model = releases("d68a9cf"), shutil.copytree(weights / "dinov2", tmp_path / "dinov2")
    processor = {"image_processor_type": "ViTImageProcessor", "image_mean": [0.5] * 3, "image_std": [0.5] * 3, "size": 28}
    (model / "preprocessor_config.json").write_text(json.dumps(processor))
    folder = stored.folder / "vlc-adaptive"
    predict.main([str(folder), *stored.new_images, "--image-encoder", str(model), "--out", str(tmp_path / "new.csv")])
    assert_same_predictions(tmp_path / "new.csv", f"{folder}.csv")
    assert "--preprocessing 'standard', not 'own'" in refusal(
        stored.train_again, "vlc-adaptive", folder, "--preprocessing", "own"
    )


def test_the_first_release_s_cached_views_are_not_used(releases, tmp_path, capsys):
    """It decoded some photos wrongly, and an entry does not say whether its photo was one."""
    stored = releases("d68a9cf")
    assert list(stored.untouched_cache.glob("tokens-*"))
    stored.train_again("vlc-adaptive", tmp_path / "run", "--cache-dir", stored.untouched_cache)
    told = capsys.readouterr().err
    assert "image trunk: caching 96 views" in told and "retrieval: caching 96 views" in told


@pytest.mark.parametrize("flags", [[], ["--preprocessing", "own"]])
def test_a_round_after_the_first_release_s_run_takes_its_classes_and_none_of_its_settings(flags, releases, tmp_path, monkeypatch):
    stored = releases("d68a9cf")
    monkeypatch.chdir(tmp_path)
    earlier = shutil.copytree(stored.folder / "ssr2-adaptive", tmp_path / f"runs/ssr2-{stored.trainer.colours.name}-seed0")
    stored.train_again("ssr2-adaptive", earlier, "--previous", earlier, *flags)
    second = Finished(Path(f"{earlier}-2"))
    assert second.results["settings"]["preprocessing"] == "own" and "outlier" in second.predictions[0]
    assert second.results["names"] == Finished(earlier).results["names"]
    assert all(place == "(outliers)" for _, place, _ in second.results["since"]["moves"])  # which that release had not


@pytest.mark.parametrize("flags", [[], ["--encoders", "best"]])
def test_a_released_run_keeps_the_encoders_that_were_best_then(flags, releases):
    stored = json.loads((releases("effd5d1").folder / "discover/config.json").read_text())
    stored["settings"]["encoders"] = "best"
    del stored["changes"]["encoders"]
    kept = upgrade.as_begun(parsed("discover", ["--dataset", "flowers", *flags]), upgrade.record(stored))
    assert (kept.encoders, kept.preprocessing) == ("google/siglip2-base-patch16-224,facebook/dinov2-small@168", "own")


@pytest.mark.parametrize("commit", ["effd5d1", "0dc3266"])
def test_released_runs_in_which_a_photo_had_two_rows_go_on_are_renamed_and_lead_to_a_next_round(commit, releases, tmp_path):
    stored, loose = releases(commit), paint_classes(tmp_path / "inbox", 5, 8)
    junk, copy = paint(tmp_path / "junk.png", 5, np.random.default_rng(0)), shutil.copy(loose[30], tmp_path / "inbox/copy.png")
    labels = [(path, path.parent.name) for path in loose[:24:2]] + [(junk, "(junk)")]
    files.write_csv(tmp_path / "labels.csv", ("path", "label"), labels)
    own = ["--labelled", tmp_path / "labels.csv", "--unlabelled", tmp_path / "inbox"]
    sorting = stored.trainer.discover_flags(*own, out=tmp_path / "sorted")
    training = stored.trainer.flags("ssr2", out=tmp_path / "trained", data=own, small=True)
    work = f"import discover, train_ssr2; discover.main({sorting!r}); train_ssr2.main({training!r})"
    succeed(SETUPS[commit] + work, folder=stored.folder / "code")

    def guesses(run):
        return {row["path"]: (row["cluster"], row["outlier"]) for row in run.predictions}

    before = Finished(tmp_path / "sorted")
    since = stored.trainer.discover(None, None, "--previous", before.folder, out=tmp_path / "next").results["since"]
    assert since["added_photos"] == (commit == "effd5d1")  # which kept no record of junk from outside the inbox
    assert not since["merged"] and not since["gone"]
    (tmp_path / "names.txt").write_text("plum\npear\n")
    discover.main([*sorting, "--vocabulary", str(tmp_path / "names.txt")])
    renamed = Finished(tmp_path / "sorted")
    assert guesses(renamed) == guesses(before) and {"plum", "pear"} < set(renamed.results["names"])

    train_ssr2.main([*training, "--out", str(tmp_path / "trained-begun")])
    ours, theirs = Finished(tmp_path / "trained-begun"), Finished(tmp_path / "trained")
    assert ours.log[0] == theirs.log[0] and guesses(ours)[str(copy)] == guesses(ours)[str(loose[30])]
    assert len({(Path(path).parent.name, number) for path, (number, _) in guesses(ours).items() if path != str(copy)}) == 5
