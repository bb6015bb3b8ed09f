"""A transformer with fixed shapes is tuned for TensorRT. Its result stays, and a tuning that fails is given up."""

import re

import trtsafe
from trtsafe.builder import candidate
from trtsafe.builder.onnx import graphs
from trtsafe.builder.onnx.evaluate import Evaluator
from trtsafe.builder.onnx.skeleton import skeleton
from trtsafe.builder.onnx.source import Source
from trtsafe.builder.plan import planner
from trtsafe.builder.tuning import rows, steps
from trtsafe.runtime import tensorrt

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models import Function
from support import onnx_model, relative_error
from test_fusions import DEVICE, TENSORRT_8, attend, build, count
from torch import nn

pytestmark = pytest.mark.filterwarnings("error:trtsafe")


def norms(source):
    shapes = graphs.fixed_shapes(source.model)
    return [shapes[node.input[0]] for node in source.nodes() if node.op_type == "LayerNormalization"]


@pytest.mark.parametrize("mask_shape", [(2, 1, 9, 9), (2, 1, 1, 9), (1, 1, 9, 9), (2, 2, 9, 9), (9, 9)])
def test_wholly_masked_rows_are_zeroed_after_the_projection_where_all_heads_agree(compiles, mask_shape):
    model, x = Function(attend, nn.Linear(64, 192), nn.Linear(64, 64)), torch.randn(2, 9, 64)
    mask = torch.rand(mask_shape) < 0.7
    engine = build(model, x, mask)
    mask.view(-1, 9)[0] = False
    got = engine(x, mask) if trtsafe.has_gpu() else Evaluator(compiles[-1])([x.numpy(), mask.numpy()])[0]
    assert relative_error(got, model.cpu()(x, mask)) < 1e-4
    nodes = list(compiles[-1].model.graph.node)
    last = max(place for place, node in enumerate(nodes) if node.op_type == "MatMul")
    assert any(node.op_type == "Mul" for node in nodes[last:]) == (mask_shape[:2] != (2, 2))


def test_a_text_encoder_keeps_one_row_of_its_mask_and_nothing_between_its_attention_and_projection(compiles):
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(vocab_size=99, hidden_size=64, num_hidden_layers=2, num_attention_heads=2)
    ids, mask = torch.randint(1, 99, (2, 16)), (torch.arange(16) < torch.tensor([[9], [16]])).long()
    assert build(transformers.BertModel(config), ids, mask).check
    graph = compiles[-1].model.graph
    readers = {name: node for node in graph.node for name in graphs.reads(node)}
    for node in (node for node in graph.node if node.op_type == "Softmax"):
        chain = [node := readers[node.output[0]] for _ in range(5)]
        assert [step.op_type for step in chain] == ["MatMul", "Transpose", "Reshape", "Reshape", "MatMul"]
    shapes = graphs.fixed_shapes(compiles[-1].model)
    assert [shapes[node.input[0]] for node in graph.node if node.op_type == "ReduceMax"] == [(2, 1, 1, 16)]


def test_a_range_keeps_its_open_rows_as_expanding_them_crashes_tensorrt_8_6(compiles):
    model = Function(attend, nn.Linear(64, 192), nn.Linear(64, 64))
    x, mask = torch.randn(2, 9, 64), torch.rand(2, 1, 9, 9) < 0.7
    assert build(model, x, mask, shapes={"*": ((1,), (2,), (4,))}).check
    assert (count(compiles[-1], "ReduceMax"), count(compiles[-1], "Expand")) == (1, 0)


SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 128}
TEXT = {
    "BertForSequenceClassification": SMALL,
    "GPT2Model": {"n_embd": 64, "n_layer": 2, "n_head": 2, "use_cache": False},
    "LlamaModel": {**SMALL, "num_key_value_heads": 1, "use_cache": False},
    "T5EncoderModel": {"d_model": 64, "d_kv": 32, "d_ff": 128, "num_layers": 2, "num_heads": 2},
}


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("name", TEXT)
def test_text_models_pass_the_check_tuned_and_are_right_with_other_padding(compiles, monkeypatch, name, batch):
    monkeypatch.setattr(rows, "_MANY_ROWS", 32)
    torch.manual_seed(0)
    kind = getattr(pytest.importorskip("transformers"), name)
    inner = kind(kind.config_class(vocab_size=99, **TEXT[name])).eval()
    model = Function(lambda ids, mask, inner: inner(ids, attention_mask=mask)[0], inner)
    ids, lengths = torch.randint(1, 99, (batch, 16)), torch.tensor([[16], [9], [3]])
    engine = build(model, ids, (torch.arange(16) < lengths[:batch]).long())
    mask = (torch.arange(16) >= lengths[-batch:] - 1).long()
    got = engine(ids, mask) if trtsafe.has_gpu() else Evaluator(compiles[-1])([ids.numpy(), mask.numpy()])[0]
    assert (len(compiles), count(compiles[0], "Shape")) == (1, 0)
    assert relative_error(got, model.cpu()(ids, mask)) < 1e-4


