"""From a name or a path to the right family's loader. To add a family, write its `load` and name it in `_family`."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from . import bert, dino, dinov3, hub, hub_clip, hub_other, open_clip_format, openai_clip, siglip, timm_models
from .pixels import IMAGENET_COLOURS
from .tower import Reading, Tower, WeightsError

Loader = Callable[[str, Reading], dict[str, Tower]]

BY_MODEL_TYPE: dict[str, Loader] = {  # the `model_type` of a config.json
    "bert": bert.load,
    "clip": hub_clip.load,
    "dinov2": dino.load,
    "dinov2_with_registers": dino.load,
    "dinov3_vit": dinov3.load,
    "siglip": siglip.load,
    "vit": dino.load,
}
USUAL = Reading()
VISION_LANGUAGE = (hub_clip.load, open_clip_format.load, openai_clip.load, siglip.load)


def _is_timm_name(name: str) -> bool:
    import timm

    return timm.is_model(name)


def _configuration(name: str, file: str) -> dict[str, Any]:
    """Empty if the model has no such file."""
    from huggingface_hub import errors, hf_hub_download

    try:
        path = Path(name, file) if os.path.isdir(name) else Path(hf_hub_download(name, file))
        return json.loads(path.read_bytes())
    except (FileNotFoundError, errors.EntryNotFoundError):
        return {}


def _family(name: str, reading: Reading) -> Loader:
    """A repository may hold several formats. timm's comes last: of a CLIP it has the image tower alone, with no projection."""
    if not os.path.isdir(name):
        if os.path.isfile(name) or name in openai_clip.REPOSITORIES:
            return openai_clip.load
        if name.endswith((".pt", ".pth", ".safetensors")) or os.path.isabs(name):
            raise FileNotFoundError("no such file")
        if "/" not in name and _is_timm_name(name):
            return timm_models.load

    config = _configuration(name, "config.json")
    is_timm = "architecture" in config
    if is_timm and reading.gelu == "assumed":
        return timm_models.load
    if name in openai_clip.REPOSITORIES.values():
        return openai_clip.load
    if "model_type" in config and not is_timm:
        return BY_MODEL_TYPE.get(config["model_type"], hub_other.load)
    if _configuration(name, "open_clip_config.json"):
        return open_clip_format.load
    if is_timm:
        return timm_models.load
    raise FileNotFoundError("found no config.json or open_clip_config.json")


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
        if flag == "--retriever" and name != "ViT-L/14":
            cure += ", or give --retriever ViT-L/14"
        else:
            cure += ", or use --preset siglip or --preset small"
        raise WeightsError(f"cannot load {flag} {name} ({reason}): {cure}") from error


def load_towers(name: str, flag: str = "the encoder", reading: Reading = USUAL) -> dict[str, Tower]:
    """A model's "image" and "text" towers, whichever it has, in float32 on the CPU.

    name: a hub name or a folder in the format of transformers, timm or open_clip; timm's name for a model; or one of
    OpenAI's CLIPs ("ViT-B/16") or its file.
    """
    with _loading(name, flag):
        name = name.removeprefix("hf-hub:")
        return _family(name, reading)(name, reading)


def load_tower(name: str, kind: str, flag: str = "the encoder", reading: Reading = USUAL) -> Tower:
    if tower := load_towers(name, flag, reading).get(kind):
        return tower
    raise WeightsError(f"{flag} {name} has no {kind} tower: give a CLIP, a SigLIP or a model of {kind}s")


def is_clip(name: str, flag: str = "the encoder", reading: Reading = USUAL) -> bool:
    """Whether the model puts images and text in one space."""
    with _loading(name, flag):
        return _family(name.removeprefix("hf-hub:"), reading) in VISION_LANGUAGE


class ImageClassifier(nn.Module):
    """A hub classifier: 8-bit pixels (n, S, S, 3) -> probabilities (n, len(names)). `size` is S, or 0 if any will do."""

    def __init__(self, name: str, flag: str = "the classifier", reading: Reading = USUAL) -> None:
        super().__init__()
        with _loading(name, flag, "a CLIP, a SigLIP or an image classifier"):
            model = hub.load_model(name, "AutoModelForImageClassification")
            pixels = hub.preprocessing(name, reading.own_preprocessing, IMAGENET_COLOURS)
        self.colours = pixels.colours
        self.model = model
        self.framing = pixels.framing
        self.size = getattr(model.config, "image_size", 0)
        self.names = [label for _, label in sorted(model.config.id2label.items())]

    @torch.no_grad()
    def forward(self, pixels: Tensor) -> Tensor:
        return self.model(self.colours(pixels).to(self.model.dtype)).logits.float().softmax(1)
