"""`Discovery`: these steps as a scikit-learn estimator."""

import itertools
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClusterMixin
from sklearn.utils.validation import check_is_fitted, check_random_state, column_or_1d, validate_data
from torch import Tensor

from ssr2_vlc.discovery.fitting import Answers, fit


def _untensored(x: Any) -> Any:
    if isinstance(x, Tensor):
        return (x.float() if x.is_floating_point() else x).numpy(force=True)
    return x


def _is_missing(label: object) -> bool:
    return label is None or str(label) in ("", "-1", "-1.0", "nan", "NA", "<NA>")


def _check_fillers(ids: np.ndarray) -> None:
    """PyTorch writes -100 for no label, and -1 cast to an unsigned type is that type's largest number."""
    present = set(ids.tolist())
    for filler in (-100, 2**8 - 1, 2**16 - 1, 2**32 - 1, 2**64 - 1):
        if filler in present and filler - 1 not in present and (filler < 0 or -1 not in present):
            raise ValueError(f"y holds {filler}, which seems to mean no label: write -1 there, in a signed type")


def _read_labels(y: ArrayLike | Tensor) -> tuple[np.ndarray, Tensor]:
    """The known classes, which are whole numbers or names, and each row's place among them or -1."""
    given = column_or_1d(np.asarray(_untensored(y), dtype=object), warn=True)
    is_known = np.array([not _is_missing(label) for label in given], dtype=bool)
    values = given[is_known]
    if any(isinstance(label, str) for label in values):
        values = values.astype(str)
    elif all(isinstance(label, Real | np.bool_) and label % 1 == 0 for label in values):
        _check_fillers(given)
        values = values.astype(np.int64)
    else:
        raise ValueError("Unknown label type: y must hold whole numbers or names, and -1 where there is no label")
    labels = np.full(len(given), -1)
    known, labels[is_known] = np.unique(values, return_inverse=True)
    return known, torch.from_numpy(labels)


def _with_new_classes(known: np.ndarray, k: int) -> np.ndarray:
    if known.dtype.kind == "i":
        return np.concatenate([known, known.max(initial=-1) + 1 + np.arange(k - len(known))])
    free = (name for number in itertools.count(len(known)) if (name := f"cluster {number}") not in known)
    return np.array([*known, *itertools.islice(free, k - len(known))])


class Discovery(ClusterMixin, BaseEstimator):
    """Sort partly labelled embeddings into the known classes and into new ones.

    n_classes: how many there are, known ones included; None estimates it.
    blocks: where X joins several encoders' embeddings, their widths. Each is then weighed on held-out labels.

    After `fit`:
    labels_ (N,): a known class keeps its id or name from y, and new classes get further ids, or names like "cluster 7".
        An outlier gets its nearest class.
    classes_: all of those. n_classes_ counts them, and n_classes_range_ is the plausible range.
    confidence_ (N,): the chance that labels_ is right.
    outliers_ (N,): true where a row seems to belong to no class.
    second_ (N,): the next likeliest class; -1 or "" if there is none.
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

    def _check(self, x: Tensor, labels: Tensor) -> None:
        if len(labels) != len(x):
            raise ValueError(f"y has {len(labels)} labels for {len(x)} rows of X: give one a row, and -1 where there is none")
        if len(x) < 2:
            raise ValueError("X has 1 sample: give two or more")
        least, most = max(1, int(labels.max()) + 1), int(labels.max() + 1 + (labels < 0).sum())
        if self.n_classes is not None and not (isinstance(self.n_classes, Integral) and least <= int(self.n_classes) <= most):
            raise ValueError(f"n_classes must be None or a whole number from {least} to {most}, not {self.n_classes}")
        if self.blocks is not None and sum(self.blocks) != x.shape[1]:
            raise ValueError(f"blocks must add up to the {x.shape[1]} columns of X, not to {sum(self.blocks)}")

    def fit(self, X: ArrayLike | Tensor, y: ArrayLike | Tensor | None = None) -> Self:
        """X: embeddings (N, d). y: integer ids or names (N,), with -1, None, NaN or "" where unlabelled."""
        x = self._rows(X, reset=True)
        known, labels = _read_labels([-1] * len(x) if y is None else y)
        self._check(x, labels)
        seed = self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31)
        k = None if self.n_classes is None else int(self.n_classes)
        self.model_, answers, count, self.block_weights_ = fit(x, labels, k, int(seed), tuple(self.blocks or ()))

        self.n_classes_ = count.k
        self.n_classes_range_ = count.low, count.high
        self.classes_ = _with_new_classes(known, count.k)
        self.labels_ = self.classes_[answers.clusters.numpy()]
        self.second_ = np.append(self.classes_, -1 if known.dtype.kind == "i" else "")[answers.second.numpy()]
        self.confidence_ = answers.confidence.numpy()
        self.outliers_ = answers.outliers.numpy()
        self.duplicate_of_ = answers.duplicate_of.numpy()
        return self

    def fit_predict(self, X: ArrayLike | Tensor, y: ArrayLike | Tensor | None = None) -> np.ndarray:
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
