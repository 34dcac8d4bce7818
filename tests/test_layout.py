"""The package's layers, and how little a script loads."""

import ast
import graphlib
import re
import subprocess
import sys

from helpers import ROOT

PACKAGE = ROOT / "ssr2_vlc"
STAND_ALONE = ["losses", "rta", "models", "cluster", "data", "eval"]
COMMANDS = ["train_ssr2", "train_vlc", "discover", "predict", "figures"]
LAYERS = [  # the lowest first
    STAND_ALONE,
    ["settings", "system", "threads", "files", "store", "source", "removed", "encoders", "discovery"],
    ["training", "features", "inputs"],
    ["run", "storage", "upgrade"],
    ["baselines", "adaptive", "photos", "parsing", "dispatch"],
    COMMANDS,
]
FILES = {name: ROOT / f"{name}.py" for name in STAND_ALONE + COMMANDS}
FILES |= {".".join(file.relative_to(PACKAGE).with_suffix("").parts): file for file in PACKAGE.rglob("[!_]*.py")}


def imports(nodes):
    """Our modules that these statements import."""
    found = set()
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.startswith("ssr2_vlc"):
            parent = node.module.removeprefix("ssr2_vlc").lstrip(".")
            found |= {parent, *(f"{parent}.{alias.name}".lstrip(".") for alias in node.names)}
    return found & FILES.keys()


def tree(file):
    return ast.parse(file.read_bytes())


def layer(module):
    (index,) = (i for i, names in enumerate(LAYERS) if module.split(".")[0] in names)
    return index


def test_imports_go_down_the_layers_without_a_cycle():
    graph = {module: imports(ast.walk(tree(file))) for module, file in FILES.items()}
    assert {"losses", "run.experiment", "features.text"} <= graph["train_ssr2"]

    for module, imported in graph.items():
        assert all(layer(other) <= layer(module) and other not in COMMANDS for other in imported), module
    assert not any(graph[module] for module in STAND_ALONE)
    graphlib.TopologicalSorter(graph).prepare()


def test_the_lower_layers_name_no_baseline_and_not_our_recipe():
    named = re.compile(r"simgcd|selex|sskmeans|\bcms\b|\"(gcd|kmeans|ward)\"|adaptive|\brecipe", re.IGNORECASE)
    lower = [file for module, file in FILES.items() if 0 < layer(module) < len(LAYERS) - 2 and module != "upgrade"]
    assert [file.name for file in lower if named.search(file.read_text(encoding="utf-8"))] == []


def test_a_script_loads_each_file_under_one_name_and_no_library_of_models():
    code = "import sys, train_ssr2; [print(name, getattr(module, '__file__', '')) for name, module in list(sys.modules.items())]"
    lines = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True).stdout.splitlines()
    loaded = dict(line.split(" ", 1) for line in lines)
    ours = {name for name, file in loaded.items() if file.startswith(str(ROOT.resolve())) and "site-packages" not in file}
    assert ours and all(name.startswith("ssr2_vlc") for name in ours - {"train_ssr2"})
    assert not {"transformers", "timm", "clip"} & set(loaded)
