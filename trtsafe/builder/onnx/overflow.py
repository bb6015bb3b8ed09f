"""Adds an output to a graph that is lowered to fp16, which shows overflows that an argmax or a threshold would hide."""

from __future__ import annotations

from functools import partial, reduce

from ...runtime.signature import OVERFLOW_OUTPUT
from . import graphs
from .autocast import Values
from .graphs import Editor, import_onnx
from .half import LARGEST_HALF
from .source import FLOATS, ONNX_TYPES, Source

_FLOAT = ONNX_TYPES["float32"]
_WHOLE = {ONNX_TYPES[name] for name in ("bool", "int8", "uint8", "int32", "int64")}
_NO_DECISIONS = ("IsInf", "IsNaN", "Shape", "Size")


def add_output(source: Source) -> None:
    """Sums, in fp32, the activations that enter an argmax or a threshold. The sum is finite only if they all are."""
    graph, deciding = source.model.graph, _entering_decisions(Values(source))
    if not deciding:
        return
    editor, ranks = Editor(graph), graphs.ranks(source.model)
    editor.beside = OVERFLOW_OUTPUT
    sums = [_sum(editor, name, ranks.get(name), source.opset) for name in deciding]
    editor.add("Identity", reduce(partial(editor.add, "Add"), sums), output=OVERFLOW_OUTPUT)
    source.needs_fp32.update(node.name for node in editor.nodes)
    graph.node.extend(editor.nodes)
    graph.output.append(import_onnx().helper.make_tensor_value_info(OVERFLOW_OUTPUT, _FLOAT, []))


def _entering_decisions(values: Values) -> list[str]:
    """Lists the float activations from which integers or booleans are computed, as they are before any masking."""
    floats = {name for name in values.activations if values.types.get(name) in FLOATS}
    masking = (node for node in values.nodes if max(map(abs, values.scalars(node)), default=0) > LARGEST_HALF)
    masked = values.after((node.output[0] for node in masking), values.is_a_layer)
    found: set[str] = set()
    for node in reversed(values.nodes):
        decides = node.op_type not in _NO_DECISIONS and any(values.types.get(name) in _WHOLE for name in node.output)
        if decides or (node.output[0] in masked and node.output[0] in found):
            found.update(floats.intersection(node.input))
    return [name for node in values.nodes for name in node.output if name in found and name not in masked]


def _sum(editor: Editor, name: str, rank: int | None, opset: int) -> str:
    """Sums the last axis first, as a sum over all at once gets only few of the GPU's threads."""
    value = editor.add("Cast", name, to=_FLOAT)
    if rank and rank > 1 and opset >= 13:
        value = editor.add("ReduceSum", value, editor.constant([rank - 1]), keepdims=0)
    return value if rank == 0 else editor.add("ReduceSum", value, keepdims=0)