def vit():
    torch.manual_seed(0)
    options = {"img_size": (32, 48), "patch_size": 8, "embed_dim": 64, "depth": 2, "num_heads": 2, "num_classes": 8}
    return pytest.importorskip("timm.models").VisionTransformer(**options).eval()


@pytest.mark.parametrize(
    "batch, normed", [(1, [(1, 25, 64)] * 5), (4, [(100, 64)] * 5), (96, [(2400, 64)] * 3 + [(96, 64)] * 2)]
)
def test_a_vit_has_no_convolution_and_ends_on_its_class_token_alone(compiles, batch, normed):
    assert build(vit(), torch.randn(batch, 3, 32, 48)).check.worst < 1e-4
    assert (len(compiles), count(compiles[0], "Conv"), norms(compiles[0])) == (1, 0, normed)


@pytest.fixture
def tensorrt_8(monkeypatch):
    monkeypatch.setattr(steps, "tensorrt", TENSORRT_8)


@pytest.mark.parametrize("batch, precision, splits", [(1, None, 0), (1, "fp16", 0), (4, "fp16", 0), (9, "fp16", 2)])
def test_the_packed_projection_of_a_few_images_is_sliced(compiles, tensorrt_8, batch, precision, splits):
    model = vit()
    for block in model.blocks:  # or attention would be so even that any queries gave the same
        nn.init.normal_(block.attn.qkv.weight, std=0.2)
        nn.init.normal_(block.attn.proj.weight, std=0.2)
    assert build(model, torch.randn(batch, 3, 32, 48), precision=precision).check.kept_fp32 == ()
    assert (len(compiles), count(compiles[0], "Split"), count(compiles[0], "Conv")) == (1, splits, 0)


@pytest.mark.parametrize("precision", [None, "fp16"])
def test_a_gelu_has_no_division_in_the_graph_or_in_the_kernels(compiles, tensorrt_8, precision):
    engine = build(vit(), torch.randn(4, 3, 32, 48), precision=precision)
    assert engine.check.kept_fp32 == ()
    assert (len(compiles), count(compiles[0], "Erf"), count(compiles[0], "Div")) == (1, 2, 0)
    if tensorrt.is_before(9):  # which names each kernel after its operators
        assert set(re.findall(rb"(Div|Mul)(?:Cas)?Erf", engine.plan)) == {b"Mul"}


@pytest.mark.parametrize(
    "gelu, divisions",
    [
        (lambda x: x * (torch.erf(x / 3) + 1) * 0.5, 0),
        (lambda x: x * (torch.erf(x / 3) + 2) * 0.5, 1),
        (lambda x: x * (torch.erf(x / 3) + 1) * 0.25, 1),
        (lambda x: x.sin() * (torch.erf(x / 3) + 1) * 0.5, 1),
        (lambda x: x * (torch.erf(x / x.exp()) + 1) * 0.5, 1),
    ],
)
def test_only_a_gelu_is_rewritten_and_any_keeps_its_result(compiles, tensorrt_8, gelu, divisions):
    model = Function(lambda x, layer: gelu(packed_attention(x, layer)), nn.Linear(16, 48))
    assert build(model, torch.randn(4, 4, 16)).check.worst < 1e-4
    assert (len(compiles), count(compiles[0], "Div")) == (1, divisions)


def packed_attention(x, layer, order=(0, 1, 2), axes=(2, 0, 3, 1, 4), scale=0.2):
    parts = layer(x).reshape(4, 4, 3, 4, 4).permute(axes).unbind(0)
    queries, keys, values = (parts[place] for place in order)
    return ((queries * scale) @ keys.transpose(-1, -2)).softmax(-1) @ values


@pytest.mark.parametrize(
    "options, is_sliced",
    [
        ({}, True),
        ({"order": (2, 0, 1)}, True),
        ({"axes": (2, 0, 1, 3, 4)}, False),
        ({"scale": torch.rand(4, device=DEVICE)}, False),
    ],
)
def test_only_the_usual_packing_is_sliced_and_any_keeps_its_result(compiles, tensorrt_8, options, is_sliced):
    model = Function(lambda x, layer: packed_attention(x, layer, **options), nn.Linear(16, 48))
    assert build(model, torch.randn(4, 4, 16) * 3).check.worst < 1e-4
    assert (len(compiles), count(compiles[0], "Slice")) == (1, 3 * is_sliced)


def test_a_tuned_graph_is_recognised_with_other_weights(compiles):
    model, x = vit(), torch.randn(4, 3, 32, 48)
    for _ in range(2):
        for weight in model.parameters():
            nn.init.normal_(weight, std=0.1)
        build(model, x, check=False)
    assert (len(compiles), skeleton(compiles[0])) == (2, skeleton(compiles[1]))


