"""A run's folder: its configuration, log and checkpoint, and the rules for going on in it."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from torch import Tensor

import files
import parallel
from console import warn
from settings import AS_RELEASED, FORMER_DEFAULTS, Settings, option, restore

from .board import Board
from .source import ROOT, commit, source_hash
from .storage import CHECKPOINT, FORMAT, RETRAIN, RunError, load, prefixed, read_json, save, section

_OURS = (
    CHECKPOINT,
    "log.jsonl",
    "results.json",
    "predictions.csv",
    "report.html",
    "skipped.csv",
    "sample.safetensors",
    "embeddings.npz",
    "label_next.csv",
    "conflicts.csv",
)


def _former_defaults(settings: Settings, config: Mapping[str, Any]) -> dict[str, Any]:
    """The stored run's values of the flags that both commands leave at their default, where that default has changed."""
    stored = config["settings"]
    kind = (settings.method, settings.preset, settings.recipe)
    if kind != (stored.get("method"), stored.get("preset"), stored.get("recipe")):
        return {}
    kept = {}
    for name, former in FORMER_DEFAULTS.get(kind, {}).items():
        chosen = name in config["changes"] or name in settings.changes()
        if stored[name] in former and not chosen:
            warn(f"{settings.out} keeps its {option(name)} {stored[name]}: for {getattr(settings, name)}, give another --out")
            kept[name] = stored[name]
    return kept


def as_stored(settings: Settings) -> Settings:
    """A run that began before a flag existed, or under another default, goes on as it began."""
    file = Path(settings.out) / "config.json"
    if not file.exists():
        return settings
    config = read_json(file)
    stored = config["settings"]
    earlier: dict[str, Any] = {name: value for name, value in AS_RELEASED.items() if name not in stored}
    earlier |= _former_defaults(settings, config)
    return replace(settings, **earlier)


class Run:
    """Holds the folder for one command. Nothing in it is changed unless its settings, data and weights are this command's.

    `script` is the file whose code, with all that it imports, the run is made with.
    """

    def __init__(self, s: Settings, script: Path | None = None) -> None:
        self.s = as_stored(s)
        self.folder = Path(s.out)
        self.log: list[dict[str, Any]] = []
        self.board = Board()
        self.lock = FileLock(self.folder / ".lock")
        if parallel.rank() == 0:
            self._lock_folder()
        try:
            self._open(script)
        except BaseException:
            self.lock.release()
            raise

    def _open(self, script: Path | None) -> None:
        s = self.settings
        file = self.folder / "config.json"
        self.stored = parallel.on_first(lambda: read_json(file) if file.exists() else {})
        self.finished = parallel.on_first((self.folder / "results.json").exists)
        self.config: dict[str, Any] = {
            "format": FORMAT,
            "name": s.name,
            "settings": s.identity(),
            "changes": s.changes(),
            "commit": commit(),
            "code": source_hash(script or ROOT / ("discover.py" if s.script == "discover" else f"train_{s.script}.py")),
        }
        if self.stored:
            self._check_settings()
            self._check_code()
            self.config |= {key: self.stored[key] for key in ("settings", "changes")}
            self.config["name"] = s.name or self.stored.get("name", "")
        elif taken := [name for name in _OURS if (self.folder / name).exists()]:
            raise RunError(f"{self.folder} holds a {taken[0]} and no config.json: give another --out")

    @property
    def settings(self) -> Settings:
        return self.s

    def _lock_folder(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            self.lock.acquire(blocking=False)
        except Timeout as error:
            raise RunError(f"another process is training in {self.folder}: wait for it, or give another --out") from error
        for leftover in self.folder.glob(f".*.{'[0-9a-f]' * 8}.tmp"):  # of a write that a kill cut short
            leftover.unlink()

    def _check_settings(self) -> None:
        before = restore(self.stored["settings"]).identity()
        for name in ("method", "preset", "recipe", *before):  # those three explain most other differences
            now = getattr(self.settings, name)
            if before.get(name, now) != now:
                raise RunError(f"{self.folder} holds a run with {option(name)} {before[name]!r}, not {now!r}: give another --out")

    def _check_code(self) -> None:
        """A run that several versions of the code have trained records them all, joined by +."""
        before, now = self.stored.get("code", "unrecorded"), self.config["code"]
        if before.endswith(now):
            self.config["code"] = before
        elif self.finished:
            warn(f"{self.folder} was trained with other code: to train with this code, give another --out or a --name")
        elif (self.folder / CHECKPOINT).exists():
            warn(f"the code has changed since {self.folder} was begun: going on, and recording both versions")
            self.config["code"] = f"{before}+{now}"

    def confirm(self, key: str, value: Any, what: str) -> None:
        if self.stored and self.stored[key] != value:
            raise RunError(f"{self.folder} holds a run on other {what}: give another --out")
        self.config[key] = value

    def check_finished(self) -> None:
        """A finished run's checkpoint may have been deleted for space, but must not be damaged unnoticed."""
        if (self.folder / CHECKPOINT).exists():
            load(self.folder / CHECKPOINT, RETRAIN)
        else:
            warn(f"{self.folder} has no {CHECKPOINT}, which predict.py needs: {RETRAIN}")

    def claim(self) -> None:
        if self.config != self.stored and parallel.rank() == 0:
            files.write_json(self.folder / "config.json", self.config)

    def resume(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> int:
        """Claim the folder, load its checkpoint if it has one, and return the number of epochs done."""
        self.claim()
        file = self.folder / CHECKPOINT
        found = parallel.on_first(lambda: file.exists() and load(file, "delete it to start this run again"))
        if not found:
            return 0
        tensors, progress = found
        try:
            model.load_state_dict(section(tensors, "model"))
        except RuntimeError as error:
            raise RunError(f"{file} does not fit this run's model: delete it to start this run again") from error
        momenta = {int(index): {"momentum_buffer": buffer} for index, buffer in section(tensors, "momentum").items()}
        optimizer.load_state_dict(optimizer.state_dict() | {"state": momenta})
        self.log = progress["log"]
        return progress["epochs"]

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
