"""The formats of a run's files. Each has a version, and none runs code."""

import hashlib
import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ssr2_vlc import files, upgrade
from ssr2_vlc.system import UserError

FORMAT = 4  # of config.json, results.json, embeddings.npz and the .safetensors files
CHECKPOINT = "checkpoint.safetensors"
RETRAIN = "restore it, or train again with another --out"


def checksum(tensors: Mapping[str, Tensor]) -> list[int]:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(repr((name, tensor.dtype, tuple(tensor.shape))).encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return list(digest.digest())


def save(file: Path, tensors: Mapping[str, Tensor], facts: Mapping[str, Any]) -> None:
    """Tensors and JSON-able facts, with a checksum of both."""
    content = {name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    content["facts"] = torch.frombuffer(bytearray(json.dumps({**facts, "format": FORMAT}).encode()), dtype=torch.uint8)
    files.write(file, safetensors.torch.save(content | {"sha256": torch.tensor(checksum(content), dtype=torch.uint8)}))


def _current(file: Path, facts: dict[str, Any]) -> dict[str, Any]:
    if facts["format"] > FORMAT:
        raise UserError(f"{file} has format {facts['format']} and this release reads up to {FORMAT}: upgrade")
    return facts


def load(file: Path, cure: str = "restore it, or train again") -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        tensors = safetensors.torch.load(file.read_bytes())
        if tensors.pop("sha256").tolist() != checksum(tensors):
            raise KeyError("sha256")
    except FileNotFoundError as error:
        raise UserError(f"{file} is missing: {cure}") from error
    except (safetensors.SafetensorError, KeyError) as error:
        raise UserError(f"{file} is damaged: {cure}") from error
    facts = _current(file, json.loads(tensors.pop("facts").numpy().tobytes()))
    return upgrade.tensors(tensors, facts)


def read_json(file: Path) -> dict[str, Any]:
    try:
        return upgrade.record(_current(file, json.loads(file.read_bytes())))
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise UserError(f"{file} is damaged or is not a run's: restore it, or train into another --out") from error


def cluster_names(result: Mapping[str, Any]) -> list[str]:
    """Known classes first. Only --previous makes their `numbers` other than 0, 1, 2…"""
    return [result["names"][number] for number in result["numbers"]]


def section(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(f"{prefix}."): tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}.")}


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def flatten(tree: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Nested dicts and lists, such as an optimiser's state, as JSON. Their tensors are put into `tensors`."""
    if isinstance(tree, Tensor):
        tensors[name] = tree
        return {"tensor": name}
    if isinstance(tree, Counter):  # as MultiStepLR has
        return {"counts": list(tree.items())}
    if isinstance(tree, Mapping):  # whose keys JSON would turn into text
        return {"items": [[key, flatten(value, f"{name}.{key}", tensors)] for key, value in tree.items()]}
    if isinstance(tree, list | tuple):
        return [flatten(value, f"{name}.{index}", tensors) for index, value in enumerate(tree)]
    return tree


def unflatten(tree: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(tree, list):
        return [unflatten(value, tensors) for value in tree]
    if not isinstance(tree, dict):
        return tree
    if "tensor" in tree:
        return tensors[tree["tensor"]]
    if "counts" in tree:
        return Counter(dict(tree["counts"]))
    return {key: unflatten(value, tensors) for key, value in tree["items"]}


def read_finished(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor], dict[str, Any]]:
    """A finished run's results, its checkpoint's tensors, and the description of its predictor."""
    result = read_json(folder / "results.json")
    tensors, facts = load(folder / CHECKPOINT, RETRAIN)
    return result, tensors, upgrade.predictor(result["settings"], tensors, facts)
