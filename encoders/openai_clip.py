"""OpenAI's CLIP through clip-anytorch: a name such as "ViT-B/16", one of OpenAI's files, or a state dict."""

import functools
import hashlib
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .blocks import Block, quick_gelu, unfuse
from .pixels import CLIP_COLOURS, Colours
from .tower import Tokenize, Tower, split
from .whole import frozen


class _Stem(nn.Module):
    def __init__(self, embed: nn.Module, positions: nn.Parameter, class_token: nn.Parameter | None = None) -> None:
        super().__init__()
        self.embed = embed
        self.positions = positions
        self.class_token = class_token

    def forward(self, inputs: Tensor) -> Tensor:
        x = self.embed(inputs)
        if self.class_token is not None:
            x = torch.cat([self.class_token.expand(len(x), 1, -1), x.flatten(2).mT], 1)
        return x + self.positions[: x.shape[1]]


def _blocks(transformer: Any) -> list[Block]:
    """open_clip lays its blocks out in the same way, with either GELU and at times with gains."""
    blocks = []
    for source in transformer.resblocks:
        attention, mlp = source.attn, source.mlp
        linears = [*unfuse(attention.in_proj_weight, attention.in_proj_bias), attention.out_proj, mlp.c_fc, mlp.c_proj]
        activation = quick_gelu if type(mlp.gelu).__name__ == "QuickGELU" else mlp.gelu
        scales = [scale for name, scale in source.named_parameters() if name.endswith("gamma")]
        blocks.append(Block(linears, [source.ln_1, source.ln_2], attention.num_heads, activation, scales))
    return blocks


def split_image(visual: Any, colours: Colours, **facts: Any) -> Tower:
    stem = [colours, _Stem(visual.conv1, visual.positional_embedding, visual.class_embedding), visual.ln_pre]
    return split(stem, _blocks(visual.transformer), visual.ln_post, visual.proj, "first", **facts)


def split_text(model: Any, tokenize: Tokenize) -> Tower:
    stem = [_Stem(model.token_embedding, model.positional_embedding)]
    return split(stem, _blocks(model.transformer), model.ln_final, model.text_projection, "last", tokenize=tokenize)


def unpadded(padded_ids: Callable[[list[str]], Tensor]) -> Tokenize:
    """The end token has the highest id."""
    return lambda texts: [row[: row.index(max(row)) + 1] for row in padded_ids(texts).tolist()]


def _tokenizer(limit: int) -> Tokenize:
    """`clip.tokenize` without the padding, and many times faster on plain text, whose words need no repair and recur."""
    from clip.clip import _tokenizer as bpe

    start, end = bpe.encoder["<|startoftext|>"], bpe.encoder["<|endoftext|>"]

    @functools.lru_cache(2**17)
    def encode_word(word: str) -> list[int]:
        return [bpe.encoder[part] for piece in bpe.pat.findall(word) for part in bpe.bpe(piece).split(" ")]

    def encode(text: str) -> list[int]:
        if text.isascii() and text.isprintable() and "&" not in text:
            ids = [token for word in text.lower().split() for token in encode_word(word)]
        else:
            ids = bpe.encode(text)
        row = [start, *ids[: limit - 2], end]
        return row[: row.index(end) + 1]

    return lambda texts: [encode(text) for text in texts]


def _is_official(file: str) -> bool:
    from clip.clip import _MODELS

    with open(file, "rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    return any(digest in url for url in _MODELS.values())


def load(name: str, own_preprocessing: bool) -> dict[str, Tower]:
    warnings.filterwarnings("ignore", "pkg_resources is deprecated")
    import clip

    notes = []
    if not os.path.isfile(name) or _is_official(name):
        model = clip.load(name, device="cpu")[0]
    else:  # OpenAI's own files are TorchScript, which can run code, so any other file must be a plain state dict
        model = clip.model.build_model(torch.load(name, map_location="cpu", weights_only=True)).float()
        notes = ["is read with OpenAI's QuickGELU; for an open_clip model, give the folder with its open_clip_config.json"]

    visual, colours = model.visual, Colours(*CLIP_COLOURS)
    facts = {"size": visual.input_resolution, "logit_scale": model.logit_scale.exp().item(), "notes": notes}
    if hasattr(visual, "transformer"):
        image_tower = split_image(visual, colours, **facts)
    else:  # a ResNet
        image_tower = frozen([colours, visual], **facts)
    return {"image": image_tower, "text": split_text(model, _tokenizer(model.context_length))}
