"""Older stored runs, turned into today's form as they are opened. Their files are left as they are.

Format 1 has two writers: the first recorded fewer fields, and no embeddings.npz. Up to format 2, a run recorded every flag of
its script, and what it predicts with followed from those.
"""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssr2_vlc import cluster
from ssr2_vlc.data import Split
from ssr2_vlc.inputs import datasets
from ssr2_vlc.inputs.run_data import RunData
from ssr2_vlc.settings import Common, S, option
from ssr2_vlc.system import warn

# The flags that the others' defaults follow.
_DEFINING = ("method", "preset", "recipe", "dataset", "data_root", "labelled", "unlabelled", "seed")
_FIRST_BEST = "google/siglip2-base-patch16-224,facebook/dinov2-small@168"  # format 1's --encoders best
_MODELS = ("image_encoder", "retriever", "encoders")
_VALIDATED = ("gcd", "kmeans", "sskmeans", "ward")  # up to format 3, these read the test split


def _as_timm_s(names: str) -> str:
    """Format 1 read a model that has both timm's and open_clip's files as timm's."""

    def marked(name: str) -> str:
        folder = Path(name.rsplit("@", 1)[0])
        has_both = (folder / "open_clip_config.json").exists() and (folder / "config.json").exists()
        is_timm_s = has_both and '"architecture"' in (folder / "config.json").read_text(encoding="utf-8")
        if is_timm_s or name.removeprefix("hf-hub:").startswith("timm/"):
            return f"timm:{name.removeprefix('hf-hub:')}"
        return name

    return ",".join(map(marked, names.split(",")))


def _from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    settings = {"preprocessing": "own" if "encoders" in stored["settings"] else "standard"} | stored["settings"]
    if settings.get("encoders") == "best":
        settings["encoders"] = _FIRST_BEST
    used_kmeans = settings.pop("clustering", "kmeans") == "kmeans" and settings.get("recipe") == "adaptive"
    changes = {name: value for name, value in stored["changes"].items() if name != "clustering"}
    missing = {"name": "", "code": "unrecorded", "used_kmeans": used_kmeans}
    if "names" in stored and "numbers" not in stored:
        missing |= {"numbers": list(range(len(stored["names"]))), "vocabulary": None, "knows_photos_by_path": True}
    return missing | stored | {"settings": settings, "changes": changes}


def _from_format_2(stored: dict[str, Any]) -> dict[str, Any]:
    settings = dict(stored["settings"])
    is_adaptive = settings.get("recipe") == "adaptive"
    if "captions" in settings:  # of train_vlc.py
        settings.setdefault("patches", "trained")
        if settings.get("residual", "auto") == "auto":
            settings["residual"] = "on" if is_adaptive else "off"
    if "tags" in settings:  # of train_ssr2.py
        settings = {"start": "clusters" if is_adaptive else "random", "alpha": 0.5} | settings
    if "encoders" in settings:  # of discover.py
        settings.setdefault("preprocessing", "own")
    if settings.get("gelu", "assumed") == "assumed":  # the run began in format 1
        settings["gelu"] = "quick"
        settings |= {name: _as_timm_s(settings[name]) for name in _MODELS if name in settings}
    sources = [settings.get(name, "") for name in ("vocabulary", "tags", "attributes", "captions", "split")]
    if "encoders" in settings:
        sources = sources[1:]
    return stored | {"settings": settings, "texts": [source for source in sources if os.path.isabs(source)]}


def record(stored: dict[str, Any]) -> dict[str, Any]:
    """A config.json or a results.json."""
    if stored["format"] <= 1:
        stored = _from_format_1(stored)
    if stored["format"] <= 2:
        stored = _from_format_2(stored)
    return {"contents": {"data": stored["data"]}} | stored  # see `contents`


