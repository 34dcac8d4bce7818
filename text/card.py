"""Embedding prompts on a card, in a few calls of a few fixed shapes, from a plan that the host can make ahead."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import hardware
from encoders import Tower

WIDTHS = (16, 32)  # tokens that a prompt is padded to; a longer one gets the tower's full length
ROWS = (64, 256, 1024)  # prompts that a call of the trunk is padded to


class Bucket(NamedTuple):
    """The prompts of one width: the kept ones, and then the fresh ones."""

    width: int
    kept_rows: Tensor
    fresh_ids: list[Tensor]  # (rows, width) for each call of the trunk, with -1 for padding
    lengths: Tensor


class Plan(NamedTuple):
    buckets: list[Bucket]
    order: Tensor  # of each text among the buckets' prompts


class CardEncoder:
    """Kept prompts' trunk tokens stay on the card, in one bank (prompts, width, d) for each width."""

    def __init__(self, tower: Tower, dtype: torch.dtype) -> None:
        assert tower.tokenize
        self.tower = tower
        self.tokenize = tower.tokenize
        self.dtype = dtype
        self.device = tower.tail.projection.device
        longest = len(self.tokenize(["a " * 1000])[0])
        self.widths = [*(width for width in WIDTHS if width < longest), longest]
        self.banks: dict[int, Tensor] = {}
        self.kept: dict[str, tuple[int, int]] = {}  # each text's length, and its row in the bank of its width

    def _width(self, length: int) -> int:
        return next(width for width in self.widths if width >= length)

    def _by_width(self, texts: list[str]) -> dict[int, dict[str, list[int]]]:
        ids_by_width: dict[int, dict[str, list[int]]] = defaultdict(dict)
        for text, ids in zip(texts, self.tokenize(texts) if texts else [], strict=True):
            ids_by_width[self._width(len(ids))][text] = ids
        return ids_by_width

    def _calls(self, prompts: list[list[int]], width: int) -> list[Tensor]:
        calls = []
        for start in range(0, len(prompts), ROWS[-1]):
            part = prompts[start : start + ROWS[-1]]
            ids = np.full((next(rows for rows in ROWS if rows >= len(part)), width), -1)
            ids[:, 0] = 0  # so that a row of padding has something to attend to
            for row, prompt in zip(ids, part, strict=False):
                row[: len(prompt)] = prompt
            calls.append(hardware.staged(ids, self.device))
        return calls

    def _tokens(self, ids: Tensor) -> Tensor:
        ids = hardware.put(ids, self.device)
        mask = None if self.tower.padded else ids >= 0
        return self.tower.trunk(ids.clamp(min=0), mask).to(self.dtype)

    def keep(self, texts: Iterable[str], room: int) -> None:
        """Prompts that do not fit into `room` bytes go through the trunk at each use."""
        room -= sum(bank.nbytes for bank in self.banks.values())
        for width, prompts in sorted(self._by_width([text for text in dict.fromkeys(texts) if text not in self.kept]).items()):
            parts = [self.banks[width]] if width in self.banks else []
            first_row, names = sum(map(len, parts)), list(prompts)
            for call, ids in enumerate(self._calls(list(prompts.values()), width)):
                if room <= 0:
                    break
                some = names[call * ROWS[-1] : (call + 1) * ROWS[-1]]
                parts.append(self._tokens(ids)[: len(some)])
                room -= parts[-1].nbytes
                self.kept |= {text: (len(prompts[text]), row) for row, text in enumerate(some, first_row + call * ROWS[-1])}
            if parts:
                self.banks[width] = torch.cat(parts)

    def plan(self, texts: Sequence[str]) -> Plan:
        """All of the host's work. It touches no card, so another thread can do it."""
        distinct = dict.fromkeys(texts)
        fresh = self._by_width([text for text in distinct if text not in self.kept])
        kept = defaultdict(list)
        for text in distinct:
            if text in self.kept:
                kept[self._width(self.kept[text][0])].append(text)

        buckets, position = [], dict[str, int]()
        for width in self.widths:
            if not (kept[width] or fresh[width]):
                continue
            rows = np.array([self.kept[text][1] for text in kept[width]], dtype=np.int64)
            lengths = [self.kept[text][0] for text in kept[width]] + [len(ids) for ids in fresh[width].values()]
            calls = self._calls(list(fresh[width].values()), width)
            buckets.append(Bucket(width, hardware.staged(rows, self.device), calls, hardware.staged(lengths, self.device)))
            position.update({text: i for i, text in enumerate([*kept[width], *fresh[width]], len(position))})
        return Plan(buckets, hardware.staged([position[text] for text in texts], self.device))

    def embed(self, plan: Plan) -> Tensor:
        """Embeddings (texts, dim), not normalised."""
        embedded = []
        for width, kept_rows, fresh_ids, lengths in plan.buckets:
            parts = [self.banks[width].index_select(0, hardware.put(kept_rows, self.device))] if len(kept_rows) else []
            tokens = torch.cat([*parts, *map(self._tokens, fresh_ids)])[: len(lengths)]
            embedded.append(self.tower.tail(tokens, hardware.put(lengths, self.device)))
        return torch.cat(embedded).index_select(0, hardware.put(plan.order, self.device))
