"""Fit the weights in discovery/merging.py and discovery/placing.py, and print them.

    python scripts/fit_discovery.py photos/ --encoders fast

It draws collections of every shape from each FOLDER/<name>/train/<class>/*, and from Gaussian blobs, and merges their clusters
with the present weights. The new ones are to tell which pairs are one class, and to stop the merging where accuracy is high and
K is near the truth. The confidence's weights are for the present merging, so after pasting new ones in, run it once more.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

sys.path.insert(0, str(Path(__file__).parent.parent))

from scripts.shapes import SHAPES, Datasets, Task, add_dataset_flags, shaped
from ssr2_vlc.discovery import fitting, merging, placing, space
from ssr2_vlc.system import one_line_errors, progress

INBOXES = 16  # of each dataset and seed
SHARES = {"inbox": 0.25, "no-label": 0.4}  # what a collection of this shape weighs, where others weigh 1
K_COST = 20  # points of accuracy that an error of 1 in log K is as bad as


class Collection(NamedTuple):
    task: Task
    evidence: merging.Evidence
    share: float


class Merges(NamedTuple):
    """A collection's last merges, from about five times its true K down."""

    pairs: Tensor  # (P, measures): of the pairs that came early in their rounds
    targets: Tensor  # (P,)
    merged: Tensor  # (M, measures)
    merits: Tensor  # (M + 1,): of stopping after so many of those. The best is 0


def blobs(rng: np.random.Generator) -> Task:
    dim, k, size = rng.choice([32, 64, 128, 384]), rng.integers(6, 30), rng.choice([16, 30, 60, 100])
    noise = np.exp(rng.uniform(np.log(0.2), np.log(1.2 * (dim / 64) ** 0.25)))
    truth = np.repeat(np.arange(k), size)
    x = rng.normal(size=(k, dim))[truth] + noise * rng.normal(size=(len(truth), dim))
    return Task(torch.tensor(x).float(), torch.tensor(truth), torch.tensor(truth))


def collections(dataset: Task | None, widths: list[int], rng: np.random.Generator) -> Iterator[Collection]:
    """Of a dataset's rows, or else of blobs. They have a thousand rows or so."""
    for shape in [*SHAPES, *["inbox"] * (INBOXES - 1)]:
        whole = dataset or blobs(rng)
        most_classes = int(rng.integers(10, 50) * (40 * len(whole.truth.unique()) / len(whole.truth)) ** 0.5)
        task = shaped(whole, shape, rng, most_classes)
        blocks = widths if dataset else [task.x.shape[1]]
        unit = space.Sphere.fit(task.x, blocks, [1.0] * len(blocks))(task.x)
        evidence = fitting.weigh(unit, space.principal(unit)(unit), task.labels, fitting.Switches())[1]
        yield Collection(task, evidence, SHARES.get(shape, 1.0))


