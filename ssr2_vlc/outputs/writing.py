"""The files that a finished run gives its user."""

import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ssr2_vlc import files
from ssr2_vlc.config import default_folder, option
from ssr2_vlc.data import Split
from ssr2_vlc.datasets import Sets
from ssr2_vlc.discovery import Answers
from ssr2_vlc.discovery.asking import label_next
from ssr2_vlc.images import content_hash
from ssr2_vlc.photos import Collection
from ssr2_vlc.runs import FORMAT, Folder, cluster_names

from . import Outcome, report, scoring
from .naming import name_classes
from .previous import Previous

COLUMNS = ("path", "cluster", "name", "known", "confidence")
FURTHER_COLUMNS = ("outlier", "second", "duplicate_of")  # of discover.py and the adaptive recipe
SUGGESTED = 20  # photos to label next


def write_predictions(
    file: Path, paths: Sequence[str], answers: Answers, result: dict[str, Any], rows: Sequence[int], further: bool
) -> None:
    """These rows of the answers, under the names and numbers of a results.json. `further` adds the FURTHER_COLUMNS."""
    names, numbers, table = cluster_names(result), result["numbers"], []
    for row, (cluster, second, confidence, outlier, stand_in) in zip(
        rows, zip(*(x[rows].tolist() for x in answers), strict=True), strict=True
    ):
        cells = [paths[row], numbers[cluster], names[cluster], str(cluster < result["n_old"]).lower(), f"{confidence:.4f}"]
        if further:
            cells += [
                str(outlier).lower(),
                names[second] if second >= 0 else "",
                paths[stand_in] * (paths[stand_in] != paths[row]),
            ]
        table.append(cells)
    files.write_csv(file, COLUMNS + FURTHER_COLUMNS * further, table)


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
    return answers._replace(
        confidence=answers.confidence.masked_fill(is_labelled, 1),
        outliers=(answers.outliers | is_junk) & ~is_labelled,
    )


def _next_command(folder: Folder) -> list[str]:
    """The command that goes on from this run with a file of corrections."""
    settings = folder.settings
    script = "discover.py" if settings.script == "discover" else f"train_{settings.script}.py"
    installed = Path(sys.argv[0]).stem in ("gcd-discover", "train-ssr2", "train-vlc")
    command = [Path(sys.argv[0]).stem] if installed else ["python", script]
    command += ["--labelled", "labels.csv", "--unlabelled", settings.unlabelled, "--previous", str(folder.path)]
    command += ["--out", f"{folder.path}-next"] * (not folder.path.name.startswith(Path(default_folder(settings)).name))
    flags = folder.config["changes"] | {"vocabulary": settings.vocabulary, "method": settings.method}
    for name, value in flags.items():
        if isinstance(value, bool):
            command.append(option(name if value else f"no_{name}"))
        elif name not in ("previous", "num_classes") and (name, value) not in (("vocabulary", ""), ("method", settings.script)):
            command += [option(name), str(value)]
    return command


def _review(folder: Folder, split: Split, z: Tensor, answers: Answers, collection: Collection | None) -> report.Review:
    labels = torch.from_numpy(split.labels)
    is_open = (labels < 0) & ~answers.outliers & (answers.duplicate_of < 0)
    suggested = label_next(z, answers.confidence, labels, is_open, SUGGESTED).tolist()
    if not collection:
        return report.Review(suggested)
    marked = np.flatnonzero(collection.are_junk()).tolist()
    in_rows = {collection.hashes[split.paths[row]] for row in marked}
    junk = [path for path in collection.junk if collection.hashes[path] not in in_rows]
    return report.Review(suggested, marked, junk, collection.conflicts, _next_command(folder))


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
    for example in result.get("examples", []):
        example["path"] = split.paths[example["row"]]
    answers = _settled(split, outcome, hashes, collection)

    # Names and numbers
    names, words = name_classes(outcome.vocabulary, answers.clusters, outcome.k, split.old_classes)
    numbers = list(range(outcome.k))
    if previous:
        keep_names = not result["vocabulary"] or previous.result["vocabulary"] in (None, result["vocabulary"])
        numbers, names, result["since"] = previous.carry_over(answers.clusters, names, keep_names)
    by_number = dict(zip(numbers, names, strict=True))
    most = max(max(numbers) + 1, len(previous.names) if previous else 0)
    result |= {"names": [by_number.get(number, "") for number in range(most)], "numbers": numbers}

    # Tables
    predictions = folder.path / "predictions.csv"
    write_predictions(predictions, split.paths, answers, result, rows, further=bool(outcome.answers))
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
        files.write_csv(folder.path / "conflicts.csv", ("path", "label"), review.conflicts)

    n_sets = 3 if settings.inductive else 1  # all three, or the pool
    about_scored = {"hashes": hashes, "clusters": np.array(numbers)[answers.clusters], "labelled": split.labels >= 0}
    _write_embeddings(folder.path / "embeddings.npz", list(splits)[:n_sets], list(outcome.embeddings)[:n_sets], **about_scored)
    page = report.render(split, answers, z, words, result | {"names": names}, folder.log, skipped, review)
    files.write(folder.path / "report.html", page.encode(errors="replace"))
    files.write_json(folder.path / "results.json", result)
    shutil.rmtree(folder.path / "curves", ignore_errors=True)


def summary(folder: Path, result: dict[str, Any]) -> str:
    lines = [f"K = {result['k']} ({result['k_source']}): {result['n_old']} known and {result['k'] - result['n_old']} new classes"]
    if "k_range" in result and result["k_range"][0] < result["k_range"][1]:
        lines[0] += "; K is plausibly from {} to {}".format(*result["k_range"])
    if result.get("n_outliers") or result.get("n_duplicates"):
        lines.append(f"{result['n_outliers']:,} outliers, {result['n_duplicates']:,} near-duplicates")
    if since := result.get("since"):
        lines.append(f"since {since['run']}: {since['added_photos']:,} photos added, {since['moved_photos']:,} moved")
    if "text" in result.get("trust", {}) and "ingredients" in result:
        lines.append("trust: image {image:.2f}, text {text:.2f}".format(**result["trust"]))
    if result["all"] is not None:
        lines += [f"on {result['n_unlabelled']:,} images, {result['scored_on']}:", f"{'':26}{'All':>7}{'Old':>7}{'New':>7}"]
        scored = {result["settings"]["method"]: result, "baseline (frozen k-means)": result["baseline"]}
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
