"""Retrieval-based text aggregation at run time: each image's prompts, and the text vector that they make."""

import functools
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future

import torch
import torch.nn.functional as F
from torch import Tensor

import hardware
import rta
from cache import AHEAD

from .card import Plan
from .encoder import TextEncoder


class Prompts:
    """Each image's prompts and the text vector that they make. `table` (N, c) indexes `texts`: a base prompt, `tags` tags and
    then the attributes, or a single joined sentence. Typo variants are numbered like image views, with 0 for no typo.
    """

    def __init__(self, encoder: TextEncoder, texts: list[str], table: Tensor, tags: int, kept: int = 0) -> None:
        used, self.table = table.unique(return_inverse=True)
        self.encoder, self.texts, self.tags = encoder, [texts[i] for i in used.tolist()], tags
        self.variant = functools.cache(self._variant) if kept else self._variant
        self.thread = hardware.thread_ahead(encoder.device)
        self.expected: deque[tuple[Tensor, Tensor]] = deque()
        self.planned: deque[tuple[tuple[Tensor, Tensor], Future[Plan]]] = deque()
        encoder.keep(self.variant(index, number) for number in range(kept + 1) for index in range(len(self.texts)))

    def _variant(self, index: int, number: int) -> str:
        return rta.seeded_typo(self.texts[index], number)

    def _combine(self, z: Tensor) -> Tensor:
        if z.shape[1] == 1:
            return F.normalize(z[:, 0], dim=1)
        return rta.aggregate(z[:, 0], z[:, 1 : 1 + self.tags], z[:, 1 + self.tags :])

    def variants(self, images: Tensor, numbers: Tensor) -> list[str]:
        """All prompts of these images (n,), with these typo variants (n,)."""
        rows = zip(self.table[images].tolist(), numbers.tolist(), strict=True)
        return [self.variant(index, number) for row, number in rows for index in row]

    def expect(self, calls: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Announce the arguments of the coming calls, so that a thread can make their typos and tokens ahead of a card."""
        self.expected = deque(calls)
        self.planned.clear()
        self._plan_ahead()

    def _plan_ahead(self) -> None:
        card = self.encoder.card
        while card and self.expected and len(self.planned) < AHEAD:
            call = self.expected.popleft()
            self.planned.append((call, self.thread.submit(lambda call: card.plan(self.variants(*call)), call)))

    def _embed(self, images: Tensor, numbers: Tensor) -> Tensor:
        if self.encoder.card and self.planned and all(map(torch.equal, self.planned[0][0], (images, numbers))):
            _, plan = self.planned.popleft()
            self._plan_ahead()
            return self.encoder.card.embed(plan.result())
        return self.encoder(self.variants(images, numbers))

    def __call__(self, images: Tensor, numbers: Tensor) -> Tensor:
        """Unit text vectors (n, dim) of these images (n,) under these typo variants (n,)."""
        return self._combine(self._embed(images, numbers).unflatten(0, (len(images), -1)))

    def embed(self) -> Tensor:
        """Every image's text vector (N, dim) with no typos, on the CPU."""
        device = self.encoder.device
        z = hardware.put(self.encoder.unit(self.texts), device)
        result = torch.empty(len(self.table), self.encoder.tail.dim)
        for rows, out in zip(self.table.split(2048), result.split(2048), strict=True):
            out.copy_(self._combine(z[hardware.put(rows, device)]))
        return result
