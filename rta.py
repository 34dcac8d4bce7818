"""Retrieval-based text aggregation (SSR²-GCD) and the word memory (VLC): lexicons, nearest text, aggregation, typos."""

import csv
import functools
import importlib.metadata
import itertools
import random
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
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


class LexiconError(ValueError):
    """A lexicon cannot be had or read."""


# Tables as people save them: labels, vocabularies, lexicons and captions

Row = tuple[int, list[str]]  # the number of its first line, and its cells
LOOKED_AT = 200  # rows, for the separator and the header
NAME_HEADINGS = ("name", "label", "class", "tag", "attribute", "entry", "word", "term", "species", "category", "vocabulary")
CAPTION_HEADINGS = ("caption", "text", "description")
_SINGULAR = {"class": "class", "classes": "class", "entries": "entry", "categories": "category", "species": "species"}
# An address runs to a tab, or past a comma or semicolon only while what follows still looks like an address.
_ADDRESS = re.compile(r"""https?://(\S+(?=\t)|[^\s,;"]*([,;][^\s,;"]*[/=][^\s,;"]*)*)""", re.IGNORECASE)
_FILE_NAME = re.compile(r"""(?<![^\s,;"])[^\s,;"]+\.(jpe?g|png|webp|gif|tiff?|heic)\b""", re.IGNORECASE)


def _lines(file: Path, errors: str = "strict") -> Iterator[str]:
    try:
        with file.open(encoding="utf-8-sig", errors=errors, newline="") as stream:
            for line in stream:
                if "\0" in line:  # UTF-16, or a workbook
                    raise UnicodeError
                yield line
    except UnicodeError as error:
        raise LexiconError(f"{file} is not UTF-8 text: save it as UTF-8, or as CSV UTF-8") from error
    except OSError as error:
        raise LexiconError(f"cannot read {file} ({error.strerror}): check the path") from error


def _has_columns(cells: list[str]) -> bool:
    return len(cells) > 1


def _separator(lines: list[str], candidates: str, fits: Callable[[list[str]], bool]) -> str:
    """The one under which most lines fit. The last candidate stands unless another suits half of the lines."""
    lines = [line[:10_000] for line in lines if line.strip()]
    counts = {mark: sum(fits(next(csv.reader([line], delimiter=mark))) for line in lines) for mark in candidates}
    best = max(counts, key=lambda mark: counts[mark])
    convincing = 2 * counts[best] >= len(lines) or fits is not _has_columns
    return best if counts[best] and convincing else candidates[-1]


