"""Sort new images into a finished run's classes.

    python predict.py runs/discover-inbox-seed0 new_photos/ one_more.jpg --out new.csv

Of the run only its folder is needed. The pretrained encoders are loaded again by name.
"""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import discovery
import photos
import train_ssr2
import train_vlc
from backend import Backend, Images
from console import in_threads
from data import DataError, content_hash
from discovery import command
from launch import one_line_errors
from results import COLUMNS, further_columns, write_predictions
from run import CHECKPOINT, RETRAIN, RunError, cluster_names, cluster_numbers, load, read_json
from settings import CACHE_DIR, option, restore

ENCODERS = ("image_encoder", "text_encoder", "retriever", "encoders")


def _check_out(out: Path, folder: Path, settings: dict[str, Any]) -> None:
    """Only an earlier file of predictions is ever overwritten, and none that the run reads or wrote."""
    if out.suffix.lower() != ".csv":
        raise DataError(f"--out {out} must be a .csv file: give another name")
    if not out.exists() or not out.stat().st_size:
        return
    read_by_the_run = [Path(value) for value in settings.values() if isinstance(value, str) and os.path.isabs(value)]
    if any(os.path.exists(file) and out.samefile(file) for file in [folder / "predictions.csv", *read_by_the_run]):
        raise DataError(f"--out {out} is one of the run's own files, and would be overwritten: give another name")
    with out.open("rb") as stream:
        if not stream.readline().startswith(",".join(COLUMNS).encode()):
            raise DataError(
                f"--out {out} holds something other than predict.py wrote, and would be overwritten: give another name"
            )


def predict(folder: Path, inputs: Sequence[str], out: Path, **local: str) -> int:
    """Write the CSV and return its number of rows. `local` overrides the device, the cache or where an encoder is."""
    if not (folder / "results.json").exists():
        raise RunError(f"{folder} is not a finished run: give the --out folder of a command that has ended")
    if absent := [name for name in inputs if not os.path.exists(name)]:
        raise DataError(f"{absent[0]} does not exist: check the path")
    result = read_json(folder / "results.json")
    _check_out(out, folder, result["settings"])
    tensors, facts = load(folder / CHECKPOINT, RETRAIN)
    listed = (photos.list_photos(Path(name)) if os.path.isdir(name) else [name] for name in map(os.path.abspath, inputs))
    paths, skipped = photos.readable(list(dict.fromkeys(path for group in listed for path in group)))
    photos.announce(skipped, len(skipped))
    if not paths:
        raise DataError(f"{inputs[0]} holds no readable image: give image files or folders of them")
    settings = restore(result["settings"] | {"precision": result["precision"]} | local)
    backend = Backend(settings, keep=False)
    images = Images(paths, in_threads(content_hash, paths, "reading images"), torch.full((len(paths),), -1))
    backend.expected = result["weights"]
    script: Any = {"ssr2": train_ssr2, "vlc": train_vlc, "discover": command}[settings.script]
    names, further = cluster_names(result), []
    if model := discovery.Model.stored(tensors):
        answers = model.sort(script.clustered_embeddings(backend, images, tensors, facts))
        clusters, confidence, further = answers.clusters, answers.confidence, further_columns(answers, paths, names)
    else:
        clusters, confidence = script.predict(backend, images, tensors, facts)
    write_predictions(out, paths, clusters, confidence, names, result["n_old"], cluster_numbers(result), further)
    return len(paths)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path, help="a finished run's folder")
    parser.add_argument("images", nargs="+", help="image files, or folders of them")
    parser.add_argument("--out", type=Path, required=True, help="the CSV to write")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--cache-dir", default=CACHE_DIR)
    for name in ENCODERS:
        parser.add_argument(option(name), help="where these weights are now, if they were local files and have moved")
    args = parser.parse_args(argv)
    local = {name: value for name in ("device", "cache_dir", *ENCODERS) if (value := getattr(args, name))}
    with one_line_errors():
        print(f"{predict(args.run, args.images, args.out, **local):,} images: {args.out}")


if __name__ == "__main__":
    main()
