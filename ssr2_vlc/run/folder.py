"""A run's folder on disk, and the rules for going on in it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Generic

import torch
from filelock import FileLock, Timeout
from torch import Tensor, nn

from ssr2_vlc import files, system, upgrade
from ssr2_vlc.inputs.given import Given
from ssr2_vlc.parsing import S
from ssr2_vlc.run import source
from ssr2_vlc.settings import option
from ssr2_vlc.storage import CHECKPOINT, FORMAT, RETRAIN, flatten, load, prefixed, read_json, save, section, unflatten
from ssr2_vlc.system import UserError, warn

_OURS = """checkpoint.safetensors log.jsonl results.json predictions.csv report.html skipped.csv sample.safetensors
embeddings.npz label_next.csv conflicts.csv per_class.csv"""


class Folder(Generic[S]):
    """Holds the folder for one command. Nothing in it is changed unless its settings, data and weights are this command's."""

    def __init__(self, settings: S) -> None:
        self.settings = settings
        self.path = Path(settings.out)
        self.log: list[dict[str, Any]] = []
        self.lock = FileLock(self.path / ".lock")
        if system.rank() == 0:
            self._lock()

    def _lock(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self.lock.acquire(blocking=False)
        except Timeout as error:
            raise UserError(f"another process is training in {self.path}: wait for it, or give another --out") from error
        for leftover in self.path.glob(f".*.{'[0-9a-f]' * 8}.tmp"):  # of a write that a kill cut short
            leftover.unlink()

    def open(self, given: Given) -> None:
        """Read what is stored, and refuse another run. `settings` become those that the run began with."""
        file, asked = self.path / "config.json", self.settings
        self.stored = system.on_first(lambda: read_json(file) if file.exists() else {})
        self.finished = system.on_first((self.path / "results.json").exists)
        self.config: dict[str, Any] = {
            "format": FORMAT,
            "name": asked.name or self.stored.get("name", ""),
            "settings": self.stored.get("settings", asked.identity()),
            "changes": self.stored.get("changes", asked.changes()),
            "texts": self.stored.get("texts", asked.text_files()),
            "local": {"cache_dir": asked.cache_dir, "device": asked.device, "vocabulary": asked.vocabulary},  # for --previous
            "commit": source.commit(),
            "code": source.code_hash(asked.file),
        }
        if self.stored:
            self.settings = upgrade.as_begun(asked, self.stored)
            self._check_settings()
            upgrade.tell(asked, self.settings, self.stored, self.finished)
            self._check_code()
        elif taken := [name for name in _OURS.split() if (self.path / name).exists()]:
            raise UserError(f"{self.path} holds a {taken[0]} and no config.json: give another --out")
        self.confirm("data", given.digest(self.config["texts"]), "images, labels or text files")

    def _check_settings(self) -> None:
        before, asked = self.settings.of(self.stored["settings"]).identity(), self.settings.identity()
        for name in ("method", "preset", "recipe", *before):  # those three explain most other differences
            now = asked.get(name)
            if before.get(name) != now:
                raise UserError(f"{self.path} holds a run with {option(name)} {before[name]!r}, not {now!r}: give another --out")

    def _check_code(self) -> None:
        """A run that several versions of the code have trained records them all, joined by +."""
        before, now = self.stored["code"], self.config["code"]
        if before.endswith(now):
            self.config["code"] = before
        elif self.finished:
            warn(f"{self.path} was trained with other code: to train with this code, give another --out or a --name")
        elif (self.path / CHECKPOINT).exists():
            warn(f"the code has changed since {self.path} was begun: going on, and recording both versions")
            self.config["code"] = f"{before}+{now}"

    def confirm(self, key: str, value: Any, what: str) -> None:
        if self.stored and self.stored[key] != value:
            raise UserError(f"{self.path} holds a run on other {what}: give another --out")
        self.config[key] = value

    def check_finished(self) -> None:
        """A finished run's checkpoint may have been deleted for space, but must not be damaged unnoticed."""
        if (self.path / CHECKPOINT).exists():
            load(self.path / CHECKPOINT, RETRAIN)
        else:
            warn(f"{self.path} has no {CHECKPOINT}, which predict.py needs: {RETRAIN}")

    def claim(self, weights: Mapping[str, str], precision: str) -> None:
        """Write config.json, once the pretrained weights have proved to be the stored run's."""
        self.confirm("weights", dict(weights), "pretrained weights or in another precision")
        self.config["precision"] = precision
        if self.config != self.stored and system.rank() == 0:
            files.write_json(self.path / "config.json", self.config)

    def read_checkpoint(self) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
        file = self.path / CHECKPOINT
        return system.on_first(lambda: load(file, "delete it to start this run again") if file.exists() else None)

    def resume(self, model: nn.Module, optimizer: torch.optim.Optimizer | None) -> int:
        """Load the checkpoint if there is one, and return the number of epochs done."""
        if not (found := self.read_checkpoint()):
            return 0
        tensors, progress = found
        try:
            model.load_state_dict(section(tensors, "model"))
        except RuntimeError as error:
            raise UserError(
                f"{self.path / CHECKPOINT} does not fit this run's model: delete it to start this run again"
            ) from error
        if optimizer:
            optimizer.load_state_dict(optimizer.state_dict() | unflatten(progress["optimizer"], tensors))
        self.log = progress["log"]
        return progress["epochs"]

    def checkpoint(
        self,
        epochs: int,
        model: nn.Module,
        optimizer: torch.optim.Optimizer | None,
        tensors: Mapping[str, Tensor] | None = None,
        **facts: Any,
    ) -> None:
        """`tensors` and `facts` are what prediction needs beyond the model."""
        if system.rank() == 0:
            content = prefixed("model", model.state_dict()) | dict(tensors or {})
            facts["optimizer"] = flatten(optimizer.state_dict() if optimizer else {}, "optimizer", content)
            save(self.path / CHECKPOINT, content, {"epochs": epochs, "log": self.log, **facts})
            files.write(self.path / "log.jsonl", "".join(json.dumps(record) + "\n" for record in self.log).encode())
