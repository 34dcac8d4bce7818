"""`Run`: a training run's data and folder, with resuming, logging and finishing.

The hidden labels stop here. A method reads `Images`, which have none, and only scoring.py scores against them.
"""

import contextlib
import functools
import importlib.util
import inspect
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from ssr2_vlc import cluster, system, training
from ssr2_vlc.encoders.tower import Tower
from ssr2_vlc.features.cache import CachedImages
from ssr2_vlc.features.pixels import Augment
from ssr2_vlc.features.retrieval import RetrievedText
from ssr2_vlc.features.views import Modal, Views, image_embedding
from ssr2_vlc.inputs import datasets
from ssr2_vlc.run import command, scoring, writing
from ssr2_vlc.run.baseline import frozen_clusters
from ssr2_vlc.run.folder import Folder
from ssr2_vlc.run.identity import MODELS
from ssr2_vlc.run.init_from import FirstStage, usual_classifiers
from ssr2_vlc.run.outcome import Outcome
from ssr2_vlc.run.predictor import OWN_MODEL, Predictor, is_faithful
from ssr2_vlc.run.state import GradientWatch, State, Stateful
from ssr2_vlc.settings import K_RULES, S, option
from ssr2_vlc.system import UserError, say

M = TypeVar("M", bound=nn.Module)
SLOW_CHECKPOINT = 0.25  # seconds


