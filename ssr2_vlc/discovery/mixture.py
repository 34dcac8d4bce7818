"""Clustering at a given K: several k-means runs vote, and a mixture on the sphere polishes their consensus.

Labels are (N,), -1 where unlabelled, and number the known classes from 0 without gaps. Class c is cluster c.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from ssr2_vlc.cluster import class_means, kmeans

from .space import Graph

TEMPERATURE = 0.06  # of a soft assignment, on cosines
PULL = 3.0  # the logit that a row's neighbours add to a cluster if all of them are in it
ANCHOR = 4  # unlabelled rows that a labelled one outweighs in its class's mean, which would drift otherwise
SIZE_NOISE = 0.35  # how far clustering errors alone spread the logarithms of equal sizes


class Sizes(NamedTuple):
    """A log-normal prior on each cluster's number of unlabelled rows."""

    mean: Tensor  # (k,), of the logarithm
    deviation: Tensor  # (k,)


class Mixture(NamedTuple):
    memberships: Tensor  # (N, k)
    bias: Tensor  # (k,), on the logits

    @property
    def clusters(self) -> Tensor:
        return self.memberships.argmax(1)


def merges(z: Tensor, clusters: Tensor, n_old: int) -> Iterator[tuple[int, Tensor]]:
    """The number of clusters and each row's (N,), as given and after each merge of the cheapest pair, down to n_old.

    The cost is |μₐ - μ_b|²·(nₐn_b/(nₐ + n_b))^0.7. Ward's power, 1, would sooner split a large class than keep a small one.
    Known classes never merge with each other.
    """
    clusters = clusters.unique(return_inverse=True)[1]
    k = int(clusters.max()) + 1
    means, counts = class_means(z, clusters, k)
    sizes, distances = counts.numpy().astype(float), torch.cdist(means, means).square().numpy()
    alive, root = np.ones(k, dtype=bool), np.arange(k)

    def costs(a: int) -> np.ndarray:
        allowed = alive & (np.arange(k) != a) & (np.arange(k) >= n_old * (a < n_old))
        return np.where(allowed, distances[a] * (sizes * sizes[a] / (sizes + sizes[a])) ** 0.7, np.inf)

    table = np.stack([costs(a) for a in range(k)])
    partner = table.argmin(1)
    for left in range(k, n_old - 1, -1):
        yield left, torch.from_numpy((alive.cumsum() - 1)[root])[clusters]
        if left == n_old:
            return
        first = int(table[np.arange(k), partner].argmin())
        a, b = sorted((first, partner[first]))
        share = sizes[a] / (sizes[a] + sizes[b])
        distances[a] = distances[:, a] = share * distances[a] + (1 - share) * (distances[b] - share * distances[a, b])
        sizes[a] += sizes[b]
        alive[b], root[root == b] = False, a
        table[b] = table[:, b] = np.inf
        table[a] = table[:, a] = costs(a)
        stale = alive & ((partner == a) | (partner == b) | (table[:, a] < table[np.arange(k), partner]) | (np.arange(k) == a))
        partner[stale] = table[stale].argmin(1)


def overcluster(z: Tensor, labels: Tensor, k: int, seed: int) -> Tensor:
    """Semi-supervised k-means with as many of k clusters as the unlabelled rows can fill."""
    most = int(labels.max()) + 1 + int((labels < 0).sum())
    return kmeans(z, min(k, most), labels, seed, restarts=1)[0]


def _split_and_merge(z: Tensor, labels: Tensor, k: int, seed: int) -> Tensor:
    """k-means at a larger K misses no small class, and merging repairs the large ones."""
    n_old = int(labels.max()) + 1
    fine = overcluster(z, labels, k + math.ceil(0.5 * k), seed)
    return next(clusters for left, clusters in merges(z, fine, n_old) if left <= k)


def held_out_cosines(z: Tensor, memberships: Tensor, sums: Tensor) -> Tensor:
    """Each row's cosines (n, k) to the clusters' means, with its own share taken out of them.

    In many dimensions a row is always nearest to a small cluster that it helps to make, and could never leave.
    """
    dots = z @ sums.T
    squared_norms = torch.addcmul(sums.square().sum(1), memberships, memberships - 2 * dots)
    return dots.sub_(memberships).mul_(squared_norms.clamp_(min=1e-4).rsqrt_())


