"""SSR²-GCD: semi-supervised rate reduction on image and retrieved-text embeddings, with two classifiers that teach each other.

    python train_ssr2.py --dataset cub
    python train_ssr2.py --dataset flowers --preset siglip
    python train_ssr2.py --preset small --labelled sorted/ --unlabelled inbox/
    python train_ssr2.py --dataset cub --method textgcd        # or simgcd: see baselines.py

Defaults in [brackets] are the paper preset's; the method, dataset, preset and recipe change some (docs/training.md).
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssr2_vlc import adaptive, baselines, config, experiment, losses, system, training
from ssr2_vlc.cluster import class_means
from ssr2_vlc.config import Settings
from ssr2_vlc.encoders.tower import Tail
from ssr2_vlc.features.cache import CachedImages
from ssr2_vlc.features.retrieval import RetrievedText
from ssr2_vlc.features.text import Prompts
from ssr2_vlc.fusion import Fusion
from ssr2_vlc.models import Classifier, vote
from ssr2_vlc.outputs import Outcome

Modal = dict[str, Tensor]  # a tensor for "image" and, except in SimGCD, one for "text"
WARM_UP = 11  # the epoch, counted from 0, from which text teaches image and unlabelled images are compressed
MUTUAL = 16  # and from which image teaches text too
ROW_LENGTH = 3**-0.5  # of a classifier's random rows. It sets how fast a row turns


class Model(nn.Module):
    """For each modality, the tower's tail (its last block and projection), and a classifier."""

    tails: Any
    classifiers: Any

    def __init__(self, settings: Settings, tails: dict[str, Tail], k: int) -> None:
        super().__init__()
        if settings.alignment == "clip" and tails["image"].dim != tails["text"].dim:
            raise system.UserError(
                "--alignment clip needs --image-encoder and --text-encoder to have the same number of dimensions"
            )
        self.tails = nn.ModuleDict(tails)
        self.classifiers = nn.ModuleDict()
        for modality, tail in tails.items():
            self.classifiers[modality] = Classifier(tail.dim, k, settings.rules.trains_gains)
        self.head = baselines.projection_head(settings, tails["image"].dim)
        self.register_buffer("teacher", torch.zeros(0, dtype=torch.long))  # the adaptive recipe's clusters, for checkpoints

    def forward(
        self, batch: training.Batch, prompts: Prompts | None, autocast: Callable[[], torch.autocast]
    ) -> tuple[Modal, Modal]:
        """The batch's unit embeddings z (2B, d) and logits (2B, K), from the frozen trunks' tokens."""
        with autocast():
            h = {"image": self.tails["image"](batch.tokens)}
            if prompts and batch.prompts:
                h["text"] = prompts.aggregate(batch.prompts.through(self.tails["text"]))
        h = {modality: training.gather(x.float(), len(batch.images)) for modality, x in h.items()}
        z = {modality: F.normalize(x, dim=1) for modality, x in h.items()}
        logits = {modality: self.classifiers[modality](x) for modality, x in z.items()}
        if self.head:
            z = {"image": self.head(h["image"])}
        return z, logits


def embeddings(tails: Any, images: CachedImages, prompts: Prompts | None) -> Modal:
    """Every image's unit embeddings (N, d), unaugmented."""
    z = {"image": F.normalize(images.embed(tails["image"]), dim=1)}
    if prompts:
        z["text"] = prompts.embed(tails["text"])
    return z


@torch.no_grad()
def start_from_clusters(model: Model, z: Modal, clusters: Tensor, kept: Mapping[str, list[int]]) -> None:
    """Our departure: a classifier's row for each of the clusters (N,) is its mean, less the mean of all embeddings z (N, d).

    From random rows, some new classes get joined for good. The rows that are `kept` from --init-from stay.
    """
    for modality, classifier in model.classifiers.items():
        means = class_means(z[modality] - z[modality].mean(0), clusters, len(classifier.weight))[0]
        is_set = means.norm(dim=1) > 1e-5  # an empty cluster has no direction, nor has text that is the same for all
        is_set[kept.get(modality, [])] = False
        classifier.weight[is_set] = ROW_LENGTH * F.normalize(means[is_set], dim=1).to(classifier.weight.device)


