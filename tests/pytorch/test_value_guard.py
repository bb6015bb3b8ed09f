"""An engine serves only values like those on which it has agreed, and no overflow reaches the caller."""

import math
from functools import partial

import trtsafe
from trtsafe.pytorch.compiled import comparison
from trtsafe.pytorch.compiled.value_guard import ValueGuard

import pytest
import torch
from models import Function
from support import insist_on_fp16
from torch import nn
from twins import (
    DEVICE,
    assert_agree,
    compiled,
    fallback_calls,
    mlp,
    reloaded,
    rows,
    served,
    settle,
)

pytestmark = [pytest.mark.usefixtures("no_speed_test"), pytest.mark.gpu_if_any]
FP16 = {"precision": "fp16"}


def holed(x, value):
    return x.masked_fill(torch.arange(x.numel(), device=x.device).view(x.shape) % 37 == 5, value)


def assert_same(got, expected, tolerance=0.01):
    assert torch.equal(got.isfinite(), expected.isfinite())
    assert_agree(got.nan_to_num(0, 0, 0), expected.nan_to_num(0, 0, 0), tolerance)


def normed():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.LayerNorm(64), nn.Linear(64, 8))


def later_call(name):
    """Returns a model, its options, an example and a later input."""
    x, times, counts = rows(), torch.rand(4, 65, dtype=torch.float64), torch.randint(1000, (4, 64))
    times, counts = times.to(DEVICE), counts.to(DEVICE)
    differences = Function(lambda t, net: net((t[:, 1:] - t[:, :-1]).float()), mlp())
    clamped = Function(lambda x, net: net(x.clamp(-3, 3)) + x.amax(1, keepdim=True), nn.Linear(64, 8))
    return {
        "Unix times": (differences, {}, times, 1.7e9 + 5 * times.cumsum(1)),
        "a sum of int64": (Function(lambda n, net: net(n.cumsum(1).float() / 1e9), mlp()), {}, counts, counts * 10**6),
        "NaN through a ReLU": (mlp(), {}, x, holed(x, math.nan)),
        "NaN through a clamp": (clamped, {}, x, holed(x, math.nan)),
        "infinity": (mlp(), {}, x, holed(x, math.inf)),
        "an outlier": (normed(), FP16, x, holed(x, 250_000)),
        "an outlier before an argmax": (
            Function(lambda x, net: net(x).argmax(1) + 1, normed()),
            FP16,
            x,
            holed(x, 25e4),
        ),
    }[name]


@pytest.mark.parametrize(
    "name",
    [
        *("Unix times", "a sum of int64", "NaN through a ReLU", "NaN through a clamp"),
        *("infinity", "an outlier", "an outlier before an argmax"),
    ],
)
def test_a_later_input_is_right_and_the_engine_goes_on(name):
    torch.manual_seed(0)
    model, options, first, later = later_call(name)
    fast = compiled(model, [first], **options)
    for _ in range(3):
        assert_same(fast(later), model(later))
        with served(fast):
            assert_same(fast(first), model(first))
    assert fallback_calls(fast, "new_values") + fallback_calls(fast, "overflow") >= 1


def test_int64_beyond_int32_is_not_cut_off():
    model = Function(lambda n, net: net(n.float() / 2**30), mlp())
    counts = torch.randint(2**30, (4, 64), device=DEVICE)
    fast = compiled(model, [counts])
    settle(fast, model, counts)
    for later in (counts * 3, counts + 2**32):
        assert_agree(fast(later), model(later))


def test_without_the_guard_an_outlier_gives_nan(monkeypatch):
    model, options, first, later = later_call("an outlier")
    fast = compiled(model, [first], **options, hook=insist_on_fp16)
    monkeypatch.setattr(ValueGuard, "start", lambda *_: None)
    assert not fast(later).isfinite().all()


@pytest.mark.parametrize("options", [{}, FP16], ids=["fp32", "fp16"])
def test_values_that_keep_growing_are_compared_ever_more_rarely(options):
    model, x = mlp(), rows()
    fast = compiled(model, [x], **options)
    for gain in range(1, 201):
        assert_agree(fast(x * gain), model(x * gain), 0.01)
    assert fallback_calls(fast, "new_values") == 3  # beyond 4, 20 and 84


def test_each_input_has_its_own_limit_in_any_memory_format():
    model, x, scale = Function(lambda x, scale, net: net(x) * scale, mlp()), rows(64, 4).t() * 100, rows(1)
    fast = compiled(model)
    settle(fast, model, x, scale)
    for later in ((x, scale * 5), (x * 5, scale)):
        with served(fast, 0):
            fast(*later)
        settle(fast, model, *later, calls=0)


