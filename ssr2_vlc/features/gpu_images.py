"""`data.view` on a GPU: the host only decodes each photo, and the GPU crops, resizes, flips and jitters its views."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ssr2_vlc import system
from ssr2_vlc.data import Augmentation, Source
from ssr2_vlc.inputs.images import load_image

LONGEST = 3  # times the view's size: a photo with a longer side is shrunk on the host


class Photo(NamedTuple):
    pixels: np.ndarray
    size: tuple[int, int]  # the width and height before any shrinking, which its cuts are drawn for


class Canvas(NamedTuple):
    photos: Tensor  # (photos, H, W, 3): each in the top left corner of its slot
    slots: Tensor  # (views,): each view's photo
    spans: Tensor  # (views, 2, 3): down and across, the view's start and end (a flip runs backwards) and the photo's length
    colours: Tensor  # (views, changes, 3): each change of colour is x -> a·x + b·grey + c·mean(grey)


def decode(source: Source, size: int) -> Photo:
    image = load_image(source, 2 * size)
    whole = image.size
    if max(whole) > LONGEST * size:
        scale = min(1.0, size * 256 / 224 / min(whole))
        width, height = (min(LONGEST * size, round(scale * length)) for length in whole)
        image = image.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=2)
    return Photo(np.asarray(image), whole)


def _spans(photo: Photo, cut: Augmentation) -> list[list[float]]:
    height, width = photo.pixels.shape[:2]
    across, down = width / photo.size[0], height / photo.size[1]
    left, top, right, bottom = cut.box
    if cut.flip:
        left, right = right, left
    return [[top * down, bottom * down, height], [left * across, right * across, width]]


def _blends(cut: Augmentation, count: int) -> list[list[float]]:
    """Pillow blends an image with black for brightness, with its mean grey for contrast, and with its greys for saturation."""
    blends = [[factor, (1 - factor) * (kind == 2), (1 - factor) * (kind == 1)] for kind, factor in cut.colour_changes]
    return blends + [[1.0, 0.0, 0.0]] * (count - len(blends))


def lay_out(
    photos: Sequence[Photo], views: Sequence[tuple[int, Augmentation]], device: torch.device, pool: ThreadPoolExecutor
) -> Canvas:
    """The host's work. `views` pairs the index of a photo with a cut of it."""
    height, width = (max(photo.pixels.shape[axis] for photo in photos) for axis in (0, 1))
    canvas = torch.empty(len(photos), height, width, 3, dtype=torch.uint8, pin_memory=device.type == "cuda")

    def paste(slot: np.ndarray, photo: Photo) -> None:
        slot[: photo.pixels.shape[0], : photo.pixels.shape[1]] = photo.pixels

    list(pool.map(paste, canvas.numpy(), photos))
    changes = max(len(cut.colour_changes) for _, cut in views)
    return Canvas(
        canvas,
        system.staged([slot for slot, _ in views], device),
        system.staged([_spans(photos[slot], cut) for slot, cut in views], device),
        system.staged([_blends(cut, changes) for _, cut in views], device),
    )


def _weights(spans: Tensor, size: int, length: int, resample: int) -> Tensor:
    """Pillow's filter along one axis, as matrices (n, size, length). It widens where the photo shrinks, against aliasing."""
    start, end, extent = spans[:, :, None, None].unbind(1)
    step = (end - start) / size
    centres = start + step * (torch.arange(size, device=spans.device)[:, None] + 0.5)
    positions = torch.arange(length, device=spans.device) + 0.5
    x = (positions - centres).abs() / step.abs().clamp(min=1)
    if resample == Image.Resampling.BILINEAR:
        weights = (1 - x).clamp(min=0)
    else:  # bicubic, which stands in for the rarer filters too
        x = x.clamp(max=2)
        weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    weights = weights * (positions < extent)
    return weights / weights.sum(2, keepdim=True)


def _jitter(x: Tensor, colours: Tensor) -> Tensor:
    """x: (n, S, S, 3), from 0 to 255. It is rounded as Pillow rounds."""
    for blend in colours.unbind(1):
        own, of_grey, of_mean = blend[:, :, None, None, None].unbind(1)
        red, green, blue = x.split(1, 3)
        grey = (0.299 * red + 0.587 * green + 0.114 * blue).round()
        x = (own * x + of_grey * grey + of_mean * grey.mean((1, 2), keepdim=True).round() + 1e-3).floor().clamp(0, 255)
    return x


def cut(canvas: Canvas, size: int, resample: int, device: torch.device, chunk: int) -> Iterator[Tensor]:
    """The GPU's work: 8-bit views (n, size, size, 3), a chunk at a time."""
    photos, slots, spans, colours = (system.put(part, device) for part in canvas)
    down = _weights(spans[:, 0], size, photos.shape[1], resample)
    across = _weights(spans[:, 1], size, photos.shape[2], resample)
    for start in range(0, len(slots), chunk):
        rows = slice(start, start + chunk)
        with torch.autocast(device.type, enabled=False):
            x = torch.einsum("nyh,nhwc->nywc", down[rows], photos.index_select(0, slots[rows]).float())
            x = torch.einsum("nxw,nywc->nyxc", across[rows], x).round().clamp(0, 255)
        yield _jitter(x, colours[rows]).to(torch.uint8).contiguous()
