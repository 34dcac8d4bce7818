import numpy as np
import pytest
import torch
from helpers import blobs, unit
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from sklearn.cluster import AgglomerativeClustering
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score, silhouette_score

from ssr2_vlc import cluster
from ssr2_vlc.eval import cluster_accuracy


@given(st.integers(4, 60), st.integers(1, 8), st.integers(0, 1000))
def test_repaired_matches_equal_fresh_hungarian_ones(n, classes, seed):
    tree, labels = cluster.WardTree(unit(n, 3, seed=seed)), np.random.default_rng(seed).integers(-1, classes, n)
    scores, bounds = zip(*cluster.cut_scores(tree, labels, n), strict=True)
    for k in range(1, n + 1):
        counts = np.zeros((k, classes))
        np.add.at(counts, (tree.cut(k).numpy()[labels >= 0], labels[labels >= 0]), 1)
        assert scores[k - 1] == counts[linear_sum_assignment(counts, maximize=True)].sum()
        assert bounds[k - 1] >= max(scores[k - 1 :])


@given(st.integers(2, 12), st.integers(0, 1000))
def test_ward_and_silhouette_match_scikit_learn(k, seed):
    x = unit(40, 5, seed=seed)
    ours = cluster.ward(x, k)[0]
    assert adjusted_rand_score(ours, AgglomerativeClustering(k).fit_predict(x)) == 1
    finer = cluster.WardTree(x).cut(k + 2)
    assert cluster.silhouettes(x, [ours, finer])[0] == pytest.approx(silhouette_score(x, ours, metric="cosine"))


@pytest.mark.parametrize("limit", [cluster.SAMPLE, 80])
def test_k_of_eight_blobs_with_four_labelled(limit):
    x, _, labels = blobs(8, 20, 4)
    assert cluster.estimate_k(x, labels, limit=limit).k == 8


def test_k_when_no_class_is_new():
    x, _, labels = blobs(5, 20, 5)
    assert cluster.estimate_k(x, labels).k == 5


def test_semi_supervised_kmeans_keeps_labels_even_wrong_ones(monkeypatch):
    monkeypatch.setattr(cluster, "SAMPLE", 300)  # so that the path for large sets runs
    x, truth, labels = blobs(10, 60, 5)
    labels[0] = 4
    clusters = cluster.kmeans(x, 10, labels)[0]
    assert torch.equal(clusters[labels >= 0], labels[labels >= 0])
    assert cluster_accuracy(truth[1:], clusters[1:], truth[1:] < 5)[0] == 100
    with pytest.raises(ValueError, match="below the 5 labelled classes"):
        cluster.kmeans(x, 4, labels)


def scikit_learn_s_cuts(x, labels):
    """Ward's clusters at each K, and their accuracy on the labelled rows."""
    known = labels >= 0
    cuts = {k: AgglomerativeClustering(k).fit_predict(x) for k in range(3, 25)}
    accuracy = {k: cluster_accuracy(labels[known], cut[known], known[known])[0] for k, cut in cuts.items()}
    return cuts, accuracy


@given(st.integers(0, 1000))
def test_the_paper_s_rule_takes_the_first_most_accurate_cut(seed):
    x, _, labels = blobs(6, 8, 3, spread=0.25, seed=seed)
    _, accuracy = scikit_learn_s_cuts(x, labels)
    estimate = cluster.estimate_k(x, labels, rule="accuracy")
    assert estimate.k == max(accuracy, key=accuracy.get) and estimate.accuracy == pytest.approx(max(accuracy.values()))


@given(st.sampled_from([8, 24]), st.integers(0, 1000))
def test_the_silhouette_chooses_among_the_tied_cuts_that_are_no_coarser_than_the_paper_s(size, seed):
    x, _, labels = blobs(6, size, 3, spread=0.4, seed=seed)
    cuts, accuracy = scikit_learn_s_cuts(x, labels)
    of_paper = max(accuracy, key=accuracy.get)
    standard_error = (accuracy[of_paper] * (100 - accuracy[of_paper]) / int((labels >= 0).sum())) ** 0.5
    margin = min(standard_error, 100 / 3 / 4)
    tied = [k for k in cuts if k >= of_paper and accuracy[k] >= accuracy[of_paper] - margin - 1e-9]
    silhouette = {k: silhouette_score(x, cuts[k], metric="cosine") for k in tied}
    power = np.interp(max(silhouette.values()), [0.5, 1], [0.25, 0])
    assert cluster.estimate_k(x, labels).k == max(tied, key=lambda k: silhouette[k] * min(k, len(x) / 10) ** power)


def test_a_clear_new_class_is_not_split_though_it_has_two_halves():
    axes, truth = torch.eye(8), torch.arange(6).repeat_interleave(8)
    x = axes[truth] + 0.002 * unit(48, 8).float()
    x[40:] += 0.01 * unit(8, 8, seed=1).float()
    x[44:] += 0.04 * axes[7]
    labels = truth.where((truth < 3) & (torch.arange(48) % 2 == 0), -1)
    assert cluster.estimate_k(torch.nn.functional.normalize(x, dim=1), labels).k == 6


@pytest.mark.parametrize("seed", range(3))
def test_new_classes_that_look_alike_are_counted_apart(seed):
    """As after long training: six old classes lie far from all others, and the six new ones in three close pairs."""
    axes = torch.eye(32)
    centres = torch.cat([axes[:6], axes[6:9].repeat_interleave(2, 0) + 0.78 * axes[9:15]])
    truth = torch.arange(12).repeat_interleave(30)
    noise = 0.12 * torch.randn(360, 32, generator=torch.Generator().manual_seed(seed))
    x = torch.nn.functional.normalize(centres[truth] + noise, dim=1)
    labels = truth.where((truth < 6) & (torch.arange(360) % 2 == 0), -1)
    pairs_joined = truth.where(truth < 6, 3 + truth // 2)
    assert silhouette_score(x, pairs_joined, metric="cosine") > silhouette_score(x, truth, metric="cosine")
    assert cluster.estimate_k(x, labels).k == 12


def test_k_means_takes_label_ids_with_gaps():
    x, truth, _ = blobs(6, 20, 0)
    labels = truth.where(torch.isin(truth, torch.tensor([1, 5])) & (torch.arange(120) % 2 == 0), -1)
    clusters = cluster.kmeans(x, 6, labels)[0].view(6, 20)
    assert (clusters == clusters[:, :1]).all() and sorted(clusters[:, 0].tolist()) == list(range(6))
    assert clusters[[1, 5], 0].tolist() == [1, 5]
    with pytest.raises(ValueError, match="label 50 must be below k = 6"):
        cluster.kmeans(x, 6, labels.where(labels < 0, 10 * labels))


def test_k_does_not_run_high_with_ten_rows_a_class():
    """Digits of one class differ in style, so chance splits of them look tight."""
    x, truth = load_digits(return_X_y=True)
    estimates = []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        rows = np.concatenate([rng.choice(np.flatnonzero(truth == c), 10, replace=False) for c in rng.permutation(10)])
        labels = np.where((np.arange(100) < 50) & (np.arange(100) % 2 == 0), np.arange(100) // 10, -1)
        estimates.append(cluster.estimate_k(torch.nn.functional.normalize(torch.tensor(x[rows]).float()), labels).k)
    assert np.mean(estimates) < 14
