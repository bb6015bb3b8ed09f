"""Finds the values of a graph that must not be rounded to fp16 on their way from one node to the next."""

from __future__ import annotations

from typing import Collection, Iterable, NamedTuple

from ...foreign import NodeProto
from . import graphs
from .autocast import MOVES, Values
from .source import ONNX_TYPES, Source

_FLOAT, _HALF = ONNX_TYPES["float32"], ONNX_TYPES["float16"]
_HELD_BY_FP16 = {ONNX_TYPES[name] for name in ("bool", "int8", "uint8", "float16")}


class Edge(NamedTuple):
    value: str
    reader: str  # a node's name


class ExactValues:
    """The values that come from an fp32 input or a `kept` node, and that go to a kept node or to the caller.

    Attributes:
        names: The names of those values.
        values: All values of the graph.
        kept: Its nodes in fp32.
    """

    def __init__(self, source: Source, kept: Collection[str]) -> None:
        self.values = values = Values(source)
        self.kept = kept
        self._nodes = [node for node in values.nodes if node.op_type not in ("Shape", "Size")]
        self._readers: set[str] = set()
        # The quotient of an activation, such as a mean, is back in fp16's range. It has fp16's noise already.
        quotients = self._moved(values.activations & self._results_of("Div"))
        # So has the product of an activation and a sine, as in a rotary embedding.
        sines, products = self._moved(self._results_of("Sin", "Cos")), values.activations & self._results_of("Mul")
        needed = self._in_fp32(spec.name for spec in source.outputs) - quotients
        for node in reversed(self._nodes):
            needs_its_operands = not needed.isdisjoint(node.output) if self._moves(node) else node.name in kept
            if needs_its_operands:
                self._readers.add(node.name)
                operands = self._in_fp32(graphs.reads(node))
                needed |= operands - sines if node.output[0] in products else operands
        precise = self._in_fp32(spec.name for spec in source.inputs)
        for node in self._nodes:
            is_precise = not precise.isdisjoint(node.input) if self._moves(node) else node.name in kept
            if is_precise:
                precise |= self._in_fp32(node.output)
        self.names = needed & precise

    def _in_fp32(self, names: Iterable[str]) -> set[str]:
        return {name for name in names if self.values.types.get(name) == _FLOAT}

    def _results_of(self, *operators: str) -> set[str]:
        return {node.output[0] for node in self._nodes if node.op_type in operators}

    def _moved(self, names: set[str]) -> set[str]:
        """Returns these values, and those that only moves make of them."""
        return self.values.after(names, lambda node: not self._moves(node))

    def _moves(self, node: NodeProto) -> bool:
        """Whether rounding a node's operands to fp16 gives the same as rounding its result."""
        if node.op_type != "Cast":
            return node.op_type in MOVES
        before, after = self.values.types.get(node.input[0]), self.values.types.get(node.output[0])
        return before in _HELD_BY_FP16 or (before == _FLOAT and after in (_FLOAT, _HALF))

    def edges_with_fp16(self) -> dict[str, set[Edge]]:
        """Finds the edges over which other layers read each value, or write a part of it.

        TensorRT may store the value in fp16 to suit those layers.
        """
        found: dict[str, set[Edge]] = {}
        for node in self._nodes:
            for name in self._in_fp32(node.input):
                if name in self.names and node.name not in self._readers:
                    found.setdefault(name, set()).add(Edge(name, node.name))
                elif name not in self.names and node.op_type == "Concat" and node.output[0] in self.names:
                    found.setdefault(node.output[0], set()).add(Edge(name, node.name))
        return found

    def enter_or_leave(self, outputs: set[str], stored: set[str]) -> bool:
        """Whether one of the values enters or leaves the part that computes `outputs` from other `stored` tensors.

        It is taken to, if an output is not in the graph.
        """
        if not outputs <= graphs.used_names(self.values.source.model.graph):
            return True
        inside, from_outside = set(outputs), (stored & self.names) - outputs
        for node in reversed(self._nodes):
            if not inside.isdisjoint(node.output):
                operands = set(graphs.reads(node))
                if node.name in self._readers and operands & from_outside:
                    return True
                inside |= operands - stored
        return not self.names.isdisjoint(outputs)
