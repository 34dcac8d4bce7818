"""A researcher's edits of a copied method: what she wrote is what is trained, scored, resumed and loaded."""

import importlib.util
import re
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import ROOT, Finished, command, copy_of_the_checkout, edit, refusal, snapshot, succeed
from PIL import Image, ImageFilter
from safetensors.torch import load_file

import ssr2_vlc
from ssr2_vlc import data, source, training
from ssr2_vlc.run import experiment

PAGE = (ROOT / "docs/extending.md").read_text(encoding="utf-8")
DIFFS = dict(re.findall(r"(?s)### ([^\n]*)\n(?:(?!###).)*?```diff\n(.*?)```", PAGE))
VIEWS = '        views = run.views(run.features.tower("image"))\n'
LOGITS = 'self.classifiers["image"](z)'
TAILS = '        self.tails = nn.ModuleDict({"image": tail})\n'


def hunks(diff):
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        yield tuple("".join(line[1:] for line in lines if line[0] != left_out) for left_out in "+-")


class Copy:
    """A method's file, copied and edited."""

    def __init__(self, train, edits=(), original="ssr2_vlc/baselines/simgcd.py", text=None):
        self.train = train
        self.file = train.folder / "mine.py"
        self.file.write_text(text or (ROOT / original).read_text(encoding="utf-8"), encoding="utf-8")
        self.edit(*edits)

    def edit(self, *edits):
        for old, new in edits:
            edit(self.file, old, new, count=1)
        source._parse.cache_clear()  # as in a new process
        source.code_hash.cache_clear()
        self.module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("mine", self.file))
        with mock.patch.dict(sys.modules, mine=self.module):
            exec(compile(self.file.read_bytes(), self.file, "exec"), vars(self.module))

    def flags(self, *flags, out="run"):
        return self.train.flags("vlc", "--retriever", "", "--encoder-lr", 0.001, *flags, out=self.train.folder / out)

    def __call__(self, *flags, out="run"):
        with mock.patch.dict(sys.modules, mine=self.module):
            self.module.main(self.flags(*flags, out=out))
        return Finished(self.train.folder / out)

    def stopped_and_resumed(self, *flags):
        checkpoint = experiment.Run.checkpoint

        def stopping(run, epochs):
            checkpoint(run, epochs)
            if epochs == 2:
                sys.exit("stopped")

        with mock.patch.object(experiment.Run, "checkpoint", stopping), mock.patch.object(experiment, "SLOW_CHECKPOINT", 1000):
            assert refusal(self, *flags, out="resumed") == "stopped"
        return self(*flags, out="resumed")


def names(rows):
    return [row["name"] for row in rows]


@pytest.mark.parametrize(
    "title", ["An augmentation", "A layer before the classifier", "A classifier of your own", "A learnable border of pixels"]
)
def test_the_page_s_edits_report_what_forward_gives(title, train, tmp_path, capsys):
    plain = Copy(train)("--views", 2, out="plain")
    mine, is_border = Copy(train, hunks(DIFFS[title])), "border" in title
    finished = mine("--views", 2)
    assert finished.log[0]["loss"] != plain.log[0]["loss"] and "trainable parameters" not in capsys.readouterr().err
    assert not any("trunk" in name for name in finished.tensors)

    (example,) = re.findall(r"(?s)```python\n(import mine\n.*?)```", PAGE)
    example = example.replace('["--dataset", "cub", "--device", "cpu"]', repr(mine.flags())).replace("k=200", "k=6")
    example = example.replace("runs/mine-cub-seed0", str(finished.folder)).replace(
        "tower.tail", "tower" if is_border else "tower.tail"
    )
    with mock.patch.dict(sys.modules, mine=mine.module):
        exec(example, scope := {})
    model, tower, paths = scope["model"], scope["tower"], [row["path"] for row in finished.predictions]
    pixels = torch.from_numpy(np.stack([data.view(Image.open(path), tower.size, **tower.framing._asdict()) for path in paths]))
    z, logits, _ = model(pixels if is_border else tower.trunk(pixels))
    assert logits.argmax(1).tolist() == [int(row["cluster"]) for row in finished.predictions]
    stored = np.load(finished.folder / "embeddings.npz")
    np.testing.assert_allclose(stored["image"][~stored["labelled"]], z.detach(), atol=1e-5 if is_border else 1e-3)

    if is_border:
        assert model.border[:8].abs().min() > 0 == model.border[8:-8, 8:-8].abs().max()
    if title == "An augmentation":
        assert names(ssr2_vlc.load(finished.folder, cache_dir=train.cache).predict(paths)) == names(finished.predictions)
    else:
        with pytest.raises(ValueError, match=r"your own Model, as docs/extending\.md shows"):
            ssr2_vlc.load(finished.folder)


