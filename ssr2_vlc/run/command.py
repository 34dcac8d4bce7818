"""What every command that writes a run's folder does first and last."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from ssr2_vlc import storage, system
from ssr2_vlc.encoders import loading
from ssr2_vlc.features import fetching
from ssr2_vlc.features.towers import Features
from ssr2_vlc.inputs import tables
from ssr2_vlc.inputs.run_data import RunData
from ssr2_vlc.run import writing
from ssr2_vlc.run.benchmark import Benchmark
from ssr2_vlc.run.folder import Folder
from ssr2_vlc.settings import BACKBONES, S
from ssr2_vlc.system import say

NAMED = 30  # known classes, at the start of a run


def announce(data: RunData, features: Features) -> None:
    """Say what the run works on, and where."""
    labels, known_classes = data.images.pool.labels, data.splits.pool.old_classes
    why = f" ({system.why_no_gpu()})" if features.device.type == "cpu" and features.settings.device == "auto" else ""
    counts = f"{(labels >= 0).sum():,} labelled and {(labels < 0).sum():,} unlabelled images"
    say(f"{counts}, on {features.device} in {features.precision}{why}")

    sizes = dict(zip(known_classes, torch.bincount(labels[labels >= 0], minlength=len(known_classes)), strict=True))
    named = [f"{name} ({size:,})" for name, size in sizes.items()][:NAMED]
    more = f", and {len(sizes) - NAMED:,} more" if len(sizes) > NAMED else ""
    say(f"{len(sizes):,} known class{'es' * (len(sizes) > 1)}: {', '.join(named)}{more}")
    if without := [name for name, size in sizes.items() if not size]:
        count = f"{len(without)} old classes have no labelled image, such as {without[0]}"
        system.warn(f"{count}: they are scored as Old, but are discovered like new ones, and their names are arbitrary")


def with_backbone(settings: S) -> S:
    """Where a default depends on the image encoder, it follows the weights, however they are named."""
    if all(replace(settings, backbone=backbone).defaults() == settings.defaults() for backbone in BACKBONES):
        return settings
    try:
        return settings.on_backbone(loading.backbone(settings.image_encoder, settings.reading))
    except system.UserError:  # a finished run needs no weights, and any other will report this when it loads them
        return settings


def _conclude(folder: Folder[S]) -> None:
    result = storage.read_json(folder.path / "results.json")
    print(writing.summary(folder.path, result))
    folder.source.export(folder.path, result["names"])
    if folder.finished:
        folder.check_finished()


@contextlib.contextmanager
def open_folder(settings: S, validates: bool = False) -> Iterator[Folder[S]]:
    """Inside it, a user's errors end the program with one line. At its end, the result is printed and exported."""
    system.reuse_freed_memory()
    with system.one_line_errors():
        if settings.fetch:
            fetching.fetch(settings)
            say("all is fetched: give the same command without --fetch")
            sys.exit(0)
        if settings.vocabulary:
            tables.read_list(Path(settings.vocabulary))  # so that a fault in it is reported before the work
        system.join_processes(system.choose_device(settings.device))
        source = (settings.image_source or Benchmark)(settings, validates)
        settings = with_backbone(settings)
        with contextlib.closing(Folder(settings, source)) as folder:
            folder.open()
            yield folder
            if system.rank() == 0:
                _conclude(folder)
    system.leave_processes()
