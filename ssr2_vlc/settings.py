"""The flags that every method has, and the presets. A method adds its own in a subclass."""

import math
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, make_dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, TypeVar, get_type_hints

from ssr2_vlc.data import DATASETS
from ssr2_vlc.encoders.parts import SIGLIP_2, Reading
from ssr2_vlc.eval import DINO
from ssr2_vlc.rta import LEXICON_SHA256

CACHE_DIR = "~/.cache/gcd"
PRESETS: dict[str, dict[str, Any]] = {
    "paper": {},
    "clip": {"image_encoder": "ViT-B/16", "text_encoder": "ViT-B/16", "retriever": "backbone", "views": 1, "typos": 1},
    "siglip": {"image_encoder": SIGLIP_2, "text_encoder": SIGLIP_2, "retriever": "backbone", "views": 1, "typos": 1},
    "small": {
        "image_encoder": "facebook/dinov2-small",
        "text_encoder": "sentence-transformers/all-MiniLM-L6-v2",
        "retriever": "microsoft/resnet-50",
        "views": 1,
        "typos": 1,
        "image_size": 168,
        "batch_size": 128,
        "epochs": 20,
    },
}
LOCAL = (
    "device",
    "cache_dir",
    "out",
    "export",
    "export_as",
    "name",
    "tensorboard",
    "fetch",
)  # flags that do not change a run's identity
PHOTO_FLAGS = ("labelled", "unlabelled", "previous", "vocabulary", "export", "export_as")
STEP_FLAGS = "train_blocks batch_size views jitter lr encoder_lr cosine_encoder momentum weight_decay"
_NOT_CHANGES = ("method", "dataset", "seed", "data_root", "labelled", "unlabelled")  # never listed among a run's changes
_PATHS = "data_root labelled unlabelled vocabulary cache_dir export out old_classes init_from previous split"
BACKBONES = ("dino", "clip", "siglip", "other")  # "dino" is its ViT-B/16, for which most papers chose their learning rates
K_RULES = ("silhouette", "accuracy")
_PRECISIONS = ("auto", "fp32", "bf16", "fp16")
_FRAMINGS = ("own", "whole", "crop", "standard")


class Flag(NamedTuple):
    help: str = ""
    choices: Sequence[str] = ()
    least: float = -math.inf
    most: float = math.inf
    is_text: bool = False  # it names a file of text, wordnet, or a published lexicon
    type: Any = str


def flag(
    default: Any, help: str, choices: Sequence[str] = (), least: float = 0, most: float = math.inf, is_text: bool = False
) -> Any:
    """A field of a method's settings. To change only the default of an inherited flag, write `lr: float = 0.05`."""
    return field(default=default, metadata={"flag": Flag(help, choices, least, most, is_text)})


