"""--previous: which of an earlier run's classes are still there, so that they keep their names and numbers."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from ssr2_vlc import upgrade
from ssr2_vlc.data import Split
from ssr2_vlc.inputs.photos import KnownPhotos
from ssr2_vlc.review.naming import distinct
from ssr2_vlc.storage import cluster_names, read_json
from ssr2_vlc.system import UserError

SHARE = 0.3  # of a class's photos, that must go somewhere for it to count as continued, merged or split
ANCHORS = 3  # a class that began as a guess is held in place by this many photos, until it has as many labels


def known_photos(folder: Path) -> KnownPhotos:
    """The photos that a finished run knew."""
    result = read_json(folder / "results.json")
    if result["settings"]["dataset"]:
        return KnownPhotos()
    with _embeddings(folder, result, {}) as stored:
        hashes = stored["hashes"].tolist()
        by_path = result.get("other_paths", {}) | dict(zip(stored["paths"].tolist(), hashes, strict=True))
        return KnownPhotos(by_path, dict(zip(map(str, stored.get("pictures", ())), hashes, strict=False)))


@contextlib.contextmanager
def _embeddings(folder: Path, result: dict[str, Any], hashes: Mapping[str, str]) -> Iterator[Mapping[str, np.ndarray]]:
    try:
        with upgrade.embeddings(folder, result, hashes) as stored:
            yield stored
    except (OSError, ValueError, LookupError) as error:
        raise UserError(f"--previous {folder} has a damaged or missing file ({error}): restore it") from error


class Previous:
    """A finished run, seen from the photos of this one. Classes are known by their numbers in its predictions.csv."""

    def __init__(self, folder: Path, split: Split, hashes: Sequence[str]) -> None:
        self.folder = folder
        self.split = split
        self.result = read_json(folder / "results.json")
        self.names: list[str] = self.result["names"]
        self.hashes = dict(zip(split.paths, hashes, strict=True))
        numbers, was_labelled = self._stored_classes(hashes)
        self.numbers = torch.tensor(numbers)  # (N,): each photo's class there, or -1 if it was not there
        self.was_labelled = torch.tensor(was_labelled)
        first: dict[str, int] = {}  # a photo can have several rows, of which a labelled one comes first
        self.is_first = torch.tensor([first.setdefault(content, row) == row for row, content in enumerate(hashes)])
        self.rows = first
        self.anchors = torch.zeros_like(self.is_first)
        self.anchored: list[str] = []  # the classes that have some

    def _stored_classes(self, hashes: Sequence[str]) -> tuple[list[int], list[bool]]:
        """Photos are recognised by their content."""
        with _embeddings(self.folder, self.result, self.hashes) as stored:
            numbers = dict(zip(stored["hashes"].tolist(), stored["clusters"].tolist(), strict=True))
            labelled = set(stored["hashes"][stored["labelled"]].tolist())
        return [numbers.get(content, -1) for content in hashes], [content in labelled for content in hashes]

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
        labels, is_free = labels.clone(), (labels < 0) & self.is_first & ~junk
        guessed = {label: self._guess_called(name) for label, name in enumerate(self.split.old_classes)}
        guessed = {label: number for label, number in guessed.items() if number is not None and (labels == label).sum() < ANCHORS}
        if not guessed:
            return labels
        with _embeddings(self.folder, self.result, self.hashes) as stored:
            all_z, all_hashes, clusters = stored["image"], stored["hashes"], stored["clusters"]
        for label, number in guessed.items():
            z, hashes, lacking = all_z[clusters == number], all_hashes[clusters == number], ANCHORS - int((labels == label).sum())
            typical = dict.fromkeys(self.rows[content] for content in hashes[np.argsort(-z @ z.sum(0))] if content in self.rows)
            rows = [row for row in typical if is_free[row]][:lacking]
            labels[rows], self.anchors[rows] = label, True
            self.anchored.append(self.split.old_classes[label])
        return labels

    def as_guesses(self, clusters: Tensor, confidence: Tensor) -> Tensor:
        """An anchor gets the usual confidence of its class's other guesses, and not a label's."""
        confidence, is_guess = confidence.clone(), torch.from_numpy(self.split.labels < 0) & self.is_first & ~self.anchors
        for row in self.anchors.nonzero()[:, 0]:
            others = confidence[is_guess & (clusters == clusters[row])]
            confidence[row] = others.median() if len(others) else 0.5
        return confidence

    def staying(self, k: int | None) -> Tensor | None:
        """The clusters (N,) to stay in, -1 for added photos. None where labels have changed, or most photos are new."""
        labels, old = torch.from_numpy(self.split.labels), self.split.old_classes
        numbers = self.result["numbers"]
        seen = self.numbers >= 0
        if cluster_names(self.result)[: self.result["n_old"]] != old or k not in (None, len(numbers)):
            return None
        clusters = torch.full((len(self.names) + 1,), -1).index_put_((torch.tensor(numbers),), torch.arange(len(numbers)))
        clusters = clusters[self.numbers]
        relabelled = seen & (labels >= 0) & (~self.was_labelled | (clusters != labels))
        if relabelled.any() or seen[labels < 0].float().mean() < 0.5:
            return None
        return clusters

    def _overlaps(self, clusters: Tensor, k: int) -> np.ndarray:
        """How many photos (k, numbers) each cluster has from each earlier class."""
        seen, width = (self.numbers >= 0) & self.is_first, len(self.names)
        return torch.bincount(clusters[seen] * width + self.numbers[seen], minlength=k * width).view(k, width).numpy()

    def _continued(self, overlaps: np.ndarray, names: Sequence[str]) -> dict[int, int]:
        """The earlier class that each cluster continues: a labelled one by its name, and others by their photos."""
        by_name = {name.casefold(): number for number, name in enumerate(self.names) if name}
        old = names[: len(self.split.old_classes)]
        continued = {c: by_name[name.casefold()] for c, name in enumerate(old) if name.casefold() in by_name}
        free = overlaps.copy()
        free[list(continued)] = free[:, list(continued.values())] = 0
        for c, number in zip(*linear_sum_assignment(free, maximize=True), strict=True):
            if free[c, number] > SHARE * overlaps[:, number].sum():
                continued[int(c)] = int(number)
        return continued

    def carry_over(self, clusters: Tensor, names: Sequence[str], keep_names: bool) -> tuple[list[int], list[str], dict[str, Any]]:
        """Each cluster's number and name, and what has changed. Numbers of classes that have gone are not used again."""
        k, n_old = len(names), len(self.split.old_classes)
        overlaps = self._overlaps(clusters, k)
        continued = self._continued(overlaps, names)
        fresh = iter(range(len(self.names), len(self.names) + k))
        numbers = [continued[c] if c in continued else next(fresh) for c in range(k)]

        kept = [c for c in range(n_old, k) if c in continued and keep_names]
        others = [c for c in range(n_old, k) if c not in kept]
        wanted = [*names[:n_old], *(self.names[numbers[c]] for c in kept)]
        wanted += [f"cluster {numbers[c]}" if names[c] == f"cluster {c}" else names[c] for c in others]
        by_cluster = dict(zip([*range(n_old), *kept, *others], distinct(wanted), strict=True))
        names = [by_cluster[c] for c in range(k)]
        return numbers, names, self._changes(clusters, overlaps, numbers, names)

    def _changes(self, clusters: Tensor, overlaps: np.ndarray, numbers: list[int], names: list[str]) -> dict[str, Any]:
        large = overlaps > SHARE * overlaps.sum(0)
        is_fresh = np.array(numbers) >= len(self.names)
        mostly_from = is_fresh[:, None] & (2 * overlaps > np.bincount(clusters[self.is_first], minlength=len(names))[:, None])
        gone = [number for number, name in enumerate(self.names) if name and number not in numbers]
        moved = self.is_first & (self.numbers >= 0) & (self.numbers != torch.tensor(numbers)[clusters])
        moves = Counter(zip(self.numbers[moved].tolist(), clusters[moved].tolist(), strict=True))
        return {
            "run": str(self.folder),
            "added_photos": int((self.is_first & (self.numbers < 0)).sum()),
            "moved_photos": int(moved.sum()),
            "moves": [[self.names[number], names[c], count] for (number, c), count in moves.most_common(30)],
            "new": [names[c] for c in np.flatnonzero(is_fresh & ~mostly_from.any(1))],
            "split": [[self.names[number], names[c]] for c, number in zip(*mostly_from.nonzero(), strict=True)],
            "merged": [[self.names[number], names[overlaps[:, number].argmax()]] for number in gone if large[:, number].any()],
            "gone": [self.names[number] for number in gone if not large[:, number].any()],
            "renamed": [
                [self.names[number], name]
                for number, name in zip(numbers, names, strict=True)
                if number < len(self.names) and self.names[number] != name
            ],
        }
