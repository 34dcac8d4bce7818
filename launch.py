"""What happens around a training loop: flags, data, the run's folder, and errors told in one line.

The hidden labels stop here. A method gets a `Job` without them, and only `results` reads them.
"""

import contextlib
import inspect
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import data
import hardware
import parallel
import photos
import results
from backend import Backend, Images
from cache import digest
from console import in_threads, say
from data import DataError, MissingData, Split
from encoders import WeightsError
from hardware import DeviceError
from rta import LexiconError, read_lexicon
from run import Board, Run, RunError, as_stored, read_json
from settings import Settings, default_folder, parse, restore
from training import EarlierRun, Job, Outcome


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except (DataError, DeviceError, LexiconError, RunError, WeightsError) as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        what = f"{error.filename}: {error.strerror}" if error.filename else error
        sys.exit(f"error: {what}; check the path and the free space, then give the same command again")
    except KeyboardInterrupt:
        print("stopped: give the same command to go on", file=sys.stderr)
        sys.exit(130)


def load_dataset(s: Settings, train: bool = True) -> Split:
    root = Path(s.data_root)
    old_classes = read_lexicon(Path(s.old_classes)) if s.old_classes else ()

    def load() -> Split:
        return data.load_split(s.dataset, root, s.known_classes or None, train, old_classes, s.labelled_share, s.split_seed)

    def is_whole() -> bool:
        with contextlib.suppress(MissingData):
            return all(os.path.exists(source) for source in load().sources if isinstance(source, str))
        return False

    if train and data.DATASETS[s.dataset].download and not parallel.on_first(is_whole):
        parallel.on_first(lambda: data.download(s.dataset, root))
    return load()


