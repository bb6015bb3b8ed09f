"""Rewrites an exported GELU without its division, which takes a fifth of its kernel's time in TensorRT 8.6.

TensorRT recognises the usual forms of a GELU, and computes them all with a division. So the new form is an unusual one.
That loses no fusion, as this version has kernels for a matmul with such a GELU only in int8.
"""

from __future__ import annotations

import numpy as np

from ...foreign import NodeProto
from ..onnx.source import ONNX_TYPES
from .graph_pass import GraphPass

_DTYPES = {ONNX_TYPES["float32"]: np.float32, ONNX_TYPES["float16"]: np.float16}


def avoid_division(graph_pass: GraphPass) -> None:
    """Turns `x * (erf(x / c) + 1) * 0.5` into `h + h * erf(x * (1 / c))`, where `h` is `x * 0.5`."""
    flow, add = graph_pass.flow, graph_pass.add
    for node in graph_pass.each_node():
        division = _division_of(graph_pass, node)
        divisor = division and flow.scalar(division.input[1])
        if not (division and divisor):
            graph_pass.keep(node)
            continue
        x, dtype = division.input[0], _DTYPES[flow.known[division.input[1]].data_type]
        half_of_x = add("Mul", x, node.input[1])
        erf = add("Erf", add("Mul", x, graph_pass.constant(1 / divisor, dtype)))
        add("Add", half_of_x, add("Mul", half_of_x, erf), output=node.output[0])


def _division_of(graph_pass: GraphPass, node: NodeProto) -> NodeProto | None:
    """Returns the `Div` of the GELU that ends in this node, or None if none does."""
    flow = graph_pass.flow
    is_halving = node.op_type == "Mul" and flow.scalar(node.input[1]) == 0.5
    if not (is_halving and flow.known[node.input[1]].data_type in _DTYPES):
        return None
    product = graph_pass.maker(node.input[0], "Mul")
    addition = product and graph_pass.maker(product.input[1], "Add")
    erf = addition and flow.scalar(addition.input[1]) == 1 and graph_pass.maker(addition.input[0], "Erf")
    division = graph_pass.maker(erf.input[0], "Div") if erf else None
    return division if product and division and division.input[0] == product.input[0] else None
