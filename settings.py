"""The training scripts' flags. Defaults are SSR²-GCD's; the method, dataset, preset and recipe each change some of them."""

import argparse
import math
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, NoReturn

from data import DATASETS
from rta import LEXICON_SHA256

METHODS = {"ssr2": ("ssr2", "textgcd", "simgcd"), "vlc": ("vlc", "gcd", "kmeans", "sskmeans", "ward")}  # by script
CACHE_DIR = "~/.cache/gcd"
LOCAL = ("device", "cache_dir", "out", "export", "export_as")  # where a run happens, not what it is
_SWITCH = ("auto", "on", "off")


def flag(default: Any, text: str, choices: Sequence[str] = (), script: str = "", least: float = 0, most: float = math.inf) -> Any:
    return field(default=default, metadata={"help": text, "choices": choices, "script": script, "range": (least, most)})


@dataclass(frozen=True)
class Settings:
    dataset: str = flag("", "a benchmark, scikit-learn's digits, or a folder holding train/<class>/*", tuple(DATASETS))
    data_root: str = flag("datasets", "where the dataset is")
    known_classes: int = flag(0, "how many classes are old; --dataset folder needs it, and takes the first by name")
    labelled: str = flag("", "your sorted photos: a folder of class folders, or a CSV of path and label")
    unlabelled: str = flag("", "your loose photos: any tree of images")
    method: str = flag("ssr2", "the paper's method or a baseline")
    preset: str = flag("paper", "paper: CLIP, for a GPU; small: DINOv2-small and MiniLM, for a laptop", ("paper", "small"))
    recipe: str = flag("paper", "paper: as published; adaptive: for weak text", ("paper", "adaptive"))
    num_classes: str = flag("", "K, or auto to estimate it; by default a dataset's true K, and auto on your photos")
    seed: int = flag(0, "of the weights, batches and clustering; never of the split", most=2**32 - 1)
    epochs: int = flag(200, "passes over the pool")
    batch_size: int = flag(128, "images a step, over all processes", least=2)

    device: str = flag("auto", "cpu, cuda, cuda:N or mps")
    cache_dir: str = flag(CACHE_DIR, "frozen encoders' outputs; runs can share it, and it can be deleted")
    out: str = flag("", "the run's folder; by default runs/METHOD-DATASET-seedN")
    export: str = flag("", "a new folder in which to lay the result out as class folders")
    export_as: str = flag("link", "how --export places each photo", ("link", "copy"))
    precision: str = flag("auto", "auto takes bf16 where the hardware has it", ("auto", "fp32", "bf16"))
    curves: bool = flag(False, "keep each epoch's clusters and neighbours, to be scored when training is over")

    image_encoder: str = flag("ViT-B/16", "an OpenAI CLIP's name or file, or the hub name or folder of a CLIP or DINO")
    text_encoder: str = flag("ViT-B/16", "likewise, a CLIP or a BERT sentence model")
    retriever: str = flag("laion/CLIP-ViT-H-14-laion2B-s32B-b79K", "a CLIP or an image classifier, to find each image's text")
    image_size: int = flag(0, "pixels a side; 0 is the encoder's own")
    views: int = flag(0, "augmented views cached for each image; 0 makes fresh ones at each step", most=1000)
    jitter: float = flag(0.0, "strength of brightness, contrast and saturation jitter", most=1)
    vocabulary: str = flag("", "a text file of names for new clusters, one a line")
    drop_class_names: bool = flag(False, "ablation: take the new classes' names (VLC: all classes') out of the text")

    lr: float = flag(0.1, "learning rate of the new layers; it falls on a cosine to a thousandth")
    encoder_lr: float = flag(1e-3, "learning rate of the towers' last blocks; 0 freezes them")
    cosine_encoder: bool = flag(False, "let the towers' rate fall too")
    momentum: float = flag(0.0, "of SGD", most=1)
    weight_decay: float = flag(0.0, "of SGD")
    representation: str = flag("ssr2", "the loss within a modality (train_vlc.py: of gcd)", ("ssr2", "contrastive", "none"))
    eps: float = flag(0.5, "ε of the coding rate", least=1e-6)
    supervised_weight: float = flag(0.2, "λ, the labelled term's share", most=1)
    whiten: str = flag("auto", "adaptive: shrink the directions in which labelled classes vary", _SWITCH)
    smooth: str = flag("auto", "adaptive: average each image with its neighbours while clustering", _SWITCH)
    balance: str = flag("auto", "adaptive: favour clusters of equal size", _SWITCH)

    tags: str = flag("Lexicon_tags.csv", "a published lexicon's name, wordnet, or a file", script="ssr2")
    attributes: str = flag("Lexicon_attributes.csv", "likewise", script="ssr2")
    num_tags: int = flag(4, "tags retrieved for each image", script="ssr2", least=1)
    num_attributes: int = flag(4, "attributes retrieved for each image", script="ssr2", least=1)
    base_prompt: str = flag("", "added to every image's text", script="ssr2")
    text: str = flag("aggregate", "aggregate the prompts (RTA), or join them in one sentence", ("aggregate", "joined"), "ssr2")
    typos: int = flag(0, "typo variants kept for each prompt; 0 makes fresh ones at each step", script="ssr2", most=1000)
    alignment: str = flag("none", "a loss between the modalities", ("none", "clip", "cico"), "ssr2")
    nu: float = flag(1.0, "ν, the weight of that loss", script="ssr2")
    student_temperature: float = flag(0.05, "of self-distillation", script="ssr2", least=1e-3)
    teacher_start: float = flag(0.035, "the teacher's temperature at epoch 0", script="ssr2", least=1e-3)
    teacher_end: float = flag(0.02, "and from epoch 29", script="ssr2", least=1e-3)
    entropy_weight: float = flag(2.0, "of the term that keeps all classes in use", script="ssr2")

    captions: str = flag("wordnet", "a text or TSV file whose words make the word memory", script="vlc")
    num_words: int = flag(10, "k, the words retrieved for each view", script="vlc", least=1)
    text_swap: bool = flag(True, "let an image's two views exchange their words", script="vlc")
    supcon: bool = flag(False, "use SupCon's denominator in Eq. 1", script="vlc")
    cross_loss: str = flag("fused", "Eq. 2, or a row of Table 3", ("fused", "separate", "infonce", "clip"), "vlc")
    image_branch: str = flag("attention", "what makes v (Table 4)", ("attention", "head", "none"), "vlc")
    text_pooling: str = flag("attention", "what makes t (Table 4)", ("attention", "mean", "mean-head"), "vlc")
    inductive: bool = flag(False, "validate on a fifth of the pool and score on the test split", script="vlc")

    @property
    def script(self) -> str:
        return "ssr2" if self.method in METHODS["ssr2"] else "vlc"

    @property
    def has_text(self) -> bool:
        return self.method in ("ssr2", "textgcd", "vlc")

    def identity(self) -> dict[str, Any]:
        """The settings that make this run what it is."""
        return {
            f.name: getattr(self, f.name)
            for f in fields(self)
            if f.name not in LOCAL and f.metadata["script"] in ("", self.script)
        }

    def changes(self) -> dict[str, Any]:
        """Those of them that a command line has to give, apart from the method, the data and the seed."""
        plain = defaults(self.method, self.dataset, self.preset, self.recipe, self.representation)
        plain |= {"preset": "paper", "recipe": defaults(self.method, self.dataset, self.preset)["recipe"]}
        apart = ("seed", "data_root", "labelled", "unlabelled")
        return {name: value for name, value in self.identity().items() if value != plain[name] and name not in apart}


