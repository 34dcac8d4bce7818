"""The end of a run: names for the clusters, the only scoring against hidden labels, and the files that the user gets."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import eval as metrics
import files
import report
import rta
from cluster import sample
from data import Split
from photos import Skipped
from run import Run, load, save
from training import Outcome, Vocabulary

MEASURED = 3000  # unlabelled images that the embedding measures and figures are computed on
COLUMNS = ("path", "cluster", "name", "known", "confidence")
ACCURACIES = ("all", "old", "new", "nmi", "ari")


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


def _score(split: Split, clusters: Tensor, rows: np.ndarray) -> dict[str, float | None]:
    """`clusters` are those of `rows`."""
    if split.truth is None:
        return dict.fromkeys(ACCURACIES)
    return metrics.scores(split.truth[rows], clusters.numpy(), split.truth[rows] < len(split.old_classes))


def _curves(folder: Path, split: Split, truth: np.ndarray) -> list[dict[str, Any]]:
    curves = []
    for file in sorted(folder.glob("*.safetensors")):
        kept = load(file, "delete it")[0]
        rows = kept.pop("rows").numpy()
        scores = _score(split, kept.pop("clusters"), rows)
        curves.append(
            {
                "epoch": int(file.stem),
                **scores,
                **{f"rho_{m}": metrics.same_class(x.numpy(), truth[rows]) for m, x in kept.items()},
            }
        )
    return curves


def finish(run: Run, split: Split, n_labelled: int, outcome: Outcome, skipped: Skipped) -> None:
    """results.json is written last: a folder that has it is finished."""
    s, folder, n_old, truth = run.s, run.folder, len(split.old_classes), split.truth
    rows = np.flatnonzero(split.labels < 0)
    given = s.num_classes != "auto"
    result: dict[str, Any] = _score(split, outcome.clusters[rows], rows) | {
        "k": outcome.k,
        "k_source": "given" if given else "estimated",
        "clusters_in_use": len(outcome.clusters[rows].unique()),
        "seed": s.seed,
        "n_labelled": n_labelled,
        "n_unlabelled": len(rows),
        "n_skipped": len(skipped),
        "scored_on": "the test split" if s.inductive else "the unlabelled images of the training pool",
        "baseline": _score(split, outcome.baseline[rows], rows),
    }
    if truth is not None:
        result["k_true"] = n_old + len(split.new_classes)
        for key, k, known in [("true_k", result["k_true"], True), ("estimated_k", outcome.facts.get("k_estimate"), False)]:
            if outcome.cluster_at and k:
                clusters = outcome.clusters if (k, known) == (outcome.k, given) else outcome.cluster_at(k, known)
                result[key] = {"k": k, **_score(split, clusters[rows], rows)}
        some = rows[sample(len(rows), MEASURED).numpy()]
        spaces = {m: z[some] for m, z in outcome.embeddings.items()} | {f"frozen_{m}": z[some] for m, z in outcome.frozen.items()}
        result["measures"] = {name: metrics.measures(z.numpy(), truth[some]) for name, z in spaces.items()}
        result["curves"] = _curves(folder / "curves", split, truth)
        save(folder / "sample.safetensors", spaces | {"truth": torch.from_numpy(truth[some])}, {})
    result |= outcome.facts | run.config
    for example in result.get("examples", []):
        example["path"] = split.paths[example["row"]]

    labels = torch.from_numpy(split.labels)
    clusters = torch.where(labels >= 0, labels, outcome.clusters)
    result["names"], words = name_clusters(outcome.vocabulary, clusters, outcome.k, split.old_classes)
    result["n_old"] = n_old
    paths = [split.paths[row] for row in rows]
    write_predictions(folder / "predictions.csv", paths, clusters[rows], outcome.confidence[rows], result["names"], n_old)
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
        for name, scores in scored.items():
            lines.append(
                f"{name:26}" + "".join("      -" if scores[key] is None else f"{scores[key]:7.1f}" for key in ACCURACIES[:3])
            )
    return "\n".join([*lines, f"open {folder / 'report.html'}"])
