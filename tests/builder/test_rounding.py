"""Layers that stay in fp32 read exact values, also where TensorRT 8 would choose fp16 for their tensors."""

import trtsafe
from trtsafe.builder.onnx import separation
from trtsafe.builder.onnx.evaluate import Evaluator
from trtsafe.builder.onnx.exact_values import ExactValues
from trtsafe.builder.plan import planner, rounding
from trtsafe.runtime import tensorrt

import models
import numpy as np
import pytest
import torch
from support import record_builds, relative_error
from torch import nn

DEVICE = "cuda" if trtsafe.has_gpu() else "cpu"
# On a GPU, it has the size of a real block.
BATCH, LENGTH, HEADS = (8, 256, 8) if trtsafe.has_gpu() else (2, 16, 1)
WIDTH = 64 * HEADS


class Transformer(nn.Module):
    """One block, within a function that takes a series in fp32."""

    def __init__(self, around):
        super().__init__()
        torch.manual_seed(0)
        self.around, self.table, self.norm = around, nn.Embedding(64, WIDTH), nn.LayerNorm(WIDTH)
        self.first, self.query, self.key, self.value, self.merge = (nn.Linear(WIDTH, WIDTH) for _ in range(5))
        self.feed = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(), nn.Linear(4 * WIDTH, WIDTH))

    def project(self, values):
        return self.first(values.to(self.first.weight.dtype))

    def block(self, hidden):
        layers = (self.query, self.key, self.value)
        query, key, value = (layer(hidden).reshape(-1, LENGTH, HEADS, 64).transpose(1, 2) for layer in layers)
        attended = (query @ key.transpose(2, 3) / 8).softmax(-1) @ value
        hidden = self.norm(hidden + self.merge(attended.transpose(1, 2).reshape(-1, LENGTH, WIDTH)))
        return hidden + self.feed(hidden)

    def encode(self, values):
        return self.block(self.project(values))

    def forward(self, series):
        return self.around(self, series)


def change(series):
    return series - series[:, :1]


def thresholded(net, series):
    return net.block(net.project(change(series)).masked_fill(series > series[:, :1], 0))


def masked(net, series):
    return net.encode(change(series.masked_fill(series > series[:, :1] + 1, 0).maximum(series[:, :1])))


def scaled(net, series):
    hidden = net.project(change(series))
    return net.encode(hidden * (series[0, 1, 0] - series[0, 0, 0]).to(hidden.dtype))


def restored(net, series):
    start = series[:, :1] * 2
    return net.encode(series * 2 - start) + start


def counted(net, series):
    hidden = net.encode(change(series))
    return series + hidden[:, :1], hidden


def residual(net, series):
    series = series + net.project(change(series))
    hidden = net.encode(change(series))
    return series + hidden, hidden


def largest(net, series):
    without_ties = series[..., :8] + torch.arange(8, device=series.device) / 1024
    return net.block(net.table(without_ties.argmax(-1)))


# In these, the transformer itself needs no fp32.
SEPARATED = {
    "an offset": lambda net, series: net.encode(change(series)),
    "an offset in float64": lambda net, series: net.encode(change(series.double())),
    "a threshold": thresholded,
    "a mask": masked,
    "a sine": lambda net, series: net.encode(change(series + series.sin())),
    "a scalar": scaled,
    "an offset that is added back": restored,
    "a state beside a second output": counted,
    "a sum beyond fp16": lambda net, series: (net.encode(change(series)).abs() * 100).float().sum((1, 2)),
}
OTHERS = {
    "an index": lambda net, series: net.block(net.table((series[..., 0] * 8).long() % 64)),
    "an argmax": largest,
    "a residual": residual,
}
CASES = {**SEPARATED, **OTHERS}
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)


def first_and_later(name, dtype):
    """Returns a model, its example, and a series that is too large for fp16 to tell its steps."""
    model = Transformer(CASES[name]).eval().to(DEVICE, dtype).requires_grad_(False)
    series = torch.randn(BATCH, LENGTH, WIDTH, device=DEVICE).mul(64).round().div(64)
    return model, series, series + 3000


@pytest.fixture
def on_tensorrt_8():
    if not tensorrt.is_before(9):
        pytest.skip("this is about TensorRT 8")


