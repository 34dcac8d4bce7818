"""A run's folder: its stored formats, the rules for going on in it, the code that made it, and its live curves."""

from .board import Board
from .folder import Run, as_stored
from .source import commit
from .storage import (
    CHECKPOINT,
    FORMAT,
    RETRAIN,
    RunError,
    cluster_names,
    cluster_numbers,
    load,
    prefixed,
    read_json,
    save,
    section,
)

__all__ = [
    "CHECKPOINT",
    "FORMAT",
    "RETRAIN",
    "Board",
    "Run",
    "RunError",
    "as_stored",
    "cluster_names",
    "cluster_numbers",
    "commit",
    "load",
    "prefixed",
    "read_json",
    "save",
    "section",
]
