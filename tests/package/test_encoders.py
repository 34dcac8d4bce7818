"""Trunk + tail against each library's own forward pass."""

import copy
import functools
import hashlib
import json
import pickle
import shutil
import warnings
from pathlib import Path
from unittest import mock

import clip
import huggingface_hub
import numpy as np
import open_clip
import peft
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from helpers import LAYERS, refusal, roughen, save_clip, unit
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pretend import pretend
from safetensors.torch import load_file, save_file

from ssr2_vlc import data, storage, upgrade
from ssr2_vlc.encoders import hub, loading, openai_clip, parts
from ssr2_vlc.encoders.loading import load_tower
from ssr2_vlc.encoders.tower import fingerprint
from ssr2_vlc.features.text import TextTrunk
from ssr2_vlc.system import UserError
from train_ssr2 import Settings

TEXTS = ["a fox", "", "the quick Brown frog which has a long tail", "lemon", "a fox"]
HALVES = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
ODD_COLOURS = (0.3, 0.4, 0.5), (0.2, 0.3, 0.25)


# One model's towers are compared one after the other, so each library reads it once.
load_towers = functools.lru_cache(1)(loading.load_towers)
hub_model = functools.lru_cache(1)(lambda name: transformers.AutoModel.from_pretrained(name).eval())
hub_tokenizer = functools.lru_cache(1)(transformers.AutoTokenizer.from_pretrained)
open_clip_model = functools.lru_cache(1)(lambda address: open_clip.create_model(address).eval())


def standardised(pixels, colours):
    return ((pixels / 255 - torch.tensor(colours[0])) / torch.tensor(colours[1])).permute(0, 3, 1, 2)


def hub_reference(name, kind, pixels):
    model = hub_model(name)
    family = model.config.model_type
    if kind == "image":
        x = standardised(pixels, {"clip": parts.CLIP_COLOURS, "siglip": HALVES}.get(family, parts.IMAGENET_COLOURS))
        if family in ("clip", "siglip"):
            return model, lambda model: model.get_image_features(x).pooler_output
        return model, lambda model: model(x).last_hidden_state[:, 0]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if family == "siglip":
        batch = tokenizer([text.lower() for text in TEXTS], padding="max_length", max_length=64, return_tensors="pt")
        return model, lambda model: model.get_text_features(batch["input_ids"]).pooler_output
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    if family == "clip":
        return model, lambda model: model.get_text_features(**batch).pooler_output
    mask = batch["attention_mask"][..., None]
    return model, lambda model: (model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)


def reference(name, kind, pixels):
    """The library's model, and a function that gives that model's embeddings."""
    if Path(name).name.startswith("timm"):
        model = timm.create_model(f"local-dir:{name}", pretrained=True, num_classes=0).eval()
        return model, lambda model: model(standardised(pixels, ODD_COLOURS))
    if name in openai_clip.REPOSITORIES:
        model = open_clip_model(f"hf-hub:{openai_clip.REPOSITORIES[name]}")
        tokenize, colours = open_clip.tokenize, parts.CLIP_COLOURS
    elif Path(name).name.startswith("open-clip"):
        model, tokenize, colours = open_clip_model(f"local-dir:{name}"), open_clip.tokenize, ODD_COLOURS
    elif name.endswith(".pt"):
        model, tokenize, colours = clip.load(name, device="cpu")[0], clip.tokenize, parts.CLIP_COLOURS
    else:
        return hub_reference(name, kind, pixels)
    if kind == "text":
        return model, lambda model: model.encode_text(tokenize(TEXTS))
    return model, lambda model: model.encode_image(standardised(pixels, colours))


def save_timm(folder, architecture, **arguments):
    model = roughen(timm.create_model(architecture, **arguments))
    config = {
        "input_size": [3, 32, 32],
        "mean": ODD_COLOURS[0],
        "std": ODD_COLOURS[1],
        "crop_pct": 0.9,
        "interpolation": "bilinear",
    }
    model.pretrained_cfg = model.pretrained_cfg | config
    timm.models.save_for_hf(model, folder, model_args=arguments, safe_serialization=True)


