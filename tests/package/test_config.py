"""Flags, their defaults and their checks."""

import re

import pytest
from helpers import ROOT, both_scripts, parsed

import train_ssr2
from ssr2_vlc import data


def test_each_dataset_s_defaults_are_the_documented_ones():
    page = (ROOT / "docs/training.md").read_text(encoding="utf-8")
    for name in (name for name, spec in data.DATASETS.items() if spec.layout != "nothing" and spec.total):
        ssr2, simgcd = (parsed("ssr2", ["--dataset", name, "--method", method]) for method in ("ssr2", "simgcd"))
        vlc, spec = parsed("vlc", ["--dataset", name]), data.DATASETS[name]
        cells = (
            f"`{name}`",
            f"{spec.old} / {spec.total}",
            ssr2.base_prompt or "none",
            f"{ssr2.teacher_start} to {ssr2.teacher_end}",
        )
        assert f"| {' | '.join(cells)} | {vlc.supervised_weight} | {simgcd.entropy_weight:.0f} |" in page
        assert (ssr2.epochs, ssr2.batch_size, ssr2.lr, ssr2.encoder_lr, ssr2.momentum, ssr2.views) == (200, 128, 0.1, 1e-3, 0, 0)
        assert (vlc.epochs, vlc.batch_size, vlc.encoder_lr, vlc.momentum, vlc.recipe) == (200, 256, 5e-5, 0.9, "paper")


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--labelled a",
        "--dataset cub --labelled a --unlabelled b",
        "--dataset cub --num-classes many",
        "--dataset cub --epochs -1",
        "--dataset cub --lr nan",
        "--dataset cub --method simcgd",
        "--dataset cub --method cms --epocs 3",
        "--dataset cub --alpha 2",
        "--dataset cub --recipe adaptive --start random",
        "--dataset cub --tags absent.csv",
    ],
)
def test_bad_flags_get_one_line(flags, capsys):
    with pytest.raises(SystemExit):
        train_ssr2.main(flags.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and "--" in line


@both_scripts
def test_flags_that_act_do_not_warn_and_curves_on_photos_do(script, capsys):
    parsed(script, ["--dataset", "cub", "--curves", "--lr", "1", "--views", "2", "--supervised-weight", "0.1"])
    assert not capsys.readouterr().err
    parsed(script, ["--labelled", "a", "--unlabelled", "b", "--curves"])
    assert "--curves has no effect on your own photos" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--preset siglip", (0.001, 0.001)),
        ("--preset siglip --recipe adaptive", (0.01, 0.001)),
        ("--preset paper", (0.001, 5e-5)),
        ("--preset clip", (0.001, 5e-5)),
        ("--preset paper --recipe adaptive", (0.01, 5e-5)),
        ("--preset clip --recipe adaptive", (0.01, 0.001)),  # for two epochs
    ],
)
def test_vlc_departs_from_the_paper_s_rates_only_where_they_are_known_to_fail(flags, expected):
    chosen = parsed("vlc", ["--dataset", "flowers", *flags.split()])
    assert (chosen.lr, chosen.encoder_lr) == expected and chosen.residual == "on"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--preset paper", ("random", 200)),
        ("--preset clip", ("clusters", 30)),
        ("--preset siglip --method textgcd", ("clusters", 30)),
        ("--preset clip --recipe adaptive", ("clusters", 5)),
        ("--preset small --recipe paper", ("random", 20)),
    ],
)
def test_the_cpu_presets_start_from_clusters(flags, expected):
    chosen = parsed("ssr2", ["--dataset", "flowers", *flags.split()])
    assert (chosen.start, chosen.epochs) == expected


def test_the_clip_preset_retrieves_with_siglip_2_but_for_vlc():
    flags = ["--dataset", "flowers", "--preset", "clip", "--method"]
    retrievers = [parsed(script, [*flags, method]).retriever for script, method in [("ssr2", "ssr2"), ("ssr2", "textgcd")]]
    assert retrievers == ["google/siglip2-base-patch16-224"] * 2
    assert parsed("vlc", [*flags, "vlc"]).retriever == "backbone" and not parsed("vlc", [*flags, "gcd"]).retriever


def test_help_has_the_method_s_flags_and_then_those_for_photos(capsys):
    with pytest.raises(SystemExit):
        train_ssr2.main(["--help"])
    general, own, photos = re.split(r"\nthis method:|\nyour own photos:", capsys.readouterr().out.split("\noptions:")[1])
    assert "  --epochs" in general and "  --eps" in own and "  --recipe" in own and "  --previous" in photos
