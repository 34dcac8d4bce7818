"""SSR²-GCD: semi-supervised rate reduction on image and retrieved-text embeddings, with two classifiers that teach each other.

    python train_ssr2.py --dataset cub
    python train_ssr2.py --preset small --labelled sorted/ --unlabelled inbox/
    python train_ssr2.py --dataset cub --method textgcd        # or simgcd: the same loop with other losses

Defaults in [brackets] are the paper preset's; the method, dataset, preset and recipe change some (docs/training.md).
"""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import adaptive
import launch
import losses
import parallel
from backend import Backend, Images
from cache import Views
from cluster import BLOCK, class_means, estimate_k, kmeans
from encoders import Tail, WeightsError
from models import Classifier, ProjectionHead
from run import section
from settings import Settings
from text import Prompts, TextEncoder
from training import Batch, Job, Outcome, Vocabulary, draw_batches, make_optimizer, train_epoch

Modal = dict[str, Tensor]  # a tensor for "image" and, except in SimGCD, one for "text"
WARM_UP, MUTUAL = 11, 16  # the epochs, counted from 0, from which text teaches image, and image teaches text too


class Model(nn.Module):
    teacher: Tensor  # (N,): the adaptive recipe's cluster for each image

    def __init__(self, s: Settings, tails: dict[str, Tail], k: int) -> None:
        super().__init__()
        self.tails = nn.ModuleDict(tails)
        self.classifiers = nn.ModuleDict({m: Classifier(tail.dim, k, train_gain=s.method == "ssr2") for m, tail in tails.items()})
        self.head = ProjectionHead(tails["image"].dim) if s.method == "simgcd" and s.representation == "contrastive" else None
        self.register_buffer("teacher", torch.zeros(0, dtype=torch.long))

    @torch.no_grad()
    def logits(self, modality: str, z: Tensor) -> Iterator[Tensor]:
        """In blocks of rows, since N·K of them need not fit in memory."""
        return (self.classifiers[modality](block.to(self.teacher.device)).detach() for block in z.split(BLOCK))

    def predict(self, s: Settings, z: Modal, trust: dict[str, float]) -> tuple[Tensor, Tensor]:
        """Each image's cluster and confidence. The paper's vote has no temperature, which leaves it too flat for a confidence."""
        clusters, confidence = [], []
        for logits in zip(*(self.logits(m, z[m]) for m in z), strict=True):
            sharp, flat = (
                torch.stack([trust[m] * (x / tau).softmax(1) for m, x in zip(z, logits, strict=True)]).sum(0)
                for tau in (adaptive.TEMPERATURE, 1)
            )
            clusters.append((sharp if s.recipe == "adaptive" else flat).argmax(1))
            confidence.append(sharp.gather(1, clusters[-1][:, None])[:, 0])
        return torch.cat(clusters).cpu(), torch.cat(confidence).cpu()


def loss_terms(s: Settings, epoch: int, z: Modal, logits: Modal, labels: Tensor, taught: Modal, scale: float = 100) -> Modal:
    """The terms of one step's loss. z: unit rows (2B, d). logits: (2B, K). labels and taught: (2B,), -1 for none."""
    terms, teacher = {}, losses.teacher_temperature(epoch, s.teacher_start, s.teacher_end)
    for m in z:
        if s.representation == "ssr2":
            membership = logits[m].softmax(1) if epoch >= WARM_UP or s.recipe == "adaptive" else None
            terms[f"{m}_expansion"], terms[f"{m}_compression"] = losses.ssr2_terms(z[m], labels, membership, s.eps)
        elif s.representation == "contrastive":
            terms[f"{m}_contrastive"] = losses.contrastive_loss(z[m], labels)
        weights = s.supervised_weight, s.entropy_weight
        terms[f"{m}_classifier"] = losses.classifier_loss(logits[m], labels, teacher, s.student_temperature, *weights)
        if m in taught:
            terms[f"{m}_coteaching"] = losses.label_loss(logits[m], taught[m])
    if s.alignment == "clip":
        terms["alignment"] = s.nu * losses.clip_loss(z["image"], z["text"], scale)
    elif s.alignment == "cico":
        terms["alignment"] = s.nu * losses.cico_loss(z["image"], z["text"], labels)
    return terms


