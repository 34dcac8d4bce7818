"""From a command line to a method's checked settings."""

import argparse
import json
import math
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import platformdirs

from ssr2_vlc.eval import print_in_utf8
from ssr2_vlc.settings import Common, option
from ssr2_vlc.source import BASELINES, ROOT
from ssr2_vlc.system import warn

S = TypeVar("S", bound=Common)

SAVED_BY_REPORT = re.compile(r"labels-[0-9a-z]+\.csv")
_NOT_INHERITED = ("previous", "num_classes", "init_from")


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, **options)
        print_in_utf8()

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see --help)\n")


def _flags_of_all_methods() -> dict[str, bool]:
    """Whether each is a switch. They are read off the files, since the library imports no method."""
    found = {}
    for file in [Path(__file__).with_name("settings.py"), *ROOT.glob("train_*.py"), *BASELINES.glob("*.py")]:
        for name, kind in re.findall(r"^ +(\w+): (\w+) = flag\(", file.read_text(encoding="utf-8"), re.MULTILINE):
            found[name] = kind == "bool"
    return found


def _parser(kind: type[Common], description: str | None) -> Parser:
    parser = Parser(description=description, argument_default=argparse.SUPPRESS)
    shown = kind.of({"dataset": "folder"})
    for name, flag in kind.flags().items():
        text = flag.help
        if getattr(shown, name) != "" and name != "dataset":
            text += f" [{getattr(shown, name)}]"
        reading: dict[str, Any] = {"type": flag.type, "metavar": "X" if flag.type is str else "N"}
        if flag.choices:
            reading = {"choices": flag.choices}
        if flag.type is bool:
            reading = {"action": argparse.BooleanOptionalAction}
        parser.add_argument(option(name), help=text.replace("%", "%%"), **reading)

    # So that one loop's flags suit every method, another's flag gets a warning, while a misspelt one is still an error.
    own = kind.flags()
    for name, is_switch in _flags_of_all_methods().items():
        if name not in own:
            parser.add_argument(
                option(name), help=argparse.SUPPRESS, action=argparse.BooleanOptionalAction if is_switch else "store"
            )
    return parser


def last_round(folder: str) -> dict[str, Any]:
    """The results.json of --previous, if it is of a person's photos. Otherwise empty: the run says what is wrong with it."""
    try:
        result = json.loads(Path(folder, "results.json").expanduser().read_bytes())
        return {} if result["settings"]["dataset"] else result
    except (OSError, ValueError, LookupError):
        return {}


def _inherited(previous: str, kind: type[Common]) -> dict[str, Any]:
    """The flags that a round on a person's photos takes from the one before it. K is estimated anew."""
    if not (result := last_round(previous)):
        return {}
    stored = result["settings"]
    flags = {name: stored[name] for name in ("labelled", "unlabelled", "seed")} | result.get("local", {})
    if stored["method"] in kind.methods():
        flags |= result["changes"] | {"method": stored["method"], "name": result.get("name", "")}
    return {name: value for name, value in flags.items() if name in kind.flags() and name not in _NOT_INHERITED}


def _saved_by_browser(name: str) -> str:
    """The report can tell a saved file's name, but not its folder."""
    downloaded = platformdirs.user_downloads_path() / name
    return str(downloaded) if not os.path.exists(name) and downloaded.is_file() else name


def _out_of_range(settings: Common) -> str:
    if settings.method not in settings.methods():
        return f"--method {settings.method} is not in {settings.file.name}: give {' or '.join(settings.methods())}"
    for name, flag in settings.flags().items():
        value = getattr(settings, name)
        if flag.type in (int, float) and not (flag.least <= value <= flag.most and math.isfinite(value)):
            return f"{option(name)} must be at least {flag.least}" + (f" and at most {flag.most}" if flag.most < math.inf else "")
    return ""


def parse(kind: type[S], argv: Sequence[str] | None = None, description: str | None = None) -> S:
    parser = _parser(kind, description)
    named = vars(parser.parse_args(argv))
    given = {name: value for name, value in named.items() if name in kind.flags()}
    inherited = {}
    if given.get("split"):  # its paths start at --data-root, which without a benchmark is its own folder
        inherited = {"dataset": "folder"}
        if given.get("dataset", "folder") == "folder":
            inherited["data_root"] = os.path.dirname(given["split"]) or "."
    elif given.get("previous") and "dataset" not in given:
        inherited = _inherited(given["previous"], kind)
    if SAVED_BY_REPORT.fullmatch(given.get("labelled", "")):
        given["labelled"] = _saved_by_browser(given["labelled"])
        if not os.path.exists(given["labelled"]):
            parser.error(f"{given['labelled']} is not here or among your downloads: press Save in the report, or give its path")

    settings = kind.of(inherited | given | {"given": tuple(given)})
    settings = replace(settings, **settings.resolved())
    settings = replace(settings, out=settings.out or settings.default_folder())
    if problem := _out_of_range(settings) or settings.problem():
        parser.error(problem)

    for name in named:
        reasons = [reason for holds, names, reason in settings.idle() if holds and name in names.split()]
        if name not in given:
            reasons = [f"with --method {settings.method}"]
        if reasons:
            warn(f"{option(name)} has no effect {reasons[0]}")
    return settings