def save_open_clip(folder, quick_gelu=False, vision=(), text=()):
    config = {
        "embed_dim": 24,
        "quick_gelu": quick_gelu,
        "vision_cfg": {"image_size": 32, "patch_size": 8, "width": 32, "head_width": 8, "layers": 3, **dict(vision)},
        "text_cfg": {"width": 32, "heads": 4, "layers": 3, **dict(text)},
    }
    folder.mkdir()
    save_file(roughen(open_clip.CLIP(**config)).state_dict(), folder / "open_clip_model.safetensors")
    preprocessing = {"mean": ODD_COLOURS[0], "std": ODD_COLOURS[1]}
    (folder / "open_clip_config.json").write_text(json.dumps({"model_cfg": config, "preprocess_cfg": preprocessing}))


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    """Small random checkpoints of the families that the other tests do not train on."""
    folder = tmp_path_factory.mktemp("zoo")
    torch.manual_seed(0)
    shape = LAYERS | {"image_size": 32, "patch_size": 8}
    gated = {"use_gated_mlp": True, "hidden_act": "silu"}
    configs = {
        "registers": transformers.Dinov2WithRegistersConfig(**shape),
        "swiglu": transformers.Dinov2Config(**shape, use_swiglu_ffn=True),
        "registers-swiglu": transformers.Dinov2WithRegistersConfig(**shape, use_swiglu_ffn=True),
        "dinov3": transformers.DINOv3ViTConfig(**shape, num_register_tokens=4, initializer_range=0.2),
        "dinov3-gated": transformers.DINOv3ViTConfig(**shape, **gated, initializer_range=0.2),
    }
    for name, config in configs.items():
        roughen(transformers.AutoModel.from_config(config)).save_pretrained(folder / name)

    small = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 3, "num_heads": 4}
    save_timm(folder / "timm-vit", "vit_tiny_patch16_224", **small)
    save_timm(folder / "timm-mean", "vit_tiny_patch16_224", **small, global_pool="avg", qkv_bias=False)
    save_timm(folder / "timm-swiglu", "vit_giant_patch14_reg4_dinov2", **small)
    save_timm(folder / "timm-clip", "vit_base_patch16_clip_quickgelu_224", **small)
    save_timm(folder / "timm-siglip", "vit_base_patch16_siglip_224", **small)
    save_timm(folder / "timm-qk-norm", "vit_tiny_patch16_224", **small, qk_norm=True)
    save_timm(folder / "timm-resnet", "test_resnet")
    save_open_clip(folder / "open-clip")
    save_clip(folder / "deep-clip.pt", layers=3)
    save_open_clip(folder / "open-clip-quick", quick_gelu=True, vision={"ls_init_value": 0.5})
    save_open_clip(folder / "open-clip-odd", vision={"pool_type": "avg"}, text={"no_causal_mask": True, "pool_type": "last"})
    return folder


def with_lora(tail):
    """Adds adapters around q, k and v. Returns each with its layer's pretrained matrix."""
    peft.inject_adapter_in_model(
        peft.LoraConfig(r=2, lora_alpha=2, target_modules=["q", "k", "v"], init_lora_weights=False), tail
    )
    return [layer for layer in tail.modules() if isinstance(layer, peft.tuners.lora.Linear)]


def pieces(tensor):
    """The tensor, its halves and its thirds, and the transposes of them all."""
    found = [tensor, *(piece for n in (2, 3) if len(tensor) % n == 0 for piece in tensor.chunk(n))]
    return found + [piece.T for piece in found if piece.ndim == 2]


