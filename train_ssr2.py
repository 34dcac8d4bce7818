"""SSR²-GCD: semi-supervised rate reduction on image and retrieved-text embeddings, with two classifiers that teach each other.

    python train_ssr2.py --dataset cub
    python train_ssr2.py --dataset flowers --preset clip
    python train_ssr2.py --preset small --labelled sorted/ --unlabelled inbox/
    python train_ssr2.py --dataset cub --method textgcd        # or any method of ssr2_vlc/baselines/

Defaults in [brackets] are the paper preset's; the method, dataset, preset and recipe change some (docs/training.md).
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import ssr2_vlc.threads  # noqa: F401

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssr2_vlc import adaptive, dispatch, losses, system, training
from ssr2_vlc.encoders.tower import Tail
from ssr2_vlc.features.retrieval import Prompting, RetrievedText
from ssr2_vlc.features.text import PromptTokens
from ssr2_vlc.features.views import Modal, Views
from ssr2_vlc.models import Classifier
from ssr2_vlc.parsing import parse
from ssr2_vlc.run import endings, experiment
from ssr2_vlc.run.experiment import Run
from ssr2_vlc.settings import SIGLIP_2, flag

WARM_UP = 11  # the epoch, counted from 0, from which text teaches image and unlabelled images are compressed
MUTUAL = 16  # and from which image teaches text too
SUBJECTS = {"cub": "a bird", "scars": "a car", "pets": "a pet", "flowers": "a flower"}
SUBJECTS |= {"aircraft": "an aircraft", "herbarium19": "a plant"}  # these two are our choice
TEXTGCD = {  # which SSR²-GCD builds on. Its classifiers' gains are fixed, too
    "representation": "none",
    "alignment": "clip",
    "text": "joined",
    "num_tags": 3,
    "num_attributes": 2,
    "encoder_lr": 5e-4,
    "recipe": "paper",
}


@dataclass(frozen=True)
class Settings(adaptive.Settings):
    variants = ("textgcd",)
    towers = ("image", "text")
    has_text = True

    retriever: str = "laion/CLIP-ViT-H-14-laion2B-s32B-b79K"
    tags: str = flag("Lexicon_tags.csv", "the tag lexicon: a published one's name, wordnet, or a file", is_text=True)
    attributes: str = flag("Lexicon_attributes.csv", "the attribute lexicon", is_text=True)
    drop_class_names: bool = flag(False, "ablation: take the new classes' names out of the lexicons")
    num_tags: int = flag(4, "tags retrieved for each image", least=1)
    num_attributes: int = flag(4, "attributes retrieved for each image", least=1)
    base_prompt: str = flag("", "added to every image's text")
    text: str = flag("aggregate", "aggregate the prompts (RTA), or join them in one sentence", ("aggregate", "joined"))
    alpha: float = flag(0.5, "α of RTA: the share of all but the nearest tag, and attribute", most=1)
    typos: int = flag(0, "typo variants kept for each prompt; 0 makes fresh ones at each step", most=1000)

    representation: str = flag("ssr2", "the loss within a modality", ("ssr2", "contrastive", "none"))
    eps: float = flag(0.5, "ε of the coding rate", least=1e-6)
    alignment: str = flag("none", "a loss between the modalities", ("none", "clip", "cico"))
    nu: float = flag(1.0, "ν, the weight of that loss")

    start: str = flag("random", "initialise the classifiers at random, as released, or from clusters", ("clusters", "random"))
    supervised_weight: float = flag(0.2, "λ, the labelled term's share of a classifier's loss", most=1)
    student_temperature: float = flag(0.05, "the student's temperature in self-distillation", least=1e-3)
    teacher_start: float = flag(0.035, "the teacher's temperature at epoch 0", least=1e-3)
    teacher_end: float = flag(0.02, "the teacher's temperature from epoch 29", least=1e-3)
    entropy_weight: float = flag(2.0, "the weight of the entropy term, which keeps all classes in use")

    lr: float = 0.1
    encoder_lr: float = 1e-3
    cosine_encoder: bool = False  # these three are the released code's, and not the paper's
    momentum: float = 0.0
    weight_decay: float = 0.0

    def defaults(self) -> dict[str, Any]:
        values = super().defaults()
        if self.method == "textgcd":
            values |= TEXTGCD
        if self.dataset in SUBJECTS:
            values["base_prompt"] = f"A photo of {SUBJECTS[self.dataset]}"
        if self.dataset == "cifar10":
            values |= {"teacher_start": 0.07, "teacher_end": 0.04}
        if (self.method, self.dataset) == ("textgcd", "cifar10"):
            values["student_temperature"] = 0.1
        if self.preset == "clip":
            values["retriever"] = SIGLIP_2  # the method scores about what its retriever knows, and this one is near H/14
        if self.preset == "small":
            values |= {"tags": "wordnet", "attributes": "wordnet", "num_tags": 3, "num_attributes": 1}
        if self.recipe == "adaptive":
            values["start"] = "clusters"
        elif self.preset in ("clip", "siglip"):
            values |= {"start": "clusters", "epochs": 30}
        return values

    @property
    def uses_discovery(self) -> bool:
        return self.start == "clusters"

    def changes(self) -> dict[str, Any]:
        """A start from clusters departs from the paper's recipe, so tables name it even where the preset chose it."""
        if (self.recipe, self.start) == ("paper", "clusters"):
            return super().changes() | {"start": "clusters"}
        return super().changes()

    def problem(self) -> str:
        if self.drop_class_names and not self.dataset:
            return "--drop-class-names needs --dataset"
        if (self.recipe, self.start) == ("adaptive", "random"):
            return "--recipe adaptive starts from clusters: leave out --start random, or give --recipe paper"
        return super().problem()

    def idle(self) -> list[tuple[bool, str, str]]:
        of_the_loss = "representation eps alignment nu supervised_weight student_temperature teacher_start teacher_end"
        return [
            *super().idle(),
            (self.epochs == 0, f"{of_the_loss} entropy_weight typos", "with --epochs 0"),
            (self.representation != "ssr2", "eps", f"with --representation {self.representation}"),
            (self.alignment == "none", "nu", "without --alignment"),
            (self.text == "joined", "alpha", "with --text joined"),
            (self.num_tags == self.num_attributes == 1, "alpha", "with one tag and one attribute"),
            (self.num_classes != "auto", "k_rule", "without --num-classes auto"),
        ]


