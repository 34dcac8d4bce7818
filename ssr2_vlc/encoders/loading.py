"""Pretrained towers, each split into a frozen trunk and a trained tail (the last block and the projection).

tower = load_tower("ViT-B/16", "image")
z = tower.tail(tower.trunk(pixels))          # the library's own embedding, not normalised
"""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from ssr2_vlc.encoders import hub, openai_clip, timm_models
from ssr2_vlc.encoders.parts import SIGLIP_2, Reading
from ssr2_vlc.encoders.tower import Tower
from ssr2_vlc.eval import DINO, KNOWN_WEIGHTS, is_dino_by_name
from ssr2_vlc.system import UserError

USUAL = Reading()
PATIENCE = 10  # seconds, after which the hub counts as out of reach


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


def _family(name: str) -> Callable[[str, Reading], dict[str, Tower]]:
    """A repository may hold several formats. timm's comes last: of a CLIP it has the image tower alone, with no projection."""
    if name.startswith("timm:"):
        return timm_models.load
    if not os.path.isdir(name):
        if os.path.isfile(name) or name in openai_clip.REPOSITORIES:
            return openai_clip.openai
        if name.endswith((".pt", ".pth", ".safetensors")) or os.path.isabs(name):
            raise FileNotFoundError("no such file")
        if "/" not in name and _is_timm_name(name):
            return timm_models.load

    if Path(name, "adapter_config.json").exists():
        raise UserError(f"{name} is a LoRA adapter: give a folder of the merged model, from merge_and_unload().save_pretrained()")
    config = _configuration(name, "config.json")
    is_timm = "architecture" in config
    if name in openai_clip.REPOSITORIES.values():
        return openai_clip.openai
    if "model_type" in config and not is_timm:
        return hub.BY_MODEL_TYPE.get(config["model_type"], hub.other)
    if _configuration(name, "open_clip_config.json"):
        return openai_clip.open_clip_format
    if is_timm:
        return timm_models.load
    raise FileNotFoundError("found no config.json or open_clip_config.json")


@functools.cache
def _answers(hub_address: str) -> bool:
    from huggingface_hub import get_session

    try:
        get_session().head(hub_address, timeout=PATIENCE)
    except Exception:  # whichever library the hub's client is built on
        return False
    return True


@contextlib.contextmanager
def _offline_if_need_be(name: str) -> Iterator[None]:
    """Without a network, transformers would try each file for half a minute before it took the one on disk."""
    from huggingface_hub import constants

    before = constants.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = before or not (os.path.isabs(name) or os.path.exists(name) or _answers(constants.ENDPOINT))
    try:
        yield
    finally:
        constants.HF_HUB_OFFLINE = before


@contextlib.contextmanager
def _loading(name: str, flag: str, wanted: str = "a model that docs/backbones.md lists") -> Iterator[None]:
    try:
        # Whether a library draws random weights first must not change what a seed gives.
        with _offline_if_need_be(name), torch.random.fork_rng(devices=[]):
            yield
    except UserError:
        raise
    except Exception as error:  # the libraries raise many kinds
        reason = (str(error).strip() or type(error).__name__).splitlines()[0][:120]
        if os.path.exists(name):
            cure = f"give {flag} the whole model folder or file of {wanted}"
        elif isinstance(error, OSError | RuntimeError):
            cure = f"check the name and the network, or use --fetch where there is one, or give {flag} a local copy"
        else:
            cure = f"give {flag} {wanted}"
        if flag == "--retriever" and name != SIGLIP_2:
            cure += f", or give --retriever {SIGLIP_2}"
        elif flag == "--retriever":
            cure += ", or give --retriever backbone"
        else:
            cure += ", or use --preset siglip or --preset small"
        raise UserError(f"cannot load {flag} {name} ({reason}): {cure}") from error


def load_towers(name: str, flag: str = "the encoder", reading: Reading = USUAL) -> dict[str, Tower]:
    """A model's "image" and "text" towers, whichever it has, in float32 on the CPU.

    name: a hub name or a folder in the format of transformers, timm or open_clip; timm's name for a model; or one of
    OpenAI's CLIPs ("ViT-B/16") or its file.
    """
    with _loading(name, flag):
        name = name.removeprefix("hf-hub:")
        towers = _family(name)(name.removeprefix("timm:"), reading)
    if "image" in towers:
        towers["image"] = reading.framed(towers["image"])
    return towers


def pick(towers: dict[str, Tower], kind: str, asked: str) -> Tower:
    """asked: the flag to name in an error."""
    if kind not in towers:
        raise UserError(f"{asked} has no {kind} tower: give a CLIP, a SigLIP or a model of {kind}s")
    return towers[kind]


def load_tower(name: str, kind: str, flag: str = "the encoder", reading: Reading = USUAL) -> Tower:
    return pick(load_towers(name, flag, reading), kind, f"{flag} {name}")


def is_clip(name: str, flag: str = "the encoder") -> bool:
    """Whether the model puts images and text in one space."""
    with _loading(name, flag):
        family = _family(name.removeprefix("hf-hub:"))
    return family in (hub.clip, hub.siglip, openai_clip.openai, openai_clip.open_clip_format)


def _architecture(name: str) -> str:
    """What a model's files call it, such as "siglip" or "vit_base_patch16_clip_224"."""
    family, name = _family(name), name.removeprefix("timm:")
    if family is openai_clip.openai:
        return "clip"
    if family is openai_clip.open_clip_format:
        return _configuration(name, "open_clip_config.json")["model_cfg"]["vision_cfg"].get("timm_model_name") or "clip"
    if family is timm_models.load and "/" not in name and not os.path.isdir(name):
        return name
    config = _configuration(name, "config.json")
    return config.get("architecture") or config["model_type"]


def backbone(name: str, reading: Reading = USUAL) -> str:
    """Which of `settings.BACKBONES` an image encoder is, by its files."""
    if is_dino_by_name(name):
        return "dino"
    with _loading(name, "--image-encoder"):
        architecture = _architecture(name.removeprefix("hf-hub:")).partition(".")[0]
    for family in ("clip", "siglip"):
        if family in architecture.split("_"):
            return family
    if architecture in ("vit", "vit_base_patch16_224"):  # only its weights tell DINO from any other ViT
        fingerprint = load_tower(name, "image", "--image-encoder", reading).tail.last_block_fingerprint()
        if KNOWN_WEIGHTS.get(fingerprint[:16]) == DINO:
            return "dino"
    return "other"


def load_classifier(name: str, flag: str, reading: Reading = USUAL) -> Any:
    with _loading(name, flag, "a CLIP, a SigLIP or an image classifier"):
        return hub.ImageClassifier(name.removeprefix("timm:"), reading)
