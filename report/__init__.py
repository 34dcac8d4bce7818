"""report.html: one offline page on which a run's classes are seen and corrected.

It holds thumbnails of a bounded number of photos. Its script shows the others from their files.
"""

import base64
import colorsys
import hashlib
import io
import os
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
from data import DataError, Source, Split, load_image, suffix, view

from .review import Review, for_script, hints

THUMBNAILS = 2400  # at most, over all clusters; the first 1,200 clusters get two each
POINTS = 1200  # on the map
LISTED = 200  # skipped files
SIDE = 96
IN_BROWSERS = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".gif", ".bmp", ".avif"}
PREVIEWS = 10_000  # at most, of photos in other formats
PREVIEW_PIXELS = 150_000_000  # of all those together


def thumbnail(source: Source, whole: int = 0) -> str:
    """The square middle, or with `whole` the whole photo at that size."""
    stream = io.BytesIO()
    try:
        photo = load_image(source, whole or SIDE)
        if whole:
            photo.thumbnail((whole, whole))
        (photo if whole else Image.fromarray(view(photo, SIDE))).save(stream, "JPEG", quality=70)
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


def _cards(
    clusters: Tensor, shown: Tensor, confidence: Tensor, z: Tensor, labels: Tensor, result: dict[str, Any]
) -> list[dict[str, Any]]:
    """New classes first, the larger first. `shown` (N,) is each row's class, or -1 if it is labelled or stands for nothing."""
    k, n_old = result["k"], result["n_old"]
    centres = F.normalize(class_means(z, clusters, k)[0], dim=1)
    found, labelled = (torch.bincount(x + 1, minlength=k + 1)[1:].tolist() for x in (clusters.where(labels < 0, -1), labels))
    members = shown.argsort(stable=True).split(torch.bincount(shown + 1, minlength=k + 1).tolist())[1:]
    order = sorted(range(k), key=lambda c: (c < n_old, -found[c], c))
    each, cards = min(12, max(2, THUMBNAILS // k)), []
    for position, c in enumerate(order):
        count = min(each, len(members[c])) if position < THUMBNAILS // 2 else 0
        doubtful = members[c][confidence[members[c]].argsort(stable=True)[: (count + 1) // 3]]
        rest = members[c][~torch.isin(members[c], doubtful)]
        typical = rest[(z[rest] @ centres[c]).argsort(descending=True, stable=True)[: count - len(doubtful)]]
        card = {"id": c, "name": result["names"][c], "new": c >= n_old, "size": found[c], "labelled": labelled[c]}
        cards.append(card | {"colour": colour(c), "typical": typical.tolist(), "doubtful": doubtful.tolist()})
    return cards


def _previews(sources: Sequence[Source], rows: list[int], shown: set[int]) -> dict[int, str]:
    """Pictures for the script: of photos that browsers cannot open, and of all the rest while the thumbnails are few."""
    foreign = [row for row in rows if suffix(str(sources[row])) not in IN_BROWSERS][:PREVIEWS]
    side = min(800, int((PREVIEW_PIXELS / max(1, len(foreign))) ** 0.5))
    sides = {row: 0 for row in rows if row not in shown and len(rows) <= THUMBNAILS} | dict.fromkeys(foreign, side)
    return dict(zip(sides, in_threads(lambda row: thumbnail(sources[row], sides[row]), list(sides), "previews"), strict=True))


def render(
    split: Split,
    clusters: Tensor,
    confidence: Tensor,
    z: Tensor,
    words: Sequence[Sequence[str]],
    result: dict[str, Any],
    log: Sequence[dict[str, float]],
    skipped: Sequence[tuple[str, str]],
    review: Review | None = None,
) -> str:
    """clusters and confidence: (N,), with labelled images in their classes. z: unit embeddings (N, d)."""
    review = review or Review.plain(len(z))
    labels, stands = torch.from_numpy(split.labels), review.stand_ins == torch.arange(len(z))
    in_classes = clusters.masked_fill(review.outliers, -1)
    cards = _cards(in_classes, in_classes.masked_fill((labels >= 0) | ~stands, -1), confidence, z, labels, result)
    halves, close, mixed = hints(z, in_classes.masked_fill(~stands, -1), result["k"])
    for card in cards:
        card |= {"words": words[card["id"]], "close": close[card["id"]], "mixed": mixed[card["id"]]}

    outliers = (review.outliers & stands).nonzero()[:, 0].tolist()
    shown = [row for card in cards for row in card["typical"] + card["doubtful"]] + outliers[:24] + list(review.label_next)
    shown = list(dict.fromkeys(shown))
    frames = torch.bincount(review.stand_ins, minlength=len(z)).tolist()
    images = {}
    for row, src in zip(shown, in_threads(thumbnail, [split.sources[row] for row in shown], "thumbnails"), strict=True):
        images[row] = {"src": src, "path": split.paths[row], "confidence": float(confidence[row]), "frames": frames[row]}

    run = None
    if all(isinstance(source, str) and os.path.isabs(source) for source in split.sources):  # a correction names a file
        run = for_script(split, clusters, confidence, halves, cards, review)
        run["previews"] = _previews(split.sources, stands.nonzero()[:, 0].tolist(), set(shown))
        run["id"] = hashlib.sha256(repr((split.paths, run["cluster"], run["labelled"])).encode()).hexdigest()[:16]

    loose = (labels < 0).nonzero()[:, 0]
    mapped = loose[sample(len(loose), POINTS)]
    points = zip(flatten(z[mapped].numpy()).tolist(), clusters[mapped].tolist(), strict=True)
    folder = Path(__file__).parent
    script = (folder / "page.js").read_text("utf-8")
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(folder), autoescape=True, trim_blocks=True)
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return templates.get_template("page.html").render(
        result=result,
        cards=[card for card in cards if card["size"] or not card["new"]],
        images=images,
        outliers=outliers,
        review=review,
        points=[{"x": x, "y": y, "id": c, "colour": colour(c), "new": c >= result["n_old"]} for (x, y), c in points],
        curves=_curves(log),
        skipped=skipped[:LISTED],
        run=run,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