def test_a_blur_in_data_view_is_trained_on_and_spoils_nothing_for_other_code(cold, tmp_path):
    code = copy_of_the_checkout(tmp_path / "code")
    edit(code / "data.py", "ImageEnhance\n", "ImageEnhance, ImageFilter\n")
    edit(
        code / "data.py",
        "    if drawn.flip:",
        "    image = image.filter(ImageFilter.BoxBlur(2 if rng else 0))\n    if drawn.flip:",
    )
    flags = "--method", "simgcd", "--retriever", "", "--views", 1

    clean = cold("ssr2", *flags)
    runs = [
        cold.flags("ssr2", *flags, *more, out=tmp_path / name)
        for name, more in [("filled", []), ("empty", ["--cache-dir", tmp_path / "c"])]
    ]
    succeed("; ".join(command("train_ssr2", each) for each in runs), folder=code)
    assert Finished(tmp_path / "filled").same_weights(Finished(tmp_path / "empty"))
    assert not Finished(tmp_path / "filled").same_weights(clean)
    assert cold("ssr2", *flags, "--cache-dir", tmp_path / "c").same_weights(clean)


def test_the_cache_notices_what_no_reading_of_the_code_would(cold, tmp_path, monkeypatch, capsys):
    own = """
def sometimes_blurred(image, size, rng):
    import os
    from PIL import ImageFilter
    blurred = rng.random() < float(os.environ["SHARE"])
    return image.filter(ImageFilter.BoxBlur(2 * blurred)).resize((size, size))


def main("""
    mine = Copy(cold, [("def main(", own), (VIEWS, VIEWS.replace('"image")', '"image"), augment=sometimes_blurred'))])
    monkeypatch.setenv("SHARE", "0.1")
    first = mine("--views", 1, out="first")
    capsys.readouterr()
    assert mine("--views", 1, out="again").same_weights(first) and "caching" not in capsys.readouterr().err
    monkeypatch.setenv("SHARE", "0.3")
    second = mine("--views", 1, out="second")
    assert 1 < int(re.search(r"caching (\d+) views", capsys.readouterr().err)[1]) < 20
    assert second.same_weights(mine("--views", 1, "--cache-dir", tmp_path / "c", out="cold")) and not second.same_weights(first)


def test_the_cache_notices_a_patch_of_data_view(cold, tmp_path, monkeypatch):
    mine, view = Copy(cold), data.view
    clean = mine("--views", 1, out="clean")
    monkeypatch.setattr(data, "view", lambda image, size, *rest: view(image.filter(ImageFilter.BoxBlur(2)), size, *rest))
    blurred = mine("--views", 1, out="blurred")
    assert blurred.same_weights(mine("--views", 1, "--cache-dir", tmp_path / "c", out="cold")) and not blurred.same_weights(clean)


