"""Build hooks: the requirements come from requirements.txt, and a wheel gets the top-level files inside its package."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

TOP_LEVEL = "train_ssr2 train_vlc discover predict figures losses rta models cluster data eval"


class Requirements(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        lines = (Path(self.root) / "requirements.txt").read_text().splitlines()
        metadata["dependencies"] = [requirement for line in lines if (requirement := line.split("#")[0].strip())]


class TopLevelFiles(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version != "editable":  # which finds them in the checkout
            build_data["force_include"] |= {f"{name}.py": f"ssr2_vlc/{name}.py" for name in TOP_LEVEL.split()}
