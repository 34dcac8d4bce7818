"""The images that a run is given, and their hash."""

import functools
from collections.abc import Mapping, Sequence

import torch

from ssr2_vlc import system
from ssr2_vlc.data import DataError, Split
from ssr2_vlc.files import digest
from ssr2_vlc.inputs.datasets import Sets, three_sets
from ssr2_vlc.inputs.images import Images, content_hash
from ssr2_vlc.settings import Common


class Given:
    """`splits` hold the hidden labels, and `images` none.

    hashes: by path, where they are known already. listed: the files with their labels as written, if the split differs.
    """

    def __init__(
        self,
        settings: Common,
        split: Split,
        validates: bool,
        hashes: Mapping[str, str] | None = None,
        listed: Split | None = None,
    ) -> None:
        if split.labels.max() < 0:
            raise DataError("the split labels no image: give more --known-classes, or a larger --labelled-share")
        if split.labels.min() >= 0:
            raise DataError("the split leaves no image unlabelled: give fewer --known-classes, or a smaller --labelled-share")
        self.splits = three_sets(settings, split, validates)
        self.k = _given_k(settings, self.splits.pool)
        self._hashes = hashes
        self._listed = listed

    def _images(self, split: Split) -> Images:
        if self._hashes:
            hashes = [self._hashes[path] for path in split.paths]
        else:
            hashes = system.in_shares(lambda some: system.in_threads(content_hash, some, "reading images"), split.sources)
        return Images(split.sources, hashes, torch.from_numpy(split.labels))

    @functools.cached_property
    def images(self) -> Sets[Images]:
        return self.splits.map(self._images)

    def digest(self, text_files: Sequence[str]) -> str:
        """Of the images, their labels, and the content of these files."""
        pool, distinct = self.splits.pool, list({id(part): part for part in self.images}.values())
        if self._listed:
            pool, distinct = self._listed, [self._images(self._listed)]
        texts = list(map(content_hash, text_files))
        return digest([(part.hashes, part.labels.tolist()) for part in distinct], texts, pool.paths, pool.old_classes)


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
