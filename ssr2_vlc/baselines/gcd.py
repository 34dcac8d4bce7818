"""GCD (Vaze et al., 2022): contrastive learning behind a wide head, and then semi-supervised k-means.

python train_vlc.py --dataset cub --method gcd
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ssr2_vlc.threads  # noqa: F401

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssr2_vlc import cluster, losses, settings, system, training
from ssr2_vlc.encoders.tower import Tail
from ssr2_vlc.models import ProjectionHead
from ssr2_vlc.parsing import parse
from ssr2_vlc.run import experiment
from ssr2_vlc.run.experiment import Run
from ssr2_vlc.run.selection import Record, Selection, most_accurate
from ssr2_vlc.settings import flag

WIDTH = 65_536  # of the head's last layer


@dataclass(frozen=True)
class Settings(settings.WithRecipe):
    representation: str = flag("contrastive", "GCD's loss, or SSR²'s in its place", ("contrastive", "ssr2"))
    supervised_weight: float = flag(0.35, "λ, the labelled term's share", most=1)
    eps: float = flag(0.5, "ε of SSR²'s coding rate", least=1e-6)
    image_encoder: str = "facebook/dino-vitb16"
    preprocessing: str = "crop"

    def defaults(self) -> dict[str, Any]:
        values = super().defaults()
        if self.is_on_clip:
            values["encoder_lr"] = 1e-3  # as docs/methods.md chooses it
        if self.recipe == "adaptive":
            values |= {"lr": 0.01, "encoder_lr": 1e-3}
        if self.representation == "ssr2":
            values["encoder_lr"] = 1e-3  # SSR²'s own: at GCD's, the expansion term scatters the classes within two epochs
        return values

    def idle(self) -> list[tuple[bool, str, str]]:
        unused = "supervised_weight lr" if self.representation == "ssr2" else "eps"
        return [*super().idle(), (True, unused, f"with --representation {self.representation}")]


class Model(nn.Module):
    def __init__(self, s: Settings, tail: Tail) -> None:
        super().__init__()
        self.tails = nn.ModuleDict({"image": tail})
        self.head = ProjectionHead(tail.dim, wide=WIDTH) if s.representation == "contrastive" else nn.Identity()

    def embed(self, tokens: Tensor) -> Tensor:
        """What is clustered: the backbone's unit embedding (n, d), without the head."""
        return F.normalize(self.tails["image"](tokens), dim=1)


def loss_terms(s: Settings, z: Tensor, labels: Tensor, clusters: Tensor) -> dict[str, Tensor]:
    """z: the head's unit rows (2B, d). labels, clusters: (2B,)."""
    if s.representation == "contrastive":
        return {"contrastive": losses.contrastive_loss(z, labels, s.supervised_weight)}
    expansion, compression = losses.ssr2_terms(z, labels, clusters, s.eps)
    return {"expansion": expansion, "compression": compression}


def pseudo_labels(run: Run[Settings], v: Tensor, labels: Tensor) -> Tensor:
    """GCD has no classifier, so its own k-means gives the SSR² loss each image's class (N,) for the coming epoch."""
    s = run.settings

    def find() -> Tensor:
        k = run.k or cluster.estimate_k(v, labels, len(run.known_classes), seed=s.seed, rule=s.k_rule).k
        return cluster.kmeans(v, k, labels, s.seed, restarts=1)[0]

    return system.on_first(find)


def last_epoch(log: list[Record], holds_labels_out: bool) -> Record:
    return log[-1]


def best_epoch(log: list[Record], holds_labels_out: bool) -> Record:
    return most_accurate(log)


def main(argv: Sequence[str] | None = None) -> None:
    with experiment.start(parse(Settings, argv, __doc__), validates=True) as run:
        if run.finished:
            return
        s = run.settings
        views = run.views(run.features.tower("image"))
        model = run.initialise(Model(s, views.tower.tail))
        optimizer = torch.optim.SGD(training.parameter_groups(s, model), momentum=s.momentum, fused=True)
        selection = Selection(run, model, views, best_epoch if s.recipe == "adaptive" else last_epoch)

        for epoch in range(selection.resume(optimizer), s.epochs):
            training.set_rates(optimizer, s, epoch)
            clusters = selection.labels
            if s.representation == "ssr2":
                clusters = pseudo_labels(run, views.images.pool.embed(model.embed), selection.labels)
            for batch in run.batches(epoch, selection.labels):
                with run.features.autocast():
                    h = training.gather(views.tower.tail(batch.tokens).float(), len(batch.images))
                    projected = model.head(h)
                terms = loss_terms(s, F.normalize(projected.float(), dim=1), batch.labels, clusters[batch.images])
                optimizer.zero_grad()
                torch.stack(list(terms.values())).sum().backward()
                training.average_gradients(model.parameters())
                optimizer.step()
                run.log(terms)
            selection.validate(epoch + 1)  # for the estimate of K
            run.checkpoint(epoch + 1)

        run.finish(selection.outcome(lambda v, k: cluster.kmeans(v, k, run.pool.labels, s.seed)))


if __name__ == "__main__":
    main()
