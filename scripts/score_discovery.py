"""Score discovery on every dataset in a folder, in collections of many shapes.

    python scripts/score_discovery.py photos/ --encoders fast
    python scripts/score_discovery.py photos/ --conditions half unseen asking growing

Each dataset is FOLDER/<name>/train/<class>/*, and K is never given. The conditions are the shapes of shapes.py, and these:

    messy    as half, plus bursts, copies of a tenth of the images, and 5% junk from the other datasets
    unseen   a tenth of the classes and a fifth of the unlabelled images come later: how many of each are flagged?
    asking   three rounds of 20 labels on top of `half`: what do suggested photos gain, and what random ones?
    growing  a tenth more photos arrive: how many of the earlier ones stay in their class?
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageEnhance

sys.path.insert(0, str(Path(__file__).parent.parent))

from scripts.shapes import SHAPES, Datasets, Task, add_dataset_flags, shaped, thumbnails_of
from ssr2_vlc import data
from ssr2_vlc.discovery import fitting
from ssr2_vlc.discovery.suggestions import label_next
from ssr2_vlc.inputs.images import load_image
from ssr2_vlc.system import one_line_errors

INBOXES = 10  # of each dataset and seed
SURE = 0.9  # a confidence
Figures = dict[str, float]


def _frames(source: data.Source, count: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """The photo as an unsteady hand would take it again."""
    photo = load_image(source, 448)
    for _ in range(count):
        left, top, right, bottom = rng.uniform(0, 0.04, 4) * [*photo.size, *photo.size]
        frame = photo.rotate(rng.uniform(-1, 1), Image.Resampling.BICUBIC)
        frame = frame.crop((left, top, photo.width - right, photo.height - bottom))
        yield np.asarray(ImageEnhance.Brightness(frame).enhance(rng.uniform(0.95, 1.05)))


def messy(datasets: Datasets, name: str, task: Task, rng: np.random.Generator) -> Task:
    sources, n = datasets.splits[name].sources, len(task.x)
    added: list[data.Source] = [frame for row in rng.choice(n, 4) for frame in _frames(sources[row], 10, rng)]
    added += [sources[row] for row in rng.choice(n, n // 10)]
    others = [split.sources for other, split in datasets.splits.items() if other != name]
    junk = [others[i % len(others)][rng.integers(len(others[i % len(others)]))] for i in range(n // 20 * bool(others))]
    more = datasets.embed(added + junk)
    thumbnails = [*task.thumbnails, *thumbnails_of(added + junk)]
    return Task(torch.cat([task.x, more]), F.pad(task.labels, (0, len(more)), value=-1), task.truth, thumbnails, len(junk))


def by_discovery(task: Task, widths: list[int]) -> Figures:
    fit = task.fit(widths)
    answers, count = fit.answers, fit.n_classes
    k, confidence = len(task.truth.unique()), answers.confidence[task.unlabelled]
    figures = {
        "All": task.accuracy(answers.clusters),
        "confidence": 100 * float(confidence.mean()),
        "K off %": 100 * abs(count.k / k - 1),
        "K in range %": 100.0 * (count.low <= k <= count.high),
        "sure %": 100 * float((confidence >= SURE).float().mean()),
        "sure and wrong %": 100 * float(((confidence >= SURE) & ~task.are_right(answers.clusters)).float().mean()),
        "flagged %": 100 * float(answers.outliers[task.unlabelled].float().mean()),
    }
    if task.n_junk:
        figures["junk flagged %"] = 100 * float(answers.outliers[-task.n_junk :].float().mean())
    return figures


def unseen(task: Task, widths: list[int], rng: np.random.Generator) -> Figures:
    k = int(task.truth.max()) + 1
    is_unseen = task.truth >= k - max(1, k // 10)
    rest = (task.labels < 0) & ~is_unseen & torch.from_numpy(rng.random(len(task.x)) < 0.2)
    model = fitting.fit(task.x[~is_unseen & ~rest], task.labels[~is_unseen & ~rest], None, widths=widths).model
    later = is_unseen | rest
    outliers = model.sort(task.x[later]).outliers
    flagged = [100 * float(outliers[rows[later]].float().mean()) for rows in (is_unseen, rest)]
    return dict(zip(("unseen flagged %", "rest flagged %"), flagged, strict=True))


def asking(task: Task, widths: list[int], rng: np.random.Generator) -> Figures:
    """The hidden labels answer for the user. Photos that were answered stay in the score, for both."""
    first = fitting.fit(task.x, task.labels, None, widths=widths)
    figures = {}
    for way in ("suggested", "random"):
        is_labelled, fit = task.labels >= 0, first
        for _ in range(3):
            answers = fit.answers
            is_open = ~is_labelled & (answers.duplicate_of < 0)
            if way == "suggested":
                labels = task.truth.masked_fill(~is_labelled, -1)
                is_labelled[label_next(fit.model.sphere(task.x), answers.confidence, labels, is_open, 20)] = True
            else:
                is_labelled[rng.permutation(np.flatnonzero(~is_labelled))[:20]] = True
            known = task.truth[is_labelled].unique(return_inverse=True)[1]
            fit = fitting.fit(task.x, torch.full_like(task.labels, -1).masked_scatter(is_labelled, known), None, widths=widths)
        figures[f"gain, {way}"] = task.accuracy(fit.answers.clusters) - task.accuracy(first.answers.clusters)
    return figures


def growing(task: Task, widths: list[int], rng: np.random.Generator) -> Figures:
    early = torch.ones(len(task.x), dtype=torch.bool)
    early[rng.permutation(np.flatnonzero(task.labels < 0))[: len(early) // 11]] = False
    before = fitting.fit(task.x[early], task.labels[early], None, widths=widths).answers.clusters
    previous = torch.full_like(task.labels, -1).masked_scatter(early, before)
    after = fitting.fit(task.x, task.labels, None, widths=widths, hints=fitting.Hints(previous)).answers.clusters
    stayed = Task(task.x[early], task.labels[early], before).accuracy(after[early])  # --previous matches the classes' numbers
    return {"stayed %": stayed, "All": task.accuracy(after)}


TRIALS = {"unseen": unseen, "asking": asking, "growing": growing}


def _runs(datasets: Datasets, name: str, condition: str, seed: int) -> Iterator[Figures]:
    rng, widths = np.random.default_rng(seed), datasets.encoders.widths
    whole = datasets.whole(name)
    for _ in range(INBOXES if condition == "inbox" else 1):
        task = shaped(whole, condition if condition in SHAPES else "half", rng)
        if condition in TRIALS:
            yield TRIALS[condition](task, widths, rng)
        else:
            yield by_discovery(messy(datasets, name, task, rng) if condition == "messy" else task, widths)


def score(datasets: Datasets, condition: str, seeds: list[int]) -> None:
    """Prints a Markdown table, a row at a time."""
    columns: dict[str, list[float]] = defaultdict(list)

    def print_row(name: str, cells: Iterator[str]) -> None:
        print(f"| {name} | {' | '.join(cells)} |", flush=True)

    for name in datasets.splits:
        runs = [figures for seed in seeds for figures in _runs(datasets, name, condition, seed)]
        if not columns:
            print_row(condition, iter(runs[0]))
            print_row("---", ("---" for _ in runs[0]))
        for column in runs[0]:
            columns[column].append(float(np.mean([figures[column] for figures in runs])))
        print_row(name, (f"{values[-1]:.1f}" for values in columns.values()))
    print_row("mean", (f"{np.mean(values):.1f}" for values in columns.values()))
    print()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_dataset_flags(parser)
    parser.add_argument("--conditions", nargs="+", choices=[*SHAPES, "messy", *TRIALS], default=SHAPES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0], help="of the old classes and the labels")
    args = parser.parse_args(argv)
    with one_line_errors():
        datasets = Datasets(args)
        for condition in args.conditions:
            score(datasets, condition, args.seeds)


if __name__ == "__main__":
    main()
