"""VLC: contrastive learning anchored on each image's nearest words, which also estimates the number of classes.

    python train_vlc.py --dataset cub
    python train_vlc.py --preset small --labelled sorted/ --unlabelled inbox/
    python train_vlc.py --dataset cub --method gcd        # or any method of ssr2_vlc/baselines/

Defaults in [brackets] are the paper preset's; the dataset, preset and recipe change some (docs/training.md).
"""

import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ssr2_vlc.threads  # noqa: F401

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ssr2_vlc import cluster, losses, rta, settings, system, training
from ssr2_vlc.encoders.tower import Tail
from ssr2_vlc.features.cache import CachedImages
from ssr2_vlc.features.retrieval import Words
from ssr2_vlc.features.views import Modal, Views
from ssr2_vlc.models import ImagePrototype, TextPrototype
from ssr2_vlc.parsing import parse
from ssr2_vlc.run import experiment, handover
from ssr2_vlc.run.experiment import Run
from ssr2_vlc.run.outcome import Outcome
from ssr2_vlc.run.selection import Record, Selection, most_accurate
from ssr2_vlc.settings import flag


@dataclass(frozen=True)
class Settings(settings.WithRecipe):
    has_text = True

    retriever: str = "backbone"
    captions: str = flag("wordnet", "a text or TSV file whose words make the word memory", is_text=True)
    drop_class_names: bool = flag(False, "ablation: take all classes' names out of the word memory")
    num_words: int = flag(10, "k, the words retrieved for each view", least=1)
    text_swap: bool = flag(True, "let an image's two views exchange their words")

    image_branch: str = flag("attention", "what makes v (Table 4)", ("attention", "head", "none"))
    text_pooling: str = flag("attention", "what makes t (Table 4)", ("attention", "mean", "mean-head"))
    patches: str = flag("trained", "the patch outputs that v attends to; frozen is far faster", ("trained", "frozen"))
    residual: str = flag("on", "start v as the frozen embedding", ("on", "off"))

    supervised_weight: float = flag(0.35, "λ, the share of Eq. 1", most=1)
    supcon: bool = flag(False, "use SupCon's denominator in Eq. 1")
    cross_loss: str = flag("fused", "Eq. 2, or a row of Table 3", ("fused", "separate", "infonce", "clip"))

    batch_size: int = 256
    jitter: float = 0.4
    lr: float = 1e-3  # our departure: the paper's 0.1, for both, undoes the pretrained embedding
    encoder_lr: float = 5e-5  # over 200 epochs at 1e-3, CLIP's last block loses the new classes

    def defaults(self) -> dict[str, Any]:
        values = super().defaults()
        if self.dataset in ("cifar10", "cifar100", "imagenet100", "imagenet1k"):
            values["supervised_weight"] = 0.2
        if self.preset == "clip":
            values["patches"] = "frozen"
        if self.preset in ("siglip", "small"):
            values["encoder_lr"] = 1e-3
        if self.preset == "small":
            values["epochs"] = 2
        if self.recipe == "adaptive":
            values["lr"] = 0.01
        if self.recipe == "adaptive" and self.preset != "paper":
            values |= {"epochs": 2, "encoder_lr": 1e-3}
        return values

    def problem(self) -> str:
        if self.drop_class_names and not self.dataset:
            return "--drop-class-names needs --dataset"
        return super().problem()

    def idle(self) -> list[tuple[bool, str, str]]:
        return [
            *super().idle(),
            (self.epochs == 0, "supervised_weight text_swap supcon cross_loss", "with --epochs 0"),
            (self.image_branch != "attention", "residual patches", f"with --image-branch {self.image_branch}"),
            (self.cross_loss == "infonce", "text_swap", "with --cross-loss infonce"),
            ((self.image_branch, self.text_pooling) == ("none", "mean"), "lr", "with no new layer to train"),
        ]


class Model(nn.Module):
    """§3.2: the image tower's last block, self-attention for the image prototype v, cross-attention for the text prototype t."""

    def __init__(self, s: Settings, tail: Tail, word_dim: int) -> None:
        super().__init__()
        if s.text_pooling == "mean" and word_dim != tail.dim:
            raise system.UserError(
                "--text-pooling mean needs --image-encoder and the words to have the same number of dimensions"
            )
        self.tails = nn.ModuleDict({"image": tail})
        self.image = ImagePrototype(tail.dim, kind=s.image_branch, residual=s.residual == "on")
        self.text = TextPrototype(tail.dim, word_dim, kind=s.text_pooling)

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

    def embed(self, tokens: Tensor) -> Tensor:
        """What is clustered: v."""
        return self(tokens)[1]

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