def polish(
    graph: Graph, labels: Tensor, memberships: Tensor, steps: int, sizes: Sizes | None = None, temperature: float = TEMPERATURE
) -> Mixture:
    """Expectation-maximisation, with labelled rows held in their classes.

    logits = held-out cosine/τ + PULL·(the neighbours' memberships) + bias. The bias moves the clusters' sizes towards the
    prior, as far as its deviation asks.
    """
    loose = labels < 0
    memberships, z = memberships.float().clone(), graph.z[loose]
    bias = torch.zeros(memberships.shape[1])
    anchors = ANCHOR * memberships[~loose].T @ graph.z[~loose]
    for _ in range(steps):
        before = memberships[loose]
        logits = held_out_cosines(z, before, anchors.addmm(before.T, z)).div_(temperature)
        logits.add_((graph.walk @ memberships)[loose], alpha=PULL)
        odds = logits.sub_(logits.amax(1, keepdim=True)).clamp_(min=-40).exp_()
        for _ in range(5 if sizes else 0):
            assert sizes
            found = bias.exp() * (odds.T @ (1 / (odds @ bias.exp()))) + 1
            stiffness = 1 / (sizes.deviation.square() * sizes.mean.exp())
            bias = ((bias + sizes.mean - found.log()) * stiffness / (1 + stiffness)).clamp(-15, 15)
        after = odds.mul_(bias.exp())
        memberships[loose] = before.lerp_(after.div_(after.sum(1, keepdim=True)), 0.7)
    return Mixture(memberships, bias)


def _fit(graph: Graph, labels: Tensor, clusters: Tensor, k: int) -> float:
    """The mean held-out log-likelihood of the unlabelled rows, up to a constant."""
    members = F.one_hot(clusters, k).float()
    cosines = held_out_cosines(graph.z[labels < 0], members[labels < 0], members.T @ graph.z)
    return float((cosines / TEMPERATURE).logsumexp(1).mean())


def _with_sizes(graph: Graph, labels: Tensor, free: Mixture, balance: bool | None) -> Mixture:
    """Where the known classes' sizes are regular, a second fit expects the new ones to be as regular.

    It is kept unless it fits the rows clearly worse. `balance` forces that choice.
    """
    k, n_old = len(free.bias), int(labels.max()) + 1
    if labels.min() >= 0:
        return free
    labelled = torch.bincount(labels[labels >= 0]).float()
    found = free.memberships[labels < 0].sum(0) + 1
    surprise = (found[:n_old] / (labelled + 1)).log().std(correction=min(1, n_old - 1))
    if balance is False or (balance is None and (n_old < 3 or surprise > 1.4 * SIZE_NOISE)):
        return free

    # A random draw of the labels spreads their counts too, by about 1/√(2n).
    spread = (labelled.log().var(correction=0) - (0.5 / labelled).mean()).clamp(min=0).sqrt()
    if balance:
        spread = torch.zeros(())
    trust = spread.square() / (spread.square() + (0.5 / labelled).mean())
    shares = (trust * labelled.log()).softmax(0)
    if spread < 0.1:
        old = (len(labels) * n_old / k * shares - labelled).clamp(min=0) + 1
        new = torch.full((k - n_old,), len(labels) / k + 1)
    else:
        old, new = found[:n_old].sum() * shares, found[n_old:].mean().expand(k - n_old)
    deviation = torch.cat([(0.04 + 0.3 * spread).expand(n_old), (0.04 + spread).expand(k - n_old)])
    sizes = Sizes(torch.cat([old, new]).log(), deviation)

    melted = polish(graph, labels, free.memberships, 12, sizes, 1.5 * TEMPERATURE)
    regular = polish(graph, labels, melted.memberships, 12, sizes)
    if balance or _fit(graph, labels, free.clusters, k) - _fit(graph, labels, regular.clusters, k) < 0.05:
        return regular
    return free


def match(clusters: Tensor, k: int, others: Tensor, k_others: int) -> Tensor:
    """For each of the other clusters (k_others,), the one of these that the best one-to-one match gives it, or -1."""
    counts = torch.bincount(others * k + clusters, minlength=k_others * k).view(k_others, k)
    rows, columns = linear_sum_assignment(counts.numpy(), maximize=True)
    return torch.full((k_others,), -1).index_put_((torch.from_numpy(rows),), torch.from_numpy(columns))


def cluster(graph: Graph, labels: Tensor, k: int, seed: int, voters: int, balance: bool | None = None) -> tuple[Mixture, Tensor]:
    """The mixture, and for each row (N,) the share of the voters that agree with it. They differ in their seeds and in K."""
    n_old = int(labels.max()) + 1
    generator = torch.Generator().manual_seed(seed)
    votes = []
    profile = torch.zeros(len(labels), 256)  # its dot products are near to the number of voters that join two rows
    for voter, stretch in enumerate(torch.linspace(-0.3, 0.3, voters).exp().tolist()):
        own_k = n_old + round((k - n_old) * stretch)
        start = _split_and_merge(graph.smoothed, labels, own_k, seed + voter)
        memberships = polish(graph, labels, F.one_hot(start), 4).memberships
        votes.append(memberships.argmax(1))
        profile += memberships @ torch.randn(memberships.shape[1], 256, generator=generator)

    # The smoothed rows settle what the voters leave open.
    consensus = _split_and_merge(torch.cat([F.normalize(profile, dim=1), 0.5 * graph.smoothed], 1), labels, k, seed)
    mixture = _with_sizes(graph, labels, polish(graph, labels, F.one_hot(consensus, k), 10), balance)
    clusters = mixture.clusters
    agreeing = [match(clusters, k, vote, int(vote.max()) + 1)[vote] == clusters for vote in votes]
    return mixture, torch.stack(agreeing).float().mean(0)
