"""Atomic files, and CSV cells."""

import errno
import os
import subprocess
import sys

import pytest
from helpers import ROOT, snapshot, succeed
from hypothesis import given
from hypothesis import strategies as st

from ssr2_vlc import files


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    files.write(tmp_path / "a", b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="/a'"):
        files.write(tmp_path / "a", b"new")
    assert snapshot(tmp_path) == {tmp_path / "a": b"old"}


@given(st.text("='+-@\tab"))
def test_escaped_cells_are_never_formulas_and_come_back(cell):
    assert not files.escape(cell).startswith(tuple("=+-@\t")) and files.unescape(files.escape(cell)) == cell


WITHOUT_FLOCK = """
import errno, fcntl, os, pathlib, time
def flock(*arguments):
    raise OSError(errno.ENOSYS, "Function not implemented")
fcntl.flock = flock
import socket; socket.gethostname = lambda: {host!r}
from ssr2_vlc import files
files.LEASE = 0.6
lock = files.lock(pathlib.Path({file!r}))
print(bool(lock), flush=True)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs fcntl")
def test_without_flock_a_living_job_keeps_its_lock_and_a_killed_one_on_another_node_does_not(tmp_path):
    def job(host):
        return WITHOUT_FLOCK.format(host=host, file=str(tmp_path / ".lock"))

    with subprocess.Popen([sys.executable, "-c", job("a") + "time.sleep(60)"], cwd=ROOT, stdout=subprocess.PIPE) as holder:
        try:
            assert holder.stdout.readline().strip() == b"True"
            assert succeed(job("b")).strip() == "False"
        finally:
            holder.kill()
    assert succeed(job("b")).strip() == "True"
