import csv
import importlib
import itertools
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import clip
import numpy as np
import pytest
import torch
from PIL import Image

import discover
import train_ssr2
import train_vlc
from ssr2_vlc import storage
from ssr2_vlc.parsing import baseline_modules, parse
from ssr2_vlc.photos import sorting
from ssr2_vlc.run import writing

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
COLOURS = [(230, 30, 30), (30, 230, 30), (30, 30, 230), (230, 230, 30), (230, 30, 230), (30, 230, 230)]
LAYERS = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 64}
# The process dies without warning in the middle of writing its third checkpoint.
DYING = """
import itertools, os, signal
from ssr2_vlc import files, storage
from ssr2_vlc.run import experiment
experiment.SLOW_CHECKPOINT = 1000
write, writes = files.write, itertools.count(1)
def dying(file, *parts, **options):
    if file.name == storage.CHECKPOINT and next(writes) == 3:
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    write(file, *parts, **options)
files.write = dying
"""
both_scripts = pytest.mark.parametrize("script", ["ssr2", "vlc"])


def parsed(script, flags):
    """The settings of a command, from whichever file runs its method."""
    flags = list(map(str, flags))
    kind = {"ssr2": train_ssr2, "vlc": train_vlc, "discover": sorting}[script].Settings
    methods = [method for flag, method in itertools.pairwise(flags) if flag == "--method"]
    if methods and methods[-1] in baseline_modules():
        kind = importlib.import_module(baseline_modules()[methods[-1]]).Settings
    return parse(kind, flags)


def at_once(*programs, folder=ROOT):
    """Run some Python programs side by side, in `folder`."""

    def run(program):
        return subprocess.run([sys.executable, "-c", program], cwd=folder, capture_output=True, encoding="utf-8")

    with ThreadPoolExecutor(len(programs)) as pool:
        return list(pool.map(run, programs))


def succeed(*programs, folder=ROOT):
    """What they print to stdout."""
    ended = at_once(*programs, folder=folder)
    for done in ended:
        assert done.returncode == 0, done.stderr
    return "".join(done.stdout for done in ended)


def command(module, flags):
    """The program that does `python -m module flags`."""
    return f"import runpy, sys; sys.argv[1:] = {list(map(str, flags))!r}; runpy.run_module({module!r}, run_name='__main__')"


def copy_of_the_checkout(folder):
    return shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "__pycache__", "runs", "datasets", "tests"))


def edit(file, old, new, count=-1):
    text = file.read_text(encoding="utf-8")
    assert old in text
    file.write_text(text.replace(old, new, count), encoding="utf-8")


def on_siglip(weights):
    towers = "--image-encoder", weights / "siglip", "--text-encoder", weights / "siglip"
    return "--preset", "siglip", *towers, "--retriever", "backbone"


