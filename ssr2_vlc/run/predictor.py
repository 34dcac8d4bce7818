"""What a finished run predicts with, described in JSON, so that it loads without its method's file and runs no code."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from ssr2_vlc import models
from ssr2_vlc.features.views import Views
from ssr2_vlc.system import UserError

_KINDS = nn.Identity, nn.GELU, nn.ReLU, nn.Linear, models.Classifier, models.ProjectionHead, models.ImagePrototype
_LAYERS = {kind.__name__: kind for kind in _KINDS}


class Predictor(NamedTuple):
    """Tails, perhaps a head on the image's, and then classifiers that vote, or else the clustering in `tensors`."""

    tails: Any  # by modality
    head: nn.Module | None = None
    classifiers: Any = None  # by modality
    trust: Mapping[str, float] = {}
    temperature: float = 1.0
    tensors: Mapping[str, Tensor] = {}

    def described(self, model: nn.Module, views: Views) -> dict[str, Any]:
        """Its layers must be parts of the `model` that is checkpointed."""
        names = {module: name for name, module in model.named_modules(prefix="model")}
        return {
            "tails": {modality: names[tail] for modality, tail in self.tails.items()},
            "head": None if self.head is None else [names[self.head], _described(self.head)],
            "classifiers": {modality: names[classifier] for modality, classifier in (self.classifiers or {}).items()},
            "trust": dict(self.trust),
            "temperature": self.temperature,
            "frozen_patches": views.tower.frozen_tail is not None,
            "prompting": views.text and views.text.prompting,
            "lexicons": views.text and views.text.lexicons,
        }


def _described(layer: Any) -> dict[str, Any]:
    """The layer's kind, and the arguments that make one."""
    arguments: dict[str, Any] = {}
    if type(layer) is nn.Sequential:
        arguments = {"layers": list(map(_described, layer))}
    elif type(layer) is nn.Linear:
        arguments = {"in_features": layer.in_features, "out_features": layer.out_features, "bias": layer.bias is not None}
    elif type(layer) is nn.GELU:
        arguments = {"approximate": layer.approximate}
    elif type(layer) is models.Classifier:
        arguments = {"dim": layer.weight.shape[1], "classes": len(layer.weight)}
    elif type(layer) in (models.ProjectionHead, models.ImagePrototype):
        arguments = layer.arguments
    return {"layer": type(layer).__name__, **arguments}


def build(description: Mapping[str, Any]) -> nn.Module:
    """A described layer, with fresh weights."""
    arguments = dict(description)
    kind = arguments.pop("layer")
    if kind == "Sequential":
        return nn.Sequential(*map(build, arguments["layers"]))
    if kind not in _LAYERS:
        raise UserError(f"the run predicts through a {kind}, which is not among the layers that load: {', '.join(_LAYERS)}")
    return _LAYERS[kind](**arguments)