def build(model, examples, level=1, **options):
    return trtsafe.build(model, examples, precision="fp16", optimization_level=level, check=False, **options)


def preferring_fp16(lowered):
    """Makes a hook that gives each foreign node fp16 tensors if it can, so that no timing decides.

    `lowered` gets the names of those nodes in the last build.
    """
    trt = tensorrt.bindings()

    class Selector(trt.IAlgorithmSelector):
        def select_algorithms(self, context, choices):
            every, tensors = list(range(len(choices))), range(context.num_inputs + context.num_outputs)
            if not context.name.startswith("{ForeignNode"):
                return every
            lowered.append(context.name)
            dtypes = [[choice.get_algorithm_io_info(index).dtype for index in tensors] for choice in choices]
            return [max(every, key=lambda index: dtypes[index].count(trt.float16))]

        def report_algorithms(self, contexts, choices):
            pass

    def hook(network, config):
        lowered.clear()
        config.algorithm_selector = Selector()

    return hook


def error_later(name, dtype, **options):
    """Returns the largest error of any output, without the offset that the first may carry on."""
    model, first, later = first_and_later(name, dtype)
    offset = {"an offset that is added back": 6000, "a state beside a second output": 3000, "a residual": 3000}
    results = [run(later) for run in (build(model, [first], **options), model)]
    got, wanted = ([result] if torch.is_tensor(result) else list(result) for result in results)
    got[0], wanted[0] = got[0] - offset.get(name, 0), wanted[0] - offset.get(name, 0)
    return max(map(relative_error, got, wanted))


@pytest.mark.gpu
@each_dtype
@pytest.mark.parametrize("name", CASES)
def test_later_values(on_tensorrt_8, name, dtype):
    lowered = []
    assert error_later(name, dtype, hook=preferring_fp16(lowered)) < 0.005
    assert lowered or name not in SEPARATED


@pytest.mark.gpu
def test_the_formats_alone_prevent_the_rounding(on_tensorrt_8, monkeypatch):
    monkeypatch.setattr(separation, "around_transformer", lambda *_: set())
    assert error_later("an offset", torch.float32, hook=preferring_fp16([])) < 0.005
    monkeypatch.setattr(rounding.Precautions, "inspect", lambda *_: {})
    assert error_later("an offset", torch.float32, hook=preferring_fp16([])) > 0.1


@pytest.mark.gpu
def test_several_profiles_at_the_lowest_optimization_level(on_tensorrt_8):
    shapes = [{"series": [(size, LENGTH, WIDTH) for size in sizes]} for sizes in ((1, 1, 1), (2, BATCH, BATCH))]
    assert error_later("an index", torch.float32, level=0, shapes=shapes) < 0.005


@pytest.mark.gpu
def test_a_name_with_quotes(on_tensorrt_8):
    options = {"input_names": ['the "raw" series\\x'], "hook": preferring_fp16([])}
    assert error_later("a residual", torch.float32, **options) < 0.005


@pytest.mark.gpu
def test_a_plan_that_still_rounds_is_refused(on_tensorrt_8, monkeypatch):
    monkeypatch.setattr(rounding, "_select_fp32", lambda *_: None)
    with pytest.raises(trtsafe.BuildError, match="rounds a value of Transformer to fp16"):
        error_later("a residual", torch.float32, hook=preferring_fp16([]))


class Branches(nn.Module):
    """Convolutions, which share a tensor with arithmetic that stays in fp32."""

    def __init__(self, name):
        super().__init__()
        torch.manual_seed(0)
        self.name, self.branches = name, nn.ModuleList(nn.Conv2d(64, 64, 3, padding=1) for _ in range(4))

    def forward(self, x):
        shared = x * 2 if self.name == "a result" else x
        if self.name == "a concatenation":
            return change(torch.cat([x, *(branch(change(x)) for branch in self.branches)], 1))[:, :64]
        return change(shared), torch.cat([branch(shared) for branch in self.branches], 1)


each_shared_tensor = pytest.mark.parametrize("name", ["an input", "a result", "a concatenation"])


