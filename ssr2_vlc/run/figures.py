"""The papers' figures, from finished runs' results."""

import itertools
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ssr2_vlc import data
from ssr2_vlc.eval import Result, code, data_name, differences, flags, group, in_words, lookup, method_name
from ssr2_vlc.inputs import datasets
from ssr2_vlc.inputs.images import load_image
from ssr2_vlc.run.report import colour, flatten
from ssr2_vlc.settings import option, recorded
from ssr2_vlc.storage import load
from ssr2_vlc.system import UserError

_AXES = {
    "nu": "ν",
    "eps": "ε",
    "alpha": "α",
    "num_classes": "K",
    "num_words": "words retrieved",
    "rho_image": "ρ, image",
    "rho_text": "ρ, text",
    "rank_old_image": "effective rank of old classes, image",
    "rank_new_image": "effective rank of new classes, image",
    "rank_old_text": "effective rank of old classes, text",
    "rank_new_text": "effective rank of new classes, text",
}
_AXES |= {"all": "All (%)", "old": "Old (%)", "new": "New (%)", "nmi": "NMI (%)", "ari": "ARI (%)"}


def label(run: Result, others: Sequence[Result], hidden: str = "", named: bool = True) -> str:
    """The data, the method, and whatever not all of the runs share, but for the `hidden` setting. All are from `group`."""

    def own_flags(of: Result) -> list[str]:
        return flags(of, {hidden}, short=True)

    shared = set.intersection(*(set(own_flags(other)) for other in others))
    method = method_name(run) if named else run["settings"]["method"]
    same_images = [other for other in others if other["facts"]["images"] == run["facts"]["images"]]
    parts = [data_name(same_images[0]), method, *(flag for flag in own_flags(run) if flag not in shared)]
    of_this_method = [other for other in others if other["settings"]["method"] == run["settings"]["method"]]
    if len(set(map(code, of_this_method))) > 1:
        parts.append(f"[code {code(run)}]")
    alike = [other for other in of_this_method if (data_name(other), own_flags(other)) == (data_name(run), own_flags(run))]
    if unseen := differences(run, alike, [option(hidden)]):
        parts.append(f"[{unseen}]")
    return in_words(" ".join(parts))


def _labelled(results: Sequence[Result]) -> dict[str, list[Result]]:
    groups = group(results)
    return {label(runs[0], [other[0] for other in groups]): runs for runs in groups}


