"""--init-from: the layers and the classes that a run takes from a finished one."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor, nn

from ssr2_vlc.encoders.tower import Trunk
from ssr2_vlc.models import Classifier, ImagePrototype
from ssr2_vlc.settings import Common, option, recorded
from ssr2_vlc.storage import CHECKPOINT, checksum, cluster_names, load, read_finished, save, section
from ssr2_vlc.system import UserError, say

COPY = "first-stage.safetensors"  # in the folder of an unfinished run
_DESCRIBING = ("name", "code", "settings", "changes", "data", "contents", "weights", "first_stage")  # of a results.json


def _read(folder: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A finished run's trained layers, and its results and predictor."""
    result, tensors, predictor = read_finished(folder)
    return section(tensors, "model.best") or section(tensors, "model"), {"result": result, "predictor": predictor}


def _labelled_hashes(folder: Path, result: Mapping[str, Any]) -> list[str] | None:
    """Of the images whose labels a finished run has seen, or its own first stage. None if it kept no record."""
    if not (folder / "embeddings.npz").exists():
        return None
    with np.load(folder / "embeddings.npz") as stored:
        if "labelled_hashes" in stored:
            return stored["labelled_hashes"].tolist()
        if result["settings"].get("inductive"):  # up to format 3, only the scored images were described
            return None
        return stored["hashes"][stored["labelled"]].tolist()


def fingerprint(folder: Path) -> str:
    """Of a finished run's trained layers. Empty if the folder holds none."""
    if not ((folder / "results.json").exists() and (folder / CHECKPOINT).exists()):
        return ""
    return bytes(checksum(_read(folder)[0])).hex()[:32]


def usual_classifiers(model: nn.Module) -> Mapping[str, Classifier]:
    """The model's `classifiers`, if they have the weights of models.py's, with a row for each class."""
    classifiers = getattr(model, "classifiers", {})
    return classifiers if all(layer.state_dict().keys() == {"weight", "gain"} for layer in classifiers.values()) else {}


