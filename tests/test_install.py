"""Files copied alone, and the wheel."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from helpers import RELEASED_MODULES, ROOT, Finished, copy_of_the_checkout, read_csv

from run.source import source_hash
from scripts.build_wheel import with_relative_imports

PIP = sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet"


@pytest.mark.parametrize("name", ["losses", "rta", "models", "data", "eval", "cluster"])
def test_a_file_imports_alone(name, tmp_path):
    shutil.copy(ROOT / f"{name}.py", tmp_path)
    done = subprocess.run(
        [sys.executable, "-E", "-c", f"import {name}; print({name}.__file__)"], cwd=tmp_path, capture_output=True
    )
    assert done.stdout.decode().strip() == str(tmp_path.resolve() / f"{name}.py"), done.stderr


def test_the_encoders_folder_imports_alone(tmp_path):
    shutil.copytree(ROOT / "encoders", tmp_path / "encoders")
    command = [sys.executable, "-E", "-c", "import encoders; print(encoders.load_tower.__code__.co_filename)"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True)
    assert done.stdout.decode().strip() == str(tmp_path.resolve() / "encoders/loading.py"), done.stderr


def test_the_build_rewrites_indented_and_mixed_imports():
    source = "import os, data\ndef f():\n    from run.source import (\n        a,\n    )  # é\n"
    expected = "import os; from .. import data\ndef f():\n    from ..run.source import a  # é\n"
    source += "    import eval as e\n    'import data'\n"
    expected += "    from .. import eval as e\n    'import data'\n"
    assert with_relative_imports(source.encode(), {"data", "run", "eval"}, 2).decode() == expected


def test_the_wheel_s_scripts_run_outside_the_checkout(train, tmp_path):
    checkout = copy_of_the_checkout(tmp_path / "checkout")
    (checkout / "my_plots.py").write_text("import data")
    subprocess.run([*PIP, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, checkout], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    shipped = {name.split("/")[1].removesuffix(".py") for name in zipfile.ZipFile(wheel).namelist()}
    assert shipped >= set(RELEASED_MODULES) - {"bench"} and not shipped & {"my_plots", "bench", "scripts", "tests"}
    assert {name.split("/")[0].split("-")[0] for name in zipfile.ZipFile(wheel).namelist()} == {"ssr2_vlc"}
    site = tmp_path / "site"
    subprocess.run([*PIP, "install", "--no-deps", "--no-index", "--target", site, wheel], check=True)
    (tmp_path / "data.py").write_text("raise ImportError('a module of the user with the same name')")

    def script(name, *flags):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(site)])}
        subprocess.run([site / "bin" / name, *flags], cwd=tmp_path, env=environment, check=True)

    for method in ("ssr2", "vlc"):
        script(f"train-{method}", *train.flags(method, out=tmp_path / method, small=True))
        assert Finished(tmp_path / method).results["all"] >= 95
        assert Finished(tmp_path / method).results["code"] == source_hash(ROOT / f"train_{method}.py")
    script("gcd-predict", "ssr2", train.colours / "test/class1", "--out", "new.csv", "--cache-dir", "cache", "--device", "cpu")
    assert [row["name"] for row in read_csv(tmp_path / "new.csv")] == ["class1"] * 4
