"""`bench.py --host`: what a default SSR²-GCD step on a CUDA card asks of the host, measured without a card.

The model is as deep as CLIP ViT-B/16 and has its tokenizer, but is so narrow that the CPU's stand-in arithmetic is short.
The batches, photos, prompts and typos are of the real size.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import clip
import numpy as np
import torch
from PIL import Image
from torch import Tensor

import data
import train_ssr2
import training
from backend import Backend, Images
from cache import Views
from encoders import Tower
from scripts.pretend import pretend
from settings import Settings, defaults
from text import Prompts
from text.card import CardEncoder
from training import Batch

K = 4
STEPS = 4  # an epoch
PromptRows = Callable[[int], list[list[str]]]


def _narrow_clip(file: Path) -> None:
    """One head of 64, and one patch."""
    torch.manual_seed(0)
    torch.save(clip.model.CLIP(8, 8, 12, 64, 8, 77, 49408, 64, 1, 12).state_dict(), file)


def _photos(folder: Path, count: int) -> Images:
    """JPEGs of CUB's usual size, with enough grain to weigh as its files do, about 90 KB."""
    rng, sources = np.random.default_rng(0), []
    for i in range(count):
        shapes = Image.fromarray(rng.integers(30, 226, (24, 32, 3), dtype=np.uint8)).resize((500, 375))
        grainy = np.asarray(shapes) + rng.integers(0, 20, (375, 500, 1), dtype=np.uint8)
        sources.append(str(folder / f"{i}.jpg"))
        Image.fromarray(grainy).save(sources[-1], quality=92)
    labels = torch.arange(count) % K
    return Images(sources, [data.content_hash(source) for source in sources], labels.where(labels < K // 2, -1))


class _Loop:
    """The steps of `train_ssr2.train`, with every loss term on."""

    def __init__(self, settings: Settings, images: Images, rows: list[list[str]]) -> None:
        self.backend = Backend(settings, keep=False)
        self.labels = images.labels
        self.tower, encoder, tails = train_ssr2.load_model_parts(self.backend)
        assert encoder
        self.views = self.backend.tokens(self.tower, images)
        texts = [text for row in rows for text in row]
        self.prompts = Prompts(encoder, texts, torch.arange(len(texts)).view(len(rows), -1), 4)
        self.model = train_ssr2.Model(settings, tails, K).to(self.backend.device)
        self.optimizer = training.make_optimizer(settings, self.model)

    def batches(self, epoch: int) -> list[Batch]:
        return training.draw_batches(self.backend.settings, self.labels, epoch)

    def steps(self, epoch: int) -> Iterator[None]:
        batches = self.batches(epoch)
        log = training.LossLog(self.optimizer, epoch, len(batches))
        for batch, tokens in training.with_tokens(batches, self.views, epoch, self.prompts):
            labels = self.labels[batch.images]
            z, logits = train_ssr2.forward(self.backend, self.model, self.prompts, batch, tokens)
            terms = train_ssr2.loss_terms(self.backend.settings, 29, z, logits, labels, dict.fromkeys(z, labels))
            training.descend(self.optimizer, terms)
            log.add(terms)
            yield


def _counts(settings: Settings, images: Images, rows: list[list[str]]) -> dict[str, float]:
    """On the pretend card, over two epochs with their evaluations. A step's figures are the worst step's."""
    with pretend("cuda") as device:
        loop = _Loop(replace(settings, device="cuda"), images, rows)
        for epoch in range(2):
            list(loop.steps(epoch))
            train_ssr2.embed(loop.tower.tail, loop.views, loop.prompts)
    return {
        "text_trunk_calls": max(step.text_trunk_calls for step in device.steps),
        "synchronisations": max(len(step.waits) for step in device.steps),
        "attention_shapes": len(device.attention_shapes),
        "ops": max(step.ops.total() for step in device.steps),
    }


def _as_on_a_card(loop: _Loop) -> CardEncoder:
    """The card's code on the CPU, without the pretend device, whose own bookkeeping would be timed too."""
    encoder = loop.prompts.encoder
    encoder.card = CardEncoder(Tower(encoder.trunk, encoder.tail, tokenize=encoder.tokenize), encoder.dtype)
    encoder.card.keep(loop.prompts.texts, 2**31)
    loop.views.on_card, loop.views.chunk = True, 128
    return encoder.card


def _seconds(work: Callable[[Batch], Any], batches: list[Batch]) -> float:
    """The median, over all threads' CPU time."""
    times = []
    for batch in batches:
        start = time.process_time()
        work(batch)
        times.append(time.process_time() - start)
    return statistics.median(times)


def _ahead(loop: _Loop, card: CardEncoder) -> dict[str, float]:
    """The work of the threads that run ahead, with photos made ready for views of 224 pixels."""
    views = Views(loop.views.sources, loop.views.hashes, lambda x: x, loop.views.store, 224, torch.device("cpu"))
    views.on_card = True
    batches = loop.batches(2) + loop.batches(3)
    with ThreadPoolExecutor(1) as pool:
        pixels = _seconds(lambda batch: views.prepare(batch.rows, pool), batches)
    text = _seconds(lambda batch: card.plan(loop.prompts.variants(batch.images, batch.typos)), batches)
    new = [len(set(loop.prompts.variants(batch.images, batch.typos)) - set(card.kept)) for batch in batches]
    return {"new_prompts": statistics.median(new), "pixels_core_s": pixels, "text_core_s": text}


def _main_thread(loop: _Loop) -> float:
    """Its CPU time in a step, backward pass included.

    What an op costs the host does not depend on its size, so here the trunks get one short row for each call, and photos
    are a few pixels. The tails and the losses keep their rows, and their arithmetic is counted against the host.
    """

    def on_one_row(trunk: Any) -> Callable[..., Tensor]:
        forward = trunk.forward

        def shortened(inputs: Tensor, *mask: Tensor) -> Tensor:
            is_text = inputs.ndim == 2
            tokens = forward(inputs[:1, :2] if is_text else inputs[:1], *(part[:1, :2] for part in mask))
            return tokens[:, :1].expand(*inputs.shape, -1) if is_text else tokens.expand(len(inputs), -1, -1)

        return shortened

    for trunk in (loop.tower.trunk, loop.prompts.encoder.trunk):
        trunk.forward = on_one_row(trunk)  # type: ignore[method-assign]
    times = [time.thread_time()]
    with mock.patch("cache.cutting.load_image", lambda *_: Image.new("RGB", (9, 9))):
        times += [time.thread_time() for epoch in range(4) for _ in loop.steps(epoch)]
    return statistics.median(np.diff(times).tolist())


def measure(folder: Path, batch_size: int, prompt_rows: PromptRows) -> dict[str, float]:
    _narrow_clip(folder / "narrow.pt")
    files = {name: str(folder / "narrow.pt") for name in ("image_encoder", "text_encoder")}
    chosen: dict[str, Any] = files | {
        "batch_size": batch_size,
        "device": "cpu",
        "gelu": "quick",
        "precision": "fp32",
        "cache_dir": str(folder / "cache"),
    }
    settings = Settings(**defaults("ssr2", "cub", "paper") | chosen)
    images, rows = _photos(folder, STEPS * batch_size), prompt_rows(STEPS * batch_size)
    figures = _counts(settings, images, rows)

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    loop = _Loop(settings, images, rows)
    figures |= _ahead(loop, _as_on_a_card(loop))
    figures["main_thread_s"] = _main_thread(loop)
    torch.set_num_threads(threads)
    return figures | {"host_core_s": figures["main_thread_s"] + figures["pixels_core_s"] + figures["text_core_s"]}
