"""Names for new classes, by one match of candidates to classes."""

import re
from collections.abc import Sequence

import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from ssr2_vlc import rta
from ssr2_vlc.cluster import class_means
from ssr2_vlc.features.retrieval import Vocabulary

CONSIDERED = 100  # of each class's nearest candidates
WORDS = 6  # of those, that the report shows


def plain(name: str) -> str:
    """ "003_Sweet-pea" and "sweet pea" are one name."""
    return " ".join(re.sub(r"^\d+[._]|[_-]", " ", rta.clean(name)).casefold().split())


def distinct(names: Sequence[str]) -> list[str]:
    """A name that an earlier one has taken, in any letter case, gets a number."""
    taken: dict[str, str] = {}
    for stem in names:
        numbered = (stem + f" {n}" * (n > 1) for n in range(1, len(names) + 2))
        name = next(name for name in numbered if name.casefold() not in taken)
        taken[name.casefold()] = name
    return list(taken.values())


def name_classes(
    vocabulary: Vocabulary | None, clusters: Tensor, k: int, known: Sequence[str]
) -> tuple[list[str], list[list[str]]]:
    """Each class's name, and the words that suit it best. A new class gets the candidate that the best one-to-one match gives
    it, or if it is left over, its number.
    """
    names = [*known, *(f"cluster {c}" for c in range(len(known), k))]
    words: list[list[str]] = [[] for _ in range(k)]
    if vocabulary is None:
        return distinct(names), words
    means, sizes = class_means(vocabulary.queries, clusters[vocabulary.rows], k)
    new = [c for c in range(len(known), k) if sizes[c]]
    if not new:
        return distinct(names), words

    queries = F.normalize(means[new], dim=1)
    taken, candidates = set(map(plain, known)), {}
    for index in rta.nearest(queries, vocabulary.keys, CONSIDERED).unique().tolist():
        name = vocabulary.entries[index].removeprefix(rta.TAG_PREFIX)
        if plain(name) not in taken:
            taken.add(plain(name))
            candidates[name] = index
    listed = list(candidates)
    cosines = queries @ vocabulary.keys[list(candidates.values())].T
    for c, columns in zip(new, cosines.topk(min(WORDS, len(listed))).indices.tolist(), strict=True):
        words[c] = [listed[column] for column in columns]
    for row, column in zip(*linear_sum_assignment(cosines.numpy(), maximize=True), strict=True):
        names[new[row]] = listed[column]
    return distinct(names), words
