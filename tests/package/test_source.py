"""The hash of the code that made a run."""

import pytest
from helpers import copy_of_the_checkout, edit, read_csv

import predict
from ssr2_vlc import eval as tables
from ssr2_vlc import source
from ssr2_vlc.config import Settings
from ssr2_vlc.config.presets import RULES


@pytest.mark.parametrize(
    ("file", "old", "new", "splits"),
    [
        ("losses.py", "compression = 2 * compression", "compression = 3 * compression", "cub adaptive photos"),
        ("losses.py", "# Rate reduction", "# Coding rates", ""),
        ("losses.py", "import math", "import math\nimport my_loss", "cub adaptive photos"),
        ("eval.py", "100 * float(nmi)", "float(nmi)", "cub adaptive photos"),
        ("eval.py", "midrule", "hline", ""),
        ("ssr2_vlc/config/settings.py", "    seed: int =", '    gamma: float = flag(1.0, "mine")\n    seed: int =', ""),
        ("ssr2_vlc/config/settings.py", "contrastive_weight or self", "contrastive_weight and self", "cub adaptive photos"),
        ("ssr2_vlc/discovery/space.py", "NEIGHBOURS = 6", "NEIGHBOURS = 7", "adaptive photos"),
        ("ssr2_vlc/photos/labels.py", '"breed", ', "", "photos"),
        ("ssr2_vlc/photos/exporting.py", "[:200]", "[:100]", ""),
        ("ssr2_vlc/outputs/report.py", "POINTS = 1200", "POINTS = 100", ""),
        ("train_vlc.py", "tokens.split(8 ", "tokens.split(4 ", ""),
    ],
)
def test_the_code_s_hash_covers_what_can_change_a_run_s_numbers(file, old, new, splits, tmp_path, monkeypatch):
    kinds = {
        "cub": Settings(dataset="cub"),
        "adaptive": Settings(dataset="cub", recipe="adaptive"),
        "photos": Settings(recipe="adaptive"),
    }
    before = {kind: source.code_hash(settings) for kind, settings in kinds.items()}
    checkout = copy_of_the_checkout(tmp_path / "checkout")
    (checkout / "my_loss.py").write_text("WEIGHT = 1")
    edit(checkout / file, old, new)
    monkeypatch.setattr("ssr2_vlc.__path__", [str(checkout / "ssr2_vlc"), str(checkout)])
    monkeypatch.setattr(source, "_hash", source._hash.__wrapped__)
    assert [kind for kind, settings in kinds.items() if source.code_hash(settings) != before[kind]] == splits.split()


def test_a_user_s_own_module_is_hashed_once_a_script_imports_it(tmp_path, monkeypatch):
    checkout = copy_of_the_checkout(tmp_path / "checkout")
    edit(checkout / "train_ssr2.py", "import functools", "import functools\nfrom my_loss import WEIGHT")
    monkeypatch.setattr("ssr2_vlc.__path__", [str(checkout / "ssr2_vlc"), str(checkout)])
    hashes = set()
    for weight in (1, 2):
        (checkout / "my_loss.py").write_text(f"WEIGHT = {weight}")
        hashes.add(source._hash.__wrapped__("train_ssr2", ()))
    assert len(hashes) == 2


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
    assert seeds_by_row(*folders) == ["0 1", "2"] and seeds_by_row(*folders, "--mix-code") == ["0 1 2"]

    out = tmp_path / "new.csv"
    predict.main([str(folders[1]), str(train.colours / "test"), "--out", str(out), "--cache-dir", str(tmp_path / "cache")])
    assert len(read_csv(out)) == 24
    train("ssr2", "--seed", 1, out=folders[1])
    assert "warning" not in capsys.readouterr().err
    train("ssr2", "--seed", 2, out=folders[2])
    assert "trained with other code" in capsys.readouterr().err


def test_going_on_after_an_edit_warns_and_records_both_versions(train, capsys):
    first = train("ssr2")
    (first.folder / "results.json").unlink()
    edit(first.folder / "config.json", first.results["code"], "00000000")
    assert train("ssr2", out=first.folder).results["code"] == f"00000000+{first.results['code']}"
    assert "warning: the code has changed" in capsys.readouterr().err


def test_a_method_s_rules_count_for_that_method_alone(monkeypatch):
    methods = Settings(dataset="cub"), Settings(dataset="cub", method="simgcd")
    before = list(map(source.code_hash, methods))
    monkeypatch.setitem(RULES, "ssr2", RULES["ssr2"]._replace(trains_gains=False))
    assert [source.code_hash(settings) == old for settings, old in zip(methods, before, strict=True)] == [False, True]
