"""What a model does besides computing its result still happens, and what it takes is not refused."""

import functools
import random

import trtsafe

import numpy as np
import pytest
import torch
from torch import nn
from twins import DEVICE, Scaled, assert_agree, compiled, mlp, rows, served, settle

pytestmark = pytest.mark.usefixtures("no_speed_test")
both_ways = pytest.mark.parametrize("with_examples", [True, False], ids=["examples", "learning"])


class Noting(Scaled):
    def __init__(self, effect):
        super().__init__()
        self.effect, self.note, self.history = effect, 0, []
        self.register_buffer("memory", torch.zeros(4, 64))

    def forward(self, x):
        y = self.net(x)
        self.effect(self, x, y)
        return y * (0.1 if isinstance(self.note, int) and self.note < 20 else 1.0) + self.memory


EFFECTS = {
    "an attribute that it reads first": lambda module, x, y: setattr(module, "note", y + 0 * module.note),
    "one that it only looks at": lambda module, x, y: setattr(module, "note", y * (1 + torch.is_tensor(module.note))),
    "an attribute and a buffer": lambda module, x, y: setattr(module, "note", module.memory.copy_(y)),
    "a Python value": lambda module, x, y: setattr(module, "note", y.max().item()),
    "a count": lambda module, x, y: setattr(module, "note", module.note + 1),
    "a list": lambda module, x, y: module.history.append(y),
    "a buffer": lambda module, x, y: module.memory.copy_(y),
    "a buffer's .data": lambda module, x, y: module.memory.data.copy_(y),
    "only for some values": lambda module, x, y: x.min() < 0 and module.history.append(0),
    "its input": lambda module, x, y: x.relu_(),
    "its input's .data": lambda module, x, y: x.data.relu_(),
    "torch's dice": lambda module, x, y: torch.rand(()) > 1 and y.zero_(),
    "many of torch's dice": lambda module, x, y: torch.rand(len(x)),
    "Python's dice": lambda module, x, y: random.random() > 1 and y.zero_(),
}
ON_ONE_ENGINE = {
    "an attribute": lambda module, x, y: setattr(module, "note", y.softmax(-1)),
    "one value": lambda module, x, y: setattr(module, "note", y.max()),
    "the input itself": lambda module, x, y: setattr(module, "note", x),
    "torch's dice, unused": lambda module, x, y: torch.rand(()),
    "Python's dice, unused": lambda module, x, y: random.random(),
    "NumPy's dice, unused": lambda module, x, y: np.random.uniform(0, 1),
}


@both_ways
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", [*EFFECTS, *ON_ONE_ENGINE])
def test_an_effect_of_forward_is_never_lost(name, mode, with_examples):
    model, same = Noting({**EFFECTS, **ON_ONE_ENGINE}[name]), rows().abs()
    fast = compiled(model, [same] if with_examples else None)

    def outcome(module, x):
        torch.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        result = module(x), x, module.note, module.history, module.memory
        return (*result, torch.rand(()), random.random(), np.random.random())

    batches = [same] * 12 + [rows() for _ in range(20)]  # on the same input again, most effects leave no trace
    with mode():
        for x in batches:
            got, expected = (outcome(module, x if x is same else x.clone()) for module in (fast, model))
            if name == "a Python value":
                assert got[2] == pytest.approx(expected[2], 1e-3)
                got, expected = got[:2], expected[:2]
            assert_agree(got, expected)
    assert (list(trtsafe.engines(fast)), trtsafe.report(fast).engine_calls > 0) == (
        [""] if name in ON_ONE_ENGINE else ["net"],
        True,
    )


@pytest.mark.parametrize("odd_size", [1, 3, 16])
def test_a_draw_that_is_used_at_only_one_shape_fails_no_call(odd_size):
    class Model(Scaled):
        def forward(self, x):
            number = random.random()
            if x.shape[0] == odd_size:
                str(number)
            return self.net(x.nan_to_num())

    model, odd = Model(), rows(odd_size, 64)
    fast = compiled(model)
    odd[0, 0] = float("nan")  # so that a comparison runs the model again
    for x in [rows(size, 64) for size in (2, 4, 8) * 15] + [odd] * 5:
        assert_agree(fast(x), model(x))


class Anchored(Scaled):
    """Caches a table for its latest length, as YOLO's head does."""

    length = None

    def forward(self, x):
        if self.length != x.shape[0]:
            self.length, self.anchors = x.shape[0], torch.arange(x.shape[0], device=x.device)[:, None] / 8
        return self.net(x) + self.anchors


def test_a_cache_for_each_size_is_kept_up_by_one_engine(builds):
    model = Anchored()
    fast = compiled(model)

    def cycle():
        for size in (3, 5, 5, 8):
            x = rows(size, 64)
            assert_agree((fast(x), fast.length, fast.anchors), (model(x), model.length, model.anchors))

    for _ in range(5):
        cycle()
    with served(fast):
        cycle()
    assert (list(trtsafe.engines(fast)), len(builds)) == ([""], 1)


def test_state_that_one_form_of_call_stores_and_another_reads():
    class Model(Scaled):
        def forward(self, x, remember=False):
            if remember:
                self.image = self.net(x)
            return self.net(x) + self.image

    model, x, image = Model(), rows(), rows()
    fast = compiled(model)
    for step in range(4):
        for module in (fast, model):
            module(image + step * 0.004, remember=True)  # so little that no comparison would tell
        settle(fast, model, x, calls=16, tolerance=1e-5)


