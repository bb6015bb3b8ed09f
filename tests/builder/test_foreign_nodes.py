"""Layers that stay in fp32 read exact values, also where TensorRT 8 would fuse them with a transformer."""

import trtsafe
from trtsafe.builder.onnx import foreign_nodes, graphs
from trtsafe.builder.onnx.evaluate import Evaluator
from trtsafe.builder.plan import planner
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
    """One block, after a function that embeds a series in fp32."""

    def __init__(self, embed):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.table, self.norm = embed, nn.Embedding(64, WIDTH), nn.LayerNorm(WIDTH)
        self.first, self.query, self.key, self.value, self.merge = (nn.Linear(WIDTH, WIDTH) for _ in range(5))
        self.feed = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.ReLU(), nn.Linear(4 * WIDTH, WIDTH))

    def project(self, values):
        return self.first(values.to(self.first.weight.dtype))

    def forward(self, series):
        hidden, layers = self.embed(self, series), (self.query, self.key, self.value)
        query, key, value = (layer(hidden).reshape(BATCH, LENGTH, HEADS, 64).transpose(1, 2) for layer in layers)
        attended = (query @ key.transpose(2, 3) / 8).softmax(-1) @ value
        hidden = self.norm(hidden + self.merge(attended.transpose(1, 2).reshape(BATCH, LENGTH, WIDTH)))
        return hidden + self.feed(hidden)


def change(series):
    return series - series[:, :1]


EMBEDDINGS = {
    "an offset": lambda net, series: net.project(change(series)),
    "a threshold": lambda net, series: net.project(change(series)).masked_fill(change(series) > 0, 0),
    "an index": lambda net, series: net.table((change(series)[..., 0].abs() * 2).long()),
    "a sine": lambda net, series: net.project(change(series + series.sin())),
}
each_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
each_embedding = pytest.mark.parametrize("name", EMBEDDINGS)


def first_and_later(name, dtype):
    """Returns a model, its example, and a series that is too large for fp16 to tell its steps."""
    model = Transformer(EMBEDDINGS[name]).eval().to(DEVICE, dtype).requires_grad_(False)
    series = torch.randn(BATCH, LENGTH, WIDTH, device=DEVICE).mul(64).round().div(64)
    return model, series, series + 3000


def build(model, examples, **options):
    return trtsafe.build(model, examples, precision="fp16", optimization_level=1, check=False, cache=False, **options)


def error_later(name, dtype):
    """Builds with fp16 inputs for each foreign node for which TensorRT offers them, so that no timing decides."""
    trt = tensorrt.bindings()
    if not tensorrt.is_before(9):
        pytest.skip("this is about TensorRT 8")

    class Selector(trt.IAlgorithmSelector):
        def select_algorithms(self, context, choices):
            def takes_fp16(choice):
                return trt.float16 in (choice.get_algorithm_io_info(index).dtype for index in range(context.num_inputs))

            every = list(range(len(choices)))
            is_foreign = context.name.startswith("{ForeignNode")
            return [index for index in every if is_foreign and takes_fp16(choices[index])] or every

        def report_algorithms(self, contexts, choices):
            pass

    selector, (model, first, later) = Selector(), first_and_later(name, dtype)
    engine = build(model, [first], hook=lambda _, config: setattr(config, "algorithm_selector", selector))
    return relative_error(engine(later), model(later))


@pytest.mark.gpu
@each_dtype
@each_embedding
def test_later_values(name, dtype):
    assert error_later(name, dtype) < 0.005


@pytest.mark.gpu
def test_without_the_separation_the_input_is_rounded(monkeypatch):
    monkeypatch.setattr(foreign_nodes, "separate", lambda source, _: source)
    assert error_later("an offset", torch.float32) > 0.1


@pytest.fixture
def graph_of(monkeypatch):
    """Builds a model, and returns the graph that the planner got, with its nodes in fp32."""
    built = record_builds(monkeypatch, planner, lambda source, request: (source, request.kept))

    def graph(model, examples):
        build(model, examples)
        return built[-1]

    return graph


@each_dtype
@each_embedding
def test_the_separated_graph_gives_the_same_results_and_no_layer_is_reached_around_it(graph_of, name, dtype):
    model, first, later = first_and_later(name, dtype)
    source, kept = graph_of(model, [first])
    separated, arrays = foreign_nodes.separate(source, kept), [later.cpu().numpy()]
    assert np.array_equal(Evaluator(separated)(arrays)[0], Evaluator(source)(arrays)[0])
    for each, is_reached in ((source, True), (separated, False)):
        reached = graphs.derived(each.model.graph, [each.inputs[0].name], lambda node: node.op_type == "LeakyRelu")
        assert (each.outputs[0].name in reached) == is_reached


def test_a_graph_whose_layers_in_fp32_cannot_be_rounded_stays_as_it_is(graph_of):
    ids, x, layer = torch.randint(99, (2, 8)), torch.randn(4, 32), nn.Linear(32, 32)
    for model, examples in (
        (models.Encoder(), [ids, torch.ones_like(ids)]),
        (models.Function(lambda x, layer: nn.functional.normalize(layer(x)), layer), [x]),
        (models.Function(lambda x, layer: (doubled := x * 2) + layer(doubled), layer), [x]),
    ):
        source, kept = graph_of(model, examples)
        assert kept
        assert foreign_nodes.separate(source, kept) is source