def counterpart(model, ours):
    """The library's parameter, and the index of its piece, that equals this one of ours.

    It is found by its values, so the test knows none of the libraries' attribute names.
    """
    candidates = [theirs for theirs in model.parameters() if theirs.ndim and theirs.numel() // ours.numel() in (1, 2, 3)]
    (found,) = ((theirs, i) for theirs in candidates for i, piece in enumerate(pieces(theirs.data)) if torch.equal(piece, ours))
    return found


def gradient(parameter):
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad


def compare(name, kind, size=32, splits=True, blocks=1, lora=False):
    tower = copy.deepcopy(load_towers(name)[kind]) if blocks > 1 or lora else load_towers(name)[kind]
    assert (tower.tail.block is not None) == splits
    tower.train_blocks(blocks, "")
    assert len(tower.tail.lower) == blocks - 1
    adapters = with_lora(tower.tail) if lora else []
    assert len(adapters) == 3 * blocks * lora
    pixels = torch.randint(256, (3, size, size, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    if kind == "image":
        tokens = tower.trunk(pixels)
        ours = tower.tail(tokens)
        torch.testing.assert_close(tower.tail.all_tokens(tokens)[:, 0], ours, atol=1e-4, rtol=1e-4)
    else:
        with mock.patch("ssr2_vlc.features.text.sixteen_bits", return_value=torch.float32):
            trunk = TextTrunk(tower, "fp32")
        trunk.keep(TEXTS[:2])
        ours = trunk(TEXTS).through(tower.tail)

    model, embed = reference(name, kind, pixels)
    if lora:
        model = copy.deepcopy(model)
    places = {adapter.weight: counterpart(model, adapter.weight) for adapter in adapters}
    trained = []
    for title, parameter in tower.tail.named_parameters():
        is_ours_alone = "lora" in title or (title == "projection" and torch.equal(parameter, torch.eye(len(parameter))))
        if parameter.requires_grad and not is_ours_alone:
            trained.append(parameter)
            places[parameter] = counterpart(model, parameter)
    for adapter in adapters:  # the library gets W + B·A where we have an adapter
        matrix, i = places[adapter.weight]
        pieces(matrix.data)[i].add_(adapter.get_delta_weight("default").detach())
    model.requires_grad_(False)  # so that its backward pass ends where ours does
    for parameter, _ in places.values():
        parameter.requires_grad_()

    theirs = embed(model)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    for module, z in [(tower.tail, ours), (model, theirs)]:
        module.zero_grad()
        if z is ours or places:  # a wholly frozen model has no gradient to compare
            (F.normalize(z, dim=1) * unit(*z.shape).float()).sum().backward()

    expected = {parameter: pieces(gradient(other))[i] for parameter, (other, i) in places.items()}
    for parameter in trained:
        torch.testing.assert_close(gradient(parameter), expected[parameter], atol=1e-4, rtol=1e-4)
    for adapter in adapters:
        a, b, grad = adapter.lora_A["default"].weight, adapter.lora_B["default"].weight, expected[adapter.weight]
        torch.testing.assert_close((a.grad, b.grad), (b.T @ grad, grad @ a.T), atol=1e-4, rtol=1e-4)


WITH_TEXT = ["deep-clip.pt", "hub-clip", "siglip", "open-clip"]
WITHOUT_TEXT = ["dino", "dinov2", "registers-swiglu", "dinov3", "timm-vit", "timm-mean", "timm-siglip"]


@pytest.mark.parametrize(("blocks", "lora"), [(1, False), (2, False), (3, False), (1, True), (2, True)])
@pytest.mark.parametrize(
    ("name", "kind"), [(name, "image") for name in WITH_TEXT + WITHOUT_TEXT] + [(name, "text") for name in [*WITH_TEXT, "bert"]]
)
def test_output_and_gradients_match_the_library_with_more_blocks_and_lora_too(weights, zoo, name, kind, blocks, lora):
    (path,) = (folder / name for folder in (weights, zoo) if (folder / name).exists())
    compare(str(path), kind, 28 if name == "dinov2" else 32, blocks=blocks, lora=lora)


@pytest.mark.parametrize("name", ["clip.pt", "hub-clip", "open-clip", "dinov2", "dinov3", "timm-vit"])
def test_a_library_s_own_layers_take_the_shortcut(name, weights, zoo):
    (path,) = (folder / name for folder in (weights, zoo) if (folder / name).exists())
    assert load_tower(str(path), "image").tail.block.has_plain_layers()


@pytest.mark.parametrize("layer", ["", "q", "k", "v", "norm1", "fc1"])
def test_a_hook_on_the_last_block_sees_all_tokens_and_counts(layer, weights):
    tail, tokens = load_tower(str(weights / "dino"), "image").tail, unit(3, 17, 32).float()
    before, shapes = tail(tokens - tokens.mean(2, keepdim=True)), []

    def doubling(module, inputs, output):
        shapes.append(output.shape[:2])
        return 2 * output.roll(1, 1)

    tail.block.get_submodule(layer).register_forward_hook(doubling)
    after = tail(tokens)
    assert shapes == [(3, 17)] and not torch.allclose(after, before, atol=1e-5)
    torch.testing.assert_close(after, tail.all_tokens(tokens)[:, 0])


@pytest.mark.parametrize("size", [56, 28])
def test_dinov2_at_any_size(weights, size):
    compare(str(weights / "dinov2"), "image", size)


@pytest.mark.parametrize("name", ["registers", "swiglu", "registers-swiglu", "dinov3", "dinov3-gated"])
@pytest.mark.parametrize("size", [32, 48])
def test_the_other_dinos(zoo, name, size):
    compare(str(zoo / name), "image", size)


@pytest.mark.parametrize("name", ["vit", "mean", "swiglu", "clip", "siglip"])
def test_timm_s_vits(zoo, name):
    compare(str(zoo / f"timm-{name}"), "image")


@pytest.mark.parametrize("kind", ["image", "text"])
@pytest.mark.parametrize("name", ["open-clip", "open-clip-quick"])
def test_open_clip_with_either_gelu(zoo, name, kind):
    compare(str(zoo / name), kind)


@pytest.mark.parametrize(
    ("name", "kind"), [("timm-qk-norm", "image"), ("timm-resnet", "image"), ("open-clip-odd", "image"), ("open-clip-odd", "text")]
)
def test_a_model_that_cannot_be_split_still_gives_the_library_s_output(zoo, name, kind):
    compare(str(zoo / name), kind, splits=False)


@pytest.mark.parametrize(("script", "tails"), [("ssr2", "model.tails"), ("vlc", "model.now.tails")])
def test_such_a_model_trains_a_projection_and_says_so(script, tails, train, weights, capsys):
    finished = train(script, "--image-encoder", weights / "resnet", small=True)
    assert "wholly frozen under a trained projection" in capsys.readouterr().err
    trained = storage.section(finished.tensors, f"{tails}.image")
    assert set(trained) == {"projection", "offset"} and not torch.equal(trained["projection"], torch.eye(32))
    assert finished.results["all"] >= 95


@pytest.mark.parametrize(
    ("script", "name"), [("ssr2", "dinov3"), ("vlc", "dinov3"), ("vlc", "timm-mean"), ("vlc", "timm-siglip")]
)
def test_other_backbones_train(script, name, zoo, train):
    assert train(script, "--image-encoder", zoo / name, "--image-size", 32, small=True).results["all"] >= 95


@pytest.mark.parametrize(
    ("name", "kind", "size"),
    [
        ("facebook/dinov2-small", "image", 56),
        ("sentence-transformers/all-MiniLM-L6-v2", "text", 0),
        *((f"google/siglip{version}-base-patch16-224", kind, 224) for version in ("", "2") for kind in ("image", "text")),
        *(("ViT-B/16", kind, 224) for kind in ("image", "text")),
    ],
)
@pytest.mark.slow
def test_real_weights(name, kind, size, monkeypatch):
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda name, **options: hub_tokenizer(name))
    for drawing in ("normal_", "uniform_", "kaiming_uniform_", "xavier_uniform_"):  # the checkpoint replaces the values anyway
        monkeypatch.setattr(torch.nn.init, drawing, lambda tensor, *arguments, **options: tensor)
    try:
        transformers.utils.cached_file(openai_clip.REPOSITORIES.get(name, name), "config.json")
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    compare(name, kind, size)


def smooth_photo():
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (3, 4, 3), dtype=np.uint8)).resize((480, 320))


