"""CLIP in OpenAI's layout: OpenAI's own models, bare state dicts, and models in open_clip's format, such as BioCLIP."""

import functools
import hashlib
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from ssr2_vlc.encoders.parts import CLIP_COLOURS, RESAMPLING, Calling, Colours, Reading, frozen, split, split_if_equal, unfuse
from ssr2_vlc.encoders.tower import Block, Framing, Tokenize, Tower, quick_gelu
from ssr2_vlc.system import UserError

REPOSITORIES = {  # where timm keeps OpenAI's weights as safetensors, under OpenAI's own keys
    "ViT-B/32": "timm/vit_base_patch32_clip_224.openai",
    "ViT-B/16": "timm/vit_base_patch16_clip_224.openai",
    "ViT-L/14": "timm/vit_large_patch14_clip_224.openai",
    "ViT-L/14@336px": "timm/vit_large_patch14_clip_336.openai",
    "RN50": "timm/resnet50_clip.openai",
    "RN101": "timm/resnet101_clip.openai",
    "RN50x4": "timm/resnet50x4_clip.openai",
    "RN50x16": "timm/resnet50x16_clip.openai",
    "RN50x64": "timm/resnet50x64_clip.openai",
}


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


def _split_image(visual: Any, colours: Colours, **facts: Any) -> Tower:
    stem = [colours, _Stem(visual.conv1, visual.positional_embedding, visual.class_embedding), visual.ln_pre]
    return split(stem, _blocks(visual.transformer), visual.ln_post, visual.proj, "first", **facts)


def _split_text(model: Any, tokenize: Tokenize) -> Tower:
    stem = [_Stem(model.token_embedding, model.positional_embedding)]
    return split(stem, _blocks(model.transformer), model.ln_final, model.text_projection, "last", tokenize=tokenize)


def _padded(padded_ids: Callable[[list[str]], Tensor], texts: list[str]) -> list[list[int]]:
    return padded_ids(texts).tolist()


def _unpadded(padded_ids: Callable[[list[str]], Tensor], texts: list[str]) -> list[list[int]]:
    """The end token has the highest id."""
    return [row[: row.index(max(row)) + 1] for row in _padded(padded_ids, texts)]


@functools.cache
def _clip() -> Any:
    """The package, which takes seconds to import."""
    warnings.filterwarnings("ignore", "pkg_resources is deprecated")
    import clip

    return clip


@functools.lru_cache(2**17)
def _word_ids(word: str) -> list[int]:
    bpe = _clip().clip._tokenizer
    return [bpe.encoder[part] for piece in bpe.pat.findall(word) for part in bpe.bpe(piece).split(" ")]


def _tokenize(limit: int, texts: list[str]) -> list[list[int]]:
    """`clip.tokenize` without the padding, and many times faster on plain text, whose words need no repair and recur."""
    bpe = _clip().clip._tokenizer
    start, end = bpe.encoder["<|startoftext|>"], bpe.encoder["<|endoftext|>"]
    rows = []
    for text in texts:
        if text.isascii() and text.isprintable() and "&" not in text:
            ids = [token for word in text.lower().split() for token in _word_ids(word)]
        else:
            ids = bpe.encode(text)
        row = [start, *ids[: limit - 2], end]
        rows.append(row[: row.index(end) + 1])
    return rows