_GCD = {"encoder_lr": 0.1, "cosine_encoder": True, "momentum": 0.9, "weight_decay": 5e-5, "supervised_weight": 0.35}
_DINO = _GCD | {"image_encoder": "facebook/dino-vitb16", "retriever": "", "representation": "contrastive"}
_FROZEN = {"retriever": "", "epochs": 0}
_BY_METHOD: dict[str, dict[str, Any]] = {
    "ssr2": {},
    "textgcd": {
        "representation": "none",
        "alignment": "clip",
        "text": "joined",
        "num_tags": 3,
        "num_attributes": 2,
        "encoder_lr": 5e-4,
    },
    "simgcd": _DINO | {"student_temperature": 0.1, "teacher_start": 0.07, "teacher_end": 0.04, "entropy_weight": 1.0},
    "vlc": _GCD | {"retriever": "backbone", "batch_size": 256, "jitter": 0.4},
    "gcd": _DINO,
    "kmeans": _FROZEN,
    "sskmeans": _FROZEN,
    "ward": _FROZEN,
}
_SUBJECTS = {"cub": "a bird", "scars": "a car", "pets": "a pet", "flowers": "a flower"}
_SUBJECTS |= {"aircraft": "an aircraft", "herbarium19": "a plant"}  # these two are our choice
_BY_METHOD_AND_DATASET: dict[tuple[str, str], dict[str, Any]] = {
    ("ssr2", "cifar10"): {"teacher_start": 0.07, "teacher_end": 0.04},
    ("textgcd", "cifar10"): {"teacher_start": 0.07, "teacher_end": 0.04, "student_temperature": 0.1},
    ("simgcd", "cifar100"): {"entropy_weight": 4.0},
    ("simgcd", "cub"): {"entropy_weight": 2.0},
    **{("vlc", name): {"supervised_weight": 0.2} for name in ("cifar10", "cifar100", "imagenet100", "imagenet1k")},
}
_SMALL = {"image_encoder": "facebook/dinov2-small", "text_encoder": "sentence-transformers/all-MiniLM-L6-v2", "batch_size": 128}
_SMALL |= {"tags": "wordnet", "attributes": "wordnet", "num_tags": 3, "num_attributes": 1, "views": 1, "typos": 1}


