"""No default gives a wrong score in silence: leaks, benchmarks that are not whole, and learning rates that ruin a backbone."""

import itertools
import shutil
from unittest import mock

import numpy as np
import open_clip
import peft
import pytest
import timm
import torch
import transformers
from helpers import paint, read_csv, refusal
from miniatures import miniature

import predict
from ssr2_vlc import eval as tables
from ssr2_vlc import files
from ssr2_vlc.discovery.fusion import Fusion
from ssr2_vlc.encoders import loading, parts
from ssr2_vlc.storage import prefixed


def labelled_paths(finished):
    with np.load(finished.folder / "embeddings.npz") as stored:
        return set(stored["paths"][stored["labelled"]].tolist())


def test_images_that_had_labels_in_any_earlier_stage_are_not_scored(train, capsys):
    first = train("ssr2", "--labelled-share", 0.3)
    second = train("ssr2", "--init-from", first.folder, "--labelled-share", 0.3, "--split-seed", 1)
    capsys.readouterr()
    third = train("ssr2", "--init-from", second.folder, "--labelled-share", 0.3, "--split-seed", 2, "--curves")

    seen = labelled_paths(first) | labelled_paths(second)
    scored = [row for row in third.predictions if row["path"] not in seen]
    assert labelled_paths(first) - labelled_paths(second) - labelled_paths(third)
    assert f"{len(third.predictions) - len(scored)} of the 41 unlabelled images had labels" in capsys.readouterr().err
    per_class = read_csv(third.folder / "per_class.csv")
    assert third.results["n_unlabelled"] == len(scored) == sum(int(row["images"]) for row in per_class)
    right = tables.are_right([row["true_class"] for row in scored], [row["cluster"] for row in scored])
    assert third.results["all"] == pytest.approx(100 * right.mean()) == third.results["curves"][-1]["all"]


def test_unlabelled_copies_of_labelled_images_are_counted(train, colours, tmp_path, capsys):
    rows = [(file, file.parent.name, file.stem < "4" and file.parent.name < "class3") for file in colours.glob("train/*/*")]
    rows += [(shutil.copy(colours / f"train/class0/{i}.png", tmp_path), "class0", False) for i in range(2)]
    files.write_csv(tmp_path / "split.csv", ("path", "class", "labelled"), rows)
    train("ssr2", "--epochs", 0, data=["--split", tmp_path / "split.csv"])
    assert "2 of the 38 unlabelled images are copies of labelled ones" in capsys.readouterr().err


def test_a_small_copy_of_a_benchmark_is_recorded_as_such(train, tmp_path, monkeypatch, capsys):
    miniature(tmp_path, "pets", monkeypatch)
    finished = train("vlc", "--method", "kmeans", "--retriever", "", data=["--dataset", "pets", "--data-root", tmp_path])
    assert "3,680 images, and --data-root holds 74" in capsys.readouterr().err and not finished.results["official"]


@pytest.mark.parametrize("dataset", ["scars", "imagenet100", "folder"])
def test_fetching_fails_without_the_dataset(dataset, train, tmp_path):
    told = refusal(train, "ssr2", "--fetch", data=["--dataset", dataset, "--data-root", tmp_path, "--known-classes", 1])
    assert f"--dataset {dataset} expects" in told


def test_a_flat_test_folder_stops_only_the_run_that_is_scored_on_it(train, colours, tmp_path, capsys):
    shutil.copytree(colours / "train", tmp_path / "data/train")
    shutil.copytree(colours / "test/class0", tmp_path / "data/test")
    flat = ["--dataset", "folder", "--data-root", tmp_path / "data", "--known-classes", 3]
    assert "test/ has no class folders" in refusal(train, "vlc", "--inductive", data=flat)
    train("vlc", data=flat)
    assert "test/ has no class folders" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("method", "own", "on_clip", "on_siglip"),
    [("gcd", 0.1, 1e-3, 1e-3), ("simgcd", 0.1, 1e-3, 1e-2), ("cms", 0.05, 1e-3, 1e-2), ("selex", 0.1, 1e-2, 1e-3)],
)
def test_a_baseline_s_rate_follows_the_weights(method, own, on_clip, on_siglip, cold, weights, tmp_path, monkeypatch):
    fingerprint = loading.load_tower(str(weights / "dino"), "image").tail.last_block_fingerprint()

    def rate(encoder, *flags):
        flags = "--method", method, "--retriever", "", "--image-encoder", weights / encoder, "--train-blocks", 1, *flags
        return cold("vlc", *flags, "--epochs", 1).results["settings"]["encoder_lr"]

    expected = {"clip.pt": on_clip, "hub-clip": on_clip, "siglip": on_siglip, "dinov2": 1e-3, "dino": 1e-3}
    assert {name: rate(name) for name in expected} == expected
    monkeypatch.setitem(tables.KNOWN_WEIGHTS, fingerprint[:16], tables.DINO)
    assert rate("dino") == rate("dino", "--preset", "clip") == own
    assert rate("dino", "--encoder-lr", 0.001) == 0.001
    assert sorted(tmp_path.glob("run*"))[-1].joinpath("config.json").read_text().count('"encoder_lr": 0.001') == 2  # a change


