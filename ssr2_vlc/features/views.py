"""What a method's model is given: each image's trunk tokens or pixels, and then its prompts, if it has any."""

import functools
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ssr2_vlc import system
from ssr2_vlc.encoders.tower import Tower
from ssr2_vlc.features.cache import CachedImages
from ssr2_vlc.features.loader import Input, Loader
from ssr2_vlc.features.pixels import Augment
from ssr2_vlc.features.retrieval import RetrievedText, candidate_names
from ssr2_vlc.features.text import Prompts
from ssr2_vlc.features.towers import Features
from ssr2_vlc.inputs.datasets import Sets
from ssr2_vlc.inputs.images import Images

Modal = dict[str, Tensor]  # a tensor for "image", and one for "text" if the method has any


class Views:
    """images: for each set, the loader of the model's inputs. tokens, prompts: the frozen trunks' cached output.
    frozen: the pool's and the scored images' unit embeddings before training. See `Run.views` for the arguments.
    """

    def __init__(
        self,
        features: Features,
        images: Sets[Images],
        tower: Tower,
        text: RetrievedText | None = None,
        augment: Augment | None = None,
        pixels: bool = False,
        all_tokens: bool = False,
    ) -> None:
        settings = features.settings
        self.tower = tower
        self.text = text
        self.augment = augment
        self.gives_pixels = pixels
        self.prompts: Sets[Any] = text.prompts if text else Sets(None, None, None)

        def tokens(part: Images) -> CachedImages:
            is_trained_on = part is images.pool and settings.epochs > 0 and not pixels
            cached = features.image_tokens(tower, part, settings.views if is_trained_on else 0, augment)
            if not pixels:
                features.hold_on_gpu(cached, all_tokens)
            return cached

        def loader(cached: CachedImages, prompts: Prompts | None) -> Loader:
            inputs = [cached.as_input()]
            if pixels:
                inputs = [Input(cached.pixels, functools.partial(system.put, device=features.device), 3 * tower.size**2)]
            if prompts:
                inputs.append(prompts.as_input())
            return Loader(inputs, len(cached), features.device)

        def frozen(cached: CachedImages, prompts: Prompts | None) -> Modal:
            z = {"image": F.normalize(cached.loader().embed(tower.tail), dim=1)}
            if text and prompts:
                z["text"] = prompts.embed(text.tower.tail)
            return z

        self.tokens = images.map(tokens)
        features.prepare_for_training(self.tokens.pool)
        self.images = self.tokens.map(loader, self.prompts)
        self.frozen = self.tokens.without_validation().map(frozen, self.prompts.without_validation())
        self.vocabulary = text.vocabulary if text else None
        if not settings.has_text:
            self.vocabulary = candidate_names(features, images)

    def through(self, model: Callable[..., Any], then: Callable[..., Any] = lambda output: output) -> Sets[Any]:
        """For each set, then(model(*inputs)) of its plain views, in eval mode. Each tensor in it is (N, ...), on the CPU."""
        return self.images.map(lambda loader: loader.embed(model, then=then))


def by_modality(x: Tensor | Modal) -> Modal:
    return x if isinstance(x, dict) else {"image": x}


def embeddings(output: Any) -> Modal:
    """The unit embeddings that a model's `forward` gives, alone or first of several outputs."""
    return by_modality(output[0] if isinstance(output, tuple) else output)


def image_embedding(output: Any) -> Tensor:
    return embeddings(output)["image"]
