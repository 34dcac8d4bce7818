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
from typing import Any, NamedTuple

import jinja2
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ssr2_vlc.cluster import class_means, sample
from ssr2_vlc.data import DataError, Source, Split, suffix, view
from ssr2_vlc.discovery import left_out
from ssr2_vlc.discovery.fitting import Answers
from ssr2_vlc.inputs.images import load_image
from ssr2_vlc.inputs.labels import JUNK, NO_LABEL, OUTLIERS, UNLABELLED
from ssr2_vlc.system import in_threads

THUMBNAILS = 2400  # at most, over all clusters; the first 1,200 clusters get two each
POINTS = 1200  # on the map
LISTED = 200  # skipped files
SIDE = 96
IN_BROWSERS = {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".gif", ".bmp", ".avif"}
PREVIEWS = 10_000  # at most, of photos in other formats
PREVIEW_PIXELS = 150_000_000  # of all those together
FOLDER = Path(__file__).with_name("page")
TEMPLATES = jinja2.Environment(loader=jinja2.FileSystemLoader(FOLDER), autoescape=True, trim_blocks=True)
TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":")}


class Review(NamedTuple):
    """What the page needs for correcting, beside the answers."""

    label_next: Sequence[int] = ()
    marked: Sequence[int] = ()  # the rows that their owner has marked as junk
    elsewhere: Sequence[int] = ()  # those that are not in the inbox, and so reach the next round only through the saved file
    conflicts: Sequence[tuple[str, str, int]] = ()  # the path, label and row of each photo that has several labels
    missing: Sequence[tuple[str, str]] = ()  # the path and label of each labelled photo that cannot be read
    skipped: Sequence[tuple[str, str]] = ()  # the path and the reason of each file that was not read
    command: str = ""  # the next round's, but for its file of labels


def compared(result: dict[str, Any]) -> dict[str, Any]:
    """The scores of a results.json that needed no training, by what to call them."""
    names = {"baseline": "frozen k-means, image"}
    if "image_baseline" in result:
        names = {"baseline": "frozen k-means, with text", "image_baseline": "frozen k-means, image"}
    names = {"start": "its start, untrained", **names, "retriever_baseline": "frozen k-means, retriever"}
    return {name: result[key] for key, name in names.items() if key in result}


def doubt(result: dict[str, Any]) -> str:
    """A line for a run whose labels predict each other badly. Otherwise empty."""
    share = result.get("labels_predicted")
    if share is None or left_out.best_accuracy(share / 100, result["n_old"]) >= left_out.HARDLY:
        return ""
    evidence = f"only {share:.0f}% of the labels are predicted by the others"
    cure = "check the labels, crop the photos to their subjects, or try other encoders"
    return f"the encoder can hardly tell the known classes apart ({evidence}): {cure}"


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


def _halves(z: Tensor) -> tuple[Tensor, float]:
    """Which rows lie on the smaller side of the main axis, and the squared distance between the sides, less its noise."""
    centred = z - z.mean(0)
    axis = centred[centred.square().sum(1).argmax()]
    for _ in range(8):
        axis = centred.T @ (centred @ axis)
        axis /= axis.norm().clamp(min=1e-12)
    side = centred @ axis > 0
    side = side if 2 * side.sum() <= len(side) else ~side
    if side.sum() < 3:
        return side, 0.0
    noise = sum(float(part.var(0).sum()) / len(part) for part in (z[side], z[~side]))
    return side, float((z[side].mean(0) - z[~side].mean(0)).square().sum()) - noise


def _hints(z: Tensor, clusters: Tensor, k: int) -> tuple[Tensor, list[int], list[bool]]:
    """Each row's half of its class (N,), and for each class one that is unusually close (or -1) and whether it looks mixed.

    A class looks mixed if its halves lie further apart than it lies from any other class. `clusters` is -1 for rows to ignore.
    """
    means, sizes = class_means(z, clusters, k)
    distances = torch.cdist(means, means).square().fill_diagonal_(torch.inf).masked_fill(sizes == 0, torch.inf)
    gaps, closest = distances.min(1)
    is_close = (gaps < 0.6 * gaps[sizes > 0].median()) & (sizes > 0)
    halves, mixed = torch.zeros(len(z), dtype=torch.bool), []
    for rows, gap in zip(
        clusters.argsort(stable=True).split([int((clusters < 0).sum()), *sizes.tolist()])[1:], gaps, strict=True
    ):
        spread = 0.0
        if len(rows) > 1:
            halves[rows], spread = _halves(z[rows])
        mixed.append(spread > float(gap))
    return halves, closest.masked_fill(~is_close, -1).tolist(), mixed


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


