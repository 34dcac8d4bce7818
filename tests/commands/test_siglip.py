"""The siglip preset: one trunk for the backbone and the retriever, and shortlists for slow text."""

import itertools
import json
from unittest import mock

import pytest
from helpers import Finished, on_siglip, parsed, read_csv, refusal

import predict
import train_ssr2
from ssr2_vlc.encoders.tower import Trunk
from ssr2_vlc.parsing import baseline_modules

SIGLIP_2 = "google/siglip2-base-patch16-224"


METHODS = [("ssr2", "ssr2"), ("ssr2", "textgcd"), ("vlc", "vlc"), *(("vlc", method) for method in baseline_modules())]


@pytest.mark.parametrize(("script", "method"), METHODS)
def test_the_preset_serves_every_method_with_the_paper_recipe(script, method, shared_trainer, weights):
    chosen = parsed(script, ["--dataset", "flowers", "--preset", "siglip", "--method", method])
    epochs = {"ssr2": 30, "textgcd": 30, "kmeans": 0, "sskmeans": 0, "ward": 0}.get(method, 200)
    assert (chosen.image_encoder, getattr(chosen, "recipe", "paper"), chosen.epochs) == (SIGLIP_2, "paper", epochs)
    finished = shared_trainer(script, *on_siglip(weights), "--method", method, "--retriever", chosen.retriever, "--epochs", 1)
    assert finished.results.get("image_baseline", finished.results["baseline"])["all"] == 100 and len(finished.predictions) == 36


@pytest.mark.parametrize("rate", [0.1, 0.01])
def test_a_run_under_former_defaults_is_still_the_same_run(rate, train, weights, tmp_path, capsys):
    out = tmp_path / "run"
    first = train("vlc", *on_siglip(weights), "--lr", rate, "--encoder-lr", rate, "--residual", "off", out=out)
    assert f"--lr {rate}, not 0.001" in refusal(train, "vlc", *on_siglip(weights), out=out)  # those rates were asked for

    stored = json.loads((out / "config.json").read_text())
    del stored["changes"]["lr"], stored["changes"]["encoder_lr"], stored["changes"]["residual"]
    (out / "config.json").write_text(json.dumps(stored))
    assert f"--lr {rate}, not 0.05" in refusal(train, "vlc", *on_siglip(weights), "--lr", 0.05, out=out)
    assert "--method 'vlc', not 'ssr2'" in refusal(train, "ssr2", *on_siglip(weights), out=out)
    assert "keeps its --lr" not in capsys.readouterr().err

    (out / "results.json").unlink()
    (out / "checkpoint.safetensors").unlink()
    assert train("vlc", *on_siglip(weights), out=out).same_weights(first)
    warnings = capsys.readouterr().err
    assert warnings.count(f"keeps its --lr {rate}") == 1
    assert warnings.count("keeps its --residual off") == 1


@pytest.fixture
def trunk_rows(monkeypatch):
    """How many rows each pass through a trunk had, by kind."""
    rows, forward = {"image": [], "text": []}, Trunk.forward

    def counting(self, inputs, mask=None):
        if inputs.any():  # a black image only tells the tokens' shape
            rows["image" if inputs.ndim == 4 else "text"].append(len(inputs))
        return forward(self, inputs, mask)

    monkeypatch.setattr(Trunk, "forward", counting)
    return rows


def test_one_pass_over_an_image_serves_the_backbone_and_the_retriever(train, weights, trunk_rows, tmp_path):
    finished = train("ssr2", *on_siglip(weights))
    assert sum(trunk_rows["image"]) == 48 * 2  # the plain view, and the augmented one
    trunk_rows["image"].clear()
    flags = "--out", str(tmp_path / "again.csv"), "--cache-dir", str(tmp_path / "empty"), "--device", "cpu"
    predict.main([str(finished.folder), str(train.colours / "train"), *flags])
    assert sum(trunk_rows["image"]) == 48
    again = {row["path"]: row["name"] for row in read_csv(tmp_path / "again.csv")}
    assert all(again[row["path"]] == row["name"] for row in finished.predictions)


def test_a_long_lexicon_is_shortlisted_kept_and_the_same_when_warm(cold, weights, trunk_rows, tmp_path, capsys):
    (tmp_path / "tags.txt").write_text("\n".join(map(" ".join, itertools.product("abcdefghijklmnopq", repeat=3))))
    flags = *on_siglip(weights), "--tags", tmp_path / "tags.txt"
    first = cold("ssr2", *flags)
    assert "of 4,913 entries" in capsys.readouterr().err and 192 < sum(trunk_rows["text"]) < 4200
    trunk_rows["text"].clear()
    assert cold("ssr2", *flags).same_weights(first) and not trunk_rows["text"]


def test_an_image_only_backbone_borrows_the_text_encoder_as_retriever(train, weights, capsys):
    finished = train("vlc", *on_siglip(weights), "--image-encoder", weights / "dino", "--recipe", "adaptive")
    assert "has no text tower, so" in capsys.readouterr().err and finished.results["all"] == 100


def test_a_stored_run_of_the_clip_preset_keeps_its_retriever(train, tmp_path, capsys):
    flags = train.flags("ssr2", "--preset", "clip", out=tmp_path / "run")
    del flags[flags.index("--retriever") : flags.index("--retriever") + 2]
    with mock.patch.object(train_ssr2, "SIGLIP_2", "backbone"):  # the default when it began
        train_ssr2.main(flags)
    first = Finished(tmp_path / "run")

    (tmp_path / "run/results.json").unlink()
    train_ssr2.main(flags)
    assert "keeps its --retriever backbone" in capsys.readouterr().err
    assert Finished(tmp_path / "run").predictions == first.predictions
