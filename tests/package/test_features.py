"""Cached images, prompts and shortlists."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import unit
from pretend import pretend

from ssr2_vlc import data
from ssr2_vlc.encoders import loading
from ssr2_vlc.encoders.loading import load_tower
from ssr2_vlc.features import retrieval, shortlist
from ssr2_vlc.features.text import TextTrunk
from ssr2_vlc.features.towers import Features
from ssr2_vlc.inputs import images
from train_ssr2 import Settings

NAMES = ["fox", "frog", "jay", "lemon", "orchid", "iceberg"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("aggregate", [["A pet", "fox", "jay", "red fur"], ["A pet", "frog", "fox", "wet skin"]]),
        (
            "joined",
            [
                ["A pet, most likely fox, probably jay. Likely red fur."],
                ["A pet, most likely frog, probably fox. Likely wet skin."],
            ],
        ),
    ],
)
def test_the_prompt_table_holds_each_image_s_nearest_entries_in_rank_order(text, expected, weights):
    flags = {"text_encoder": str(weights / "bert")}
    features = Features(Settings(device="cpu", precision="fp32", **flags))
    lexicons = [[f"a photo of a {name}" for name in NAMES[:3]], ["red fur", "wet skin", "blue wings"]]
    queries, tower = torch.tensor([[0.8, 0, 0.6], [0.6, 0.8, 0]]), features.tower("text")
    retriever = SimpleNamespace(features=features, keys=lambda entries: torch.eye(3))
    prompts = retrieval.nearest_prompts(
        retriever, tower, queries, retrieval.Prompting("A pet", 2, 1, text == "joined", 0.5), lexicons
    )
    assert [[prompts.texts[i] for i in row] for row in prompts.table.tolist()] == expected
    shares = torch.tensor([0.1, 0.65 * 0.5, 0.65 * 0.5, 0.35] if text == "aggregate" else [1.0])
    by_hand = torch.stack([F.normalize(shares @ prompts.trunk.unit(row, tower.tail), dim=0) for row in expected])
    torch.testing.assert_close(prompts.embed(tower.tail), by_hand, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("all_tokens", "batch_size"), [(False, 128), (True, 256)])
def test_cub_with_four_views_fits_a_24_gb_gpu(all_tokens, batch_size):
    view = torch.empty(197, 768, dtype=torch.bfloat16)  # under CLIP ViT-B/16
    with pretend(free_bytes=23e9):
        room = Features(Settings(batch_size=batch_size, device="cuda"))._room_on_gpu(view, all_tokens)
    assert 5994 * 5 * view.nbytes < room < 19e9


@pytest.mark.parametrize(("kept", "room", "resident"), [(0, 1, 1), (2, 3, 3), (2, 2, 1), (2, 0.5, None)])
def test_the_gpu_holds_all_kept_views_or_the_plain_ones_or_none(kept, room, resident, weights, colours, tmp_path, monkeypatch):
    files = data.list_images(colours / "test")
    pool = images.Images(files, [images.content_hash(file) for file in files], torch.zeros(len(files)))
    rows = np.array([[3, 2**30], [5, 0], [3, kept], [20, 0], [9, 2**31]])
    monkeypatch.setattr(Features, "_room_on_gpu", lambda self, example, all_tokens: room * len(files) * example.nbytes)

    def tokens(device):
        flags = {"image_encoder": str(weights / "dino"), "precision": "fp32", "cache_dir": str(tmp_path)}
        chosen = Features(Settings(device=device, **flags))
        views = chosen.image_tokens(chosen.tower("image"), pool, kept)
        chosen.hold_on_gpu(views)
        return views, next(views.loader().stream([rows]))[0].cpu()

    with pretend():
        views, ours = tokens("cuda")
    assert (None if views.resident is None else views.resident.shape[1]) == resident
    torch.testing.assert_close(ours, tokens("cpu")[1])


@pytest.mark.parametrize("name", ["clip.pt", "hub-clip", "bert", "siglip"])
def test_padding_to_fixed_shapes_changes_no_embedding(name, weights):
    texts = ["", "a fox", "frog " * 6, "meadow " * 20, "harbour " * 200, *(f"jay {letter}" for letter in "abcdefghijk"), "a fox"]
    tower = loading.load_tower(str(weights / name), "text")
    expected = TextTrunk(tower, "fp32")(texts).through(tower.tail)
    with pretend() as device:
        trunk = TextTrunk(tower.to(torch.device("cuda")), "fp32")
        trunk.keep(texts[1::3])
        trunk.keep(texts[:3])
        tokens = trunk(texts)
        torch.testing.assert_close(tokens.through(tower.tail).cpu(), expected, atol=2e-3, rtol=0)
    assert {group.shape[1] for group, _ in tokens.groups} <= set(trunk.planner.widths) and device.outside.ops["embedding"]


@pytest.mark.parametrize("seed", range(3))
def test_the_shortlist_finds_what_the_exhaustive_search_does(seed, monkeypatch):
    """Twenty subjects, in no order. The cheap features tell an entry's subject roughly, and nothing else about it."""
    subjects = torch.arange(6000) % 20
    keys = F.normalize(unit(20, 32, seed=seed)[subjects] + unit(6000, 32, seed=seed + 1), dim=1).float()
    bags = F.normalize(unit(20, 16, seed=seed + 2)[subjects] + 0.7 * unit(6000, 16, seed=seed + 3), dim=1).float()
    queries = F.normalize(keys[subjects == 7][:100] + 0.3 * unit(100, 32, seed=seed + 4).float(), dim=1)
    entries = [str(i) for i in range(6000)]
    monkeypatch.setattr(shortlist, "bags_of_tokens", lambda entries, tower: bags)
    found = shortlist.search(entries, queries, 4, lambda some: keys[[int(entry) for entry in some]], None, most=960)
    exhaustive = (queries @ keys.T).topk(4).indices
    assert len(found) <= 960 and found == sorted(set(found), key=int)
    assert torch.isin(exhaustive, torch.tensor([int(entry) for entry in found])).float().mean() >= 0.95


def test_long_and_foreign_text_keeps_its_end_token_and_its_row(weights):
    tower, texts = load_tower(str(weights / "clip.pt"), "text"), ["fox", "meadow " * 300, "café 花 🦊", "frog"]
    ids = tower.tokenize(texts)
    assert [row[-1] for row in ids] == [49407] * 4 and len(ids[1]) == 77
    trunk = TextTrunk(tower, "fp32")
    one_by_one = torch.cat([trunk.unit([text], tower.tail) for text in texts])
    torch.testing.assert_close(trunk.unit(texts, tower.tail), one_by_one, atol=1e-4, rtol=0)


def test_a_file_of_captions_is_read_once(tmp_path, monkeypatch):
    (tmp_path / "captions.txt").write_text("A fox at dawn\nLa mésange\n", encoding="utf-8")
    words = retrieval.word_memory(str(tmp_path / "captions.txt"), tmp_path / "cache")
    assert words == ["at", "dawn", "fox", "la", "mésange"]
    with monkeypatch.context() as patch:
        patch.setattr("ssr2_vlc.inputs.tables.captions", None)
        assert retrieval.word_memory(str(tmp_path / "captions.txt"), tmp_path / "cache") == words
    (tmp_path / "captions.txt").write_text("frog\n")
    assert retrieval.word_memory(str(tmp_path / "captions.txt"), tmp_path / "cache") == ["frog"]
