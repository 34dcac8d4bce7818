"""Sort new images into a finished run's classes.

    python predict.py runs/discover-inbox-seed0 new_photos/ one_more.jpg --out new.csv

Of the run only its folder is needed. The pretrained encoders are loaded again by name.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

from ssr2_vlc.config.settings import CACHE_DIR, option
from ssr2_vlc.system import one_line_errors
from ssr2_vlc.trained import predict

ENCODERS = ("image_encoder", "text_encoder", "retriever", "encoders")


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
