"""Whole runs of both scripts."""

import dataclasses
import itertools
import json
import math

import numpy as np
import pytest
import scipy.io
import scipy.optimize
import torch
from helpers import both_scripts, parsed, refusal
from miniatures import miniature

from ssr2_vlc import data, losses, storage
from ssr2_vlc import eval as tables
from ssr2_vlc.encoders import loading
from ssr2_vlc.encoders.tower import Tail
from ssr2_vlc.settings import LOCAL


def tower_changes(finished, weights, prefix="model.tails"):
    towers = loading.load_towers(str(weights / "clip.pt"))
    start = {f"{m}.{name}": x for m, tower in towers.items() for name, x in tower.tail.state_dict().items()}
    return {name for name, x in storage.section(finished.tensors, prefix).items() if not torch.equal(x, start[name])}


def test_the_paper_recipe_passes_its_stages_and_separates_the_classes(train, capsys):
    finished = train("ssr2", "--epochs", 18, "--seed", 1)
    taught = [sorted(name for name in record if "coteaching" in name) for record in finished.log]
    assert taught == [[]] * 11 + [["image_coteaching"]] * 5 + [["image_coteaching", "text_coteaching"]] * 2
    assert all(record["image_expansion"] < 0 < record["image_compression"] for record in finished.log)
    assert finished.results["all"] > 50 and finished.results["trust"] == {"image": 0.5, "text": 0.5}


@both_scripts
@pytest.mark.parametrize("small", [False, True])
def test_train_then_eval_on_six_separable_classes(script, small, train, capsys):
    finished = train(script, "--recipe", "adaptive", "--num-classes", "auto", small=small)
    result = finished.results
    assert (result["k"], result["k_source"], result["n_labelled"], result["n_unlabelled"]) == (6, "estimated", 12, 36)
    assert result["all"] >= 95 and result["image_baseline"]["all"] >= 95
    assert script == "vlc" or sum(result["trust"].values()) == pytest.approx(1)
    assert ",".join(finished.predictions[0]) == "path,cluster,name,known,confidence,outlier,second,duplicate_of,true_class"
    assert len(finished.predictions) == 36
    assert all((row["known"] == "true") == (f"/{row['name']}/" in row["path"]) for row in finished.predictions)
    capsys.readouterr()
    tables.main([str(finished.folder), "--format", "csv", "--columns", "all"])
    out, err = capsys.readouterr()
    assert out.splitlines()[1].endswith(f",36,{result['all']:.10g},") and "unlabelled images of the training pool" in err


def test_only_the_last_blocks_projections_and_classifiers_move(train, weights):
    start, finished = (train.loop("ssr2", "--epochs", epochs) for epochs in (0, 1))
    changed = tower_changes(finished, weights)
    assert {name.split(".")[1] for name in changed} == {"block", "projection"}
    assert {f"{m}.block.{layer}.weight" for m in ("image", "text") for layer in ("q", "k", "v", "fc2", "norm1")} <= changed
    for name, x in storage.section(finished.tensors, "model.classifiers").items():
        assert x.dtype == torch.float32 and not torch.equal(x, start.tensors[f"model.classifiers.{name}"])
    assert {name.split(".")[1] for name in tower_changes(train.loop("vlc"), weights, "model.now.tails")} == {"block"}
    assert not tower_changes(train.loop("ssr2", "--encoder-lr", 0), weights)


def test_scaling_a_tower_s_output_leaves_the_loss_alone(train, monkeypatch):
    before, project = train.loop("ssr2", "--batch-size", 48, "--epochs", 1), Tail.project
    monkeypatch.setattr(Tail, "project", lambda self, x: 1000 * project(self, x))
    assert train.loop("ssr2", "--epochs", 1, "--batch-size", 48).log[0]["loss"] == pytest.approx(before.log[0]["loss"], rel=1e-4)


@both_scripts
@pytest.mark.parametrize("small", [False, True])
def test_a_seed_gives_the_same_run_cold_and_warm(script, small, cold):
    first, warm, other = cold(script, small=small), cold(script, small=small), cold.loop(script, "--seed", 1, small=small)
    assert first.predictions == warm.predictions and first.same_weights(warm) and not first.same_weights(other)
    assert set(first.results["settings"]) == set(parsed(script, ["--dataset", "cub"]).flags()) - set(LOCAL)


@pytest.mark.parametrize(
    ("script", "choice"),
    [
        *itertools.product(["ssr2", "vlc"], ["--recipe paper", "--recipe adaptive", "--preset clip --lr 0.001"]),
        ("vlc", "--method cms --k-rule silhouette"),
        ("vlc", "--method selex --lr 0.001 --encoder-lr 0.001"),
    ],
)
def test_hidden_labels_and_the_true_k_change_nothing_but_the_score(script, choice, train, monkeypatch):
    flags = *choice.split(), "--num-classes", "auto", "--curves"
    honest, load_split = train(script, *flags), data.load_split

    def shuffled(*args):
        split = load_split(*args)
        truth = np.where(split.labels >= 0, split.truth, np.random.default_rng(0).integers(0, 9, len(split.truth)))
        return dataclasses.replace(split, truth=truth, new_classes=list("abcdef"))

    monkeypatch.setattr(data, "load_split", shuffled)
    blind = train(script, *flags)
    ours, theirs = ([row | {"true_class": ""} for row in run.predictions] for run in (blind, honest))
    assert ours == theirs and blind.same_weights(honest)
    assert blind.results["k_true"] == 9 and blind.results["all"] != honest.results["all"]
    assert blind.results.get("best_epoch") == honest.results.get("best_epoch")