def forward(backend: Backend, model: Model, prompts: Prompts | None, batch: Batch, tokens: Tensor) -> tuple[Modal, Modal]:
    """The batch's embeddings and logits, from this process's share of its trunk tokens."""
    with backend.autocast():
        h = {"image": model.tails["image"](tokens)}
        if prompts:
            h["text"] = prompts(parallel.share(batch.images), parallel.share(batch.typos))
    h = {m: parallel.gather(x.float(), len(batch.rows)) for m, x in h.items()}
    z = {m: F.normalize(x, dim=1) for m, x in h.items()}
    logits = {m: model.classifiers[m](x) for m, x in z.items()}
    return {"image": model.head(h["image"])} if model.head else z, logits


def teachers(epoch: int) -> dict[str, str]:
    """Each student's teacher."""
    return {} if epoch < WARM_UP else {"image": "text"} if epoch < MUTUAL else {"image": "text", "text": "image"}


def coteaching_labels(model: Model, z: Modal, labels: Tensor, k: int, epoch: int) -> Modal:
    """What each modality is taught (N,): the other's most confident unlabelled images of each class."""
    taught, loose = {}, labels < 0
    for student, teacher in teachers(epoch).items():
        chosen = losses.select_confident(model.logits(teacher, z[teacher][loose]), int(0.6 * int(loose.sum()) / k))
        taught[student] = torch.full_like(labels, -1).masked_scatter(loose, chosen.cpu())
    return taught


def embed(tail: nn.Module, views: Views, prompts: Prompts | None) -> Modal:
    """Every image's unit embeddings, unaugmented."""
    return {"image": views.embed(lambda x: F.normalize(tail(x), dim=1))} | ({"text": prompts.embed()} if prompts else {})


def retrieve(
    job: Job, encoder: TextEncoder | None, facts: dict[str, Any]
) -> tuple[Prompts | None, Vocabulary | None, list[list[str]]]:
    """Each image's tags and attributes, what clusters will be named from, and the two lexicons. The retriever is not kept."""
    s, backend = job.s, job.backend
    if not s.retriever:
        return None, None, []
    whole = {"tags": backend.lexicon(s.tags), "attributes": backend.lexicon(s.attributes, "definition")}
    lexicons = [job.without_class_names(entries) for entries in whole.values()]
    facts["removed"] = {name: len(whole[name]) - len(kept) for name, kept in zip(whole, lexicons, strict=True)}
    names, retriever = backend.lexicon(s.vocabulary) if s.vocabulary else lexicons[0], backend.retriever()
    queries = backend.queries(retriever, job.pool).embed()
    prompts = backend.prompts(encoder, retriever, queries, lexicons) if encoder else None
    return prompts, Vocabulary(queries, retriever.keys(names).cpu(), names), lexicons


class Adaptive:
    """The adaptive recipe: a clustering of the frozen embeddings starts both classifiers and, kept up to date, teaches them."""

    @torch.no_grad()
    def __init__(self, job: Job, model: Model, tail: Tail, h: Tensor, text: Tensor | None, k: int) -> None:
        s, given, put = job.s, job.pool.labels, job.backend.put
        self.model, self.k, self.held = model, k, adaptive.hold_out(given, s.seed)
        self.labels, self.answers = given.masked_fill(self.held, -1), given[self.held]
        fixed = adaptive.fixed(s.whiten, s.smooth, s.balance, bool(job.k))
        self.use = parallel.on_first(lambda: adaptive.choose(h, given, k, s.seed, fixed))
        start = parallel.on_first(lambda: adaptive.cluster(h, self.labels, k, self.use, s.seed))
        tail.append(put(start.mean), put(start.matrix))  # the whitening becomes part of the projection
        self.spread = max(0.0, 1 - len(h) * float(start.mean.norm() / h.norm()) ** 2)  # the variance's share of |h|²
        model.teacher = put(start.clusters)
        model.get_parameter("classifiers.image.weight").copy_(start.centres)
        if text is not None:
            means = class_means(text, start.clusters, k)[0] + 1e-3 * text.mean(0)  # so that an empty cluster has a direction
            model.get_parameter("classifiers.text.weight").copy_(F.normalize(means, dim=1))

    def weigh(self, z: Modal) -> tuple[dict[str, float], dict[str, float]]:
        guesses = {m: torch.cat([x.argmax(1) for x in self.model.logits(m, z[m][self.held])]).cpu() for m in z}
        return adaptive.weigh({m: guess == self.answers for m, guess in guesses.items()})

    def teach(self, z: Modal, trust: dict[str, float]) -> Modal:
        clusters = parallel.on_first(lambda: adaptive.teach(z, trust, self.labels, self.model.teacher.cpu(), self.k, self.use))
        self.model.teacher.copy_(clusters)
        return dict.fromkeys(z, clusters)


