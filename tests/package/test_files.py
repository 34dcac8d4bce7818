"""Atomic files, and CSV cells."""

import errno
import os

import pytest
from helpers import snapshot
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
