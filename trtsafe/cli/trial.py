"""The child process of `doctor`. It reports each step as it ends, so that a crash shows how far it got."""

from __future__ import annotations

import ctypes
import json
import os
from contextlib import nullcontext, suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from ..builder.plan import networks, planner
from ..foreign import Array
from ..loader import system
from ..loader.activation import import_tensorrt, status
from ..loader.catalog import WINDOWS, group_of
from ..runtime import driver, tensorrt
from ..runtime.engine import Engine
from .doctor import MARK, STEPS

_INPUT = np.arange(-4, 4, dtype=np.float32).reshape(1, 8)


class _Skipped(Exception):
    """A step cannot be tried on this machine."""

    pass


class _Trial:
    """The steps. Each returns its details, or raises."""

    def __init__(self) -> None:
        self.device: driver.Device | None = None
        self.trt: Any = None
        self.torch: Any = None
        self.plan: bytes | None = None
        self.results: dict[str, Array] = {}

    def find_gpu(self) -> str:
        if not driver.has_gpu():
            raise _Skipped("there is none")
        self.device = driver.device(0)
        return f"{self.device.name}, compute capability {'.'.join(map(str, self.device.capability))}{_driver_release()}"

    def import_tensorrt(self) -> str:
        found = status()
        if not found.flavour and "tensorrt" in found.versions():
            return f"through ONNX Runtime {import_module('onnxruntime').__version__}"
        self.trt = import_tensorrt()
        return f"{self.trt.__name__} {getattr(self.trt, '__version__', '')}"

    def import_torch(self) -> str:
        if not find_spec("torch"):
            raise _Skipped("it is not installed")
        self.torch = import_module("torch")
        return str(getattr(self.torch, "__version__", ""))

    def build(self) -> str:
        if not hasattr(self.trt, "Builder"):
            raise _Skipped("there is no TensorRT with a builder")
        if not hasattr(self.trt.IExecutionContext, "execute_async_v3"):
            raise _Skipped("trtsafe builds with TensorRT 8.5 or later")
        if not self.device and not tensorrt.is_rtx():
            raise _Skipped("this TensorRT needs a GPU to build")
        with self.device or nullcontext(), tensorrt.CapturedLog() as log:
            builder = networks.create_builder()
            network = networks.create_network(builder, not tensorrt.has_precision_flags())
            x = network.add_input("x", self.trt.float32, _INPUT.shape)
            network.mark_output(network.add_activation(x, self.trt.ActivationType.RELU).get_output(0))
            config = builder.create_builder_config()
            planner.set_gpus(config, False, self.device)
            plan = builder.build_serialized_network(network, config)
        if plan is None:
            raise RuntimeError(str(log))
        self.plan = bytes(plan)
        return ""

    def run(self) -> str:
        if not self.plan or not self.device:
            raise _Skipped("running needs a GPU" if self.plan else "there is no engine")
        with Engine(self.plan) as engine:
            self.results["NumPy and pycuda" if find_spec("pycuda") else "NumPy"] = engine(_INPUT)
            if self.torch and self.torch.cuda.is_available():
                self.results["torch"] = engine(self.torch.from_numpy(_INPUT).cuda()).cpu().numpy()
        return "through " + ", ".join(self.results)

    def check(self) -> str:
        if not self.results:
            raise _Skipped("nothing ran")
        for way, result in self.results.items():
            if not np.array_equal(result, np.maximum(_INPUT, 0)):
                raise RuntimeError(f"through {way}, ReLU of {_INPUT} gave {result}")
        return ""


def _driver_release() -> str:
    with suppress(OSError, AttributeError):
        nvml, text = ctypes.CDLL("nvml.dll" if WINDOWS else "libnvidia-ml.so.1"), ctypes.create_string_buffer(80)
        if not nvml.nvmlInit_v2() and not nvml.nvmlSystemGetDriverVersion(text, len(text)):
            return f", driver {text.value.decode()}"
    return ""


def main() -> None:
    trial = _Trial()
    actions = (trial.find_gpu, trial.import_tensorrt, trial.import_torch, trial.build, trial.run, trial.check)
    for step, action in zip(STEPS, actions):
        try:
            result, detail = "ok", action()
        except _Skipped as reason:
            result, detail = "skipped", str(reason)
        except Exception as error:
            result, detail = "failed", f"{type(error).__name__}: {error}"
        loaded = [path for path in system.loaded_files() if group_of(os.path.basename(path))]
        print(f"\n{MARK}{json.dumps({'step': step, 'result': result, 'detail': detail, 'loaded': loaded})}", flush=True)
