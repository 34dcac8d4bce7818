"""The files that a finished run gives its user."""

import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ssr2_vlc import files, source
from ssr2_vlc.data import Split
from ssr2_vlc.datasets import Sets
from ssr2_vlc.discovery import Answers
from ssr2_vlc.discovery.asking import label_next
from ssr2_vlc.images import content_hash
from ssr2_vlc.photos import Collection
from ssr2_vlc.runs import FORMAT, Folder, cluster_names, read_json

from . import Outcome, report, scoring
from .naming import name_classes
from .previous import Previous

COLUMNS = ("path", "cluster", "name", "known", "confidence")
FURTHER_COLUMNS = ("outlier", "second", "duplicate_of")  # of discover.py and the adaptive recipe
SUGGESTED = 20  # photos to label next


def prediction_rows(paths: Sequence[str], answers: Answers, result: dict[str, Any], further: bool) -> list[dict[str, Any]]:
    """Each image's answer, under the names and numbers of a results.json. `further` adds the FURTHER_COLUMNS."""
    names, numbers, rows = cluster_names(result), result["numbers"], []
    for path, cluster, second, confidence, outlier, stand_in in zip(paths, *(x.tolist() for x in answers), strict=True):
        row = dict(zip(COLUMNS, [path, numbers[cluster], names[cluster], cluster < result["n_old"], confidence], strict=True))
        if further:
            duplicate_of = paths[stand_in] if paths[stand_in] != path else ""
            row |= zip(FURTHER_COLUMNS, [outlier, names[second] if second >= 0 else "", duplicate_of], strict=True)
        rows.append(row)
    return rows


def write_predictions(file: Path, rows: Sequence[dict[str, Any]]) -> None:
    def written(value: object) -> object:
        if isinstance(value, bool):
            return str(value).lower()
        return f"{value:.4f}" if isinstance(value, float) else value

    files.write_csv(file, list(rows[0]), (map(written, row.values()) for row in rows))


def _add_truth(rows: list[dict[str, Any]], split: Split) -> None:
    classes = [*split.old_classes, *split.new_classes]
    for i, row in enumerate(rows):
        if split.truth is not None:
            row["true_class"] = classes[split.truth[i]]
        if split.groups is not None:
            row["group"] = str(split.groups[i])


def _write_embeddings(file: Path, splits: Sequence[Split], embeddings: Sequence[dict[str, Tensor]], **scored: Any) -> None:
    """`paths`, and each modality's unit rows in the same order. `scored` has further arrays, for the last split's rows."""
    paths = [path for split in splits for path in split.paths]
    once = np.sort(np.unique(paths, return_index=True)[1]) if splits[0].truth is None else np.arange(len(paths))
    arrays: dict[str, Any] = {"format": FORMAT, "paths": np.array(paths)[once]}
    for modality in embeddings[0]:
        arrays[modality] = torch.cat([part[modality] for part in embeddings]).numpy()[once]
    arrays |= {name: np.asarray(values)[once if len(splits) == 1 else ...] for name, values in scored.items()}
    with files.writing(file) as stream:
        np.savez(stream, **arrays)


def _settled(split: Split, outcome: Outcome, hashes: Sequence[str], collection: Collection | None) -> Answers:
    """A label always wins: a loose copy of a labelled photo has its class, and one of a photo marked as junk is an outlier."""
    labels = torch.from_numpy(split.labels)
    answers = outcome.answers or Answers.plain(outcome.clusters, outcome.confidence)
    answers = answers._replace(clusters=torch.where(labels >= 0, labels, answers.clusters))
    if not collection:
        return answers
    first: dict[str, int] = {}  # labelled rows come first
    original = torch.tensor([first.setdefault(content, row) for row, content in enumerate(hashes)])
    answers = Answers(*(column[original] for column in answers))
    is_labelled, is_junk = labels[original] >= 0, torch.tensor(collection.are_junk())
    # A photo that was marked as junk is no frame of a burst that was not, and the other way round.
    stand_ins = answers.stand_ins.where(is_junk == is_junk[answers.stand_ins], original)
    return answers._replace(
        confidence=answers.confidence.masked_fill(is_labelled, 1),
        outliers=(answers.outliers | is_junk) & ~is_labelled,
        stand_ins=stand_ins,
    )


