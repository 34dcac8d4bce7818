"""Time our training steps beside plain ones (scripts/plain.py) at the papers' shapes. Nothing is downloaded.

    python bench.py --json bench.json        # on two CPU cores: 20 minutes, and 14 GB for the plain step
    python bench.py --only ssr2_cached       # one case, for profiling
    python bench.py --scale                  # retrieval, selection and clustering at ImageNet-1K's size
    python bench.py --discovery              # discover.py's clustering of 10,000 and 100,000 rows

Each case runs in a process of its own, on the same random CLIP ViT-B/16, images and prompts. Ours take a stream of different
batches, and include reading the cache or making the views; the plain ones are handed their pixels. ssr2_host is no step: it
counts the core-seconds that a fresh step's batch costs a GPU's workers, on any device.
"""

import argparse
import copy
import functools
import itertools
import multiprocessing
import os
import platform
import random
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, cast

import ssr2_vlc.threads  # noqa: F401

import clip
import numpy as np
import psutil
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

import train_ssr2
import train_vlc
from scripts import plain, scale
from ssr2_vlc import files, rta, system, training
from ssr2_vlc.encoders.tower import Block, Framing, Tower
from ssr2_vlc.features.loader import Input, Loader
from ssr2_vlc.features.pixels import Pixels
from ssr2_vlc.features.text import Planner, Prompts, TextTrunk
from ssr2_vlc.features.towers import Features
from ssr2_vlc.inputs.images import Images, content_hash

K, WORDS, REPEATS = 102, 50_000, 12
STREAM = 60  # steps that a GPU takes in a row, and batches that the host's share is measured on
SHAPES = {"ViT-B/16": (512, 224, 12, 768, 16, 77, 49408, 512, 8, 12), "tiny": (32, 32, 2, 64, 16, 77, 49408, 64, 1, 2)}
CASES = ("ssr2_plain", "ssr2_cached", "ssr2_fresh", "ssr2_joined", "ssr2_host", "vlc_plain", "vlc_cached", "vlc_exact")
POOL = 3  # batches' worth of images, which share one batch's files


class Setup(NamedTuple):
    folder: Path
    shape: str
    batch_size: int
    device: str
    precision: str


class Step(NamedTuple):
    loss: Callable[[], Tensor]
    optimizer: torch.optim.Optimizer
    compared: list[Tensor]  # the trained matrices, in an order that both versions of a step share


def features_for(setup: Setup, case: str) -> Features:
    weights = str(setup.folder / "clip.pt")
    flags = {
        "dataset": "flowers",
        "image_encoder": weights,
        "text_encoder": weights,
        "gelu": "quick",
        "jitter": 0.0,
        "residual": "off",  # as in the plain step
        "device": setup.device,
        "precision": setup.precision,
        "cache_dir": str(setup.folder / "cache"),
    }
    return Features((train_vlc if case.startswith("vlc") else train_ssr2).Settings.of(flags))


def image_tower(features: Features, case: str) -> Tower:
    """vlc_cached is the step of --preset clip, with frozen patches."""
    tower = features.tower("image", trains_projection=case.startswith("ssr2"))
    return tower.with_frozen_patches() if case == "vlc_cached" else tower


