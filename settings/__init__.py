"""The training scripts' settings: the flags, the table of defaults, and the reading of a command line."""

from .flags import AS_RELEASED, CACHE_DIR, LOCAL, Settings, defaults, flag, option, restore
from .methods import METHODS
from .parsing import parse

__all__ = ["AS_RELEASED", "CACHE_DIR", "LOCAL", "METHODS", "Settings", "defaults", "flag", "option", "parse", "restore"]
