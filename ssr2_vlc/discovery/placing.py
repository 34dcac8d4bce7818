"""The rule that puts a row into one of the clusters, and says how likely that is to be right."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ssr2_vlc.cluster import BLOCK, class_means
from ssr2_vlc.discovery.merging import Evidence
from ssr2_vlc.discovery.mixture import PULL, TEMPERATURE, Mixture, held_out_cosines
from ssr2_vlc.discovery.outliers import Neighbourhood
from ssr2_vlc.discovery.space import NEIGHBOURS, Graph, Projection, nearest

# A logistic regression of being right on `Placed.evidence` and on the `dataset_features`, as scripts/fit_discovery.py finds it.
EVIDENCE_WEIGHTS = (0.19, 2.44, -1.07)
DATASET_WEIGHTS = (0.48, 2.11, -0.86, -1.27)


class Placed(NamedTuple):
    clusters: Tensor  # (n,)
    second: Tensor  # (n,): the next likeliest cluster, or -1 if there is only one
    evidence: Tensor  # (n, 3): the margin over the other clusters, the agreement around the row, and 1


class Clusters(NamedTuple):
    """Fitted clusters, and the rows that they were fitted on."""

    sums: Tensor  # (k, d), of their members
    bias: Tensor  # (k,)
    rows: Tensor  # (n, d)
    members: Tensor  # (n,): each row's cluster
    agreement: Tensor  # (n,): the share of the plausible numbers of classes at which it is in that cluster

    @classmethod
    def of(cls, graph: Graph, mixture: Mixture, agreement: Tensor) -> "Clusters":
        k = len(mixture.bias)
        means, sizes = class_means(graph.z, mixture.clusters, k)
        bias = mixture.bias.masked_fill(sizes == 0, -1e4)
        return cls(means * sizes[:, None], bias, graph.z, mixture.clusters, agreement)

    def _judge(self, cosines: Tensor, neighbours: Tensor, settled: Tensor) -> Placed:
        """`settled` (n,) has the clusters that are not in question, and -1 for the other rows."""
        k, around = len(self.bias), self.members[neighbours]
        pull = torch.zeros_like(cosines).scatter_add_(1, around, torch.full(around.shape, PULL / around.shape[1]))
        logits = cosines / TEMPERATURE + pull + self.bias
        clusters = torch.where(settled >= 0, settled, logits.argmax(1))
        others = logits.scatter(1, clusters[:, None], -torch.inf)

        margin = (logits.gather(1, clusters[:, None])[:, 0] - others.logsumexp(1)).clamp(-2, 12)
        nearby = (self.agreement[neighbours] * (around == clusters[:, None])).mean(1)
        evidence = torch.stack([margin, nearby, torch.ones(len(clusters))], 1)
        return Placed(clusters, others.argmax(1) if k > 1 else clusters - 1, evidence)

    def own_cosines(self) -> Tensor:
        return held_out_cosines(self.rows, F.one_hot(self.members, len(self.bias)).float(), self.sums)

    def own_rows(self) -> Placed:
        """The fitted rows stay where they are, and are judged as if they were not there."""
        neighbours = nearest(self.rows, self.rows, NEIGHBOURS, skip_self=len(self.rows) > 1)[1]
        return self._judge(self.own_cosines(), neighbours, self.members)

    def _among_labels(self, unit: Tensor, neighbourhood: Neighbourhood) -> Tensor:
        """The class of a row whose nearest rows all carry one label, or -1: a class with two modes has its mean at neither."""
        cosines, neighbours = nearest(unit, neighbourhood.rows, 3)
        around = self.members[neighbours]
        is_far = 1 - cosines > 3 * (1 - cosines[:, :1]).clamp(min=1e-6)
        is_surrounded = (is_far | (neighbourhood.labelled[neighbours] & (around == around[:, :1]))).all(1)
        return around[:, 0].masked_fill(~is_surrounded, -1)

    def place(self, unit: Tensor, projection: Projection, neighbourhood: Neighbourhood) -> Placed:
        """Further rows. `neighbourhood` holds the fitted rows before their projection."""
        parts = []
        for block in unit.split(BLOCK):
            z = projection(block)
            cosines, neighbours = z @ F.normalize(self.sums, dim=1).T, nearest(z, self.rows, NEIGHBOURS)[1]
            parts.append(self._judge(cosines, neighbours, self._among_labels(block, neighbourhood)))
        return Placed(*map(torch.cat, zip(*parts, strict=True)))


def dataset_features(evidence: Evidence, clusters: Clusters) -> Tensor:
    """The inputs (4,) of the confidence that all rows share.

    How far apart the known classes lie, how many of an unlabelled row's neighbours are labelled, how uneven the clusters are,
    and 1/K. Classes that were wrongly joined make few and uneven clusters, in which every row seems to sit well.
    """
    sizes = clusters.members.unique(return_counts=True)[1].float()
    labelled_around = evidence.labelled_around[evidence.labels < 0].mean().nan_to_num()
    return torch.tensor([evidence.clarity, labelled_around, sizes.log().std(correction=0), 1 / len(sizes)])


def evidence_weights(features: Tensor, evidence: Tensor, most: float) -> Tensor:
    """The weights (3,) for a collection with these `dataset_features`.

    evidence: that of its unlabelled rows (n, 3). Their mean confidence is lowered to `most`, if it is above that.
    """
    weights = torch.tensor(EVIDENCE_WEIGHTS)
    weights[-1] += features @ torch.tensor(DATASET_WEIGHTS)
    while (evidence @ weights).sigmoid().mean() > most:
        weights[-1] -= 0.05
    return weights
