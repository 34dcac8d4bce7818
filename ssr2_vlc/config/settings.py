"""The training scripts' flags. Defaults are SSR²-GCD's; the method, dataset, preset and recipe each change some of them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from ssr2_vlc.data import DATASETS
from ssr2_vlc.encoders import Reading

from .presets import PRESETS, RULES, Method, overrides, usual_recipe

CACHE_DIR = "~/.cache/gcd"
LOCAL = ("device", "cache_dir", "out", "export", "export_as", "name", "tensorboard")  # where a run happens, not what it is
# The training scripts' flags that discover.py has too.
_OF_DISCOVER = """dataset data_root known_classes labelled unlabelled method num_classes seed device cache_dir out export
export_as precision retriever vocabulary split old_classes labelled_share split_seed name previous gelu preprocessing"""
_APART = ("seed", "data_root", "labelled", "unlabelled")  # never listed among a run's changes
_PRECISIONS = ("auto", "fp32", "bf16", "fp16")
_FRAMINGS = ("own", "whole", "standard")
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
    preset: str = flag("paper", "paper: for a GPU; clip, siglip: for an hour on a CPU; small: for minutes", PRESETS)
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
    precision: str = flag("auto", "auto takes bf16 where the hardware has it, and fp16 trunks on other GPUs", _PRECISIONS)
    curves: bool = flag(False, "keep each epoch's clusters and neighbours, to be scored when training is over")

    image_encoder: str = flag("ViT-B/16", "the name or folder of a model of transformers, timm or open_clip, or OpenAI's")
    text_encoder: str = flag("ViT-B/16", "likewise: a CLIP, a SigLIP or a sentence model")
    retriever: str = flag(
        "laion/CLIP-ViT-H-14-laion2B-s32B-b79K", "a CLIP, a SigLIP, an image classifier or backbone, to find each image's text"
    )
    image_size: int = flag(0, "pixels a side; 0 is the encoder's own")
    views: int = flag(0, "augmented views cached for each image; 0 makes fresh ones at each step", most=1000)
    jitter: float = flag(0.0, "strength of brightness, contrast and saturation jitter", most=1)
    vocabulary: str = flag("", "a text file of names for new clusters, one a line")
    drop_class_names: bool = flag(False, "ablation: take the new classes' names (VLC: all classes') out of the text")

    train_blocks: int = flag(1, "how many of each tower's last blocks are trained", least=1)
    lr: float = flag(0.1, "learning rate of the new layers; it falls on a cosine to a thousandth")
    encoder_lr: float = flag(1e-3, "learning rate of the towers' last blocks; 0 freezes them")
    cosine_encoder: bool = flag(False, "let the towers' learning rate fall too")
    momentum: float = flag(0.0, "of SGD", most=1)
    weight_decay: float = flag(0.0, "of SGD")
    representation: str = flag("ssr2", "the loss within a modality (train_vlc.py: of gcd)", ("ssr2", "contrastive", "none"))
    eps: float = flag(0.5, "ε of the coding rate", least=1e-6)
    supervised_weight: float = flag(0.2, "λ, the labelled term's share", most=1)
    whiten: str = flag("auto", "in our clustering, shrink the directions in which labelled classes vary", _SWITCH)
    smooth: str = flag("auto", "in our clustering, average each image with its neighbours", _SWITCH)
    balance: str = flag("auto", "in our clustering, favour clusters of equal size", _SWITCH)

    start: str = flag("random", "of the classifiers: random, as released, or our clustering", ("clusters", "random"), "ssr2")
    tags: str = flag("Lexicon_tags.csv", "a published lexicon's name, wordnet, or a file", script="ssr2")
    attributes: str = flag("Lexicon_attributes.csv", "likewise", script="ssr2")
    num_tags: int = flag(4, "tags retrieved for each image", script="ssr2", least=1)
    num_attributes: int = flag(4, "attributes retrieved for each image", script="ssr2", least=1)
    base_prompt: str = flag("", "added to every image's text", script="ssr2")
    text: str = flag("aggregate", "aggregate the prompts (RTA), or join them in one sentence", ("aggregate", "joined"), "ssr2")
    alpha: float = flag(0.5, "α of RTA: the share of all but the nearest tag, and attribute", script="ssr2", most=1)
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
    patches: str = flag("trained", "the patch outputs that v attends to; frozen is far faster", ("trained", "frozen"), "vlc")
    residual: str = flag("auto", "start v as the frozen embedding; auto: only in the adaptive recipe", _SWITCH, "vlc")

    inductive: bool = flag(False, "score on the test split; a fifth of the pool is set aside for validation")
    split: str = flag("", "your own protocol: a table of path, class and labelled, and optionally set and group")
    old_classes: str = flag("", "your own split of a dataset: a text file of the old classes' names, one a line")
    labelled_share: float = flag(0.5, "of the old classes' images", most=1)
    split_seed: int = flag(0, "of the draw of the labelled images", most=2**32 - 1)
    preprocessing: str = flag("own", "own: each model's framing; whole: nothing cut off; standard: a centre crop", _FRAMINGS)
    k_rule: str = flag("silhouette", "the cut that gives K; accuracy is VLC's rule", ("silhouette", "accuracy"))
    init_from: str = flag("", "a finished run, whose trained layers this one starts from")
    name: str = flag("", "labels the run's row in tables, and stands for METHOD in its default folder")
    tensorboard: bool = flag(False, "write live curves to the run's folder; needs pip install tensorboard")
    previous: str = flag("", "the round before: its flags are taken over, and its classes keep their names and numbers")
    gelu: str = flag("auto", "of a CLIP given as a bare state dict: OpenAI's quick one, or exact", ("auto", "quick", "exact"))
    encoders: str = flag("best", "best, fast, or models' names or folders with commas between them", script="discover")

    given: tuple[str, ...] = field(default=(), compare=False)  # the flags that the command line named

    @property
    def rules(self) -> Method:
        return RULES[self.method]

    @property
    def script(self) -> str:
        return self.rules.script

    @property
    def has_text(self) -> bool:
        return self.rules.has_text

    @property
    def uses_discovery(self) -> bool:
        return self.recipe == "adaptive" or self.start == "clusters"

    @property
    def reading(self) -> Reading:
        return Reading(self.preprocessing != "standard", self.gelu, self.preprocessing == "whole")

    @property
    def attends_to_patches(self) -> bool:
        return self.method == "vlc" and self.image_branch == "attention"

    @property
    def residual_attention(self) -> bool:
        return self.recipe == "adaptive" if self.residual == "auto" else self.residual == "on"

    @property
    def contrastive_weight(self) -> float:
        return self.rules.contrastive_weight or self.supervised_weight

    def identity(self) -> dict[str, Any]:
        """The settings that make this run what it is."""
        local = (*LOCAL, "vocabulary") if self.rules.renames else LOCAL
        return {name: getattr(self, name) for name in flags_of(self.script) if name not in local}

    def changes(self) -> dict[str, Any]:
        """Those of them that a command line has to give, apart from the method, the data and the seed.

        A start from clusters departs from the paper's recipe, so it is listed even where the preset chose it.
        """
        plain = defaults(self.method, self.dataset, self.preset, self.recipe, self.representation)
        plain |= {"preset": "paper", "recipe": usual_recipe(self.method, self.dataset, self.preset)}
        if (self.recipe, self.start) == ("paper", "clusters"):
            plain["start"] = "random"
        return {name: value for name, value in self.identity().items() if value != plain[name] and name not in _APART}


FLAGS = [f for f in fields(Settings) if f.metadata]


def flags_of(script: str) -> list[str]:
    shared = _OF_DISCOVER.split() if script == "discover" else [f.name for f in FLAGS]
    return [f.name for f in FLAGS if f.metadata["script"] == script or (not f.metadata["script"] and f.name in shared)]


def defaults(method: str, dataset: str, preset: str, recipe: str = "", representation: str = "") -> dict[str, Any]:
    """Every setting's default. An empty `dataset` stands for a user's photos, and an empty `recipe` for the usual one."""
    recipe = recipe or usual_recipe(method, dataset, preset)
    values = asdict(Settings(method=method, dataset=dataset, preset=preset, recipe=recipe))
    return values | overrides(method, dataset, preset, recipe, representation)


def complete(given: Mapping[str, Any], method: str = "ssr2") -> dict[str, Any]:
    """The given settings, and the defaults that follow from them."""
    deciding = {"method": method, "dataset": "", "preset": "paper", "recipe": "", "representation": ""}
    return defaults(**{name: given.get(name, value) for name, value in deciding.items()}) | dict(given)


def restore(stored: Mapping[str, Any]) -> Settings:
    """A stored run's settings. Flags that have been added since take their defaults, and removed ones are passed over."""
    known = {f.name for f in FLAGS}
    return Settings(**complete({name: value for name, value in stored.items() if name in known}))


def option(name: str) -> str:
    return "--" + name.replace("_", "-")
