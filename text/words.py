"""A memory of single words, searched anew for every view."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

import rta
from cache import Views
from cluster import sample
from console import warn

from . import retrieval

if TYPE_CHECKING:
    from training import Job


class Words:
    """The word memory, and what searches it: h itself, or where images and words share no space, a frozen retriever.

    frozen, frozen_scored: the unit embeddings, before training, of the pool and of the scored images.
    """

    def __init__(self, job: Job, frozen: Tensor, frozen_scored: Tensor) -> None:
        settings, backend = job.settings, job.backend
        whole = retrieval.word_memory(backend)
        allowed = job.without_class_names(whole, single_words=True)
        self.removed = len(whole) - len(allowed)
        retriever = retrieval.load_retriever(backend)
        if retriever.image and retriever.name != settings.text_encoder and "text_encoder" in settings.changes():
            warn(f"--text-encoder has no effect, since {retriever.name} embeds the words itself")

        self.views: Views | None = None  # the retriever's queries; none where h searches
        self.pool_queries, scored_queries = frozen, frozen_scored
        self.validation_queries: Tensor | None = None
        if not (retriever.image and retriever.name == settings.image_encoder):
            self.views = retrieval.query_views(backend, retriever, job.pool, settings.views if settings.has_text else 0)
            self.pool_queries = self.views.embed()
            scored_queries = retrieval.query_views(backend, retriever, job.scored).embed()
            if settings.inductive:
                self.validation_queries = retrieval.query_views(backend, retriever, job.validation).embed()

        self.memory = retriever.shortlist(allowed, self.pool_queries, settings.num_words)
        self.keys = retriever.keys(self.memory)
        self.vocabulary = retrieval.vocabulary(backend, retriever, scored_queries, self.memory)

    def queries(self, batches: list[Tensor]) -> Iterable[Tensor | None]:
        """The retriever's queries for each batch of rows, or None where h searches."""
        return self.views.stream(batches) if self.views else itertools.repeat(None, len(batches))

    @torch.no_grad()
    def prototypes(self, model: Any, h: Tensor, queries: Tensor | None, k: int) -> Tensor:
        """The text prototypes t (N, d) of embeddings h (N, d), on the CPU. `queries` are read only where h does not search."""
        queries = queries if self.views and queries is not None else F.normalize(h, dim=1)
        found = rta.nearest(queries, self.keys, k)
        blocks = zip(h.split(4096), found.split(4096), strict=True)
        return torch.cat([model.text(part.to(self.keys.device), self.keys[index])[0].cpu() for part, index in blocks])

    @torch.no_grad()
    def examples(self, model: Any, scored: Views, k: int) -> list[dict[str, Any]]:
        """A few images' words, and the attention that each gets."""
        rows = sample(len(scored), 8)
        (tokens,) = scored.stream([torch.stack([rows, torch.zeros_like(rows)], 1)])
        h = model(tokens)[0]
        queries = self.vocabulary.queries[rows] if self.views else F.normalize(h, dim=1)
        found = rta.nearest(queries, self.keys, k)
        attention = model.text(h, self.keys[found])[1]
        return [
            {"row": row, "words": [self.memory[i] for i in index], "attention": weights}
            for row, index, weights in zip(rows.tolist(), found.tolist(), attention.tolist(), strict=True)
        ]
