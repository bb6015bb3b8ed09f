"""The base of the tuning passes: an editor for a graph with known shapes."""

from __future__ import annotations

from typing import Collection, Iterator

from ...foreign import NodeProto
from ..onnx import graphs
from ..onnx.flow import Flow
from ..onnx.graphs import Editor, attribute
from ..onnx.source import Source

ELEMENTWISE = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Clip", "Neg", "Sqrt", "Erf", "Gelu", "Relu", "Sigmoid", "Tanh"),
    *("Cast", "Identity", "Where", "And", "Or", "Not", "Equal", "Less", "Greater"),
)


class GraphPass(Editor):
    """An editor for a pass that iterates over `each_node` once.

    Attributes:
        flow: The graph as it was before the pass.
        shapes: Of its values, where they are known.
    """

    def __init__(self, source: Source, kept: Collection[str]) -> None:
        super().__init__(source.model.graph)
        self.flow, self.shapes, self._kept = Flow(source), graphs.fixed_shapes(source.model), kept

    def may_change(self, node: NodeProto) -> bool:
        values = filter(None, (*node.input, *node.output))
        return not node.domain and node.name not in self._kept and all(name in self.shapes for name in values)

    def each_node(self) -> Iterator[NodeProto]:
        """Yields the nodes that may change, each of which the pass has to keep or replace. The others are kept."""
        for node in self.graph.node:
            self.beside = node.name
            if self.may_change(node):
                yield node
            else:
                self.keep(node)

    def maker(self, name: str, operator: str) -> NodeProto | None:
        """Returns the producer of a value, if it has that operator, may change, and has exactly one consumer."""
        node = self.flow.sole(name, operator, "Reshape")
        if not (node and self.may_change(node)):
            return None
        if node.op_type == "Reshape" and self.shapes[node.input[0]] == self.shapes[name]:  # which does nothing
            return self.maker(node.input[0], operator)
        return node if node.op_type == operator else None

    def before_transpose(self, name: str, order: list[int]) -> str | None:
        """Returns the input of the `Transpose` that produces a value, if that has the given permutation."""
        node = self.maker(name, "Transpose")
        return node.input[0] if node and attribute(node, "perm") == order else None

    def keep_on(self, node: NodeProto, inputs: list[str]) -> str:
        """Keeps a node with other inputs. Returns the new name of its result."""
        node = self.keep(node)
        node.input[:], node.output[0] = inputs, self.new_name("tuned")
        return node.output[0]

    def reshape(self, value: str, *shape: int, output: str | None = None) -> str:
        return self.add("Reshape", value, self.constant(shape), output=output)
