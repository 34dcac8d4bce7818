"""The batches, the schedule and the forecast of a run's time."""

import itertools
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from helpers import both_scripts, parsed

from ssr2_vlc import training
from ssr2_vlc.encoders import loading
from ssr2_vlc.features.loader import Input, Loader
from ssr2_vlc.run import experiment
from ssr2_vlc.run.folder import Folder
from ssr2_vlc.run.state import State
from train_ssr2 import Settings


def batches_of(settings, count):
    """Whose tokens are their rows."""
    pool = Loader([Input(lambda rows: rows, torch.from_numpy)], count, torch.device("cpu"))
    return training.Batches(settings, SimpleNamespace(images=SimpleNamespace(pool=pool), gives_pixels=False, text=None))


def test_no_earlier_batch_is_kept_in_memory():
    seen = []
    for batch in batches_of(Settings(batch_size=2), 10).epoch(0, torch.tensor([0, -1] * 5)):
        assert all(tokens() is None for tokens in seen)
        seen.append(weakref.ref(batch.tokens))
    assert len(seen) == 5


def test_an_epoch_has_its_own_draws_whatever_came_before():
    settings, labels = Settings(batch_size=2, epochs=4), torch.tensor([0, -1] * 5)
    batches = batches_of(settings, 10)

    def check(epoch, steps=5, **drawing):
        draws = training.draw_epoch(settings, labels, epoch, **drawing)
        for draw, batch in zip(draws[:steps], batches.epoch(epoch, labels, **drawing), strict=steps == 5):
            assert batch.tokens.tolist() == draw.rows.tolist() and batch.labels.equal(labels[batch.images])

    check(0)
    check(1, steps=2)  # left early
    check(2)
    labels[1] = 0
    check(3)
    check(1)
    check(2, plain_first=True)
    check(3, plain_first=True)
    check(4, plain_first=True)


@pytest.mark.parametrize("cosine_encoder", [False, True])
def test_towers_and_new_layers_have_their_own_schedules(cosine_encoder):
    s = Settings(cosine_encoder=cosine_encoder)
    model = torch.nn.ModuleDict({"tails": torch.nn.Linear(1, 1), "new": torch.nn.Linear(1, 1)})
    optimizer = torch.optim.SGD(training.parameter_groups(s, model))
    reference = torch.optim.SGD([torch.zeros(1)], 0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(reference, 200, eta_min=1e-4)
    for epoch in range(200):
        training.set_rates(optimizer, s, epoch)
        (rate,) = schedule.get_last_lr()
        assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([rate / 100 if cosine_encoder else 1e-3, rate])
        reference.step()
        schedule.step()


@both_scripts
def test_a_run_says_that_it_has_no_gpu_and_how_long_it_will_take(script, train, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    train(script, "--device", "auto")
    told = capsys.readouterr().err
    assert "on cpu in fp32 (" in told and told.count("s a step: expect about") == 1 and "shorter" not in told


def test_a_long_run_is_offered_cheaper_flags(monkeypatch, capsys):
    monkeypatch.setattr(training, "time", SimpleNamespace(perf_counter=iter([0.0, 30.0]).__next__))
    log = training.LossLog(Settings())
    log.start(0, 46)
    log.add({"term": torch.ones(())})
    told = capsys.readouterr().err
    assert "30 s a step: expect about 3 days" in told and "--views 4 --typos 4" in told and "--preset clip" in told


def test_the_paper_preset_tells_its_time_on_a_cpu_before_it_loads_a_model(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(training, "time", SimpleNamespace(perf_counter=itertools.count(0, 2 * 1024**3 / 160e9).__next__))
    monkeypatch.setattr(loading, "load_towers", None)
    with experiment.start(parsed("ssr2", ["--dataset", "digits", "--device", "cpu", "--out", str(tmp_path)])):
        monkeypatch.setattr("ssr2_vlc.run.command._conclude", lambda folder: None)
    assert "--preset paper will take roughly 2 days on this CPU; --preset clip" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["SGD", "AdamW", "RMSprop", "Adagrad", "NAdam", "Adafactor", "LBFGS"])
def test_any_optimiser_goes_on_from_a_checkpoint_as_if_unbroken(kind, tmp_path):
    def fresh():
        torch.manual_seed(0)
        model = torch.nn.Linear(3, 2)
        return model, getattr(torch.optim, kind)(model.parameters(), lr=0.01)

    def train(model, optimizer, epochs):
        def loss():
            optimizer.zero_grad()
            value = model(torch.eye(3)).sin().sum()
            value.backward()
            return value

        for epoch in epochs:
            training.set_rates(optimizer, Settings(epochs=4), epoch)
            optimizer.step(loss)

    source = mock.Mock(contents=dict, old_checkpoint=lambda tensors, facts: tensors)
    folder = Folder(Settings(out=str(tmp_path), given=("out",)), source)
    unbroken, resumed = fresh(), fresh()
    train(*unbroken, range(2))
    folder.checkpoint(2, State(*unbroken, [], torch.device("cpu")))
    train(*unbroken, range(2, 4))
    train(*resumed, range(folder.resume(State(*resumed, [], torch.device("cpu"))), 4))
    assert torch.equal(resumed[0].weight, unbroken[0].weight)
