"""What an engine cannot honour is refused by name, and what it can is not."""

import dataclasses
import warnings
from collections import OrderedDict
from contextlib import nullcontext, suppress

import trtsafe
from trtsafe.runtime import tensorrt

import pytest
import torch
import torch.nn.functional as F
from models import Function
from support import onnx_model
from torch import nn

X = torch.rand(4, 2, generator=torch.Generator().manual_seed(0))
pytestmark = pytest.mark.filterwarnings("error:trtsafe")


def build(*arguments, **options):
    return trtsafe.build(*arguments, optimization_level=0, **options)


def named_like_an_assert(x):
    asserted_peak = x.max().item()
    return x / asserted_peak


def through_a_view(x):
    scratch = torch.zeros(4, 2)
    scratch[0].copy_(x[0])
    return x * scratch.sum().item()


def a_branch_that_begins_with_an_assert(x):
    if x.mean() > 5:
        assert x.dim() == 2
        x = x * 0
    return x + 1


def two_flags(x):
    is_negative = bool(x.min() < 0)
    is_large = bool(x.max() > 10)
    return x / 255 if is_negative and is_large else x


def caught(x):
    try:
        assert x.max() < 10
    except AssertionError:
        return x / 255
    return x


def caught_further_out(x):
    def require_small():
        assert x.max().item() < 11

    with suppress(AssertionError):
        require_small()
        return x
    return x / 255


FROZEN = {
    "is_negative": two_flags,
    "< 10": caught,
    "< 11": caught_further_out,
    "any": lambda x: x * 0 if (x > 5).any() else x + 1,
    "numel": lambda x: x * 0 if x[x > 5].numel() else x + 1,
    "len": lambda x: x * 0 if len(torch.nonzero(x > 5)) else x + 1,
    "shape": lambda x: x * 0 if (x[x[:, 0] > 5] * 2).shape[0] else x + 1,
    "equal": lambda x: x + 1 if torch.equal(x, x.clamp(max=5)) else x * 0,
    "allclose": lambda x: x + 1 if torch.allclose(x, x.clamp(max=5)) else x * 0,
    "torch.tensor": lambda x: x / torch.tensor([x.max(), x.max()]),
    "data": lambda x: x / x.data.max().item(),
    "numpy": lambda x: x / float(x.detach().numpy().max()),
    "tolist": lambda x: x / max(x[0].tolist()),
    "for row": lambda x: sum(row for row in x[x[:, 0] > 0]),
    "asserted_peak": named_like_an_assert,
    "x.mean": a_branch_that_begins_with_an_assert,
    "scratch.sum": through_a_view,
}


@pytest.mark.parametrize("line", FROZEN)
def test_values_that_reach_python(line):
    with pytest.raises(trtsafe.BuildError, match=rf"to a Python value.*\n.*test_refusals.py:\d+: .*{line}"):
        build(Function(FROZEN[line]), [X])


def guarded(x):
    assert x.max().item() < 5, "too large"
    if not torch.isfinite(x).all():
        raise ValueError("not finite")
    if (x < 0).any():
        warnings.warn("negative", stacklevel=1)
    return x + 1


