"""CLIP in transformers' format, such as LAION's."""

from . import hub
from .pixels import CLIP_COLOURS
from .tower import Tower, split


def load(name: str, own_preprocessing: bool) -> dict[str, Tower]:
    model = hub.load_model(name)
    vision, text = model.vision_model, model.text_model
    pixels = hub.preprocessing(name, own_preprocessing, CLIP_COLOURS)
    image_tower = split(
        [pixels.colours, vision.embeddings, vision.pre_layrnorm],
        hub.blocks(vision),
        vision.post_layernorm,
        model.visual_projection.weight.T,
        "first",
        logit_scale=model.logit_scale.exp().item(),
        **pixels.facts(vision.config.image_size),
    )
    tokenize = hub.tokenizer(name, text.config.max_position_embeddings)
    projection = model.text_projection.weight.T
    text_tower = split([text.embeddings], hub.blocks(text), text.final_layer_norm, projection, "last", tokenize=tokenize)
    return {"image": image_tower, "text": text_tower}
