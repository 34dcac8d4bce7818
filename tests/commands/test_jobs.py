"""Runs as a cluster's jobs: offline, side by side, and with their files in another folder each time."""

import functools
import http.server
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading

import pytest
import torch
from filelock import FileLock
from helpers import DYING, ROOT, Finished, at_once, command, edit, paint_classes, parsed, refusal, succeed

import train_ssr2
from ssr2_vlc import eval as tables
from ssr2_vlc import files, storage
from ssr2_vlc.run import experiment, init_from, writing


def staged(train, job):
    """The trainer, with all its files copied to a job's scratch folder."""
    shutil.copytree(train.colours, job / f"data-of-{job.name}")
    shutil.copytree(train.weights, job / "weights")
    return type(train)(job / "weights", job / f"data-of-{job.name}", train.folder, train.cache)


def without_out(flags):
    at = flags.index("--out")
    return flags[:at] + flags[at + 2 :]


def rows(capsys, *arguments):
    capsys.readouterr()
    tables.main([*map(str, arguments), "--format", "markdown"])
    header, _, *body = (line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines() if line[:1] == "|")
    return [dict(zip(header, row, strict=True)) for row in body]


def stop_before_the_end(train, script, *flags, out):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writing, "finish", lambda *_: sys.exit("stopped"))
        assert refusal(train, script, *flags, out=out) == "stopped"


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves a folder's models as the hub does, and its other files by their names."""

    def __init__(self, folder, *args):
        self.folder = folder
        super().__init__(*args)

    def do_HEAD(self):
        model, _, name = self.path.removeprefix("/ours/").partition("/resolve/")
        file = self.folder / model / name.partition("/")[2] if name else self.folder / self.path[1:]
        content = file.read_bytes() if file.is_file() else b""
        self.send_response(200 if content else 404)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", files.digest(content))
        self.send_header("Content-Length", str(len(content)))
        if not content:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *args):
        pass


@pytest.mark.slow
def test_from_fetching_to_a_paper_s_table(weights, colours, tmp_path, monkeypatch, capsys):
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Hub, weights))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    for name, value in {"HF_ENDPOINT": address, "HF_HOME": tmp_path / "hub", "no_proxy": "127.0.0.1", "PYTHONPATH": ROOT}.items():
        monkeypatch.setenv(name, str(value))
    for name in ("HF_HUB_OFFLINE", "HF_HUB_CACHE"):
        monkeypatch.delenv(name, raising=False)
    setup = f"""
import hashlib
from ssr2_vlc import rta
rta.LEXICON_URL = "{address}/"
rta.LEXICON_SHA256["tags.csv"] = hashlib.sha256(open({str(weights / "tags.csv")!r}, "rb").read()).hexdigest()
"""

    def job(name, eps, seed, *more):
        data = shutil.copytree(colours, tmp_path / name)
        attributes = shutil.copy(weights / "attributes.csv", data)
        flags = "--preset small --image-encoder ours/dinov2 --text-encoder ours/bert --retriever ours/resnet --image-size 28"
        flags += f" --dataset folder --known-classes 3 --tags tags.csv --epochs 4 --batch-size 24 --eps {eps} --seed {seed}"
        places = ["--data-root", data, "--attributes", attributes, "--cache-dir", tmp_path / "cache"]
        return setup + command("train_ssr2", [*flags.split(), *places, *more])

    succeed(job("login", 0.05, 0, "--fetch", "--device", "cuda"), folder=tmp_path)
    assert not (tmp_path / "runs").exists()
    server.shutdown()
    server.server_close()

    succeed(job("1", 0.05, 0), job("2", 0.5, 0), folder=tmp_path)
    other, killed = at_once(job("3", 0.5, 1), DYING + job("4", 0.05, 1), folder=tmp_path)
    assert (other.returncode, killed.returncode) == (0, -signal.SIGKILL) and "Retrying" not in other.stderr
    for name in "1234":
        shutil.rmtree(tmp_path / name)
    (resumed,) = at_once(job("5", 0.05, 1), folder=tmp_path)
    assert "resuming after epoch 2" in resumed.stderr and len(list((tmp_path / "runs").iterdir())) == 4

    tables.main([str(tmp_path / "runs/*"), "--format", "latex", "--wide", "--columns", "all"])
    lines = capsys.readouterr().out.splitlines()
    body = [line.split(" & ") for line in lines[lines.index(r"\midrule") + 1 : lines.index(r"\bottomrule")]]
    assert r"method & eps & seeds & All \\" in lines and [row[1:3] for row in body] == [["0.05", "2"], ["0.5", "2"]]