def _for_script(split: Split, answers: Answers, halves: Tensor, cards: list[dict[str, Any]], review: Review) -> dict[str, Any]:
    """A list for each property, since a record for each of 100,000 photos would be slow to read."""
    places = [os.path.split(os.path.abspath(str(source))) for source in split.sources]
    folders = {folder: number for number, folder in enumerate(dict.fromkeys(folder for folder, _ in places))}
    keys = ("id", "name", "new", "close", "mixed", "typical", "doubtful")
    return {
        "folders": [os.path.join(folder, "") for folder in folders],
        "folder": [folders[folder] for folder, _ in places],
        "file": [name for _, name in places],
        "cluster": answers.clusters.tolist(),
        "confidence": (100 * answers.confidence).round().int().tolist(),
        "labelled": (split.labels >= 0).nonzero()[0].tolist(),
        "outliers": answers.outliers.nonzero()[:, 0].tolist(),
        "representative": answers.representatives.tolist(),
        "half": halves.int().tolist(),
        "classes": [{key: card[key] for key in keys} for card in cards],
        "noLabel": NO_LABEL,
        "labelNext": list(review.label_next),
        "marked": list(review.marked),
        "elsewhere": list(review.elsewhere),
        "kept": [*review.conflicts, *((path, label, None) for path, label in review.missing)],
        "reserved": {"junk": JUNK, "outlier": OUTLIERS, "unlabelled": UNLABELLED},
        "command": review.command,
    }


def render(
    split: Split,
    answers: Answers,
    z: Tensor,
    words: Sequence[Sequence[str]],
    result: dict[str, Any],
    log: Sequence[dict[str, float]],
    review: Review,
) -> str:
    """`answers` has the labelled images in their classes. z: unit embeddings (N, d)."""
    clusters, confidence = answers.clusters, answers.confidence
    labels, is_representative = torch.from_numpy(split.labels), answers.representatives == torch.arange(len(z))
    in_classes = clusters.masked_fill(answers.outliers, -1)
    cards = _cards(in_classes, in_classes.masked_fill((labels >= 0) | ~is_representative, -1), confidence, z, labels, result)
    halves, close, mixed = _hints(z, in_classes.masked_fill(~is_representative, -1), result["k"])
    for card in cards:
        card |= {"words": words[card["id"]], "close": close[card["id"]], "mixed": mixed[card["id"]]}

    outliers = (answers.outliers & is_representative).nonzero()[:, 0].tolist()
    shown = [row for card in cards for row in card["typical"] + card["doubtful"]] + outliers[:24] + list(review.label_next)
    shown = list(dict.fromkeys(shown))
    frames = torch.bincount(answers.representatives, minlength=len(z)).tolist()
    images = {}
    for row, src in zip(shown, in_threads(thumbnail, [split.sources[row] for row in shown], "thumbnails"), strict=True):
        images[row] = {"src": src, "path": split.paths[row], "confidence": float(confidence[row]), "frames": frames[row]}

    run = None
    if all(isinstance(source, str) and os.path.isabs(source) for source in split.sources):  # a correction names a file
        run = _for_script(split, answers, halves, cards, review)
        run["previews"] = _previews(split.sources, is_representative.nonzero()[:, 0].tolist(), set(shown))
        identity = split.paths, split.old_classes, run["cluster"], run["labelled"], run["marked"]
        run["id"] = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]

    unlabelled = ((labels < 0) if (labels < 0).any() else is_representative).nonzero()[:, 0]
    mapped = unlabelled[sample(len(unlabelled), POINTS)]
    points = zip(flatten(z[mapped].numpy()).tolist(), clusters[mapped].tolist(), mapped.tolist(), strict=True)
    script = "\n".join((FOLDER / name).read_text("utf-8") for name in ("corrections.js", "page.js", "input.js"))
    return TEMPLATES.get_template("page.html").render(
        result=result,
        doubt=doubt(result),
        accuracies={"this run": result} | compared(result),
        cards=[card for card in cards if card["size"] or not card["new"]],
        images=images,
        outliers=outliers,
        review=review,
        points=[
            {"x": x, "y": y, "id": c, "row": row, "colour": colour(c), "new": c >= result["n_old"]} for (x, y), c, row in points
        ],
        curves=_curves(log),
        skipped=review.skipped[:LISTED],
        run=run,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
