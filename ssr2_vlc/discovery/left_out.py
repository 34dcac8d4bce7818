"""What the labels say of each other when each is left out in turn. They are (N,), -1 where unlabelled."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssr2_vlc.cluster import SAMPLE, class_means
from ssr2_vlc.discovery.outliers import class_width
from ssr2_vlc.discovery.space import NEIGHBOURS, labelled_rows, nearest

SUSPECT = 2.0  # the `_relative_distances` from which a label is suspect
FEWEST = 6  # labels, from which it means something how well they predict each other
HARDLY = 0.6  # the `best_accuracy` under which the classes can hardly be told apart
CLASSMATES = 1000  # labels, past which a class is not searched: one more or less does not move it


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


def predicted_share(z: Tensor, labels: Tensor) -> float | None:
    """Of the labels that have a classmate, the share that is of the nearest class. None if they are too few to say.

    One right label is added as a prior, so that a few cannot rule out everything.
    """
    if len(labels[labels >= 0].unique()) < 2:
        return None
    distances, classes = left_out_distances(z, labels, whiten=True)
    if len(classes) < FEWEST:
        return None
    return (int((distances.argmin(1) == classes).sum()) + 1) / (len(classes) + 1)


def best_accuracy(predicted: float | None, n_old: int) -> float:
    """What that `predicted_share` allows. Part of it is luck, and there is less luck among twice as many classes."""
    if predicted is None:
        return 1
    skill = max(0, (predicted * n_old - 1) / (n_old - 1))
    return skill + (1 - skill) / (2 * n_old)


def _relative_distances(z: Tensor, labels: Tensor) -> Tensor:
    """Each labelled unit row's distance (n,) to its nearest classmate, in widths of its class without it. 0 in a class of two.

    Few labels may lie close by chance, so half of that width is a usual class's.
    """
    distances, usual = torch.zeros(len(z)), class_width(z, labels)
    for rows in labels.argsort(stable=True).split(torch.bincount(labels).tolist()):
        if not 3 <= len(rows) <= CLASSMATES:
            continue
        own, n = z[rows], len(rows) - 1
        among_the_others = 1 - ((own.sum(0) - own).square().sum(1) - n) / (n * (n - 1))
        to_the_nearest = 1 - nearest(own, own, 1, skip_self=True)[0][:, 0]
        distances[rows] = to_the_nearest / ((among_the_others + usual) / 2).clamp(min=1e-6)
    return distances


def suspects(z: Tensor, labels: Tensor) -> Tensor:
    """The labelled unit rows (N,) that lie far from all of their classmates, once each is averaged with its neighbours.

    Two labels that agree with each other are never suspect, since a class may have several modes.
    """
    is_suspect, known = torch.zeros_like(labels, dtype=torch.bool), labels >= 0
    if known.sum() >= 3:
        averaged = F.normalize(F.embedding_bag(nearest(z[known], z, NEIGHBOURS + 1)[1], z), dim=1)
        is_suspect[known] = _relative_distances(averaged, labels[known]) > SUSPECT
    return is_suspect
