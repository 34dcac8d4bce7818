"""What `python discover.py` does between reading the photos and writing the run's folder."""

import os
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ssr2_vlc import rta, storage
from ssr2_vlc.cluster import class_means, kmeans
from ssr2_vlc.discovery import fitting
from ssr2_vlc.discovery.fitting import Answers
from ssr2_vlc.features.joined import ENCODERS, JoinedEncoders
from ssr2_vlc.features.retrieval import Vocabulary, lexicon
from ssr2_vlc.inputs.datasets import Sets
from ssr2_vlc.review.naming import plain
from ssr2_vlc.run import clustering
from ssr2_vlc.run.experiment import Run
from ssr2_vlc.run.outcome import Outcome
from ssr2_vlc.settings import OF_A_STEP, SIGLIP_2, Common, flag

SHOWN = 6  # photos of a class from which it is named


def _absolute(name: str) -> str:
    is_local = name not in ENCODERS and os.path.exists(name.rsplit("@", 1)[0])
    return os.path.abspath(name) if is_local else name


@dataclass(frozen=True)
class Settings(Common):
    towers = ()
    only_sorts = True
    without = f"{OF_A_STEP} epochs preset curves image_encoder text_encoder image_size inductive k_rule init_from tensorboard"

    encoders: str = flag("best", "best, fast, or models' names or folders with commas between them")
    method: str = "discover"
    num_classes: str = "auto"
    retriever: str = SIGLIP_2
    preprocessing: str = "whole"
    epochs: int = 0

    def resolved(self) -> dict[str, Any]:
        return super().resolved() | {"encoders": ",".join(map(_absolute, self.encoders.split(",")))}


def _typical_rows(z: Tensor, answers: Answers, classes: range) -> Tensor:
    """Up to SHOWN rows of each of these classes, nearest to its mean, and none an outlier or a duplicate."""
    clusters = answers.clusters.masked_fill(answers.outliers | (answers.duplicate_of >= 0), -1)
    closeness = (z * class_means(z, clusters, classes.stop)[0][clusters]).sum(1)
    order = closeness.argsort(descending=True, stable=True)
    return torch.cat([order[:0], *(order[clusters[order] == c][:SHOWN] for c in classes)])


def _vocabulary(run: Run[Settings], encoders: JoinedEncoders, x: Tensor, rows: Tensor, clusters: Tensor) -> Vocabulary | None:
    """The candidates for names, each embedded in a sentence, and the embeddings of these typical rows."""
    taken, by_prompt = set(map(plain, run.known_classes)), dict[str, str]()
    for entry in lexicon(run.features, run.settings.vocabulary or "wordnet"):
        name = entry.removeprefix(rta.TAG_PREFIX)
        if plain(name) not in taken:
            by_prompt.setdefault(f"{rta.TAG_PREFIX}{plain(name)}.", name)
    if not by_prompt:
        return None

    queries = encoders.queries(run.pool, x, rows)
    classes, members = clusters[rows].unique(return_inverse=True)
    means = F.normalize(class_means(queries, members, len(classes))[0], dim=1)
    prompts = encoders.retriever.shortlist(list(by_prompt), means, 2, most=min(2880, 640 + 32 * len(classes)))
    return Vocabulary([by_prompt[prompt] for prompt in prompts], encoders.retriever.keys(prompts).cpu(), queries, rows)


def sort(run: Run[Settings]) -> Outcome:
    settings, pool, file = run.settings, run.pool, run.folder.path / storage.CHECKPOINT
    encoders = JoinedEncoders(run.features, settings.encoders)
    run.folder.claim(run.features)
    x = encoders.embed(pool)

    if not file.exists():  # a run that has clustered keeps its clusters, so that it can be renamed
        staying = run.round.staying() if run.round else None
        hints = clustering.hints(pool, len(run.known_classes), staying)
        fit = fitting.fit(x, pool.labels, run.k, settings.seed, encoders.widths, hints=hints)
        facts: dict[str, Any] = {
            "k": fit.n_classes.k,
            "k_range": [fit.n_classes.low, fit.n_classes.high],
            "encoder_weights": fit.block_weights,
            "summary": fit.summary(),
        }
        facts["predictor"] = {"encoders": settings.encoders}
        storage.save(file, fit.model.tensors() | storage.prefixed("answers", fit.answers._asdict()), facts)
    tensors, stored = run.folder.read_checkpoint()
    answers, k = Answers(**storage.section(tensors, "answers")), stored["k"]
    z = {"image": fitting.Model.stored(tensors).sphere(x)}

    baseline = answers.clusters
    if settings.dataset:  # it is only ever scored
        baseline = kmeans(F.normalize(x, dim=1), k, pool.labels, settings.seed, restarts=3)[0]
    summary = {"k_range": stored["k_range"], "encoder_weights": dict(zip(encoders.names, stored["encoder_weights"], strict=True))}
    summary |= stored["summary"]
    embeddings = Sets(z, z, z)
    outcome = Outcome(k, answers, embeddings, embeddings.map(lambda _: {}), None, None, True, summary, {"baseline": baseline})
    typical = _typical_rows(z["image"], answers, range(len(run.known_classes), k))
    if not len(typical) or not settings.retriever:
        return outcome
    run.draft(outcome)
    return outcome._replace(vocabulary=_vocabulary(run, encoders, x, typical, answers.clusters))
