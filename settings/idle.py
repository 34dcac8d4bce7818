"""Which flags have no effect under which settings, so that a command can say so."""

from collections.abc import Iterable

from .flags import Settings, option

_OF_A_STEP = """batch_size views jitter lr encoder_lr cosine_encoder momentum weight_decay representation eps supervised_weight
typos alignment nu student_temperature teacher_start teacher_end entropy_weight text_swap supcon cross_loss"""
_OF_PROMPTS = "attributes num_tags num_attributes base_prompt text typos"
_OF_VLC = "text_swap supcon cross_loss image_branch text_pooling residual"


def _conditions(settings: Settings) -> list[tuple[bool, str, str]]:
    """Whether a condition holds, the flags that are idle then, and the condition in words."""
    method = f"with --method {settings.method}"
    is_vlc, is_gcd = settings.method == "vlc", settings.method == "gcd"
    no_text_in_loss = is_vlc and settings.cross_loss == "infonce"
    no_new_layers = is_vlc and settings.image_branch == "none" and settings.text_pooling == "mean"
    return [
        (not settings.rules.trains, f"epochs curves {_OF_A_STEP}", f"{method}, which trains nothing"),
        (settings.epochs == 0, _OF_A_STEP, "with --epochs 0"),
        (not settings.has_text, f"{_OF_PROMPTS} {_OF_VLC}", f"{method}, which has no text"),
        (not settings.retriever, "text_encoder tags captions num_words drop_class_names", f"{method} and no --retriever"),
        (is_vlc, "representation eps", method),
        (is_vlc and settings.image_branch != "attention", "residual", f"with --image-branch {settings.image_branch}"),
        (no_text_in_loss, "text_swap", "with --cross-loss infonce"),
        (no_new_layers, "lr", "with no new layer to train"),
        (is_gcd and settings.representation == "ssr2", "supervised_weight lr", f"{method} --representation ssr2"),
        (settings.representation != "ssr2", "eps", f"with --representation {settings.representation}"),
        (settings.alignment == "none", "nu", "without --alignment"),
        (settings.encoder_lr == 0, "cosine_encoder", "with --encoder-lr 0"),
        (settings.script == "ssr2" and settings.num_classes != "auto", "k_rule", "without --num-classes auto"),
        (not settings.starts_clustered, "clustering", "without --recipe adaptive"),
        (not settings.dataset, "curves", "on your own photos, which have no ground truth"),
        (settings.dataset in ("", "digits"), "data_root", "without a dataset on disk"),
        (not settings.export, "export_as", "without --export"),
    ]


def idle_flags(settings: Settings, given: Iterable[str]) -> list[str]:
    """A sentence for each of the given flags that will do nothing."""
    sentences = []
    for name in given:
        reasons = [reason for holds, names, reason in _conditions(settings) if holds and name in names.split()]
        if reasons:
            sentences.append(f"{option(name)} has no effect {reasons[0]}")
    return sentences
