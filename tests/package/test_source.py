"""The hash of the code that made a run."""

import shutil

import pytest
from helpers import copy_of_the_checkout, edit, read_csv, succeed

import predict
from ssr2_vlc import eval as tables

HASH = """
from pathlib import Path
from ssr2_vlc import source
print(source.code_hash(Path({0!r}).resolve()))
"""


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """In which train_ssr2.py imports a module of the user's, which imports another."""
    folder = copy_of_the_checkout(tmp_path_factory.mktemp("source") / "checkout")
    edit(
        folder / "train_ssr2.py",
        "import torch\n",
        "import torch\nfrom adaptive_loss import WEIGHT\nfrom ssr2_vlc import myloss\n",
    )
    (folder / "myloss.py").write_text("POWER = 1")
    (folder / "adaptive_loss.py").write_text("from mine.values import WEIGHT")
    (folder / "mine").mkdir()
    (folder / "mine/values.py").write_text("WEIGHT = 1")
    (folder / "plots.py").write_text("DPI = 1")
    return folder, succeed(HASH.format("train_ssr2.py"), folder=folder)


@pytest.mark.parametrize(
    ("edits", "splits"),
    [
        ([("train_ssr2.py", "MUTUAL = 16", "MUTUAL = 17")], True),
        ([("losses.py", "compression = 2 * compression", "compression = 3 * compression")], True),
        ([("ssr2_vlc/discovery/space.py", "NEIGHBOURS = 6", "NEIGHBOURS = 7")], True),
        ([("myloss.py", "POWER = 1", "POWER = 2")], True),
        ([("mine/values.py", "WEIGHT = 1", "WEIGHT = 2")], True),
        (
            [
                ("eval.py", "# Tables\n", ""),
                ("losses.py", "Expansion R(Z)", "The expansion R(Z)"),
                ("train_vlc.py", "tokens.split(8 ", "tokens.split(4 "),
                ("ssr2_vlc/baselines/cms.py", "flag(8,", "flag(9,"),
                ("plots.py", "DPI = 1", "DPI = 2"),
            ],
            False,
        ),
    ],
)
def test_the_hash_covers_the_method_the_library_and_what_it_imports(edits, splits, checkout, tmp_path):
    folder = shutil.copytree(checkout[0], tmp_path / "edited", ignore=shutil.ignore_patterns("__pycache__"))
    for file, old, new in edits:
        edit(folder / file, old, new)
    assert (succeed(HASH.format("train_ssr2.py"), folder=folder) != checkout[1]) == splits


def test_runs_of_other_code_are_kept_apart_and_a_flag_that_has_gone_is_passed_over(train, tmp_path, capsys):
    def seeds_by_row(*arguments):
        capsys.readouterr()
        tables.main([*map(str, arguments), "--format", "csv"])
        (tmp_path / "table.csv").write_text(capsys.readouterr().out)
        return sorted(row["seeds"] for row in read_csv(tmp_path / "table.csv"))

    finished = [train("ssr2", "--seed", seed) for seed in range(3)]
    folders = [run.folder for run in finished]
    for name in ("config.json", "results.json"):
        edit(folders[1] / name, '"epochs": 2,', '"epochs": 2, "gamma": 1.0,', count=1)
        edit(folders[2] / name, finished[2].results["code"], "00000000")
        edit(folders[2] / name, finished[2].results["library"], "11111111")  # as after an upgrade
    assert seeds_by_row(*folders) == ["0 1", "2"] and seeds_by_row(*folders, "--mix-code") == ["0 1 2"]

    out = tmp_path / "new.csv"
    predict.main([str(folders[1]), str(train.colours / "test"), "--out", str(out), "--cache-dir", str(tmp_path / "cache")])
    assert len(read_csv(out)) == 24
    train("ssr2", "--seed", 1, out=folders[1])
    assert "warning" not in capsys.readouterr().err
    train("ssr2", "--seed", 2, out=folders[2])
    assert "trained with other code" in capsys.readouterr().err


def test_going_on_in_a_named_folder_after_an_edit_warns_and_records_both_versions(train, capsys):
    first = train("ssr2")
    (first.folder / "results.json").unlink()
    edit(first.folder / "config.json", first.results["code"], "00000000")
    assert train("ssr2", out=first.folder).results["code"] == f"00000000+{first.results['code']}"
    assert "warning: the code has changed" in capsys.readouterr().err