def test_vlc_s_estimate_and_epoch_ignore_a_given_k(train):
    true, wrong = train("vlc", "--epochs", 3), train("vlc", "--epochs", 3, "--num-classes", 11)
    assert (true.results["k"], wrong.results["k"]) == (6, 11)
    for key in ("k_estimate", "best_epoch", "estimated_k", "true_k"):
        assert true.results[key] == wrong.results[key]
    best = max(true.log, key=lambda record: record["validation"])
    near_best = sorted(record["k"] for record in true.log if record["validation"] >= best["validation"] - best["standard_error"])
    assert (true.results["best_epoch"], true.results["estimated_k"]["k"]) == (best["epoch"], near_best[len(near_best) // 2])


def test_vlc_without_a_test_split_and_inductively(train, colours, tmp_path):
    (tmp_path / "only").mkdir()
    (tmp_path / "only/train").symlink_to(colours / "train")
    assert train("vlc", "--data-root", tmp_path / "only", "--num-classes", "auto", small=True).results["k"] == 6
    assert "test" in refusal(train, "vlc", "--data-root", tmp_path / "only", "--inductive")
    finished = train("vlc", "--inductive", "--known-classes", 5, small=True)
    assert finished.results["n_unlabelled"] == 24 and all("/test/" in row["path"] for row in finished.predictions)
    assert finished.results["all"] >= 95 and finished.results["n_labelled"] < 20


def test_a_wrong_k(train):
    finished = train("ssr2", "--num-classes", 12)
    assert all(math.isfinite(record["loss"]) for record in finished.log)
    assert finished.results["clusters_in_use"] == len({row["cluster"] for row in finished.predictions})
    assert "from the 3 labelled classes" in refusal(train, "ssr2", "--num-classes", 2)


@both_scripts
def test_bf16_stays_near_fp32(script, train):
    exact, rounded = (
        train.loop(script, "--epochs", 1, "--precision", precision).log[0]["loss"] for precision in ("fp32", "bf16")
    )
    assert rounded != exact and rounded == pytest.approx(exact, rel=0.05)


@pytest.mark.parametrize(
    ("script", "flags", "terms"),
    [
        ("ssr2", "--method textgcd", "alignment image_classifier text_classifier"),
        ("ssr2", "--method simgcd", "image_classifier image_contrastive"),
        ("ssr2", "--method simgcd --representation ssr2", "image_classifier image_compression image_expansion"),
        ("ssr2", "--representation none", "image_classifier text_classifier"),
        (
            "ssr2",
            "--representation contrastive --alignment cico",
            "alignment image_classifier image_contrastive text_classifier text_contrastive",
        ),
        ("vlc", "--method gcd", "contrastive"),
        ("ssr2", "--method cms", "mean_shift supervised"),
        ("vlc", "--method selex", "hierarchy supervised unsupervised"),
        ("vlc", "--method gcd --representation ssr2", "compression expansion"),
    ],
)
def test_methods_and_losses_choose_their_terms(script, flags, terms, shared_trainer):
    record = shared_trainer.loop(script, "--epochs", 1, *flags.split()).log[0]
    assert sorted(record.keys() - {"epoch", "loss", "seconds", "k", "validation", "standard_error"}) == terms.split()


def test_gcd_s_rate_loss_compresses_unlabelled_images_by_k_means(train, monkeypatch):
    seen, terms = [], losses.ssr2_terms
    monkeypatch.setattr(losses, "ssr2_terms", lambda z, labels, p, eps: seen.append((labels, p)) or terms(z, labels, p, eps))
    finished = train("vlc", "--method", "gcd", "--representation", "ssr2", "--epochs", 1)
    labels, clusters = torch.cat([labels for labels, _ in seen]), torch.cat([p for _, p in seen])
    assert clusters[labels >= 0].equal(labels[labels >= 0]) and {3, 4, 5} <= set(clusters[labels < 0].tolist())
    plain = parsed("vlc", ["--dataset", "cub", "--method", "gcd", "--representation", "ssr2"])
    assert finished.results["all"] == 100 and plain.encoder_lr == 1e-3 and plain.changes() == {"representation": "ssr2"}


@pytest.mark.parametrize("method", ["kmeans", "sskmeans", "ward"])
def test_frozen_baselines(method, shared_trainer, weights):
    finished = shared_trainer("vlc", "--method", method, "--retriever", "")
    assert finished.results["all"] == 100 and not tower_changes(finished, weights)
    assert {row["name"] for row in finished.predictions} == {"class0", "class1", "class2", "cluster 3", "cluster 4", "cluster 5"}


ONE_STEP = "--epochs", 1, "--batch-size", 48
# With these every layer has a term to change. A residual attention layer would start as no layer at all.
EVERY_TERM = {"ssr2": ("--alignment", "clip"), "vlc": ("--residual", "off")}


@pytest.mark.parametrize(
    ("script", "flags", "changed"),
    [
        *(
            ("ssr2", flags, "text_ alignment")
            for flags in ["--text joined", "--num-tags 2", "--num-attributes 2", "--base-prompt fox"]
        ),
        ("ssr2", "--alpha 0.2", "text_ alignment"),
        ("ssr2", "--drop-class-names --num-tags 14", "text_ alignment"),
        ("ssr2", "--nu 0.5", "alignment"),
        ("ssr2", "--alignment cico", "alignment"),
        ("ssr2", "--eps 0.2", "expansion compression"),
        ("ssr2", "--jitter 0.4", "image_ alignment"),
        *(
            ("ssr2", f"--{flag} 0.3", "classifier")
            for flag in ["supervised-weight", "entropy-weight", "teacher-start", "student-temperature"]
        ),
        *(("vlc", f"--cross-loss {loss}", "cross") for loss in ["separate", "infonce", "clip"]),
        *(("vlc", flags, "cross") for flags in ["--text-pooling mean", "--text-pooling mean-head", "--num-words 3"]),
        *(
            ("vlc", flags, "cross supervised")
            for flags in ["--image-branch head", "--image-branch none", "--supervised-weight 0"]
        ),
        ("vlc", "--supcon", "supervised"),
    ],
)
def test_a_flag_changes_its_own_terms_of_the_first_step_and_no_others(script, flags, changed, shared_trainer):
    before = shared_trainer.loop(script, *ONE_STEP, *EVERY_TERM[script]).log[0]
    after = shared_trainer.loop(script, *ONE_STEP, *EVERY_TERM[script], *flags.split()).log[0]
    for term in before.keys() - {"epoch", "loss", "seconds", "k", "validation", "standard_error"}:
        assert (after[term] != before[term]) == any(part in term for part in changed.split()), term


@pytest.mark.parametrize(
    "flags", ["--momentum 0.9", "--weight-decay 0.1", "--cosine-encoder", "--teacher-end 0.5", "--views 2", "--typos 2"]
)
def test_a_flag_changes_the_trained_weights(flags, shared_trainer):
    assert not shared_trainer.loop("ssr2", *flags.split()).same_weights(shared_trainer.loop("ssr2"))


def test_text_swap_reaches_the_loss(train, monkeypatch):
    monkeypatch.setattr("ssr2_vlc.rta.swap_words", lambda words, swap: 0 * words)
    swapped, plain = (train.loop("vlc", *ONE_STEP, flag).log[0] for flag in ("--text-swap", "--no-text-swap"))
    assert swapped["cross"] != plain["cross"] and swapped["supervised"] == plain["supervised"]


def test_class_names_leave_the_text(train, tmp_path):
    assert train("ssr2", "--drop-class-names").results["removed"] == {"tags": 2, "attributes": 2}
    (tmp_path / "named/train").mkdir(parents=True)
    for c, name in enumerate(["fox", "frog", "jay", "red_lemon"]):
        (tmp_path / "named/train" / name).symlink_to(train.colours / f"train/class{c}")
    assert train("vlc", "--drop-class-names", "--data-root", tmp_path / "named").results["removed"] == {"words": 4}


def test_absent_weights_leave_the_folder_free_for_another_command(train, tmp_path):
    assert "--preset small" in refusal(train, "ssr2", "--image-encoder", "absent.pt", out=tmp_path / "run")
    assert "--device" in refusal(train, "ssr2", "--device", "cuda:99", out=tmp_path / "run")
    assert json.loads((train("ssr2", out=tmp_path / "run").folder / "config.json").read_text())["format"] == 4


@both_scripts
def test_the_paper_preset_trains_on_a_cub_tree(script, train, tmp_path, monkeypatch):
    miniature(tmp_path, "cub", monkeypatch)
    finished = train(script, "--epochs", 1, "--batch-size", 128, data=["--dataset", "cub", "--data-root", tmp_path])
    result, split = finished.results, data.load_split("cub", tmp_path)
    assert (result["k"], result["n_labelled"], result["n_unlabelled"]) == (200, 100, 300)
    assert result["settings"]["preset"] == result["settings"]["recipe"] == "paper"
    truth, counts = dict(zip(split.paths, split.truth, strict=True)), np.zeros((200, 200))
    for row in finished.predictions:
        counts[int(row["cluster"]), truth[row["path"]]] += 1
    assert result["all"] == pytest.approx(100 * counts[scipy.optimize.linear_sum_assignment(counts, maximize=True)].sum() / 300)
