"""Handles a person's photos, --previous and --export."""

import functools
import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ssr2_vlc import files, system, upgrade
from ssr2_vlc.data import DataError
from ssr2_vlc.discovery.fitting import Answers
from ssr2_vlc.inputs import copies
from ssr2_vlc.inputs.datasets import Sets
from ssr2_vlc.inputs.images import DECODING, MAX_PIXELS, Images
from ssr2_vlc.inputs.labels import JUNK
from ssr2_vlc.inputs.run_data import RunData
from ssr2_vlc.photos import exporting, old_formats, sorted_folder
from ssr2_vlc.photos.collection import MARKER, Collection, collect
from ssr2_vlc.photos.flags import SAVED_BY_REPORT
from ssr2_vlc.photos.previous import Previous, known_photos
from ssr2_vlc.run.benchmark import Arrays, Benchmark, Table
from ssr2_vlc.run.report import Review
from ssr2_vlc.settings import Common
from ssr2_vlc.source import BASELINES, ROOT
from ssr2_vlc.storage import read_json
from ssr2_vlc.store import Store


def shell_line(program: str, arguments: Sequence[str], windows: bool = os.name == "nt") -> str:
    """PowerShell takes a line that starts with a quote for a string, so on Windows only the program's folders are quoted."""
    if not windows:
        return shlex.join([program, *arguments])

    def quoted(text: str) -> str:
        return text if re.fullmatch(r"[\w.:\\-]+", text) else f'"{text}"'

    return " ".join(["\\".join(map(quoted, program.split("\\"))), *map(quoted, arguments)])


def _next_command(settings: Common, folder: Path) -> str:
    """It works from any folder, and takes its other flags from this run."""
    file = settings.file
    if settings.method == "discover":
        file = ROOT / "discover.py"
    elif file.parent == BASELINES:  # to which either script dispatches
        file = ROOT / "train_vlc.py"
    is_installed = file.parent == BASELINES.parent
    script = ["-m", f"ssr2_vlc.{file.stem}"] if is_installed else [str(file)]
    return shell_line(sys.executable, [*script, "--previous", str(folder)])


def _collect(settings: Common) -> Collection:
    known = known_photos(Path(settings.previous)) if settings.previous else None
    earlier = None
    if _has_saved_labels(settings):
        earlier = sorted_folder.of_run(
            Path(settings.previous), read_json(Path(settings.previous, "results.json")), settings.labelled
        )
    folders = Path(settings.labelled), Path(settings.unlabelled)
    store = Store(Path(settings.cache_dir), "readable", MAX_PIXELS, DECODING, copies.THUMBNAIL_BYTES)
    return system.on_first(lambda: collect(*folders, store, settings.export, known, earlier))


def _has_saved_labels(settings: Common) -> bool:
    return bool(settings.previous and SAVED_BY_REPORT.fullmatch(Path(settings.labelled).name))


def _check_for_unlabelled_photos(settings: Common, collection: Collection) -> None:
    """Only a person who has reviewed a run may have labelled every photo. Otherwise one "label" most likely means none."""
    split = collection.split
    is_reviewed = _has_saved_labels(settings) or Path(settings.labelled, MARKER).exists()
    if is_reviewed or ((split.labels < 0) & ~collection.are_junk().numpy()).any():
        return
    sizes = np.bincount(split.labels + 1)[1:]
    cause = f"{settings.labelled} labels every photo of {settings.unlabelled}"
    commonest = f"{sizes.max():,} of them as {split.old_classes[sizes.argmax()]!r}"
    raise DataError(f"nothing is left to sort: {cause}, {commonest}. Take the label off the photos that are not sorted yet")


