"""Small random checkpoints, saved and loaded as a user's files would be, and photos that they can tell apart."""

import shutil
import string

import hypothesis
import pytest
import torch
import transformers
from helpers import LAYERS, Trainer, paint_classes, roughen, save_clip

from ssr2_vlc.baselines import gcd, selex

NOUNS = ["fox", "frog", "jay", "lemon", "orchid", "iceberg", "kettle", "violin", "harbour", "meadow", "candle", "ladder"]
NOUNS += ["class4", "class5"]  # as two new classes are called
FEW_PROCESSES = {"fission.autostart": False, "dom.ipc.processPrelaunch.enabled": False, "dom.ipc.keepProcessesAlive.file": 1}

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
hypothesis.settings.load_profile("seeded")


def redrawn(model):
    """With the same weights under every release of torch and transformers, whose own ways of drawing them change."""
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim > 1:
                parameter.copy_(torch.randn_like(parameter) * parameter.std().round(decimals=2))
    return roughen(model)


def save_siglip(folder, pieces):
    text = LAYERS | {"vocab_size": len(pieces), "max_position_embeddings": 64, "bos_token_id": 2, "eos_token_id": 3}
    config = transformers.SiglipConfig(text_config=text, vision_config=LAYERS | {"image_size": 32, "patch_size": 8})
    redrawn(transformers.SiglipModel(config)).save_pretrained(folder)
    transformers.BertTokenizer(vocab={c: i for i, c in enumerate(pieces)}, do_lower_case=False).save_pretrained(folder)
    transformers.SiglipImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)


@pytest.fixture(autouse=True)
def narrow_heads(request):
    """GCD's and SelEx's 65,536 outputs would take five sixths of a small run's time. The slow tests keep them."""
    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("slow"):
            for module in (gcd, selex):
                patch.setattr(module, "WIDTH", 1024)
        yield


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    torch.manual_seed(0)
    save_clip(folder / "clip.pt", layers=2)

    letters = [*string.ascii_lowercase, *(f"{c}</w>" for c in string.ascii_lowercase), "<|startoftext|>", "<|endoftext|>"]
    transformers.CLIPTokenizer(vocab={c: i for i, c in enumerate(letters)}, merges=[]).save_pretrained(folder / "hub-clip")
    text = LAYERS | {"vocab_size": 54, "bos_token_id": 52, "eos_token_id": 53}
    vision = LAYERS | {"image_size": 32, "patch_size": 8}
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase, *(f"##{c}" for c in string.ascii_lowercase)]
    transformers.BertTokenizer(vocab={c: i for i, c in enumerate(pieces)}).save_pretrained(folder / "bert")
    names = dict(enumerate(["red fox", "green frog", "blue jay", "lemon", "orchid", "iceberg"]))
    resnet = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[16, 32], depths=[1, 1], id2label=names)
    models = {
        "hub-clip": transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=24)),
        "dinov2": transformers.Dinov2Model(transformers.Dinov2Config(**LAYERS, image_size=56, patch_size=14)),
        "dino": transformers.ViTModel(transformers.ViTConfig(**vision)),
        "bert": transformers.BertModel(transformers.BertConfig(**LAYERS, vocab_size=len(pieces))),
        "resnet": transformers.ResNetForImageClassification(resnet),
    }
    for name, model in models.items():
        redrawn(model).save_pretrained(folder / name)

    (folder / "tags.csv").write_text("".join(f"a photo of a {noun}\n" for noun in NOUNS))
    (folder / "attributes.csv").write_text("".join(f'"{noun}, which has a smooth and shiny surface"\n' for noun in NOUNS))
    save_siglip(folder / "siglip", pieces)
    (folder / "captions.tsv").write_text("".join(f"https://example.org/{noun}.jpg\tThe {noun} at dawn\n" for noun in NOUNS))
    return folder


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """Six separable classes, with eight images each in train/ and four in test/."""
    root = tmp_path_factory.mktemp("colours")
    paint_classes(root / "train", 6, 8)
    paint_classes(root / "test", 6, 4, seed=1)
    return root


@pytest.fixture(scope="session")
def shared_trainer(weights, colours, tmp_path_factory):
    return Trainer(weights, colours, tmp_path_factory.mktemp("runs"))


@pytest.fixture
def cold(weights, colours, tmp_path):
    """Starts with an empty cache."""
    return Trainer(weights, colours, tmp_path)


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def train(weights, colours, tmp_path, shared_cache, request):
    """Shares a cache with the other tests, unless this one patches code, and so might spoil it."""
    if "monkeypatch" in request.fixturenames:
        return Trainer(weights, colours, tmp_path)
    return Trainer(weights, colours, tmp_path, shared_cache)


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    return tmp_path_factory.mktemp("downloads")


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request, downloads):
    names = {"chromium": ["chromium", "chromium-browser", "google-chrome"], "firefox": ["firefox", "firefox-esr"]}
    program = next(filter(None, map(shutil.which, names[request.param])), None)
    if not program:
        pytest.skip(f"needs {request.param} on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        if request.param == "chromium":
            yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])
        else:  # this channel drives an ordinary Firefox
            options = {"channel": "moz-firefox", "downloads_path": downloads, "firefox_user_prefs": FEW_PROCESSES}
            yield playwright.firefox.launch(executable_path=program, **options)
