"""The one way in which a view's pixels are made, on the host, whatever the device.

View 0 of an image is the plain one. Any other is an augmentation, which depends only on the image's content and that number.
"""

import contextlib
import inspect
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import default_collate, get_worker_info

from ssr2_vlc import data, system
from ssr2_vlc.encoders.tower import Framing
from ssr2_vlc.files import digest
from ssr2_vlc.inputs.images import Images, content_hash, load_image
from ssr2_vlc.system import UserError, say

Augment = Callable[..., Any]  # a PIL image, and any of the arguments of `data.view` that it names -> a PIL image, or its array
MEMORY_SHARE = 0.25  # of the job's memory, that the shrunk photos may take
BLOCK = 1024  # shrunk photos in one tensor


@contextlib.contextmanager
def _own_random_state() -> Iterator[None]:
    """Views seed the global generators, which must not show in the training process's own draws."""
    python, numpy, pytorch = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(pytorch)


def _seeded(content: str, number: int) -> random.Random:
    """The view's own generator. The global ones are seeded too, since torchvision's transforms draw from those."""
    seed = int(digest(content, number)[:8], 16)
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    return random.Random(f"{content}-{number}")


class Pixels:
    """Makes the views of some images. Workers get it by pickle where they are not forked."""

    def __init__(self, images: Images, size: int, framing: Framing, jitter: float = 0.0, augment: Augment | None = None) -> None:
        self.sources = images.sources
        self.hashes = images.hashes
        self.size = size
        self.framing = framing
        self.augment: Augment = augment or data.view
        self._named = set(inspect.signature(self.augment).parameters)
        self._options = {"size": size, "jitter": jitter, **framing._asdict()}
        self._shrunk: list[tuple[int, int, int, int]] = []  # for the first images: the block, offset, width and height
        self._blocks: list[Tensor] = []

    def __len__(self) -> int:
        return len(self.sources)

    def _decode(self, image: int) -> Image.Image:
        return load_image(self.sources[image], 2 * self.size)

    def _shrink(self, photo: Image.Image) -> Image.Image:
        return data.shrink(photo, self.size, self.framing.squash, self.framing.resample)

    def keep_in_memory(self) -> None:
        """Decode and shrink each photo once, for all its augmented views, if the photos fit."""
        room, usual_bytes = MEMORY_SHARE * system.memory(), 4 * (self.size * 256 / 224) ** 2  # of a photo of 4 to 3
        if len(self) * usual_bytes > room:
            say(f"the shrunk photos would take over {room / 1e9:.1f} GB of memory: they are decoded at each use")
            return
        with ThreadPoolExecutor(system.workers()) as pool:
            for start in system.progress(range(len(self._shrunk), len(self), BLOCK), "decoding"):
                block = range(start, min(start + BLOCK, len(self)))
                photos, offset = list(pool.map(lambda image: np.asarray(self._shrink(self._decode(image))), block)), 0
                for photo in photos:
                    self._shrunk.append((len(self._blocks), offset, photo.shape[1], photo.shape[0]))
                    offset += photo.size
                self._blocks.append(torch.from_numpy(np.concatenate([photo.ravel() for photo in photos])))
                if sum(map(len, self._blocks)) > room:
                    return

    def _from_memory(self, image: int) -> Image.Image:
        block, offset, width, height = self._shrunk[image]
        return Image.frombytes("RGB", (width, height), self._blocks[block].numpy()[offset : offset + 3 * width * height].data)

    def _decoded(self, images: Sequence[int]) -> Iterator[Image.Image]:
        """A few at a time, since they may be large. A worker has one core."""
        threads = 1 if get_worker_info() else system.workers()
        with ThreadPoolExecutor(threads) as pool:
            for start in range(0, len(images), threads):
                yield from (pool.map if threads > 1 else map)(self._decode, images[start : start + threads])

    def _augmented(self, shrunk: Image.Image, rng: random.Random) -> np.ndarray:
        arguments = {name: value for name, value in (self._options | {"rng": rng}).items() if name in self._named}
        view = self.augment(shrunk, **arguments)
        pixels = np.asarray(view.convert("RGB") if isinstance(view, Image.Image) else view).copy()
        if pixels.shape != (self.size, self.size, 3) or pixels.dtype != np.uint8:
            raise UserError(
                f"the augmentation gave {pixels.dtype} of shape {pixels.shape}: let it give a PIL image of {self.size} × "
                f"{self.size}, without ToTensor or Normalize, since the trunk standardises its own input"
            )
        return pixels

    def _views(self, photo: Image.Image | None, image: int, numbers: Iterable[int]) -> Iterator[np.ndarray]:
        """Each augmentation gets a copy of its own, which it may change in place."""
        shrunk = None
        for number in numbers:
            rng = _seeded(self.hashes[image], number)
            if photo and number == 0:
                yield np.array(data.view(photo.copy(), self.size, None, 0.0, *self.framing))
            elif photo:
                shrunk = shrunk or self._shrink(photo)
                yield self._augmented(shrunk.copy(), rng)
            else:
                yield self._augmented(self._from_memory(image), rng)

    def __call__(self, rows: np.ndarray) -> Tensor:
        """8-bit pixels (n, S, S, 3) for rows (n, ≥2) of image and view number."""
        positions = defaultdict(list)
        for position, image in enumerate(rows[:, 0].tolist()):
            positions[image].append(position)
        with_plain_view = set(rows[rows[:, 1] == 0, 0].tolist())
        to_decode = dict.fromkeys(image for image in positions if image in with_plain_view or image >= len(self._shrunk))

        views: dict[int, np.ndarray] = {}
        decoded = self._decoded(list(to_decode))
        with _own_random_state():
            for image, its_positions in positions.items():
                photo = next(decoded) if image in to_decode else None
                views.update(zip(its_positions, self._views(photo, image, rows[its_positions, 1].tolist()), strict=True))
        return default_collate([views[position] for position in range(len(rows))])  # in a worker, into shared memory

    def signature(self, augmented: bool) -> str | None:
        """A name for all but the library's code that decides a view's pixels. None for a method's own function, which may
        depend on anything. It covers a few views of noise, in case `data.view` or a part of it has been patched.
        """
        if augmented and self.augment is not data.view:
            return None
        noise = np.random.default_rng(0).integers(0, 256, (30, 40, 3), dtype=np.uint8)
        probe = Pixels(Images([noise], [""], torch.zeros(1)), self.size, self.framing, self._options["jitter"])
        numbers = range(1, 17) if augmented else [0]
        views = probe(np.array([(0, number) for number in numbers]))
        return digest(self.size, tuple(self.framing), augmented and self._options["jitter"], content_hash(views.numpy()))
