"""Separates arithmetic in fp32 from layers in fp16 with a `LeakyRelu` of slope 1, for TensorRT 8.

TensorRT neither removes that operator nor hands it to Myelin, and fuses it with the arithmetic beside it.
"""

from __future__ import annotations

from typing import Collection

import numpy as np

from .autocast import MOVES, PERIODIC, Values
from .exact_values import Edge, ExactValues
from .graphs import Editor
from .source import FLOATS, ONNX_TYPES

_FLOAT, _BOOL = ONNX_TYPES["float32"], ONNX_TYPES["bool"]


def separated(exact: ExactValues, edges: Collection[Edge]) -> ExactValues:
    """Returns the exact values of an equivalent graph, which has the operator on each of the edges."""
    if not edges:
        return exact
    source, kept, types = exact.values.source.copy(), set(exact.kept), exact.values.types
    editor = Editor(source.model.graph)
    copies: dict[str, str] = {}
    for node in editor.graph.node:
        editor.beside, passed = node.name, [name for name in node.input if Edge(name, node.name) in edges]
        for name in passed:
            copies[name] = copies.get(name) or _pass_on(editor, name, types[name], kept)
        editor.keep(node).input[:] = [copies[name] if name in passed else name for name in node.input]
    editor.finish()
    return ExactValues(source, kept)


def _pass_on(editor: Editor, value: str, kind: int, kept: set[str]) -> str:
    """Passes a float or a boolean through the operator, and adds that to `kept` if it reads fp32."""
    if kind == _BOOL:
        passed = editor.add("LeakyRelu", editor.add("Cast", value, to=_FLOAT), alpha=1.0)
        return editor.add("Greater", passed, editor.constant(0.5, np.float32))
    passed = editor.add("LeakyRelu", value, alpha=1.0)
    if kind == _FLOAT:
        kept.add(passed)
    return passed


def around_transformer(exact: ExactValues) -> set[Edge]:
    """Finds the edges between a transformer and the kept nodes at its two ends.

    Without the operator there, those nodes join its foreign node. That then needs fp32 tensors, and runs in TF32.
    """
    values, kept = exact.values, exact.kept
    leading, trailing = _leading_nodes(values, kept, exact.names), _trailing_nodes(values, kept, exact.names)
    if not any(node.op_type == "Softmax" for node in values.nodes) or _has_a_residual_in_fp32(values, trailing):
        return set()
    outer = [node for node in values.nodes if node.name in leading or node.name in trailing]
    inner = [node for node in values.nodes if node.name not in leading and node.name not in trailing]
    results = values.derived.intersection(node.output[0] for node in outer if node.op_type not in PERIODIC)
    activations = values.activations.intersection(name for node in inner for name in node.output)
    readers = (node for node in inner if node.op_type not in ("Shape", "Size"))
    entering = {Edge(name, node.name) for node in readers for name in results.intersection(node.input)}
    leaving = {Edge(name, node.name) for node in outer for name in activations.intersection(node.input)}
    return entering | {edge for edge in leaving if values.types.get(edge.value) in FLOATS}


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
