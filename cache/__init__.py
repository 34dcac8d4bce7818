"""The cache of frozen encoders' outputs, keyed by image content, weights and view."""

from console import WORKERS, R, T, in_threads, progress, say  # released here

from .store import FORMAT, RESERVE, Store, digest
from .views import AHEAD, Views, draw_views

__all__ = [
    "AHEAD",
    "FORMAT",
    "RESERVE",
    "WORKERS",
    "R",
    "Store",
    "T",
    "Views",
    "digest",
    "draw_views",
    "in_threads",
    "progress",
    "say",
]
