"""What a method trains on: the frozen trunks' output for its images and their prompts."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ssr2_vlc.encoders.tower import Tower
from ssr2_vlc.features.cache import CachedImages
from ssr2_vlc.features.retrieval import RetrievedText, candidate_names
from ssr2_vlc.features.text import Prompts
from ssr2_vlc.features.towers import Features
from ssr2_vlc.inputs.datasets import Sets
from ssr2_vlc.inputs.images import Images

Modal = dict[str, Tensor]  # a tensor for "image", and one for "text" if the method has any


def _unit_embeddings(tails: Any, images: CachedImages, prompts: Prompts | None) -> Modal:
    z = {"image": F.normalize(images.embed(tails["image"]), dim=1)}
    if prompts:
        z["text"] = prompts.embed(tails["text"])
    return z


class Views:
    """images, prompts: the cached tokens of each set. frozen: the pool's and the scored images' embeddings before training."""

    def __init__(
        self, features: Features, images: Sets[Images], tower: Tower, text: RetrievedText | None = None, all_tokens: bool = False
    ) -> None:
        settings = features.settings
        self.tower = tower
        self.text = text
        self.prompts: Sets[Any] = text.prompts if text else Sets(None, None, None)

        def tokens(part: Images) -> CachedImages:
            is_trained_on = part is images.pool and settings.epochs > 0
            return features.image_tokens(tower, part, settings.views if is_trained_on else 0, all_tokens=all_tokens)

        self.images = images.map(tokens)
        self.vocabulary = text.vocabulary if text else None
        if not settings.has_text:
            self.vocabulary = candidate_names(features, images.scored)
        tails = {"image": tower.tail, "text": text.tower.tail if text else None}
        self.frozen = self.images.without_validation().map(
            lambda part, prompts: _unit_embeddings(tails, part, prompts), self.prompts.without_validation()
        )

    def embed_pool(self, tails: Any) -> Modal:
        """The pool's unit embeddings (N, d) by these tails, unaugmented."""
        return _unit_embeddings(tails, self.images.pool, self.prompts.pool)

    def embed(self, tails: Any) -> Sets[Modal]:
        """The same for each set."""
        return self.images.map(lambda part, prompts: _unit_embeddings(tails, part, prompts), self.prompts)

    def through(self, model: Callable[[Tensor], Tensor]) -> Sets[Tensor]:
        """model(tokens) for each set's images, unaugmented."""
        return self.images.map(lambda part: part.embed(model))
