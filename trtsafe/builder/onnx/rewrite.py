"""Small rewrites of a graph, for ordinary models that TensorRT would otherwise refuse or misread."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Callable

import numpy as np

from ...errors import BuildError
from ...foreign import GraphProto, NodeProto
from ...runtime import tensorrt
from . import angles, graphs, integers
from .graphs import Editor, attribute
from .source import ONNX_TYPES, Source

LONGEST_TOP_K = 3840
_FLOAT, _UINT8, _INT8, _INT32, _BOOL = (ONNX_TYPES[name] for name in ("float32", "uint8", "int8", "int32", "bool"))
_COMPLEX128 = 15
_DYNAMICALLY_QUANTIZED = {"ConvInteger", "DynamicQuantizeLinear", "DynamicQuantizeMatMul", "MatMulInteger"}


def fix_export(source: Source) -> None:
    """Corrects the dtype that torch's tracing exporter writes for bf16 in some casts."""
    for item in (item for node in source.nodes() if node.op_type == "Cast" for item in node.attribute):
        if item.name == "to" and item.i == _COMPLEX128:
            item.i = ONNX_TYPES["bfloat16"]


def rewrite(source: Source) -> None:
    """Edits the graph in place. Values that stay keep their names, and their meaning wherever that was defined."""
    graph = source.model.graph
    _refuse_dynamic_quantization(source)
    if tensorrt.is_rtx():
        _gather_along_the_first_axis(source)
    if tensorrt.is_before(10):
        integers.refuse_overflow(source)
    integers.guard_lookups(source)
    if any(spec.dtype == "uint8" for spec in source.inputs) or any(
        attribute(node, "to") == _UINT8 for node in graph.node
    ):
        _carry_bytes_as_int32(source)
    if any(attribute(node, "to") == _INT8 for node in graph.node) and not source.is_quantized():
        _wrap_before_int8(source)
    angles.reduce(source)
    if any(node.op_type in _RULES for node in graph.node):
        editor = Editor(graph)
        for node in graph.node:
            editor.beside = node.name
            if not (node.op_type in _RULES and _RULES[node.op_type](editor, node, source)):
                editor.keep(node)
        editor.finish()
    for node in source.nodes():
        _refuse_what_is_ignored(node, source)


def for_old_parser(source: Source) -> bytes:
    """Serializes the graph, with the attributes of the opsets that this TensorRT knows.

    TensorRT 8 looks for a reduction's axes only in the attribute that opset 18 dropped, and else reduces all. Before
    TensorRT 10, `GridSample`'s modes have the names that opset 20 changed.
    """
    known = graphs.constants(source.model.graph)
    with ExitStack() as undo:
        for node in source.nodes() if tensorrt.is_before(10) else ():
            is_reduction = node.op_type.startswith("Reduce") and node.op_type != "ReduceSum"
            if is_reduction and tensorrt.is_before(9) and node.input[1:2] and node.input[1]:
                if node.input[1] not in known:
                    where = source.describe(node)
                    raise BuildError(f"{tensorrt.title()} needs fixed axes for {where}. Export with opset 17.")
                node.attribute.add(name="axes", type=7, ints=source.array(known[node.input[1]]).ravel().tolist())
                undo.callback(node.attribute.pop)
            for item in node.attribute if node.op_type == "GridSample" else ():
                if item.name == "mode" and item.s in (b"linear", b"cubic"):
                    undo.callback(setattr, item, "s", item.s)
                    item.s = b"bi" + item.s
        return source.data


def _refuse_dynamic_quantization(source: Source) -> None:
    found = sorted({node.op_type for node in source.nodes()} & _DYNAMICALLY_QUANTIZED)
    if found:
        raise BuildError(
            f"{source.label} was quantized dynamically, for ONNX Runtime, and TensorRT has no {', '.join(found)}. "
            'Build the original float model instead, with precision="fp16", or with precision="int8" and calibration=.'
        )