class Model(nn.Module):
    """For each modality, the tower's tail (its last block and projection), and a classifier."""

    tails: Any
    classifiers: Any

    def __init__(self, s: Settings, image: Tail, text: Tail, k: int) -> None:
        super().__init__()
        if s.alignment == "clip" and image.dim != text.dim:
            raise system.UserError(
                "--alignment clip needs --image-encoder and --text-encoder to have the same number of dimensions"
            )
        self.tails = nn.ModuleDict({"image": image, "text": text})
        self.classifiers = nn.ModuleDict()
        for modality, tail in self.tails.items():
            self.classifiers[modality] = Classifier(tail.dim, k, train_gain=s.method != "textgcd")

    def forward(self, tokens: Tensor, prompts: PromptTokens) -> tuple[Modal, Modal]:
        """The frozen trunks' output -> each modality's unit embeddings z (n, d) and logits (n, K). It is trained and scored."""
        h = {"image": self.tails["image"](tokens), "text": prompts.through(self.tails["text"])}
        with torch.autocast(tokens.device.type, enabled=False):  # low temperatures would magnify 16-bit rounding
            z = {modality: F.normalize(x.float(), dim=1) for modality, x in h.items()}
            return z, {modality: self.classifiers[modality](x) for modality, x in z.items()}


def vote(logits: Modal) -> Tensor:
    """The prediction (n,): the modalities have equal votes."""
    return (logits["image"].softmax(1) + logits["text"].softmax(1)).argmax(1)


def retrieved_views(run: Run[Settings]) -> tuple[Views, Tail, Tail]:
    """Once: retrieve each image's tags and attributes, and run the frozen trunks. Also returns the towers' tails."""
    s = run.settings
    image, text = (run.features.tower(modality, trains_projection=True) for modality in ("image", "text"))
    prompting = Prompting(s.base_prompt, s.num_tags, s.num_attributes, s.text == "joined", s.alpha)
    dropped = run.class_names() if s.drop_class_names else []
    retrieved = RetrievedText(run.features, text, run.images, prompting, (s.tags, s.attributes), dropped)
    return run.views(image, retrieved), image.tail, text.tail


