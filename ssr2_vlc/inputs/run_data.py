"""The images that a run is given, and their hash."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from ssr2_vlc import system
from ssr2_vlc.data import DataError, Split, wrong_size
from ssr2_vlc.files import digest
from ssr2_vlc.inputs import copies
from ssr2_vlc.inputs.datasets import three_sets
from ssr2_vlc.inputs.images import Images, content_hash
from ssr2_vlc.settings import Common

COMPARED = 100_000  # training images, up to which test images are compared with them by their thumbnails too


class RunData:
    """`splits` hold the hidden labels, and `images` none. hashes: the images' by their paths, if they are known already."""

    def __init__(self, settings: Common, split: Split, validates: bool, hashes: Mapping[str, str] | None = None) -> None:
        if split.labels.max() < 0:
            raise DataError("the split labels no image: give more --known-classes, or a larger --labelled-share")
        self.splits = three_sets(settings, split, validates)
        self.k = _given_k(settings, self.splits.pool)
        self._hashes = hashes
        self._labelled_before: set[str] = set()
        self.images = self.splits.map(self._images)
        self._as_read = list({id(part): part for part in self.images}.values())
        self.pool_hash = digest(self.images.pool.hashes, split.old_classes)  # the same for any draw of the labels
        self.is_official = _is_official(settings, split, self.splits.scored)
        self._leave_copies_out(settings)
        if settings.split or settings.dataset == "folder":
            self._count_labelled_copies()

    def _images(self, split: Split) -> Images:
        if self._hashes:
            hashes = [self._hashes[path] for path in split.paths]
        else:
            hashes = system.in_shares(lambda some: system.in_threads(content_hash, some, "reading images"), split.sources)
        return Images(split.sources, hashes, torch.from_numpy(split.labels))

    def _count_labelled_copies(self) -> None:
        pool = self.images.pool
        labels = pool.labels.tolist()
        labelled = {content for content, label in zip(pool.hashes, labels, strict=True) if label >= 0}
        if rows := [row for row, content in enumerate(pool.hashes) if labels[row] < 0 and content in labelled]:
            found = f"{len(rows):,} of the {labels.count(-1):,} unlabelled images are copies of labelled ones"
            system.warn(f"{found}, such as {self.splits.pool.paths[rows[0]]}: they flatter the score, so remove them")

    def _leave_copies_out(self, settings: Common) -> None:
        """A test image that is in the pool too would flatter the score. A benchmark's few stay, as its protocol has them."""
        which = "scored" if settings.inductive else "validation"
        test, images, pool = getattr(self.splits, which), getattr(self.images, which), self.images.pool
        if images is pool:
            return
        training = [self.splits.pool, self.splits.validation] if settings.inductive else [self.splits.pool]
        seen = {*pool.hashes, *(self.images.validation.hashes if settings.inductive else ())}
        is_copy = np.array([content in seen for content in images.hashes])
        is_benchmark = settings.dataset != "folder" and not settings.split
        if settings.dataset == "folder" and settings.inductive and len(pool.hashes) <= COMPARED:
            is_copy |= system.on_first(lambda: _are_copies(test.paths, [path for part in training for path in part.paths]))
        if not is_copy.any():
            return

        found = f"{is_copy.sum():,} of the {len(is_copy):,} test images are copies of training images"
        found += f", such as {test.paths[is_copy.argmax()]}"
        if is_benchmark:
            system.warn(f"{found}: they stay, as in the benchmark's protocol")
            return
        if is_copy.all() and settings.inductive:
            raise DataError(f"{found}: give a test split of other images")
        system.warn(f"{found}: they are left out")
        rest = test.subset(np.flatnonzero(~is_copy))
        if not settings.inductive and not (rest.labels >= 0).any():  # too few are left to validate
            self.splits, self.images = self.splits.without_validation(), self.images.without_validation()
            return
        self.splits = self.splits._replace(**{which: rest})
        self.images = self.images._replace(**{which: self._images(rest)})

    def add_earlier_labels(self, hashes: Sequence[str]) -> None:
        """Of the images that had labels in an earlier stage. They must not be scored as unlabelled."""
        self._labelled_before = set(hashes)
        unlabelled = (self.splits.scored.labels < 0).sum()
        left_out = unlabelled - len(self.scored_rows())
        if left_out and left_out == unlabelled:
            raise DataError("every unlabelled image had its label in the --init-from run: give a split with other images")
        if left_out:
            system.warn(
                f"{left_out:,} of the {unlabelled:,} unlabelled images had labels in the --init-from run, and are not scored"
            )

    def are_unseen(self, images: Images) -> np.ndarray:
        """Which of these images (N,) have no label, and have had none."""
        return (images.labels.numpy() < 0) & np.array([content not in self._labelled_before for content in images.hashes])

    def scored_rows(self) -> np.ndarray:
        if self.splits.scored.truth is None:
            return np.flatnonzero(self.splits.scored.labels < 0)
        return np.flatnonzero(self.are_unseen(self.images.scored))

    def labelled_hashes(self) -> list[str]:
        """Of the images whose labels this run or an earlier stage has seen, in training or in validation."""
        hashes = set(self._labelled_before)
        for images in (self.images.pool, self.images.validation):
            hashes.update(content for content, label in zip(images.hashes, images.labels.tolist(), strict=True) if label >= 0)
        return sorted(hashes)

    def contents(self, listed: Split | None = None) -> dict[str, str]:
        """Hashes that no path enters: of the "images" that are trained on and scored, and of those for "validation".

        listed: the files with their labels as they were given, where the pool was derived from those.
        """

        def of(split: Split, images: Images) -> str:
            hidden = [None if column is None else column.tolist() for column in (split.truth, split.groups)]
            return digest(images.hashes, split.labels.tolist(), split.old_classes, hidden)

        hashes = self.splits.map(of, self.images)
        of_listed = of(listed, self._images(listed)) if listed else hashes.pool
        return {"images": digest(hashes.pool, hashes.scored, of_listed), "validation": hashes.validation}

    def digest(self, text_files: Sequence[str], listed: Split | None = None) -> str:
        """One hash of the images or of the `listed` photos, their labels and paths, and the content of these files."""
        split, parts = (listed, [self._images(listed)]) if listed else (self.splits.pool, self._as_read)
        images = [(part.hashes, part.labels.tolist()) for part in parts]
        return digest(images, list(map(content_hash, text_files)), split.paths, split.old_classes)