def last_merges(task: Task, evidence: merging.Evidence) -> Merges:
    true_k = len(task.truth.unique())
    pairs, targets, merged = [torch.zeros(0, len(merging.WEIGHTS))], [torch.zeros(0)], [torch.zeros(0, len(merging.WEIGHTS))]

    def watch(clusters: Tensor, a: Tensor, b: Tensor, chosen: Tensor, measures: merging.Measures) -> None:
        k = int(clusters.max()) + 1
        if k > 5 * true_k + 8:
            return
        classes = torch.bincount(clusters * true_k + task.truth, minlength=k * true_k).view(k, true_k).argmax(1)
        classes[: evidence.n_old] = torch.arange(evidence.n_old)
        table, early = torch.stack([measures[name] for name in merging.WEIGHTS], 1), max(3, len(a) // 5)
        pairs.append(table[:early])
        targets.append(0.8 * (classes[a] == classes[b])[:early] + 0.2 * (k > true_k))  # where classes overlap, any merge helps
        merged.append(table[chosen])

    tree = merging.grow(evidence, torch.full_like(task.labels, -1), 1, watch)
    counts = torch.arange(sum(map(len, merged)), -1, -1) + max(evidence.n_old, 1)
    merits = torch.tensor([task.accuracy(tree.cut(int(k))) for k in counts]) - K_COST * (counts / true_k).log().abs()
    return Merges(torch.cat(pairs), torch.cat(targets), torch.cat(merged), merits - merits.max())


def minimised(loss: Callable[[Tensor], Tensor], start: Tensor) -> Tensor:
    weights = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([weights], max_iter=60, line_search_fn="strong_wolfe")

    def step() -> Tensor:
        optimizer.zero_grad()
        value = loss(weights)
        value.backward()
        return value

    optimizer.step(step)
    return weights.detach()


def logistic_loss(inputs: list[Tensor], targets: list[Tensor], shares: Tensor) -> Callable[[Tensor], Tensor]:
    """Each collection counts by its share, however many rows it has."""
    counts = torch.tensor([len(part) for part in targets])
    x, y, importance = torch.cat(inputs), torch.cat(targets), (shares / counts).repeat_interleave(counts)
    return lambda weights: F.binary_cross_entropy_with_logits(x @ weights, y, importance, reduction="sum")


def merging_weights(recorded: list[Merges], shares: Tensor) -> Tensor:
    pairs, targets, merged, merits = map(list, zip(*recorded, strict=True))
    of_pairs = logistic_loss(pairs, targets, shares)
    measures, padded = pad_sequence(merged, batch_first=True), pad_sequence(merits, batch_first=True, padding_value=1)

    def loss(weights: Tensor) -> Tensor:
        sums = F.pad((measures @ weights).clamp(-merging.CLEAR, merging.CLEAR).cumsum(1), (1, 0))
        stops = sums.masked_fill(padded > 0, -torch.inf).softmax(1)  # a smooth `Tree.count`
        return of_pairs(weights) - 0.1 * shares @ (stops * padded).sum(1) + 0.008 * weights[:-1].square().sum()

    return minimised(loss, minimised(of_pairs, torch.zeros(len(merging.WEIGHTS))))


def confidence_weights(drawn: list[Collection], shares: Tensor) -> Tensor:
    """placing.py's EVIDENCE_WEIGHTS, and then its DATASET_WEIGHTS."""
    inputs, targets = [], []
    for task, evidence, _ in progress(drawn, "clustering"):
        clusters = fitting.cluster(evidence, None, max(evidence.n_old, 1), torch.full_like(task.labels, -1), None)[0]
        of_rows = clusters.own_rows().evidence[task.unlabelled]
        inputs.append(torch.cat([of_rows, placing.dataset_features(evidence, clusters).expand(len(of_rows), -1)], 1))
        targets.append(task.are_right(clusters.members).float())
    loss = logistic_loss(inputs, targets, shares)
    # Where hardly a row is wrong, only the penalty keeps the weights finite.
    return minimised(lambda weights: loss(weights) + 1e-4 * weights.square().sum(), torch.zeros(inputs[0].shape[1]))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_dataset_flags(parser)
    parser.add_argument("--draws", type=int, default=3, help="of each shape from each dataset")
    args = parser.parse_args(argv)
    with one_line_errors():
        datasets, rng = Datasets(args), np.random.default_rng(2**16)  # not the collections that are scored
        sources = [*map(datasets.whole, datasets.splits), None] * args.draws
    drawn = [
        collection for rows in progress(sources, "drawing") for collection in collections(rows, datasets.encoders.widths, rng)
    ]
    shares = F.normalize(torch.tensor([collection.share for collection in drawn]), p=1, dim=0)

    weights = merging_weights([last_merges(task, evidence) for task, evidence, _ in progress(drawn, "merging")], shares)
    print("WEIGHTS =", dict(zip(merging.WEIGHTS, weights.double().round(decimals=2).tolist(), strict=True)))
    of_confidence = tuple(confidence_weights(drawn, shares).double().round(decimals=2).tolist())
    print("EVIDENCE_WEIGHTS =", of_confidence[:3])
    print("DATASET_WEIGHTS =", of_confidence[3:])


if __name__ == "__main__":
    main()
