"""Ordinary models that TensorRT would refuse or misread as they are exported."""

import trtsafe
from trtsafe.runtime import tensorrt

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from models import Function
from support import onnx_model
from torch import nn

pytestmark = pytest.mark.filterwarnings("error:trtsafe")
torch.manual_seed(0)
FRAME = torch.randint(0, 256, (1, 32, 32, 3), dtype=torch.uint8)
MODELS = {
    "a camera's frame": (
        Function(lambda x, conv: conv(x.permute(0, 3, 1, 2).float() / 255), nn.Conv2d(3, 4, 3)),
        FRAME,
    ),
    "bytes that wrap": (Function(lambda x: x.flip(-1)[:, ::2] + 200), FRAME),
    "a byte mask": (Function(lambda x: x * (x > 0).byte().unsqueeze(0)[0]), torch.randn(2, 8)),
    "a byte image": (Function(lambda x: (x.sigmoid() * 255).byte().permute(0, 2, 3, 1)), torch.randn(1, 3, 8, 8)),
    "a size among the results": (Function(lambda x: (x.shape[0], x + 1)), torch.randn(2, 8)),
    "TorchScript within": (nn.Sequential(torch.jit.script(nn.Linear(8, 8)), nn.ReLU()), torch.randn(2, 8)),
    "uneven pooling": (nn.AdaptiveAvgPool2d((3, 5)), torch.randn(1, 2, 7, 7)),
    "the best of a long sort": (
        Function(lambda x: [it[:, :100] for it in x.sort(descending=True)]),
        torch.randn(1, 8400),
    ),
}


@pytest.mark.parametrize("precision", [None, "fp16"])
@pytest.mark.parametrize("name", MODELS)
def test_it_builds_in_silence_and_agrees(name, precision, capfd):
    model, x = MODELS[name]
    engine = trtsafe.build(model, [x], precision=precision, optimization_level=0)
    assert (engine.inputs[0].dtype, bool(engine.check)) == (str(x.dtype)[6:], True)
    assert capfd.readouterr() == ("", "")


def test_sizes_in_floor_division_and_pooling_may_vary():
    model = Function(lambda x: (F.adaptive_avg_pool1d(x, 3), x[..., : x.size(-1) // 2], x + (x.size(-1) - 9) // 2))
    engine = trtsafe.build(
        model, [torch.randn(1, 2, 8)], shapes=[((1, 2, 4), (1, 2, 8), (1, 2, 20))], optimization_level=0
    )
    assert len(engine.check.errors) == 5


@pytest.mark.skipif(torch.__version__ < "2", reason="its exporter stops at its own mistake")
def test_a_bf16_module_with_a_mask():
    model = Function(lambda x, layer: (layer(x) * (x[..., :1] > 0)).sum(1), nn.Linear(8, 8)).bfloat16()
    if tensorrt.is_before(9):
        with pytest.raises(trtsafe.BuildError, match="has no bf16"):
            trtsafe.build(model, [torch.randn(2, 4, 8).bfloat16()])
    else:
        assert trtsafe.build(model, [torch.randn(2, 4, 8).bfloat16()]).check


def test_a_reduction_whose_axes_are_an_input_and_a_part_of_a_shape():
    model = onnx_model(
        "g (float[2,3,4] x) => (float[2,1,4] y, int64[2] s) { y = ReduceMean(x, a) s = Shape<start=1>(x) }",
        a=np.array([1]),
    )
    model.opset_import[0].version = 18
    engine = trtsafe.build(model, optimization_level=0)
    assert ([spec.shape for spec in engine.outputs], engine.check.worst < 1e-5) == ([(2, 1, 4), (2,)], True)


def test_200_inputs_and_200_outputs():
    sizes = np.random.default_rng(0).integers(1, 99, (200, 2)).tolist()
    inputs, outputs = (
        [onnx.helper.make_tensor_value_info(f"{side}.layers.{index}.key", 1, size) for index, size in enumerate(sizes)]
        for side in ("past", "present")
    )
    nodes = [onnx.helper.make_node("Neg", [x.name], [y.name]) for x, y in zip(inputs, outputs)]
    graph = onnx.helper.make_graph(nodes, "g", inputs, outputs)
    model = onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)])
    engine = trtsafe.load(trtsafe.build(model, optimization_level=0).plan)
    assert [spec.name for spec in engine.outputs] == [value.name for value in outputs]


def test_an_operator_from_a_later_opset_than_the_models(typed):
    model = onnx_model("g (float[1,1,4,4] x, float[1,2,2,2] g) => (float[1,1,2,2] y) { y = GridSample(x, g) }")
    model.opset_import[0].version = 13
    assert trtsafe.build(model, precision="fp16", check=False).outputs[0].shape == (1, 1, 2, 2)
