"""Finding the entries of a large lexicon that are worth embedding, when each costs a sixth of a second.

Entries are embedded exactly, a round at a time. Each gets a relevance: how near it comes to being among some image's k best
so far. A kernel regression then guesses the relevance of all the others, and the next round takes the most promising. The
kernel costs next to nothing: it compares the entries' bags of token embeddings, and their places in the lexicon.

The result depends on the queries and the lexicon alone, never on what the cache already holds.
"""

import itertools
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssr2_vlc.cluster import sample
from ssr2_vlc.encoders.tower import Tower
from ssr2_vlc.system import progress

ROUND = 192  # entries
MOST = 3840  # entries on a shortlist, unless fewer are asked for
WHOLE = 1000  # a lexicon this short is embedded whole
CANDIDATES = 100_000  # of a longer lexicon, a random sample of this size is searched
QUERIES = 5000  # and likewise of the images


def bags_of_tokens(entries: Sequence[str], tower: Tower) -> Tensor:
    """Unit rows (m, d): the centred sum of each entry's token embeddings, with rare tokens weighing most."""
    assert tower.tokenize
    table = next(layer for layer in tower.trunk.modules() if isinstance(layer, nn.Embedding)).weight
    tokens = tower.tokenize(list(entries))
    ids = torch.tensor(list(itertools.chain.from_iterable(tokens)))
    starts = torch.tensor([0, *itertools.accumulate(map(len, tokens[:-1]))])
    counts = torch.bincount(ids, minlength=len(table))
    rarity = (len(entries) / counts.clamp(min=1)).log().clamp(min=0)  # 0 for padding
    bags = F.embedding_bag(ids, table, starts, mode="sum", per_sample_weights=rarity[ids])
    return F.normalize(bags - bags.mean(0), dim=1)


def _kernel(bags: Tensor, rows: Tensor) -> Tensor:
    """The likeness (m, len(rows)) of every entry to these. Lexicons tend to list a subject's entries together."""
    by_words = (bags @ bags[rows].T).sub_(1).mul_(3).exp_()
    distance = (torch.arange(len(bags), dtype=torch.float32)[:, None] - rows).abs_()
    by_place = distance.clamp_(max=400).div_(-20).exp_()  # clamped, since tiny floats are slow
    return by_words.add_(by_place, alpha=0.2)


def _relevance(cosines: Tensor, k: int) -> Tensor:
    """From 0 to 1 (n,), and over ½ for an entry that is among some query's k best. cosines: (n entries, queries)."""
    kth_best = cosines.topk(min(k, len(cosines)), dim=0).values[-1]
    margin = (cosines - kth_best).max(1).values
    return torch.sigmoid(margin / (0.4 * cosines.std()).clamp(min=1e-6))


def search(
    entries: list[str], queries: Tensor, k: int, embed: Callable[[list[str]], Tensor], tower: Tower, most: int = MOST
) -> list[str]:
    """Up to `most` entries, in their own order, that hold nearly all of each query's k nearest.

    queries: unit rows (N, d). embed: entries -> their unit embeddings. tower: the text tower, for its token embeddings.
    The search ends early once four rounds together have supplied under one in 200 of the nearest entries.
    """
    entries = [entries[i] for i in sample(len(entries), CANDIDATES).tolist()]
    queries = queries[sample(len(queries), QUERIES)]
    bags = bags_of_tokens(entries, tower)
    most = min(most, len(entries))
    chosen = torch.zeros(0, dtype=torch.long)
    cosines = torch.zeros(0, len(queries))
    likeness = torch.empty(most, len(entries))  # of each chosen entry to every entry
    new = sample(len(entries), min(ROUND, most))
    for _ in progress(range(0, most, ROUND), "shortlisting the lexicon"):
        likeness[len(chosen) : len(chosen) + len(new)] = _kernel(bags, new).T
        chosen = torch.cat([chosen, new])
        cosines = torch.cat([cosines, embed([entries[i] for i in new.tolist()]) @ queries.T])
        nearest = cosines.topk(min(k, len(chosen)), dim=0).indices
        if len(chosen) == most or (nearest >= len(chosen) - 4 * ROUND).float().mean() < 1 / 200:
            break

        relevance = _relevance(cosines, k)
        known = likeness[: len(chosen)]
        factor = torch.linalg.cholesky(known[:, chosen] + 0.5 * torch.eye(len(chosen)))
        promise = torch.cholesky_solve((relevance - relevance.mean())[:, None], factor)[:, 0] @ known
        promise[chosen] = -torch.inf
        new = promise.topk(min(ROUND, most - len(chosen))).indices
    return [entries[i] for i in chosen.sort().values.tolist()]
