"""Makes an exported GELU cheaper for TensorRT 8.6, which runs it as a kernel of its own."""

from __future__ import annotations

import numpy as np

from ..onnx.source import ONNX_TYPES
from .graph_pass import GraphPass

_DTYPES = {ONNX_TYPES["float32"]: np.float32, ONNX_TYPES["float16"]: np.float16}


def multiply_by_reciprocal(graph_pass: GraphPass) -> None:
    """Turns `erf(x / c)` into `erf(x * (1 / c))`, as torch computes it. A division takes many more instructions."""
    flow = graph_pass.flow
    for node in graph_pass.each_node():
        division = graph_pass.maker(node.input[0], "Div") if node.op_type == "Erf" else None
        divisor = division and flow.scalar(division.input[1])
        dtype = division and divisor and _DTYPES.get(flow.known[division.input[1]].data_type)
        if division and divisor and dtype:
            scaled = graph_pass.add("Mul", division.input[0], graph_pass.constant(1 / divisor, dtype))
            graph_pass.keep(node).input[0] = scaled
        else:
            graph_pass.keep(node)
