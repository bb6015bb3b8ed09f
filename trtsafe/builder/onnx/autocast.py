"""Finds the nodes that must stay in fp32, so that fp16 and bf16 lower no more than `torch.autocast` does.

A check on examples cannot be relied on to find them. They fail only at a late position, on a large value or on a zero.
"""

from __future__ import annotations

from math import prod
from typing import Callable, Iterable

from ...foreign import NodeProto
from . import graphs
from .graphs import attribute, import_onnx
from .source import ONNX_TYPES, Source

_SMALLEST_HALF = 2.0**-14  # the smallest normal fp16 value. Kernels may flush smaller ones to zero
_MASKED = -1e4  # an additive attention mask has values this low
_ALWAYS_LAYERS = ("Conv", "ConvTranspose", *graphs.RECURRENT)
PERIODIC = ("Cos", "Sin", "Tan")
_SUMS = ("Add", "AveragePool", "GlobalAveragePool", "ReduceMean", "ReduceSum")
_UNBOUNDED = (
    *("CumSum", "Exp", "LpNormalization", "ReduceL1", "ReduceL2"),
    *("ReduceLogSumExp", "ReduceProd", "ReduceSum", "ReduceSumSquare"),
)
# For these, rounding the operands gives the same as rounding the result.
MOVES = (
    *("Concat", "Expand", "Flatten", "Gather", "Identity", "Pad", "ReduceMax", "ReduceMin"),
    *("Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
)
_INTEGERS = {ONNX_TYPES[name] for name in ("int8", "uint8", "int32", "int64")}


def nodes_in_fp32(source: Source) -> set[str]:
    values = Values(source)
    if source.is_half():
        kept = values.derived | values.before(_angles(values))
    else:
        kept = _before_the_first_layer(values) | _carried_state(values) | _unbounded(values)
    return {node.name for node in values.nodes if not kept.isdisjoint(node.output) and values.is_fp32(node)}


class Values:
    """Classifies a graph's values by what they depend on.

    Attributes:
        derived: Those that depend on the values of the inputs.
        activations: Those that depend on a layer with weights.
        doubles: Those in float64. TensorRT computes them in fp32, so that is their type in `types`.
    """

    def __init__(self, source: Source) -> None:
        graph = source.model.graph
        self.source, self.nodes, self.derived = source, list(graph.node), source.derived()
        self.types, self._known = graphs.types(source.model), graphs.constants(graph)
        self.doubles = {name for name, kind in self.types.items() if kind == ONNX_TYPES["float64"]}
        self.types.update(dict.fromkeys(self.doubles, ONNX_TYPES["float32"]))
        matrices = (name for name, tensor in self._known.items() if sum(size > 1 for size in tensor.dims) > 1)
        self._from_matrices = graphs.derived(graph, matrices)
        self._layers = {node.name for node in self.nodes if self._has_weights(node)}
        self.activations = self.after(name for node in self.nodes if self.is_a_layer(node) for name in node.output)

    def _has_weights(self, node: NodeProto) -> bool:
        """Whether a node has a weight matrix. A vector does not count: rotary frequencies enter a matmul as one."""
        if self.derived.isdisjoint(graphs.reads(node)):
            return False
        if node.op_type in _ALWAYS_LAYERS or graphs.subgraphs(node) or not import_onnx().defs.has(node.op_type):
            return True
        if node.op_type == "Gather":  # an embedding table
            return node.input[0] in self._from_matrices and node.input[0] not in self.derived
        return node.op_type in graphs.PRODUCTS and not self._from_matrices.isdisjoint(node.input)

    def is_a_layer(self, node: NodeProto) -> bool:
        return node.name in self._layers

    def is_fp32(self, node: NodeProto) -> bool:
        """Whether a node produces or reads an fp32 value."""
        has_fp32 = ONNX_TYPES["float32"] in map(self.types.get, (*node.input[:1], *node.output))
        return has_fp32 and node.op_type not in ("Constant", "Shape", "Size")

    def scalars(self, node: NodeProto) -> list[float]:
        """Lists the scalar constants that a node reads, or fills a tensor with."""
        filling = attribute(node, "value") if node.op_type == "ConstantOfShape" else None
        tensors = (tensor for tensor in (filling, *map(self._known.get, node.input)) if tensor is not None)
        return [float(self.source.array(tensor).item()) for tensor in tensors if prod(tensor.dims) == 1]

    def after(self, names: Iterable[str], stops: Callable[[NodeProto], bool] = lambda _: False) -> set[str]:
        """Returns these values, and all that are computed from them without a node that `stops`."""
        return graphs.derived(self.source.model.graph, names, stops)

    def before(self, names: Iterable[str]) -> set[str]:
        """Returns these values, and everything that they are computed from after the last layer with weights."""
        found = set(names)
        for node in reversed(self.nodes):
            if node.op_type not in ("Shape", "Size") and not (self.is_a_layer(node) or found.isdisjoint(node.output)):
                found.update(filter(None, node.input))
        return found


def _angles(values: Values) -> list[str]:
    return [node.output[0] for node in values.nodes if node.op_type in PERIODIC]


def _before_the_first_layer(values: Values) -> set[str]:
    """Finds the arithmetic on raw inputs and on positions, with what feeds it."""
    computed = (node.output[0] for node in values.nodes if _computes(node) and values.is_fp32(node))
    lowered = values.activations | _attention_masks(values)
    ends = (values.derived.intersection(computed) | set(_angles(values))) - lowered
    return values.before(ends)


def _computes(node: NodeProto) -> bool:
    return attribute(node, "to") in _INTEGERS if node.op_type == "Cast" else node.op_type not in MOVES


def _attention_masks(values: Values) -> set[str]:
    """Finds the masks that go into a softmax. They are exact in any precision, and TensorRT fuses them with it."""
    scores = values.before(node.input[0] for node in values.nodes if node.op_type == "Softmax")
    masking = (node for node in values.nodes if min(values.scalars(node), default=0) <= _MASKED)
    return scores & values.after(node.output[0] for node in masking)


def _carried_state(values: Values) -> set[str]:
    """Finds the paths from a float input to an output that pass no layer with weights, such as a counter's.

    A path ends at a boolean, which carries no precision.
    """
    inputs = (spec.name for spec in values.source.inputs if "float" in spec.dtype)
    masks = {name for name, kind in values.types.items() if kind == ONNX_TYPES["bool"]}
    carried = values.after(inputs, lambda node: values.is_a_layer(node) or node.output[0] in masks)
    outputs = carried.intersection(spec.name for spec in values.source.outputs)
    return carried & values.before(outputs)


def _unbounded(values: Values) -> set[str]:
    """Finds sums, exponentials and epsilons, up to the node that combines each with another activation or a weight."""
    summed = {name for node in values.nodes if node.op_type in _SUMS for name in node.input}
    kept: set[str] = set()
    unbounded: set[str] = set()
    for node in values.nodes:
        may_be_huge = node.op_type in _UNBOUNDED or (node.output[0] in summed and _is_a_square(node, values))
        begins = (may_be_huge and node.output[0] in values.derived) or _applies_an_epsilon(node, values)
        follows = not unbounded.isdisjoint(node.input) and values.is_fp32(node) and not values.is_a_layer(node)
        if begins or follows:
            kept.update(node.output)
        if begins or (follows and unbounded >= values.derived.intersection(node.input)):
            unbounded.update(node.output)
    return kept


def _is_a_square(node: NodeProto, values: Values) -> bool:
    if node.op_type == "Mul":
        return node.input[0] == node.input[1]
    return node.op_type == "Pow" and values.scalars(node) == [2]


def _applies_an_epsilon(node: NodeProto, values: Values) -> bool:
    """Whether a node adds, or clamps to, a value too small for fp16, as in `x / (total + 1e-6)`."""
    if node.op_type not in ("Add", "Max", "Clip"):
        return False
    return any(0 < value < _SMALLEST_HALF for value in (*values.scalars(node), attribute(node, "min", 0)))
