"""A run's source of images: a dataset or a split file. `photos.rounds.Round` offers the same methods for a person's photos."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ssr2_vlc import upgrade
from ssr2_vlc.data import DataError
from ssr2_vlc.discovery.fitting import Answers
from ssr2_vlc.inputs import datasets
from ssr2_vlc.inputs.datasets import Sets
from ssr2_vlc.inputs.images import Images
from ssr2_vlc.inputs.run_data import RunData
from ssr2_vlc.run.report import Review
from ssr2_vlc.settings import Common

Table = list[dict[str, Any]]
Arrays = dict[str, np.ndarray]


class Benchmark:
    """A run calls these methods in their order here. validates: the method wants the test split as its validation set."""

    def __init__(self, settings: Common, validates: bool) -> None:
        self.settings = settings
        split = datasets.load(settings)
        if split.labels.min() >= 0:
            raise DataError("the split leaves no image unlabelled: give fewer --known-classes, or a smaller --labelled-share")
        self.data = RunData(settings, split, validates)

    def contents(self) -> dict[str, str]:
        """Hashes of the images, by which a stored run is recognised."""
        return self.data.contents()

    def old_contents(self, config: Mapping[str, Any]) -> dict[str, str]:
        """The hashes as an older format computed them."""
        return upgrade.contents(self.settings, self.data, config)

    def begin(self) -> Sets[Images]:
        """The images to work on."""
        return self.data.images

    def old_checkpoint(self, tensors: dict[str, Tensor], facts: Mapping[str, Any]) -> dict[str, Tensor]:
        """A checkpoint's tensors, for today's order of the images."""
        return tensors

    def carry_over(self, answers: Answers, names: list[str], vocabulary: str) -> tuple[Answers, dict[str, Any]]:
        """The answers in the light of an earlier round, and entries for results.json. vocabulary: that file's hash."""
        return answers, {}

    def predictions(self, table: Table) -> Table:
        """The rows of predictions.csv, from a row for each scored image."""
        return [table[row] for row in np.flatnonzero(self.data.splits.scored.labels < 0)]

    def arrays(self, arrays: Arrays) -> Arrays:
        """The arrays of embeddings.npz, from arrays with a row for each image."""
        return arrays

    def review(self, folder: Path) -> Review:
        """What the report needs for corrections."""
        return Review()

    def export(self, folder: Path, names: Sequence[str]) -> None:
        """Called once the run in this folder is finished."""
