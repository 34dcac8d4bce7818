"""Whether a stored run is this command's. Its files count by their content, wherever they are today."""

import functools
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ssr2_vlc import rta, source, upgrade
from ssr2_vlc.features import fetching
from ssr2_vlc.inputs.images import content_hash
from ssr2_vlc.run import init_from
from ssr2_vlc.run.benchmark import Benchmark
from ssr2_vlc.settings import Common, option

MODELS = ("image_encoder", "text_encoder", "retriever", "encoders")
_OF_THE_IMAGES = ("data_root", "split", "old_classes", "labelled", "unlabelled")
_IN_WORDS = {
    "images": "on other images or labels",
    "validation": "on other images or labels in the test split",
    "paths": "on photos that were elsewhere",
    "data": "on other images, labels or text files",
    "init_from": "that began from another --init-from run, or from this one before it was trained again",
}


def _text_hash(name: str) -> str:
    """A published lexicon has the hash of its file."""
    if os.path.isabs(name):
        return content_hash(name)
    return rta.LEXICON_SHA256.get(name, name)[:32]


def _is_a_path(value: str) -> bool:
    return any(map(os.path.isabs, value.split(",")))


class Identity:
    """contents: hashes of all that is known before a model is loaded, by the names of their flags, or of the images' sets.

    A flag that is among a run's contents may name another place.
    """

    def __init__(self, settings: Common, images: Benchmark) -> None:
        self.settings = settings
        self._images = images
        self.contents = dict.fromkeys(_OF_THE_IMAGES, "") | images.contents()
        self.contents |= {flag: _text_hash(name) for flag, name in settings.texts().items()}
        if settings.init_from and (weights := init_from.fingerprint(Path(settings.init_from))):
            self.contents["init_from"] = weights
        self._load_models = functools.cache(fetching.load_models)

    def difference(self, stored: Mapping[str, Any], finished: bool) -> str:
        """How the run of this config.json differs, in words that follow "a run". Empty if it does not."""
        settings = upgrade.as_begun(self.settings, stored)
        before, now = settings.of(stored["settings"]).identity(), settings.identity()
        if difference := upgrade.difference(settings, stored):
            return difference
        moved = []
        for name in ("method", "preset", *before):  # those two explain most other differences
            if before.get(name) == now.get(name):
                continue
            if not self._may_have_moved(name, before.get(name), now.get(name), stored):
                return f"with {option(name)} {before[name]!r}, not {now.get(name)!r}"
            moved.append(name)

        contents = self.contents | self._images.old_contents(stored)
        if not finished:  # and so no file names the photos yet
            contents.pop("paths", None)
        for name, content in stored["contents"].items():
            if contents.get(name, content) != content:
                return _IN_WORDS.get(name, f"with other text for {option(name)}")

        if set(moved) & set(MODELS):
            features = self._load_models(replace(settings, precision=stored["precision"]))
            return other_weights(stored, features.weights, features.contents)
        return ""

    def is_edited(self, stored: Mapping[str, Any]) -> bool:
        """Whether the code differs though the library is the same. A run stays the same run when the library is upgraded."""
        is_same_library = stored.get("library") == source.library_hash()
        return is_same_library and not stored["code"].endswith(source.code_hash(self.settings.file))

    def _may_have_moved(self, name: str, before: Any, now: Any, stored: Mapping[str, Any]) -> bool:
        if name not in stored["contents"] or not (before and now):
            return False
        if name == "init_from" and name not in self.contents:  # it is gone, and only its name is left to go by
            return Path(before).name == Path(now).name
        return _is_a_path(before) or _is_a_path(now)


def other_weights(stored: Mapping[str, Any], weights: Mapping[str, str], contents: Mapping[str, str]) -> str:
    """As `Identity.difference`, for the fingerprints of the loaded models' trunks and of their other parts."""
    for ours, theirs in [(weights, stored["weights"]), (contents, stored["contents"])]:
        for name, fingerprint in ours.items():
            if theirs.get(name, fingerprint) != fingerprint:
                return f"on other pretrained weights for {option(name)}, or in another precision"
    return ""