def test_values_on_which_it_was_wrong_are_not_compared_again(monkeypatch):
    model, x = Function(lambda x, net: net(x.clamp(-LIMIT[0], LIMIT[0])), mlp()), rows()
    fast, comparisons, compare = compiled(model, [x]), [], comparison.compare
    monkeypatch.setattr(comparison, "compare", lambda *given: comparisons.append(1) or compare(*given))
    monkeypatch.setitem(globals(), "LIMIT", [100])
    for gain in (1000, 900, 5000):
        assert_agree(fast(x * gain), model(x * gain))
    assert len(comparisons) == 1
    settle(fast, model, x * 10, calls=1)


LIMIT = [1e9]


def test_constant_inputs_approve_no_values():
    model, _, first, later = later_call("Unix times")
    fast = compiled(model, [first])
    for _ in range(3):
        fast(torch.full_like(first, 1.7e9))
    with served(fast, 0):
        assert_agree(fast(later), model(later))
    settle(fast, model, torch.ones_like(first), calls=0)


def test_nan_is_served_only_if_the_model_replaces_it_everywhere():
    x = rows()
    missing, elsewhere = x.clone(), x.clone()
    missing[:, 0] = elsewhere[:, 9] = math.nan
    everywhere = Function(lambda x, net: net(torch.where(x.isnan(), 0, x)), mlp())
    settle(compiled(everywhere, [x]), everywhere, missing, calls=1)
    first_column = Function(lambda x, net: net(torch.cat([x[:, :1].nan_to_num(0, 9, -9), x[:, 1:]], 1)), mlp())
    fast = compiled(first_column, [x])
    with served(fast, 0):
        for later in (missing, missing, elsewhere):
            assert_same(fast(later), first_column(later))


def test_masks_of_minus_infinity_are_served():
    def forward(x, mask, net):
        logits = net(x)
        return logits + mask, (logits + mask).argmax(1), logits.masked_fill(mask < 0, math.inf).argmin(1)

    model, x, mask = Function(forward, mlp()), rows(), holed(rows().abs(), -math.inf)
    fast = compiled(model, [x, mask], **FP16)
    with served(fast):
        for got, expected in zip(fast(x, mask), model(x, mask)):
            assert_same(got, expected)


ENDINGS = {"floats": torch.clone, "an argmax": partial(torch.argmax, dim=1), "a threshold": partial(torch.gt, other=0)}


class Ending(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def forward(self, y):
        return ENDINGS[self.name](y)


def near_the_end_of_fp16(ending):
    """Returns a model, an example, and an input within the value guard's limit on which it overflows."""
    torch.manual_seed(0)
    first, x = nn.Linear(1024, 1024), rows(256, 1024)
    first.weight.data.fill_(20).mul_(torch.rand(1024, 1) / 2 + 0.5)
    model = nn.Sequential(first, nn.Linear(1024, 8), Ending(ending))
    return model, x, x.abs() + 8


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_call_that_overflows_runs_eagerly(ending, caplog):
    model, x, later = near_the_end_of_fp16(ending)
    fast = compiled(model, [x], **FP16, hook=insist_on_fp16)
    for module in (fast, reloaded(fast)):
        module(x)
        for _ in range(2):
            with served(module, 0):
                assert torch.equal(module(later), model(later))
            with served(module):
                module(x)
        assert fallback_calls(module, "overflow") == 2
    assert caplog.text.count("NaN or infinity") == 2


@pytest.mark.parametrize("ending", ENDINGS)
def test_without_a_fallback_an_overflow_raises(ending):
    model, x, later = near_the_end_of_fp16(ending)
    fast = compiled(model, [x], **FP16, hook=insist_on_fp16, fallback=False)
    for module in (fast, reloaded(fast)):
        with pytest.raises(trtsafe.EngineError, match="has overflowed"):
            module(later)
        assert (module(x).dtype, module(x).shape) == (model(x).dtype, model(x).shape)


def test_work_that_has_moved_beyond_fp16_gets_an_engine_that_holds_it():
    model, x, later = near_the_end_of_fp16("floats")
    fast = compiled(model, **FP16)
    settle(fast, model, x, tolerance=0.01)
    settle(fast, model, later, calls=20, tolerance=0.01)


@pytest.mark.gpu
@pytest.mark.alone
@pytest.mark.parametrize(("dtype", "precision"), [("float", None), ("half", "fp16"), ("float", "fp16")])
def test_only_a_lowered_engine_makes_a_call_wait_for_its_result(dtype, precision):
    torch.manual_seed(0)
    layer = nn.Linear(2048, 2048)
    nn.init.orthogonal_(layer.weight)  # or all rows converge, and the check refuses a column that is near zero in each
    model, x = (
        nn.Sequential(*[layer, nn.Tanh()] * 16).to(getattr(torch, dtype)),
        rows(4096, 2048).to(getattr(torch, dtype)),
    )
    fast, were_done = compiled(model, [x], precision=precision), []
    for _ in range(30):
        torch.cuda.synchronize()
        with served(fast):
            fast(x)
            were_done.append(torch.cuda.current_stream().query())
    assert (sum(were_done) > 15) == (dtype == "float" and precision == "fp16"), were_done