def shell_line(program: str, arguments: Sequence[str], windows: bool = os.name == "nt") -> str:
    """PowerShell takes a line that starts with a quote for a string, so on Windows only the program's folders are quoted."""
    if not windows:
        return shlex.join([program, *arguments])

    def quoted(text: str) -> str:
        return text if re.fullmatch(r"[\w.:\\-]+", text) else f'"{text}"'

    return " ".join(["\\".join(map(quoted, program.split("\\"))), *map(quoted, arguments)])


def _next_command(folder: Folder) -> str:
    """It works from any folder, and takes its other flags from this run."""
    name = "discover" if folder.settings.script == "discover" else f"train_{folder.settings.script}"
    is_installed = (source.ROOT / "__init__.py").exists()
    script = ["-m", f"ssr2_vlc.{name}"] if is_installed else [str(source.ROOT / f"{name}.py")]
    return shell_line(sys.executable, [*script, "--previous", str(folder.path)])


def _review(folder: Folder, split: Split, z: Tensor, answers: Answers, collection: Collection | None) -> report.Review:
    labels = torch.from_numpy(split.labels)
    is_open = (labels < 0) & (answers.duplicate_of < 0)  # outliers too, which may be the first of a new class
    if collection:
        is_open &= ~torch.tensor(collection.are_junk())
    suggested = label_next(z, answers.confidence, labels, is_open, SUGGESTED).tolist()
    if not collection:
        return report.Review(suggested)
    row_of = {collection.hashes[path]: row for row, path in enumerate(split.paths)}
    return report.Review(
        suggested,
        marked=np.flatnonzero(collection.are_junk()).tolist(),
        junk=[path for path in collection.junk if collection.hashes[path] not in row_of],
        conflicts=[(path, label, row_of[collection.hashes[path]]) for path, label in collection.conflicts],
        missing=collection.missing,
        command=_next_command(folder),
    )


def _numbered(names: list[str], clusters: Tensor, previous: Previous | None, vocabulary: str) -> dict[str, Any]:
    """The "names", "numbers" and "since" of results.json. `vocabulary` is the hash of that file, if there is one."""
    if not previous:
        return {"names": names, "numbers": list(range(len(names)))}
    keep_names = not vocabulary or previous.result["vocabulary"] in (None, vocabulary)
    numbers, names, since = previous.carry_over(clusters, names, keep_names)
    by_number = dict(zip(numbers, names, strict=True))
    most = max(max(numbers) + 1, len(previous.names))
    return {"names": [by_number.get(number, "") for number in range(most)], "numbers": numbers, "since": since}


def draft(
    folder: Folder,
    split: Split,
    hashes: Sequence[str],
    outcome: Outcome,
    collection: Collection | None,
    previous: Previous | None,
) -> None:
    """predictions.csv, in which a class that has no name yet goes by its number."""
    answers = _settled(split, outcome, hashes, collection)
    names = name_classes(None, answers.clusters, outcome.k, split.old_classes)[0]
    result = _numbered(names, answers.clusters, previous, "") | {"n_old": len(split.old_classes)}
    table = prediction_rows(split.paths, answers, result, further=True)
    write_predictions(folder.path / "predictions.csv", [table[row] for row in np.flatnonzero(split.labels < 0)])


