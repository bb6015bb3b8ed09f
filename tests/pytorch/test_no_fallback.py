"""`fallback=False`."""

import copy
import gc
import weakref

import trtsafe
from trtsafe.builder.plan import planner

import pytest
import torch
from models import Function
from support import insist_on_fp16
from test_parts import Filtering, chaotic
from torch import nn
from twins import DEVICE, Scaled, assert_agree, compiled, mlp, reloaded, rows, settle


def without_fallback(model, examples, **options):
    return compiled(model, examples, fallback=False, **options)


def test_the_weights_are_gone_and_there_is_no_hollow_state_dict():
    model, x = mlp(), rows()
    fast, weight, state = without_fallback(model, [x]), weakref.ref(model[0].weight), copy.deepcopy(model.state_dict())
    settle(fast, model, x, calls=0)
    del model
    gc.collect()
    assert (weight(), sum(each.numel() for each in fast.parameters()), len(fast)) == (None, 0, 3)
    assert (fast[0].weight.shape, next(fast.parameters()).device.type) == ((64, 64), DEVICE)
    with pytest.raises(trtsafe.EngineError, match=r"'0\.weight' is inside an engine"):
        fast[0](x)
    uses = [fast.state_dict, fast[0].state_dict, nn.Sequential(fast).state_dict]
    for use in (*uses, lambda: fast.load_state_dict(state, strict=False)):
        with pytest.raises(trtsafe.EngineError, match="It has no state_dict"):
            use()
    with pytest.raises(trtsafe.BuildError, match="holds an engine already"):
        compiled(fast, [x])


CHANGES = {
    "scale": lambda fast: setattr(fast, "scale", 2.0),
    "training": lambda fast: fast.train(),
    "hooks": lambda fast: fast.net[1].register_forward_hook(print),
    "net.2": lambda fast: fast.net.__setitem__(2, nn.Identity()),
    "marker": lambda fast: fast.half(),
}


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("twin", [lambda fast: fast, reloaded, copy.deepcopy], ids=["itself", "loaded", "copied"])
def test_it_raises_after_a_change(name, twin):
    fast = twin(without_fallback(Scaled(), [rows()]))
    CHANGES[name](fast)
    with pytest.raises(trtsafe.EngineError, match=rf"has changed since it was compiled, in .*{name}.*fallback=False"):
        fast(rows())
    with pytest.raises(trtsafe.EngineError, match="has changed"):
        reloaded(fast)(rows())


def test_a_change_that_is_undone_does_no_harm(monkeypatch):
    model, x = Scaled(), rows()
    fast = without_fallback(model, [x])
    monkeypatch.setattr(planner, "make_plan", None)
    for twin in (fast.train().eval().cpu().to(DEVICE), reloaded(fast), copy.deepcopy(fast)):
        settle(twin, model, x, calls=0)


def test_it_raises_wherever_torch_would_have_had_to_run():
    fast = without_fallback(Function(lambda x, scale, layer: layer(x) * scale, nn.Linear(64, 4)), [rows(), 2.0])
    for arguments, message in [
        ([rows(5, 64), 2.0], "the engine takes only"),
        ([rows(), 3.0], "is 3.0, but the engine has 2.0 built in"),
        ([rows().requires_grad_(), 2.0], "requires grad"),
    ]:
        with pytest.raises(trtsafe.TrtsafeError, match=message):
            fast(*arguments)
    with pytest.raises(trtsafe.TrtsafeError, match="shallow copy"):
        copy.copy(fast)(rows(), 2.0)
    with torch.autocast(DEVICE), pytest.raises(trtsafe.TrtsafeError, match="under autocast"):
        fast(rows(), 2.0)


def test_sizes_are_checked_ahead_as_there_is_no_model_to_ask():
    ranges = {"*": ((1,), (2,), (8,))}
    with pytest.raises(trtsafe.BuildError, match="frozen a size"):
        without_fallback(Function(lambda x: x / len(x)), [rows()], shapes=ranges)
    with pytest.raises(trtsafe.BuildError, match="returns Python values that change"):
        without_fallback(Function(lambda x: (x + 1, len(x) > 4)), [rows()], shapes=ranges)


def test_parts_keep_only_the_weights_that_the_code_around_them_uses():
    model = Filtering()
    fast = without_fallback(model, [rows()], shapes={"*": ((1,), (2,), (8,))})
    assert [name for name, weight in fast.named_parameters() if weight.numel()] == ["heads.0.weight"]
    for twin in (fast, reloaded(fast)):
        assert list(trtsafe.engines(twin)) == ["backbone", "heads.0", "heads.1"]
        settle(twin, model, rows(7, 64), calls=0)


def test_parts_whose_errors_add_up_are_refused():
    with pytest.raises(trtsafe.BuildError, match="the accuracy check"):
        without_fallback(chaotic(lambda x: x), [rows(256, 64)], precision="fp16", hook=insist_on_fp16)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_and_weight_norm():
    x = rows()
    for model in (torch.jit.script(mlp().to(DEVICE)), nn.utils.weight_norm(nn.Linear(64, 64)).to(DEVICE)):
        fast = reloaded(trtsafe.compile(model, [x], fallback=False, optimization_level=0))
        assert_agree(fast(x), model(x).detach())


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_drops_its_own_list_of_weights_and_survives_saving(kind):
    model, x = kind(64, 8), rows(3, 2, 64)
    fast = without_fallback(model, [x])
    assert not any(map(torch.is_tensor, fast._flat_weights))
    for module in (reloaded(fast), fast, reloaded(fast).to(DEVICE)):
        settle(module, model, x, calls=0)