def as_the_trunk_sees_it(tower, photo):
    pixels = data.view(photo, tower.size, **tower.framing._asdict())
    return tower.trunk.stem[0](torch.tensor(pixels)[None])


@pytest.mark.parametrize(
    ("name", "processor", "options"),
    [
        ("dino", "ViTImageProcessor", {"size": 32}),
        ("dinov2", "BitImageProcessor", {"size": {"shortest_edge": 64}, "crop_size": 56, "image_mean": ODD_COLOURS[0]}),
        ("siglip", "SiglipImageProcessor", {"size": {"height": 32, "width": 32}}),
        ("resnet", "ConvNextImageProcessor", {"size": {"shortest_edge": 56}, "crop_pct": 0.875}),
    ],
)
def test_size_framing_and_colours_are_the_model_s_own(name, processor, options, weights, tmp_path):
    folder = shutil.copytree(weights / name, tmp_path / name)
    theirs = getattr(transformers, processor)(**options)
    theirs.save_pretrained(folder)
    ours = as_the_trunk_sees_it(load_tower(str(folder), "image"), smooth_photo())
    torch.testing.assert_close(ours, theirs(smooth_photo(), return_tensors="pt")["pixel_values"], atol=0.05, rtol=0)


def test_a_backbone_s_family_is_known_in_any_library_s_format(zoo):
    families = {"timm-clip": "clip", "open-clip": "clip", "timm-siglip": "siglip", "timm-swiglu": "other", "timm-vit": "other"}
    assert {name: loading.backbone(str(zoo / name)) for name in families} == families
    assert loading.backbone("vit_base_patch16_siglip_224.v2_webli") == "siglip"