@both_ways
def test_a_class_with_its_own_call(with_examples):
    class Model(Scaled):
        def __call__(self, x):
            return super().__call__((x - 0.5) / 0.25).softmax(-1)

    model, x = Model(), rows()
    settle(compiled(model, [x] if with_examples else None), model, x)


def test_a_cache_that_is_a_module_is_that_of_each_call():
    class Cache(nn.Module):
        """As in transformers 4.46 to 4.49."""

        def __init__(self, keys):
            super().__init__()
            self.keys = [keys]

    class Model(Scaled):
        def forward(self, x):
            return self.net(x), Cache(x + 1)

    model, x = Model(), rows()
    fast = compiled(model, [rows()])
    with served(fast):
        assert_agree(fast(x)[1].keys, [x + 1])


def test_an_attribute_that_cannot_be_looked_at():
    class Awkward:
        __slots__ = ()

        def __repr__(self):
            raise RuntimeError("not now")

    model, x = Scaled(), rows()
    fast = compiled(model, [x])
    fast.extra = Awkward()
    assert_agree(fast(x), model(x))
    assert "Its state cannot be read. RuntimeError('not now')" in str(trtsafe.report(fast))


def test_a_result_that_is_a_function():
    class Model(Scaled):
        def forward(self, x):
            y = self.net(x)
            return y, lambda: y

    model, x = Model(), rows()
    assert_agree(compiled(model, [rows()])(x)[1](), model(x)[0])


def test_a_result_keeps_its_order_in_memory_and_its_device():
    class Model(Scaled):
        def forward(self, x, step):
            return (self.net(x) * step.to(x.device)).T, x.sum().cpu()

    model, x, step = Model(), rows(), torch.tensor(2.0)
    fast = compiled(model, [x, step])
    settle(fast, model, x, step, calls=0)
    assert fast(x, step)[0].T.view(-1).shape == (256,)


class Denoiser(Scaled):
    def forward(self, x, step, mask=None, flip=False, extra=None):
        y = self.net(x) * (step + 1) * (1 if mask is None else mask)
        return -y if flip else y


def test_calls_unlike_the_examples_are_served_too(builds):
    model, x, step = Denoiser(), rows(), torch.tensor(3, device=DEVICE)
    fast = compiled(model, [x, step])
    others = [
        ([rows(2, 5, 64), step], {}),
        ([rows(9, 64), step], {}),
        ([x, step + 0.5], {}),
        ([x, 3.5], {}),
        ([x, step], {"flip": True}),
        ([x, step], {"mask": x > 0}),
        ([x, step], {"extra": torch.Generator()}),
    ]
    with served(fast, 0):
        for args, kwargs in others * 5:
            assert_agree(fast(*args, **kwargs), model(*args, **kwargs))
    settle(fast, model, step=step, x=x, flip=False, calls=1)
    assert len(builds) == 1
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fast(rows(4, 63), step)


def test_one_tensor_given_twice_is_two_inputs():
    model, x = Denoiser(), rows()
    fast = compiled(model)
    settle(fast, model, x, x)
    settle(fast, model, x, -x, calls=0)


def with_a_partial():
    model = mlp()
    model.forward = functools.partial(lambda own, x: own[2](own[0](x)), model)
    return model.to(DEVICE)


class InFloat8(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(64, 64).to(torch.float8_e4m3fn), requires_grad=False)

    def forward(self, x):
        return nn.functional.linear(x, self.weight.to(x.dtype))


UNUSUAL = {
    "forward is a partial": with_a_partial,
    "torch.export": lambda: torch.export.export(mlp().to(DEVICE), (rows(),)).module(),
    "torch.fx": lambda: torch.fx.symbolic_trace(mlp().to(DEVICE)),
    "TorchScript": lambda: torch.jit.script(mlp().to(DEVICE)),
    "torch.compile": lambda: torch.compile(mlp().to(DEVICE), backend="eager"),
    "fp8 weights": lambda: InFloat8().to(DEVICE),
}


@both_ways
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", UNUSUAL)
def test_an_unusual_module(name, with_examples):
    model, x = UNUSUAL[name](), rows()
    fast = trtsafe.compile(model, [x] if with_examples else None, optimization_level=0, progress=False)
    with torch.no_grad():
        settle(fast, model, x)
        for module in (model, fast):
            weight = next(module.parameters())
            weight.data = (weight.float() * 2).to(weight.dtype)
        settle(fast, model, x)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("nested", [True, False])
def test_torchs_encoder_which_takes_another_path_in_a_trace(nested):
    layer = nn.TransformerEncoderLayer(64, 4, 64, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 1, enable_nested_tensor=nested), rows(2, 6, 64)
    fast, padding = compiled(model), torch.zeros(2, 6, dtype=torch.bool, device=DEVICE)
    for _ in range(5):
        fast(x, src_key_padding_mask=padding)
    padding[0, 4:] = True
    with served(fast, 0 if nested else 1):
        assert_agree(fast(x, src_key_padding_mask=padding), model(x, src_key_padding_mask=padding))
