"""The files that a finished run gives its user."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ssr2_vlc import files, system
from ssr2_vlc.data import Split
from ssr2_vlc.discovery.fitting import Answers
from ssr2_vlc.discovery.suggestions import label_next
from ssr2_vlc.inputs.images import content_hash
from ssr2_vlc.inputs.run_data import RunData
from ssr2_vlc.run import init_from, report, scoring
from ssr2_vlc.run.benchmark import Benchmark
from ssr2_vlc.run.folder import Folder
from ssr2_vlc.run.naming import name_classes
from ssr2_vlc.run.outcome import Outcome
from ssr2_vlc.storage import FORMAT, cluster_names, read_json

COLUMNS = ("path", "cluster", "name", "known", "confidence")
FURTHER_COLUMNS = ("outlier", "second", "duplicate_of")  # of a result that discovery/ has clustered
SUGGESTED = 20  # photos to label next


def prediction_rows(paths: Sequence[str], answers: Answers, result: dict[str, Any], further: bool) -> list[dict[str, Any]]:
    """Each image's answer, under the names and numbers of a results.json. `further` adds the FURTHER_COLUMNS."""
    names, numbers, rows = cluster_names(result), result["numbers"], []
    for path, cluster, second, confidence, outlier, representative in zip(paths, *(x.tolist() for x in answers), strict=True):
        row = dict(zip(COLUMNS, [path, numbers[cluster], names[cluster], cluster < result["n_old"], confidence], strict=True))
        if further:
            duplicate_of = paths[representative] if paths[representative] != path else ""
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


def _arrays(data: RunData, outcome: Outcome, answers: Answers, numbers: list[int], inductive: bool) -> dict[str, np.ndarray]:
    """For embeddings.npz: `paths`, each modality's unit rows in the same order, and what is known of the scored images."""
    n_sets = 3 if inductive else 1  # all three, or the pool
    arrays = {"paths": np.array([path for split in data.splits[:n_sets] for path in split.paths])}
    for modality in outcome.embeddings.pool:
        arrays[modality] = torch.cat([part[modality] for part in outcome.embeddings[:n_sets]]).numpy()
    return arrays | {
        "hashes": np.array(data.images.scored.hashes),
        "clusters": np.array(numbers)[answers.clusters.numpy()],
        "labelled": data.splits.scored.labels >= 0,
        "outliers": answers.outliers.numpy(),
        "stand_ins": answers.representatives.numpy(),
    }


def _named(source: Benchmark, outcome: Outcome, vocabulary: str) -> tuple[Answers, dict[str, Any], list[list[str]]]:
    """The answers with the labelled images in their classes, the names and numbers for results.json, and each class's words."""
    split = source.data.splits.scored
    labels = torch.from_numpy(split.labels)
    answers = outcome.answers._replace(clusters=torch.where(labels >= 0, labels, outcome.answers.clusters))
    if not outcome.is_discovered:  # only discovery questions a label
        answers = answers._replace(confidence=answers.confidence.masked_fill(labels >= 0, 1))
    names, words = name_classes(outcome.vocabulary, answers.clusters, outcome.k, split.old_classes)
    answers, carried_over = source.carry_over(answers, names, vocabulary)
    return answers, {"names": names, "numbers": list(range(len(names))), "n_old": len(split.old_classes)} | carried_over, words


