"""A method's result. endings.py makes the usual ones."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ssr2_vlc.discovery.fitting import Answers
from ssr2_vlc.features.retrieval import Vocabulary
from ssr2_vlc.features.views import Modal
from ssr2_vlc.inputs.datasets import Sets
from ssr2_vlc.run.predictor import Predictor


class Outcome(NamedTuple):
    k: int
    answers: Answers  # for the scored images
    embeddings: Sets[Modal]  # unit rows
    frozen: Sets[Modal]  # the same before training
    vocabulary: Vocabulary | None
    predictor: Predictor | None = None
    is_discovered: bool = False  # by discover.py's clustering, which also knows outliers, second classes and bursts
    summary: Mapping[str, Any] = {}  # for results.json
    untrained: Mapping[str, Tensor] = {}  # clusters found without training, by the keys of their scores in results.json
    cluster_at: Callable[[int], Tensor] | None = None  # the final clustering at any K, if the summary has a "k_estimate"
