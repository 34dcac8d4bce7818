"""The only scoring against hidden labels."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ssr2_vlc import eval as metrics
from ssr2_vlc import files, rta
from ssr2_vlc.cluster import sample
from ssr2_vlc.data import Split
from ssr2_vlc.inputs.datasets import Sets
from ssr2_vlc.run.outcome import Outcome
from ssr2_vlc.storage import load, save, section
from ssr2_vlc.training import draw_curves

FOLLOWED = 10_000  # unlabelled images that --curves follows
MEASURED = 3000  # unlabelled images that the embedding measures are averaged over, and that the figures show
ACCURACIES = ("all", "old", "new", "nmi", "ari")


def score(split: Split, clusters: Tensor, rows: np.ndarray) -> dict[str, float | None]:
    """`clusters` are those of `rows`."""
    if split.truth is None:
        return dict.fromkeys(ACCURACIES)
    return metrics.scores(split.truth[rows], clusters.numpy(), split.truth[rows] < len(split.old_classes))


def _ranks(split: Split, z: Tensor, rows: np.ndarray) -> dict[str, float | None]:
    """The effective rank of the old and of the new classes. `z` has the embeddings of `rows`."""
    assert split.truth is not None
    x, truth = z.numpy(), split.truth[rows]
    old = truth < len(split.old_classes)
    return {"rank_old": metrics.effective_rank(x[old], truth[old]), "rank_new": metrics.effective_rank(x[~old], truth[~old])}


def _by_class_and_group(folder: Path, split: Split, clusters: Tensor, rows: np.ndarray) -> dict[str, Any]:
    """All under the one match of the overall score. This writes per_class.csv."""
    assert split.truth is not None
    truth, n_old, names = split.truth[rows], len(split.old_classes), [*split.old_classes, *split.new_classes]
    right = metrics.are_right(truth, clusters.numpy())
    classes, sizes = np.unique(truth, return_counts=True)
    hits = np.bincount(truth[right], minlength=len(names))[classes]
    table = [
        (names[c], str(c < n_old).lower(), size, hit, f"{100 * hit / size:.2f}")
        for c, size, hit in zip(classes, sizes, hits, strict=True)
    ]
    files.write_csv(folder / "per_class.csv", ("class", "old", "images", "right", "accuracy"), table)

    result: dict[str, Any] = {"balanced": metrics.all_old_new(hits / sizes, classes < n_old)}
    if split.groups is not None:
        members = {str(name): split.groups[rows] == name for name in np.unique(split.groups[rows]) if name}
        result["groups"] = {
            name: metrics.all_old_new(right[mask], truth[mask] < n_old) | {"n": int(mask.sum())} for name, mask in members.items()
        }
    return result


def has_collapsed(clusters: Tensor, z: Tensor, k: int) -> bool:
    """Whether all embeddings have become one, or the images crowd into a quarter of the clusters, as e^entropy counts them."""
    shares = torch.bincount(clusters) / len(clusters)
    in_effect = float(torch.special.entr(shares).sum().exp())
    return k > 1 and (in_effect < max(1.2, k / 4) or float(z.var(0, correction=0).sum()) < 1e-8)


def neighbours(z: Tensor, k: int, rows: Tensor | None = None) -> Tensor:
    """The k nearest other rows of each unit row, or of `rows`. Images with the same text tie, so a row need not come first."""
    rows = torch.arange(len(z)) if rows is None else rows
    found = rta.nearest(z[rows.to(z.device)], z, k + 1).cpu()
    itself_last = (found == rows[:, None]).argsort(dim=1, stable=True)
    return found.gather(1, itself_last[:, :-1])


def save_for_curves(
    folder: Path, epoch: int, z: dict[str, Tensor], clusters: Tensor, is_unlabelled: Tensor, device: torch.device
) -> None:
    """Write down some unlabelled images' clusters, neighbours among all, and embeddings, to be scored outside the method."""
    unlabelled = is_unlabelled.nonzero()[:, 0]
    some = sample(len(unlabelled), FOLLOWED)
    measured = unlabelled[sample(len(unlabelled), MEASURED)]
    kept = {"rows": unlabelled[some], "clusters": clusters[unlabelled[some]], "measured": measured}
    for modality, x in z.items():
        kept[modality] = unlabelled[neighbours(x[unlabelled].to(device), 10, some)].int()
        kept[f"embeddings.{modality}"] = x[measured].half()
    save(folder / "curves" / f"{epoch:05d}.safetensors", kept, {})


