"""Calls under autocast, and models in bf16, get engines."""

import trtsafe
from trtsafe.builder.check.rule import TOLERANCES
from trtsafe.builder.plan import precision
from trtsafe.pytorch.compiled.building import variants

import pytest
import torch
from models import Function
from torch import nn
from twins import DEVICE, assert_agree, compiled, in_range, mlp, reloaded, rows, served, settle

pytestmark = pytest.mark.usefixtures("no_speed_test")
NARROW = {torch.float16: 0.005, torch.bfloat16: 0.03}


class TwoTypes(nn.Module):
    """Under autocast, one of its results is narrow and one in fp32."""

    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, x):
        y = self.net(x)
        return y, y.float() + x


def precisions(fast):
    return [engine.signature.precision for engine in trtsafe.engines(fast).values()]


@pytest.mark.parametrize("examples", [False, True])
@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_autocast_gets_an_engine_of_its_own(dtype, examples):
    model, x = TwoTypes(), rows()
    fast = compiled(model, [x] if examples else None)
    settle(fast, model, x, tolerance=1e-5)
    with torch.autocast(DEVICE, dtype):
        settle(fast, model, x, tolerance=NARROW[dtype])
        settle(reloaded(fast), model, x, calls=1, tolerance=NARROW[dtype])
    settle(fast, model, x, calls=0, tolerance=1e-5)
    assert precisions(fast) == ["fp32", "bf16" if dtype is torch.bfloat16 and precision.has_bf16() else "fp16"]
    assert "under autocast to" in trtsafe.report(fast).as_dict()["signatures"][1]["signature"]


def test_a_part_takes_the_narrow_inputs_that_autocast_gives_it():
    model = Function(lambda x, first, second: second(in_range(first(x))), mlp(), mlp())
    fast = compiled(model)
    with torch.autocast(DEVICE, torch.float16):
        settle(fast, model, rows(), tolerance=0.005)
    assert list(trtsafe.engines(fast)) == ["layers.0", "layers.1"]


def test_a_half_model_takes_fp32_inputs_under_autocast():
    model = mlp().half()
    fast = compiled(model)
    with torch.autocast(DEVICE, torch.float16):
        settle(fast, model, rows(), tolerance=0.005)


@pytest.mark.child
def test_autocast_in_the_background():
    model, x = TwoTypes(), rows()
    fast = compiled(model, background=True)
    with torch.autocast(DEVICE, torch.bfloat16):
        for _ in range(3):
            fast(x)
        assert trtsafe.wait(fast, 300)
        settle(fast, model, x, calls=1, tolerance=0.03)


@pytest.mark.parametrize("options", [None, {}, {"fallback": False}], ids=["learning", "examples", "no fallback"])
def test_a_bf16_checkpoint_runs_in_fp16(options):
    model, x = mlp().bfloat16(), rows().bfloat16()
    fast = compiled(model, None if options is None else [x], precision="fp16", **options or {})
    settle(fast, model, x, tolerance=0.03)
    settle(reloaded(fast), model, x, calls=1, tolerance=0.03)
    assert precisions(fast) == ["fp16"]


@pytest.mark.parametrize("has_bf16", [True, False])
def test_where_fp16_fails_it_gets_an_engine_all_the_same(monkeypatch, has_bf16):
    monkeypatch.setattr("trtsafe.builder.fp32._can_repair", lambda _: False)
    monkeypatch.setitem(TOLERANCES, "fp16", 1e-6)
    monkeypatch.setattr(variants, "has_bf16", lambda: has_bf16 and precision.has_bf16())
    model, x = mlp().bfloat16(), rows().bfloat16()
    fast = compiled(model, [x], precision="fp16")
    settle(fast, model, x, tolerance=0.03)
    assert precisions(fast) == ["bf16" if variants.has_bf16() else "fp32"]


def test_an_overflow_of_a_bf16_checkpoint_goes_to_torch():
    model, x = mlp().bfloat16(), rows().bfloat16()
    fast = compiled(model, [x], precision="fp16")
    with served(fast, 0):
        assert_agree(fast(x * 1e6), model(x * 1e6), 0)
