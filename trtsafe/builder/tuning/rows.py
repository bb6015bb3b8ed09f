"""Treats a transformer's tokens as the rows of one matrix, in the layers that process each token independently."""

from __future__ import annotations

from math import prod

from ...foreign import NodeProto
from ..onnx import graphs
from ..onnx.graphs import attribute
from .graph_pass import ELEMENTWISE, GraphPass

_MANY_ROWS = 2048  # with fewer, a layer takes about as long for all as for one


def embed_patches(graph_pass: GraphPass) -> None:
    """Turns a patch-embedding convolution into a matmul. TensorRT's kernels for that convolution are slow."""
    for node in graph_pass.each_node():
        is_turned = node.op_type == "Transpose" and attribute(node, "perm") == [0, 2, 1]
        joined = graph_pass.maker(node.input[0], "Reshape") if is_turned else None
        layer = joined and graph_pass.maker(joined.input[0], "Conv")
        if not (layer and _cuts_patches(graph_pass, layer, graph_pass.shapes[node.output[0]])):
            graph_pass.keep(node)
            continue
        image, weight, *bias = filter(None, layer.input)
        (batch, features, down, across), (_, colours, high, wide) = (
            graph_pass.shapes[layer.output[0]],
            graph_pass.shapes[weight],
        )
        grid = graph_pass.reshape(image, batch, colours, down, high, across, wide)
        patches = graph_pass.reshape(
            graph_pass.add("Transpose", grid, perm=[0, 2, 4, 1, 3, 5]), batch, down * across, -1
        )
        tokens = graph_pass.add(
            "MatMul", patches, graph_pass.add("Transpose", graph_pass.reshape(weight, features, -1), perm=[1, 0])
        )
        graph_pass.add("Add" if bias else "Identity", tokens, *bias, output=node.output[0])


def _cuts_patches(graph_pass: GraphPass, layer: NodeProto, tokens: tuple[int, ...]) -> bool:
    """Whether a convolution's windows tile its image, and each of them becomes one of the `tokens`."""
    image, weight, result = (graph_pass.shapes[name] for name in (*layer.input[:2], layer.output[0]))
    return (
        len(image) == 4
        and prod(weight[2:]) > 1
        and attribute(layer, "strides") == list(weight[2:])
        and attribute(layer, "dilations", [1, 1]) == [1, 1]
        and not any(attribute(layer, "pads", ()))
        and image[1:] == (weight[1], result[2] * weight[2], result[3] * weight[3])
        and tokens == (result[0], result[2] * result[3], result[1])
    )


def _operands(graph_pass: GraphPass, node: NodeProto) -> list[int]:
    """Returns the indices of a node's inputs that have tokens, if it computes each token independently."""
    if not graph_pass.may_change(node) or len(node.output) != 1 or len(graph_pass.shapes[node.output[0]]) != 3:
        return []
    ranks = [len(graph_pass.shapes.get(name, ())) for name in node.input]
    if node.op_type == "MatMul":
        return [0] if ranks[1] == 2 else []
    is_norm = node.op_type == "LayerNormalization" and attribute(node, "axis", -1) in (-1, 2)
    return (
        [position for position, rank in enumerate(ranks) if rank > 1] if is_norm or node.op_type in ELEMENTWISE else []
    )


def drop_unread(graph_pass: GraphPass) -> None:
    """Computes only one token in the last layers if only that one is read, such as a classifier's class token."""
    tokens = _sole_tokens(graph_pass)
    for node in graph_pass.each_node():
        inputs = list(node.input)
        for position in _operands(graph_pass, node) if node.output[0] in tokens else ():
            if inputs[position] not in tokens and graph_pass.shapes[inputs[position]][-2] > 1:
                axis = len(graph_pass.shapes[inputs[position]]) - 2
                inputs[position] = graph_pass.add(
                    "Gather", inputs[position], graph_pass.constant([tokens[node.output[0]]]), axis=axis
                )
        if node.op_type == "Gather" and inputs[0] in tokens:
            inputs[1] = graph_pass.constant(0)
        graph_pass.keep(node).input[:] = inputs


def _sole_tokens(graph_pass: GraphPass) -> dict[str, int]:
    """Finds the values of which only one token has to be computed, each with that token."""
    needs: dict[str, set[int | None]] = {value.name: {None} for value in graph_pass.graph.output}  # None stands for all
    tokens: dict[str, int] = {}
    for node in reversed(graph_pass.graph.node):
        token, positions = _picked_token(graph_pass, node), [0]
        if token is None:
            token, *others = needs.get(node.output[0], {None})
            positions = [] if others or token is None else _operands(graph_pass, node)
            if positions and token is not None:
                tokens[node.output[0]] = token
        for position, name in enumerate(graphs.reads(node)):
            needs.setdefault(name, set()).add(
                token if position in positions and graph_pass.shapes[name][-2] > 1 else None
            )
    return tokens


def _picked_token(graph_pass: GraphPass, node: NodeProto) -> int | None:
    """Returns `i`, if the node is `x[:, i]` on a large batch of tokens."""
    if node.op_type != "Gather" or not graph_pass.may_change(node) or attribute(node, "axis") != 1:
        return None
    shape, index = graph_pass.shapes[node.input[0]], graph_pass.flow.scalar(node.input[1])
    is_large = len(shape) == 3 and shape[0] * shape[1] >= _MANY_ROWS
    return int(index) % shape[1] if is_large and index is not None else None


def flatten(graph_pass: GraphPass) -> None:
    """Flattens the batch and token axes into one. Otherwise TensorRT 8.6 takes two kernels for each layer norm."""
    flat: dict[str, str] = {}
    for node in graph_pass.each_node():
        result, inputs, positions = node.output[0], list(node.input), _operands(graph_pass, node)
        rows = graph_pass.shapes[result][:2]
        is_wanted = node.op_type not in ELEMENTWISE or not flat.keys().isdisjoint(inputs)
        if (
            not (positions and is_wanted)
            or rows[0] == 1
            or any(graph_pass.shapes[inputs[position]][:-1] != rows for position in positions)
        ):
            graph_pass.keep(node)
            continue
        for position in positions:
            name = inputs[position]
            inputs[position] = flat[name] = flat.get(name) or graph_pass.reshape(
                name, prod(rows), graph_pass.shapes[name][2]
            )
        flat[result] = graph_pass.keep_on(node, inputs)
        for item in (item for item in graph_pass.nodes[-1].attribute if item.name == "axis"):
            item.i = -1
        graph_pass.reshape(flat[result], *graph_pass.shapes[result], output=result)  # dropped unless read
