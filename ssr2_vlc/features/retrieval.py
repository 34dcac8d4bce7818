"""Finding a run's text: SSR²-GCD's prompts, VLC's words, and the candidates for new classes' names."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ssr2_vlc import rta, system
from ssr2_vlc.encoders.tower import Tower
from ssr2_vlc.features.cache import CachedImages
from ssr2_vlc.features.pixels import Augment
from ssr2_vlc.features.retriever import Retriever
from ssr2_vlc.features.text import Prompts, TextTrunk
from ssr2_vlc.features.towers import Features
from ssr2_vlc.inputs import tables
from ssr2_vlc.inputs.datasets import Sets
from ssr2_vlc.inputs.images import Images, content_hash
from ssr2_vlc.store import Store
from ssr2_vlc.system import UserError

ATTRIBUTES_SHORTLISTED = 1920  # at most, where text is slow to embed; fewer than of the tags, which weigh twice as much


class Vocabulary(NamedTuple):
    """What new classes are named from."""

    entries: list[str]
    keys: Tensor  # (m, d): the entries' unit embeddings
    queries: Tensor  # (n, d): those of some scored images, in the same space
    rows: Tensor | slice = slice(None)  # which images those are
    pool_queries: Tensor | None = None  # the pool's, if the retriever is another model than the image encoder


class Prompting(NamedTuple):
    """How an image's text is made of the entries that are nearest to it."""

    base_prompt: str
    num_tags: int
    num_attributes: int
    joined: bool  # in one sentence, instead of being aggregated
    alpha: float


def lexicon(features: Features, source: str, field: str = "lemma") -> list[str]:
    """The entries that --tags, --attributes or --vocabulary names. `field` is the part of WordNet that stands in for them."""
    if source == "wordnet":
        return list(dict.fromkeys(rta.wordnet(field).values()))
    if source in rta.LEXICON_SHA256:
        return rta.published_lexicon(source, features.cache_dir / "published")
    return tables.read_list(Path(source))


def word_memory(source: str, cache_dir: Path) -> list[str]:
    """The words of --captions. CC12M's take minutes to read, so a file's are cached, as the UTF-8 of their lines."""
    if source == "wordnet":
        return rta.word_memory(rta.wordnet("lemma").values())
    store, name = Store(cache_dir, "words"), content_hash(source)
    if (stored := store.read_bytes(name)) is not None:
        return stored.decode().split("\n")
    words = rta.word_memory(system.progress(tables.captions(Path(source)), "reading captions"))
    store.write({name: torch.frombuffer(bytearray("\n".join(words).encode()), dtype=torch.uint8)})
    return words


def _without(entries: list[str], class_names: Sequence[str], single_words: bool = False) -> list[str]:
    kept = rta.without_names(entries, class_names, single_words) if class_names else entries
    if not kept:
        raise UserError("--drop-class-names leaves no text to retrieve: give a larger lexicon")
    return kept


def _check_dropped(class_names: Sequence[str], removed: int) -> None:
    if class_names and not removed:
        raise UserError(f"--drop-class-names finds no class's name in the text, not even {class_names[0]!r}: leave it out")


def _vocabulary(retriever: Retriever, queries: Sets[Tensor], entries: list[str] | None = None) -> Vocabulary:
    """Of --vocabulary if that is given, and otherwise of the run's own `entries`, or of WordNet's nouns if it has none."""
    source = retriever.features.settings.vocabulary
    if source or entries is None:
        entries = retriever.shortlist(lexicon(retriever.features, source or "wordnet"), queries.scored, 4)
    pool_queries = None if retriever.is_image_encoder else queries.pool
    return Vocabulary(entries, retriever.keys(entries).cpu(), queries.scored, pool_queries=pool_queries)


def candidate_names(features: Features, images: Sets[Images]) -> Vocabulary | None:
    """For a method with no text of its own: WordNet's nouns or --vocabulary, if it has a --retriever."""
    if not features.settings.retriever:
        return None
    retriever = Retriever(features)
    return _vocabulary(retriever, images.without_validation().map(retriever.queries))


