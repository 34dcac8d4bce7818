"""`Discovery`: these steps as a scikit-learn estimator."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClusterMixin
from sklearn.utils.validation import check_is_fitted, check_random_state, column_or_1d, validate_data
from torch import Tensor

from . import Answers, fit


def _untensored(x: Any) -> Any:
    if isinstance(x, Tensor):
        return (x.float() if x.is_floating_point() else x).numpy(force=True)
    return x


class Discovery(ClusterMixin, BaseEstimator):
    """Sort partly labelled embeddings into the known classes and into new ones.

    n_classes: how many there are, known ones included; None estimates it.
    blocks: where X joins several encoders' embeddings, their widths. Each is then weighed on held-out labels.

    After `fit`:
    labels_ (N,): a known class keeps its id from y, and new classes get further ids. An outlier gets its nearest class.
    classes_: all those ids. n_classes_ counts them, and n_classes_range_ is the plausible range.
    confidence_ (N,): the chance that labels_ is right.
    outliers_ (N,): true where a row seems to belong to no class.
    second_ (N,): the next likeliest class, or -1.
    duplicate_of_ (N,): the row that stands for this row's burst of near-duplicates, or -1.
    block_weights_: each block's share.
    """

    def __init__(self, n_classes: int | None = None, random_state: Any = 0, blocks: Sequence[int] | None = None) -> None:
        self.n_classes = n_classes
        self.random_state = random_state
        self.blocks = blocks

    def _rows(self, X: ArrayLike | Tensor, reset: bool) -> Tensor:
        return torch.from_numpy(
            validate_data(self, _untensored(X), reset=reset, dtype=np.float32, order="C", force_writeable=True)
        )

    def _check(self, x: Tensor, ids: np.ndarray) -> None:
        if len(ids) != len(x):
            raise ValueError(f"y has {len(ids)} labels for {len(x)} rows of X: give one a row, and -1 where there is none")
        if ids.dtype.kind not in "iuf" or not np.isfinite(ids).all() or (ids % 1).any():
            raise ValueError("y must hold whole numbers: give each class an id, and -1 where there is none")
        n_old, n_loose = len(np.unique(ids[ids != -1])), int((ids == -1).sum())
        if n_old == 0 or len(x) < 2:
            raise ValueError(f"{len(x) - n_loose} of {len(x)} samples have a label: give two or more, and at least one label")
        if self.n_classes is not None and not (isinstance(self.n_classes, Integral) and 0 <= self.n_classes - n_old <= n_loose):
            raise ValueError(f"n_classes must be None or a whole number from {n_old} to {n_old + n_loose}, not {self.n_classes}")
        if self.blocks is not None and sum(self.blocks) != x.shape[1]:
            raise ValueError(f"blocks must add up to the {x.shape[1]} columns of X, not to {sum(self.blocks)}")

    def fit(self, X: ArrayLike | Tensor, y: ArrayLike | Tensor) -> Self:
        """X: embeddings (N, d). y: integer ids (N,), -1 where unlabelled."""
        x, ids = self._rows(X, reset=True), column_or_1d(_untensored(y))
        self._check(x, ids)
        ids = ids.astype(np.int64)
        known = np.unique(ids[ids != -1])
        labels = torch.from_numpy(np.where(ids == -1, -1, np.searchsorted(known, ids)))
        seed = self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31)
        k = None if self.n_classes is None else int(self.n_classes)
        self.model_, answers, count, self.block_weights_ = fit(x, labels, k, int(seed), tuple(self.blocks or ()))

        self.n_classes_ = count.k
        self.n_classes_range_ = count.low, count.high
        self.classes_ = np.concatenate([known, max(known[-1], -1) + 1 + np.arange(count.k - len(known))])
        self.labels_ = self.classes_[answers.clusters.numpy()]
        self.second_ = np.append(self.classes_, -1)[answers.second.numpy()]
        self.confidence_ = answers.confidence.numpy()
        self.outliers_ = answers.outliers.numpy()
        self.duplicate_of_ = answers.duplicate_of.numpy()
        return self

    def fit_predict(self, X: ArrayLike | Tensor, y: ArrayLike | Tensor) -> np.ndarray:
        return self.fit(X, y).labels_

    def _sort(self, X: ArrayLike | Tensor) -> Answers:
        check_is_fitted(self)
        return self.model_.sort(self._rows(X, reset=False))

    def predict(self, X: ArrayLike | Tensor) -> np.ndarray:
        """The class (n,) of each further row."""
        clusters = self._sort(X).clusters
        return self.classes_[clusters.numpy()]

    def predict_confidence(self, X: ArrayLike | Tensor) -> np.ndarray:
        """The chance (n,) that `predict` is right, for a row of one of the fitted classes."""
        return self._sort(X).confidence.numpy()

    def predict_outliers(self, X: ArrayLike | Tensor) -> np.ndarray:
        """True (n,) where a further row seems to belong to none of the fitted classes. Give all rows in one call."""
        return self._sort(X).outliers.numpy()