def loss_terms(
    s: Settings, epoch: int, z: Modal, logits: Modal, labels: Tensor, pseudo_labels: Modal, scale: float = 100
) -> Modal:
    """The terms of one step's loss. z: unit rows (2B, d). logits: (2B, K). labels and pseudo_labels: (2B,), -1 for none."""
    terms = {}
    teacher_temperature = losses.teacher_temperature(epoch, s.teacher_start, s.teacher_end)
    warmed_up = epoch >= WARM_UP or s.recipe == "adaptive"
    for modality in z:
        # Semi-supervised rate reduction: spread all embeddings out, and compress each class.
        if s.representation == "ssr2":
            membership = logits[modality].softmax(1) if warmed_up else None
            expansion, compression = losses.ssr2_terms(z[modality], labels, membership, s.eps)
            terms[f"{modality}_expansion"] = expansion
            terms[f"{modality}_compression"] = compression
        elif s.representation == "contrastive":
            terms[f"{modality}_contrastive"] = losses.contrastive_loss(z[modality], labels)

        # The classifier learns from the labels, from the other view, and from the other modality.
        terms[f"{modality}_classifier"] = losses.classifier_loss(
            logits[modality], labels, teacher_temperature, s.student_temperature, s.supervised_weight, s.entropy_weight
        )
        if modality in pseudo_labels:
            terms[f"{modality}_coteaching"] = losses.label_loss(logits[modality], pseudo_labels[modality])

    # The method has no term between the modalities. Table B.9 tries these two.
    if s.alignment == "clip":
        terms["alignment"] = s.nu * losses.clip_loss(z["image"], z["text"], scale)
    elif s.alignment == "cico":
        terms["alignment"] = s.nu * losses.cico_loss(z["image"], z["text"], labels)
    return terms


def teachers(epoch: int) -> dict[str, str]:
    """For each modality that gets pseudo-labels in this epoch, the one that gives them."""
    if epoch < WARM_UP:
        return {}
    if epoch < MUTUAL:
        return {"image": "text"}
    return {"image": "text", "text": "image"}


def co_teach(outputs: Iterable[tuple[Modal, Modal]], labels: Tensor, k: int, epoch: int) -> Modal:
    """Pseudo-labels (N,) for each student: its teacher's ⌊0.6·N_unlabelled/K⌋ most confident unlabelled images of each class.

    outputs: the model's for the pool, in consecutive blocks. labels: (N,). Both have -1 for none.
    """
    if not teachers(epoch):
        return {}
    unlabelled = labels < 0
    per_class = int(0.6 * int(unlabelled.sum()) / k)
    chosen = {student: losses.MostConfident(per_class) for student in teachers(epoch)}
    start = 0
    for _, logits in outputs:
        end = start + len(logits["image"])
        for student, teacher in teachers(epoch).items():
            chosen[student].add(logits[teacher][unlabelled[start:end]])
        start = end
    return {student: torch.full_like(labels, -1).masked_scatter(unlabelled, x.labels()) for student, x in chosen.items()}


def main(argv: Sequence[str] | None = None) -> None:
    if dispatch.to_baseline(Settings, argv):
        return
    with experiment.start(parse(Settings, argv, __doc__)) as run:
        if run.finished:
            return
        views, image_tail, text_tail = retrieved_views(run)
        k = run.number_of_classes(functools.partial(adaptive.estimate_k, run))
        model = run.initialise(Model(run.settings, image_tail, text_tail, k))
        teacher = adaptive.Teacher(run, model, views) if run.settings.recipe == "adaptive" else None
        s = run.settings  # which the adaptive recipe has changed
        if s.start == "clusters" and not teacher:  # our departure: from random rows, some new classes get joined for good
            adaptive.start_from_clusters(run, model, views)
        optimizer = torch.optim.SGD(training.parameter_groups(s, model), momentum=s.momentum)

        for epoch in range(run.resume(model, optimizer), s.epochs):
            endings.record_curves(run, epoch, views, model, predict=teacher.predict if teacher else vote)
            training.set_rates(optimizer, s, epoch)
            taught = teacher.pseudo_labels() if teacher else co_teach(views.images.pool.outputs(model), run.pool.labels, k, epoch)
            for batch in run.batches(epoch):
                with run.features.autocast():
                    z, logits = training.gather(model(batch.tokens, batch.prompts), len(batch.images))
                pseudo_labels = {modality: x[batch.images] for modality, x in taught.items()}
                terms = loss_terms(s, epoch, z, logits, batch.labels, pseudo_labels, views.tower.logit_scale)
                optimizer.zero_grad()
                torch.stack(list(terms.values())).sum().backward()
                training.average_gradients(model.parameters())
                optimizer.step()
                run.log(terms)
            run.checkpoint(epoch + 1)

        run.finish(teacher.outcome() if teacher else endings.by_classifier(run, views, model, vote))


if __name__ == "__main__":
    main()
