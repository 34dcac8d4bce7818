"""The frozen part of a run: the pretrained towers on their device, and their cached output."""

import functools
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from ssr2_vlc import system
from ssr2_vlc.encoders import loading
from ssr2_vlc.encoders.tower import Framing, Tower, fingerprint
from ssr2_vlc.features.cache import CachedImages, Store
from ssr2_vlc.features.text import sixteen_bits
from ssr2_vlc.inputs.images import DECODING, Images
from ssr2_vlc.settings import Common, option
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

    @functools.cached_property
    def autocast(self) -> Callable[[], torch.autocast]:
        return functools.partial(torch.autocast, self.device.type, torch.bfloat16, enabled=self.precision == "bf16")

    def note_weights(self, setting: str, weights: str, *other_parts: object) -> None:
        if self.expected.get(setting, weights) != weights:
            name = getattr(self.settings, setting)
            raise UserError(f"{name} is not what this run was trained with: give {option(setting)} those weights")
        self.weights[setting] = weights
        self.contents[setting] = " ".join(map(str, other_parts))

    def tower(self, kind: str, trains_projection: bool = False) -> Tower:
        """The "image" or the "text" tower, with gradients for its last blocks."""
        settings, setting = self.settings, f"{kind}_encoder"
        name = getattr(settings, setting)
        tower = loading.load_tower(name, kind, option(setting), settings.reading)
        last_block = fingerprint(tower.tail)  # the same in any precision and with any --train-blocks
        tower.train_blocks(settings.train_blocks, f"--train-blocks {settings.train_blocks} does not suit {name}")
        tower.to(self.device, self.precision)
        for note in tower.notes:
            system.say(f"{option(setting)} {name} {note}")
        self.note_weights(setting, fingerprint(tower.trunk), last_block, *tower.framing)
        tower.tail.projection.requires_grad_(trains_projection or tower.tail.block is None)
        if not settings.encoder_lr:
            tower.tail.requires_grad_(False)
        if kind == "image" and settings.image_size:
            tower = tower.resized(settings.image_size, f"--image-size {settings.image_size} does not suit {name}")
            tower = settings.reading.framed(tower)
        return tower

    def _room_on_gpu(self, example: Tensor, all_tokens: bool) -> int:
        """The bytes that are free, less what a step needs, which is far more for each block that computes all its tokens."""
        torch.cuda.empty_cache()  # what torch holds of a retriever that has gone does not count as free
        rows = 2 * self.settings.batch_size // system.size()
        bytes_a_value = 12 + 100 * (self.settings.train_blocks - 1 + all_tokens)
        return torch.cuda.mem_get_info(self.device)[0] - GPU_RESERVE - rows * example.numel() * bytes_a_value

    def cached(
        self, images: Images, encode: Callable[[Tensor], Tensor], key: tuple[str, ...], size: int, framing: Framing, kept: int
    ) -> CachedImages:
        """`encode` of the images and of `kept` augmentations of each. `key` starts with the kind of entry."""
        store = Store(self.cache_dir, key[0], *key[1:], DECODING)
        store.writable = self.keep
        cached = CachedImages(images, encode, store, size, framing, self.device, kept, self.settings.jitter)
        if self.keep:
            cached.fill("image trunk" if key[0] == "tokens" else "retrieval")
        return cached

    def image_tokens(
        self, tower: Tower, images: Images, kept: int = 0, resident: bool = True, all_tokens: bool = False
    ) -> CachedImages:
        """The image trunk's tokens. With `resident`, a GPU holds as many of them as fit beside a step.

        all_tokens: a step computes every token of the last block, and so needs more room.
        """
        dtype = sixteen_bits(self.precision)
        encode = functools.partial(tower.encode, dtype=dtype)
        key = "tokens", *(fingerprint(part) for part in (tower.trunk, tower.frozen_tail) if part), self.device.type, str(dtype)
        cached = self.cached(images, encode, key, tower.size, tower.framing, kept)
        if self.keep and resident and self.device.type == "cuda":
            cached.make_resident(self._room_on_gpu(cached.example, all_tokens))
        return cached