@pytest.mark.slow
def test_timm_s_dino_is_known_by_its_weights():
    try:
        assert loading.backbone("timm/vit_base_patch16_224.dino") == "dino"
    except loading.UserError:
        pytest.skip("DINO cannot be downloaded")


def test_the_seed_shakes_the_start_s_input_as_much_as_rounding_would(train):
    def clustered(seed):
        with mock.patch.object(Fusion, "__call__", autospec=True, side_effect=Fusion.__call__) as fusing:
            train("ssr2", "--start", "clusters", "--epochs", 0, "--seed", seed)
        return fusing.call_args_list[0].args[1]["image"]

    first, again, other = map(clustered, (0, 0, 1))
    assert torch.equal(first, again)
    assert (first - other).norm(dim=1).mean() == pytest.approx(0.003 * 2**0.5, rel=0.1)


def test_predictions_never_replace_another_run_s(train, colours):
    first, second = train("ssr2"), train("ssr2", "--seed", 1)
    flags = [str(first.folder), str(colours / "test/class0/0.png"), "--out", str(second.folder / "predictions.csv")]
    assert "another run's result" in refusal(predict.main, flags)
    assert read_csv(second.folder / "predictions.csv") == second.predictions


def open_clip_state(**vision):
    vision = {"image_size": 16, "patch_size": 8, "width": 64, "layers": 1} | vision
    return open_clip.CLIP(8, vision, {"width": 64, "heads": 1, "layers": 1}).state_dict()


@pytest.mark.parametrize(
    ("state", "cure"),
    [
        (lambda: timm.create_model("vit_tiny_patch16_224", depth=1).state_dict(), "timm/vit_base_patch16_224.dino"),
        (lambda: {"epoch": 3, "state_dict": open_clip_state()}, "is a training checkpoint"),
        (lambda: {"epoch": 3, "state_dict": prefixed("module", open_clip_state())}, "is a training checkpoint"),
        (lambda: open_clip_state(width=1280, head_width=80, mlp_ratio=0.1), "how many heads"),
    ],
    ids=["dino", "epoch", "epoch-on-several-gpus", "h14"],
)
def test_a_file_of_weights_that_cannot_be_read_rightly_says_what_to_give(state, cure, train, tmp_path):
    torch.save(state(), tmp_path / "weights.pth")
    assert cure in refusal(train, "vlc", "--image-encoder", tmp_path / "weights.pth", "--gelu", "exact")


def test_a_lora_folder_says_what_to_give_and_that_cure_works(train, weights, tmp_path):
    adapters = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(transformers.CLIPModel.from_pretrained(weights / "hub-clip"), adapters).eval()
    tuned.save_pretrained(tmp_path / "lora")
    assert "merge_and_unload" in refusal(train, "vlc", "--image-encoder", tmp_path / "lora")

    pixels = torch.randint(256, (3, 32, 32, 3), dtype=torch.uint8)
    theirs = tuned.visual_projection(tuned.vision_model(parts.Colours(*parts.CLIP_COLOURS)(pixels)).pooler_output)
    tuned.merge_and_unload().save_pretrained(shutil.copytree(weights / "hub-clip", tmp_path / "merged"))
    tower = loading.load_tower(str(tmp_path / "merged"), "image")
    torch.testing.assert_close(tower.tail(tower.trunk(pixels)), theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("script", "flags"), [("ssr2", []), ("vlc", []), ("vlc", ["--method", "gcd"]), ("ssr2", ["--inductive"])]
)
def test_a_separate_retriever_is_scored_as_it_would_be_as_a_backbone(script, flags, train, weights, tmp_path):
    # Each class has two colours, so that the score depends on the encoder.
    rng = np.random.default_rng(0)
    for part, label, number in itertools.product(("train", "test"), range(6), range(8)):
        paint(tmp_path / "data" / part / f"class{label}" / f"{number}.png", label + number % 2, rng)
    data = ["--dataset", "folder", "--data-root", tmp_path / "data", "--known-classes", 3]

    def results(backbone):
        models = "--image-encoder", weights / backbone, "--retriever", weights / "hub-clip"
        return train(script, *flags, *models, "--preprocessing", "own", "--epochs", 0, data=data).results

    separate, shared = results("clip.pt"), results("hub-clip")
    assert separate["retriever_baseline"] == shared.get("image_baseline", shared["baseline"])
    assert separate["retriever_baseline"] != separate.get("image_baseline", separate["baseline"])
    assert "retriever_baseline" not in shared
