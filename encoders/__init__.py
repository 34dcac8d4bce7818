"""Pretrained towers, each split into a frozen trunk and a trained tail (the last block and the projection).

    tower = load_tower("ViT-B/16", "image")
    z = tower.tail(tower.trunk(pixels))          # the library's own embedding, not normalised

`loading` picks a family's loader, and each family has a file. The folder imports nothing from outside itself.
"""

from .blocks import Block, PoolingHead
from .loading import ImageClassifier, is_clip, load_tower, load_towers
from .pixels import CLIP_COLOURS, IMAGENET_COLOURS, Colours, Framing
from .tower import DTYPES, Reading, Tail, Tower, Trunk, WeightsError, choose_precision, fingerprint

__all__ = [
    "CLIP_COLOURS",
    "DTYPES",
    "IMAGENET_COLOURS",
    "Block",
    "Colours",
    "Framing",
    "ImageClassifier",
    "PoolingHead",
    "Reading",
    "Tail",
    "Tower",
    "Trunk",
    "WeightsError",
    "choose_precision",
    "fingerprint",
    "is_clip",
    "load_tower",
    "load_towers",
]
