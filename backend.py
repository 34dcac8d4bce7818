"""From settings to working parts: the device, the pretrained towers and their cached views."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import hardware
import parallel
from cache import Store, Views
from console import say
from data import DECODING, Source
from encoders import Tower, WeightsError, choose_precision, fingerprint, load_tower
from hardware import DeviceError, choose_device  # noqa: F401 (released here)
from settings import Settings, option
from text import TextEncoder, retrieval, sixteen_bits

CARD_RESERVE = 4 * 2**30  # bytes left free on a card for the trunks' work, the pixels and the losses


class Images(NamedTuple):
    """All that training may know of a set of images."""

    sources: Sequence[Source]
    hashes: Sequence[str]
    labels: Tensor  # (N,), -1 where unlabelled


class Backend:
    """With `keep` off, images' entries are read from the cache but none is added."""

    def __init__(self, s: Settings, keep: bool = True) -> None:
        self.s = s
        self.keep = keep
        self.cache_dir = Path(s.cache_dir).expanduser()
        self.device = parallel.start(choose_device(s.device))
        self.precision = choose_precision(self.device) if s.precision == "auto" else s.precision
        self.weights: dict[str, str] = {}  # fingerprints of what has been loaded, by setting
        self.expected: dict[str, str] = {}  # those that a finished run was trained with

    @property
    def settings(self) -> Settings:
        return self.s

    def note_weights(self, setting: str, weights: str) -> None:
        if self.expected.get(setting, weights) != weights:
            name = getattr(self.settings, setting)
            raise WeightsError(f"{name} is not what this run was trained with: give {option(setting)} those weights")
        self.weights[setting] = weights

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bf16")

    def put(self, x: Tensor) -> Tensor:
        return hardware.put(x, self.device)

    def _tower(self, kind: str, name: str) -> Tower:
        settings, flag = self.settings, f"--{kind}-encoder"
        with parallel.first_goes_first():
            tower = load_tower(name, kind, flag, settings.reading).to(self.device, self.precision)
        for note in tower.notes:
            say(f"{flag} {name} {note}")
        self.note_weights(f"{kind}_encoder", fingerprint(tower.trunk))
        tower.tail.projection.requires_grad_(settings.rules.trains_projection or tower.tail.block is None)
        if not settings.encoder_lr:
            tower.tail.requires_grad_(False)
        return tower

    def image_tower(self) -> Tower:
        name, size = self.settings.image_encoder, self.settings.image_size
        tower = self._tower("image", name)
        return tower.resized(size, f"--image-size {size} does not suit {name}") if size else tower

    def text_encoder(self) -> TextEncoder:
        return TextEncoder(self._tower("text", self.settings.text_encoder), self.precision, self.cache_dir)

    def _room_on_card(self, views: Views) -> int:
        """The bytes that are free, less what a step needs, which is far more if all of the last block's tokens are read."""
        torch.cuda.empty_cache()  # what torch holds of a retriever that has gone does not count as free
        rows = 2 * self.settings.batch_size // parallel.size()
        bytes_a_value = 100 if self.settings.rules.reads_all_tokens else 12
        return torch.cuda.mem_get_info(self.device)[0] - CARD_RESERVE - rows * views.example.numel() * bytes_a_value

    def filled(self, views: Views, label: str, resident: bool = True) -> Views:
        views.store.writable = self.keep
        if self.keep:
            views.fill(label)
        if self.keep and resident and self.device.type == "cuda":
            views.make_resident(self._room_on_card(views))
        return views

    def tokens(self, tower: Tower, images: Images, kept: int = 0, resident: bool = True) -> Views:
        """The image trunk's tokens, for the plain views and `kept` augmented ones."""

        def encode(pixels: Tensor) -> Tensor:
            return tower.trunk(pixels).to(sixteen_bits(self.precision))

        store = Store(self.cache_dir, "tokens", fingerprint(tower.trunk), self.device.type, DECODING)
        jitter = self.settings.jitter
        views = Views(images.sources, images.hashes, encode, store, tower.size, self.device, kept, jitter, tower.framing)
        return self.filled(views, "image trunk", resident)

    # Released as methods. Each takes the backend first.
    retriever = retrieval.load_retriever
    queries = retrieval.query_views
    lexicon = retrieval.lexicon
    word_memory = retrieval.word_memory
    prompts = retrieval.retrieve_prompts
