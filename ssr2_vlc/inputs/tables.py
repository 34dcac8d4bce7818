"""Label, vocabulary, lexicon and caption files, as people write them and as spreadsheets save them."""

import csv
import functools
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ssr2_vlc.data import DataError
from ssr2_vlc.rta import ADDRESS, FILE_NAME, clean

Row = tuple[int, list[str]]  # the number of its first line, and its cells
LOOKED_AT = 200  # rows, for the separator and the header
NAME_HEADINGS = ("name", "label", "class", "tag", "attribute", "entry", "word", "term", "species", "category", "vocabulary")
CAPTION_HEADINGS = ("caption", "text", "description")
_SINGULAR = {"class": "class", "classes": "class", "entries": "entry", "categories": "category", "species": "species"}


def _lines(file: Path, errors: str = "strict") -> Iterator[str]:
    try:
        with file.open(encoding="utf-8-sig", errors=errors, newline="") as stream:
            for line in stream:
                if "\0" in line:  # UTF-16, or a workbook
                    raise UnicodeError
                yield line
    except UnicodeError as error:
        raise DataError(f"{file} is not UTF-8 text: save it as UTF-8, or as CSV UTF-8") from error
    except OSError as error:
        raise DataError(f"cannot read {file} ({error.strerror}): check the path") from error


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
        raise DataError(f"{file}, row {number} cannot be read ({error}): {cure}") from error


def heading(cell: str) -> str:
    """The word by which a column is known: "Class_Names" is "class", and "Common name" is "name"."""
    words = " ".join(re.findall(r"[^\W_]+", cell.casefold()))
    words = re.sub(r"^(common|english) |(?<=\w) (name|label)s?$", "", words)
    return _SINGULAR.get(words, words.removesuffix("s"))


def finder(folder: Path) -> Callable[[str], str]:
    """From a written path to the file, though its slashes, accents or letter case be another system's."""

    @functools.cache
    def listing(parent: str) -> dict[str, list[str]]:
        names = defaultdict(list)
        for name in os.listdir(parent) if os.path.isdir(parent) else ():
            names[clean(name).casefold()].append(name)
        return names

    def resolve(path: str) -> str:
        if os.path.lexists(path) or os.path.dirname(path) == path:
            return path
        parent, name = resolve(os.path.dirname(path)), os.path.basename(path)
        alike = listing(parent).get(clean(name).casefold(), [])
        matches = [other for other in alike if clean(other) == clean(name)] or alike
        return os.path.join(parent, matches[0] if len(matches) == 1 else name)

    def find(written: str) -> str:
        as_written = os.path.abspath(folder / os.path.expanduser(written))
        if os.path.lexists(as_written):
            return as_written
        found = resolve(os.path.abspath(folder / os.path.expanduser(written.replace("\\", "/"))))
        return found if os.path.lexists(found) else as_written

    return find


def _below_header(rows: Iterator[Row], headings: Sequence[str]) -> tuple[list[str], Iterator[Row]]:
    """The header's headings, if there is one, and the rows after it.

    Only a title, narrower or set apart, can stand above it, and none above a plain list's.
    """
    head = list(itertools.islice(rows, 5))
    for i, (number, cells) in enumerate(head):
        narrower = all(sum(map(bool, above)) < sum(map(bool, cells)) for _, above in head[:i])
        is_set_apart = sum(map(bool, cells)) > 1 and number > head[i - 1][0] + 1
        found = [heading(cell) for cell in cells]
        if set(found) & set(headings) and (narrower or is_set_apart):
            return found, itertools.chain(head[i + 1 :], rows)
    return [], itertools.chain(head, rows)


def _column_of_names(file: Path, header: list[str], rows: list[Row]) -> int:
    if header:
        return next(header.index(word) for word in NAME_HEADINGS if word in header)
    widths = [sum(map(bool, cells)) for _, cells in rows]
    if len(rows) > 2 and widths[0] == 1 and min(widths[1:]) > 1:
        raise DataError(f"{file}, row {rows[0][0]} looks like a title: delete it, or put a header `name` below it")
    numbered = min(widths) > 1 and all(cells[0].isdecimal() for _, cells in rows)
    return 1 if numbered else next(i for i, cell in enumerate(rows[0][1]) if cell)


def read_list(file: Path) -> list[str]:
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
    raise DataError(f"{file} is empty: write one entry a line")


def captions(file: Path) -> Iterator[str]:
    """The column headed `caption`, or else whole rows. Each line is read on its own, so a stray quote does no harm."""
    lines = ((number, "\t".join(cells)) for number, cells in read_table(file, "\t", quoted=False))
    head = dict(itertools.islice(lines, 5))
    separator = _separator(list(head.values()), "\t;|,", _has_columns)
    header, below = _below_header(((number, line.split(separator)) for number, line in head.items()), CAPTION_HEADINGS)
    first_lines = [head[number] for number, _ in below]
    with_address = [bool(ADDRESS.search(line) or FILE_NAME.search(line)) for line in first_lines]
    if any(with_address) and with_address == sorted(with_address):  # what stands above the addresses is a title
        first_lines = first_lines[with_address.index(True) :]

    column = next((header.index(word) for word in CAPTION_HEADINGS if word in header), None)
    for line in itertools.chain(first_lines, (line for _, line in lines)):
        if column is None:
            yield line
        else:
            cells = next(csv.reader([line], delimiter=separator))
            yield " ".join(cells[column : column + 1 + max(0, len(cells) - len(header))])  # with what unquoted commas split off