@pytest.mark.gpu
@each_shared_tensor
@pytest.mark.parametrize("shapes", [None, {"x": [(size, 64, 64, 64) for size in (1, 8, 8)]}], ids=["fixed", "dynamic"])
def test_a_tensor_that_layers_in_fp16_share(on_tensorrt_8, name, shapes):
    model, x = Branches(name).to(DEVICE).requires_grad_(False), torch.randn(8, 64, 64, 64, device=DEVICE)
    engine = build(model, [x], shapes=shapes)
    assert relative_error(engine(x + 3000)[0], model(x + 3000)[0]) < 0.005


@pytest.fixture
def graph_of(monkeypatch):
    """Builds a model, and returns the graph that the planner got, with its nodes in fp32."""
    built = record_builds(monkeypatch, planner, lambda source, request: (source, request.kept))

    def graph(model, examples):
        build(model, examples, level=0, cache=False)
        return built[-1]

    return graph


def rounds_if_one_foreign_node(source, kept):
    """Whether an exact value enters or leaves the part that holds the attention, and ends at each `LeakyRelu`."""
    nodes = list(source.model.graph.node)
    outside = {name for node in nodes if node.op_type == "LeakyRelu" for name in (*node.input, *node.output)}
    inside = {node.output[0] for node in nodes if node.op_type == "Softmax"}
    for node in nodes:
        if node.op_type != "LeakyRelu" and not inside.isdisjoint(node.input):
            inside.update(node.output)
    stored = outside | {spec.name for spec in source.inputs + source.outputs}
    return ExactValues(source, kept).enter_or_leave(inside & stored, stored)


@each_dtype
@pytest.mark.parametrize("name", SEPARATED)
def test_the_separated_graph_gives_the_same_results_and_its_transformer_needs_no_fp32(graph_of, name, dtype):
    model, first, later = first_and_later(name, dtype)
    source, kept = graph_of(model, [first])
    precautions = rounding.Precautions(ExactValues(source, kept), ())
    separated, more = precautions.source, precautions.kept
    results = (Evaluator(each)([later.cpu().numpy()]) for each in (separated, source))
    assert all(map(np.array_equal, *results))
    assert rounds_if_one_foreign_node(source, kept)
    assert not rounds_if_one_foreign_node(separated, more)


def pooled(ids, mask, encoder):
    weights = mask[..., None].float()
    return nn.functional.normalize((encoder(ids, mask) * weights).sum(1) / weights.sum(1).clamp(min=1e-9))


def test_a_sentence_embedding_needs_neither(graph_of):
    ids = torch.randint(99, (2, 8))
    source, kept = graph_of(models.Function(pooled, models.Encoder()), [ids, torch.ones_like(ids)])
    exact = ExactValues(source, kept)
    assert exact.names
    assert not separation.around_transformer(exact)
    assert not rounds_if_one_foreign_node(source, kept)


def test_a_rotary_embedding_in_fp32_needs_neither(graph_of):
    def rotated(net, series):
        return net.block((net.project(series).float() * series.cos()).half())

    model, first, _ = first_and_later("an offset", torch.float16)
    model.around = rotated
    source, kept = graph_of(model, [first])
    cosine = next(node.output[0] for node in source.model.graph.node if node.op_type == "Cos")
    exact = ExactValues(source, kept)
    assert "series" in exact.names
    assert cosine not in exact.names
    assert not separation.around_transformer(exact)


def test_a_residual_in_fp32_is_not_cut_up(graph_of):
    model, first, _ = first_and_later("a residual", torch.float32)
    source, kept = graph_of(model, [first])
    assert not separation.around_transformer(ExactValues(source, kept))
    assert rounds_if_one_foreign_node(source, kept)


@each_shared_tensor
def test_a_protected_value_is_no_longer_shared(graph_of, name):
    x = torch.randn(1, 64, 4, 4)
    source, kept = graph_of(Branches(name), [x])
    exact = ExactValues(source, kept)
    shared = exact.edges_with_fp16()
    assert shared
    precautions = rounding.Precautions(exact, shared)
    assert shared.keys().isdisjoint(ExactValues(precautions.source, precautions.kept).edges_with_fp16())
    assert all(map(np.array_equal, *(Evaluator(each)([x.numpy()]) for each in (precautions.source, source))))
