"""Sort a collection into the classes that you know and into new ones. Nothing is trained.

    python discover.py --labelled sorted/ --unlabelled inbox/
    python discover.py --previous runs/discover-inbox-seed0 --labelled labels.csv
    python discover.py --dataset cub --encoders fast

On embeddings of your own, with -1 for the unlabelled rows:

    from discover import Discovery
    Discovery().fit(X, y).labels_
"""

from collections.abc import Sequence

import ssr2_vlc.threads  # noqa: F401

from ssr2_vlc.discovery.estimator import Discovery

__all__ = ["Discovery", "main"]


def main(argv: Sequence[str] | None = None) -> None:
    from ssr2_vlc.parsing import parse  # here, so that `Discovery` comes without the encoders
    from ssr2_vlc.photos import sorting

    sorting.sort(parse(sorting.Settings, argv, __doc__))


if __name__ == "__main__":
    main()
