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
from text import Prompts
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


@torch.no_grad()
def start_from(model: Model, start: adaptive.Clustering, frozen: Modal, device: torch.device) -> None:
    """The adaptive recipe's start: the clustering's whitening goes into the projection, and its centres into the classifiers."""
    tail, text = model.tails["image"], frozen.get("text")
    assert isinstance(tail, Tail)
    tail.append(start.mean.to(device), start.matrix.to(device))
    model.teacher = start.clusters.to(device)
    model.get_parameter("classifiers.image.weight").copy_(start.centres)
    if text is not None:
        means = class_means(text, start.clusters, len(start.centres))[0]
        model.get_parameter("classifiers.text.weight").copy_(F.normalize(means + 1e-3 * text.mean(0), dim=1))


def train(job: Job) -> Outcome:
    s, backend, labels = job.s, job.backend, job.pool.labels

    # Once: load the towers, retrieve each image's tags and attributes, and run the frozen trunks.
    tower, encoder = backend.image_tower(), backend.text_encoder() if s.has_text else None
    tails = {"image": tower.tail} | ({"text": encoder.tail} if encoder else {})
    if s.alignment == "clip" and tails["image"].dim != tails["text"].dim:
        raise WeightsError("--alignment clip needs --image-encoder and --text-encoder to embed in the same number of dimensions")
    prompts, vocabulary, lexicons, facts = None, None, [], dict[str, Any]()
    if s.retriever:
        whole = [backend.lexicon(s.tags), backend.lexicon(s.attributes, "definition")]
        lexicons = [job.without_class_names(entries) for entries in whole]
        facts["removed"] = {"tags": len(whole[0]) - len(lexicons[0]), "attributes": len(whole[1]) - len(lexicons[1])}
        retriever, names = backend.retriever(), backend.lexicon(s.vocabulary) if s.vocabulary else lexicons[0]
        queries = backend.queries(retriever, job.pool).embed()
        vocabulary = Vocabulary(queries, retriever.keys(names).cpu(), names)
        prompts = backend.prompts(encoder, retriever, queries, lexicons) if encoder else None
        del retriever  # H/14 is 4 GB
    views = backend.tokens(tower, job.pool, s.views)
    h = views.embed(tower.tail)
    frozen = {"image": F.normalize(h, dim=1)} | ({"text": prompts.embed()} if prompts else {})

    k = job.k or parallel.on_first(lambda: estimate_k(frozen["image"], labels, job.n_old, seed=s.seed).k)
    model, trust = Model(s, tails, k).to(backend.device), dict.fromkeys(tails, 1 / len(tails))
    if s.recipe == "adaptive":
        held = adaptive.hold_out(labels, s.seed)
        use = parallel.on_first(
            lambda: adaptive.choose(h, labels, k, s.seed, adaptive.fixed(s.whiten, s.smooth, s.balance, bool(job.k)))
        )
        labels, facts["ingredients"] = labels.masked_fill(held, -1), asdict(use)
        start_from(model, parallel.on_first(lambda: adaptive.cluster(h, labels, k, use, s.seed)), frozen, backend.device)
        s = replace(s, entropy_weight=s.entropy_weight * use.balance)  # that term would even out classes that are not even
    optimizer = make_optimizer(s, model)

    def steps(epoch: int, batches: list[Batch], taught: Modal) -> Iterator[Modal]:
        for batch, tokens in zip(batches, views.stream(parallel.share(batch.rows) for batch in batches), strict=True):
            z, logits = forward(backend, model, prompts, batch, tokens)
            yield loss_terms(
                s, epoch, z, logits, labels[batch.images], {m: x[batch.images] for m, x in taught.items()}, tower.logit_scale
            )

    for epoch in range(job.resume(model, optimizer), s.epochs + 1):
        # One pass over the unaugmented images serves the teachers, the trust and, at the end, the prediction.
        taught, notes, coteaching = Modal(), dict[str, float](), s.has_text and epoch >= WARM_UP
        if s.recipe == "adaptive" or coteaching or s.curves or epoch == s.epochs:
            z = embed(tower.tail, views, prompts)
        if s.recipe == "adaptive":
            right = {m: torch.cat([x.argmax(1) for x in model.logits(m, z[m][held])]).cpu() == job.pool.labels[held] for m in z}
            trust, notes = adaptive.weigh(right)
        if s.curves:
            job.watch(epoch, z, model.predict(s, z, trust)[0])
        if epoch == s.epochs:
            break
        if s.recipe == "adaptive":
            clusters = parallel.on_first(lambda: adaptive.teach(z, trust, labels, model.teacher.cpu(), k, use))  # noqa: B023
            model.teacher, taught = backend.put(clusters), dict.fromkeys(z, clusters)
        elif coteaching:
            taught = coteaching_labels(model, z, labels, k, epoch)
        batches = draw_batches(s, labels, epoch)
        job.record(epoch=epoch + 1, **train_epoch(s, optimizer, epoch, steps(epoch, batches, taught), len(batches)), **notes)
        job.run.checkpoint(epoch + 1, model, optimizer)

    job.run.checkpoint(s.epochs, model, optimizer, k=k, trust=trust, lexicons=lexicons if prompts else [])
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
