"""The frozen part of a run: the pretrained towers on their device, and their cached output."""

import copy
import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ssr2_vlc import system
from ssr2_vlc.encoders import loading
from ssr2_vlc.encoders.tower import Tower, fingerprint
from ssr2_vlc.features.cache import CachedImages
from ssr2_vlc.features.pixels import Augment, Pixels
from ssr2_vlc.features.text import sixteen_bits
from ssr2_vlc.inputs.images import Images
from ssr2_vlc.settings import Common, option
from ssr2_vlc.store import Store
from ssr2_vlc.system import UserError

GPU_RESERVE = 4 * 2**30  # bytes left free on a GPU for the trunks' work, the pixels and the losses


class Features:
    """With `keep` off, images' entries are read from the cache but none is added."""

    def __init__(self, settings: Common, keep: bool = True) -> None:
        self.settings = settings
        self.keep = keep
        self.cache_dir = Path(settings.cache_dir).expanduser()
        self.device = system.choose_device(settings.device)
        self.precision = system.choose_precision(self.device) if settings.precision == "auto" else settings.precision
        self.weights: dict[str, str] = {}  # fingerprints of the trunks that have been loaded, by setting
        self.contents: dict[str, str] = {}  # and of those models' other parts, the last block's first
        self.expected: dict[str, str] = {}  # those that a finished run was trained with
        self.as_loaded: dict[str, tuple[Tower, str]] = {}  # each tower as `tower` gave it, and its trunk's signature then
        self._loaded: dict[tuple[str, int], dict[str, Tower]] = {}

    @functools.cached_property
    def autocast(self) -> Callable[[], torch.autocast]:
        return functools.partial(torch.autocast, self.device.type, torch.bfloat16, enabled=self.precision == "bf16")

    def note_weights(self, setting: str, weights: str, *other_parts: object) -> None:
        if self.expected.get(setting, weights) != weights:
            name = getattr(self.settings, setting)
            raise UserError(f"{name} is not what this run was trained with: give {option(setting)} those weights")
        self.weights[setting] = weights
        self.contents[setting] = " ".join(map(str, other_parts))

    def pretrained(self, name: str, flag: str, blocks: int = 1) -> dict[str, Tower]:
        """A model's towers, which nobody may train. One that may serve again, for the other tower or to retrieve, is kept.

        blocks: how many the caller will move to the tail.
        """
        settings = self.settings
        towers = self._loaded.get((name, blocks)) or loading.load_towers(name, flag, settings.reading)
        if name in (settings.image_encoder, settings.text_encoder) and (settings.retriever or len(settings.towers) > 1):
            self._loaded[name, blocks] = towers
        return towers

    def pretrained_tower(self, kind: str, blocks: int = 1) -> Tower:
        name, flag = getattr(self.settings, f"{kind}_encoder"), f"--{kind}-encoder"
        return loading.pick(self.pretrained(name, flag, blocks), kind, f"{flag} {name}")

    def forget_pretrained(self) -> None:
        self._loaded.clear()

    def tower(self, kind: str, trains_projection: bool = False) -> Tower:
        """The "image" or the "text" tower, with a tail of its own that has gradients."""
        settings, setting = self.settings, f"{kind}_encoder"
        name = getattr(settings, setting)
        shared = self.pretrained_tower(kind, settings.train_blocks)
        if not shared.tail.lower:
            shared.train_blocks(settings.train_blocks, f"--train-blocks {settings.train_blocks} does not suit {name}")
        shared.to(self.device, self.precision)
        tower = replace(shared, tail=copy.deepcopy(shared.tail))
        for note in tower.notes:
            system.say(f"{option(setting)} {name} {note}")
        self.note_weights(setting, tower.trunk.weights, shared.tail.last_block_fingerprint(), *tower.framing)
        tower.tail.projection.requires_grad_(trains_projection or tower.tail.block is None)
        if not settings.encoder_lr:
            tower.tail.requires_grad_(False)
        if kind == "image" and settings.image_size:
            tower = tower.resized(settings.image_size, f"--image-size {settings.image_size} does not suit {name}")
            tower = settings.reading.framed(tower)
        self.as_loaded[kind] = replace(tower, tail=copy.deepcopy(tower.tail)), tower.signature()
        return tower

    def _room_on_gpu(self, example: Tensor, all_tokens: bool) -> int:
        """The bytes that are free, less what a step needs, which is far more for each block that computes all its tokens."""
        torch.cuda.empty_cache()  # what torch holds of a retriever that has gone does not count as free
        rows = 2 * self.settings.batch_size // system.size()
        bytes_a_value = 12 + 100 * (self.settings.train_blocks - 1 + all_tokens)
        return torch.cuda.mem_get_info(self.device)[0] - GPU_RESERVE - rows * example.numel() * bytes_a_value

    def cached(self, pixels: Pixels, encode: Callable[[Tensor], Tensor], store: Store, kept: int, label: str) -> CachedImages:
        """`encode` of the plain views and of `kept` augmentations of each image."""
        store.writable &= self.keep
        cached = CachedImages(pixels, encode, store, self.device, kept)
        if store.writable:
            cached.fill(label)
        return cached

    def image_tokens(self, tower: Tower, images: Images, kept: int = 0, augment: Augment | None = None) -> CachedImages:
        """The image trunk's tokens."""
        dtype = sixteen_bits(self.precision)
        store = Store(
            self.cache_dir, "tokens", tower.signature(), tower.frozen_tail and fingerprint(tower.frozen_tail), str(dtype)
        )
        store.writable = not tower.trunk.has_hooks()
        pixels = Pixels(images, tower.size, tower.framing, self.settings.jitter, augment)
        return self.cached(pixels, tower.frozen_trunk(dtype), store, kept, "image trunk")

    def hold_on_gpu(self, tokens: CachedImages, all_tokens: bool = False) -> None:
        """As many of them as fit beside a step. all_tokens: a step computes all of the last block, and needs more room."""
        if self.device.type == "cuda":
            tokens.make_resident(self._room_on_gpu(tokens.example, all_tokens))

    def prepare_for_training(self, cached: CachedImages) -> None:
        """If steps will have to make augmented views, keep the photos at hand."""
        if self.settings.epochs and not (cached.kept and cached.is_complete()):
            cached.pixels.keep_in_memory()
