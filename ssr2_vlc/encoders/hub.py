"""The families that come through transformers. All that depends on its inner names is here."""

import functools
import html
import math
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ssr2_vlc.encoders.parts import (
    CLIP_COLOURS,
    IMAGENET_COLOURS,
    Calling,
    Colours,
    Reading,
    frozen,
    split,
    split_at_head,
    unfuse,
)
from ssr2_vlc.encoders.tower import Block, Framing, PoolingHead, Tokenize, Tower, quick_gelu

SIGLIP_COLOURS = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)


class Preprocessing(NamedTuple):
    colours: Colours
    size: int = 224
    framing: Framing = Framing()
    notes: Sequence[str] = ()

    def facts(self, size: int = 0) -> dict[str, Any]:
        """The fields of a `Tower`. A model that takes one `size` only is given that."""
        return {"size": size or self.size, "framing": self.framing, "notes": list(self.notes)}


def load_model(name: str, auto_class: str = "AutoModel") -> Any:
    import transformers

    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")  # or loading .bin weights starts a job on the hub
    transformers.logging.set_verbosity_error()  # its notes on unused weights read like faults; missing ones are refused below
    transformers.logging.set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"leave": False, "delay": 2}))
    model, info = getattr(transformers, auto_class).from_pretrained(
        name, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
    )
    for key in info["missing_keys"]:  # transformers leaves them random
        if not key.startswith("pooler"):
            raise ValueError(f"the checkpoint lacks {key}")
        model.pooler = None
    return model.eval()


def _tokenize(encode: Any, clean: Callable[[str], str], texts: list[str], **options: Any) -> list[list[int]]:
    return encode(list(map(clean, texts)), truncation=True, **options)["input_ids"]


def tokenizer(name: str, limit: int, clean: Callable[[str], str] = str, padded: bool = False) -> Tokenize:
    """`clean` is applied to each text first. With `padded`, each is filled up to `limit`."""
    from transformers import AutoTokenizer

    encode = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if len(encode) <= len(encode.all_special_ids):
        raise ValueError("its tokenizer files are missing")
    return functools.partial(_tokenize, encode, clean, max_length=limit, padding="max_length" if padded else False)


def preprocessing(
    name: str, reading: Reading, colours: Sequence[Sequence[float]], framing: Framing | None = None
) -> Preprocessing:
    """What the model's image processor does. If it has none, or that is passed over, the family's usual colours and framing."""
    from transformers import AutoImageProcessor

    usual = Preprocessing(Colours(*colours), framing=framing or Framing())
    if not reading.own_preprocessing:
        return usual
    try:
        processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except OSError:
        return usual._replace(notes=[f"has no preprocessor_config.json, so its colours' mean is taken to be {colours[0]}"])

    squash = not processor.size.get("shortest_edge")
    size = processor.size["height" if squash else "shortest_edge"]
    crop = 1.0
    if processor.do_center_crop:
        crop = min(1.0, processor.crop_size["height"] / size)
        size = processor.crop_size["height"]
    elif getattr(processor, "crop_pct", None):  # ConvNeXt's processor, which ResNets use too, crops only small sizes
        squash = squash or size >= 384
        crop = 1.0 if squash else processor.crop_pct
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else ([0.0] * 3, [1.0] * 3)
    return Preprocessing(Colours(mean, std), size, Framing(squash, crop, int(processor.resample)))


def activation(name: str) -> Any:
    from transformers.activations import ACT2FN

    faster = {"gelu": F.gelu, "quick_gelu": quick_gelu}
    return faster[name] if name in faster else ACT2FN[name]


def _take(linears: dict[str, nn.Linear], pattern: str) -> nn.Linear:
    return linears.pop(next(name for name in linears if re.search(pattern, name)))


