"""Embedding prompts quickly."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import hardware
from cache import Store, digest
from console import progress
from encoders import Tower, fingerprint

from .card import CardEncoder

KEPT_BYTES = 2**31  # of trunk tokens in memory; prompts past this go through the trunk at each use


def sixteen_bits(precision: str) -> torch.dtype:
    """How trunk tokens are kept. Where the tail computes in float32, float16 loses less."""
    return torch.bfloat16 if precision == "bf16" else torch.float16


class TextEncoder:
    """Embeds each distinct prompt once, at its own length, reusing the trunk's tokens for prompts that it was told to keep.

    A padded tower is `slow` on a CPU. Given a `cache_dir`, its kept tokens go to disk too. On a card, `card` does the work.
    """

    def __init__(self, tower: Tower, precision: str, cache_dir: Path | None = None) -> None:
        assert tower.tokenize
        self.trunk = tower.trunk
        self.tail = tower.tail
        self.tokenize = tower.tokenize
        self.padded = tower.padded
        self.dtype = sixteen_bits(precision)
        self.device = tower.tail.projection.device
        self.slow = tower.padded and self.device.type == "cpu"
        self.widened = self.slow and precision == "fp32"  # converting so many tokens at every step would take a tenth of it
        self.kept: dict[str, Tensor] = {}
        self.store = Store(cache_dir, "prompts", fingerprint(tower.trunk)) if cache_dir and self.slow else None
        can_be_padded = tower.padded or tower.tail.block is not None  # a model that stays whole takes no mask
        self.card = CardEncoder(tower, self.dtype) if self.device.type != "cpu" and can_be_padded else None

    def _to_device(self, values: object) -> Tensor:
        return hardware.put(torch.as_tensor(values), self.device)

    def _tokens(self, texts: list[str], steady: bool) -> dict[str, Tensor]:
        """Trunk tokens (T, d). `steady` fixes each batch's shape, so that a prompt's rounding does not depend on the others."""
        by_length = defaultdict(list)
        for text, ids in zip(texts, self.tokenize(texts) if texts else [], strict=True):
            by_length[len(ids)].append((text, ids))
        batch_tokens = 1024 if self.padded or not steady else 256

        tokens: dict[str, Tensor] = {}
        for length, group in by_length.items():
            rows = max(1, batch_tokens // length)
            for start in range(0, len(group), rows):
                names, batch = zip(*group[start : start + rows], strict=True)
                if steady:
                    batch += batch[:1] * (rows - len(batch))
                output = self.trunk(self._to_device(batch))[: len(names)]
                tokens.update(zip(names, output.to(self.dtype, copy=True), strict=True))
        return tokens

    def _hold(self, tokens: Tensor) -> Tensor:
        return tokens.float() if self.widened else tokens

    def _read_kept(self, store: Store, texts: list[str]) -> None:
        example = self.trunk(self._to_device(self.tokenize([""])))[0].to(self.dtype)
        room = max(0, KEPT_BYTES // self._hold(example).nbytes - len(self.kept))
        for text, ids in zip(texts[:room], self.tokenize(texts), strict=False):
            tokens = torch.empty_like(example)
            if store.read(digest(ids), tokens):
                self.kept[text] = self._hold(tokens)

    def keep(self, texts: Iterable[str]) -> None:
        if self.card:
            self.card.keep(texts, KEPT_BYTES)
            return
        new = [text for text in dict.fromkeys(texts) if text not in self.kept]
        if self.store and new:
            self._read_kept(self.store, new)
            new = [text for text in new if text not in self.kept]

        used = sum(tokens.nbytes for tokens in self.kept.values())
        block = 64 if self.slow else 8192
        for start in progress(range(0, len(new), block), "prompts"):
            if used >= KEPT_BYTES:
                break
            for text, tokens in self._tokens(new[start : start + block], steady=True).items():
                self.kept[text] = self._hold(tokens)
                used += self.kept[text].nbytes
                if self.store:
                    self.store.write(digest(self.tokenize([text])[0]), tokens)

    def _through_tail(self, group: Sequence[Tensor]) -> Tensor:
        if self.padded:  # all are of one length
            return self.tail(torch.stack(list(group)))
        lengths = torch.tensor([len(tokens) for tokens in group])
        ends = lengths.cumsum(0)[:, None]
        index = (ends - lengths[:, None] + torch.arange(int(lengths.max()))).minimum(ends - 1)
        return self.tail(F.embedding(self._to_device(index), torch.cat(list(group))), self._to_device(lengths))

    def __call__(self, texts: Sequence[str]) -> Tensor:
        """Embeddings (len(texts), dim), not normalised."""
        if self.card:
            return self.card.embed(self.card.plan(texts))
        distinct = list(dict.fromkeys(texts))
        fresh = self._tokens([text for text in distinct if text not in self.kept], steady=not torch.is_grad_enabled())
        buckets = defaultdict(list)  # of similar lengths, so that there is little padding
        for text in distinct:
            tokens = fresh[text] if text in fresh else self.kept[text]
            buckets[int(math.log(len(tokens), 1.5 if self.tail.read == "mean" else 4))].append((text, tokens))

        embedded = []
        position: dict[str, int] = {}
        for bucket in buckets.values():
            names, group = zip(*bucket, strict=True)
            embedded.append(self._through_tail(group))
            position.update({name: i for i, name in enumerate(names, len(position))})
        return torch.cat(embedded).index_select(0, self._to_device([position[text] for text in texts]))

    @torch.no_grad()
    def unit(self, texts: Sequence[str], label: str = "embedding text") -> Tensor:
        """Unit embeddings of any number of texts, on the CPU."""
        order = sorted(range(len(texts)), key=lambda i: len(texts[i]))
        result = torch.empty(len(texts), self.tail.dim)
        for start in progress(range(0, len(texts), 1024), label):
            rows = order[start : start + 1024]
            result[rows] = F.normalize(self([texts[i] for i in rows]), dim=1).cpu()
        return result

    @torch.no_grad()
    def steady_unit(self, texts: list[str], rows: int) -> Tensor:
        """Unit embeddings of up to `rows` texts for a padded tower, always computed in a batch of that size."""
        ids = self.tokenize(texts + texts[:1] * (rows - len(texts)))
        return F.normalize(self.tail(self.trunk(self._to_device(ids))), dim=1)[: len(texts)]
