"""The table of defaults: what the method, the dataset, the preset and the recipe each change of SSR²-GCD's settings."""

from typing import Any, NamedTuple


class Method(NamedTuple):
    """How the methods and baselines differ in ways that no flag changes."""

    script: str  # "ssr2", "vlc" or "discover": which script runs it
    has_text: bool = False
    trains: bool = True
    uses_labels: bool = True  # in its clustering
    trains_projection: bool = False  # of the pretrained towers, beside their last blocks
    trains_gains: bool = False  # of the classifiers
    plain_first_view: bool = False  # one of an image's two views is the image itself
    decays_vectors: bool = True  # weight decay reaches biases and gains
    contrastive_weight: float | None = None  # the labelled term's share of a contrastive loss; None: --supervised-weight
    validates: bool = False  # on the test split, for K and the best epoch
    drops_old_names: bool = False  # --drop-class-names takes out the old classes' names too
    renames: bool = False  # a new --vocabulary renames a finished run's classes


_IN_VLC_SCRIPT = Method("vlc", validates=True, drops_old_names=True)
RULES = {
    "ssr2": Method("ssr2", has_text=True, trains_projection=True, trains_gains=True, contrastive_weight=0.35),
    "textgcd": Method("ssr2", has_text=True, trains_projection=True, contrastive_weight=0.35),
    "simgcd": Method("ssr2", decays_vectors=False),
    "vlc": _IN_VLC_SCRIPT._replace(has_text=True, plain_first_view=True),
    "gcd": _IN_VLC_SCRIPT,
    "kmeans": _IN_VLC_SCRIPT._replace(trains=False, uses_labels=False),
    "sskmeans": _IN_VLC_SCRIPT._replace(trains=False),
    "ward": _IN_VLC_SCRIPT._replace(trains=False, uses_labels=False),
    "discover": Method("discover", trains=False, renames=True),
}
METHODS = {script: tuple(name for name, rules in RULES.items() if rules.script == script) for script in ("ssr2", "vlc")}

PRESETS = ("paper", "clip", "siglip", "small")
_GCD = {"encoder_lr": 0.1, "cosine_encoder": True, "momentum": 0.9, "weight_decay": 5e-5, "supervised_weight": 0.35}
_DINO = _GCD | {"image_encoder": "facebook/dino-vitb16", "retriever": "", "representation": "contrastive"}
_FROZEN = {"retriever": ""}
_SIGLIP_2 = "google/siglip2-base-patch16-224"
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
    "discover": {"retriever": _SIGLIP_2, "num_classes": "auto", "preprocessing": "whole"},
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
_CLIP = {"image_encoder": "ViT-B/16", "text_encoder": "ViT-B/16", "views": 1, "typos": 1}
_SIGLIP = {"image_encoder": _SIGLIP_2, "text_encoder": _SIGLIP_2, "views": 1, "typos": 1}
# discover.py's --encoders, as NAME@PIXELS where the size is not the model's own
ENCODERS = {"best": f"{_SIGLIP_2},facebook/dinov2-base@168", "fast": "facebook/dinov2-small@168"}


def usual_recipe(method: str, dataset: str, preset: str) -> str:
    """The papers' methods adapt where the text may be weak: with the small preset, and on a user's photos."""
    if method in ("ssr2", "vlc") and (preset == "small" or not dataset):
        return "adaptive"
    return "paper"


def _by_preset(preset: str, method: str, dataset: str, recipe: str, retrieves: bool) -> dict[str, Any]:
    values: dict[str, Any] = {}
    if preset == "clip":
        values = _CLIP | {"retriever": "backbone" if retrieves else ""}
    if (preset, method) == ("clip", "vlc"):
        values["patches"] = "frozen"
    if preset == "siglip":
        values = _SIGLIP | {"retriever": "backbone" if retrieves else ""}
    if preset == "small":
        values = _SMALL | {"retriever": "microsoft/resnet-50" if retrieves else ""}
        values["image_size"] = 56 if dataset == "digits" else 168
        values["epochs"] = 2 if method == "vlc" else 20
    if method in ("ssr2", "textgcd") and preset in ("clip", "siglip"):
        values |= {"start": "clusters", "epochs": 30}
    if (RULES[method].script, recipe) == ("ssr2", "adaptive"):
        values["start"] = "clusters"
    if preset != "paper" and recipe == "adaptive":  # it starts from a good clustering, and needs little training
        values["epochs"] = 2 if method == "vlc" else 5
    return values


def _gentle_rates(method: str, preset: str, recipe: str) -> dict[str, Any]:
    """VLC's paper takes GCD's rate, at which training undoes the pretrained embedding (docs/results.md)."""
    # Over 200 epochs at 1e-3, CLIP's last block loses the new classes, which validation on old ones cannot see.
    trains_clip_long = method == "vlc" and (preset == "paper" or (preset, recipe) == ("clip", "paper"))
    encoder_lr = 5e-5 if trains_clip_long else 1e-3
    if recipe == "adaptive":
        return {"lr": 0.01, "encoder_lr": encoder_lr}
    return {"lr": 1e-3, "encoder_lr": encoder_lr, "residual": "on"}


def overrides(method: str, dataset: str, preset: str, recipe: str, representation: str) -> dict[str, Any]:
    values = _BY_METHOD[method] | _BY_METHOD_AND_DATASET.get((method, dataset), {})
    values |= _by_preset(preset, method, dataset, recipe, retrieves=RULES[method].has_text)
    if not RULES[method].trains:
        values["epochs"] = 0
    if not dataset:
        values["num_classes"] = "auto"
    if dataset in _SUBJECTS:
        values["base_prompt"] = f"A photo of {_SUBJECTS[dataset]}"
    if method == "vlc" or (RULES[method].script, recipe) == ("vlc", "adaptive"):
        values |= _gentle_rates(method, preset, recipe)
    if (method, representation) == ("gcd", "ssr2"):
        values["encoder_lr"] = 1e-3  # SSR²'s own: at GCD's, the expansion term scatters the classes within two epochs
    return values