def roughen(model):
    """Fresh models have unit gains and zero biases, which would hide a mistake in folding them."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def save_clip(file, layers):
    state = roughen(clip.model.CLIP(32, 32, layers, 128, 8, 77, 49408, 128, 2, layers)).half().state_dict()
    torch.save(state | {"input_resolution": torch.tensor(32)}, file)  # the key that marks OpenAI's


def paint(file, colour, rng, spots=0):
    """A noisy colour. Noise has so many dimensions that a class's photos are all about equally far apart, under any random
    encoder, and none is an outlier or a near-duplicate by chance. Spots keep photos apart where JPEG would smooth the noise.
    """
    file.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.array(COLOURS[colour % 6]) + rng.normal(0, 20, (40, 48, 3))
    for top, left in rng.integers(0, (32, 40), (spots, 2)):
        pixels[top : top + 8, left : left + 8] = 255 - np.array(COLOURS[colour % 6])
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file)
    return file


def paint_classes(root, classes, each, seed=0):
    rng = np.random.default_rng(seed)
    return [paint(root / f"class{c}" / f"{i}.png", c, rng) for c in range(classes) for i in range(each)]


def unit(*shape, seed=0, dtype=torch.float64):
    return torch.nn.functional.normalize(torch.randn(*shape, dtype=dtype, generator=torch.Generator().manual_seed(seed)), dim=-1)


def blobs(classes, each, old, spread=0.05, dim=32, seed=0):
    """Unit rows, their classes, and labels on every other row of the old classes."""
    truth = torch.arange(classes).repeat_interleave(each)
    x = unit(classes, dim, seed=seed)[truth] + spread * dim**0.5 * unit(len(truth), dim, seed=seed + 1)
    return (
        torch.nn.functional.normalize(x, dim=1).float(),
        truth,
        truth.where((truth < old) & (torch.arange(len(truth)) % 2 == 0), -1),
    )


def read_csv(file):
    with open(file, encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


def refusal(call, *args, **kwargs):
    """The one line with which a command ends."""
    with pytest.raises(SystemExit) as caught:
        call(*args, **kwargs)
    assert isinstance(caught.value.code, str) and "\n" not in caught.value.code
    return caught.value.code


class Trained:
    """What a run has written by the end of its training."""

    def __init__(self, folder):
        self.folder = folder
        self.log = [json.loads(line) for file in folder.glob("log.jsonl") for line in file.read_text().splitlines()]
        stored = storage.load(folder / storage.CHECKPOINT)[0]
        self.tensors = {name: x for name, x in stored.items() if not name.startswith("random.")}

    def same_weights(self, other):
        same_names = self.tensors.keys() == other.tensors.keys()
        return same_names and all(torch.equal(x, other.tensors[name]) for name, x in self.tensors.items())


class Finished(Trained):
    def __init__(self, folder):
        super().__init__(folder)
        self.results = json.loads((folder / "results.json").read_text())
        self.predictions = read_csv(folder / "predictions.csv")


class Trainer:
    """Runs a training script's `main` on the small checkpoints. Flags given to a call override its own."""

    def __init__(self, weights, colours, folder, cache=None):
        self.weights, self.colours, self.folder, self.count = weights, colours, folder, itertools.count()
        self.cache = cache or folder / "cache"
        self.trained = {}

    def flags(self, script, *flags, out, data=None, small=False):
        w = self.weights
        encoders = (
            ["dinov2", "bert", "resnet"] if small else ["clip.pt", "clip.pt", "hub-clip" if script == "ssr2" else "clip.pt"]
        )
        own = ["--dataset", "folder", "--data-root", self.colours, "--known-classes", 3] if data is None else list(data)
        own += ["--image-encoder", w / encoders[0], "--text-encoder", w / encoders[1], "--retriever", w / encoders[2]]
        own += ["--preset", "small", "--image-size", 28] if small else []
        own += (
            ["--tags", w / "tags.csv", "--attributes", w / "attributes.csv"]
            if script == "ssr2"
            else ["--captions", w / "captions.tsv"]
        )
        own += ["--epochs", 2, "--batch-size", 24, "--device", "cpu", "--precision", "fp32", "--cache-dir", self.cache]
        return [str(part) for part in [*own, "--out", out, *flags]]

    def __call__(self, script, *flags, out=None, **options):
        out = out or self.folder / f"run{next(self.count)}"
        (train_ssr2 if script == "ssr2" else train_vlc).main(self.flags(script, *flags, out=out, **options))
        return Finished(out)

    def loop(self, script, *flags, **options):
        """The training alone, with nothing scored or reported. The same flags are run only once."""
        key = script, *map(str, flags), *options.items()
        if key not in self.trained:
            out = self.folder / f"run{next(self.count)}"
            with mock.patch.object(writing, "finish"), mock.patch("ssr2_vlc.run.command._conclude"):
                (train_ssr2 if script == "ssr2" else train_vlc).main(self.flags(script, *flags, out=out, **options))
            self.trained[key] = Trained(out)
        return self.trained[key]

    def discover_flags(self, *flags, out):
        """For discover.py, with a small SigLIP that also names, and a small DINOv2."""
        w = self.weights
        own = ["--encoders", f"{w / 'siglip'},{w / 'dinov2'}@28", "--retriever", w / "siglip", "--vocabulary", w / "tags.csv"]
        own += ["--device", "cpu", "--precision", "fp32", "--cache-dir", self.cache, "--out", out]
        return [str(part) for part in [*own, *flags]]

    def discover(self, labelled, unlabelled, *flags, out=None):
        out = out or self.folder / f"run{next(self.count)}"
        photos = ["--labelled", labelled, "--unlabelled", unlabelled] if labelled else []
        discover.main(self.discover_flags(*photos, *flags, out=out))
        return Finished(out)


def snapshot(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file() and file.name != ".lock"}
