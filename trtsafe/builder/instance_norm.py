"""Spells out InstanceNormalization, which is also torch's GroupNorm, where TensorRT would need cuDNN for it."""

from __future__ import annotations

from typing import Any

from ..runtime import api
from .source import Source, import_onnx

_OPERATOR = "InstanceNormalization"


def native_flag() -> Any:
    """From TensorRT 8.6.1 on, the parser can be told to do without its plugin."""
    return getattr(getattr(api.tensorrt(), "OnnxParserFlag", None), "NATIVE_INSTANCENORM", None)


def spell_out(source: Source) -> tuple[Source, list[str]]:
    """The model, and the new values, among which are squares that would overflow in fp16."""
    if not api.has_precision_flags() or native_flag() is not None:
        return source, []
    if source.float_types() - {"float32"} or not any(node.op_type == _OPERATOR for node in source.model.graph.node):
        return source, []
    model = import_onnx().ModelProto.FromString(source.data)
    del model.graph.node[:]
    added = []
    for index, node in enumerate(source.model.graph.node):
        steps = _steps(node, index, source.opset) if node.op_type == _OPERATOR else []
        model.graph.node.extend(steps or [node])
        added += [step.output[0] for step in steps]
    return Source(model.SerializeToString(), source.label, source.path), added


def _steps(node: Any, index: int, opset: int) -> list[Any]:
    helper = import_onnx().helper
    steps: list[Any] = []

    def add(operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{node.name}.{_OPERATOR}{index}.{len(steps)}"
        steps.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def integers(*values: int) -> str:
        return add("Constant", value=helper.make_tensor("", 7, [len(values)], values))

    def mean(value: str) -> str:
        return add("ReduceMean", value, integers(2)) if opset >= 18 else add("ReduceMean", value, axes=[2])

    def per_channel(value: str) -> str:
        return add("Reshape", value, integers(1, -1, 1))

    x, scale, bias = node.input
    epsilon = next((item.f for item in node.attribute if item.name == "epsilon"), 1e-5)
    flat = add("Reshape", x, integers(0, 0, -1))
    centred = add("Sub", flat, mean(flat))
    variance = add(
        "Add", mean(add("Mul", centred, centred)), add("Constant", value=helper.make_tensor("", 1, [], [epsilon]))
    )
    normal = add("Div", centred, add("Sqrt", variance))
    add("Reshape", add("Add", add("Mul", normal, per_channel(scale)), per_channel(bias)), add("Shape", x))
    steps[-1].output[0] = node.output[0]
    return steps
