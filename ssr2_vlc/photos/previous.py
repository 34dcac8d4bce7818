"""--previous: which of an earlier run's classes are still there, so that they keep their names and numbers."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from ssr2_vlc.data import Split
from ssr2_vlc.discovery.fitting import Answers
from ssr2_vlc.inputs.labels import JUNK, OUTLIERS
from ssr2_vlc.photos import old_formats
from ssr2_vlc.photos.collection import KnownPhotos
from ssr2_vlc.run.naming import distinct
from ssr2_vlc.storage import cluster_names, read_json
from ssr2_vlc.system import UserError

SHARE = 0.3  # of a class's photos, that must go somewhere for it to count as continued, merged or split
ANCHORS = 3  # a class that began as a guess is held in place by this many photos, until it has as many labels


def known_photos(folder: Path) -> KnownPhotos:
    """The photos that a finished run knew."""
    result = read_json(folder / "results.json")
    if result["settings"]["dataset"]:
        return KnownPhotos()
    stored = _embeddings(folder, result, {})
    hashes = stored["hashes"].tolist()
    by_path = result.get("other_paths", {}) | dict(zip(stored["paths"].tolist(), hashes, strict=True))
    return KnownPhotos(by_path, dict(zip(map(str, stored.get("pictures", ())), hashes, strict=False)))


def _embeddings(folder: Path, result: dict[str, Any], hashes: Mapping[str, str]) -> dict[str, np.ndarray]:
    try:
        return old_formats.embeddings(folder, result, hashes)
    except (OSError, ValueError, LookupError) as error:
        raise UserError(f"--previous {folder} has a damaged or missing file ({error}): restore it") from error


class Previous:
    """A finished run, seen from the photos of this one. Classes are known by their numbers in its predictions.csv.

    For each photo (N,): whether it `was_there` and `was_labelled`, the row that stood for its burst, and its class's number,
    which is -1 for junk, outliers and added photos.
    """

    def __init__(self, folder: Path, split: Split, hashes: Sequence[str]) -> None:
        self.folder = folder
        self.split = split
        self.result = read_json(folder / "results.json")
        self.names: list[str] = self.result["names"]
        stored = _embeddings(folder, self.result, dict(zip(split.paths, hashes, strict=True)))
        classes = np.where(stored["outliers"], -1, stored["clusters"])
        self.in_use = sorted(set(classes.tolist()) - {-1})

        # Photos are recognised by their content. A labelled file comes first.
        stored_rows = {content: row for row, content in reversed(list(enumerate(stored["hashes"].tolist())))}
        there = np.array([stored_rows.get(content, -1) for content in hashes])
        self.was_there = torch.from_numpy(there >= 0)
        self.numbers = torch.from_numpy(np.append(classes, -1)[there])
        self.was_labelled = torch.from_numpy(np.append(stored["labelled"], False)[there])
        rows = {content: row for row, content in enumerate(hashes)}
        represented_by = np.append(stored["hashes"][stored["stand_ins"]], "")[there].tolist()
        self.representatives = [rows.get(content, row) for row, content in enumerate(represented_by)]
        self.n_added = len(rows.keys() - stored_rows.keys() - set(self.result.get("other_paths", {}).values()))
        self._image, self._there = stored["image"], there

        self.anchors = torch.zeros_like(self.was_there)
        self.anchored: list[str] = []  # the classes that have some

    def _guess_called(self, name: str) -> int | None:
        """The number of the class that the run only guessed at under this name. None if renaming has left that in doubt."""
        namings = [self.names, *self.result.get("former_names", [])]
        numbers = {number for names in namings for number, other in enumerate(names) if other.casefold() == name.casefold()}
        if len(numbers) != 1:
            return None
        (number,) = numbers
        was_guess = number in self.result["numbers"][self.result["n_old"] :] or self.names[number] in self.result.get(
            "anchored", []
        )
        return number if was_guess else None

    def with_anchors(self, labels: Tensor, junk: Tensor) -> Tensor:
        """The labels to cluster with. One photo that was moved into a guessed class would otherwise define it alone, so the
        class's most typical photos stand beside it. They are never written as labels.
        """
        labels = labels.clone()
        for label, name in enumerate(self.split.old_classes):
            number, lacking = self._guess_called(name), ANCHORS - int((labels == label).sum())
            if number is None or lacking <= 0:
                continue
            members = (self.numbers == number).nonzero()[:, 0]
            z = self._image[self._there[members.numpy()]]
            typical = members[np.argsort(-z @ z.sum(0))]
            rows = typical[(labels[typical] < 0) & ~junk[typical]][:lacking]
            labels[rows], self.anchors[rows] = label, True
            self.anchored.append(name)
        return labels

    def as_guesses(self, clusters: Tensor, confidence: Tensor) -> Tensor:
        """An anchor gets the usual confidence of its class's other guesses, and not a label's."""
        confidence, is_guess = confidence.clone(), torch.from_numpy(self.split.labels < 0) & ~self.anchors
        for row in self.anchors.nonzero()[:, 0]:
            others = confidence[is_guess & (clusters == clusters[row])]
            confidence[row] = others.median() if len(others) else 0.5
        return confidence

    def previous_clusters(self, k: int | None) -> Tensor | None:
        """The clusters (N,) to stay in, -1 for added photos. None where labels have changed, or most photos are new."""
        labels, old = torch.from_numpy(self.split.labels), self.split.old_classes
        numbers = self.result["numbers"]
        if cluster_names(self.result)[: self.result["n_old"]] != old or k not in (None, len(numbers)):
            return None
        clusters = torch.full((len(self.names) + 1,), -1).index_put_((torch.tensor(numbers),), torch.arange(len(numbers)))
        clusters = clusters[self.numbers]
        relabelled = self.was_there & (labels >= 0) & (~self.was_labelled | (clusters != labels))
        if relabelled.any() or self.was_there[labels < 0].float().mean() < 0.5:
            return None
        return clusters

    def as_reviewed(self, marks: Sequence[str]) -> list[str]:
        """Where the run's report showed each photo, under the corrections that are now labels. Empty for an added photo."""
        names = list(self.names)
        for name in self.split.old_classes:
            if (number := self._guess_called(name)) is not None:
                names[number] = name
        said = [self.split.old_classes[label] if label >= 0 else "" for label in self.split.labels]
        said = [mark if mark in (JUNK, OUTLIERS) else label for mark, label in zip(marks, said, strict=True)]

        guesses = self.numbers.masked_fill(self.was_labelled, -1).tolist()  # a photo whose label came off has none
        shown = []
        for row, (was_there, representative) in enumerate(zip(self.was_there.tolist(), self.representatives, strict=True)):
            guess = names[guesses[representative]] if guesses[representative] >= 0 else OUTLIERS
            shown.append(said[row] or said[representative] or guess * was_there)
        return shown

    def _overlaps(self, answers: Answers, k: int) -> np.ndarray:
        """How many photos (k + 1, numbers) each cluster has from each earlier class. The last row is junk and outliers."""
        places, seen, width = answers.clusters.masked_fill(answers.outliers, k), self.numbers >= 0, len(self.names)
        return torch.bincount(places[seen] * width + self.numbers[seen], minlength=(k + 1) * width).view(-1, width).numpy()

    def _continued(self, overlaps: np.ndarray, names: Sequence[str]) -> dict[int, int]:
        """The earlier class that each cluster continues: a labelled one by its name, and others by their photos."""
        by_name = {name.casefold(): number for number, name in enumerate(self.names) if name}
        old = names[: len(self.split.old_classes)]
        continued = {c: by_name[name.casefold()] for c, name in enumerate(old) if name.casefold() in by_name}
        free = overlaps[:-1].copy()
        free[list(continued)] = free[:, list(continued.values())] = 0
        for c, number in zip(*linear_sum_assignment(free, maximize=True), strict=True):
            if free[c, number] > SHARE * overlaps[:, number].sum():
                continued[int(c)] = int(number)
        return continued

    def carry_over(self, answers: Answers, names: Sequence[str], keep_names: bool) -> tuple[list[int], list[str]]:
        """Each cluster's number and name. Numbers of classes that have gone are not used again."""
        k, n_old = len(names), len(self.split.old_classes)
        continued = self._continued(self._overlaps(answers, k), names)
        fresh = iter(range(len(self.names), len(self.names) + k))
        numbers = [continued[c] if c in continued else next(fresh) for c in range(k)]

        kept = [c for c in range(n_old, k) if c in continued and keep_names]
        others = [c for c in range(n_old, k) if c not in kept]
        wanted = [*names[:n_old], *(self.names[numbers[c]] for c in kept)]
        wanted += [f"cluster {numbers[c]}" if names[c] == f"cluster {c}" else names[c] for c in others]
        by_cluster = dict(zip([*range(n_old), *kept, *others], distinct(wanted), strict=True))
        return numbers, [by_cluster[c] for c in range(k)]

    def _moves(self, answers: Answers, junk: Tensor, numbers: list[int], names: list[str]) -> Counter[tuple[str, str]]:
        """By the names of the places from and to which photos have moved. Junk and outliers are in no class."""
        now = torch.tensor(numbers)[answers.clusters].masked_fill(answers.outliers, -1)
        moves: Counter[tuple[str, str]] = Counter()
        for row in (self.was_there & (self.numbers != now)).nonzero()[:, 0].tolist():
            before = self.names[self.numbers[row]] if self.numbers[row] >= 0 else "no class"
            after = OUTLIERS if answers.outliers[row] else names[answers.clusters[row]]
            moves[before, JUNK if junk[row] else after] += 1
        return moves

    def changes(self, answers: Answers, junk: Tensor, numbers: list[int], names: list[str]) -> dict[str, Any]:
        """For "since" in results.json. numbers, names: as `carry_over` gives them."""
        all_overlaps = self._overlaps(answers, len(names))
        overlaps, sizes = all_overlaps[:-1], np.bincount(answers.clusters[~answers.outliers], minlength=len(names))
        large = overlaps > SHARE * all_overlaps.sum(0)
        is_fresh = (np.array(numbers) >= len(self.names)) & (sizes > 0)
        mostly_from = is_fresh[:, None] & (2 * overlaps > sizes[:, None])
        in_use = {number: name for number, name, size in zip(numbers, names, sizes, strict=True) if size}
        gone = [number for number in self.in_use if number not in in_use]
        kept = [number for number in self.in_use if number in in_use]
        moves = self._moves(answers, junk, numbers, names)
        return {
            "run": str(self.folder),
            "added_photos": self.n_added,
            "moved_photos": moves.total(),
            "moves": [[*places, count] for places, count in moves.most_common(30)],
            "new": [names[c] for c in np.flatnonzero(is_fresh & ~mostly_from.any(1))],
            "split": [[self.names[number], names[c]] for c, number in zip(*mostly_from.nonzero(), strict=True)],
            "merged": [[self.names[number], names[overlaps[:, number].argmax()]] for number in gone if large[:, number].any()],
            "gone": [self.names[number] for number in gone if not large[:, number].any()],
            "renamed": [[self.names[number], in_use[number]] for number in kept if self.names[number] != in_use[number]],
        }
