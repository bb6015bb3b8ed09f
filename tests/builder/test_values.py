"""An engine is right for the values that its examples lack, or its operator is refused."""

import random
from contextlib import nullcontext
from functools import partial

import trtsafe
from trtsafe.builder.onnx import angles, integers
from trtsafe.builder.onnx.evaluate import Evaluator
from trtsafe.builder.onnx.source import Source
from trtsafe.runtime import inputs, tensorrt

import numpy as np
import operators
import pytest
import torch
import torch.nn.functional as F
from models import Function
from support import onnx_model
from torch import nn

torch.manual_seed(0)
ROWS, APART, REPEATED = torch.randn(6, 4), torch.arange(6), torch.tensor([0, 0, 2, 2, 2, 5])


@pytest.fixture
def later(compiles):
    """Builds on the examples, and returns the engine's first result for other values."""

    def run(model, examples, others, **options):
        engine = trtsafe.build(model, examples, optimization_level=0, **options)
        arrays = [np.asarray(each) for each in others]
        if not trtsafe.has_gpu():
            return Evaluator(compiles[-1])(arrays)[0]
        return engine(*(torch.tensor(array).cuda() for array in arrays)).cpu().numpy()

    return run


SUMS = {
    "index_add": lambda rows, index: torch.zeros_like(rows).index_add(0, index, rows),
    "index_add_": lambda rows, index: torch.zeros_like(rows).index_add_(0, index, rows),
    "accumulate": lambda rows, index: torch.zeros_like(rows).index_put((index,), rows, accumulate=True),
    "scatter_add": lambda rows, index: torch.zeros_like(rows).scatter_add(0, index[:, None].expand_as(rows), rows),
}


@pytest.mark.parametrize("name", SUMS)
def test_sums_by_index_are_right_or_refused(later, name):
    if name == "accumulate" or tensorrt.is_rtx() or tensorrt.is_before(10):
        with pytest.raises(trtsafe.BuildError, match=rf"{name.rstrip('_')}.*one-hot matrix"):
            later(Function(SUMS[name]), [ROWS, APART], [])
    else:
        got = later(Function(SUMS[name]), [ROWS, APART], [ROWS, REPEATED])
        np.testing.assert_allclose(got, SUMS[name](ROWS, REPEATED), rtol=1e-5)


def assigned(rows, index):
    rows = rows.clone()
    rows[torch.arange(6), index] = 9.0
    return rows


LOOKUPS = {
    "two axes": lambda rows, index: rows[torch.arange(6), index],
    "behind an ellipsis": lambda rows, index: rows[None, None][..., index, index],
    "beside a list": lambda rows, index: rows[[0, -1, 2, 3, -2, 5], index],
    "one axis": lambda rows, index: rows[:, index],
    "an assignment": assigned,
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_negative_indices(later, name):
    positive, negative = torch.tensor([3, 2, 0, 1, 2, 3]), torch.tensor([-1, 2, -4, 1, 2, 3])
    got = later(Function(LOOKUPS[name]), [ROWS, positive], [ROWS, negative])
    np.testing.assert_array_equal(got, LOOKUPS[name](ROWS, negative))


class Pooling(nn.Module):
    def forward(self, rows, index):
        return rows[torch.arange(6), index]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_warning_of_the_exporters_that_nothing_has_mended_is_a_refusal():
    with pytest.raises(trtsafe.BuildError, match=r"exporter says: .*negative values"):
        trtsafe.build(torch.jit.script(Pooling()), [ROWS, APART % 4])


def attention(query, mask):
    allowed = (torch.ones(6, 6, device=query.device).tril() > 0) & (mask[:, None, None] > 0)
    return F.scaled_dot_product_attention(query, query, query, attn_mask=allowed)


def additive_attention(query, mask):
    bias = torch.zeros_like(query[..., 0, :6]).masked_fill(mask[:, None] == 0, -torch.inf)[..., None, :]
    return F.scaled_dot_product_attention(query, query, query, attn_mask=bias + torch.full((6, 6), -torch.inf).triu(1))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("function", [attention, additive_attention])
def test_attention_with_left_padding(later, function, precision):
    query, full = torch.randn(2, 2, 6, 8), torch.ones(2, 6, dtype=torch.int64)
    padded = torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6])
    got = later(Function(function), [query, full], [query, padded], precision=precision)
    np.testing.assert_allclose(got, function(query, padded), atol=2e-2 if precision == "fp16" else 1e-4)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_token_beyond_its_table_gives_nan(later, precision):
    model = Function(lambda ids, table, layer: layer(table(ids)), nn.Embedding(6, 4), nn.Linear(4, 4))
    got = later(model, [APART], [[0, 6, -1, 5, 99999, -100]], precision=precision)
    assert np.isnan(got).all(1).tolist() == np.isnan(got).any(1).tolist() == [False, True, True, False, True, True]
    graph = onnx_model("g (int64[3] i) => (float[3,4] y) { y = Gather(t, i) }", t=ROWS.numpy())
    assert np.isnan(later(graph, [APART[:3].numpy()], [[-1, 6, -7]], precision=precision)[:, 0]).tolist() == [
        False,
        True,
        True,
    ]