def loss_terms(
    s: Settings, epoch: int, z: Modal, logits: Modal, labels: Tensor, pseudo_labels: Modal, scale: float = 100
) -> Modal:
    """The terms of one step's loss. z: unit rows (2B, d). logits: (2B, K). labels and pseudo_labels: (2B,), -1 for none."""
    terms = {}
    teacher_temperature = losses.teacher_temperature(epoch, s.teacher_start, s.teacher_end)
    warmed_up = epoch >= WARM_UP or s.recipe == "adaptive"
    for modality in z:
        # Semi-supervised rate reduction: spread all embeddings out, and compress each class.
        if s.representation == "ssr2":
            membership = logits[modality].softmax(1) if warmed_up else None
            expansion, compression = losses.ssr2_terms(z[modality], labels, membership, s.eps)
            terms[f"{modality}_expansion"] = expansion
            terms[f"{modality}_compression"] = compression
        elif s.representation == "contrastive":
            terms[f"{modality}_contrastive"] = losses.contrastive_loss(z[modality], labels, s.contrastive_weight)

        # The classifier learns from the labels, from the other view, and from the other modality.
        terms[f"{modality}_classifier"] = losses.classifier_loss(
            logits[modality], labels, teacher_temperature, s.student_temperature, s.supervised_weight, s.entropy_weight
        )
        if modality in pseudo_labels:
            terms[f"{modality}_coteaching"] = losses.label_loss(logits[modality], pseudo_labels[modality])

    # The method has no term between the modalities. Table B.9 tries these two.
    if s.alignment == "clip":
        terms["alignment"] = s.nu * losses.clip_loss(z["image"], z["text"], scale)
    elif s.alignment == "cico":
        terms["alignment"] = s.nu * losses.cico_loss(z["image"], z["text"], labels)
    return terms


def teachers(epoch: int) -> dict[str, str]:
    """For each modality that gets pseudo-labels in this epoch, the one that gives them."""
    if epoch < WARM_UP:
        return {}
    if epoch < MUTUAL:
        return {"image": "text"}
    return {"image": "text", "text": "image"}


class CoTeaching:
    """The paper's recipe: the modalities give each other pseudo-labels, and have equal votes."""

    def __init__(self, model: Model, labels: Tensor, k: int) -> None:
        self.model = model
        self.labels = labels
        self.per_class = int(0.6 * int((labels < 0).sum()) / k)
        self.trust = dict.fromkeys(model.classifiers, 1 / len(model.classifiers))
        self.summary: dict[str, Any] = {"trust": self.trust}  # for results.json

    def pseudo_labels(self, epoch: int, embed: Callable[[int], Modal]) -> Modal:
        """For each student modality (N,): its teacher's ⌊0.6·N_unlabelled/K⌋ most confident unlabelled images of each class."""
        if not teachers(epoch) or "text" not in self.model.classifiers:
            return {}
        z, unlabelled = embed(epoch), self.labels < 0
        pseudo_labels = {}
        for student, teacher in teachers(epoch).items():
            chosen = losses.select_confident(self.model.classifiers[teacher].in_blocks(z[teacher][unlabelled]), self.per_class)
            pseudo_labels[student] = torch.full_like(self.labels, -1).masked_scatter(unlabelled, chosen.cpu())
        return pseudo_labels


