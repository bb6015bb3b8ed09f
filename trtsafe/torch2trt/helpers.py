"""torch2trt's small public functions: for versions, types, devices, axes and names."""

from __future__ import annotations

import operator
from importlib import import_module
from types import ModuleType
from typing import Any, Callable, Sequence

import numpy as np
from packaging import version

from ..foreign import DataType, DType, ICudaEngine, INetworkDefinition, TorchDevice
from ..optional import torch
from ..runtime import dtypes, tensorrt

trt = tensorrt.bindings()


def _by_version(compare: Callable[[Any, Any], bool]) -> Callable[[str, object], bool]:
    return lambda own, other: compare(version.parse(str(own)), version.parse(str(other)))


class Version(str):
    """Text, as torch2trt 0.3 to 0.5.0 give it, that compares as a version, as their later source does."""

    __lt__, __le__, __gt__, __ge__ = map(_by_version, (operator.lt, operator.le, operator.gt, operator.ge))

    def __getattr__(self, name: str) -> object:
        """Gives `major`, `minor` and the like."""
        return getattr(version.parse(str(self)), name)


def trt_version() -> Version:
    return Version(trt.__version__)


def torch_version() -> Version:
    return Version(torch.__version__)


def trt_int_dtype() -> type:
    """Returns the type of TensorRT's shape tensors."""
    return np.int32 if tensorrt.is_before(10) else np.int64


def torch_dtype_from_trt(dtype: DataType) -> DType:
    return dtypes.for_torch(dtypes.from_tensorrt(dtype))


def torch_dtype_to_trt(dtype: DType) -> DataType:
    for candidate in trt.DataType.__members__.values():
        if dtypes.from_tensorrt(candidate) == dtypes.name_of(dtype):
            return candidate
    raise TypeError(f"{tensorrt.title()} has no {dtype}.")


def torch_device_to_trt(device: TorchDevice) -> object:
    return trt.TensorLocation.DEVICE if device.type == "cuda" else trt.TensorLocation.HOST


def torch_device_from_trt(device: object) -> TorchDevice:
    return torch.device("cuda" if device == trt.TensorLocation.DEVICE else "cpu")


def device_type_str(device_type: Any) -> str:
    return device_type.name


def trt_num_inputs(engine: ICudaEngine) -> int:
    names = map(engine.get_tensor_name, range(engine.num_io_tensors))
    return sum(engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT for name in names)


def trt_num_outputs(engine: ICudaEngine) -> int:
    return engine.num_io_tensors - trt_num_inputs(engine)


def _as_tuple(dim: int | tuple[int, ...]) -> tuple[int, ...]:
    return dim if isinstance(dim, tuple) else (dim,)


def torch_dim_resolve_negative(dim: int | tuple[int, ...], ndim: int) -> tuple[int, ...]:
    return tuple(axis % ndim for axis in _as_tuple(dim))


def torch_dim_to_trt_axes(dim: int | tuple[int, ...]) -> int:
    """Returns TensorRT's bit mask for some axes."""
    return sum(1 << axis for axis in set(_as_tuple(dim)))


def check_torch_dtype(*tensors: object) -> DType:
    """Returns the one dtype of the tensors among its arguments."""
    found = {tensor.dtype for tensor in tensors if isinstance(tensor, torch.Tensor)}
    if len(found) != 1:
        raise AssertionError(f"The tensors must have one dtype, and have {found or 'none'}.")  # as torch2trt's does
    return found.pop()


def default_input_names(num_inputs: int) -> list[str]:
    return [f"input_{index}" for index in range(num_inputs)]


def default_output_names(num_outputs: int) -> list[str]:
    return [f"output_{index}" for index in range(num_outputs)]


def infer_dynamic_axes(
    min_shapes_flat: Sequence[Sequence[int]], max_shapes_flat: Sequence[Sequence[int]]
) -> list[list[int]]:
    ranges = zip(min_shapes_flat, max_shapes_flat)
    return [[axis for axis, (low, high) in enumerate(zip(*ends)) if low != high] for ends in ranges]


def get_module_qualname(name: str) -> tuple[ModuleType, str, str]:
    """Splits a dotted name into the longest module that imports, that module's name, and the rest."""
    words = name.split(".")
    for count in range(len(words) - 1, 0, -1):
        try:
            return import_module(".".join(words[:count])), ".".join(words[:count]), ".".join(words[count:])
        except ImportError:
            continue
    raise RuntimeError(f"No module in {name!r} can be imported.")


def trt_network_to_dot_graph(network: INetworkDefinition) -> Any:
    """Draws a network's layers, inputs and outputs. It needs the package `graphviz`."""
    graph = import_module("graphviz").Digraph(comment="Network")
    layers = list(map(network.get_layer, range(network.num_layers)))
    makers = {layer.get_output(index).name: layer.name for layer in layers for index in range(layer.num_outputs)}
    edges = [(layer.get_input(index), layer.name) for layer in layers for index in range(layer.num_inputs)]
    edges += [(tensor, tensor.name) for tensor in map(network.get_output, range(network.num_outputs))]
    for tensor, reader in edges:
        if tensor is not None:
            graph.edge(makers.get(tensor.name, tensor.name), reader, label=str(tensor.shape))
    return graph
