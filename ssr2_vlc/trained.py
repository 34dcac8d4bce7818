"""A finished run's trained layers and clusters, applied to new images."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssr2_vlc import adaptive, cluster, discovery, models, photos, upgrade
from ssr2_vlc.config import restore
from ssr2_vlc.data import DataError
from ssr2_vlc.discovery import Answers
from ssr2_vlc.features import Features
from ssr2_vlc.features.joined import JoinedEncoders
from ssr2_vlc.features.retrieval import nearest_prompts
from ssr2_vlc.features.retriever import Retriever
from ssr2_vlc.images import Images
from ssr2_vlc.outputs.writing import COLUMNS, write_predictions
from ssr2_vlc.runs import CHECKPOINT, RETRAIN, load, read_json, section
from ssr2_vlc.system import UserError

Tensors = dict[str, Tensor]


def _restore(layer: nn.Module, tensors: Tensors, name: str, features: Features) -> None:
    try:
        layer.to(features.device).load_state_dict(section(tensors, name))
    except RuntimeError as error:
        raise UserError(f"the run's {name} does not fit this code's: predict with the code that trained it") from error


def _ssr2_embeddings(features: Features, images: Images, tensors: Tensors, lexicons: list[list[str]]) -> Tensors:
    tower = features.tower("image")
    _restore(tower.tail, tensors, "model.tails.image", features)
    tokens = features.image_tokens(tower, images)
    if not features.settings.has_text:
        return {"image": F.normalize(tokens.embed(tower.tail), dim=1)}

    text_tower, retriever = features.tower("text"), Retriever(features)
    _restore(text_tower.tail, tensors, "model.tails.text", features)
    if (pretrained := retriever.image) and retriever.shares_trunk:  # nothing is cached, so one pass serves both
        h, queries = tokens.embed(lambda x: torch.cat([tower.tail(x), pretrained.tail(x)], 1)).chunk(2, 1)
    else:
        h, queries = tokens.embed(tower.tail), retriever.queries(images)
    prompts = nearest_prompts(retriever, text_tower, F.normalize(queries, dim=1), *lexicons)
    return {"image": F.normalize(h, dim=1), "text": prompts.embed(text_tower.tail)}


def _vlc_embeddings(features: Features, images: Images, tensors: Tensors) -> Tensor:
    settings, tower = features.settings, features.tower("image")
    kind = settings.image_branch if settings.has_text else "none"
    tail, prototype = tower.tail, models.ImagePrototype(tower.tail.dim, kind=kind, residual=settings.residual_attention)
    _restore(tail, tensors, "model.best.tails.image", features)
    _restore(prototype, tensors, "model.best.image", features)

    def v(tokens: Tensor) -> Tensor:
        patches = tail.frozen_patches(tokens)
        if patches is None and prototype.attention:
            return prototype(tail.all_tokens(tokens))
        return prototype(tail(tokens)[:, None], patches)

    return features.image_tokens(tower, images).embed(v)


def _answers(features: Features, images: Images, tensors: Tensors, facts: dict[str, Any]) -> Answers:
    settings, is_discovered = features.settings, bool(section(tensors, "discovery"))
    if settings.script == "discover":
        return discovery.Model.stored(tensors).sort(JoinedEncoders(features).embed(images))

    if settings.script == "vlc":
        v, rule = _vlc_embeddings(features, images, tensors), section(tensors, "rule")
        if is_discovered:
            return discovery.Model.stored(tensors).sort(v)
        return Answers.plain(*cluster.place(upgrade.as_clustered(v, rule), rule["centres"], rule.get("bias")))

    z = _ssr2_embeddings(features, images, tensors, facts["lexicons"])
    if is_discovered:
        return discovery.Model.stored(tensors).sort(adaptive.fuse(z, facts["trust"]))
    classifiers = {modality: models.Classifier(x.shape[1], facts["k"]) for modality, x in z.items()}
    for modality, classifier in classifiers.items():
        _restore(classifier, tensors, f"model.classifiers.{modality}", features)
    return Answers.plain(*models.vote(classifiers, z, facts["trust"], adaptive.vote_temperature(settings)))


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
        raise UserError(f"{folder} is not a finished run: give the --out folder of a command that has ended")
    if absent := [name for name in inputs if not os.path.exists(name)]:
        raise DataError(f"{absent[0]} does not exist: check the path")
    result = read_json(folder / "results.json")
    _check_out(out, folder, result["settings"])
    tensors, facts = load(folder / CHECKPOINT, RETRAIN)
    listed = (photos.list_photos(Path(name)) if os.path.isdir(name) else [name] for name in map(os.path.abspath, inputs))
    hashes, skipped = photos.readable(list(dict.fromkeys(path for group in listed for path in group)))
    photos.announce(skipped, len(skipped))
    if not hashes:
        raise DataError(f"{inputs[0]} holds no readable image: give image files or folders of them")

    features = Features(restore(result["settings"] | {"precision": result["precision"]} | local), keep=False)
    features.expected = result["weights"]
    paths = list(hashes)
    answers = _answers(features, Images(paths, list(hashes.values()), torch.full((len(paths),), -1)), tensors, facts)
    write_predictions(out, paths, answers, result, list(range(len(paths))), further=bool(section(tensors, "discovery")))
    return len(paths)