def nearest_prompts(
    retriever: Retriever, tower: Tower, queries: Tensor, prompting: Prompting, lexicons: Sequence[list[str]], typos: int = 0
) -> Prompts:
    """Each image's nearest tags and attributes, behind the base prompt or joined with it in one sentence."""
    features, (tags, attributes) = retriever.features, lexicons
    tag_rows = rta.nearest(queries, retriever.keys(tags), prompting.num_tags).cpu()
    attribute_rows = rta.nearest(queries, retriever.keys(attributes), prompting.num_attributes).cpu()
    n_tags = tag_rows.shape[1]

    texts = [prompting.base_prompt, *(tag.replace(rta.TAG_PREFIX, "") for tag in tags), *attributes]
    base_rows = torch.zeros_like(tag_rows[:, :1])
    table = torch.cat([base_rows, 1 + tag_rows, 1 + len(tags) + attribute_rows], 1)  # (N, prompts): indices into `texts`
    if prompting.joined:
        rows = [[texts[i] for i in row] for row in table.tolist()]
        texts = [rta.joined_sentence(row[0], row[1 : 1 + n_tags], row[1 + n_tags :]) for row in rows]
        table = torch.arange(len(texts))[:, None]
    trunk = TextTrunk(tower, features.precision, features.cache_dir)
    return Prompts(trunk, texts, table, n_tags, typos, prompting.alpha)


class RetrievedText:
    """Each image's prompts for the text tower. sources: what --tags and --attributes name."""

    def __init__(
        self,
        features: Features,
        tower: Tower,
        images: Sets[Images],
        prompting: Prompting,
        sources: tuple[str, str],
        dropped_names: Sequence[str] = (),
    ) -> None:
        self.tower = tower
        self.prompting = prompting
        all_tags, all_attributes = lexicon(features, sources[0]), lexicon(features, sources[1], "definition")
        tags, attributes = _without(all_tags, dropped_names), _without(all_attributes, dropped_names)
        self.removed = {"tags": len(all_tags) - len(tags), "attributes": len(all_attributes) - len(attributes)}
        _check_dropped(dropped_names, sum(self.removed.values()))

        retriever = Retriever(features)
        queries = images.map(retriever.queries)
        tags = retriever.shortlist(tags, queries.pool, prompting.num_tags)
        attributes = retriever.shortlist(attributes, queries.pool, prompting.num_attributes, ATTRIBUTES_SHORTLISTED)
        self.lexicons = [tags, attributes]  # as they were searched

        def prompts(part: Tensor) -> Prompts:
            typos = features.settings.typos if part is queries.pool else 0
            return nearest_prompts(retriever, tower, part, prompting, self.lexicons, typos)

        self.prompts = queries.map(prompts)
        self.vocabulary = _vocabulary(retriever, queries, tags)


class Words:
    """A word memory, and what searches it: the embedding h, or where images and words share no space, a frozen retriever.

    frozen: the images' unit embeddings before training. count: the words that an image gets. augment: the method's.
    """

    def __init__(
        self,
        features: Features,
        images: Sets[Images],
        frozen: Sets[dict[str, Tensor]],
        captions: str,
        count: int,
        dropped_names: Sequence[str] = (),
        augment: Augment | None = None,
    ) -> None:
        settings = features.settings
        whole = system.on_first(lambda: word_memory(captions, features.cache_dir))
        allowed = _without(whole, dropped_names, single_words=True)
        self.removed = len(whole) - len(allowed)
        _check_dropped(dropped_names, self.removed)
        retriever = Retriever(features)
        if retriever.image and retriever.name != settings.text_encoder and "text_encoder" in settings.changes():
            system.warn(f"--text-encoder has no effect, since {retriever.name} embeds the words itself")

        self.cached_queries: CachedImages | None = None  # the retriever's, of the pool's views; none where h searches
        self.queries = frozen.map(lambda z: z["image"])
        if not (retriever.image and retriever.name == settings.image_encoder):
            self.cached_queries = retriever.cached_queries(images.pool, settings.views, augment)
            features.prepare_for_training(self.cached_queries)
            needed = images if settings.inductive else images.without_validation()
            self.queries = needed.map(lambda part: retriever.cached_queries(part).loader().embed())

        self.memory = retriever.shortlist(allowed, self.queries.pool, count)
        self.keys = retriever.keys(self.memory)
        self.vocabulary = _vocabulary(retriever, self.queries, self.memory)
        means = self.queries.without_validation().map(lambda queries: rta.mean_words(queries, self.keys, count))
        self.frozen = frozen.map(lambda z, t: z | {"text": t}, means)  # with the mean of each image's nearest words
