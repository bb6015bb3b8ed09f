"""Arithmetic is rearranged for TensorRT, and its result stays."""

import trtsafe
from trtsafe.builder.onnx import fusions, half
from trtsafe.builder.onnx.evaluate import Evaluator
from trtsafe.builder.onnx.skeleton import skeleton
from trtsafe.builder.onnx.source import Source
from trtsafe.builder.tuning import attention

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from models import Function
from support import onnx_model, relative_error
from torch import nn

pytestmark = pytest.mark.filterwarnings("error:trtsafe")
DEVICE = "cuda" if trtsafe.has_gpu() else "cpu"
TENSORRT_8 = type("Tensorrt8", (), {"is_before": lambda _: True})


def build(model, *examples, **options):
    return trtsafe.build(model.to(DEVICE), [x.to(DEVICE) for x in examples], optimization_level=0, **options)


def count(source, *operators):
    return sum(node.op_type in operators for node in source.nodes())


def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(4, 8, 3, 2, 1), nn.Linear(4, 16), nn.Flatten(), nn.Linear(512, 8))


def test_loras_go_into_their_layers_so_that_the_graph_is_the_models_own(compiles):
    peft, x, model = pytest.importorskip("peft"), torch.randn(2, 4, 8, 8), layers()
    build(model, x, check=False)
    for name, targets in (("one", ["0", "1", "3"]), ("two", ["1"])):
        config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=targets, init_lora_weights=False)
        model = peft.inject_adapter_in_model(config, model, name)
        model[1].set_adapter(sorted({"one", name}))
        build(model, x, check=False)
        assert skeleton(compiles[-1]) == skeleton(compiles[0])
        assert relative_error(Evaluator(compiles[-1])([x.numpy()])[0], model.cpu()(x)) < 1e-5
        assert relative_error(layers()(x), model(x)) > 0.05


NO_ADAPTERS = {
    "an activation between": lambda x, layer, down, up: layer(x) + up(down(x).relu()),
    "another input": lambda x, layer, down, up: layer(x) + up(down(x.flip(0))),
    "a layer that is used twice": lambda x, layer, down, up: layer(layer(x) + up(down(x))),
    "a result that is used twice": lambda x, layer, down, up: ((y := layer(x)) + up(down(x))) * y,
    "a scale for each output": lambda x, layer, down, up: layer(x) + up(down(x)) * layer.bias,
    "a rounded input": lambda x, layer, down, up: layer(x) + up(down(x.int().float())),
    "a narrower addition": lambda x, layer, down, up: layer(x) + F.linear(down(x), up.weight[:1]),
}


@pytest.mark.parametrize("name", NO_ADAPTERS)
def test_what_only_looks_like_an_adapter_stays(compiles, name):
    model = Function(NO_ADAPTERS[name], nn.Linear(8, 8), nn.Linear(8, 2, False), nn.Linear(2, 8, False))
    assert build(model, torch.randn(3, 5, 8) * 3).check.worst < 1e-4
    assert count(compiles[-1], "MatMul") >= 3


@pytest.mark.parametrize("is_ours", [True, False])
def test_external_data_is_written_to_only_if_it_is_ours(tmp_path, is_ours):
    text = "g (float[2,64] x) => (float[2,64] y) { p = MatMul(x, w) d = MatMul(x, a) u = MatMul(d, b) y = Add(p, u) }"
    shapes, rng = {"w": (64, 64), "a": (64, 8), "b": (8, 64)}, np.random.default_rng(0)
    weights = {name: rng.random(shape, np.float32) for name, shape in shapes.items()}
    onnx.save(onnx_model(text, **weights), str(tmp_path / "m.onnx"), save_as_external_data=True, location="data")
    source, before, x = Source.read(tmp_path / "m.onnx"), (tmp_path / "data").read_bytes(), np.ones((2, 64), "f")
    fusions.rearrange(source, str(tmp_path if is_ours else tmp_path / "other"))
    assert (count(source, "MatMul"), (tmp_path / "data").read_bytes() == before) == (
        (1, False) if is_ours else (3, True)
    )
    assert relative_error(Evaluator(source)([x])[0], x @ (weights["w"] + weights["a"] @ weights["b"])) < 1e-6


