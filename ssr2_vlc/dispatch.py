"""--method: a script passes its command on to a file of baselines/."""

import importlib
from collections.abc import Sequence

from ssr2_vlc.parsing import Parser, baseline_modules
from ssr2_vlc.photos.flags import last_round
from ssr2_vlc.settings import Common


def to_baseline(own: type[Common], argv: Sequence[str] | None) -> bool:
    """If --method, or else the --previous round, names a baseline, run that and return True."""
    modules = baseline_modules()
    parser = Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--method", choices=list(dict.fromkeys([*own.methods(), *modules])))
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