@pytest.mark.parametrize(
    "change", ["tower.trunk.stem.register_forward_hook(lambda _, __, x: x.flip(2))", "tower.trunk.blocks[0].out.weight.data *= 3"]
)
def test_an_edited_trunk_has_its_own_tokens_and_does_not_load(change, cold):
    clean = Copy(cold)(out="clean")
    edited = Copy(
        cold, [(VIEWS, f'        tower = run.features.tower("image")\n        {change}\n        views = run.views(tower)\n')]
    )()
    assert not np.allclose(*(load_file(run.folder / "sample.safetensors")["frozen_image"] for run in (clean, edited)), atol=1e-3)
    assert Copy(cold)(out="again").same_weights(clean)
    with pytest.raises(ValueError, match="your own Model"):
        ssr2_vlc.load(edited.folder)


def test_an_augmentation_that_ends_in_a_tensor_is_told_so(train):
    tensors = "        from torchvision.transforms import ToTensor\n" + VIEWS.replace('"image")', '"image"), augment=ToTensor()')
    assert "without ToTensor" in refusal(Copy(train, [(VIEWS, tensors)]))


def test_an_edited_vote_is_scored_and_does_not_load(train):
    vote = '(logits["image"].softmax(1) + logits["text"].softmax(1)).argmax(1)'
    mine = Copy(train, [(vote, 'logits["text"].argmin(1)')], "train_ssr2.py")
    mine.flags = lambda out: train.flags("ssr2", out=train.folder / out)
    finished = mine()
    stored = np.load(finished.folder / "embeddings.npz")
    weight, gain = (finished.tensors[f"model.classifiers.text.{name}"].numpy() for name in ("weight", "gain"))
    logits = stored["text"][~stored["labelled"]] @ weight.T / np.linalg.norm(weight, axis=1) * gain
    assert logits.argmin(1).tolist() == [int(row["cluster"]) for row in finished.predictions]
    with pytest.raises(ValueError, match="your own Model"):
        ssr2_vlc.load(finished.folder)


def test_parameters_that_are_not_trained_are_named(train, capsys):
    unused = (TAILS, TAILS + "        self.border = nn.Parameter(torch.zeros(3))\n")
    late = ("\n        for epoch in", "        model.late = nn.Parameter(torch.ones(()))\n\n        for epoch in")
    Copy(train, [unused, late, (LOGITS, f"self.late * {LOGITS}")])()
    told = capsys.readouterr().err
    assert "got no gradient in the first epoch: border\n" in told and "are not in the optimiser: late\n" in told


@pytest.mark.parametrize("method", ["ssr2", "textgcd", "vlc", "gcd", "simgcd", "cms", "selex"])
def test_our_own_methods_train_all_their_parameters_and_load(method, train, capsys):
    train("vlc" if method == "vlc" else "ssr2", "--method", method, "--epochs", 1)
    told = capsys.readouterr().err
    assert "trainable parameters" not in told and "cannot rebuild" not in told


@pytest.mark.parametrize("flags", ["--method gcd --representation ssr2", "--image-branch none --text-pooling mean"])
def test_with_nothing_to_train_the_run_stops_in_one_line(flags, train):
    assert "nothing is trained" in refusal(train, "vlc", *flags.split(), "--encoder-lr", 0)


def test_dropout_resumes_as_if_unbroken_and_is_off_in_the_score(train):
    dropout = (TAILS, TAILS + "        self.dropout = nn.Dropout(0.5)\n"), (LOGITS, 'self.classifiers["image"](self.dropout(z))')
    plain, mine = Copy(train)("--epochs", 4, out="plain"), Copy(train, dropout)
    unbroken = mine("--epochs", 4)
    assert mine.stopped_and_resumed("--epochs", 4).same_weights(unbroken) and not unbroken.same_weights(plain)
    again = ssr2_vlc.load(unbroken.folder, cache_dir=train.cache).predict(row["path"] for row in unbroken.predictions)
    assert names(again) == names(unbroken.predictions)


