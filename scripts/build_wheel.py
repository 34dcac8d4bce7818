"""Build hooks that turn the flat checkout into the package `ssr2_vlc`, so that no top-level `data` or `eval` gets installed."""

import ast
import runpy
import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.metadata.plugin.interface import MetadataHookInterface

PACKAGE = "ssr2_vlc"
# The wheel holds these and what they import.
SCRIPTS = ("train_ssr2.py", "train_vlc.py", "discover.py", "predict.py", "eval.py", "figures.py")


def _relative(node: ast.Import | ast.ImportFrom, siblings: Collection[str], depth: int) -> str:
    """The statement with its imports of sibling modules made relative, on one line; or nothing, if it has none."""
    dots = "." * depth
    if isinstance(node, ast.ImportFrom):
        if node.level == 0 and str(node.module).split(".")[0] in siblings:
            return ast.unparse(ast.ImportFrom(node.module, node.names, depth))
        return ""
    if not any(alias.name.split(".")[0] in siblings for alias in node.names):
        return ""
    statements = []
    for alias in node.names:
        parent, _, child = alias.name.rpartition(".")
        if alias.name.split(".")[0] not in siblings:
            statements.append(f"import {ast.unparse(alias)}")
        elif parent and not alias.asname:
            raise ValueError(f"write `from {parent} import {child}` instead of `import {alias.name}`")
        else:
            statements.append(f"from {dots}{parent} import {ast.unparse(ast.alias(child, alias.asname))}")
    return "; ".join(statements)


def with_relative_imports(source: bytes, siblings: Collection[str], depth: int) -> bytes:
    """`depth` is 1 for a top-level file, and 2 for one in a folder."""
    lines = source.splitlines(keepends=True)
    imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
    for node in sorted(imports, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        if statement := _relative(node, siblings, depth):
            first, last = node.lineno - 1, (node.end_lineno or node.lineno) - 1
            lines[first : last + 1] = [lines[first][: node.col_offset] + statement.encode() + lines[last][node.end_col_offset :]]
    return b"".join(lines)


class Requirements(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        lines = (Path(self.root) / "requirements.txt").read_text().splitlines()
        metadata["dependencies"] = [requirement for line in lines if (requirement := line.split("#")[0].strip())]


class RelativeImports(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.scratch = tempfile.TemporaryDirectory()
        root, package = Path(self.root), Path(self.scratch.name)
        reachable = runpy.run_path(str(root / "run" / "source.py"))["reachable"]
        modules = [file.relative_to(root) for file in reachable(root, [root / name for name in SCRIPTS])]
        siblings = {module.parts[0].removesuffix(".py") for module in modules}
        for module in modules:
            (package / module).parent.mkdir(parents=True, exist_ok=True)
            (package / module).write_bytes(with_relative_imports((root / module).read_bytes(), siblings, len(module.parts)))
        for file in (root / "report").glob("page.*"):
            shutil.copy(file, package / "report")
        (package / "__init__.py").touch()
        build_data["force_include"] |= {str(package): PACKAGE, str(root / "assets"): f"{PACKAGE}/assets"}

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.scratch.cleanup()
