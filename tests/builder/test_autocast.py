"""fp16 means no more than autocast does: an engine holds at values that no example had."""

import trtsafe
from trtsafe.builder.onnx import autocast
from trtsafe.builder.onnx.evaluate import Evaluator
from trtsafe.builder.plan import planner
from trtsafe.runtime.results import unpack

import models
import pytest
import torch
from models import Function
from support import record_builds, relative_error
from torch import nn

pytestmark = pytest.mark.gpu_if_any
DEVICE = "cuda" if trtsafe.has_gpu() else "cpu"
FREQUENCIES = 10000 ** -(torch.arange(16) / 16)


def rotated(x, positions, layer):
    angles = (FREQUENCIES.to(x.device)[None, :, None] @ positions[:, None, :].float()).transpose(1, 2)
    return layer(x) * torch.cat([angles.cos(), angles.sin()], -1).to(x.dtype)


def root_mean_square(x, layer):
    hidden = layer(x)
    return hidden * (hidden.pow(2).mean(-1, keepdim=True) + 1e-3).rsqrt()


def counted(x, count, layer):
    return layer(x), count + 1


def accumulated(x, total, layer):
    return total + layer(x).abs()


def normed_residual(x, layer):
    return nn.functional.layer_norm(x + layer(x - x[..., :1]), [32])


def first_and_later(name):
    """Returns a function, its examples, later inputs, and what to take from its last result before comparing."""
    x, steps, zeros = torch.randn(1, 8, 32), torch.arange(8)[None], torch.zeros(1, 8, 32)
    return {
        "rotary positions": (rotated, [x, steps], [x, steps + 8001], 0),
        "a counter": (counted, [x, torch.rand(1)], [x, torch.full((1,), 4096.0)], 4096),
        "a running total": (accumulated, [x, zeros + x], [x, zeros + 4096], 4096),
        "an offset": (lambda x, layer: layer(x - x[..., :1]), [x], [x + 3000], 0),
        "float64 angles": (lambda x, layer: layer((x * 1.5).cos().float()), [x.double()], [x.double() + 3000], 0),
        "a residual with an offset": (normed_residual, [x], [x + 3000], 0),
        "an RMSNorm": (root_mean_square, [x], [x * 2000], 0),
        "normalize": (lambda x, layer: nn.functional.normalize(layer(x), dim=-1), [x], [x * 2000], 0),
        "a variance": (lambda x, layer: layer(x).var(-1), [x], [x * 2000], 0),
        "an exponential": (lambda x, layer: layer(x).exp().sum(-1).log(), [x], [x * 15], 0),
        "a long sum": (lambda x, layer: layer(x).abs().cumsum(-1), [x], [x * 10000], 0),
    }[name]


def error_later(compiles, model, examples, later, offset=0, level=1, **options):
    model = model.to(DEVICE)
    examples, later = ([tensor.to(DEVICE) for tensor in tensors] for tensors in (examples, later))
    engine = trtsafe.build(model, examples, cache=False, optimization_level=level, **options)
    if trtsafe.has_gpu():
        got = unpack(engine(*later))[-1].cpu()
    else:
        got = torch.tensor(Evaluator(compiles[-1])([tensor.numpy() for tensor in later])[-1])
    with torch.no_grad():
        expected = model(*later)
    expected = expected[-1] if isinstance(expected, tuple) else expected
    return relative_error(got.double() - offset, expected.cpu().double() - offset)


NAMES = [
    "rotary positions",
    "a counter",
    "a running total",
    "an offset",
    "a residual with an offset",
    "an RMSNorm",
    "a variance",
]


@pytest.mark.parametrize("name", [*NAMES, "float64 angles", "an exponential", "a long sum", "normalize"])
def test_later_values(compiles, monkeypatch, name):
    torch.manual_seed(0)
    function, *given = first_and_later(name)
    model = Function(function, nn.Linear(32, 32))
    assert error_later(compiles, model, *given, precision="fp16") < 0.005
    if name in NAMES and not trtsafe.has_gpu():  # with flags, TensorRT may choose fp32 by itself
        monkeypatch.setattr(autocast, "nodes_in_fp32", lambda _: set())
        assert not error_later(compiles, model, *given, precision="fp16", check=False) < 0.1


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_what_a_half_model_keeps_in_fp32_stays_there(compiles, precision):
    function, (x, steps), (_, late), _ = first_and_later("rotary positions")
    model = Function(function, nn.Linear(32, 32).half())
    assert error_later(compiles, model, [x.half(), steps], [x.half(), late], precision=precision) < 0.005


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_qwen3_at_a_late_position(compiles, dtype):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.Qwen3Config(
        vocab_size=99, num_hidden_layers=1, head_dim=16, use_cache=False, initializer_range=0.1, **sizes
    )
    torch.manual_seed(0)
    model = Function(lambda ids, mask, at, net: net(ids, mask, at)[0], transformers.Qwen3Model(config).eval())
    for weight in model.parameters():  # as `from_pretrained` does, which leaves the frequencies in fp32
        weight.data = weight.data.to(dtype)
    ids, steps = torch.randint(3, 90, (1, 16)), torch.arange(16)[None]
    given = [ids, torch.ones_like(ids)]
    assert error_later(compiles, model, [*given, steps], [*given, steps + 8000], level=3, precision="fp16") < 0.005


def test_arithmetic_in_float64_is_not_lowered(monkeypatch):
    built = record_builds(monkeypatch, planner, lambda source, request: (source, request.kept))
    function, examples, *_ = first_and_later("float64 angles")
    options = {"precision": "fp16", "check": False, "cache": False, "optimization_level": 0}
    trtsafe.build(Function(function, nn.Linear(32, 32)), examples, **options)
    source, kept = built[-1]
    assert {node.op_type for node in source.model.graph.node if node.name in kept} >= {"Mul", "Round", "Cos"}


def test_an_encoder_and_a_convolution_are_lowered_but_for_a_raw_input(compiles, monkeypatch):
    found, find = [], autocast.nodes_in_fp32
    monkeypatch.setattr(autocast, "nodes_in_fp32", lambda source: found.append(find(source)) or set())
    ids, options = torch.randint(99, (2, 8)), {"precision": "fp16", "check": False, "optimization_level": 0}
    trtsafe.build(models.Encoder(), [ids, torch.ones_like(ids)], **options)
    trtsafe.build(models.convolutions(), [torch.randn(1, 32, 8, 8)], **options)
    assert found == [{"/trtsafe_model/Cast", "/trtsafe_model/Sub"}, set()]  # `1 - mask`