@pytest.mark.parametrize(
    "kind", ["MultiStepLR(optimizer, [3])", "OneCycleLR(optimizer, 0.1, 5)", "LambdaLR(optimizer, lambda e: 0.5**e)"]
)
def test_a_scheduler_is_resumed_or_else_asked_for(kind, train):
    edits = [
        ("\n        for epoch in", f"        scheduler = torch.optim.lr_scheduler.{kind}\n\n        for epoch in"),
        ("            training.set_rates(optimizer, s, epoch)\n", ""),
        ("            run.checkpoint(", "            scheduler.step()\n            run.checkpoint("),
    ]
    mine = Copy(train, edits)
    assert "run.resume(model, optimizer, scheduler)" in refusal(mine, out="forgotten")
    mine.edit(("run.resume(model, optimizer)", "run.resume(model, optimizer, scheduler)"))
    assert mine.stopped_and_resumed("--epochs", 4).same_weights(mine("--epochs", 4))


def test_each_term_has_its_own_mean():
    log = training.LossLog(mock.Mock(epochs=1))
    log.start(0, 4)
    for terms in [{"a": 1.0}, {"b": 100.0}, {"b": 200.0, "c": 2.0}, {"a": 3.0}]:
        log.add({name: torch.tensor(value) for name, value in terms.items()})
    assert log.means(torch.nn.Linear(1, 1)) | {"seconds": 0} == {"loss": 76.5, "a": 2, "b": 150, "c": 2, "seconds": 0}


def test_a_head_from_the_top_level_models_file_loads(train):
    mine = Copy(train, [("from ssr2_vlc.models import", "from models import")], "ssr2_vlc/baselines/cms.py")
    finished = mine()
    stored = np.load(finished.folder / "embeddings.npz")
    z = ssr2_vlc.load(finished.folder, cache_dir=train.cache).embed(stored["paths"].tolist())
    np.testing.assert_allclose(z["image"], stored["image"], atol=1e-5)


def test_an_edited_method_is_a_new_run_and_undoing_the_edit_finds_the_old_one(train, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    mine, change = Copy(train), ("z = F.normalize(h, dim=1)", "z = F.normalize(h + 1, dim=1)")

    def folder():
        flags = mine.flags()
        del flags[flags.index("--out") : flags.index("--out") + 2]
        with mock.patch.dict(sys.modules, mine=mine.module):
            mine.module.main(flags)
        return capsys.readouterr().out.split("open ")[1].rpartition("/")[0]

    first = folder()
    before = snapshot(tmp_path / "runs")
    mine.edit(change)
    assert folder() == f"{first}-2" and snapshot(tmp_path / "runs").items() > before.items()
    assert "before the method's code was edited" in refusal(mine, out=first)
    mine.edit(change[::-1], ("WARM_UP = 11", "WARM_UP = 11  # a comment"))
    assert folder() == first


def released(file):
    shown = subprocess.run(["git", "show", f"881b81b:{file}"], cwd=ROOT, capture_output=True, encoding="utf-8")
    if shown.returncode:
        pytest.skip("needs commit 881b81b in the git history")
    return shown.stdout


@pytest.mark.parametrize("method", ["cms", "selex"])
@pytest.mark.slow
def test_a_copy_from_the_last_release_runs_as_today_s_file_does(method, train):
    old = Copy(train, text=released(f"ssr2_vlc/baselines/{method}.py"))("--curves")
    new = train("vlc", "--method", method, "--retriever", "", "--encoder-lr", 0.001, "--curves")
    assert old.same_weights(new) and old.predictions == new.predictions and old.results["curves"] == new.results["curves"]
    assert len(ssr2_vlc.load(old.folder, cache_dir=train.cache).predict(old.predictions[0]["path"])) == 1


@pytest.mark.parametrize("file", ["train_ssr2", "train_vlc", *(f"ssr2_vlc/baselines/{x}" for x in ("gcd", "simgcd", "frozen"))])
def test_any_other_copy_from_the_last_release_stops_with_the_upgrade_step(file, train):
    assert "CHANGELOG.md" in refusal(Copy, train, text=released(f"{file}.py"))
