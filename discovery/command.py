"""What `python discover.py` does between reading the photos and writing the run's folder."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from backend import Backend, Images
from cluster import class_means, kmeans
from run import CHECKPOINT, load, prefixed, save, section
from text import naming, retrieval
from training import Job, Outcome

from .embedding import Encoders
from .fitting import Answers, Model

SHOWN = 6  # photos of a class from which it is named


def _sorted_once(job: Job, x: Tensor, widths: list[int]) -> tuple[Model, Answers, dict[str, Any]]:
    """A run that has clustered keeps its clusters, so that it can be renamed."""
    file = job.run.folder / CHECKPOINT
    if not file.exists():
        model, answers, count, weights = job.discover(x, job.pool.labels, job.k, widths=widths, earlier=job.staying)
        facts = {"k": count.k, "k_range": [count.low, count.high], "encoder_weights": weights}
        save(file, model.tensors() | prefixed("answers", answers._asdict()), facts)
    tensors, facts = load(file, "delete it to sort these photos again")
    stored = Model.stored(tensors)
    assert stored
    return stored, Answers(**section(tensors, "answers")), facts


def _typical_rows(z: Tensor, answers: Answers, classes: range) -> Tensor:
    """Up to SHOWN rows of each of these classes, nearest to its mean, and none an outlier or a duplicate."""
    clusters = answers.clusters.masked_fill(answers.outliers | (answers.duplicate_of >= 0), -1)
    closeness = (z * class_means(z, clusters, classes.stop)[0][clusters]).sum(1)
    order = closeness.argsort(descending=True, stable=True)
    return torch.cat([order[:0], *(order[clusters[order] == c][:SHOWN] for c in classes)])


def _names(job: Job, encoders: Encoders, x: Tensor, z: Tensor, answers: Answers, k: int, known: list[str]) -> naming.Named:
    rows = _typical_rows(z, answers, range(len(known), k))
    if not len(rows) or not job.settings.retriever:
        return naming.unnamed(known, k)
    queries = class_means(encoders.queries(job.pool, x, rows), answers.clusters[rows], k)[0][len(known) :]
    vocabulary = job.settings.vocabulary
    candidates = retrieval.lexicon(job.backend, vocabulary or "wordnet")
    return naming.match_names(encoders.retriever, queries, candidates, known)


def find_classes(job: Job) -> Outcome:
    encoders = Encoders(job.backend)
    job.confirm_weights()
    job.run.claim()
    x = encoders.embed(job.pool)
    model, answers, facts = _sorted_once(job, x, encoders.widths)

    k, z = facts["k"], model.sphere(x)
    summary = {"k_range": facts["k_range"], "encoder_weights": dict(zip(encoders.names, facts["encoder_weights"], strict=True))}
    baseline = answers.clusters
    if job.settings.dataset:  # it is only ever scored
        baseline = kmeans(F.normalize(x, dim=1), k, job.pool.labels, job.settings.seed, restarts=3)[0]
    names = functools.partial(_names, job, encoders, x, z, answers, k)
    return Outcome(
        k, answers.clusters, answers.confidence, baseline, {"image": z}, {}, None, summary, answers=answers, naming=names
    )


@torch.no_grad()
def clustered_embeddings(backend: Backend, images: Images, tensors: dict[str, Tensor], facts: dict[str, Any]) -> Tensor:
    """New images' joined embeddings."""
    return Encoders(backend).embed(images)
