"""`Discovery` on made-up embeddings whose classes are known."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import ROOT, blobs, unit
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.datasets import load_digits, make_blobs
from sklearn.exceptions import NotFittedError
from sklearn.utils.estimator_checks import parametrize_with_checks

from discover import Discovery
from ssr2_vlc import eval as metrics
from ssr2_vlc.discovery import fitting, merging, mixture, space
from ssr2_vlc.discovery.suggestions import label_next


def accuracy(found, truth, y):
    loose = np.asarray(y) == -1
    truth = np.asarray(truth)[loose]
    return metrics.scores(truth, np.unique(found, return_inverse=True)[1][: len(loose)][loose], truth < 0)["all"]


def with_sizes(sizes, old, labels_each, spread=0.08):
    x, truth, _ = blobs(len(sizes), max(sizes), 0, spread, dim=48)
    place = torch.arange(len(x)) % max(sizes)
    kept = place < torch.tensor(sizes)[truth]
    return x[kept], truth[kept], truth.where((truth < old) & (place < labels_each), -1)[kept]


def test_importing_it_loads_no_encoder():
    code = "import sys, discover; print(*{'clip', 'transformers', 'timm', 'ssr2_vlc.encoders', 'PIL'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True).stdout == "\n"


@pytest.mark.parametrize(
    ("sizes", "old", "labels_each"),
    [
        ([20] * 12, 6, 10),
        ([20] * 12, 6, 3),
        ([20] * 12, 6, 1),
        ([20] * 8, 1, 5),
        ([20] * 5, 5, 5),
        ([300, *[15] * 7], 4, 5),  # one known class fills the inbox
        ([30] * 4 + [12] * 4, 4, 30),  # and here none is in it
        ([80, 10, 40, 6, 60, 8, 30, 5, 20, 12], 5, 3),
    ],
)
def test_clear_classes_are_counted_and_found(sizes, old, labels_each):
    x, truth, y = with_sizes(sizes, old, labels_each)
    model = Discovery().fit(x, y)
    assert model.n_classes_ == len(sizes) and model.n_classes_range_[0] <= len(sizes) <= model.n_classes_range_[1]
    assert accuracy(model.labels_, truth, y) == 100 and model.outliers_.mean() <= 0.02


def gaussian(known, new, noise=0.3, dim=64, labels_each=10, seed=0):
    """Classes of these sizes around centres from N(0, I)."""
    rng, sizes = np.random.default_rng(seed), known + new
    truth = np.repeat(np.arange(len(sizes)), sizes)
    x = rng.normal(size=(len(sizes), dim))[truth] + noise * rng.normal(size=(len(truth), dim))
    place = np.concatenate([np.arange(size) for size in sizes])
    return x, truth, np.where((truth < len(known)) & (place < labels_each), truth, -1)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("known", "new", "options"),
    [
        ([10] * 3, [60] * 3, {}),
        ([40], [], {}),
        ([100] * 5, [10], {}),
        ([100] * 5, [8] * 5, {}),
        ([20] * 5, [300] * 2, {"noise": 1.5, "dim": 128}),
    ],
)
def test_classes_of_any_size_are_found(known, new, options, seed):
    x, truth, y = gaussian(known, new, seed=seed, **options)
    for model in (Discovery().fit(x, y), Discovery(len(known + new)).fit(x, y)):
        assert model.n_classes_ == len(known + new) and accuracy(model.labels_, truth, y) > 98
        assert (model.labels_[truth >= len(known)] < len(known)).sum() <= len(x) * 0.01 * ("noise" in options)


def test_one_label_in_a_class_does_not_split_it():
    x, truth = load_digits(return_X_y=True)
    y = np.where((truth < 5) & (np.arange(len(x)) % 2 == 0), truth, -1)
    before = Discovery().fit(x, y)
    y[5:9] = truth[5:9]
    after = Discovery().fit(x, y)
    assert after.n_classes_ <= before.n_classes_ + 1
    assert accuracy(after.labels_, truth, y) >= accuracy(before.labels_, truth, y)


def test_a_rare_class_is_found_outside_the_sample():
    x, truth, y = gaussian([1500] * 10, [1500] * 10 + [10], noise=0.5, labels_each=50)
    model = Discovery().fit(x, y)
    assert model.n_classes_ == 21 and accuracy(model.labels_, truth, y) == 100


def test_a_class_that_arrives_two_rows_at_a_time_is_found_and_the_others_stay():
    x, truth, y = map(torch.from_numpy, gaussian([10] * 3, [10] * 3, noise=0.6, labels_each=4))
    clusters = fitting.fit(x[:50].float(), y[:50], None).answers.clusters
    for n in range(52, 61, 2):
        hints = fitting.Hints(F.pad(clusters, (0, 2), value=-1))
        clusters = fitting.fit(x[:n].float(), y[:n], None, hints=hints).answers.clusters
        assert accuracy(clusters[:50], truth[:50], y[:50]) == 100
    assert accuracy(clusters, truth, y) == 100


@given(st.integers(0, 99))
@settings(max_examples=6)
def test_the_order_of_the_rows_does_not_matter(seed):
    x, _, y = gaussian([13] * 3, [13] * 3, noise=1.8, labels_each=4, seed=seed)
    order = np.random.default_rng(seed).permutation(len(x))
    model, shuffled = Discovery().fit(x, y), Discovery().fit(x[order], y[order])
    assert (model.labels_[order] == shuffled.labels_).all() and (model.confidence_[order] == shuffled.confidence_).all()


@pytest.mark.parametrize("scale", [1e19, 1e-19])
def test_nor_does_their_scale(scale):
    x, truth, y = gaussian([40] * 3, [40] * 3)
    assert accuracy(Discovery().fit_predict(scale * x, y), truth, y) == 100


def test_the_approximate_search_finds_nearly_all_neighbours(monkeypatch):
    x = blobs(40, 50, 0, spread=0.15)[0]
    exact = (x @ x.T).fill_diagonal_(-2).topk(5).indices
    monkeypatch.setattr(space, "EXACT", 100)
    found = space.nearest(x, x, 5, skip_self=True)[1]
    assert (found[:, :, None] == exact[:, None]).any(2).float().mean() > 0.95


def test_ids_are_kept_and_new_classes_get_further_ones():
    x, truth, labels = blobs(6, 20, 3)
    y = np.array([700, 5, 12, -1])[labels]
    model = Discovery().fit(x.double().requires_grad_(), list(y))
    assert list(model.classes_) == [5, 12, 700, 701, 702, 703]
    assert (model.labels_[truth < 3] == np.array([700, 5, 12])[truth[truth < 3]]).all() and model.labels_[truth >= 3].min() == 701
    assert (model.second_ != model.labels_).all() and (model.predict(x.bfloat16()) == model.labels_).all()


def test_it_is_a_scikit_learn_estimator():
    x, _, y = blobs(6, 20, 3)
    model = clone(Discovery(random_state=3).set_params(n_classes=7))
    with pytest.raises(NotFittedError):
        model.predict(x)
    before = x.clone()
    assert len(set(model.fit_predict(x, y))) <= model.n_classes_ == 7 and torch.equal(x, before)
    assert (clone(model).fit(x.numpy(), y.numpy()).labels_ == model.labels_).all()
    assert (pickle.loads(pickle.dumps(model)).predict(x[:1]) == model.predict(x[:1])).all()


@parametrize_with_checks([Discovery()])
def test_scikit_learn_s_own_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("missing", ["", None, float("nan"), -1, "NA", "None", "N/A", " null", b"nan"])
def test_labels_may_be_names(missing):
    x, truth, labels = blobs(5, 20, 3)
    model = Discovery().fit(x, [["wren", "cluster 3", "jay", missing][label] for label in labels])
    assert list(model.classes_) == ["cluster 3", "jay", "wren", "cluster 4", "cluster 5"]
    assert (
        list(model.predict(x)[:60:20]) == ["wren", "cluster 3", "jay"]
        and len(set(zip(model.labels_, truth.tolist(), strict=True))) == 5
    )


@pytest.mark.parametrize("y", [None, [-1] * 120])
def test_with_no_label_it_still_clusters(y):
    x, truth, _ = blobs(6, 20, 0)
    assert accuracy(Discovery().fit_predict(x, y), truth, [-1] * 120) == 100


@pytest.mark.parametrize(
    ("options", "y", "cure"),
    [
        ({}, [0, -1], "one a row"),
        ({}, [0.5, 1.5, -1, -1], "whole numbers"),
        ({}, [0, 1, -100, -100], "-100, which seems to mean no label"),
        ({}, [0, 1, -2, -1], "-2, which seems to mean no label"),
        ({}, ["a", "b", "-999.0", "-999.0"], "-999, which seems to mean no label"),
        ({}, np.array([0, 1, -1, -1]).astype(np.uint8), "255, which seems to mean no label"),
        ({"n_classes": 1}, [0, 1, -1, -1], "from 2 to 4"),
        ({"blocks": [3, 3]}, [0, 1, -1, -1], "add up"),
    ],
)
def test_bad_input_is_refused(options, y, cure):
    with pytest.raises(ValueError, match=cure):
        Discovery(**options).fit(unit(4, 20), y)


def test_a_mask_a_constant_column_a_reversed_view_and_an_array_of_blocks_change_nothing():
    x, truth, y = (part.numpy() for part in blobs(6, 20, 3, spread=0.08))
    expected = Discovery(blocks=[20, 12]).fit(x, y)
    dated = np.insert(x, 20, 2024, axis=1)[::-1]
    model = Discovery(blocks=np.array([21, 12])).fit(dated, np.ma.array(truth.astype(np.uint8), mask=y < 0)[::-1])
    assert model.n_classes_ == 6 and (model.confidence_[::-1] == expected.confidence_).all()
    assert (model.predict(dated[:1]) == expected.labels_[-1]).all()


@pytest.mark.parametrize("n", [200, 2000, 6000])
@pytest.mark.parametrize("n_labels", [0, 2])
def test_four_blobs_are_four_classes_at_any_number_of_rows(n, n_labels):
    x, truth = make_blobs(n, centers=[[0, 0], [10, 0], [0, 10], [10, 10]], random_state=0)
    y = np.full(n, -1)
    y[np.unique(truth, return_index=True)[1][:n_labels]] = range(n_labels)
    model = Discovery().fit(x, y)
    assert model.n_classes_ == 4 and accuracy(model.labels_, truth, y) == 100


def test_the_digits_have_no_more_classes_for_having_more_rows():
    x = load_digits().data
    assert all(9 <= Discovery().fit(x[:n]).n_classes_ <= 18 for n in (180, 600, 1797))


def test_clear_classes_of_three_are_no_bursts():
    model = Discovery().fit(make_blobs(300, 32, centers=100, cluster_std=0.5, random_state=0)[0])
    assert model.n_classes_ == 100 and (model.duplicate_of_ == -1).all()


@given(st.integers(0, 99))
@settings(max_examples=8)
def test_one_wrong_label_is_questioned_and_draws_nothing_after_it(seed):
    x, truth, y = gaussian([20] * 3, [20] * 3, noise=0.6, labels_each=3, seed=seed)
    y[60] = 0
    model = Discovery().fit(x, y)
    assert model.n_classes_ == 6 and accuracy(model.labels_, truth, y) == 100
    assert (model.labels_[60], model.second_[60]) == (0, model.labels_[61])
    assert np.flatnonzero((y >= 0) & (model.confidence_ < 1)).tolist() == [60]


def test_confidence_is_low_where_the_rows_cluster_by_something_other_than_their_classes():
    scenes, rng = gaussian([], [60] * 3, noise=0.6)[0], np.random.default_rng(0)
    truth = rng.permutation(180) % 6
    y = np.where((truth < 3) & (rng.random(180) < 0.3), truth, -1)
    model = Discovery().fit(scenes, y)
    assert model.labels_predicted_ < 0.6 and model.confidence_[y < 0].mean() < 0.45 and (model.duplicate_of_ == -1).all()


def test_points_in_a_plane():
    x, truth = make_blobs(300, centers=[(0, 0), (10, 0), (20, 0), (0, 10), (10, 10), (20, 10)], random_state=0)
    y = np.where((truth < 3) & (np.arange(300) % 2 == 0), truth, -1)
    model = Discovery().fit(x, y)
    assert model.n_classes_ == 6 and accuracy(model.labels_, truth, y) > 99 and (model.duplicate_of_ == -1).all()


def test_bursts_and_copies_count_once_and_follow_their_group():
    x, _, y = blobs(8, 16, 4, spread=0.08)
    burst = x[-1] + 0.03 * unit(30, 32, seed=5).float()
    plain = Discovery().fit(x, y)
    model = Discovery().fit(torch.cat([x, x, burst]), torch.cat([y, torch.full((len(x) + 30,), -1)]))
    assert model.n_classes_ == plain.n_classes_ == 8
    assert (model.labels_[len(x) : 2 * len(x)] == model.labels_[: len(x)]).all() and len(set(model.labels_[-31:])) == 1
    assert (model.duplicate_of_ < 0).sum() == len(x) and (plain.duplicate_of_ == -1).all()
    assert (model.confidence_[len(x) : 2 * len(x)][y >= 0] == 1).all()


def test_junk_is_flagged_and_makes_no_class_and_so_is_an_unseen_class():
    x, truth, y = blobs(9, 40, 4, spread=0.08)
    later = (truth == 8) | (torch.arange(len(x)) % 4 == 1)
    model = Discovery().fit(torch.cat([x[~later], unit(12, 32, seed=9).float()]), torch.cat([y[~later], torch.full((12,), -1)]))
    assert model.n_classes_ == 8 and model.outliers_[-12:].all() and model.outliers_[:-12].mean() < 0.03
    assert model.predict_outliers(x[truth == 8]).all() and model.predict_outliers(x[later & (truth < 8)]).mean() < 0.1


def test_a_class_that_is_more_varied_than_the_others_is_not_junk():
    x, truth, y = blobs(6, 30, 3, spread=0.04)
    x[truth == 5] = blobs(6, 30, 3, spread=0.09)[0][truth == 5]
    later = torch.arange(len(x)) % 6 == 5
    model = Discovery().fit(x[~later], y[~later])
    assert model.n_classes_ == 6 and not model.outliers_[truth[~later] == 5].any()
    assert model.predict_outliers(x[later & (truth == 5)]).mean() < 0.5


def test_an_unseen_digit_is_known_by_its_company_and_many_seen_ones_are_not():
    x, truth = load_digits(return_X_y=True)
    unseen, seen = [], []
    for third in range(3):  # one draw's limit is a matter of chance
        fitted = (truth != 9) & (np.arange(len(x)) % 3 == third)
        model = Discovery().fit(x[fitted], np.where((truth < 5) & (np.arange(len(x)) % 2 == 0), truth, -1)[fitted])
        flagged = model.predict_outliers(x[~fitted])
        unseen.append(flagged[truth[~fitted] == 9].mean())
        seen.append(flagged[truth[~fitted] != 9].mean())
    assert min(unseen) > 0.6 and np.mean(seen) < 0.1


def test_confidence_is_near_the_accuracy_on_real_data():
    x, truth = load_digits(return_X_y=True)
    y = np.where((truth < 5) & (np.arange(len(x)) % 2 == 0), truth, -1)
    model = Discovery().fit(x, y)
    assert model.n_classes_ in (9, 10, 11) and accuracy(model.labels_, truth, y) > 85
    assert 100 * model.confidence_[y < 0].mean() == pytest.approx(accuracy(model.labels_, truth, y), abs=7)


def test_an_encoder_that_tells_nothing_gets_little_weight():
    x, truth, y = blobs(12, 60, 6, spread=0.3)
    model = Discovery(12, blocks=[32, 20]).fit(torch.cat([x, 100 * unit(len(x), 20, seed=4).float()], 1), y)
    assert model.block_weights_[0] > 0.6 and accuracy(model.labels_, truth, y) > 80


def test_rows_outside_the_sample_are_placed(monkeypatch):
    monkeypatch.setattr("ssr2_vlc.discovery.fitting.SAMPLE", 150)
    x, truth, y = blobs(8, 60, 4, spread=0.08)
    assert accuracy(Discovery().fit(x, y).labels_, truth, y) > 99


@settings(max_examples=60)
@given(
    st.integers(2, 40), st.sampled_from([1, 3, 16, 40]), st.integers(1, 5), st.integers(0, 3), st.integers(0, 99), st.booleans()
)
def test_any_small_input_gives_a_consistent_answer(n, d, old, extra, seed, repeated):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, d))[rng.integers(0, 3, n) % n if repeated else ...]
    y = np.where(rng.random(n) < rng.random(), rng.integers(0, old, n), -1)
    y[0] = 0
    k = len(set(y) - {-1}) + min(extra, (y == -1).sum()) if extra else None
    model = Discovery(k).fit(x, y)
    assert (model.labels_[y >= 0] == y[y >= 0]).all() and not model.outliers_[y >= 0].any()
    assert set(model.labels_) | set(model.predict(x)) <= set(model.classes_) and len(model.classes_) == (k or model.n_classes_)
    assert ((model.confidence_ >= 0) & (model.confidence_ <= 1)).all()


def test_flattening_two_rows_that_differ_along_one_axis():
    """Every other direction holds only rounding errors, whose products underflow in float32."""
    for seed in range(300):
        row = torch.randint(-8, 9, (56,), generator=torch.Generator().manual_seed(seed)) * 2.0**-26
        row[-1] = 0.149
        matrix = space._flattening(torch.stack([row, -row]))
        directions = torch.nn.functional.normalize(matrix, dim=0)
        assert torch.allclose(directions.T @ directions, torch.eye(56), atol=1e-4)


@given(st.integers(0, 99), st.integers(0, 3))
def test_every_cut_of_the_tree_is_a_merge_of_the_one_before_and_keeps_the_labels(seed, old):
    x, _, y = blobs(5, 8, old, spread=0.3, seed=seed)
    tree = merging.grow(fitting.weigh(x, x, y, fitting.Switches())[1], torch.full_like(y, -1), 1)
    finer = tree.leaves
    for k in range(int(finer.max()), max(old, 1) - 1, -1):
        clusters = tree.cut(k)
        assert len(clusters.unique()) == k and len(torch.stack([finer, clusters]).unique(dim=1).T) == k + 1
        assert torch.equal(clusters[y >= 0], y[y >= 0])
        finer = clusters
    assert tree.count(1) <= tree.count() <= tree.count(-1)


@given(st.integers(0, 99))
def test_held_out_cosines_leave_the_row_out(seed):
    z, memberships = unit(9, 5, seed=seed), unit(9, 3, seed=seed + 1).square()
    found = mixture.held_out_cosines(z, memberships, memberships.T @ z)
    others = torch.nn.functional.normalize(memberships[1:].T @ z[1:], dim=1)
    assert torch.allclose(found[0], others @ z[0])


def test_the_photos_to_label_next_are_varied():
    x, truth, y = blobs(8, 20, 3)
    picks = label_next(x, torch.full((len(x),), 0.5), y, y < 0, 5)
    assert sorted(truth[picks].tolist()) == [3, 4, 5, 6, 7]
