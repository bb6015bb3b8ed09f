"""Reduces large angles before a sine, cosine or tangent. The error of TensorRT's kernels grows with the angle."""

from __future__ import annotations

import math

import numpy as np

from .autocast import PERIODIC, Values
from .graphs import Editor
from .source import ONNX_TYPES, Source

# It is very nearly 113 turns, and has so few bits that its multiples are exact in fp32 up to 2**24 and beyond.
_PERIOD = 710
_EXCESS = _PERIOD - 113 * math.tau


def reduce(source: Source) -> None:
    """Edits the graph in place, for the fp32 angles that come from positions or raw inputs. Those have no bound."""
    graph = source.model.graph
    if source.opset < 11 or not any(node.op_type in PERIODIC for node in graph.node):  # `Round` came with 11
        return
    values, editor = Values(source), Editor(graph)
    reduced: dict[str, str] = {}
    for node in graph.node:
        editor.beside, angle = node.name, node.input[0] if node.op_type in PERIODIC else ""
        if values.types.get(angle) == ONNX_TYPES["float32"] and angle not in values.activations:
            reduced[angle] = reduced.get(angle) or _reduced(editor, angle)
            editor.keep(node).input[0] = reduced[angle]
        else:
            editor.keep(node)
    editor.finish()


def _reduced(editor: Editor, angle: str) -> str:
    """Takes whole turns off an angle. One within half a period stays as it is."""

    def times(value: str, factor: float) -> str:
        return editor.add("Mul", value, editor.constant(factor, np.float32))

    periods = editor.add("Round", times(angle, 1 / _PERIOD))
    return editor.add("Add", editor.add("Sub", angle, times(periods, _PERIOD)), times(periods, _EXCESS))