def pool_of(setup: Setup, copies: int = POOL) -> Images:
    """Half are labelled, as the sampler makes them."""
    sources = [str(setup.folder / f"{i}.jpg") for i in range(setup.batch_size)]
    labels = torch.randint(K // 2, (len(sources),), generator=torch.Generator().manual_seed(0))
    labels[1::2] = -1
    return Images(sources * copies, [content_hash(source) for source in sources] * copies, labels.repeat(copies))


def prepare(setup: Setup, cases: Iterable[str]) -> None:
    torch.manual_seed(0)
    torch.save(clip.model.CLIP(*SHAPES[setup.shape]).state_dict(), setup.folder / "clip.pt")
    for i, colours in enumerate(np.random.default_rng(0).integers(0, 256, (setup.batch_size, 24, 32, 3), dtype=np.uint8)):
        Image.fromarray(colours).resize((500, 375)).save(setup.folder / f"{i}.jpg")
    for case in cases:  # the cache is filled here, so that the trunk's memory does not count in a cached case's peak
        if not case.endswith(("plain", "fresh", "host")):
            features = features_for(setup, case)
            features.image_tokens(image_tower(features, case), pool_of(setup, copies=1), kept=1)


def batch_rows(setup: Setup, repeats: int = 1, fresh: bool = False) -> Iterator[np.ndarray]:
    """A fixed batch, on which our step is compared with the plain one, and then random batches of the pool."""
    images, rng = np.tile(np.arange(setup.batch_size), repeats), np.random.default_rng(0)
    views = np.arange(2).repeat(len(images))
    yield np.stack([np.tile(images, 2), views, views + 1], 1)
    while True:
        images = rng.permutation(POOL * setup.batch_size)[: len(images)]
        views, typos = (training.draw_views(rng, len(images), 0 if fresh else kept) for kept in (1, 2))
        yield np.stack([np.tile(images, 2), views, typos], 1)


def swaps(setup: Setup) -> Tensor:
    return torch.arange(setup.batch_size).repeat(2) % 3 == 0


def prompt_rows(n: int) -> list[list[str]]:
    """A base prompt, four tags and four attributes for each image. None repeats, and their lengths are the lexicons'."""
    rng = random.Random(0)
    nouns = [noun for noun in dict.fromkeys(rta.wordnet("lemma").values()) if len(noun) < 18]
    rng.shuffle(nouns)
    words = itertools.cycle(nouns)
    parts = ["a long tail", "small white petals", "four wheels", "a round body", "dark wings", "a handle", "thick fur"]
    rows = []
    for _ in range(n):
        tags = [next(words) for _ in range(4)]
        attributes = [f"{next(words)} which has {' and '.join(rng.sample(parts, 2))}" for _ in range(4)]
        rows.append(["A photo of a flower", *tags, *attributes])
    return rows


def new_layers(case: str, dim: int) -> tuple[Any, Tensor]:
    """The plain steps' classifiers or attention layers, whose weights our steps copy, and VLC's word memory."""
    torch.manual_seed(1)
    if case.startswith("ssr2"):
        layers: list[Any] = [nn.utils.parametrizations.weight_norm(nn.Linear(dim, K, bias=False)) for _ in range(2)]
        for layer in layers:
            nn.init.ones_(layer.parametrizations.weight.original0)
    else:
        layers = [nn.MultiheadAttention(dim, 8, batch_first=True) for _ in range(2)]
    return nn.ModuleList(layers), F.normalize(torch.randn(WORDS, dim), dim=1)


def pseudo_labels_for(labels: Tensor) -> Tensor:
    return torch.where(labels < 0, torch.arange(len(labels)) % K, -1)


def plain_step(setup: Setup, case: str) -> Step:
    device, images, vlc = system.choose_device(setup.device), pool_of(setup), case == "vlc_plain"
    model = clip.model.build_model(torch.load(setup.folder / "clip.pt", weights_only=True)).float().requires_grad_(False)
    layers, keys = new_layers(case, SHAPES[setup.shape][0])
    model, layers, keys = model.to(device), layers.to(device), keys.to(device)
    blocks = [model.visual.transformer.resblocks[-1], model.transformer.resblocks[-1]][: 1 if vlc else 2]
    projections = [] if vlc else [model.visual.proj, model.text_projection]
    trained = [parameter.requires_grad_() for parameter in [*nn.ModuleList(blocks).parameters(), *projections]]
    compared = [
        matrix
        for b in blocks
        for matrix in (b.attn.in_proj_weight, b.attn.out_proj.weight, b.mlp.c_fc.weight, b.mlp.c_proj.weight)
    ]
    compared += projections + [layer.in_proj_weight if vlc else layer.parametrizations.weight.original1 for layer in layers]
    batch = next(batch_rows(setup, 2 if vlc else 1))
    pixels = Pixels(images, model.visual.input_resolution, Framing())(batch).to(device)
    labels = images.labels[batch[:, 0]].to(device)
    optimizer = torch.optim.SGD([*trained, *layers.parameters()], 1e-3, momentum=0.9 * vlc)
    if vlc:
        return Step(lambda: plain.vlc_loss(model, layers, pixels, keys, labels, swaps(setup).to(device)), optimizer, compared)
    rows, pseudo_labels = prompt_rows(setup.batch_size), pseudo_labels_for(images.labels)[batch[:, 0]].to(device)
    texts = [[rta.seeded_typo(text, number) for text in rows[i]] for i, _, number in batch.tolist()]
    return Step(lambda: plain.ssr2_loss(model, layers, pixels, texts, labels, pseudo_labels), optimizer, compared)


def _matrices(block: Block) -> list[Tensor]:
    return [layer.weight for layer in (block.q, block.k, block.v, block.out, block.fc1, block.fc2)]


def ssr2_inputs(setup: Setup, case: str, features: Features, image: Tower, text: Tower) -> list[Input]:
    is_fresh = case in ("ssr2_fresh", "ssr2_host")
    features.keep = not is_fresh
    images = features.image_tokens(image, pool_of(setup), kept=0 if is_fresh else 1)
    features.prepare_for_training(images)
    if not is_fresh:
        features.hold_on_gpu(images)
    rows = prompt_rows(len(images))
    if case == "ssr2_joined":
        rows = [[rta.joined_sentence(row[0], row[1:4], row[5:7])] for row in rows]
    texts = [prompt for row in rows for prompt in row]
    table = torch.arange(len(texts)).view(len(rows), -1)
    trunk = TextTrunk(text, features.precision)
    if case == "ssr2_host":
        trunk.planner.widths = Planner(text, on_cpu=False).widths
    return [images.as_input(), Prompts(trunk, texts, table, 4, kept=0 if is_fresh else 2).as_input()]


class TwoWorkers(Loader):
    def worker_count(self) -> int:
        return 2


def measure_host(setup: Setup) -> dict[str, float]:
    """Core-seconds a batch after the first epoch: of the workers, which crop and make the typos and ids, and of their parent."""
    features = features_for(setup, "ssr2")
    inputs = ssr2_inputs(setup, "ssr2_host", features, features.tower("image"), features.tower("text"))
    batches = TwoWorkers(inputs, POOL * setup.batch_size, features.device).prepared(batch_rows(setup, fresh=True))

    def used_after(count: int) -> np.ndarray:
        for _ in range(count):
            next(batches)
        time.sleep(1)  # until the workers are as far ahead as they get
        return np.array([sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children()), time.process_time()])

    start = used_after(POOL)
    return dict(zip(("workers_core_s", "trainer_core_s"), ((used_after(STREAM) - start) / STREAM).tolist(), strict=True))


