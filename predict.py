"""Sort new images into a finished run's classes.

    python predict.py runs/discover-inbox-seed0 new_photos/ one_more.jpg --out new.csv

Of the run only its folder is needed. The pretrained encoders are loaded again by name.
"""

import os
from collections.abc import Sequence
from pathlib import Path

import ssr2_vlc.threads

from ssr2_vlc import storage
from ssr2_vlc.data import DataError
from ssr2_vlc.eval import expanded
from ssr2_vlc.inputs import copies
from ssr2_vlc.parsing import Parser
from ssr2_vlc.photos import collection
from ssr2_vlc.run.identity import MODELS
from ssr2_vlc.run.writing import COLUMNS, write_predictions
from ssr2_vlc.settings import CACHE_DIR, option
from ssr2_vlc.system import one_line_errors


def _check_out(out: Path, folder: Path) -> None:
    """Only an earlier file of predictions is ever overwritten, and none that the run reads or wrote."""
    if out.suffix.lower() != ".csv":
        raise DataError(f"--out {out} must be a .csv file: give another name")
    if not out.exists() or not out.stat().st_size:
        return
    settings = storage.read_json(folder / "results.json")["settings"] if (folder / "results.json").exists() else {}
    read_by_the_run = [Path(value) for value in settings.values() if isinstance(value, str) and os.path.isabs(value)]
    if any(os.path.exists(file) and out.samefile(file) for file in [folder / "predictions.csv", *read_by_the_run]):
        raise DataError(f"--out {out} is one of the run's own files, and would be overwritten: give another name")
    if out.resolve().name == "predictions.csv" and out.resolve().with_name("config.json").exists():
        raise DataError(f"--out {out} is another run's result, and would be overwritten: give another name")
    with out.open("rb") as stream:
        if not stream.readline().startswith(",".join(COLUMNS).encode()):
            raise DataError(
                f"--out {out} holds something other than predict.py wrote, and would be overwritten: give another name"
            )


def _readable(inputs: Sequence[str]) -> list[str]:
    """The images among these files and below these folders. The others are named."""
    if absent := [name for name in inputs if not os.path.exists(name)]:
        raise DataError(f"{absent[0]} does not exist: check the path")
    listed = (collection.list_photos(Path(name)) if os.path.isdir(name) else [name] for name in map(os.path.abspath, inputs))
    hashes, _, skipped = copies.readable(list(dict.fromkeys(path for group in listed for path in group)))
    collection.announce(skipped, len(skipped))
    if not hashes:
        raise DataError(f"{inputs[0]} holds no readable image: give image files or folders of them")
    return list(hashes)


def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("run", type=Path, help="a finished run's folder")
    parser.add_argument("images", nargs="+", help="image files, or folders of them")
    parser.add_argument("--out", type=Path, required=True, help="the CSV to write")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--cache-dir", default=CACHE_DIR)
    for name in MODELS:
        parser.add_argument(option(name), help="where these weights are now, if they were local files and have moved")
    args = parser.parse_args(argv)
    local = {name: value for name in ("device", "cache_dir", *MODELS) if (value := getattr(args, name))}
    with one_line_errors():
        _check_out(args.out, args.run)
        paths = _readable(expanded(args.images))
        write_predictions(args.out, ssr2_vlc.load(args.run, **local).predict(paths))
        print(f"{len(paths):,} images: {args.out}")


if __name__ == "__main__":
    main()
