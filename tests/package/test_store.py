"""The cache's files."""

import errno
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ssr2_vlc import files, store
from ssr2_vlc.store import Store


def entries(numbers):
    return {str(n): torch.full((5,), float(n)) for n in numbers}


def found(cache, count):
    """Whatever is found must be right."""
    out, numbers = torch.empty(5), []
    for n in range(count):
        if cache.read(str(n), out):
            assert out.tolist() == [n] * 5
            numbers.append(n)
    return numbers


def size(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def test_many_entries_take_few_files_and_runs_do_not_repeat_each_other(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "SEGMENT", 20_000)
    first, second = Store(tmp_path, "kind"), Store(tmp_path, "kind")
    for start in range(0, 3000, 100):
        for cache in (first, second) if start % 200 else (second, first):
            cache.write(entries(range(start, start + 100)))
    assert found(first, 3000) == found(Store(tmp_path, "kind"), 3000) == list(range(3000))
    assert len(list(first.folder.iterdir())) == 8 and size(tmp_path) == 3000 * (20 + store.RECORD.size)
    assert not found(Store(tmp_path, "kind", "another key"), 3000)


@given(st.sampled_from([".bin", ".index"]), st.integers(0, 199), st.booleans())
def test_a_cut_or_a_changed_byte_costs_some_entries_and_never_gives_a_wrong_one(tmp_path_factory, suffix, at, is_cut):
    folder = tmp_path_factory.mktemp("store")
    Store(folder, "kind").write(entries(range(10)))
    (file,) = folder.rglob(f"*{suffix}")
    content = file.read_bytes()
    file.write_bytes(content[:at] if is_cut else content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
    cache = Store(folder, "kind")
    assert len(found(cache, 10)) == (at // (len(content) // 10) if is_cut else 9)
    cache.write(entries(range(10)))
    assert len(found(Store(folder, "kind"), 10)) == 10


def test_the_cache_can_be_deleted_under_a_run(tmp_path):
    cache = Store(tmp_path / "cache", "kind")
    cache.write(entries(range(3)))
    assert found(cache, 6) == [0, 1, 2]
    shutil.rmtree(tmp_path / "cache")
    cache.write(entries(range(3, 6)))
    assert found(cache, 6) == [3, 4, 5]


@pytest.mark.parametrize("share_of_the_cache", [0.5, 1])
@pytest.mark.slow
def test_under_a_quota_the_cache_gives_way_to_the_run(share_of_the_cache, cold, tmp_path, monkeypatch, capsys):
    """The quota has room for the run's files and for some of the cache's, which are written first."""
    flags = "--views", 80, "--typos", 1
    whole, home = cold("ssr2", *flags), tmp_path / "home"
    quota = share_of_the_cache * size(tmp_path / "cache") + 0.2 * size(whole.folder)
    assert quota > 2.2 * size(whole.folder)
    append, write = Store._append, files.write

    def check(more=0):
        if size(home) + more > quota:
            raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(store, "_WRITTEN", [])
    monkeypatch.setattr(Store, "_append", lambda *arguments: (append(*arguments), check()))
    monkeypatch.setattr(files, "write", lambda file, content: (check(len(content)), write(file, content)))
    limited = cold("ssr2", *flags, "--cache-dir", home / "cache", out=home / "run")
    assert limited.same_weights(whole) and limited.predictions == whole.predictions
    assert "continuing without it" in capsys.readouterr().err and not list(Path(home).glob("cache/tokens/*/*"))