def ssr2_step(setup: Setup, case: str) -> Step:
    """Of an epoch in which every term is on."""
    features, pool = features_for(setup, case), pool_of(setup)
    settings = cast(train_ssr2.Settings, features.settings)
    image, text = image_tower(features, case), features.tower("text", trains_projection=True)
    loader = Loader(ssr2_inputs(setup, case, features, image, text), len(pool.labels), features.device, 2 * setup.batch_size)
    features.forget_pretrained()

    model = train_ssr2.Model(settings, image.tail, text.tail, K).to(features.device)
    heads = [classifier.weight for classifier in model.classifiers.values()]
    for head, layer in zip(heads, new_layers(case, image.tail.dim)[0], strict=True):
        head.data.copy_(layer.parametrizations.weight.original1)
    rows, ahead = itertools.tee(batch_rows(setup, fresh=case == "ssr2_fresh"))
    batches = loader.stream(ahead)

    def loss() -> Tensor:
        images, inputs = next(rows)[:, 0], next(batches)
        pseudo_labels = dict.fromkeys(model.tails, pseudo_labels_for(pool.labels)[images])
        with features.autocast():
            z, logits = model(*inputs)
        terms = train_ssr2.loss_terms(settings, 29, z, logits, pool.labels[images], pseudo_labels)
        return torch.stack(list(terms.values())).sum()

    compared = [*_matrices(image.tail.block), *_matrices(text.tail.block), image.tail.projection, text.tail.projection, *heads]
    return Step(loss, torch.optim.SGD(training.parameter_groups(settings, model)), compared)


