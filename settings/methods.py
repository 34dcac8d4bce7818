"""The methods and baselines, and the rules by which they differ that no flag changes."""

from typing import NamedTuple


class Method(NamedTuple):
    script: str  # "ssr2", "vlc" or "discover": which script runs it
    has_text: bool = False
    trains: bool = True
    uses_labels: bool = True  # in its clustering
    trains_projection: bool = False  # of the pretrained towers, beside their last blocks
    trains_gains: bool = False  # of the classifiers
    plain_first_view: bool = False  # one of an image's two views is the image itself
    reads_all_tokens: bool = False  # of the last block, and not the class token alone
    decays_vectors: bool = True  # weight decay reaches biases and gains
    contrastive_weight: float | None = None  # the labelled term's share of a contrastive loss; None: --supervised-weight
    validates: bool = False  # on the test split, for K and the best epoch
    drops_old_names: bool = False  # --drop-class-names takes out the old classes' names too
    renames: bool = False  # a new --vocabulary renames a finished run's classes


_IN_VLC_SCRIPT = Method("vlc", validates=True, drops_old_names=True)
RULES = {
    "ssr2": Method("ssr2", has_text=True, trains_projection=True, trains_gains=True, contrastive_weight=0.35),
    "textgcd": Method("ssr2", has_text=True, trains_projection=True, contrastive_weight=0.35),
    "simgcd": Method("ssr2", decays_vectors=False),
    "vlc": _IN_VLC_SCRIPT._replace(has_text=True, plain_first_view=True, reads_all_tokens=True),
    "gcd": _IN_VLC_SCRIPT,
    "kmeans": _IN_VLC_SCRIPT._replace(trains=False, uses_labels=False),
    "sskmeans": _IN_VLC_SCRIPT._replace(trains=False),
    "ward": _IN_VLC_SCRIPT._replace(trains=False, uses_labels=False),
    "discover": Method("discover", trains=False, renames=True),
}
METHODS = {script: tuple(name for name, rules in RULES.items() if rules.script == script) for script in ("ssr2", "vlc")}
