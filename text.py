"""The text side at run time: finding an image's words with a frozen retriever, and embedding prompts quickly."""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import rta
from cache import Store, Views, digest, progress
from data import Source
from encoders import ImageClassifier, Tower, fingerprint, is_clip, load_tower, load_towers

KEPT_BYTES = 2**31  # of trunk tokens in memory; prompts past this go through the trunk at each use


def sixteen_bits(precision: str) -> torch.dtype:
    """How trunk tokens are kept. Where the tail computes in float32, float16 loses less."""
    return torch.bfloat16 if precision == "bf16" else torch.float16


class TextEncoder:
    """Embeds each distinct prompt once, at its own length, reusing the trunk's tokens for prompts that it was told to keep."""

    def __init__(self, tower: Tower, precision: str) -> None:
        assert tower.tokenize
        self.trunk, self.tail, self.tokenize, self.dtype = tower.trunk, tower.tail, tower.tokenize, sixteen_bits(precision)
        self.device = tower.tail.projection.device
        self.kept: dict[str, Tensor] = {}

    def _to_device(self, values: object) -> Tensor:
        return torch.as_tensor(values).to(self.device, non_blocking=self.device.type == "cuda")

    def _tokens(self, texts: list[str], steady: bool) -> dict[str, Tensor]:
        """Trunk tokens (T, d). `steady` fixes each batch's shape, so that a prompt's rounding does not depend on the others."""
        by_length, tokens = defaultdict(list), dict[str, Tensor]()
        for text, ids in zip(texts, self.tokenize(texts) if texts else [], strict=True):
            by_length[len(ids)].append((text, ids))
        for length, group in by_length.items():
            rows = max(1, (256 if steady else 1024) * (1 if self.device.type == "cpu" else 32) // length)
            for start in range(0, len(group), rows):
                names, batch = zip(*group[start : start + rows], strict=True)
                batch += batch[:1] * (rows - len(batch)) * steady
                tokens.update(zip(names, self.trunk(self._to_device(batch))[: len(names)].to(self.dtype, copy=True), strict=True))
        return tokens

    def keep(self, texts: Iterable[str]) -> None:
        new, used = [text for text in dict.fromkeys(texts) if text not in self.kept], sum(t.nbytes for t in self.kept.values())
        for start in progress(range(0, len(new), 8192), "prompts"):
            if used < KEPT_BYTES:
                self.kept |= (tokens := self._tokens(new[start : start + 8192], steady=True))
                used += sum(t.nbytes for t in tokens.values())

    def __call__(self, texts: Sequence[str]) -> Tensor:
        """Embeddings (len(texts), dim), not normalised."""
        distinct = list(dict.fromkeys(texts))
        fresh = self._tokens([text for text in distinct if text not in self.kept], steady=not torch.is_grad_enabled())
        buckets = defaultdict(list)  # of similar lengths, so that there is little padding
        for text in distinct:
            tokens = fresh[text] if text in fresh else self.kept[text]
            buckets[int(math.log(len(tokens), 1.5 if self.tail.read == "mean" else 4))].append((text, tokens))
        embedded, position = [], dict[str, int]()
        for bucket in buckets.values():
            names, group = zip(*bucket, strict=True)
            lengths = torch.tensor([len(tokens) for tokens in group])
            ends = lengths.cumsum(0)[:, None]
            index = (ends - lengths[:, None] + torch.arange(int(lengths.max()))).minimum(ends - 1)
            embedded.append(self.tail(F.embedding(self._to_device(index), torch.cat(group)), self._to_device(lengths)))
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


class Retriever:
    """Puts images and text in one space. A CLIP does that itself. An image classifier does it with a text encoder: an image
    is the mix, by probability, of the embeddings of its five likeliest class names.
    """

    def __init__(self, name: str, text_encoder: str, device: torch.device, precision: str, cache_dir: Path) -> None:
        self.device, self.cache_dir, self.image, self.classifier = device, cache_dir, None, None
        if is_clip(name, "--retriever"):
            towers = load_towers(name, "--retriever")
            self.image, text = towers["image"].to(device, precision), towers["text"]
            parts: list[torch.nn.Module] = [self.image.trunk, self.image.tail]
            self.size = self.image.size
        else:
            self.classifier, text = (
                ImageClassifier(name, "--retriever").to(device),
                load_tower(text_encoder, "text", "--text-encoder"),
            )
            self.classifier.model.to(torch.bfloat16 if precision == "bf16" else torch.float32, memory_format=torch.channels_last)
            parts, self.size = [self.classifier], self.classifier.size
        self.text = TextEncoder(text.to(device, precision), precision)
        self.text_key = fingerprint(text.trunk), fingerprint(text.tail), device.type
        self.image_key = *map(fingerprint, parts), *self.text_key

    def keys(self, entries: Sequence[str]) -> Tensor:
        """Unit embeddings (len(entries), d) of a lexicon, on the device."""
        store, keys = Store(self.cache_dir, "lexicon", *self.text_key), torch.empty(len(entries), self.text.tail.dim)
        for start, part in zip(range(0, len(entries), 2**17), keys.split(2**17), strict=True):
            block = list(entries[start : start + len(part)])
            if not store.read(digest(block), part):
                store.write(digest(block), part.copy_(self.text.unit(block, "embedding the lexicon")))
        return keys.to(self.device)

    @functools.cached_property
    def _class_names(self) -> Tensor:
        assert self.classifier
        return self.keys(self.classifier.names)

    @torch.no_grad()
    def query(self, pixels: Tensor) -> Tensor:
        with torch.autocast(self.device.type, enabled=False):
            if self.image:
                return F.normalize(self.image.tail(self.image.trunk(pixels)), dim=1)
            assert self.classifier
            p, top = self.classifier(pixels).topk(min(5, len(self._class_names)))
            return F.normalize((p[..., None] * self._class_names[top]).sum(1), dim=1)

    def views(self, sources: Sequence[Source], hashes: Sequence[str], size: int, kept: int = 0, jitter: float = 0.0) -> Views:
        """The images' unit queries. `size` is used by a retriever that has no input size of its own."""
        store = Store(self.cache_dir, "queries", *self.image_key)
        return Views(sources, hashes, self.query, store, self.size or size, self.device, kept, jitter)
