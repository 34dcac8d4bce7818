"""A copy of an earlier release's method that imports something which is gone stops with the upgrade step."""

from collections.abc import Callable
from typing import Any

REMOVED = {"ssr2_vlc.run.handover", "ssr2_vlc.run.selection", "ssr2_vlc.run.endings.Voting"}


def _check(name: str) -> None:
    if name in REMOVED:
        raise SystemExit(
            f"error: this file was copied from release 0.3.0, and {name} is gone: copy today's file of that method, "
            "and carry your edits over to it, as CHANGELOG.md says under 0.4.0"
        )


class Finder:
    """For `sys.meta_path`, whose last finder is asked for the modules that do not exist."""

    @staticmethod
    def find_spec(name: str, *_: Any) -> None:
        _check(name)


def names_of(module: str) -> Callable[[str], Any]:
    """A `__getattr__` for that module."""

    def missing(name: str) -> Any:
        _check(f"{module}.{name}")
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return missing
