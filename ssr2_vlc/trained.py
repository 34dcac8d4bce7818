"""A finished run's trained layers and clusters, applied to new images."""

import functools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from ssr2_vlc import adaptive, cluster, discovery, models, upgrade
from ssr2_vlc.config import restore
from ssr2_vlc.data import DataError
from ssr2_vlc.discovery import Answers
from ssr2_vlc.features import Features
from ssr2_vlc.features.joined import JoinedEncoders
from ssr2_vlc.features.retrieval import nearest_prompts
from ssr2_vlc.features.retriever import Retriever
from ssr2_vlc.fusion import Fusion
from ssr2_vlc.images import Images, as_source, content_hash
from ssr2_vlc.outputs.writing import prediction_rows
from ssr2_vlc.runs import CHECKPOINT, RETRAIN, load, read_json, section
from ssr2_vlc.system import UserError

Photo = str | os.PathLike[str] | Image.Image
Modal = dict[str, Tensor]


def _listed(photos: Photo | Iterable[Photo]) -> tuple[list[str], Images]:
    """What to call each photo, which for one in memory is its position, and the photos."""
    photos = [photos] if isinstance(photos, str | os.PathLike | Image.Image) else list(photos)
    if not photos:
        raise DataError("there is no image: give paths or PIL images")
    sources = [as_source(photo) if isinstance(photo, Image.Image) else os.path.abspath(photo) for photo in photos]
    names = [source if isinstance(source, str) else str(position) for position, source in enumerate(sources)]
    return names, Images(sources, list(map(content_hash, sources)), torch.full((len(sources),), -1))


class Trained(nn.Module):
    """What `ssr2_vlc.load` gives. Its parts are ordinary modules.

    trunks, tails: by modality, the frozen and the trained part of each tower. discover.py's are numbered by encoder.
    classifiers: SSR²-GCD's, by modality. prototype: VLC's self-attention.
    settings: the run's flags. result: its results.json.
    """

    trunks: Any
    tails: Any
    classifiers: Any

    def __init__(self, folder: Path, **local: str) -> None:
        super().__init__()
        if not (folder / "results.json").exists():
            raise UserError(f"{folder} is not a finished run: give the --out folder of a command that has ended")
        self.result = read_json(folder / "results.json")
        self._tensors, self._facts = load(folder / CHECKPOINT, RETRAIN)
        self._is_discovered = bool(section(self._tensors, "discovery"))
        self.settings = restore(self.result["settings"] | {"precision": self.result["precision"]} | local)
        self._features = Features(self.settings, keep=False)
        self._features.expected = self.result["weights"]

        if self.settings.script == "discover":
            self._encoders = JoinedEncoders(self._features)
            self._towers = {str(number): tower for number, tower in enumerate(self._encoders.towers)}
        else:
            has_text_tower = self.settings.script == "ssr2" and self.settings.has_text
            self._towers = {kind: self._features.tower(kind) for kind in ["image", *["text"] * has_text_tower]}
        self.trunks = nn.ModuleDict({kind: tower.trunk for kind, tower in self._towers.items()})
        self.tails = nn.ModuleDict({kind: tower.tail for kind, tower in self._towers.items()})
        self.classifiers = nn.ModuleDict()

        if self.settings.script == "ssr2":
            for modality, tail in self.tails.items():
                self.classifiers[modality] = models.Classifier(tail.dim, self._facts["k"])
                self._restore(tail, f"model.tails.{modality}")
                self._restore(self.classifiers[modality], f"model.classifiers.{modality}")
        if self.settings.script == "vlc":
            kind = self.settings.image_branch if self.settings.has_text else "none"
            self.prototype = models.ImagePrototype(self.tails["image"].dim, kind=kind, residual=self.settings.residual_attention)
            self._restore(self.tails["image"], "model.best.tails.image")
            self._restore(self.prototype, "model.best.image")
        self.eval()

    def _restore(self, layer: nn.Module, name: str) -> None:
        try:
            layer.to(self._features.device).load_state_dict(section(self._tensors, name))
        except RuntimeError as error:
            raise UserError(f"the run's {name} does not fit this code's: predict with the code that trained it") from error

    @functools.cached_property
    def _retriever(self) -> Retriever:
        return Retriever(self._features)

    def _ssr2_embeddings(self, images: Images) -> Modal:
        tail, tokens = self.tails["image"], self._features.image_tokens(self._towers["image"], images)
        if "text" not in self.tails:
            return {"image": F.normalize(tokens.embed(tail), dim=1)}
        retriever = self._retriever
        if (pretrained := retriever.image) and retriever.shares_trunk:  # nothing is cached, so one pass serves both
            h, queries = tokens.embed(lambda x: torch.cat([tail(x), pretrained.tail(x)], 1)).chunk(2, 1)
        else:
            h, queries = tokens.embed(tail), retriever.queries(images)
        prompts = nearest_prompts(retriever, self._towers["text"], F.normalize(queries, dim=1), *self._facts["lexicons"])
        return {"image": F.normalize(h, dim=1), "text": prompts.embed(self.tails["text"])}

    def _v(self, tokens: Tensor) -> Tensor:
        tail = self.tails["image"]
        patches = tail.frozen_patches(tokens)
        if patches is None and self.prototype.attention:
            return self.prototype(tail.all_tokens(tokens))
        return self.prototype(tail(tokens)[:, None], patches)

    def _embeddings(self, images: Images) -> Modal:
        if self.settings.script == "ssr2":
            return self._ssr2_embeddings(images)
        if self.settings.script == "vlc":
            return {"image": self._features.image_tokens(self._towers["image"], images).embed(self._v)}
        return {"image": self._encoders.embed(images)}

    def _answers(self, z: Modal) -> Answers:
        if self._is_discovered:
            x = Fusion(section(self._tensors, "means"), self._facts["trust"])(z) if self.classifiers else z["image"]
            return discovery.Model.stored(self._tensors).sort(x)
        if self.classifiers:
            temperature = adaptive.vote_temperature(self.settings)
            return Answers.plain(*models.vote(self.classifiers, z, self._facts["trust"], temperature))
        rule = section(self._tensors, "rule")
        return Answers.plain(*cluster.place(upgrade.as_clustered(z["image"], rule), rule["centres"], rule.get("bias")))

    def embed(self, photos: Photo | Iterable[Photo]) -> Modal:
        """Unit rows (n, d) on the CPU, as in the run's embeddings.npz: "image", and for SSR²-GCD "text"."""
        z = self._embeddings(_listed(photos)[1])
        if self.settings.script == "discover":
            return {"image": discovery.Model.stored(self._tensors).sphere(z["image"])}
        return z

    def predict(self, photos: Photo | Iterable[Photo]) -> list[dict[str, Any]]:
        """For each photo, the columns of predictions.csv."""
        names, images = _listed(photos)
        return prediction_rows(names, self._answers(self._embeddings(images)), self.result, self._is_discovered)
