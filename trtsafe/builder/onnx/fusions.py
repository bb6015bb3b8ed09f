"""Rewrites arithmetic into equivalent forms that TensorRT runs faster, or fuses correctly."""

from __future__ import annotations

import os

import numpy as np

from ...foreign import Array, NodeProto
from ...runtime import tensorrt
from . import graphs
from .flow import Flow
from .graphs import Editor, attribute
from .source import FLOATS, Source

_LAYERS = ("MatMul", "Gemm", "Conv")


def rearrange(source: Source, folder: str) -> None:
    """Edits the graph in place. It may write files only in `folder`."""
    _merge_adapters(source, folder)
    if tensorrt.is_before(9):
        _scale_packed_queries(source)


def _merge_adapters(source: Source, folder: str) -> None:
    """Merges `layer(x) + up(down(x)) * scale` into one layer. A LoRA then costs no time, and can be refitted."""
    flow = Flow(source)
    sums = (node for node in flow.graph.node if node.op_type == "Add")
    dropped = [flow.bypass(node) for node in sums if _merge(flow, node.input[0], node.input[1], folder)]
    if not dropped:
        return
    for cast in (node for node in flow.graph.node if node.op_type == "Cast"):  # PEFT ends each of its layers in one
        layer = flow.sole(cast.input[0], "Add", *_LAYERS)
        weight_types = {flow.known[name].data_type for name in layer.input if name in flow.known} if layer else set()
        if weight_types == {attribute(cast, "to")}:
            dropped.append(flow.bypass(cast))
    editor = Editor(flow.graph)
    for node in (node for node in flow.graph.node if node.name not in dropped):
        editor.keep(node)
    editor.finish()
    graphs.drop_unused_weights(flow.graph)


def _merge(flow: Flow, base: str, addition: str, folder: str) -> bool:
    """Adds an adapter's `up @ down` to its layer's weight, if these two values are a layer's and its adapter's."""
    base, addition = flow.before_casts(base), flow.before_casts(addition)
    scaling, bias = flow.sole(addition, "Mul"), flow.sole(base, "Add")
    scale = flow.scalar(scaling.input[1]) if scaling else 1.0
    up = flow.sole(scaling.input[0] if scaling else addition, *_LAYERS)
    down = up and flow.sole(up.input[0], *_LAYERS)
    varying = [name for name in bias.input if name not in flow.known] if bias else [base]
    layer = flow.sole(varying[0], *_LAYERS) if len(varying) == 1 else None
    if not (layer and down and scale is not None and _are_a_layer_and_its_adapter(flow, layer, down, up)):
        return False
    tensor, source = flow.known[layer.input[1]], flow.source
    if tensor.data_location and os.path.dirname(str(source.path)) != folder:  # the file is the user's
        return False
    weight = source.array(tensor)
    merged = _as_matrix(flow, layer) + scale * (_as_matrix(flow, down) @ _as_matrix(flow, up))
    source.overwrite(tensor, (merged.T if graphs.has_outputs_first(layer) else merged).astype(weight.dtype))
    return True


def _are_a_layer_and_its_adapter(flow: Flow, layer: NodeProto, down: NodeProto, up: NodeProto) -> bool:
    """Whether `up(down(x))` takes the layer's input, and `up @ down` has the shape of the layer's weight."""

    def settings(node: NodeProto) -> dict[str, list[float]]:
        """Returns the attributes that are not the defaults. A transposed weight is allowed for."""
        defaults = {"group": [1], "alpha": [1], "beta": [1], "transA": [0], "transB": [0, 1], "pads": [0]}
        values = {item.name: np.ravel(attribute(node, item.name)).tolist() for item in node.attribute}
        return {name: items for name, items in values.items() if not set(items) <= set(defaults.get(name, [1]))}

    nodes, weight = (layer, down, up), layer.input[1]
    if not all(node.input[1] in flow.known and len(flow.known[node.input[1]].dims) > 1 for node in nodes):
        return False
    shapes = [_as_matrix_shape(flow, node) for node in nodes]
    return (
        flow.before_casts(layer.input[0], only_sole=False) == flow.before_casts(down.input[0], only_sole=False)
        and flow.readers[weight] == 1
        and flow.known[weight].name == weight
        and flow.known[weight].data_type in FLOATS
        and len(down.input) == len(up.input) == 2
        and len({(node.op_type == "Conv", len(flow.known[node.input[1]].dims)) for node in nodes}) == 1
        and (layer.op_type == "Conv" or len(flow.known[weight].dims) == 2)
        and shapes[0] == (shapes[1][0], shapes[2][1])
        and shapes[1][1] == shapes[2][0]
        and settings(layer) == settings(down)
        and settings(layer).keys() <= {"kernel_shape", "strides", "dilations", "pads"}
        and not settings(up)
    )


def _as_matrix_shape(flow: Flow, layer: NodeProto) -> tuple[int, int]:
    """Returns the numbers of a layer's input and output features."""
    first, *rest = flow.known[layer.input[1]].dims
    return (int(np.prod(rest)), first) if graphs.has_outputs_first(layer) else (first, int(np.prod(rest)))


def _as_matrix(flow: Flow, layer: NodeProto) -> Array:
    weight = flow.source.array(flow.known[layer.input[1]]).astype(np.float32)
    return weight.reshape(len(weight), -1).T if graphs.has_outputs_first(layer) else weight


def _scale_packed_queries(source: Source) -> None:
    """Turns `q @ k * scale` into `(q * scale) @ k`.

    TensorRT 8.6.0 can misread queries that go straight from a packed QKV projection into their matmul.
    """
    flow = Flow(source)
    editor, scalings = Editor(flow.graph), {}
    for node in flow.graph.node:
        product = node.op_type in ("Mul", "Div") and flow.scalar(node.input[1]) and flow.sole(node.input[0], "MatMul")
        if product and product.input[1] not in flow.known and _is_picked(flow, product.input[0]):
            scalings[node.name] = product
    for node in flow.graph.node if scalings else ():
        editor.beside = node.name
        if node.name in scalings:
            queries, keys = scalings[node.name].input
            editor.add("MatMul", editor.add(node.op_type, queries, node.input[1]), keys, output=node.output[0])
        else:
            editor.keep(node)
    if scalings:
        editor.finish()


def _is_picked(flow: Flow, name: str) -> bool:
    """Whether a value is one slice of a stacked tensor, transposed or not."""
    maker = flow.makers.get(name)
    if maker is not None and maker.op_type == "Transpose":
        return _is_picked(flow, maker.input[0])
    return maker is not None and maker.op_type in ("Squeeze", "Gather")
