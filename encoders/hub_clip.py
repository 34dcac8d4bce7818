"""CLIP in transformers' format, such as LAION's."""

import html

from . import hub
from .pixels import CLIP_COLOURS
from .tower import Reading, Tower, split


def _cleaned(text: str) -> str:
    """As CLIP's captions were in training. transformers' tokenizer leaves this out."""
    import ftfy

    return html.unescape(html.unescape(ftfy.fix_text(text)))


def load(name: str, reading: Reading) -> dict[str, Tower]:
    model = hub.load_model(name)
    vision, text = model.vision_model, model.text_model
    pixels = hub.preprocessing(name, reading.own_preprocessing, CLIP_COLOURS)
    image_tower = split(
        [pixels.colours, vision.embeddings, vision.pre_layrnorm],
        hub.blocks(vision),
        vision.post_layernorm,
        model.visual_projection.weight.T,
        "first",
        logit_scale=model.logit_scale.exp().item(),
        **pixels.facts(vision.config.image_size),
    )
    tokenize_as_given = hub.tokenizer(name, text.config.max_position_embeddings)

    def tokenize(texts: list[str]) -> list[list[int]]:
        return tokenize_as_given([_cleaned(text) for text in texts])

    projection = model.text_projection.weight.T
    text_tower = split([text.embeddings], hub.blocks(text), text.final_layer_norm, projection, "last", tokenize=tokenize)
    return {"image": image_tower, "text": text_tower}