def views_and_words(run: Run[Settings]) -> tuple[Views, Words]:
    """Once: run the frozen trunk over the images, and embed the word memory (§3.1)."""
    s, tower = run.settings, run.features.tower("image")
    attends = s.image_branch == "attention"
    if attends and s.patches == "frozen":
        tower = tower.with_frozen_patches()
    views = run.views(tower, all_tokens=attends and s.patches == "trained")
    dropped = run.class_names(old_too=True) if s.drop_class_names else []
    return views, Words(run.features, run.images, views.frozen, s.captions, s.num_words, dropped)


# §3.3. After each epoch, one Ward tree of the validation set's v is cut at every K (`cluster.estimate_k`). The cut that best
# matches the labelled images gives that epoch's accuracy. The best epoch's v of the pool gives K in that way, and is clustered.


def best_epoch(s: Settings, log: list[Record], holds_labels_out: bool) -> Record:
    if holds_labels_out and s.recipe == "paper":  # a few held-out images are all right long before training is done
        return most_accurate(log[::-1])
    return most_accurate(log)


@torch.no_grad()
def result(run: Run[Settings], selection: Selection, views: Views, words: Words) -> Outcome:
    """k-means on the best epoch's v. Its t, and the words of eight images, are kept for the measures and the figures."""
    s, model = run.settings, selection.best
    outcome = selection.outcome(functools.partial(cluster.kmeans, seed=s.seed), head=model.image)

    def attend(images: CachedImages, h: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """These rows' words (n, k), their t, and the attention that each word gets."""
        queries = words.queries[views.images.index(images)][rows] if words.cached_queries else F.normalize(h, dim=1)
        found = rta.nearest(queries, words.keys, s.num_words)
        t, attention = model.text(h.to(words.keys.device), words.keys[found])
        return found, t, attention

    def with_t(images: CachedImages, z: Modal) -> Modal:
        if images is not views.images.pool and not s.inductive:  # they only validate
            return z
        h = images.embed(model.tails["image"])
        return z | {"text": torch.cat([attend(images, h[rows], rows)[1].cpu() for rows in torch.arange(len(h)).split(4096)])}

    scored, examples = views.images.scored, []
    rows = cluster.sample(len(scored), 8)
    (tokens,) = scored.stream([torch.stack([rows, torch.zeros_like(rows)], 1)])
    found, _, attention = attend(scored, model.tails["image"](tokens), rows)
    for row, indices, weights in zip(rows.tolist(), found.tolist(), attention.tolist(), strict=True):
        examples.append({"row": row, "words": [words.memory[i] for i in indices], "attention": weights})
    return outcome._replace(
        embeddings=views.images.map(with_t, outcome.embeddings),
        frozen=words.frozen,
        vocabulary=words.vocabulary,
        summary={**outcome.summary, "removed": {"words": words.removed}, "examples": examples},
    )


def main(argv: Sequence[str] | None = None) -> None:
    if handover.to_baseline(Settings, argv):
        return
    with experiment.start(parse(Settings, argv, __doc__), validates=True) as run:
        if run.finished:
            return
        s = run.settings
        views, words = views_and_words(run)
        model = run.initialise(Model(s, views.tower.tail, words.keys.shape[1]))
        optimizer = torch.optim.SGD(training.parameter_groups(s, model), momentum=s.momentum)
        selection = Selection(run, model, views, functools.partial(best_epoch, s))

        for epoch in range(selection.resume(optimizer), s.epochs):
            training.set_rates(optimizer, s, epoch)
            searcher = copy.deepcopy(views.tower.tail).requires_grad_(False)  # §4.1: the words are updated once an epoch
            for batch in run.batches(epoch, selection.labels, words.cached_queries, plain_first=True):
                with run.features.autocast():
                    h, v = model(batch.tokens)  # §3.2
                    found = nearest_words(s, searcher, batch, words.keys)
                h, v = training.gather(h.float(), len(batch.images)), training.gather(v, len(batch.images))
                t = model.text(h, words.keys[found])[0]
                terms = loss_terms(s, v, t, batch.labels, views.tower.logit_scale)  # Eqs. 1 to 3
                optimizer.zero_grad()
                torch.stack(list(terms.values())).sum().backward()
                training.average_gradients(model.parameters())
                optimizer.step()
                run.log(terms)
            selection.validate(epoch + 1)  # §3.3
            run.checkpoint(epoch + 1)

        run.finish(result(run, selection, views, words))


if __name__ == "__main__":
    main()