class Run(Generic[S]):
    """What a method works with.

    settings: the command's. A resumed run keeps the defaults that it began with.
    images: the pool, the validation set and the scored set. k: the given K, or None. finished: there is nothing left to do.
    log: takes each step's loss terms.
    """

    def __init__(self, folder: Folder[S], cleanup: contextlib.ExitStack) -> None:
        self.folder = folder
        self.settings = settings = folder.settings
        self.finished = folder.finished
        if self.finished:
            say(f"{folder.path} is finished")
            return

        self._data = folder.source.data
        self.known_classes = self._data.splits.pool.old_classes
        self.k = self._data.k
        self.images = folder.source.begin()
        self.pool = self.images.pool
        self.features = folder.features()
        self.has_curves = settings.curves and bool(settings.dataset)
        self.inherited: dict[str, list[int]] = {}  # the classes that each classifier has from --init-from
        self.untrained: dict[str, Tensor] = {}  # the scored images' clusters before training, by their keys in results.json
        self._first_stage = None
        if settings.init_from:
            self._first_stage = FirstStage(Path(settings.init_from), self.known_classes, self.folder.path)
            self.folder.config["first_stage"] = self._first_stage.described()
            if self._first_stage.labelled is None and settings.dataset:
                system.warn(
                    f"{settings.init_from} has no record of its labelled images: any that are scored here flatter the score"
                )
            self._data.add_earlier_labels(self._first_stage.labelled or ())
        self._announce()

        self._board: Any = None  # TensorBoard's writer
        self._live_scores = contextlib.ExitStack()
        if settings.tensorboard and system.rank() == 0:
            self._start_tensorboard(cleanup)
        self._losses = training.LossLog(self.settings, self._board)
        self.log = self._losses.add
        self._next_checkpoint = 0.0
        self._classes = self.k
        self._batches: training.Batches | None = None
        self._watch: GradientWatch | None = None

    def _announce(self) -> None:
        settings, features = self.settings, self.features
        command.announce(self._data, features)
        is_as_in_the_paper = settings.preset == "paper" and not {"views", "image_encoder"} & set(settings.changes())
        if features.device.type == "cpu" and settings.epochs and is_as_in_the_paper:
            dtype = torch.bfloat16 if features.precision == "bf16" else torch.float32
            training.forecast_on_cpu(settings, len(self.pool.labels), dtype)

    def _start_tensorboard(self, cleanup: contextlib.ExitStack) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._board = cleanup.enter_context(SummaryWriter(str(self.folder.path / "tensorboard"), flush_secs=5))
        cleanup.enter_context(self._live_scores)
        self._live_scores.enter_context(scoring.live_scores(self.folder.path, self._board, self._data.splits.pool))
        say(f"live curves: tensorboard --logdir {self.folder.path.parent}")

    # Before training

    def class_names(self, old_too: bool = False) -> list[str]:
        """For an ablation that takes them out of the text: the one thing that can be read of the new classes."""
        pool = self._data.splits.pool
        return datasets.in_words(self.settings.dataset, [*pool.new_classes, *(pool.old_classes if old_too else ())])

    def views(
        self,
        tower: Tower,
        text: RetrievedText | None = None,
        augment: Augment | None = None,
        pixels: bool = False,
        all_tokens: bool = False,
    ) -> Views:
        """Run the frozen trunk over the images, or find that in the cache.

        augment: makes an augmented view, in place of `data.view`. pixels: the model takes pixels, and calls the trunk itself.
        all_tokens: a step computes all of its last block, and so leaves less of a GPU's memory to the cache.
        """
        if augment and "jitter" in self.settings.given and "jitter" not in inspect.signature(augment).parameters:
            system.warn("--jitter has no effect with an augmentation that has no argument of that name")
        self._views = Views(self.features, self.images, tower, text, augment, pixels, all_tokens)
        return self._views

    def k_by_rule(self, z: Tensor, rules: Sequence[str] = K_RULES) -> dict[str, int]:
        """Each --k-rule's estimate of K, from the pool's unit embeddings (N, d)."""
        estimate = functools.partial(cluster.estimate_k, z, self.pool.labels, len(self.known_classes), seed=self.settings.seed)
        return system.on_first(lambda: {rule: estimate(rule=rule).k for rule in rules})

    def estimate_k(self, z: Tensor) -> int:
        """K from the pool's unit embeddings (N, d), by the run's --k-rule."""
        return self.k_by_rule(z, [self.settings.k_rule])[self.settings.k_rule]

    def number_of_classes(self, estimate: Callable[[Tensor], int] | None = None) -> int:
        """The given K, or the one that the run began with, or else an `estimate` from the frozen image embeddings."""
        self._classes = self._classes or self.folder.read_checkpoint()[1].get("classes")
        self._classes = self._classes or (estimate or self.estimate_k)(self._views.frozen.pool["image"])
        return self._classes

    def initialise(self, model: M) -> M:
        """The model on the run's device, with the layers and the classes of the --init-from run, if there is one."""
        model.to(self.features.device)
        if self._first_stage:
            self._first_stage.load_into(model, self.settings, self.features.weights, self.features.precision)
        if self._first_stage and (classifiers := usual_classifiers(model)):
            z = self._views.images.pool.embed(model, then=image_embedding)
            self.inherited = self._first_stage.load_classes(classifiers, z, self.pool.labels)
        return model

    def adjust(self, values: Mapping[str, Any]) -> None:
        """Change some settings before training. The changes are printed, and recorded in config.json."""
        changed = {name: value for name, value in values.items() if value != getattr(self.settings, name)}
        for name, value in changed.items():
            say(f"changing {option(name)} from {getattr(self.settings, name):g} to {value:.3g}")
        self.folder.config["in_effect"] = changed
        self.settings = replace(self.settings, **changed)

    def resume(self, model: nn.Module, optimizer: torch.optim.Optimizer | None = None, *others: Stateful) -> int:
        """Load the checkpoint if there is one, and return the number of epochs done. Checkpoints then hold all of these.

        others: anything else that has a `state_dict`, such as a scheduler.
        """
        self._state = State(model, optimizer, others, self.features.device)
        if optimizer and self.settings.epochs:
            self._watch = GradientWatch(model, optimizer)
        self.features.forget_pretrained()
        # A model that the run has not loaded may be anywhere.
        self.folder.config["contents"] |= {name: "" for name in MODELS if name in self.settings.flags()}
        self.folder.claim(self.features)
        if self._first_stage:
            system.on_first(self._first_stage.keep)
        done = self.folder.resume(self._state)
        if done:
            say(f"resuming after epoch {done}")
        return done

    # An epoch

    def batches(
        self, epoch: int, labels: Tensor | None = None, queries: CachedImages | None = None, **drawing: Any
    ) -> Iterator[training.Batch]:
        """labels: those that training may see, by default the pool's. drawing: the options of `training.draw_epoch`."""
        self._state.check_scheduler()
        if not self._batches or self._batches.queries is not queries:
            self._batches = training.Batches(self.settings, self._views, queries)
        self._losses.start(epoch, self._batches.steps)
        return self._batches.epoch(epoch, self.pool.labels if labels is None else labels, **drawing)

    def record(self, epochs: int, **figures: float) -> None:
        """Add figures to the log's line for this many epochs. A new line begins with the means of the epoch's loss terms."""
        log = self.folder.log
        if not log or log[-1]["epoch"] != epochs:
            log.append({"epoch": epochs})
            if self._losses.history:
                figures = self._losses.means(self._state.model) | figures
        log[-1] |= figures
        training.draw_curves(self._board, "epoch", figures, epochs)
        say("  ".join(f"{name} {value:.4g}" for name, value in {"epoch": epochs, **figures}.items()))

    def record_curves(self, epochs: int, z: Modal, clusters: Tensor) -> None:
        """If the run `has_curves`: the pool's unit embeddings and clusters after this many epochs."""
        if system.rank() == 0:
            unseen = torch.from_numpy(self._data.are_unseen(self.pool))
            scoring.save_for_curves(self.folder.path, epochs, z, clusters, unseen, self.features.device)

    def checkpoint(self, epochs: int) -> None:
        """After this many epochs. The last of them is recorded, unless the method has done that.

        A large model with short epochs skips some checkpoints, so that writing them takes a twentieth of the time.
        """
        if not self.folder.log or self.folder.log[-1]["epoch"] < epochs:
            self.record(epochs)
        if self._watch:
            self._watch.report()
            self._watch = None
        started = time.monotonic()
        if started >= self._next_checkpoint or epochs == self.settings.epochs:
            self.folder.checkpoint(epochs, self._state, classes=self._classes)
            took = time.monotonic() - started
            self._next_checkpoint = started + 20 * took if took > SLOW_CHECKPOINT else 0

    # The end

    def finish(self, outcome: Outcome) -> None:
        """Store what the run predicts with, score the outcome beside the baseline, and write the run's files."""
        if outcome.predictor:
            self._store_predictor(outcome.predictor, outcome)
        if outcome.frozen.pool:
            baselines = frozen_clusters(outcome.frozen, outcome.vocabulary, self.pool.labels, outcome.k, self.settings.seed)
            outcome = outcome._replace(untrained=baselines | self.untrained)
        self._live_scores.close()
        writing.finish(self.folder, outcome)

    def _store_predictor(self, predictor: Predictor, outcome: Outcome) -> None:
        described = predictor.described(self._state.model, self._views)
        tensors = self._state.saved()[0] | dict(predictor.tensors)
        z = outcome.embeddings.scored
        described["faithful"] = is_faithful(described, tensors, self.features, self._views, outcome.k, z, outcome.answers)
        if not described["faithful"]:
            say(f"predict.py cannot rebuild this model, and will refuse the run: {OWN_MODEL}")
        self.folder.checkpoint(self.settings.epochs, self._state, predictor.tensors, classes=self._classes, predictor=described)


@contextlib.contextmanager
def start(settings: S, validates: bool = False) -> Iterator[Run[S]]:
    """Inside it, a user's errors end the program with one line. At its end, the result is printed.

    validates: the method wants the test split as its validation set.
    """
    with command.open_folder(settings, validates) as folder, contextlib.ExitStack() as cleanup:
        if settings.tensorboard and not importlib.util.find_spec("tensorboard"):
            raise UserError("--tensorboard needs a package: pip install tensorboard")
        run = Run(folder, cleanup)
        torch.manual_seed(settings.seed)
        yield run