def finish(
    folder: Folder,
    splits: Sets[Split],
    hashes: Sequence[str],
    outcome: Outcome,
    collection: Collection | None,
    previous: Previous | None,
) -> None:
    """results.json is written last: a folder that has it is finished. `hashes` are the scored images'."""
    settings, split, z = folder.settings, splits.scored, outcome.embeddings.scored["image"]
    rows, skipped = np.flatnonzero(split.labels < 0).tolist(), collection.skipped if collection else []
    result = scoring.scores(folder.path, splits, outcome) | folder.config
    result |= {
        "k": outcome.k,
        "k_source": "estimated" if settings.num_classes == "auto" else "given",
        "seed": settings.seed,
        "n_old": len(split.old_classes),
        "n_labelled": int((splits.pool.labels >= 0).sum()),
        "n_unlabelled": len(rows),
        "n_skipped": len(skipped),
        "scored_on": "the test split" if settings.inductive else "the unlabelled images of the training pool",
        "vocabulary": settings.vocabulary and content_hash(settings.vocabulary),
    }
    if settings.epochs and not outcome.answers:  # discovery's classes may be of any size
        result["collapsed"] = scoring.has_collapsed(outcome.clusters, z, outcome.k)
    for example in result.get("examples", []):
        example["path"] = split.paths[example["row"]]
    answers = _settled(split, outcome, hashes, collection)
    if collection:
        result["other_paths"] = collection.other_paths

    # Names and numbers
    names, words = name_classes(outcome.vocabulary, answers.clusters, outcome.k, split.old_classes)
    if previous:
        answers = answers._replace(confidence=previous.as_guesses(answers.clusters, answers.confidence))
        result["anchored"] = previous.anchored
    result |= _numbered(names, answers.clusters, previous, result["vocabulary"])
    names, numbers = cluster_names(result), result["numbers"]
    if folder.finished:  # and is being renamed, after corrections may have been made under the names that it had
        before = read_json(folder.path / "results.json")
        result["former_names"] = [*before.get("former_names", []), before["names"]]

    # Tables
    predictions = folder.path / "predictions.csv"
    table = prediction_rows(split.paths, answers, result, further=bool(outcome.answers))
    _add_truth(table, split)
    write_predictions(predictions, [table[row] for row in rows])
    result["predictions"] = content_hash(str(predictions))
    if outcome.answers:
        result["n_outliers"] = int(answers.outliers[rows].sum())
        result["n_duplicates"] = sum(split.paths[answers.stand_ins[row]] != split.paths[row] for row in rows)
    review = _review(folder, split, z, answers, collection)
    guesses = [(split.paths[row], "", names[answers.clusters[row]]) for row in review.label_next]
    files.write_csv(folder.path / "label_next.csv", ("path", "label", "guess"), guesses)
    if skipped:
        files.write_csv(folder.path / "skipped.csv", ("path", "reason"), skipped)
    if review.conflicts:
        files.write_csv(folder.path / "conflicts.csv", ("path", "label"), (conflict[:2] for conflict in review.conflicts))

    n_sets = 3 if settings.inductive else 1  # all three, or the pool
    about_scored = {"hashes": hashes, "clusters": np.array(numbers)[answers.clusters], "labelled": split.labels >= 0}
    if collection:
        about_scored["pictures"] = collection.pictures()
    _write_embeddings(folder.path / "embeddings.npz", list(splits)[:n_sets], list(outcome.embeddings)[:n_sets], **about_scored)
    page = report.render(split, answers, z, words, result | {"names": names}, folder.log, skipped, review)
    files.write(folder.path / "report.html", page.encode(errors="replace"))
    files.write_json(folder.path / "results.json", result)
    shutil.rmtree(folder.path / "curves", ignore_errors=True)


def summary(folder: Path, result: dict[str, Any]) -> str:
    lines = [f"K = {result['k']} ({result['k_source']}): {result['n_old']} known and {result['k'] - result['n_old']} new classes"]
    if "k_range" in result and result["k_range"][0] < result["k_range"][1]:
        lines[0] += "; K is plausibly from {} to {}".format(*result["k_range"])
    if result["clusters_in_use"] < result["k"]:
        lines.append(f"the unlabelled images are in {result['clusters_in_use']} of those {result['k']} clusters")
    if result.get("collapsed"):
        lines.append("training has collapsed: it no longer tells the images apart. Lower --lr and --encoder-lr")
    if result.get("n_outliers") or result.get("n_duplicates"):
        lines.append(f"{result['n_outliers']:,} outliers, {result['n_duplicates']:,} near-duplicates")
    if since := result.get("since"):
        lines.append(f"since {since['run']}: {since['added_photos']:,} photos added, {since['moved_photos']:,} moved")
    if "text" in result.get("trust", {}) and "ingredients" in result:
        lines.append("trust: image {image:.2f}, text {text:.2f}".format(**result["trust"]))
    if result["all"] is not None:
        lines += [f"on {result['n_unlabelled']:,} images, {result['scored_on']}:", f"{'':26}{'All':>7}{'Old':>7}{'New':>7}"]
        scored = {result["settings"]["method"]: result} | scoring.compared(result)
        if result["settings"].get("split"):
            scored |= {"class-balanced": result["balanced"]}
            scored |= {f"group {name}": scores for name, scores in result.get("groups", {}).items()}
        scored |= {
            f"{key.replace('_k', ' K')} = {result[key]['k']}": result[key] for key in ("true_k", "estimated_k") if key in result
        }
        for rule, scores in result.get("k_by_rule", {}).items():
            if rule != result["settings"].get("k_rule", "silhouette"):
                scored[f"by {rule}, K = {scores['k']}"] = scores
        for name, scores in scored.items():
            lines.append(
                f"{name:26}"
                + "".join("      -" if scores[key] is None else f"{scores[key]:7.1f}" for key in ("all", "old", "new"))
            )
    return "\n".join([*lines, f"open {folder / 'report.html'}"])
