"""Separates a graph's weights from its structure, so that the same graph is recognised with other weights."""

from __future__ import annotations

from ...foreign import TensorProto
from . import graphs
from .source import FLOATS, Source


def weights(source: Source) -> dict[str, TensorProto]:
    """Returns the float constants by name. Graphs with the same skeleton have them in the same order."""
    return {name: tensor for name, tensor in graphs.constants(source.model.graph).items() if tensor.data_type in FLOATS}


def skeleton(source: Source) -> bytes:
    """Describes a graph without its weights' values and its node names, both of which an adapter changes."""
    model, known = source.model, graphs.constants(source.model.graph)
    ends = (*model.graph.input, *model.graph.output)
    numbers: dict[str, object] = {"": "", **{value.name: value.name for value in ends}}

    def number(name: str) -> object:
        return numbers.setdefault(name, len(numbers))

    lines: list[object] = [part.SerializeToString() for part in (*model.opset_import, *model.functions, *ends)]
    for name, tensor in known.items():
        values = None if tensor.data_type in FLOATS else source.digest(tensor)
        lines.append((number(name), tensor.data_type, list(tensor.dims), values))
    for node in model.graph.node:
        attributes = [] if node.output[0] in known else [item.SerializeToString() for item in node.attribute]
        lines.append((node.domain, node.op_type, attributes, [*map(number, graphs.reads(node))]))
        lines.append([*map(number, node.output)])
    return repr(lines).encode()