NOT_PATCHES = {
    "windows that overlap": {"kernel_size": 4, "stride": 2},
    "padding": {"kernel_size": 4, "stride": 4, "padding": 1},
    "single pixels": {"kernel_size": 1},
    "a rest": {"kernel_size": 3, "stride": 3},
    "groups": {"kernel_size": 4, "stride": 4, "groups": 2},
    "dilation": {"kernel_size": 2, "stride": 2, "dilation": 2},
}


@pytest.mark.parametrize("name", NOT_PATCHES)
def test_a_convolution_that_does_not_cut_patches_stays(compiles, name):
    layers = nn.Conv2d(2, 64, **NOT_PATCHES[name]), nn.Linear(64, 192), nn.Linear(64, 64)
    model = Function(lambda x, cut, *rest: attend(cut(x).flatten(2).transpose(1, 2), None, *rest), *layers)
    assert build(model, torch.randn(2, 2, 8, 8)).check
    assert [count(graph, "Conv") for graph in compiles] == [1]


STEPS = {
    "{out} = MatMul({a}, w)",
    "{out} = MatMul(w, {a})",
    "{out} = MatMul({a}, {b})",
    "{out} = LayerNormalization({a}, row)",
    "{out} = LayerNormalization <axis=2> ({a}, row, row)",
    "{out} = LayerNormalization <axis=1> ({a}, w)",
    "{out} = Softmax <axis=1> ({a})",
    "{out} = Add({a}, {b})",
    "{out} = Mul({a}, row)",
    "{out} = Sub(w, {a})",
    "{out} = Add(column, {a})",
    "{out} = Expand(row, full)",
    "{out} = Expand(column, full)",
    "{out}_ = Shape({a}) {out} = Reshape({b}, {out}_)",
    "{out}_ = ReduceMax <axes=[1]> ({a}) {out} = Expand({out}_, full)",
    "{out}_ = ReduceMax <axes=[0], keepdims=0> ({a}) {out} = Expand({out}_, full)",
    "{out}_ = Gather <axis=1> ({a}, last) {out} = Expand({out}_, full)",
    "{out}_ = Less({a}, row) {out}__ = And(yes, {out}_) {out} = Where({out}__, {a}, {b})",
}


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(sorted(STEPS)), st.integers(0, 2), st.integers(0, 4)), min_size=1), st.data())
def test_any_graph_keeps_its_result(program, data):
    """All axes have the same length, so that a step which takes one for another is not stopped by a shape."""
    values, lines, rng = ["x"], [], np.random.default_rng(0)
    for text, *backs in program[:8]:
        a, b = (values[max(len(values) - 1 - back, 0)] for back in backs)
        values.append(f"v{len(values)}")
        lines.append(text.format(out=values[-1], a=a, b=b))
    floats = {
        name: rng.random(shape, np.float32) for name, shape in {"w": (4, 4), "row": 4, "column": (4, 1, 1)}.items()
    }
    exact = {"full": np.array([4, 4, 4]), "last": np.array(-1), "second": np.array(1), "yes": np.ones((4, 1), bool)}
    ends = f"y = Gather <axis=1> ({values[-1]}, second) z = Neg({data.draw(st.sampled_from(values))})"
    text = f"g (float[4,4,4] x) => (float[4,4] y, float[4,4,4] z) {{ {' '.join(lines)} {ends} }}"
    source, x = Source(onnx_model(text, **floats, **exact), "g"), rng.random((4, 4, 4), np.float32)
    kept = data.draw(st.lists(st.sampled_from([node.name for node in source.nodes()]), max_size=1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rows, "_MANY_ROWS", 0)
        tuned = steps.tuned(source, kept)
    for got, expected in zip(Evaluator(tuned)([x]), Evaluator(source)([x])):
        assert got.shape == expected.shape
        np.testing.assert_allclose(got, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("failure", ["wrong", "refused"])
def test_where_the_tuned_graph_fails_the_model_is_built_as_it_is(compiles, monkeypatch, failure):
    def spoilt(source, kept):
        source = steps.tuned(source, kept)
        next(node for node in source.nodes() if node.op_type == "Erf").op_type = "Cos"
        return source

    def refusing(source, *rest, make_plan=planner.make_plan):
        if count(source, "Cos"):
            raise trtsafe.BuildError("Could not find any implementation")
        return make_plan(source, *rest)

    monkeypatch.setattr(candidate, "tuned", spoilt)
    if failure == "refused":
        monkeypatch.setattr(planner, "make_plan", refusing)
    model, x = vit(), torch.randn(4, 3, 32, 48)
    engine = build(model, x)
    assert (engine.check.worst < 1e-4, count(compiles[-1], "Cos"), count(compiles[-1], "Conv")) == (True, 0, 1)
    built = len(compiles)
    assert (build(model, x).plan, len(compiles)) == (engine.plan, built)


@pytest.mark.parametrize(
    "options", [{"hook": lambda network, config: None}, {"keep_fp32": "head", "precision": "fp16"}]
)
def test_options_that_name_layers_get_the_graph_as_it_is(compiles, options):
    assert build(vit(), torch.randn(4, 3, 32, 48), **options).check
    assert count(compiles[0], "Conv") == 1