def test_on_the_host_such_a_token_is_an_error():
    model = Function(lambda ids, table: table(ids.view(2, 3)), nn.Embedding(6, 4))
    engine = trtsafe.load(trtsafe.build(model, [APART], optimization_level=0).plan)
    call = engine if trtsafe.has_gpu() else partial(inputs.as_array, engine.inputs[0])
    for _ in range(3):
        assert np.isfinite(call(APART.numpy().astype(engine.inputs[0].stored))).all()
    for ids in (APART.numpy().astype(engine.inputs[0].stored) + 1, APART + 1):
        with pytest.raises(trtsafe.InputError, match="holds 6, and the embedding table that it indexes has 6 rows"):
            call(ids)
    for change in (lambda ids: ids.clamp(max=5), lambda ids: torch.where(ids < 9, 0, ids), lambda ids: ids[:3]):
        model = Function(lambda ids, table, change=change: table(change(ids)), nn.Embedding(6, 4))
        assert trtsafe.build(model, [APART], optimization_level=0).inputs[0].rows is None


def test_a_product_that_passes_32_bits(later):
    model, large = Function(lambda ids: ids * 92821 % 196613), torch.tensor([5, 77, 23136, 30000, 50256, 99999])
    if tensorrt.is_before(10):
        with pytest.raises(trtsafe.BuildError, match="computes int64 in 32 bits"):
            later(model, [APART], [large])
    else:
        np.testing.assert_array_equal(later(model, [APART], [large]), model(large))


@pytest.mark.parametrize(
    ("body", "overflows"),
    [
        ("y = Mul(ids, large)", True),
        ("y = Mul(ids, ids)", True),
        ("a = Mul(ids, small) y = Mul(a, small)", True),
        ("y = Mul(ids, small)", False),
        ("a = Div(ids, ids) b = Cast<to=7>(a) y = Mul(b, ids)", False),
        ("y = Mul(ids, mask)", False),
        ("a = Div(ids, large) y = Mul(a, large)", False),
        ("a = Mul(ids, large) b = Add(a, ids) y = Gather(ids, b)", False),
    ],
)
def test_which_products_tensorrt_8_is_refused(body, overflows):
    model = onnx_model(
        f"g (int64[4] ids, int64[4] mask) => (int64[4] y) {{ {body} }}", large=np.array(92821), small=np.array(256)
    )
    with pytest.raises(trtsafe.BuildError, match="could overflow") if overflows else nullcontext():
        assert integers.refuse_overflow(Source.of(model)) is None


