"""Build hooks that turn the flat checkout into the package `ssr2_vlc`, so that no top-level `data` or `eval` gets installed."""

import re
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

PACKAGE = "ssr2_vlc"


class Requirements(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        lines = (Path(self.root) / "requirements.txt").read_text().splitlines()
        metadata["dependencies"] = [requirement for line in lines if (requirement := line.split("#")[0].strip())]


class RelativeImports(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.scratch = tempfile.TemporaryDirectory()
        root, package = Path(self.root), Path(self.scratch.name)
        modules = [file for file in root.glob("*.py") if file.name != "bench.py"]
        sibling = "|".join(file.stem for file in modules)
        for file in modules:
            source = re.sub(rf"^from ({sibling}) import", r"from .\1 import", file.read_text(encoding="utf-8"), flags=re.M)
            source = re.sub(rf"^import ({sibling})\b", r"from . import \1", source, flags=re.M)
            (package / file.name).write_text(source, encoding="utf-8")
        (package / "__init__.py").touch()
        build_data["force_include"] |= {str(package): PACKAGE, str(root / "assets"): f"{PACKAGE}/assets"}

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