def option(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Common:
    """A method is named after its file, and may override `defaults`, `problem` and `idle`."""

    file: ClassVar[Path]  # the method's source file
    variants: ClassVar[tuple[str, ...]] = ()  # further methods that the file runs, by --method
    without: ClassVar[str] = ""  # those of the flags below that the method does not have
    towers: ClassVar[tuple[str, ...]] = ("image",)  # the encoders that it loads, for --fetch
    has_text: ClassVar[bool] = False  # or else a --retriever only names the new classes
    local: ClassVar[tuple[str, ...]] = LOCAL  # the flags that may differ between two commands of one run

    dataset: str = flag("", "a benchmark, scikit-learn's digits, or a folder holding train/<class>/*", tuple(DATASETS))
    data_root: str = flag("datasets", "where the dataset is")
    known_classes: int = flag(0, "how many classes are old: the first in a benchmark's order, or in a folder by name")
    labelled: str = flag("", "your sorted photos: a folder of class folders, or a CSV of path and label")
    unlabelled: str = flag("", "your unlabelled photos: any tree of images")
    method: str = flag("", "this file's method, or a baseline")
    preset: str = flag("paper", "paper: for a GPU; clip, siglip: for an hour on a CPU; small: for minutes", tuple(PRESETS))
    num_classes: str = flag("", "K, or auto to estimate it; by default a dataset's true K, and auto on your photos")
    seed: int = flag(0, "seed of the weights, batches and clustering, but not of the split", most=2**32 - 1)

    device: str = flag("auto", "cpu, cuda, cuda:N or mps")
    cache_dir: str = flag(CACHE_DIR, "where frozen encoders' outputs are kept; runs can share it, and it can be deleted")
    out: str = flag("", "the run's folder; by default runs/METHOD-DATASET-seedN, with -2, -3… for further settings")
    fetch: bool = flag(False, "download all that this command needs, and stop; it needs no GPU")
    export: str = flag("", "a new folder in which to lay the result out as class folders")
    export_as: str = flag("link", "how --export places each photo", ("link", "copy"))
    precision: str = flag(
        "auto", "auto takes bf16 where the hardware has it, and fp16 for frozen layers on other GPUs", _PRECISIONS
    )
    curves: bool = flag(False, "keep each epoch's clusters and embeddings, to be scored when training is over")

    image_encoder: str = flag("ViT-B/16", "the name or folder of a model of transformers, timm or open_clip, or OpenAI's")
    text_encoder: str = flag("ViT-B/16", "the name or folder of a CLIP, a SigLIP or a sentence model")
    retriever: str = flag("", "a CLIP, a SigLIP, an image classifier or backbone, to find text for images and classes")
    image_size: int = flag(0, "input resolution; 0 is the encoder's own")
    views: int = flag(0, "augmented views cached for each image; 0 makes fresh ones at each step", most=1000)
    jitter: float = flag(0.0, "strength of brightness, contrast and saturation jitter", most=1)
    vocabulary: str = flag("", "a text file of names for new clusters, one a line")

    epochs: int = flag(200, "passes over the training images")
    batch_size: int = flag(128, "images in a batch, summed over all GPUs", least=2)
    train_blocks: int = flag(1, "how many of each encoder's last blocks are trained", least=1)
    lr: float = flag(0.1, "learning rate of the new layers, with cosine decay")
    encoder_lr: float = flag(0.1, "learning rate of the encoders' last blocks; 0 freezes them")
    cosine_encoder: bool = flag(True, "cosine decay for --encoder-lr too")
    momentum: float = flag(0.9, "SGD's momentum", most=1)
    weight_decay: float = flag(5e-5, "SGD's weight decay")

    inductive: bool = flag(False, "score on the test split; a fifth of the training images is set aside for validation")
    split: str = flag("", "your own protocol: a table of path, class and labelled, and optionally set and group")
    old_classes: str = flag("", "your own split of a dataset: a text file of the old classes' names, one a line")
    labelled_share: float = flag(0.5, "the share of the old classes' images that is labelled", most=1)
    split_seed: int = flag(0, "seed for drawing the labelled images", most=2**32 - 1)
    preprocessing: str = flag("own", "own: each model's framing; whole: all of the photo; crop: the middle 224 of 256", _FRAMINGS)
    k_rule: str = flag("silhouette", "how K is estimated from a Ward tree; accuracy is VLC's rule", K_RULES)
    init_from: str = flag("", "a finished run, whose trained layers this one starts from")
    name: str = flag("", "labels the run's row in tables, and stands for METHOD in its default folder")
    tensorboard: bool = flag(False, "write live curves to the run's folder; needs pip install tensorboard")
    previous: str = flag("", "the previous round's folder: its flags are reused, and its classes keep their names and numbers")
    gelu: str = flag("auto", "the activation of a CLIP given as a bare state dict", ("auto", "quick", "exact"))

    # Not command-line flags, though SSR² exposes `typos`. `parsing.parse` sets the next three.
    typos: int = field(default=0, metadata={"flag": None})
    given: tuple[str, ...] = field(default=(), compare=False, metadata={"flag": None})  # the flags on the command line
    ignored: tuple[tuple[str, Any], ...] = field(default=(), compare=False, metadata={"flag": None})  # other methods' flags
    image_source: Any = field(default=None, compare=False, metadata={"flag": None})  # a class that stands in for `Benchmark`
    backbone: str = field(default="", compare=False, metadata={"flag": None})  # one of BACKBONES, once the weights are known

    # What a method may override

    def defaults(self) -> dict[str, Any]:
        """What the dataset, the preset and other flags change of the class's defaults. A given flag overrides them all."""
        values = dict(PRESETS[self.preset])
        if not self.has_text:
            values.pop("retriever", None)
        if (self.preset, self.dataset) == ("small", "digits"):
            values["image_size"] = 56
        if not self.dataset:
            values["num_classes"] = "auto"
        return values

    def problem(self) -> str:
        """The first thing that is wrong with these settings, or nothing."""
        if not bool(self.labelled) == bool(self.unlabelled) != bool(self.dataset):
            return "give either --dataset or --split, or else both --labelled and --unlabelled"
        true_k = self.dataset and not self.num_classes
        if not (true_k or self.num_classes == "auto" or self.num_classes.isdecimal()):
            return "--num-classes takes a whole number or auto"
        if not self.dataset:
            if self.known_classes or self.inductive:
                return "--known-classes and --inductive need --dataset"
            if {"old_classes", "labelled_share", "split_seed"} & set(self.given):
                return "--old-classes, --labelled-share and --split-seed need --dataset"
        if self.old_classes and self.known_classes:
            return "give either --old-classes or --known-classes"
        if self.split and {"known_classes", "old_classes", "labelled_share", "split_seed"} & set(self.given):
            return "--split decides the labels: leave out --known-classes, --old-classes, --labelled-share and --split-seed"
        for name in ("vocabulary", "old_classes", "split"):
            if getattr(self, name) and not os.path.isfile(getattr(self, name)):
                return f"{option(name)} {getattr(self, name)} is not a file: check the path"
        for name, source in self._text_flags().items():
            if source not in ("wordnet", *LEXICON_SHA256) and not os.path.exists(source):
                return f"{option(name)} {source} does not exist: check the path"
        if {"/", "\\"} & set(self.name):
            return "--name is part of a folder's name: give one without a slash"
        if self.init_from == self.out:
            return "--init-from is this run's own folder: give another --out or a --name"
        if not self.retriever and (self.has_text or self.vocabulary):
            return f"--method {self.method} needs a --retriever for its text or --vocabulary"
        return ""

    def idle(self) -> list[tuple[bool, str, str]]:
        """Whether a condition holds, the flags that have no effect then, and the condition in words."""
        return [
            (self.epochs == 0, STEP_FLAGS, "with --epochs 0"),
            (not self.retriever, "text_encoder", f"with --method {self.method} and no --retriever"),
            (self.encoder_lr == 0, "train_blocks cosine_encoder", "with --encoder-lr 0"),
            (not self.dataset, "curves", "on your own photos, which have no ground truth"),
            (self.dataset in ("", "digits"), "data_root", "without a dataset on disk"),
            (not self.export, "export_as", "without --export"),
        ]

    def resolved(self) -> dict[str, Any]:
        """The paths made absolute, so that a run means the same from any working directory."""
        values = {}
        for name in _PATHS.split():
            if getattr(self, name):
                values[name] = os.path.abspath(os.path.expanduser(getattr(self, name)))
        for name in ("image_encoder", "text_encoder", "retriever", *self._text_flags()):
            value = getattr(self, name)
            if name in self.given and value != "wordnet" and os.path.exists(value):
                values[name] = os.path.abspath(value)
        if self.dataset in ("", "digits"):
            values["data_root"] = ""
        return values

    # What the library reads

    def __init_subclass__(cls) -> None:
        # Under a profiler or a debugger, the class's module is not the script.
        cls.file = Path(sys._getframe(1).f_code.co_filename).resolve()

    @classmethod
    def methods(cls) -> tuple[str, ...]:
        """The default first."""
        return cls.method or cls.file.stem.removeprefix("train_"), *cls.variants

    @classmethod
    def flags(cls) -> dict[str, Flag]:
        declared: dict[str, Flag | None] = {}
        for owner in reversed(cls.__mro__[:-1]):
            for each in fields(owner):
                declared[each.name] = each.metadata.get("flag", declared.get(each.name, Flag()))
        types = get_type_hints(cls)
        return {name: x._replace(type=types[name]) for name, x in declared.items() if x and name not in cls.without.split()}

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """These values, and the defaults that follow from them. Names that the class lacks are passed over."""
        known = {each.name for each in fields(cls)}
        chosen = {name: value for name, value in values.items() if name in known}
        chosen.setdefault("method", cls.methods()[0])
        if chosen.get("image_encoder", cls.image_encoder) == DINO and chosen.get("preset", "paper") == "paper":
            chosen.setdefault("backbone", "dino")
        settings = cls(**chosen)
        for _ in range(2):  # one default may follow from another
            settings = cls(**(settings.defaults() | chosen))
        return settings

    def _text_flags(self) -> dict[str, str]:
        return {name: getattr(self, name) for name, x in self.flags().items() if x.is_text}

    def texts(self) -> dict[str, str]:
        """By their flags, the sources of text whose content, like the images', makes the run what it is."""
        sources = {"vocabulary": self.vocabulary} | self._text_flags()
        return {name: source for name, source in sources.items() if name not in self.local}

    def text_files(self) -> list[str]:
        return [source for source in (*self.texts().values(), self.split) if os.path.isabs(source)]

    def _all_defaults(self) -> dict[str, Any]:
        return {each.name: each.default for each in fields(self)} | self.defaults()

    def on_backbone(self, backbone: str) -> Self:
        """With the defaults that depend on it."""
        known = replace(self, backbone=backbone)
        before, after = self._all_defaults(), known._all_defaults()
        follow = [name for name in self.flags() if name not in self.given and getattr(self, name) == before[name]]
        return replace(known, **{name: after[name] for name in follow if after[name] != before[name]})

    @property
    def is_on_clip(self) -> bool:
        return self.backbone == "clip"

    @property
    def reading(self) -> Reading:
        return Reading(self.preprocessing, self.gelu)

    def default_folder(self) -> str:
        data = self.dataset or Path(self.unlabelled).name
        if data == "folder":
            data = Path(self.data_root).name
        if self.split:
            data = Path(self.split).stem
        parent = os.path.dirname(self.previous) if self.previous else "runs"
        return os.path.abspath(os.path.join(parent, f"{self.name or self.method}-{data}-seed{self.seed}"))

    def identity(self) -> dict[str, Any]:
        """The settings that make this run what it is."""
        return {name: getattr(self, name) for name in self.flags() if name not in self.local}

    def changes(self) -> dict[str, Any]:
        """The settings that differ from their defaults, apart from the method, the data and the seed."""
        plain = self._all_defaults()
        return {name: value for name, value in self.identity().items() if value != plain[name] and name not in _NOT_CHANGES}


S = TypeVar("S", bound=Common)


def recorded(values: Mapping[str, Any]) -> Common:
    """A stored run's settings, its method's own among them, without that method's file."""
    common = {each.name for each in fields(Common)}
    own = [(name, type(value), field(default=value)) for name, value in values.items() if name not in common]
    return make_dataclass("Settings", own, bases=(Common,), frozen=True, namespace={"__module__": __name__})(**values)