def _gather_along_the_first_axis(source: Source) -> None:
    """Picks fixed channels from the first axis, not the last, as when BGR becomes RGB.

    TensorRT-RTX fails within Myelin where such a `Gather` is fused with a transpose and a further axis.
    """
    graph, derived = source.model.graph, source.derived()
    picks = [node for node in graph.node if node.op_type == "Gather" and attribute(node, "axis", 0)]
    picks = [node for node in picks if node.input[0] in derived and node.input[1] not in derived]
    ranks = graphs.ranks(source.model) if picks else {}
    last_axes = {node.name: ranks.get(node.input[0], 0) - 1 for node in picks if ranks.get(node.input[1]) == 1}
    if not any(last > 1 for last in last_axes.values()):
        return
    editor = Editor(graph)
    for node in graph.node:
        editor.beside, last = node.name, last_axes.get(node.name, 0)
        if last > 1 and attribute(node, "axis") in (-1, last):
            picked = editor.add(
                "Gather", editor.add("Transpose", node.input[0], perm=[last, *range(last)]), node.input[1]
            )
            editor.add("Transpose", picked, perm=[*range(1, last + 1), 0], output=node.output[0])
        else:
            editor.keep(node)
    editor.finish()


def _refuse_what_is_ignored(node: NodeProto, source: Source) -> None:
    """Raises for an attribute that TensorRT would silently ignore."""
    if node.op_type in graphs.RECURRENT and attribute(node, "layout"):
        fault, fix = "layout=1", "Put the sequence first, and transpose around the layer."
    elif node.op_type in _scatters_without_reduction() and attribute(node, "reduction", b"none") != b"none":
        fault = "its reduction, as of scatter_add or index_add,"
        fix = "For sums by index, multiply by a one-hot matrix."
    else:
        return
    raise BuildError(f"{tensorrt.title()} cannot honour {fault} in {source.describe(node)} of {source.label}. {fix}")


def _scatters_without_reduction() -> tuple[str, ...]:
    """Lists the scatters whose reduction TensorRT ignores. From TensorRT 10 on, a plugin handles ScatterElements."""
    return ("ScatterND", "ScatterElements") if tensorrt.is_rtx() or tensorrt.is_before(10) else ("ScatterND",)


def _carry_bytes_as_int32(source: Source) -> None:
    """Computes uint8 values in int32. TensorRT has uint8 only for inputs and outputs, cast from and to floats."""
    graph, types = source.model.graph, graphs.types(source.model)
    if source.is_quantized():
        return
    editor, known = Editor(graph), graphs.constants(graph)
    carried = {spec.name: "" for spec in source.inputs if spec.dtype == "uint8"}
    for name in carried:
        carried[name] = editor.add("Cast", editor.add("Cast", name, to=_FLOAT), to=_INT32)
    for original in graph.node:
        editor.beside = original.name
        for name in original.input:
            if name in known and known[name].data_type == _UINT8 and name not in carried:
                carried[name] = editor.constant(source.array(known[name]), np.int32)
        node = editor.keep(original)
        makes_a_float = node.op_type == "Cast" and attribute(node, "to") == _FLOAT
        if node.output[0] in known or (makes_a_float and node.input[0] in (spec.name for spec in source.inputs)):
            continue
        node.input[:] = [carried.get(name, name) for name in node.input]
        for index, name in enumerate(original.output):
            if types.get(name) == _UINT8:
                value = node.output[index] = editor.new_name("int32")
                _widen_attributes(node, source)
                wraps = node.op_type in ("Cast", "Add", "Sub", "Mul") and types.get(original.input[0]) != _BOOL
                carried[name] = _modulo_256(editor, value) if wraps else value
                editor.add("Cast", editor.add("Cast", carried[name], to=_FLOAT), to=_UINT8, output=name)
    editor.finish()
    del graph.value_info[:]


def _wrap_before_int8(source: Source) -> None:
    """Makes a cast to int8 truncate and wrap around. TensorRT 8's own does neither as torch does."""
    graph, types = source.model.graph, graphs.types(source.model)
    editor = Editor(graph)
    for node in graph.node:
        editor.beside, inputs = node.name, list(node.input)
        if attribute(node, "to") == _INT8 and types.get(inputs[0]) not in (_BOOL, _INT8):
            offset, whole = editor.constant(128, np.int32), editor.add("Cast", inputs[0], to=_INT32)
            wrapped = editor.add("Sub", _modulo_256(editor, editor.add("Add", whole, offset)), offset)
            inputs = [editor.add("Cast", wrapped, to=_FLOAT)]
        editor.keep(node).input[:] = inputs
    editor.finish()


def _widen_attributes(node: NodeProto, source: Source) -> None:
    """Makes a cast or a constant produce int32 instead of uint8."""
    for item in node.attribute:
        if item.name == "to":
            item.i = _INT32
        elif item.name == "value" and item.t.data_type == _UINT8:
            item.t.CopyFrom(graphs.import_onnx().numpy_helper.from_array(source.array(item.t).astype(np.int32)))


