"""Computes only one token in the last layers if only that one is read, such as a classifier's class token."""

from __future__ import annotations

from typing import NamedTuple

from ...foreign import NodeProto
from ..onnx import graphs
from ..onnx.graphs import attribute
from .graph_pass import ELEMENTWISE, GraphPass

_MANY_TOKENS = 2048  # with fewer, a layer takes about as long for all as for one


class Token(NamedTuple):
    """A position along one axis of a value. The axis counts from the end, so that it survives broadcasting."""

    axis: int
    position: int


def drop(graph_pass: GraphPass) -> None:
    tokens = _sole_tokens(graph_pass)
    for node in graph_pass.each_node():
        inputs, token = list(node.input), tokens.get(node.output[0])
        for index, (axis, position) in _needed_tokens(graph_pass, node, token).items():
            if inputs[index] not in tokens:
                axis += len(graph_pass.shapes[inputs[index]])
                inputs[index] = graph_pass.add("Gather", inputs[index], graph_pass.constant([position]), axis=axis)
        if token and node.op_type == "Reshape":
            shape = list(graph_pass.shapes[node.output[0]])
            shape[token.axis] = 1
            inputs[1] = graph_pass.constant(shape)
        if node.op_type == "Gather" and inputs[0] in tokens:
            inputs[1] = graph_pass.constant(0)
        graph_pass.keep(node).input[:] = inputs


def _sole_tokens(graph_pass: GraphPass) -> dict[str, Token]:
    """Finds the values of which only one token has to be computed, each with that token."""
    needs: dict[str, set[Token | None]] = {value.name: {None} for value in graph_pass.graph.output}  # None is all
    tokens: dict[str, Token] = {}
    for node in reversed(graph_pass.graph.node):
        token, *others = needs.get(node.output[0], {None})
        needed = {} if others else _needed_tokens(graph_pass, node, token)
        if needed and token:
            tokens[node.output[0]] = token
        if picked := _picked_token(graph_pass, node):
            needed = {0: picked}
        for index, name in enumerate(graphs.reads(node)):
            needs.setdefault(name, set()).add(needed.get(index))
    return tokens


def _picked_token(graph_pass: GraphPass, node: NodeProto) -> Token | None:
    """Returns the token that a node reads, if it is `x[:, i]` on a large batch of tokens."""
    if node.op_type != "Gather" or not graph_pass.may_change(node) or attribute(node, "axis") != 1:
        return None
    shape, index = graph_pass.shapes[node.input[0]], graph_pass.flow.scalar(node.input[1])
    is_large = len(shape) == 3 and shape[0] * shape[1] >= _MANY_TOKENS
    return Token(-2, int(index) % shape[1]) if is_large and index is not None else None


def _needed_tokens(graph_pass: GraphPass, node: NodeProto, token: Token | None) -> dict[int, Token]:
    """Returns, by index, the inputs of which one token is enough to compute this token of a node's output."""
    if not (token and graph_pass.may_change(node) and len(node.output) == 1):
        return {}
    shapes, result = [graph_pass.shapes.get(name, ()) for name in node.input], graph_pass.shapes[node.output[0]]
    axis, rank = token.axis, len(result)
    if node.op_type in ELEMENTWISE:
        return {index: token for index, shape in enumerate(shapes) if len(shape) >= -axis and shape[axis] > 1}
    if node.op_type == "Transpose" and (order := attribute(node, "perm")):
        return {0: token._replace(axis=order[axis] - rank)}
    if node.op_type == "Reshape" and shapes[0][: rank + axis + 1] == result[: rank + axis + 1]:
        return {0: token._replace(axis=rank + axis - len(shapes[0]))}
    if node.op_type == "MatMul":
        return {0: token} if axis == -2 and min(map(len, shapes)) > 1 else {}
    if node.op_type in ("LayerNormalization", "Softmax") and attribute(node, "axis", -1) in (-1, rank - 1):
        return {0: token} if axis < -1 and all(len(shape) < 2 for shape in shapes[1:]) else {}
    return {}
