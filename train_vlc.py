"""VLC: contrastive learning anchored on each image's nearest words, which also estimates the number of classes.

    python train_vlc.py --dataset cub
    python train_vlc.py --preset small --labelled sorted/ --unlabelled inbox/
    python train_vlc.py --dataset cub --method gcd        # or any method of ssr2_vlc/baselines/

Defaults in [brackets] are the paper preset's; the dataset, preset and recipe change some (docs/training.md).
"""

import copy
import functools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ssr2_vlc.threads  # noqa: F401

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ssr2_vlc import adaptive, cluster, dispatch, losses, rta, settings, system, training
from ssr2_vlc.encoders.tower import Tail
from ssr2_vlc.features.loader import Background
from ssr2_vlc.features.retrieval import Words
from ssr2_vlc.features.views import Modal, Views, image_embedding
from ssr2_vlc.models import ImagePrototype, TextPrototype
from ssr2_vlc.parsing import parse
from ssr2_vlc.run import endings, experiment
from ssr2_vlc.run.experiment import Run
from ssr2_vlc.run.outcome import Outcome
from ssr2_vlc.run.predictor import Predictor
from ssr2_vlc.settings import flag

Record = dict[str, Any]  # a line of the log


@dataclass(frozen=True)
class Settings(adaptive.Settings):
    has_text = True

    retriever: str = "backbone"
    captions: str = flag("wordnet", "a text or TSV file whose words make the word memory", is_text=True)
    drop_class_names: bool = flag(False, "ablation: take all classes' names out of the word memory")
    num_words: int = flag(10, "k, the words retrieved for each view", least=1)
    text_swap: bool = flag(True, "let an image's two views exchange their words")

    image_branch: str = flag("attention", "the layer that makes the image prototype v (Table 4)", ("attention", "head", "none"))
    text_pooling: str = flag(
        "attention", "how words are pooled into the text prototype t (Table 4)", ("attention", "mean", "mean-head")
    )
    patches: str = flag("trained", "the patch outputs that v attends to; frozen is far faster", ("trained", "frozen"))
    residual: str = flag("on", "a residual connection, so that v starts as the frozen embedding", ("on", "off"))

    supervised_weight: float = flag(0.35, "λ, the weight of the supervised loss (Eq. 1)", most=1)
    supcon: bool = flag(False, "use SupCon's denominator in Eq. 1")
    cross_loss: str = flag("fused", "the image-text loss: Eq. 2, or a row of Table 3", ("fused", "separate", "infonce", "clip"))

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
        if self.epochs and (self.image_branch, self.cross_loss, self.encoder_lr) == ("none", "infonce", 0):
            return "nothing is trained with --image-branch none --cross-loss infonce: give an --encoder-lr above 0"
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
        """Trunk tokens -> the image prototype v, unit rows (n, d) that are clustered, and the image embedding h (n, d)."""
        tail = self.tails["image"]
        assert isinstance(tail, Tail)
        needs_all = self.image.attention is not None and tail.frozen_patches(tokens) is None
        compute = functools.partial(self._from_all_tokens if needs_all else self._from_class_token, tail)
        if not tokens.is_cpu:
            return compute(tokens)
        # A few images at a time stay in a CPU's caches. In float32 all tokens' activations would fill 7 GB: they are recomputed.
        if needs_all and torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu"):
            compute = functools.partial(checkpoint, compute, use_reentrant=False)
        vs, hs = zip(*map(compute, tokens.split(8 if needs_all else 128)), strict=True)
        return torch.cat(vs), torch.cat(hs)

    def _from_class_token(self, tail: Tail, tokens: Tensor) -> tuple[Tensor, Tensor]:
        h = tail(tokens)
        return self.image(h[:, None], frozen_tokens=tail.frozen_patches(tokens)), h.float()

    def _from_all_tokens(self, tail: Tail, tokens: Tensor) -> tuple[Tensor, Tensor]:
        outputs = tail.all_tokens(tokens)
        return self.image(outputs), outputs[:, 0].float().clone()  # a view would keep all the tokens in memory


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
        "fused": lambda: losses.cross_fusion_loss(v, t),  # Eq. 2; the others are Table 3's alternatives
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
    return views, Words(run.features, run.images, views.frozen, s.captions, s.num_words, dropped, views.augment)


# §3.3. After each epoch, one Ward tree of the validation set's v is cut at every K (`cluster.estimate_k`). The cut that best
# matches the labelled images gives that epoch's accuracy. The best epoch's v of the pool gives K in that way, and is clustered.


