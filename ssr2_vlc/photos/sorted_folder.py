"""The folder of sorted photos, in the rounds whose labels come from a report's saved table.

The table cannot know what the person has done in that folder since, so the folder is compared with how it was then.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ssr2_vlc import files
from ssr2_vlc.inputs.labels import JUNK, OUTLIERS, UNLABELLED
from ssr2_vlc.storage import FORMAT
from ssr2_vlc.system import say

FILE = "sorted.json"  # in a run's folder
Classes = dict[str, list[str]]  # by a photo's hash, the class folders that hold it
Labels = Sequence[tuple[str, str]]  # paths and labels


class SortedFolder(NamedTuple):
    path: str
    now: Classes | None  # as a run has found it. None if that run kept no record
    before: Classes | None = None  # as the run whose report saved that run's table found it

    def save(self, run: Path) -> None:
        files.write_json(run / FILE, {"format": FORMAT, **self._asdict()})


def of_run(run: Path, result: Mapping[str, Any], table: str) -> SortedFolder | None:
    """The sorted folder of a finished run, if it has one, with `now` as it was when this table's report was made."""
    labelled = result["settings"]["labelled"]
    if not (run / FILE).exists():
        return SortedFolder(labelled, None) if Path(labelled).is_dir() else None
    stored = json.loads((run / FILE).read_bytes())
    return SortedFolder(stored["path"], stored["before" if Path(table).name == Path(labelled).name else "now"])


def classes(labels: Labels, hashes: Mapping[str, str]) -> Classes:
    found = defaultdict(set)
    for path, label in labels:
        if path in hashes:
            found[hashes[path]].add(label)
    return {content: sorted(names) for content, names in found.items()}


def _successors(before: Classes, now: Classes) -> dict[str, str]:
    """For each class of `before`, the class that has most of its photos in `now`."""
    votes: dict[str, Counter[str]] = defaultdict(Counter)
    for content, names in before.items():
        for name in names:
            votes[name].update(other for other in now.get(content, ()) if other.casefold() not in (JUNK, OUTLIERS, UNLABELLED))
    return {name: counts.most_common(1)[0][0] for name, counts in votes.items() if counts}


def _names(photos: Classes) -> set[str]:
    return {name for names in photos.values() for name in names}


def merge(table: Labels, in_folder: Labels, hashes: Mapping[str, str], before: Classes | None) -> list[tuple[str, str]]:
    """The table's labels, with the folder's changes since `before`: renamed classes, and photos that were added or moved."""
    now = classes(in_folder, hashes)
    if before is None:
        before = {content: now[content] for content in classes(table, hashes) if content in now}
    gone, added = _names(before) - _names(now), _names(now) - _names(before)
    renamed = {old: new for old, new in _successors(before, now).items() if old in gone and new in added}
    before = {content: sorted({renamed.get(name, name) for name in names}) for content, names in before.items()}
    table = [(path, renamed.get(label, label)) for path, label in table]
    for old, new in renamed.items():
        say(f"the sorted folder {old!r} is now called {new!r}")

    # A class that was renamed or merged in the report has another name than its folder.
    spellings = {label.casefold(): label for _, label in table}
    successors = _successors(before, classes(table, hashes))
    changed = {content for content, names in now.items() if names != before.get(content)}
    if changed:
        say(f"{len(changed):,} photos were added to the sorted folder or moved in it, and are labelled by it")
    merged = [(path, label) for path, label in table if hashes.get(path) not in changed]
    for path, name in in_folder:
        if hashes.get(path) in changed:
            merged.append((path, spellings.get(name.casefold()) or successors.get(name, name)))
    return sorted(set(merged), key=lambda pair: pair[::-1])
