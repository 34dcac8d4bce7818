"""SSR²-GCD: semi-supervised rate reduction on image and retrieved-text embeddings, with two classifiers that teach each other.

    python train_ssr2.py --dataset cub
    python train_ssr2.py --dataset flowers --preset siglip
    python train_ssr2.py --preset small --labelled sorted/ --unlabelled inbox/
    python train_ssr2.py --dataset cub --method textgcd        # or simgcd: see baselines.py

Defaults in [brackets] are the paper preset's; the method, dataset, preset and recipe change some (docs/training.md).
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import baselines
import launch
import losses
import parallel
import training
from adaptive import Adaptive, fuse
from backend import Backend, Images
from cache import Views
from cluster import BLOCK, TEMPERATURE, kmeans
from encoders import Tail, Tower, WeightsError
from models import Classifier
from run import section
from settings import Settings
from text import Prompts, TextEncoder, Vocabulary, retrieval
from training import Batch, Job, Outcome

Modal = dict[str, Tensor]  # a tensor for "image" and, except in SimGCD, one for "text"
WARM_UP = 11  # the epoch, counted from 0, from which text teaches image and unlabelled images are compressed
MUTUAL = 16  # and from which image teaches text too
ATTRIBUTES_SHORTLISTED = 1920  # at most, where text is slow to embed; fewer than of the tags, which weigh twice as much


class Model(nn.Module):
    """For each modality, the tower's last block and projection, and a classifier."""

    teacher: Tensor  # (N,): where the adaptive recipe keeps its clusters, so that checkpoints hold them

    def __init__(self, s: Settings, tails: dict[str, Tail], k: int) -> None:
        super().__init__()
        if s.alignment == "clip" and tails["image"].dim != tails["text"].dim:
            raise WeightsError("--alignment clip needs --image-encoder and --text-encoder to have the same number of dimensions")
        self.tails = nn.ModuleDict(tails)
        self.classifiers = nn.ModuleDict()
        for modality, tail in tails.items():
            self.classifiers[modality] = Classifier(tail.dim, k, s.rules.trains_gains)
        self.head = baselines.projection_head(s, tails["image"].dim)
        self.register_buffer("teacher", torch.zeros(0, dtype=torch.long))

    @torch.no_grad()
    def logits(self, modality: str, z: Tensor) -> Iterator[Tensor]:
        """In blocks of rows, since N·K of them need not fit in memory."""
        classifier = self.classifiers[modality]
        for block in z.split(BLOCK):
            yield classifier(block.to(classifier.get_parameter("weight").device))

    def predict(self, s: Settings, z: Modal, trust: dict[str, float]) -> tuple[Tensor, Tensor]:
        """Each image's cluster, by the vote Σₘ trustₘ·softmax(logitsₘ/τ), and its confidence.

        The paper's vote has τ = 1, which leaves it too flat for a confidence.
        """

        def vote(logits: Sequence[Tensor], temperature: float) -> Tensor:
            weighted = [trust[modality] * (x / temperature).softmax(1) for modality, x in zip(z, logits, strict=True)]
            return torch.stack(weighted).sum(0)

        clusters, confidences = [], []
        for logits in zip(*(self.logits(modality, z[modality]) for modality in z), strict=True):
            winners = vote(logits, TEMPERATURE if s.starts_clustered else 1).argmax(1)
            clusters.append(winners)
            confidences.append(vote(logits, TEMPERATURE).gather(1, winners[:, None])[:, 0])
        return torch.cat(clusters).cpu(), torch.cat(confidences).cpu()


def load_model_parts(backend: Backend) -> tuple[Tower, TextEncoder | None, dict[str, Tail]]:
    """The image tower, the text encoder if the method has one, and their trained tails."""
    tower = backend.image_tower()
    if not backend.settings.has_text:
        return tower, None, {"image": tower.tail}
    encoder = backend.text_encoder()
    return tower, encoder, {"image": tower.tail, "text": encoder.tail}


def retrieve(
    job: Job, encoder: TextEncoder | None, facts: dict[str, Any]
) -> tuple[Prompts | None, Vocabulary | None, list[list[str]]]:
    """Retrieval-based text aggregation: each image's prompts, what clusters will be named from, and the two lexicons.

    `facts`, the entries for results.json, gains how many class names were dropped.
    """
    settings, backend = job.settings, job.backend
    if not settings.retriever:
        return None, None, []
    all_tags = retrieval.lexicon(backend, settings.tags)
    all_attributes = retrieval.lexicon(backend, settings.attributes, "definition")
    tags, attributes = job.without_class_names(all_tags), job.without_class_names(all_attributes)
    facts["removed"] = {"tags": len(all_tags) - len(tags), "attributes": len(all_attributes) - len(attributes)}

    retriever = retrieval.load_retriever(backend)
    queries = retrieval.plain_queries(backend, retriever, job.pool)
    tags = retriever.shortlist(tags, queries, settings.num_tags)
    prompts = None
    if encoder:
        attributes = retriever.shortlist(attributes, queries, settings.num_attributes, ATTRIBUTES_SHORTLISTED)
        prompts = retrieval.retrieve_prompts(backend, encoder, retriever, queries, [tags, attributes])
    return prompts, retrieval.vocabulary(backend, retriever, queries, tags), [tags, attributes]


