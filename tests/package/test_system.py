"""Unusable GPUs, the cores that are ours, and several processes."""

import os
import warnings
from types import SimpleNamespace

import pytest
import torch
from helpers import refusal

from ssr2_vlc import system
from ssr2_vlc.system import UserError


def test_an_old_driver_stops_the_run_with_its_cause_and_cure(train, monkeypatch):
    def too_old():
        warnings.warn(
            "CUDA initialization: The NVIDIA driver on your system is too old (found version 12040). Please update", stacklevel=1
        )
        return False

    monkeypatch.setattr(torch.cuda, "is_available", too_old)
    message = refusal(train, "ssr2", "--device", "auto")
    assert "too old (found version 12040)" in message and "torch" in message and "--device cpu" in message


@pytest.mark.parametrize(("capability", "build"), [("7.0", "cu126"), ("12.0", "cu130"), ("", "pytorch.org/get-started")])
def test_a_gpu_that_torch_has_no_kernels_for_is_told_its_own_build(capability, build, monkeypatch):
    def no_kernel(*args, **kwargs):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nCUDA kernel errors might")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", no_kernel)
    monkeypatch.setattr(system.subprocess, "run", lambda *args, **options: SimpleNamespace(stdout=capability))
    with pytest.raises(UserError, match=f"no kernel image.*{build}"):
        system.choose_device("auto")


@pytest.mark.parametrize(("name", "local_rank", "index"), [("cuda:2", 0, 2), ("cuda", 3, 3), ("cuda:4", 1, 5)])
def test_a_process_works_on_its_own_gpu(name, local_rank, index, monkeypatch):
    current = []
    monkeypatch.setenv("LOCAL_RANK", str(local_rank))
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    monkeypatch.setattr(torch, "ones", lambda n, device: SimpleNamespace(device=device))
    assert [system.choose_device(name)] == current == [torch.device("cuda", index)]


def test_memory_keeps_to_a_scheduler_s_and_a_container_s_limit(monkeypatch):
    monkeypatch.setattr(system.Path, "read_text", lambda _: str(2**30))
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "2000")
    assert system.memory() == 2**30
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "100")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert system.memory() == 25 * 2**20


def test_workers_keep_to_a_scheduler_s_limit(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(12)), raising=False)
    monkeypatch.setattr(system.Path, "read_text", lambda _: "max 100000")
    monkeypatch.delenv("SLURM_CPUS_PER_TASK", raising=False)
    assert system.workers() == 12
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "8")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert (system.cores(), system.workers()) == (8, 2)
    monkeypatch.setattr(system.Path, "read_text", lambda _: "250000 100000")
    assert (system.cores(), system.workers()) == (3, 1)


def test_the_first_process_works_on_all_cores_while_the_others_wait(monkeypatch):
    threads = torch.get_num_threads()
    monkeypatch.setattr(system, "size", lambda: 2)
    monkeypatch.setattr(system.dist, "broadcast_object_list", lambda objects: None)
    monkeypatch.setattr(system, "cores", lambda: threads + 1)
    assert system.on_first(torch.get_num_threads) == threads + 1 and torch.get_num_threads() == threads


@pytest.mark.parametrize(("accepts", "expected"), [(True, [-3, -1]), (False, [-3])])
def test_a_glibc_that_refuses_the_mmap_threshold_keeps_its_trim_threshold(accepts, expected, monkeypatch):
    asked = []
    monkeypatch.setattr(system.platform, "libc_ver", lambda: ("glibc", "2.31"))
    monkeypatch.setattr(system.ctypes, "CDLL", lambda _: SimpleNamespace(mallopt=lambda name, _: asked.append(name) or accepts))
    system.reuse_freed_memory()
    assert asked == expected
