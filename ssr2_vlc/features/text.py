"""The text trunk's tokens for each image's prompts and their typos."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssr2_vlc import rta, system
from ssr2_vlc.encoders.tower import Tail, Tower
from ssr2_vlc.features.loader import Input
from ssr2_vlc.files import digest
from ssr2_vlc.store import Store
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
    """The CPU's part of a batch."""

    calls: list[np.ndarray]  # the ids (rows, width) of each call of the trunk, with -1 for padding
    groups: list[tuple[np.ndarray, ...]]  # indices (n, T) into the kept tokens and into the calls' output, and lengths
    order: np.ndarray


class Planner:
    """On the CPU: from texts to token ids in the shapes that the trunk takes. It holds no weights."""

    def __init__(self, tower: Tower, on_cpu: bool) -> None:
        assert tower.tokenize
        self.tokenize = tower.tokenize
        self.padded = tower.padded
        self.is_whole = tower.tail.block is None  # such a model gives one token for a text, and takes no mask
        self.ratio = 1.5 if tower.tail.read == "mean" else 4  # of a group's lengths: a tail of all tokens pays more for padding
        self.kept: dict[str, Span] = {}
        self.widths = []  # the fixed ones
        if not on_cpu and (tower.padded or not self.is_whole):
            longest = len(self.tokenize(["a " * 1000])[0])
            self.widths = [*(width for width in WIDTHS if width < longest), longest]

    def _width(self, length: int) -> int:
        for width in self.widths:
            if width >= length:
                return width
        return length

    def calls(self, texts: list[str], steady: bool) -> tuple[list[np.ndarray], dict[str, Span]]:
        """With `steady` a CPU's calls are filled up too, so that a text's rounding does not depend on the others."""
        by_width = defaultdict(list)
        for text, prompt in zip(texts, self.tokenize(texts) if texts else [], strict=True):
            by_width[self._width(len(prompt))].append((text, prompt))

        calls, spans, start = [], {}, 0
        for width, group in by_width.items():
            most = ROWS[-1] if self.widths else max(1, (256 if steady and not self.padded else 1024) // width)
            for first in range(0, len(group), most):
                part = group[first : first + most]
                sizes = ROWS if self.widths else [most if steady else len(part)]
                ids = np.full((next(rows for rows in sizes if rows >= len(part)), width), -1)
                ids[:, 0] = 0  # so that a row of padding has something to attend to
                stride = 1 if self.is_whole else width
                for row, (text, prompt) in enumerate(part):
                    ids[row, : len(prompt)] = prompt
                    spans[text] = start + row * stride, min(len(prompt), stride)
                calls.append(ids)
                start += len(ids) * stride
        return calls, spans

    def __call__(self, texts: Sequence[str], steady: bool) -> _Plan:
        distinct = dict.fromkeys(texts)
        calls, fresh = self.calls([text for text in distinct if text not in self.kept], steady)
        buckets: dict[int, dict[str, Span]] = defaultdict(dict)
        for text, span in ({text: self.kept[text] for text in distinct if text in self.kept} | fresh).items():
            buckets[self._width(span[1]) if self.widths else int(math.log(span[1], self.ratio))][text] = span

        groups: list[tuple[np.ndarray, ...]] = []
        position: dict[str, int] = {}
        for bucket in buckets.values():
            starts, lengths = np.array(list(bucket.values())).T
            width = 1 if self.is_whole else self._width(lengths.max())
            index = starts[:, None] + np.minimum(np.arange(width), lengths[:, None] - 1)
            n_kept = sum(text in self.kept for text in bucket)
            groups.append((index[:n_kept], index[n_kept:], lengths.copy()))
            position |= {text: i for i, text in enumerate(bucket, len(position))}
        return _Plan(calls, groups, np.array([position[text] for text in texts]))


class TextTrunk:
    """Runs each distinct text once, and reuses the tokens of those that it was told to keep.

    A CPU takes each text at its own length, and a GPU pads it to one of a few fixed shapes. A tower that needs its full
    length is `slow` on a CPU: given a `cache_dir`, its kept tokens go to disk too.
    """

    def __init__(self, tower: Tower, precision: str, cache_dir: Path | None = None) -> None:
        self.tower = tower
        self.dtype = sixteen_bits(precision)
        self.device = tower.tail.projection.device
        self.planner = Planner(tower, self.device.type == "cpu")
        self.tokenize = self.planner.tokenize
        self.slow = tower.padded and self.device.type == "cpu"
        self.store = Store(cache_dir, "prompts", tower.signature(), str(self.dtype)) if cache_dir and self.slow else None
        self._encode = tower.frozen_trunk(self.dtype)

        widened = self.slow and precision == "fp32"  # converting so many tokens at every step would take a tenth of it
        self.table = torch.zeros(
            0, len(tower.tail.projection), dtype=torch.float32 if widened else self.dtype, device=self.device
        )

    def _run(self, calls: list[np.ndarray]) -> Tensor:
        outputs = [self.table[:0].to(self.dtype)]
        for call in calls:
            ids = system.put(call, self.device)
            mask = [ids >= 0] if self.planner.widths and not self.tower.padded else []
            outputs.append(self._encode(ids.clamp(min=0), *mask).flatten(0, 1))
        return torch.cat(outputs)

    def _stored_or_computed(self, texts: list[str]) -> dict[str, Tensor]:
        found, names = {}, {}
        if self.store:
            for text, ids in zip(texts, self.tokenize(texts), strict=True):
                names[text] = digest(ids)
                tokens = torch.empty(1 if self.planner.is_whole else len(ids), self.table.shape[1], dtype=self.dtype)
                if self.store.read(names[text], tokens):
                    found[text] = tokens
        calls, spans = self.planner.calls([text for text in texts if text not in found], steady=True)
        output = self._run(calls)
        computed = {text: output[start : start + length] for text, (start, length) in spans.items()}
        if self.store:
            self.store.write({names[text]: tokens for text, tokens in computed.items()})
        return found | computed

    def keep(self, texts: Iterable[str]) -> None:
        kept = self.planner.kept
        new = [text for text in dict.fromkeys(texts) if text not in kept]
        parts, size, block = [self.table], len(self.table), 64 if self.slow else 8192
        for first in progress(range(0, len(new), block), "prompts"):
            if size * self.table.shape[1] * self.table.itemsize >= KEPT_BYTES:
                break
            found = self._stored_or_computed(new[first : first + block])
            parts.append(torch.cat(list(found.values())))
            for text, tokens in found.items():
                kept[text] = size, len(tokens)
                size += len(tokens)
        self.table = torch.cat(parts)

    def complete(self, plan: _Plan) -> TextTokens:
        put = functools.partial(system.put, device=self.device)
        tables, groups = (self.table, self._run(plan.calls)), []
        for *indices, lengths in plan.groups:
            parts = [F.embedding(put(index), table) for index, table in zip(indices, tables, strict=True) if len(index)]
            groups.append((torch.cat(parts) if len(parts) > 1 else parts[0], put(lengths)))
        return TextTokens(groups, put(plan.order))

    def __call__(self, texts: Sequence[str]) -> TextTokens:
        return self.complete(self.planner(texts, steady=True))

    @torch.no_grad()
    def unit(self, texts: Sequence[str], tail: Tail, label: str = "embedding text") -> Tensor:
        """Unit embeddings of any number of texts, on the CPU."""
        order = sorted(range(len(texts)), key=lambda i: len(texts[i]))
        result = torch.empty(len(texts), tail.dim)
        for start in progress(range(0, len(texts), 1024), label):
            rows = order[start : start + 1024]
            result[rows] = F.normalize(self([texts[i] for i in rows]).through(tail), dim=1).cpu()
        return result


class PromptTokens(NamedTuple):
    """A batch's text, as a model gets it: the trunk's tokens of each image's prompts."""

    tokens: TextTokens
    aggregate: Callable[[Tensor], Tensor]

    def through(self, tail: nn.Module) -> Tensor:
        """Each image's unit text vector (n, dim): the aggregate of its prompts' embeddings."""
        return self.aggregate(self.tokens.through(tail))


class PromptTokenizer:
    """On the CPU: the prompts of some rows, with their typos, as token ids. `kept` variants of each are reused."""

    def __init__(self, planner: Planner, texts: list[str], table: np.ndarray, kept: int) -> None:
        self.planner = planner
        self.table = table
        self.variants = [[rta.seeded_typo(text, number) for text in texts] for number in range(kept + 1)]

    def __call__(self, rows: np.ndarray) -> _Plan:
        texts = []
        for prompts, number in zip(self.table[rows[:, 0]].tolist(), rows[:, 2].tolist(), strict=True):
            if number < len(self.variants):
                texts += [self.variants[number][prompt] for prompt in prompts]
            else:
                texts += [rta.seeded_typo(self.variants[0][prompt], number) for prompt in prompts]
        return self.planner(texts, steady=not rows[:, 2].any())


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
        self._tokenizer = PromptTokenizer(trunk.planner, self.texts, self.table.numpy(), kept)
        trunk.keep(text for variants in self._tokenizer.variants for text in variants)

    def as_input(self) -> Input:
        return Input(self._tokenizer, lambda plan: PromptTokens(self.trunk.complete(plan), self.aggregate))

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