def embed(tail: nn.Module, views: Views, prompts: Prompts | None) -> Modal:
    """Every image's unit embeddings, unaugmented."""
    z = {"image": views.embed(lambda tokens: F.normalize(tail(tokens), dim=1))}
    if prompts:
        z["text"] = prompts.embed()
    return z


def forward(backend: Backend, model: Model, prompts: Prompts | None, batch: Batch, tokens: Tensor) -> tuple[Modal, Modal]:
    """The batch's unit embeddings z and logits, from this process's share of its trunk tokens."""
    with backend.autocast():
        h = {"image": model.tails["image"](tokens)}
        if prompts:
            h["text"] = prompts(parallel.share(batch.images), parallel.share(batch.typos))
    h = {modality: parallel.gather(x.float(), len(batch.rows)) for modality, x in h.items()}
    z = {modality: F.normalize(x, dim=1) for modality, x in h.items()}
    logits = {modality: model.classifiers[modality](x) for modality, x in z.items()}
    if model.head:
        z = {"image": model.head(h["image"])}
    return z, logits


def loss_terms(s: Settings, epoch: int, z: Modal, logits: Modal, labels: Tensor, taught: Modal, scale: float = 100) -> Modal:
    """The terms of one step's loss. z: unit rows (2B, d). logits: (2B, K). labels and taught: (2B,), -1 for none."""
    terms = {}
    teacher_temperature = losses.teacher_temperature(epoch, s.teacher_start, s.teacher_end)
    warmed_up = epoch >= WARM_UP or s.starts_clustered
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
        if modality in taught:
            terms[f"{modality}_coteaching"] = losses.label_loss(logits[modality], taught[modality])

    # The method has no term between the modalities. Table B.9 tries these two.
    if s.alignment == "clip":
        terms["alignment"] = s.nu * losses.clip_loss(z["image"], z["text"], scale)
    elif s.alignment == "cico":
        terms["alignment"] = s.nu * losses.cico_loss(z["image"], z["text"], labels)
    return terms


def teachers(epoch: int) -> dict[str, str]:
    """For each modality that is taught in this epoch, the one that teaches it."""
    if epoch < WARM_UP:
        return {}
    if epoch < MUTUAL:
        return {"image": "text"}
    return {"image": "text", "text": "image"}


def coteaching_labels(model: Model, z: Modal, labels: Tensor, k: int, epoch: int) -> Modal:
    """What each modality is taught (N,): the other's ⌊0.6·N_unlabelled/K⌋ most confident unlabelled images of each class."""
    unlabelled = labels < 0
    per_class = int(0.6 * int(unlabelled.sum()) / k)
    taught = {}
    for student, teacher in teachers(epoch).items():
        chosen = losses.select_confident(model.logits(teacher, z[teacher][unlabelled]), per_class)
        taught[student] = torch.full_like(labels, -1).masked_scatter(unlabelled, chosen.cpu())
    return taught


class CoTeaching:
    """The paper's recipe: the modalities teach each other, and have equal votes."""

    def __init__(self, job: Job, model: Model, k: int) -> None:
        self.settings = job.settings
        self.labels = job.pool.labels
        self.model = model
        self.k = k
        self.figures: dict[str, float] = {}  # for the log
        self.summary: dict[str, Any] = {}  # for results.json

    def pseudo_labels(self, epoch: int, embeddings_at: Callable[[int], Modal]) -> Modal:
        if not (self.settings.has_text and teachers(epoch)):
            return {}
        return coteaching_labels(self.model, embeddings_at(epoch), self.labels, self.k, epoch)

    def trust(self, z: Modal) -> dict[str, float]:
        return dict.fromkeys(z, 1 / len(z))

    def conclude(self, job: Job, z: Modal, trust: dict[str, float]) -> None:
        """The classifiers' vote is final."""


def make_recipe(job: Job, model: Model, k: int, views: Views, prompts: Prompts | None, loaded: set[str]) -> CoTeaching | Adaptive:
    """The one place where the recipe is chosen. `loaded` names the layers that came from --init-from."""
    if job.settings.recipe == "adaptive":
        return Adaptive.from_views(job, model, k, views, prompts, loaded)
    return CoTeaching(job, model, k)


