"""From settings to working parts: the device, the pretrained encoders, their cached views and the lexicons."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import parallel
import rta
from cache import Store, Views
from data import Source
from encoders import Tower, WeightsError, choose_precision, fingerprint, load_tower
from settings import Settings, option
from text import Prompts, Retriever, TextEncoder, sixteen_bits


class Images(NamedTuple):
    """All that training may know of a set of images."""

    sources: Sequence[Source]
    hashes: Sequence[str]
    labels: Tensor  # (N,), -1 where unlabelled


class DeviceError(ValueError):
    pass


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.ones(1, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise DeviceError(f"--device {name} is not available here: give cpu, or leave the flag out") from error


class Backend:
    """With `keep` off, images' entries are read from the cache but none is added."""

    def __init__(self, s: Settings, keep: bool = True) -> None:
        self.s, self.keep, self.cache_dir = s, keep, Path(s.cache_dir).expanduser()
        self.device = parallel.start(choose_device(s.device))
        self.precision = choose_precision(self.device) if s.precision == "auto" else s.precision
        self.weights: dict[str, str] = {}  # fingerprints of what has been loaded, by setting
        self.expected: dict[str, str] = {}  # those that a finished run was trained with

    def _note(self, setting: str, weights: str) -> None:
        if self.expected.get(setting, weights) != weights:
            raise WeightsError(
                f"{getattr(self.s, setting)} is not what this run was trained with: give {option(setting)} those weights"
            )
        self.weights[setting] = weights

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bf16")

    def put(self, x: Tensor) -> Tensor:
        return x.to(self.device, non_blocking=self.device.type == "cuda")

    def _tower(self, kind: str, name: str) -> Tower:
        tower = load_tower(name, kind, f"--{kind}-encoder").to(self.device, self.precision)
        self._note(f"{kind}_encoder", fingerprint(tower.trunk))
        tower.tail.projection.requires_grad_(self.s.method in ("ssr2", "textgcd"))
        if not self.s.encoder_lr:
            tower.tail.requires_grad_(False)
        return tower

    def image_tower(self) -> Tower:
        tower = self._tower("image", self.s.image_encoder)
        size = self.s.image_size or tower.size
        if size % tower.patch if tower.patch else size != tower.size:
            cure = f"a multiple of {tower.patch}" if tower.patch else tower.size
            raise WeightsError(f"--image-size {size} does not suit {self.s.image_encoder}: give {cure}")
        tower.size = size
        return tower

    def text_encoder(self) -> TextEncoder:
        return TextEncoder(self._tower("text", self.s.text_encoder), self.precision)

    def retriever(self) -> Retriever:
        name = self.s.image_encoder if self.s.retriever == "backbone" else self.s.retriever
        retriever = Retriever(name, self.s.text_encoder, self.device, self.precision, self.cache_dir)
        self._note("retriever", retriever.image_key[0])
        return retriever

    def _ready(self, views: Views, label: str) -> Views:
        views.store.writable = self.keep
        return views.fill(label) if self.keep else views

    def tokens(self, tower: Tower, images: Images, kept: int = 0) -> Views:
        """The image trunk's tokens, for the plain views and `kept` augmented ones."""
        store, dtype = Store(self.cache_dir, "tokens", fingerprint(tower.trunk), self.device.type), sixteen_bits(self.precision)
        views = Views(
            images.sources, images.hashes, lambda x: tower.trunk(x).to(dtype), store, tower.size, self.device, kept, self.s.jitter
        )
        return self._ready(views, "image trunk")

    def queries(self, retriever: Retriever, images: Images, kept: int = 0) -> Views:
        return self._ready(
            retriever.views(images.sources, images.hashes, self.s.image_size or 224, kept, self.s.jitter), "retrieval"
        )

    def lexicon(self, source: str, field: str = "lemma") -> list[str]:
        """The entries that --tags, --attributes or --vocabulary names. `field` is the part of WordNet that stands in for them."""
        if source == "wordnet":
            return list(dict.fromkeys(rta.wordnet(field).values()))
        if source in rta.LEXICON_SHA256:
            return rta.published_lexicon(source, self.cache_dir / "published")
        return rta.read_lexicon(Path(source))

    def word_memory(self) -> list[str]:
        return rta.word_memory(rta.wordnet("lemma").values() if self.s.captions == "wordnet" else Path(self.s.captions))

    def prompts(self, encoder: TextEncoder, retriever: Retriever, queries: Tensor, lexicons: Sequence[list[str]]) -> Prompts:
        """Each image's nearest tags and attributes, behind the base prompt or joined with it in one sentence."""
        s, (tags, attributes) = self.s, lexicons
        tag_rows = rta.nearest(queries, retriever.keys(tags), s.num_tags).cpu()
        attribute_rows = rta.nearest(queries, retriever.keys(attributes), s.num_attributes).cpu()
        texts = [s.base_prompt, *(tag.replace(rta.TAG_PREFIX, "") for tag in tags), *attributes]
        table, count = torch.cat([tag_rows[:, :1] * 0, 1 + tag_rows, 1 + len(tags) + attribute_rows], 1), tag_rows.shape[1]
        if s.text == "joined":
            rows = ([texts[i] for i in row] for row in table.tolist())
            texts = [rta.joined_sentence(row[0], row[1 : 1 + count], row[1 + count :]) for row in rows]
            table = torch.arange(len(texts))[:, None]
        return Prompts(encoder, texts, table, count, s.typos if self.keep else 0)
