"""Time our training steps beside plain ones (scripts/plain.py) at the papers' shapes. Nothing is downloaded.

    python bench.py --json bench.json        # on two CPU cores: 20 minutes, and 14 GB for the plain step
    python bench.py --only ssr2_cached       # one case, for profiling
    python bench.py --host                   # what a step on a GPU asks of the host; needs no GPU
    python bench.py --scale                  # retrieval, selection and clustering at ImageNet-1K's size
    python bench.py --discovery              # discover.py's clustering of 10,000 and 100,000 rows

Each case runs in a process of its own, on the same random CLIP ViT-B/16, images and prompts. Ours take a stream of different
batches, and include reading the cache or decoding the images; the plain ones are handed their pixels.
"""

import argparse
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
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import clip
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

import data
import files
import rta
import run
import train_ssr2
import train_vlc
from backend import Backend, Images, choose_device
from cache import Views, draw_views
from encoders import Block, Tower
from hardware import cores, reuse_freed_memory
from launch import one_line_errors
from scripts import host, plain, scale
from settings import Settings, defaults
from text import Prompts
from training import Batch, descend, draw_batches, make_optimizer, with_tokens

K, WORDS, REPEATS = 102, 50_000, 12
SHAPES = {"ViT-B/16": (512, 224, 12, 768, 16, 77, 49408, 512, 8, 12), "tiny": (32, 32, 2, 64, 16, 77, 49408, 64, 1, 2)}
CASES = ("ssr2_plain", "ssr2_cached", "ssr2_fresh", "ssr2_joined", "vlc_plain", "vlc_cached")
OTHER_CASES = ("ssr2_trunks", "ssr2_epoch")  # the bare trunks on the fresh step's inputs; a cached epoch with its evaluation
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


def backend_for(setup: Setup, method: str) -> Backend:
    weights = str(setup.folder / "clip.pt")
    s = replace(
        Settings(**defaults(method, "flowers", "paper")), image_encoder=weights, text_encoder=weights, jitter=0.0, gelu="quick"
    )
    return Backend(replace(s, device=setup.device, precision=setup.precision, cache_dir=str(setup.folder / "cache")))


