"""A run's folder on disk, and the rules for resuming in it."""

import glob
import itertools
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic

from filelock import BaseFileLock
from torch import Tensor

from ssr2_vlc import files, source, store, system, upgrade
from ssr2_vlc.features.towers import Features
from ssr2_vlc.run.benchmark import Benchmark
from ssr2_vlc.run.identity import Identity, other_weights
from ssr2_vlc.run.state import State
from ssr2_vlc.settings import S, recorded
from ssr2_vlc.storage import CHECKPOINT, FORMAT, RETRAIN, load, read_json, save
from ssr2_vlc.system import UserError, say, warn

_OURS = """checkpoint.safetensors log.jsonl results.json predictions.csv report.html skipped.csv sample.safetensors
embeddings.npz label_next.csv conflicts.csv per_class.csv"""


def _lock(path: Path) -> BaseFileLock | None:
    """The folder's lock, unless another process has it."""
    path.mkdir(parents=True, exist_ok=True)
    if not (lock := files.lock(path / ".lock")):
        return None
    for leftover in path.glob(f".*.{'[0-9a-f]' * 8}.tmp"):  # of a write that a kill cut short
        leftover.unlink()
    return lock


def _among_default_folders(identity: Identity) -> Path | None:
    """The one that holds this command's run. It is named after the data's folder, which may have had another name then."""
    settings, default = identity.settings, Path(identity.settings.out)
    pattern = f"{glob.escape(settings.name or settings.method)}-*-seed{settings.seed}*/config.json"
    for file in sorted(default.parent.glob(pattern)):
        try:
            stored = read_json(file)
        except UserError:
            if re.fullmatch(rf"{re.escape(default.name)}(-\d+)?", file.parent.name):  # it may be this one
                raise
            continue
        its_default = Path(recorded(stored["settings"] | {"name": settings.name}).default_folder()).name
        has_a_default_name = re.fullmatch(rf"({re.escape(default.name)}|{re.escape(its_default)})(-\d+)?", file.parent.name)
        if identity.is_edited(stored) and any(file.with_name(name).exists() for name in (CHECKPOINT, "results.json")):
            continue
        if has_a_default_name and not identity.difference(stored, file.with_name("results.json").exists()):
            return file.parent
    return None


def _first_free(default: Path) -> tuple[Path, BaseFileLock | None]:
    """The default folder, or the same with -2, -3… It is locked first, since runs may start together."""
    for number in itertools.count(1):
        path = Path(f"{default}-{number}") if number > 1 else default
        if (path / "config.json").exists() or not (lock := _lock(path)):
            continue
        if not (path / "config.json").exists():
            break
        lock.release()
    if path != default:
        say(f"{default} holds another run: this one goes into {path}")
    return path, lock