@pytest.mark.parametrize("script", ["ssr2", "vlc"])
def test_a_run_goes_on_and_is_averaged_wherever_its_files_are(script, train, tmp_path, capsys):
    first, second, third = (staged(train, tmp_path / name) for name in "abc")
    stop_before_the_end(first, script, out=tmp_path / "seed0")
    shutil.rmtree(tmp_path / "a")
    resumed = second(script, out=tmp_path / "seed0")
    assert "resuming after epoch 2" in capsys.readouterr().err and str(tmp_path / "a") not in json.dumps(resumed.results)
    third(script, out=tmp_path / "seed0")
    assert "is finished" in capsys.readouterr().err
    third(script, "--seed", 1, out=tmp_path / "seed1")
    assert [row["seeds"] for row in rows(capsys, tmp_path / "seed*")] == ["0 1"]


def change_the_last_block(trainer):
    state = torch.load(trainer.weights / "clip.pt", weights_only=True)
    state["visual.transformer.resblocks.1.mlp.c_fc.bias"] += 1
    torch.save(state, trainer.weights / "clip.pt")


@pytest.mark.parametrize(
    ("change", "refused", "told"),
    [
        (change_the_last_block, "other pretrained weights", "--image-encoder"),
        (lambda trainer: edit(trainer.weights / "tags.csv", "fox", "vole"), "other text for --tags", "--tags"),
        (lambda trainer: paint_classes(trainer.colours / "train", 1, 1, seed=5), "other images", "images"),
    ],
)
def test_other_content_is_another_run_and_the_table_says_in_what(change, refused, told, train, tmp_path, capsys):
    same, other = staged(train, tmp_path / "a"), staged(train, tmp_path / "b")
    change(other)
    same("ssr2", out=tmp_path / "seed0")
    assert refused in refusal(other, "ssr2", out=tmp_path / "seed0")
    other("ssr2", "--seed", 1, out=tmp_path / "seed1")
    said = [row["differs in"] for row in rows(capsys, tmp_path / "seed*")]
    assert len(set(said)) == 2 and all(words.split()[0] == told and len(words.split()) == 2 for words in said)


def test_a_split_file_counts_by_what_it_says_and_not_by_the_paths_in_it(train, tmp_path, capsys):
    for seed, trainer in enumerate(staged(train, tmp_path / name) for name in "ab"):
        photos = sorted(trainer.colours.glob("train/*/*"))
        lines = [f"{file},{file.parent.name},{file.parent.name < 'class3' and file.stem < '4'}\n" for file in photos]
        (trainer.colours / "split.csv").write_text("".join(["path,class,labelled\n", *lines]))
        trainer("vlc", "--method", "kmeans", "--seed", seed, data=["--split", trainer.colours / "split.csv"])
        (tmp_path / "run0").rename(tmp_path / f"seed{seed}")
    assert [row["seeds"] for row in rows(capsys, tmp_path / "seed*")] == ["0 1"]


def test_chains_are_averaged_and_go_on_without_their_first_stage_whose_retraining_is_noticed(train, tmp_path, capsys):
    def second_stage(seed):
        return "ssr2", "--seed", seed, "--recipe", "adaptive", "--init-from", tmp_path / f"first{seed}"

    for seed, eps in enumerate([0.5, 0.5, 0.1]):
        train("ssr2", "--seed", seed, "--eps", eps, out=tmp_path / f"first{seed}")
        train(*second_stage(seed), out=tmp_path / f"second{seed}")
    found = {row["seeds"]: row["differs in"] for row in rows(capsys, tmp_path / "second*")}
    assert found.keys() == {"0 1", "2"} and "first stage's --eps 0.1" in found["2"]

    stop_before_the_end(train, *second_stage(0), out=tmp_path / "stopped")
    shutil.rmtree(tmp_path / "first0")
    resumed, unbroken = train(*second_stage(0), out=tmp_path / "stopped"), Finished(tmp_path / "second0")
    assert resumed.same_weights(unbroken) and resumed.results["start"] == unbroken.results["start"]
    assert not (resumed.folder / init_from.COPY).exists()
    train("ssr2", "--lr", 0.01, out=tmp_path / "first0")
    assert "--init-from run" in refusal(train, *second_stage(0), out=resumed.folder)


