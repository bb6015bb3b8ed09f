"""What TensorRT cannot build fails at once, with its cause. And the oldest TensorRT-RTX builds what the newest does."""

import sys

import trtsafe
from trtsafe.builder.onnx import rewrite
from trtsafe.builder.onnx.evaluate import Evaluator
from trtsafe.builder.onnx.source import Source
from trtsafe.cli import main
from trtsafe.runtime import tensorrt

import numpy as np
import onnx
import pytest
import rigs
from support import ROOT, onnx_model, output_of, script

X = np.random.default_rng(0).standard_normal((4, 4), np.float32)
UNPARSABLE = "g (float[4,4] x) => (float[4] y) { t = MatMul(x, w) d = Det(t) h = HannWindow(n) y = Mul(h, d) }"


def unparsable():
    return onnx_model(UNPARSABLE, w=X, n=np.array(4))


@pytest.mark.parametrize("options", [{}, {"precision": "fp16"}, {"precision": "int8", "calibration": [X]}], ids=str)
def test_a_graph_that_does_not_parse_never_runs_on_the_cpu(monkeypatch, options):
    monkeypatch.setattr(Evaluator, "__call__", lambda *_, **__: pytest.fail("it ran"))
    with pytest.raises(trtsafe.BuildError, match=r"(?s)cannot read.*Det"):
        trtsafe.build(unparsable(), [X], **options)


def test_a_graph_that_parses_and_does_not_build_is_not_checked_first(monkeypatch):
    monkeypatch.setattr(Evaluator, "__call__", lambda *_, **__: pytest.fail("it ran"))
    model = onnx_model("g (float[N,4] x) => (float[4,4] y) { y = Reshape(x, s) }", s=np.array([4, 4]))
    with pytest.raises(trtsafe.BuildError, match="cannot build"):
        trtsafe.build(model, shapes={"x": ((5, 4), (6, 4), (7, 4))})


def test_inspect_tells_whether_it_parses_and_names_each_operator_that_does_not(tmp_path, capsys):
    file = str(tmp_path / "m.onnx")
    for model, sign in [
        (onnx_model("g (float[4,4] x) => (float[4,4] y) { y = Relu(x) }"), f"{tensorrt.title()} can parse it."),
        (onnx_model("g (float[4,4] x) => (float y) { m = MaxRoiPool(x, x) y = Det(m) }"), "operators Det, MaxRoiPool"),
    ]:
        onnx.save(model, file)
        assert (main(["inspect", file]), sign in capsys.readouterr().out.partition("Operators ")[2]) == (0, True)


def test_a_file_that_onnx_runtime_quantized_dynamically(tmp_path):
    quantization = pytest.importorskip("onnxruntime.quantization")
    text = "g (int64[4] ids) => (float[4,4] y) { x = Gather(table, ids) y = MatMul(x, w) }"
    onnx.save(onnx_model(text, table=X, w=X), tmp_path / "m.onnx")
    quantization.quantize_dynamic(tmp_path / "m.onnx", tmp_path / "q.onnx")
    with pytest.raises(trtsafe.BuildError, match=r"quantized dynamically.*Build the original float model") as caught:
        trtsafe.build(tmp_path / "q.onnx")
    assert "DLA" not in str(caught.value)


def grid_sample():
    model = onnx_model(
        'g (float[1,1,4,4] x, float[1,2,2,2] g) => (float[1,1,2,2] y) { y = GridSample<mode="linear">(x, g) }'
    )
    model.opset_import[0].version, model.ir_version = 20, 9
    return model


def test_grid_sample_at_opset_20():
    assert trtsafe.build(grid_sample(), [X[None, None], X[:2].reshape(1, 2, 2, 2) / 3]).check.worst < 1e-4


def test_an_old_parser_gets_the_old_name_of_grid_samples_mode(monkeypatch):
    monkeypatch.setattr(tensorrt, "is_before", lambda major: major > 8)
    source = Source.of(grid_sample())
    assert (b"bilinear" in rewrite.for_old_parser(source), b"bilinear" in source.data) == (True, False)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_the_oldest_tensorrt_rtx_builds_in_each_precision_without_a_word(tmp_path):
    if not tensorrt.is_rtx():
        pytest.skip("needs a machine that TensorRT-RTX supports")
    program = """
        import trtsafe, torch, models, pytest, tensorrt_rtx
        from trtsafe.torch2trt import torch2trt
        print(tensorrt_rtx.__version__)
        image, ids = torch.randn(2, 32, 9, 9), torch.randint(999, (2, 8))
        for precision in ("fp32", "fp16", "bf16"):
            ranges = {"*": ((1, 1), (2, 8), (4, 32))}
            cases = (models.convolutions(), image, None), (models.Encoder(), [ids, ids > 0], ranges)
            for model, examples, shapes in cases:
                engine = trtsafe.build(model, examples, precision=precision, shapes=shapes)
                assert engine.check and engine.signature.precision == precision
        with pytest.raises(trtsafe.BuildError, match="has no int8 convolutions"):
            trtsafe.build(models.convolutions(), [image], precision="int8", calibration=[image])
        assert torch2trt(models.convolutions(), [image], fp16_mode=True, strict_type_constraints=True).runner.check
    """
    path = ":".join(map(str, (rigs.wheels("rtx-oldest"), ROOT, ROOT / "tests")))
    process = script(tmp_path, program, env={"PYTHONPATH": path, "TRTSAFE_CHOSEN": "", "LD_LIBRARY_PATH": ""})
    assert (output_of(process), process.stderr) == ("1.4.0.76\n", "")
    assert '"tensorrt-rtx>=1.4.0.76"' in (ROOT / "pyproject.toml").read_text()
