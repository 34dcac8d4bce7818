"""Our steps compute what the plain ones do, on any device. No test here looks at a clock, downloads, or reads shared files."""

import json

import pytest
import torch
from helpers import both_scripts

import bench

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])
def test_our_steps_agree_with_the_plain_ones(device, tmp_path, monkeypatch):
    monkeypatch.setattr(bench, "apart", lambda function, *args: function(*args))
    monkeypatch.setattr(bench, "REPEATS", 1)
    monkeypatch.setattr(bench, "STREAM", 4)
    bench.main(
        ["--shape", "tiny", "--batch-size", "8", "--device", device, "--precision", "fp32", "--json", str(tmp_path / "b.json")]
    )
    result = json.loads((tmp_path / "b.json").read_text())
    for case in ("ssr2_cached", "ssr2_fresh", "vlc_exact"):
        figures = result["steps"][case]  # what differs is the rounding of trunk tokens to 16 bits
        assert case in result and figures["loss_difference"] < 2e-3
        assert figures["gradient_difference"] < 5e-3 * figures["largest_gradient"]
    assert result["steps"]["vlc_cached"]["loss_difference"] < 2e-3  # frozen patches change only the gradients
    assert result["steps"]["ssr2_host"].keys() == {"workers_core_s", "trainer_core_s"}


@cuda
@both_scripts
@pytest.mark.parametrize("small", [False, True])
def test_a_run_on_the_gpu_follows_the_cpu_s(script, small, train):
    on_cpu, on_gpu = train(script, small=small), train(script, "--device", "cuda", "--precision", "auto", small=small)
    assert on_gpu.log[-1]["loss"] == pytest.approx(on_cpu.log[-1]["loss"], rel=0.1)


@cuda
@pytest.mark.parametrize("make", [bench.ssr2_step, bench.vlc_step])
def test_a_step_never_waits_for_the_gpu(make, tmp_path):
    setup = bench.Setup(tmp_path, "tiny", 8, "cuda", "auto")
    case = make.__name__.replace("step", "cached")
    bench.prepare(setup, [case])
    step = make(setup, case)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = step.loss()
        loss.backward()
        step.optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()