def test_timm_s_framing_is_its_own(zoo):
    assert load_tower(str(zoo / "timm-vit"), "image").framing == (False, 0.9, Image.Resampling.BILINEAR)


def test_a_folder_that_is_no_model_is_not_blamed_on_the_network(train, tmp_path):
    message = refusal(train, "ssr2", "--image-encoder", tmp_path)
    assert "whole model folder" in message and "network" not in message


def test_offline_a_file_loads_and_a_name_is_refused(weights, tmp_path, monkeypatch):
    def offline(*args, **kwargs):
        raise OSError("offline")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    assert all(p.dtype == torch.float32 for p in load_tower(str(weights / "clip.pt"), "image").tail.parameters())
    for name in ("ViT-B/16", str(tmp_path / "absent.pt")):
        with pytest.raises(UserError, match=r"^cannot load --image-encoder .*--preset siglip or --preset small$"):
            load_tower(name, "image", "--image-encoder")
    with pytest.raises(UserError, match=f"or give --retriever {parts.SIGLIP_2}$"):
        load_tower(Settings().retriever, "image", "--retriever")
    with pytest.raises(UserError, match=r"or give --retriever backbone$"):
        load_tower(parts.SIGLIP_2, "image", "--retriever")


@pytest.fixture
def hub_of(monkeypatch):
    """Serves a folder under any name, as the hub's client does."""

    def serve(folder):
        def download(repo_id, filename, **options):
            if not (folder / filename).exists():
                raise huggingface_hub.errors.EntryNotFoundError(filename)
            return str(folder / filename)

        for target in ("huggingface_hub", "open_clip.pretrained"):
            monkeypatch.setattr(f"{target}.hf_hub_download", download)

    return serve


def fingerprints(towers):
    return {kind: (fingerprint(tower.trunk), fingerprint(tower.tail)) for kind, tower in towers.items()}


@pytest.mark.parametrize("with_timm", [False, True])
def test_a_repository_in_open_clip_s_format_loads_by_name_even_beside_timm_s(with_timm, zoo, hub_of, tmp_path):
    folder = shutil.copytree(zoo / "open-clip-quick", tmp_path / "model")
    if with_timm:
        shutil.copytree(zoo / "timm-clip", folder, dirs_exist_ok=True)
    hub_of(folder)
    expected = fingerprints(loading.load_towers(str(zoo / "open-clip-quick")))
    assert fingerprints(loading.load_towers("someone/model")) == fingerprints(loading.load_towers(str(folder))) == expected
    if with_timm:  # a stored run that was trained on timm's model keeps it
        first_format = {"format": 1, "settings": {"image_encoder": str(folder)}, "changes": {}, "data": ""}
        as_before = loading.load_towers(upgrade.record(first_format)["settings"]["image_encoder"])
        assert fingerprints(as_before) == fingerprints(loading.load_towers(str(zoo / "timm-clip")))