def vlc_step(setup: Setup, case: str) -> Step:
    features, pool = features_for(setup, case), pool_of(setup)
    settings, tower = cast(train_vlc.Settings, features.settings), image_tower(features, case)
    layers, keys = new_layers(case, tower.tail.dim)
    model, keys = train_vlc.Model(settings, tower.tail, tower.tail.dim).to(features.device), keys.to(features.device)
    compared = _matrices(tower.tail.block)
    for ours, theirs in zip([model.image.attention, model.text.attention], layers, strict=True):
        assert ours
        compared += [ours.q.weight, ours.k.weight, ours.v.weight]
        weights = [*theirs.in_proj_weight.chunk(3), theirs.out_proj.weight]
        for matrix, values in zip([*compared[-3:], ours.out.weight], weights, strict=True):
            matrix.data.copy_(values)
    tokens = features.image_tokens(tower, pool, kept=1)
    features.hold_on_gpu(tokens, all_tokens=case == "vlc_exact")
    features.forget_pretrained()
    rows, ahead = itertools.tee(batch_rows(setup, 2))
    batches = Loader([tokens.as_input()], len(tokens), features.device, 4 * setup.batch_size).stream(ahead)
    searcher = copy.deepcopy(tower.tail).requires_grad_(False)

    def loss() -> Tensor:
        images = torch.from_numpy(next(rows)[:, 0])
        batch = training.Batch(images, pool.labels[images], swaps(setup), *next(batches))
        with features.autocast():
            v, h = model(batch.tokens)
            words = train_vlc.nearest_words(settings, searcher, batch, keys)
        t = model.text(h, keys[words])[0]
        return torch.stack(list(train_vlc.loss_terms(settings, v, t, batch.labels).values())).sum()

    return Step(loss, torch.optim.SGD(training.parameter_groups(settings, model), momentum=settings.momentum), compared)


def peak_megabytes(device: torch.device) -> float:
    """On a CPU, of the whole process: the libraries and the loading of the weights count too."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def clock(device: torch.device) -> float:
    """The time at which the device has done all that it was given."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def measure(setup: Setup, case: str) -> tuple[dict[str, float], np.ndarray]:
    """Median seconds, and the first step's loss and gradient. A step of over ten seconds runs once; others are warmed up.

    On a GPU, our whole step is then timed as in training: many in a row, with no wait between them.
    """
    if not case.endswith("plain"):
        system.reuse_freed_memory()
    step = (plain_step if case.endswith("plain") else vlc_step if case.startswith("vlc") else ssr2_step)(setup, case)
    device, times = system.choose_device(setup.device), list[list[float]]()
    now = functools.partial(clock, device)

    while not times or (len(times) < REPEATS and (times[0][2] < 10 or device.type != "cpu")):
        start = now()
        step.optimizer.zero_grad()
        loss = step.loss()
        middle = now()
        loss.backward()
        end = now()
        step.optimizer.step()
        times.append([middle - start, end - middle, now() - start])
        if len(times) == 1:
            value = loss.item()
            gradient = torch.cat([matrix.grad.flatten() for matrix in step.compared if matrix.grad is not None]).cpu()
    medians = (statistics.median(column) for column in zip(*(times[2:] or times), strict=True))
    figures = dict(zip(("forward_s", "backward_s", "step_s"), medians, strict=True))
    if device.type != "cpu" and not case.endswith("plain"):
        start = now()
        for _ in range(STREAM):
            step.optimizer.zero_grad()
            step.loss().backward()
            step.optimizer.step()
        figures["step_s"] = (now() - start) / STREAM
    return figures | {"peak_mb": peak_megabytes(device), "loss": value}, gradient.numpy()


