"""Keeps TensorRT 8 from rounding the values that layers in fp32 read.

It hands most of a transformer to Myelin as one foreign node. The float inputs and outputs of that are either all fp32
or all fp16, whichever is faster, even if a layer with an fp32 constraint reads them.
"""

from __future__ import annotations

from typing import Collection

from ...foreign import NodeProto
from . import graphs
from .graphs import Editor
from .source import ONNX_TYPES, Source

# The results of any other operator may come from outside.
_WITHIN_MYELIN = (
    *("Abs", "Add", "Clip", "Div", "Erf", "Exp", "Max", "Min", "Mul", "Neg", "Pow", "Reciprocal", "Sqrt", "Sub"),
    *("Gemm", "LayerNormalization", "MatMul", "ReduceL2", "ReduceMax", "ReduceMean", "ReduceSum"),
    *("Relu", "Sigmoid", "Softmax", "Tanh", "Where"),
    *("Cast", "Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze"),
    *("Transpose", "Unsqueeze"),
)


def separate(source: Source, kept: Collection[str]) -> Source:
    """Returns an equivalent graph in which the `kept` nodes that read from outside end in an operator outside Myelin.

    That is a `LeakyRelu` with a slope of 1. TensorRT fuses it with the arithmetic before it, so it needs no kernel.
    """
    types = graphs.types(source.model)
    in_fp32 = {name for name in source.derived() if types.get(name) == ONNX_TYPES["float32"]}
    exposed = _exposed_nodes(source, kept, in_fp32)
    ends = _ends(source, exposed) & in_fp32
    if not ends:
        return source
    source = source.copy()
    editor = Editor(source.model.graph)
    renamed: dict[str, str] = {}
    for original in editor.graph.node:
        editor.beside, node = original.name, editor.keep(original)
        if original.name in exposed:
            node.input[:] = [renamed.get(name, name) for name in node.input]
        for index, name in enumerate(original.output):
            if name in ends:
                node.output[index] = renamed[name] = editor.new_name("end")
                editor.add("LeakyRelu", renamed[name], alpha=1.0, output=name)
    editor.finish()
    return source


def _exposed_nodes(source: Source, kept: Collection[str], in_fp32: set[str]) -> dict[str, NodeProto]:
    """Finds the kept nodes that compute floats from an fp32 input, or from the result of a kept node outside Myelin."""
    values, found = in_fp32.intersection(spec.name for spec in source.inputs), {}
    for node in source.model.graph.node:
        if node.name in kept and node.output[0] in in_fp32:
            if not values.isdisjoint(node.input):
                found[node.name] = node
            if node.name in found or node.op_type not in _WITHIN_MYELIN:
                values.update(node.output)
    return found


def _ends(source: Source, exposed: dict[str, NodeProto]) -> set[str]:
    """Finds the results of exposed nodes that other nodes read.

    Those that lead on to an output are left out, as a foreign node that ends in an fp32 layer has fp32 inputs.
    """
    graph = source.model.graph
    leading_out = {value.name for value in graph.output}
    for node in reversed(exposed.values()):
        if not leading_out.isdisjoint(node.output):
            leading_out.update(node.input)
    others = (node for node in graph.node if node.name not in exposed and node.op_type not in ("Shape", "Size"))
    read = {name for node in others for name in graphs.reads(node)}
    return read.intersection(name for node in exposed.values() for name in node.output) - leading_out
