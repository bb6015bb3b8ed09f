"""Operators that torch's tracing exporter gets wrong. torch 1.13 fails if `graph` is annotated."""

# mypy: disable-error-code=no-untyped-def

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from typing import Any, Iterator

from ..errors import BuildError
from ..optional import torch


@contextmanager
def registered(opset: int) -> Iterator[None]:
    with ExitStack() as stack:
        for name, function in (("aten::floor_divide", _floor_divide), ("aten::narrow", _narrow)):
            torch.onnx.register_custom_op_symbolic(name, function, opset)
            stack.callback(torch.onnx.unregister_custom_op_symbolic, name, opset)
        yield


def _floor_divide(graph, left: Any, right: Any) -> Any:
    """The exporter's own `//` rounds towards zero."""
    if not left.type().scalarType():
        raise BuildError("The type of an operand of // is unknown.")  # the newer exporter takes over
    quotient = graph.op("Div", left, right)
    if {left.type().scalarType(), right.type().scalarType()} & {"Float", "Half", "Double", "BFloat16"}:
        return graph.op("Floor", quotient)
    rest = graph.op("Sub", left, graph.op("Mul", quotient, right))
    zero, one = graph.op("Sub", rest, rest), graph.op("Constant", value_t=torch.tensor(1))
    signed = graph.op("Where", graph.op("Less", right, zero), graph.op("Sub", zero, rest), rest)
    return graph.op("Where", graph.op("Less", signed, zero), graph.op("Sub", quotient, one), quotient)


def _narrow(graph, x: Any, axis: Any, start: Any, length: Any) -> Any:
    """The exporter's own is empty when a negative start reaches the end."""
    zero, one, end = (graph.op("Constant", value_t=torch.tensor([value])) for value in (0, 1, 2**31 - 1))
    axis, start, length = (graph.op("Reshape", value, one) for value in (axis, start, length))
    return graph.op("Slice", graph.op("Slice", x, start, end, axis), zero, length, axis)