def images_of(setup: Setup) -> Images:
    """Half are labelled, as the sampler makes them."""
    sources = [str(setup.folder / f"{i}.jpg") for i in range(setup.batch_size)]
    labels = torch.randint(K // 2, (len(sources),), generator=torch.Generator().manual_seed(0))
    return Images(
        sources, [data.content_hash(source) for source in sources], labels.where(torch.arange(len(labels)) % 2 == 0, -1)
    )


def prepare(setup: Setup, fill: bool) -> None:
    torch.manual_seed(0)
    torch.save(clip.model.CLIP(*SHAPES[setup.shape]).state_dict(), setup.folder / "clip.pt")
    for i, colours in enumerate(np.random.default_rng(0).integers(0, 256, (setup.batch_size, 24, 32, 3), dtype=np.uint8)):
        Image.fromarray(colours).resize((500, 375)).save(setup.folder / f"{i}.jpg")
    if fill:
        backend = backend_for(setup, "ssr2")
        backend.tokens(backend.image_tower(), images_of(setup), kept=1)


def batch_of(setup: Setup, repeats: int = 1) -> Batch:
    images = torch.arange(setup.batch_size).repeat(repeats)
    second = torch.arange(2).repeat_interleave(len(images))
    return Batch(torch.stack([images.repeat(2), second], 1), second + 1, images % 3 == 0)


def pool_of(setup: Setup) -> Images:
    sources, hashes, labels = images_of(setup)
    return Images(list(sources) * POOL, list(hashes) * POOL, labels.repeat(POOL))


def stream_of(setup: Setup, repeats: int = 1, fresh: bool = False) -> list[Batch]:
    """`batch_of`, on which our step is compared with the plain one, and then random batches of the pool."""
    first, rng = batch_of(setup, repeats), np.random.default_rng(0)
    batches = [first]
    for _ in range(REPEATS - 1):
        images = torch.from_numpy(rng.permutation(POOL * setup.batch_size)[: len(first.swap)])
        views, typos = (draw_views(rng, len(images), 0 if fresh else kept) for kept in (1, 2))
        batches.append(Batch(torch.stack([images.repeat(2), views], 1), typos, first.swap))
    return batches


def prompt_rows(n: int) -> list[list[str]]:
    """A base prompt, four tags and four attributes for each image. None repeats, and their lengths are the lexicons'."""
    rng = random.Random(0)
    nouns = [noun for noun in dict.fromkeys(rta.wordnet("lemma").values()) if len(noun) < 18]
    rng.shuffle(nouns)
    words = itertools.cycle(nouns)
    looks = ["a long tail", "small white petals", "four wheels", "a round body", "dark wings", "a handle", "thick fur"]
    rows = []
    for _ in range(n):
        tags = [next(words) for _ in range(4)]
        attributes = [f"{next(words)} which has {' and '.join(rng.sample(looks, 2))}" for _ in range(4)]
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


def taught_labels(labels: Tensor) -> Tensor:
    return torch.where(labels < 0, torch.arange(len(labels)) % K, -1)


def plain_step(setup: Setup, case: str) -> Step:
    device, images, vlc = choose_device(setup.device), images_of(setup), case == "vlc_plain"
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
    batch, size = batch_of(setup, 2 if vlc else 1), model.visual.input_resolution
    views = [data.seeded_view(images.sources[i], images.hashes[i], number, size) for i, number in batch.rows.tolist()]
    pixels, labels = torch.from_numpy(np.stack(views)).to(device), images.labels[batch.images].to(device)
    optimizer = torch.optim.SGD([*trained, *layers.parameters()], 1e-3, momentum=0.9 * vlc)
    if vlc:
        return Step(lambda: plain.vlc_loss(model, layers, pixels, keys, labels, batch.swap.to(device)), optimizer, compared)
    rows, taught = prompt_rows(setup.batch_size), taught_labels(images.labels)[batch.images].to(device)
    texts = [
        [rta.seeded_typo(text, number) for text in rows[i]]
        for i, number in zip(batch.images.tolist(), batch.typos.tolist(), strict=True)
    ]
    return Step(lambda: plain.ssr2_loss(model, layers, pixels, texts, labels, taught), optimizer, compared)


def _matrices(block: Block) -> list[Tensor]:
    return [layer.weight for layer in (block.q, block.k, block.v, block.out, block.fc1, block.fc2)]


class Parts(NamedTuple):
    backend: Backend
    images: Images
    views: Views
    prompts: Prompts
    tower: Tower
    model: train_ssr2.Model


def ssr2_parts(setup: Setup, case: str) -> Parts:
    backend, images, fresh = backend_for(setup, "ssr2"), pool_of(setup), case in ("ssr2_fresh", "ssr2_trunks")
    tower, encoder, tails = train_ssr2.load_model_parts(backend)
    assert encoder
    backend.keep = not fresh
    views = backend.tokens(tower, images, kept=0 if fresh else 1)
    views.stored = -1 if fresh else 1
    rows = prompt_rows(len(images.sources))
    if case == "ssr2_joined":
        rows = [[rta.joined_sentence(row[0], row[1:4], row[5:7])] for row in rows]
    texts = [text for row in rows for text in row]
    prompts = Prompts(encoder, texts, torch.arange(len(texts)).view(len(rows), -1), 4, kept=0 if fresh else 2)
    return Parts(backend, images, views, prompts, tower, train_ssr2.Model(backend.s, tails, K).to(backend.device))


def ssr2_terms(parts: Parts, batch: Batch, tokens: Tensor) -> dict[str, Tensor]:
    """Of an epoch in which every term is on."""
    labels = parts.images.labels
    taught = dict.fromkeys(parts.model.tails, taught_labels(labels)[batch.images])
    z, logits = train_ssr2.forward(parts.backend, parts.model, parts.prompts, batch, tokens)
    return train_ssr2.loss_terms(parts.backend.s, 29, z, logits, labels[batch.images], taught)


def ssr2_step(setup: Setup, case: str) -> Step:
    backend, _, views, prompts, tower, model = parts = ssr2_parts(setup, case)
    encoder = prompts.encoder
    heads = [model.get_parameter(f"classifiers.{modality}.weight") for modality in model.tails]
    for head, layer in zip(heads, new_layers(case, tower.tail.dim)[0], strict=True):
        head.data.copy_(layer.parametrizations.weight.original1)
    stream = iter(with_tokens(stream_of(setup, fresh=case == "ssr2_fresh"), views, 0, prompts))

    def loss() -> Tensor:
        return torch.stack(list(ssr2_terms(parts, *next(stream)).values())).sum()

    compared = [
        *_matrices(tower.tail.block),
        *_matrices(encoder.tail.block),
        tower.tail.projection,
        encoder.tail.projection,
        *heads,
    ]
    return Step(loss, make_optimizer(backend.s, model), compared)


def vlc_step(setup: Setup, case: str) -> Step:
    backend, images = backend_for(setup, "vlc"), pool_of(setup)
    tower = backend.image_tower()
    views, (layers, keys) = backend.tokens(tower, images, kept=1), new_layers(case, tower.tail.dim)
    model, keys = train_vlc.Model(backend.s, tower.tail, tower.tail.dim).to(backend.device), keys.to(backend.device)
    compared = _matrices(tower.tail.block)
    for ours, theirs in zip([model.image.attention, model.text.attention], layers, strict=True):
        assert ours
        compared += [ours.q.weight, ours.k.weight, ours.v.weight]
        for matrix, values in zip(
            [*compared[-3:], ours.out.weight], [*theirs.in_proj_weight.chunk(3), theirs.out_proj.weight], strict=True
        ):
            matrix.data.copy_(values)
    stream = iter(with_tokens(stream_of(setup, 2), views, 0))

    def loss() -> Tensor:
        batch, tokens = next(stream)
        v, t = train_vlc.forward(backend, model, batch, tokens, keys, None)
        return torch.stack(list(train_vlc.loss_terms(backend.s, v, t, images.labels[batch.images]).values())).sum()

    return Step(loss, make_optimizer(backend.s, model), compared)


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


def measure_trunks(setup: Setup) -> dict[str, float]:
    """The frozen trunks alone, on the pixels and the new prompts of the fresh case's first step."""
    reuse_freed_memory()
    backend, images, views, prompts, tower, _ = ssr2_parts(setup, "ssr2_trunks")
    batch, encoder = batch_of(setup), prompts.encoder
    cut = [data.seeded_view(images.sources[i], images.hashes[i], number, tower.size) for i, number in batch.rows.tolist()]
    pixels = backend.put(torch.from_numpy(np.stack(cut)))
    by_length = defaultdict(list)
    for ids in encoder.tokenize(sorted(set(prompts.variants(batch.images, batch.typos)) - set(prompts.texts))):
        by_length[len(ids)].append(ids)
    texts = [backend.put(torch.tensor(group)) for group in by_length.values()]

    for _ in range(1 if backend.device.type == "cpu" else 3):  # a card needs warming up
        start = clock(backend.device)
        for chunk in pixels.split(views.chunk):
            tower.trunk(chunk)
        for group in texts:
            encoder.trunk(group)
        seconds = clock(backend.device) - start
    return {"trunks_s": seconds, "new_prompts": sum(map(len, texts))}


def measure_epoch(setup: Setup) -> dict[str, float]:
    """The third epoch on the pool, cached: the evaluation that co-teaching needs, the steps, and the checkpoint."""
    reuse_freed_memory()
    backend, images, views, prompts, tower, model = parts = ssr2_parts(setup, "ssr2_epoch")
    settings = replace(backend.s, views=1, typos=2, batch_size=setup.batch_size)
    optimizer = make_optimizer(settings, model)
    for epoch in range(3):
        times = [clock(backend.device)]
        train_ssr2.coteaching_labels(model, train_ssr2.embed(tower.tail, views, prompts), images.labels, K, 29)
        times.append(clock(backend.device))
        for batch, tokens in with_tokens(draw_batches(settings, images.labels, epoch), views, epoch, prompts):
            descend(optimizer, ssr2_terms(parts, batch, tokens))
        times.append(clock(backend.device))
        run.save(setup.folder / run.CHECKPOINT, model.state_dict(), {})
        times.append(clock(backend.device))
    figures = dict(zip(("evaluation_s", "steps_s", "checkpoint_s"), np.diff(times).tolist(), strict=True))
    return {"epoch_s": times[-1] - times[0], **figures, "images": len(views)}


def measure(setup: Setup, case: str) -> tuple[dict[str, float], np.ndarray]:
    """Median seconds, and the first step's loss and gradient. A step of over ten seconds runs once; others are warmed up."""
    if not case.endswith("plain"):
        reuse_freed_memory()
    step = (plain_step if case.endswith("plain") else vlc_step if case.startswith("vlc") else ssr2_step)(setup, case)
    device, times = choose_device(setup.device), list[list[float]]()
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
            value, gradient = (
                loss.item(),
                torch.cat([matrix.grad.flatten() for matrix in step.compared if matrix.grad is not None]).cpu(),
            )
    medians = (statistics.median(column) for column in zip(*(times[2:] or times), strict=True))
    figures = dict(zip(("forward_s", "backward_s", "step_s"), medians, strict=True))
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
        if case in OTHER_CASES:
            steps[case] = apart(measure_trunks if case == "ssr2_trunks" else measure_epoch, setup)
        else:
            steps[case], gradients[case] = apart(measure, setup, case)
        figures, reference = steps[case], case.split("_")[0] + "_plain"
        if reference in steps and case not in (reference, "ssr2_joined", *OTHER_CASES):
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
    parser.add_argument("--only", nargs="+", choices=CASES + OTHER_CASES, default=CASES + OTHER_CASES)
    parser.add_argument("--host", action="store_true", help="instead, count and time the host's part of a step on a GPU")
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
    with one_line_errors(), tempfile.TemporaryDirectory() as folder:
        setup = Setup(Path(folder), args.shape, args.batch_size, args.device, args.precision)
        backend = backend_for(setup, "ssr2")
        hardware = (
            torch.cuda.get_device_name(backend.device)
            if backend.device.type == "cuda"
            else f"{cores()} {platform.machine()} cores"
        )
        result: dict[str, Any] = {"hardware": hardware, "precision": backend.precision, "torch": torch.__version__}
        print(", ".join(result.values()))
        if args.host:
            result |= host.measure(setup.folder, args.batch_size, prompt_rows)
            print("\n".join(f"{name} {value:.4g}" for name, value in result.items() if not isinstance(value, str)))
        elif args.discovery:
            result |= at_sizes([(10_000, 100), (100_000, 300)], scale.discovering)
        elif args.scale:
            result |= at_sizes([(20_000, 100), (args.scale // 10, 1000), (args.scale, 1000)], scale.phases)
        else:
            apart(prepare, setup, any(case.endswith(("cached", "joined", "epoch")) for case in args.only))
            result |= compare(setup, [case for case in CASES + OTHER_CASES if case in args.only])
        if args.json:
            files.write_json(args.json, result)


if __name__ == "__main__":
    main()
