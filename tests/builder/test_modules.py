"""Building from torch modules. The graph that TensorRT is given runs on the CPU here, beside torch."""

import copy
import itertools

import trtsafe
from trtsafe.builder.onnx.evaluate import Evaluator

import models
import numpy as np
import pytest
import torch
from support import relative_error
from torch import nn


def on_cpu(source, *tensors):
    return Evaluator(source)([tensor.numpy() for tensor in tensors])


def test_build_save_and_load(tmp_path):
    engine = trtsafe.build(models.mlp(), [torch.randn(2, 256)], precision="fp16")
    engine.save(tmp_path / "mlp.engine")
    assert [path.name for path in tmp_path.iterdir()] == ["mlp.engine"]
    loaded = trtsafe.load(tmp_path / "mlp.engine")
    assert loaded.plan == engine.plan == (tmp_path / "mlp.engine").read_bytes()
    assert [str(spec) for spec in loaded.inputs + loaded.outputs] == [
        "input: float32 (2, 256)",
        "output: float32 (2, 10)",
    ]


@pytest.mark.parametrize(("precision", "low", "high"), [("fp16", 0.45, 0.6), ("bf16", 0.45, 0.6), ("int8", 0.2, 0.4)])
def test_a_lower_precision_shrinks_the_plan(typed, compiles, precision, low, high):
    model, x = nn.Sequential(nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 1024)), torch.randn(8, 1024)
    options = {"precision": precision, "calibration": [x] if precision == "int8" else None}
    engine = trtsafe.build(model, [x], **options)
    assert low < len(engine.plan) / len(trtsafe.build(model, [x], precision="fp32").plan) < high
    assert engine.inputs[0].dtype == engine.outputs[0].dtype == "float32"
    assert 0 < relative_error(on_cpu(compiles[0], x)[0], model(x)) < 0.03


def test_chosen_layers_stay_in_fp32(typed, compiles):
    model, x = models.Overflowing(), torch.randn(2, 1024)
    errors = []
    for keep in ([], ["norm"]):
        trtsafe.build(model, [x], precision="fp16", keep_fp32=keep, check=False)
        errors.append(relative_error(on_cpu(compiles[-1], x)[0], model(x)))
    assert errors[0] > 0.5 > 0.01 > errors[1]
    with pytest.raises(trtsafe.BuildError, match=r"no submodule, node or operator 'nrom'. Did you mean 'norm'"):
        trtsafe.build(model, [x], precision="fp16", keep_fp32="nrom")


def test_a_weight_beyond_fp16_is_not_clamped(typed, compiles):
    model, x = nn.Linear(4, 4, bias=False), torch.rand(1, 4) / 1000
    model.weight.data.fill_(1e6)
    trtsafe.build(model, [x], precision="fp16")
    assert relative_error(on_cpu(compiles[0], x)[0], model(x)) < 1e-2


def test_submodules_are_named_as_in_torch(compiles):
    relu = nn.ReLU()
    block = nn.Sequential(nn.Linear(4, 4), relu, nn.Linear(4, 4), relu)
    trtsafe.build(nn.Sequential(nn.Tanh(), block), [torch.randn(1, 4)])
    found = {name: len(compiles[0].select([name])) for name in ("0", "1", "1.2", "1.1", "Gemm", "1.[02]")}
    assert found == {"0": 1, "1": 4, "1.2": 1, "1.1": 2, "Gemm": 2, "1.[02]": 2}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "half"}, "not one of"),
        ({"precision": "int8"}, "needs calibration="),
        ({"precision": "fp16", "calibration": []}, "only with"),
        ({"precision": "int8", "calibration": []}, "no batches"),
        ({"precision": "int8", "calibration": [(torch.ones(1, 256), 3)]}, "no labels"),
        ({"precision": "int8", "calibration": [torch.ones(1, 5)]}, r"has shape \(1, 5\)"),
        ({"precision": "int8", "calibration": [torch.ones(1, 256) / 0]}, "NaN or infinity"),
        ({"precision": "int8", "calibration": itertools.repeat(np.ones((999, 256), "f"))}, "limited to"),
        ({"shapes": {"y": (1, 256)}}, r"names 'y', but the inputs of Sequential are \['input'\]"),
        ({"shapes": [((4, 256), (2, 256), (8, 256))]}, "min <= opt <= max"),
        ({"shapes": [((1,), (2,), (8,))]}, "must have 2 axes"),
        ({"optimization_level": 9}, "0 to 5"),
        ({"workspace": "1G"}, "number of bytes"),
        ({"plugins": "gone.so"}, "gone.so cannot be loaded"),
        ({"output_names": ["a", "b"]}, "1 outputs"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, message):
    with pytest.raises(trtsafe.BuildError, match=message):
        trtsafe.build(models.mlp(), [torch.randn(1, 256)], **options)


