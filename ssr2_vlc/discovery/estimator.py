"""`Discovery`: fitting.py's clustering as a scikit-learn estimator."""

import itertools
import re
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


def _as_numpy(x: Any) -> Any:
    if isinstance(x, Tensor):
        return (x.float() if x.is_floating_point() else x).numpy(force=True)
    return x


NO_LABEL = {"", "-1", "-1.0", "none", "nan", "na", "n/a", "#n/a", "<na>", "null", "nat", "-", "?"}  # in any letter case
FILLERS = (2**8 - 1, 2**16 - 1, 2**32 - 1, 2**64 - 1)  # -1, cast to an unsigned type


def _as_text(label: object) -> str:
    return label.decode() if isinstance(label, bytes) else str(label)


def _check_fillers(labels: np.ndarray) -> None:
    """Programs write -100, -999 or -2 for no label, and a cast may have turned such a number into text."""
    texts = {_as_text(label).strip() for label in set(labels.tolist())}
    present = {int(text.split(".")[0]) for text in texts if re.fullmatch(r"-?\d+(\.0*)?", text)}
    for number in sorted(present - {-1}):
        if number < 0 or (number in FILLERS and not present & {number - 1, -1}):
            cure = "write -1 there, in a signed type, and number the classes from 0"
            raise ValueError(f"y holds {number}, which seems to mean no label: {cure}")


def _read_labels(y: ArrayLike | Tensor) -> tuple[np.ndarray, Tensor]:
    """The known classes, which are whole numbers or names, and each row's place among them or -1."""
    if np.ma.isMaskedArray(y):
        y = np.ma.asarray(y, dtype=object).filled(-1)
    given = column_or_1d(np.asarray(_as_numpy(y), dtype=object), warn=True)
    _check_fillers(given)
    is_known = np.array([_as_text(label).strip().casefold() not in NO_LABEL for label in given], dtype=bool)
    values = given[is_known]
    if any(isinstance(label, str | bytes) for label in values):
        values = np.array(list(map(_as_text, values)))
    elif all(isinstance(label, Real | np.bool_) and label % 1 == 0 for label in values):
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
    confidence_ (N,): in a known class, the chance that labels_ is right. In a new class it only ranks the rows.
        A given label has 1, unless it fits its class badly.
    labels_predicted_: the share of the labels that the others predict, or None if they are too few to say.
    outliers_ (N,): true where a row seems to belong to no class.
    second_ (N,): the next likeliest class; -1 or "" if there is none.
    duplicate_of_ (N,): the representative of this row's burst of near-duplicates, or -1.
    block_weights_: each block's share.
    """

    def __init__(self, n_classes: int | None = None, random_state: Any = 0, blocks: Sequence[int] | None = None) -> None:
        self.n_classes = n_classes
        self.random_state = random_state
        self.blocks = blocks

    def _rows(self, X: ArrayLike | Tensor, reset: bool) -> Tensor:
        if np.ma.is_masked(X):
            raise ValueError("X has masked values: fill them in, or leave their rows out")
        x = validate_data(self, _as_numpy(X), reset=reset, dtype=np.float32)
        if reset:  # a constant column says nothing, and would yet shrink every angle
            self._varies = (x != x[0]).any(0) | (x == x[0]).all()
        return torch.from_numpy(np.ascontiguousarray(x[:, self._varies]))

    def _widths(self) -> list[int]:
        """The blocks' widths, without their constant columns."""
        blocks = [self.n_features_in_] if self.blocks is None else list(self.blocks)
        if not all(isinstance(width, int | np.integer) and width > 0 for width in blocks) or sum(blocks) != self.n_features_in_:
            raise ValueError(f"blocks must be whole numbers that add up to the {self.n_features_in_} columns of X")
        return [int(part.sum()) for part in np.split(self._varies, np.cumsum(blocks)[:-1])]

    def _check(self, x: Tensor, labels: Tensor) -> None:
        if len(labels) != len(x):
            raise ValueError(f"y has {len(labels)} labels for {len(x)} rows of X: give one a row, and -1 where there is none")
        if len(x) < 2:
            raise ValueError("X has 1 sample: give two or more")
        least, most = max(1, int(labels.max()) + 1), int(labels.max() + 1 + (labels < 0).sum())
        if self.n_classes is not None and not (isinstance(self.n_classes, Integral) and least <= int(self.n_classes) <= most):
            raise ValueError(f"n_classes must be None or a whole number from {least} to {most}, not {self.n_classes}")

    def fit(self, X: ArrayLike | Tensor, y: ArrayLike | Tensor | None = None) -> Self:
        """X: embeddings (N, d). y: integer ids or names (N,), with -1, None, NaN or "" where unlabelled."""
        x = self._rows(X, reset=True)
        known, labels = _read_labels([-1] * len(x) if y is None else y)
        self._check(x, labels)
        seed = self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31)
        k = None if self.n_classes is None else int(self.n_classes)
        widths = self._widths()
        self.model_, answers, count, weights, self.labels_predicted_ = fit(x, labels, k, int(seed), list(filter(None, widths)))

        self.block_weights_ = [weights.pop(0) if width else 0.0 for width in widths]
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
        """As `confidence_` (n,), for further rows of the fitted classes."""
        return self._sort(X).confidence.numpy()

    def predict_outliers(self, X: ArrayLike | Tensor) -> np.ndarray:
        """True (n,) where a further row seems to belong to none of the fitted classes. Give all rows in one call."""
        return self._sort(X).outliers.numpy()
