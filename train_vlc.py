"""VLC: contrastive learning anchored on each image's nearest words, which also estimates the number of classes.

    python train_vlc.py --dataset cub
    python train_vlc.py --preset small --labelled sorted/ --unlabelled inbox/
    python train_vlc.py --dataset cub --method gcd        # or kmeans, sskmeans, ward: those three train nothing

Defaults in [brackets] are the paper preset's; the method, dataset, preset and recipe change some (docs/training.md).
"""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import adaptive
import launch
import losses
import parallel
import rta
from adaptive import Clustering
from backend import Backend, Images
from cache import Views
from cluster import assign, class_means, estimate_k, kmeans, known_first, sample, ward
from encoders import Tail, WeightsError
from models import ImagePrototype, ProjectionHead, TextPrototype
from run import prefixed, section
from settings import Settings
from training import Batch, Job, Outcome, Vocabulary, draw_batches, make_optimizer, train_epoch


class Model(nn.Module):
    def __init__(self, s: Settings, tail: Tail, word_dim: int) -> None:
        super().__init__()
        dim, heads = tail.dim, math.gcd(tail.dim, 8)
        if s.has_text and s.text_pooling == "mean" and word_dim != dim:
            raise WeightsError("--text-pooling mean needs --image-encoder and the words to have the same number of dimensions")
        self.tails = nn.ModuleDict({"image": tail})
        self.image = ImagePrototype(dim, heads, s.image_branch if s.has_text else "none", residual=s.recipe == "adaptive")
        self.text = TextPrototype(dim, word_dim, heads, s.text_pooling if s.has_text else "mean")
        self.head = ProjectionHead(dim, wide=65536) if s.method == "gcd" and s.representation == "contrastive" else nn.Identity()

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Trunk tokens -> the image embedding h (n, d) and the image prototype v, unit rows (n, d)."""
        tail = self.tails["image"]
        assert isinstance(tail, Tail)
        if self.image.attention and tokens.is_cpu and len(tokens) > 8:  # a few images at a time stay in a CPU's caches
            h, v = zip(*map(self, tokens.split(8)), strict=True)
            return torch.cat(h), torch.cat(v)
        outputs = tail.all_tokens(tokens) if self.image.attention else tail(tokens)[:, None]
        return outputs[:, 0], self.image(outputs)


def forward(
    backend: Backend, model: Model, batch: Batch, tokens: Tensor, keys: Tensor, queries: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The batch's prototypes v and t, from this process's share of its trunk tokens. Without `queries`, h finds the words."""
    s, n = backend.s, len(batch.rows)
    with backend.autocast():
        h, v = model(tokens)
    h, v = parallel.gather(h.float(), n), parallel.gather(v, n)
    words = rta.nearest(F.normalize(h, dim=1) if queries is None else parallel.gather(queries, n), keys, s.num_words)
    words = rta.swap_words(words, backend.put(batch.swap)) if s.text_swap else words
    return v, model.text(h, keys[words])[0]


def loss_terms(s: Settings, v: Tensor, t: Tensor, labels: Tensor, scale: float = 100) -> dict[str, Tensor]:
    """Eq. 3: λ·Eq. 1 + (1-λ)·Eq. 2, or Table 3's stand-in for Eq. 2."""
    cross = {
        "fused": lambda: losses.cross_fusion_loss(v, t),
        "separate": lambda: losses.separate_fusion_loss(v, t),
        "infonce": lambda: losses.info_nce(v),
        "clip": lambda: losses.clip_loss(v, t, scale),
    }[s.cross_loss]()
    supervised = losses.vlc_supervised_loss(v, labels, supcon=s.supcon)
    return {"supervised": s.supervised_weight * supervised, "cross": (1 - s.supervised_weight) * cross}


def gcd_clusters(job: Job, model: Model, views: Views, labels: Tensor) -> Tensor:
    """GCD has no classifier, so its own k-means gives the SSR² loss each image's class (N,) for the coming epoch."""
    v, seed = views.embed(lambda x: model(x)[1]), job.s.seed
    return parallel.on_first(lambda: kmeans(v, job.k or estimate_k(v, labels, job.n_old, seed=seed).k, labels, seed, 1)[0])


def gcd_terms(backend: Backend, model: Model, tokens: Tensor, labels: Tensor, clusters: Tensor) -> dict[str, Tensor]:
    """The GCD baseline, with its contrastive loss or with SSR²'s."""
    with backend.autocast():
        z = F.normalize(model.head(parallel.gather(model(tokens)[0].float(), len(labels))).float(), dim=1)
    if backend.s.representation == "contrastive":
        return {"contrastive": losses.contrastive_loss(z, labels, backend.s.supervised_weight)}
    return dict(zip(("expansion", "compression"), losses.ssr2_terms(z, labels, clusters, backend.s.eps), strict=True))


