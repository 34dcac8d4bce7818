"""A run's life: its data and folder, resuming, recording, and finishing.

The hidden labels stop here. A script reads `Images`, which have none, and only `outputs` scores against them.
"""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ssr2_vlc import adaptive, cluster, datasets, runs, system, tables, training, upgrade
from ssr2_vlc.config import Settings, default_folder, option, restore
from ssr2_vlc.data import DataError, Split
from ssr2_vlc.datasets import Sets
from ssr2_vlc.features import Features
from ssr2_vlc.features.cache import digest
from ssr2_vlc.images import Images, content_hash
from ssr2_vlc.models import Classifier
from ssr2_vlc.outputs import Outcome
from ssr2_vlc.system import UserError, say

if TYPE_CHECKING:
    from ssr2_vlc.photos import Collection


def _load(settings: Settings) -> tuple[Sets[Split], Collection | None]:
    from ssr2_vlc import photos
    from ssr2_vlc.outputs.previous import contents

    collection = None
    if not settings.dataset:
        folders = Path(settings.labelled), Path(settings.unlabelled), Path(settings.cache_dir)
        earlier = contents(Path(settings.previous)) if settings.previous else None
        collection = system.on_first(lambda: photos.collect(*folders, settings.export, settings.script == "discover", earlier))
    split = collection.split if collection else datasets.load(settings)
    if split.labels.max() < 0:
        raise DataError("the split labels no image: give more --known-classes, or a larger --labelled-share")
    if split.labels.min() >= 0:
        raise DataError("the split leaves no image unlabelled: give fewer --known-classes, or a smaller --labelled-share")
    return datasets.three_sets(settings, split), collection


def _given_k(settings: Settings, pool: Split) -> int | None:
    if settings.num_classes == "auto":
        return None
    n_old = len(pool.old_classes)
    k = int(settings.num_classes) if settings.num_classes else n_old + len(pool.new_classes)
    if not n_old <= k <= len(pool.labels):
        raise DataError(
            f"--num-classes {k} must be from the {n_old} labelled classes to the {len(pool.labels)} images; or give auto"
        )
    return k


def _images(split: Split, collection: Collection | None) -> Images:
    labels = torch.from_numpy(split.labels)
    if collection:
        return Images(split.sources, [collection.hashes[path] for path in split.paths], labels)
    hashes = system.in_shares(lambda some: system.in_threads(content_hash, some, "reading images"), split.sources)
    return Images(split.sources, hashes, labels)


def _data_hash(settings: Settings, pool: Split, images: Sets[Images], collection: Collection | None) -> str:
    text_files = ["" if settings.rules.renames else settings.vocabulary, settings.tags, settings.attributes, settings.captions]
    texts = [content_hash(name) for name in [*text_files, settings.split] if Path(name).is_absolute()]
    distinct = list({id(part): part for part in images}.values())
    if collection:
        pool, distinct = collection.listed, [_images(collection.listed, collection)]
    return digest([(part.hashes, part.labels.tolist()) for part in distinct], texts, pool.paths, pool.old_classes)


def _free_folder(settings: Settings, data_hash: str) -> Settings:
    """Without --out, each round on a collection gets its own folder: the default one, then the same with -2, -3…"""
    if settings.out != default_folder(settings) or not (settings.previous or settings.script == "discover"):
        return settings
    for number in itertools.count(1):
        candidate = replace(settings, out=settings.out + f"-{number}" * (number > 1))
        file = Path(candidate.out) / "config.json"
        if not file.exists():
            break
        stored = runs.read_json(file)
        if (
            stored["data"] == data_hash
            and restore(stored["settings"]).identity() == upgrade.as_begun(candidate, stored).identity()
        ):
            break
    return candidate


