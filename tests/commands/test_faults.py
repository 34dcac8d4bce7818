"""Kills, full disks, damaged files, and several processes at once."""

import errno
import json
import signal

import numpy as np
import pytest
import torch
from filelock import FileLock
from helpers import DYING, Finished, at_once, both_scripts, command, paint_classes, parsed, refusal, snapshot, succeed

from ssr2_vlc import files, losses, storage, store


@pytest.mark.parametrize(("script", "small"), [("ssr2", True), ("vlc", False)])
def test_a_killed_run_goes_on_to_the_unbroken_run_s_end(script, small, train, tmp_path, capsys):
    flags, out = ("--epochs", 4, "--momentum", 0.9), tmp_path / "killed"
    (killed,) = at_once(DYING + command(f"train_{script}", train.flags(script, *flags, out=out, small=small)))
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    resumed = train(script, *flags, out=out, small=small)
    assert "resuming after epoch 2" in capsys.readouterr().err
    unbroken = train(script, *flags, small=small)
    assert resumed.predictions == unbroken.predictions and resumed.same_weights(unbroken) and len(resumed.log) == 4
    assert not list(out.glob("*.tmp"))


@pytest.mark.parametrize(
    ("script", "flags", "file", "count"),
    [
        ("ssr2", "--epochs 4", "checkpoint.safetensors", 4),  # in the middle of co-teaching
        ("ssr2", "--curves", "report.html", 1),
        ("vlc", "--recipe adaptive", "checkpoint.safetensors", 2),
        ("vlc", "--curves", "results.json", 1),
        ("vlc", "--method cms --curves", "checkpoint.safetensors", 2),
        ("vlc", "--method selex --curves", "checkpoint.safetensors", 2),
    ],
)
@pytest.mark.slow
def test_a_full_disk_stops_the_run_and_loses_nothing(script, flags, file, count, train, tmp_path, monkeypatch):
    monkeypatch.setattr("train_ssr2.WARM_UP", 1)
    monkeypatch.setattr("ssr2_vlc.run.experiment.SLOW_CHECKPOINT", 1000)
    unbroken, write, seen = train(script, *flags.split()), files.write, []

    def filling(path, *parts, **options):
        seen.append(path.name)
        if path.name == file and seen.count(file) >= count:
            raise OSError(errno.ENOSPC, "No space left on device", str(path))
        write(path, *parts, **options)

    with monkeypatch.context() as patch:
        patch.setattr(files, "write", filling)
        assert f"{file}: No space left" in refusal(train, script, *flags.split(), out=tmp_path / "full")
    resumed = train(script, *flags.split(), out=tmp_path / "full")
    assert resumed.predictions == unbroken.predictions and resumed.same_weights(unbroken)
    assert resumed.results["curves"] == unbroken.results["curves"]


@both_scripts
def test_a_finished_run_is_left_alone_and_other_settings_are_refused(script, train, tmp_path):
    paint_classes(tmp_path / "data/train", 6, 4)
    flags = "--data-root", tmp_path / "data"
    out = train(script, *flags).folder
    before = snapshot(out)
    train(script, *flags, "--cache-dir", tmp_path / "elsewhere", out=out)
    assert "--epochs 2, not 3" in refusal(train, script, *flags, "--epochs", 3, out=out)
    paint_classes(tmp_path / "data/train", 1, 1, seed=5)
    assert "other images" in refusal(train, script, *flags, out=out)
    assert snapshot(out) == before


def test_a_folder_in_use_or_of_other_files_is_refused(train, tmp_path):
    with FileLock(tmp_path / "busy/.lock"):
        assert "another process" in refusal(train, "ssr2", out=tmp_path / "busy")
    (tmp_path / "predictions.csv").write_text("mine")
    assert "no config.json" in refusal(train, "ssr2", out=tmp_path)


def test_default_folders_do_not_collide():
    flags = [["--dataset", name, "--seed", seed] for name in ("cub", "pets") for seed in "01"]
    assert len({parsed(script, each).out for script in ("ssr2", "vlc") for each in flags}) == 8


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b[:-9000] + bytes([b[-9000] ^ 1]) + b[-8999:], lambda b: b""]
)
def test_a_damaged_checkpoint_is_named(damage, train):
    whole = train("ssr2")
    (whole.folder / "results.json").unlink()
    file = whole.folder / storage.CHECKPOINT
    file.write_bytes(damage(file.read_bytes()))
    assert "checkpoint.safetensors is damaged: delete it" in refusal(train, "ssr2", out=whole.folder)
    file.unlink()
    assert train("ssr2", out=whole.folder).same_weights(whole)


def test_a_newer_format_is_refused(train):
    file = train("ssr2").folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": storage.FORMAT + 1}))
    assert "upgrade" in refusal(train, "ssr2", out=file.parent)


