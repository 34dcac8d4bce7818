"""Discovery without training, on any embeddings. It loads no encoder; `discover.py` is its command."""

from .estimator import Discovery
from .fitting import Answers, Fit, Model, Switches, fit

__all__ = ["Answers", "Discovery", "Fit", "Model", "Switches", "fit"]