def _panels(rows: int, columns: int, width: float, height: float) -> tuple[Figure, Any]:
    figure = Figure((columns * width, rows * height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def _lines(series: dict[str, dict[str, list[tuple[float, list[float]]]]], x_name: str) -> Figure:
    """series[y][line] lists (x, the seeds' values). A panel for each y."""
    figure, (panels,) = _panels(1, len(series), max(4.5, 7 / len(series)), 4.6)
    for axes, (y_name, lines) in zip(panels, series.items(), strict=True):
        for name, points in lines.items():
            xs, seeds = zip(*sorted(points), strict=True)
            errors = [np.std(values, ddof=1) if len(values) > 1 else 0 for values in seeds]
            axes.errorbar(xs, [np.mean(values) for values in seeds], errors, marker="o", markersize=3, label=name)
        axes.set(xlabel=_AXES.get(x_name, x_name), ylabel=_AXES.get(y_name, y_name))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", fontsize=8, frameon=False)
    return figure


def sweep(results: Sequence[Result], by: str, ys: Sequence[str]) -> Figure:
    """Runs that differ in this setting make one line, whatever their names, unless two names have one value of it."""
    points = []
    for runs in group(results):
        x = lookup(runs[0], "k" if by == "num_classes" else f"settings.{by}")
        if x is None or any(lookup(run, y) is None for run in runs for y in ys):
            asked = f"--by {by} or --y {','.join(ys)}"
            raise UserError(f"{runs[0]['folder']} has no number for {asked}: give a numeric setting and a score")
        points.append((x, runs))
    firsts = [runs[0] for _, runs in points]
    needs_names = len({(x, label(runs[0], firsts, by, named=False)) for x, runs in points}) < len(points)
    named = needs_names or len(set(map(method_name, firsts))) == 1

    series: dict[str, Any] = {y: defaultdict(list) for y in ys}
    for (x, runs), y in itertools.product(points, ys):
        series[y][label(runs[0], firsts, by, named)].append((x, [lookup(run, y) for run in runs]))
    figure, values = _lines(series, by), sorted({x for x, _ in points})
    for axes in figure.axes:
        if values[-1] >= 10 * values[0] > 0:
            axes.set_xscale("log")
        axes.set_xticks(values, [f"{value:g}" for value in values])
        axes.minorticks_off()
    return figure


def curves(results: Sequence[Result], ys: Sequence[str]) -> Figure:
    series: dict[str, Any] = {y: {} for y in ys}
    for name, runs in _labelled(results).items():
        for y in ys:
            if not all(run.get("curves") and all(record.get(y) is not None for record in run["curves"]) for run in runs):
                raise UserError(f"{runs[0]['folder']} has no curve of {y}: train it with --curves, or give another --y")
            epochs = zip(*(run["curves"] for run in runs), strict=True)
            series[y][name] = [(records[0]["epoch"], [record[y] for record in records]) for records in epochs]
    return _lines(series, "epoch")


def tsne(results: Sequence[Result]) -> Figure:
    """The frozen embeddings, then each run's. Colours are the true classes."""
    columns = [("frozen", results[0], "frozen_")] + [(name, runs[0], "") for name, runs in _labelled(results).items()]
    figure, panels = _panels(2, len(columns), 3, 3.2)
    for column, (title, result, prefix) in zip(panels.T, columns, strict=True):
        kept = load(result["folder"] / "sample.safetensors")[0]
        for axes, modality in zip(column, ("image", "text"), strict=True):
            axes.set(xticks=[], yticks=[], ylabel=modality)
            if prefix + modality in kept:
                axes.scatter(*flatten(kept[prefix + modality].numpy()).T, s=6, c=[colour(c) for c in kept["truth"].tolist()])
        column[0].set_title(textwrap.fill(title, 36, break_on_hyphens=False), fontsize=9)
    return figure


def k_estimates(results: Sequence[Result]) -> Figure:
    by_name = _labelled([result for result in results if "estimated_k" in result or result["k_source"] == "estimated"])
    groups = list(by_name.values())
    if not groups:
        raise UserError("none of these runs estimated K: give runs of train_vlc.py, or runs with --num-classes auto")
    figure, ((axes,),) = _panels(1, 1, 8, 1.2 + 0.7 * len(groups))
    found, rows = [[int(run.get("k_estimate") or run["k"]) for run in runs] for runs in groups], np.arange(len(groups))
    errors = [np.std(values, ddof=1) if len(values) > 1 else 0 for values in found]
    axes.bar_label(axes.barh(rows + 0.2, [runs[0]["k_true"] for runs in groups], 0.4, label="true", color="silver"), padding=3)
    axes.bar_label(
        axes.barh(rows - 0.2, [np.mean(values) for values in found], 0.4, xerr=errors, label="estimated"), fmt="%.0f", padding=3
    )
    axes.set(
        yticks=rows,
        yticklabels=[textwrap.fill(name, 40, break_on_hyphens=False) for name in by_name],
        xlabel="K",
    )
    axes.margins(x=0.08)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure


def words(result: Result) -> Figure:
    if not result.get("examples"):
        raise UserError(f"{result['folder']} has no words to show: give a run of --method vlc")
    settings = recorded(result["settings"])
    sources = {}
    if settings.dataset:
        split = datasets.load(settings, train=not settings.inductive)
        sources = dict(zip(split.paths, split.sources, strict=True))
    figure, panels = _panels(2, 8, 1.6, 2)
    for axes in panels.flat:
        axes.axis("off")
    for (picture, text), example in zip(panels.reshape(-1, 2), result["examples"], strict=False):
        picture.imshow(data.view(load_image(sources.get(example["path"], example["path"])), 224))
        for rank, (word, weight) in enumerate(list(zip(example["words"], example["attention"], strict=True))[:10]):
            mark = {"facecolor": "gold", "edgecolor": "none", "pad": 1} if weight > 0.1 else None
            text.text(0, 0.92 - rank * 0.095, f"{word} {weight:.3f}", fontsize=8, bbox=mark)
    return figure
