"""k-means, semi-supervised k-means and Ward's method on the frozen embedding. Nothing is trained.

python train_vlc.py --dataset cub --method kmeans        # or sskmeans, ward
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ssr2_vlc.threads  # noqa: F401

import torch.nn.functional as F
from torch import Tensor, nn

from ssr2_vlc import cluster, settings
from ssr2_vlc.encoders.tower import Tail
from ssr2_vlc.parsing import parse
from ssr2_vlc.run import endings, experiment
from ssr2_vlc.run.predictor import Predictor


@dataclass(frozen=True)
class Settings(settings.Common):
    variants = ("kmeans", "sskmeans", "ward")
    without = f"{settings.STEP_FLAGS} epochs curves"

    def defaults(self) -> dict[str, Any]:
        return super().defaults() | {"epochs": 0}


class Model(nn.Module):
    def __init__(self, tail: Tail) -> None:
        super().__init__()
        self.tails = nn.ModuleDict({"image": tail})

    def forward(self, tokens: Tensor) -> Tensor:
        return F.normalize(self.tails["image"](tokens), dim=1)


def clustering(s: Settings, labels: Tensor, v: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The clusters (N,) and centres (k, d) of unit rows v (N, d)."""
    if s.method == "ward":
        return cluster.ward(v, k, s.seed)
    if s.method == "sskmeans":
        return cluster.kmeans(v, k, labels, s.seed)
    return cluster.kmeans(v, k, seed=s.seed)


def main(argv: Sequence[str] | None = None) -> None:
    with experiment.start(parse(Settings, argv, __doc__)) as run:
        if run.finished:
            return
        views = run.views(run.features.tower("image"))
        model = run.initialise(Model(views.tower.tail))
        run.resume(model)
        v = views.through(model)
        find = functools.partial(clustering, run.settings, run.pool.labels)
        run.finish(endings.by_clustering(run, views, v, find, Predictor(model.tails), k_by_rule=run.k_by_rule(v.pool)))


if __name__ == "__main__":
    main()
