"""Reduces large angles before a sine, cosine or tangent. The error of TensorRT's kernels grows with the angle."""

from __future__ import annotations

import math

import numpy as np

from .autocast import PERIODIC, Values
from .graphs import Editor
from .source import ONNX_TYPES, Source

# These are very nearly 113 and 7 turns. They have so few bits that taking them off an angle up to 2**24 is exact.
_PERIODS = (710, 44)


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
            dtype = np.float64 if angle in values.doubles else np.float32
            reduced[angle] = reduced.get(angle) or _reduced(editor, angle, dtype)
            editor.keep(node).input[0] = reduced[angle]
        else:
            editor.keep(node)
    editor.finish()


def _reduced(editor: Editor, angle: str, dtype: type) -> str:
    """Takes whole turns off an angle. One below 22 stays as it is."""

    def times(value: str, factor: float) -> str:
        return editor.add("Mul", value, editor.constant(factor, dtype))

    excesses = []
    for period in _PERIODS:
        count = editor.add("Round", times(angle, 1 / period))
        angle = editor.add("Sub", angle, times(count, period))
        excesses.append(times(count, math.remainder(period, math.tau)))
    return editor.add("Add", angle, editor.add("Add", *excesses))  # which rounds only once the angle is small
