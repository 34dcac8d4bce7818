"""Files copied alone, and the three ways to install."""

import math
import shutil
import subprocess
import sys
import zipfile

import pytest
from helpers import ROOT, Finished, copy_of_the_checkout, edit, read_csv, succeed

pytestmark = pytest.mark.slow
PIP = sys.executable, "-m", "pip", "--disable-pip-version-check", "--quiet"


HASH = "import train_{0}; from ssr2_vlc import source; print(source.code_hash(train_{0}.Settings.file))"
COMMANDS = ["train-ssr2", "train-vlc", "gcd-discover", "gcd-predict", "gcd-eval"]
# For each stand-alone file, an expression and its value, worked out by hand.
ALONE = {
    "losses": ("float(losses.coding_rate(torch.eye(2), eps=1))", math.log(2)),
    "rta": ("int(rta.nearest(torch.tensor([[0.6, 0.8]]), torch.eye(2), 1))", 1),
    "models": ("float(models.ProjectionHead(4, 3, 8)(torch.ones(1, 4)).norm())", 1),
    "data": ("data.describe(data.load_split('digits'))['labelled']", 450),
    "eval": ("eval.cluster_accuracy([0, 0, 1, 1], [5, 5, 5, 2], [True] * 4)[0]", 75),
    "cluster": ("int(cluster.kmeans(torch.eye(2).repeat(2, 1), 2, torch.tensor([1, -1, -1, -1]))[0][2])", 1),
}


def python(code, **options):
    done = subprocess.run([sys.executable, "-E", "-W", "ignore", "-c", code], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_each_stand_alone_file_computes_with_nothing_beside_it(tmp_path):
    lines = ["import sys, torch", "assert not __import__('importlib.util').util.find_spec('ssr2_vlc')"]
    for name, (expression, _) in ALONE.items():
        (tmp_path / name).mkdir()
        shutil.copy(ROOT / f"{name}.py", tmp_path / name)
        lines += [
            f"sys.path[0] = {str(tmp_path / name)!r}",
            f"import {name}",
            f"print({expression})",
            f"del sys.modules['{name}']",
        ]
    printed = succeed("\n".join(lines), folder=tmp_path).split()
    assert list(map(float, printed)) == pytest.approx([value for _, value in ALONE.values()])


def install(site, *what):
    subprocess.run([*PIP, "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", site, *what], check=True)
    assert sorted(file.name for file in (site / "bin").iterdir()) == sorted(COMMANDS)


def test_a_wheel_holds_the_checkout_s_files_and_runs_outside_it(cold, tmp_path):
    checkout = copy_of_the_checkout(tmp_path / "checkout")
    (checkout / "my_plots.py").write_text("import data")
    subprocess.run([*PIP, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, checkout], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name: archive.read(name) for name in archive.namelist() if ".dist-info/" not in name}
    ours = {
        str(file.relative_to(checkout)): file for file in checkout.glob("ssr2_vlc/**/*.*") if file.suffix not in (".pyi", ".pyc")
    }
    ours |= {f"ssr2_vlc/{file.name}": file for file in checkout.glob("*.py") if file.stem not in ("my_plots", "bench")}
    assert shipped == {name: file.read_bytes() for name, file in ours.items()}

    site = tmp_path / "site"
    install(site, wheel)
    (tmp_path / "data.py").write_text("raise ImportError('a module of the user with the same name')")
    flags = {method: cold.flags(method, out=tmp_path / method, small=True) for method in ("ssr2", "vlc")}
    photos_flags = ["--labelled", str(cold.colours / "train"), "--unlabelled", str(cold.colours / "test"), "--retriever", ""]
    local = ["--cache-dir", "cache", "--device", "cpu"]
    calls = {
        "train-ssr2": flags["ssr2"],
        "train-vlc": flags["vlc"],
        "gcd-discover": [*photos_flags, *local, "--encoders", f"{cold.weights / 'dinov2'}@28", "--out", "sorted"],
        "gcd-predict": ["ssr2", str(cold.colours / "test/class1"), "--out", "new.csv", *local],
        "gcd-eval": ["--published", "flowers"],
    }
    code = f"""
import contextlib, runpy, sys
sys.path.append({str(site)!r})
for name, flags in {calls!r}.items():
    sys.argv = [name, *flags]
    try:
        runpy.run_path({str(site / "bin")!r} + "/" + name, run_name="__main__")
    except SystemExit as end:
        assert not end.code, end.code
"""
    code += """
import json, re, shlex
page = open("sorted/report.html", encoding="utf-8").read()
_, option, module, *sys.argv[1:] = shlex.split(json.loads(re.search('id="run">(.*?)</script>', page)[1])["command"])
assert option == "-m"
runpy.run_module(module, run_name="__main__")
"""
    assert "93.5 ± 0.4" in python(code, cwd=tmp_path)
    for method in flags:
        installed = Finished(tmp_path / method)
        assert installed.same_weights(cold.loop(method, small=True))  # though that process hashes strings in another order
        result = installed.results
        assert result["all"] >= 95 and result["code"] == succeed(HASH.format(method)).strip()
    assert all(f"/{row['name']}/" in row["path"] for row in Finished(tmp_path / "sorted").predictions)
    assert Finished(tmp_path / "discover-test-seed0").predictions == Finished(tmp_path / "sorted").predictions
    assert [row["name"] for row in read_csv(tmp_path / "new.csv")] == ["class1"] * 4


def test_a_git_url_and_an_editable_install_claim_one_name_and_the_latter_follows_edits(tmp_path):
    checkout = copy_of_the_checkout(tmp_path / "checkout")
    author = "-c", "user.name=test", "-c", "user.email=test@example.org"
    for command in (["init", "-q"], ["add", "."], [*author, "commit", "-qm", "all"]):
        subprocess.run(["git", *command], cwd=checkout, check=True)
    install(tmp_path / "from-git", f"git+{checkout.as_uri()}")
    install(tmp_path / "editable", "--editable", checkout)
    edit(checkout / "losses.py", "import math", "import math\nEDITED = True")

    code = """
import importlib.util, site, sys
for folder in {folders!r}:
    site.addsitedir(folder)
    from ssr2_vlc import losses
    print(hasattr(losses, "EDITED"), any(map(importlib.util.find_spec, ["losses", "data", "train_ssr2", "scripts"])))
    sys.path.remove(folder)
    del sys.modules["ssr2_vlc"], sys.modules["ssr2_vlc.losses"]
"""
    folders = [str(tmp_path / name) for name in ("from-git", "editable")]
    assert python(code.format(folders=folders), cwd=tmp_path).splitlines() == ["False False", "True False"]
