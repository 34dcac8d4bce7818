"""Score discovery on every dataset in a folder.

    python scripts/score_discovery.py photos/ --encoders fast
    python scripts/score_discovery.py photos/ --conditions half unseen asking growing

Each dataset is FOLDER/<name>/train/<class>/*. The first half of its classes are old, and K is never given.

    half     half of the old classes' images are labelled
    three    three of each old class
    tail     as half, with the classes cut down by factors from 1 to 10
    messy    as half, plus bursts, copies of a tenth of the images, and 5% junk from the other datasets
    unseen   a tenth of the classes and a fifth of the unlabelled images come later: how many of each are flagged?
    asking   three rounds of 20 labels on top of `half`: what do suggested photos gain, and what random ones?
    asking3  the same on top of `three`
    growing  a tenth more photos arrive: how many of the earlier ones stay in their class?
"""

import argparse
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageEnhance
from torch import Tensor

sys.path.insert(0, str(Path(__file__).parent.parent))

from ssr2_vlc import data, discovery
from ssr2_vlc import eval as metrics
from ssr2_vlc.config.settings import CACHE_DIR, Settings
from ssr2_vlc.discovery.asking import label_next
from ssr2_vlc.features import Features
from ssr2_vlc.features.joined import JoinedEncoders
from ssr2_vlc.images import Images, content_hash, load_image
from ssr2_vlc.system import one_line_errors

CONDITIONS = ("half", "three", "tail", "messy")
TRIALS = ("unseen", "asking", "asking3", "growing")
Figures = dict[str, float]


class Task(NamedTuple):
    x: Tensor
    labels: Tensor
    truth: Tensor  # of the first rows. Those after them are not scored
    n_junk: int = 0  # the last rows

    def accuracy(self, clusters: Tensor) -> float:
        loose = self.labels[: len(self.truth)] < 0
        truth = self.truth[loose].numpy()
        return metrics.scores(truth, clusters[: len(self.truth)][loose].numpy(), truth < 0)["all"] or 0.0