def defaults(method: str, dataset: str, preset: str, recipe: str = "", representation: str = "") -> dict[str, Any]:
    """Every setting's default. An empty `dataset` stands for a user's photos, and an empty `recipe` for the usual one."""
    recipe = recipe or ("adaptive" if method in ("ssr2", "vlc") and (preset == "small" or not dataset) else "paper")
    values = asdict(Settings(method=method, dataset=dataset, preset=preset, recipe=recipe, num_classes="" if dataset else "auto"))
    values |= _BY_METHOD[method] | _BY_METHOD_AND_DATASET.get((method, dataset), {})
    if dataset in _SUBJECTS:
        values["base_prompt"] = f"A photo of {_SUBJECTS[dataset]}"
    if preset == "small":
        values |= _SMALL | {"image_size": 56 if dataset == "digits" else 168}
        values["retriever"] = values["retriever"] and "microsoft/resnet-50"
        values["epochs"] = values["epochs"] and (2 if method == "vlc" else 5 if recipe == "adaptive" else 20)
    if recipe == "adaptive" and method in METHODS["vlc"]:
        values |= {"lr": 0.01, "encoder_lr": 1e-3}  # GCD's rates would undo the frozen embedding that training starts from
    if (method, representation) == ("gcd", "ssr2"):
        values["encoder_lr"] = 1e-3  # SSR²'s own rate: at GCD's, the expansion term scatters the classes within two epochs
    return values


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see --help)\n")


def option(name: str) -> str:
    return "--" + name.replace("_", "-")


def _parser(script: str, description: str | None) -> _Parser:
    parser = _Parser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter, argument_default=argparse.SUPPRESS
    )
    shown = defaults(script, "folder", "paper")
    for f in fields(Settings):
        if f.metadata["script"] in ("", script):
            choices = METHODS[script] if f.name == "method" else f.metadata["choices"] or None
            kind: dict[str, Any] = {
                "type": f.type,
                "choices": choices,
                "metavar": None if choices else "X" if f.type is str else "N",
            }
            text = f.metadata["help"] + (f" [{shown[f.name]}]" if shown[f.name] != "" and f.name != "dataset" else "")
            parser.add_argument(
                option(f.name), help=text, **({"action": argparse.BooleanOptionalAction} if f.type is bool else kind)
            )
    return parser


def _problem(s: Settings) -> str:
    for f in fields(s):
        (least, most), value = f.metadata["range"], getattr(s, f.name)
        if f.type in (int, float) and not (least <= value <= most and math.isfinite(value)):
            return f"{option(f.name)} must be at least {least}" + (f" and at most {most}" if most < math.inf else "")
    checks = {
        "give either --dataset, or both --labelled and --unlabelled": bool(s.labelled) == bool(s.unlabelled) != bool(s.dataset),
        "--num-classes takes a whole number or auto": s.num_classes in ("", "auto") or s.num_classes.isdecimal(),
        "--known-classes, --inductive and --drop-class-names need --dataset": (
            s.dataset or not (s.known_classes or s.inductive or s.drop_class_names)
        ),
        f"--method {s.method} needs a --retriever for its text or --vocabulary": s.retriever or not (s.has_text or s.vocabulary),
        f"--method {s.method} has no text for --alignment to align": s.has_text or s.alignment == "none",
        "--method gcd needs a loss: give --representation contrastive or ssr2": s.method != "gcd" or s.representation != "none",
        f"--method {s.method} uses no labels: give --recipe paper": s.method not in ("kmeans", "ward") or s.recipe == "paper",
        f"--vocabulary {s.vocabulary} is not a file: check the path": not s.vocabulary or os.path.isfile(s.vocabulary),
        "--whiten, --smooth and --balance need --recipe adaptive": s.recipe == "adaptive"
        or {s.whiten, s.smooth, s.balance} == {"auto"},
    }
    return next((message for message, holds in checks.items() if not holds), "")


def parse(script: str, argv: Sequence[str] | None = None, description: str | None = None) -> Settings:
    parser = _parser(script, description)
    given = vars(parser.parse_args(argv))
    deciding = {"method": script, "dataset": "", "preset": "paper", "recipe": "", "representation": ""}
    values = defaults(**{name: given.get(name, value) for name, value in deciding.items()}) | given
    # Paths become absolute, so that a run means the same from any working directory.
    for name in ("data_root", "labelled", "unlabelled", "vocabulary", "cache_dir", "export", "out"):
        values[name] = values[name] and os.path.abspath(os.path.expanduser(values[name]))
    for name in ("image_encoder", "text_encoder", "retriever", "tags", "attributes", "captions"):
        if name in given and values[name] != "wordnet" and os.path.exists(values[name]):
            values[name] = os.path.abspath(values[name])
        elif name in ("tags", "attributes", "captions") and values[name] not in ("wordnet", *LEXICON_SHA256):
            parser.error(f"{option(name)} {values[name]} does not exist: check the path")
    if values["dataset"] in ("", "digits"):
        values["data_root"] = ""
    if _BY_METHOD[values["method"]] is _FROZEN:  # so that one loop's flags suit every method
        values["epochs"] = 0
    if not values["out"]:
        data = (
            Path(values["data_root"]).name
            if values["dataset"] == "folder"
            else values["dataset"] or Path(values["unlabelled"]).name
        )
        values["out"] = os.path.abspath(f"runs/{values['method']}-{data}-seed{values['seed']}")
    settings = Settings(**values)
    if problem := _problem(settings):
        parser.error(problem)
    return settings
