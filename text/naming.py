"""Names for new classes from a vision-language model, with one match of names to classes."""

import re
from collections.abc import Sequence

import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

import rta

from .retriever import Retriever

Named = tuple[list[str], list[list[str]]]  # each class's name, and other words that suit it
WORDS = 6


def _plain(name: str) -> str:
    """ "003_Sweet-pea" and "sweet pea" are one name."""
    return " ".join(re.sub(r"^\d+[._]|[_-]", " ", rta.clean(name)).casefold().split())


def unnamed(known: Sequence[str], k: int) -> Named:
    return distinct([*known, *(f"cluster {c}" for c in range(len(known), k))]), [[] for _ in range(k)]


def distinct(names: Sequence[str]) -> list[str]:
    """A name that an earlier one has taken, in any letter case, gets a number."""
    taken: dict[str, str] = {}
    for stem in names:
        numbered = (stem + f" {n}" * (n > 1) for n in range(1, len(names) + 2))
        name = next(name for name in numbered if name.casefold() not in taken)
        taken[name.casefold()] = name
    return list(taken.values())


def match_names(retriever: Retriever, queries: Tensor, candidates: Sequence[str], known: Sequence[str]) -> Named:
    """The known classes' names, and for each new class the candidate that the best one-to-one match gives it.

    queries: each new class's mean unit embedding (n, d), zero if it is empty. Classes that are left over get a number.
    """
    names, words = unnamed(known, len(known) + len(queries))
    taken = set(map(_plain, known))
    by_prompt: dict[str, str] = {}
    for candidate in (entry.removeprefix(rta.TAG_PREFIX) for entry in candidates):
        if _plain(candidate) not in taken:
            by_prompt.setdefault(f"{rta.TAG_PREFIX}{_plain(candidate)}.", candidate)
    if not by_prompt:
        return names, words

    filled = queries.any(1).nonzero()[:, 0]
    queries = F.normalize(queries[filled], dim=1)
    prompts = retriever.shortlist(list(by_prompt), queries, 2, most=min(2880, 960 + 32 * len(queries)))
    cosines = queries @ retriever.keys(prompts).cpu().T
    best = cosines.topk(min(WORDS, len(prompts))).indices
    for c, columns in zip((len(known) + filled).tolist(), best.tolist(), strict=True):
        words[c] = [by_prompt[prompts[column]] for column in columns]
    for row, column in zip(*linear_sum_assignment(cosines.numpy(), maximize=True), strict=True):
        names[len(known) + filled[row]] = by_prompt[prompts[column]]
    return distinct(names), words
