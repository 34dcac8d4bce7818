"""VLC: contrastive learning anchored on each image's nearest words, which also estimates the number of classes.

    python train_vlc.py --dataset cub
    python train_vlc.py --preset small --labelled sorted/ --unlabelled inbox/
    python train_vlc.py --dataset cub --method gcd        # or kmeans, sskmeans, ward: those three train nothing

Defaults in [brackets] are the paper preset's; the method, dataset, preset and recipe change some (docs/training.md).
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import adaptive
import baselines
import launch
import losses
import parallel
import rta
import training
from backend import Backend, Images
from baselines import gcd_clusters, gcd_terms  # noqa: F401 (released here)
from cluster import Clustering
from encoders import Tail, WeightsError
from models import ImagePrototype, TextPrototype
from run import section
from settings import Settings
from text import Words  # noqa: F401 (released here)
from training import Batch, Job, Outcome
from training.selection import Features, Recipe, Selection, validate  # noqa: F401 (released here)


class Model(nn.Module):
    """§3.2: the image tower's last block, self-attention for the image prototype v, cross-attention for the text prototype t."""

    def __init__(self, s: Settings, tail: Tail, word_dim: int) -> None:
        super().__init__()
        if s.has_text and s.text_pooling == "mean" and word_dim != tail.dim:
            raise WeightsError("--text-pooling mean needs --image-encoder and the words to have the same number of dimensions")
        heads = math.gcd(tail.dim, 8)
        image_branch, text_pooling = (s.image_branch, s.text_pooling) if s.has_text else ("none", "mean")
        self.tails = nn.ModuleDict({"image": tail})
        self.image = ImagePrototype(tail.dim, heads, image_branch, s.residual_attention)
        self.text = TextPrototype(tail.dim, word_dim, heads, text_pooling)
        self.head = baselines.projection_head(s, tail.dim) or nn.Identity()

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Trunk tokens -> the image embedding h (n, d) and the image prototype v, unit rows (n, d)."""
        tail = self.tails["image"]
        assert isinstance(tail, Tail)
        if not self.image.attention:
            h = tail(tokens)
            return h, self.image(h[:, None])
        if tail.read == "head":  # it gives h, and passes the other tokens on as they are
            h = tail(tokens)
            return h, self.image(h[:, None], frozen_tokens=tokens)
        if not tokens.is_cpu:
            return self._from_all_tokens(tail, tokens)
        # A few images at a time stay in a CPU's caches. In float32 their activations would fill 7 GB, and are computed again.
        compute = functools.partial(self._from_all_tokens, tail)
        if torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu"):
            compute = functools.partial(checkpoint, compute, use_reentrant=False)
        hs, vs = zip(*map(compute, tokens.split(8)), strict=True)
        return torch.cat(hs), torch.cat(vs)

    def _from_all_tokens(self, tail: Tail, tokens: Tensor) -> tuple[Tensor, Tensor]:
        outputs = tail.all_tokens(tokens)
        return outputs[:, 0].clone(), self.image(outputs)  # a view would keep all the tokens in memory


def forward(
    backend: Backend, model: Model, batch: Batch, tokens: Tensor, keys: Tensor, queries: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The batch's prototypes v and t, from this process's share of its trunk tokens. Without `queries`, h finds the words."""
    settings, n = backend.settings, len(batch.rows)
    with backend.autocast():
        h, v = model(tokens)
    h, v = parallel.gather(h.float(), n), parallel.gather(v, n)

    queries = F.normalize(h, dim=1) if queries is None else parallel.gather(queries, n)
    words = rta.nearest(queries, keys, settings.num_words)  # (2B, k)
    if settings.text_swap:
        words = rta.swap_words(words, backend.put(batch.swap))
    t, _ = model.text(h, keys[words])
    return v, t