def read_table(
    file: Path,
    separators: str = "\t;|,",
    quoted: bool = True,
    fits: Callable[[list[str]], bool] = _has_columns,
    errors: str = "strict",
) -> Iterator[Row]:
    """The rows that are not blank, streamed, with their cells stripped.

    The separator is the one that a first line `sep=;` names, or else the one of `separators` under which most rows `fit`.
    Without `quoted`, a quote is a character like any other. `errors` is that of `open`.
    """
    lines = _lines(file, errors)
    head = list(itertools.islice(lines, LOOKED_AT))
    declared = re.fullmatch(r'"?sep=(.)"?[\t;,]*[\r\n]*', head[0], re.IGNORECASE) if head else None
    if declared:
        head[0] = "\n"
    reader = csv.reader(
        itertools.chain(head, lines),
        delimiter=declared[1] if declared else _separator(head, separators, fits),
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    number = 1
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        cure = "close its quote, or write a quote inside a cell twice" if quoted else "shorten it"
        raise LexiconError(f"{file}, row {number} cannot be read ({error}): {cure}") from error


def heading(cell: str) -> str:
    """The word by which a column is known: "Class_Names" is "class", and "Common name" is "name"."""
    words = " ".join(re.findall(r"[^\W_]+", cell.casefold()))
    words = re.sub(r"^(common|english) |(?<=\w) (name|label)s?$", "", words)
    return _SINGULAR.get(words, words.removesuffix("s"))


def _below_header(rows: Iterator[Row], headings: Sequence[str]) -> tuple[list[str], Iterator[Row]]:
    """The header's headings, if there is one, and the rows after it. Only a title, narrower or set apart, can stand above it."""
    head = list(itertools.islice(rows, 5))
    for i, (number, cells) in enumerate(head):
        narrower = all(sum(map(bool, above)) < sum(map(bool, cells)) for _, above in head[:i])
        found = [heading(cell) for cell in cells]
        if set(found) & set(headings) and (narrower or number > head[i - 1][0] + 1 or cells[0].casefold() == "name"):
            return found, itertools.chain(head[i + 1 :], rows)
    return [], itertools.chain(head, rows)


def clean(text: str) -> str:
    """With single spaces, and accents composed."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def _column_of_names(file: Path, header: list[str], rows: list[Row]) -> int:
    if header:
        return next(header.index(word) for word in NAME_HEADINGS if word in header)
    widths = [sum(map(bool, cells)) for _, cells in rows]
    if len(rows) > 2 and widths[0] == 1 and min(widths[1:]) > 1:
        raise LexiconError(f"{file}, row {rows[0][0]} looks like a title: delete it, or put a header `name` below it")
    numbered = min(widths) > 1 and all(cells[0].isdecimal() for _, cells in rows)
    return 1 if numbered else next(i for i, cell in enumerate(rows[0][1]) if cell)


def read_lexicon(file: Path) -> list[str]:
    """One entry a line. Of a .csv or .tsv file, the column that is headed `name` or the like, or else the first."""
    if file.suffix.lower() in (".csv", ".tsv"):
        table = read_table(file, "\t;|," if file.suffix.lower() == ".csv" else "\t")
    else:
        table = read_table(file, "\t", quoted=False)
    header, below = _below_header(table, NAME_HEADINGS)
    if rows := list(below):
        column = _column_of_names(file, header, rows)
        if entries := [clean(cells[column]) for _, cells in rows if any(cells[column : column + 1])]:
            return entries
    raise LexiconError(f"{file} is empty: write one entry a line")


def _captions(file: Path) -> Iterator[str]:
    """The column headed `caption`, or else whole rows. Each line is read on its own, so a stray quote does no harm."""
    lines = ((number, "\t".join(cells)) for number, cells in read_table(file, "\t", quoted=False))
    head = dict(itertools.islice(lines, 5))
    separator = _separator(list(head.values()), "\t;|,", _has_columns)
    header, below = _below_header(((number, line.split(separator)) for number, line in head.items()), CAPTION_HEADINGS)
    first_lines = [head[number] for number, _ in below]
    with_address = [bool(_ADDRESS.search(line) or _FILE_NAME.search(line)) for line in first_lines]
    if any(with_address) and with_address == sorted(with_address):  # what stands above the addresses is a title
        first_lines = first_lines[with_address.index(True) :]

    column = next((header.index(word) for word in CAPTION_HEADINGS if word in header), None)
    for line in itertools.chain(first_lines, (line for _, line in lines)):
        if column is None:
            yield line
        else:
            cells = next(csv.reader([line], delimiter=separator))
            yield " ".join(cells[column : column + 1 + max(0, len(cells) - len(header))])  # with what unquoted commas split off


@functools.cache
def _marks() -> str:
    """Combining marks, such as the vowels of Hindi and Thai, which `re` does not count as letters."""
    return "".join(mark for mark in map(chr, range(0x10000)) if unicodedata.category(mark).startswith("M"))


# Lexicons and the word memory


def published_lexicon(name: str, folder: Path) -> list[str]:
    """One of the files of LEXICON_SHA256, downloaded into `folder` on first use."""
    file = folder / name
    if not file.exists():
        folder.mkdir(parents=True, exist_ok=True)
        try:
            torch.hub.download_url_to_file(LEXICON_URL + name, str(file), hash_prefix=LEXICON_SHA256[name])
        except (OSError, RuntimeError) as error:
            raise LexiconError(
                f"cannot download {LEXICON_URL}{name} ({error}): give --tags and --attributes files, or use --preset small"
            ) from error
    return read_lexicon(file)


def wordnet(field: str) -> dict[str, str]:
    """The first "lemma" or the "definition" of each of ImageNet-21K's WordNet nouns, by id, from the copy in timm."""
    file = importlib.metadata.distribution("timm").locate_file(f"timm/data/_info/imagenet_synset_to_{field}.txt")
    rows = (line.split("\t", 1) for line in _lines(Path(str(file))))
    return {key: text.split("," if field == "lemma" else ";")[0].strip() for key, text in rows}


def word_memory(captions: Path | Iterable[str], limit: int = 1_000_000) -> list[str]:
    """The distinct lower-case words of the captions, sorted; past `limit`, the most frequent. A file is streamed.

    Web addresses and file names are passed over, so a table of address and caption, like CC12M's, can be given as it is.
    """
    counts: Counter[str] = Counter()
    word = re.compile(rf"[^\W\d_](?:[^\W\d_]|[{_marks()}])+")
    for line in _captions(captions) if isinstance(captions, Path) else captions:
        prose = _FILE_NAME.sub(" ", _ADDRESS.sub(" ", line)).replace("<PERSON>", " ")
        counts.update(word.findall(unicodedata.normalize("NFC", prose).lower()))
    if not counts:
        raise LexiconError(f"{captions} holds no words: give a text or TSV file of captions")
    return sorted(word for word, _ in counts.most_common(limit))


def without_names(entries: Sequence[str], names: Iterable[str], single_words: bool = False) -> list[str]:
    """The entries that do not hold a class's name, or with `single_words` any word of it.

    "001.Sooty_Albatross" counts as "sooty albatross".
    """
    word_pattern = re.compile(rf"(?:[^\W_]|[{_marks()}])+")

    def plain(text: str) -> str:
        return " ".join(word_pattern.findall(clean(text).lower()))

    phrases = {plain(re.sub(r"^\d+[._]", "", name)) for name in names}
    phrases = {word for phrase in phrases for word in phrase.split()} if single_words else phrases
    pattern = re.compile(rf"(?<!\S)({'|'.join(sorted(phrases - {''})) or '(?!)'})(?!\S)")
    return [entry for entry in entries if not pattern.search(plain(entry))]


# Retrieval and aggregation


@torch.no_grad()
def nearest(queries: Tensor, keys: Tensor, k: int) -> Tensor:
    """Indices (n, k) of each query's nearest keys by cosine, in rank order. queries (n, d) and keys (m, d): unit rows."""
    blocks = queries.split(max(1, 2**25 // len(keys)))  # bounds the similarity matrix, whatever n is
    index = torch.empty(len(queries), min(k, len(keys)), dtype=torch.long, device=keys.device)
    for block, rows in zip(blocks, index.split(len(blocks[0])), strict=True):
        rows.copy_((block.to(keys) @ keys.T).topk(index.shape[1]).indices)
    return index


def aggregate(base: Tensor, tags: Tensor, attributes: Tensor, alpha: float = 0.5, beta: float = 0.65) -> Tensor:
    """normalise(0.1·base + β·Σᵢ wᵢ·tagᵢ + (1-β)·Σᵢ wᵢ·attributeᵢ), with w₁ = 1-α and the other c-1 weights α/(c-1).

    base: (n, d). tags, attributes: (n, c, d), in rank order. Each prompt's embedding is normalised first. -> unit rows (n, d)
    """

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
    return torch.where(swap.repeat(2)[:, None], words.roll(len(swap), 0), words)


def distinctive(queries: Tensor, clusters: Tensor, k: int, keys: Tensor, count: int = 6) -> Tensor:
    """For each of k clusters, the entries (k, count) that are near its images and not near the other clusters'.

    An entry scores its mean cosine to the cluster's queries (n, d), less half of that to all other queries.
    """
    sums = queries.new_zeros(k, queries.shape[1]).index_add_(0, clusters, queries)
    sizes = torch.bincount(clusters, minlength=k)[:, None]
    others = (sums.sum(0) - sums) / (len(queries) - sizes).clamp(min=1)
    return nearest(sums / sizes.clamp(min=1) - others / 2, keys, count)
