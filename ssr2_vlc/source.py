"""Which code a run was made with."""

import ast
import functools
import hashlib
import subprocess
from collections.abc import Iterator
from pathlib import Path

import ssr2_vlc
from ssr2_vlc.config import Settings

ROOT = Path(ssr2_vlc.__path__[-1])  # the folder of the commands
# These change no number. Of the presets a run records its values anyway, and its own method's rules are hashed apart.
NEVER_HASHED = (
    "config.presets",
    "outputs.naming",
    "outputs.report",
    "outputs.writing",
    "photos.exporting",
    "runs",
    "source",
    "upgrade",
)


@functools.cache
def commit() -> str | None:
    """The checkout's commit, or None for a copy that is not one."""
    if not (ROOT / ".git").exists():
        return None
    described = subprocess.run("git describe --always --dirty --abbrev=12", shell=True, cwd=ROOT, capture_output=True, text=True)
    return described.stdout.strip() or None


class _Essence(ast.NodeTransformer):
    """Drops docstrings, and the declarations of flags."""

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST | None:
        return None if node.value and ast.unparse(node.value).startswith("flag(") else node


@functools.cache
def _parse(text: str) -> tuple[str, list[ast.Import | ast.ImportFrom]]:
    """A file's essence, and its import statements."""
    tree = _Essence().visit(ast.parse(text.partition("\n# Tables\n")[0]))  # eval.py's tables only show numbers
    return ast.unparse(tree), [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]


def file_of(module: str) -> Path | None:
    """A module of the package, or a user's own beside the commands. Its name is given without `ssr2_vlc.`."""
    paths = [Path(folder, *module.split(".")) for folder in ssr2_vlc.__path__]
    return next((file for path in paths for file in (path / "__init__.py", path.with_suffix(".py")) if file.is_file()), None)


def imports(module: str) -> Iterator[str]:
    """Our modules that this one imports."""
    file = file_of(module)
    assert file
    package = module.split(".") if file.name == "__init__.py" else module.split(".")[:-1]
    for node in _parse(file.read_text(encoding="utf-8"))[1]:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if file_of(alias.name) and alias.name != "ssr2_vlc")
        elif node.level or str(node.module).startswith("ssr2_vlc") or file_of(str(node.module)):
            parent = package[: len(package) + 1 - node.level] if node.level else []
            parent += [part for part in (node.module or "").split(".") if part not in ("", "ssr2_vlc")]
            for alias in node.names:
                child = ".".join([*parent, alias.name])
                yield child if file_of(child) else ".".join(parent)


@functools.cache
def _hash(script: str, unused: tuple[str, ...], rules: object = None) -> str:
    sources, waiting = dict[str, str](), [script]
    while waiting:
        module = waiting.pop()
        if (file := file_of(module)) and module not in sources and not module.startswith(NEVER_HASHED + unused):
            sources[module] = _parse(file.read_text(encoding="utf-8"))[0]
            waiting += imports(module)
    return hashlib.sha256(repr([rules, *sorted(sources.values())]).encode()).hexdigest()[:8]


def code_hash(settings: Settings) -> str:
    """A hash of the code that can change this run's numbers. Comments, docstrings and layout do not count."""
    unused: tuple[str, ...] = ()
    if settings.dataset:
        unused += ("photos",)
    if not settings.previous:
        unused += ("outputs.previous",)
    if settings.script == "discover":
        return _hash("discover", unused, settings.rules)
    if not settings.uses_discovery:
        unused += ("adaptive", "discovery")
    return _hash(f"train_{settings.script}", unused, settings.rules)