def train(job: Job) -> Outcome:
    s, backend, labels, facts = job.s, job.backend, job.pool.labels, dict[str, Any]()

    # Once: retrieve each image's text, and run the frozen trunks.
    tower, encoder = backend.image_tower(), backend.text_encoder() if s.has_text else None
    tails = {"image": tower.tail} | ({"text": encoder.tail} if encoder else {})
    if s.alignment == "clip" and tails["image"].dim != tails["text"].dim:
        raise WeightsError("--alignment clip needs --image-encoder and --text-encoder to embed in the same number of dimensions")
    prompts, vocabulary, lexicons = retrieve(job, encoder, facts)
    views = backend.tokens(tower, job.pool, s.views)
    h = views.embed(tower.tail)
    frozen = {"image": F.normalize(h, dim=1)} | ({"text": prompts.embed()} if prompts else {})

    k = job.k or parallel.on_first(lambda: estimate_k(frozen["image"], labels, job.n_old, seed=s.seed).k)
    model = Model(s, tails, k).to(backend.device)
    if adapt := Adaptive(job, model, tower.tail, h, frozen.get("text"), k) if s.recipe == "adaptive" else None:
        labels, facts["ingredients"] = adapt.labels, asdict(adapt.use)
        s = replace(s, entropy_weight=s.entropy_weight * adapt.use.balance)  # that term would even out classes that are not even
        s = replace(s, encoder_lr=s.encoder_lr * adapt.spread)  # whitening images that look alike magnifies the towers' steps
    optimizer = make_optimizer(s, model)

    def steps(epoch: int, batches: list[Batch], taught: Modal) -> Iterator[Modal]:
        for batch, tokens in zip(batches, views.stream(parallel.share(batch.rows) for batch in batches), strict=True):
            z, logits = forward(backend, model, prompts, batch, tokens)
            lessons = {m: x[batch.images] for m, x in taught.items()}
            yield loss_terms(s, epoch, z, logits, labels[batch.images], lessons, tower.logit_scale)

    for epoch in range(job.resume(model, optimizer), s.epochs + 1):
        # One pass over the unaugmented images serves the teachers, the trust and, after the last epoch, the prediction.
        coteaching = s.has_text and teachers(epoch)
        z = embed(tower.tail, views, prompts) if adapt or coteaching or s.curves or epoch == s.epochs else {}
        trust, notes = adapt.weigh(z) if adapt else (dict.fromkeys(tails, 1 / len(tails)), {})
        if s.curves:
            job.watch(epoch, z, model.predict(s, z, trust)[0])
        if epoch < s.epochs:
            taught = adapt.teach(z, trust) if adapt else coteaching_labels(model, z, labels, k, epoch) if coteaching else {}
            batches = draw_batches(s, labels, epoch)
            job.record(epoch=epoch + 1, **train_epoch(s, optimizer, epoch, steps(epoch, batches, taught), len(batches)), **notes)
            job.run.checkpoint(epoch + 1, model, optimizer)

    job.run.checkpoint(s.epochs, model, optimizer, k=k, trust=trust, lexicons=lexicons)
    baseline = parallel.on_first(lambda: kmeans(frozen["image"], k, job.pool.labels, s.seed)[0])
    return Outcome(k, *model.predict(s, z, trust), baseline, z, frozen, vocabulary, facts | notes | {"trust": trust})


def predict(backend: Backend, images: Images, tensors: Modal, facts: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The clusters and confidences of new images, from a finished run's checkpoint."""
    s, tower, prompts = backend.s, backend.image_tower(), None
    encoder = backend.text_encoder() if s.has_text else None
    model = Model(s, {"image": tower.tail} | ({"text": encoder.tail} if encoder else {}), facts["k"])
    model.teacher = tensors["model.teacher"]
    model.to(backend.device).load_state_dict(section(tensors, "model"))
    if encoder:
        retriever = backend.retriever()
        prompts = backend.prompts(encoder, retriever, backend.queries(retriever, images).embed(), facts["lexicons"])
    return model.predict(s, embed(tower.tail, backend.tokens(tower, images), prompts), facts["trust"])


def main(argv: Sequence[str] | None = None) -> None:
    launch.main("ssr2", train, argv, __doc__)


if __name__ == "__main__":
    main()
