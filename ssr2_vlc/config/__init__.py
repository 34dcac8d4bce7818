"""From a command line to checked settings."""

import argparse
import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import platformdirs

from ssr2_vlc.rta import LEXICON_SHA256
from ssr2_vlc.system import warn

from .presets import ENCODERS, METHODS, RULES
from .settings import FLAGS, Settings, complete, defaults, flags_of, option, restore

__all__ = ["ENCODERS", "Settings", "default_folder", "option", "parse", "restore"]

_PATHS = ["data_root", "labelled", "unlabelled", "vocabulary", "cache_dir", "export", "out", "old_classes"]
_PATHS += ["init_from", "previous", "split"]
_NOT_INHERITED = ("previous", "num_classes", "init_from")
_TEXTS = ("tags", "attributes", "captions")
_MODELS = ("image_encoder", "text_encoder", "retriever")
_OF_A_STEP = """train_blocks batch_size views jitter lr encoder_lr cosine_encoder momentum weight_decay representation eps
supervised_weight typos alignment nu student_temperature teacher_start teacher_end entropy_weight text_swap supcon cross_loss"""
_OF_PROMPTS = "attributes num_tags num_attributes base_prompt text alpha typos"
_OF_VLC = "text_swap supcon cross_loss image_branch text_pooling residual patches"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see --help)\n")


def _parser(script: str, description: str | None) -> _Parser:
    parser = _Parser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter, argument_default=argparse.SUPPRESS
    )
    shown = defaults(script, "folder", "paper")
    for f in FLAGS:
        if f.name not in flags_of(script) or (f.name == "method" and script not in METHODS):
            continue
        text = f.metadata["help"]
        if shown[f.name] != "" and f.name != "dataset":
            text += f" [{shown[f.name]}]"
        choices = METHODS[script] if f.name == "method" else f.metadata["choices"]
        kind: dict[str, Any] = {"type": f.type, "metavar": "X" if f.type is str else "N"}
        if choices:
            kind = {"choices": choices}
        if f.type is bool:
            kind = {"action": argparse.BooleanOptionalAction}
        parser.add_argument(option(f.name), help=text, **kind)
    return parser


def _problem(settings: Settings) -> str:
    """The first thing that is wrong, or nothing."""
    for f in FLAGS:
        (least, most), value = f.metadata["range"], getattr(settings, f.name)
        if f.type in (int, float) and not (least <= value <= most and math.isfinite(value)):
            return f"{option(f.name)} must be at least {least}" + (f" and at most {most}" if most < math.inf else "")
    if settings.previous and not os.path.isfile(os.path.join(settings.previous, "results.json")):
        return f"--previous {settings.previous} is not a finished run: give the folder that holds its results.json"
    if not bool(settings.labelled) == bool(settings.unlabelled) != bool(settings.dataset):
        return "give either --dataset or --split, or else both --labelled and --unlabelled"
    true_k = settings.dataset and not settings.num_classes
    if not (true_k or settings.num_classes == "auto" or settings.num_classes.isdecimal()):
        return "--num-classes takes a whole number or auto"
    if not settings.dataset:
        if settings.known_classes or settings.inductive or settings.drop_class_names:
            return "--known-classes, --inductive and --drop-class-names need --dataset"
        if {"old_classes", "labelled_share", "split_seed"} & set(settings.given):
            return "--old-classes, --labelled-share and --split-seed need --dataset"
    if settings.old_classes and settings.known_classes:
        return "give either --old-classes or --known-classes"
    if settings.split and {"known_classes", "old_classes", "labelled_share", "split_seed"} & set(settings.given):
        return "--split decides the labels: leave out --known-classes, --old-classes, --labelled-share and --split-seed"
    for name in ("vocabulary", "old_classes", "split"):
        if getattr(settings, name) and not os.path.isfile(getattr(settings, name)):
            return f"{option(name)} {getattr(settings, name)} is not a file: check the path"
    for name in _TEXTS:
        source = getattr(settings, name)
        if source not in ("wordnet", *LEXICON_SHA256) and not os.path.exists(source):
            return f"{option(name)} {source} does not exist: check the path"
    if {"/", "\\"} & set(settings.name):
        return "--name is part of a folder's name: give one without a slash"
    if settings.init_from == settings.out:
        return "--init-from is this run's own folder: give another --out or a --name"
    if settings.previous == settings.out and settings.out != default_folder(settings):
        return "--previous is this run's own folder: give another --out"

    method = f"--method {settings.method}"
    if not settings.retriever and (settings.has_text or settings.vocabulary):
        return f"{method} needs a --retriever for its text or --vocabulary"
    if not settings.has_text and settings.alignment != "none":
        return f"{method} has no text for --alignment to align"
    if settings.method == "gcd" and settings.representation == "none":
        return f"{method} needs a loss: give --representation contrastive or ssr2"
    if not settings.rules.uses_labels and settings.recipe != "paper":
        return f"{method} uses no labels: give --recipe paper"
    if not settings.uses_discovery and {settings.whiten, settings.smooth, settings.balance} != {"auto"}:
        return "--whiten, --smooth and --balance need --recipe adaptive, or train_ssr2.py's --start clusters"
    if (settings.script, settings.recipe, settings.start) == ("ssr2", "adaptive", "random"):
        return "--recipe adaptive starts from clusters: leave out --start random, or give --recipe paper"
    return ""


