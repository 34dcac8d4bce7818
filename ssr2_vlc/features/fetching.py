"""All that a command reads from the network: --fetch gets it beforehand."""

from dataclasses import replace

from ssr2_vlc import rta
from ssr2_vlc.features.joined import JoinedEncoders
from ssr2_vlc.features.retrieval import lexicon
from ssr2_vlc.features.retriever import Retriever
from ssr2_vlc.features.towers import Features
from ssr2_vlc.inputs import datasets
from ssr2_vlc.settings import Common


def load_models(settings: Common) -> Features:
    """Load each of the command's pretrained models once, on the CPU. The result has their fingerprints."""
    features = Features(replace(settings, device="cpu"), keep=False)
    for kind in settings.towers:
        features.tower(kind)
    if encoders := getattr(settings, "encoders", ""):
        JoinedEncoders(features, encoders)
    if settings.retriever:
        Retriever(features, is_fixed=not encoders)
    return features


def fetch(settings: Common) -> None:
    """It fails where the command itself would, on a dataset that is missing or laid out wrongly."""
    if settings.dataset:
        datasets.three_sets(settings, datasets.load(settings), validates=False)
    features = load_models(settings)
    for source in settings.texts().values():
        if source in rta.LEXICON_SHA256:
            lexicon(features, source)
