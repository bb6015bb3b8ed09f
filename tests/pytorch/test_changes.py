"""Whatever is done to a compiled module shows at its very next call."""

import copy
import functools
import logging
import threading
import warnings
from types import SimpleNamespace

import trtsafe

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from twins import DEVICE, Scaled, assert_agree, compiled, mlp, reloaded, rows, served, settle

pytestmark = pytest.mark.usefixtures("no_speed_test")


class Slotted:
    __slots__ = ("gain",)


class Tunable(Scaled):
    def __init__(self):
        super().__init__()
        self.norm, self.activation = nn.BatchNorm1d(64), torch.tanh
        self.config, self.slotted = SimpleNamespace(powers={"out": [1]}), Slotted()
        self.slotted.gain, self.array, self.flags = 1.0, np.ones(2), set()
        self.tail = nn.Sequential(nn.Tanh(), nn.Softplus())

    def forward(self, x):
        y = self.activation(self.norm(super().forward(x))) * self.config.powers["out"][0]
        return self.tail(y * self.slotted.gain * float(self.array[0]) + len(self.flags))


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def seeded(make):
    with torch.random.fork_rng():
        torch.manual_seed(1)
        return make()


def in_inference_mode(module):
    with torch.inference_mode():
        module.net[0].weight = nn.Parameter(module.net[0].weight * 2, False)
        module(rows())
        module.net[0].weight.mul_(2)


def through_an_alias(module):
    alias = module.net[0].weight.data
    module(rows())
    alias.mul_(2)


def move_to_the_end(module):
    first = module.tail[0]
    delattr(module.tail, "0")
    module.tail.add_module("0", first)


CHANGES = {
    "in place": lambda module: module.net[0].weight.mul_(1.01),
    "through .data": lambda module: module.net[0].weight.data.mul_(2),
    "through an earlier .data": through_an_alias,
    "a row's .data": lambda module: module.net[0].weight[3].data.fill_(1),
    "a new .data": lambda module: setattr(module.net[0].weight, "data", module.net[0].weight.data * 2),
    "a buffer's .data": lambda module: module.norm.running_mean.data.add_(1),
    "the state_dict's .data": lambda module: module.state_dict()["net.2.bias"].data.add_(1),
    "a new parameter": lambda module: setattr(module.net[2], "weight", nn.Parameter(module.net[0].weight, False)),
    "in inference mode": in_inference_mode,
    "load_state_dict": lambda module: module.load_state_dict(seeded(Tunable).state_dict()),
    "by swapping": lambda module: torch.utils.swap_tensors(module.net[0].bias, nn.Parameter(rows(64) * 0, False)),
    "not strict": lambda module: module.load_state_dict({"net.0.bias": torch.ones(64)}, strict=False),
    "an attribute": lambda module: setattr(module, "scale", 1.01),
    "the config": lambda module: module.config.powers["out"].insert(0, 2),
    "a slot": lambda module: setattr(module.slotted, "gain", 2.0),
    "an array": lambda module: module.array.fill(2),
    "a set": lambda module: module.flags.add("shift"),
    "a function": lambda module: setattr(module, "activation", lambda x: x * 2),
    "a new head": lambda module: module.net.__setitem__(2, nn.Identity()),
    "another class": lambda module: setattr(module.net[2], "__class__", Doubling),
    "another forward": lambda module: setattr(module.net[1], "forward", torch.sigmoid),
    "another order": move_to_the_end,
    "pruning": lambda module: prune.l1_unstructured(module.net[0], "weight", 0.5),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_shows_at_once_and_engines_follow_it(name):
    model, x = Tunable(), rows()
    fast = compiled(model, [x])
    with served(fast):
        before = fast(x)
    for module in (model, fast):
        CHANGES[name](module)
    after = fast(x)
    assert not torch.allclose(after, before, rtol=1e-4, atol=1e-6)
    assert_agree(after, model(x), 1e-6)
    settle(fast, model, x, calls=4)


def test_going_back_to_earlier_weights_needs_no_build(builds):
    model, x = Scaled(), rows()
    fast, first = compiled(model, [x]), copy.deepcopy(model.state_dict())
    for module in (model, fast):
        module.net[0].weight.data += 1
    settle(fast, model, x)
    for module in (model, fast):
        module.load_state_dict(first)
    settle(fast, model, x, calls=0)
    assert len(builds) == 2


def test_it_holds_weights_of_its_own_which_leave_it_as_ordinary_tensors():
    model, x = Tunable(), rows()
    fast = compiled(model, [x])
    state = reloaded(fast.state_dict())
    torch.testing.assert_close(state, model.state_dict(), rtol=0, atol=0)
    assert {type(tensor) for tensor in state.values()} == {torch.Tensor}
    weight = fast.net[0].weight
    assert (isinstance(weight, nn.Parameter), type(copy.deepcopy(weight))) == (True, nn.Parameter)
    assert (repr(weight), type(weight + 1)) == (repr(model.net[0].weight), torch.Tensor)
    weight.zero_()
    assert model.net[0].weight.any()


def test_it_starts_in_eval_mode_without_gradients_and_the_model_stays_as_it_was():
    model, x = Tunable().to(DEVICE), rows()
    before = {name: repr(vars(part)) for name, part in model.named_modules()}
    fast = trtsafe.compile(model, [x], optimization_level=0)
    with served(fast):
        assert not fast(x).requires_grad
    assert not any(part.training for part in fast.modules())
    assert {name: repr(vars(part)) for name, part in model.named_modules()} == before
    assert {(type(weight), weight.requires_grad) for weight in model.parameters()} == {(nn.Parameter, True)}


def test_weights_that_share_memory_and_weak_references_are_copied_as_such():
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64), nn.GRU(64, 64)).to(DEVICE)
    model[1].weight = nn.Parameter(model[0].weight.data.T)
    fast = compiled(model, [rows()])
    settle(fast, model, rows(), calls=0)
    assert {type(weight) for weight in model.parameters()} == {nn.Parameter}
    for module in (model, fast):
        module[0].weight.mul_(2)
    settle(fast, model, rows())


