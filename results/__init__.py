"""The end of a run: the only scoring against hidden labels, names for the clusters, and the files that the user gets."""

from .outputs import COLUMNS, finish, name_clusters, summary, write_predictions
from .scoring import ACCURACIES, MEASURED, live_scores

__all__ = ["ACCURACIES", "COLUMNS", "MEASURED", "finish", "live_scores", "name_clusters", "summary", "write_predictions"]
