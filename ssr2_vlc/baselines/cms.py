"""CMS (Choi et al., 2024): contrastive learning on mean-shifted embeddings, and then Ward's method between further shifts."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ssr2_vlc.threads  # noqa: F401

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssr2_vlc import cluster, losses, rta, settings, training
from ssr2_vlc.encoders.tower import Tail
from ssr2_vlc.eval import are_right
from ssr2_vlc.models import Classifier, ProjectionHead
from ssr2_vlc.parsing import parse
from ssr2_vlc.run import endings, experiment
from ssr2_vlc.run.predictor import Predictor
from ssr2_vlc.settings import flag


@dataclass(frozen=True)
class Settings(settings.Common):
    knn: int = flag(8, "neighbours that an embedding is shifted towards", least=1)
    shift: float = flag(0.5, "α, their share of the shifted embedding", most=1)
    temperature: float = flag(0.25, "τ of the mean-shift loss", least=1e-3)
    supervised_weight: float = flag(0.35, "λ, the labelled term's share", most=1)
    lr_floor: float = flag(0.005, "the share of the learning rates at which their cosine ends", most=1)
    lr: float = 0.05
    encoder_lr: float = 0.05
    image_encoder: str = "facebook/dino-vitb16"
    preprocessing: str = "crop"
    k_rule: str = "accuracy"

    def defaults(self) -> dict[str, Any]:
        values = super().defaults()
        if self.dataset.startswith(("cifar", "imagenet")):
            values |= {"lr": 0.01, "encoder_lr": 0.01, "lr_floor": 0.001, "temperature": 0.3}
        if self.backbone != "dino":
            values["encoder_lr"] = 1e-2 if self.backbone == "siglip" else 1e-3  # as docs/methods.md chooses it
        return values


class Model(nn.Module):
    def __init__(self, tail: Tail) -> None:
        super().__init__()
        self.tails = nn.ModuleDict({"image": tail})
        self.head = nn.Sequential(ProjectionHead(tail.dim), Classifier(256, 768, train_gain=False))

    def forward(self, tokens: Tensor) -> Tensor:
        """Trunk tokens -> unit rows v (n, 768), which serve both training and clustering."""
        return F.normalize(self.head(self.tails["image"](tokens)).float(), dim=1)


def mean_shift(s: Settings, v: Tensor, bank: Tensor) -> Tensor:
    """(1-α)·v + α·(the mean of its neighbours in the bank), over its length. The nearest is passed over, as the row's own."""
    neighbours = rta.nearest(v.detach(), bank, s.knn + 1)[:, 1:]
    shifted = (1 - s.shift) * v + s.shift * bank[neighbours].mean(1)
    return shifted / shifted.norm(dim=1, keepdim=True).detach()


def loss_terms(s: Settings, v: Tensor, bank: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """(1-λ)·L_ms + λ·Lₛ. L_ms is InfoNCE on the shifted rows, with the other view left out of the denominator. v: (2B, d)."""
    z = mean_shift(s, v, bank)
    similarity = z @ z.T / s.temperature
    itself = torch.eye(len(z), dtype=torch.bool, device=z.device)
    other_view = itself.roll(len(z) // 2, 0)
    negatives = similarity.masked_fill(itself | other_view, -torch.inf).logsumexp(1)
    contrastive = (negatives - (similarity * other_view).sum(1)).mean()
    supervised = losses.vlc_supervised_loss(v, labels, supcon=True)
    return {"mean_shift": (1 - s.supervised_weight) * contrastive, "supervised": s.supervised_weight * supervised}


def final_clustering(s: Settings, labels: Tensor, v: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Shift and cluster until two rounds have gained nothing on the labelled images. -> clusters (N,), and centres among v"""
    z, known = v, labels >= 0
    accuracies: list[float] = []
    while len(accuracies) < 20:
        clusters = cluster.ward(z, k, s.seed)[0]
        accuracies.append(are_right(labels[known], clusters[known]).mean())
        if accuracies[-1] == max(accuracies):
            best = clusters
        if max(accuracies) in accuracies[:-2]:
            break
        z = mean_shift(s, z, z)
    return best, cluster.class_means(v, best, k)[0]


def main(argv: Sequence[str] | None = None) -> None:
    with experiment.start(parse(Settings, argv, __doc__)) as run:
        if run.finished:
            return
        s = run.settings
        views = run.views(run.features.tower("image"))
        model = run.initialise(Model(views.tower.tail))
        optimizer = torch.optim.SGD(training.parameter_groups(s, model), momentum=s.momentum, fused=True)

        for epoch in range(run.resume(model, optimizer), s.epochs):
            training.set_rates(optimizer, s, epoch, s.lr_floor)
            bank = training.embed_augmented(s, views.images.pool, model, epoch, count=2).to(run.features.device)
            for batch in run.batches(epoch):
                with run.features.autocast():
                    v = model(batch.tokens)
                terms = loss_terms(s, training.gather(v, len(batch.images)), bank, batch.labels)
                optimizer.zero_grad()
                torch.stack(list(terms.values())).sum().backward()
                training.average_gradients(model.parameters())
                optimizer.step()
                run.log(terms)
            endings.record_curves(run, epoch + 1, views, model)
            run.checkpoint(epoch + 1)

        find = functools.partial(final_clustering, s, run.pool.labels)
        run.finish(endings.by_clustering(run, views, views.through(model), find, Predictor(model.tails, model.head)))


if __name__ == "__main__":
    main()
