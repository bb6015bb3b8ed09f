"""Audits find what no guard sees, take little time, and leave a right engine alone."""

import itertools
from types import SimpleNamespace

import trtsafe
from trtsafe.pytorch.compiled import audits

import pytest
import torch
from models import Function
from torch import nn
from twins import assert_agree, compiled, fallback_calls, in_range, mlp, rows, served, settle

pytestmark = [pytest.mark.usefixtures("no_speed_test"), pytest.mark.gpu_if_any]
GAIN = 1.0


@pytest.fixture
def clock(monkeypatch):
    """The audits' own, which a test sets."""
    now = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(audits, "time", SimpleNamespace(monotonic=lambda: now.seconds))
    monkeypatch.setattr(audits, "_audited", type(audits._audited)())
    monkeypatch.setattr(audits, "LEAST_SECONDS", 1.0)
    return now


def until_an_audit(fast, clock, x):
    """Returns the audited call's result."""
    before = fallback_calls(fast, "audit") + fallback_calls(fast, "withdrawn")
    for _ in range(200):
        clock.seconds += 1000
        result = fast(x)
        if fallback_calls(fast, "audit") + fallback_calls(fast, "withdrawn") > before:
            return result
    raise AssertionError(trtsafe.report(fast))


@pytest.mark.parametrize("examples", [False, True])
@pytest.mark.parametrize("gain", [2.0, 1.01])
def test_a_changed_global_withdraws_the_engine_and_another_is_built(clock, monkeypatch, caplog, examples, gain):
    model, x = Function(lambda x, net: net(x) * GAIN, mlp()), rows()
    fast = compiled(model, [x] if examples else None)
    settle(fast, model, x)
    monkeypatch.setitem(globals(), "GAIN", gain)
    assert not torch.allclose(fast(x), model(x), 1e-3)
    assert torch.equal(until_an_audit(fast, clock, x), model(x))
    assert "withdrawn" in caplog.text or gain < 2
    settle(fast, model, x)
    assert [record.levelname for record in caplog.records if "withdrawn" in record.message] == ["WARNING"]


def test_a_write_to_one_row_that_nothing_counts(clock):
    model, ids = nn.Sequential(nn.Embedding(5000, 64), mlp()), torch.arange(7, 11).to(rows().device)
    fast = compiled(model)
    settle(fast, model, ids)
    for module in (fast, model):
        torch.from_dlpack(module[0].weight)[7:11] += 1
    assert_agree(until_an_audit(fast, clock, ids), model(ids))
    settle(fast, model, ids)


def test_a_withdrawn_engine_does_not_come_back(clock, monkeypatch):
    model, x = Function(lambda x, net: net(x) * GAIN, mlp()), rows()
    fast = compiled(model)
    settle(fast, model, x)
    with monkeypatch.context() as changed:
        changed.setitem(globals(), "GAIN", 2.0)
        until_an_audit(fast, clock, x)
    for _ in range(5):
        fast(x)
    assert trtsafe.report(fast).as_dict()["signatures"][0]["reason"] == "withdrawn_again"


def test_a_parts_engine_is_audited_too(clock, monkeypatch):
    model = Function(lambda x, part: part(in_range(x)), Function(lambda x, net: net(x) * GAIN, mlp()))
    fast, x = compiled(model), rows()
    settle(fast, model, x)
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    assert_agree(until_an_audit(fast, clock, x), model(x))
    settle(fast, model, x)


@pytest.mark.parametrize(("engines", "cost", "call"), [(1, 0.005, 1e-4), (20, 0.05, 1e-3), (1, 0.005, 1)])
def test_they_take_a_hundredth_of_the_time_and_of_the_calls(clock, engines, cost, call):
    schedules, counts = [audits.Audits() for _ in range(engines)], [0] * engines
    for number in itertools.islice(itertools.cycle(range(engines)), 1_000_000):
        clock.seconds += call
        if schedules[number].is_due():
            clock.seconds, counts[number] = clock.seconds + cost, counts[number] + 1
            schedules[number].note(cost, has_mismatched=False)
    assert sum(counts) <= min(0.01 * clock.seconds / cost + engines, 10_000)
    assert min(counts) >= 5


ENDINGS = {
    "one logit": lambda y, table: y[:, 0],
    "an argmax": lambda y, table: y.argmax(1),
    "a threshold": lambda y, table: (y[:, :2] > 0).float(),
    "a lookup": lambda y, table: table(y.argmax(1)),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_rounding_and_flipped_ties_withdraw_no_engine(monkeypatch, ending):
    """Every call is audited, as a hundred times as many would be."""
    torch.manual_seed(0)
    model = Function(lambda x, net, table: ENDINGS[ending](net(x), table), mlp(), nn.Embedding(64, 64))
    fast = compiled(model, [rows(1, 64)], precision="fp16")
    monkeypatch.setattr(audits.Audits, "is_due", lambda _: True)
    for _ in range(1000):
        fast(rows(1, 64))
    assert (fallback_calls(fast, "audit") > 990, fallback_calls(fast, "withdrawn")) == (True, 0)
    monkeypatch.setattr(audits.Audits, "is_due", lambda _: False)
    with served(fast):
        fast(rows(1, 64))
