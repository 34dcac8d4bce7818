"""A person's own photos: reading the sorted and the loose ones, and laying a result out as class folders."""

from .exporting import MARKER, check_export, export
from .folders import Skipped, announce, list_photos, load, readable
from .labels import read_labels

__all__ = ["MARKER", "Skipped", "announce", "check_export", "export", "list_photos", "load", "read_labels", "readable"]
