"""Rewrites the attention of a small image batch so that TensorRT 8.6 needs the fewest and fastest kernels."""

from __future__ import annotations

import numpy as np

from ..onnx import graphs
from ..onnx.source import ONNX_TYPES
from .graph_pass import GraphPass

_MOST_IMAGES, _MOST_TOKENS = 8, 256  # with some 200 tokens, it is faster for 1 and 8 images, and not for 32


def unpack(graph_pass: GraphPass) -> None:
    """Slices a packed QKV projection along its features, and scales after the matmul, which saves a copy.

    It also adds a mask of zeros, since the kernel for masked attention is the quicker one.
    """
    types = graphs.types(graph_pass.flow.source.model)
    for node in graph_pass.each_node():
        # In fp16, the unscaled matmul would overflow sooner.
        is_wide = types.get(node.output[0]) == ONNX_TYPES["float32"]
        weights = graph_pass.maker(node.input[0], "Softmax") if is_wide and node.op_type == "MatMul" else None
        scores = weights and graph_pass.maker(weights.input[0], "MatMul")
        if not (weights and scores):
            graph_pass.keep(node)
            continue
        (left, left_scale), (right, right_scale) = (_before_scaling(graph_pass, name) for name in scores.input)
        unturned = graph_pass.before_transpose(right, [0, 1, 3, 2])
        queries = _split_again(graph_pass, left)
        keys = unturned and _split_again(graph_pass, unturned)
        values = _split_again(graph_pass, node.input[1])
        if not (queries and keys and values):
            graph_pass.keep(node)  # the unused slices are dropped
            continue
        product = graph_pass.add("MatMul", queries, graph_pass.add("Transpose", keys, perm=[0, 1, 3, 2]))
        scaled = graph_pass.add("Mul", product, graph_pass.constant(left_scale * right_scale, np.float32))
        mask = graph_pass.constant(np.zeros((1, 1, 1, graph_pass.shapes[right][3])), np.float32)
        inputs = graph_pass.keep_on(weights, [graph_pass.add("Add", scaled, mask)]), values
        graph_pass.keep(node).input[:] = inputs


def _before_scaling(graph_pass: GraphPass, name: str) -> tuple[str, float]:
    """Returns a value as it was before it was multiplied by a constant number, and that number, or else 1."""
    scaling = graph_pass.maker(name, "Mul")
    factor = scaling and graph_pass.flow.known.get(scaling.input[1])
    if scaling and factor and list(factor.dims) in ([], [1]):
        return scaling.input[0], graph_pass.flow.source.array(factor).item()
    return name, 1


def _split_again(graph_pass: GraphPass, name: str) -> str | None:
    """Slices heads from `x`, if they are one of `x.reshape(b, n, 3, heads, -1).permute(2, 0, 3, 1, 4).unbind()`."""
    squeeze = graph_pass.maker(name, "Squeeze")
    split = squeeze and graph_pass.maker(squeeze.input[0], "Split")
    by_token = split and len(split.output) == 3 and graph_pass.before_transpose(split.input[0], [2, 0, 3, 1, 4])
    stacking = by_token and graph_pass.maker(by_token, "Reshape")
    if not (squeeze and split and stacking and graph_pass.shapes[split.input[0]] == (3, *graph_pass.shapes[name])):
        return None
    batch, heads, length, width = graph_pass.shapes[name]
    packed, features = stacking.input[0], heads * width
    if graph_pass.shapes[packed] != (batch, length, 3 * features) or batch > _MOST_IMAGES or length > _MOST_TOKENS:
        return None
    start = list(split.output).index(squeeze.input[0]) * features
    part = graph_pass.add("Slice", packed, *(graph_pass.constant([bound]) for bound in (start, start + features, 2)))
    return graph_pass.add("Transpose", graph_pass.reshape(part, batch, length, heads, width), perm=[0, 2, 1, 3])
