"""From a name or a path to the right family's loader. To add a family, write its `load` and name it in `_family`."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from . import bert, dino, dinov3, hub, hub_clip, hub_other, open_clip_format, openai_clip, siglip, timm_models
from .pixels import IMAGENET_COLOURS
from .tower import Tower, WeightsError

Loader = Callable[[str, bool], dict[str, Tower]]

BY_MODEL_TYPE: dict[str, Loader] = {  # the `model_type` of a config.json
    "bert": bert.load,
    "clip": hub_clip.load,
    "dinov2": dino.load,
    "dinov2_with_registers": dino.load,
    "dinov3_vit": dinov3.load,
    "siglip": siglip.load,
    "vit": dino.load,
}
VISION_LANGUAGE = (hub_clip.load, open_clip_format.load, openai_clip.load, siglip.load)


def _is_timm_name(name: str) -> bool:
    import timm

    return timm.is_model(name)


def _configuration(name: str, file: str) -> dict[str, Any]:
    from transformers.utils import cached_file

    path = Path(name, file) if os.path.isdir(name) else Path(cached_file(name, file))
    return json.loads(path.read_bytes())


def _family(name: str) -> Loader:
    if not os.path.isdir(name):
        if os.path.isfile(name) or re.match(r"ViT-|RN\d", name):
            return openai_clip.load
        if name.endswith((".pt", ".pth")) or os.path.isabs(name):
            raise FileNotFoundError("no such file")
        if "/" not in name and _is_timm_name(name):
            return timm_models.load
    try:
        config = _configuration(name, "config.json")
    except OSError:
        with contextlib.suppress(OSError):
            _configuration(name, "open_clip_config.json")
            return open_clip_format.load
        raise
    if "architecture" in config:
        return timm_models.load
    if "model_type" not in config:
        return open_clip_format.load
    return BY_MODEL_TYPE.get(config["model_type"], hub_other.load)


@contextlib.contextmanager
def _loading(name: str, flag: str, wanted: str = "a model that docs/backbones.md lists") -> Iterator[None]:
    try:
        yield
    except WeightsError:
        raise
    except Exception as error:  # the libraries raise many kinds
        reason = (str(error).strip() or type(error).__name__).splitlines()[0][:120]
        if os.path.exists(name):
            cure = f"give {flag} the whole model folder or file of {wanted}"
        elif isinstance(error, OSError | RuntimeError):
            cure = f"check the name and the network, give {flag} a local copy"
        else:
            cure = f"give {flag} {wanted}"
        raise WeightsError(f"cannot load {flag} {name} ({reason}): {cure}, or use --preset siglip or --preset small") from error


def load_towers(name: str, flag: str = "the encoder", own_preprocessing: bool = True) -> dict[str, Tower]:
    """A model's "image" and "text" towers, whichever it has, in float32 on the CPU.

    name: a hub name or a folder in the format of transformers, timm or open_clip; timm's name for a model; or one of
    OpenAI's CLIPs ("ViT-B/16") or its file. Without `own_preprocessing`, the model's configuration of colours and framing
    is passed over.
    """
    with _loading(name, flag):
        name = name.removeprefix("hf-hub:")
        return _family(name)(name, own_preprocessing)


def load_tower(name: str, kind: str, flag: str = "the encoder", own_preprocessing: bool = True) -> Tower:
    if tower := load_towers(name, flag, own_preprocessing).get(kind):
        return tower
    raise WeightsError(f"{flag} {name} has no {kind} tower: give a CLIP, a SigLIP or a model of {kind}s")


def is_clip(name: str, flag: str = "the encoder") -> bool:
    """Whether the model puts images and text in one space."""
    with _loading(name, flag):
        return _family(name.removeprefix("hf-hub:")) in VISION_LANGUAGE


class ImageClassifier(nn.Module):
    """A hub classifier: 8-bit pixels (n, S, S, 3) -> probabilities (n, len(names)). `size` is S, or 0 if any will do."""

    def __init__(self, name: str, flag: str = "the classifier", own_preprocessing: bool = True) -> None:
        super().__init__()
        with _loading(name, flag, "a CLIP, a SigLIP or an image classifier"):
            model = hub.load_model(name, "AutoModelForImageClassification")
            pixels = hub.preprocessing(name, own_preprocessing, IMAGENET_COLOURS)
        self.colours = pixels.colours
        self.model = model
        self.framing = pixels.framing
        self.size = getattr(model.config, "image_size", 0)
        self.names = [label for _, label in sorted(model.config.id2label.items())]

    @torch.no_grad()
    def forward(self, pixels: Tensor) -> Tensor:
        return self.model(self.colours(pixels).to(self.model.dtype)).logits.float().softmax(1)
