"""GCD's measures and, as a script, tables of mean ± std over runs.

    python eval.py runs/*                                   # All, Old and New, beside the published figures
    python eval.py runs/* --format latex --columns all,nmi,k,baseline.all
    python eval.py runs/* --format latex --wide             # for a paper: datasets as columns, the best in bold

Runs share a row only if they differ in nothing but the seed, not even in their code. std is the sample standard deviation.
"""

import argparse
import csv
import functools
import glob
import io
import itertools
import json
import os
import re
import shlex
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

_HERE = Path(__file__).parent  # a checkout, or the installed package
PUBLISHED = _HERE / ("" if (_HERE / "__init__.py").exists() else "ssr2_vlc") / "published.csv"
FORMAT = 4  # the newest results.json that this file reads
HIGHER_IS_BETTER = ("all", "old", "new", "nmi", "ari", "rho", "variance_ratio", "silhouette")
OF_THE_SPLIT = ("known_classes", "old_classes", "labelled_share", "split_seed", "split", "inductive")  # flags
NO_ABLATION = {  # the flags that leave a method what it is, so that its published figure can stand beside the run
    *("preset", "image_encoder", "text_encoder", "retriever", "captions", "gelu", "preprocessing", "precision", "patches"),
    *("views", "typos", "epochs", "batch_size", "lr", "encoder_lr", "train_blocks", "entropy_weight", "start", "recipe"),
    *("curves", "vocabulary", "k_rule", "num_classes", "inductive"),
}
POOL_SIZES = {  # for runs up to format 3, which do not record whether their benchmark was whole
    **{"cifar10": 50_000, "cifar100": 50_000, "imagenet100": 127_115, "imagenet1k": 1_281_167, "cub": 5_994},
    **{"scars": 8_144, "aircraft": 6_667, "herbarium19": 34_225, "pets": 3_680, "flowers": 1_020},
}
TITLES = {  # as a paper writes them
    **{"ssr2": "SSR²-GCD", "textgcd": "TextGCD", "vlc": "VLC", "gcd": "GCD", "simgcd": "SimGCD", "cms": "CMS", "selex": "SelEx"},
    **{"kmeans": "k-means", "sskmeans": "semi-supervised k-means", "ward": "Ward", "cub": "CUB", "scars": "Stanford Cars"},
    **{"cifar10": "CIFAR-10", "cifar100": "CIFAR-100", "imagenet100": "ImageNet-100", "imagenet1k": "ImageNet-1K"},
    **{"aircraft": "Aircraft", "herbarium19": "Herbarium 19", "pets": "Pets", "flowers": "Flowers"},
    **{"all": "All", "old": "Old", "new": "New", "nmi": "NMI", "ari": "ARI", "k": "K"},
}
DINO = "facebook/dino-vitb16"
KNOWN_WEIGHTS = {  # the models that the papers use, by the fingerprints of their last blocks
    "7ff1f8a501d0ac75": "ViT-B/16",
    "42a9aa6e6f168e5d": "ViT-L/14",
    "4bdefcec8546ea2c": DINO,
    "cb6427e9803ba886": "facebook/dinov2-base",
}
Result = dict[str, Any]


def _vectors(**arrays: ArrayLike) -> list[np.ndarray]:
    """As arrays (N,) of one length above 0."""
    vectors = [np.asarray(x) for x in arrays.values()]
    if any(x.ndim != 1 or x.shape != vectors[0].shape or not x.size for x in vectors):
        got = ", ".join(f"{name} {x.shape}" for name, x in zip(arrays, vectors, strict=True))
        raise ValueError(f"expected the shape (N,), with one N above 0, but got {got}")
    return vectors


