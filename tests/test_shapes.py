"""The stand-alone files refuse tensors that do not fit together, and take each other's outputs."""

import numpy as np
import pytest
import torch
from helpers import blobs, unit

from ssr2_vlc import cluster, data, losses, models, rta
from ssr2_vlc import eval as metrics

Z, HALF = unit(64, 8).float(), torch.arange(32) % 4
WORDS = unit(32, 5, 8).float()
WRONG = [
    (losses.coding_rate, WORDS),
    (losses.class_coding_rate, Z, HALF),
    (losses.class_coding_rate, Z, Z[:32].softmax(1)),
    (losses.ssr2_terms, Z, HALF),
    (losses.label_loss, Z, HALF),
    (losses.classifier_loss, Z, HALF, 0.04),
    (lambda logits: losses.select_confident(logits, 2), WORDS),
    (losses.info_nce, Z[:63]),
    (losses.vlc_supervised_loss, Z, HALF),
    (losses.contrastive_loss, Z, HALF),
    (losses.cross_fusion_loss, Z, Z[:1]),
    (losses.separate_fusion_loss, Z, Z[:1]),
    (losses.clip_loss, Z, Z[:32]),
    (losses.cico_loss, Z, Z, HALF),
    (lambda queries, keys: rta.nearest(queries, keys, 2), Z, Z[:, :4]),
    (lambda queries, keys: rta.mean_words(queries, keys, 2), WORDS, Z),
    (rta.aggregate, Z[:1], WORDS, WORDS),
    (rta.swap_words, Z.long(), HALF[:1] > 0),
    (models.Classifier(8, 3), WORDS),
    (models.ImagePrototype(8), Z),
    (models.TextPrototype(8, 8), Z[:1], WORDS),
    (lambda x, labels: cluster.class_means(x, labels, 4), Z, HALF),
    (lambda x, labels: cluster.kmeans(x, 4, labels), Z, HALF),
    (lambda x, labels: cluster.estimate_k(x, labels, 4), Z, HALF),
    (lambda clusters, labels: cluster.known_first(clusters, labels, 4), HALF.repeat(2), HALF),
    (lambda x: cluster.ward(x, 4), WORDS),
    (lambda x: cluster.smooth(x, 4), WORDS),
    (cluster.assign, Z, Z[:, :4]),
    (cluster.place, Z, Z[:, :4]),
    (lambda truth: data.draw_labelled(truth, 2), Z.long()),
    (lambda labels: next(data.balanced_batches(labels, 8, np.random.default_rng(0))), Z.long()),
    (metrics.cluster_accuracy, HALF, HALF, HALF[:1] > 0),
    (metrics.scores, HALF, HALF[:, None], HALF > 0),
    (metrics.measures, Z, HALF),
    (metrics.consistency, Z, HALF),
    (metrics.variance_ratio, Z, HALF),
]


@pytest.mark.parametrize("case", WRONG)
def test_a_wrong_shape_is_refused_and_named(case):
    function, *arguments = case
    with pytest.raises(ValueError) as caught:
        function(*arguments)
    last = next(x for x in reversed(arguments) if torch.is_tensor(x))
    assert str(tuple(last.shape)) in str(caught.value)


def test_the_files_take_each_other_s_outputs(colours):
    split = data.load_split("folder", str(colours), 3)
    z = blobs(6, 8, 0)[0]
    assert isinstance(split.labels, np.ndarray)
    for x in (z, z.numpy()):
        clusters = cluster.kmeans(x, 6, split.labels)[0]
        assert metrics.cluster_accuracy(split.truth, clusters, split.truth < 3) == (100, 100, 100)
        assert cluster.estimate_k(x, split.labels, 3).k == 6
    batch = next(data.balanced_batches(split.labels, 16, np.random.default_rng(0)))
    labels = split.labels[batch]
    assert losses.ssr2_terms(z[batch], labels) == losses.ssr2_terms(z[batch], torch.from_numpy(labels))
