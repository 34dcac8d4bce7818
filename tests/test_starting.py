"""The first minute of a run: unusable cards, the forecast, cut-off downloads, and the cores that are ours."""

import io
import os
import tarfile
import warnings

import pytest
import torch
import torchvision
from helpers import both_scripts, refusal

import data
import hardware
import launch
import parallel
import settings
from training import forecast


def test_an_old_driver_stops_the_run_with_its_cause_and_cure(train, monkeypatch):
    def too_old():
        warnings.warn(
            "CUDA initialization: The NVIDIA driver on your system is too old (found version 12040). Please update", stacklevel=1
        )
        return False

    monkeypatch.setattr(torch.cuda, "is_available", too_old)
    message = refusal(train, "ssr2", "--device", "auto")
    assert "too old (found version 12040)" in message and "cu126" in message and "--device cpu" in message


def test_a_card_that_torch_has_left_behind(monkeypatch):
    def no_kernel(*args, **kwargs):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nCUDA kernel errors might")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", no_kernel)
    with pytest.raises(hardware.DeviceError, match=r"no kernel image.*cu126"):
        hardware.choose_device("auto")


@pytest.mark.parametrize(("name", "local_rank", "index"), [("cuda:2", 0, 2), ("cuda", 3, 3), ("cuda:4", 1, 5)])
def test_a_process_and_its_threads_touch_their_own_card_alone(name, local_rank, index, monkeypatch):
    touched = []
    monkeypatch.setenv("LOCAL_RANK", str(local_rank))
    monkeypatch.setattr(torch.cuda, "set_device", touched.append)
    monkeypatch.setattr(torch, "ones", lambda n, device: touched.append(device) or type("Probe", (), {"device": device}))
    with hardware.thread_ahead(hardware.choose_device(name)) as thread:
        thread.submit(int).result()
    assert touched == [torch.device("cuda", index)] * 3


@both_scripts
def test_a_run_says_that_it_has_no_gpu_and_how_long_it_will_take(script, train, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    train(script, "--device", "auto")
    told = capsys.readouterr().err
    assert "on cpu in fp32 (" in told and told.count("s a step: expect about") == 1 and "shorter" not in told


def test_a_long_run_is_offered_cheaper_flags(monkeypatch, capsys):
    monkeypatch.setattr(forecast.time, "perf_counter", lambda: 30.0)
    forecast.Forecast(settings.Settings(), on_cpu=True).step(0, 1, 46, started=0.0, caught_up=True)
    told = capsys.readouterr().err
    assert "30 s a step: expect about 3 days" in told and "--views 4 --typos 4" in told and "--preset small" in told


def aircraft_archive():
    files = {"variants.txt": "".join(f"v{i}\n" for i in range(100))}
    files["images_variant_trainval.txt"] = "".join(f"{i} v{i // 2}\n" for i in range(200))
    files |= {f"images/{i}.jpg": os.urandom(200).hex() for i in range(200)}
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w:gz") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(f"fgvc-aircraft-2013b/data/{name}")
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return stream.getvalue()


def test_a_download_that_was_cut_off_recovers(tmp_path, monkeypatch):
    whole, root, downloads = aircraft_archive(), tmp_path / "data", []
    served = [whole[: len(whole) // 2]] * 2 + [whole]

    def retrieve(url, file, *args):
        downloads.append(url)
        with open(file, "wb") as stream:
            stream.write(served.pop(0))

    monkeypatch.setattr(torchvision.datasets.utils, "_get_redirect_url", lambda url, max_hops: url)
    monkeypatch.setattr(torchvision.datasets.utils, "_urlretrieve", retrieve)
    with pytest.raises((EOFError, tarfile.TarError)):  # leaves half an archive, half unpacked
        torchvision.datasets.FGVCAircraft(root, download=True)
    chosen = settings.Settings(dataset="aircraft", data_root=str(root))
    with pytest.raises(data.DataError, match="give the same command again"):
        launch.load_dataset(chosen)
    for _ in range(2):
        assert all(map(os.path.exists, launch.load_dataset(chosen).sources))
    assert len(downloads) == 3 and sorted(os.listdir(root)) == ["fgvc-aircraft-2013b", "fgvc-aircraft-2013b.tar.gz"]


def test_workers_keep_to_a_scheduler_s_limit(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(12)), raising=False)
    monkeypatch.setattr(hardware.Path, "read_text", lambda _: "max 100000")
    monkeypatch.delenv("SLURM_CPUS_PER_TASK", raising=False)
    assert hardware.workers() == 12
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "8")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert (hardware.cores(), hardware.workers()) == (8, 2)
    monkeypatch.setattr(hardware.Path, "read_text", lambda _: "250000 100000")
    assert (hardware.cores(), hardware.workers()) == (3, 1)


def test_the_first_process_works_on_all_cores_while_the_others_wait(monkeypatch):
    threads = torch.get_num_threads()
    monkeypatch.setattr(parallel, "size", lambda: 2)
    monkeypatch.setattr(parallel.dist, "broadcast_object_list", lambda objects: None)
    monkeypatch.setattr(hardware, "cores", lambda: threads + 1)
    assert parallel.on_first(torch.get_num_threads) == threads + 1 and torch.get_num_threads() == threads


@pytest.mark.parametrize(("local_rank", "expected"), [(0, ["download", "wait"]), (1, ["wait", "download"])])
def test_the_others_wait_until_the_first_has_downloaded(local_rank, expected, monkeypatch):
    events = []
    monkeypatch.setenv("LOCAL_RANK", str(local_rank))
    monkeypatch.setattr(parallel, "wait", lambda: events.append("wait"))
    with parallel.first_goes_first():
        events.append("download")
    assert events == expected
