"""Starts TensorRT's builder, and has its parser read a graph into a network."""

from __future__ import annotations

import os
import sys
import weakref

import numpy as np

from ...errors import BuildError
from ...foreign import IBuilder, INetworkDefinition, OnnxParser, ParserError
from ...loader.activation import status
from ...loader.problems import BUILDER
from ...runtime import dtypes, tensorrt
from ..onnx import graphs, rewrite
from ..onnx.source import ONNX_TYPES, Source
from . import precision

_ADVICE = {
    "NonZero": "this TensorRT has no indexing by a mask, nor nonzero(). Keep the shape with torch.where or topk.",
    "Unique": "TensorRT has no unique(). Do that step outside, as trtsafe.compile would.",
    "TopK": "TensorRT's TopK needs a fixed k of at most 3,840. Use topk() instead of a full sort.",
    "If": "TensorRT cannot build this branch on the input. Do that step outside, as trtsafe.compile would. It says: {}",
    "SequenceAt": "TensorRT has no lists whose length depends on the input. Index a stacked tensor instead.",
}
_first_builder: list[IBuilder] = []


def create_builder() -> IBuilder:
    """Starts a builder, or says why it cannot start."""
    with tensorrt.CapturedLog() as log:
        try:
            builder = tensorrt.bindings().Builder(tensorrt.logger())
        except TypeError as error:  # how the bindings report a null result
            known = "".join(f"\n{problem}" for problem in status().blocking(BUILDER))
            raise BuildError(f"TensorRT's builder cannot start. {log}{known}") from error
    if not _first_builder:  # while one builder is alive, the next starts at once instead of in seconds
        _first_builder.append(tensorrt.keep_forever(builder))
    return builder


def create_network(builder: IBuilder, strongly_typed: bool) -> INetworkDefinition:
    kinds = tensorrt.bindings().NetworkDefinitionCreationFlag
    flag = getattr(kinds, "STRONGLY_TYPED" if strongly_typed else "EXPLICIT_BATCH", None)
    return builder.create_network(0 if flag is None else 1 << int(flag))


def parse(builder: IBuilder, source: Source) -> INetworkDefinition:
    """Reads a graph into a new network. That keeps its parser, which owns the weights, alive."""
    network = create_network(builder, precision.is_strongly_typed(source))
    parser, data = tensorrt.bindings().OnnxParser(network, tensorrt.logger()), rewrite.for_old_parser(source)
    if tensorrt.native_instance_norm() is not None:
        parser.set_flag(tensorrt.native_instance_norm())
    with tensorrt.CapturedLog() as log:
        try:
            parsed = _parse_with_files(parser, data, source) if source.external_files else parser.parse(data)
        except Exception as error:  # as when it cannot open a library of plugins
            raise BuildError(f"{tensorrt.title()} cannot read {source.label}: {error}") from error
    if not parsed:
        faults = [_describe(parser.get_error(index), source) for index in range(parser.num_errors)]
        lines = [f"{tensorrt.title()} cannot read {source.label}:", *(faults[:5] or [str(log)])]
        raise BuildError("\n  ".join([*lines, *_unsupported_operators(parser, source)]))
    return network


def _unsupported_operators(parser: OnnxParser, source: Source) -> list[str]:
    """Names each operator that the parser does not know, if there are several. It may stop at the first."""
    defs = graphs.import_onnx().defs
    operators = {node.op_type for node in source.nodes() if defs.has(node.op_type, node.domain)}
    lacking = sorted(operator for operator in operators if not parser.supports_operator(operator))
    return [f"In all, it lacks the operators {', '.join(lacking)}."] if lacking[1:] else []


def _parse_with_files(parser: OnnxParser, data: bytes, source: Source) -> bool:
    """Parses a model with external data.

    On Windows the parser opens files by the ANSI code page, and holds on to them. Newer ones take memory instead.
    """
    if not hasattr(parser, "load_initializer"):
        return parser.parse(data, _for_narrow_calls(str(source.path)))
    external = (tensor for tensor in source.model.graph.initializer if tensor.data_location)
    arrays = {tensor.name: np.frombuffer(source.external_bytes(tensor), np.uint8) for tensor in external}
    weakref.finalize(parser, arrays.clear)  # they have to outlive it
    return (
        parser.load_model_proto(data, source.path)
        and all(parser.load_initializer(name, array.ctypes.data, array.size) for name, array in arrays.items())
        and parser.parse_model_proto()
    )


def _for_narrow_calls(path: str) -> bytes:
    """Encodes a path for the parser's narrow-character C API."""
    try:
        return path.encode("mbcs") if sys.platform == "win32" else os.fsencode(path)
    except UnicodeEncodeError:
        raise BuildError(
            f"its parser cannot open files beside {path}, whose name lies outside the system's code page. Move the "
            "model, or set TEMP, to a folder with a plain name."
        ) from None


def learn_missing_types(source: Source) -> None:
    """Asks TensorRT's parser for the dtypes that ONNX cannot infer, such as those after a plugin."""
    known = graphs.types(source.model)
    if source.parsed_types or all(known.get(name) for node in source.nodes() for name in node.output if name):
        return
    network = parse(create_builder(), source)
    for layer in map(network.get_layer, range(network.num_layers)):
        for tensor in filter(None, map(layer.get_output, range(layer.num_outputs))):
            source.parsed_types[tensor.name] = ONNX_TYPES.get(dtypes.from_tensorrt(tensor.dtype), 0)


def _describe(error: ParserError, source: Source) -> str:
    """Describes one of the parser's errors by the user's layer names, with advice where there is some."""
    nodes = source.model.graph.node
    if hasattr(error, "node_name") and error.node_name():
        name, operator = error.node_name(), error.node_operator()
    elif 0 <= error.node() < len(nodes):
        name, operator = nodes[error.node()].name or f"number {error.node()}", nodes[error.node()].op_type
    else:
        return error.desc()
    node = next((node for node in nodes if node.name == name), None)
    where = source.describe(node) if node else f"node {source.plain_name(name)!r} ({operator})"
    if operator in _ADVICE:
        return f"{where}: {_ADVICE[operator].format(error.desc())}"
    if "plugin" in error.desc().lower() or error.desc() == "false":  # which is all that it says of one that it lacks
        return f"{where}: operator {operator} is not supported. Rewrite it, or name a library in plugins=."
    return f"{where}: {error.desc()}"