def three_sets(s: Settings, split: Split) -> tuple[Split, Split, Split]:
    """The pool that is trained on, the set that is validated on, and the set that is scored."""
    if s.inductive:
        fifth, rest = np.split(np.random.RandomState(0).permutation(len(split.labels)), [len(split.labels) // 5])
        lost = [label for label in range(len(split.old_classes)) if label not in split.labels[rest]]
        moved = (split.labels[fifth, None] == np.array(lost)).any(1)  # a class's last labelled images stay in training
        test = load_dataset(s, train=False)
        unseen = replace(test, labels=np.full_like(test.labels, -1))
        return split.subset(np.sort(np.concatenate([rest, fifth[moved]]))), split.subset(np.sort(fifth[~moved])), unseen
    if s.rules.validates and s.dataset:
        with contextlib.suppress(MissingData):
            test = load_dataset(s, train=False)
            if (test.labels >= 0).any() and all(not isinstance(x, str) or Path(x).exists() for x in test.sources[:1]):
                return split, test, split
        say("no test split: validating on the training pool")
    return split, split, split


def given_k(s: Settings, pool: Split) -> int | None:
    if s.num_classes == "auto":
        return None
    n_old = len(pool.old_classes)
    k = int(s.num_classes) if s.num_classes else n_old + len(pool.new_classes)
    if not n_old <= k <= len(pool.labels):
        raise DataError(
            f"--num-classes {k} must be from the {n_old} labelled classes to the {len(pool.labels)} images; or give auto"
        )
    return k


def _hashed(split: Split, collection: photos.Collection | None) -> Images:
    if collection:
        hashes = [collection.hashes[path] for path in split.paths]
    else:
        hashes = parallel.in_shares(lambda some: in_threads(data.content_hash, some, "reading images"), split.sources)
    return Images(split.sources, hashes, torch.from_numpy(split.labels))


def _data_hash(settings: Settings, pool: Split, distinct_sets: Sequence[Images]) -> str:
    text_files = ["" if settings.rules.renames else settings.vocabulary, settings.tags, settings.attributes, settings.captions]
    texts = [data.content_hash(name) for name in text_files if Path(name).is_absolute()]
    contents = [(images.hashes, images.labels.tolist()) for images in distinct_sets]
    return digest(contents, texts, pool.paths, pool.old_classes)


def _free_folder(settings: Settings, data_hash: str) -> Settings:
    """Without --out, each round on a collection gets its own folder: the default one, then the same with -2, -3…"""
    if settings.out != default_folder(settings) or not (settings.previous or settings.script == "discover"):
        return settings
    for number in itertools.count(1):
        candidate = replace(settings, out=settings.out + f"-{number}" * (number > 1))
        file = Path(candidate.out) / "config.json"
        if not file.exists():
            break
        stored = read_json(file)
        if stored["data"] == data_hash and restore(stored["settings"]).identity() == settings.identity():
            break
    return candidate


def _is_renamed(run: Run) -> bool:
    """Whether a finished run is given another --vocabulary, for which its files are written again."""
    vocabulary = run.settings.vocabulary
    if not (run.finished and run.settings.rules.renames and vocabulary):
        return False
    result, predictions = read_json(run.folder / "results.json"), run.folder / "predictions.csv"
    if result["vocabulary"] == data.content_hash(vocabulary):
        return False
    if predictions.exists() and data.content_hash(str(predictions)) != result["predictions"]:
        raise RunError(f"{predictions} has been edited, and --vocabulary would overwrite it: move it elsewhere first")
    return True


def _dropped_names(settings: Settings, pool: Split) -> list[str]:
    if not settings.drop_class_names:
        return []
    return [*pool.new_classes, *(pool.old_classes if settings.rules.drops_old_names else ())]


def _load(settings: Settings, backend: Backend) -> tuple[tuple[Split, Split, Split], photos.Collection | None]:
    collection = None
    if not settings.dataset:
        folders, all_loose = (Path(settings.labelled), Path(settings.unlabelled)), settings.script == "discover"
        collection = parallel.on_first(lambda: photos.collect(*folders, backend.cache_dir, settings.export, all_loose))
    split = collection.split if collection else load_dataset(settings)
    if split.labels.max() < 0:
        raise DataError("the split labels no image: give more --known-classes, or a larger --labelled-share")
    if split.labels.min() >= 0:
        raise DataError("the split leaves no image unlabelled: give fewer --known-classes, or a smaller --labelled-share")
    return three_sets(settings, split), collection


def _train(job: Job, train: Callable[[Job], Outcome], pool: Split) -> Outcome:
    where = f"on {job.backend.device} in {job.backend.precision}"
    if job.settings.device == "auto" and job.backend.device.type == "cpu":
        where += f" ({hardware.why_no_gpu()})"
    say(f"{(pool.labels >= 0).sum():,} labelled and {(pool.labels < 0).sum():,} unlabelled images, {where}")
    torch.manual_seed(job.settings.seed)
    if not job.settings.tensorboard or parallel.rank() > 0:
        return train(job)
    job.run.board = Board(job.run.folder / "tensorboard")
    say(f"live curves: tensorboard --logdir {job.run.folder.parent}")
    with contextlib.closing(job.run.board), results.live_scores(job.run, pool):
        return train(job)


def _run(settings: Settings, train: Callable[[Job], Outcome], stack: contextlib.ExitStack) -> None:
    if settings.tensorboard:
        Board.check_installed()
    backend = Backend(settings)
    if settings.vocabulary:
        read_lexicon(Path(settings.vocabulary))  # a fault in it is told before the work
    sets, collection = _load(settings, backend)
    pool, validation, scored = sets
    k = given_k(settings, pool)
    if settings.export:
        in_use = [Path(settings.out), backend.cache_dir]
        parallel.on_first(lambda: photos.check_export(Path(settings.export), scored, in_use))

    distinct = {id(split): split for split in sets}  # one set often serves as all three
    images = {key: _hashed(split, collection) for key, split in distinct.items()}
    if collection:
        data_hash = _data_hash(settings, collection.listed, [_hashed(collection.listed, collection)])
    else:
        data_hash = _data_hash(settings, pool, list(images.values()))
    settings = parallel.on_first(lambda: _free_folder(settings, data_hash))

    script = Path(inspect.getfile(train)) if inspect.isfunction(train) else None
    run = Run(settings, script if script and script.is_file() else None)
    stack.callback(run.lock.release)
    backend.precision = run.stored.get("precision", backend.precision)  # --precision auto may choose another here
    run.confirm("data", data_hash, "images, labels or text files")

    if run.finished and not _is_renamed(run):
        say(f"{run.folder} is finished")
    else:
        hashes = images[id(scored)].hashes
        previous = results.Previous(Path(settings.previous), scored, hashes) if settings.previous else None
        job = Job(
            settings,
            backend,
            run,
            pool=images[id(pool)],
            validation=images[id(validation)],
            scored=images[id(scored)],
            k=k,
            n_old=len(pool.old_classes),
            dropped_names=_dropped_names(settings, pool),
            earlier=EarlierRun(Path(settings.init_from), pool.old_classes) if settings.init_from else None,
            junk=torch.tensor(collection.are_junk()) if collection else None,
            staying=previous.staying(k) if previous else None,
        )
        outcome = _train(job, train, pool)
        if parallel.rank() == 0:
            skipped, unscored = collection.skipped if collection else [], [pool, validation] if settings.inductive else []
            context = results.Context(hashes, collection, previous)
            results.finish(run, scored, int((pool.labels >= 0).sum()), outcome, skipped, unscored, context)

    if parallel.rank() == 0:
        print(results.summary(run.folder, read_json(run.folder / "results.json")))
        if settings.export:
            junk = collection.junk if collection else []
            photos.export(Path(settings.export), scored, run.folder / "predictions.csv", settings.export_as == "copy", junk)
        if run.finished:
            run.check_finished()
    parallel.wait()


def main(script: str, train: Callable[[Job], Outcome], argv: Sequence[str] | None, description: str | None) -> None:
    settings = parse(script, argv, description)
    hardware.reuse_freed_memory()
    with one_line_errors(), contextlib.ExitStack() as stack:
        _run(as_stored(settings), train, stack)
    parallel.stop()