@pytest.mark.parametrize(
    "function", [lambda x: x // 0.1, lambda x: x % 0.1, lambda x: x.fmod(-0.1), lambda x: 1 // (x / 10)]
)
def test_a_division_that_rounds_up_to_a_whole_number(later, function):
    others = torch.tensor([1.0, -1.0, 0.5, 7.0, 0.3, 1e6])
    got = later(Function(function), [ROWS[:, 0].abs() + 0.1], [others])
    np.testing.assert_allclose(got, function(others), atol=1e-6)


DRAWS = {
    "exponential_": lambda x: x + 1e-6 * torch.empty_like(x).exponential_(),
    "geometric_": lambda x: x + x.clone().geometric_(0.999),
    "randint_like": lambda x: x + torch.randint_like(x, 1, 2),
    "a branch": lambda x: x if torch.rand(()) < 0.999 else -x,
}


@pytest.mark.parametrize("name", DRAWS)
def test_random_draws_are_refused_however_little_they_show(name):
    with pytest.raises(trtsafe.BuildError, match="draws random numbers"):
        trtsafe.build(Function(DRAWS[name]), [ROWS])


def test_a_draw_that_nothing_uses_builds():
    assert trtsafe.build(Function(lambda x: (torch.rand(()), -x)[1]), [ROWS]).check


INDEXING = ["*index*", "*scatter*", "gather", "take*", "__getitem__", "*embedding", "*attention", "*sort", "topk"]
INTEGERS = [
    "add",
    "sub",
    "mul",
    "div.*",
    "floor_divide",
    "remainder",
    "fmod",
    "pow",
    "sum",
    "cumsum",
    "prod",
    "*_shift",
]
ONCE_WRONG = [
    "atan2",
    "signbit",
    "logaddexp",
    "*cosine_similarity",
    "*logsigmoid",
    "*multilabel_soft*",
    "unravel_index",
]


@pytest.mark.parametrize(
    ("patterns", "dtype", "least_right"),
    [(INDEXING, None, 12), (INTEGERS, torch.int64, 7), (INTEGERS, None, 10), (ONCE_WRONG, None, 6), (None, None, 15)],
    ids=["indexing", "integers", "floats", "spelled anew", "a seeded share"],
)
def test_torchs_own_samples(patterns, dtype, least_right):
    pytest.importorskip("expecttest")
    names = [name for name in operators.operators() if operators.matches(name, patterns or ["*"])]
    names = names if patterns else random.Random(0).sample(names, 30)
    verdicts = {name: operators.verdict(name, dtype) for name in names}
    print(verdicts)
    assert {name: reason for name, (state, reason) in verdicts.items() if state == "wrong"} == {}
    assert sum(state == "right" for state, _ in verdicts.values()) >= least_right


@pytest.mark.gpu_if_any
def test_sinc_near_zero(later):
    x = torch.cat([torch.zeros(1), torch.logspace(-8, 0, 31)])
    np.testing.assert_allclose(later(Function(lambda x: x.sinc()), [torch.randn(32)], [x]), x.sinc(), atol=1e-4)


@pytest.mark.gpu_if_any
@pytest.mark.parametrize("types", operators.TYPES)
def test_pointwise_operators_follow_torchs_type_promotion(types):
    pytest.importorskip("expecttest")
    names = ["clamp", "clamp_min", "addcmul", "log10", "round.decimals_3", "sinc", "floor_divide", "where", "tanh"]
    verdicts = {name: operators.verdict(name, types=types) for name in names}
    assert {name: reason for name, (state, reason) in verdicts.items() if state == "wrong"} == {}
    assert verdicts["clamp"][0] == verdicts["clamp_min"][0] == "right"


@pytest.mark.gpu_if_any
@pytest.mark.parametrize(
    ("name", "types", "state"),
    [
        *((name, "integers", "right") for name in ("sin", "cos", "tan", "char")),
        ("tan", None, "right"),
        ("char", "half", "right"),
        ("float_power", "integers and floats", "refused"),
    ],
)
def test_operators_whose_kernels_are_wrong_on_large_values(name, types, state):
    pytest.importorskip("expecttest")
    verdict = operators.verdict(name, types=types)
    assert verdict[0] == state, verdict


def test_whole_turns_are_taken_off_large_angles_only():
    source = Source.of(onnx_model("g (float[N] x) => (float[N] y) { y = Sin(x) }"))
    angles.reduce(source)
    source.model.graph.node[-1].op_type = "Identity"
    rng, reduced = np.random.default_rng(0), Evaluator(source)
    small, large = (rng.uniform(-most, most, 10_000).astype(np.float32) for most in (21.9, 2**24))
    assert np.array_equal(reduced([small])[0], small)
    (rest,) = reduced([large])
    assert abs(rest).max() < 24
    assert abs(np.sin(rest.astype(float)) - np.sin(large.astype(float))).max() < 2e-6
