"""The examples of docs/extending.md, pasted into a copy of the checkout as the page says."""

import re
import shutil
import subprocess
import textwrap

from helpers import ROOT, Finished, copy_of_the_checkout, edit
from processes import succeed

DRIVER = """
import runpy, sys
from ssr2_vlc.outputs import report
report.flatten = lambda z: z[:, :2]
for sys.argv in commands:
    runpy.run_path(sys.argv[0], run_name="__main__")
exec(example)
assert (z[0] - z[1]).abs().max() < 1e-6
"""


def commands_of(shell_text, folder):
    shown = subprocess.run(["bash", "-c", f'python() {{ echo "$@"; }}\n{shell_text}'], cwd=folder, capture_output=True, text=True)
    return [line.split() for line in shown.stdout.splitlines()]


def test_every_example_runs(train, colours, tmp_path):
    page = (ROOT / "docs/extending.md").read_text(encoding="utf-8")
    assert not re.search(r"^ {4}", re.sub(r"(?s)```.*?```", "", page), re.MULTILINE)  # no example outside a fence
    loop, from_python, loss, flag, term, lora, dataset = re.findall(r"(?s)```\w+\n(.*?)```", page)

    code = copy_of_the_checkout(tmp_path / "code")
    for file, line, example, depth in [
        ("losses.py", "def coding_rate(", loss, 0),
        ("ssr2_vlc/config/settings.py", "    nu: float", flag, 4),
        ("train_ssr2.py", "    return terms\n", term, 4),
        ("ssr2_vlc/features/__init__.py", "        tower.to(self.device", lora, 8),
        ("data.py", "class MissingData(", dataset, 0),
    ]:
        edit(code / file, line, textwrap.indent(example, " " * depth) + line)
    photos = sorted(colours.glob("train/*/*"))
    (tmp_path / "train.txt").write_text("".join(f"{photos[i % 48]} moth{i // 4}\n" for i in range(160)))
    shutil.copy(photos[0], code / "bird.jpg")

    folders = [code / f"runs/my-loss-cub-seed{seed}" for seed in range(3)]
    for folder in folders:
        folder.mkdir(parents=True)
    *seeds, table = commands_of(loop, code)
    moths = ["--dataset", "moths", "--data-root", tmp_path]
    for command, folder in zip(seeds, folders, strict=True):
        command += train.flags(
            "ssr2", "--uniformity", 0.5, "--epochs", 1, "--batch-size", 80, "--views", 1, out=folder, data=moths
        )
    example = from_python.replace('device="cpu"', f'device="cpu", cache_dir="{tmp_path}"')
    output = succeed(f"commands = {[*seeds, table]!r}\nexample = {example!r}{DRIVER}", folder=code)
    assert re.search(r"my-loss \(ssr2\) +3 ", output) and output.endswith("torch.Size([128, 32])\n")

    first, second = map(Finished, folders[:2])
    assert first.log[0]["uniformity"] < 0 and (first.results["n_old"], first.results["k"]) == (20, 40)
    for layer in (f"model.tails.{modality}.block.{name}" for modality in ("image", "text") for name in "qkv"):
        assert first.tensors[f"{layer}.lora_B.default.weight"].any()
        assert first.tensors[f"{layer}.base_layer.weight"].equal(second.tensors[f"{layer}.base_layer.weight"])
