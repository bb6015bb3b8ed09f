"""Moves the arithmetic in fp32 at the two ends of a transformer out of Myelin's foreign node, in TensorRT 8.

A foreign node that such a value enters or leaves must have fp32 inputs and outputs, and then runs its matmuls in TF32.
So this is for speed. `plan.foreign_formats` sees to it that no value is rounded.
"""

from __future__ import annotations

from typing import Collection

import numpy as np

from . import graphs
from .autocast import MOVES, PERIODIC, Values
from .graphs import Editor
from .source import FLOATS, ONNX_TYPES, Source

_FLOAT, _BOOL = ONNX_TYPES["float32"], ONNX_TYPES["bool"]


def separate(source: Source, kept: Collection[str], exact: set[str]) -> tuple[Source, set[str]]:
    """Returns an equivalent graph, and its nodes in fp32, with a `LeakyRelu` of slope 1 around the `kept` nodes.

    Myelin takes neither that operator nor a sine. TensorRT fuses it with the arithmetic beside it. A graph without
    attention stays as it is.
    """
    values = Values(source)
    if not any(node.op_type == "Softmax" for node in values.nodes):
        return source, set(kept)
    leading, trailing = _leading_nodes(values, kept, exact), _trailing_nodes(values, kept, exact)
    outer = leading | trailing
    made = {node.output[0] for node in values.nodes if node.name in outer and node.op_type not in PERIODIC}
    others = [node for node in values.nodes if node.name not in outer and node.op_type not in ("Shape", "Size")]
    read_by_others = {name for node in others for name in graphs.reads(node)}
    results = {name for name in made & read_by_others & values.derived if values.types.get(name) in (_FLOAT, _BOOL)}
    activations = values.activations.intersection(name for node in others for name in node.output)
    read_at_the_end = {name for node in values.nodes if node.name in trailing for name in node.input}
    operands = {name for name in activations & read_at_the_end if values.types.get(name) in FLOATS}
    if not results | operands or _has_a_residual_in_fp32(values, trailing):
        return source, set(kept)
    return _separated(source, kept, outer, {name: values.types[name] for name in results}, operands)


def _leading_nodes(values: Values, kept: Collection[str], exact: set[str]) -> set[str]:
    """Finds the kept nodes before the first layer that compute from `exact` inputs, or from sines and cosines."""
    from_outside, found = exact.intersection(spec.name for spec in values.source.inputs), set()
    for node in values.nodes:
        is_early = node.name in kept and node.output[0] not in values.activations
        if is_early and values.types.get(node.output[0]) in (_FLOAT, _BOOL) and not from_outside.isdisjoint(node.input):
            found.add(node.name)
        if node.name in found or node.op_type in PERIODIC:
            from_outside.update(exact.intersection(node.output))
    return found


def _trailing_nodes(values: Values, kept: Collection[str], exact: set[str]) -> set[str]:
    """Finds the kept nodes from which an `exact` output follows through kept nodes alone."""
    leading_out, found = exact.intersection(spec.name for spec in values.source.outputs), set()
    for node in reversed(values.nodes):
        leads_out = not leading_out.isdisjoint(node.output) and values.types.get(node.output[0]) == _FLOAT
        if leads_out and node.name in kept:
            found.add(node.name)
        if leads_out and (node.name in kept or node.op_type in MOVES):
            leading_out.update(node.input)
    return found


def _has_a_residual_in_fp32(values: Values, trailing: set[str]) -> bool:
    """Whether trailing nodes lie between layers. To move those out would cut the transformer into many small pieces."""
    operands = (name for node in values.nodes if values.is_a_layer(node) for name in node.input)
    between_layers = values.activations & values.before(operands)
    return any(node.name in trailing and node.output[0] in between_layers for node in values.nodes)


def _separated(
    source: Source, kept: Collection[str], outer: set[str], results: dict[str, int], operands: set[str]
) -> tuple[Source, set[str]]:
    """Adds the operator after the `results` of the `outer` nodes, and before their `operands`."""
    source, kept = source.copy(), set(kept)
    editor = Editor(source.model.graph)
    renamed: dict[str, str] = {}
    for original in editor.graph.node:
        editor.beside, node = original.name, editor.keep(original)
        if original.name in outer:
            node.input[:] = [renamed.get(name, name) for name in node.input]
        for index, name in enumerate(original.output):
            if name in operands:
                renamed[name] = editor.add("LeakyRelu", name, alpha=1.0)
            elif name in results:
                node.output[index] = renamed[name] = editor.new_name("end")
                kept.add(_pass_on(editor, renamed[name], name, results[name]))
    editor.finish()
    return source, kept


def _pass_on(editor: Editor, value: str, output: str, kind: int) -> str:
    """Passes a float or a boolean through the operator. Returns the name of the node that reads it."""
    if kind == _FLOAT:
        editor.add("LeakyRelu", value, alpha=1.0, output=output)
        return editor.nodes[-1].name
    number = editor.add("Cast", value, to=_FLOAT)
    editor.add("Greater", editor.add("LeakyRelu", number, alpha=1.0), editor.constant(0.5, np.float32), output=output)
    return number
