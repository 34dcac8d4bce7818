"""The stored formats: tensors with a checksum, and JSON. Each carries a version, and loading runs no code."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

import files

FORMAT = 1  # of config.json, results.json, embeddings.npz and the .safetensors files
CHECKPOINT = "checkpoint.safetensors"
RETRAIN = "restore it, or train again with another --out"


class RunError(ValueError):
    """A run cannot go on. The message names the file or flag, and the cure."""


def _checksum(tensors: Mapping[str, Tensor]) -> list[int]:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(repr((name, tensor.dtype, tuple(tensor.shape))).encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return list(digest.digest())


def save(file: Path, tensors: Mapping[str, Tensor], facts: Mapping[str, Any]) -> None:
    """Tensors and JSON-able facts, with a checksum of both."""
    content = {name: tensor.detach().cpu().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    content["facts"] = torch.frombuffer(bytearray(json.dumps({**facts, "format": FORMAT}).encode()), dtype=torch.uint8)
    files.write(file, safetensors.torch.save(content | {"sha256": torch.tensor(_checksum(content), dtype=torch.uint8)}))


def _current(file: Path, facts: dict[str, Any]) -> dict[str, Any]:
    if facts["format"] > FORMAT:
        raise RunError(f"{file} has format {facts['format']} and this release reads up to {FORMAT}: upgrade")
    return facts


def load(file: Path, cure: str = "restore it, or train again") -> tuple[dict[str, Tensor], dict[str, Any]]:
    try:
        tensors = safetensors.torch.load(file.read_bytes())
        if tensors.pop("sha256").tolist() != _checksum(tensors):
            raise KeyError("sha256")
    except FileNotFoundError as error:
        raise RunError(f"{file} is missing: {cure}") from error
    except (safetensors.SafetensorError, KeyError) as error:
        raise RunError(f"{file} is damaged: {cure}") from error
    facts = json.loads(tensors.pop("facts").numpy().tobytes())
    return tensors, _current(file, facts)


def read_json(file: Path) -> dict[str, Any]:
    try:
        return _current(file, json.loads(file.read_bytes()))
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise RunError(f"{file} is damaged or is not a run's: restore it, or train into another --out") from error


def cluster_numbers(result: Mapping[str, Any]) -> list[int]:
    """What a finished run's files call its clusters, known ones first. Only --previous makes them other than 0, 1, 2…"""
    return list(result.get("numbers", range(len(result["names"]))))


def cluster_names(result: Mapping[str, Any]) -> list[str]:
    return [result["names"][number] for number in cluster_numbers(result)]


def section(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(f"{prefix}."): tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}.")}


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}
