"""What happens around a training loop: flags, data, the run's folder, and errors told in one line.

The hidden labels stop here. A method gets a `Job` without them, and only `results.finish` reads them.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import data
import parallel
import photos
import results
import settings
from backend import Backend, DeviceError, Images
from cache import digest, in_threads, say
from data import DataError, MissingData, Split
from encoders import WeightsError
from rta import LexiconError
from run import Run, RunError, read_json
from settings import Settings
from training import Job, Outcome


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
    root, known = Path(s.data_root), s.known_classes or None
    try:
        return data.load_split(s.dataset, root, known, train)
    except MissingData:
        if not (train and data.DATASETS[s.dataset].download):
            raise
    parallel.on_first(lambda: data.download(s.dataset, root))
    return data.load_split(s.dataset, root, known)


def three_sets(s: Settings, split: Split) -> tuple[Split, Split, Split]:
    """The pool that is trained on, the set that VLC validates on, and the set that is scored."""
    if s.inductive:
        fifth, rest = np.split(np.random.RandomState(0).permutation(len(split.labels)), [len(split.labels) // 5])
        lost = [label for label in range(len(split.old_classes)) if label not in split.labels[rest]]
        moved = (split.labels[fifth, None] == np.array(lost)).any(1)  # a class's last labelled images stay in training
        test = load_dataset(s, train=False)
        unseen = replace(test, labels=np.full_like(test.labels, -1))
        return split.subset(np.sort(np.concatenate([rest, fifth[moved]]))), split.subset(np.sort(fifth[~moved])), unseen
    if s.script == "vlc" and s.dataset:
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


def _run(s: Settings, train: Callable[[Job], Outcome], stack: contextlib.ExitStack) -> None:
    backend = Backend(s)
    split, skipped = (
        (load_dataset(s), []) if s.dataset else photos.load(Path(s.labelled), Path(s.unlabelled), backend.cache_dir, s.export)
    )
    pool, validation, scored = sets = three_sets(s, split)
    k = given_k(s, pool)
    if pool.labels.max() < 0:
        raise DataError("the split labels no image: give more --known-classes, or more images of them")
    if s.export:
        parallel.on_first(lambda: photos.check_export(Path(s.export), scored))
    run = Run(s)
    stack.callback(run.lock.release)
    images = {
        key: Images(part.sources, in_threads(data.content_hash, part.sources, "reading images"), torch.from_numpy(part.labels))
        for key, part in {id(part): part for part in sets}.items()
    }
    texts = [data.content_hash(name) for name in (s.vocabulary, s.tags, s.attributes, s.captions) if Path(name).is_absolute()]
    contents = [(part.hashes, part.labels.tolist()) for part in images.values()]
    run.confirm("data", digest(contents, texts, pool.paths, pool.old_classes), "images, labels or text files")
    if run.finished:
        say(f"{run.folder} is finished")
    else:
        say(f"{(pool.labels >= 0).sum():,} labelled and {(pool.labels < 0).sum():,} unlabelled images, on {backend.device}")
        dropped = [*pool.new_classes, *(pool.old_classes if s.script == "vlc" else ())] if s.drop_class_names else []
        torch.manual_seed(s.seed)
        job = Job(
            s, backend, run, images[id(pool)], images[id(validation)], images[id(scored)], k, len(pool.old_classes), dropped
        )
        outcome = train(job)
        if parallel.rank() == 0:
            results.finish(run, scored, int((pool.labels >= 0).sum()), outcome, skipped)
    if parallel.rank() == 0:
        print(results.summary(run.folder, read_json(run.folder / "results.json")))
        if s.export:
            photos.export(Path(s.export), scored, run.folder / "predictions.csv", s.export_as == "copy")
    parallel.wait()


def main(script: str, train: Callable[[Job], Outcome], argv: Sequence[str] | None, description: str | None) -> None:
    s = settings.parse(script, argv, description)
    with one_line_errors(), contextlib.ExitStack() as stack:
        _run(s, train, stack)
    parallel.stop()