class Folder(Generic[S]):
    """Holds the folder for one command. Nothing in it is changed unless its settings, data and weights are this command's.

    settings: those that the run began with. source: the `Benchmark` or the photos.
    """

    def __init__(self, settings: S, images: Benchmark) -> None:
        self.source = images
        self._identity = Identity(settings, images)
        self._lock: BaseFileLock | None = None
        self.path = system.on_first(lambda: self._take(settings))
        self.settings = replace(settings, out=str(self.path))
        self.log: list[dict[str, Any]] = []

    def _take(self, settings: S) -> Path:
        """--out, or without that a folder of this run's own."""
        path: Path | None = Path(settings.out)
        if "out" not in settings.given or settings.out == settings.previous:
            path = _among_default_folders(self._identity)
        if not path:
            path, self._lock = _first_free(Path(settings.out))
            return path
        self._lock = _lock(path)
        if not self._lock:
            raise UserError(f"another process is training in {path}: wait for it, or give another --out")
        return path

    def close(self) -> None:
        if self._lock:
            self._lock.release()

    def open(self) -> None:
        """Read what is stored, and refuse another run."""
        file, asked = self.path / "config.json", self.settings
        self.stored = system.on_first(lambda: read_json(file) if file.exists() else {})
        self.finished = system.on_first((self.path / "results.json").exists)
        if self.stored:
            self._refuse(self._identity.difference(self.stored, self.finished))
            if self.finished and self._identity.is_edited(self.stored):
                self._refuse("from before the method's code was edited")
            self.settings = upgrade.as_begun(asked, self.stored)
            upgrade.tell(asked, self.settings, self.stored, self.finished)
        elif taken := [name for name in _OURS.split() if (self.path / name).exists()]:
            raise UserError(f"{self.path} holds a {taken[0]} and no config.json: give another --out")
        self.config = self._described()
        if self.stored:
            self._check_code()
            self.settings = upgrade.in_effect(self.settings, self.stored)

    def _refuse(self, difference: str) -> None:
        if difference:
            raise UserError(f"{self.path} holds a run {difference}: give another --out")

    def _described(self) -> dict[str, Any]:
        """config.json, without the models' fingerprints. A stored run keeps its flags, except for its files' paths."""
        settings, stored = self.settings, self.stored
        contents = stored.get("contents", {}) | self._identity.contents
        contents.pop("data", None)

        def kept(key: str, values: dict[str, Any]) -> dict[str, Any]:
            of_the_run = {name: value for name, value in stored.get(key, values).items() if name not in contents}
            return of_the_run | {name: value for name, value in values.items() if name in contents}

        return {
            "format": FORMAT,
            "name": settings.name or stored.get("name", ""),
            "settings": kept("settings", settings.identity()),
            "changes": kept("changes", settings.changes()),
            "local": {name: getattr(settings, name) for name in ("cache_dir", "device", "vocabulary")},  # for --previous
            "commit": source.commit(),
            "code": source.code_hash(settings.file),
            "library": source.library_hash(),
            "data": self.source.data.digest(settings.text_files()),
            "contents": contents,
        }

    def _check_code(self) -> None:
        """A run that several versions of the code have trained records them all, joined by +."""
        before, now = self.stored["code"], self.config["code"]
        if before.endswith(now):
            self.config["code"] = before
        elif self.finished:
            warn(f"{self.path} was trained with other code: to train with this code, give another --out or a --name")
        elif (self.path / CHECKPOINT).exists():
            warn(f"the code has changed since {self.path} was begun: resuming, and recording both versions")
            self.config["code"] = f"{before}+{now}"

    def check_finished(self) -> None:
        """A finished run's checkpoint may have been deleted for space, but must not be damaged unnoticed."""
        if (self.path / CHECKPOINT).exists():
            load(self.path / CHECKPOINT, RETRAIN)
        else:
            warn(f"{self.path} has no {CHECKPOINT}, which predict.py needs: {RETRAIN}")

    def features(self) -> Features:
        """In the precision that the run began with, since `auto` may choose another on this device."""
        features = Features(self.settings)
        features.precision = self.stored.get("precision", features.precision)
        return features

    def claim(self, features: Features) -> None:
        """Write config.json, once the pretrained weights have proved to be the stored run's."""
        if self.stored:
            self._refuse(other_weights(self.stored, features.weights, features.contents))
        self.config["contents"] |= features.contents
        self.config["weights"] = dict(features.weights)
        self.config["precision"] = features.precision
        if self.config != self.stored and system.rank() == 0:
            self.with_room(lambda: files.write_json(self.path / "config.json", self.config))

    def read_checkpoint(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Its tensors and facts, which are empty if there is none."""
        file = self.path / CHECKPOINT
        if not system.on_first(file.exists):
            return {}, {}
        tensors, facts = system.on_first(lambda: load(file, "delete it to start this run again"))
        return self.source.old_checkpoint(tensors, facts), facts

    def resume(self, state: State) -> int:
        """Load the checkpoint if there is one, and return the number of epochs done."""
        tensors, progress = self.read_checkpoint()
        if not progress:
            return 0
        try:
            state.restore(upgrade.for_model(tensors, progress, state.model), progress)
        except (RuntimeError, ValueError) as error:
            raise UserError(
                f"{self.path / CHECKPOINT} does not fit this run's model: delete it to start this run again"
            ) from error
        self.log = progress["log"]
        return progress["epochs"]

    def checkpoint(self, epochs: int, state: State, tensors: Mapping[str, Tensor] | None = None, **facts: Any) -> None:
        """`tensors` and `facts` are what prediction needs beyond the model."""

        def write() -> None:
            content, of_state = state.saved()
            save(self.path / CHECKPOINT, content | dict(tensors or {}), {"epochs": epochs, "log": self.log, **of_state, **facts})
            files.write(self.path / "log.jsonl", "".join(json.dumps(record) + "\n" for record in self.log).encode())

        if system.rank() == 0:
            self.with_room(write)

    def with_room(self, write: Callable[[], None]) -> None:
        """If the disk or the quota has no room for what this writes, the cache is emptied to make some."""
        try:
            write()
        except OSError as error:
            if error.errno not in store.NO_SPACE or not store.give_back(self.path):
                raise
            write()
