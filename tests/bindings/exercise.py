"""Takes the builder and the runner through all their options, on the shadows of one version's bindings.

Each callback is called by way of its base class, as TensorRT does. Prints what was touched, as JSON.
"""

import copy
import importlib
import itertools
import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import trtsafe
from trtsafe.builder.onnx import half
from trtsafe.builder.onnx.source import Source
from trtsafe.builder.plan import planner, refit
from trtsafe.runtime import driver, memory, tensorrt

import numpy as np
import onnx
import pytest
import shadow
import simulation
import torch
from support import onnx_model

real = importlib.import_module(os.environ["BINDINGS"])
IS_RTX = "rtx" in real.__name__
BINARY = next(Path(real.__file__).parent.glob("tensorrt*.so")).read_bytes()
CALLBACKS = {
    "ILogger": {"log": (real.ILogger.VERBOSE, "text")},
    "IErrorRecorder": {"num_errors": (), "has_overflowed": (), "clear": ()},
    "IProgressMonitor": {"phase_start": ("a", "", 2), "step_complete": ("a", 0), "phase_finish": ("a",)},
    "IProfiler": {"report_layer_time": ("layer", 0.5)},
    "IInt8Calibrator": {"get_batch_size": ()},
    "IInt8EntropyCalibrator2": {"get_batch": (["x"],)},
    "IOutputAllocator": {},  # the bindings offer no way in, so only its names are checked
}
STRONG = 1 << int(real.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
called, flags, networks = set(), set(), []


def call_back(value):
    for title, methods in CALLBACKS.items():
        base = getattr(real, title, ())
        if isinstance(value, base):
            called.add(title)
            for name in (name for name, it in vars(type(value)).items() if callable(it) and name[0] != "_"):
                assert name.encode() + b"\0" in BINARY, f"TensorRT never calls {title}.{name}"
            for name, arguments in methods.items():
                getattr(base, name)(value, *arguments)
            if title == "IErrorRecorder":
                with tensorrt.CapturedLog() as heard:
                    base.report_error(value, real.ErrorCodeTRT.INTERNAL_ERROR, "heard")
                assert heard.errors == ["heard"]
            if title == "IOutputAllocator":
                allocators.append(value)
    if isinstance(value, real.BuilderFlag):
        flags.add(value.name)


def run(stream):
    for allocator in allocators:
        allocator.reallocate_output_async("y", 0, 64, 256, stream)
        allocator.notify_shape("y", real.Dims([1, 4]))
    return True


def refuse(*_):
    raise RuntimeError("Error in set optimization profile async.")


def tensor(name):
    return trt.new("ITensor", name=name)


allocators = []
answers = {
    "bytes": simulation.plan(),
    "name": "Unnamed Network 0",
    "shape": real.Dims([-1, 4]),
    "dtype": real.float32,
    "is_shape_tensor": False,
    "type": real.LayerType.UNARY,
    "progress_monitor": None,
    "create_network": lambda kind: networks.append(kind) or trt.new("INetworkDefinition", get_flag=kind == STRONG),
    "get_input": lambda _: tensor("x"),
    "get_output": lambda _: tensor("y"),
    "num_io_tensors": 2,
    "num_optimization_profiles": 2,
    "get_tensor_name": "xy".__getitem__,
    "get_tensor_shape": lambda _: real.Dims([-1, 4]),
    "get_tensor_dtype": real.float32,
    "get_tensor_location": real.TensorLocation.DEVICE,
    "get_tensor_mode": lambda name: real.TensorIOMode.INPUT if name == "x" else real.TensorIOMode.OUTPUT,
    "get_tensor_profile_shape": [(1, 4), (2, 4), (8, 4)],
    "get_tensor_profile_values": [(1, 4), (2, 4), (8, 4)],
    "get_aliased_input_tensor": None,
    "execute_async_v3": run,
    "get_error": lambda _: trt.new("ParserError"),
    "builder": lambda: trt.new("Builder"),
    "get_plugin_registry": lambda: trt.new("IPluginRegistry"),
    "get_engine_stat": -1,
    "get_missing_weights": [],
    "get_all_weights": ["w"],
    "create_runtime_cache": lambda: trt.new("IRuntimeCache"),
    "node": 0,
    "node_name": "MatMul_0",
}
trt, gpu, patch = shadow.Bindings(real, answers, call_back), simulation.Gpu(0), pytest.MonkeyPatch()
patch.setattr(tensorrt, "import_tensorrt", lambda: trt)
patch.setattr(driver, "library", lambda: gpu.library)
patch.setattr(memory, "_pycuda", lambda _: (None, None))
driver.device(0).capability = (9, 0)
X, SHAPES, FLAGGED = np.ones((2, 4), np.float32), {"x": ((1, 4), (2, 4), (8, 4))}, tensorrt.has_precision_flags()
DENSE = onnx_model("g (float[N,4] x) => (float[N,4] y) { y = MatMul(x, w) }", w=np.eye(4, dtype=np.float32))


def build(model=DENSE, **options):
    flags.clear()
    return trtsafe.build(model, **{"shapes": SHAPES, "check": False, **options})


def building():
    build(workspace=1 << 20, optimization_level=1, version_compatible=True, progress=True)
    assert "set_preview_feature" not in trt.touched, "from TensorRT 10 on, profile sharing's logs a warning"
    build(precision="fp16", keep_fp32="MatMul")
    assert ("FP16" in flags, networks[-1] == STRONG) == (FLAGGED, not FLAGGED)
    build(precision="bf16", portable=True)
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(copy.deepcopy(DENSE), f"{folder}/m.onnx", save_as_external_data=True, size_threshold=0)
        build(f"{folder}/m.onnx")
    build(precision="int8", calibration=[X])
    mixed = "g (float16[N,4] x) => (float16[N,4] y) { f = Cast<to=1>(x) e = Exp(f) y = Cast<to=10>(e) }"
    quantized = "g (float[N,4] x) => (float[N,4] y) { q = QuantizeLinear(x, s) y = DequantizeLinear(q, s) }"
    for model in (onnx_model(mixed), onnx_model(quantized, s=np.float32(1)[...])):
        build(model)
        assert (networks[-1], flags & {"FP16", "INT8"}) == (STRONG, set()), "a model's own types are kept"
    with patch.context() as scope, pytest.raises(trtsafe.BuildError, match="cannot read"):
        scope.setitem(answers, "parse", False)
        build(cache=False)
    with patch.context() as scope:
        scope.setitem(answers, "is_shape_tensor", True)
        build(cache=False)


def without_a_kernel_after_a_layer_in_fp32():
    plans = [simulation.plan(), None]

    def fail_once(*_):
        tensorrt.logger().log(real.ILogger.ERROR, "No supported formats for MatMul + Relu")
        return plans.pop()

    with patch.context() as scope:
        changed = {"build_serialized_network": fail_once, "type": real.LayerType.ACTIVATION}
        for key, value in changed.items():
            scope.setitem(answers, key, value)
        build(precision="fp16", keep_fp32="MatMul", cache=False)
    assert not plans


def refitting():
    for graph in (Source.of(DENSE), half.narrowed(Source.of(DENSE), "bf16", (), "")):
        assert refit.refitted(simulation.plan(), {"w": "other weights"}, graph, driver.device(0))
    with patch.context() as scope, pytest.raises(trtsafe.EngineError, match="stripped of its weights"):
        scope.setitem(answers, "get_engine_stat", 64)
        scope.setitem(answers, "get_missing_weights", ["w"])
        trtsafe.load(simulation.plan())


def for_rtx():
    planner.set_gpus(trt.new("IBuilderConfig"), True, None)
    with patch.context() as scope:
        scope.setenv("TRTSAFE_CACHE_GIB", "1")
        for specialization in ("eager", "none"):  # the second finds the kernels of the first
            with trtsafe.load(simulation.plan(), specialization=specialization) as engine:
                engine.open().sole_context()
    assert "deserialize" in trt.touched
    assert tensorrt.is_capturable(trt.new("IExecutionContext"), 1)


def plugins():
    """A library that registered itself as it loaded, and has `getCreators` too."""
    answers["load_library"] = lambda _: tensorrt.logger().log(real.ILogger.ERROR, "creator already registered")
    tensorrt.load_plugins([os.environ["PLUGIN"].replace("/lib", "//lib")])
    answers["load_library"] = None
    with pytest.raises(trtsafe.EngineError, match="cannot be registered"):
        tensorrt.load_plugins([os.environ["PLUGIN"].replace("/lib", "/./lib")])


def handles():
    """A plugin gets cuBLAS's handle only while its tactics are on."""
    kinds = {"type": real.LayerType.PLUGIN_V2, "get_tactic_sources": 0xFF}
    for name, keeps in (("libnvplugin.so", False), ("libnvwithcublas.so", True)):
        with patch.context() as scope:
            for key, value in {**kinds, "load_library": True, "set_tactic_sources": (masks := []).append}.items():
                scope.setitem(answers, key, value)
            build(plugins=os.environ["PLUGIN"].replace("libnvplugin.so", name), cache=False)
        assert bool(masks[0] & 1 << int(real.TacticSource.CUBLAS)) == keeps


def running():
    for old, sized in itertools.product((False, True), repeat=2):
        allocators.clear()
        answers["create_execution_context"] = answers["create_execution_context_without_device_memory"] = (
            lambda *_, sized=sized: trt.new("IExecutionContext", get_tensor_shape=real.Dims([2 if sized else -1, 4]))
        )
        with trtsafe.load(simulation.plan(old), allow_host_code=True) as engine, suppress(
            *[trtsafe.EngineError] * (old and not sized)
        ):
            for _ in range(3):
                engine(X)
            trtsafe.benchmark(engine, seconds=0.001, warm_up=0, layers=1)
    failing = trt.new("IExecutionContext", set_optimization_profile_async=refuse)
    assert tensorrt.select_profile(failing, 1, 0) is False
    tensorrt.profile_range(trt.new("ICudaEngine"), "x", 0, of_values=True)


def converting():
    from trtsafe.torch2trt import torch2trt

    options = {"fp16_mode": True, "strict_type_constraints": True, "avg_timing_iterations": 2, "check": False}
    flags.clear()
    for x in (torch.ones(2, 4), torch.ones(2, 4).half()):
        converted = torch2trt(torch.nn.ReLU(), [x], ["x"], ["y"], default_device_type=real.DeviceType.DLA, **options)
        assert ("FP16" in flags) == (FLAGGED and x.dtype == torch.float32)
        flags.clear()
    converted.enable_profiling()


running(), refitting()
if IS_RTX:  # its real builder is at hand
    for_rtx()
else:
    building(), converting()
    if FLAGGED:
        without_a_kernel_after_a_layer_in_fp32()
    if hasattr(real.TacticSource, "CUBLAS"):
        handles()
    plugins()
offered = {name for kind in vars(real).values() if isinstance(kind, type) for name in dir(kind) if name.islower()}
print(json.dumps({"touched": sorted(trt.touched), "offered": sorted(offered), "callbacks": sorted(called)}))
