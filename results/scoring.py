"""The only scoring against hidden labels."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import eval as metrics
from cluster import sample
from data import Split
from run import Run, load, save
from training import Outcome

MEASURED = 3000  # unlabelled images that the embedding measures are averaged over, and that the figures show
ACCURACIES = ("all", "old", "new", "nmi", "ari")


def score(split: Split, clusters: Tensor, rows: np.ndarray) -> dict[str, float | None]:
    """`clusters` are those of `rows`."""
    if split.truth is None:
        return dict.fromkeys(ACCURACIES)
    return metrics.scores(split.truth[rows], clusters.numpy(), split.truth[rows] < len(split.old_classes))


def _curve_files(run: Run) -> list[Path]:
    return sorted((run.folder / "curves").glob("*.safetensors"))


def _score_epoch(file: Path, pool: Split) -> dict[str, Any]:
    """The scores of what `Job.watch` wrote down."""
    assert pool.truth is not None
    kept, facts = load(file, "delete it")
    rows = kept.pop("rows").numpy()
    scores = score(pool, kept.pop("clusters"), rows)
    for modality, graph in kept.items():
        neighbours = graph.numpy() if facts.get("neighbours_are_pool_rows") else rows[graph.numpy()]
        scores[f"rho_{modality}"] = metrics.same_class(neighbours, pool.truth, rows)
    return scores


@contextlib.contextmanager
def live_scores(run: Run, pool: Split) -> Iterator[None]:
    """Score each epoch's file as it appears, for the live curves. A thread does it, so the method holds nothing that could."""
    stop = threading.Event()
    seen = set(_curve_files(run))

    def follow() -> None:
        stopping = False
        while not stopping:
            stopping = stop.wait(1)
            for file in sorted(set(_curve_files(run)) - seen):
                run.board.add("score", _score_epoch(file, pool), int(file.stem))
                seen.add(file)

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def against_truth(run: Run, split: Split, pool: Split, outcome: Outcome) -> dict[str, Any]:
    """What results.json holds only where there is a ground truth. This writes sample.safetensors too."""
    assert split.truth is not None
    rows = np.flatnonzero(split.labels < 0)
    truth = split.truth[rows]
    k_true = len(split.old_classes) + len(split.new_classes)
    scored = {(outcome.k, run.settings.num_classes != "auto"): outcome.clusters}

    def at(k: int, given: bool) -> dict[str, Any]:
        assert outcome.cluster_at
        if (k, given) not in scored:
            scored[k, given] = outcome.cluster_at(k, given)
        return {"k": k, **score(split, scored[k, given][rows], rows)}

    result: dict[str, Any] = {"k_true": k_true}
    if outcome.cluster_at:
        result["true_k"] = at(k_true, given=True)
        if "k_estimate" in outcome.facts:
            result["estimated_k"] = at(outcome.facts["k_estimate"], given=False)
        result["k_by_rule"] = {rule: at(k, given=False) for rule, k in outcome.facts.get("k_by_rule", {}).items()}

    some = sample(len(rows), MEASURED).numpy()
    spaces = outcome.embeddings | {f"frozen_{modality}": z for modality, z in outcome.frozen.items()}
    result["measures"] = {name: metrics.measures(z[rows].numpy(), truth, some) for name, z in spaces.items()}
    result["n_measured"] = len(some)
    result["curves"] = [{"epoch": int(file.stem), **_score_epoch(file, pool)} for file in _curve_files(run)]
    shown = {name: z[rows[some]] for name, z in spaces.items()}
    save(run.folder / "sample.safetensors", shown | {"truth": torch.from_numpy(truth[some])}, {})
    return result