def _labels(truth: Tensor, each: Callable[[int], int], rng: np.random.Generator) -> Tensor:
    """`each` says how many of an old class's images are labelled, given their number."""
    labels = torch.full_like(truth, -1)
    for c in range((int(truth.max()) + 1) // 2):
        rows = rng.permutation(np.flatnonzero(truth == c))
        labels[rows[: max(1, each(len(rows)))]] = c
    return labels


def _frames(source: data.Source, count: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """The photo as an unsteady hand would take it again."""
    photo = load_image(source, 448)
    for _ in range(count):
        left, top, right, bottom = rng.uniform(0, 0.04, 4) * [*photo.size, *photo.size]
        frame = photo.rotate(rng.uniform(-1, 1), Image.Resampling.BICUBIC)
        frame = frame.crop((left, top, photo.width - right, photo.height - bottom))
        yield np.asarray(ImageEnhance.Brightness(frame).enhance(rng.uniform(0.95, 1.05)))


class Datasets:
    def __init__(self, folder: Path, names: list[str], encoders: JoinedEncoders) -> None:
        self.encoders = encoders
        found = sorted(path.parent for path in folder.glob("*/train") if not names or path.parent.name in names)
        if not found:
            raise data.DataError(f"{folder} holds no <name>/train/: give a folder of datasets")
        self.splits = {root.name: data.load_split("folder", root, 1) for root in found}

    def embed(self, sources: list[data.Source]) -> Tensor:
        return self.encoders.embed(Images(sources, list(map(content_hash, sources)), torch.zeros(0)))

    def task(self, name: str, condition: str, seed: int) -> Task:
        rng, split = np.random.default_rng(seed), self.splits[name]
        x, truth = self.embed(split.sources), torch.tensor(split.truth)
        k = int(truth.max()) + 1
        if seed:
            truth = torch.from_numpy(rng.permutation(k))[truth]
        if condition in ("three", "asking3"):
            return Task(x, _labels(truth, lambda n: min(3, n - 1), rng), truth)
        if condition == "tail":
            members = [rng.permutation(np.flatnonzero(truth == c)) for c in range(k)]
            shares = rng.permutation(np.geomspace(1, 0.1, k))
            kept = np.concatenate([rows[: max(2, round(share * len(rows)))] for rows, share in zip(members, shares, strict=True)])
            x, truth = x[kept], truth[kept]
        labels = _labels(truth, lambda n: n // 2, rng)
        if condition != "messy":
            return Task(x, labels, truth)

        added: list[data.Source] = [frame for row in rng.choice(len(x), 4) for frame in _frames(split.sources[row], 10, rng)]
        added += [split.sources[row] for row in rng.choice(len(x), len(x) // 10)]
        others = [other.sources for other in self.splits.values() if other is not split]
        junk = [others[i % len(others)][rng.integers(len(others[i % len(others)]))] for i in range(len(x) // 20 * bool(others))]
        more = self.embed(added + junk)
        return Task(torch.cat([x, more]), F.pad(labels, (0, len(more)), value=-1), truth, len(junk))


def by_discovery(task: Task, widths: list[int]) -> Figures:
    _, answers, count, _ = discovery.fit(task.x, task.labels, None, widths=widths)
    k, loose = len(task.truth.unique()), (task.labels[: len(task.truth)] < 0).nonzero()[:, 0]
    figures = {
        "All": task.accuracy(answers.clusters),
        "confidence": 100 * float(answers.confidence[loose].mean()),
        "K off %": 100 * abs(count.k / k - 1),
        "K in range %": 100.0 * (count.low <= k <= count.high),
        "flagged %": 100 * float(answers.outliers[loose].float().mean()),
    }
    if task.n_junk:
        figures["junk flagged %"] = 100 * float(answers.outliers[-task.n_junk :].float().mean())
    return figures


def unseen(task: Task, widths: list[int], rng: np.random.Generator) -> Figures:
    k = int(task.truth.max()) + 1
    strangers = task.truth >= k - max(1, k // 10)
    rest = (task.labels < 0) & ~strangers & torch.from_numpy(rng.random(len(task.x)) < 0.2)
    model = discovery.fit(task.x[~strangers & ~rest], task.labels[~strangers & ~rest], None, widths=widths).model
    later = strangers | rest
    outliers = model.sort(task.x[later]).outliers
    flagged = [100 * float(outliers[rows[later]].float().mean()) for rows in (strangers, rest)]
    return dict(zip(("unseen flagged %", "rest flagged %"), flagged, strict=True))


def asking(task: Task, widths: list[int], rng: np.random.Generator) -> Figures:
    """The hidden labels answer for the user. Photos that were answered stay in the score, for both."""
    first = discovery.fit(task.x, task.labels, None, widths=widths)
    figures = {}
    for way in ("suggested", "random"):
        is_labelled, fit = task.labels >= 0, first
        for _ in range(3):
            answers = fit.answers
            is_open = ~is_labelled & ~answers.outliers & (answers.duplicate_of < 0)
            if way == "suggested":
                labels = task.truth.masked_fill(~is_labelled, -1)
                is_labelled[label_next(fit.model.sphere(task.x), answers.confidence, labels, is_open, 20)] = True
            else:
                is_labelled[rng.permutation(np.flatnonzero(~is_labelled))[:20]] = True
            known = task.truth[is_labelled].unique(return_inverse=True)[1]
            fit = discovery.fit(task.x, torch.full_like(task.labels, -1).masked_scatter(is_labelled, known), None, widths=widths)
        figures[f"gain, {way}"] = task.accuracy(fit.answers.clusters) - task.accuracy(first.answers.clusters)
    return figures


def growing(task: Task, widths: list[int], rng: np.random.Generator) -> Figures:
    early = torch.ones(len(task.x), dtype=torch.bool)
    early[rng.permutation(np.flatnonzero(task.labels < 0))[: len(early) // 11]] = False
    before = discovery.fit(task.x[early], task.labels[early], None, widths=widths).answers.clusters
    earlier = torch.full_like(task.labels, -1).masked_scatter(early, before)
    after = discovery.fit(task.x, task.labels, None, widths=widths, earlier=earlier).answers.clusters
    return {"stayed %": 100 * float((after == earlier)[early & (task.labels < 0)].float().mean()), "All": task.accuracy(after)}


def score(datasets: Datasets, condition: str, seeds: list[int]) -> None:
    """Prints a Markdown table, a row at a time."""
    widths = datasets.encoders.widths
    columns: dict[str, list[float]] = defaultdict(list)

    def print_row(name: str, cells: Iterator[str]) -> None:
        print(f"| {name} | {' | '.join(cells)} |", flush=True)

    for name in datasets.splits:
        runs = []
        for seed in seeds:
            task = datasets.task(name, condition, seed)
            if condition in TRIALS:
                trial = {"unseen": unseen, "asking": asking, "asking3": asking, "growing": growing}[condition]
                runs.append(trial(task, widths, np.random.default_rng(seed)))
            else:
                runs.append(by_discovery(task, widths))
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
    parser.add_argument("folder", type=Path)
    parser.add_argument("--datasets", nargs="+", default=[], help="some of those in the folder")
    parser.add_argument("--conditions", nargs="+", choices=CONDITIONS + TRIALS, default=CONDITIONS)
    parser.add_argument("--encoders", default="best", help="as discover.py's")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0], help="of the labels; others than 0 shuffle the classes too")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--cache-dir", default=CACHE_DIR)
    args = parser.parse_args(argv)
    with one_line_errors():
        settings = Settings(encoders=args.encoders, retriever="", device=args.device, cache_dir=args.cache_dir)
        datasets = Datasets(args.folder, args.datasets, JoinedEncoders(Features(settings)))
        for condition in args.conditions:
            score(datasets, condition, args.seeds)


if __name__ == "__main__":
    main()
