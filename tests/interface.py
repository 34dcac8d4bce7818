"""Describes a checkout's public names, arguments and flags. golden/interface.json is this of the released commit:

cd RELEASED_CHECKOUT && PYTHONPATH=. python PATH/TO/interface.py > interface.json
"""

import argparse
import ast
import contextlib
import importlib
import inspect
import json
import re
from pathlib import Path
from unittest import mock

SCRIPTS = ("train_ssr2", "train_vlc", "predict", "eval", "figures", "bench", "data")


def arguments(function):
    """Each as "name", or "name=default" where it has one."""
    written = []
    for name, parameter in inspect.signature(function).parameters.items():
        prefix = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        default = "" if parameter.default is parameter.empty else "=" + re.sub(r"<.*>", "…", repr(parameter.default))
        written.append(prefix + name + default)
    return " | ".join(written)


def flags(script):
    """Each flag of a script, with its choices."""
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse:
        with contextlib.suppress(SystemExit):
            importlib.import_module(script).main([])
        actions = parse.call_args.args[0]._actions
    return {name: " ".join(action.choices or ()) for action in actions for name in action.option_strings or [action.dest]}


def _defined(body):
    for node in body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            names = (name for name in ast.walk(node) if isinstance(name, ast.Name))
            yield from (name.id for name in names if isinstance(name.ctx, ast.Store) and name.id[0].isupper())


def names(file):
    """A module's own public names, with "Class.method" too, and the arguments of those that take any."""
    module, found = importlib.import_module(file.stem), {}
    for name in _defined(ast.parse(file.read_bytes()).body):
        if name.startswith("_"):
            continue
        value = getattr(module, name)
        own = inspect.isfunction(value) or (inspect.isclass(value) and value.__module__ == file.stem)
        found[name] = arguments(value) if own and not (inspect.isclass(value) and issubclass(value, Exception)) else None
        for member in vars(value) if own and inspect.isclass(value) else ():
            if not member.startswith("_") and member not in getattr(value, "_fields", ()):
                attribute = getattr(value, member)
                found[f"{name}.{member}"] = arguments(attribute) if inspect.isroutine(attribute) else None
    return found


if __name__ == "__main__":
    modules = {file.stem: names(file) for file in sorted(Path().glob("*.py"))}
    print(json.dumps({"modules": modules, "flags": {script: flags(script) for script in SCRIPTS}}, indent=1, ensure_ascii=False))
