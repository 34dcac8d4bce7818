"""The batches, the schedule and the forecast of a run's time."""

import itertools
import weakref
from types import SimpleNamespace

import pytest
import torch
from helpers import both_scripts

from ssr2_vlc import config, encoders, experiment, training
from ssr2_vlc.config import Settings


def test_no_earlier_batch_is_kept_in_memory():
    draws = training.draw_epoch(Settings(batch_size=2), torch.tensor([0, -1] * 5), epoch=0)
    images = SimpleNamespace(stream=lambda batches: (rows.float() for rows in batches))
    seen = []
    for batch in training.batches(draws, images):
        assert torch.equal(batch.tokens, draws[len(seen)].rows.float())
        assert all(tokens() is None for tokens in seen)
        seen.append(weakref.ref(batch.tokens))
    assert len(seen) == 5


@pytest.mark.parametrize("cosine_encoder", [False, True])
def test_towers_and_new_layers_have_their_own_schedules(cosine_encoder):
    s = Settings(cosine_encoder=cosine_encoder)
    optimizer = training.make_optimizer(s, torch.nn.ModuleDict({"tails": torch.nn.Linear(1, 1), "new": torch.nn.Linear(1, 1)}))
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
    monkeypatch.setattr(encoders, "load_towers", None)
    with experiment.start(config.parse("ssr2", ["--dataset", "digits", "--device", "cpu", "--out", str(tmp_path)])) as run:
        monkeypatch.setattr(run, "_conclude", lambda: None)
    assert "--preset paper will take roughly 2 days on this CPU; --preset clip" in capsys.readouterr().err