def _to_label_next(split: Split, z: Tensor, answers: Answers, review: report.Review) -> list[int]:
    labels, is_distinct = torch.from_numpy(split.labels), answers.duplicate_of < 0
    questioned = ((labels >= 0) & is_distinct & (answers.confidence < 1)).nonzero()[: SUGGESTED // 2, 0].tolist()
    is_open = (labels < 0) & is_distinct  # outliers too, which may be the first of a new class
    is_open[list(review.marked)] = False
    return questioned + label_next(z, answers.confidence, labels, is_open, SUGGESTED - len(questioned)).tolist()


def draft(folder: Folder[Any], outcome: Outcome) -> None:
    """predictions.csv, in which a class that has no name yet goes by its number."""
    answers, entries, _ = _named(folder.source, outcome, "")
    table = prediction_rows(folder.source.data.splits.scored.paths, answers, entries, further=True)
    write_predictions(folder.path / "predictions.csv", folder.source.predictions(table))


def finish(folder: Folder[Any], outcome: Outcome) -> None:
    """Score the outcome, and write the run's files. results.json is the last: a folder that has it is finished."""
    system.on_first(lambda: folder.with_room(lambda: _write(folder, outcome)))


def _write(folder: Folder[Any], outcome: Outcome) -> None:
    settings, source, z = folder.settings, folder.source, outcome.embeddings.scored["image"]
    splits, split = source.data.splits, source.data.splits.scored
    rows, review = source.data.scored_rows(), source.review(folder.path)
    result = scoring.scores(folder.path, splits, rows, outcome) | folder.config
    result |= {
        "k": outcome.k,
        "k_source": "estimated" if settings.num_classes == "auto" else "given",
        "seed": settings.seed,
        "n_labelled": int((splits.pool.labels >= 0).sum()),
        "n_unlabelled": len(rows),
        "official": source.data.is_official,
        "pool": source.data.pool_hash,
        "n_skipped": len(review.skipped),
        "scored_on": "the test split" if settings.inductive else "the unlabelled images of the training pool",
        "vocabulary": settings.vocabulary and content_hash(settings.vocabulary),
    }
    if settings.epochs and not outcome.is_discovered:  # discovery's classes may be of any size
        result["collapsed"] = scoring.has_collapsed(outcome.answers.clusters, z, outcome.k)
    for example in result.get("examples", []):
        example["path"] = split.paths[example["row"]]

    # Names and numbers
    answers, entries, words = _named(source, outcome, result["vocabulary"])
    result |= entries
    names, numbers = cluster_names(result), result["numbers"]
    if folder.finished:  # and is being renamed, after corrections may have been made under the names that it had
        before = read_json(folder.path / "results.json")
        result["former_names"] = [*before.get("former_names", []), before["names"]]

    # Tables
    predictions = folder.path / "predictions.csv"
    table = prediction_rows(split.paths, answers, result, further=outcome.is_discovered)
    _add_truth(table, split)
    write_predictions(predictions, source.predictions(table))
    result["predictions"] = content_hash(str(predictions))
    if outcome.is_discovered:
        result["n_outliers"] = int(answers.outliers[rows].sum())
        result["n_duplicates"] = int((answers.duplicate_of[rows] >= 0).sum())
    review = review._replace(label_next=_to_label_next(split, z, answers, review))
    guesses = [(split.paths[row], "", names[answers.clusters[row]]) for row in review.label_next]
    files.write_csv(folder.path / "label_next.csv", ("path", "label", "guess"), guesses)

    arrays = source.arrays(_arrays(source.data, outcome, answers, numbers, settings.inductive))
    arrays["labelled_hashes"] = np.array(source.data.labelled_hashes())
    with files.writing(folder.path / "embeddings.npz") as stream:
        np.savez(stream, allow_pickle=False, format=FORMAT, **arrays)
    page = report.render(split, answers, z, words, result | {"names": names}, folder.log, review)
    files.write(folder.path / "report.html", page.encode(errors="replace"))
    files.write_json(folder.path / "results.json", result)
    shutil.rmtree(folder.path / "curves", ignore_errors=True)
    (folder.path / init_from.COPY).unlink(missing_ok=True)


def summary(folder: Path, result: dict[str, Any]) -> str:
    lines = [f"K = {result['k']} ({result['k_source']}): {result['n_old']} known and {result['k'] - result['n_old']} new classes"]
    if "k_range" in result and result["k_range"][0] < result["k_range"][1]:
        lines[0] += "; K is plausibly from {} to {}".format(*result["k_range"])
    if 0 < result["clusters_in_use"] < result["k"]:
        lines.append(f"the unlabelled images are in {result['clusters_in_use']} of those {result['k']} clusters")
    if doubt := report.doubt(result):
        lines.append(doubt)
    if result.get("collapsed"):
        lines.append("training has collapsed: it no longer tells the images apart. Lower --lr and --encoder-lr")
    if result.get("n_outliers") or result.get("n_duplicates"):
        lines.append(f"{result['n_outliers']:,} outliers, {result['n_duplicates']:,} near-duplicates")
    if since := result.get("since"):
        lines.append(f"since {since['run']}: {since['added_photos']:,} photos added, {since['moved_photos']:,} moved")
    if len(set(result.get("trust", {}).values())) > 1:
        lines.append("trust: image {image:.2f}, text {text:.2f}".format(**result["trust"]))
    if result["all"] is not None:
        lines += [f"on {result['n_unlabelled']:,} images, {result['scored_on']}:", f"{'':26}{'All':>7}{'Old':>7}{'New':>7}"]
        scored = {result["settings"]["method"]: result} | report.compared(result)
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
