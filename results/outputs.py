"""The files that a finished run gives its user, and the names of its clusters."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import files
import report
import rta
from data import Split
from photos import Skipped
from run import FORMAT, Run
from training import Outcome, Vocabulary

from .scoring import ACCURACIES, against_truth, score

COLUMNS = ("path", "cluster", "name", "known", "confidence")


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
    file: Path, paths: Sequence[str], clusters: Tensor, confidence: Tensor, names: Sequence[str], n_old: int
) -> None:
    rows = zip(paths, clusters.tolist(), confidence.tolist(), strict=True)
    files.write_csv(file, COLUMNS, ((path, c, names[c], "true" if c < n_old else "false", f"{p:.4f}") for path, c, p in rows))


def write_embeddings(file: Path, splits: Sequence[Split], embeddings: Sequence[dict[str, Tensor]]) -> None:
    """`paths`, and each modality's unit rows in the same order."""
    arrays: dict[str, Any] = {"format": FORMAT, "paths": [path for split in splits for path in split.paths]}
    for modality in embeddings[0]:
        arrays[modality] = torch.cat([part[modality] for part in embeddings]).numpy()
    with files.writing(file) as stream:
        np.savez(stream, **arrays)


def finish(run: Run, split: Split, n_labelled: int, outcome: Outcome, skipped: Skipped, unscored: Sequence[Split] = ()) -> None:
    """results.json is written last: a folder that has it is finished.

    `split` is the set that is scored. Where that is not the pool, `unscored` holds the pool and the validation set.
    """
    settings, folder, n_old = run.settings, run.folder, len(split.old_classes)
    rows = np.flatnonzero(split.labels < 0)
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
        result |= against_truth(run, split, unscored[0] if unscored else split, outcome)
    for example in result.get("examples", []):
        example["path"] = split.paths[example["row"]]

    labels = torch.from_numpy(split.labels)
    clusters = torch.where(labels >= 0, labels, outcome.clusters)
    result["names"], words = name_clusters(outcome.vocabulary, clusters, outcome.k, split.old_classes)
    result["n_old"] = n_old
    paths = [split.paths[row] for row in rows]
    write_predictions(folder / "predictions.csv", paths, clusters[rows], outcome.confidence[rows], result["names"], n_old)
    embedded = [*unscored, split] if outcome.unscored else [split]
    write_embeddings(folder / "embeddings.npz", embedded, [*outcome.unscored, outcome.embeddings])
    if skipped:
        files.write_csv(folder / "skipped.csv", ("path", "reason"), skipped)
    page = report.render(split, clusters, outcome.confidence, outcome.embeddings["image"], words, result, run.log, skipped)
    files.write(folder / "report.html", page.encode(errors="replace"))
    files.write_json(folder / "results.json", result)
    shutil.rmtree(folder / "curves", ignore_errors=True)


def summary(folder: Path, result: dict[str, Any]) -> str:
    lines = [f"K = {result['k']} ({result['k_source']}): {result['n_old']} known and {result['k'] - result['n_old']} new classes"]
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
