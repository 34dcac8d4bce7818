"""The text trunk's tokens for each image's prompts and their typos."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssr2_vlc import rta, system
from ssr2_vlc.encoders.tower import Tail, Tower, fingerprint
from ssr2_vlc.features.cache import Store
from ssr2_vlc.files import digest
from ssr2_vlc.system import progress

KEPT_BYTES = 2**31  # of trunk tokens in memory; prompts past this go through the trunk at each use
WIDTHS = (16, 32)  # tokens that a GPU pads a prompt to; a longer one gets the tower's full length
ROWS = (64, 256, 1024)  # prompts that it pads a call of the trunk to

Span = tuple[int, int]  # where a text's tokens start in a flat table (tokens, d), and how many they are


def sixteen_bits(precision: str) -> torch.dtype:
    """How trunk tokens are kept. Where the tail computes in float32, float16 loses less."""
    return torch.bfloat16 if precision == "bf16" else torch.float16


class TextTokens(NamedTuple):
    """The trunk's output for some texts. Each distinct one is there once, in a group of similar lengths."""

    groups: list[tuple[Tensor, Tensor]]  # tokens (n, T, d), and their lengths (n,)
    order: Tensor  # each text's place among the groups' rows

    def through(self, tail: nn.Module) -> Tensor:
        """Embeddings (texts, dim), not normalised."""
        return torch.cat([tail(*group) for group in self.groups]).index_select(0, self.order)


class _Plan(NamedTuple):
    """The host's half of a batch."""

    calls: list[Tensor]  # the ids (rows, width) of each call of the trunk, with -1 for padding
    groups: list[tuple[Tensor, Tensor, Tensor]]  # indices (n, T) into the kept tokens and into the calls' output, and lengths
    order: Tensor


