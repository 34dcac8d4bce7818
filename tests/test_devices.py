"""CUDA and MPS on a pretend device: no mix of devices, no wait inside a step, and the CPU's results."""

import random
from concurrent.futures import ThreadPoolExecutor

import clip
import numpy as np
import pytest
import torch
from helpers import read_csv
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import backend
import data
import encoders
import losses
import predict
import run
import settings
from cache import cutting
from scripts.pretend import pretend
from text import TextEncoder, card

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def short_calls(monkeypatch):
    """A CPU does the pretend card's arithmetic, padding included."""
    monkeypatch.setattr(card, "ROWS", (8, 64, 256))


def on_siglip(weights):
    return f"--image-encoder {weights}/siglip --text-encoder {weights}/siglip --retriever backbone --preset siglip"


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
    ],
)
def test_training_and_predicting(kind, script, flags, small, shared_trainer, weights, tmp_path, monkeypatch):
    monkeypatch.setattr("train_ssr2.WARM_UP", 1)
    monkeypatch.setattr("train_ssr2.MUTUAL", 1)
    flags = (on_siglip(weights) if flags == "siglip" else flags).split()
    on_cpu = shared_trainer(script, *flags, small=small)
    with pretend(kind) as device:
        finished = shared_trainer(script, *flags, "--device", kind, small=small)
        images = str(shared_trainer.colours / ("test" if "--inductive" in flags else "train"))
        predict.main(
            [str(finished.folder), images, "--out", str(tmp_path / "new.csv"), "--device", kind, "--cache-dir", str(tmp_path)]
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
def test_a_planted_wait_is_caught(fault, cause, shared_trainer, monkeypatch):
    coding_rate = losses.coding_rate
    monkeypatch.setattr(losses, "coding_rate", lambda z, eps: (fault(z), coding_rate(z, eps))[1])
    with pretend() as device:
        shared_trainer("ssr2", "--device", "cuda", "--epochs", 1, "--views", 1, "--typos", 1)
    assert [len(step.waits) for step in device.steps] == [2, 2] and cause in device.steps[0].waits[0]


def test_a_planted_mix_of_devices_is_caught():
    with pretend(), pytest.raises(RuntimeError, match="mixes devices"):
        torch.ones(2, device="cuda") + torch.ones(2)
    with pretend("mps"), pytest.raises(TypeError, match="float64"):
        torch.ones(2, device="mps").double()


@pytest.mark.parametrize(("bf16", "precision", "dtype"), [(True, "bf16", torch.bfloat16), (False, "fp16", torch.float16)])
def test_a_card_s_trunks_run_in_16_bits_and_the_run_goes_on_anywhere(bf16, precision, dtype, train, weights):
    flags = "--precision", "auto", "--epochs", 1, "--views", 1, "--typos", 1
    with pretend(bf16=bf16):
        chosen = backend.Backend(settings.Settings(image_encoder=str(weights / "dino"), device="cuda"))
        assert chosen.image_tower().trunk.blocks[0].fc1.weight.dtype == dtype
        finished = train("ssr2", *flags, "--device", "cuda")
    assert finished.log[0]["loss"] == pytest.approx(train("ssr2", *flags[2:]).log[0]["loss"], rel=0.03)
    assert {x.dtype for x in run.section(finished.tensors, "model.tails").values()} == {torch.float32}
    (finished.folder / "results.json").unlink()
    resumed = train("ssr2", *flags, out=finished.folder)
    assert resumed.results["precision"] == precision and resumed.same_weights(finished)


class CubViews:
    """The shapes of CUB under CLIP ViT-B/16."""

    example = torch.empty(197, 768, dtype=torch.bfloat16)


@pytest.mark.parametrize(("method", "batch_size"), [("ssr2", 128), ("vlc", 256)])
def test_cub_with_four_views_fits_a_24_gb_card(method, batch_size):
    with pretend(free_bytes=23e9):
        room = backend.Backend(settings.Settings(method=method, batch_size=batch_size, device="cuda"))._room_on_card(CubViews())
    assert 5994 * 5 * CubViews.example.nbytes < room < 19e9


@pytest.mark.parametrize(("kept", "room", "resident"), [(0, 1, 1), (2, 3, 3), (2, 2, 1), (2, 0.5, None)])
def test_the_card_holds_all_kept_views_or_the_plain_ones_or_none(kept, room, resident, weights, colours, tmp_path, monkeypatch):
    files = data.list_images(colours / "test")
    images = backend.Images(files, [data.content_hash(file) for file in files], torch.zeros(len(files)))
    rows = torch.tensor([[3, 2**30], [5, 0], [3, kept], [20, 0], [9, 2**31]])
    monkeypatch.setattr(backend.Backend, "_room_on_card", lambda self, views: room * len(views) * views.example.nbytes)

    def tokens(device):
        flags = {"image_encoder": str(weights / "dino"), "precision": "fp32", "cache_dir": str(tmp_path)}
        chosen = backend.Backend(settings.Settings(device=device, **flags))
        views = chosen.tokens(chosen.image_tower(), images, kept)
        return views, next(views.stream([rows])).cpu()

    with pretend():
        views, ours = tokens("cuda")
    assert (None if views.resident is None else views.resident.shape[1]) == resident
    torch.testing.assert_close(ours, tokens("cpu")[1], atol=0.01, rtol=0)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_step_decodes_each_image_once(device, shared_trainer, monkeypatch):
    shared_trainer("ssr2", "--epochs", 0)
    decoded, decode = [], data._decode_file
    monkeypatch.setattr(data, "_decode_file", lambda path, at_least: decoded.append((path, at_least)) or decode(path, at_least))
    with pretend():
        shared_trainer("ssr2", "--epochs", 0, "--device", device)  # fills the cache of plain views
        decoded.clear()
        shared_trainer("ssr2", "--epochs", 1, "--batch-size", 48, "--device", device)
    for_views = [path for path, at_least in decoded if at_least == 64]
    assert 20 < len(for_views) == len(set(for_views))


@given(st.integers(0, 10**6), st.sampled_from([0, 0.4]), st.booleans(), st.sampled_from([2, 3]))
def test_the_card_cuts_the_views_that_pillow_does(seed, jitter, squash, resample):
    rng = np.random.default_rng(seed)
    sizes = [rng.integers(10, 96, 2), rng.integers(10, 96, 2), rng.integers(150, 300, 2)]  # the last is shrunk on the host
    sources = [
        np.asarray(Image.fromarray(rng.integers(30, 226, (4, 5, 3), dtype=np.uint8)).resize(tuple(size))) for size in sizes
    ]
    photos, slots = [cutting.decode(source, 32) for source in sources], [0, 1, 2, 1]
    cuts = [(slot, data.draw_cut(photos[slot].size, random.Random(seed + i), jitter, squash, 1)) for i, slot in enumerate(slots)]
    with ThreadPoolExecutor(1) as pool:
        ours = torch.cat(list(cutting.cut(cutting.lay_out(photos, cuts, CPU, pool), 32, resample, CPU, 3))).numpy()
    for i, slot in enumerate(slots):
        theirs = data.view(Image.fromarray(sources[slot]), 32, random.Random(seed + i), jitter, squash, 1, resample)
        assert np.abs(ours[i] - theirs.astype(int)).mean() < 1


@pytest.mark.parametrize("name", ["clip.pt", "hub-clip", "bert", "siglip"])
def test_padding_to_fixed_shapes_changes_no_embedding(name, weights):
    texts = ["", "a fox", "frog " * 6, "meadow " * 20, "harbour " * 200, *(f"jay {letter}" for letter in "abcdefghijk"), "a fox"]
    tower = encoders.load_tower(str(weights / name), "text")
    on_card = card.CardEncoder(tower, torch.float16)
    on_card.keep(texts[1::3], 10**9)
    on_card.keep(texts[:3], 10**9)
    torch.testing.assert_close(on_card.embed(on_card.plan(texts)), TextEncoder(tower, "fp32")(texts), atol=2e-3, rtol=0)


@pytest.fixture(scope="module")
def tokenize(weights):
    return encoders.load_tower(str(weights / "clip.pt"), "text").tokenize


@given(st.lists(st.sampled_from([*"aZ9 '-.é&\t", "'s", "fox ", "&amp;", "<|endoftext|>", "photo " * 30])).map("".join))
def test_the_quick_tokenizer_is_clip_s(tokenize, text):
    row = clip.tokenize([text], truncate=True)[0].tolist()
    assert tokenize([text]) == [row[: row.index(49407) + 1]]
