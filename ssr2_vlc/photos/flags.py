"""The command line of a round: the flags that it takes from the round before, and the file that a report has saved."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import platformdirs

from ssr2_vlc.settings import Common

SAVED_BY_REPORT = re.compile(r"labels-[0-9a-z]+\.csv")
_NOT_INHERITED = ("previous", "num_classes", "init_from")


def last_round(folder: str) -> dict[str, Any]:
    """The results.json of --previous, if it is of a person's photos. Otherwise empty: the run says what is wrong with it."""
    try:
        result = json.loads(Path(folder, "results.json").expanduser().read_bytes())
        return {} if result["settings"]["dataset"] else result
    except (OSError, ValueError, LookupError):
        return {}


def _inherited(previous: str, kind: type[Common]) -> dict[str, Any]:
    """K is not among them: it is estimated anew."""
    if not (result := last_round(previous)):
        return {}
    stored = result["settings"]
    flags = {name: stored[name] for name in ("labelled", "unlabelled", "seed")} | result.get("local", {})
    if stored["method"] in kind.methods():
        flags |= result["changes"] | {"method": stored["method"], "name": result.get("name", "")}
    return {name: value for name, value in flags.items() if name in kind.flags() and name not in _NOT_INHERITED}


def completed(given: Mapping[str, Any], kind: type[Common]) -> dict[str, Any]:
    """The given flags, over those of the round before. A report knows its saved file's name, but not the folder."""
    flags = dict(given)
    if flags.get("previous") and not {"dataset", "split"} & flags.keys():
        flags = _inherited(flags["previous"], kind) | flags
    name = given.get("labelled", "")
    if SAVED_BY_REPORT.fullmatch(name) and not os.path.exists(name):
        flags["labelled"] = str(platformdirs.user_downloads_path() / name)
    return flags


def problem(settings: Common) -> str:
    """The first thing that is wrong with a round's flags, or nothing."""
    name = Path(settings.labelled).name
    if SAVED_BY_REPORT.fullmatch(name) and "labelled" in settings.given and not os.path.exists(settings.labelled):
        return f"{name} is not here or among your downloads: press Save in the report, or give its path"
    if settings.previous and not os.path.isfile(os.path.join(settings.previous, "results.json")):
        return f"--previous {settings.previous} is not a finished run: give the folder that holds its results.json"
    if settings.previous == settings.out and settings.out != settings.default_folder():
        return "--previous is this run's own folder: give another --out"
    return ""