def blocks(model: Any, rotary: nn.Module | None = None) -> list[Block]:
    """transformers renames inner attributes between releases, so parts are found by type and order, and q, k, v by any name."""
    config = model.config
    function = F.silu if getattr(config, "use_swiglu_ffn", False) else activation(config.hidden_act)
    found = []
    for layer in next(part for part in model.modules() if isinstance(part, nn.ModuleList)):
        linears = {name: part for name, part in layer.named_modules() if isinstance(part, nn.Linear)}
        qkv = [_take(linears, rf"\.({role}|{role[0]}_proj)$") for role in ("query", "key", "value")]
        gate = _take(linears, "gate") if any("gate" in name for name in linears) else None
        norms = [part for part in layer.modules() if isinstance(part, nn.LayerNorm)]
        scales = [scale for name, scale in layer.named_parameters() if name.endswith("lambda1")]
        post_norm = config.model_type == "bert"
        found.append(
            Block([*qkv, *linears.values()], norms, config.num_attention_heads, function, scales, post_norm, gate, rotary)
        )
    return found


# The families


def dino(name: str, reading: Reading) -> dict[str, Tower]:
    """Plain ViTs (DINO, google/vit-*) and DINOv2, with or without registers and SwiGLU."""
    model = load_model(name)
    pixels = preprocessing(name, reading, IMAGENET_COLOURS)
    if model.config.model_type == "vit":
        facts = pixels.facts(model.config.image_size)
    else:  # DINOv2 interpolates its positions
        facts = pixels.facts() | {"patch": model.config.patch_size}
    return {"image": split([pixels.colours, model.embeddings], blocks(model), model.layernorm, None, "first", **facts)}


class Rotary(nn.Module):
    """(n, H, T, d/H) -> the same, with the patches turned. The class token and the registers come first, and stay."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.angles = model.rotary_emb
        self.prefix = 1 + model.config.num_register_tokens
        self.patch = model.config.patch_size

    def forward(self, x: Tensor) -> Tensor:
        prefix, patches = x[:, :, : self.prefix], x[:, :, self.prefix :]
        side = math.isqrt(patches.shape[2]) * self.patch
        cos, sin = self.angles(x.new_empty(0, 3, side, side))  # it reads only the images' shape
        first, second = patches.chunk(2, 3)
        return torch.cat([prefix, patches * cos + torch.cat([-second, first], 3) * sin], 2)


def dinov3(name: str, reading: Reading) -> dict[str, Tower]:
    """Its positions enter every block as a rotation of the patches' queries and keys."""
    model = load_model(name)
    pixels = preprocessing(name, reading, IMAGENET_COLOURS)
    stem = [pixels.colours, model.embeddings]
    turning = blocks(model, Rotary(model))
    return {"image": split(stem, turning, model.norm, None, "first", patch=model.config.patch_size, **pixels.facts())}


def _cleaned(text: str) -> str:
    """As CLIP's captions were in training. transformers' tokenizer leaves this out."""
    import ftfy

    return html.unescape(html.unescape(ftfy.fix_text(text)))


def clip(name: str, reading: Reading) -> dict[str, Tower]:
    """CLIP in transformers' format, such as LAION's."""
    model = load_model(name)
    vision, text = model.vision_model, model.text_model
    pixels = preprocessing(name, reading, CLIP_COLOURS)
    image_tower = split(
        [pixels.colours, vision.embeddings, vision.pre_layrnorm],
        blocks(vision),
        vision.post_layernorm,
        model.visual_projection.weight.T,
        "first",
        logit_scale=model.logit_scale.exp().item(),
        **pixels.facts(vision.config.image_size),
    )
    tokenize = tokenizer(name, text.config.max_position_embeddings, _cleaned)
    projection = model.text_projection.weight.T
    text_tower = split([text.embeddings], blocks(text), text.final_layer_norm, projection, "last", tokenize=tokenize)
    return {"image": image_tower, "text": text_tower}


