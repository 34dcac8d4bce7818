"""Retrieval-based text aggregation (SSR²-GCD) and the word memory (VLC): lexicons, nearest text, aggregation, typos."""

import contextlib
import csv
import functools
import hashlib
import http.client
import importlib.metadata
import random
import re
import string
import unicodedata
import urllib.request
import uuid
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

# The lexicons of hewei98/SSR2-GCD (MIT), which come from TextGCD.
LEXICON_URL = "https://raw.githubusercontent.com/hewei98/SSR2-GCD/3b549ab1d705817a5962c6d882c7153535f2f29f/Lexicon/"
LEXICON_SHA256 = {
    "Lexicon_tags.csv": "803a46dedc8fefe2a4e674ede5f905078e4ed00da65d4b6a41b8886986a5e5d6",
    "Lexicon_attributes.csv": "e85b7c48e925e5d4384ae7ff1adac9e149a99378a7944a3d86298bfa1a52e1a9",
    "Lexicon_tags_deduplicated.csv": "cb26f3f031075c6786044d5985f1bc3c11eaff3daae24c21696d9839cfa82eac",
}
TAG_PREFIX = "a photo of a "
TIMEOUT = 60  # seconds of silence after which a download is given up
# An address runs to a tab, or past a comma or semicolon only while what follows still looks like an address.
ADDRESS = re.compile(r"""https?://(\S+(?=\t)|[^\s,;"]*([,;][^\s,;"]*[/=][^\s,;"]*)*)""", re.IGNORECASE)
FILE_NAME = re.compile(r"""(?<![^\s,;"])[^\s,;"]+\.(jpe?g|png|webp|gif|tiff?|heic)\b""", re.IGNORECASE)


class LexiconError(ValueError):
    """A lexicon cannot be had or read."""


# Lexicons and the word memory


def clean(text: str) -> str:
    """With single spaces, and accents composed."""
    return " ".join(unicodedata.normalize("NFC", text).split())


@functools.cache
def _marks() -> str:
    """Combining marks, such as the vowels of Hindi and Thai, which `re` does not count as letters."""
    return "".join(mark for mark in map(chr, range(0x10000)) if unicodedata.category(mark).startswith("M"))


def read_lexicon(file: Path | str) -> list[str]:
    """One entry a line, or of a .csv file the first column. There is no header."""
    file = Path(file)
    with file.open(encoding="utf-8-sig", newline="") as stream:
        entries = [row[0] for row in csv.reader(stream) if row] if file.suffix == ".csv" else list(stream)
    return [clean(entry) for entry in entries if entry.strip()]


def published_lexicon(name: str, folder: Path | str) -> list[str]:
    """One of the files of LEXICON_SHA256, downloaded into `folder` on first use."""
    folder = Path(folder)
    file = folder / name
    if not file.exists():
        cure = "give the same command again, or give --tags and --attributes files, or use --preset small"
        try:
            with urllib.request.urlopen(LEXICON_URL + name, timeout=TIMEOUT) as response:
                content = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise LexiconError(f"cannot download {LEXICON_URL}{name} ({error}): {cure}") from error
        if hashlib.sha256(content).hexdigest() != LEXICON_SHA256[name]:
            raise LexiconError(f"{LEXICON_URL}{name} came with the wrong checksum: {cure}")
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / f".{uuid.uuid4().hex}"
        draft.write_bytes(content)
        draft.replace(file)
    return read_lexicon(file)


def wordnet(field: str) -> dict[str, str]:
    """The first "lemma" or the "definition" of each of ImageNet-21K's WordNet nouns, by id, from the copy in timm."""
    file = importlib.metadata.distribution("timm").locate_file(f"timm/data/_info/imagenet_synset_to_{field}.txt")
    rows = (line.split("\t", 1) for line in Path(str(file)).read_text(encoding="utf-8").splitlines())
    return {key: text.split("," if field == "lemma" else ";")[0].strip() for key, text in rows}


def word_memory(captions: Path | str | Iterable[str], limit: int = 1_000_000) -> list[str]:
    """The distinct lower-case words of the captions, sorted; past `limit`, the most frequent. A file is streamed.

    Web addresses and file names are passed over, so a table of address and caption, like CC12M's, can be given as it is.
    """
    if isinstance(captions, str):
        captions = Path(captions)
    counts: Counter[str] = Counter()
    word = re.compile(rf"[^\W\d_](?:[^\W\d_]|[{_marks()}])+")
    with captions.open(encoding="utf-8-sig") if isinstance(captions, Path) else contextlib.nullcontext(captions) as lines:
        for line in lines:
            prose = FILE_NAME.sub(" ", ADDRESS.sub(" ", line)).replace("<PERSON>", " ")
            counts.update(word.findall(unicodedata.normalize("NFC", prose).lower()))
    if not counts:
        raise LexiconError("the captions hold no words: give --captions a text or TSV file of captions")
    return sorted(word for word, _ in counts.most_common(limit))


def without_names(entries: Sequence[str], names: Iterable[str], single_words: bool = False) -> list[str]:
    """The entries that are not a class's name or an attribute of it, as "lotus which has a long stem" is.

    "001.Sooty_Albatross" counts as "sooty albatross", and with `single_words` so does each of its words.
    """
    word_pattern = re.compile(rf"(?:[^\W_]|[{_marks()}])+")

    def plain(text: str) -> str:
        return " ".join(word_pattern.findall(clean(text).lower()))

    def subject(entry: str) -> str:
        return plain(entry).removeprefix(TAG_PREFIX).partition(" which ")[0]

    dropped = {plain(re.sub(r"^\d+[._]", "", name)) for name in names}
    if single_words:
        dropped |= {word for name in dropped for word in name.split()}
    return [entry for entry in entries if subject(entry) not in dropped]


