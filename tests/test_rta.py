import hashlib
import random

import pytest
import torch
import torch.nn.functional as F
from helpers import SHARED, unit
from hypothesis import given
from hypothesis import strategies as st

from ssr2_vlc import rta
from ssr2_vlc.inputs.tables import read_list


@given(st.text("abcdefg ", max_size=40), st.integers(0, 1000))
def test_a_typo_changes_one_inner_letter(text, seed):
    for before, after in zip(text.split(" "), rta.typo(text, random.Random(seed), 1).split(" "), strict=True):
        assert (after[:1], after[-1:]) == (before[:1], before[-1:]) and abs(len(after) - len(before)) <= 1
        assert len(before) >= 3 or after == before


def test_one_word_in_ten_gets_a_typo():
    words = rta.typo("meadow " * 5000, random.Random(0)).split()
    assert sum(word != "meadow" for word in words) == pytest.approx(500, abs=60)


@given(st.integers(1, 30), st.integers(1, 30), st.integers(1, 8))
def test_nearest_is_a_sort_by_cosine(n, m, k):
    queries, keys = unit(n, 6), unit(m, 6, seed=1)
    assert torch.equal(rta.nearest(queries, keys, k), (queries @ keys.T).argsort(descending=True)[:, :k])


def test_autocast_finds_the_same_nearest_keys():
    # Like a text tower's embeddings, these lie in a narrow cone, where bf16 cannot tell their cosines apart.
    queries, keys = unit(1100, 64).float(), F.normalize(unit(2000, 64, seed=1) + 2 * unit(1, 64, seed=2), dim=1).float()
    exact = (queries @ keys.T).topk(10)
    with torch.autocast("cpu", torch.bfloat16):
        found, rough = rta.nearest(queries, keys, 10), (queries @ keys.T).topk(10).indices
    torch.testing.assert_close((queries @ keys.T).gather(1, found), exact.values, atol=1e-6, rtol=0)
    assert not rough.equal(exact.indices)


def test_text_swap_exchanges_the_two_views():
    assert rta.swap_words(torch.arange(6)[:, None], torch.tensor([True, False, True]))[:, 0].tolist() == [3, 1, 5, 0, 4, 2]


def test_word_memory_streams_captions(tmp_path):
    (tmp_path / "c.tsv").write_text("https://example.org/a.jpg\tA Red fox, <PERSON> and 2 red cafés\n", encoding="utf-8-sig")
    assert rta.word_memory(tmp_path / "c.tsv") == ["and", "cafés", "fox", "red"]
    assert rta.word_memory(iter(["red fox", "red"]), limit=1) == ["red"]


def test_only_a_class_s_own_tag_and_attributes_are_dropped():
    kept = ["a photo of a Cat tractor", "a photo of a catfish", "lynx which has the ears of a cat"]
    entries = [*kept, "a photo of a Sooty Albatross", "cat which has fur", "sooty"]
    assert rta.without_names(entries, ["003.Sooty_Albatross", "cat"]) == [*kept, "sooty"]
    assert rta.without_names(entries, ["003.Sooty_Albatross"], single_words=True) == [*kept, "cat which has fur"]


def test_the_published_lexicon_is_checked_when_downloaded(tmp_path, monkeypatch):
    (tmp_path / "Lexicon_tags.csv").write_text("a photo of a fox\n")
    monkeypatch.setattr(rta, "LEXICON_URL", tmp_path.as_uri() + "/")
    with pytest.raises(rta.LexiconError, match="--tags"):
        rta.published_lexicon("Lexicon_tags.csv", tmp_path / "cache")
    monkeypatch.setitem(rta.LEXICON_SHA256, "Lexicon_tags.csv", hashlib.sha256(b"a photo of a fox\n").hexdigest())
    assert rta.published_lexicon("Lexicon_tags.csv", tmp_path / "cache") == ["a photo of a fox"]


@pytest.mark.skipif(not (SHARED / "lexicon").exists(), reason="needs the published lexicons in ../shared/lexicon")
def test_the_published_lexicon_reads_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(rta, "LEXICON_URL", (SHARED / "lexicon").as_uri() + "/")
    assert [len(rta.published_lexicon(f"Lexicon_{name}.csv", tmp_path)) for name in ("tags", "attributes")] == [22_131, 34_733]
    assert all(rta.published_lexicon(name, tmp_path) == read_list(tmp_path / name) for name in rta.LEXICON_SHA256)