class Run:
    """What a script works with.

    images: the pool, the validation set and the scored set. k: the given K, or None. finished: there is nothing left to do.
    """

    def __init__(self, settings: Settings, cleanup: contextlib.ExitStack) -> None:
        from ssr2_vlc.earlier import EarlierRun
        from ssr2_vlc.outputs.previous import Previous
        from ssr2_vlc.photos.exporting import check_export

        self._splits, self._collection = _load(settings)
        pool, _, scored = self._splits
        self.known_classes = pool.old_classes
        self.k = _given_k(settings, pool)
        if settings.export:
            system.on_first(lambda: check_export(Path(settings.export), scored, [Path(settings.out), Path(settings.cache_dir)]))
        self.images = self._splits.map(lambda split: _images(split, self._collection))
        self.pool = self.images.pool

        data_hash = _data_hash(settings, pool, self.images, self._collection)
        self.folder = runs.Folder(system.on_first(lambda: _free_folder(settings, data_hash)))
        cleanup.callback(self.folder.lock.release)
        self.folder.open(data_hash)
        self.settings = self.folder.settings
        self.features = Features(self.settings)
        self.features.precision = self.folder.stored.get("precision", self.features.precision)  # auto may choose another here
        self.board: Any = None  # TensorBoard's writer
        self.has_curves = settings.curves and bool(settings.dataset)

        self.dropped_names = []  # the one thing that is read of the new classes, and only on request
        if settings.drop_class_names:
            dropped = [*pool.new_classes, *(pool.old_classes if settings.rules.drops_old_names else ())]
            self.dropped_names = datasets.in_words(settings.dataset, dropped)
        self.finished = self.folder.finished and not self._is_renamed()
        if self.finished:
            say(f"{self.folder.path} is finished")
            return
        self.previous = Previous(Path(settings.previous), scored, self.images.scored.hashes) if settings.previous else None
        if self._collection:
            labels, junk = self.pool.labels, torch.tensor(self._collection.are_junk())
            if self.previous:
                labels = self.previous.with_anchors(labels, junk)
            self.pool = self.pool._replace(labels=labels, junk=junk, originals=self._collection.originals())
            self.images = Sets(self.pool, self.pool, self.pool)
        self._earlier = EarlierRun(Path(settings.init_from), pool.old_classes) if settings.init_from else None
        self._announce()
        if settings.tensorboard and system.rank() == 0:
            self._start_tensorboard(cleanup)

    def _is_renamed(self) -> bool:
        """Whether the finished run is given another --vocabulary, for which its files are written again."""
        vocabulary, predictions = self.settings.vocabulary, self.folder.path / "predictions.csv"
        if not (self.settings.rules.renames and vocabulary):
            return False
        result = runs.read_json(self.folder.path / "results.json")
        if result["vocabulary"] == content_hash(vocabulary):
            return False
        if predictions.exists() and content_hash(str(predictions)) != result["predictions"]:
            raise UserError(f"{predictions} has been edited, and --vocabulary would overwrite it: move it elsewhere first")
        return True

    def _announce(self) -> None:
        settings, features, labels = self.settings, self.features, self.pool.labels
        on_cpu = features.device.type == "cpu"
        why = f" ({system.why_no_gpu()})" if on_cpu and settings.device == "auto" else ""
        counts = f"{(labels >= 0).sum():,} labelled and {(labels < 0).sum():,} unlabelled images"
        say(f"{counts}, on {features.device} in {features.precision}{why}")
        if without := [name for label, name in enumerate(self.known_classes) if label not in labels]:
            count = f"{len(without)} old classes have no labelled image, such as {without[0]}"
            system.warn(f"{count}: they are scored as Old, but are discovered like new ones, and their names are arbitrary")
        if on_cpu and settings.preset == "paper" and settings.epochs and not {"views", "image_encoder"} & set(settings.changes()):
            training.forecast_on_cpu(settings, len(labels), torch.bfloat16 if features.precision == "bf16" else torch.float32)

    def _start_tensorboard(self, cleanup: contextlib.ExitStack) -> None:
        from torch.utils.tensorboard import SummaryWriter

        from ssr2_vlc.outputs.scoring import live_scores

        self.board = cleanup.enter_context(SummaryWriter(str(self.folder.path / "tensorboard"), flush_secs=5))
        self._live_scores = cleanup.enter_context(contextlib.ExitStack())
        self._live_scores.enter_context(live_scores(self.folder.path, self.board, self._splits.pool))
        say(f"live curves: tensorboard --logdir {self.folder.path.parent}")

    def number_of_classes(self, z: Tensor) -> int:
        """The given K, or that of the classifiers in the checkpoint, or else the estimate from the pool's unit embeddings."""
        settings, labels, n_old = self.settings, self.pool.labels, len(self.known_classes)
        if self.k:
            return self.k
        if stored := self.folder.read_checkpoint():
            return len(stored[0]["model.classifiers.image.gain"])
        if settings.recipe == "adaptive" and settings.k_rule != "accuracy":
            return adaptive.discover(settings, z, self.pool, None, n_old).n_classes.k
        return system.on_first(lambda: cluster.estimate_k(z, labels, n_old, seed=settings.seed, rule=settings.k_rule).k)

    def initialise(self, model: nn.Module) -> None:
        """Give the model the layers of the --init-from run, if there is one."""
        if self._earlier:
            self._earlier.load_into(model, self.settings, self.features.weights, self.features.precision)

    def inherit_classes(self, classifiers: Mapping[str, Classifier], embed: Callable[[], Tensor]) -> dict[str, list[int]]:
        """Give the classifiers that run's classes, and say which each modality got. `embed` gives the pool's z (N, d)."""
        if not self._earlier:
            return {}
        return self._earlier.load_classes(classifiers, embed(), self.pool.labels)

    def adjust(self, values: Mapping[str, Any]) -> Settings:
        """The settings with a recipe's changes, which are told, and recorded in config.json."""
        changed = {name: value for name, value in values.items() if value != getattr(self.settings, name)}
        for name, value in changed.items():
            say(f"the recipe changes {option(name)} from {getattr(self.settings, name):g} to {value:.3g}")
        self.folder.config["in_effect"] = changed
        return replace(self.settings, **changed)

    def resume(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> int:
        """Load the checkpoint if there is one, and return the number of epochs done."""
        self.folder.claim(self.features.weights, self.features.precision)
        done = self.folder.resume(model, optimizer)
        if done:
            say(f"going on after epoch {done}")
        return done

    def record(self, epoch: int, **values: float) -> None:
        """A line of the log."""
        self.folder.log.append({"epoch": epoch, **values})
        training.draw_curves(self.board, "epoch", values, epoch)
        say("  ".join(f"{name} {value:.4g}" for name, value in self.folder.log[-1].items()))

    def record_curves(self, epoch: int, z: dict[str, Tensor], clusters: Tensor) -> None:
        """For --curves: the pool's unit embeddings and clusters after this many epochs."""
        from ssr2_vlc.outputs.scoring import save_for_curves

        if system.rank() == 0:
            save_for_curves(self.folder.path, epoch, z, clusters, self.pool.labels, self.features.device)

    def draft(self, outcome: Outcome) -> None:
        """Write predictions.csv before the new classes have names."""
        from ssr2_vlc.outputs import writing

        if not self.folder.finished:
            writing.draft(self.folder, self._splits.scored, self.images.scored.hashes, outcome, self._collection, self.previous)

    def finish(self, outcome: Outcome) -> None:
        """Score the outcome, and write the run's files."""
        from ssr2_vlc.outputs import writing

        if self.board:
            self._live_scores.close()
        hashes = self.images.scored.hashes
        system.on_first(lambda: writing.finish(self.folder, self._splits, hashes, outcome, self._collection, self.previous))

    def _conclude(self) -> None:
        from ssr2_vlc.outputs import writing
        from ssr2_vlc.photos.exporting import export

        settings, path = self.settings, self.folder.path
        result = runs.read_json(path / "results.json")
        print(writing.summary(path, result))
        if settings.export:
            junk, copy = self._collection.junk if self._collection else [], settings.export_as == "copy"
            export(Path(settings.export), self._splits.scored, path / "predictions.csv", result["names"], copy, junk)
        if self.folder.finished:
            self.folder.check_finished()


@contextlib.contextmanager
def start(settings: Settings) -> Iterator[Run]:
    """Inside it, a user's errors end the program with one line. At its end, the result is printed and exported."""
    system.reuse_freed_memory()
    with system.one_line_errors(), contextlib.ExitStack() as cleanup:
        if settings.tensorboard and not importlib.util.find_spec("tensorboard"):
            raise UserError("--tensorboard needs a package: pip install tensorboard")
        if settings.vocabulary:
            tables.read_list(Path(settings.vocabulary))  # a fault in it is told before the work
        system.join_processes(system.choose_device(settings.device))
        run = Run(settings, cleanup)
        torch.manual_seed(settings.seed)
        yield run
        if system.rank() == 0:
            run._conclude()
    system.leave_processes()
