"""The examples of docs/extending.md, pasted into a copy of the checkout as the page says. test_edits.py has its diffs."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import textwrap
from unittest import mock

import pytest
from helpers import ROOT, Finished, command, copy_of_the_checkout, edit, refusal, succeed

import ssr2_vlc
import train_vlc

DRIVER = """
import os, runpy, sys
for sys.argv in commands:
    runpy.run_path(sys.argv[0], run_name="__main__")
os.remove("mine.py")
exec(example)
assert (z[0] - z[1]).abs().max() < 1e-6
"""


def commands_of(shell_text, folder):
    shown = subprocess.run(["bash", "-c", f'python() {{ echo "$@"; }}\n{shell_text}'], cwd=folder, capture_output=True, text=True)
    return [line.split() for line in shown.stdout.splitlines()]


def test_every_example_runs(train, colours, tmp_path):
    page = (ROOT / "docs/extending.md").read_text(encoding="utf-8")
    assert not re.search(r"^ {4}", re.sub(r"(?s)```.*?```", "", page), re.MULTILINE)  # no example outside a fence
    copy, flag, term, optimizer, loop, _, from_python, lora, dataset = re.findall(r"(?s)```(?:bash|python)\n(.*?)```", page)

    code = copy_of_the_checkout(tmp_path / "code")
    subprocess.run(copy, shell=True, cwd=code, check=True)
    for file, line, example, depth in [
        ("mine.py", "    knn: int", flag, 4),
        ("mine.py", "                optimizer.zero_grad()", term, 16),
        ("mine.py", "\n        for epoch in", optimizer, 8),
        ("ssr2_vlc/features/towers.py", "        for note in tower.notes", lora, 8),
        ("data.py", "def missing(", dataset, 0),
    ]:
        edit(code / file, line, textwrap.indent(example, " " * depth) + line)
    photos = sorted(colours.glob("train/*/*"))
    (tmp_path / "train.txt").write_text("".join(f"{photos[i % 48]} moth{i // 4}\n" for i in range(160)))
    shutil.copy(photos[0], code / "bird.jpg")

    folders = [code / f"runs/mine-cub-seed{seed}" for seed in range(3)]
    for folder in folders:
        folder.mkdir(parents=True)
    *seeds, table = commands_of(loop, code)
    moths = ["--dataset", "moths", "--data-root", tmp_path]
    for words, folder in zip(seeds, folders, strict=True):
        words += train.flags("vlc", "--retriever", "", "--batch-size", 80, "--views", 1, out=folder, data=moths)
    example = from_python.replace('device="cpu"', f'device="cpu", cache_dir="{tmp_path}"')
    output = succeed(f"commands = {[*seeds, table]!r}\nexample = {example!r}{DRIVER}", folder=code)
    assert re.search(r"\nmine .*--uniformity 0.5.* +3 ", output) and output.endswith("torch.Size([128, 32])\n")

    first, second = map(Finished, folders[:2])
    assert first.log[0]["uniformity"] < 0 and (first.results["n_old"], first.results["k"]) == (20, 40)
    assert first.results["settings"]["method"] == "mine" and any(name.endswith("exp_avg_sq") for name in first.tensors)
    for layer in (f"model.tails.image.block.{name}" for name in "qkv"):
        assert first.tensors[f"{layer}.lora_B.default.weight"].any()
        assert first.tensors[f"{layer}.base_layer.weight"].equal(second.tensors[f"{layer}.base_layer.weight"])


@pytest.mark.parametrize("original", ["ssr2_vlc/baselines/gcd.py", "ssr2_vlc/baselines/simgcd.py", "train_ssr2.py"])
def test_a_copy_anywhere_runs_under_its_own_name_and_its_run_predicts_without_it(original, train, tmp_path):
    file = shutil.copy(ROOT / original, tmp_path / "ours.py")
    with mock.patch.object(sys, "argv", ["", *train.flags("ssr2", out=tmp_path / "run")]):
        runpy.run_path(str(file), run_name="__main__")
    file.unlink()
    finished, run = Finished(tmp_path / "run"), ssr2_vlc.load(tmp_path / "run", cache_dir=train.cache)
    assert (run.settings.method, run.settings.eps) == ("ours", 0.5)
    again = run.predict(row["path"] for row in finished.predictions)
    assert [row["name"] for row in again] == [row["name"] for row in finished.predictions]


def test_a_method_s_own_flag_makes_another_run(train, tmp_path):
    flags = "--method", "cms", "--retriever", ""
    assert train("vlc", *flags, "--knn", 3, out=tmp_path / "run").results["changes"]["knn"] == 3
    assert "--knn 3, not 5" in refusal(train, "vlc", *flags, "--knn", 5, out=tmp_path / "run")


def test_a_round_after_a_baseline_s_goes_to_that_baseline(train, colours, tmp_path):
    photos = ["--labelled", colours / "train", "--unlabelled", colours / "test"]
    first = train("vlc", "--method", "cms", "--knn", 3, "--retriever", "", data=photos)
    shown = json.loads(re.search('id="run">(.*?)</script>', (first.folder / "report.html").read_text("utf-8"))[1])["command"]
    _, script, *flags = shlex.split(shown)
    assert script == train_vlc.__file__
    train_vlc.main([*flags, "--out", str(tmp_path / "second")])
    assert Finished(tmp_path / "second").results["settings"].items() >= {"method": "cms", "knn": 3}.items()


def test_copies_in_the_baselines_folder_are_methods_of_their_own_names(train, tmp_path):
    code = copy_of_the_checkout(tmp_path / "code")
    folder = code / "ssr2_vlc/baselines"
    shutil.copy(code / "train_ssr2.py", folder / "mine.py")
    shutil.copy(folder / "frozen.py", folder / "still.py")
    edit(folder / "still.py", "        run.resume(model)\n", "        run.resume(model)\n        print('the copy')\n")
    (folder / "unfinished.py").write_text("def main(:")
    methods = "mine", "kmeans", "still"
    runs = [command("train_vlc", train.flags("ssr2", "--method", method, out=tmp_path / method)) for method in methods]
    assert succeed("; ".join(runs), folder=code).count("the copy") == 1
    mine, kmeans, still = (Finished(tmp_path / method) for method in methods)
    assert mine.same_weights(train.loop("ssr2")) and kmeans.predictions == still.predictions
    assert [run.results["settings"]["method"] for run in (mine, kmeans, still)] == list(methods)