class Round(Benchmark):
    """The source of a run's images. photos: a person's own, or None where a dataset is given with --previous or --export."""

    def __init__(self, settings: Common, validates: bool) -> None:
        self.photos = None if settings.dataset else _collect(settings)
        if self.photos:
            _check_for_unlabelled_photos(settings, self.photos)
            self.settings = settings
            self.data = RunData(settings, self.photos.split, validates, self.photos.hashes)
        else:
            super().__init__(settings, validates)
        self.split = self.data.splits.scored
        self.junk = self.photos.are_junk() if self.photos else torch.zeros(len(self.split.paths), dtype=torch.bool)
        if settings.export:
            in_use = [Path(settings.out), Path(settings.cache_dir)]
            system.on_first(lambda: exporting.check_export(Path(settings.export), self.split, in_use))

    def contents(self) -> dict[str, str]:
        if not self.photos:
            return super().contents()
        return self.data.contents(self.photos.listed) | {"paths": files.digest(list(self.photos.rows()))}

    def old_contents(self, config: Mapping[str, Any]) -> dict[str, str]:
        return upgrade.contents(self.settings, self.data, config, self.photos and old_formats.listed(self.settings, self.photos))

    def old_checkpoint(self, tensors: dict[str, Tensor], facts: Mapping[str, Any]) -> dict[str, Tensor]:
        return old_formats.with_a_row_a_photo(tensors, facts, self.settings, self.photos) if self.photos else tensors

    @functools.cached_property
    def previous(self) -> Previous | None:
        if not self.settings.previous:
            return None
        return Previous(Path(self.settings.previous), self.split, self.data.images.scored.hashes)

    def begin(self) -> Sets[Images]:
        """The images, with what is known of a person's photos: junk, copies, and those that hold a guessed class in place."""
        images, previous = self.data.images, self.previous
        if self.settings.export:
            exporting.check_unused(Path(self.settings.export))
        if not self.photos:
            return images
        labels = previous.with_anchors(images.pool.labels, self.junk) if previous else images.pool.labels
        thumbnails = [self.photos.thumbnails[path] for path in self.split.paths]
        pool = images.pool._replace(labels=labels, junk=self.junk, originals=self.photos.originals(), thumbnails=thumbnails)
        return Sets(pool, pool, pool)

    def previous_clusters(self) -> Tensor | None:
        """The clusters (N,) that the photos had in the round before, if they are to stay in them."""
        return self.previous.previous_clusters(self.data.k) if self.previous else None

    def carry_over(self, answers: Answers, names: list[str], vocabulary: str) -> tuple[Answers, dict[str, Any]]:
        """Classes keep their names and numbers. Junk is among the outliers, and shares a burst only with junk."""
        representatives = answers.representatives.where(
            self.junk == self.junk[answers.representatives], torch.arange(len(self.junk))
        )
        answers = answers._replace(outliers=answers.outliers | self.junk, representatives=representatives)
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

    def review(self, folder: Path) -> Review:
        """This writes skipped.csv, conflicts.csv and sorted.json too."""
        if not (collection := self.photos):
            return Review()
        if collection.skipped:
            files.write_csv(folder / "skipped.csv", ("path", "reason"), collection.skipped)
        if collection.conflicts:
            files.write_csv(folder / "conflicts.csv", ("path", "label"), collection.conflicts)
        if collection.sorted_folder:
            collection.sorted_folder.save(folder)
        rows = collection.rows()
        return Review(
            marked=self.junk.nonzero()[:, 0].tolist(),
            elsewhere=collection.from_elsewhere(),
            conflicts=[(path, label, rows[path]) for path, label in collection.conflicts],
            missing=collection.missing,
            skipped=collection.skipped,
            command=_next_command(self.settings, folder),
        )

    def predictions(self, table: Table) -> Table:
        """The rows of predictions.csv, from one for each photo. A further file of a photo is a duplicate of its first."""
        if not self.photos:
            return super().predictions(table)
        is_unlabelled = (self.split.labels < 0) & ~self.junk.numpy()
        rows, found = self.photos.rows(), []
        from_elsewhere = [self.split.paths[row] for row in self.photos.from_elsewhere() if is_unlabelled[row]]
        for path in [*self.photos.inbox(), *from_elsewhere]:
            of_photo = table[rows[path]]
            found.append(of_photo | {"path": path})
            if of_photo.get("duplicate_of") == "" and of_photo["path"] != path:
                found[-1]["duplicate_of"] = of_photo["path"]
        return found

    def arrays(self, arrays: Arrays) -> Arrays:
        """The arrays of embeddings.npz, from those of the photos. By `pictures`, a photo is known after its tags were edited."""
        if not self.photos:
            return arrays
        by_path = self.photos.rows()
        paths, rows = list(by_path), np.array(list(by_path.values()))
        first_files = np.unique(rows, return_index=True)[1]
        return {name: values[rows] for name, values in arrays.items()} | {
            "paths": np.array(paths),
            "stand_ins": first_files[arrays["stand_ins"][rows]],
            "pictures": np.array([copies.pixel_hash(self.photos.thumbnails[path]) for path in paths]),
        }

    def export(self, folder: Path, names: Sequence[str]) -> None:
        """An export that exists may hold corrections by now, so it is never laid out again."""
        if not self.settings.export:
            return
        target, copy = Path(self.settings.export), self.settings.export_as == "copy"
        predictions = exporting.read_predictions(folder / "predictions.csv", names)
        if not exporting.is_exported(target, predictions):
            exporting.export(target, self._places(predictions), predictions.marks, copy)
        elif copy:
            exporting.links_to_copies(target)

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
