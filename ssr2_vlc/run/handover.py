"""--method: a script hands its command over to a file of baselines/."""

import importlib
import re
from collections.abc import Sequence

from ssr2_vlc.parsing import Parser, last_round
from ssr2_vlc.settings import Common
from ssr2_vlc.source import BASELINES


def baselines() -> dict[str, str]:
    """Each baseline's module. A file runs its `variants`, or else the method of its own name."""
    modules = {}
    for file in sorted(BASELINES.glob("[!_]*.py")):
        variants = re.search(r"^ +variants = (.*)", file.read_text(encoding="utf-8"), re.MULTILINE)
        for method in re.findall(r"\w+", variants[1]) if variants else [file.stem]:
            modules[method] = f"ssr2_vlc.baselines.{file.stem}"
    return modules


def to_baseline(own: type[Common], argv: Sequence[str] | None) -> bool:
    """If --method, or else the --previous round, names a baseline, run that and return True."""
    modules = baselines()
    parser = Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--method", choices=[*own.methods(), *modules])
    parser.add_argument("--previous")
    parser.add_argument("--dataset", "--split")
    asked = parser.parse_known_args(argv)[0]

    method = asked.method
    if not method and asked.previous and not asked.dataset:
        method = last_round(asked.previous).get("settings", {}).get("method")
    if method in own.methods() or method not in modules:
        return False
    importlib.import_module(modules[method]).main(argv)
    return True