def measure_scale(n: int, k: int, work: Callable[..., dict[str, float]] = scale.phases) -> dict[str, float]:
    return work(n, k, lambda: peak_megabytes(torch.device("cpu")))


def apart(function: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def at_sizes(sizes: list[tuple[int, int]], work: Callable[..., dict[str, float]]) -> dict[str, Any]:
    result = {}
    for n, k in sizes:
        figures = result[str(n)] = apart(measure_scale, n, k, work)
        print(f"N = {n:,}, K = {k}  " + "  ".join(f"{name} {value:.1f}" for name, value in figures.items()), flush=True)
    return result


def compare(setup: Setup, cases: Iterable[str]) -> dict[str, Any]:
    steps, gradients, ratios = {}, {}, {}
    for case in cases:
        if case == "ssr2_host":
            steps[case] = apart(measure_host, setup)
        else:
            steps[case], gradients[case] = apart(measure, setup, case)
        figures, reference = steps[case], case.split("_")[0] + "_plain"
        if reference in steps and case not in (reference, "ssr2_joined", "ssr2_host"):
            ratios[case] = steps[reference]["step_s"] / figures["step_s"]
            figures["memory_share"] = figures["peak_mb"] / steps[reference]["peak_mb"]
            figures["loss_difference"] = abs(figures["loss"] - steps[reference]["loss"])
            figures["gradient_difference"] = float(np.abs(gradients[case] - gradients[reference]).max())
            figures["largest_gradient"] = float(np.abs(gradients[reference]).max())
        speed = f"{ratios[case]:.1f}×" if case in ratios else ""
        print(f"{case:12}{speed:>8}  " + "  ".join(f"{name} {value:.4g}" for name, value in figures.items()), flush=True)
    return ratios | {"steps": steps}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    parser.add_argument(
        "--scale", nargs="?", type=int, const=1_281_167, metavar="N", help="instead, time the phases that grow with N"
    )
    parser.add_argument("--discovery", action="store_true", help="instead, time discover.py's clustering")
    parser.add_argument("--device", default="auto")
    parser.add_argument(
        "--precision", choices=("auto", "fp32", "bf16", "fp16"), default="auto", help="of our steps; the plain ones are fp32"
    )
    parser.add_argument("--batch-size", type=int, default=128, help="SSR²'s; VLC's is twice this")
    parser.add_argument("--shape", choices=SHAPES, default="ViT-B/16", help="tiny only checks that the steps agree")
    args = parser.parse_args(argv)
    os.environ.setdefault("PYTHONWARNINGS", "ignore:pkg_resources is deprecated")  # clip would say so in every case's process
    with system.one_line_errors(), tempfile.TemporaryDirectory() as folder:
        setup = Setup(Path(folder), args.shape, args.batch_size, args.device, args.precision)
        features = features_for(setup, "ssr2")
        hardware = f"{system.cores()} {platform.machine()} cores"
        if features.device.type == "cuda":
            hardware = torch.cuda.get_device_name(features.device)
        result: dict[str, Any] = {"hardware": hardware, "precision": features.precision, "torch": torch.__version__}
        print(", ".join(result.values()))
        if args.discovery:
            result |= at_sizes([(10_000, 100), (100_000, 300)], scale.discovering)
        elif args.scale:
            result |= at_sizes([(20_000, 100), (args.scale // 10, 1000), (args.scale, 1000)], scale.phases)
        else:
            apart(prepare, setup, args.only)
            result |= compare(setup, [case for case in CASES if case in args.only])
        if args.json:
            files.write_json(args.json, result)


if __name__ == "__main__":
    main()
