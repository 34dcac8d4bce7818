"""A mixture on the sphere, which polishes the clusters that merging has found.

Labels are (N,), -1 where unlabelled, and number the known classes from 0 without gaps. Class c is cluster c.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from ssr2_vlc.discovery.space import Graph

TEMPERATURE = 0.06  # of a soft assignment, on cosines
PULL = 3.0  # the logit that a row's neighbours add to a cluster if all of them are in it
ANCHOR = 4  # unlabelled rows that a labelled one outweighs in its class's mean, which would drift otherwise
HOLD = 2.0  # the logit that a row's class in an earlier run gets
STAY = 1.0  # and the cluster that merging gave it


class Mixture(NamedTuple):
    clusters: Tensor  # (N,)
    bias: Tensor  # (k,), on the logits


def held_out_cosines(z: Tensor, memberships: Tensor, sums: Tensor) -> Tensor:
    """Each row's cosines (n, k) to the clusters' means, with its own share taken out of them.

    In many dimensions a row is always nearest to a small cluster that it helps to make, and could never leave.
    """
    dots = z @ sums.T
    squared_norms = torch.addcmul(sums.square().sum(1), memberships, memberships - 2 * dots)
    return dots.sub_(memberships).mul_(squared_norms.clamp_(min=1e-4).rsqrt_())


def match(clusters: Tensor, k: int, others: Tensor, k_others: int) -> Tensor:
    """For each of the other clusters (k_others,), the one of these that the best one-to-one match gives it, or -1."""
    counts = torch.bincount(others * k + clusters, minlength=k_others * k).view(k_others, k)
    rows, columns = linear_sum_assignment(counts.numpy(), maximize=True)
    return torch.full((k_others,), -1).index_put_((torch.from_numpy(rows),), torch.from_numpy(columns))


def polish(
    graph: Graph,
    labels: Tensor,
    clusters: Tensor,
    k: int,
    held: Tensor,
    equal_sizes: bool = False,
    temperature: float = TEMPERATURE,
) -> Mixture:
    """Ten steps of expectation-maximisation from these clusters (N,), with labelled rows kept in their classes.

    logits = held-out cosine/τ + PULL·(the neighbours' memberships) + STAY + HOLD for the cluster in `held` (N,), or -1.
    With `equal_sizes`, a bias moves the clusters' sizes towards each other.
    """
    unlabelled, memberships = labels < 0, F.one_hot(clusters, k).float()
    z = graph.z[unlabelled]
    anchors = ANCHOR * memberships[~unlabelled].T @ graph.z[~unlabelled]
    holding = HOLD * F.one_hot(held[unlabelled] + 1, k + 1)[:, 1:] + STAY * memberships[unlabelled]
    bias, wanted = torch.zeros(k), (len(labels) / k - memberships[~unlabelled].sum(0)).clamp(min=0) + 1
    stiffness = 1 / (1 + 0.04**2 * wanted)  # sizes may still differ by about 4%
    for _ in range(10):
        before = memberships[unlabelled]
        logits = held_out_cosines(z, before, anchors.addmm(before.T, z)).div_(temperature)
        logits.add_((graph.walk @ memberships)[unlabelled], alpha=PULL).add_(holding)
        odds = logits.sub_(logits.amax(1, keepdim=True)).clamp_(min=-40).exp_()
        for _ in range(5 * equal_sizes):
            found = bias.exp() * (odds.T @ (1 / (odds @ bias.exp()))) + 1
            bias = ((bias + (wanted / found).log()) * stiffness).clamp(-15, 15)
        after = odds.mul_(bias.exp())
        memberships[unlabelled] = before.lerp_(after.div_(after.sum(1, keepdim=True)), 0.7)
    return Mixture(memberships.argmax(1), bias)


def _likelihood(graph: Graph, labels: Tensor, clusters: Tensor) -> float:
    """The mean held-out log-likelihood of the unlabelled rows, up to a constant."""
    members = F.one_hot(clusters).float()
    cosines = held_out_cosines(graph.z[labels < 0], members[labels < 0], members.T @ graph.z)
    return float((cosines / TEMPERATURE).logsumexp(1).mean())


def _seem_equal(labels: Tensor, clusters: Tensor) -> bool:
    """Whether the clusters' sizes are alike, new ones and known ones, and so are the known classes' numbers of labels."""
    sizes, labelled = torch.bincount(clusters).clamp(min=1).float(), torch.bincount(labels + 1)[1:].float()
    if len(sizes) < 8 or len(labelled) < 2:
        return False
    by_chance = (0.5 / labelled).mean()  # a random draw of the labels gives their logarithms this variance
    are_labelled_alike = labelled.log().var(correction=0) - by_chance < 0.15**2
    are_known_as_large = (sizes[: len(labelled)].mean() / sizes.mean()).log().abs() < 0.2
    return bool(are_labelled_alike and are_known_as_large and sizes.log().std() < 0.75)


def fit(graph: Graph, labels: Tensor, clusters: Tensor, k: int, previous: Tensor, balance: bool | None = None) -> Mixture:
    """The polished clusters. They get equal sizes if they nearly have them and fit hardly worse so, or if `balance` says so."""
    seen = previous >= 0
    held = F.pad(match(clusters[seen], k, previous[seen], int(previous.max()) + 1), (0, 1), value=-1)[previous]
    free = polish(graph, labels, clusters, k, held)
    if labels.min() >= 0 or not (_seem_equal(labels, free.clusters) if balance is None else balance):
        return free
    melted = polish(graph, labels, clusters, k, held, True, 1.5 * TEMPERATURE)
    equal = polish(graph, labels, melted.clusters, k, held, True)
    if balance or _likelihood(graph, labels, free.clusters) - _likelihood(graph, labels, equal.clusters) < 0.06:
        return equal
    return free
