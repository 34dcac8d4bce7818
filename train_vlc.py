"""VLC: contrastive learning anchored on each image's nearest words, which also estimates the number of classes.

    python train_vlc.py --dataset cub
    python train_vlc.py --preset small --labelled sorted/ --unlabelled inbox/
    python train_vlc.py --dataset cub --method gcd        # or kmeans, sskmeans, ward: those three train nothing

Defaults in [brackets] are the paper preset's; the method, dataset, preset and recipe change some (docs/training.md).
"""

import copy
import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ssr2_vlc import baselines, cluster, config, experiment, losses, rta, system, training
from ssr2_vlc.config import Settings
from ssr2_vlc.encoders.tower import Tail
from ssr2_vlc.features.retrieval import Words
from ssr2_vlc.models import ImagePrototype, TextPrototype
from ssr2_vlc.selection import Selection, clustered


class Model(nn.Module):
    """§3.2: the image tower's last block, self-attention for the image prototype v, cross-attention for the text prototype t."""

    def __init__(self, s: Settings, tail: Tail, word_dim: int) -> None:
        super().__init__()
        if s.has_text and s.text_pooling == "mean" and word_dim != tail.dim:
            raise system.UserError(
                "--text-pooling mean needs --image-encoder and the words to have the same number of dimensions"
            )
        image_branch, text_pooling = (s.image_branch, s.text_pooling) if s.has_text else ("none", "mean")
        self.tails = nn.ModuleDict({"image": tail})
        self.image = ImagePrototype(tail.dim, kind=image_branch, residual=s.residual_attention)
        self.text = TextPrototype(tail.dim, word_dim, kind=text_pooling)
        self.head = baselines.projection_head(s, tail.dim) or nn.Identity()

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Trunk tokens -> the image embedding h (n, d) and the image prototype v, unit rows (n, d)."""
        tail = self.tails["image"]
        assert isinstance(tail, Tail)
        needs_all = self.image.attention is not None and tail.frozen_patches(tokens) is None
        compute = functools.partial(self._from_all_tokens if needs_all else self._from_class_token, tail)
        if not tokens.is_cpu:
            return compute(tokens)
        # A few images at a time stay in a CPU's caches. In float32 all tokens' activations would fill 7 GB: they are recomputed.
        if needs_all and torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu"):
            compute = functools.partial(checkpoint, compute, use_reentrant=False)
        hs, vs = zip(*map(compute, tokens.split(8 if needs_all else 128)), strict=True)
        return torch.cat(hs), torch.cat(vs)

    def _from_class_token(self, tail: Tail, tokens: Tensor) -> tuple[Tensor, Tensor]:
        h = tail(tokens)
        return h, self.image(h[:, None], frozen_tokens=tail.frozen_patches(tokens))

    def _from_all_tokens(self, tail: Tail, tokens: Tensor) -> tuple[Tensor, Tensor]:
        outputs = tail.all_tokens(tokens)
        return outputs[:, 0].clone(), self.image(outputs)  # a view would keep all the tokens in memory


def nearest_words(s: Settings, searcher: Tail, batch: training.Batch, keys: Tensor) -> Tensor:
    """Each view's nearest words (2B, k), as rows of `keys`. `searcher` finds them, or else a retriever's queries."""
    queries = batch.queries
    if queries is None:
        queries = F.normalize(torch.cat([searcher(part) for part in batch.tokens.split(128)]).float(), dim=1)
    words = rta.nearest(training.gather(queries, len(batch.images)), keys, s.num_words)
    if s.text_swap:
        words = rta.swap_words(words, system.put(batch.swap, words.device))
    return words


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


def main(argv: Sequence[str] | None = None) -> None:
    with experiment.start(config.parse("vlc", argv, __doc__)) as run:
        if run.finished:
            return
        settings, features, labels = run.settings, run.features, run.pool.labels

        # Once: run the frozen trunk over the images, and embed the word memory (§3.1).
        tower = features.tower("image")
        kept = settings.views if settings.epochs else 0
        images = run.images.map(lambda part: features.image_tokens(tower, part, kept if part is run.pool else 0))
        frozen = images._replace(validation=images.scored).map(lambda part: F.normalize(part.embed(tower.tail), dim=1))
        words = Words(features, run.images, frozen, run.dropped_names) if settings.retriever else None

        # Labels that training has seen cannot validate it, so where there is no test split, some are held out.
        held = None
        if settings.epochs and images.validation is images.pool:
            held = training.hold_out(labels, settings.seed)
            labels = labels.masked_fill(held, -1)

        model = Model(settings, tower.tail, words.keys.shape[1] if words else tower.tail.dim).to(features.device)
        run.initialise(model)
        optimizer = training.make_optimizer(settings, model)
        log = training.LossLog(settings, run.board)
        selection = Selection(run, model, images, words, held)
        done = run.resume(selection.models, optimizer)
        if not run.folder.log and (settings.recipe == "adaptive" or not settings.epochs):  # the frozen embedding competes
            run.record(0, **selection.validate())

        for epoch in range(done, settings.epochs):
            training.set_rates(optimizer, settings, epoch)
            clusters = labels
            if settings.method == "gcd" and settings.representation == "ssr2":
                clusters = baselines.gcd_clusters(settings, clustered(model, images.pool), labels, run.k, len(run.known_classes))
            searcher = copy.deepcopy(tower.tail).requires_grad_(False)  # §4.1: the words are updated once an epoch
            draws = training.draw_epoch(settings, labels, epoch)
            log.start(epoch, len(draws))

            for batch in training.batches(
                draws, images.pool, queries=words.cached_queries if words and settings.has_text else None
            ):
                with features.autocast():
                    h, v = model(batch.tokens)  # §3.2
                h, v = training.gather(h.float(), len(batch.images)), training.gather(v, len(batch.images))
                if words and settings.has_text:
                    with features.autocast():
                        found = nearest_words(settings, searcher, batch, words.keys)
                    t = model.text(h, words.keys[found])[0]
                    terms = loss_terms(settings, v, t, labels[batch.images], tower.logit_scale)  # Eqs. 1 to 3
                else:
                    with features.autocast():
                        projected = model.head(h)
                    terms = baselines.gcd_terms(settings, projected, labels[batch.images], clusters[batch.images])
                optimizer.zero_grad()
                torch.stack(list(terms.values())).sum().backward()
                training.average_gradients(model.parameters())
                optimizer.step()
                log.add(terms)

            run.record(epoch + 1, **log.means(model), **selection.validate())  # §3.3: one Ward tree, cut at every K
            selection.keep_if_best()
            if run.has_curves:
                v = clustered(model, images.pool)
                run.record_curves(
                    epoch + 1, {"image": v}, cluster.kmeans(v, run.folder.log[-1]["k"], seed=settings.seed, restarts=1)[0]
                )
            run.folder.checkpoint(epoch + 1, selection.models, optimizer)

        outcome, stored = selection.outcome(frozen)  # k-means on the best epoch's v
        run.folder.checkpoint(settings.epochs, selection.models, optimizer, stored)
        run.finish(outcome)


if __name__ == "__main__":
    main()
