"""GCD's measures and, as a script, tables of mean ± std over runs.

    python eval.py runs/*                                   # All, Old and New, beside the published figures
    python eval.py runs/* --format latex --columns all,nmi,k,baseline.all

Runs share a row only if they differ in nothing but the seed. std is the sample standard deviation.
"""

import argparse
import csv
import io
import json
import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import linear_sum_assignment
from sklearn import metrics

PUBLISHED = Path(__file__).parent / "assets" / "published.csv"
FORMAT = 1  # the newest results.json that this file reads
Result = dict[str, Any]


def cluster_accuracy(labels: ArrayLike, predictions: ArrayLike, is_old: ArrayLike) -> tuple[float, float, float]:
    """(All, Old, New) in percent, under one Hungarian match of clusters to classes over all the images.

    All three arguments are (N,). Images of surplus clusters count as wrong. Old or New is NaN if it has no image.
    """
    classes, clusters = (np.unique(np.asarray(x), return_inverse=True)[1] for x in (labels, predictions))
    old = np.asarray(is_old, dtype=bool)
    if not len(classes) == len(clusters) == len(old) > 0:
        raise ValueError(
            f"labels, predictions and is_old need one length above 0, not {len(classes)}, {len(clusters)} and {len(old)}"
        )
    size = max(classes.max(), clusters.max()) + 1
    counts = np.bincount(clusters * size + classes, minlength=size * size).reshape(size, size)
    right = linear_sum_assignment(counts, maximize=True)[1][clusters] == classes
    overall, on_old, on_new = (
        100 * float(part.mean()) if len(part) else float("nan") for part in (right, right[old], right[~old])
    )
    return overall, on_old, on_new


def scores(labels: np.ndarray, predictions: np.ndarray, is_old: np.ndarray) -> dict[str, float | None]:
    """All, Old, New, NMI and ARI, each in percent; None where there is no image to score."""
    nmi, ari = metrics.normalized_mutual_info_score(labels, predictions), metrics.adjusted_rand_score(labels, predictions)
    values = *cluster_accuracy(labels, predictions, is_old), 100 * nmi, 100 * ari
    return {
        name: None if np.isnan(value) else float(value)
        for name, value in zip(("all", "old", "new", "nmi", "ari"), values, strict=True)
    }


def same_class(neighbours: np.ndarray, labels: np.ndarray) -> float | None:
    """The share of a graph's edges that join two images of one class. neighbours: indices (N, k)."""
    return float((labels[neighbours] == labels[:, None]).mean()) if neighbours.size else None


def consistency(z: np.ndarray, labels: np.ndarray, k: int = 10) -> float | None:
    """ρ, by our definition: `same_class` of the cosine k-nearest-neighbour graph of unit rows z (N, d)."""
    similarity = z @ z.T
    np.fill_diagonal(similarity, -np.inf)
    return same_class(np.argsort(-similarity, axis=1)[:, : min(k, len(z) - 1)], labels)


def variance_ratio(z: np.ndarray, labels: np.ndarray) -> float:
    """The variance between classes over that within them, each summed over dimensions and images."""
    within = sum(float(((z[labels == c] - z[labels == c].mean(0)) ** 2).sum()) for c in np.unique(labels))
    return (float(((z - z.mean(0)) ** 2).sum()) - within) / max(within, 1e-12)


def measures(z: np.ndarray, labels: np.ndarray) -> dict[str, float | None]:
    """How well unit rows z (N, d) keep classes apart. Memory grows as N², so give a sample."""
    silhouette = float(metrics.silhouette_score(z, labels, metric="cosine")) if 1 < len(set(labels)) < len(z) else None
    return {"rho": consistency(z, labels), "variance_ratio": variance_ratio(z, labels), "silhouette": silhouette}


# Tables


def read_runs(folders: Iterable[Path]) -> list[Result]:
    """The finished runs' results. The others are named on standard error."""
    results = []
    for folder in dict.fromkeys(folder.resolve() for folder in folders if not folder.is_file()):
        try:
            result = json.loads((folder / "results.json").read_bytes())
            if result["format"] > FORMAT:
                sys.exit(f"error: {folder} has format {result['format']} and this release reads up to {FORMAT}: upgrade")
            results.append(result | {"folder": folder})
        except FileNotFoundError:
            print(f"{'unfinished' if folder.is_dir() else 'no such run'}: {folder}", file=sys.stderr)
        except (ValueError, KeyError, TypeError):
            sys.exit(f"error: {folder / 'results.json'} is damaged: delete it, and give the training command again")
    if not results:
        sys.exit("error: none of these is a finished run: give the runs' own folders, as in runs/*")
    return results


def group(results: Iterable[Result]) -> list[list[Result]]:
    """Runs with the same settings, data and weights. A seed counts once, however many folders hold it."""
    groups: dict[str, dict[int, Result]] = {}
    for result in results:
        key = json.dumps([result["settings"] | {"seed": 0}, result["data"], result["weights"]], sort_keys=True)
        if groups.setdefault(key, {}).setdefault(result["seed"], result) is not result:
            print(f"left out, as a repeat of seed {result['seed']}: {result['folder']}", file=sys.stderr)
    return [list(runs.values()) for runs in groups.values()]


