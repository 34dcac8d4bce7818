"""GCD's measures and, as a script, tables of mean ± std over runs.

    python eval.py runs/*                                   # All, Old and New, beside the published figures
    python eval.py runs/* --format latex --columns all,nmi,k,baseline.all
    python eval.py runs/* --format latex --wide             # for a paper: datasets as columns, the best in bold

Runs share a row only if they differ in nothing but the seed, not even in their code. std is the sample standard deviation.
"""

import argparse
import csv
import io
import json
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import linear_sum_assignment
from sklearn import metrics

_HERE = Path(__file__).parent  # a checkout, or the installed package
PUBLISHED = _HERE / ("" if (_HERE / "__init__.py").exists() else "ssr2_vlc") / "published.csv"
FORMAT = 2  # the newest results.json that this file reads
HIGHER_IS_BETTER = ("all", "old", "new", "nmi", "ari", "rho", "variance_ratio", "silhouette")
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


def same_class(neighbours: np.ndarray, labels: np.ndarray, rows: np.ndarray | None = None) -> float | None:
    """The share of a graph's edges that join two images of one class. neighbours: k indices for each image, or each of `rows`."""
    if not neighbours.size:
        return None
    own = labels if rows is None else labels[rows]
    return float((labels[neighbours] == own[:, None]).mean())


def consistency(z: np.ndarray, labels: np.ndarray, k: int = 10, rows: np.ndarray | None = None) -> float | None:
    """ρ, by our definition: `same_class` of the cosine k-nearest-neighbour graph of unit rows z (N, d).

    With `rows` only their edges count. Their neighbours are still sought among all N, since within a sample of many classes
    most images would have no k classmates.
    """
    rows = np.arange(len(z)) if rows is None else rows
    k = min(k, len(z) - 1)
    neighbours = []
    for block in np.array_split(rows, 1 + len(rows) * len(z) // 2**25):
        distance = -(z[block] @ z.T)
        distance[np.arange(len(block)), block] = np.inf
        neighbours.append(np.argpartition(distance, k, axis=1)[:, :k].copy())
    return same_class(np.concatenate(neighbours), labels, rows)


def _by_class(z: np.ndarray, labels: np.ndarray) -> Iterator[np.ndarray]:
    return (z[labels == label].astype(np.float64) for label in np.unique(labels))


def variance_ratio(z: np.ndarray, labels: np.ndarray) -> float:
    """The variance between classes over that within them, each summed over dimensions and images."""
    mean = z.mean(0, dtype=np.float64)
    between = within = 0.0
    for members in _by_class(z, labels):
        between += len(members) * float(((members.mean(0) - mean) ** 2).sum())
        within += float(((members - members.mean(0)) ** 2).sum())
    return between / max(within, 1e-12)


def _silhouette(z: np.ndarray, labels: np.ndarray, rows: np.ndarray) -> float | None:
    """The mean silhouette of `rows` among all N. Under cosine distance a class's mean gives the mean distance to its images."""
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    if not 1 < len(sizes) < len(z):
        return None
    distance = 1 - z[rows] @ np.stack([members.mean(0) for members in _by_class(z, labels)]).T  # (rows, classes)
    own_class = np.arange(len(rows)), classes[rows]
    size = sizes[classes[rows]]
    own = distance[own_class] * size / np.maximum(size - 1, 1)
    distance[own_class] = np.inf
    other = distance.min(1)
    return float(((other - own) / np.maximum(own, other).clip(min=1e-6) * (size > 1)).mean())


def measures(z: np.ndarray, labels: np.ndarray, rows: np.ndarray | None = None) -> dict[str, float | None]:
    """How well unit rows z (N, d) keep classes apart. Time grows as N², unless ρ and the silhouette are averaged over `rows`."""
    rows = np.arange(len(z)) if rows is None else rows
    return {
        "rho": consistency(z, labels, rows=rows),
        "variance_ratio": variance_ratio(z, labels),
        "silhouette": _silhouette(z, labels, rows),
    }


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


def code(result: Result) -> str:
    """The hash of the source that a run was trained with."""
    return result.get("code", "unrecorded")


def mix_code(results: Iterable[Result]) -> list[Result]:
    """The runs as if one version of the code had made them all."""
    return [result | {"code": ""} for result in results]


def group(results: Iterable[Result]) -> list[list[Result]]:
    """Runs with the same name, settings, data, weights and code. A seed counts once, however many folders hold it.

    A flag that only some of a method's runs record was added or removed between them, and counts only where it was changed.
    """
    results = list(results)
    recorded_by_all: dict[tuple[str, str], set[str]] = {}
    for result in results:
        names = set(result["settings"]) - {"seed", "gelu"}  # the weights' fingerprints tell the GELUs apart
        recorded_by_all.setdefault((result["settings"]["method"], code(result)), names).intersection_update(names)

    groups: dict[str, dict[int, Result]] = {}
    for result in results:
        settings = {name: result["settings"][name] for name in recorded_by_all[result["settings"]["method"], code(result)]}
        key = [result.get("name", ""), code(result), settings, result["changes"], result["data"], result["weights"]]
        by_seed = groups.setdefault(json.dumps(key, sort_keys=True), {})
        if by_seed.setdefault(result["seed"], result) is not result:
            print(f"left out, as a repeat of seed {result['seed']}: {result['folder']}", file=sys.stderr)
    return [list(by_seed.values()) for by_seed in groups.values()]


def flags(result: Result) -> list[str]:
    """What the run's command line changed, one flag each."""
    written = []
    for setting, value in result["changes"].items():
        name = setting.replace("_", "-")
        if isinstance(value, bool):
            written.append(f"--{name}" if value else f"--no-{name}")
        else:
            written.append(f"--{name} {shlex.quote(str(value))}")
    return written


def method_name(result: Result) -> str:
    """Its --name, or else its method."""
    return result.get("name") or result["settings"]["method"]


def data_name(result: Result) -> str:
    settings = result["settings"]
    if settings["dataset"] == "folder":
        return f"{Path(settings['data_root']).name}/"
    return settings["dataset"] or f"{Path(settings['unlabelled']).name}/"


def lookup(result: Result, column: str) -> float | None:
    """A number of results.json, by its dotted path."""
    value: Any = result
    for key in column.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, int | float) else None


