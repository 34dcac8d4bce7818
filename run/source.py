"""Which code a run was made with. The wheel's build reads this file too, so it imports only the standard library."""

import ast
import functools
import hashlib
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path

ROOT = Path(__file__).parent.parent
# The flags' values are recorded anyway, and the report changes no score.
NOT_HASHED = ("settings/flags.py", "settings/presets.py", "settings/parsing.py", "settings/idle.py", "report")


def commit() -> str | None:
    """The checkout's commit, or None for a copy that is not one."""
    if not (ROOT / ".git").exists():
        return None
    described = subprocess.run("git describe --always --dirty --abbrev=12", shell=True, cwd=ROOT, capture_output=True, text=True)
    return described.stdout.strip() or None


def module_files(root: Path, name: str) -> list[Path]:
    """A top-level module is one file, or a folder of them."""
    if (root / name / "__init__.py").is_file():
        return sorted((root / name).rglob("*.py"))
    return [file for file in [root / f"{name}.py"] if file.is_file()]


def _imported(file: Path) -> Iterator[str]:
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.ImportFrom) and node.module:
            yield node.module.split(".")[0]
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from (alias.name.split(".")[0] for alias in node.names)


def reachable(root: Path, scripts: Iterable[Path]) -> list[Path]:
    """The scripts, and every file under `root` that they import, directly or not."""
    found = set(scripts)
    waiting = list(found)
    while waiting:
        for name in _imported(waiting.pop()):
            new = set(module_files(root, name)) - found
            found |= new
            waiting += new
    return sorted(found)


class _Essence(ast.NodeTransformer):
    """Drops docstrings, and the dots that the wheel's build puts into imports."""

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        return ast.ImportFrom(node.module, node.names, 0) if node.module else ast.Import(node.names)


@functools.cache
def source_hash(script: Path) -> str:
    """A hash of the code that a script runs. Comments, docstrings and layout do not count."""
    passed_over = [ROOT / name for name in NOT_HASHED]
    files = [file for file in reachable(ROOT, [script]) if not any(map(file.is_relative_to, passed_over))]
    sources = sorted(ast.unparse(_Essence().visit(ast.parse(file.read_bytes()))) for file in files)
    return hashlib.sha256(repr(sources).encode()).hexdigest()[:8]