def _curve_files(folder: Path) -> list[Path]:
    return sorted((folder / "curves").glob("*.safetensors"))


def _score_epoch(file: Path, pool: Split) -> dict[str, Any]:
    assert pool.truth is not None
    kept = load(file, "delete it")[0]
    rows = kept["rows"].numpy()
    scores = score(pool, kept["clusters"], rows)
    for modality in sorted(kept.keys() & {"image", "text"}):
        scores[f"rho_{modality}"] = metrics.same_class(kept[modality].numpy(), pool.truth, rows)
    for modality, z in section(kept, "embeddings").items():
        scores |= {f"{name}_{modality}": rank for name, rank in _ranks(pool, z, kept["measured"].numpy()).items()}
    return scores


@contextlib.contextmanager
def live_scores(folder: Path, board: Any, pool: Split) -> Iterator[None]:
    """Score each epoch's file as it appears, for the live curves. A thread does it, so the method holds nothing that could."""
    stop = threading.Event()
    seen = set(_curve_files(folder))

    def follow() -> None:
        stopping = False
        while not stopping:
            stopping = stop.wait(1)
            for file in sorted(set(_curve_files(folder)) - seen):
                draw_curves(board, "score", _score_epoch(file, pool), int(file.stem))
                seen.add(file)

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def scores(folder: Path, splits: Sets[Split], rows: np.ndarray, outcome: Outcome) -> dict[str, Any]:
    """The figures of results.json, on these rows. With a ground truth, this writes per_class.csv and sample.safetensors too."""
    split = splits.scored
    by_rule = outcome.summary.get("k_by_rule", {})
    result: dict[str, Any] = score(split, outcome.answers.clusters[rows], rows) | dict(outcome.summary)
    for key, clusters_without_training in outcome.untrained.items():
        result[key] = score(split, clusters_without_training[rows], rows)
    result["clusters_in_use"] = len(outcome.answers.clusters[rows].unique())
    if by_rule:
        result["k_by_rule"] = {rule: {"k": k} for rule, k in by_rule.items()}
    if split.truth is None:
        return result

    truth = split.truth[rows]
    result |= _by_class_and_group(folder, split, outcome.answers.clusters[rows], rows)
    result["k_true"] = len(split.old_classes) + len(split.new_classes)
    if outcome.cluster_at:
        wanted = {result["k_true"], result["k_estimate"], *by_rule.values()}
        clusters = {k: outcome.answers.clusters if k == outcome.k else outcome.cluster_at(k) for k in wanted}
        at = {k: {"k": k, **score(split, clusters[k][rows], rows)} for k in wanted}
        result["true_k"] = at[result["k_true"]]
        result["estimated_k"] = at[result["k_estimate"]]
        result["k_by_rule"] = {rule: at[k] for rule, k in by_rule.items()}

    some = sample(len(rows), MEASURED).numpy()
    spaces = outcome.embeddings.scored | {f"frozen_{modality}": z for modality, z in outcome.frozen.scored.items()}
    result["measures"] = {}
    for name, z in spaces.items():
        result["measures"][name] = metrics.measures(z[rows].numpy(), truth, some) | _ranks(split, z[rows], rows)
    result["n_measured"] = len(some)
    result["curves"] = [{"epoch": int(file.stem), **_score_epoch(file, splits.pool)} for file in _curve_files(folder)]
    shown = {name: z[rows[some]] for name, z in spaces.items()}
    save(folder / "sample.safetensors", shown | {"truth": torch.from_numpy(truth[some])}, {})
    return result