def train(job: Job) -> Outcome:
    backend = job.backend
    summary: dict[str, Any] = {}  # for results.json

    # Once: retrieve each image's tags and attributes, and run the frozen trunks.
    tower, encoder, tails = load_model_parts(backend)
    prompts, vocabulary, lexicons = retrieve(job, encoder, summary)
    views = backend.tokens(tower, job.pool, job.settings.views)
    frozen = embed(tower.tail, views, prompts)
    k = job.number_of_classes(frozen["image"])

    model = Model(job.settings, tails, k).to(backend.device)
    loaded = job.initialise(model)
    recipe = make_recipe(job, model, k, views, prompts, loaded)
    settings, labels = recipe.settings, recipe.labels
    optimizer = training.make_optimizer(settings, model)

    @functools.lru_cache(1)
    def embeddings_at(epoch: int) -> Modal:
        """One pass before an epoch serves the teaching and the curves."""
        return embed(tower.tail, views, prompts)

    def watch(epoch: int) -> None:
        if job.watched:
            z = embeddings_at(epoch)
            job.watch(epoch, z, model.predict(settings, z, recipe.trust(z))[0])

    for epoch in range(job.resume(model, optimizer), settings.epochs):
        watch(epoch)
        training.set_rates(optimizer, settings, epoch)
        pseudo_labels = recipe.pseudo_labels(epoch, embeddings_at)  # text teaches image from epoch 11; each the other from 16
        batches = training.draw_batches(settings, labels, epoch)
        log = job.loss_log(optimizer, epoch, len(batches))

        for batch, tokens in training.with_tokens(batches, views, epoch, prompts):
            z, logits = forward(backend, model, prompts, batch, tokens)
            taught = {modality: x[batch.images] for modality, x in pseudo_labels.items()}
            terms = loss_terms(settings, epoch, z, logits, labels[batch.images], taught, tower.logit_scale)
            optimizer.zero_grad()
            torch.stack(list(terms.values())).sum().backward()
            parallel.average_gradients(model.parameters())
            optimizer.step()
            log.add(terms)

        job.record(epoch=epoch + 1, **log.means(), **recipe.figures)
        job.run.checkpoint(epoch + 1, model, optimizer)

    # The last epoch's two classifiers vote.
    watch(settings.epochs)
    z = embeddings_at(settings.epochs)
    trust = recipe.trust(z)
    clusters, confidence = model.predict(settings, z, trust)
    answers, stored = None, {}
    if fit := recipe.conclude(job, z, trust):  # the adaptive recipe clusters once more
        answers, stored = fit.answers, fit.model.tensors()
        clusters, confidence = answers.clusters, answers.confidence

    job.run.checkpoint(settings.epochs, model, optimizer, stored, k=k, trust=trust, lexicons=lexicons)
    baseline = parallel.on_first(lambda: kmeans(frozen["image"], k, job.pool.labels, settings.seed)[0])
    summary |= recipe.summary | recipe.figures | {"trust": trust}
    return Outcome(k, clusters, confidence, baseline, z, frozen, vocabulary, summary, answers=answers)


def _restored(backend: Backend, images: Images, tensors: Modal, facts: dict[str, Any]) -> tuple[Model, Modal]:
    """A finished run's model, from the tensors and the other facts of its checkpoint, and its embeddings of new images."""
    tower, encoder, tails = load_model_parts(backend)
    model = Model(backend.settings, tails, facts["k"])
    model.teacher = tensors["model.teacher"]
    model.to(backend.device).load_state_dict(section(tensors, "model"))
    if encoder:
        retriever = retrieval.load_retriever(backend)
        z_image, queries = retrieval.embeddings_and_queries(backend, tower, retriever, images)
        prompts = retrieval.retrieve_prompts(backend, encoder, retriever, queries, facts["lexicons"])
        z = {"image": z_image, "text": prompts.embed()}
    else:
        z = embed(tower.tail, backend.tokens(tower, images), None)
    return model, z


def predict(backend: Backend, images: Images, tensors: Modal, facts: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The clusters and confidences of new images, by the classifiers' vote."""
    model, z = _restored(backend, images, tensors, facts)
    return model.predict(backend.settings, z, facts["trust"])


def clustered_embeddings(backend: Backend, images: Images, tensors: Modal, facts: dict[str, Any]) -> Tensor:
    """What the adaptive recipe clusters, of new images."""
    return fuse(_restored(backend, images, tensors, facts)[1], facts["trust"])


def main(argv: Sequence[str] | None = None) -> None:
    launch.main("ssr2", train, argv, __doc__)


if __name__ == "__main__":
    main()
