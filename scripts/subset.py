"""Link part of a `--dataset folder` tree into a new one, for the small experiments of the docs.

python scripts/subset.py photos/cifar100 twenty --classes 20 --each 20
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from ssr2_vlc import data
from ssr2_vlc.system import one_line_errors


def link(files: list[str], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for file in map(Path, files):
        (folder / file.name).symlink_to(file.resolve())


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    parser.add_argument("--classes", type=int, help="how many to keep, from the first")
    parser.add_argument("--each", type=int, help="images to keep of each class")
    parser.add_argument("--labelled-of", type=int, metavar="N", help="instead, keep just those that --known-classes N labels")
    args = parser.parse_args(argv)
    if args.target.exists() or not (args.source / "train").is_dir():
        parser.error("give a source that holds train/, and a target that does not exist yet")
    classes = [args.source / "train" / name for name in data.class_folders(args.source / "train")]
    for flag, count in [("--classes", args.classes), ("--labelled-of", args.labelled_of)]:
        if count is not None and not 1 <= count <= len(classes):
            sys.exit(f"give {flag} N, from 1 to the {len(classes)} classes in {args.source}")

    if args.labelled_of is None:
        for folder in classes[: args.classes]:
            link(data.list_images(folder)[: args.each], args.target / "train" / folder.name)
        return
    if args.classes or args.each:
        sys.exit("--labelled-of chooses the images by itself: give it no other flag")
    with one_line_errors():  # settings can be compared on such a benchmark without reading any hidden label
        split = data.load_split("folder", args.source, args.labelled_of)
    for path, label in zip(split.paths, split.labels, strict=True):
        if label >= 0:
            link([path], args.target / "train" / split.old_classes[label])


if __name__ == "__main__":
    main()
