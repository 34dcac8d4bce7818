"""A person's own photos: reading the sorted and the loose ones, and laying a result out as class folders."""

from .exporting import MARKER, check_export, export
from .folders import Collection, Skipped, announce, collect, list_photos, load, readable
from .labels import JUNK, read_labels

__all__ = [
    "JUNK",
    "MARKER",
    "Collection",
    "Skipped",
    "announce",
    "check_export",
    "collect",
    "export",
    "list_photos",
    "load",
    "read_labels",
    "readable",
]
