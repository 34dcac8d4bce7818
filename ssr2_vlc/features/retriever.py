"""The frozen model that puts images and text in one space."""

import functools
import time
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ssr2_vlc import system
from ssr2_vlc.encoders import loading
from ssr2_vlc.encoders.tower import DTYPES, Tower, fingerprint
from ssr2_vlc.features import shortlist
from ssr2_vlc.features.cache import CachedImages
from ssr2_vlc.features.pixels import Augment, Pixels
from ssr2_vlc.features.text import TextTrunk
from ssr2_vlc.features.towers import Features
from ssr2_vlc.files import digest
from ssr2_vlc.inputs.images import Images
from ssr2_vlc.store import Store
from ssr2_vlc.system import progress, say

TOKENIZING = 2  # part of the cache's keys: raise it whenever a text's tokens change
STEADY = 16  # slow entries are embedded this many at a time, so that an entry's rounding does not depend on the others


def _name(features: Features) -> str:
    settings = features.settings
    if settings.retriever != "backbone":
        return settings.retriever
    if loading.is_clip(settings.image_encoder, "--image-encoder"):
        return settings.image_encoder
    if not loading.is_clip(settings.text_encoder, "--text-encoder"):
        return settings.image_encoder
    say(f"--image-encoder {settings.image_encoder} has no text tower, so {settings.text_encoder} retrieves")
    return settings.text_encoder


class Retriever:
    """A CLIP or a SigLIP has such a space. An image classifier makes one with a text encoder: an image is the mix, by
    probability, of the embeddings of its five likeliest class names.
    """

    def __init__(self, features: Features, is_fixed: bool = True) -> None:
        """is_fixed: it is part of what makes the run. One that only names classes may be exchanged."""
        settings, device, precision = features.settings, features.device, features.precision
        self.features = features
        self.image: Tower | None = None
        self.name = _name(features)
        if loading.is_clip(self.name, "--retriever"):
            towers = features.pretrained(self.name, "--retriever")
            self.image = towers["image"].to(device, precision)
            self.text = towers["text"].to(device, precision)
            self.size, self.framing = self.image.size, self.image.framing
            weights = [self.image.trunk.weights, fingerprint(self.image.tail)]
            self._trunk = self.image.frozen_trunk(torch.float32)
        else:
            self.classifier = loading.load_classifier(self.name, "--retriever", settings.reading).to(device)
            self.classifier.model.to(DTYPES[precision], memory_format=torch.channels_last)
            self.text = features.pretrained_tower("text").to(device, precision)
            self.size, self.framing = self.classifier.size, self.classifier.framing
            weights = [fingerprint(self.classifier)]
        self.text_trunk = TextTrunk(self.text, precision)
        self._text_key = self.text.signature(), fingerprint(self.text.tail)
        self._weights = *weights, self.text.trunk.weights, fingerprint(self.text.tail)
        if is_fixed:
            features.note_weights("retriever", *self._weights, *self.framing)

    def keys(self, entries: Sequence[str]) -> Tensor:
        """Unit embeddings (len(entries), d) of a lexicon, on the device."""
        store = Store(self.features.cache_dir, "lexicon", *self._text_key, TOKENIZING)
        if self.text_trunk.slow:
            return self._keys_one_by_one(entries, store)
        keys = torch.empty(len(entries), self.text.tail.dim)
        for start, part in zip(range(0, len(entries), 2**17), keys.split(2**17), strict=True):
            block = list(entries[start : start + len(part)])
            if not store.read(digest(block), part):
                part.copy_(self.text_trunk.unit(block, self.text.tail, "embedding the lexicon"))
                store.write({digest(block): part})
        return keys.to(self.features.device)

    @torch.no_grad()
    def _keys_one_by_one(self, entries: Sequence[str], store: Store) -> Tensor:
        """Each entry is cached on its own, so that other shortlists and other datasets find it."""
        keys = torch.empty(len(entries), self.text.tail.dim)
        absent = [i for i, entry in enumerate(entries) if not store.read(digest(entry), keys[i])]
        for start in progress(range(0, len(absent), STEADY), "embedding the lexicon"):
            rows = absent[start : start + STEADY]
            ids = self.text_trunk.tokenize([entries[i] for i in rows + rows[:1] * (STEADY - len(rows))])
            keys[rows] = F.normalize(self.text.tail(self.text.trunk(torch.tensor(ids))), dim=1)[: len(rows)]
            store.write({digest(entries[row]): keys[row] for row in rows})
        return keys

    def shortlist(self, entries: list[str], queries: Tensor, k: int, most: int = shortlist.MOST) -> list[str]:
        """The entries among which the queries' k nearest are to be sought: all of them, unless embedding them is slow."""
        if not self.text_trunk.slow or len(entries) <= shortlist.WHOLE:
            return entries
        started = time.perf_counter()
        found = system.on_first(lambda: shortlist.search(entries, queries, k, self.keys, self.text, most))
        say(
            f"shortlisted {len(found):,} of {len(entries):,} entries in {time.perf_counter() - started:.0f} s; a GPU searches all"
        )
        return found

    @functools.cached_property
    def _class_names(self) -> Tensor:
        return self.keys(self.classifier.names)

    @torch.no_grad()
    def query(self, pixels: Tensor) -> Tensor:
        with torch.autocast(self.features.device.type, enabled=False):
            if self.image:
                return F.normalize(self.image.tail(self._trunk(pixels)), dim=1)
            p, top = self.classifier(pixels).topk(min(5, len(self._class_names)))
            return F.normalize((p[..., None] * self._class_names[top]).sum(1), dim=1)

    def cached_queries(self, images: Images, kept: int = 0, augment: Augment | None = None) -> CachedImages:
        """The unit queries of the images, and of `kept` augmentations of each."""
        size = self.features.settings.image_size  # for a retriever that takes any; 0 is 224, with the model's own margin
        framing = self.framing._replace(crop=1.0) if size and not self.size else self.framing
        pixels = Pixels(images, self.size or size or 224, framing, self.features.settings.jitter, augment)
        key = *self._weights, *self._text_key, self.image and self.image.signature()
        return self.features.cached(pixels, self.query, Store(self.features.cache_dir, "queries", *key), kept, "retrieval")

    @property
    def is_image_encoder(self) -> bool:
        return self._weights[0] == self.features.weights.get("image_encoder")

    @property
    def shares_trunk(self) -> bool:
        """Whether it can read the image encoder's tokens."""
        return self.is_image_encoder and self.features.settings.image_size in (0, self.size)

    def queries(self, images: Images) -> Tensor:
        """The images' unit queries (N, d)."""
        if self.image and self.shares_trunk:
            return F.normalize(self.features.image_tokens(self.image, images).loader().embed(self.image.tail), dim=1)
        return self.cached_queries(images).loader().embed()