@pytest.mark.parametrize("calls", [0, 40])
def test_a_shallow_copy_has_attributes_of_its_own(calls):
    model, x = Scaled(), rows()
    fast = compiled(model, [x])
    settle(fast, model, x, calls=calls)
    twin = copy.copy(fast)
    twin.scale = 2.0
    assert_agree((twin(x), fast(x)), (2 * model(x), model(x)))


def test_a_shallow_copy_of_a_part():
    model, x = nn.Sequential(Scaled()), rows()
    fast = compiled(model, [x])
    for module in (model, fast):
        module.append(copy.copy(module[0]))[1].scale = 2.0
    settle(fast, model, x)


def test_a_loss_that_goes_through_it_and_beside_it():
    model, x, gradients = mlp(), rows(), []
    fast = compiled(model, [x])
    for module in (fast, model):
        z = x.clone().requires_grad_()
        (module(z).square().sum() + 1e-3 * z.square().sum()).backward()
        gradients.append(z.grad)
    assert_agree(*gradients, 1e-6)


def test_training_it_and_going_back_to_engines():
    model, x = Tunable(), rows()
    fast = compiled(model, [x])
    for module in (fast, model):
        optimizer = torch.optim.Adam(module.train().requires_grad_().parameters(), 0.01)
        for _ in range(3):
            optimizer.zero_grad()
            module(x).square().mean().backward()
            optimizer.step()
        module.eval()
    assert_agree(fast(x), model(x))
    with torch.no_grad():
        settle(fast, model, x)


def test_a_fused_optimizer_whose_writes_torch_does_not_count():
    model, x = mlp(), rows()
    fast = compiled(model, [x])
    for module in (fast, model):
        module.requires_grad_()(x).square().mean().backward()
    with torch.no_grad():
        settle(fast, model, x, calls=0)
        for module in (fast, model):
            torch.optim.AdamW(module.parameters(), 0.01, fused=True).step()
        settle(fast, model, x)


def test_dropout_that_is_turned_on():
    model, x = nn.Sequential(mlp(), nn.Dropout(0.5)), rows()
    fast = compiled(model, [x])
    for seed in range(8):
        results = []
        for module in (fast, model):
            torch.manual_seed(seed)
            results.append(module.train()(x))
        assert_agree(*results)
    assert "draws random numbers" in str(trtsafe.report(fast))
    settle(fast.eval(), model.eval(), x, calls=0)


def test_half_and_autocast():
    model, x = mlp(), rows()
    fast = compiled(model, [x])
    with torch.autocast(DEVICE, torch.bfloat16), served(fast, 0):
        assert_agree(fast(x), model(x), 0)
    settle(fast.half(), model.half(), x.half(), tolerance=1e-2)


def traced(module, x):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.jit.trace(module, x * 0)(x)


