"""Puts the precision into the ONNX graph, for the TensorRT versions that have no flags for it."""

from __future__ import annotations

import importlib
import logging
import os
import re
from importlib import import_module
from typing import Any, Sequence

import numpy as np

from ..errors import BuildError, TrtsafeError
from .calibration import Batch
from .settings import Settings
from .source import Source, import_onnx

_FLOAT, _HALF = 1, 10
_LARGEST_HALF = 65504
_QUANTIZED_OPERATORS = ["Conv", "ConvTranspose", "Gemm", "MatMul"]


def library_for(precision: str | None) -> Any:
    name, install = ("modelopt", '"nvidia-modelopt[onnx]"') if precision == "bf16" else ("onnxruntime", "onnxruntime")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise BuildError(
            f"This TensorRT takes its precision from the graph, and {name} converts that to {precision}: "
            f"pip install {install}"
        ) from error


def convert(source: Source, settings: Settings, batches: Sequence[Batch], folder: str) -> Source:
    onnx = import_onnx()
    library_for(settings.precision)
    model = onnx.shape_inference.infer_shapes(source.model)
    taken: set[str] = set()
    for index, node in enumerate(model.graph.node):  # the converters know nodes only by name
        node.name = f"{node.name or node.op_type}_{index}" if not node.name or node.name in taken else node.name
        taken.add(node.name)
    kept = [model.graph.node[index].name for index in source.select(settings.keep_fp32)]
    path = os.path.join(folder, "typed.onnx")
    # ONNX Runtime's advice is for its own users, and logging it would configure the program's root logger.
    root, quiet = logging.getLogger(), logging.NullHandler()
    root.addHandler(quiet)
    try:
        if source.external_files:
            onnx.load_external_data_for_model(model, os.path.dirname(str(source.path)))
        if settings.precision == "int8":
            _to_int8(model, source, kept, batches, settings.calibration_method, path)
        else:
            model = _to_fp16(model, kept) if settings.precision == "fp16" else _to_bf16(model, kept)
            onnx.save(model, path, save_as_external_data=bool(source.external_files), location="typed.data")
    except TrtsafeError:
        raise
    except Exception as error:
        raise BuildError(f"{source.label} cannot be converted to {settings.precision}: {error}") from error
    finally:
        root.removeHandler(quiet)
    return Source.read(path, source.label)


def _to_fp16(model: Any, kept: list[str]) -> Any:
    convert_float_to_float16 = import_module("onnxruntime.transformers.float16").convert_float_to_float16

    graph = model.graph
    too_large = _beyond_fp16(graph)
    blocked = {*kept, *(node.name for node in graph.node if too_large.intersection(node.input))}
    _unshare_constants(graph, blocked)
    original = {node.name for node in graph.node}
    model = convert_float_to_float16(model, keep_io_types=True, disable_shape_infer=True, node_block_list=blocked)

    # The converter passes through fp16 even between two fp32 nodes, where the value would still overflow.
    added = [node for node in model.graph.node if node.op_type == "Cast" and node.name not in original]
    narrowed = {node.output[0]: node.input[0] for node in added if node.attribute[0].i == _HALF}
    for node in added:
        if node.attribute[0].i == _FLOAT:
            node.input[0] = narrowed.get(node.input[0], node.input[0])
    return model


def _constants(graph: Any) -> dict[str, Any]:
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants.update({node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"})
    return {name: tensor for name, tensor in constants.items() if tensor.data_type == _FLOAT}


def _beyond_fp16(graph: Any) -> set[str]:
    """Constants that the converter would clamp. A hugely negative scalar is an attention mask's, and may be."""
    names = set()
    for name, tensor in _constants(graph).items():
        values = import_onnx().numpy_helper.to_array(tensor)
        beyond = np.abs(values) > _LARGEST_HALF
        if np.isfinite(values[beyond]).any() and not (values.size == 1 and values.item() < 0):
            names.add(name)
    return names


def _unshare_constants(graph: Any, blocked: set[str]) -> None:
    """An fp32 node gets constants of its own, which then stay fp32."""
    constants = _constants(graph)
    for node in graph.node:
        for position, name in enumerate(node.input):
            if node.name in blocked and name in constants:
                own = graph.initializer.add()
                own.CopyFrom(constants[name])
                own.name = node.input[position] = f"{node.name}_fp32_{position}"


def _to_bf16(model: Any, kept: list[str]) -> Any:
    convert_to_f16 = import_module("modelopt.onnx.autocast").convert_to_f16

    excluded = [f"^{re.escape(name)}$" for name in kept]
    return convert_to_f16(model, low_precision_type="bf16", keep_io_types=True, nodes_to_exclude=excluded)


def _to_int8(
    model: Any, source: Source, kept: list[str], batches: Sequence[Batch], method: str | None, path: str
) -> None:
    quantization = import_module("onnxruntime.quantization")

    onnx = import_onnx()
    if not any(node.op_type in _QUANTIZED_OPERATORS and node.name not in kept for node in model.graph.node):
        raise BuildError(f"{source.label} has no convolution or matrix product to run in int8.")
    if source.opset < 13:
        model = onnx.version_converter.convert_version(model, 13)  # for scales per channel
    feeds = ({spec.name: array for spec, array in zip(source.inputs, batch)} for batch in batches)

    class Reader(quantization.CalibrationDataReader):  # type: ignore[name-defined]
        def get_next(self) -> Any:
            return next(feeds, None)

    external = bool(source.external_files)
    onnx.save(model, path + ".float", save_as_external_data=external, location="float.data")
    methods = quantization.CalibrationMethod
    quantization.quantize_static(
        path + ".float",
        path,
        Reader(),
        op_types_to_quantize=_QUANTIZED_OPERATORS,
        per_channel=True,
        nodes_to_exclude=kept,
        use_external_data_format=external,
        calibrate_method=methods.Entropy if method in ("entropy", "entropy2") else methods.MinMax,
        extra_options={  # the form that TensorRT takes
            "ActivationSymmetric": True,
            "QuantizeBias": False,
            "AddQDQPairToWeight": True,
            "OpTypesToExcludeOutputQuantization": _QUANTIZED_OPERATORS,
        },
    )
