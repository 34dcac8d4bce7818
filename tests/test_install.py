"""Files copied alone, and the wheel."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from helpers import ROOT, Finished, read_csv

PIP = sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet"


@pytest.mark.parametrize("name", ["losses", "rta", "models", "data", "eval", "encoders"])
def test_a_file_imports_alone(name, tmp_path):
    shutil.copy(ROOT / f"{name}.py", tmp_path)
    done = subprocess.run(
        [sys.executable, "-E", "-c", f"import {name}; print({name}.__file__)"], cwd=tmp_path, capture_output=True
    )
    assert done.stdout.decode().strip() == str(tmp_path.resolve() / f"{name}.py"), done.stderr


def test_the_wheel_s_scripts_run_outside_the_checkout(train, tmp_path):
    subprocess.run([*PIP, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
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
    script("gcd-predict", "ssr2", train.colours / "test/class1", "--out", "new.csv", "--cache-dir", "cache", "--device", "cpu")
    assert [row["name"] for row in read_csv(tmp_path / "new.csv")] == ["class1"] * 4
