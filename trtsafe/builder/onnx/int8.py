"""Quantizes an ONNX graph to int8, for a strongly typed network, with ranges from the calibration data."""

from __future__ import annotations

from typing import Callable, Collection, Sequence

import numpy as np

from ...errors import BuildError
from ...foreign import Array, Arrays, NodeProto
from ...runtime import tensorrt
from . import graphs
from .assembly import assemble
from .evaluate import Evaluator
from .graphs import Editor
from .source import ONNX_TYPES, Source

_FLOAT = ONNX_TYPES["float32"]
_QUANTIZED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_BINS, _LEVELS = 2048, 128


def quantized(source: Source, kept: Collection[str], batches: Sequence[Arrays], entropy: bool, folder: str) -> Source:
    """Quantizes the operands of each convolution and matmul: weights per channel, and activations per tensor."""
    graph, types = source.model.graph, graphs.types(source.model)
    nodes = [node for node in graph.node if node.op_type in _QUANTIZED and types.get(node.input[0]) == _FLOAT]
    chosen = {node.name for node in nodes if node.name not in kept}
    if not chosen:
        raise BuildError(f"{source.label} has no convolution or matmul to run in int8.")
    has_convolutions = any(node.op_type.startswith("Conv") for node in nodes if node.name in chosen)
    if has_convolutions and tensorrt.is_rtx() and tensorrt.version() < (1, 7):
        raise BuildError(
            f"{tensorrt.title()} has no int8 convolutions, which came with 1.7. Upgrade it, use fp16, or pass "
            'keep_fp32="Conv*".'
        )
    if source.opset < 10:
        raise BuildError(f"int8 needs opset 10 or later, and {source.label} has {source.opset}.")
    editor, known = Editor(graph), graphs.constants(graph)
    measured = {name for node in nodes if node.name in chosen for name in node.input[:2] if name not in known}
    limits, restored = _limits(source, measured, batches, entropy), {}
    for original in graph.node:
        editor.beside, inputs = original.name, list(original.input)
        for position, name in enumerate(inputs[:2] if original.name in chosen else ()):
            if name in known:
                by_channel = position > 0 and source.opset >= 13
                restored[name] = _quantize_weight(editor, original, name, source.array(known[name]), by_channel)
            elif name not in restored:
                restored[name] = _quantize(editor, name, limits[name])
            inputs[position] = restored[name]
        editor.keep(original).input[:] = inputs
    return assemble(source, editor, [], folder)


def _quantize_weight(editor: Editor, node: NodeProto, name: str, values: Array, by_channel: bool) -> str:
    """Quantizes a constant to its largest magnitude, per tensor or per output channel."""
    sizes = np.abs(values)
    if not by_channel or sizes.ndim < 2:
        return _quantize(editor, name, sizes.max())
    channel = 0 if graphs.has_outputs_first(node) else sizes.ndim - 1 if node.op_type == "MatMul" else 1
    other_axes = tuple(axis for axis in range(sizes.ndim) if axis != channel)
    return _quantize(editor, name, sizes.max(other_axes), axis=channel)


def _quantize(editor: Editor, name: str, limit: Array | float, **axis: int) -> str:
    """Adds a Q/DQ pair after a value, and returns the name of its result."""
    scale = np.maximum(limit, 1e-12) / 127
    scale_and_zero = editor.constant(scale, np.float32), editor.constant(np.zeros_like(scale), np.int8)
    rounded = editor.add("QuantizeLinear", name, *scale_and_zero, output=None, **axis)
    return editor.add("DequantizeLinear", rounded, *scale_and_zero, output=None, **axis)


def _limits(source: Source, names: set[str], batches: Sequence[Arrays], entropy: bool) -> dict[str, float]:
    """Measures where to clip each named value: at its largest magnitude, or with `entropy` where the least is lost."""
    evaluator, largest = Evaluator(source), dict.fromkeys(names, 0.0)
    counts = {name: np.zeros(_BINS) for name in names}

    def run_all(note: Callable[[str, Array], None]) -> None:
        def visit(node: NodeProto, inputs: Arrays, _: Arrays) -> None:
            for name, value in zip(node.input, inputs):
                if name in names and value.size and node.op_type in _QUANTIZED:
                    note(name, value)

        for batch in batches:
            try:
                evaluator(batch, visit)
            except Exception as error:
                raise BuildError(f"{source.label} cannot be run on the CPU to calibrate it: {error}") from error

    def note_largest(name: str, value: Array) -> None:
        largest[name] = max(largest[name], float(np.abs(value).max()))

    def count(name: str, value: Array) -> None:
        counts[name] += np.histogram(np.abs(value[value != 0]), _BINS, (0, largest[name] or 1))[0]

    run_all(note_largest)
    if not entropy:
        return largest
    run_all(count)
    return {name: largest[name] * _least_divergent(counts[name]) for name in names}


def _least_divergent(counts: Array) -> float:
    """Returns the share of the range whose 128 levels lose the least information."""
    divergences = {}
    for end in range(_BINS, _LEVELS - 1, -_LEVELS // 2):
        clipped, level = counts[:end].copy(), np.arange(end) * _LEVELS // end
        clipped[-1] += counts[end:].sum()
        filled = clipped > 0
        coarse = (np.bincount(level, counts[:end]) / np.maximum(np.bincount(level, filled), 1))[level][filled] + 1e-3
        divergences[end] = np.sum(clipped[filled] * np.log(clipped[filled] / coarse))
    return min(divergences, key=divergences.__getitem__) / _BINS