def flags(result: Result) -> list[str]:
    """What the run's command line changed, one flag each."""
    changes = {name.replace("_", "-"): value for name, value in result["changes"].items()}
    return [
        f"--{'no-' * (not v)}{name}" if isinstance(v, bool) else f"--{name} {shlex.quote(str(v))}" for name, v in changes.items()
    ]


def data_name(result: Result) -> str:
    s = result["settings"]
    return f"{Path(s['data_root']).name}/" if s["dataset"] == "folder" else s["dataset"] or f"{Path(s['unlabelled']).name}/"


def lookup(result: Result, column: str) -> float | None:
    """A number of results.json, by its dotted path."""
    value: Any = result
    for key in column.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, int | float) else None


def spread(runs: Sequence[Result], column: str) -> str:
    values = [value for run in runs if (value := lookup(run, column)) is not None]
    if not values:
        return "-"
    digits = 0 if len(set(values)) == 1 and isinstance(values[0], int) else 2 if column.startswith(("measures", "trust")) else 1
    return f"{np.mean(values):.{digits}f}" + (f" ± {np.std(values, ddof=1):.{digits}f}" if len(values) > 1 and digits else "")


def published_rows() -> list[dict[str, str]]:
    """None if this file was copied without the figures."""
    return list(csv.DictReader(PUBLISHED.read_text(encoding="utf-8").splitlines())) if PUBLISHED.exists() else []


def published(result: Result) -> str:
    """The paper's figure for this method and dataset, in the variant that shares most flags with the run."""
    s, given, matches = result["settings"], set(flags(result)), []
    for row in published_rows():
        needed = {f"--{part.strip()}" for part in row["flags"].split("--") if part.strip()}
        if (row["method"], row["dataset"]) == (s["method"], s["dataset"]) and needed <= given:
            matches.append((len(needed), " / ".join(filter(None, (row["all"], row["old"], row["new"]))) + f" ({row['source']})"))
    return max(matches, key=lambda match: match[0])[1] if matches else "-"


def table(results: Iterable[Result], columns: Sequence[str]) -> list[list[str]]:
    rows = [["method", "data", "flags", "seeds", "n", *columns, "published All / Old / New"]]
    for runs in sorted(group(results), key=lambda runs: (data_name(runs[0]), runs[0]["settings"]["method"], flags(runs[0]))):
        first, seeds = runs[0], " ".join(str(seed) for seed in sorted(run["seed"] for run in runs))
        about = [first["settings"]["method"], data_name(first), " ".join(flags(first)), seeds, str(first["n_unlabelled"])]
        rows.append([*about, *(spread(runs, column) for column in columns), published(first)])
    return rows if any(row[-1] != "-" for row in rows[1:]) else [row[:-1] for row in rows]


def render(rows: list[list[str]], style: str) -> str:
    if style == "csv":
        text = io.StringIO()  # a leading ' stops a spreadsheet from running a cell as a formula
        safe = ([("'" if cell.startswith(tuple("=+-@")) else "") + cell if cell != "-" else "" for cell in row] for row in rows)
        csv.writer(text, lineterminator="\n").writerows(safe)
        return text.getvalue().rstrip("\n")
    if style == "latex":
        special = {c: rf"\{c}" for c in "&%$#_{}"} | {
            "\\": r"\textbackslash{}",
            "~": r"\~{}",
            "^": r"\^{}",
            "±": r"$\pm$",
            "²": "$^2$",
        }
        head, *body = (
            " & ".join(cell.translate(str.maketrans(special)).replace("--", "-{}-") for cell in row) + r" \\" for row in rows
        )
        return "\n".join(
            [rf"\begin{{tabular}}{{{'l' * len(rows[0])}}}", r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}"]
        )
    if style == "markdown":
        head, *body = ("| " + " | ".join(cell.replace("|", r"\|").replace("<", r"\<") for cell in row) + " |" for row in rows)
        return "\n".join([head, "|---" * len(rows[0]) + "|", *body])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="*", type=Path, metavar="RUN")
    parser.add_argument("--format", choices=("text", "markdown", "latex", "csv"), default="text")
    parser.add_argument("--columns", default="all,old,new,k,baseline.all", help="dotted paths into results.json [%(default)s]")
    parser.add_argument(
        "--published", metavar="DATASET", help="list the published figures for a dataset instead, other papers' methods too"
    )
    args = parser.parse_args(argv)
    if args.published:
        quoted = [
            [row[key] for key in ("method", "flags", "all", "old", "new", "source")]
            for row in published_rows()
            if row["dataset"] == args.published
        ]
        print(render([["method", "flags", "published All", "published Old", "published New", "source"], *quoted], args.format))
        return
    results, columns = read_runs(args.runs), args.columns.split(",")
    if unknown := [column for column in columns if not any(column.split(".")[0] in result for result in results)]:
        sys.exit(f"error: no run has the column {unknown[0]}: --columns takes keys of results.json")
    print(render(table(results, columns), args.format))
    print(f"n counts the images scored: {' or '.join(sorted({result['scored_on'] for result in results}))}", file=sys.stderr)


if __name__ == "__main__":
    main()
