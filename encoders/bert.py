"""BERT sentence models, such as MiniLM. The embedding is the mean of the tokens."""

from torch import nn

from . import hub
from .tower import Reading, Tower, split


def load(name: str, reading: Reading) -> dict[str, Tower]:
    model = hub.load_model(name)
    tokenize = hub.tokenizer(name, min(128, model.config.max_position_embeddings))
    return {"text": split([model.embeddings], hub.blocks(model), nn.Identity(), None, "mean", tokenize=tokenize)}
