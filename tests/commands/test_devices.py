"""CUDA and MPS on a pretend device: no mix of devices, no wait inside a step, and the CPU's results."""

import pytest
import torch
from helpers import on_siglip, read_csv
from pretend import pretend

import predict
from ssr2_vlc import losses, storage
from ssr2_vlc.features.towers import Features
from train_ssr2 import Settings


@pytest.fixture(autouse=True)
def short_calls(monkeypatch):
    """A CPU does the pretend GPU's arithmetic, padding included."""
    monkeypatch.setattr("ssr2_vlc.features.text.ROWS", (8, 64, 256))


@pytest.mark.parametrize(
    ("kind", "script", "flags", "small"),
    [
        ("cuda", "ssr2", "--curves --alignment cico", False),  # fresh views and typos
        ("mps", "ssr2", "--alignment clip --representation contrastive", False),
        ("cuda", "ssr2", "", True),
        ("cuda", "ssr2", "siglip", False),
        ("cuda", "vlc", "--curves", False),
        ("mps", "vlc", "", False),
        ("cuda", "vlc", "--inductive --views 0", True),
        ("mps", "vlc", "siglip", False),
        ("cuda", "vlc", "--method gcd --representation ssr2", False),
        ("cuda", "vlc", "--method cms", False),
        ("mps", "vlc", "--method selex", False),
    ],
)
def test_training_and_predicting(kind, script, flags, small, shared_trainer, weights, tmp_path, monkeypatch):
    monkeypatch.setattr("train_ssr2.WARM_UP", 1)
    monkeypatch.setattr("train_ssr2.MUTUAL", 1)
    flags = on_siglip(weights) if flags == "siglip" else flags.split()
    on_cpu = shared_trainer.loop(script, *flags, small=small)
    with pretend(kind) as device:
        finished = shared_trainer(script, *flags, "--device", kind, small=small)
        folder = str(shared_trainer.colours / ("test" if "--inductive" in flags else "train"))
        predict.main(
            [str(finished.folder), folder, "--out", str(tmp_path / "new.csv"), "--device", kind, "--cache-dir", str(tmp_path)]
        )

    assert len(device.steps) >= 2 and all(step.ops["mm"] for step in device.steps)
    assert [wait for step in device.steps for wait in step.waits] == []
    assert max(step.text_trunk_calls for step in device.steps) <= 3 and len(device.attention_shapes) <= 16
    first_epochs = (next(record for record in x.log if record["epoch"] == 1) for x in (finished, on_cpu))
    assert next(first_epochs)["loss"] == pytest.approx(next(first_epochs)["loss"], rel=0.01)
    again = {row["path"]: row["name"] for row in read_csv(tmp_path / "new.csv")}
    assert all(again[row["path"]] == row["name"] for row in finished.predictions)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (lambda z: z.sum().item(), "_local_scalar_dense"),
        (lambda z: z[z[:, 0] > 0], "boolean"),
        (lambda z: torch.ones(1).to(z.device), "blocking upload"),
        (lambda z: torch.ones(10**5).to(z.device, non_blocking=True), "unpinned"),
    ],
)
def test_a_planted_wait_is_caught(fault, cause, train, monkeypatch):
    coding_rate = losses.coding_rate
    monkeypatch.setattr(losses, "coding_rate", lambda z, eps: (fault(z), coding_rate(z, eps))[1])
    with pretend() as device:
        train.loop("ssr2", "--device", "cuda", "--epochs", 1, "--views", 1, "--typos", 1)
    assert [len(step.waits) for step in device.steps] == [2, 2] and cause in device.steps[0].waits[0]


def test_a_planted_mix_of_devices_is_caught():
    with pretend(), pytest.raises(RuntimeError, match="mixes devices"):
        torch.ones(2, device="cuda") + torch.ones(2)
    with pretend("mps"), pytest.raises(TypeError, match="float64"):
        torch.ones(2, device="mps").double()


@pytest.mark.parametrize(("bf16", "precision", "dtype"), [(True, "bf16", torch.bfloat16), (False, "fp16", torch.float16)])
def test_a_gpu_s_trunks_run_in_16_bits_and_the_run_goes_on_anywhere(bf16, precision, dtype, cold, weights):
    flags = "--precision", "auto", "--epochs", 1, "--views", 1, "--typos", 1
    with pretend(bf16=bf16):
        chosen = Features(Settings(image_encoder=str(weights / "dino"), device="cuda"))
        assert chosen.tower("image").trunk.blocks[0].fc1.weight.dtype == dtype
        finished = cold("ssr2", *flags, "--device", "cuda")
    assert finished.log[0]["loss"] == pytest.approx(cold.loop("ssr2", *flags[2:]).log[0]["loss"], rel=0.03)
    assert {x.dtype for x in storage.section(finished.tensors, "model.tails").values()} == {torch.float32}
    (finished.folder / "results.json").unlink()
    resumed = cold("ssr2", *flags, out=finished.folder)
    assert resumed.results["precision"] == precision and resumed.same_weights(finished)
