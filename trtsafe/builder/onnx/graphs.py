"""Helpers that inspect and edit ONNX graphs."""

from __future__ import annotations

from types import ModuleType
from typing import Any, Callable, Iterable, Iterator, Sequence

import numpy as np

from ...errors import BuildError
from ...foreign import GraphProto, ModelProto, NodeProto, TensorProto, TensorType
from ...runtime import dtypes

PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum")
RECURRENT = ("GRU", "LSTM", "RNN")
_SMALL = 1024


def import_onnx() -> ModuleType:
    try:
        import onnx
    except ModuleNotFoundError as error:
        raise BuildError("Building needs the onnx package: pip install onnx") from error
    return onnx


def numpy_type(kind: int) -> np.dtype[Any]:
    """Returns NumPy's type for one of ONNX's. Before 1.19, onnx has no real one for bf16."""
    onnx = import_onnx()
    return (
        dtypes.for_numpy("bfloat16")
        if kind == onnx.TensorProto.BFLOAT16
        else onnx.helper.tensor_dtype_to_np_dtype(kind)
    )


def is_fp32(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.float32


def attribute(node: NodeProto, name: str, default: object = None) -> Any:
    return next(
        (import_onnx().helper.get_attribute_value(item) for item in node.attribute if item.name == name), default
    )


def has_outputs_first(layer: NodeProto) -> bool:
    """Whether the first axis of a layer's weight runs over its output channels."""
    return layer.op_type == "Conv" or bool(attribute(layer, "transB"))


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [item.g for item in node.attribute if item.HasField("g")]


def scopes(graph: GraphProto) -> list[GraphProto]:
    """Returns the graph, and those of its loops and branches at any depth."""
    return [graph, *(scope for node in graph.node for inner in subgraphs(node) for scope in scopes(inner))]


def tensors(graph: GraphProto) -> Iterator[TensorProto]:
    """Yields every tensor of a graph, whether it is an initializer or a node's attribute."""
    for scope in scopes(graph):
        yield from scope.initializer
        yield from (item.t for node in scope.node for item in node.attribute if item.HasField("t"))


def reads(node: NodeProto) -> list[str]:
    """Lists a node's inputs, and then what its loops and branches take from outside."""
    captured = []
    for graph in subgraphs(node):
        own = {"", *(value.name for value in (*graph.input, *graph.initializer))}
        own.update(name for inner in graph.node for name in inner.output)
        used = (*(name for inner in graph.node for name in reads(inner)), *(value.name for value in graph.output))
        captured += [name for name in used if name not in own]
    return [*node.input, *dict.fromkeys(captured)]


def in_order(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """Sorts the nodes topologically. Some converters leave them unsorted."""
    pending, ordered = list(nodes), []
    unmade = {name for node in nodes for name in node.output if name}
    while pending:
        waiting = []
        for node in pending:
            if unmade.isdisjoint(reads(node)):
                unmade.difference_update(node.output)
                ordered.append(node)
            else:
                waiting.append(node)
        if len(waiting) == len(pending):
            return ordered + waiting  # a cycle, which the parser reports
        pending = waiting
    return ordered


def derived(graph: GraphProto, inputs: Iterable[str], stops: Callable[[NodeProto], bool] = lambda _: False) -> set[str]:
    """Returns the values that depend on the inputs' values, not just on their shapes, through no node that `stops`."""
    names = set(inputs)
    for node in graph.node:
        if node.op_type not in ("Shape", "Size") and not (stops(node) or names.isdisjoint(reads(node))):
            names.update(filter(None, node.output))
    return names


def constants(graph: GraphProto) -> dict[str, TensorProto]:
    """Returns the initializers and the values of constant nodes, by name."""
    found = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            found[node.output[0]] = node.attribute[0].t
        elif node.op_type == "Identity" and node.input[0] in found:  # how the exporter shares equal weights
            found[node.output[0]] = found[node.input[0]]
    return found


def inferred(model: ModelProto, propagates_sizes: bool = False) -> dict[str, TensorType]:
    """Infers each value's type and shape, as far as ONNX can. That takes a copy, so the weights are left out."""
    onnx, graph = import_onnx(), model.graph
    small = [tensor for tensor in graph.initializer if np.prod(tensor.dims) <= _SMALL and not tensor.data_location]
    given = {value.name for value in (*small, *graph.input)}
    large = [
        onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims) for tensor in graph.initializer
    ]
    inputs = [*graph.input, *(value for value in large if value.name not in given)]
    bare = onnx.helper.make_graph(graph.node, "types", inputs, graph.output, small)
    bare = onnx.helper.make_model(bare, opset_imports=model.opset_import, functions=model.functions)
    try:
        bare = onnx.shape_inference.infer_shapes(bare, data_prop=propagates_sizes).graph
    except onnx.shape_inference.InferenceError as error:
        raise BuildError(f"The model's graph contradicts itself: {error}") from error
    return {
        value.name: value.type.tensor_type
        for scope in scopes(bare)
        for value in (*scope.value_info, *scope.input, *scope.output)
    }


def types(model: ModelProto) -> dict[str, int]:
    found = {name: kind.elem_type for name, kind in inferred(model).items()}
    return {**found, **{tensor.name: tensor.data_type for scope in scopes(model.graph) for tensor in scope.initializer}}


def _shapes(model: ModelProto) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each value whose axes ONNX can count. A size that it cannot tell is 0."""
    kinds = {name: kind for name, kind in inferred(model).items() if kind.HasField("shape")}
    found = {name: tuple(axis.dim_value for axis in kind.shape.dim) for name, kind in kinds.items()}
    return {**found, **{tensor.name: tuple(tensor.dims) for tensor in model.graph.initializer}}


def ranks(model: ModelProto) -> dict[str, int]:
    """Returns the number of axes of each value for which ONNX can tell it."""
    return {name: len(shape) for name, shape in _shapes(model).items()}


def fixed_shapes(model: ModelProto) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each value for which ONNX can tell all sizes."""
    return {name: shape for name, shape in _shapes(model).items() if min(shape, default=1) > 0}


def symbolic_shapes(model: ModelProto) -> dict[str, tuple[object, ...]]:
    """Returns shapes in which each size is a number or a symbol. Sizes that compare equal are so at any input shape."""
    try:
        kinds = inferred(model, propagates_sizes=True)
    except BuildError:  # onnx 1.14 fails to propagate sizes through some valid broadcasts
        return {}
    return {
        name: tuple(axis.dim_value or axis.dim_param or object() for axis in kind.shape.dim)
        for name, kind in kinds.items()
        if kind.HasField("shape")
    }


def used_names(graph: GraphProto) -> set[str]:
    """Returns the values that a graph's nodes read, with its inputs and outputs."""
    read = {name for node in graph.node for name in reads(node)}
    return read | {value.name for value in (*graph.input, *graph.output)}


def drop_unused_weights(graph: GraphProto) -> None:
    used = used_names(graph)
    for position in reversed(
        [position for position, tensor in enumerate(graph.initializer) if tensor.name not in used]
    ):
        del graph.initializer[position]


class Editor:
    """Collects a graph's new list of nodes. Added nodes are named after the node that is being edited."""

    def __init__(self, graph: GraphProto) -> None:
        self.graph = graph
        self.nodes: list[NodeProto] = []
        self.beside = ""
        self._taken = {name for node in graph.node for name in (node.name, *node.output)}

    def keep(self, node: NodeProto) -> NodeProto:
        self.nodes.append(type(node)())
        self.nodes[-1].CopyFrom(node)
        return self.nodes[-1]

    def new_name(self, what: str) -> str:
        name = f"{self.beside}.{what}{len(self._taken)}"
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def add(self, operator: str, *inputs: str, output: str | None = None, **attributes: Any) -> str:
        name = self.new_name(operator)
        self.nodes.append(import_onnx().helper.make_node(operator, inputs, [output or name], name, **attributes))
        return output or name

    def constant(self, value: object, dtype: type | np.dtype[Any] = np.int64) -> str:
        return self.add("Constant", value=import_onnx().numpy_helper.from_array(np.asarray(value, dtype)))

    def finish(self, graph: GraphProto | None = None) -> None:
        """Writes the nodes that are needed into `graph`, or into the one that was read."""
        graph = self.graph if graph is None else graph
        needed, kept = {value.name for value in graph.output}, []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.output):
                needed.update(filter(None, reads(node)))
                kept.append(node)
        del graph.node[:]
        graph.node.extend(reversed(kept))