def test_openai_s_name_gives_the_weights_of_openai_s_file(weights, hub_of, tmp_path, monkeypatch):
    """So a run that was trained on the file opens with the name. Here a small TorchScript archive stands for OpenAI's."""
    model = clip.load(str(weights / "clip.pt"), device="cpu")[0]
    save_file(model.state_dict(), tmp_path / "open_clip_model.safetensors")
    model.register_buffer("input_resolution", torch.tensor(32))
    with warnings.catch_warnings(action="ignore"):
        torch.jit.trace(model, (torch.zeros(1, 3, 32, 32), clip.tokenize("fox")), check_trace=False).save(tmp_path / "ViT.pt")
    with pytest.raises(UserError):
        loading.load_towers(str(tmp_path / "ViT.pt"))

    monkeypatch.setitem(clip.clip._MODELS, "small", hashlib.sha256((tmp_path / "ViT.pt").read_bytes()).hexdigest())
    hub_of(tmp_path)
    assert fingerprints(loading.load_towers("ViT-B/16")) == fingerprints(loading.load_towers(str(tmp_path / "ViT.pt")))


def test_a_bare_state_dict_asks_for_its_gelu_and_is_read_with_it(tmp_path):
    shape = {
        "vision_cfg": {"image_size": 32, "patch_size": 8, "width": 64, "layers": 3},
        "text_cfg": {"width": 64, "heads": 1, "layers": 3},
    }
    model, file = roughen(open_clip.CLIP(24, **shape)).eval(), str(tmp_path / "bare.pt")
    torch.save(model.state_dict(), file)
    with pytest.raises(UserError, match=r"--gelu quick .* --gelu exact"):
        load_tower(file, "image")

    exact, quick = (load_tower(file, "image", reading=parts.Reading(gelu=gelu)) for gelu in ("exact", "quick"))
    pixels = torch.randint(256, (3, 32, 32, 3), dtype=torch.uint8)
    theirs = model.encode_image(standardised(pixels, parts.CLIP_COLOURS))
    torch.testing.assert_close(exact.tail(exact.trunk(pixels)), theirs, atol=1e-5, rtol=0)
    assert not torch.allclose(quick.tail(quick.trunk(pixels)), theirs, atol=1e-3)
    torch.save(model.half().state_dict(), file)  # now both readings have the same weights, and must not share a cache
    assert (
        len({fingerprint(load_tower(file, "text", reading=parts.Reading(gelu=gelu)).trunk) for gelu in ("exact", "quick")}) == 2
    )


def test_a_hub_clip_s_text_is_cleaned_as_clip_cleans_it(weights):
    tokenize, texts = load_tower(str(weights / "hub-clip"), "text").tokenize, ["fox &amp;amp; frog", "ﬁsh", "ｆｏｘ’s"]
    theirs = transformers.AutoTokenizer.from_pretrained(weights / "hub-clip")
    assert (
        tokenize(texts)
        == theirs([clip.simple_tokenizer.basic_clean(text) for text in texts])["input_ids"]
        != theirs(texts)["input_ids"]
    )


def test_loading_starts_no_conversion_on_the_hub(weights, monkeypatch):
    seen, load = [], transformers.AutoModel.from_pretrained
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)

    def spying(*arguments, **options):
        seen.append(transformers.modeling_utils.is_env_variable_true("DISABLE_SAFETENSORS_CONVERSION"))
        return load(*arguments, **options)

    monkeypatch.setattr(transformers.AutoModel, "from_pretrained", spying)
    hub.load_model(str(weights / "bert"))
    assert seen == [True]


