"""Making views, in the training process and in workers."""

import multiprocessing
import os
import random
import time

import numpy as np
import pytest
import torch
from helpers import paint_classes, refusal
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pretend import pretend
from torchvision.transforms import v2

from ssr2_vlc import data, system, training
from ssr2_vlc.encoders.tower import Framing
from ssr2_vlc.features import pixels
from ssr2_vlc.features.loader import Input, Loader
from ssr2_vlc.features.pixels import Pixels
from ssr2_vlc.features.retrieval import Prompts, TextTrunk
from ssr2_vlc.features.towers import Features
from ssr2_vlc.inputs import images
from train_ssr2 import Settings


def noisy_images(count):
    sources = [np.random.default_rng(i).integers(0, 256, (40 + i, 60 - i, 3), dtype=np.uint8) for i in range(count)]
    return images.Images(sources, list(map(images.content_hash, sources)), torch.zeros(count))


def drawn_on(image, size):
    """It draws from all three global generators, and changes its input."""
    image.paste("red", (0, 0, random.randint(1, 30), np.random.randint(1, 30)))
    return v2.RandomResizedCrop(size)(image)


class OneWorker(Loader):
    def worker_count(self):
        return 1


@given(st.lists(st.tuples(st.integers(0, 4), st.sampled_from([0, 1, 2, 2**40])), min_size=1), st.sampled_from([None, drawn_on]))
def test_a_view_depends_only_on_its_image_and_its_number(rows, augment):
    decoding, in_memory = (Pixels(noisy_images(5), 28, Framing(), 0.4, augment) for _ in range(2))
    in_memory.keep_in_memory()
    state = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    together = in_memory(np.array(rows))
    assert state == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    assert torch.equal(together, torch.cat([decoding(np.array([row])) for row in rows]))
    assert len(together.unique(dim=0)) == len(set(rows))


def test_the_default_views_are_data_view_s():
    pool = noisy_images(1)
    photo, framing = Image.fromarray(pool.sources[0]), Framing(True, 0.9, 2)
    expected = [data.view(photo, 28, rng, 0.4, *framing) for rng in (None, random.Random(f"{pool.hashes[0]}-7"))]
    np.testing.assert_array_equal(Pixels(pool, 28, framing, 0.4)(np.array([[0, 0], [0, 7]])), expected)


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_worker_makes_what_the_training_process_would(start, weights, tmp_path, monkeypatch):
    monkeypatch.setattr(system, "PROCESSES", multiprocessing.get_context(start))
    features = Features(Settings(image_encoder=str(weights / "clip.pt"), device="cpu", cache_dir=str(tmp_path)))
    tower = features.tower("image")
    cached = features.image_tokens(tower, noisy_images(4), 1, v2.RandomResizedCrop(32))
    cached.pixels.keep_in_memory()
    inputs = [cached.as_input()]
    for name in ("clip.pt", "hub-clip", "siglip"):
        trunk = TextTrunk(features.pretrained(str(weights / name), "")["text"], "fp32")
        inputs.append(Prompts(trunk, ["the quick brown fox " * 3, "a lemon"], torch.tensor([[0], [1], [0], [1]]), 1).as_input())
    rows = np.array([[0, 0, 0], [1, 1, 5], [2, 99, 6], [3, 1, 7]])
    loader = OneWorker(inputs, 4, features.device)
    (ours,), (expected,) = loader.stream([rows]), loader.stream([rows], is_brief=True)
    torch.testing.assert_close(
        *([tokens, *(text.tokens for text in texts)] for tokens, *texts in (ours, expected)), atol=0, rtol=0
    )


@pytest.mark.parametrize("fits", [True, False])
def test_each_photo_is_decoded_once_if_they_fit_into_memory(fits, cold, monkeypatch):
    unlimited = cold.loop("ssr2", "--epochs", 3)  # which also fills the cache of plain views
    decoded, decode = [], pixels.load_image
    monkeypatch.setattr(pixels, "load_image", lambda source, size: decoded.append(source) or decode(source, size))
    monkeypatch.setattr(system, "memory", lambda: 10**7 if fits else 10**5)
    assert cold.loop("ssr2", "--seed", 0, "--epochs", 3).same_weights(unlimited)
    paths = [source for source in decoded if isinstance(source, str)]
    assert len(paths) == len(set(paths)) == 48 if fits else len(paths) > 90


def test_for_a_gpu_the_same_workers_make_every_view_and_typo_and_are_ahead_at_an_epoch_s_start(train, tmp_path, monkeypatch):
    notes, make, start = tmp_path / "notes", Pixels._augmented, training.LossLog.start

    def noting(*arguments):
        with notes.open("a") as file:
            file.write(f"{os.getpid()}\n")
        return make(*arguments)

    def starting(log, epoch, steps):
        deadline = time.monotonic() + 60
        while epoch and len(notes.read_text().split()) <= epoch * steps * 48:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        start(log, epoch, steps)

    monkeypatch.setattr(Pixels, "_augmented", noting)
    monkeypatch.setattr(training.LossLog, "start", starting)
    with pretend():
        train.loop("ssr2", "--device", "cuda", "--epochs", 3)
    makers = notes.read_text().split()
    assert len(makers) == 3 * 2 * 48 and len(set(makers)) == 1 and int(makers[0]) != os.getpid()


def test_a_worker_s_error_stays_one_line(train, tmp_path, monkeypatch):
    photos = paint_classes(tmp_path / "data/train", 6, 8)
    monkeypatch.setattr(Pixels, "keep_in_memory", lambda _: [photo.write_bytes(b"gone") for photo in photos])
    with pretend():
        assert ".png: unreadable" in refusal(train, "ssr2", "--device", "cuda", "--data-root", tmp_path / "data")


@pytest.mark.parametrize(("cores", "shared", "expected"), [(8, 8e9, 7), (1, 8e9, 1), (8, 1e9, 4), (8, 64e6, 0)])
def test_workers_follow_the_cores_and_the_shared_memory(cores, shared, expected, monkeypatch, capsys):
    monkeypatch.setattr(system, "cores", lambda: cores)
    monkeypatch.setattr(system, "shared_memory", lambda: shared)
    inputs = [Input(print, print, row_bytes=3 * 224**2)]
    assert Loader(inputs, 1000, torch.device("cuda"), 256).worker_count() == expected
    assert ("--shm-size" in capsys.readouterr().err) == (expected == 0)
    assert Loader(inputs, 1000, torch.device("cpu"), 256).worker_count() == 0
