"""The work of `python discover.py`: embed, cluster, name, and write a run's folder. Nothing is trained."""

import os
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ssr2_vlc import rta, storage
from ssr2_vlc.cluster import class_means, kmeans
from ssr2_vlc.discovery import fitting
from ssr2_vlc.discovery.fitting import Answers
from ssr2_vlc.features.joined import ENCODERS, JoinedEncoders
from ssr2_vlc.features.retrieval import Vocabulary, lexicon
from ssr2_vlc.inputs import copies
from ssr2_vlc.inputs.datasets import Sets
from ssr2_vlc.inputs.images import Images, content_hash
from ssr2_vlc.photos.rounds import Round
from ssr2_vlc.run import command, writing
from ssr2_vlc.run.folder import Folder
from ssr2_vlc.run.naming import plain
from ssr2_vlc.run.outcome import Outcome
from ssr2_vlc.settings import LOCAL, SIGLIP_2, STEP_FLAGS, Common, flag
from ssr2_vlc.system import UserError, say

SHOWN = 6  # photos of a class from which it is named


def _absolute(name: str) -> str:
    is_local = name not in ENCODERS and os.path.exists(name.rsplit("@", 1)[0])
    return os.path.abspath(name) if is_local else name


@dataclass(frozen=True)
class Settings(Common):
    towers = ()
    local = (*LOCAL, "vocabulary")  # another one renames a finished run
    without = f"{STEP_FLAGS} epochs preset curves image_encoder text_encoder image_size inductive k_rule init_from tensorboard"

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


def _vocabulary(
    source: Round, pool: Images, encoders: JoinedEncoders, x: Tensor, rows: Tensor, clusters: Tensor
) -> Vocabulary | None:
    """The candidates for names, each embedded in a sentence, and the embeddings of these typical rows."""
    taken, by_prompt = set(map(plain, source.split.old_classes)), dict[str, str]()
    for entry in lexicon(encoders.features, encoders.features.settings.vocabulary or "wordnet"):
        name = entry.removeprefix(rta.TAG_PREFIX)
        if plain(name) not in taken:
            by_prompt.setdefault(f"{rta.TAG_PREFIX}{plain(name)}.", name)
    if not by_prompt:
        return None

    queries = encoders.queries(pool, x, rows)
    classes, members = clusters[rows].unique(return_inverse=True)
    means = F.normalize(class_means(queries, members, len(classes))[0], dim=1)
    prompts = encoders.retriever.shortlist(list(by_prompt), means, 2, most=min(2880, 640 + 32 * len(classes)))
    return Vocabulary([by_prompt[prompt] for prompt in prompts], encoders.retriever.keys(prompts).cpu(), queries, rows)


def _is_renamed(folder: Folder[Settings]) -> bool:
    """Whether the finished run is given another --vocabulary, for which its files are written again."""
    vocabulary, predictions = folder.settings.vocabulary, folder.path / "predictions.csv"
    result = storage.read_json(folder.path / "results.json")
    if not vocabulary or result["vocabulary"] == content_hash(vocabulary):
        return False
    if predictions.exists() and content_hash(str(predictions)) != result["predictions"]:
        raise UserError(f"{predictions} has been edited, and --vocabulary would overwrite it: move it elsewhere first")
    return True


def _cluster(folder: Folder[Settings], source: Round, pool: Images, x: Tensor, widths: list[int]) -> None:
    """Into the checkpoint, so that the run can be renamed without clustering again."""
    hints = copies.hints(pool, len(source.split.old_classes), source.previous_clusters())
    fit = fitting.fit(x, pool.labels, source.data.k, folder.settings.seed, widths, hints=hints)
    facts = {
        "k": fit.n_classes.k,
        "k_range": [fit.n_classes.low, fit.n_classes.high],
        "encoder_weights": fit.block_weights,
        "summary": fit.summary(),
        "predictor": {"encoders": folder.settings.encoders},
    }
    tensors = fit.model.tensors() | fit.answers.tensors()
    folder.with_room(lambda: storage.save(folder.path / storage.CHECKPOINT, tensors, facts))


def _outcome(folder: Folder[Settings], source: Round) -> Outcome:
    settings, pool, features = folder.settings, source.begin().pool, folder.features()
    command.announce(source.data, features)
    encoders = JoinedEncoders(features, settings.encoders)
    folder.claim(features)
    x = encoders.embed(pool)

    if not (folder.path / storage.CHECKPOINT).exists():
        _cluster(folder, source, pool, x, encoders.widths)
    tensors, stored = folder.read_checkpoint()
    answers, k = Answers.stored(tensors), stored["k"]
    z = {"image": fitting.Model.stored(tensors).sphere(x)}

    baseline = answers.clusters
    if settings.dataset:  # it is only ever scored
        baseline = kmeans(F.normalize(x, dim=1), k, pool.labels, settings.seed, restarts=3)[0]
    summary = {"k_range": stored["k_range"], "encoder_weights": dict(zip(encoders.names, stored["encoder_weights"], strict=True))}
    outcome = Outcome(
        k=k,
        answers=answers,
        embeddings=Sets(z, z, z),
        frozen=Sets({}, {}, {}),
        vocabulary=None,
        is_discovered=True,
        summary=summary | stored["summary"],
        untrained={"baseline": baseline},
    )
    typical = _typical_rows(z["image"], answers, range(len(source.split.old_classes), k))
    if not len(typical) or not settings.retriever:
        return outcome
    if not folder.finished:
        writing.draft(folder, outcome)
    return outcome._replace(vocabulary=_vocabulary(source, pool, encoders, x, typical, answers.clusters))


def sort(settings: Settings) -> None:
    with command.open_folder(replace(settings, image_source=Round)) as folder:
        if folder.finished and not _is_renamed(folder):
            say(f"{folder.path} is finished")
        else:
            writing.finish(folder, _outcome(folder, cast(Round, folder.source)))