HARMLESS = {
    "guards": Function(guarded),
    "a fixed size": Function(lambda x: x * 2 if x.shape[1] == 2 and len(x) == 4 else x),
    "a weight": Function(lambda x, layer: layer(x) if layer.weight.abs().sum() > 0 else x, nn.Linear(2, 2)),
    "ones_like": Function(lambda x: x * torch.ones_like(x).sum().item()),
    ".data": Function(lambda x: x / x.data.max()),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_what_is_the_same_for_every_input_builds(name):
    assert build(HARMLESS[name], [X]).check.worst < 1e-5


def test_a_fixed_axis_of_a_masked_tensor_is_no_value():
    model = Function(lambda x: x[x[:, 0] > 0.1].sum(0) * (2 if x[x[:, 0] > 0].shape[1] == 2 else 1))
    with pytest.raises(trtsafe.BuildError, match="indexing by a mask") if tensorrt.is_rtx() else nullcontext():
        assert build(model, [X]).check


class Stream(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.register_buffer("memory", torch.zeros(4, 2))
        self.how, self.step = how, 0

    def forward(self, x):
        y = 0.5 * self.memory + x + self.step
        if self.how == "step":
            self.step += 1
        elif self.how == "assigned":
            self.memory = y
        else:
            self.memory.copy_(y)
        return y


@pytest.mark.parametrize("example", [X, X * 0], ids=["values", "zeros"])
@pytest.mark.parametrize(("how", "name"), [("assigned", "memory"), ("in place", "memory"), ("step", "step")])
def test_state_between_calls(how, name, example):
    with pytest.raises(trtsafe.BuildError, match=f"keeps state in '{name}'"):
        build(Stream(how), [example])


def same_padding(x):
    extra = 1 if x.shape[-1] % 2 == 0 else 2
    return F.avg_pool1d(F.pad(x, (extra // 2, 1)), 3, 2).mean(-1)


def masked_logits(x):
    return (x.sum(0) / len(x)).masked_fill(torch.arange(8) < 2, -1e9)


@pytest.mark.parametrize(
    "example", [torch.rand(2, 8), torch.zeros(2, 8), torch.zeros(2, 8) / 0], ids=["values", "zeros", "NaN"]
)
def test_a_frozen_length_beside_masked_logits(example):
    with pytest.raises(trtsafe.BuildError, match=r"(?s)at the shapes.*frozen a size, at\n.*len\(x\)"):
        build(Function(masked_logits), [example], shapes=[((1, 8), (2, 8), (8, 8))])


def test_padding_that_is_frozen_at_an_even_size():
    with pytest.raises(trtsafe.BuildError, match=r"(?s)\(1, 2, 33\).*frozen a size, at\n.*% 2"):
        build(Function(same_padding), [torch.rand(1, 2, 64)], shapes=[((1, 2, 32), (1, 2, 64), (1, 2, 128))])


def test_anchors_that_were_cached_for_one_size():
    class Head(nn.Module):
        anchors = None

        def forward(self, x):
            if self.anchors is None or self.anchors.shape[0] != x.shape[1]:
                self.anchors = torch.arange(x.shape[1]).float()
            return x + self.anchors

    head, x, shapes = Head(), torch.rand(1, 64), [((1, 32), (1, 64), (4, 64))]
    assert build(head, [x], shapes=shapes).outputs[0].shape[1] == -1
    head(x)
    with pytest.raises(trtsafe.BuildError, match=r"(?s)frozen a size.*self.anchors.shape"):
        build(head, [x], shapes=shapes)


def test_a_range_beyond_a_table_of_positions():
    model = Function(lambda x, table: x + table(torch.arange(x.size(1), device=x.device)), nn.Embedding(64, 2))
    with pytest.raises(trtsafe.BuildError, match=r"(?s)fails at the shapes \[\(1, 128, 2\)\].*Narrow shapes="):
        build(model, [torch.rand(1, 8, 2)], shapes=[((1, 1, 2), (1, 8, 2), (1, 128, 2))])


def test_sizes_that_the_model_itself_rejects_are_no_fault():
    model = Function(lambda x: x + F.interpolate(F.avg_pool2d(x, 2), scale_factor=2.0))
    assert build(model, [torch.rand(1, 1, 8, 8)], shapes=[((1, 1, 4, 4), (1, 1, 8, 8), (1, 1, 16, 16))]).check


@dataclasses.dataclass(frozen=True)
class Pair:
    low: torch.Tensor
    high: torch.Tensor


class Cache:
    __slots__ = ("keys",)

    def __init__(self, keys):
        self.keys = keys


class Step(nn.Module):
    def forward(self, x, cache, returned=True):
        cache.keys = torch.cat([cache.keys, x])
        return OrderedDict(y=cache.keys.sum(0), rest=(Pair(x - 1, x + 1), cache if returned else None))


def test_tensors_within_objects_are_inputs_and_outputs():
    cache = Cache(X + 1)
    engine = build(Step(), [X, cache])
    assert [spec.name for spec in engine.inputs] == ["x", "cache_keys"]
    assert [spec.name for spec in engine.outputs] == ["y", "rest_0_low", "rest_0_high", "rest_1_keys"]
    assert cache.keys.shape == X.shape
    with pytest.raises(trtsafe.BuildError, match="stores new tensors in its argument 'cache'"):
        build(Step(), [X, cache, False])
    with pytest.raises(trtsafe.BuildError, match="'input_1' is a set with tensors in it"):
        build(Function(lambda x, others: x + sum(others)), [X, {X + 1}])


class Three(nn.Module):
    def forward(self, ids, mask=None, types=None):
        return (ids + 100 * types) * mask


def test_inputs_follow_forward_whatever_the_dicts_order():
    engine = build(Three(), {"ids": X, "types": X, "mask": X})
    assert [spec.name for spec in engine.inputs] == ["ids", "mask", "types"]


def test_one_range_for_three_inputs():
    sizes = ((1, 1), (4, 2), (8, 16))
    with pytest.raises(trtsafe.BuildError, match=r"looks like one range.*shapes=\{'\*'"):
        build(Three(), [X, X, X], shapes=sizes)
    assert build(Three(), [X, X, X], shapes={"*": sizes}).profiles == (dict.fromkeys(["ids", "mask", "types"], sizes),)


def test_a_star_gives_the_leading_axes_and_samples_give_ranges():
    model, image = Function(lambda x, scale: x * scale[:, None, None]), torch.rand(2, 3, 5)
    (profile,) = build(model, [image, torch.rand(2)], shapes={"*": ((1,), (2,), (4,))}).profiles
    assert profile == {"input_0": ((1, 3, 5), (2, 3, 5), (4, 3, 5)), "input_1": ((1,), (2,), (4,))}
    engine = build(model, samples=((torch.rand(n, 3, size), torch.rand(n)) for n, size in ((2, 9), (3, 4), (6, 5))))
    assert engine.profiles[0]["input_0"] == ((1, 3, 4), (3, 3, 5), (6, 3, 9))
    assert {"on batch 1", "on batch 2"} <= set(engine.check.errors)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            'g (float[4] x, int64[2,1] i, float[2] u) => (float[4] y) { y = ScatterND<reduction="add">(x, i, u) }',
            "cannot honour its reduction",
        ),
        (
            "g (float[1,3,2] x, float[1,2,2] w) => (float[1,3,1,2] y) { y = RNN<hidden_size=2, layout=1>(x, w, w) }",
            "cannot honour layout=1",
        ),
    ],
)
def test_attributes_that_tensorrt_ignores(text, message):
    with pytest.raises(trtsafe.BuildError, match=message):
        build(onnx_model(text), check=False)


def test_padding_to_the_longest_sequence():
    def pooled(x, lengths, lstm, to_the_end=False):
        packed = lstm(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True))[0]
        return nn.utils.rnn.pad_packed_sequence(packed, True, total_length=x.size(1) if to_the_end else None)[0].mean(1)

    lstm, examples = nn.LSTM(8, 8, batch_first=True), [torch.randn(3, 6, 8), torch.tensor([6, 4, 2])]
    with pytest.raises(trtsafe.BuildError, match=r"(?s)wrong with shorter lengths.*total_length="):
        build(Function(pooled, lstm), examples)
    assert "with shorter lengths" in build(Function(lambda *given: pooled(*given, True), lstm), examples).check.errors


def test_messages_name_the_cause():
    with pytest.raises(trtsafe.BuildError, match=r"'x' of the ONNX model holds strings"):
        build(onnx_model("g (string[2] x) => (string[2] y) { y = Identity(x) }"))

    def final_state(x, lengths, lstm):
        return lstm(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True))[1][0]

    with pytest.raises(trtsafe.BuildError, match=r"a packed sequence .* For the final state"):
        build(Function(final_state, nn.LSTM(4, 4, batch_first=True)), [torch.rand(3, 5, 4), torch.tensor([5, 3, 2])])
    if not tensorrt.is_before(10):
        with pytest.raises(trtsafe.BuildError, match="int8 is calibrated from an fp32 model"):
            build(nn.Linear(2, 2).half(), [X.half()], precision="int8", calibration=[X.half()])


def test_the_callers_autocast_stays_out_of_the_engine():
    with torch.autocast("cpu"):
        engine = build(nn.Linear(2, 2), [X])
    assert (engine.outputs[0].dtype, engine.check.worst < 1e-5) == ("float32", True)


def test_every_failure_is_a_build_error():
    with pytest.raises(trtsafe.BuildError, match="device= takes a GPU's number"):
        build(nn.ReLU(), [X], device="cpu")
    with pytest.raises(trtsafe.BuildError, match="no values for 'weight' yet"):
        build(nn.LazyLinear(2), [X])
    text = "g (float[1,1,4,4] x, float[1,4] r, int64[1] i) => (float[1,1,1,1] y) { y = RoiAlign(x, r, i) }"
    for model, examples in ((onnx_model(text), None), (Function(lambda x, unused: -x), [X, X.bfloat16()])):
        try:
            assert len(build(model, examples).inputs) > 1
        except trtsafe.BuildError as error:
            assert tensorrt.title() in str(error)


def test_an_operator_that_tensorrt_lacks_is_named_as_such():
    with pytest.raises(trtsafe.BuildError, match="operator Det is not supported"):
        build(Function(torch.det), [X[:2]])
