"""What the training loops share: the job and its outcome, batches and SGD, and the choice of the best epoch."""

from text import Vocabulary

from .earlier import EarlierRun
from .job import WATCHED, Job, Outcome, neighbours
from .sgd import Batch, LossLog, descend, draw_batches, make_optimizer, own_rows, set_rates, train_epoch, with_tokens

__all__ = [
    "WATCHED",
    "Batch",
    "EarlierRun",
    "Job",
    "LossLog",
    "Outcome",
    "Vocabulary",
    "descend",
    "draw_batches",
    "make_optimizer",
    "neighbours",
    "own_rows",
    "set_rates",
    "train_epoch",
    "with_tokens",
]