class FirstStage:
    """The finished run of --init-from. `old_classes` and `own_folder` are those of the run that starts from it."""

    def __init__(self, folder: Path, old_classes: Sequence[str], own_folder: Path) -> None:
        self.folder = folder
        self._copy = own_folder / COPY
        if self._copy.exists():
            self.tensors, self._facts = load(self._copy, "delete it")
        elif (folder / "results.json").exists():
            self.tensors, self._facts = _read(folder)
            self._facts["labelled"] = _labelled_hashes(folder, self._facts["result"])
        else:
            raise UserError(f"--init-from {folder} is not a finished run: give the folder of a training command that has ended")
        self.result, self.predictor = self._facts["result"], self._facts["predictor"]
        self.settings = recorded(self.result["settings"])
        self.known = cluster_names(self.result)[: self.result["n_old"]]
        self.old_classes = list(old_classes)
        self.labelled: list[str] | None = self._facts.get("labelled")  # hashes of images

    def described(self) -> dict[str, Any]:
        """What tables need to tell whether two first stages differ in more than their seeds."""
        return {key: self.result[key] for key in _DESCRIBING if key in self.result}

    def keep(self) -> None:
        """Copy the layers, so that the run can resume without the first stage's folder."""
        if not self._copy.exists():
            save(self._copy, self.tensors, self._facts)

    def _check_towers(self, settings: Common, weights: Mapping[str, str], precision: str) -> None:
        """A tail fits only the trunk that it was trained on. Fingerprints differ between precisions, and then names must do."""
        if settings.train_blocks != self.settings.train_blocks:
            raise UserError(f"--init-from {self.folder} trained other blocks: give --train-blocks {self.settings.train_blocks}")
        for setting in ("image_encoder", "text_encoder"):
            if setting not in weights or setting not in self.result["weights"]:
                continue
            theirs = getattr(self.settings, setting)
            if precision == self.result["precision"]:
                same = weights[setting] == self.result["weights"][setting]
            else:
                same = getattr(settings, setting) == theirs
            if not same:
                raise UserError(f"--init-from {self.folder} was trained on other weights: give {option(setting)} {theirs}")

    def _fits(self, name: str, layer: nn.Module) -> bool:
        if (
            isinstance(layer, ImagePrototype)
            and (head := self.predictor.get("head"))
            and head[1].get("residual") != layer.residual
        ):
            return False
        theirs = {key: tensor.shape for key, tensor in section(self.tensors, name).items()}
        return theirs == {key: tensor.shape for key, tensor in layer.state_dict().items()}

    def load_into(self, model: nn.Module, settings: Common, weights: Mapping[str, str], precision: str) -> None:
        """Load each layer that fits, whole. The others keep their usual start."""
        self._check_towers(settings, weights, precision)
        layers: dict[str, nn.Module] = {}
        for name, child in model.named_children():
            if name == "classifiers" and usual_classifiers(model):  # see `load_classes`
                continue
            if isinstance(child, nn.ModuleDict):
                layers |= {f"{name}.{modality}": layer for modality, layer in child.items()}
            elif child.state_dict() and not isinstance(child, Trunk):
                layers[name] = child

        taken = [name for name, layer in layers.items() if self._fits(name, layer)]
        for name in taken:
            layers[name].load_state_dict(section(self.tensors, name))
        parameters = dict(model.named_parameters(recurse=False))
        for name, parameter in parameters.items():
            if name in self.tensors and self.tensors[name].shape == parameter.shape:
                parameter.data.copy_(self.tensors[name])
                taken.append(name)
        say(f"from {self.folder}: {', '.join(taken)}")
        if others := [name for name in [*layers, *parameters] if name not in taken]:
            say(f"newly initialised, since that run has none that fit: {', '.join(others)}")

    def _places(self, guesses: Tensor, labels: Tensor, k_before: int, k: int) -> dict[int, int]:
        """The class of this run that continues each of that run's. guesses (N,): that run's classes for this run's pool.

        A known class goes by its name. A class that has got labels since continues the one that held most of those images.
        The others are new classes here, under their own numbers where those are free.
        """
        n_old = len(self.old_classes)
        places = {before: self.old_classes.index(name) for before, name in enumerate(self.known) if name in self.old_classes}
        free = [before for before in range(k_before) if before not in places]
        named_since = sorted(set(range(n_old)) - set(places.values()))
        known = labels >= 0
        counts = torch.bincount(labels[known] * k_before + guesses[known], minlength=n_old * k_before).view(n_old, k_before)
        shares = (counts / counts.sum(1, keepdim=True).clamp(min=1))[named_since][:, free].numpy()
        matches = zip(*linear_sum_assignment(shares, maximize=True), strict=True)
        for row, column in sorted(matches, key=lambda match: -shares[match]):
            lacks_room = k_before - len(places) > k - n_old
            if shares[row, column] > 0.5 or lacks_room:
                places[free[column]] = named_since[row]

        places |= {before: before for before in free if before not in places and before >= n_old}
        spare = sorted(set(range(n_old, k)) - set(places.values()))
        return places | dict(zip([before for before in free if before not in places], spare, strict=False))

    @torch.no_grad()
    def load_classes(self, classifiers: Mapping[str, Classifier], z: Tensor, labels: Tensor) -> dict[str, list[int]]:
        """Put each of that run's classes into these classifiers, if K has not fallen and the two runs share a known class.

        Returns the classes that each modality got.
        """
        stored = {modality: section(self.tensors, f"classifiers.{modality}") for modality in classifiers}
        k, k_before = len(classifiers["image"].gain), len(stored["image"].get("gain", ()))
        if not (0 < k_before <= k and set(self.known) & set(self.old_classes)):
            say(f"the classifiers start afresh: {self.folder} has none, or more classes, or no known class of this run")
            return {}

        before = Classifier(z.shape[1], k_before)
        before.load_state_dict(stored["image"])
        guesses = torch.cat([logits.argmax(1) for logits in before.in_blocks(z)])
        places = self._places(guesses, labels, k_before, k)
        taken = [modality for modality in classifiers if stored[modality]]
        for modality in taken:
            for name, parameter in classifiers[modality].named_parameters():
                parameter[list(places.values())] = stored[modality][name][list(places)].to(parameter.device)
        say(f"from {self.folder}: its {k_before} classes, beside {k - k_before} that start afresh")
        return dict.fromkeys(taken, sorted(places.values()))