def tensors(stored: dict[str, Tensor], facts: dict[str, Any]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A .safetensors file."""
    if facts["format"] <= 3 and "model.classifiers.image.gain" in stored:
        facts = facts | {"classes": len(stored["model.classifiers.image.gain"])}
    if facts["format"] > 2:
        return stored, facts
    if facts["format"] == 1 and "rows" in stored and not facts.get("neighbours_are_pool_rows"):
        # The first curves numbered an image's neighbours among the followed images, and not in the pool.
        stored |= {modality: stored["rows"][stored[modality].long()] for modality in stored.keys() & {"image", "text"}}
    if facts["format"] == 1 and "discovery.limits" in stored:  # an outlier kept its confidence
        stored["discovery.limits"] = F.pad(stored["discovery.limits"], (0, 1), value=1)
    if "trust" in facts and "discovery.limits" in stored:  # the modalities were clustered without being centred
        stored = {f"means.{modality}": torch.zeros(1) for modality in facts["trust"]} | stored
    if "model.teacher" in stored and not len(stored["model.teacher"]):
        del stored["model.teacher"]

    momenta = [name for name in stored if name.startswith("momentum.")]
    state = [[int(name.split(".")[1]), {"items": [["momentum_buffer", {"tensor": name}]]}] for name in momenta]
    facts = facts | {"optimizer": {"items": [["state", {"items": state}]]}, "summary": {}}
    return {name.replace(".earlier.", ".lower."): tensor for name, tensor in stored.items()}, facts


def predictor(settings: Mapping[str, Any], stored: Mapping[str, Tensor], facts: Mapping[str, Any]) -> dict[str, Any]:
    """What a finished run predicts with, as run/predictor.py describes it."""
    if facts["format"] > 2:
        return facts.get("predictor", {"faithful": False})
    if "encoders" in settings:
        return {"encoders": settings["encoders"]}
    described: dict[str, Any] = {"head": None, "classifiers": {}, "frozen_patches": False}
    if "captions" in settings:
        kind = settings["image_branch"] if settings["method"] == "vlc" else "none"
        dim = len(stored["model.best.tails.image.offset"])
        layer = {"layer": "ImagePrototype", "dim": dim, "kind": kind, "residual": settings["residual"] == "on"}
        described["frozen_patches"] = kind == "attention" and settings["patches"] == "frozen"
        return described | {"tails": {"image": "model.best.tails.image"}, "head": ["model.best.image", layer]}

    modalities = ["image"] if settings["method"] == "simgcd" else ["image", "text"]
    prompting = [settings["base_prompt"], settings["num_tags"], settings["num_attributes"], settings["text"] == "joined"]
    return described | {
        "tails": {modality: f"model.tails.{modality}" for modality in modalities},
        "classifiers": {modality: f"model.classifiers.{modality}" for modality in modalities},
        "trust": facts["trust"],
        "temperature": cluster.TEMPERATURE if settings["recipe"] == "adaptive" else 1.0,
        "prompting": [*prompting, settings["alpha"]],
        "lexicons": facts["lexicons"],
    }


def _has_dropped_recipe(settings: Common, config: Mapping[str, Any]) -> bool:
    """Up to format 3, some baselines had the adaptive recipe too."""
    return config["settings"].get("recipe") == "adaptive" and "recipe" not in settings.flags()


def difference(settings: Common, config: Mapping[str, Any]) -> str:
    """As `Identity.difference`, for a flag that the method no longer has."""
    if _has_dropped_recipe(settings, config) and dict(settings.ignored).get("recipe") != "adaptive":
        return "with --recipe 'adaptive'"
    return ""


def in_effect(settings: S, config: Mapping[str, Any]) -> S:
    """With the changes that the dropped recipe had made: its whitening needs the lower learning rate."""
    return replace(settings, **config.get("in_effect", {})) if _has_dropped_recipe(settings, config) else settings


def as_begun(settings: S, config: Mapping[str, Any]) -> S:
    """The settings, with the stored run's value of each flag that both commands leave at a default that has since changed."""
    before, asked = settings.of(config["settings"]).identity(), settings.identity()
    chosen = {*settings.given, *config["changes"], *_DEFINING}
    chosen -= {name for name in _MODELS if name in asked and before[name] == _as_timm_s(asked[name])}
    if (before.get("encoders"), asked.get("encoders")) == (_FIRST_BEST, "best") and "encoders" not in config["changes"]:
        chosen.discard("encoders")
    return replace(settings, **{name: value for name, value in before.items() if name not in chosen})


def tell(asked: Common, kept: Common, config: Mapping[str, Any], finished: bool) -> None:
    """Say how a stored run differs from a new one with the same command."""
    for name, value in kept.identity().items():
        if value != getattr(asked, name) and name != "gelu":
            warn(f"{asked.out} keeps its {option(name)} {value}: for {getattr(asked, name)}, give another --out")
    if _has_dropped_recipe(kept, config):
        outcome = "its result stands" if finished else "it resumes without that recipe's teacher and clustering"
        warn(f"{asked.out} began with --recipe adaptive, which baselines no longer have: {outcome}")
    elif config.get("used_kmeans"):
        outcome = "for today's clustering, give another --out" if finished else "it resumes with today's clustering"
        warn(f"{asked.out} began with --clustering kmeans, which is gone: {outcome}")


def contents(settings: Common, data: RunData, config: Mapping[str, Any], listed: Split | None = None) -> dict[str, str]:
    """Hashes of today's data as the stored run made them. Formats 1 and 2 had one, of the images, paths and text."""
    found = {}
    if config["format"] <= 3 and settings.method in _VALIDATED and settings.dataset:
        data = RunData(settings, datasets.load(settings), validates=True)
        found["validation"] = data.contents()["validation"]
    if "data" in config["contents"]:
        found["data"] = data.digest(config["texts"], listed)
    return found


def for_model(stored: dict[str, Tensor], facts: Mapping[str, Any], model: nn.Module) -> dict[str, Tensor]:
    """Up to format 3, GCD and the k-means family kept a second model, as VLC does, and SimGCD could have a teacher."""
    if facts["format"] > 3 or hasattr(model, "best"):
        return stored
    gone = ("model.best.",) if hasattr(model, "teacher") else ("model.best.", "model.teacher")
    return {name.replace("model.now.", "model."): x for name, x in stored.items() if not name.startswith(gone)}


def as_clustered(v: Tensor, rule: Mapping[str, Tensor]) -> Tensor:
    """train_vlc.py's centres lay behind a whitening and a smoothing, where `--clustering kmeans` had chosen those."""
    if "matrix" not in rule:
        return v
    whitened = F.normalize((v - rule["mean"]) @ rule["matrix"], dim=1)
    return cluster.smooth(whitened, len(rule["centres"]), rule["anchors"])
