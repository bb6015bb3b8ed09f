"""Models that mix rows through a frozen size. On equal rows, their engines would agree with them."""

import trtsafe
from trtsafe.builder.check import values
from trtsafe.builder.check.values import Role
from trtsafe.torch2trt import torch2trt

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from models import Function
from torch import nn
from twins import DEVICE, assert_agree, compiled, rows

QUICK = {"optimization_level": 0}
BATCH = {"*": ((1,), (1,), (4,))}


def causal(x, layer):
    query, key, value = layer(F.layer_norm(x, (16,)))[:, None].chunk(3, -1)
    return x + F.scaled_dot_product_attention(query, key, value, is_causal=bool(x.shape[1] > 1))[:, 0]


def each_row(summarize):
    return lambda x, layer: x * torch.stack([layer(summarize(x[row])) for row in range(len(x))])[:, :, None, None]


def each_text(ids, table):
    return table(ids) * torch.stack([table(ids[row]).mean(0) for row in range(len(ids))])[:, None]


def each_label(x, labels, table):
    return x * torch.stack([table(labels[row]) for row in range(len(labels))])


def each_length(x, mask):
    return x / torch.stack([mask[row].sum() for row in range(len(mask))])[:, None]


def ones(*shape, dtype=None):
    return torch.ones(shape, dtype=dtype, device=DEVICE)


def gated(summarize=lambda image: image.amax((1, 2))):
    return Function(each_row(summarize), nn.Linear(4, 4))


MIXING = {
    "tokens": lambda: (Function(causal, nn.Linear(16, 48)), [rows(1, 1, 16)], {"*": ((1, 1), (1, 1), (1, 12))}),
    "images": lambda: (gated(), [rows(1, 4, 8, 8)], BATCH),
    "an image of ones": lambda: (gated(), [ones(1, 4, 8, 8)], BATCH),
    "the means of large images": lambda: (gated(lambda x: x.mean((1, 2))), [ones(1, 4, 256, 256)], BATCH),
    "signs": lambda: (gated(lambda x: x[:, 0, 0].sign()), [rows(1, 4, 8, 8)], BATCH),
    "a text of ones": lambda: (Function(each_text, nn.Embedding(99, 4)), [ones(1, 3, dtype=torch.long)], BATCH),
    "labels": lambda: (Function(each_label, nn.Embedding(9, 4)), [rows(1, 4), 7 * ones(1, dtype=torch.long)], BATCH),
    "padding": lambda: (Function(each_length), [rows(1, 8), ones(1, 8, dtype=torch.bool)], BATCH),
}


def case(name):
    torch.manual_seed(0)
    model, examples, shapes = MIXING[name]()
    return model.eval().to(DEVICE), examples, shapes


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", MIXING)
def test_build_refuses_them_with_the_line(name, precision):
    model, examples, shapes = case(name)
    with pytest.raises(trtsafe.BuildError, match=r"(?s)frozen a size, at\n.*test_equal_rows.py"):
        trtsafe.build(model, examples, shapes=shapes, precision=precision, **QUICK)


@pytest.mark.parametrize("name", MIXING)
def test_verify_refuses_an_unchecked_engine(name):
    model, examples, shapes = case(name)
    engine = trtsafe.build(model, examples, shapes=shapes, precision="fp16", check=False, **QUICK)
    with pytest.raises(trtsafe.BuildError, match="is wrong at the shapes"):
        trtsafe.verify(engine, model, [examples])


@pytest.mark.parametrize("options", [{}, {"fp16_mode": True}, {"int8_mode": True}], ids=str)
def test_torch2trt_refuses_one_image_of_ones_with_max_batch_size(options):
    model, examples, _ = case("an image of ones")
    with pytest.raises(trtsafe.BuildError, match="frozen a size"):
        torch2trt(model, examples, max_batch_size=4, int8_calib_dataset=rows(8, 4, 8, 8), **options, **QUICK)


def test_without_a_fallback_only_the_part_that_is_right_gets_an_engine():
    model, examples, shapes = case("an image of ones")
    fast, x = compiled(model, examples, shapes=shapes, fallback=False), rows(3, 4, 8, 8)
    assert list(trtsafe.engines(fast)) == ["layers.0"]
    assert_agree(fast(x), model(x))


def test_a_constant_example_is_no_evidence():
    model, other = (Function(function) for function in (lambda x: x * x, lambda x: x * x * x))
    engine = trtsafe.build(other, [ones(2, 8)], precision="fp16", **QUICK)
    assert list(engine.check.errors) == ["on random values"]
    with pytest.raises(trtsafe.BuildError, match="is wrong on random values"):
        trtsafe.verify(engine, model, [ones(2, 8)])


def test_an_engine_that_passed_only_a_constant_example_is_not_checked():
    def picky(x):
        assert x.min() >= 1, "too small"
        return -x

    with pytest.warns(RuntimeWarning, match="not checked. Checking needs examples whose values vary"):
        engine = trtsafe.build(Function(picky), [ones(2, 8)], **QUICK)
    assert not engine.check
    with pytest.raises(trtsafe.BuildError, match="cannot be compared"):
        trtsafe.verify(engine, Function(picky), [ones(2, 8)])


def test_a_model_that_takes_only_the_examples_values_is_checked_on_those_and_says_so():
    def picky(x):
        assert (x.sum(-1) - 1).abs().max() < 1e-3, "no probabilities"
        return -x

    with pytest.warns(RuntimeWarning, match=r"accepts only the example's own values at the shapes \[\(4, 8\)\]"):
        engine = trtsafe.build(Function(picky), [rows(1, 8).softmax(-1)], shapes=BATCH, **QUICK)
    assert "at the shapes [(4, 8)]" in engine.check.errors


def test_a_traced_size_where_torch_needs_a_bool_is_named_with_its_fix():
    def attend(x, mask):
        return F.scaled_dot_product_attention(x, x, x, is_causal=mask is not None and x.shape[2] > 1)

    ranges = [((1, 1, 1, 16), (1, 1, 1, 16), (1, 1, 12, 16)), None]
    with pytest.raises(trtsafe.BuildError, match=r"(?s)must be bool.*is_causal=mask is not None and.*wrap it in bool"):
        trtsafe.build(Function(attend), [rows(1, 1, 1, 16), rows(12, 12)], shapes=ranges)


@given(st.sampled_from(["float16", "float32", "int64", "uint8"]), st.integers(1, 3), st.integers(4, 9), st.integers(0))
def test_grown_values_begin_with_the_example_stay_in_its_range_and_have_no_equal_rows(dtype, count, more, seed):
    rng = np.random.default_rng(seed)
    example = rng.uniform(3, 200, (count, 32)).astype(dtype)
    grown = values.grown(example, (more, 40), Role(False, False, None), rng)
    assert (grown.dtype, grown.shape, len(np.unique(grown, axis=0))) == (example.dtype, (more, 40), more)
    assert example.min() <= grown.min() <= grown.max() <= example.max()
    np.testing.assert_array_equal(grown[:count, :32], example)