def _idle_flags(settings: Settings) -> list[tuple[bool, str, str]]:
    """Whether a condition holds, the flags that are idle then, and the condition in words."""
    method = f"with --method {settings.method}"
    is_vlc, is_gcd = settings.method == "vlc", settings.method == "gcd"
    no_text_in_loss = is_vlc and settings.cross_loss == "infonce"
    no_new_layers = is_vlc and settings.image_branch == "none" and settings.text_pooling == "mean"
    return [
        (not settings.rules.trains, f"epochs curves {_OF_A_STEP}", f"{method}, which trains nothing"),
        (settings.epochs == 0, _OF_A_STEP, "with --epochs 0"),
        (not settings.has_text, f"{_OF_PROMPTS} {_OF_VLC}", f"{method}, which has no text"),
        (not settings.retriever, "text_encoder tags captions num_words drop_class_names", f"{method} and no --retriever"),
        (is_vlc, "representation eps", method),
        (is_vlc and settings.image_branch != "attention", "residual patches", f"with --image-branch {settings.image_branch}"),
        (no_text_in_loss, "text_swap", "with --cross-loss infonce"),
        (no_new_layers, "lr", "with no new layer to train"),
        (is_gcd and settings.representation == "ssr2", "supervised_weight lr", f"{method} --representation ssr2"),
        (settings.representation != "ssr2", "eps", f"with --representation {settings.representation}"),
        (settings.text == "joined", "alpha", "with --text joined"),
        (settings.num_tags == settings.num_attributes == 1, "alpha", "with one tag and one attribute"),
        (settings.alignment == "none", "nu", "without --alignment"),
        (settings.encoder_lr == 0, "train_blocks cosine_encoder", "with --encoder-lr 0"),
        (settings.script == "ssr2" and settings.num_classes != "auto", "k_rule", "without --num-classes auto"),
        (not settings.dataset, "curves", "on your own photos, which have no ground truth"),
        (settings.dataset in ("", "digits"), "data_root", "without a dataset on disk"),
        (not settings.export, "export_as", "without --export"),
    ]


def default_folder(settings: Settings) -> str:
    data = settings.dataset or Path(settings.unlabelled).name
    if data == "folder":
        data = Path(settings.data_root).name
    if settings.split:
        data = Path(settings.split).stem
    parent = os.path.dirname(settings.previous) if settings.previous else "runs"
    return os.path.abspath(os.path.join(parent, f"{settings.name or settings.method}-{data}-seed{settings.seed}"))


def _absolute_model(name: str) -> str:
    is_local = name not in ENCODERS and os.path.exists(name.rsplit("@", 1)[0])
    return os.path.abspath(name) if is_local else name


def _inherited(previous: Path, script: str) -> dict[str, Any]:
    """The flags that a round on a person's photos takes from the one before it. K is estimated anew."""
    try:
        result = json.loads((previous / "results.json").read_bytes())
        stored, changes = result["settings"], result["changes"]
    except (OSError, ValueError, LookupError):  # the run says what is wrong with it
        return {}
    if stored["dataset"]:
        return {}
    flags = {name: stored[name] for name in ("labelled", "unlabelled", "seed")} | result.get("local", {})
    if RULES[stored["method"]].script == script:
        flags |= changes | {"method": stored["method"], "name": result.get("name", "")}
    return {name: value for name, value in flags.items() if name in flags_of(script) and name not in _NOT_INHERITED}


def _saved_by_browser(name: str) -> str:
    """The report can tell a saved file's name, but not its folder."""
    downloaded = platformdirs.user_downloads_path() / name
    return str(downloaded) if not os.path.exists(name) and downloaded.is_file() else name


def parse(script: str, argv: Sequence[str] | None = None, description: str | None = None) -> Settings:
    parser = _parser(script, description)
    given = vars(parser.parse_args(argv))
    inherited = {}
    if given.get("split"):  # its paths start at --data-root, which without a benchmark is its own folder
        inherited = {"dataset": "folder"}
        if given.get("dataset", "folder") == "folder":
            inherited["data_root"] = os.path.dirname(given["split"]) or "."
    elif given.get("previous") and "dataset" not in given:
        inherited = _inherited(Path(given["previous"]).expanduser(), script)
    if re.fullmatch(r"labels-[0-9a-z]+\.csv", given.get("labelled", "")):
        given["labelled"] = _saved_by_browser(given["labelled"])
        if not os.path.exists(given["labelled"]):
            parser.error(f"{given['labelled']} is not here or among your downloads: press Save in the report, or give its path")
    values = complete(inherited | given, script)

    # Paths become absolute, so that a run means the same from any working directory.
    for name in _PATHS:
        if values[name]:
            values[name] = os.path.abspath(os.path.expanduser(values[name]))
    for name in (*_MODELS, *_TEXTS):
        if name in given and values[name] != "wordnet" and os.path.exists(values[name]):
            values[name] = os.path.abspath(values[name])
    if values["dataset"] in ("", "digits"):
        values["data_root"] = ""
    if not RULES[values["method"]].trains:  # so that one loop's flags suit every method
        values["epochs"] = 0
    values["encoders"] = ",".join(map(_absolute_model, values["encoders"].split(",")))
    values["out"] = values["out"] or default_folder(Settings(**values))

    settings = replace(Settings(**values), given=tuple(given))
    if problem := _problem(settings):
        parser.error(problem)
    for name in given:
        if reasons := [reason for holds, names, reason in _idle_flags(settings) if holds and name in names.split()]:
            warn(f"{option(name)} has no effect {reasons[0]}")
    return settings