def _is_official(settings: Common, pool: Split, scored: Split) -> bool:
    """False for a benchmark that has other numbers of images than it should. A split file may list any."""
    if settings.split:
        return True
    if settings.inductive and wrong_size(settings.dataset, len(scored.paths), train=False):
        return False
    return not wrong_size(settings.dataset, len(pool.paths))


def _are_copies(paths: Sequence[str], others: Sequence[str]) -> np.ndarray:
    """Which of these photos are among the others, though shrunk or compressed anew. One that cannot be read is not."""
    hashes, thumbnails, _ = copies.readable([*others, *paths])
    originals = copies.originals(torch.stack([thumbnails[path] for path in hashes]), torch.zeros(len(hashes)))
    original_of = dict(zip(hashes, originals.tolist(), strict=True))
    taken = {original_of[path] for path in others if path in hashes}
    return np.array([original_of.get(path) in taken for path in paths])


def _given_k(settings: Common, pool: Split) -> int | None:
    if settings.num_classes == "auto":
        return None
    n_old = len(pool.old_classes)
    k = int(settings.num_classes) if settings.num_classes else n_old + len(pool.new_classes)
    if not n_old <= k <= len(pool.labels):
        raise DataError(
            f"--num-classes {k} must be from the {n_old} labelled classes to the {len(pool.labels)} images; or give auto"
        )
    return k