def _is_official(file: str) -> bool:
    with open(file, "rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    return any(digest in url for url in _clip().clip._MODELS.values())


def _read(name: str) -> tuple[dict[str, Tensor], bool]:
    """The state dict, and whether it is known to be OpenAI's."""
    from huggingface_hub import hf_hub_download

    if not os.path.isfile(name):
        return load_file(hf_hub_download(REPOSITORIES.get(name, name), "open_clip_model.safetensors")), True
    if name.endswith(".safetensors"):
        state = load_file(name)
    elif _is_official(name):  # TorchScript can run code, so it is read only under a published checksum
        with warnings.catch_warnings(action="ignore"):
            state = torch.jit.load(name, map_location="cpu").state_dict()
    else:
        state = torch.load(name, map_location="cpu", weights_only=True)
    return state, "input_resolution" in state  # no other library writes this key


def _check_layout(name: str, state: dict[str, Any]) -> None:
    """A bare state dict does not say what model it is of, and is read by the rules of OpenAI's own."""
    if "state_dict" in state:
        cure = "save its state_dict, without any `module.` prefix, as open_clip_pytorch_model.bin in a folder"
        raise UserError(f"{name} is a training checkpoint: {cure} with the model's open_clip_config.json, and give that folder")
    if "visual.conv1.weight" not in state:
        cure = "give the model's hub name or folder, such as timm/vit_base_patch16_224.dino for DINO"
        raise UserError(f"{name} is not a CLIP in OpenAI's layout, and no other model is read from a bare file: {cure}")
    if len(state["visual.conv1.weight"]) > 1024:  # from H/14 on, a head is no longer 64 wide
        cure = "give its hub name, or a folder with it and its open_clip_config.json"
        raise UserError(f"{name} is wider than OpenAI's models, and does not say how many heads it has: {cure}")


def _build(state: dict[str, Tensor], rounded: bool) -> Any:
    """The model, without ever drawing random weights. rounded: its matrices pass through 16 bits, as OpenAI stores them."""
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        model = _clip().model.build_model(dict(state))
    if not rounded:
        model.float()
    model.load_state_dict({name: state[name].to(x.dtype, copy=True) for name, x in model.state_dict().items()}, assign=True)
    return model.float()


def openai(name: str, reading: Reading) -> dict[str, Tower]:
    state, is_openai = _read(name)
    _check_layout(name, state)
    is_exact = reading.gelu == "exact" and not is_openai
    model = _build(state, rounded=not is_exact)
    if not is_openai and reading.gelu == "auto":
        raise UserError(
            f"{name} does not say which GELU it was trained with: give --gelu quick for OpenAI's weights and their "
            "fine-tunings, or --gelu exact for open_clip's and LAION's"
        )
    if is_exact:
        for layer in model.modules():
            if isinstance(layer, _clip().model.ResidualAttentionBlock):
                layer.mlp.gelu = nn.GELU()

    visual, colours = model.visual, Colours(*CLIP_COLOURS)
    facts = {"size": visual.input_resolution, "logit_scale": model.logit_scale.exp().item()}
    if hasattr(visual, "transformer"):
        image_tower = _split_image(visual, colours, **facts)
    else:  # a ResNet
        image_tower = frozen([colours, visual], **facts)
    towers = {"image": image_tower, "text": _split_text(model, functools.partial(_tokenize, model.context_length))}
    if is_exact:  # so that the fingerprints, and with them the cache, tell the two readings of one file apart
        for tower in towers.values():
            tower.trunk.register_buffer("exact_gelu", torch.ones(1))
    return towers


def _has_openai_s_layout(tower: Any, projection: str) -> bool:
    """open_clip also wraps timm's and transformers' models, and has blocks of other kinds."""
    blocks = getattr(getattr(tower, "transformer", None), "resblocks", None)
    if blocks is None or not isinstance(getattr(tower, projection, None), Tensor):
        return False
    return all(getattr(block.attn, "in_proj_weight", None) is not None and hasattr(block.mlp, "c_fc") for block in blocks)


def open_clip_format(name: str, reading: Reading) -> dict[str, Tower]:
    try:
        import open_clip
    except ImportError as error:
        raise UserError(f"{name} is in open_clip's format: pip install open_clip_torch") from error

    address = f"local-dir:{name}" if os.path.isdir(name) else f"hf-hub:{name}"
    model = open_clip.create_model(address, require_pretrained=True).eval()
    padded_ids = open_clip.get_tokenizer(address)
    config = open_clip.get_model_preprocess_cfg(model)

    colours, framing = Colours(*CLIP_COLOURS), Framing()
    if reading.own_preprocessing:
        colours = Colours(config["mean"], config["std"])
        framing = Framing(squash=config["resize_mode"] == "squash", resample=RESAMPLING[config["interpolation"]])
    size = config["size"] if isinstance(config["size"], int) else config["size"][0]
    facts = {"size": size, "framing": framing, "logit_scale": model.logit_scale.exp().item()}

    visual = model.visual
    del model.visual  # what is left is the text tower
    whole_image = frozen([colours, visual], **facts)
    whole_text = frozen(
        [Calling(model, lambda text_model, ids: text_model.encode_text(ids))],
        tokenize=functools.partial(_padded, padded_ids),
        padded=True,
    )
    towers = {"image": whole_image, "text": whole_text}
    text = getattr(model, "text", model)
    if _has_openai_s_layout(visual, "proj") and visual.attn_pool is None:
        towers["image"] = split_if_equal(whole_image, _split_image(visual, colours, **facts))
    if _has_openai_s_layout(text, "text_projection") and isinstance(padded_ids, open_clip.SimpleTokenizer):
        towers["text"] = split_if_equal(whole_text, _split_text(text, functools.partial(_unpadded, padded_ids)))
    return towers
