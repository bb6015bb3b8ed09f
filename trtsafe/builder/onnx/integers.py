"""Keeps integer inputs from giving plausible but wrong results: outside an embedding table, or beyond int32."""

from __future__ import annotations

from math import prod

import numpy as np

from ...errors import BuildError
from ...foreign import NodeProto
from ...runtime import tensorrt
from . import graphs
from .graphs import Editor, attribute
from .source import FLOATS, ONNX_TYPES, Source

_LARGEST_INPUT = 1 << 18  # what an integer input is taken to reach, as the largest vocabularies do
_CARRIERS = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")
_INT64 = ONNX_TYPES["int64"]
_INTEGERS = {ONNX_TYPES["int32"], _INT64}


def _magnitudes(source: Source, types: dict[str, int]) -> dict[str, float]:
    """Estimates how large each integer that depends on the integer inputs may get. Shape values are ignored."""
    known = graphs.constants(source.model.graph)
    quotients: set[str] = set()
    inputs = (spec.name for spec in source.inputs if types.get(spec.name) in _INTEGERS)
    found = {name: 1.0 if "mask" in name.lower() else float(_LARGEST_INPUT) for name in inputs}

    def magnitude(name: str) -> float:
        if name in known:
            return float(np.abs(source.array(known[name]).astype(float)).max(initial=0))
        return found.get(name, 1)

    for node in source.model.graph.node:
        operands = node.input[1:] if node.op_type == "Where" else node.input[:2]
        if found.keys().isdisjoint(node.input) or types.get(node.output[0]) not in _INTEGERS or node.op_type == "Shape":
            continue
        size = max(found.get(name, 1) for name in node.input)
        if node.op_type in ("Mul", "MatMul") and quotients.isdisjoint(operands):  # a quotient times its divisor fits
            size = prod(map(magnitude, operands))
        elif node.op_type == "Pow":
            size = magnitude(operands[0]) ** min(magnitude(operands[1]), 8)
        elif node.op_type == "ReduceProd":
            size = size**2
        elif node.op_type == "Gather":
            size = magnitude(operands[0])
        if node.op_type == "Div" or (node.op_type == "Cast" and operands[0] in quotients):
            quotients.update(node.output)
        found[node.output[0]] = min(size, 2.0**64)
    return found


def refuse_overflow(source: Source) -> None:
    """Raises for an int64 multiplication that may overflow TensorRT 8's 32 bits.

    One that only computes an index fits.
    """
    graph, types = source.model.graph, graphs.types(source.model)
    magnitudes, computed_with = _magnitudes(source, types), {value.name for value in graph.output}
    for node in reversed(graph.node):
        is_index = node.op_type in ("Add", "Mul") and node.output[0] not in computed_with
        if not is_index:
            computed_with.update(node.input[:1] if node.op_type == "Gather" else graphs.reads(node))
        grows = node.op_type in ("Mul", "MatMul", "Pow", "ReduceProd") and types.get(node.output[0]) == _INT64
        if grows and not is_index and magnitudes.get(node.output[0], 0) >= 2**31:
            raise BuildError(
                f"{tensorrt.title()} computes int64 in 32 bits, so {source.describe(node)} of {source.label} could "
                "overflow. If its results fit, compute it in int32; or use TensorRT 10 or later."
            )


def guard_lookups(source: Source) -> None:
    """Makes an index outside an embedding table give NaN, where TensorRT reads zeros. Raising would need a sync."""
    if not any(spec.dtype in ("int32", "int64") for spec in source.inputs):
        return
    graph, types = source.model.graph, graphs.types(source.model)
    from_inputs = _magnitudes(source, types)

    def is_lookup(node: NodeProto) -> bool:
        return node.op_type in ("Gather", "GatherElements") and node.input[1] in from_inputs

    lookups = {node.name for node in graph.node if is_lookup(node) and types.get(node.input[0]) in FLOATS}
    if not lookups:
        return
    source.embedding_rows = _embedding_rows(source, lookups)
    editor, ranks = Editor(graph), graphs.ranks(source.model)
    for node in graph.node:
        editor.beside = node.name
        if node.name in lookups and ranks.get(node.input[0]) and source.opset >= 13:
            _guard(editor, node, ranks[node.input[0]], types)
        else:
            editor.keep(node)
    editor.finish()


def _embedding_rows(source: Source, lookups: set[str]) -> dict[str, int]:
    """Finds the row count of each embedding table that an input indexes directly.

    Inputs on the host are checked by it.
    """
    graph = source.model.graph
    rows: dict[str, int] = {}
    known, origins = graphs.constants(graph), {spec.name: spec.name for spec in source.inputs}
    zeros = {name for name, value in known.items() if not value.dims and source.array(value) == 0}
    signs = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Less" and node.input[1] in zeros}
    for node in graph.node:
        # trtsafe's export marks negative indices this way.
        is_marked_negative = node.op_type == "Where" and signs.get(node.input[0]) == node.input[2]
        carried = node.input[2] if is_marked_negative else node.input[0] if node.op_type in _CARRIERS else None
        if carried in origins:
            origins[node.output[0]] = origins[carried]
        if node.name in lookups and node.input[1] in origins and node.input[0] in known:
            rows[origins[node.input[1]]] = known[node.input[0]].dims[attribute(node, "axis", 0)]
    return rows


def _guard(editor: Editor, node: NodeProto, rank: int, types: dict[str, int]) -> None:
    """Adds one lookup, with NaN for each index that lies outside the table."""
    add, (table, index), axis = editor.add, node.input, attribute(node, "axis", 0) % rank
    zero = editor.constant(0, graphs.numpy_type(types[index]))
    size = add("Cast", add("Gather", add("Shape", table), editor.constant(axis)), to=types[index])
    index = add("Where", add("Less", index, zero), add("Add", index, size), index)
    is_valid = add("And", add("Less", index, size), add("Not", add("Less", index, zero)))
    safe = add("Where", is_valid, index, zero)
    lookup = editor.keep(node)
    lookup.input[1], lookup.output[0] = safe, editor.new_name("rows")
    if node.op_type == "Gather" and axis < rank - 1:
        is_valid = add("Unsqueeze", is_valid, editor.constant(range(axis + 1 - rank, 0)))
    nan = add("Cast", editor.constant(np.nan, np.float32), to=types[table])
    add("Where", is_valid, lookup.output[0], nan, output=node.output[0])