def hold_out(labels: Tensor, seed: int) -> Tensor:
    """A mask of a fifth of each class's labelled images, rounded so that a class of one or two keeps them all."""
    held = torch.zeros_like(labels, dtype=torch.bool)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    shuffled = labels[order]
    for label in range(int(labels.max()) + 1):
        rows = order[shuffled == label]
        held[rows[: round(len(rows) / 5)]] = True
    return held


def validation_figures(estimate: cluster.Estimate, labels: Tensor, held: Tensor) -> dict[str, float]:
    """K, and the accuracy that ranks an epoch: of all labelled images, or of the `held` ones if training saw the others."""
    k, accuracy, clusters = estimate
    in_tree = clusters >= 0
    n = max(1, int(((labels >= 0) & in_tree).sum()))
    if (held := held & in_tree).any():
        n = int(held.sum())
        matched = cluster.known_first(clusters, labels.masked_fill(~in_tree, -1), k)
        accuracy = 100 * float((matched[labels[held]] == clusters[held]).float().mean())
    return {"k": k, "validation": accuracy, "standard_error": math.sqrt(accuracy * (100 - accuracy) / n)}


def best_epoch(s: Settings, log: list[Record], holds_labels_out: bool) -> Record:
    """The first of the epochs that validate best. Epoch 0, the frozen embedding, has a head start of one standard error."""
    if holds_labels_out and s.recipe == "paper":  # the last: a few held-out images are all right long before training is done
        log = log[::-1]
    return max(log, key=lambda record: record["validation"] + record["standard_error"] * (record["epoch"] == 0))


def agreed_k(log: list[Record], best: Record) -> int:
    """The median K of the epochs that validate within one standard error of the best: trees differ by chance."""
    least = best["validation"] - best["standard_error"]
    return statistics.median_high(record["k"] for record in log if record["validation"] >= least)


class Validation:
    """Keeps a copy of the `best` epoch's model. On a GPU, an epoch's tree is built while the next epoch trains.

    labels: those that training may see. Where there is no test split, some are `held` out to validate it.
    """

    def __init__(self, run: Run[Settings], model: Model, views: Views) -> None:
        self.run = run
        self.model = model
        self.views = views
        self.best = copy.deepcopy(model).requires_grad_(False)
        self.is_on_pool = views.images.validation is views.images.pool
        self.held = torch.zeros_like(run.images.validation.labels, dtype=torch.bool)
        self.labels = run.pool.labels
        if run.settings.epochs and self.is_on_pool:
            self._hold_labels_out()
        self._background = Background(run.features.device)
        self._waiting: tuple[int, Model, Callable[[], cluster.Estimate]] | None = None  # an epoch, its model and its tree

    def _hold_labels_out(self) -> None:
        self.held = hold_out(self.labels, self.run.settings.seed)
        if not self.held.any():
            system.say("no test split, and no class has three labels to spare one: validating on the labels that training sees")
            return
        count = f"{self.held.sum():,} of its {(self.labels >= 0).sum():,} labels"
        system.say(f"no test split: validating on the training pool, by {count}, which training does not see")
        self.labels = self.labels.masked_fill(self.held, -1)

    def resume(self, optimizer: torch.optim.Optimizer, *others: Any) -> int:
        """In place of the run's. In the adaptive recipe, the frozen embedding competes as epoch 0."""
        run, s = self.run, self.run.settings
        done = run.resume(nn.ModuleDict({"now": self.model, "best": self.best}), optimizer, *others)
        log = run.folder.log
        if log and "k" not in log[-1]:  # it was stopped before that tree was done
            self.validate(done)
        if not log and (s.recipe == "adaptive" or not s.epochs):
            self.validate(0)
            self._collect()
        return done

    def validate(self, epochs: int) -> None:
        run, s = self.run, self.run.settings
        v = self.views.images.validation.embed(self.model, then=image_embedding)
        self._collect()
        arguments = v.numpy(), run.images.validation.labels.numpy(), len(run.known_classes)
        work = functools.partial(cluster.estimate_k, *arguments, seed=s.seed, rule=s.k_rule)
        self._waiting = epochs, copy.deepcopy(self.model), self._background.start(work) if system.rank() == 0 else work
        if run.features.device.type == "cpu" or epochs == s.epochs:
            self._collect()

    def _collect(self) -> None:
        """Record the waiting epoch's K and accuracy, and keep its model if it is the best."""
        if not self._waiting:
            return
        run, (epochs, model, estimate) = self.run, self._waiting
        self._waiting = None
        figures = validation_figures(system.on_first(estimate), run.images.validation.labels, self.held)
        run.record(epochs, **figures)
        if self.best_record()["epoch"] == epochs:
            self.best.load_state_dict(model.state_dict())
        if epochs:
            endings.record_curves(run, epochs, self.views, model, int(figures["k"]) if self.is_on_pool else None)

    def best_record(self) -> Record:
        return best_epoch(self.run.settings, self.run.folder.log, bool(self.held.any()))

    def k_by_rule(self, v: Tensor) -> dict[str, int]:
        """The pool's K, from its v at the best epoch. A test split may hold other classes than the pool does."""
        run, rule, best = self.run, self.run.settings.k_rule, self.best_record()
        if not self.is_on_pool:
            return run.k_by_rule(v)
        found = run.k_by_rule(v, [other for other in settings.K_RULES if other != rule])
        found[rule] = best["k"] if rule == "accuracy" else agreed_k(run.folder.log, best)  # every epoch has cut the pool's tree
        return {name: found[name] for name in settings.K_RULES}