def validate(v: Tensor, labels: Tensor, held: Tensor | None, n_old: int, seed: int) -> dict[str, float]:
    """K, and the accuracy that ranks this epoch: of all labelled images, or of the `held` ones if training saw the others."""
    k, accuracy, clusters = estimate_k(v, labels, n_old, seed=seed)
    n = max(1, int(((labels >= 0) & (clusters >= 0)).sum()))
    if held is not None and (held := held & (clusters >= 0)).any():
        n = int(held.sum())
        matched = known_first(clusters, labels.masked_fill(clusters < 0, -1), k)
        accuracy = 100 * float((matched[labels[held]] == clusters[held]).float().mean())
    return {"k": k, "validation": accuracy, "standard_error": math.sqrt(accuracy * (100 - accuracy) / n)}


def best_record(s: Settings, log: list[dict[str, Any]]) -> dict[str, Any]:
    """The first epoch with the best validation accuracy; GCD keeps its last. Epoch 0 has a start of one standard error."""
    if s.method == "gcd" and s.recipe == "paper":
        return log[-1]
    return max(log, key=lambda record: record["validation"] + record["standard_error"] * (record["epoch"] == 0))


def final_clustering(s: Settings, v: Tensor, labels: Tensor, k: int, k_given: bool) -> tuple[Clustering, dict[str, Any]]:
    """The pool's clusters, numbered old classes first."""
    if s.recipe == "adaptive":
        use = adaptive.choose(v, labels, k, s.seed, adaptive.fixed(s.whiten, s.smooth, s.balance, k_given))
        return adaptive.cluster(v, labels, k, use, s.seed), {"ingredients": asdict(use)}
    if s.method in ("gcd", "sskmeans"):
        return Clustering.nearest_centre(*kmeans(v, k, labels, s.seed)), {}
    clusters, centres = ward(v, k, s.seed) if s.method == "ward" else kmeans(v, k, seed=s.seed)
    order = known_first(clusters, labels, k)
    return Clustering.nearest_centre(order.argsort()[clusters], centres[order]), {}


class Words:
    """The word memory, and what searches it: h itself, or where images and words share no space, a frozen retriever."""

    def __init__(self, job: Job, frozen: Tensor, frozen_scored: Tensor) -> None:
        s, backend = job.s, job.backend
        whole, retriever = backend.word_memory(), backend.retriever()
        self.memory = job.without_class_names(whole, single_words=True)
        names = backend.lexicon(s.vocabulary) if s.vocabulary else self.memory
        self.removed, self.keys = len(whole) - len(self.memory), retriever.keys(self.memory)
        live = s.retriever in ("backbone", s.image_encoder)
        self.views = None if live else backend.queries(retriever, job.pool, s.views if s.has_text else 0)
        self.pool_queries = self.views.embed() if self.views else frozen
        queries = frozen_scored if live else backend.queries(retriever, job.scored).embed()
        self.vocabulary = Vocabulary(queries, retriever.keys(names).cpu(), names)

    @torch.no_grad()
    def examples(self, model: Model, scored: Views, k: int) -> list[dict[str, Any]]:
        """Fig. 5: a few images' words, and the attention that each gets."""
        rows = sample(len(scored), 8)
        h = model(torch.cat(list(scored.stream([torch.stack([rows, 0 * rows], 1)]))))[0]
        found = rta.nearest(self.vocabulary.queries[rows] if self.views else F.normalize(h, dim=1), self.keys, k)
        triples = zip(rows.tolist(), found.tolist(), model.text(h, self.keys[found])[1].tolist(), strict=True)
        return [{"row": row, "words": [self.memory[i] for i in index], "attention": weights} for row, index, weights in triples]