@pytest.mark.parametrize("suffix", [".bin", ".index"])
@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2 - 7], lambda b: bytes(len(b)), lambda b: b[::-1]])
def test_damaged_cache_entries_are_rebuilt(suffix, damage, cold, tmp_path):
    whole = cold.loop("ssr2", "--seed", 0, small=True)
    for file, content in snapshot(tmp_path / "cache").items():
        if file.suffix == suffix:
            file.write_bytes(damage(content))
    assert cold.loop("ssr2", small=True).same_weights(whole)
    mended = snapshot(tmp_path / "cache")
    assert cold.loop("ssr2", "--seed", "00", small=True).same_weights(whole) and snapshot(tmp_path / "cache") == mended


def test_a_cache_that_would_not_fit_is_noticed_first(cold, tmp_path, monkeypatch, capsys):
    whole = cold.loop("ssr2", "--seed", 0, small=True)
    assert "caching 96 views" in capsys.readouterr().err
    monkeypatch.setattr(store.Store, "free_bytes", lambda self: 0)
    assert cold.loop("ssr2", "--cache-dir", tmp_path / "tight", small=True).same_weights(whole)
    assert "computed afresh" in capsys.readouterr().err and not list((tmp_path / "tight").glob("tokens/*/*"))


def test_a_cache_that_cannot_be_written_is_done_without(cold, tmp_path, capsys):
    (tmp_path / "blocked").touch()
    assert cold.loop("ssr2", "--cache-dir", tmp_path / "blocked", small=True).same_weights(cold.loop("ssr2", small=True))
    assert "cannot write to the cache" in capsys.readouterr().err


def test_the_cache_follows_content_and_weights_not_names(cold, tmp_path, capsys):
    paint_classes(tmp_path / "copy/train", 6, 8)
    cold.loop("ssr2", small=True)
    capsys.readouterr()
    paint_classes(tmp_path / "copy/train", 1, 1, seed=5)
    cold.loop("ssr2", "--data-root", tmp_path / "copy", "--seed", 1, small=True)
    assert "image trunk: caching 2 views" in capsys.readouterr().err
    cold.loop("ssr2", "--precision", "bf16", small=True)
    assert "image trunk: caching 96 views" in capsys.readouterr().err


@pytest.mark.slow
def test_two_runs_fill_one_cache_at_once(cold, tmp_path):
    outs = [tmp_path / "a", tmp_path / "b"]
    flags = [cold.flags("ssr2", "--cache-dir", tmp_path / "both", out=out, small=True) for out in outs]
    succeed(*(command("train_ssr2", each) for each in flags))
    alone = cold.loop("ssr2", small=True)
    assert all(Finished(out).same_weights(alone) for out in outs)


def test_a_loss_that_is_not_finite_names_its_term(train, tmp_path, monkeypatch):
    monkeypatch.setattr(losses, "class_coding_rate", lambda z, *args: z.sum() * torch.nan)
    assert "image_compression is not finite in epoch 1" in refusal(train, "ssr2", out=tmp_path / "nan")
    assert not (tmp_path / "nan" / storage.CHECKPOINT).exists()


def test_an_unreadable_benchmark_image_is_an_error(train, tmp_path):
    paint_classes(tmp_path / "data/train", 6, 4)[5].write_bytes(b"not an image")
    assert "class1/1.png: unreadable" in refusal(train, "ssr2", "--data-root", tmp_path / "data")


@both_scripts
@pytest.mark.slow
def test_two_processes_give_one_process_s_loss_and_gradients(script, train, tmp_path):
    # After one step, SGD's momentum buffers are the gradients. The pool's 47 draws do not divide evenly.
    flags = ["--epochs", 1, "--batch-size", 47, "--momentum", 0.9, "--weight-decay", 0]
    flags += ["--typos" if script == "ssr2" else "--views", 2]
    torchrun = "--standalone --local-addr 127.0.0.1 --nproc-per-node 2 --start-method fork --run-path"
    given = train.flags(script, *flags, out=tmp_path / "two")
    succeed(command("torch.distributed.run", [*torchrun.split(), f"train_{script}.py", *given]))
    two, one = Finished(tmp_path / "two"), train(script, *flags)
    assert two.log[0]["loss"] == pytest.approx(one.log[0]["loss"], abs=1e-5)
    assert len(storage.section(one.tensors, "optimizer.state")) > 20
    torch.testing.assert_close(
        storage.section(two.tensors, "optimizer.state"), storage.section(one.tensors, "optimizer.state"), atol=1e-5, rtol=0
    )
    assert [row["cluster"] for row in two.predictions] == [row["cluster"] for row in one.predictions]


def test_a_backbone_that_is_not_split_has_its_own_entries_in_each_precision(cold, weights):
    def tokens(precision):
        flags = "--image-encoder", weights / "resnet", "--precision", precision, "--method", "kmeans", "--retriever", ""
        return np.load(cold("vlc", *flags).folder / "embeddings.npz")["image"]

    np.testing.assert_allclose(tokens("bf16"), tokens("fp32"), atol=0.02)
