"""A finished run's trained layers and clusters, applied to new images."""

import functools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

from ssr2_vlc import cluster, models, upgrade
from ssr2_vlc.data import DataError
from ssr2_vlc.discovery import fitting
from ssr2_vlc.discovery.fitting import Answers
from ssr2_vlc.discovery.fusion import Fusion
from ssr2_vlc.features.joined import JoinedEncoders
from ssr2_vlc.features.retrieval import Prompting, nearest_prompts
from ssr2_vlc.features.retriever import Retriever
from ssr2_vlc.features.towers import Features
from ssr2_vlc.features.views import Modal
from ssr2_vlc.inputs.copies import comparing
from ssr2_vlc.inputs.images import Images, as_source, content_hash
from ssr2_vlc.run.predictor import OWN_MODEL, Layers
from ssr2_vlc.run.writing import prediction_rows
from ssr2_vlc.settings import recorded
from ssr2_vlc.storage import read_finished, section
from ssr2_vlc.system import UserError

Photo = str | os.PathLike[str] | Image.Image


def _listed(photos: Photo | Iterable[Photo]) -> tuple[list[str], Images]:
    """What to call each photo, which for one in memory is its position, and the photos."""
    photos = [photos] if isinstance(photos, str | os.PathLike | Image.Image) else list(photos)
    if not photos:
        raise DataError("there is no image: give paths or PIL images")
    sources = [as_source(photo) if isinstance(photo, Image.Image) else os.path.abspath(photo) for photo in photos]
    names = [source if isinstance(source, str) else str(position) for position, source in enumerate(sources)]
    return names, Images(sources, list(map(content_hash, sources)), torch.full((len(sources),), -1))


class Trained(Layers):
    """What `ssr2_vlc.load` gives. Its parts are ordinary modules.

    trunks, tails: by modality, the frozen and the trained part of each tower. discover.py's are numbered by encoder.
    classifiers: by modality, if the method has any. prototype: the layer after the image's tail, such as VLC's self-attention.
    settings: the run's flags. result: its results.json.
    """

    trunks: Any

    def __init__(self, folder: Path, **local: str) -> None:
        super().__init__()
        if not (folder / "results.json").exists():
            raise UserError(f"{folder} is not a finished run: give the --out folder of a command that has ended")
        self.result, self._tensors, self._described = read_finished(folder)
        if not self._described.get("faithful", True):
            raise UserError(f"{folder} was trained with a model that cannot be rebuilt from our own layers: {OWN_MODEL}")
        self._is_discovered = bool(section(self._tensors, "discovery"))
        values = self.result["settings"] | {"precision": self.result["precision"]} | local
        self.settings = recorded(values)
        self._features = Features(self.settings, keep=False)
        self._features.expected = self.result["weights"]

        self._encoders = JoinedEncoders(self._features, values["encoders"]) if "encoders" in self._described else None
        if self._encoders:
            self._towers = {str(number): tower for number, tower in enumerate(self._encoders.towers)}
        else:
            self._towers = {modality: self._features.tower(modality) for modality in self._described["tails"]}
        self.trunks = nn.ModuleDict({kind: tower.trunk for kind, tower in self._towers.items()})
        self.tails.update({kind: tower.tail for kind, tower in self._towers.items()})
        if not self._encoders:
            if self._described["frozen_patches"]:
                self._towers["image"] = self._towers["image"].with_frozen_patches()
            self.restore(self._described, self._tensors, self.result["k"], self._features.device)
        self.eval()

    @functools.cached_property
    def _retriever(self) -> Retriever:
        return Retriever(self._features)

    def _with_text(self, images: Images) -> Modal:
        tokens, retriever = self._features.image_tokens(self._towers["image"], images).loader(), self._retriever
        if (pretrained := retriever.image) and retriever.shares_trunk:  # nothing is cached, so one pass serves both
            z, queries = tokens.embed(lambda x: (self.embed_tokens(x), pretrained.tail(x)))
        else:
            z, queries = tokens.embed(self.embed_tokens), retriever.queries(images)
        prompting, lexicons = Prompting(*self._described["prompting"]), self._described["lexicons"]
        prompts = nearest_prompts(retriever, self._towers["text"], F.normalize(queries, dim=1), prompting, lexicons)
        return {"image": z, "text": prompts.embed(self.tails["text"])}

    def _embeddings(self, images: Images) -> Modal:
        if self._encoders:
            return {"image": self._encoders.embed(images)}
        if "text" in self.tails:
            return self._with_text(images)
        return {"image": self._features.image_tokens(self._towers["image"], images).loader().embed(self.embed_tokens)}

    def _answers(self, images: Images) -> Answers:
        z, described = self._embeddings(images), self._described
        if self._is_discovered:
            x = Fusion(section(self._tensors, "means"), described["trust"])(z) if self.classifiers else z["image"]
            return fitting.Model.stored(self._tensors).sort(x, comparing(images.sources))
        if self.classifiers:
            return Answers.plain(*models.vote(self.classifiers, z, described["trust"], described["temperature"]))
        rule = section(self._tensors, "rule")
        return Answers.plain(*cluster.place(upgrade.as_clustered(z["image"], rule), rule["centres"], rule.get("bias")))

    def embed(self, photos: Photo | Iterable[Photo]) -> Modal:
        """Unit rows (n, d) on the CPU, as in the run's embeddings.npz: "image", and for SSR²-GCD "text"."""
        z = self._embeddings(_listed(photos)[1])
        if self._encoders:
            return {"image": fitting.Model.stored(self._tensors).sphere(z["image"])}
        return z

    def predict(self, photos: Photo | Iterable[Photo]) -> list[dict[str, Any]]:
        """For each photo, the columns of predictions.csv."""
        names, images = _listed(photos)
        return prediction_rows(names, self._answers(images), self.result, self._is_discovered)
