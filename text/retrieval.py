"""Finding a run's text: the lexicons and the retriever that its settings name, and each image's nearest entries."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

import parallel
import rta
from cache import Views
from console import say
from encoders import Tower, is_clip
from settings import Settings

from .encoder import TextEncoder
from .prompts import Prompts
from .retriever import Retriever, Vocabulary

if TYPE_CHECKING:
    from backend import Backend, Images


def lexicon(backend: Backend, source: str, field: str = "lemma") -> list[str]:
    """The entries that --tags, --attributes or --vocabulary names. `field` is the part of WordNet that stands in for them."""
    if source == "wordnet":
        return list(dict.fromkeys(rta.wordnet(field).values()))
    if source in rta.LEXICON_SHA256:
        with parallel.first_goes_first():
            return rta.published_lexicon(source, backend.cache_dir / "published")
    return rta.read_lexicon(Path(source))


def word_memory(backend: Backend) -> list[str]:
    captions = backend.settings.captions
    return rta.word_memory(rta.wordnet("lemma").values() if captions == "wordnet" else Path(captions))


def _retriever_name(settings: Settings) -> str:
    if settings.retriever != "backbone":
        return settings.retriever
    if is_clip(settings.image_encoder, "--image-encoder", settings.reading):
        return settings.image_encoder
    if not is_clip(settings.text_encoder, "--text-encoder", settings.reading):
        return settings.image_encoder
    say(f"--image-encoder {settings.image_encoder} has no text tower, so {settings.text_encoder} retrieves")
    return settings.text_encoder


def load_retriever(backend: Backend) -> Retriever:
    settings = backend.settings
    name = _retriever_name(settings)
    with parallel.first_goes_first():
        retriever = Retriever(name, settings.text_encoder, backend.device, backend.precision, backend.cache_dir, settings.reading)
    backend.note_weights("retriever", retriever.image_key[0])
    return retriever


def query_views(backend: Backend, retriever: Retriever, images: Images, kept: int = 0) -> Views:
    """The unit queries of the plain views, and of `kept` augmented ones."""
    settings = backend.settings
    return backend.filled(retriever.views(images.sources, images.hashes, settings.image_size, kept, settings.jitter), "retrieval")


def _shares_trunk(backend: Backend, retriever: Retriever) -> bool:
    return retriever.image_key[0] == backend.weights.get("image_encoder") and backend.settings.image_size in (0, retriever.size)


def plain_queries(backend: Backend, retriever: Retriever, images: Images) -> Tensor:
    """Unit queries (N, d). A retriever that is the backbone reads the backbone's cached tokens."""
    tower = retriever.image
    if tower and _shares_trunk(backend, retriever):
        return F.normalize(backend.tokens(tower, images, resident=False).embed(tower.tail), dim=1)
    return query_views(backend, retriever, images).embed()


def embeddings_and_queries(backend: Backend, tower: Tower, retriever: Retriever, images: Images) -> tuple[Tensor, Tensor]:
    """The unit embeddings and the queries of images that are not cached. A trunk that serves both runs once."""
    views, pretrained = backend.tokens(tower, images), retriever.image
    if pretrained and _shares_trunk(backend, retriever):
        h, queries = views.embed(lambda x: torch.cat([tower.tail(x), pretrained.tail(x)], 1)).chunk(2, 1)
        return F.normalize(h, dim=1), F.normalize(queries, dim=1)
    return F.normalize(views.embed(tower.tail), dim=1), query_views(backend, retriever, images).embed()


def retrieve_prompts(
    backend: Backend, encoder: TextEncoder, retriever: Retriever, queries: Tensor, lexicons: Sequence[list[str]]
) -> Prompts:
    """Each image's nearest tags and attributes, behind the base prompt or joined with it in one sentence."""
    settings = backend.settings
    tags, attributes = lexicons
    tag_rows = rta.nearest(queries, retriever.keys(tags), settings.num_tags).cpu()
    attribute_rows = rta.nearest(queries, retriever.keys(attributes), settings.num_attributes).cpu()
    n_tags = tag_rows.shape[1]

    texts = [settings.base_prompt, *(tag.replace(rta.TAG_PREFIX, "") for tag in tags), *attributes]
    base_rows = torch.zeros_like(tag_rows[:, :1])
    table = torch.cat([base_rows, 1 + tag_rows, 1 + len(tags) + attribute_rows], 1)  # (N, prompts): indices into `texts`
    if settings.text == "joined":
        rows = [[texts[i] for i in row] for row in table.tolist()]
        texts = [rta.joined_sentence(row[0], row[1 : 1 + n_tags], row[1 + n_tags :]) for row in rows]
        table = torch.arange(len(texts))[:, None]
    return Prompts(encoder, texts, table, n_tags, settings.typos if backend.keep else 0)


def vocabulary(backend: Backend, retriever: Retriever, queries: Tensor, otherwise: list[str]) -> Vocabulary:
    """The names that clusters can get: those of --vocabulary, if it is given."""
    names = otherwise
    if backend.settings.vocabulary:
        names = retriever.shortlist(lexicon(backend, backend.settings.vocabulary), queries, 4)
    return Vocabulary(queries, retriever.keys(names).cpu(), names)
