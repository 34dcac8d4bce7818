"""Trunk + tail against each library's own forward pass."""

import pickle
import shutil
import urllib.request

import clip
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import unit
from safetensors.torch import load_file, save_file

import encoders
from encoders import WeightsError, load_tower
from text import TextEncoder

TEXTS = ["a fox", "", "the quick brown frog which has a long tail", "lemon", "a fox"]


def standardised(pixels, colours):
    return ((pixels / 255 - torch.tensor(colours[0])) / torch.tensor(colours[1])).permute(0, 3, 1, 2)


def reference(name, kind, pixels):
    """The library's model and its embeddings."""
    if name.endswith(".pt"):
        model = clip.load(name, device="cpu")[0]
        if kind == "text":
            return model, model.encode_text(clip.tokenize(TEXTS))
        return model, model.encode_image(standardised(pixels, encoders.CLIP_COLOURS))
    model = transformers.AutoModel.from_pretrained(name).eval()
    is_clip = model.config.model_type == "clip"
    if kind == "image":
        x = standardised(pixels, encoders.CLIP_COLOURS if is_clip else encoders.IMAGENET_COLOURS)
        return model, model.get_image_features(x).pooler_output if is_clip else model(x).last_hidden_state[:, 0]
    batch = transformers.AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt")
    if is_clip:
        return model, model.get_text_features(**batch).pooler_output
    mask = batch["attention_mask"][..., None]
    return model, (model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)


def compare(name, kind, size=32):
    tower = load_tower(name, kind)
    pixels = torch.randint(256, (3, size, size, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    if kind == "image":
        ours = tower.tail(tower.trunk(pixels))
        torch.testing.assert_close(tower.tail.all_tokens(tower.trunk(pixels))[:, 0], ours, atol=1e-4, rtol=1e-4)
    else:
        encoder = TextEncoder(tower, "fp32")
        encoder.dtype = torch.float32
        encoder.keep(TEXTS[:2])
        ours = encoder(TEXTS)
    model, theirs = reference(name, kind, pixels)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    for z in (ours, theirs):
        (F.normalize(z, dim=1) * unit(*z.shape).float()).sum().backward()

    # A parameter's counterpart is found by its values, so the test knows none of the libraries' attribute names.
    pieces = [(p.data, p.grad) for p in model.parameters() if p.grad is not None and p.ndim]
    pieces += [pair for p, g in pieces if len(p) % 3 == 0 for pair in zip(p.chunk(3), g.chunk(3), strict=True)]
    pieces += [(p.T, g.T) for p, g in pieces if p.ndim == 2]
    for title, parameter in tower.tail.named_parameters():
        if parameter.requires_grad and not (title == "projection" and torch.equal(parameter, torch.eye(len(parameter)))):
            (expected,) = (g for p, g in pieces if torch.equal(p, parameter))
            grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            torch.testing.assert_close(grad, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "kind"),
    [(name, "image") for name in ("clip.pt", "hub-clip", "dino")] + [(name, "text") for name in ("clip.pt", "hub-clip", "bert")],
)
def test_output_and_gradients_match_the_library(weights, name, kind):
    compare(str(weights / name), kind)


@pytest.mark.parametrize("size", [56, 28])
def test_dinov2_at_any_size(weights, size):
    compare(str(weights / "dinov2"), "image", size)


@pytest.mark.parametrize(
    ("name", "kind"), [("facebook/dinov2-small", "image"), ("sentence-transformers/all-MiniLM-L6-v2", "text")]
)
def test_the_small_preset_s_real_weights(name, kind):
    try:
        transformers.AutoConfig.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    compare(name, kind, 56)


def test_long_and_foreign_text_keeps_its_end_token_and_its_row(weights):
    tower, texts = load_tower(str(weights / "clip.pt"), "text"), ["fox", "meadow " * 300, "café 花 🦊", "frog"]
    ids = tower.tokenize(texts)
    assert [row[-1] for row in ids] == [49407] * 4 and len(ids[1]) == 77
    encoder = TextEncoder(tower, "fp32")
    torch.testing.assert_close(encoder.unit(texts), torch.cat([encoder.unit([text]) for text in texts]), atol=1e-4, rtol=0)


def test_offline_a_file_loads_and_a_name_is_refused(weights, tmp_path, monkeypatch):
    def offline(*args, **kwargs):
        raise OSError("offline")

    monkeypatch.setattr(urllib.request, "urlopen", offline)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert all(p.dtype == torch.float32 for p in load_tower(str(weights / "clip.pt"), "image").tail.parameters())
    for name in ("ViT-B/16", str(tmp_path / "absent.pt")):
        with pytest.raises(WeightsError, match=r"^cannot load --image-encoder .*--preset small$"):
            load_tower(name, "image", "--image-encoder")


def test_missing_weights_are_not_left_random(weights, tmp_path):
    folder = shutil.copytree(weights / "dinov2", tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    save_file({name: x for name, x in tensors.items() if name != "layernorm.weight"}, folder / "model.safetensors")
    with pytest.raises(WeightsError, match="lacks layernorm"):
        load_tower(str(folder), "image")


def test_a_checkpoint_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    (tmp_path / "bad.pt").write_bytes(pickle.dumps(Payload(), protocol=2))
    with pytest.raises(WeightsError):
        load_tower(str(tmp_path / "bad.pt"), "image")
    assert not (tmp_path / "touched").exists()
