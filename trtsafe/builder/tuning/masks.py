"""Reduces the cost of attention masks."""

from __future__ import annotations

import numpy as np

from ...foreign import NodeProto
from ..onnx.graphs import attribute
from ..onnx.source import ONNX_TYPES
from .graph_pass import ELEMENTWISE, GraphPass


def leave_out_repeats(graph_pass: GraphPass) -> None:
    """Moves arithmetic ahead of an `Expand`. Attention then reads one row of a padding mask, instead of a square."""
    shapes = graph_pass.shapes
    short: dict[str, str] = {}  # for a value, a smaller one that broadcasts to it
    for node in graph_pass.each_node():
        result, inputs = node.output[0], [short.get(name, name) for name in node.input]
        if inputs == node.input or not _ignores_repeats(graph_pass, node, inputs):
            graph_pass.keep(node)
            smaller = inputs[0] if node.op_type == "Expand" else _without_repeats(graph_pass, result)
            if smaller:
                short[result] = smaller
            continue
        operands = filter(None, inputs[:1] if node.op_type == "ReduceMax" else inputs)
        spread = np.broadcast_shapes(*(shapes[name] for name in operands))
        shape = tuple(map(min, spread, shapes[result][len(shapes[result]) - len(spread) :]))
        if shape == shapes[result]:
            graph_pass.keep(node).input[:] = inputs
        else:
            short[result] = graph_pass.keep_on(node, inputs)
            shapes[short[result]] = shape
            graph_pass.add(
                "Expand", short[result], graph_pass.constant(shapes[result]), output=result
            )  # dropped unless read


def _ignores_repeats(graph_pass: GraphPass, node: NodeProto, inputs: list[str]) -> bool:
    if node.op_type != "ReduceMax":
        return node.op_type in ELEMENTWISE
    return attribute(node, "keepdims", 1) and len(graph_pass.shapes[inputs[0]]) == len(graph_pass.shapes[node.input[0]])


def _without_repeats(graph_pass: GraphPass, name: str) -> str | None:
    """Returns a single value for a constant of booleans that are all the same."""
    tensor = graph_pass.flow.known.get(name)
    values = graph_pass.flow.source.array(tensor) if tensor and tensor.data_type == ONNX_TYPES["bool"] else None
    if values is None or values.size < 2 or values.any() != values.all():
        return None
    single = graph_pass.constant(np.full((1,) * values.ndim, values.all()), bool)
    graph_pass.shapes[single] = (1,) * values.ndim
    return single


def zero_rows_after_the_projection(graph_pass: GraphPass) -> None:
    """Moves the zeroing of fully masked rows after the output projection, where it needs no kernel of its own."""
    for node in graph_pass.each_node():
        is_layer = node.op_type == "MatMul" and len(graph_pass.shapes[node.input[1]]) == 2
        joined = graph_pass.maker(node.input[0], "Reshape") if is_layer else None
        by_head = joined and graph_pass.before_transpose(joined.input[0], [0, 2, 1, 3])
        zeroed = by_head and graph_pass.maker(by_head, "Mul")
        if not (zeroed and _scales_whole_rows(graph_pass, zeroed, node)):
            graph_pass.keep(node)
            continue
        (heads, factor), (batch, length, width) = zeroed.input, graph_pass.shapes[node.input[0]]
        tokens = graph_pass.reshape(graph_pass.add("Transpose", heads, perm=[0, 2, 1, 3]), batch, length, width)
        if np.prod(graph_pass.shapes[factor]) > 1:
            factor = graph_pass.reshape(
                graph_pass.add("Expand", factor, graph_pass.constant((batch, 1, length, 1))), batch, length, 1
            )
        else:
            factor = graph_pass.reshape(factor, 1)
        graph_pass.add("Mul", graph_pass.keep_on(node, [tokens, node.input[1]]), factor, output=node.output[0])


def _scales_whole_rows(graph_pass: GraphPass, scaling: NodeProto, projection: NodeProto) -> bool:
    """Whether a multiplication with the heads has one factor for each token."""
    batch, heads, length, width = shape = graph_pass.shapes[scaling.output[0]]
    scaled, factor = (graph_pass.shapes[name] for name in scaling.input)
    rows = batch, 1, length, 1
    is_by_token = graph_pass.shapes[projection.input[0]] == (batch, length, heads * width)
    return is_by_token and scaled == shape and np.broadcast_shapes(factor, rows) == rows
