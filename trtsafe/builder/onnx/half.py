"""Converts an ONNX graph to fp16 or bf16, or prepares it for the FP16 flag. Inputs and outputs keep their dtypes."""

from __future__ import annotations

from typing import Collection

import numpy as np

from ...foreign import Array, GraphProto, NodeProto, TensorProto
from . import graphs
from .assembly import assemble
from .graphs import Editor, import_onnx
from .source import ONNX_TYPES, Source

LARGEST_HALF = 65504
_FLOAT = ONNX_TYPES["float32"]
_STAY_FP32 = ("Cast", "CastLike", "Shape", "Size", "Range", "CumSum", "RoiAlign", "QuantizeLinear", "DequantizeLinear")


def narrowed(source: Source, precision: str, kept: Collection[str], folder: str) -> Source:
    """Converts the graph, except for the nodes named in `kept`, and for arithmetic on shapes and weights alone."""
    narrowing = _Narrowing(source, precision, kept)
    editor = narrowing.edit(source.model.graph, source.derived(), {})
    return assemble(source, editor, narrowing.weights, folder)


class _Narrowing:
    """Gives each fp32 value an fp16 or bf16 copy where a node can take one.

    `weights` collects the converted constants.
    """

    def __init__(self, source: Source, precision: str, kept: Collection[str]) -> None:
        self.weights: list[TensorProto] = []
        self._source, self._precision, self._kept = source, precision, kept
        self._type = ONNX_TYPES["float16" if precision == "fp16" else "bfloat16"]
        self._types = {
            **source.parsed_types,
            **{name: kind for name, kind in graphs.types(source.model).items() if kind},
        }
        self._dequantized = {node.output[0] for node in source.nodes() if node.op_type == "DequantizeLinear"}

    def edit(
        self, graph: GraphProto, derived: set[str], outer_constants: dict[str, TensorProto], prefix: str = ""
    ) -> Editor:
        """Converts a graph, and those of its loops and branches. Each keeps the types of its inputs and outputs."""
        editor, known = Editor(graph), {**outer_constants, **graphs.constants(graph)}
        duplicates: dict[str, str] = {}

        def duplicate(name: str) -> str:
            if name not in duplicates and name in known:
                duplicates[name] = editor.new_name(self._precision)
                self.weights.append(_narrow_tensor(duplicates[name], self._source.array(known[name]), self._type))
            elif name not in duplicates:
                duplicates[name] = editor.add("Cast", name, to=self._type)
            return duplicates[name]

        for original in graph.node:
            editor.beside = prefix + original.name
            positions = self._narrow_inputs(original, known) if not derived.isdisjoint(original.input) else []
            inputs = [
                duplicate(name) if position in positions else name for position, name in enumerate(original.input)
            ]
            node = editor.keep(original)
            node.input[:] = inputs
            for number, inner in enumerate(() if original.name in self._kept else graphs.subgraphs(node)):
                inside = graphs.derived(inner, (*derived, *(value.name for value in inner.input)))
                self.edit(inner, inside, known, f"{editor.beside}.{number}/").finish()
            for position, name in enumerate(original.output if positions else ()):
                if self._types.get(name) == _FLOAT:
                    node.output[position] = duplicates[name] = editor.new_name(self._precision)
                    editor.add("Cast", duplicates[name], to=_FLOAT, output=name)  # dropped unless something reads it
        return editor

    def _narrow_inputs(self, node: NodeProto, known: dict[str, TensorProto]) -> list[int]:
        """Returns the indices of the inputs to convert. There are none if the node stays as it is."""
        positions = [] if node.name in self._kept else _narrowable_inputs(node, self._types, self._source.opset)
        floats = [node.input[position] for position in positions]
        constants = (self._source.array(known[name]) for name in floats if name in known)
        # What reads a dequantized value runs in int8, unless a cast comes between.
        stays = not self._dequantized.isdisjoint(floats) or (
            self._precision == "fp16" and any(map(is_beyond_fp16, constants))
        )
        return [] if stays else positions


def with_finite_masks(source: Source, kept: Collection[str]) -> Source:
    """Returns a copy whose hugely negative constants fit fp16, unless a node in `kept` reads them.

    With precision flags TensorRT does that itself, except in a refittable plan, where a mask's `0 * -inf` is NaN.
    """
    source = source.copy()
    known = graphs.constants(source.model.graph)
    exact = {id(known.get(name)) for node in source.model.graph.node if node.name in kept for name in node.input}
    for tensor in (tensor for tensor in known.values() if tensor.data_type == _FLOAT and id(tensor) not in exact):
        values = source.array(tensor)
        if values.min(initial=0) < -LARGEST_HALF:
            clamped = np.where(np.isinf(values), values, np.maximum(values, np.float32(-LARGEST_HALF)))
            tensor.CopyFrom(import_onnx().numpy_helper.from_array(clamped, tensor.name))
    return source


def is_beyond_fp16(values: Array) -> bool:
    """Whether fp16 cannot hold some value. A hugely negative scalar is an attention mask's, and may be clamped."""
    beyond = values[np.abs(values) > LARGEST_HALF]
    return bool(np.isfinite(beyond).any()) and not (values.size == 1 and values.item() < 0)


def _narrowable_inputs(node: NodeProto, types: dict[str, int], opset: int) -> list[int]:
    """Returns the indices of a node's fp32 inputs that its operator also takes in fp16."""
    defs = import_onnx().defs
    unknown = not all(types.get(name) for name in (*node.input, *node.output) if name)
    if unknown or node.op_type in _STAY_FP32 or graphs.subgraphs(node) or node.domain:
        return []
    if not defs.has(node.op_type):  # a plugin's
        return []
    try:
        formal = defs.get_schema(node.op_type, opset).inputs
    except defs.SchemaError:  # one from a later opset, which TensorRT takes all the same
        formal = defs.get_schema(node.op_type).inputs
    floats = [position for position, name in enumerate(node.input) if types.get(name) == _FLOAT]
    positions = [position for position in floats if "tensor(float16)" in formal[min(position, len(formal) - 1)].types]
    return [position for position in positions if node.op_type != "Resize" or position == 0]


def _narrow_tensor(name: str, values: Array, kind: int) -> TensorProto:
    if kind == ONNX_TYPES["float16"]:
        bits = np.where(np.isinf(values), values, np.clip(values, -LARGEST_HALF, LARGEST_HALF)).astype("<f2")
    else:  # the upper half, rounded to even, and short of infinity
        whole = np.where(np.isinf(values), values, np.clip(values, -3.38e38, 3.38e38)).astype("<f4").view("<u4")
        bits = ((whole + np.uint32(0x7FFF) + (whole >> 16 & 1)) >> 16).astype("<u2")
    return import_onnx().TensorProto(name=name, data_type=kind, dims=values.shape, raw_data=bits.tobytes())