def test_missing_weights_are_not_left_random(weights, tmp_path):
    folder = shutil.copytree(weights / "dinov2", tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    save_file({name: x for name, x in tensors.items() if name != "layernorm.weight"}, folder / "model.safetensors")
    with pytest.raises(UserError, match="lacks layernorm"):
        load_tower(str(folder), "image")


def test_a_checkpoint_cannot_run_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    (tmp_path / "bad.pt").write_bytes(pickle.dumps(Payload(), protocol=2))
    with pytest.raises(UserError):
        load_tower(str(tmp_path / "bad.pt"), "image")
    assert not (tmp_path / "touched").exists()


@pytest.fixture(scope="module")
def tokenize(weights):
    return loading.load_tower(str(weights / "clip.pt"), "text").tokenize


@given(st.lists(st.sampled_from([*"aZ9 '-.é&\t", "'s", "fox ", "&amp;", "<|endoftext|>", "photo " * 30])).map("".join))
def test_the_quick_tokenizer_is_clip_s(tokenize, text):
    row = clip.tokenize([text], truncate=True)[0].tolist()
    assert tokenize([text]) == [row[: row.index(49407) + 1]]


@pytest.mark.parametrize("kind", ["image", "text"])
def test_folding_quick_gelu_changes_no_output_and_no_fingerprint(kind, zoo):
    plain, folded = (load_tower(str(zoo / "deep-clip.pt"), kind) for _ in range(2))
    inputs = parts._example(plain)
    torch.testing.assert_close(folded.to(torch.device("cpu")).trunk(inputs), plain.trunk(inputs), atol=1e-5, rtol=1e-5)
    assert not torch.equal(folded.trunk.blocks[0].fc1.weight, plain.trunk.blocks[0].fc1.weight)

    rounded = load_tower(str(zoo / "deep-clip.pt"), kind).to(torch.device("cpu"), "bf16")
    for layer in plain.trunk.blocks.modules():  # as the releases did
        if isinstance(layer, torch.nn.Linear):
            layer.bfloat16()
    assert rounded.trunk.weights == fingerprint(plain.trunk) != folded.trunk.weights


@pytest.mark.parametrize(("offset", "dtype"), [(0, torch.bfloat16), (300, torch.float32)])
def test_a_gpu_s_residual_stream_has_16_bits_only_where_that_is_near_float32(offset, dtype, weights):
    """An offset of all channels changes no exact output, and takes the 16 bits for itself."""
    tower, exact = (load_tower(str(weights / "clip.pt"), "image") for _ in range(2))
    tower.trunk.stem[-1].bias.data += offset
    pixels = torch.from_numpy(np.stack([data.view(smooth_photo(), 32)]))
    with pretend():
        tower.to(torch.device("cuda"), "bf16")
        ours = tower.tail(tower.trunk(pixels.to("cuda"))).cpu()
    assert tower.trunk.residual_dtype == dtype and F.cosine_similarity(ours, exact.tail(exact.trunk(pixels))) > 0.999


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize(
    ("name", "kind"), [(name, "image") for name in WITH_TEXT + WITHOUT_TEXT] + [(name, "text") for name in [*WITH_TEXT, "bert"]]
)
def test_a_replayed_trunk_gives_what_a_called_one_does(name, kind, weights, zoo):
    (path,) = (folder / name for folder in (weights, zoo) if (folder / name).exists())
    tower = load_tower(str(path), kind).to(torch.device("cuda"), "bf16")
    replayed, example = tower.frozen_trunk(torch.float32), parts._example(tower)[0].cuda()
    batches = [torch.randint(5, 30, (rows, *example.shape)).to(example) for rows in (2, 3) * 5]
    batches = [(x,) if kind == "image" or tower.padded else (x, (x > 9).index_fill(1, x.new_zeros(1), True)) for x in batches]
    outputs = [replayed(*inputs) for inputs in batches]
    assert len(replayed._captured) == 2
    torch.testing.assert_close(outputs, [tower.trunk(*inputs) for inputs in batches])


def test_a_run_builds_its_clip_once_and_draws_no_weights_for_it(train, monkeypatch):
    devices, build = [], clip.model.build_model
    monkeypatch.setattr(clip.model, "build_model", lambda state: devices.append(torch.empty(0).device.type) or build(state))
    train("ssr2", "--retriever", "backbone")
    assert devices == ["meta"]
