"""Link part of a `--dataset folder` tree into a new one, for the small experiments of docs/results.md.

python scripts/subset.py photos/flowers eight --classes 8 --seed 3 --inbox
"""

import argparse
import random
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from ssr2_vlc import data
from ssr2_vlc.system import one_line_errors


def link(files: list[Path], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for file in files:
        (folder / file.name).symlink_to(file.resolve())


def link_labelled(source: Path, known_classes: int, target: Path) -> None:
    """A benchmark made of a split's labelled images alone: settings can be compared on it without any other label."""
    with one_line_errors():
        split = data.load_split("folder", source, known_classes)
    for path, label in zip(split.paths, split.labels, strict=True):
        if label >= 0:
            link([Path(path)], target / "train" / split.old_classes[label])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    parser.add_argument("--classes", type=int, help="how many to keep: the first, or with --seed a random choice")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--each", type=int, help="training images to keep of each class")
    parser.add_argument("--tail", action="store_true", help="let class sizes fall geometrically to a tenth, in random order")
    parser.add_argument("--test", action="store_true", help="link test/ too")
    parser.add_argument(
        "--inbox", action="store_true", help="make sorted/ of five images of half the classes, and inbox/ of the rest"
    )
    parser.add_argument(
        "--labelled-of", type=int, metavar="N", help="instead, keep just the images that --known-classes N labels"
    )
    args = parser.parse_args(argv)
    if args.target.exists() or not (args.source / "train").is_dir():
        parser.error("give a source that holds train/, and a target that does not exist yet")
    classes = [args.source / "train" / name for name in data.class_folders(args.source / "train")]
    for flag, count in [("--classes", args.classes), ("--labelled-of", args.labelled_of)]:
        if count is not None and not 1 <= count <= len(classes):
            sys.exit(f"give {flag} N, from 1 to the {len(classes)} classes in {args.source}")
    if args.labelled_of is not None:
        if args.tail or args.test or args.inbox or {args.classes, args.seed, args.each} != {None}:
            sys.exit("--labelled-of chooses the images by itself: give it no other flag")
        link_labelled(args.source, args.labelled_of, args.target)
        return
    rng = random.Random(args.seed or 0)
    classes = classes[: args.classes] if args.seed is None else rng.sample(classes, args.classes or len(classes))
    shares = [0.1 ** (args.tail * i / max(1, len(classes) - 1)) for i in range(len(classes))]
    rng.shuffle(shares)
    for i, (folder, share) in enumerate(zip(classes, shares, strict=True)):
        files = sorted(folder.iterdir())[: args.each]
        files = files[: round(share * len(files))]
        if args.inbox:
            known = 5 * (i < len(classes) // 2)
            link(files[known:], args.target / "inbox")
            if known:
                link(files[:known], args.target / "sorted" / folder.name)
        else:
            link(files, args.target / "train" / folder.name)
        if args.test:
            link(sorted((args.source / "test" / folder.name).iterdir()), args.target / "test" / folder.name)


if __name__ == "__main__":
    main()
