"""The frozen model that puts images and text in one space."""

import functools
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import parallel
from cache import Store, Views, digest
from cluster import sample
from console import progress, say
from data import DECODING, Source
from encoders import DTYPES, ImageClassifier, Reading, Tower, fingerprint, is_clip, load_tower, load_towers

from . import shortlist
from .encoder import TextEncoder

TOKENIZING = 2  # part of the cache's keys: raise it whenever a text's tokens change
STEADY = 16  # slow entries are embedded this many at a time, so that an entry's rounding does not depend on the others


class Vocabulary(NamedTuple):
    """What clusters are named from: the scored images' unit queries (N, d) and the entries' unit keys (m, d)."""

    queries: Tensor
    keys: Tensor
    entries: list[str]


class Retriever:
    """A CLIP or a SigLIP has such a space. An image classifier makes one with a text encoder: an image is the mix, by
    probability, of the embeddings of its five likeliest class names.
    """

    def __init__(
        self, name: str, text_encoder: str, device: torch.device, precision: str, cache_dir: Path, reading: Reading
    ) -> None:
        self.name = name
        self.device = device
        self.cache_dir = cache_dir
        self.image: Tower | None = None
        self.classifier: ImageClassifier | None = None
        if is_clip(name, "--retriever", reading):
            towers = load_towers(name, "--retriever", reading)
            self.image = towers["image"].to(device, precision)
            text = towers["text"]
            parts: list[torch.nn.Module] = [self.image.trunk, self.image.tail]
            self.size, self.framing = self.image.size, self.image.framing
        else:
            self.classifier = ImageClassifier(name, "--retriever", reading).to(device)
            self.classifier.model.to(DTYPES[precision], memory_format=torch.channels_last)
            text = load_tower(text_encoder, "text", "--text-encoder", reading)
            parts = [self.classifier]
            self.size, self.framing = self.classifier.size, self.classifier.framing
        self.text = TextEncoder(text.to(device, precision), precision)
        self.text_key = fingerprint(text.trunk), fingerprint(text.tail), device.type
        self.image_key = *map(fingerprint, parts), *self.text_key

    def keys(self, entries: Sequence[str]) -> Tensor:
        """Unit embeddings (len(entries), d) of a lexicon, on the device."""
        store = Store(self.cache_dir, "lexicon", *self.text_key, TOKENIZING)
        if self.text.slow:
            return self._keys_one_by_one(entries, store)
        keys = torch.empty(len(entries), self.text.tail.dim)
        for start, part in zip(range(0, len(entries), 2**17), keys.split(2**17), strict=True):
            block = list(entries[start : start + len(part)])
            if not store.read(digest(block), part):
                store.write(digest(block), part.copy_(self.text.unit(block, "embedding the lexicon")))
        return keys.to(self.device)

    def _keys_one_by_one(self, entries: Sequence[str], store: Store) -> Tensor:
        """Each entry is cached on its own, so that other shortlists and other datasets find it."""
        keys = torch.empty(len(entries), self.text.tail.dim)
        absent = [i for i, entry in enumerate(entries) if not store.read(digest(entry), keys[i])]
        for start in progress(range(0, len(absent), STEADY), "embedding the lexicon"):
            rows = absent[start : start + STEADY]
            for row, key in zip(rows, self.text.steady_unit([entries[i] for i in rows], STEADY), strict=True):
                store.write(digest(entries[row]), keys[row].copy_(key))
        return keys

    def shortlist(self, entries: list[str], queries: Tensor, k: int, most: int = shortlist.MOST) -> list[str]:
        """The entries among which the queries' k nearest are to be sought: all of them, unless embedding them is slow."""
        if not self.text.slow or len(entries) <= shortlist.WHOLE:
            return entries
        candidates = [entries[i] for i in sample(len(entries), shortlist.CANDIDATES).tolist()]

        def search() -> list[str]:
            return shortlist.search(candidates, queries, k, self.keys, shortlist.bags_of_tokens(candidates, self.text), most)

        started = time.perf_counter()
        found = parallel.on_first(search)
        say(
            f"shortlisted {len(found):,} of {len(entries):,} entries in {time.perf_counter() - started:.0f} s; a GPU searches all"
        )
        return found

    @functools.cached_property
    def _class_names(self) -> Tensor:
        assert self.classifier
        return self.keys(self.classifier.names)

    @torch.no_grad()
    def query(self, pixels: Tensor) -> Tensor:
        with torch.autocast(self.device.type, enabled=False):
            if self.image:
                return F.normalize(self.image.tail(self.image.trunk(pixels)), dim=1)
            assert self.classifier
            p, top = self.classifier(pixels).topk(min(5, len(self._class_names)))
            return F.normalize((p[..., None] * self._class_names[top]).sum(1), dim=1)

    def views(self, sources: Sequence[Source], hashes: Sequence[str], size: int, kept: int = 0, jitter: float = 0.0) -> Views:
        """The images' unit queries. `size` is for a retriever that takes any; 0 is 224, with the model's own margin."""
        store = Store(self.cache_dir, "queries", *self.image_key, DECODING)
        framing = self.framing._replace(crop=1.0) if size and not self.size else self.framing
        return Views(sources, hashes, self.query, store, self.size or size or 224, self.device, kept, jitter, framing)
