"""The training scripts' settings: the flags, the table of defaults, and the reading of a command line."""

from .flags import AS_RELEASED, CACHE_DIR, FORMER_DEFAULTS, LOCAL, Settings, defaults, flag, option, restore
from .methods import METHODS
from .parsing import default_folder, parse
from .presets import ENCODERS

__all__ = [
    "AS_RELEASED",
    "CACHE_DIR",
    "ENCODERS",
    "FORMER_DEFAULTS",
    "LOCAL",
    "METHODS",
    "Settings",
    "default_folder",
    "defaults",
    "flag",
    "option",
    "parse",
    "restore",
]
