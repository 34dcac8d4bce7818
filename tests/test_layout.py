"""The package's layers, and how little a script loads."""

import graphlib
import subprocess
import sys

from helpers import ROOT

from ssr2_vlc import source

STAND_ALONE = ["losses", "rta", "models", "cluster", "data", "eval"]
COMMANDS = ["train_ssr2", "train_vlc", "discover", "predict", "figures"]
LAYERS = [  # the lowest first
    STAND_ALONE,
    ["config", "system", "files", "images", "tables", "splits", "datasets", "encoders", "discovery", "fusion"],
    ["features", "photos", "runs", "earlier", "source", "upgrade"],
    ["training", "baselines", "adaptive"],
    ["experiment", "selection", "sorting", "trained", "outputs"],
    COMMANDS,
]


def layer(module):
    (index,) = (i for i, names in enumerate(LAYERS) if module.split(".")[0] in names)
    return index


def test_the_top_level_holds_the_commands_the_stand_alone_files_and_one_package():
    assert {file.stem for file in ROOT.glob("*.py")} == {*STAND_ALONE, *COMMANDS, "bench"}
    assert [file.parent.name for file in ROOT.glob("*/__init__.py")] == ["ssr2_vlc"]


def test_imports_go_down_the_layers_without_a_cycle():
    in_package = [".".join(file.relative_to(ROOT / "ssr2_vlc").with_suffix("").parts) for file in ROOT.glob("ssr2_vlc/**/*.py")]
    modules = [name.removesuffix(".__init__") for name in in_package if name != "__init__"] + STAND_ALONE + COMMANDS
    graph = {module: set(source.imports(module)) for module in modules}
    assert {"losses", "experiment", "features.text"} <= graph["train_ssr2"] and "features" in graph["features.retriever"]

    for module, imported in graph.items():
        assert all(layer(other) <= layer(module) and other not in COMMANDS for other in imported), module
    assert not any(graph[module] for module in STAND_ALONE)
    graphlib.TopologicalSorter(graph).prepare()

    # Nor do two folders need each other.
    by_folder = {module.split(".")[0]: set() for module in modules}
    for module, imported in graph.items():
        by_folder[module.split(".")[0]] |= {other.split(".")[0] for other in imported} - {module.split(".")[0]}
    graphlib.TopologicalSorter(by_folder).prepare()


def test_a_script_loads_few_files_each_under_one_name_and_no_slow_library():
    code = "import sys, train_ssr2; [print(name, getattr(module, '__file__', '')) for name, module in list(sys.modules.items())]"
    lines = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True).stdout.splitlines()
    loaded = dict(line.split(" ", 1) for line in lines)
    ours = {name for name, file in loaded.items() if file.startswith(str(ROOT.resolve())) and "site-packages" not in file}
    assert ours and all(name.startswith("ssr2_vlc") for name in ours - {"train_ssr2"})
    assert not {"ssr2_vlc.outputs.report", "ssr2_vlc.photos", "sklearn", "scipy", "transformers", "clip", "jinja2"} & set(loaded)
