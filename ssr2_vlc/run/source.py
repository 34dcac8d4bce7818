"""Which code a run was made with."""

import ast
import functools
import hashlib
import subprocess
import sys
from pathlib import Path

from ssr2_vlc.parsing import BASELINES, ROOT

STAND_ALONE = ("losses", "rta", "models", "cluster", "data", "eval")
COMMANDS = ("train_ssr2", "train_vlc", "discover", "predict", "figures")  # which a wheel has inside the package


@functools.cache
def commit() -> str | None:
    """The checkout's commit, or None for a copy that is not one."""
    if not (ROOT / ".git").exists():
        return None
    described = subprocess.run("git describe --always --dirty --abbrev=12", shell=True, cwd=ROOT, capture_output=True, text=True)
    return described.stdout.strip() or None


class _WithoutDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else node


@functools.cache
def _essence(file: Path) -> str:
    return ast.unparse(_WithoutDocstrings().visit(ast.parse(file.read_bytes())))


def _library() -> set[Path]:
    package = BASELINES.parent
    files = {*package.glob("*/*.py"), *(ROOT / f"{name}.py" for name in STAND_ALONE)}
    files |= {file for file in package.glob("*.py") if file.stem not in COMMANDS}
    return {file for file in files if file.parent != BASELINES}


def _loaded_from(folder: Path) -> set[Path]:
    """The files of the modules that Python has found in this folder."""
    paths = [folder.joinpath(*name.split(".")) for name in list(sys.modules)]
    return {file for path in paths for file in (Path(f"{path}.py"), path / "__init__.py") if file.is_file()}


@functools.cache
def code_hash(method: Path) -> str:
    """Of the method's file, the library, and every module that has been imported from beside the method or the commands.

    Comments, docstrings and layout do not count.
    """
    files = {method} | _library()
    for folder in {method.parent, ROOT}:
        files |= _loaded_from(folder)
    sources = {_essence(file) for file in files} - {""}
    return hashlib.sha256(repr(sorted(sources)).encode()).hexdigest()[:8]
