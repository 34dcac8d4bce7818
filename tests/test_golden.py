"""Against values from the released SSR²-GCD code (hewei98/SSR2-GCD, commit 3b549ab), in float64."""

import numpy as np
import pytest
import torch
from helpers import ROOT

import train_ssr2
from ssr2_vlc import losses, rta
from ssr2_vlc.eval import cluster_accuracy
from train_ssr2 import Settings

GOLDEN = dict(np.load(ROOT / "tests/golden/ssr2.npz"))


def get(key):
    tensor = torch.tensor(GOLDEN[key])
    return tensor.requires_grad_() if tensor.is_floating_point() else tensor


def check(value, key):
    np.testing.assert_allclose(torch.as_tensor(value).detach().numpy(), GOLDEN[key], rtol=0, atol=1e-6)


@pytest.mark.parametrize("shape", ["wide", "tall"])
@pytest.mark.parametrize("term", ["expansion", "hard", "soft"])
def test_rates(shape, term):
    z, membership = get(f"{shape}.z"), get(f"{shape}.{'labels' if term == 'hard' else 'membership'}")
    value = losses.coding_rate(z, 0.5) if term == "expansion" else losses.class_coding_rate(z, membership, 0.5)
    value.backward()
    check(value, f"{shape}.{term}")
    check(z.grad, f"{shape}.{term}_dz")
    if term == "soft":
        check(membership.grad, f"{shape}.soft_dmembership")


@pytest.mark.parametrize("epoch", [0, 10, 11, 15, 16, 40])
def test_step(epoch):
    z, logits = ({m: get(f"step.{name}_{m}") for m in ("image", "text")} for name in ("z", "logits"))
    taught = {student: get(f"step.taught_by_{teacher}").repeat(2) for student, teacher in train_ssr2.teachers(epoch).items()}
    terms = train_ssr2.loss_terms(Settings(), epoch, z, logits, get("step.labels").repeat(2), taught)
    parts = {"representation": ("expansion", "compression"), "classifier": "classifier", "coteaching": "coteaching", "total": ""}
    for key, ending in parts.items():
        check(sum(value for name, value in terms.items() if name.endswith(ending)), f"step.epoch{epoch}.{key}")
    sum(terms.values()).backward()
    for m in z:
        check(z[m].grad, f"step.epoch{epoch}.dz_{m}")
        check(logits[m].grad, f"step.epoch{epoch}.dlogits_{m}")


def test_aggregation():
    check(rta.aggregate(get("aggregate.base"), get("aggregate.tags"), get("aggregate.attributes")), "aggregate.text")


@pytest.mark.parametrize("block", [7, 10_000])
def test_selection(block):
    check(losses.select_confident(get("select.logits").split(block), int(GOLDEN["select.per_class"])), "select.labels")


def test_accuracy():
    scores = cluster_accuracy(*(GOLDEN[f"accuracy.{name}"] for name in ("labels", "predictions", "is_old")))
    check(np.array(scores), "accuracy.all_old_new")
