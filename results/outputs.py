"""The files that a finished run gives its user, and the names of its clusters."""

import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import files
import report
import rta
from data import Split, content_hash
from discovery import Answers
from discovery.asking import label_next
from photos import Collection, Skipped
from run import FORMAT, Run
from settings import default_folder, option
from training import Outcome, Vocabulary

from .previous import Previous
from .scoring import ACCURACIES, against_truth, score

COLUMNS = ("path", "cluster", "name", "known", "confidence")
FURTHER_COLUMNS = ("outlier", "second", "duplicate_of")  # of discover.py and the adaptive recipe
SUGGESTED = 20  # photos to label next


class Context(NamedTuple):
    """What is known of a run's scored photos beside their labels."""

    hashes: Sequence[str]
    collection: Collection | None = None  # of a person's own photos
    previous: Previous | None = None


def name_clusters(
    vocabulary: Vocabulary | None, clusters: Tensor, k: int, old: Sequence[str]
) -> tuple[list[str], list[list[str]]]:
    """Each cluster's name and words. Larger new clusters choose first, and no two clusters share a name."""
    words: list[list[str]] = [[] for _ in range(k)]
    if vocabulary:
        found = rta.distinctive(vocabulary.queries, clusters, k, vocabulary.keys).tolist()
        words = [list(dict.fromkeys(vocabulary.entries[i].removeprefix(rta.TAG_PREFIX) for i in row)) for row in found]
    names, taken = [*old, *[""] * (k - len(old))], {name.casefold() for name in old}
    for cluster in (len(old) + torch.bincount(clusters, minlength=k)[len(old) :].argsort(descending=True, stable=True)).tolist():
        # A number tells more truth than the second-best word, which in a short vocabulary may be far off.
        stem = words[cluster][0] if words[cluster] else f"cluster {cluster}"
        names[cluster] = next(name for n in range(1, k + 2) if (name := stem + f" {n}" * (n > 1)).casefold() not in taken)
        taken.add(names[cluster].casefold())
    return names, words


def write_predictions(
    file: Path,
    paths: Sequence[str],
    clusters: Tensor,
    confidence: Tensor,
    names: Sequence[str],
    n_old: int,
    numbers: Sequence[int] = (),
    further: Sequence[Sequence[str]] = (),
) -> None:
    """`numbers` are what the clusters are called in the file, if not 0, 1, 2…; `further` has each row's FURTHER_COLUMNS."""
    numbers = numbers or range(len(names))
    rows = []
    for path, c, chance, more in zip(paths, clusters.tolist(), confidence.tolist(), further or [()] * len(paths), strict=True):
        rows.append((path, numbers[c], names[c], "true" if c < n_old else "false", f"{chance:.4f}", *more))
    files.write_csv(file, COLUMNS + FURTHER_COLUMNS * bool(further), rows)


def further_columns(answers: Answers, paths: Sequence[str], names: Sequence[str]) -> list[tuple[str, str, str]]:
    rows = zip(paths, answers.outliers.tolist(), answers.second.tolist(), answers.stand_ins.tolist(), strict=True)
    return [
        ("true" if outlier else "false", names[second] if second >= 0 else "", paths[stand_in] * (paths[stand_in] != path))
        for path, outlier, second, stand_in in rows
    ]


def write_embeddings(file: Path, splits: Sequence[Split], embeddings: Sequence[dict[str, Tensor]], **scored: Any) -> None:
    """`paths`, and each modality's unit rows in the same order. `scored` has further arrays, for the last split's rows."""
    paths = [path for split in splits for path in split.paths]
    once = np.sort(np.unique(paths, return_index=True)[1]) if splits[0].truth is None else np.arange(len(paths))
    arrays: dict[str, Any] = {"format": FORMAT, "paths": np.array(paths)[once]}
    for modality in embeddings[0]:
        arrays[modality] = torch.cat([part[modality] for part in embeddings]).numpy()[once]
    arrays |= {name: np.asarray(values)[once if len(splits) == 1 else ...] for name, values in scored.items()}
    with files.writing(file) as stream:
        np.savez(stream, **arrays)


def _settled(split: Split, outcome: Outcome, context: Context) -> Answers:
    """A label always wins: a loose copy of a labelled photo has its class, and one of a photo marked as junk is an outlier."""
    labels, rows = torch.from_numpy(split.labels), torch.arange(len(split.labels))
    answers = outcome.answers or Answers(outcome.clusters, torch.full_like(rows, -1), outcome.confidence, rows < 0, rows)
    answers = answers._replace(clusters=torch.where(labels >= 0, labels, answers.clusters))
    if not context.collection:
        return answers
    first: dict[str, int] = {}  # labelled rows come first
    original = torch.tensor([first.setdefault(content, row) for row, content in enumerate(context.hashes)])
    answers = Answers(*(column[original] for column in answers))
    is_labelled, is_junk = labels[original] >= 0, torch.tensor(context.collection.are_junk())
    return answers._replace(
        confidence=answers.confidence.masked_fill(is_labelled, 1),
        outliers=(answers.outliers | is_junk) & ~is_labelled,
    )


def _next_command(run: Run) -> list[str]:
    """The command that goes on from this run with a file of corrections."""
    settings = run.settings
    script = "discover.py" if settings.script == "discover" else f"train_{settings.script}.py"
    installed = Path(sys.argv[0]).stem in ("gcd-discover", "train-ssr2", "train-vlc")
    command = [Path(sys.argv[0]).stem] if installed else ["python", script]
    command += ["--labelled", "labels.csv", "--unlabelled", settings.unlabelled, "--previous", str(run.folder)]
    command += ["--out", f"{run.folder}-next"] * (not run.folder.name.startswith(Path(default_folder(settings)).name))
    flags = settings.changes() | {"vocabulary": settings.vocabulary, "method": settings.method}
    for name, value in flags.items():
        if isinstance(value, bool):
            command.append(option(name if value else f"no_{name}"))
        elif name not in ("previous", "num_classes") and (name, value) not in (("vocabulary", ""), ("method", settings.script)):
            command += [option(name), str(value)]
    return command


