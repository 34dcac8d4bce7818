"""Models in open_clip's format, such as BioCLIP: a folder or hub repository with an open_clip_config.json."""

import os

from .openai_clip import split_image, split_text, unpadded
from .pixels import CLIP_COLOURS, RESAMPLING, Colours, Framing
from .tower import Reading, Tower, WeightsError
from .whole import Calling, frozen, split_if_equal


def load(name: str, reading: Reading) -> dict[str, Tower]:
    try:
        import open_clip
    except ImportError as error:
        raise WeightsError(f"{name} is in open_clip's format: pip install open_clip_torch") from error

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
        tokenize=lambda texts: padded_ids(texts).tolist(),
        padded=True,
    )
    return {
        "image": split_if_equal(whole_image, lambda: split_image(visual, colours, **facts)),
        "text": split_if_equal(whole_text, lambda: split_text(getattr(model, "text", model), unpadded(padded_ids))),
    }
