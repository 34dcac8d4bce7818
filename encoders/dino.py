"""Plain ViTs (DINO, google/vit-*) and DINOv2, with or without registers and SwiGLU."""

from . import hub
from .pixels import IMAGENET_COLOURS
from .tower import Reading, Tower, split


def load(name: str, reading: Reading) -> dict[str, Tower]:
    model = hub.load_model(name)
    pixels = hub.preprocessing(name, reading.own_preprocessing, IMAGENET_COLOURS)
    if model.config.model_type == "vit":
        facts = pixels.facts(model.config.image_size)
    else:  # DINOv2 interpolates its positions
        facts = pixels.facts() | {"patch": model.config.patch_size}
    return {"image": split([pixels.colours, model.embeddings], hub.blocks(model), model.layernorm, None, "first", **facts)}