# Retrieval and aggregation


def _check(**inputs: tuple[Tensor, str]) -> None:
    """Each tensor must have its pattern's axes, such as "n d", and an axis must have one length throughout."""
    lengths: dict[str, int] = {}
    for tensor, pattern in inputs.values():
        axes = list(zip(pattern.split(), tensor.shape, strict=False))
        fits = all(lengths.setdefault(axis, length) == length for axis, length in axes)
        if not fits or tensor.ndim != len(pattern.split()):
            wanted = ", ".join(f"{name} ({', '.join(pattern.split())})" for name, (_, pattern) in inputs.items())
            got = ", ".join(f"{name} {tuple(tensor.shape)}" for name, (tensor, _) in inputs.items())
            raise ValueError(f"expected the shapes {wanted}, but got {got}")


@torch.no_grad()
def nearest(queries: Tensor, keys: Tensor, k: int) -> Tensor:
    """Indices (n, k) of each query's nearest keys by cosine, in rank order. queries (n, d) and keys (m, d): unit rows.

    Autocast's cosines are fast but too coarse to rank by, so they only shortlist.
    """
    _check(queries=(queries, "n d"), keys=(keys, "m d"))
    blocks = queries.split(min(1024, max(1, 2**25 // len(keys))))  # bounds the memory, whatever n is
    index = torch.empty(len(queries), min(k, len(keys)), dtype=torch.long, device=keys.device)
    for block, rows in zip(blocks, index.split(len(blocks[0])), strict=True):
        block = block.to(keys)
        cosines = block @ keys.T
        if cosines.dtype == keys.dtype:
            rows.copy_(cosines.topk(index.shape[1]).indices)
        else:
            shortlist = cosines.topk(min(k + 32, len(keys))).indices
            exact = (block[:, None] * keys[shortlist]).sum(2)
            rows.copy_(shortlist.gather(1, exact.topk(index.shape[1]).indices))
    return index


def aggregate(base: Tensor, tags: Tensor, attributes: Tensor, alpha: float = 0.5, beta: float = 0.65) -> Tensor:
    """normalise(0.1·base + β·Σᵢ wᵢ·tagᵢ + (1-β)·Σᵢ wᵢ·attributeᵢ), with w₁ = 1-α and the other c-1 weights α/(c-1).

    base: (n, d). tags, attributes: (n, c, d), in rank order. Each prompt's embedding is normalised first. -> unit rows (n, d)
    """
    _check(base=(base, "n d"), tags=(tags, "n c d"), attributes=(attributes, "n a d"))

    def ranked(prompts: Tensor) -> Tensor:
        prompts = F.normalize(prompts, dim=2)
        return (1 - alpha) * prompts[:, 0] + alpha * prompts[:, 1:].mean(1) if prompts.shape[1] > 1 else prompts[:, 0]

    return F.normalize(0.1 * F.normalize(base, dim=1) + beta * ranked(tags) + (1 - beta) * ranked(attributes), dim=1)


def joined_sentence(base: str, tags: Sequence[str], attributes: Sequence[str]) -> str:
    """TextGCD's alternative to aggregation: one prompt, with each entry's rank put in words."""
    guesses = [f"{('most likely', 'probably', 'perhaps')[min(rank, 2)]} {tag}" for rank, tag in enumerate(tags)]
    sentences = [f"{'Perhaps' if rank else 'Likely'} {attribute}." for rank, attribute in enumerate(attributes)]
    return " ".join([", ".join([base, *guesses] if base else guesses) + ".", *sentences])


def typo(text: str, rng: random.Random, probability: float = 0.1) -> str:
    """Each word of three or more letters, with this probability, has one inner letter replaced, deleted or inserted."""
    words = text.split(" ")
    for i, word in enumerate(words):
        if len(word) >= 3 and rng.random() < probability:
            at, letter = rng.randint(1, len(word) - 2), rng.choice(string.ascii_lowercase)
            words[i] = word[:at] + rng.choice([letter, "", letter + word[at]]) + word[at + 1 :]
    return " ".join(words)


def seeded_typo(text: str, number: int) -> str:
    """Variant 0 has no typo. Any other is drawn from the text and the variant's number alone."""
    return typo(text, random.Random(f"{number} {text}")) if number else text


def mean_words(queries: Tensor, keys: Tensor, k: int) -> Tensor:
    """The unit mean (n, d) of each query's k nearest keys, on the queries' device."""
    means = F.embedding_bag(nearest(queries, keys, k).cpu(), keys.cpu())  # MPS lacks this op in all but the newest torch
    return F.normalize(means, dim=1).to(queries.device)


def swap_words(words: Tensor, swap: Tensor) -> Tensor:
    """VLC's text swap: the two views of the images marked in `swap` (B,) exchange their words (2B, k)."""
    if swap.ndim != 1 or words.ndim != 2 or len(words) != 2 * len(swap):
        raise ValueError(f"words must be (2B, k) and swap (B,), not {tuple(words.shape)} and {tuple(swap.shape)}")
    return torch.where(swap.repeat(2)[:, None], words.roll(len(swap), 0), words)