def attend(x, mask, packed, out):
    q, k, v = packed(x).reshape(x.size(0), x.size(1), 3, 2, 32).permute(2, 0, 3, 1, 4).unbind(0)
    y = (
        (q @ k.transpose(-1, -2) * 0.2).softmax(-1) @ v
        if mask is None
        else F.scaled_dot_product_attention(q, k, v, mask)
    )
    return out(y.transpose(1, 2).reshape(x.shape))


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_queries_from_a_packed_projection_at_batch_1(compiles, monkeypatch, precision):
    monkeypatch.setattr(fusions, "tensorrt", TENSORRT_8)
    monkeypatch.setattr(attention, "_MOST_TOKENS", 0)  # as with more tokens, which tuning leaves packed
    model = Function(lambda x, *layers: attend(x, None, *layers), nn.Linear(64, 192), nn.Linear(64, 64))
    check = build(model, torch.randn(1, 101, 64) * 3, precision=precision).check
    makers = {node.output[0]: node for node in compiles[-1].nodes()}
    softmax = next(node for node in makers.values() if node.op_type == "Softmax")
    assert (check.kept_fp32, makers[softmax.input[0]].op_type) == ((), "MatMul")


PACKINGS = {
    "permuted": lambda x: x.reshape(-1, 101, 3, 2, 32).permute(2, 0, 3, 1, 4).unbind(0),
    "transposed": lambda x: [part.transpose(1, 2) for part in x.reshape(-1, 101, 3, 2, 32).unbind(2)],
    "by head": lambda x: x.reshape(-1, 101, 2, 3, 32).permute(3, 0, 2, 1, 4),
}


@pytest.mark.parametrize("batch, precision", [(1, None), (2, "fp16")])
@pytest.mark.parametrize("packing", PACKINGS)
def test_queries_from_a_packed_projection_are_scaled_first(compiles, monkeypatch, packing, batch, precision):
    def masked(x, mask, packed, out):
        parts = PACKINGS[packing](packed(x))
        return out(F.scaled_dot_product_attention(parts[0], parts[1], parts[2], mask).transpose(1, 2).flatten(2))

    monkeypatch.setattr(fusions, "tensorrt", TENSORRT_8)
    model, mask = Function(masked, nn.Linear(64, 192), nn.Linear(64, 64)), torch.rand(batch, 1, 1, 101) < 0.8
    check = build(model, torch.randn(batch, 101, 64) * 3, mask, precision=precision).check
    makers = {node.output[0]: node for node in compiles[0].nodes()}
    softmax = next(node for node in makers.values() if node.op_type == "Softmax")
    product = makers[makers[softmax.input[0]].input[0]]
    assert (len(compiles), check.kept_fp32, product.op_type) == (1, (), "MatMul")


@pytest.mark.parametrize("batch, precision", [(1, None), (1, "fp16"), (2, "fp16")])
def test_torchs_own_packed_attention_with_padding(compiles, batch, precision):
    layer = nn.MultiheadAttention(64, 2, batch_first=True).eval()
    model = Function(lambda x, padding, layer: layer(x, x, x, padding, need_weights=False)[0], layer)
    check = build(model, torch.randn(batch, 101, 64) * 3, torch.rand(batch, 101) < 0.2, precision=precision).check
    assert (len(compiles), check.kept_fp32) == (1, ())


@pytest.mark.parametrize("is_kept", [False, True])
def test_for_refitting_a_masks_constant_fits_fp16_unless_it_is_read_in_fp32(is_kept):
    lowest, x = np.array([-3e38, -np.inf, -1, 1e9], np.float32), np.ones(4, np.float32)
    text = "g (float[4] x) => (float[4] y) { shared = Identity(lowest) y = Mul(x, shared) }"
    source = Source(onnx_model(text, lowest=lowest), "g")
    finite = half.with_finite_masks(source, source.select(["Mul"] if is_kept else []))
    assert Evaluator(finite)([x])[0].tolist() == [lowest[0] if is_kept else -65504, *lowest[1:]]
    assert (Evaluator(source)([x])[0].tolist(), skeleton(finite)) == (lowest.tolist(), skeleton(source))


def test_a_layer_that_runs_twice_has_one_weight_and_equal_layers_each_their_own(compiles):
    layers = nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)
    model = Function(lambda x, first, second: second(first(first(x).relu()).relu()), *layers)
    for _ in range(2):
        assert build(model, torch.randn(2, 3, 8)).check
        layers[1].load_state_dict(layers[0].state_dict())
    assert [len(source.model.graph.initializer) for source in compiles] == [2, 2]
    assert skeleton(compiles[0]) == skeleton(compiles[1])