TRANSFORMS = {
    "torch.jit.trace": traced,
    "vmap": lambda module, x: torch.vmap(module)(torch.stack([x, -x])),
    "jvp": lambda module, x: torch.func.jvp(module, (x,), (x,)),
    "functional_call": lambda module, x: torch.func.functional_call(module, {"0.bias": x[0]}, x),
    "torch.compile": lambda module, x: torch.compile(module, backend="eager")(x),
    "torch.export": lambda module, x: torch.export.export(module, (x * 0,)).module()(x),
    "torch.fx": lambda module, x: torch.fx.symbolic_trace(module)(x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_within_one_of_torchs_transforms(name):
    model, x = mlp(), rows()
    fast = compiled(model, [x])
    assert_agree(TRANSFORMS[name](fast, x), TRANSFORMS[name](model, x))
    settle(fast, model, x)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_is_told_to_take_the_model():
    with pytest.raises(AttributeError, match="TorchScript needs the model itself"):
        torch.jit.script(compiled(mlp()))


def test_the_state_dict_of_one_with_other_constants():
    class Model(nn.Linear):
        def forward(self, x, scale=1.0):
            return super().forward(x) * scale

    model, x = Model(64, 64), rows()
    one, two = compiled(model, [x, 1.0]), compiled(model, [x, 2.0])
    one.load_state_dict(two.state_dict())
    settle(one, model, x, 1.0, calls=0)


class Collector:
    def __init__(self):
        self.lock, self.seen = threading.Lock(), []

    def hook(self, module, given, result):
        with self.lock:
            self.seen.append(result)
        return result * 2


@pytest.mark.parametrize("where", ["", "1", "1.0"])
@pytest.mark.parametrize("with_examples", [True, False])
def test_a_hook_from_before_fires_once_at_every_call_and_stays_with_the_model(where, with_examples):
    model, collector = nn.Sequential(mlp(), mlp()), Collector()
    model.get_submodule(where).register_forward_hook(collector.hook)
    fast = compiled(model, [rows()] if with_examples else None)
    assert collector.seen == []
    for count in range(1, 12):
        x = rows()
        assert_agree(fast(x), model(x))
        assert len(collector.seen) == 2 * count
        assert_agree(*collector.seen[-2:])
    settle(fast, model, x, calls=0)


def test_a_hook_that_comes_and_goes(caplog):
    model, x = mlp(), rows()
    fast = compiled(model, [x])
    handles = [module[1].register_forward_hook(lambda module, given, result: result * 0) for module in (model, fast)]
    with caplog.at_level(logging.WARNING, "trtsafe"), served(fast, 0):
        for _ in range(5):
            assert_agree(fast(x), model(x))
    assert [text for text in caplog.messages if "hook" in text] == [
        "trtsafe: Sequential falls back to PyTorch. A submodule has a hook, which has to run at every call: '1'."
    ]
    for handle in handles:
        handle.remove()
    settle(fast, model, x, calls=0)


def test_a_hook_for_all_modules():
    fast, seen = compiled(mlp(), [rows()]), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(type(module))):
        fast(rows())
    assert seen == [nn.Linear, nn.ReLU, nn.Linear, nn.Sequential]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, nn.utils.spectral_norm, nn.utils.parametrizations.weight_norm])
def test_torchs_own_hooks_go_into_one_engine(wrap):
    model, x = nn.Sequential(wrap(nn.Linear(64, 64)), nn.ReLU(), wrap(nn.Linear(64, 64))), rows()
    fast = compiled(model, [x])
    assert list(trtsafe.engines(fast)) == [""]
    settle(fast, model, x, calls=1)
    for module in (model, fast):
        list(module[0].parameters())[-1].data[:8] += 1
    settle(fast, model, x)


def test_a_helper_that_holds_a_lock_is_not_shared_with_the_model():
    class Model(Scaled):
        def forward(self, x):
            with self.statistics.lock:
                self.statistics.seen.append(len(x))
            return super().forward(x)

    model = Model()
    model.statistics = Collector()
    fast = compiled(model, [rows()])
    fast(rows())
    assert (model.statistics.seen, fast.statistics.seen) == ([], [4])


def test_a_forward_that_another_library_wraps():
    model, x = mlp(), rows()
    fast = compiled(model, [x])
    for module in (model, fast):
        module._old_forward = module.forward
        wrapper = functools.partial(lambda own, x: own._old_forward(x) + 1, module)
        module.forward = functools.update_wrapper(wrapper, module._old_forward)
    settle(fast, model, x)
    settle(copy.deepcopy(fast), model, x)
    settle(compiled(fast, [x]), model, x, calls=0)
