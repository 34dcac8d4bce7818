"""What a finished run predicts with, described in JSON, so that it loads without its method's file and runs no code."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssr2_vlc import models
from ssr2_vlc.discovery.fitting import Answers
from ssr2_vlc.features.loader import Loader
from ssr2_vlc.features.text import PromptTokens
from ssr2_vlc.features.towers import Features
from ssr2_vlc.features.views import Modal, Views
from ssr2_vlc.storage import section
from ssr2_vlc.system import UserError

_KINDS = nn.Identity, nn.GELU, nn.ReLU, nn.Linear, models.Classifier, models.ProjectionHead, models.ImagePrototype
_LAYERS = {kind.__name__: kind for kind in _KINDS}
OWN_MODEL = "load its weights into your own Model, as docs/extending.md shows"
TOLERANCE = 1e-4  # of unit embeddings and confidences, between a model and the layers that stand for it


class Predictor(NamedTuple):
    """What `load` is to build: tails, perhaps a head on the image's, and then classifiers or the clustering in `tensors`."""

    tails: Any  # by modality
    head: nn.Module | None = None
    classifiers: Any = None  # by modality
    trust: Mapping[str, float] = {}
    temperature: float = 1.0
    tensors: Mapping[str, Tensor] = {}

    def described(self, model: nn.Module, views: Views) -> dict[str, Any]:
        """Its layers are known by their names in the `model` that is checkpointed."""
        names = {module: name for name, module in model.named_modules(prefix="model")}
        return {
            "tails": {modality: names.get(tail) for modality, tail in self.tails.items()},
            "head": None if self.head is None else [names.get(self.head), _described(self.head)],
            "classifiers": {modality: names.get(classifier) for modality, classifier in (self.classifiers or {}).items()},
            "trust": dict(self.trust),
            "temperature": self.temperature,
            "frozen_patches": views.tower.frozen_tail is not None,
            "prompting": views.text and views.text.prompting,
            "lexicons": views.text and views.text.lexicons,
        }


def _described(layer: Any) -> dict[str, Any]:
    """The layer's kind, and the arguments that make one. Kinds go by name, since models.py may be imported under two."""
    kind = type(layer).__name__
    arguments: dict[str, Any] = {}
    if kind == "Sequential":
        arguments = {"layers": list(map(_described, layer))}
    elif kind == "Linear":
        arguments = {"in_features": layer.in_features, "out_features": layer.out_features, "bias": layer.bias is not None}
    elif kind == "GELU":
        arguments = {"approximate": layer.approximate}
    elif kind == "Classifier" and hasattr(layer, "gain"):
        arguments = {"dim": layer.weight.shape[1], "classes": len(layer.weight)}
    elif kind in ("ProjectionHead", "ImagePrototype"):
        arguments = getattr(layer, "arguments", {})
    return {"layer": kind, **arguments}


def _build(description: Mapping[str, Any]) -> nn.Module:
    """A described layer, with fresh weights."""
    arguments = dict(description)
    kind = arguments.pop("layer")
    if kind == "Sequential":
        return nn.Sequential(*map(_build, arguments["layers"]))
    return _LAYERS[kind](**arguments)


class Layers(nn.Module):
    """A run's trained layers, built from their description. prototype: the head after the image's tail."""

    tails: Any
    classifiers: Any

    def __init__(self) -> None:
        super().__init__()
        self.tails = nn.ModuleDict()
        self.classifiers = nn.ModuleDict()
        self.prototype: nn.Module = nn.Identity()

    def restore(self, described: Mapping[str, Any], tensors: Mapping[str, Tensor], k: int, device: torch.device) -> None:
        """Put the weights into the `tails`, which must be there, and into new classifiers and a new head."""
        layers = {}
        try:
            for modality, name in described["tails"].items():
                layers[name] = self.tails[modality]
            for modality, name in described["classifiers"].items():
                layers[name] = self.classifiers[modality] = models.Classifier(self.tails[modality].dim, k)
            if described["head"]:
                name, description = described["head"]
                layers[name] = self.prototype = _build(description)
            for name, layer in layers.items():
                layer.to(device).load_state_dict(section(tensors, name))
        except (KeyError, TypeError, RuntimeError) as error:
            raise UserError("the run's layers do not fit this code's: predict with the code that trained it") from error

    def embed_tokens(self, tokens: Tensor) -> Tensor:
        """The image trunk's tokens -> unit rows (n, d)."""
        tail = self.tails["image"]
        if not isinstance(self.prototype, models.ImagePrototype):
            return F.normalize(self.prototype(tail(tokens)), dim=1)
        patches = tail.frozen_patches(tokens)
        if patches is None and self.prototype.attention:
            return self.prototype(tail.all_tokens(tokens))
        return self.prototype(tail(tokens)[:, None], patches)

    def forward(self, tokens: Tensor, prompts: PromptTokens | None = None) -> Modal:
        z = {"image": self.embed_tokens(tokens)}
        if prompts:
            z["text"] = F.normalize(prompts.through(self.tails["text"]), dim=1)
        return z


def _as_pretrained(features: Features, views: Views) -> bool:
    """Whether the method has left the trunks, and the framing of the plain views, as `load` will find them."""
    towers = {"image": views.tower} | ({"text": views.text.tower} if views.text else {})
    for kind, tower in towers.items():
        if kind not in features.as_loaded:
            return False
        loaded, signature = features.as_loaded[kind]
        if (tower.signature(), tower.size, tower.framing) != (signature, loaded.size, loaded.framing):
            return False
    return True


def _votes_alike(layers: Layers, described: Mapping[str, Any], z: Modal, answers: Answers, block: int) -> bool:
    """In the model's own blocks, so that they round alike. One image in 10,000 may still break a tie in the other way."""
    differing = 0
    for rows in torch.arange(len(answers.clusters)).split(block):
        of_block = {modality: z[modality][rows] for modality in layers.classifiers}
        clusters, confidence = models.vote(layers.classifiers, of_block, described["trust"], described["temperature"])
        differs = (clusters != answers.clusters[rows]) | ((confidence - answers.confidence[rows]).abs() > TOLERANCE)
        differing += int(differs.sum())
    return differing <= len(answers.clusters) // 10_000


def is_faithful(
    described: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    features: Features,
    views: Views,
    k: int,
    z: Modal,
    answers: Answers,
) -> bool:
    """Whether what `load` would build from these gives the scored images the model's own embeddings z, and its `answers`.

    The embeddings are compared on the first block of images, and a classifier's answers on all.
    """
    if not _as_pretrained(features, views):
        return False
    layers = Layers()
    layers.tails.update({kind: copy.deepcopy(tower.tail) for kind, (tower, _) in features.as_loaded.items()})
    inputs = [part.as_input() for part in (views.tokens.scored, views.prompts.scored) if part]
    loader = Loader(inputs, len(answers.clusters), features.device)
    try:
        with torch.random.fork_rng(devices=[]):
            layers.restore(described, tensors, k, features.device)
        rebuilt = next(loader.outputs(layers, blocks=1))
        if not all(torch.allclose(x, z[modality][: len(x)], atol=TOLERANCE, rtol=0) for modality, x in rebuilt.items()):
            return False
    except (UserError, RuntimeError, ValueError, KeyError):  # they do not even fit together
        return False
    if section(tensors, "discovery") or section(tensors, "rule"):
        return True
    return bool(layers.classifiers) and _votes_alike(layers, described, z, answers, loader.batch_size)