class TextTrunk:
    """Runs each distinct text once, and reuses the tokens of those that it was told to keep.

    A CPU takes each text at its own length, and a GPU pads it to one of a few fixed shapes. A tower that needs its full
    length is `slow` on a CPU: given a `cache_dir`, its kept tokens go to disk too.
    """

    def __init__(self, tower: Tower, precision: str, cache_dir: Path | None = None) -> None:
        assert tower.tokenize
        self.tower = tower
        self.tokenize = tower.tokenize
        self.dtype = sixteen_bits(precision)
        self.device = tower.tail.projection.device
        self.slow = tower.padded and self.device.type == "cpu"
        self.store = Store(cache_dir, "prompts", fingerprint(tower.trunk), str(self.dtype)) if cache_dir and self.slow else None
        self.is_whole = tower.tail.block is None  # such a model gives one token for a text, and takes no mask
        self.widths = []  # the fixed ones
        self.stage: Callable[[Any], Tensor] = torch.as_tensor
        if self.device.type != "cpu" and (tower.padded or not self.is_whole):
            longest = len(self.tokenize(["a " * 1000])[0])
            self.widths = [*(width for width in WIDTHS if width < longest), longest]
            self.stage = functools.partial(system.staged, device=self.device)

        self.kept: dict[str, Span] = {}
        widened = self.slow and precision == "fp32"  # converting so many tokens at every step would take a tenth of it
        self.table = torch.zeros(
            0, len(tower.tail.projection), dtype=torch.float32 if widened else self.dtype, device=self.device
        )

    def _put(self, x: Tensor) -> Tensor:
        return x.to(self.device, non_blocking=self.device.type == "cuda")

    def _width(self, length: int) -> int:
        return next((width for width in self.widths if width >= length), length)

    def _calls(self, texts: list[str], steady: bool) -> tuple[list[Tensor], dict[str, Span]]:
        """With `steady` a CPU's calls are filled up too, so that a text's rounding does not depend on the others."""
        by_width = defaultdict(list)
        for text, prompt in zip(texts, self.tokenize(texts) if texts else [], strict=True):
            by_width[self._width(len(prompt))].append((text, prompt))

        calls, spans, start = [], {}, 0
        for width, group in by_width.items():
            most = ROWS[-1] if self.widths else max(1, (256 if steady and not self.tower.padded else 1024) // width)
            for first in range(0, len(group), most):
                part = group[first : first + most]
                sizes = ROWS if self.widths else [most if steady else len(part)]
                ids = np.full((next(rows for rows in sizes if rows >= len(part)), width), -1)
                ids[:, 0] = 0  # so that a row of padding has something to attend to
                stride = 1 if self.is_whole else width
                for row, (text, prompt) in enumerate(part):
                    ids[row, : len(prompt)] = prompt
                    spans[text] = start + row * stride, min(len(prompt), stride)
                calls.append(self.stage(ids))
                start += len(ids) * stride
        return calls, spans

    def _run(self, calls: list[Tensor]) -> Tensor:
        outputs = [self.table[:0].to(self.dtype)]
        for ids in map(self._put, calls):
            mask = ids >= 0 if self.widths and not self.tower.padded else None
            outputs.append(self.tower.trunk(ids.clamp(min=0), mask).to(self.dtype).flatten(0, 1))
        return torch.cat(outputs)

    def _stored_or_computed(self, texts: list[str]) -> dict[str, Tensor]:
        found = {}
        if self.store:
            for text, ids in zip(texts, self.tokenize(texts), strict=True):
                tokens = torch.empty(1 if self.is_whole else len(ids), self.table.shape[1], dtype=self.dtype)
                if self.store.read(digest(ids), tokens):
                    found[text] = tokens
        calls, spans = self._calls([text for text in texts if text not in found], steady=True)
        output = self._run(calls)
        for text, (start, length) in spans.items():
            found[text] = output[start : start + length]
            if self.store:
                self.store.write(digest(self.tokenize([text])[0]), found[text])
        return found

    def keep(self, texts: Iterable[str]) -> None:
        new = [text for text in dict.fromkeys(texts) if text not in self.kept]
        parts, size, block = [self.table], len(self.table), 64 if self.slow else 8192
        for first in progress(range(0, len(new), block), "prompts"):
            if size * self.table.shape[1] * self.table.itemsize >= KEPT_BYTES:
                break
            found = self._stored_or_computed(new[first : first + block])
            parts.append(torch.cat(list(found.values())))
            for text, tokens in found.items():
                self.kept[text] = size, len(tokens)
                size += len(tokens)
        self.table = torch.cat(parts)

    def _plan(self, texts: Iterable[str]) -> _Plan:
        """It touches no GPU, so another thread can do it."""
        texts = list(texts)
        distinct = dict.fromkeys(texts)
        calls, fresh = self._calls([text for text in distinct if text not in self.kept], steady=not torch.is_grad_enabled())
        ratio = 1.5 if self.tower.tail.read == "mean" else 4  # of a group's lengths: a tail of all tokens pays more for padding
        buckets: dict[int, dict[str, Span]] = defaultdict(dict)
        for text, span in ({text: self.kept[text] for text in distinct if text in self.kept} | fresh).items():
            buckets[self._width(span[1]) if self.widths else int(math.log(span[1], ratio))][text] = span

        groups, position = [], dict[str, int]()
        for bucket in buckets.values():
            starts, lengths = np.array(list(bucket.values())).T
            width = 1 if self.is_whole else self._width(lengths.max())
            index = starts[:, None] + np.minimum(np.arange(width), lengths[:, None] - 1)
            n_kept = sum(text in self.kept for text in bucket)
            groups.append((self.stage(index[:n_kept]), self.stage(index[n_kept:]), self.stage(lengths.copy())))
            position |= {text: i for i, text in enumerate(bucket, len(position))}
        return _Plan(calls, groups, self.stage([position[text] for text in texts]))

    def _gather(self, plan: _Plan) -> TextTokens:
        tables, groups = (self.table, self._run(plan.calls)), []
        for *indices, lengths in plan.groups:
            parts = [F.embedding(self._put(index), table) for index, table in zip(indices, tables, strict=True) if len(index)]
            groups.append((torch.cat(parts) if len(parts) > 1 else parts[0], self._put(lengths)))
        return TextTokens(groups, self._put(plan.order))

    def __call__(self, texts: Iterable[str]) -> TextTokens:
        return self._gather(self._plan(texts))

    def stream(self, batches: Iterable[Iterable[str]]) -> Iterator[TextTokens]:
        """The tokens of each list of texts. For a GPU, a thread makes the typos and the ids ahead."""
        return map(self._gather, system.ahead(self._plan, batches, self.device))

    @torch.no_grad()
    def unit(self, texts: Sequence[str], tail: Tail, label: str = "embedding text") -> Tensor:
        """Unit embeddings of any number of texts, on the CPU."""
        order = sorted(range(len(texts)), key=lambda i: len(texts[i]))
        result = torch.empty(len(texts), tail.dim)
        for start in progress(range(0, len(texts), 1024), label):
            rows = order[start : start + 1024]
            result[rows] = F.normalize(self([texts[i] for i in rows]).through(tail), dim=1).cpu()
        return result


class Prompts:
    """Each image's prompts. `table` (N, c) indexes `texts`: a base prompt, `n_tags` tags and then the attributes, or a single
    joined sentence. Typo variants are numbered like an image's views, with 0 for no typo, and `kept` of them are reused.
    """

    def __init__(self, trunk: TextTrunk, texts: list[str], table: Tensor, n_tags: int, kept: int = 0, alpha: float = 0.5) -> None:
        used, self.table = table.unique(return_inverse=True)
        self.trunk = trunk
        self.texts = [texts[i] for i in used.tolist()]
        self.n_tags = n_tags
        self.alpha = alpha
        self.typo = functools.cache(rta.seeded_typo) if kept else rta.seeded_typo
        trunk.keep(self.typo(text, number) for number in range(kept + 1) for text in self.texts)

    def variants(self, images: Tensor, numbers: Tensor) -> Iterator[str]:
        """All prompts of these images (n,), with these typo variants (n,)."""
        for row, number in zip(self.table[images].tolist(), numbers.tolist(), strict=True):
            for index in row:
                yield self.typo(self.texts[index], number)

    def aggregate(self, z: Tensor) -> Tensor:
        """The embeddings (n·c, dim) of n images' prompts -> their unit text vectors (n, dim)."""
        z = z.unflatten(0, (-1, self.table.shape[1]))
        if z.shape[1] == 1:
            return F.normalize(z[:, 0], dim=1)
        return rta.aggregate(z[:, 0], z[:, 1 : 1 + self.n_tags], z[:, 1 + self.n_tags :], self.alpha)

    def embed(self, tail: Tail) -> Tensor:
        """Every image's text vector (N, dim) with no typos, on the CPU."""
        z = self.trunk.unit(self.texts, tail).to(self.trunk.device)
        result = torch.empty(len(self.table), tail.dim)
        for rows, out in zip(self.table.split(2048), result.split(2048), strict=True):
            out.copy_(self.aggregate(z[rows.flatten().to(z.device)]))
        return result
