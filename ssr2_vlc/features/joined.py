"""discover.py's encoders. A photo is decoded once for all of them, and only its joined embedding is cached."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ssr2_vlc import data, system
from ssr2_vlc.encoders.loading import is_clip, load_tower
from ssr2_vlc.encoders.tower import Tower, fingerprint
from ssr2_vlc.features.retriever import Retriever
from ssr2_vlc.features.towers import Features
from ssr2_vlc.files import digest
from ssr2_vlc.inputs.images import DECODING, Images, load_image
from ssr2_vlc.settings import SIGLIP_2
from ssr2_vlc.store import Store
from ssr2_vlc.system import UserError, progress, say

# As NAME@PIXELS where the size is not the model's own
ENCODERS = {"best": f"{SIGLIP_2},facebook/dinov2-base@168", "fast": "facebook/dinov2-small@168"}


class JoinedEncoders:
    """The models of --encoders, and the --retriever that names classes, which is loaded once if it is among them."""

    def __init__(self, features: Features, encoders: str) -> None:
        self.features = features
        listed = ENCODERS.get(encoders, encoders).split(",")
        self.names, self.towers = list[str](), list[Tower]()
        for entry in listed:
            name, _, size = entry.rpartition("@") if entry.rpartition("@")[2].isdecimal() else (entry, "", "0")
            self.names.append(name)
            self.towers.append(self._tower(name, int(size)))
        self.widths = [tower.tail.dim for tower in self.towers]
        key = [(tower.trunk.weights, fingerprint(tower.tail), tower.size, tuple(tower.framing)) for tower in self.towers]
        features.note_weights("encoders", " ".join(trunk for trunk, *_ in key), digest(key))
        self.store = Store(features.cache_dir, "embeddings", [tower.signature() for tower in self.towers], key, DECODING)
        self.store.writable = features.keep

    @functools.cached_property
    def retriever(self) -> Retriever:
        features = self.features
        name = features.settings.retriever
        if not is_clip(name, "--retriever"):
            raise UserError(f"--retriever {name} cannot read names: give a CLIP or a SigLIP, or '' for numbers")
        return Retriever(features, is_fixed=False)

    def _tower(self, name: str, size: int) -> Tower:
        features = self.features
        if name == features.settings.retriever and not size and self.retriever.image:
            return self.retriever.image
        tower = load_tower(name, "image", "--encoders", features.settings.reading).to(features.device, features.precision)
        if size:
            tower = tower.resized(size, f"the size in --encoders {name}@{size} does not suit that model")
        return features.settings.reading.framed(tower)

    @torch.no_grad()
    def _encode(self, views: Sequence[Sequence[np.ndarray]], chunk: int) -> Tensor:
        """Rounding can depend on a batch's shape, so the shape is fixed: an entry is the same whichever run made it."""
        padded = [*views, *[views[0]] * (chunk - len(views))]
        blocks = []
        for tower, pixels in zip(self.towers, zip(*padded, strict=True), strict=True):
            tokens = tower.trunk(system.put(np.stack(pixels), self.features.device))
            blocks.append(F.normalize(tower.tail(tokens), dim=1))
        return torch.cat(blocks, 1)[: len(views)].half().cpu()

    def _views(self, source: data.Source) -> list[np.ndarray]:
        photo = load_image(source, 2 * max(tower.size for tower in self.towers))
        return [data.view(photo, tower.size, None, 0, *tower.framing) for tower in self.towers]

    def embed(self, images: Images) -> Tensor:
        """The encoders' unit embeddings side by side (N, sum(widths))."""
        sources = dict(zip(images.hashes, images.sources, strict=True))
        position = {content: row for row, content in enumerate(sources)}
        distinct = torch.empty(len(sources), sum(self.widths), dtype=torch.float16)
        absent = [content for content, row in position.items() if not self.store.read(content, distinct[row])]
        if absent:
            say(f"encoding {len(absent):,} of {len(sources):,} photos")

        chunk = 8 if self.features.device.type == "cpu" else 128
        batches = [absent[start : start + chunk] for start in range(0, len(absent), chunk)]
        with ThreadPoolExecutor(system.workers()) as pool:
            decoding = (pool.map(self._views, [sources[content] for content in batch]) for batch in batches)
            ahead = next(decoding, iter(()))
            for batch in progress(batches, "encoding"):
                views, ahead = list(ahead), next(decoding, iter(()))
                embeddings = self._encode(views, chunk)
                distinct[[position[content] for content in batch]] = embeddings
                self.store.write(dict(zip(batch, embeddings, strict=True)))
        return distinct[[position[content] for content in images.hashes]].float()

    def queries(self, images: Images, x: Tensor, rows: Tensor) -> Tensor:
        """The retriever's unit embeddings of some rows: from their joined embeddings x, if it is one of the encoders."""
        for tower, block in zip(self.towers, x[rows].split(self.widths, 1), strict=True):
            if tower is self.retriever.image:
                return block
        sources, hashes = ([column[row] for row in rows.tolist()] for column in (images.sources, images.hashes))
        return self.retriever.queries(Images(sources, hashes, images.labels[rows]))