def _values(runs: Sequence[Result], column: str) -> list[float]:
    return [value for run in runs if (value := lookup(run, column)) is not None]


def spread(runs: Sequence[Result], column: str) -> str:
    values = _values(runs, column)
    if not values:
        return "-"
    if len(set(values)) == 1 and isinstance(values[0], int):
        return str(values[0])
    digits = 2 if column.startswith(("measures", "trust")) else 1
    mean = f"{np.mean(values):.{digits}f}"
    return f"{mean} ± {np.std(values, ddof=1):.{digits}f}" if len(values) > 1 else mean


def published_rows() -> list[dict[str, str]]:
    """None if this file was copied without the figures."""
    return list(csv.DictReader(PUBLISHED.read_text(encoding="utf-8").splitlines())) if PUBLISHED.exists() else []


def _retriever_size(name: str) -> str:
    """ "B/16" for ViT-B/16, LAION's CLIP-ViT-B-16 and timm's vit_base_patch16; empty if the name does not say."""
    found = re.search(r"vit-([blh])[-/](\d\d)|(base|large|huge)[-_]patch(\d\d)", name, re.IGNORECASE)
    return f"{(found[1] or found[3])[0].upper()}/{found[2] or found[4]}" if found else ""


def published(result: Result) -> str:
    """The paper's figure for this method and dataset, in the variant nearest to the run: by its flags, then its retriever."""
    if result["changes"].keys() & {"old_classes", "labelled_share", "split_seed"}:  # no paper has that split
        return "-"
    settings, given, matches = result["settings"], set(flags(result)), []
    retriever = settings.get("retriever", "")
    size = _retriever_size(settings["image_encoder"] if retriever == "backbone" else retriever)
    for row in published_rows():
        others, _, their_retriever = row["flags"].partition("--retriever ")
        needed = {f"--{part.strip()}" for part in others.split("--") if part.strip()}
        if (row["method"], row["dataset"]) == (settings["method"], settings["dataset"]) and needed <= given:
            their_size = _retriever_size(their_retriever) or "H/14"
            source = row["source"]
            if row["method"] in ("ssr2", "textgcd") and size != their_size:
                source += f", with the {their_size} retriever"
            figures = " / ".join(row[key] for key in ("all", "old", "new") if row[key])
            matches.append((len(needed), size == their_size, not their_retriever, f"{figures} ({source})"))
    return max(matches, key=lambda match: match[:3])[3] if matches else "-"


def published_table(dataset: str) -> list[list[str]]:
    rows = [row for row in published_rows() if row["dataset"] == dataset]
    if not rows:
        known = ", ".join(sorted({row["dataset"] for row in published_rows()})) or f"none, without {PUBLISHED}"
        sys.exit(f"error: no published figures are known for {dataset}: --published takes {known}")
    quoted = [[row[key] for key in ("method", "flags", "all", "old", "new", "source")] for row in rows]
    return [["method", "flags", "published All", "published Old", "published New", "source"], *quoted]


def table(results: Iterable[Result], columns: Sequence[str]) -> list[list[str]]:
    """A row for each group of runs. It has a column for the code only if that differs, and for published figures if any fit."""
    rows = []
    for runs in sorted(group(results), key=lambda runs: (data_name(runs[0]), method_name(runs[0]), flags(runs[0]))):
        first = runs[0]
        about = {"method": method_name(first), "data": data_name(first), "flags": " ".join(flags(first)), "code": code(first)}
        about["seeds"] = " ".join(str(seed) for seed in sorted(run["seed"] for run in runs))
        about["n"] = str(first["n_unlabelled"])
        rows.append([*about.values(), *(spread(runs, column) for column in columns), published(first)])
    header = ["method", "data", "flags", "code", "seeds", "n", *columns, "published All / Old / New"]
    dropped = set()
    if len({(row[0], row[3]) for row in rows}) == len({row[0] for row in rows}):
        dropped.add(header.index("code"))
    if all(row[-1] == "-" for row in rows):
        dropped.add(len(header) - 1)
    return [[cell for i, cell in enumerate(row) if i not in dropped] for row in [header, *rows]]


