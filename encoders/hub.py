"""What the families that come through transformers share. All that depends on its inner names is here."""

import os
import re
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from .blocks import Block, quick_gelu
from .pixels import Colours, Framing, Preprocessing
from .tower import Tokenize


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


def tokenizer(name: str, limit: int, padded: bool = False) -> Tokenize:
    """With `padded`, SigLIP's way: in lower case, and filled up to `limit`."""
    from transformers import AutoTokenizer

    encode = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if len(encode) <= len(encode.all_special_ids):
        raise ValueError("its tokenizer files are missing")

    def tokenize(texts: list[str]) -> list[list[int]]:
        if padded:
            return encode([text.lower() for text in texts], truncation=True, max_length=limit, padding="max_length")["input_ids"]
        return encode(texts, truncation=True, max_length=limit)["input_ids"]

    return tokenize


def preprocessing(name: str, own: bool, colours: Sequence[Sequence[float]], framing: Framing | None = None) -> Preprocessing:
    """What the model's image processor does. Without `own`, or if it has none, the family's usual colours and framing."""
    from transformers import AutoImageProcessor

    usual = Preprocessing(Colours(*colours), framing=framing or Framing())
    if not own:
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
