"""SigLIP and SigLIP 2. The image tower has no class token, and its pooling head is the tail. Text is read at position 63."""

from . import hub
from .blocks import PoolingHead, unfuse
from .pixels import Framing
from .tower import Reading, Tower, split, split_at_head

COLOURS = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)


def load(name: str, reading: Reading) -> dict[str, Tower]:
    model = hub.load_model(name)
    vision, text = model.vision_model, model.text_model

    pixels = hub.preprocessing(name, reading.own_preprocessing, COLOURS, Framing(squash=reading.own_preprocessing))
    attention, mlp = vision.head.attention, vision.head.mlp
    linears = [*unfuse(attention.in_proj_weight, attention.in_proj_bias), attention.out_proj, mlp.fc1, mlp.fc2]
    head = PoolingHead(vision.head.probe, linears, vision.head.layernorm, attention.num_heads, mlp.activation_fn)
    image_tower = split_at_head(
        [pixels.colours, vision.embeddings],
        hub.blocks(vision),
        vision.post_layernorm,
        head,
        logit_scale=model.logit_scale.exp().item(),  # the logits' bias shifts all alike, so no softmax sees it
        **pixels.facts(vision.config.image_size),
    )

    tokenize = hub.tokenizer(name, text.config.max_position_embeddings, padded=True)
    text_tower = split(
        [text.embeddings], hub.blocks(text), text.final_layer_norm, text.head.weight.T, "last", tokenize=tokenize, padded=True
    )
    text_tower.tail.offset.copy_(-text.head.bias.detach())
    return {"image": image_tower, "text": text_tower}
