"""Any other image or text model that transformers knows (ResNet, ConvNeXt, Swin, MPNet), wholly frozen."""

from typing import Any

from torch import Tensor

from . import hub
from .pixels import IMAGENET_COLOURS
from .tower import Reading, Tower
from .whole import Calling, frozen


def _embed_images(model: Any, pixels: Tensor) -> Tensor:
    """The model's own pooling, or else the mean of its tokens."""
    output = getattr(model, "get_image_features", model)(pixel_values=pixels)
    if getattr(output, "pooler_output", None) is not None:
        return output.pooler_output.flatten(1)
    tokens = output.last_hidden_state
    return tokens.mean((2, 3) if tokens.ndim == 4 else 1)


def _embed_texts(model: Any, ids: Tensor) -> Tensor:
    return model(input_ids=ids).last_hidden_state.mean(1)


def load(name: str, reading: Reading) -> dict[str, Tower]:
    model = hub.load_model(name)
    if model.main_input_name == "input_ids" and not hasattr(model, "get_image_features"):
        return {"text": frozen([Calling(model, _embed_texts)], tokenize=hub.tokenizer(name, 128))}
    model.config.mask_ratio = 0.0  # a masked autoencoder would hide random patches
    pixels = hub.preprocessing(name, reading.own_preprocessing, IMAGENET_COLOURS)
    size = getattr(model.config, "image_size", 0)
    return {"image": frozen([pixels.colours, Calling(model, _embed_images)], patch=0 if size else 1, **pixels.facts(size))}
