"""SimGCD (Wen et al., 2023): GCD's contrastive loss, beside a classifier that learns from the labels and from the other view.

python train_ssr2.py --dataset cub --method simgcd
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ssr2_vlc.threads  # noqa: F401

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssr2_vlc import losses, settings, training
from ssr2_vlc.encoders.tower import Tail
from ssr2_vlc.models import Classifier, ProjectionHead
from ssr2_vlc.parsing import parse
from ssr2_vlc.run import endings, experiment
from ssr2_vlc.settings import flag

WARM_UP = 11  # with SSR²'s loss: the epoch, counted from 0, from which unlabelled images are compressed
ENTROPY_WEIGHTS = {  # those of its code. docs/methods.md chooses the default, for other datasets
    "cifar10": 1.0,
    "cifar100": 4.0,
    "imagenet100": 1.0,
    "imagenet1k": 1.0,
    "cub": 2.0,
    "scars": 1.0,
    "aircraft": 1.0,
    "herbarium19": 1.0,
}


@dataclass(frozen=True)
class Settings(settings.Common):
    representation: str = flag("contrastive", "GCD's loss, or SSR²'s in its place", ("contrastive", "ssr2", "none"))
    eps: float = flag(0.5, "ε of SSR²'s coding rate", least=1e-6)
    supervised_weight: float = flag(0.35, "λ, the labelled terms' share", most=1)
    student_temperature: float = flag(0.1, "the student's temperature in self-distillation", least=1e-3)
    teacher_start: float = flag(0.07, "the teacher's temperature at epoch 0", least=1e-3)
    teacher_end: float = flag(0.04, "the teacher's temperature from epoch 29", least=1e-3)
    entropy_weight: float = flag(2.0, "the weight of the entropy term, which keeps all classes in use")
    image_encoder: str = "facebook/dino-vitb16"
    preprocessing: str = "crop"

    def defaults(self) -> dict[str, Any]:
        values = super().defaults()
        if self.dataset in ENTROPY_WEIGHTS:
            values["entropy_weight"] = ENTROPY_WEIGHTS[self.dataset]
        if self.backbone != "dino":
            values["encoder_lr"] = 1e-2 if self.backbone == "siglip" else 1e-3  # as docs/methods.md chooses it
        return values

    def idle(self) -> list[tuple[bool, str, str]]:
        return [
            *super().idle(),
            (self.representation != "ssr2", "eps", f"with --representation {self.representation}"),
            (self.num_classes != "auto", "k_rule", "without --num-classes auto"),
        ]


class Model(nn.Module):
    def __init__(self, s: Settings, tail: Tail, k: int) -> None:
        super().__init__()
        self.tails = nn.ModuleDict({"image": tail})
        self.classifiers = nn.ModuleDict({"image": Classifier(tail.dim, k, train_gain=False)})
        self.head = ProjectionHead(tail.dim) if s.representation == "contrastive" else None

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Trunk tokens -> the unit embeddings z (n, d), the logits (n, K), and unit rows for the representation's loss."""
        h = self.tails["image"](tokens).float()
        with torch.autocast(h.device.type, enabled=False):  # low temperatures would magnify 16-bit rounding
            z = F.normalize(h, dim=1)
            logits = self.classifiers["image"](z)
            return z, logits, self.head(h) if self.head else z


def predict(logits: Tensor) -> Tensor:
    return logits.argmax(1)


def loss_terms(s: Settings, epoch: int, z: Tensor, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """z: unit rows (2B, d). logits: (2B, K). labels: (2B,), -1 for none."""
    terms = {}
    if s.representation == "contrastive":
        terms["image_contrastive"] = losses.contrastive_loss(z, labels, s.supervised_weight)
    elif s.representation == "ssr2":
        membership = logits.softmax(1) if epoch >= WARM_UP else None
        terms["image_expansion"], terms["image_compression"] = losses.ssr2_terms(z, labels, membership, s.eps)
    teacher_temperature = losses.teacher_temperature(epoch, s.teacher_start, s.teacher_end)
    terms["image_classifier"] = losses.classifier_loss(
        logits, labels, teacher_temperature, s.student_temperature, s.supervised_weight, s.entropy_weight
    )
    return terms


def main(argv: Sequence[str] | None = None) -> None:
    with experiment.start(parse(Settings, argv, __doc__)) as run:
        if run.finished:
            return
        s = run.settings
        views = run.views(run.features.tower("image"))
        model = run.initialise(Model(s, views.tower.tail, run.number_of_classes()))
        groups = training.parameter_groups(s, model, decays_vectors=False)
        optimizer = torch.optim.SGD(groups, momentum=s.momentum, fused=True)

        for epoch in range(run.resume(model, optimizer), s.epochs):
            endings.record_curves(run, epoch, views, model, predict=predict)
            training.set_rates(optimizer, s, epoch)
            for batch in run.batches(epoch):
                with run.features.autocast():
                    _, logits, projected = training.gather(model(batch.tokens), len(batch.images))
                terms = loss_terms(s, epoch, projected, logits, batch.labels)
                optimizer.zero_grad()
                torch.stack(list(terms.values())).sum().backward()
                training.average_gradients(model.parameters())
                optimizer.step()
                run.log(terms)
            run.checkpoint(epoch + 1)

        run.finish(endings.by_classifier(run, views, model, predict))


if __name__ == "__main__":
    main()
