"""The seam behind which a person's photos, --previous and --export stand. A benchmark's run has no `Round`."""

import functools
import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ssr2_vlc import files, system
from ssr2_vlc.data import DataError
from ssr2_vlc.discovery.fitting import Answers
from ssr2_vlc.inputs import copies, datasets, photos
from ssr2_vlc.inputs.datasets import Sets
from ssr2_vlc.inputs.given import Given
from ssr2_vlc.inputs.images import DECODING, MAX_PIXELS, Images, content_hash
from ssr2_vlc.inputs.labels import JUNK
from ssr2_vlc.parsing import SAVED_BY_REPORT
from ssr2_vlc.review import exporting
from ssr2_vlc.review.previous import Previous, known_photos
from ssr2_vlc.review.report import Review
from ssr2_vlc.settings import Common
from ssr2_vlc.source import BASELINES, ROOT
from ssr2_vlc.storage import read_json
from ssr2_vlc.store import Store
from ssr2_vlc.system import UserError


def is_a_round(settings: Common) -> bool:
    return bool(settings.unlabelled or settings.previous or settings.export or settings.only_sorts)


def shell_line(program: str, arguments: Sequence[str], windows: bool = os.name == "nt") -> str:
    """PowerShell takes a line that starts with a quote for a string, so on Windows only the program's folders are quoted."""
    if not windows:
        return shlex.join([program, *arguments])

    def quoted(text: str) -> str:
        return text if re.fullmatch(r"[\w.:\\-]+", text) else f'"{text}"'

    return " ".join(["\\".join(map(quoted, program.split("\\"))), *map(quoted, arguments)])


def _next_command(settings: Common) -> str:
    """It works from any folder, and takes its other flags from this run."""
    file = settings.file
    if settings.only_sorts:
        file = ROOT / "discover.py"
    elif file.parent == BASELINES:  # to which either script hands over
        file = ROOT / "train_vlc.py"
    is_installed = file.parent == BASELINES.parent
    script = ["-m", f"ssr2_vlc.{file.stem}"] if is_installed else [str(file)]
    return shell_line(sys.executable, [*script, "--previous", settings.out])


def _collect(settings: Common) -> photos.Collection:
    known = known_photos(Path(settings.previous)) if settings.previous else None
    folders = Path(settings.labelled), Path(settings.unlabelled)
    store = Store(Path(settings.cache_dir), "readable", MAX_PIXELS, DECODING, copies.LOOK_BYTES)
    return system.on_first(lambda: photos.collect(*folders, store, settings.export, known))


def _has_saved_labels(settings: Common) -> bool:
    return bool(settings.previous and SAVED_BY_REPORT.fullmatch(Path(settings.labelled).name))


def _check_for_loose_photos(settings: Common, collection: photos.Collection) -> None:
    """Only a person who has reviewed a run may have labelled every photo. Otherwise one "label" most likely means none."""
    split = collection.split
    is_reviewed = _has_saved_labels(settings) or Path(settings.labelled, photos.MARKER).exists()
    if is_reviewed or ((split.labels < 0) & ~collection.are_junk().numpy()).any():
        return
    sizes = np.bincount(split.labels + 1)[1:]
    cause = f"{settings.labelled} labels every photo of {settings.unlabelled}"
    commonest = f"{sizes.max():,} of them as {split.old_classes[sizes.argmax()]!r}"
    raise DataError(f"nothing is left to sort: {cause}, {commonest}. Take the label off the photos that are not sorted yet")


