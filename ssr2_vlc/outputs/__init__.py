"""The end of a run: the only scoring against hidden labels, names for the clusters, and the files that the user gets."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from ssr2_vlc.datasets import Sets
from ssr2_vlc.features.retrieval import Vocabulary

if TYPE_CHECKING:
    from ssr2_vlc.discovery import Answers


class Outcome(NamedTuple):
    """A method's result. Tensors have a row for each scored image, unless they say otherwise."""

    k: int
    clusters: Tensor
    confidence: Tensor
    embeddings: Sets[dict[str, Tensor]]  # unit rows of each set, by modality
    frozen: dict[str, Tensor]  # the scored images' before training
    untrained: dict[str, Tensor]  # clusters found without training, by the keys under which results.json has their scores
    vocabulary: Vocabulary | None
    summary: dict[str, Any]  # for results.json
    answers: Answers | None = None  # of discovery: the same clusters and confidences, with outliers, seconds and bursts
    cluster_at: Callable[[int], Tensor] | None = None  # the final clustering at any K
