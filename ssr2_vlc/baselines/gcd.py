"""GCD (Vaze et al., 2022): contrastive learning behind a wide head, and then semi-supervised k-means.

python train_vlc.py --dataset cub --method gcd
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ssr2_vlc.threads  # noqa: F401

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssr2_vlc import cluster, losses, settings, system, training
from ssr2_vlc.encoders.tower import Tail
from ssr2_vlc.features.views import image_embedding
from ssr2_vlc.models import ProjectionHead
from ssr2_vlc.parsing import parse
from ssr2_vlc.run import endings, experiment
from ssr2_vlc.run.experiment import Run
from ssr2_vlc.run.predictor import Predictor
from ssr2_vlc.settings import flag

WIDTH = 65_536  # of the head's last layer


@dataclass(frozen=True)
class Settings(settings.Common):
    representation: str = flag("contrastive", "GCD's loss, or SSR²'s in its place", ("contrastive", "ssr2"))
    supervised_weight: float = flag(0.35, "λ, the labelled term's share", most=1)
    eps: float = flag(0.5, "ε of SSR²'s coding rate", least=1e-6)
    image_encoder: str = "facebook/dino-vitb16"
    preprocessing: str = "crop"

    def defaults(self) -> dict[str, Any]:
        values = super().defaults()
        if self.backbone != "dino":
            values["encoder_lr"] = 1e-3  # as docs/methods.md chooses it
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

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Trunk tokens -> unit rows: the backbone's (n, d), which are clustered, and the head's, for the loss."""
        h = self.tails["image"](tokens).float()
        return F.normalize(h, dim=1), F.normalize(self.head(h).float(), dim=1)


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


def main(argv: Sequence[str] | None = None) -> None:
    with experiment.start(parse(Settings, argv, __doc__)) as run:
        if run.finished:
            return
        s, labels = run.settings, run.pool.labels
        views = run.views(run.features.tower("image"))
        model = run.initialise(Model(s, views.tower.tail))
        optimizer = torch.optim.SGD(training.parameter_groups(s, model), momentum=s.momentum, fused=True)

        for epoch in range(run.resume(model, optimizer), s.epochs):
            training.set_rates(optimizer, s, epoch)
            clusters = labels
            if s.representation == "ssr2":
                clusters = pseudo_labels(run, views.images.pool.embed(model, then=image_embedding), labels)
            for batch in run.batches(epoch):
                with run.features.autocast():
                    _, z = training.gather(model(batch.tokens), len(batch.images))
                terms = loss_terms(s, z, batch.labels, clusters[batch.images])
                optimizer.zero_grad()
                torch.stack(list(terms.values())).sum().backward()
                training.average_gradients(model.parameters())
                optimizer.step()
                run.log(terms)
            endings.record_curves(run, epoch + 1, views, model)
            run.checkpoint(epoch + 1)

        v = views.through(model, image_embedding)
        find = functools.partial(cluster.kmeans, labels=labels, seed=s.seed)
        run.finish(endings.by_clustering(run, views, v, find, Predictor(model.tails), k_by_rule=run.k_by_rule(v.pool)))


if __name__ == "__main__":
    main()
