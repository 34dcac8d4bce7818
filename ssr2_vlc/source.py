"""Which code a run was made with: its commit, and hashes in which comments, docstrings and layout do not count."""

import ast
import functools
import hashlib
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path

import ssr2_vlc

PACKAGE = Path(__file__).resolve().parent
ROOT = Path(ssr2_vlc.__path__[-1]).resolve()  # the folder of the commands, which in a wheel is the package's
BASELINES = PACKAGE / "baselines"
STAND_ALONE = {ROOT / f"{name}.py" for name in ("losses", "rta", "models", "cluster", "data", "eval")}
COMMANDS = {ROOT / f"{name}.py" for name in ("train_ssr2", "train_vlc", "discover", "predict", "figures")}


@functools.cache
def commit() -> str | None:
    """The checkout's commit, or None for a copy that is not one."""
    if not (ROOT / ".git").exists():
        return None
    described = subprocess.run("git describe --always --dirty --abbrev=12", shell=True, cwd=ROOT, capture_output=True, text=True)
    return described.stdout.strip() or None


class _WithoutDocstrings(ast.NodeTransformer):
    def __init__(self) -> None:
        self.modules: list[str] = []  # the dotted names that its imports may mean

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else node

    def visit_Import(self, node: ast.Import) -> ast.AST:
        self.modules += [alias.name for alias in node.names]
        return node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        parent = "." * node.level + (f"{node.module}." if node.module else "")
        self.modules += [parent + alias.name for alias in node.names]
        return node


@functools.cache
def _parse(file: Path) -> tuple[str, list[str]]:
    """The file's code in a normal form, and the modules that it imports."""
    transformer = _WithoutDocstrings()
    return ast.unparse(transformer.visit(ast.parse(file.read_bytes()))), transformer.modules


def _imported_by(file: Path, beside: Path) -> Iterator[Path]:
    """Those of its imports that are in the package, among the commands, or in the folder `beside`."""
    for module in _parse(file)[1]:
        parts = module.lstrip(".").split(".")
        folders = [beside, ROOT]
        if dots := len(module) - len(module.lstrip(".")):
            folders = [file.parents[dots - 1]]
        elif parts[0] == "ssr2_vlc":
            folders, parts = [PACKAGE, ROOT], parts[1:]
        for path in (folder.joinpath(*parts[:count]) for folder in folders for count in range(1, len(parts) + 1)):
            yield from filter(Path.is_file, [Path(f"{path}.py"), path / "__init__.py"])


def _with_imports(files: Iterable[Path], beside: Path) -> set[Path]:
    found, waiting = set[Path](), set(files)
    while waiting:
        found |= waiting
        waiting = {imported for file in waiting for imported in _imported_by(file, beside)} - found
    return found


def _hash(files: Iterable[Path]) -> str:
    sources = {_parse(file)[0] for file in files} - {""}
    return hashlib.sha256(repr(sorted(sources)).encode()).hexdigest()[:8]


@functools.cache
def _library() -> set[Path]:
    """The package's files that are no method's."""
    files = {file for file in PACKAGE.rglob("*.py") if file.parent != BASELINES}
    return files - STAND_ALONE - COMMANDS


def library_hash() -> str:
    """Of the package's files that are no method's. Every release changes it, since it covers the version."""
    return _hash(_library())


@functools.cache
def code_hash(*files: Path) -> str:
    """Of the library, the stand-alone files, these files, and all that they import from beside them or beside the commands."""
    return _hash(_with_imports({*files, *_library(), *STAND_ALONE}, files[0].parent if files else ROOT))