def test_bad_examples_and_clashing_types_are_refused():
    for examples, message in [
        (None, "needs example"),
        ([np.ones((1, 256))], "ndarray"),
        ([torch.ones(3)], "fails on its"),
    ]:
        with pytest.raises(trtsafe.BuildError, match=message):
            trtsafe.build(models.mlp(), examples)
    with pytest.raises(trtsafe.BuildError, match="has float16 weights or values, so it cannot be built in fp32"):
        trtsafe.build(nn.Flatten(), [torch.ones(1, 2, 2).half()], precision="fp32")


def test_the_module_and_its_examples_are_left_as_they_were():
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.frozen = nn.BatchNorm1d(4), nn.Dropout().eval()
            self.register_buffer("calls", torch.zeros(1))

        def forward(self, x):
            self.calls += 1
            x *= 2
            return self.frozen(self.norm(x))

    model, x = Stateful(), torch.ones(2, 4)
    before = copy.deepcopy(model.state_dict())
    trtsafe.build(model, [x], precision="fp16")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert [module.training for module in model.modules()] == [True, True, False]
    assert x.eq(1).all()


def test_nested_and_keyword_examples_give_named_inputs_and_outputs():
    x = torch.randn(2, 3)
    engine = trtsafe.build(models.Nested(), {"extra": {"b": [x], "a": x}, "x": x, "scale": 2.0})
    assert [spec.name for spec in engine.inputs] == ["x", "extra_b_0", "extra_a"]
    assert [(it.name, it.dtype) for it in engine.outputs] == [
        ("sum", "float32"),
        ("parts_0", "float32"),
        ("parts_1_0", "int64"),
    ]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_an_encoder_with_two_profiles(compiles, precision):
    model, ids = models.Encoder(), torch.randint(1000, (1, 8))
    short, long = ((1, 1), (1, 8), (8, 16)), ((1, 17), (4, 64), (4, 128))
    engine = trtsafe.build(model, [ids, ids * 0 + 1], precision=precision, shapes=[[short] * 2, [long] * 2])
    assert engine.profiles == ({"ids": short, "mask": short}, {"ids": long, "mask": long})
    ids, mask = torch.randint(1000, (3, 50)), torch.randint(2, (3, 50))
    assert relative_error(on_cpu(compiles[0], ids, mask)[0], model(ids, mask)) < 1e-2


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_torchs_own_transformer_layer_even_without_gradients(compiles):
    model, x = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval(), torch.randn(2, 5, 32)
    with torch.no_grad():
        trtsafe.build(model, [x])
    assert relative_error(on_cpu(compiles[0], x)[0], model(x)) < 1e-4


def test_operators_that_the_exporter_gets_wrong(compiles):
    class Tricky(nn.Module):
        def forward(self, x, n):
            return (
                x // 2,
                x // -0.7,
                n // 3,
                n // -2,
                x.view(x.size(0) // 2, -1),
                x.narrow(-1, -1, 1),
                x.narrow(0, 1, 2),
                n.sum() // 2,
                x + (x.size(0) - 7) // 2,
            )

    inputs = torch.linspace(-5, 5, 12).view(4, 3), torch.arange(-7, 7)
    trtsafe.build(Tricky(), inputs, shapes={"x": ((4, 3), (4, 3), (8, 3))})
    for got, expected in zip(on_cpu(compiles[0], *inputs), Tricky()(*inputs)):
        np.testing.assert_array_equal(got, expected.numpy())


def test_an_operator_that_only_the_newer_exporter_knows(compiles, capfd):
    class Newer(nn.Module):
        def forward(self, x):
            return torch.asinh(x).expm1()

    def build():
        return trtsafe.build(Newer(), [torch.randn(1, 4)], shapes=[((1, 4), (2, 4), (8, 4))])

    if torch.__version__ < "2.6":
        with pytest.raises(trtsafe.BuildError, match=r"Newer cannot be exported to ONNX.*asinh"):
            build()
    else:
        x = torch.randn(5, 4)
        assert build().inputs[0].shape == (-1, 4)
        assert relative_error(on_cpu(compiles[0], x)[0], Newer()(x)) < 1e-4
    assert capfd.readouterr().out == ""


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_branch_on_the_inputs_values_is_refused_but_not_one_on_its_size():
    class Branching(nn.Module):
        def forward(self, x):
            return x if (x + 1).sum() > 0 else -x

    class Scaling(nn.Module):
        def forward(self, x):
            return x / x.max().item()

    class Harmless(nn.Module):
        def forward(self, x):
            assert not x.isnan().any()
            if not torch.jit.is_tracing() and x.sum() == 0:
                return x
            return x * 2 if x.shape[1] == 4 else x

    x = torch.rand(1, 4)
    for model, line in ((Branching(), r"return x if \(x"), (Scaling(), "return x / x.max")):
        with pytest.raises(trtsafe.BuildError, match=rf"test_modules.py:\d+: {line}"):
            trtsafe.build(model, [x])
    assert trtsafe.build(Harmless(), [x]).outputs == trtsafe.build(Branching(), [x], check=False).outputs