@torch.no_grad()
def result(run: Run[Settings], validation: Validation, views: Views, words: Words) -> Outcome:
    """k-means on the best epoch's v. Its t, and the words of eight images, are kept for the measures and the figures."""
    s, model = run.settings, validation.best
    outputs = views.through(model)
    v = outputs.map(image_embedding)
    predictor, k_by_rule = Predictor(model.tails, model.image), validation.k_by_rule(v.pool)
    if s.recipe == "adaptive":
        outcome = adaptive.by_discovery(run, views, v, predictor, k_by_rule)
    else:
        outcome = endings.by_clustering(run, views, v, functools.partial(cluster.kmeans, seed=s.seed), predictor, 0, k_by_rule)

    def attend(h: Tensor, queries: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Some images' words (n, k), their t, and the attention that each word gets."""
        found = rta.nearest(queries if words.cached_queries else F.normalize(h, dim=1), words.keys, s.num_words)
        t, attention = model.text(h.to(words.keys.device), words.keys[found])
        return found, t, attention

    def with_t(output: tuple[Tensor, Tensor], queries: Tensor) -> Modal:
        if output is not outputs.pool and not s.inductive:  # they only validate
            return {"image": output[0]}
        blocks = zip(output[1].split(4096), queries.split(4096), strict=True)
        return {"image": output[0], "text": torch.cat([attend(*block)[1].cpu() for block in blocks])}

    rows, examples = cluster.sample(len(v.scored), 8), []
    found, _, attention = attend(outputs.scored[1][rows], words.queries.scored[rows])
    for row, indices, weights in zip(rows.tolist(), found.tolist(), attention.tolist(), strict=True):
        examples.append({"row": row, "words": [words.memory[i] for i in indices], "attention": weights})
    summary = {"best_epoch": validation.best_record()["epoch"], "removed": {"words": words.removed}, "examples": examples}
    return outcome._replace(
        embeddings=outputs.map(with_t, words.queries),
        frozen=words.frozen,
        vocabulary=words.vocabulary,
        summary={**outcome.summary, **summary},
    )


def main(argv: Sequence[str] | None = None) -> None:
    if dispatch.to_baseline(Settings, argv):
        return
    with experiment.start(parse(Settings, argv, __doc__), validates=True) as run:
        if run.finished:
            return
        s = run.settings
        views, words = views_and_words(run)
        model = run.initialise(Model(s, views.tower.tail, words.keys.shape[1]))
        optimizer = torch.optim.SGD(training.parameter_groups(s, model), momentum=s.momentum)
        validation = Validation(run, model, views)

        for epoch in range(validation.resume(optimizer), s.epochs):
            training.set_rates(optimizer, s, epoch)
            searcher = copy.deepcopy(views.tower.tail).requires_grad_(False)  # §4.1: the words are updated once an epoch
            for batch in run.batches(epoch, validation.labels, words.cached_queries, plain_first=True):
                with run.features.autocast():
                    v, h = training.gather(model(batch.tokens), len(batch.images))  # §3.2
                    found = nearest_words(s, searcher, batch, words.keys)
                t = model.text(h, words.keys[found])[0]
                terms = loss_terms(s, v, t, batch.labels, views.tower.logit_scale)  # Eqs. 1 to 3
                optimizer.zero_grad()
                torch.stack(list(terms.values())).sum().backward()
                training.average_gradients(model.parameters())
                optimizer.step()
                run.log(terms)
            validation.validate(epoch + 1)  # §3.3
            run.checkpoint(epoch + 1)

        run.finish(result(run, validation, views, words))


if __name__ == "__main__":
    main()
