"""figures.py, and the scripts that run experiments."""

import ast
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, paint_classes, parsed, refusal
from PIL import Image

import figures
from scripts import fit_discovery, score_discovery, shapes, subset
from ssr2_vlc import data
from ssr2_vlc import eval as tables
from ssr2_vlc.run import figures as drawing


def test_a_benchmark_of_the_labelled_images_holds_no_other(tmp_path):
    paint_classes(tmp_path / "all" / "train", classes=5, each=8)
    subset.main([str(tmp_path / "all"), str(tmp_path / "part"), "--labelled-of", "3"])

    whole = data.load_split("folder", tmp_path / "all", 3)
    labelled = {Path(path).parts[-2:] for path in np.array(whole.paths)[whole.labels >= 0]}
    linked = {file.parts[-2:] for file in (tmp_path / "part").rglob("*.png")}
    assert len(linked) == 12
    assert linked == labelled


@pytest.mark.parametrize(
    ("flags", "cure"),
    [
        ("--labelled-of 0", "from 1 to the 2"),
        ("--labelled-of 3", "from 1 to the 2"),
        ("--classes 3", "from 1 to the 2"),
        ("--labelled-of 1 --each 1", "no other flag"),
    ],
)
def test_a_subset_that_cannot_be_made_is_refused(flags, cure, tmp_path):
    paint_classes(tmp_path / "all" / "train", classes=2, each=2)
    (tmp_path / "all/train/.thumbnails").mkdir()
    assert cure in refusal(subset.main, [str(tmp_path / "all"), str(tmp_path / "part"), *flags.split()])
    assert not (tmp_path / "part").exists()


def test_the_scoring_command(weights, tmp_path, capsys):
    for seed in (0, 1):
        paint_classes(tmp_path / f"sets/{seed}/train", 6, 10, seed)
    encoders = f"{weights / 'siglip'},{weights / 'dinov2'}@28"
    flags = tmp_path / "sets", "--encoders", encoders, "--device", "cpu", "--cache-dir", tmp_path / "cache"
    score_discovery.main([*map(str, flags), "--conditions", *shapes.SHAPES, "messy", *score_discovery.TRIALS])
    means = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| mean")]
    assert len(means) == 15 and float(means[0][1]) > 90


def test_the_fitted_weights_count_distance_against_a_merge_and_agreement_for_confidence(weights, tmp_path, capsys):
    paint_classes(tmp_path / "sets/one/train", 6, 10)
    flags = tmp_path / "sets", "--encoders", weights / "siglip", "--device", "cpu", "--cache-dir", tmp_path / "cache"
    fit_discovery.main([*map(str, flags), "--draws", "1"])
    printed = dict(line.split(" = ") for line in capsys.readouterr().out.splitlines())
    found = {name: ast.literal_eval(value) for name, value in printed.items()}
    assert found["WEIGHTS"]["distance"] < 0 < found["WEIGHTS"]["links"] and found["EVIDENCE_WEIGHTS"][1] > 0


def test_figures(shared_trainer, tmp_path):
    ssr2 = [str(shared_trainer("ssr2", "--curves", "--eps", eps, "--name", f"eps{eps}").folder) for eps in (0.2, 0.5)]
    vlc = [str(shared_trainer("vlc").folder)]
    runs = tables.read_runs(map(type(tmp_path), ssr2))
    assert drawing.sweep(runs, "eps", ["all"]).axes[0].lines[0].get_xydata().tolist() == [
        [0.2, runs[0]["all"]],
        [0.5, runs[1]["all"]],
    ]
    assert drawing.sweep(runs, "eps", ["all"]).axes[0].get_xticks().tolist() == [0.2, 0.5]
    assert drawing.curves(runs, ["all"]).axes[0].lines[0].get_xydata()[-1].tolist() == [2, runs[0]["all"]]
    for kind, folders in {"sweep": ssr2, "curves": ssr2, "tsne": ssr2, "k": vlc, "words": vlc}.items():
        figures.main([kind, *folders, "--out", str(tmp_path / f"{kind}.png")])
        assert len(Image.open(tmp_path / f"{kind}.png").getcolors(10**6)) > 50
    figures.main(["curves", *ssr2, "--out", str(tmp_path / "curves.pdf")])
    assert b"/CIDFontType2" in (pdf := (tmp_path / "curves.pdf").read_bytes()) and b"/Type3" not in pdf
    assert "--curves" in refusal(figures.main, ["curves", *vlc, "--out", str(tmp_path / "x.png")])


def test_the_experiment_script_gives_every_run_to_its_script_which_checks_a_finished_one(tmp_path):
    recorder = tmp_path / "python"
    recorder.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/calls\n')
    recorder.chmod(0o755)
    (tmp_path / "cub-ssr2-seed0").mkdir()
    (tmp_path / "cub-ssr2-seed0/results.json").touch()
    script = ROOT / "scripts/experiments.sh"
    names = subprocess.run([script], capture_output=True, text=True).stderr.split(":")[-1].split()
    for name in names:
        subprocess.run(
            [script, name, "--epochs", "3"], env=os.environ | {"PYTHON": str(recorder), "RUNS": str(tmp_path)}, check=True
        )
    calls = [line.split() for line in (tmp_path / "calls").read_text().splitlines()]
    commands = [parsed(call[0].split("train_")[-1][:-3], call[1:]) for call in calls if "/train_" in call[0]]
    by_folder = {s.out: s for s in commands}
    assert all(s == by_folder[s.out] and s.epochs in (3, 0) for s in commands)
    assert str(tmp_path / "cub-ssr2-seed1") in by_folder and str(tmp_path / "cub-ssr2-seed0") in by_folder
    for figure, dataset in {"consistency.png": "scars", "tsne.png": "pets"}.items():
        (call,) = (call for call in calls if call[-1].endswith(figure))
        assert {Path(part).name.split("-")[0] for part in call if "-seed" in part} == {dataset}
    assert len(names) == sum(call[0].endswith("eval.py") for call in calls) > 10