def _modulo_256(editor: Editor, value: str) -> str:
    base = editor.constant(256, np.int32)
    rest = editor.add("Sub", value, editor.add("Mul", editor.add("Div", value, base), base))
    is_negative = editor.add("Less", rest, editor.constant(0, np.int32))
    return editor.add("Where", is_negative, editor.add("Add", rest, base), rest)


def _part_of_a_shape(editor: Editor, node: NodeProto, source: Source) -> bool:
    """Turns a `Shape` with `start` or `end`, which TensorRT 8 ignores, into a slice of the whole."""
    start, end = attribute(node, "start", 0), attribute(node, "end", 99)
    if (start, end) == (0, 99):
        return False
    whole = editor.add("Shape", node.input[0])
    editor.add("Slice", whole, editor.constant([start]), editor.constant([end]), output=node.output[0])
    return True


def _best_few(editor: Editor, node: NodeProto, source: Source) -> bool:
    """Turns a sort of which only the first k values are used into a TopK."""
    graph, axis = editor.graph, attribute(node, "axis", -1)
    known, ends = graphs.constants(graph), []
    if any(value.name in node.output for value in graph.output) or node.input[1:] == []:
        return False
    for reader in (other for other in graph.node if not set(node.output).isdisjoint(graphs.reads(other))):
        if reader.op_type != "Slice" or len(reader.input) < 4 or not all(name in known for name in reader.input[1:]):
            return False
        start, end, sliced, *step = (source.array(known[name]).ravel().tolist() for name in reader.input[1:])
        same_axis = len(sliced) == 1 and (
            sliced[0] == axis or abs(sliced[0] - axis) == graphs.ranks(source.model).get(node.input[0])
        )
        if not same_axis or start[0] < 0 or not 0 < end[0] <= LONGEST_TOP_K or step not in ([], [[1]]):
            return False
        ends += end
    if not ends:
        return False
    if node.input[1] in known:
        length = source.array(known[node.input[1]]).item()
    else:  # a sort's, which is the length of the axis
        axes = graphs.inferred(source.model).get(node.input[0])
        is_whole = _is_length_of(graph, node.input[1], node.input[0])
        length = axes.shape.dim[axis].dim_value if is_whole and axes and axes.HasField("shape") else 0
    # TensorRT 8.5 takes only a constant.
    count = editor.constant([min(length or max(ends), max(ends))])
    count = count if length else editor.add("Min", node.input[1], count)
    editor.keep(node).input[1] = count
    return True


def _is_length_of(graph: GraphProto, count: str, value: str) -> bool:
    """Whether `count` is read from the shape of `value`, which is how the exporter writes a sort."""
    makers = {node.output[0]: node for node in graph.node}
    shape = makers.get(makers[count].input[0]) if count in makers and makers[count].op_type == "Gather" else None
    return shape is not None and (shape.op_type, shape.input[0]) == ("Shape", value)


def _spell_out_instance_norm(editor: Editor, node: NodeProto, source: Source) -> bool:
    """Decomposes InstanceNorm, and with it torch's GroupNorm.

    Before 8.6.1, TensorRT needs a plugin and cuDNN for it.
    """
    if (
        tensorrt.native_instance_norm() is not None
        or not tensorrt.has_precision_flags()
        or source.float_types() - {"float32"}
    ):
        return False
    add, first = editor.add, len(editor.nodes)

    def mean(value: str) -> str:
        if source.opset >= 18:
            return add("ReduceMean", value, editor.constant([2]))
        return add("ReduceMean", value, axes=[2])

    x, scale, bias = node.input
    scale, bias = (add("Reshape", value, editor.constant([1, -1, 1])) for value in (scale, bias))
    flat = add("Reshape", x, editor.constant([0, 0, -1]))
    centred = add("Sub", flat, mean(flat))
    epsilon = editor.constant(attribute(node, "epsilon", 1e-5), np.float32)
    normal = add("Div", centred, add("Sqrt", add("Add", mean(add("Mul", centred, centred)), epsilon)))
    add("Reshape", add("Add", add("Mul", normal, scale), bias), add("Shape", x), output=node.output[0])
    source.needs_fp32.update(step.name for step in editor.nodes[first:])  # for the squares
    return True


_RULES: dict[str, Callable[[Editor, NodeProto, Source], bool]] = {
    "Shape": _part_of_a_shape,
    "TopK": _best_few,
    "InstanceNormalization": _spell_out_instance_norm,
}
