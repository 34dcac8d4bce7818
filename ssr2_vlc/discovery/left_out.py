"""What the labels say of each other when each is left out in turn. They are (N,), -1 where unlabelled."""

import torch
from torch import Tensor

from ssr2_vlc.cluster import SAMPLE, class_means, sample
from ssr2_vlc.discovery.space import nearest

ODD = 2.0  # widths of its class, from which a label's distance to the nearest other label of that class is questioned
CLASSMATES = 1000  # labels, past which a class is not searched: one more or less does not move it


def labelled_rows(labels: Tensor, most: int) -> Tensor:
    rows = (labels >= 0).nonzero()[:, 0]
    return rows[sample(len(rows), most)]


def within_classes(x: Tensor, labels: Tensor) -> tuple[Tensor, float]:
    """S^-½ (d, d) of labelled rows x (n, d), and a, where S = a·Σ rrᵀ + λI is their within-class covariance shrunk towards I."""
    d = x.shape[1]
    means, sizes = class_means(x, labels, int(labels.max()) + 1)
    residuals = (x - means[labels]).double()
    scatter = residuals.T @ residuals
    shrinkage = max(0.5, d / (d + len(x) - int((sizes > 0).sum())))
    weight = (1 - shrinkage) * d / scatter.trace().clamp(min=1e-12)
    values, vectors = torch.linalg.eigh(weight * scatter + shrinkage * torch.eye(d))
    return (vectors * values.rsqrt() @ vectors.T).float(), float(weight)


def left_out_distances(x: Tensor, labels: Tensor, whiten: bool) -> tuple[Tensor, Tensor]:
    """Squared distances (n, classes) from labelled rows to the class means, as they are without that row, and the rows' labels.

    A row with no classmate cannot be left out, and is not among the n. A whitening would flatter the rows that it was fitted
    on, so each is taken out of that too: S loses c·rrᵀ, with r the row's residual, and Sherman and Morrison give the inverse.
    """
    rows = labelled_rows(labels, SAMPLE)
    x, labels = x[rows], labels[rows]
    weight = 0.0
    if whiten:
        matrix, weight = within_classes(x, labels)
        x = x @ matrix
    means, sizes = class_means(x, labels, int(labels.max()) + 1)
    has_classmate = sizes[labels] > 1
    x, labels = x[has_classmate], labels[has_classmate]

    residuals = x - means[labels]
    stretch = (sizes[labels] / (sizes[labels] - 1))[:, None]  # of a row's distance to its own class's mean, once it has left
    c = weight * stretch
    along_residual = (residuals * x).sum(1, keepdim=True) - residuals @ means.T
    correction = c / (1 - c * residuals.square().sum(1, keepdim=True))
    distances = torch.cdist(x, means).square() + correction * along_residual.square()
    distances = distances.scatter_reduce(1, labels[:, None], stretch.square(), "prod")
    return distances.masked_fill(sizes == 0, torch.inf), labels


def are_predicted(z: Tensor, labels: Tensor) -> Tensor:
    """Whether each label that has a classmate is that of the nearest class. Empty if there is no other class to choose."""
    if len(labels[labels >= 0].unique()) < 2:
        return torch.zeros(0, dtype=torch.bool)
    distances, classes = left_out_distances(z, labels, whiten=True)
    return distances.argmin(1) == classes


def questioned(z: Tensor, labels: Tensor, width: float) -> Tensor:
    """The labelled rows (N,) that lie far further from all of their classmates than those do from each other.

    z: unit rows. width: that of a usual class, which the narrower classes are held to. Two labels that agree with each other
    are never questioned, since a class may have several looks.
    """
    is_odd = torch.zeros_like(labels, dtype=torch.bool)
    for rows in labels.argsort(stable=True).split(torch.bincount(labels + 1).tolist())[1:]:
        if not 3 <= len(rows) <= CLASSMATES:
            continue
        own, n = z[rows], len(rows) - 1
        among_the_others = 1 - ((own.sum(0) - own).square().sum(1) - n) / (n * (n - 1))
        to_the_nearest = 1 - nearest(own, own, 1, skip_self=True)[0][:, 0]
        is_odd[rows] = to_the_nearest > ODD * (among_the_others + width) / 2
    return is_odd
