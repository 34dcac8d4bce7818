"""Retrieval-based text aggregation at run time: each image's prompts, and the text vector that they make."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

import rta

from .encoder import TextEncoder


class Prompts:
    """Each image's prompts and the text vector that they make. `table` (N, c) indexes `texts`: a base prompt, `tags` tags and
    then the attributes, or a single joined sentence. Typo variants are numbered like image views, with 0 for no typo.
    """

    def __init__(self, encoder: TextEncoder, texts: list[str], table: Tensor, tags: int, kept: int = 0) -> None:
        used, self.table = table.unique(return_inverse=True)
        self.encoder, self.texts, self.tags = encoder, [texts[i] for i in used.tolist()], tags
        self.variant = functools.cache(self._variant) if kept else self._variant
        encoder.keep(self.variant(index, number) for number in range(kept + 1) for index in range(len(self.texts)))

    def _variant(self, index: int, number: int) -> str:
        return rta.seeded_typo(self.texts[index], number)

    def _combine(self, z: Tensor) -> Tensor:
        if z.shape[1] == 1:
            return F.normalize(z[:, 0], dim=1)
        return rta.aggregate(z[:, 0], z[:, 1 : 1 + self.tags], z[:, 1 + self.tags :])

    def __call__(self, images: Tensor, numbers: Tensor) -> Tensor:
        """Unit text vectors (n, dim) of these images (n,) under these typo variants (n,)."""
        texts = [
            self.variant(i, number)
            for row, number in zip(self.table[images].tolist(), numbers.tolist(), strict=True)
            for i in row
        ]
        return self._combine(self.encoder(texts).unflatten(0, (len(images), -1)))

    def embed(self) -> Tensor:
        """Every image's text vector (N, dim) with no typos, on the CPU."""
        z, result = self.encoder.unit(self.texts), torch.empty(len(self.table), self.encoder.tail.dim)
        for rows, out in zip(self.table.split(2048), result.split(2048), strict=True):
            out.copy_(self._combine(z[rows]))
        return result
