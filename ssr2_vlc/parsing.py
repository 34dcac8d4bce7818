"""From a command line to a method's checked settings, and to the source of its images: a benchmark, or a person's photos."""

import argparse
import contextlib
import importlib
import math
import os
import pkgutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from ssr2_vlc import baselines
from ssr2_vlc.eval import print_in_utf8
from ssr2_vlc.photos import flags as photo_flags
from ssr2_vlc.photos.rounds import Round
from ssr2_vlc.settings import PHOTO_FLAGS, Common, Flag, S, option
from ssr2_vlc.system import warn

SCRIPTS = ("ssr2_vlc.train_ssr2", "ssr2_vlc.train_vlc")


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, **options)
        print_in_utf8()

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see --help)\n")


def baseline_modules() -> dict[str, str]:
    """The module of each baseline, by its --method."""
    files = {module.name: module.name for module in pkgutil.iter_modules(baselines.__path__) if not module.name.startswith("_")}
    for shared in baselines.VARIANTS.values():
        files.pop(shared, None)
    return {method: f"{baselines.__name__}.{file}" for method, file in (files | baselines.VARIANTS).items()}


def _flags_of_all_methods() -> dict[str, Flag]:
    flags = Common.flags()
    for module in {*SCRIPTS, *baseline_modules().values()}:
        with contextlib.suppress(Exception, SystemExit):  # someone's unfinished file must not stop another method
            flags = importlib.import_module(module).Settings.flags() | flags
    return flags


def _parser(kind: type[Common], description: str | None, argv: Sequence[str]) -> Parser:
    parser = Parser(description=description, argument_default=argparse.SUPPRESS)
    common = Common.flags()
    of_method, of_photos = parser.add_argument_group("this method"), parser.add_argument_group("your own photos")
    shown, own = kind.of({"dataset": "folder"}), kind.flags()
    for name, flag in own.items():
        text = flag.help
        if getattr(shown, name) != "" and name != "dataset":
            text += f" [{getattr(shown, name)}]"
        reading: dict[str, Any] = {"type": flag.type, "metavar": "X" if flag.type is str else "N"}
        if flag.choices:
            reading = {"choices": flag.choices}
        if flag.type is bool:
            reading = {"action": argparse.BooleanOptionalAction}
        group: Any = parser if name in common else of_method
        if name in PHOTO_FLAGS:
            group = of_photos
        group.add_argument(option(name), help=text.replace("%", "%%"), **reading)

    # So that one loop's flags suit every method, another's flag gets a warning, while a misspelt one is still an error.
    known = {"--help", *map(option, own), *(option(f"no_{name}") for name in own)}
    if any(word.startswith("--") and word.partition("=")[0] not in known for word in argv):
        for name, flag in _flags_of_all_methods().items():
            if name not in own:
                action: Any = argparse.BooleanOptionalAction if flag.type is bool else "store"
                parser.add_argument(option(name), help=argparse.SUPPRESS, action=action)
    return parser


def _implied_by_split(given: Mapping[str, Any]) -> dict[str, Any]:
    """A split file's paths start at --data-root, which without a benchmark is the file's own folder."""
    if not given.get("split") or given.get("dataset", "folder") != "folder":
        return {}
    return {"dataset": "folder", "data_root": os.path.dirname(given["split"]) or "."}


def _out_of_range(settings: Common) -> str:
    if settings.method not in settings.methods():
        return f"--method {settings.method} is not in {settings.file.name}: give {' or '.join(settings.methods())}"
    for name, flag in settings.flags().items():
        value = getattr(settings, name)
        if flag.type in (int, float) and not (flag.least <= value <= flag.most and math.isfinite(value)):
            return f"{option(name)} must be at least {flag.least}" + (f" and at most {flag.most}" if flag.most < math.inf else "")
    return ""


def parse(kind: type[S], argv: Sequence[str] | None = None, description: str | None = None) -> S:
    argv = sys.argv[1:] if argv is None else argv
    parser = _parser(kind, description, argv)
    named = vars(parser.parse_args(argv))
    given = {name: value for name, value in named.items() if name in kind.flags()}
    ignored = tuple((name, value) for name, value in named.items() if name not in given)

    settings = kind.of(
        _implied_by_split(given) | photo_flags.completed(given, kind) | {"given": tuple(given), "ignored": ignored}
    )
    settings = replace(settings, **settings.resolved())
    settings = replace(settings, out=settings.out or settings.default_folder())
    if settings.unlabelled or settings.previous or settings.export:
        settings = replace(settings, image_source=Round)
    if problem := _out_of_range(settings) or photo_flags.problem(settings) or settings.problem():
        parser.error(problem)

    for name in named:
        reasons = [reason for holds, names, reason in settings.idle() if holds and name in names.split()]
        if name not in given:
            reasons = [f"with --method {settings.method}"]
        if reasons:
            warn(f"{option(name)} has no effect {reasons[0]}")
    return settings