def main(argv: Sequence[str] | None = None) -> None:
    with experiment.start(config.parse("ssr2", argv, __doc__)) as run:
        if run.finished:
            return
        settings, features, pool = run.settings, run.features, run.pool

        # Once: retrieve each image's tags and attributes, and run the frozen trunks.
        towers = {"image": features.tower("image")}
        if settings.has_text:
            towers["text"] = features.tower("text")
        text = RetrievedText(features, towers.get("text"), run.images, run.dropped_names)
        tokens = run.images.map(lambda part: features.image_tokens(towers["image"], part, settings.views * (part is pool)))
        images, prompts = tokens.pool, text.prompts.pool

        tails = {modality: tower.tail for modality, tower in towers.items()}
        frozen = tokens.map(functools.partial(embeddings, tails), text.prompts)
        k = run.number_of_classes(frozen.pool["image"])
        model = Model(settings, tails, k).to(features.device)
        run.initialise(model)
        inherited = run.inherit_classes(model.classifiers, lambda: embeddings(tails, images, None)["image"])

        @functools.lru_cache(1)
        def embed(epoch: int) -> Modal:
            """One pass over the pool before an epoch serves the teacher and the curves."""
            return embeddings(tails, images, prompts)

        def predict(z: Modal) -> tuple[Tensor, Tensor]:
            return vote(model.classifiers, z, teacher.trust, adaptive.vote_temperature(settings))

        teacher: CoTeaching | adaptive.Teacher = CoTeaching(model, pool.labels, k)
        if settings.recipe == "adaptive":
            teacher = adaptive.Teacher(settings, model, pool, k, frozen.pool)
            if not inherited:
                teacher.whiten(images)

        untrained = {}
        if settings.start == "clusters":
            first = tokens.map(functools.partial(embeddings, tails), text.prompts)
            fusion = Fusion.of(first.pool, teacher.trust)
            start = adaptive.discover(settings, fusion(first.pool), pool, k)
            if inherited:
                start = start.numbered_as(vote(model.classifiers, {"image": first.pool["image"]}, teacher.trust)[0], pool.labels)
            start_from_clusters(model, first.pool, start.answers.clusters, inherited)
            untrained["start"] = (start.model.sort(fusion(first.scored)) if settings.inductive else start.answers).clusters
        if isinstance(teacher, adaptive.Teacher):
            settings = run.adjust(teacher.begin(start))
        optimizer = training.make_optimizer(settings, model)
        log = training.LossLog(settings, run.board)

        for epoch in range(run.resume(model, optimizer), settings.epochs):
            if run.has_curves:
                run.record_curves(epoch, embed(epoch), predict(embed(epoch))[0])
            training.set_rates(optimizer, settings, epoch)
            pool_pseudo_labels = teacher.pseudo_labels(epoch, embed)
            draws = training.draw_epoch(settings, pool.labels, epoch)
            log.start(epoch, len(draws))

            for batch in training.batches(draws, images, prompts):
                z, logits = model(batch, prompts, features.autocast)
                labels = pool.labels[batch.images]
                pseudo_labels = {modality: x[batch.images] for modality, x in pool_pseudo_labels.items()}
                terms = loss_terms(settings, epoch, z, logits, labels, pseudo_labels, towers["image"].logit_scale)
                optimizer.zero_grad()
                torch.stack(list(terms.values())).sum().backward()
                training.average_gradients(model.parameters())
                optimizer.step()
                log.add(terms)

            run.record(epoch + 1, **log.means(model))
            run.folder.checkpoint(epoch + 1, model, optimizer)

        # The last epoch's two classifiers vote. The adaptive recipe clusters once more instead, with all labels.
        z = tokens.map(functools.partial(embeddings, tails), text.prompts)
        if run.has_curves:
            run.record_curves(settings.epochs, z.pool, predict(z.pool)[0])
        clusters, confidence = predict(z.scored)
        answers, stored = None, dict[str, Tensor]()
        if isinstance(teacher, adaptive.Teacher):
            answers, stored = teacher.final_answers(z)
            clusters, confidence = answers.clusters, answers.confidence

        run.folder.checkpoint(settings.epochs, model, optimizer, stored, k=k, trust=teacher.trust, lexicons=text.lexicons)
        untrained |= baselines.frozen_clusters(frozen, pool.labels, k, settings.seed)
        summary = text.summary | teacher.summary
        run.finish(Outcome(k, clusters, confidence, z, frozen.scored, untrained, text.vocabulary, summary, answers))


if __name__ == "__main__":
    main()
