"""Makes an attention mask cost as little as it can."""

from __future__ import annotations

import numpy as np

from ...foreign import NodeProto
from ..onnx.graphs import attribute
from ..onnx.source import ONNX_TYPES
from .draft import ELEMENTWISE, Draft


def leave_out_repeats(draft: Draft) -> None:
    """Computes on a value before it is expanded. Attention then reads one row of a padding mask, not a square."""
    shapes = draft.shapes
    short: dict[str, str] = {}  # for a value, a smaller one that broadcasts to it
    for node in draft.each_node():
        result, inputs = node.output[0], [short.get(name, name) for name in node.input]
        if inputs == node.input or not _ignores_repeats(draft, node, inputs):
            draft.keep(node)
            smaller = inputs[0] if node.op_type == "Expand" else _without_repeats(draft, result)
            if smaller:
                short[result] = smaller
            continue
        operands = filter(None, inputs[:1] if node.op_type == "ReduceMax" else inputs)
        spread = np.broadcast_shapes(*(shapes[name] for name in operands))
        shape = tuple(map(min, spread, shapes[result][len(shapes[result]) - len(spread) :]))
        if shape == shapes[result]:
            draft.keep(node).input[:] = inputs
        else:
            short[result] = draft.keep_on(node, inputs)
            shapes[short[result]] = shape
            draft.add("Expand", short[result], draft.constant(shapes[result]), output=result)  # dropped unless read


def _ignores_repeats(draft: Draft, node: NodeProto, inputs: list[str]) -> bool:
    if node.op_type != "ReduceMax":
        return node.op_type in ELEMENTWISE
    return attribute(node, "keepdims", 1) and len(draft.shapes[inputs[0]]) == len(draft.shapes[node.input[0]])


def _without_repeats(draft: Draft, name: str) -> str | None:
    """Returns a single value for a constant of booleans that are all the same."""
    tensor = draft.flow.known.get(name)
    values = draft.flow.source.array(tensor) if tensor and tensor.data_type == ONNX_TYPES["bool"] else None
    if values is None or values.size < 2 or values.any() != values.all():
        return None
    single = draft.constant(np.full((1,) * values.ndim, values.all()), bool)
    draft.shapes[single] = (1,) * values.ndim
    return single


def zero_rows_after_the_projection(draft: Draft) -> None:
    """Moves our attention's zeroing of masked rows past the projection, where it needs no kernel of its own."""
    for node in draft.each_node():
        is_layer = node.op_type == "MatMul" and len(draft.shapes[node.input[1]]) == 2
        joined = draft.maker(node.input[0], "Reshape") if is_layer else None
        by_head = joined and draft.before_transpose(joined.input[0], [0, 2, 1, 3])
        zeroed = by_head and draft.maker(by_head, "Mul")
        if not (zeroed and _scales_whole_rows(draft, zeroed, node)):
            draft.keep(node)
            continue
        (heads, factor), (batch, length, width) = zeroed.input, draft.shapes[node.input[0]]
        tokens = draft.reshape(draft.add("Transpose", heads, perm=[0, 2, 1, 3]), batch, length, width)
        if np.prod(draft.shapes[factor]) > 1:
            factor = draft.reshape(draft.add("Expand", factor, draft.constant((batch, 1, length, 1))), batch, length, 1)
        else:
            factor = draft.reshape(factor, 1)
        draft.add("Mul", draft.keep_on(node, [tokens, node.input[1]]), factor, output=node.output[0])


def _scales_whole_rows(draft: Draft, scaling: NodeProto, projection: NodeProto) -> bool:
    """Whether a product with the heads has one factor for all that a token gives to the projection."""
    batch, heads, length, width = shape = draft.shapes[scaling.output[0]]
    scaled, factor = (draft.shapes[name] for name in scaling.input)
    rows = batch, 1, length, 1
    is_by_token = draft.shapes[projection.input[0]] == (batch, length, heads * width)
    return is_by_token and scaled == shape and np.broadcast_shapes(factor, rows) == rows
