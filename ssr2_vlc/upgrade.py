"""Older stored runs, turned into today's form as they are opened. Their files are left as they are.

Format 1 has two writers: the earlier one recorded fewer fields, and no embeddings.npz.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ssr2_vlc import cluster, files, tables
from ssr2_vlc.config import Settings, option, restore
from ssr2_vlc.system import warn

# The flags that the others' defaults follow.
_DEFINING = ("method", "preset", "recipe", "dataset", "data_root", "labelled", "unlabelled", "seed")
_FIRST_BEST = "google/siglip2-base-patch16-224,facebook/dinov2-small@168"  # format 1's --encoders best


def record(stored: dict[str, Any]) -> dict[str, Any]:
    """A config.json or a results.json."""
    if "captions" in stored["settings"]:  # of train_vlc.py
        stored = stored | {"settings": {"patches": "trained", "residual": "auto"} | stored["settings"]}
    if "tags" in stored["settings"]:  # of train_ssr2.py
        start = "clusters" if stored["settings"]["recipe"] == "adaptive" else "random"
        stored = stored | {"settings": {"start": start} | stored["settings"]}
    if "encoders" in stored["settings"]:  # of discover.py
        stored = stored | {"settings": {"preprocessing": "own"} | stored["settings"]}
    if stored["format"] > 1:
        return stored
    settings = {"preprocessing": "standard", "clustering": "kmeans", "gelu": "assumed"} | stored["settings"]
    if settings.get("encoders") == "best":
        settings["encoders"] = _FIRST_BEST
    used_kmeans = settings.pop("clustering") == "kmeans" and settings.get("recipe") == "adaptive"
    changes = {name: value for name, value in stored["changes"].items() if name != "clustering"}
    missing = {"name": "", "code": "unrecorded", "used_kmeans": used_kmeans}
    if "names" in stored and "numbers" not in stored:
        missing |= {"numbers": list(range(len(stored["names"]))), "vocabulary": None, "knows_photos_by_path": True}
    return missing | stored | {"settings": settings, "changes": changes}


def tensors(stored: dict[str, Tensor], facts: Mapping[str, Any]) -> dict[str, Tensor]:
    """A .safetensors file. The first curves numbered an image's neighbours among the followed images, and not in the pool."""
    if facts["format"] == 1 and "rows" in stored and not facts.get("neighbours_are_pool_rows"):
        return stored | {modality: stored["rows"][stored[modality].long()] for modality in stored.keys() & {"image", "text"}}
    if "trust" in facts and "discovery.limits" in stored:  # the modalities were clustered without being centred
        stored = {f"means.{modality}": torch.zeros(1) for modality in facts["trust"]} | stored
    if facts["format"] == 1 and "discovery.limits" in stored:  # an outlier kept its confidence
        return stored | {"discovery.limits": F.pad(stored["discovery.limits"], (0, 1), value=1)}
    return stored


def as_begun(settings: Settings, config: Mapping[str, Any]) -> Settings:
    """The settings, with the stored run's value of each flag that both commands leave at a default that has since changed."""
    before = restore(config["settings"]).identity()
    chosen = {*settings.given, *config["changes"], *_DEFINING}
    if before["gelu"] == "assumed" and settings.gelu != "exact":  # the quick one was assumed
        chosen.discard("gelu")
    if (before.get("encoders"), settings.encoders) == (_FIRST_BEST, "best") and "encoders" not in config["changes"]:
        chosen.discard("encoders")
    return replace(settings, **{name: value for name, value in before.items() if name not in chosen})


def tell(asked: Settings, kept: Settings, config: Mapping[str, Any], finished: bool) -> None:
    """Say how a stored run differs from a new one with the same command."""
    for name, value in kept.identity().items():
        if value != getattr(asked, name) and name != "gelu":
            warn(f"{asked.out} keeps its {option(name)} {value}: for {getattr(asked, name)}, give another --out")
    if config.get("used_kmeans"):
        outcome = "for today's clustering, give another --out" if finished else "it goes on with today's clustering"
        warn(f"{asked.out} began with --clustering kmeans, which is gone: {outcome}")


def classes_by_path(folder: Path) -> dict[str, int]:
    """For --previous, of a run that recorded no hashes of its photos."""
    rows = list(tables.read_table(folder / "predictions.csv", errors="surrogateescape"))[1:]
    return {files.unescape(cells[0]): int(cells[1]) for _, cells in rows}


def as_clustered(v: Tensor, rule: Mapping[str, Tensor]) -> Tensor:
    """train_vlc.py's centres lay behind a whitening and a smoothing, where `--clustering kmeans` had chosen those."""
    if "matrix" not in rule:
        return v
    whitened = F.normalize((v - rule["mean"]) @ rule["matrix"], dim=1)
    return cluster.smooth(whitened, len(rule["centres"]), rule["anchors"])
