"""Plans that need something special, or cannot load. These tests build, so they need a full TensorRT."""

import ctypes
import os
import subprocess
from pathlib import Path

import trtsafe
from trtsafe.runtime import tensorrt

import numpy as np
import pytest
import zoo
from support import onnx_model, output_of, python, script
from test_calls import each_kind, host

pytestmark = pytest.mark.gpu
NEGATE = "g (float[4] x) => (float[4] y) { y = Neg(x) }"


def test_a_plan_from_another_version_names_both():
    ours = zoo.plan("static")
    plan = ours[:24] + bytes([7, 1, 3]) + bytes(len(ours) - 27)
    with pytest.raises(trtsafe.EngineError, match=rf"built by TensorRT\S* 7\.1\.3.*this is {tensorrt.title()}"):
        trtsafe.load(plan)


def test_a_damaged_plan_names_this_gpu():
    plan = zoo.plan("static")
    with pytest.raises(trtsafe.EngineError, match=r"damaged, or was built for another GPU or system than this NVIDIA"):
        trtsafe.load(plan[:32] + bytes(len(plan) - 32))


def test_host_code_loads_only_when_allowed():
    plan = trtsafe.build(onnx_model(NEGATE), version_compatible=True, optimization_level=0).plan
    with pytest.raises(trtsafe.EngineError, match="allow_host_code=True"):
        trtsafe.load(plan)
    assert trtsafe.load(plan, allow_host_code=True)(np.ones(4, np.float32)).tolist() == [-1] * 4


def test_a_vectorized_format_is_refused_rather_than_misread():
    def vectorize(network, config):
        network.get_input(0).allowed_formats = 1 << int(tensorrt.bindings().TensorFormat.CHW32)

    model = onnx_model("g (float[1,32,2,2] x) => (float[1,32,2,2] y) { y = Relu(x) }")
    with pytest.raises(trtsafe.EngineError, match="only row-major"):
        trtsafe.load(trtsafe.build(model, hook=vectorize, optimization_level=0).plan)


@each_kind
def test_int8_inputs_and_outputs(make):
    model = onnx_model(
        "g (int8[1,4,1,1] x) => (int8[1,4,1,1] y) "
        "{ f = DequantizeLinear(x, s, z) r = Relu(f) y = QuantizeLinear(r, s, z) }",
        s=np.array(1, np.float32),
        z=np.array(0, np.int8),
    )
    y = host(trtsafe.build(model, optimization_level=0)(make(np.int8([-5, 0, 7, 127]).reshape(1, 4, 1, 1))))
    assert (y.dtype, y.ravel().tolist()) == (np.int8, [0, 0, 7, 127])


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    headers = os.environ.get("TENSORRT_INCLUDE") or pytest.skip("set TENSORRT_INCLUDE to TensorRT's headers")
    library = tmp_path_factory.mktemp("plugin") / "libcopy.so"
    core = next(
        path for name, path in trtsafe.status().selection.files("tensorrt").items() if name.startswith("libnvinfer.so")
    )
    source = Path(__file__).with_name("copy_plugin.cu")
    subprocess.run(
        ["nvcc", "-w", "-shared", "-Xcompiler=-fPIC", f"-I{headers}", source, "-Xlinker", core, "-o", library],
        check=True,
    )
    model = onnx_model("g (float[4] x) => (float[4] y) { c = TestCopy(x) y = Neg(c) }")
    return library, trtsafe.build(model, plugins=[library], optimization_level=0).plan


@pytest.fixture
def mode(plugin):
    mode = ctypes.c_int.in_dll(ctypes.CDLL(str(plugin[0])), "mode")
    yield mode
    mode.value = 0


def test_a_plugin_library_is_asked_for_and_loaded(plugin, tmp_path):
    (tmp_path / "e").write_bytes(plugin[1])
    code = "import trtsafe, sys; print(trtsafe.load('e', plugins=sys.argv[1:])([1.0, 2.0, 3.0, 4.0]).tolist())"
    assert "plugins=[...]" in script(tmp_path, code, cwd=tmp_path).stderr
    assert output_of(script(tmp_path, code, plugin[0], cwd=tmp_path)) == "[-1.0, -2.0, -3.0, -4.0]\n"


@each_kind
def test_a_failed_enqueue_raises_with_tensorrts_message(plugin, mode, make):
    engine, x = trtsafe.load(plugin[1]), make(np.ones(4, np.float32))
    mode.value = 1
    for _ in range(6):
        with pytest.raises(trtsafe.EngineError, match=r"failed to run. TensorRT says: .*[Pp]lugin"):
            engine(x)
    mode.value = 0
    assert host(engine(x)).tolist() == [-1] * 4


@each_kind
def test_a_plugin_that_spoils_the_capture(plugin, mode, make):
    engine, mode.value = trtsafe.load(plugin[1]), 2
    for step in range(12):
        assert host(engine(make(np.full(4, step, np.float32)))).tolist() == [-step] * 4
    assert not engine.open().graphs()


def test_doctor_runs_an_engine():
    shown = output_of(python("-m", "trtsafe", "doctor", "--require-gpu"))
    print(shown)
    assert "run it: through NumPy and pycuda, torch" in shown
