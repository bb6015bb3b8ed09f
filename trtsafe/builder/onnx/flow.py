"""Follows values back through a graph, to recognise a pattern."""

from __future__ import annotations

from collections import Counter

from ...foreign import NodeProto
from . import graphs
from .graphs import attribute
from .source import FLOATS, Source


class Flow:
    """Maps each value of a graph to the node that produces it."""

    def __init__(self, source: Source) -> None:
        self.source, self.graph = source, source.model.graph
        self.known = graphs.constants(self.graph)
        self.makers = {name: node for node in self.graph.node for name in node.output}
        self.readers = Counter(name for node in self.graph.node for name in graphs.reads(node))
        self.readers.update(value.name for value in self.graph.output)

    def sole(self, name: str, *operators: str) -> NodeProto | None:
        """Returns the producer of a value, if it is one of these operators and the value has exactly one consumer."""
        node = self.makers.get(name)
        return node if node is not None and node.op_type in operators and self.readers[name] == 1 else None

    def before_casts(self, name: str, only_sole: bool = True) -> str:
        """Returns the value before any casts to a float type."""
        node = self.sole(name, "Cast") if only_sole else self.makers.get(name)
        if node is None or node.op_type != "Cast" or attribute(node, "to") not in FLOATS:
            return name
        return self.before_casts(node.input[0], only_sole)

    def bypass(self, node: NodeProto) -> str:
        """Removes a node, by giving its output's name to the producer of its first input. Returns that name."""
        maker = self.makers[node.output[0]] = self.makers[node.input[0]]
        maker.output[0] = node.output[0]
        return node.name

    def scalar(self, name: str) -> float | None:
        tensor = self.known.get(name)
        return None if tensor is None or tensor.dims else float(self.source.array(tensor))
