"""Downloads, and a user's own split."""

import contextlib
import hashlib
import http.server
import io
import json
import os
import shutil
import socket
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torchvision
from helpers import parsed
from miniatures import miniature

from ssr2_vlc import data, rta
from ssr2_vlc.data import DataError
from ssr2_vlc.inputs import datasets
from train_ssr2 import Settings


@pytest.mark.parametrize(
    ("name", "text"),
    [("old.txt", "3\n7\n"), ("old.txt", "\ufeffClass\r\n3\r\n\r\n7 \r\n"), ("old.csv", "My digits\n\nid;Name\n1;3\n2;7\n")],
)
def test_the_printed_split_is_the_one_that_training_takes(name, text, tmp_path, capsys):
    (tmp_path / name).write_bytes(text.encode())
    flags = ["--dataset", "digits", "--old-classes", str(tmp_path / name), "--labelled-share", "1"]
    data.main(flags)
    printed = json.loads(capsys.readouterr().out)
    assert printed.items() >= {"labelled": 183 + 179, "old_classes": 2}.items()
    assert printed == data.describe(datasets.load(parsed("ssr2", flags)))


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
    chosen = Settings(dataset="aircraft", data_root=str(root))
    with pytest.raises(data.DataError, match="give the same command again"):
        datasets.load(chosen)
    for _ in range(2):
        assert all(map(os.path.exists, datasets.load(chosen).sources))
    assert len(downloads) == 3 and sorted(file.name for file in root.glob("[!.]*")) == [
        "fgvc-aircraft-2013b",
        "fgvc-aircraft-2013b.tar.gz",
    ]


@contextlib.contextmanager
def serving(*answers):
    """A server on this machine. Each request gets the next of these: content, "cut" for half an answer, or "silent"."""
    left, over = list(answers), threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            answer = left.pop(0) if len(left) > 1 else left[0]
            self.server.requests += 1
            if answer == "silent":
                over.wait(30)
                return
            self.send_response(200)
            self.send_header("Content-Length", 1000 if answer == "cut" else len(answer))
            self.end_headers()
            self.wfile.write(b"half" if answer == "cut" else answer)

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = 0, f"http://127.0.0.1:{server.server_port}/"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            over.set()
            server.shutdown()


@pytest.fixture
def cub_archive(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    miniature(tmp_path / "made", "cub", monkeypatch)
    (tmp_path / "made/attributes.txt").write_text("1 has_bill_shape::curved")  # as the real archive has
    return Path(shutil.make_archive(tmp_path / "cub", "gztar", tmp_path / "made")).read_bytes()


def test_runs_that_start_together_download_cub_once(cub_archive, tmp_path, monkeypatch):
    chosen = Settings(dataset="cub", data_root=str(tmp_path / "data"))
    with serving(cub_archive) as server, ThreadPoolExecutor(3) as pool:
        monkeypatch.setattr(datasets, "CUB", (server.url + "CUB_200_2011.tgz", hashlib.md5(cub_archive).hexdigest()))
        splits = list(pool.map(datasets.load, [chosen] * 3))
    assert server.requests == 2  # torchvision asks once for redirections
    assert all(len(split.sources) == 400 and all(map(os.path.exists, split.sources)) for split in splits)


@pytest.mark.parametrize("download_works", [True, False])
def test_a_download_loses_none_of_the_user_s_files(download_works, cub_archive, tmp_path, monkeypatch):
    root = tmp_path / "data"
    (root / "CUB_200_2011").mkdir(parents=True)
    for name in ("CUB_200_2011.tgz", "CUB_200_2011/classes.txt", "attributes.txt"):
        (root / name).write_text("mine")
    with serving(cub_archive if download_works else b"another file") as server, contextlib.suppress(DataError):
        monkeypatch.setattr(datasets, "CUB", (server.url + "CUB_200_2011.tgz", hashlib.md5(cub_archive).hexdigest()))
        datasets.load(Settings(dataset="cub", data_root=str(root)))
    assert (root / "CUB_200_2011.tgz").read_text() == "mine" and (root / "CUB_200_2011/images").exists() == download_works
    assert (root / f"CUB_200_2011/classes.txt{'.old' * download_works}").read_text() == "mine"
    assert (root / "attributes.txt").read_text() == "mine"


@pytest.mark.parametrize("fault", ["silent", "cut", b"another file"])
def test_a_download_that_fails_ends_in_one_line_and_leaves_nothing(fault, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for module in (datasets, rta):
        monkeypatch.setattr(module, "TIMEOUT", 0.2)
    with serving(fault) as server:
        monkeypatch.setattr(datasets, "CUB", (server.url + "CUB_200_2011.tgz", datasets.CUB[1]))
        monkeypatch.setattr(rta, "LEXICON_URL", server.url)
        with pytest.raises(DataError, match=r"cannot download cub .*give the same command again"):
            datasets.load(Settings(dataset="cub", data_root=str(tmp_path)))
        with pytest.raises(rta.LexiconError, match="give the same command again"):
            rta.published_lexicon("Lexicon_tags.csv", tmp_path)
    assert not list(tmp_path.glob("[!.]*")) and socket.getdefaulttimeout() is None


def test_training_downloads_only_what_has_an_address(tmp_path, monkeypatch):
    monkeypatch.setattr(torchvision.datasets, "OxfordIIITPet", lambda root, download: miniature(root, "pets", monkeypatch))
    assert len(datasets.load(Settings(dataset="pets", data_root=str(tmp_path / "pets"))).sources) == 74
    with pytest.raises(DataError, match="links are dead"):
        datasets.load(Settings(dataset="scars", data_root=str(tmp_path)))
