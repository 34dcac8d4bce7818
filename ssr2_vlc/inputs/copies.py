"""Knowing a picture again after its tags have been edited, or after it has been shrunk or compressed anew."""

import functools
import os
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ssr2_vlc.data import DataError, Source
from ssr2_vlc.discovery.fitting import Hints
from ssr2_vlc.discovery.outliers import AreAlike
from ssr2_vlc.discovery.space import components, nearest
from ssr2_vlc.inputs.images import Images, content_hash, load_image
from ssr2_vlc.store import Store
from ssr2_vlc.system import in_threads

SIDE = 16  # of a thumbnail
THUMBNAIL_BYTES = 16 + 3 * SIDE**2
ALIKE = 0.15  # the most that a copy's thumbnail differs, as a share of its contrast
WORST = 24  # and in any one value of 255
MOST_SHIFT = 0.3  # the usual difference at an edge between two frames, at most, as a share of its contrast
SHIFTS = 6  # times the usual difference, that one place may have
UNEXPLAINED = 18  # and this much more, of 255
Skipped = list[tuple[str, str]]  # path and reason


def thumbnail(source: Source) -> Tensor:
    """THUMBNAIL_BYTES bytes: a hash of the photo's pixels, and then SIDE² of them."""
    image = load_image(source, 128)
    small = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR)
    return torch.frombuffer(bytearray.fromhex(content_hash(np.asarray(image))) + small.tobytes(), dtype=torch.uint8)


def readable(paths: Sequence[str], store: Store | None = None) -> tuple[dict[str, str], dict[str, Tensor], Skipped]:
    """The hashes and the thumbnails of the files that decode, and the others with their reasons."""
    hashes, thumbnails = {}, {}

    def fault(path: str) -> str:
        try:
            if not os.path.isfile(path):
                return "no such file"
            key = hashes[path] = content_hash(path)
            thumbnails[path] = torch.empty(THUMBNAIL_BYTES, dtype=torch.uint8)
            if not (store and store.read(key, thumbnails[path])):
                thumbnails[path] = thumbnail(path)
                if store:
                    store.write({key: thumbnails[path]})
        except OSError as error:
            return f"unreadable ({error.strerror})"
        except DataError as error:
            return str(error).removeprefix(f"{path}: ")
        return ""

    faults = dict(zip(paths, in_threads(fault, paths, "checking images"), strict=True))
    good = [path for path in paths if not faults[path]]
    return {path: hashes[path] for path in good}, thumbnails, [(path, why) for path, why in faults.items() if why]


def pixel_hash(thumbnail: Tensor) -> str:
    return thumbnail[:16].numpy().tobytes().hex()


def originals(thumbnails: Tensor, sizes: Tensor) -> Tensor:
    """For each photo (N,), the one with the largest file among its copies. thumbnails: (N, THUMBNAIL_BYTES). sizes: (N,)."""
    pixels = thumbnails[:, 16:].view(-1, SIDE, SIDE, 3)
    coarse = torch.cat([F.avg_pool2d(block.permute(0, 3, 1, 2).float(), 2).flatten(1) for block in pixels.split(4096)])
    coarse = F.normalize(coarse - coarse.mean(1, keepdim=True), dim=1)
    candidates = nearest(coarse, coarse, 4)[1]

    are_copies = []
    for rows in torch.arange(len(thumbnails)).split(1024):
        own = pixels[rows, None].float()
        differences = (own - pixels[candidates[rows]]).flatten(2)
        contrast = own.var((2, 3)).mean(2).sqrt()
        are_copies.append((differences.square().mean(2).sqrt() < ALIKE * contrast) & (differences.abs().amax(2) <= WORST))
    is_copy = torch.cat(are_copies)
    groups = components(is_copy.nonzero()[:, 0], candidates[is_copy], len(thumbnails))

    largest: dict[int, int] = {}
    for row in sizes.argsort(descending=True, stable=True).tolist():
        largest.setdefault(int(groups[row]), row)
    return torch.tensor([largest[group] for group in groups.tolist()])


def _nearly_the_same(first: Tensor, second: Tensor) -> Tensor:
    """Whether (P,) thumbnails (P, 3, S, S) differ only as a shift and a change of brightness would make them.

    A shift changes a pixel in proportion to the contrast around it, all over the picture. Another subject changes one place.
    """
    first = first * second.mean((1, 2, 3), keepdim=True) / first.mean((1, 2, 3), keepdim=True).clamp(min=1)
    difference = (first - second).abs().amax(1)
    first_contrast, second_contrast = ((F.max_pool2d(x, 3, 1, 1) + F.max_pool2d(-x, 3, 1, 1)).amax(1) for x in (first, second))
    contrast = first_contrast.minimum(second_contrast).flatten(1)
    edges = contrast.topk(contrast.shape[1] // 2)
    shift = (difference.flatten(1).gather(1, edges.indices) / (edges.values + 1)).median(1, keepdim=True).values
    unexplained = difference.flatten(1) - SHIFTS * shift.clamp(max=MOST_SHIFT) * contrast
    return unexplained.amax(1) <= UNEXPLAINED


def comparing(sources: Sequence[Source], thumbnails: Sequence[Tensor] = ()) -> AreAlike:
    """Without their `thumbnails`, the photos that it is asked about are decoded."""

    @functools.cache
    def pixels(row: int) -> Tensor:
        found = thumbnails[row] if thumbnails else thumbnail(sources[row])
        return found[16:].view(SIDE, SIDE, 3)

    def are_alike(first: Tensor, second: Tensor) -> Tensor:
        in_threads(pixels, torch.cat([first, second]).unique().tolist(), "comparing photos")
        found = [torch.zeros(0, dtype=torch.bool)]
        for start in range(0, len(first), 1024):
            sides = [torch.stack(list(map(pixels, rows[start : start + 1024].tolist()))) for rows in (first, second)]
            found.append(_nearly_the_same(*(side.permute(0, 3, 1, 2).float() for side in sides)))
        return torch.cat(found)

    return are_alike


def hints(pool: Images, n_old: int, previous: Tensor | None = None) -> Hints:
    """What the clustering can know of these images beside their embeddings and labels."""
    return Hints(previous, pool.junk, pool.originals, n_old, comparing(pool.sources, pool.thumbnails))
