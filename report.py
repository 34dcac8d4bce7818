"""report.html: one offline page of a run's clusters. Its size is bounded, however many images there are."""

import base64
import colorsys
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from cluster import class_means, sample
from console import in_threads
from data import DataError, Source, Split, load_image, view

THUMBNAILS = 2400  # at most, over all clusters; the first 1,200 clusters get two each
POINTS = 1200  # on the map
LISTED = 200  # skipped files
SIDE = 96


def thumbnail(source: Source) -> str:
    stream = io.BytesIO()
    try:
        Image.fromarray(view(load_image(source, SIDE), SIDE)).save(stream, "JPEG", quality=70)
    except DataError:  # a photo moved during training should not cost the report
        return ""
    return "data:image/jpeg;base64," + base64.b64encode(stream.getvalue()).decode()


def flatten(z: np.ndarray) -> np.ndarray:
    """A t-SNE map (n, 2) of the rows, scaled into the unit square."""
    from sklearn.manifold import TSNE

    if len(z) < 5 or np.ptp(z, axis=0).max() < 1e-6:
        return np.linspace([0.1, 0.5], [0.9, 0.5], len(z))
    points = TSNE(perplexity=min(30, (len(z) - 1) / 3), max_iter=400, random_state=0).fit_transform(z)
    return (points - points.min(0)) / np.ptp(points, axis=0).clip(min=1e-9)


def colour(cluster: int) -> str:
    """Steps of the golden angle keep neighbouring numbers apart in hue."""
    return (
        "#"
        + bytes(round(255 * part) for part in colorsys.hls_to_rgb(cluster * 0.381966 % 1, 0.4 + cluster % 3 * 0.08, 0.7)).hex()
    )


def _curves(log: Sequence[dict[str, float]]) -> list[dict[str, Any]]:
    curves = []
    for name in dict.fromkeys(name for record in log for name in record if name not in ("epoch", "seconds", "standard_error")):
        x, y = np.array([(record["epoch"], record[name]) for record in log if name in record]).T
        across, up = ((part - part.min()) / np.ptp(part) if np.ptp(part) else part * 0 + 0.5 for part in (x, y))
        points = [(round(8 + 184 * a, 1), round(62 - 54 * b, 1)) for a, b in zip(across, up, strict=True)]
        curves.append(
            {"name": name.replace("_", " "), "points": points, "first": y[0], "last": y[-1], "epochs": (int(x[0]), int(x[-1]))}
        )
    return curves


def render(
    split: Split,
    clusters: Tensor,
    confidence: Tensor,
    z: Tensor,
    words: Sequence[Sequence[str]],
    result: dict[str, Any],
    log: Sequence[dict[str, float]],
    skipped: Sequence[tuple[str, str]],
) -> str:
    """clusters and confidence: (N,), with labelled images in their classes. z: unit embeddings (N, d)."""
    k, n_old, loose = result["k"], result["n_old"], torch.from_numpy(split.labels < 0)
    centres, sizes = class_means(z, clusters, k)
    centres, found = F.normalize(centres, dim=1), torch.bincount(clusters[loose], minlength=k).tolist()
    rows = loose.nonzero()[:, 0]
    members = rows[clusters[rows].argsort(stable=True)].split(found)
    order = sorted((c for c in range(k) if found[c] or c < n_old), key=lambda c: (c < n_old, -found[c], c))
    each, cards = min(12, max(2, THUMBNAILS // len(order))), list[dict[str, Any]]()
    for position, c in enumerate(order):
        count = min(each, found[c]) if position < THUMBNAILS // 2 else 0
        doubtful = members[c][confidence[members[c]].argsort(stable=True)[: (count + 1) // 3]]
        rest = members[c][~torch.isin(members[c], doubtful)]
        typical = rest[(z[rest] @ centres[c]).argsort(descending=True, stable=True)[: count - len(doubtful)]]
        card = {"id": c, "name": result["names"][c], "new": c >= n_old, "size": found[c], "labelled": int(sizes[c]) - found[c]}
        cards.append(card | {"words": words[c], "colour": colour(c), "typical": typical.tolist(), "doubtful": doubtful.tolist()})
    shown = [row for card in cards for row in card["typical"] + card["doubtful"]]
    pictures = zip(shown, in_threads(thumbnail, [split.sources[row] for row in shown], "thumbnails"), strict=True)
    images = {row: {"src": src, "path": split.paths[row], "confidence": float(confidence[row])} for row, src in pictures}
    mapped = rows[sample(len(rows), POINTS)]
    points = zip(flatten(z[mapped].numpy()).tolist(), clusters[mapped].tolist(), strict=True)
    template = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "assets"), autoescape=True, trim_blocks=True
    )
    return template.get_template("report.html").render(
        result=result,
        cards=cards,
        images=images,
        points=[{"x": x, "y": y, "id": c, "colour": colour(c), "new": c >= n_old} for (x, y), c in points],
        curves=_curves(log),
        skipped=skipped[:LISTED],
    )