def train(job: Job) -> Outcome:
    s, backend, labels, n_old = job.s, job.backend, job.pool.labels, job.n_old

    # Once: run the frozen trunk and embed the word memory.
    tower = backend.image_tower()
    views = backend.tokens(tower, job.pool, s.views if s.epochs else 0)
    validation, scored = (views if part is job.pool else backend.tokens(tower, part) for part in (job.validation, job.scored))
    frozen = F.normalize(views.embed(tower.tail), dim=1)
    frozen_scored = frozen if scored is views else F.normalize(scored.embed(tower.tail), dim=1)
    words = Words(job, frozen, frozen_scored) if s.retriever else None
    keys = words.keys if words else torch.zeros(0, tower.tail.dim)

    # The adaptive recipe holds some labels out, and scales t by how well the words' mean classifies those images.
    text_scale, held, facts = 1.0, None, dict[str, Any]()
    if s.recipe == "adaptive" and s.epochs:
        held = adaptive.hold_out(labels, s.seed)
        labels = labels.masked_fill(held, -1)
        spaces = {"image": frozen} | ({"text": rta.mean_words(words.pool_queries, keys, s.num_words)} if words else {})
        right = {m: assign(z[held], class_means(z, labels, n_old)[0]) == job.pool.labels[held] for m, z in spaces.items()}
        trust, notes = adaptive.weigh(right)
        text_scale, facts = min(1.0, trust.get("text", 0) / trust["image"]), notes | {"trust": trust}

    model = Model(s, tower.tail, keys.shape[1]).to(backend.device)
    best, optimizer = copy.deepcopy(model), make_optimizer(s, model)
    both = nn.ModuleDict({"now": model, "best": best})

    def steps(batches: list[Batch]) -> Iterator[dict[str, Tensor]]:
        rows = [parallel.share(batch.rows) for batch in batches]
        found = words.views.stream(rows) if words and words.views and s.has_text else [None] * len(rows)
        clusters = gcd_clusters(job, model, views, labels) if (s.method, s.representation) == ("gcd", "ssr2") else labels
        for batch, tokens, queries in zip(batches, views.stream(rows), found, strict=True):
            if s.method == "gcd":
                yield gcd_terms(backend, model, tokens, labels[batch.images], clusters[batch.images])
            else:
                v, t = forward(backend, model, batch, tokens, keys, queries)
                yield loss_terms(s, v, text_scale * t, labels[batch.images], tower.logit_scale)

    def assess() -> dict[str, float]:
        v = validation.embed(lambda x: model(x)[1])
        return parallel.on_first(lambda: validate(v, job.validation.labels, held if validation is views else None, n_old, s.seed))

    done = job.resume(both, optimizer)
    if not job.run.log and (s.recipe == "adaptive" or not s.epochs):
        job.record(epoch=0, **assess())  # the frozen embedding competes too, so training can only help
    for epoch in range(done, s.epochs):
        batches = draw_batches(s, labels, epoch)
        job.record(epoch=epoch + 1, **train_epoch(s, optimizer, epoch, steps(batches), len(batches)), **assess())
        if best_record(s, job.run.log)["epoch"] == epoch + 1:
            best.load_state_dict(model.state_dict())
        if s.curves:
            v = views.embed(lambda x: model(x)[1])
            job.watch(epoch + 1, {"image": v}, kmeans(v, job.run.log[-1]["k"], seed=s.seed, restarts=1)[0])
        job.run.checkpoint(epoch + 1, both, optimizer)

    # The best epoch's prototypes are clustered, with its K unless one was given.
    chosen = best_record(s, job.run.log)
    facts |= {"best_epoch": chosen["epoch"], "k_estimate": chosen["k"]}
    k, v = job.k or chosen["k"], views.embed(lambda x: best(x)[1])
    v_scored = v if scored is views else scored.embed(lambda x: best(x)[1])
    rule, notes = parallel.on_first(lambda: final_clustering(s, v, job.pool.labels, k, bool(job.k)))
    job.run.checkpoint(s.epochs, both, optimizer, prefixed("rule", rule._asdict()), word_dim=keys.shape[1])
    before = {"image": frozen_scored}
    if words:
        before["text"] = rta.mean_words(words.vocabulary.queries, keys, s.num_words)
        facts |= {
            "removed": {"words": words.removed},
            "examples": words.examples(best, scored, s.num_words) if s.has_text else [],
        }

    def place(rule: Clustering) -> Tensor:  # Ward's own clusters need not be those of the nearest centres
        return rule.clusters if s.method == "ward" and scored is views else rule.place(v_scored)[0]

    def cluster_at(k: int, given: bool) -> Tensor:
        return place(final_clustering(s, v, job.pool.labels, k, given)[0])

    baseline = assign(frozen_scored, parallel.on_first(lambda: kmeans(frozen, k, job.pool.labels, s.seed)[1]))
    confidence, vocabulary = rule.place(v_scored)[1], words.vocabulary if words else None
    return Outcome(k, place(rule), confidence, baseline, {"image": v_scored}, before, vocabulary, facts | notes, cluster_at)


def predict(backend: Backend, images: Images, tensors: dict[str, Tensor], facts: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The clusters and confidences of new images, from a finished run's checkpoint."""
    tower = backend.image_tower()
    model = Model(backend.s, tower.tail, facts["word_dim"]).to(backend.device)
    model.load_state_dict(section(tensors, "model.best"))
    return Clustering(**section(tensors, "rule")).place(backend.tokens(tower, images).embed(lambda x: model(x)[1]))


def main(argv: Sequence[str] | None = None) -> None:
    launch.main("vlc", train, argv, __doc__)


if __name__ == "__main__":
    main()
