"""Serves `import torch2trt`, and its submodules, from ours. Nothing heavy is imported until then."""

from __future__ import annotations

import sys
from collections import defaultdict
from enum import IntEnum
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

from ..errors import TrtsafeError
from ..hook import find_unhooked

VARIABLE = "TRTSAFE_TORCH2TRT"
_SUBMODULES = """
    calibration converters dataset dataset_calibrator flatten_module flattener misc_utils module_test torch2trt
    trt_module utils version_utils
"""
_NAMES = {
    "calibration": "DEFAULT_CALIBRATION_ALGORITHM DatasetCalibrator",
    "convert": "SizeWrapper torch2trt trt",
    "converters": "CONVERTERS MODULE_TESTS add_module_test get_arg get_conversion_context tensorrt_converter",
    "dataset": "Dataset DatasetRecorder FolderDataset ListDataset TensorBatchDataset",
    "flattener": "Flatten Flattener Unflatten",
    "helpers": """
        Version check_torch_dtype default_input_names default_output_names device_type_str get_module_qualname
        infer_dynamic_axes torch_device_from_trt torch_device_to_trt torch_dim_resolve_negative torch_dim_to_trt_axes
        torch_dtype_from_trt torch_dtype_to_trt torch_version trt_int_dtype trt_network_to_dot_graph trt_num_inputs
        trt_num_outputs trt_version
    """,
    "module": "TRTModule wrap",
}
_ALGORITHMS = ("LEGACY_CALIBRATION", "ENTROPY_CALIBRATION", "ENTROPY_CALIBRATION_2", "MINMAX_CALIBRATION")


def public_names() -> dict[str, object]:
    """Returns all that torch2trt's modules offer. Scripts also rely on `import *` to bring what those import."""
    homes = {home: __import__(home, globals(), level=1) for home in _NAMES}
    own = {name: getattr(homes[home], name) for home, names in _NAMES.items() for name in names.split()}
    imported = {name: import_module(name) for name in ("copy", "importlib", "io", "torch")}
    others = {"defaultdict": defaultdict, "install": install, "np": import_module("numpy")}
    return {**own, **homes["converters"].LAYER_BUILDERS, **imported, **others}


def with_calibration_names(trt: ModuleType) -> Any:
    """Gives TensorRT 11 and TensorRT-RTX the `CalibrationAlgoType` that they lack. Scripts name it even in fp32."""
    if not hasattr(trt, "CalibrationAlgoType"):
        vars(trt)["CalibrationAlgoType"] = IntEnum("CalibrationAlgoType", _ALGORITHMS, module=trt.__name__, start=0)
    return trt


class _Finder:
    """Finds `torch2trt` and its modules, and gives each of them all our names."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        is_ours = name == "torch2trt" or name.startswith("torch2trt.converters.")
        return ModuleSpec(name, self, is_package=True) if is_ours else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """An ordinary module will do."""

    def exec_module(self, module: ModuleType) -> None:
        from .converters import built_in_converter

        names = public_names()
        names.update(__all__=list(names), __getattr__=built_in_converter)
        for name in _SUBMODULES.split() if module.__name__ == "torch2trt" else ():
            inner = module_from_spec(ModuleSpec(f"torch2trt.{name}", None, is_package=True))
            sys.modules[inner.__name__] = vars(module)[name] = inner
            vars(inner).update(names)
        vars(module).update(names)  # `torch2trt.torch2trt` is the function, as in the original


class _RtxAsTensorrt:
    """Finds TensorRT-RTX as `tensorrt`. It is the last finder, so it is asked only where that is not installed."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        has_rtx = name == "tensorrt" and find_unhooked("tensorrt_rtx")
        return ModuleSpec(name, self) if has_rtx else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """An ordinary module will do, as it is replaced."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules["tensorrt"] = with_calibration_names(import_module("tensorrt_rtx"))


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
