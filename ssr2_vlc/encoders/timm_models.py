"""timm's models, by timm's name, hub name or folder. Its plain ViTs are split, and the others stay whole."""

import copy
import os
from typing import Any

from torch import nn

from ssr2_vlc.encoders.parts import (
    IMAGENET_COLOURS,
    RESAMPLING,
    Calling,
    Colours,
    Reading,
    frozen,
    split,
    split_at_head,
    split_if_equal,
    unfuse,
)
from ssr2_vlc.encoders.tower import Block, Framing, PoolingHead, Tower


def _block(source: Any) -> Block:
    attention, mlp = source.attn, source.mlp
    gate, fc1 = None, mlp.fc1
    if fc1.out_features == 2 * mlp.fc2.in_features:  # SwiGLU, with both halves in one matrix
        gate, fc1 = unfuse(fc1.weight, fc1.bias, parts=2)
    linears = [*unfuse(attention.qkv.weight, attention.qkv.bias), attention.proj, fc1, mlp.fc2]
    scales = [scale for name, scale in source.named_parameters() if name.endswith("gamma")]
    return Block(linears, [source.norm1, source.norm2], attention.num_heads, mlp.act, scales, gate=gate)


def _head(source: Any) -> PoolingHead:
    linears = [source.q, *unfuse(source.kv.weight, source.kv.bias, parts=2), source.proj, source.mlp.fc1, source.mlp.fc2]
    return PoolingHead(source.latent, linears, source.norm, source.num_heads, source.mlp.act)


def _is_plain_vit(model: Any) -> bool:
    """Whether it has the parts that `_split` takes."""
    from timm import layers
    from timm.models import vision_transformer

    if type(model) is not vision_transformer.VisionTransformer:
        return False
    if model.attn_pool and type(model.attn_pool) is not layers.AttentionPoolLatent:
        return False
    for block in model.blocks:
        if type(block) is not vision_transformer.Block or type(block.attn) is not vision_transformer.Attention:
            return False
        if not isinstance(block.mlp, layers.Mlp | layers.GluMlp) or not isinstance(block.norm1, nn.LayerNorm):
            return False
        if block.norm1.bias is None or block.attn.qkv.out_features != 3 * model.embed_dim:
            return False
    return True


def _split(model: Any, colours: Colours, **facts: Any) -> Tower:
    """Takes `model` apart: emptied of all that follows its positions, it serves as the stem."""
    blocks = [_block(source) for source in model.blocks]
    norm, pool, norm_after_pool = model.norm, model.attn_pool, model.fc_norm
    model.blocks = model.norm = model.attn_pool = model.fc_norm = nn.Identity()
    stem = [colours, Calling(model, lambda emptied, x: emptied.forward_features(x))]
    if pool:
        return split_at_head(stem, blocks, norm, _head(pool), **facts)
    if model.global_pool == "token":
        return split(stem, blocks, nn.Sequential(norm, norm_after_pool), None, "first", **facts)
    tower = split(stem, blocks, norm_after_pool, None, "mean", **facts)
    tower.tail.skip = model.num_prefix_tokens
    return tower


def load(name: str, reading: Reading) -> dict[str, Tower]:
    import timm

    if os.path.isdir(name):
        name = f"local-dir:{name}"
    elif "/" in name:
        name = f"hf-hub:{name}"
    model = timm.create_model(name, pretrained=True, num_classes=0).eval()
    config = timm.data.resolve_model_data_config(model)

    colours, framing = Colours(*IMAGENET_COLOURS), Framing()
    if reading.own_preprocessing:
        colours = Colours(config["mean"], config["std"])
        framing = Framing(config["crop_mode"] == "squash", min(1.0, config["crop_pct"]), RESAMPLING[config["interpolation"]])
    any_size = not model.pretrained_cfg.get("fixed_input_size")
    facts = {"size": config["input_size"][-1], "patch": int(any_size), "framing": framing}
    tower = frozen([colours, model], **facts)
    if _is_plain_vit(model):
        tower = split_if_equal(tower, _split(copy.deepcopy(model), colours, **facts))
    return {"image": tower}