def _rows_and_labels(z: ArrayLike, labels: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    z, labels = np.asarray(z), np.asarray(labels)
    if z.ndim != 2 or labels.shape != z.shape[:1]:
        raise ValueError(f"expected one label (N,) for each row (N, d), but got labels {labels.shape} for rows {z.shape}")
    return z, labels


def are_right(labels: ArrayLike, predictions: ArrayLike) -> np.ndarray:
    """Which images (N,) are in their class's cluster, under one Hungarian match of clusters to classes over all of them.

    Images of surplus clusters count as wrong.
    """
    from scipy.optimize import linear_sum_assignment  # these libraries take longer to import than a table takes to make

    classes, clusters = (np.unique(x, return_inverse=True)[1] for x in _vectors(labels=labels, predictions=predictions))
    size = max(classes.max(), clusters.max()) + 1
    counts = np.bincount(clusters * size + classes, minlength=size * size).reshape(size, size)
    return linear_sum_assignment(counts, maximize=True)[1][clusters] == classes


def all_old_new(right: ArrayLike, is_old: ArrayLike) -> dict[str, float | None]:
    """The mean of `right` (N,) in percent, over all, the old and the new entries; None where there is none."""
    right, old = _vectors(right=right, is_old=np.asarray(is_old, dtype=bool))
    parts = {"all": right, "old": right[old], "new": right[~old]}
    return {name: 100 * float(part.mean()) if len(part) else None for name, part in parts.items()}


def cluster_accuracy(labels: ArrayLike, predictions: ArrayLike, is_old: ArrayLike) -> tuple[float, float, float]:
    """(All, Old, New) in percent, of `are_right`. All three arguments are (N,). Old or New is NaN if it has no image."""
    labels, predictions, is_old = _vectors(labels=labels, predictions=predictions, is_old=is_old)
    shares = all_old_new(are_right(labels, predictions), is_old).values()
    overall, on_old, on_new = (float("nan") if share is None else share for share in shares)
    return overall, on_old, on_new


def scores(labels: ArrayLike, predictions: ArrayLike, is_old: ArrayLike) -> dict[str, float | None]:
    """All, Old, New, NMI and ARI, each in percent; None where there is no image to score."""
    from sklearn import metrics

    labels, predictions, is_old = _vectors(labels=labels, predictions=predictions, is_old=is_old)
    nmi, ari = metrics.normalized_mutual_info_score(labels, predictions), metrics.adjusted_rand_score(labels, predictions)
    return all_old_new(are_right(labels, predictions), is_old) | {"nmi": 100 * float(nmi), "ari": 100 * float(ari)}


def same_class(neighbours: ArrayLike, labels: ArrayLike, rows: np.ndarray | None = None) -> float | None:
    """The share of a graph's edges that join two images of one class. neighbours: k indices for each image, or each of `rows`."""
    labels = np.asarray(labels)
    neighbours, own = _rows_and_labels(neighbours, labels if rows is None else labels[rows])
    if not neighbours.size:
        return None
    return float((labels[neighbours] == own[:, None]).mean())


def consistency(z: ArrayLike, labels: ArrayLike, k: int = 10, rows: np.ndarray | None = None) -> float | None:
    """ρ, by our definition: `same_class` of the cosine k-nearest-neighbour graph of unit rows z (N, d).

    With `rows` only their edges count. Their neighbours are still sought among all N, since within a sample of many classes
    most images would have no k classmates.
    """
    z, labels = _rows_and_labels(z, labels)
    rows = np.arange(len(z)) if rows is None else rows
    k = min(k, len(z) - 1)
    neighbours = []
    for block in np.array_split(rows, 1 + len(rows) * len(z) // 2**25):
        distance = -(z[block] @ z.T)
        distance[np.arange(len(block)), block] = np.inf
        neighbours.append(np.argpartition(distance, k, axis=1)[:, :k].copy())
    return same_class(np.concatenate(neighbours), labels, rows)


def _by_class(z: np.ndarray, labels: np.ndarray) -> Iterator[np.ndarray]:
    return (z[labels == label].astype(np.float64) for label in np.unique(labels))


def variance_ratio(z: ArrayLike, labels: ArrayLike) -> float:
    """The variance between classes over that within them, each summed over dimensions and images."""
    z, labels = _rows_and_labels(z, labels)
    mean = z.mean(0, dtype=np.float64)
    between = within = 0.0
    for members in _by_class(z, labels):
        between += len(members) * float(((members.mean(0) - mean) ** 2).sum())
        within += float(((members - members.mean(0)) ** 2).sum())
    return between / max(within, 1e-12)


def effective_rank(z: ArrayLike, labels: ArrayLike) -> float | None:
    """The mean over the classes of exp(H(σ/Σσ)), with σ the singular values of a class's rows of z (N, d) (Roy and Vetterli).

    It is 1 if a class is one point, and at most the class's size or d. None for no rows.
    """
    from scipy.special import entr

    ranks = []
    for members in _by_class(*_rows_and_labels(z, labels)):
        singular_values = np.linalg.svd(members, compute_uv=False)
        shares = singular_values / max(singular_values.sum(), 1e-12)
        ranks.append(np.exp(entr(shares).sum()))
    return float(np.mean(ranks)) if ranks else None


def _silhouette(z: np.ndarray, labels: np.ndarray, rows: np.ndarray) -> float | None:
    """The mean silhouette of `rows` among all N. Under cosine distance a class's mean gives the mean distance to its images."""
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    if not 1 < len(sizes) < len(z):
        return None
    distance = 1 - z[rows] @ np.stack([members.mean(0) for members in _by_class(z, labels)]).T  # (rows, classes)
    own_class = np.arange(len(rows)), classes[rows]
    size = sizes[classes[rows]]
    own = distance[own_class] * size / np.maximum(size - 1, 1)
    distance[own_class] = np.inf
    other = distance.min(1)
    return float(((other - own) / np.maximum(own, other).clip(min=1e-6) * (size > 1)).mean())


def measures(z: ArrayLike, labels: ArrayLike, rows: np.ndarray | None = None) -> dict[str, float | None]:
    """How well unit rows z (N, d) keep classes apart. Time grows as N², unless ρ and the silhouette are averaged over `rows`."""
    z, labels = _rows_and_labels(z, labels)
    rows = np.arange(len(z)) if rows is None else rows
    return {
        "rho": consistency(z, labels, rows=rows),
        "variance_ratio": variance_ratio(z, labels),
        "silhouette": _silhouette(z, labels, rows),
    }


# Tables


def print_in_utf8() -> None:
    """Windows would write redirected output in a code page that lacks most letters."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")


def expanded(paths: Iterable[Path | str]) -> list[str]:
    """Windows' shells leave a pattern such as runs/* to the program."""
    found = []
    for path in map(str, paths):
        matches = [] if os.path.exists(path) else sorted(glob.glob(path))
        found += matches or [path]
    return found


def read_runs(folders: Iterable[Path | str]) -> list[Result]:
    """The finished runs' results. The others are named on standard error."""
    results = []
    for folder in dict.fromkeys(folder.resolve() for folder in map(Path, expanded(folders)) if not folder.is_file()):
        try:
            result = json.loads((folder / "results.json").read_bytes())
            if result["format"] > FORMAT:
                sys.exit(f"error: {folder} has format {result['format']} and this release reads up to {FORMAT}: upgrade")
            if result["settings"].get("recipe") == "adaptive":  # it is ours, and is named even where a preset chose it
                result["changes"]["recipe"] = "adaptive"
            results.append(result | {"folder": folder})
        except FileNotFoundError:
            print(f"{'unfinished' if folder.is_dir() else 'no such run'}: {folder}", file=sys.stderr)
        except (ValueError, KeyError, TypeError):
            sys.exit(f"error: {folder / 'results.json'} is damaged: delete it, and give the training command again")
    if not results:
        sys.exit("error: none of these is a finished run: give the runs' own folders, as in runs/*")
    return results


def code(result: Result) -> str:
    """The hash of the source that a run was trained with."""
    return result.get("code", "unrecorded")


def mix_code(results: Iterable[Result]) -> list[Result]:
    """The runs as if one version of the code had made them all."""

    def mixed(result: Result) -> Result:
        first_stage = {"first_stage": mixed(result["first_stage"])} if "first_stage" in result else {}
        return result | {"code": ""} | first_stage

    return list(map(mixed, results))


def mix_splits(results: Iterable[Result]) -> list[Result]:
    """The runs as if each --split-seed were a further seed on one split. A seed is then written "split seed/seed"."""

    def mixed(result: Result) -> Result:
        settings = result["settings"]
        if not settings["dataset"] or settings.get("split") or "contents" not in result:
            return result | {"seed": str(result["seed"])}
        images = f"any draw from {result.get('pool') or [settings['dataset'], settings['data_root']]}"
        return result | {
            "seed": f"{settings.get('split_seed', 0)}/{result['seed']}",
            "settings": settings | {"split_seed": "several"},
            "changes": result["changes"] | {"split_seed": "several"},
            "contents": result["contents"] | {"images": images, "validation": ""},
        }

    return list(map(mixed, results))


def _option(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def _facts(result: Result, recorded: Iterable[str], by_content: bool = True) -> dict[str, Any]:
    """All but the seed that makes a run what it is, each under a name for people. recorded: the settings that count.

    A file counts by its content, or else by its path.
    """
    contents = result.get("contents", {}) if by_content else {}
    names = {*recorded, *result["changes"]} - {"seed", "gelu"}  # the weights' fingerprints tell the GELUs apart
    facts = {"name": result.get("name", ""), "code": code(result), "images": result["data"]}
    facts |= {_option(name): result["settings"].get(name) for name in sorted(names)}
    facts["given flags"] = " ".join(map(_option, sorted(result["changes"].keys() - contents.keys())))
    facts |= {_option(name) if name in result["settings"] else name: content for name, content in contents.items()}
    for name, trunk in result["weights"].items():
        facts[f"weights of {_option(name)}"] = trunk
    if contents and (first := result.get("first_stage")):  # each seed may have its own
        facts["--init-from"] = ""
        facts |= {f"first stage's {name}": fact for name, fact in _facts(first, first["settings"]).items()}
    return facts


def _key(facts: dict[str, Any]) -> str:
    return json.dumps(facts, sort_keys=True)


def group(results: Iterable[Result]) -> list[list[Result]]:
    """Runs with the same name, settings, data, weights and code, wherever their files were. Each gains its "facts".

    A seed counts once, however many folders hold it. A flag that only some of a method's runs record was added or removed
    between them, and counts only where it was changed. A run that records no contents joins those that had the same paths.
    """
    results = list(results)
    recorded_by_all: dict[tuple[str, str], set[str]] = {}
    for result in results:
        names = set(result["settings"])
        recorded_by_all.setdefault((result["settings"]["method"], code(result)), names).intersection_update(names)

    def facts(result: Result, by_content: bool = True) -> dict[str, Any]:
        return _facts(result, recorded_by_all[result["settings"]["method"], code(result)], by_content)

    at_paths = {_key(facts(result, False)): facts(result) for result in results if "contents" in result}
    groups: dict[str, dict[int, Result]] = {}
    for result in results:
        run = result | {"facts": at_paths.get(_key(facts(result)), facts(result))}
        by_seed = groups.setdefault(_key(run["facts"]), {})
        if by_seed.setdefault(result["seed"], run) is not run:
            print(f"left out, as a repeat of seed {run['seed']}: {run['folder']}", file=sys.stderr)
    return [list(by_seed.values()) for by_seed in groups.values()]


def differences(run: Result, others: Iterable[Result], hidden: Iterable[str] = ()) -> str:
    """In what one of `group`'s runs differs from these, with its own value of each. Hashes are cut short."""
    own, found = run["facts"], {}
    for other in others:
        for name in (own.keys() | other["facts"].keys()) - {"name", "code", "given flags", *hidden}:
            if own.get(name) == other["facts"].get(name):
                continue
            if name.startswith("weights") and run.get("precision") != other.get("precision"):
                found["precision"] = run.get("precision")
            else:
                found[name] = re.sub(r"\b([0-9a-f]{6})[0-9a-f]{10,}.*", r"\1", str(own.get(name, "none")))
    if "images" in found:  # which are the validation set too, where there is no other
        found.pop("validation", None)
    return ", ".join(f"{name} {value}" for name, value in sorted(found.items()))


def flags(result: Result, without: Iterable[str] = (), short: bool = False) -> list[str]:
    """What the run's command line changed, one flag each. With `short`, a path is its last part."""
    written = []
    for setting, value in result["changes"].items():
        if setting in without:
            continue
        if isinstance(value, bool):
            written.append(_option(setting if value else f"no_{setting}"))
        else:
            written.append(f"{_option(setting)} {shlex.quote(_short(str(value)) if short else str(value))}")
    return written


@functools.cache
def _short(value: str) -> str:
    parts = [PureWindowsPath(part) for part in value.split(",")]  # which reads either slash
    return ",".join(path.name if path.root else part for path, part in zip(parts, value.split(","), strict=True))


def _paths(result: Result) -> set[str]:
    """The flags that were given paths."""
    return {name for name, value in result["changes"].items() if _short(str(value)) != str(value)}


def method_name(result: Result) -> str:
    """Its --name, or else its method."""
    return result.get("name") or result["settings"]["method"]


def is_official(result: Result) -> bool:
    """False for a benchmark that had more or fewer images than it should."""
    settings = result["settings"]
    if "official" in result or settings.get("inductive") or settings.get("split") or "n_labelled" not in result:
        return result.get("official", True)
    count = result["n_labelled"] + result["n_unlabelled"]
    return count == POOL_SIZES.get(settings["dataset"], count)


def in_words(label: str) -> str:
    """For a paper: "ssr2 --eps 1 --no-cap" is "SSR²-GCD, eps 1, no cap"."""
    names, *given = re.split(r"(?:^| )--(?=[a-z])", label)
    parts = [re.sub(r"[^\s()]+", lambda word: TITLES.get(word[0], word[0]), names)]
    for flag in given:
        name, _, value = flag.partition(" ")
        parts.append(f"{name.replace('-', ' ')} {value.strip(chr(39))}".strip())
    return ", ".join(filter(None, parts))


def data_name(result: Result) -> str:
    settings = result["settings"]
    if settings.get("split"):
        return Path(settings["split"]).stem
    if settings["dataset"] == "folder":
        return f"{Path(settings['data_root']).name}/"
    if not is_official(result):
        return f"{settings['dataset']} (other images)"
    return settings["dataset"] or f"{Path(settings['unlabelled']).name}/"


def lookup(result: Result, column: str) -> float | None:
    """A number of results.json, by its dotted path."""
    value: Any = result
    for key in column.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, int | float) else None


def _values(runs: Sequence[Result], column: str) -> list[float]:
    return [value for run in runs if (value := lookup(run, column)) is not None]


class Figure(str):
    """A cell that shows a mean and its spread. `best` sets it in bold."""

    mean: float | None
    std: float | None
    note: str  # what is amiss with its seeds
    best = False

    def __new__(cls, text: str, mean: float | None = None, std: float | None = None, note: str = "") -> "Figure":
        cell = super().__new__(cls, text)
        cell.mean, cell.std, cell.note = mean, std, note
        return cell


def _setting(run: Result, name: str) -> Any:
    """As it was given. A K that was not given is the true one."""
    value = run["settings"].get(name)
    if name == "num_classes" and value != "auto":
        return run.get("k", value)
    return _short(value) if isinstance(value, str) else value


def _settings_cell(runs: Iterable[Result], name: str) -> str:
    values = [value for run in runs if (value := _setting(run, name)) not in (None, "")]
    return ", ".join(dict.fromkeys(f"{value:.10g}" if isinstance(value, float) else str(value) for value in values)) or "-"


def seeds_note(runs: Sequence[Result], column: str) -> str:
    """Says if some of the seeds lack this column, or collapsed in training."""
    notes = []
    if (count := len(_values(runs, column))) < len(runs):
        notes.append(f"{count} of {len(runs)} seeds")
    is_untrained = column.startswith(("baseline", "image_baseline", "retriever_baseline", "start", "measures.frozen"))
    if column.split(".")[-1] in HIGHER_IS_BETTER and not is_untrained:
        collapsed = sum(bool(run.get("collapsed")) for run in runs)
        notes += [f"{collapsed} collapsed"] * (collapsed > 0)
    return ", ".join(notes)


def spread(runs: Sequence[Result], column: str) -> Figure:
    values = _values(runs, column)
    if not values:
        return Figure("-")
    mean, std = float(np.mean(values)), float(np.std(values, ddof=1)) if len(values) > 1 else None
    digits = 2 if column.startswith(("measures", "trust")) else 1
    text = " ± ".join(f"{value:.{digits}f}" for value in (mean, std) if value is not None)
    if isinstance(values[0], int) and not std:
        text = str(values[0])
    elif column.startswith(("changes", "in_effect")):
        text = f"{mean:.10g}"
    note = seeds_note(runs, column)
    return Figure(f"{text} ({note})" if note else text, mean, std, note)


def _cell(runs: Sequence[Result], column: str) -> str:
    if column.startswith("settings."):
        return _settings_cell(runs, column.removeprefix("settings."))
    return spread(runs, column)


@functools.cache
def published_rows() -> list[dict[str, str]]:
    """None if this file was copied without the figures."""
    return list(csv.DictReader(PUBLISHED.read_text(encoding="utf-8").splitlines())) if PUBLISHED.exists() else []


def _retriever_size(name: str) -> str:
    """ "B/16" for ViT-B/16, LAION's CLIP-ViT-B-16 and timm's vit_base_patch16_clip; empty unless the name is a CLIP's."""
    if not (name.startswith("ViT-") or "clip" in name.lower()):
        return ""
    found = re.search(r"vit-([blh])[-/](\d\d)|(base|large|huge)[-_]patch(\d\d)", name, re.IGNORECASE)
    return f"{(found[1] or found[3])[0].upper()}/{found[2] or found[4]}" if found else ""


def is_dino_by_name(name: str) -> bool:
    """Our fingerprint of DINO is from timm's copy of the weights, and we could not check it on facebook's."""
    return "dino-vitb16" in PureWindowsPath(name).parts[-1:] or "--dino-vitb16" in name


def _model(result: Result, setting: str) -> str:
    """The name by which the papers' figures know the model, even if it was given as a file or a folder."""
    name = result["settings"].get(setting, "")
    if name in ("timm/vit_base_patch16_clip_224.openai", "openai/clip-vit-base-patch16"):
        return "ViT-B/16"
    if is_dino_by_name(name):
        return DINO
    return KNOWN_WEIGHTS.get(result.get("contents", {}).get(setting, "")[:16], name)


def published(result: Result) -> str:
    """The paper's figure for this method, dataset, backbone and protocol, with the same ablations, and the nearest retriever."""
    settings, matches = result["settings"], []
    if result["changes"].keys() & set(OF_THE_SPLIT) - {"inductive"} or not is_official(result):  # no paper's split
        return "-"
    if settings.get("num_classes", "") not in ("", "auto", str(result.get("k_true"))):
        return "-"
    encoder = _model(result, "image_encoder")
    given = {*flags(result), f"--image-encoder {encoder}"}
    protocols = {"--inductive", "--num-classes auto"}
    ablations = set(flags(result, NO_ABLATION)) | (given & {"--encoder-lr 0.0"})
    usual_encoder = DINO if settings["method"] in ("gcd", "simgcd", "cms", "selex") else "ViT-B/16"
    size = _retriever_size(encoder if settings.get("retriever") == "backbone" else _model(result, "retriever"))
    for row in published_rows():
        if (row["method"], row["dataset"]) != (settings["method"], settings["dataset"]):
            continue
        others, _, their_retriever = row["flags"].partition("--retriever ")
        needed = {f"--{part.strip()}" for part in others.split("--") if part.strip()}
        if "--image-encoder" not in others:
            needed.add(f"--image-encoder {usual_encoder}")
        has_this_protocol = needed & protocols == given & protocols
        if ablations <= needed <= given and has_this_protocol:
            their_size = _retriever_size(their_retriever) or "H/14"
            source = row["source"]
            if row["method"] in ("ssr2", "textgcd") and size != their_size:
                source += f", with the {their_size} retriever"
            figures = " / ".join(row[key] for key in ("all", "old", "new") if row[key])
            matches.append((len(needed), size == their_size, not their_retriever, f"{figures} ({source})"))
    return max(matches, key=lambda match: match[:3])[3] if matches else "-"


def published_table(dataset: str) -> list[list[str]]:
    rows = [row for row in published_rows() if row["dataset"] == dataset]
    if not rows:
        known = ", ".join(sorted({row["dataset"] for row in published_rows()})) or f"none, without {PUBLISHED}"
        sys.exit(f"error: no published figures are known for {dataset}: --published takes {known}")
    quoted = []
    for row in rows:
        figures = []
        for key in ("all", "old", "new"):
            mean, std, *_ = *map(float, re.findall(r"[\d.]+", row[key])), None, None
            figures.append(Figure(row[key], mean, std))
        quoted.append([row["method"], row["flags"], *figures, row["source"]])
    return [["method", "flags", "published All", "published Old", "published New", "source"], *quoted]


def _on_like_data(first: Result, second: Result) -> bool:
    """Whether a reader could take their data for the same."""
    have_one_size = all(first.get(key) == second.get(key) for key in ("n_labelled", "n_unlabelled"))
    are_one_dataset = first["settings"]["dataset"] == second["settings"]["dataset"]
    return are_one_dataset and (have_one_size or data_name(first) == data_name(second))


def _swept(runs: Sequence[Result]) -> list[str]:
    """The settings in each of which two of these runs' command lines differ, and in no other."""
    swept = set()
    for (first, its_paths), (second, paths) in itertools.combinations([(run, _paths(run)) for run in runs], 2):
        names = (first["changes"].keys() | second["changes"].keys()) - its_paths - paths
        differing = [name for name in names if first["changes"].get(name) != second["changes"].get(name)]
        if len(differing) == 1 and first["settings"]["method"] == second["settings"]["method"] and _on_like_data(first, second):
            swept.add(differing[0])
    return sorted(swept)


def _in_order(run: Result, names: Sequence[str]) -> list[tuple[float, str]]:
    """For sorting by these settings: numbers as numbers."""
    values = [_setting(run, name) for name in names]
    return [(value, "") if isinstance(value, int | float) else (np.inf, str(value)) for value in values]


def _alike(runs: Sequence[Result]) -> list[list[int]]:
    """For each run, those that have its name and, but for paths, its flags."""

    def look_alike(first: Result, second: Result) -> bool:
        paths = _paths(first) | _paths(second)
        return flags(first, paths) == flags(second, paths)

    all_paths = set().union(*map(_paths, runs))
    keys = [(method_name(run), *sorted(flags(run, all_paths))) for run in runs]
    candidates: dict[tuple[str, ...], list[int]] = {}  # comparing all pairs would take seconds
    for index, key in enumerate(keys):
        candidates.setdefault(key, []).append(index)
    return [[other for other in candidates[key] if look_alike(run, runs[other])] for run, key in zip(runs, keys, strict=True)]


def table(results: Iterable[Result], columns: Sequence[str]) -> list[list[str]]:
    """A row for each group of runs, and a column for each setting that they sweep.

    The code, what else rows differ in, and the published figures have a column only where there is something to say.
    """
    groups = group(results)
    firsts = [runs[0] for runs in groups]
    swept = _swept(firsts)
    listed = [name for name in swept if f"settings.{name}" not in columns]
    data_names = {run["facts"]["images"]: data_name(run) for run in sorted(firsts, key=data_name, reverse=True)}

    def place(runs: list[Result]) -> tuple[Any, ...]:
        first = runs[0]
        data = data_names[first["facts"]["images"]]
        other_flags = flags(first, {*swept, *_paths(first)})
        return data, first["settings"]["method"], other_flags, _in_order(first, swept), method_name(first)

    rows = []
    for runs, alike in sorted(zip(groups, _alike(firsts), strict=True), key=lambda pair: place(pair[0])):
        first = runs[0]
        has_moved = any(run["changes"] != first["changes"] for run in runs)
        unseen = differences(first, (firsts[other] for other in alike if _on_like_data(first, firsts[other])))
        row = [method_name(first), data_name(first), " ".join(flags(first, swept, short=has_moved))]
        row += [_settings_cell(runs, name) for name in listed]
        row += [code(first), unseen, " ".join(map(str, sorted(run["seed"] for run in runs))), str(first["n_unlabelled"])]
        rows.append([*row, *(_cell(runs, column) for column in columns), published(first)])

    header = ["method", "data", "flags", *listed, "code", "differs in", "seeds", "n", *columns, "published All / Old / New"]
    of_code, dropped = header.index("code"), set()
    if len({(row[0], row[of_code]) for row in rows}) == len({row[0] for row in rows}):
        dropped.add(of_code)
    if not any(row[of_code + 1] for row in rows):
        dropped.add(of_code + 1)
    if all(row[-1] == "-" for row in rows):
        dropped.add(len(header) - 1)
    return [[cell for i, cell in enumerate(row) if i not in dropped] for row in [header, *rows]]


class Heading(str):
    """A wide table's heading: LaTeX sets the dataset above its columns."""

    dataset: str
    column: str

    def __new__(cls, dataset: str, column: str) -> "Heading":
        cell = super().__new__(cls, f"{dataset} {column}")
        cell.dataset, cell.column = dataset, column
        return cell


def _splits(runs: Sequence[Result]) -> list[str]:
    """For each run, a key that it shares with those that were trained and scored on the same images and labels."""

    def by_paths(run: Result) -> str:
        names = "dataset", "data_root", "labelled", "unlabelled"
        given = [run["changes"].get(name) for name in OF_THE_SPLIT]
        return repr([*map(run["settings"].get, names), *given, run.get("n_labelled"), run["n_unlabelled"]])

    at_paths = {by_paths(run): run["contents"]["images"] for run in runs if "contents" in run}
    return [run["contents"]["images"] if "contents" in run else at_paths.get(by_paths(run), by_paths(run)) for run in runs]


def _titles(by_split: dict[str, Result]) -> dict[str, str]:
    """For each split, given one of its runs: the shortest title that no other split could have."""

    def choices(number: int, run: Result) -> list[str]:
        def titled(name: str, shown: Iterable[str]) -> str:
            return " ".join([name, *flags(run, run["changes"].keys() - set(shown), short=True)])

        file = Path(run["settings"].get("split") or run["settings"]["data_root"] or run["settings"]["unlabelled"])
        name, protocol = data_name(run), ("labelled_share", "split_seed", "inductive")
        of_classes = (*protocol, "known_classes", "old_classes")
        in_full = titled(f"{file.parent.name}/{name}", of_classes)
        return [titled(name, protocol), titled(name, of_classes), in_full, f"{titled(name, of_classes)} [split {number}]"]

    offered = {split: choices(number, run) for number, (split, run) in enumerate(by_split.items(), 1)}
    counts = Counter(title for titles in offered.values() for title in set(titles))
    return {split: next(title for title in titles if counts[title] == 1) for split, titles in offered.items()}


def _row_label(run: Result, swept: Sequence[str] = ()) -> str:
    """What a run has in common with the same experiment on other data."""
    method = run["settings"]["method"]
    if run.get("name"):
        return f"{run['name']} ({method})"
    return " ".join([method, *flags(run, {*OF_THE_SPLIT, *swept}, short=True)])


def _mark_the_best(column: list[Figure]) -> list[Figure]:
    """A best score of one seed, beside means of several, gets a dagger."""
    scored = [cell for cell in column if cell.mean is not None]
    best = max((float(cell.split()[0]) for cell in scored), default=None)
    has_means = any(cell.std is not None for cell in scored)
    marked = []
    for cell in column:
        if cell.mean is not None and float(cell.split()[0]) == best:
            cell = Figure(cell + "†" * (has_means and cell.std is None), cell.mean, cell.std, cell.note)
            cell.best = True
        marked.append(cell)
    return marked


def wide_table(results: Iterable[Result], columns: Sequence[str]) -> list[list[str]]:
    """A row for each experiment, and the columns once for each split of a dataset. The highest mean of each score is marked."""
    groups = group(results)
    firsts = [runs[0] for runs in groups]
    splits = _splits(firsts)
    titles = _titles(dict(zip(reversed(splits), reversed(firsts), strict=True)))
    swept = [name for name in _swept([run for run in firsts if not run.get("name")]) if name not in OF_THE_SPLIT]
    asked = [name.removeprefix("settings.") for name in columns if name.startswith("settings.")]
    settings = list(dict.fromkeys(swept + asked))

    cells: dict[tuple[str, str], dict[str, list[Result]]] = {}  # by row (its label as shown, and in full), then by split
    codes: dict[str, set[str]] = {}
    for first in firsts:
        codes.setdefault(_row_label(first), set()).add(code(first))
    for runs, split, alike in zip(groups, splits, _alike(firsts), strict=True):
        first, label = runs[0], _row_label(runs[0], swept)
        if len(codes[_row_label(first)]) > 1:
            label += f" [code {code(first)}]"
        if unseen := differences(first, (firsts[other] for other in alike if splits[other] == split)):
            label += f" [{unseen}]"
        other = cells.setdefault((label, _row_label(first)), {}).setdefault(split, runs)
        if other is not runs:
            both = f"{other[0]['folder']} and {first['folder']}"
            sys.exit(f"error: {both} differ ({differences(first, other[:1])}), and would share a cell: leave one out")

    shown = [label for label, _ in cells]
    every_run = {row: list(itertools.chain(*by_split.values())) for row, by_split in cells.items()}
    order = sorted(cells, key=lambda row: (shown.index(row[0]), _in_order(every_run[row][0], settings)))
    in_order = sorted(titles, key=lambda split: titles[split])
    header, rows = ["method", *settings, "seeds"], []
    for row in order:
        seeds = [str(len(cells[row][split])) for split in in_order if split in cells[row]]
        values = [_settings_cell(every_run[row], name) for name in settings]
        rows.append([row[0], *values, seeds[0] if len(set(seeds)) == 1 else ", ".join(seeds)])
    for split, column in itertools.product(in_order, [name for name in columns if not name.startswith("settings.")]):
        header.append(Heading(titles[split], column))
        figures = [spread(cells[row].get(split, []), column) for row in order]
        if column.split(".")[-1] in HIGHER_IS_BETTER:
            figures = _mark_the_best(figures)
        for line, figure in zip(rows, figures, strict=True):
            line.append(figure)
    return [header, *rows]


def _is_best(cell: str) -> bool:
    return isinstance(cell, Figure) and cell.best


def _notes(rows: list[list[str]]) -> list[str]:
    has_dagger = any(_is_best(cell) and cell.endswith("†") for row in rows for cell in row)
    return ["† one seed, beside means of several"] * has_dagger


def _csv(rows: list[list[str]]) -> str:
    """A figure's mean and standard deviation are plain numbers, in columns of their own."""

    have_notes = [any(getattr(cell, "note", "") for cell in column) for column in zip(*rows, strict=True)]

    def written(cell: str, has_notes: bool = False) -> list[str]:
        if isinstance(cell, Figure):
            return ["" if value is None else f"{value:.10g}" for value in (cell.mean, cell.std)] + [cell.note] * has_notes
        if cell == "-":
            return [""]
        return [f"'{cell}" if cell.startswith(tuple("=+-@")) else cell]  # so that a spreadsheet does not run it as a formula

    header = []
    for name, cell, has_notes in zip(rows[0], rows[1], have_notes, strict=True):
        header += [name] + [f"{name} std"] * isinstance(cell, Figure) + [f"{name} note"] * has_notes
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(part for name in header for part in written(name))
    for row in rows[1:]:
        writer.writerow(part for cell, has_notes in zip(row, have_notes, strict=True) for part in written(cell, has_notes))
    return text.getvalue().rstrip("\n")


def _latex(rows: list[list[str]]) -> str:
    """It needs the package booktabs."""
    special = {c: rf"\{c}" for c in "&%$#_{}"}
    special |= {"\\": r"\textbackslash{}", "~": r"\~{}", "^": r"\^{}", "±": r"$\pm$", "²": "$^2$", "†": r"$^\dagger$"}
    special |= {"<": "$<$", ">": "$>$", "|": "$|$", "[": "{[}", "]": "{]}"}

    def written(cell: str) -> str:
        text = cell.translate(str.maketrans(special)).replace("--", "-{}-")
        return rf"\textbf{{{text}}}" if _is_best(cell) else text

    def line(cells: Iterable[str]) -> str:
        return " & ".join(cells) + r" \\"

    header = rows[0]
    are_labels = [name in ("method", "data", "flags") for name in header]
    body = [[in_words(cell) if is_label else cell for cell, is_label in zip(row, are_labels, strict=True)] for row in rows[1:]]
    lines = [rf"\begin{{tabular}}{{{''.join('c' if isinstance(cell, Figure) else 'l' for cell in body[0])}}}", r"\toprule"]
    if spans := Counter(cell.dataset for cell in header if isinstance(cell, Heading)):
        above, rules, last = [""] * (len(header) - spans.total()), "", len(header) - spans.total()
        for dataset, span in spans.items():
            above.append(rf"\multicolumn{{{span}}}{{c}}{{{written(in_words(dataset))}}}")
            rules += rf"\cmidrule(lr){{{last + 1}-{last + span}}}"
            last += span
        lines += [line(above), rules]
    names = [cell.column if isinstance(cell, Heading) else cell for cell in header]
    lines += [line(written(TITLES.get(name, name)) for name in names), r"\midrule"]
    lines += [*(line(map(written, row)) for row in body), r"\bottomrule"]
    lines += [line([rf"\multicolumn{{{len(header)}}}{{l}}{{{written(note)}}}"]) for note in _notes(rows)]
    return "\n".join([*lines, r"\end{tabular}"])


def _markdown(rows: list[list[str]]) -> str:
    def written(cell: str) -> str:
        text = cell.replace("|", r"\|").replace("<", r"\<")
        return f"**{text}**" if _is_best(cell) else text

    head, *body = ("| " + " | ".join(map(written, row)) + " |" for row in rows)
    return "\n\n".join(["\n".join([head, "|---" * len(rows[0]) + "|", *body]), *_notes(rows)])


def _text(rows: list[list[str]]) -> str:
    shown = [[f"*{cell}*" if _is_best(cell) else cell for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*shown, strict=True)]
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in shown]
    return "\n".join(lines + _notes(rows))


def render(rows: list[list[str]], style: str) -> str:
    return {"csv": _csv, "latex": _latex, "markdown": _markdown}.get(style, _text)(rows)


def main(argv: Sequence[str] | None = None) -> None:
    print_in_utf8()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="*", type=Path, metavar="RUN")
    parser.add_argument("--format", choices=("text", "markdown", "latex", "csv"), default="text")
    parser.add_argument("--columns", help="dotted paths into results.json [all,old,new, and without --wide k,baseline.all]")
    parser.add_argument("--wide", action="store_true", help="datasets as columns, with the best of each in bold")
    parser.add_argument("--mix-code", action="store_true", help="average runs even if the code was edited between them")
    parser.add_argument("--mix-splits", action="store_true", help="average runs over --split-seed too")
    parser.add_argument("--published", metavar="DATASET", help="list a dataset's published figures instead, other papers' too")
    args = parser.parse_args(argv)
    if args.published:
        print(render(published_table(args.published), args.format))
        return

    results = read_runs(args.runs)
    columns = (args.columns or ("all,old,new" if args.wide else "all,old,new,k,baseline.all")).split(",")
    if unknown := [column for column in columns if not any(column.split(".")[0] in result for result in results)]:
        sys.exit(f"error: no run has the column {unknown[0]}: --columns takes keys of results.json")
    if args.mix_code:
        results = mix_code(results)
    if args.mix_splits:
        results = mix_splits(results)
    print(render((wide_table if args.wide else table)(results, columns), args.format))
    if len({(method_name(result), code(result)) for result in results}) > len(set(map(method_name, results))):
        print("runs of different code are kept apart: --mix-code averages them", file=sys.stderr)
    print(f"n counts the images scored: {' or '.join(sorted({result['scored_on'] for result in results}))}", file=sys.stderr)


if __name__ == "__main__":
    main()
