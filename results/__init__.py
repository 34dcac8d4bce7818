"""The end of a run: the only scoring against hidden labels, names for the clusters, and the files that the user gets."""

from .outputs import COLUMNS, Context, finish, further_columns, name_clusters, summary, write_predictions
from .previous import Previous
from .scoring import ACCURACIES, MEASURED, live_scores

__all__ = [
    "ACCURACIES",
    "COLUMNS",
    "MEASURED",
    "Context",
    "Previous",
    "finish",
    "further_columns",
    "live_scores",
    "name_clusters",
    "summary",
    "write_predictions",
]
