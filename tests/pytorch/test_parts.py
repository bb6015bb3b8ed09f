"""If the whole model gets no engine, its submodules do."""

from types import SimpleNamespace

import trtsafe

import pytest
import torch
from models import Function
from support import insist_on_fp16
from torch import nn
from twins import Scaled, assert_agree, compiled, in_range, mlp, reloaded, rows, served, settle

pytestmark = pytest.mark.usefixtures("no_speed_test")
both_ways = pytest.mark.parametrize("with_examples", [True, False], ids=["examples", "learning"])


class Filtering(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.heads = mlp(), nn.ModuleList([nn.Linear(64, 64), nn.Linear(64, 64)])

    def forward(self, x):
        features = self.backbone(x)
        scores = self.heads[0](features) @ self.heads[0].weight + self.heads[1](features)
        return scores[: int(scores.abs().max().clamp(max=0) + 9)]


def test_the_largest_parts_get_the_ranges_of_the_model(caplog):
    model = Filtering()
    fast = compiled(model, [rows()], shapes={"*": ((1,), (2,), (8,))})
    assert list(trtsafe.engines(fast)) == ["backbone", "heads.0", "heads.1"]
    (output,) = caplog.messages
    assert "TensorRT runs backbone, heads.0, heads.1, and PyTorch runs the rest" in output
    assert "int(scores.abs()" in output
    settle(fast, model, rows(), calls=0)
    settle(fast, model, rows(7, 64), calls=1)
    settle(reloaded(fast), model, rows(7, 64), calls=2)
    assert len(caplog.messages) == 1


def test_parts_by_hand(builds):
    fast = compiled(Filtering(), [rows()], parts=["backbone"], precision="fp16", keep_fp32=["backbone.2", "heads.0"])
    assert (list(trtsafe.engines(fast)), len(builds)) == (["backbone"], 1)
    model = nn.Sequential(mlp(), mlp())
    fast = compiled(model, parts="1")
    settle(fast, model, rows())
    assert list(trtsafe.engines(fast)) == ["1"]


def test_parts_in_int8_are_calibrated_on_what_reaches_them():
    model, batches = Function(lambda x, net: net(in_range(x) * 50), mlp()), [rows(32, 64) for _ in range(4)]
    settle(compiled(model, batches[:1], precision="int8", calibration=batches), model, batches[1], tolerance=0.1)


def test_an_error_of_precision_is_not_hidden_in_parts():
    with pytest.raises(trtsafe.BuildError, match=r"(?s)The fp16 engine for Sequential is wrong.*raise tolerance="):
        compiled(mlp(), [rows()], precision="fp16", tolerance=1e-9)


def test_a_mistyped_node_is_not_hidden_in_parts():
    with pytest.raises(trtsafe.BuildError, match="no submodule, node or operator '/0/Gem'"):
        compiled(mlp(), [rows()], precision="fp16", keep_fp32="/0/Gem")


def chaotic(finish):
    def forward(x, *blocks):
        x = in_range(x)
        for block in blocks:
            x = block(x) + 0.01 * x
        return finish(x)

    torch.manual_seed(0)
    model = Function(forward, *(nn.Sequential(nn.Linear(64, 64, bias=False), nn.Tanh()) for _ in range(12)))
    for block in model.layers:
        nn.init.normal_(block[0].weight, std=0.9)
    return model


@both_ways
@pytest.mark.parametrize("finish", [lambda x: x, lambda x: x.tolist()], ids=["a tensor", "a list"])
def test_errors_that_add_up_over_the_parts_are_seen(with_examples, finish):
    model, x = chaotic(finish), rows(256, 64)
    fast = compiled(model, [x] if with_examples else None, precision="fp16", hook=insist_on_fp16)
    for _ in range(12):
        assert_agree(torch.as_tensor(fast(x)), torch.as_tensor(model(x)), 0.03)
    assert [engine.check.worst < 0.003 for engine in trtsafe.engines(fast).values()] == [True] * 12
    assert "the accuracy check" in str(trtsafe.report(fast))


def test_an_error_that_the_code_after_the_parts_magnifies_is_seen():
    model, x = Function(lambda x, net: (net(in_range(x)) * 3000).sin(), mlp()), rows(256, 64)
    fast = compiled(model, [x], precision="fp16", hook=insist_on_fp16)
    assert_agree(fast(x), model(x), 0.03)
    assert "the accuracy check" in str(trtsafe.report(fast))


def sets_an_attribute(x, part):
    part.scale = 0.25
    y = part(in_range(x))
    part.scale = 1.0
    return y


def switches_an_attribute(x, part):
    part.scale = 2.0
    first = part(in_range(x))
    part.scale = 3.0
    return first + part(-x)


def hands_over_a_tensor(x, part, style):
    part.scale = style(x)
    return part(in_range(x))


class Confident(Scaled):
    def forward(self, x):
        y = self.net(x)
        self.confidence = y.softmax(-1).max()
        return y


def reads_one_back(x, part, second):
    y = part(x)
    return y if part.confidence > 0.9 else second(y)


PARENTS = {
    "sets an attribute": lambda: Function(sets_an_attribute, Scaled()),
    "switches an attribute": lambda: Function(switches_an_attribute, Scaled()),
    "hands over a tensor": lambda: Function(hands_over_a_tensor, Scaled(), mlp()),
    "reads one back": lambda: Function(reads_one_back, Confident(), mlp()),
}


@both_ways
@pytest.mark.parametrize("name", PARENTS)
def test_a_parent_that_talks_to_its_part_through_attributes(name, with_examples):
    model = PARENTS[name]()
    fast = compiled(model, [rows()] if with_examples else None)
    for x in (rows() * (20 if step % 3 else 1) for step in range(40)):
        assert_agree(fast(x), model(x))
    assert trtsafe.report(fast).engine_calls


def test_statistics_between_the_parts_are_updated_once():
    model = nn.Sequential(mlp(), nn.BatchNorm1d(64), mlp())
    fast = compiled(model)
    for x in (rows() for _ in range(16)):
        assert_agree((fast.train()(x), fast[1].running_mean), (model.train()(x), model[1].running_mean))
    assert "result is checked" in str(trtsafe.report(fast))


def test_a_hook_on_a_named_part_runs_once():
    model, x = nn.Sequential(mlp(), mlp()), rows()
    model[0].register_forward_hook(lambda module, given, result: result + 1)
    settle(compiled(model, [x], parts=["0"]), model, x, calls=0)


class Proposing(nn.Module):
    """As in Faster R-CNN, a head gets the rows that pass a threshold."""

    def __init__(self, in_an_object):
        super().__init__()
        self.backbone, self.in_an_object = nn.Linear(64, 64), in_an_object
        self.head = Function(lambda given, inner: inner(given.rows if in_an_object else given), nn.Linear(64, 64))

    def forward(self, x):
        chosen = self.backbone(x)[x[:, 0] > 0]
        pooled = x.new_zeros(len(chosen), 64)
        pooled[:] = chosen
        return self.head(SimpleNamespace(rows=pooled) if self.in_an_object else pooled)


@pytest.mark.parametrize("fallback", [True, False])
@pytest.mark.parametrize("in_an_object", [False, True])
def test_a_part_whose_shapes_depend_on_the_data_stays_in_torch(caplog, in_an_object, fallback):
    model = Proposing(in_an_object)
    fast = compiled(model, [rows().abs()], fallback=fallback)
    assert (list(trtsafe.engines(fast)), "head: Its inputs have data-dependent shapes" in caplog.text) == (
        ["backbone"],
        True,
    )
    other = rows().abs()
    other[1] *= -1
    settle(fast, model, other, calls=0)


def test_a_part_that_changes_its_argument_stays_in_torch():
    def forward(x, first, second):
        x = x * 2
        return (first(x) + second(x)).cpu().numpy()

    model, x = Function(forward, nn.Sequential(nn.ReLU(inplace=True), nn.Linear(64, 64)), nn.Linear(64, 64)), rows()
    fast = compiled(model, [x.abs()])
    assert list(trtsafe.engines(fast)) == ["layers.0.1", "layers.1"]
    with served(fast):
        assert_agree(torch.tensor(fast(x)), torch.tensor(model(x)))
    with pytest.raises(trtsafe.BuildError, match=r"'layers.0' cannot be built. It changes an argument in place"):
        compiled(model, [x], parts="layers.0")


def test_another_method_runs_on_the_parts_that_it_calls():
    class Autoencoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = mlp(), mlp()

        def decode(self, z):
            return self.decoder(z / 2)

    model, z = Autoencoder(), rows()
    fast = compiled(model)
    for _ in range(3):
        fast.decode(z)
    with served(fast):
        assert_agree(fast.decode(z), model.decode(z))
    assert list(trtsafe.engines(fast)) == ["decoder"]


_runs = []


class Counted(nn.Linear):
    def forward(self, x):
        _runs.append(None)
        return x + super().forward(x) / 10


def test_the_work_is_linear_in_the_number_of_parts():
    def runs_for_each(count):
        model = Function(
            lambda x, *blocks: nn.Sequential(*blocks)(in_range(x)), *(Counted(64, 64) for _ in range(count))
        )
        _runs.clear()
        assert len(trtsafe.engines(compiled(model, [rows()]))) == count
        return len(_runs) / count

    assert runs_for_each(24) == runs_for_each(4) < 25


@pytest.mark.parametrize("fallback", [True, False])
def test_around_a_part_that_is_compiled_already(fallback):
    model, x = nn.Sequential(mlp(), mlp()), rows()
    model[0] = compiled(model[0], [x], fallback=fallback)
    fast = compiled(model, [x])
    assert list(trtsafe.engines(fast)) == ([""] if fallback else ["0", "1"])
    settle(fast, model, x, calls=0)
