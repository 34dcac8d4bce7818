"""--init-from: starting from another run's trained layers."""

from collections.abc import Sequence
from pathlib import Path

from torch import nn

from backend import Backend
from console import say
from run import CHECKPOINT, RETRAIN, RunError, cluster_names, load, read_json, section
from settings import option, restore


class EarlierRun:
    """A finished run. `old_classes` are those of the run that starts from it."""

    def __init__(self, folder: Path, old_classes: Sequence[str]) -> None:
        if not (folder / "results.json").exists():
            raise RunError(f"--init-from {folder} is not a finished run: give the folder of a training command that has ended")
        self.folder = folder
        self.result = read_json(folder / "results.json")
        self.settings = restore(self.result["settings"])
        self.same_classes = cluster_names(self.result)[: self.result["n_old"]] == list(old_classes)
        tensors = load(folder / CHECKPOINT, RETRAIN)[0]
        self.tensors = section(tensors, "model.best") or section(tensors, "model")

    def _check_towers(self, backend: Backend) -> None:
        """A tail fits only the trunk that it was trained on. Fingerprints differ between precisions, and then names must do."""
        for setting in ("image_encoder", "text_encoder"):
            if setting not in backend.weights or setting not in self.result["weights"]:
                continue
            theirs = getattr(self.settings, setting)
            if backend.precision == self.result["precision"]:
                same = backend.weights[setting] == self.result["weights"][setting]
            else:
                same = getattr(backend.settings, setting) == theirs
            if not same:
                raise RunError(f"--init-from {self.folder} was trained on other weights: give {option(setting)} {theirs}")

    def _fits(self, name: str, layer: nn.Module, backend: Backend) -> bool:
        if name.startswith("classifiers.") and not self.same_classes:
            return False
        if name == "image" and backend.settings.residual_attention != self.settings.residual_attention:
            return False
        theirs = {key: tensor.shape for key, tensor in section(self.tensors, name).items()}
        return theirs == {key: tensor.shape for key, tensor in layer.state_dict().items()}

    def load_into(self, model: nn.Module, backend: Backend) -> set[str]:
        """Load each layer that fits, whole, and return their names. The others keep their usual start."""
        self._check_towers(backend)
        layers: dict[str, nn.Module] = {}
        for name, child in model.named_children():
            if isinstance(child, nn.ModuleDict):
                layers |= {f"{name}.{modality}": layer for modality, layer in child.items()}
            elif child.state_dict():
                layers[name] = child

        taken = [name for name, layer in layers.items() if self._fits(name, layer, backend)]
        for name in taken:
            layers[name].load_state_dict(section(self.tensors, name))
        say(f"from {self.folder}: {', '.join(taken)}")
        if others := [name for name in layers if name not in taken]:
            say(f"starting afresh, since that run has none that fit: {', '.join(others)}")
        return set(taken)
