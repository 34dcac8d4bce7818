"""A run's folder: its configuration, log and checkpoint, and the rules for going on in it."""

import hashlib
import json
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from filelock import FileLock, Timeout
from torch import Tensor

import files
import parallel
from settings import Settings, option

FORMAT = 1  # of config.json, results.json and the .safetensors files
CHECKPOINT = "checkpoint.safetensors"
_OURS = (CHECKPOINT, "log.jsonl", "results.json", "predictions.csv", "report.html", "skipped.csv", "sample.safetensors")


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
    except (safetensors.SafetensorError, KeyError) as error:
        raise RunError(f"{file} is damaged: {cure}") from error
    facts = json.loads(tensors.pop("facts").numpy().tobytes())
    return tensors, _current(file, facts)


def read_json(file: Path) -> dict[str, Any]:
    try:
        return _current(file, json.loads(file.read_bytes()))
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
        raise RunError(f"{file} is damaged or is not a run's: restore it, or train into another --out") from error


def section(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(f"{prefix}."): tensor for name, tensor in tensors.items() if name.startswith(f"{prefix}.")}


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def commit() -> str | None:
    """The checkout's commit, or None for a copy that is not one."""
    here = Path(__file__).parent
    if not (here / ".git").exists():
        return None
    described = subprocess.run("git describe --always --dirty --abbrev=12", shell=True, cwd=here, capture_output=True, text=True)
    return described.stdout.strip() or None


class Run:
    """Holds the folder for one command. Nothing in it is changed unless its settings, data and weights are this command's."""

    def __init__(self, s: Settings) -> None:
        self.s, self.folder, self.log = s, Path(s.out), list[dict[str, Any]]()
        self.lock = FileLock(self.folder / ".lock")
        if parallel.rank() == 0:
            self.folder.mkdir(parents=True, exist_ok=True)
            try:
                self.lock.acquire(blocking=False)
            except Timeout as error:
                raise RunError(f"another process is training in {self.folder}: wait for it, or give another --out") from error
            for leftover in self.folder.glob(f".*.{'[0-9a-f]' * 8}.tmp"):  # of a write that a kill cut short
                leftover.unlink()
        file = self.folder / "config.json"
        self.stored = parallel.on_first(lambda: read_json(file) if file.exists() else {})
        self.finished = parallel.on_first((self.folder / "results.json").exists)
        self.config: dict[str, Any] = {"format": FORMAT, "settings": s.identity(), "changes": s.changes(), "commit": commit()}
        if not self.stored and (taken := [name for name in _OURS if (self.folder / name).exists()]):
            raise RunError(f"{self.folder} holds a {taken[0]} and no config.json: give another --out")
        before = Settings(**self.stored["settings"]).identity() if self.stored else {}
        for name, value in sorted(before.items(), key=lambda item: item[0] not in ("method", "preset", "recipe")):
            if value != getattr(s, name):
                raise RunError(
                    f"{self.folder} holds a run with {option(name)} {value!r}, not {getattr(s, name)!r}: give another --out"
                )

    def confirm(self, key: str, value: Any, what: str) -> None:
        if self.stored and self.stored[key] != value:
            raise RunError(f"{self.folder} holds a run on other {what}: give another --out")
        self.config[key] = value

    def resume(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> int:
        """Claim the folder, load its checkpoint if it has one, and return the number of epochs done."""
        if not self.stored and parallel.rank() == 0:
            files.write_json(self.folder / "config.json", self.config)
        file = self.folder / CHECKPOINT
        if not (found := parallel.on_first(lambda: file.exists() and load(file, "delete it to start this run again"))):
            return 0
        tensors, facts = found
        try:
            model.load_state_dict(section(tensors, "model"))
        except RuntimeError as error:
            raise RunError(f"{file} does not fit this run's model: delete it to start this run again") from error
        momenta = {int(index): {"momentum_buffer": buffer} for index, buffer in section(tensors, "momentum").items()}
        optimizer.load_state_dict(optimizer.state_dict() | {"state": momenta})
        self.log = facts["log"]
        return facts["epochs"]

    def checkpoint(
        self,
        epochs: int,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        tensors: Mapping[str, Tensor] | None = None,
        **facts: Any,
    ) -> None:
        """`tensors` and `facts` are what prediction needs beyond the model."""
        if parallel.rank() == 0:
            momenta = {str(index): state["momentum_buffer"] for index, state in optimizer.state_dict()["state"].items()}
            content = prefixed("model", model.state_dict()) | prefixed("momentum", momenta) | dict(tensors or {})
            save(self.folder / CHECKPOINT, content, {"epochs": epochs, "log": self.log, **facts})
            files.write(self.folder / "log.jsonl", "".join(json.dumps(record) + "\n" for record in self.log).encode())