class Round:
    """A run calls these in their order here."""

    def __init__(self, settings: Common, validates: bool) -> None:
        self.settings = settings
        self.photos = None if settings.dataset else _collect(settings)
        if self.photos:
            _check_for_loose_photos(settings, self.photos)
            self.given = Given(settings, self.photos.split, validates, self.photos)
        else:
            self.given = Given(settings, datasets.load(settings), validates)
        self.split = self.given.splits.scored
        self.junk = self.photos.are_junk() if self.photos else torch.zeros(len(self.split.paths), dtype=torch.bool)
        self.skipped = self.photos.skipped if self.photos else []
        if settings.export:
            in_use = [Path(settings.out), Path(settings.cache_dir)]
            system.on_first(lambda: exporting.check_export(Path(settings.export), self.split, in_use))

    @functools.cached_property
    def previous(self) -> Previous | None:
        if not self.settings.previous:
            return None
        return Previous(Path(self.settings.previous), self.split, self.given.images.scored.hashes)

    def renames(self) -> bool:
        """Whether the finished run is given another --vocabulary, for which its files are written again."""
        vocabulary, folder = self.settings.vocabulary, Path(self.settings.out)
        if not (self.settings.only_sorts and vocabulary):
            return False
        result, predictions = read_json(folder / "results.json"), folder / "predictions.csv"
        if result["vocabulary"] == content_hash(vocabulary):
            return False
        if predictions.exists() and content_hash(str(predictions)) != result["predictions"]:
            raise UserError(f"{predictions} has been edited, and --vocabulary would overwrite it: move it elsewhere first")
        return True

    def begin(self) -> Sets[Images]:
        """The images, with what is known of a person's photos: junk, copies, and those that hold a guessed class in place."""
        images, previous = self.given.images, self.previous
        if self.settings.export:
            exporting.check_unused(Path(self.settings.export))
        if not self.photos:
            return images
        labels = previous.with_anchors(images.pool.labels, self.junk) if previous else images.pool.labels
        looks = [self.photos.looks[path] for path in self.split.paths]
        pool = images.pool._replace(labels=labels, junk=self.junk, originals=self.photos.originals(), looks=looks)
        return Sets(pool, pool, pool)

    def staying(self) -> Tensor | None:
        """The clusters (N,) that the photos had in the round before, if they are to stay in them."""
        return self.previous.staying(self.given.k) if self.previous else None

    def settled(self, answers: Answers) -> Answers:
        """Junk is among the outliers. It is no frame of a burst that is not junk, and the other way round."""
        stand_ins = answers.stand_ins.where(self.junk == self.junk[answers.stand_ins], torch.arange(len(self.junk)))
        return answers._replace(outliers=answers.outliers | self.junk, stand_ins=stand_ins)

    def carried_over(self, answers: Answers, names: list[str], vocabulary: str) -> tuple[Answers, dict[str, Any]]:
        """The answers, and entries for results.json: the names and numbers that classes keep, and what has changed.

        vocabulary: the hash of that file, if there is one.
        """
        entries: dict[str, Any] = {"other_paths": self.photos.other_paths} if self.photos else {}
        if not (previous := self.previous):
            return answers, entries
        keep_names = not vocabulary or previous.result["vocabulary"] in (None, vocabulary)
        numbers, names = previous.carry_over(answers, names, keep_names)
        since = previous.changes(answers, self.junk, numbers, names)
        by_number = dict(zip(numbers, names, strict=True))
        most = max(max(numbers) + 1, len(previous.names))
        entries["names"] = [by_number.get(number, "") for number in range(most)]
        entries |= {"numbers": numbers, "since": since, "anchored": previous.anchored}
        return answers._replace(confidence=previous.as_guesses(answers.clusters, answers.confidence)), entries

    def review(self) -> Review:
        """What the report needs for correcting. This writes skipped.csv and conflicts.csv too."""
        if not (collection := self.photos):
            return Review()
        folder = Path(self.settings.out)
        if collection.skipped:
            files.write_csv(folder / "skipped.csv", ("path", "reason"), collection.skipped)
        if collection.conflicts:
            files.write_csv(folder / "conflicts.csv", ("path", "label"), collection.conflicts)
        rows = collection.rows()
        return Review(
            marked=self.junk.nonzero()[:, 0].tolist(),
            elsewhere=collection.from_elsewhere(),
            conflicts=[(path, label, rows[path]) for path, label in collection.conflicts],
            missing=collection.missing,
            command=_next_command(self.settings),
        )

    def for_each_loose_file(self, table: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The rows of predictions.csv, from one for each photo. A further file of a photo is a duplicate of its first."""
        is_loose = (self.split.labels < 0) & ~self.junk.numpy()
        if not self.photos:
            return [table[row] for row in np.flatnonzero(is_loose)]
        rows, found = self.photos.rows(), []
        from_elsewhere = [self.split.paths[row] for row in self.photos.from_elsewhere() if is_loose[row]]
        for path in [*self.photos.inbox(), *from_elsewhere]:
            of_photo = table[rows[path]]
            found.append(of_photo | {"path": path})
            if of_photo.get("duplicate_of") == "" and of_photo["path"] != path:
                found[-1]["duplicate_of"] = of_photo["path"]
        return found

    def for_each_file(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The arrays of embeddings.npz, from those of the photos. By `pictures`, a photo is known after its tags were edited."""
        if not self.photos:
            return arrays
        by_path = self.photos.rows()
        paths, rows = list(by_path), np.array(list(by_path.values()))
        first_files = np.unique(rows, return_index=True)[1]
        return {name: values[rows] for name, values in arrays.items()} | {
            "paths": np.array(paths),
            "stand_ins": first_files[arrays["stand_ins"][rows]],
            "pictures": np.array([copies.picture(self.photos.looks[path]) for path in paths]),
        }

    def export(self, names: Sequence[str]) -> None:
        """An export that exists may hold corrections by now, so it is never laid out again."""
        if not self.settings.export:
            return
        folder, copy = Path(self.settings.export), self.settings.export_as == "copy"
        predictions = exporting.read_predictions(Path(self.settings.out, "predictions.csv"), names)
        if not exporting.is_exported(folder, predictions):
            exporting.export(folder, self._places(predictions), predictions.marks, copy)
        elif copy:
            exporting.links_to_copies(folder)

    def _places(self, predictions: exporting.Predictions) -> list[tuple[str, str]]:
        """The command that a report shows exports what that report showed, though its run sorts the photos afresh."""
        settings, collection = self.settings, self.photos
        if not collection:
            return exporting.places(self.split, predictions, {path: row for row, path in enumerate(self.split.paths)}, {})
        fixed = {row: JUNK for row in self.junk.nonzero()[:, 0].tolist()}
        if self.previous and _has_saved_labels(settings) and "num_classes" not in settings.given:
            fixed = {row: name for row, name in enumerate(self.previous.as_reviewed(collection.marks)) if name}
            system.say(f"exporting the photos of {settings.previous} as its report showed them, with your corrections")
        return exporting.places(self.split, predictions, collection.rows(), fixed)