def _review(run: Run, split: Split, z: Tensor, answers: Answers, collection: Collection | None) -> report.Review:
    labels = torch.from_numpy(split.labels)
    is_open = (labels < 0) & ~answers.outliers & (answers.duplicate_of < 0)
    suggested = label_next(z, answers.confidence, labels, is_open, SUGGESTED).tolist()
    if not collection:
        return report.Review(answers.outliers, answers.stand_ins, suggested)
    marked = np.flatnonzero(collection.are_junk()).tolist()
    in_rows = {collection.hashes[split.paths[row]] for row in marked}
    junk = [path for path in collection.junk if collection.hashes[path] not in in_rows]
    return report.Review(answers.outliers, answers.stand_ins, suggested, marked, junk, collection.conflicts, _next_command(run))


def _scores(run: Run, split: Split, n_labelled: int, outcome: Outcome, skipped: Skipped, pool: Split) -> dict[str, Any]:
    settings, rows = run.settings, np.flatnonzero(split.labels < 0)
    result: dict[str, Any] = score(split, outcome.clusters[rows], rows) | {
        "k": outcome.k,
        "k_source": "estimated" if settings.num_classes == "auto" else "given",
        "clusters_in_use": len(outcome.clusters[rows].unique()),
        "seed": settings.seed,
        "n_labelled": n_labelled,
        "n_unlabelled": len(rows),
        "n_skipped": len(skipped),
        "scored_on": "the test split" if settings.inductive else "the unlabelled images of the training pool",
        "baseline": score(split, outcome.baseline[rows], rows),
    }
    result |= outcome.facts | run.config
    if "k_by_rule" in result:
        result["k_by_rule"] = {rule: {"k": k} for rule, k in result["k_by_rule"].items()}
    if split.truth is not None:
        result |= against_truth(run, split, pool, outcome)
    for example in result.get("examples", []):
        example["path"] = split.paths[example["row"]]
    return result


def finish(
    run: Run,
    split: Split,
    n_labelled: int,
    outcome: Outcome,
    skipped: Skipped,
    unscored: Sequence[Split] = (),
    context: Context | None = None,
) -> None:
    """results.json is written last: a folder that has it is finished.

    `split` is the set that is scored. Where that is not the pool, `unscored` holds the pool and the validation set.
    """
    context = context or Context([content_hash(source) for source in split.sources])
    folder, n_old, rows = run.folder, len(split.old_classes), np.flatnonzero(split.labels < 0)
    result = _scores(run, split, n_labelled, outcome, skipped, unscored[0] if unscored else split)
    answers = _settled(split, outcome, context)

    # Names and numbers
    if outcome.naming:
        names, words = outcome.naming(split.old_classes)
    else:
        names, words = name_clusters(outcome.vocabulary, answers.clusters, outcome.k, split.old_classes)
    numbers = list(range(outcome.k))
    result["vocabulary"] = run.settings.vocabulary and content_hash(run.settings.vocabulary)
    if previous := context.previous:
        keep_names = result["vocabulary"] in ("", previous.result.get("vocabulary", result["vocabulary"]))
        numbers, names, result["since"] = previous.carry_over(answers.clusters, names, keep_names)
    by_number = dict(zip(numbers, names, strict=True))
    most = max(max(numbers) + 1, len(previous.names) if previous else 0)
    result |= {"names": [by_number.get(number, "") for number in range(most)], "numbers": numbers, "n_old": n_old}

    # Tables
    paths = [split.paths[row] for row in rows]
    further = []
    if outcome.answers:
        columns = further_columns(answers, split.paths, names)
        further = [columns[row] for row in rows]
        result |= {"n_outliers": int(answers.outliers[rows].sum()), "n_duplicates": sum(bool(cells[2]) for cells in further)}
    predictions = folder / "predictions.csv"
    write_predictions(predictions, paths, answers.clusters[rows], answers.confidence[rows], names, n_old, numbers, further)
    result["predictions"] = content_hash(str(predictions))
    review = _review(run, split, outcome.embeddings["image"], answers, context.collection)
    guesses = [(split.paths[row], "", names[answers.clusters[row]]) for row in review.label_next]
    files.write_csv(folder / "label_next.csv", ("path", "label", "guess"), guesses)
    if skipped:
        files.write_csv(folder / "skipped.csv", ("path", "reason"), skipped)
    if review.conflicts:
        files.write_csv(folder / "conflicts.csv", ("path", "label"), review.conflicts)

    write_embeddings(
        folder / "embeddings.npz",
        [*unscored, split] if outcome.unscored else [split],
        [*outcome.unscored, outcome.embeddings],
        hashes=context.hashes,
        clusters=np.array(numbers)[answers.clusters],
        labelled=split.labels >= 0,
    )
    z, shown = outcome.embeddings["image"], result | {"names": names}
    page = report.render(split, answers.clusters, answers.confidence, z, words, shown, run.log, skipped, review)
    files.write(folder / "report.html", page.encode(errors="replace"))
    files.write_json(folder / "results.json", result)
    shutil.rmtree(folder / "curves", ignore_errors=True)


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
                f"{name:26}" + "".join("      -" if scores[key] is None else f"{scores[key]:7.1f}" for key in ACCURACIES[:3])
            )
    return "\n".join([*lines, f"open {folder / 'report.html'}"])