def test_each_setting_gets_a_folder_that_its_command_finds_again(train, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(*flags):
        train_ssr2.main(without_out(train.flags("ssr2", "--epochs", 0, *flags, out="")))
        return capsys.readouterr().out.split("open ")[1].split("/")[-2].removeprefix(f"ssr2-{train.colours.name}-")

    assert [run("--alpha", alpha) for alpha in (0.1, 0.2, 0.3, 0.2, 0.1)] == ["seed0", "seed0-2", "seed0-3", "seed0-2", "seed0"]
    shutil.rmtree(next(tmp_path.glob("runs/*-2")))
    assert run("--alpha", 0.3) == "seed0-3"
    with FileLock(tmp_path / f"runs/ssr2-{train.colours.name}-seed0-2/.lock"):  # as by a run that has stored nothing yet
        assert run("--alpha", 0.4) == "seed0-4"


def test_the_experiment_script_lists_its_commands(tmp_path):
    script, settings = ROOT / "scripts/experiments.sh", {"LIST": "1", "SEEDS": "0 1", "DATASETS": "cub"}
    listed = subprocess.run([script, "vlc-inductive", "--data-root", "my data"], env=os.environ | settings, capture_output=True)
    commands = [parsed("vlc", shlex.split(line)[2:]) for line in listed.stdout.decode().splitlines()]
    assert [(s.method, s.seed) for s in commands] == [("vlc", 0), ("vlc", 1), ("gcd", 0), ("gcd", 1)]
    assert all(s.inductive and s.data_root.endswith("my data") for s in commands) and listed.returncode == 0


def test_a_command_limits_openmp_s_spinning_before_torch_is_loaded(monkeypatch):
    for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)
    program = """
import importlib, os, sys
class Watch:
    def find_spec(self, name, *rest):
        if name in ("torch", "numpy"):
            print(os.environ.get("GOMP_SPINCOUNT"), flush=True)
            os._exit(0)
sys.meta_path.insert(0, Watch())
importlib.import_module("{}")
"""
    baselines = [f"ssr2_vlc.baselines.{file.stem}" for file in ROOT.glob("ssr2_vlc/baselines/[!_]*.py")]
    modules = ["train_ssr2", "train_vlc", "discover", "predict", *baselines]
    counts = succeed(*map(program.format, modules)).split()
    assert len(counts) == len(modules) and all(0 < int(count) < 10_000 for count in counts)


def test_a_large_model_s_slow_checkpoints_are_spaced_out_and_the_last_is_written(train, monkeypatch):
    saved, save = [], storage.save
    monkeypatch.setattr(experiment, "SLOW_CHECKPOINT", -1)
    monkeypatch.setattr(experiment, "time", type("Clock", (), {"monotonic": iter(range(1000)).__next__}))
    monkeypatch.setattr("ssr2_vlc.run.folder.save", lambda *args: (saved.append(args[2]["epochs"]), save(*args)))
    assert len(train("ssr2", "--epochs", 22, "--views", 1, "--typos", 1).log) == 22 and saved == [1, 20, 22, 22]


@pytest.mark.parametrize("script", ["train_ssr2", "figures", "eval"])
def test_help_can_be_redirected_where_the_code_page_lacks_its_letters(script):
    shown = subprocess.run(
        [sys.executable, f"{script}.py", "--help"], cwd=ROOT, env=os.environ | {"PYTHONIOENCODING": "ascii"}, capture_output=True
    )
    assert shown.returncode == 0 and not shown.stdout.decode("utf-8").isascii()


def test_make_replaces_an_environment_that_an_old_python_made(tmp_path):
    old = tmp_path / "old"
    old.write_text(f'#!/bin/sh\nexec {sys.executable} -c "import sys; sys.version_info = (3, 9); $2"\n')
    new = tmp_path / "new"
    new.write_text('#!/bin/sh\n[ "$1" = -c ] || { rm -rf .venv; mkdir -p .venv/bin; ln -s /usr/bin/true .venv/bin/pip; }\n')
    (tmp_path / ".venv/bin").mkdir(parents=True)
    for name in ("python", "pip"):
        (tmp_path / ".venv/bin" / name).symlink_to(old)
    for file in (old, new):
        file.chmod(0o755)
    for name in ("Makefile", "requirements.txt"):
        shutil.copy(ROOT / name, tmp_path)

    def make(python):
        return subprocess.run(["make", "install", f"PYTHON={python}"], cwd=tmp_path, capture_output=True, text=True)

    assert "needs Python 3.11" in make(old).stderr
    assert make(new).returncode == 0 and not (tmp_path / ".venv/bin/python").exists()