class Best(str):
    """A cell that `render` sets in bold."""


def _row_label(result: Result) -> str:
    """What a run has in common with the same experiment on other datasets."""
    of_the_data = ("--known-classes", "--old-classes")
    own_flags = [flag for flag in flags(result) if not flag.startswith(of_the_data)]
    return result.get("name") or " ".join([result["settings"]["method"], *own_flags])


def wide_table(results: Iterable[Result], columns: Sequence[str]) -> list[list[str]]:
    """A row for each experiment, and the columns once for each dataset. The highest mean of each score is `Best`."""
    groups = group(results)
    cells: dict[str, dict[str, list[Result]]] = {}  # by row, then by dataset
    for runs in groups:
        label, dataset = _row_label(runs[0]), data_name(runs[0])
        if len({code(other[0]) for other in groups if _row_label(other[0]) == label}) > 1:
            label += f" [code {code(runs[0])}]"
        other = cells.setdefault(label, {}).setdefault(dataset, runs)
        if other is not runs:
            sys.exit(f"error: {other[0]['folder']} and {runs[0]['folder']} differ, and would share a cell: leave one out")

    rows = {label: [label] for label in cells}
    header = ["method"]
    for dataset in sorted({data_name(runs[0]) for runs in groups}):
        for column in columns:
            header.append(f"{dataset} {column}")
            shown = {label: spread(by_dataset.get(dataset, []), column) for label, by_dataset in cells.items()}
            means = {label: float(cell.split()[0]) for label, cell in shown.items() if cell != "-"}
            for label, cell in shown.items():
                is_best = column.split(".")[-1] in HIGHER_IS_BETTER and label in means and means[label] == max(means.values())
                rows[label].append(Best(cell) if is_best else cell)
    return [header, *rows.values()]


def _csv(rows: list[list[str]]) -> str:
    def safe(cell: str) -> str:
        if cell == "-":
            return ""
        return f"'{cell}" if cell.startswith(tuple("=+-@")) else cell  # so that a spreadsheet does not run it as a formula

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(safe, row) for row in rows)
    return text.getvalue().rstrip("\n")


def _latex(rows: list[list[str]]) -> str:
    special = {c: rf"\{c}" for c in "&%$#_{}"}
    special |= {"\\": r"\textbackslash{}", "~": r"\~{}", "^": r"\^{}", "±": r"$\pm$", "²": "$^2$"}

    def written(cell: str) -> str:
        text = cell.translate(str.maketrans(special)).replace("--", "-{}-")
        return rf"\textbf{{{text}}}" if isinstance(cell, Best) else text

    head, *body = (" & ".join(map(written, row)) + r" \\" for row in rows)
    begin = rf"\begin{{tabular}}{{{'l' * len(rows[0])}}}"
    return "\n".join([begin, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}"])


def _markdown(rows: list[list[str]]) -> str:
    def written(cell: str) -> str:
        text = cell.replace("|", r"\|").replace("<", r"\<")
        return f"**{text}**" if isinstance(cell, Best) else text

    head, *body = ("| " + " | ".join(map(written, row)) + " |" for row in rows)
    return "\n".join([head, "|---" * len(rows[0]) + "|", *body])


def _text(rows: list[list[str]]) -> str:
    rows = [[f"*{cell}*" if isinstance(cell, Best) else cell for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows)


def render(rows: list[list[str]], style: str) -> str:
    return {"csv": _csv, "latex": _latex, "markdown": _markdown}.get(style, _text)(rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="*", type=Path, metavar="RUN")
    parser.add_argument("--format", choices=("text", "markdown", "latex", "csv"), default="text")
    parser.add_argument("--columns", help="dotted paths into results.json [all,old,new, and without --wide k,baseline.all]")
    parser.add_argument("--wide", action="store_true", help="datasets as columns, with the best of each in bold")
    parser.add_argument("--mix-code", action="store_true", help="average runs even if the code was edited between them")
    parser.add_argument("--published", metavar="DATASET", help="list a dataset's published figures instead, other papers' too")
    args = parser.parse_args(argv)
    if args.published:
        print(render(published_table(args.published), args.format))
        return

    results = read_runs(args.runs)
    columns = (args.columns or ("all,old,new" if args.wide else "all,old,new,k,baseline.all")).split(",")
    if unknown := [column for column in columns if not any(column.split(".")[0] in result for result in results)]:
        sys.exit(f"error: no run has the column {unknown[0]}: --columns takes keys of results.json")
    if args.mix_code:
        results = mix_code(results)
    print(render((wide_table if args.wide else table)(results, columns), args.format))
    if len({(method_name(result), code(result)) for result in results}) > len(set(map(method_name, results))):
        print("runs of different code are kept apart: --mix-code averages them", file=sys.stderr)
    print(f"n counts the images scored: {' or '.join(sorted({result['scored_on'] for result in results}))}", file=sys.stderr)


if __name__ == "__main__":
    main()