def siglip(name: str, reading: Reading) -> dict[str, Tower]:
    """The image tower has no class token, and its pooling head is the tail. Text is read at position 63."""
    model = load_model(name)
    vision, text = model.vision_model, model.text_model

    pixels = preprocessing(name, reading, SIGLIP_COLOURS, Framing(squash=reading.own_preprocessing))
    attention, mlp = vision.head.attention, vision.head.mlp
    linears = [*unfuse(attention.in_proj_weight, attention.in_proj_bias), attention.out_proj, mlp.fc1, mlp.fc2]
    head = PoolingHead(vision.head.probe, linears, vision.head.layernorm, attention.num_heads, mlp.activation_fn)
    image_tower = split_at_head(
        [pixels.colours, vision.embeddings],
        blocks(vision),
        vision.post_layernorm,
        head,
        logit_scale=model.logit_scale.exp().item(),  # the logits' bias shifts all alike, so no softmax sees it
        **pixels.facts(vision.config.image_size),
    )

    tokenize = tokenizer(name, text.config.max_position_embeddings, str.lower, padded=True)
    text_tower = split(
        [text.embeddings], blocks(text), text.final_layer_norm, text.head.weight.T, "last", tokenize=tokenize, padded=True
    )
    text_tower.tail.offset.copy_(-text.head.bias.detach())
    return {"image": image_tower, "text": text_tower}


def bert(name: str, reading: Reading) -> dict[str, Tower]:
    """Sentence models, such as MiniLM. The embedding is the mean of the tokens."""
    model = load_model(name)
    tokenize = tokenizer(name, min(128, model.config.max_position_embeddings))
    return {"text": split([model.embeddings], blocks(model), nn.Identity(), None, "mean", tokenize=tokenize)}


def _embed_images(model: Any, pixels: Tensor) -> Tensor:
    """The model's own pooling, or else the mean of its tokens."""
    output = getattr(model, "get_image_features", model)(pixel_values=pixels)
    if getattr(output, "pooler_output", None) is not None:
        return output.pooler_output.flatten(1)
    tokens = output.last_hidden_state
    return tokens.mean((2, 3) if tokens.ndim == 4 else 1)


def _embed_texts(model: Any, ids: Tensor) -> Tensor:
    return model(input_ids=ids).last_hidden_state.mean(1)


def other(name: str, reading: Reading) -> dict[str, Tower]:
    """Any other image or text model (ResNet, ConvNeXt, Swin, MPNet), wholly frozen."""
    model = load_model(name)
    if model.main_input_name == "input_ids" and not hasattr(model, "get_image_features"):
        return {"text": frozen([Calling(model, _embed_texts)], tokenize=tokenizer(name, 128))}
    model.config.mask_ratio = 0.0  # a masked autoencoder would hide random patches
    pixels = preprocessing(name, reading, IMAGENET_COLOURS)
    size = getattr(model.config, "image_size", 0)
    return {"image": frozen([pixels.colours, Calling(model, _embed_images)], patch=0 if size else 1, **pixels.facts(size))}


BY_MODEL_TYPE = {  # the `model_type` of a config.json
    "bert": bert,
    "clip": clip,
    "dinov2": dino,
    "dinov2_with_registers": dino,
    "dinov3_vit": dinov3,
    "siglip": siglip,
    "vit": dino,
}


class ImageClassifier(nn.Module):
    """A hub classifier: 8-bit pixels (n, S, S, 3) -> probabilities (n, len(names)). `size` is S, or 0 if any will do."""

    def __init__(self, name: str, reading: Reading) -> None:
        super().__init__()
        model = load_model(name, "AutoModelForImageClassification")
        pixels = preprocessing(name, reading, IMAGENET_COLOURS)
        self.colours = pixels.colours
        self.model = model
        self.framing = pixels.framing
        self.size = getattr(model.config, "image_size", 0)
        self.names = [label for _, label in sorted(model.config.id2label.items())]

    @torch.no_grad()
    def forward(self, pixels: Tensor) -> Tensor:
        return self.model(self.colours(pixels).to(self.model.dtype)).logits.float().softmax(1)
