"""The seam behind which a person's photos, --previous and --export stand. A benchmark's run has no `Round`."""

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
from ssr2_vlc.discovery.fitting import Answers
from ssr2_vlc.features.cache import Store
from ssr2_vlc.inputs import copies, datasets, photos
from ssr2_vlc.inputs.datasets import Sets
from ssr2_vlc.inputs.given import Given
from ssr2_vlc.inputs.images import DECODING, MAX_PIXELS, Images, content_hash
from ssr2_vlc.parsing import BASELINES, ROOT
from ssr2_vlc.review import exporting
from ssr2_vlc.review.previous import Previous, known_photos
from ssr2_vlc.review.report import Review
from ssr2_vlc.settings import Common
from ssr2_vlc.storage import read_json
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
    return system.on_first(lambda: photos.collect(*folders, store, settings.export, settings.only_sorts, known))


class Round:
    """A run calls these in their order here."""

    def __init__(self, settings: Common, validates: bool) -> None:
        self.settings = settings
        self.previous: Previous | None = None
        self.photos = None if settings.dataset else _collect(settings)
        if self.photos:
            self.given = Given(settings, self.photos.split, validates, self.photos.hashes, self.photos.listed)
        else:
            self.given = Given(settings, datasets.load(settings), validates)
        self.split = self.given.splits.scored
        self.skipped = self.photos.skipped if self.photos else []
        if settings.export:
            in_use = [Path(settings.out), Path(settings.cache_dir)]
            system.on_first(lambda: exporting.check_export(Path(settings.export), self.split, in_use))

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
        images = self.given.images
        if self.settings.previous:
            self.previous = Previous(Path(self.settings.previous), self.split, images.scored.hashes)
        if not self.photos:
            return images
        labels, junk = images.pool.labels, torch.tensor(self.photos.are_junk())
        if self.previous:
            labels = self.previous.with_anchors(labels, junk)
        pool = images.pool._replace(labels=labels, junk=junk, originals=self.photos.originals())
        return Sets(pool, pool, pool)

    def staying(self) -> Tensor | None:
        """The clusters (N,) that the photos had in the round before, if they are to stay in them."""
        return self.previous.staying(self.given.k) if self.previous else None

    def settled(self, answers: Answers) -> Answers:
        """A label always wins: a loose copy of a labelled photo has its class, and one of a junk photo is an outlier."""
        if not self.photos:
            return answers
        first: dict[str, int] = {}  # labelled rows come first
        original = torch.tensor([first.setdefault(content, row) for row, content in enumerate(self.given.images.scored.hashes)])
        answers = Answers(*(column[original] for column in answers))
        is_labelled, is_junk = torch.from_numpy(self.split.labels)[original] >= 0, torch.tensor(self.photos.are_junk())
        # A photo that was marked as junk is no frame of a burst that was not, and the other way round.
        stand_ins = answers.stand_ins.where(is_junk == is_junk[answers.stand_ins], original)
        return answers._replace(
            confidence=answers.confidence.masked_fill(is_labelled, 1),
            outliers=(answers.outliers | is_junk) & ~is_labelled,
            stand_ins=stand_ins,
        )

    def carried_over(self, answers: Answers, names: list[str], vocabulary: str) -> tuple[Answers, dict[str, Any]]:
        """The answers, and entries for results.json: the names and numbers that classes keep, and what has changed.

        vocabulary: the hash of that file, if there is one.
        """
        entries: dict[str, Any] = {"other_paths": self.photos.other_paths} if self.photos else {}
        if not (previous := self.previous):
            return answers, entries
        keep_names = not vocabulary or previous.result["vocabulary"] in (None, vocabulary)
        numbers, names, since = previous.carry_over(answers.clusters, names, keep_names)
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
        row_of = {collection.hashes[path]: row for row, path in enumerate(self.split.paths)}
        return Review(
            marked=np.flatnonzero(collection.are_junk()).tolist(),
            junk=[path for path in collection.junk if collection.hashes[path] not in row_of],
            conflicts=[(path, label, row_of[collection.hashes[path]]) for path, label in collection.conflicts],
            missing=collection.missing,
            command=_next_command(self.settings),
        )

    def arrays(self) -> dict[str, Any]:
        """For embeddings.npz, by which the next round knows a photo whose tags were edited."""
        return {"pictures": self.photos.pictures()} if self.photos else {}

    def export(self, names: Sequence[str]) -> None:
        settings = self.settings
        if settings.export:
            predictions, junk = Path(settings.out, "predictions.csv"), self.photos.junk if self.photos else []
            exporting.export(Path(settings.export), self.split, predictions, names, settings.export_as == "copy", junk)