def loss_terms(s: Settings, v: Tensor, t: Tensor, labels: Tensor, scale: float = 100) -> dict[str, Tensor]:
    """Eq. 3: λ·Eq. 1 + (1-λ)·Eq. 2. v, t: unit rows (2B, d). labels: (2B,), -1 for none."""
    cross = {
        "fused": lambda: losses.cross_fusion_loss(v, t),  # Eq. 2; the others are Table 3's stand-ins for it
        "separate": lambda: losses.separate_fusion_loss(v, t),
        "infonce": lambda: losses.info_nce(v),
        "clip": lambda: losses.clip_loss(v, t, scale),
    }[s.cross_loss]()
    supervised = losses.vlc_supervised_loss(v, labels, supcon=s.supcon)  # Eq. 1
    return {"supervised": s.supervised_weight * supervised, "cross": (1 - s.supervised_weight) * cross}


def make_recipe(settings: Settings) -> Recipe:
    """The one place where the recipe is chosen."""
    if settings.recipe == "adaptive":
        return adaptive.DiscoverySelection(settings) if settings.discovers else adaptive.AdaptiveSelection(settings)
    return baselines.RECIPES.get(settings.method, Recipe)(settings)


def train(job: Job) -> Outcome:
    settings, backend = job.settings, job.backend
    recipe = make_recipe(settings)
    if settings.method != "vlc":
        return baselines.train(job, recipe, Model)

    # Once: run the frozen trunk over the images, and embed the word memory (§3.1).
    features = Features(job)
    tower, words = features.tower, features.words
    assert words
    labels = recipe.training_labels(job, features)

    model = Model(settings, tower.tail, features.word_dim).to(backend.device)
    job.initialise(model)
    optimizer = training.make_optimizer(settings, model)
    selection = Selection(job, features, recipe, model, optimizer)

    for epoch in range(selection.resume(), settings.epochs):
        training.set_rates(optimizer, settings, epoch)
        batches = training.draw_batches(settings, labels, epoch)
        word_queries = words.queries(training.own_rows(batches))
        log = job.loss_log(optimizer, epoch, len(batches))

        for (batch, tokens), queries in zip(training.with_tokens(batches, features.pool, epoch), word_queries, strict=True):
            v, t = forward(backend, model, batch, tokens, words.keys, queries)  # §3.2
            terms = loss_terms(settings, v, recipe.text_scale * t, labels[batch.images], tower.logit_scale)  # Eqs. 1 to 3
            optimizer.zero_grad()
            torch.stack(list(terms.values())).sum().backward()
            parallel.average_gradients(model.parameters())
            optimizer.step()
            log.add(terms)

        loss_means = log.means()
        k_and_accuracy = selection.validate()  # §3.3: one Ward tree, cut at every K
        job.record(epoch=epoch + 1, **loss_means, **k_and_accuracy)
        selection.checkpoint(epoch + 1)

    return selection.outcome()  # k-means on the best epoch's v


def clustered_embeddings(backend: Backend, images: Images, tensors: dict[str, Tensor], facts: dict[str, Any]) -> Tensor:
    """New images' v, from the tensors and the other facts of a finished run's checkpoint."""
    tower = backend.image_tower()
    model = Model(backend.settings, tower.tail, facts["word_dim"]).to(backend.device)
    model.load_state_dict(section(tensors, "model.best"))
    return backend.tokens(tower, images).embed(lambda tokens: model(tokens)[1])


def predict(backend: Backend, images: Images, tensors: dict[str, Tensor], facts: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Their clusters and confidences, by the nearest centre."""
    return Clustering(**section(tensors, "rule")).place(clustered_embeddings(backend, images, tensors, facts))


def best_record(s: Settings, log: list[dict[str, Any]]) -> dict[str, Any]:
    """The log's line for the epoch that these settings keep."""
    return make_recipe(s).best(log)


def final_clustering(s: Settings, v: Tensor, labels: Tensor, k: int, k_given: bool) -> tuple[Clustering, dict[str, Any]]:
    """The clustering that these settings end with."""
    return make_recipe(s).cluster(v, labels, k, k_given)


def main(argv: Sequence[str] | None = None) -> None:
    launch.main("vlc", train, argv, __doc__)


if __name__ == "__main__":
    main()
