"""Serves `import torch2trt`, and its submodules, from ours. Nothing heavy is imported until then."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

from ..errors import TrtsafeError
from ..hook import find_unhooked

VARIABLE = "TRTSAFE_TORCH2TRT"
_SUBMODULES = ("torch2trt", "trt_module", "flattener", "dataset", "dataset_calibrator")


class _Finder:
    """Finds `torch2trt`, and fills it with our names."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name == "torch2trt" else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """An ordinary module will do."""

    def exec_module(self, module: ModuleType) -> None:
        ours = import_module(__package__)
        public = {name: getattr(ours, name) for name in ours.__all__}
        for name in _SUBMODULES:
            inner = sys.modules[f"torch2trt.{name}"] = ModuleType(f"torch2trt.{name}")
            vars(inner).update(public)
            setattr(module, name, inner)
        vars(module).update(public, __all__=ours.__all__)  # `torch2trt.torch2trt` is the function, as in the original


class _RtxAsTensorrt:
    """Finds TensorRT-RTX as `tensorrt`. It is the last finder, so it is asked only where that is not installed."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        has_rtx = name == "tensorrt" and find_unhooked("tensorrt_rtx")
        return ModuleSpec(name, self) if has_rtx else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """An ordinary module will do, as it is replaced."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules["tensorrt"] = import_module("tensorrt_rtx")


def install() -> None:
    """Makes `import torch2trt` give trtsafe's. Call it before anything imports torch2trt.

    Where only TensorRT-RTX is installed, `import tensorrt` then gives that, as such scripts import both.
    """
    imported = sys.modules.get("torch2trt")
    if imported and not isinstance(getattr(imported, "__loader__", None), _Finder):
        raise TrtsafeError("torch2trt is imported already. Call install() before whatever imports it.")
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
        sys.meta_path.append(_RtxAsTensorrt())
