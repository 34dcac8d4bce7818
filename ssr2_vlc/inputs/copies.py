"""Knowing a picture again after its tags have been edited, or after it has been shrunk or compressed anew."""

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ssr2_vlc.discovery.space import components, nearest
from ssr2_vlc.inputs.images import content_hash

SIDE = 16  # of a thumbnail
LOOK_BYTES = 16 + 3 * SIDE**2
ALIKE = 0.15  # the most that a copy's thumbnail differs, as a share of its contrast
WORST = 24  # and in any one value of 255


def look(image: Image.Image) -> Tensor:
    """LOOK_BYTES bytes: a hash of the pixels, and then a thumbnail."""
    thumbnail = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR)
    return torch.frombuffer(bytearray.fromhex(content_hash(np.asarray(image))) + thumbnail.tobytes(), dtype=torch.uint8)


def picture(look: Tensor) -> str:
    """The hash of the pixels."""
    return look[:16].numpy().tobytes().hex()


def originals(looks: Tensor, sizes: Tensor) -> Tensor:
    """For each photo (N,), the one with the largest file among its copies. looks: (N, LOOK_BYTES). sizes: (N,)."""
    thumbnails = looks[:, 16:].view(-1, SIDE, SIDE, 3)
    coarse = torch.cat([F.avg_pool2d(block.permute(0, 3, 1, 2).float(), 2).flatten(1) for block in thumbnails.split(4096)])
    coarse = F.normalize(coarse - coarse.mean(1, keepdim=True), dim=1)
    candidates = nearest(coarse, coarse, 4)[1]

    are_copies = []
    for rows in torch.arange(len(looks)).split(1024):
        own = thumbnails[rows, None].float()
        differences = (own - thumbnails[candidates[rows]]).flatten(2)
        contrast = own.var((2, 3)).mean(2).sqrt()
        are_copies.append((differences.square().mean(2).sqrt() < ALIKE * contrast) & (differences.abs().amax(2) <= WORST))
    is_copy = torch.cat(are_copies)
    groups = components(is_copy.nonzero()[:, 0], candidates[is_copy], len(looks))

    largest: dict[int, int] = {}
    for row in sizes.argsort(descending=True, stable=True).tolist():
        largest.setdefault(int(groups[row]), row)
    return torch.tensor([largest[group] for group in groups.tolist()])
