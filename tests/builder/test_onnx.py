"""Building from ONNX, in Python and on the command line."""

import signal
import subprocess
import sys

import trtsafe
from trtsafe.runtime import tensorrt

import numpy as np
import onnx
import pytest
from support import SOURCE, onnx_model, output_of, python

WEIGHT = np.random.default_rng(0).standard_normal((512, 512), np.float32)
RANGE = {"x": ((1, 512), (2, 512), (8, 512))}


def dense():
    return onnx_model("g (float[N,512] x) => (float[N,512] y) { y = MatMul(x, w) }", w=WEIGHT)


def test_a_path_bytes_or_a_model(tmp_path):
    path = tmp_path / "模型 [1].onnx"
    onnx.save(dense(), str(path))
    for source in (path, str(path), path.read_bytes(), dense()):
        assert trtsafe.build(source, shapes=RANGE).profiles == (RANGE,)


@pytest.mark.parametrize("precision", [None, "fp16", "int8"])
def test_external_data(tmp_path, precision):
    onnx.save(dense(), str(tmp_path / "m.onnx"), save_as_external_data=True, location="weights")
    options = {"shapes": RANGE, "precision": precision, "calibration": WEIGHT[:9] if precision == "int8" else None}
    assert len(trtsafe.build(tmp_path / "m.onnx", [WEIGHT[:2]], **options).plan) > WEIGHT.size
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", "weights"]
    with pytest.raises(trtsafe.BuildError, match="Pass its path"):
        trtsafe.build((tmp_path / "m.onnx").read_bytes(), **options)
    (tmp_path / "weights").write_bytes(b"version https://git-lfs")
    with pytest.raises(trtsafe.BuildError, match="weights, which is cut off"):
        trtsafe.build(tmp_path / "m.onnx", **options)
    (tmp_path / "weights").unlink()
    with pytest.raises(trtsafe.BuildError, match="weights, which is missing"):
        trtsafe.build(tmp_path / "m.onnx", **options)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot be read"),
        (b"", "it is empty"),
        (dense().SerializeToString()[:5000], "cut off"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"PK\x03\x04" + bytes(99), "torch checkpoint"),
        (b"ftrt" + bytes(99), "TensorRT plan"),
        (b"<!DOCTYPE html>", "web page"),
        (dense().SerializeToString(), r"Input 'x' of .* has the dynamic shape \(-1, 512\), and no range"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named(tmp_path, content, message):
    if content is not None:
        (tmp_path / "bad.onnx").write_bytes(content)
    with pytest.raises(trtsafe.BuildError, match=message) as caught:
        trtsafe.build(tmp_path / "bad.onnx")
    assert "bad.onnx" in str(caught.value)


def test_an_unsupported_operator_is_named(tmp_path):
    model = onnx_model("g (float[4] x) => (float[4] y) { t = Neg(x) y = Frobnicate(t) }")
    model.graph.node[1].name = "block3"
    onnx.save(model, str(tmp_path / "m.onnx"))
    with pytest.raises(
        trtsafe.BuildError, match=r"m\.onnx:\s+node 'block3' \(Frobnicate\): operator Frobnicate is not supported"
    ):
        trtsafe.build(tmp_path / "m.onnx")


def test_a_range_on_a_fixed_axis_is_refused():
    with pytest.raises(trtsafe.BuildError, match=r"only -1 may vary, so it cannot be \(1, 4\)"):
        trtsafe.build(dense(), shapes={"x": (1, 4)})


def test_options_reach_tensorrt_and_the_hook_gets_its_objects():
    trt, seen = tensorrt.bindings(), []

    def hook(network, config):
        workspace = config.get_memory_pool_limit(trt.MemoryPoolType.WORKSPACE)
        seen.extend([workspace, config.builder_optimization_level, config.get_flag(trt.BuilderFlag.TF32)])
        network.get_output(0).name = "renamed"

    engine = trtsafe.build(dense(), shapes=RANGE, hook=hook, workspace=1 << 26, optimization_level=1)
    assert (engine.outputs[0].name, seen) == ("renamed", [1 << 26, 1, False])
    if tensorrt.is_rtx():
        with pytest.raises(trtsafe.BuildError, match="needs the lean runtime"):
            trtsafe.build(dense(), shapes=RANGE, version_compatible=True)


def test_progress_shows_only_on_a_terminal_or_when_asked(capsys):
    trtsafe.build(dense(), shapes=RANGE, cache=False)
    assert capsys.readouterr() == ("", "")
    trtsafe.build(dense(), shapes=RANGE, cache=False, progress=True)
    assert "Building the ONNX model" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_ctrl_c_stops_a_build_and_caches_nothing(tmp_path):
    body = " ".join(f"m{index} = MatMul(t{index}, w) t{index + 1} = Tanh(m{index})" for index in range(300))
    onnx.save(
        onnx_model(f"g (float[1,512] t0) => (float[1,512] t300) {{ {body} }}", w=WEIGHT), str(tmp_path / "m.onnx")
    )
    code = (
        f"import os, signal, sys; sys.path.insert(0, {SOURCE!r}); os.environ['TRTSAFE_CACHE'] = 'cache'\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "import trtsafe; trtsafe.build('m.onnx', progress=True)"
    )
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        while "Building" not in process.stderr.readline():
            assert process.poll() is None
        process.send_signal(signal.SIGINT)
        assert process.stderr.read().endswith("KeyboardInterrupt\n")
    assert not list(tmp_path.glob("cache/engines/*.plan"))


def test_the_build_and_inspect_commands(tmp_path):
    onnx.save(dense(), str(tmp_path / "my model.onnx"))
    np.save(tmp_path / "data.npy", WEIGHT[:10])

    def run(*arguments):
        return python("-m", "trtsafe", *arguments, cwd=tmp_path)

    shapes = ("--shape", "x=1x512,2x512,8x512", "--shape", "x:16x512")
    output_of(run("build", "my model.onnx", *shapes, "--precision", "int8", "--calibration", "data.npy"))
    shown = output_of(run("inspect", "my model.engine"))
    for part in (
        tensorrt.title(),
        "x: float32 (-1, 512)",
        "Profile 0 x: (1, 512) to (8, 512)",
        "Profile 1 x: (16, 512)",
    ):
        assert part in shown
    shown = output_of(run("inspect", "my model.onnx"))
    assert all(part in shown for part in ("opset 17", "x: float32 (-1, 512)", "MatMul 1", "--shape x="))
    for arguments, message in [
        ((), "no range. Give its shapes: --shape x=MIN,OPT,MAX"),
        ((*shapes, "--precision", "int8"), "--precision int8 needs --calibration,"),
        (("-o", "my model.onnx"), "the model itself"),
        (("-o", "no/e"), "cannot be"),
    ]:
        refused = run("build", "my model.onnx", *arguments)
        assert (refused.returncode, message in refused.stderr, "Traceback" in refused.stderr) == (1, True, False)


def test_all_minilm(typed):
    path = pytest.importorskip("huggingface_hub").hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    shapes = [((1, 1), (8, 64), (32, 256))] * 3
    full, half = (trtsafe.build(path, shapes=shapes, precision=precision) for precision in ("fp32", "fp16"))
    assert 0.45 < len(half.plan) / len(full.plan) < 0.6
    assert [spec.dtype for spec in half.inputs + half.outputs] == ["int64", "int64", "int64", "float32"]


def test_a_branch_that_cannot_be_built_is_named_with_tensorrts_reason():
    model = onnx_model("""g (float[4] x, bool c) => (float[4] y) {
        y = If(c) <then_branch = a () => (float[4] p) { p = Neg(x) },
                   else_branch = b () => (int32[4] q) { q = Cast<to=6>(x) }> }""")
    with pytest.raises(trtsafe.BuildError, match=r"\(If\): TensorRT cannot build this branch .* It says: \S"):
        trtsafe.build(model, check=False)
