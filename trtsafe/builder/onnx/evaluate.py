"""Runs an ONNX graph on the CPU one node at a time, so that each value has its declared dtype and can be inspected.

ONNX Runtime alone would compute fp16 in fp32, and hide an overflow. Where it is installed, it only supplies the
kernels.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any, Callable, Optional

import numpy as np

from ...foreign import Array, Arrays, ModelProto, NodeProto, ValueInfoProto
from ..check.rule import disturb
from . import graphs
from .graphs import import_onnx
from .source import Source

# Sees a node's inputs and outputs, and may replace the outputs.
Visit = Callable[[NodeProto, Arrays, Arrays], Optional[Arrays]]
_Kernel = Callable[[Arrays], Arrays]


def is_narrow(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.name in ("float16", "bfloat16")


class Evaluator:
    """A graph as a function of arrays."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._weights = {tensor.name: tensor for tensor in source.model.graph.initializer}
        self._kernels: dict[object, _Kernel] = {}

    def __call__(self, arrays: Arrays, visit: Visit | None = None, before: Visit | None = None) -> list[Array]:
        """Runs the graph. `before` may replace a node's inputs, for that node alone."""
        graph = self.source.model.graph
        declared = {value.name: value.type.tensor_type.elem_type for value in graph.input}
        wanted = [value.name for value in graph.output]
        steps = [(node, graphs.reads(node)) for node in graph.node]
        last_reader = {name: node for node, names in steps for name in names if name not in wanted}
        with np.errstate(all="ignore"):
            values = {
                spec.name: np.asarray(array).astype(graphs.numpy_type(declared[spec.name]), copy=False)
                for spec, array in zip(self.source.inputs, arrays)
            }
            for node, names in steps:
                inputs: Arrays = [self._value(name, values) for name in names]
                inputs = (before and before(node, inputs, ())) or inputs
                outputs = self.compute(node, inputs)
                values.update(zip(node.output, (visit and visit(node, inputs, outputs)) or outputs))
                for name in names:
                    if last_reader.get(name) is node:
                        values.pop(name, None)
            return [self._value(name, values) for name in wanted]

    def _value(self, name: str, values: dict[str, Array]) -> Any:
        return values[name] if name in values else self.source.array(self._weights[name]) if name else None

    def compute(self, node: NodeProto, inputs: Arrays) -> Arrays:
        """Runs one node. Like a GPU kernel, it computes in fp32 and rounds its results."""
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if node.op_type == "Constant" and "value" in attributes:
            return [self.source.array(attributes["value"].t)]
        if node.op_type == "Cast":
            return [inputs[0].astype(graphs.numpy_type(attributes["to"].i))]
        if node.op_type == "CastLike":
            return [inputs[0].astype(inputs[1].dtype)]
        if node.op_type == "Gather":  # this avoids casting a whole embedding table
            return [np.asarray(np.take(inputs[0], inputs[1], attributes["axis"].i if attributes else 0))]
        narrow = None if graphs.subgraphs(node) else next((value.dtype for value in inputs if is_narrow(value)), None)
        if narrow is not None:
            inputs = [value.astype(np.float32) if is_narrow(value) else value for value in inputs]
        outputs: Arrays = [
            value if isinstance(value, list) else np.asarray(value) for value in self._kernel(node, inputs)(inputs)
        ]
        return [value.astype(narrow) if narrow is not None and graphs.is_fp32(value) else value for value in outputs]

    def _kernel(self, node: NodeProto, inputs: Arrays) -> _Kernel:
        """Returns the function that computes a node. Identical nodes share one."""
        onnx = import_onnx()
        alone, names = onnx.NodeProto(), graphs.reads(node)
        alone.CopyFrom(node)
        if not graphs.subgraphs(node):
            names = [name and f"in{index}" for index, name in enumerate(node.input)]
            alone = onnx.helper.make_node(node.op_type, names, [f"out{index}" for index in range(len(node.output))])
            alone.domain = node.domain
            alone.attribute.extend(node.attribute)
        kinds = {name: _declaration(name, value) for name, value in zip(names, inputs) if name}
        key = (alone.SerializeToString(), *(kind.SerializeToString() for kind in kinds.values()))
        if key not in self._kernels:
            outputs = [onnx.ValueInfoProto(name=name) for name in alone.output]
            model = onnx.helper.make_model(
                onnx.helper.make_graph([alone], "node", list(kinds.values()), outputs),
                opset_imports=self.source.model.opset_import,
                functions=self.source.model.functions,
                ir_version=max(min(self.source.model.ir_version, 10), 4),
            )
            run = session_for(model, node.op_type in graphs.PRODUCTS)
            self._kernels[key] = lambda arrays: run(None, {name: array for name, array in zip(names, arrays) if name})
        return self._kernels[key]


class GraphReference:
    """An ONNX graph as the reference model of a check."""

    def __init__(self, source: Source) -> None:
        self._evaluator = Evaluator(source)
        self._derived = source.derived()

    def __call__(self, arrays: Arrays, noise: tuple[int, float] | None = None) -> Arrays:
        if noise is None:
            return self._evaluator(arrays)
        if not noise[1]:
            return self._evaluator(arrays, before=_with_ties_broken)

        def disturb_outputs(node: NodeProto, _: Arrays, outputs: Arrays) -> Arrays:
            return [_disturbed(output, *noise) for output in outputs] if node.output[0] in self._derived else outputs

        return self._evaluator([_disturbed(np.asarray(array), *noise) for array in arrays], disturb_outputs)


def _disturbed(value: Array, bits: int, gain: float) -> Array:
    if not (graphs.is_fp32(value) or is_narrow(value)):
        return value
    own_bits = {"float16": 10, "bfloat16": 7}.get(value.dtype.name, 24)  # a narrow value has been rounded already
    with np.errstate(all="ignore"):
        disturbed = np.asarray(disturb(value.astype(np.float32), min(bits, own_bits - 1), gain)).astype(value.dtype)
    return np.where(np.isfinite(disturbed), disturbed, value)


def _with_ties_broken(node: NodeProto, inputs: Arrays, _: Arrays) -> Arrays | None:
    if node.op_type not in ("TopK", "ArgMax", "ArgMin") or not graphs.is_fp32(inputs[0]):
        return None
    jitter = np.random.default_rng(0).random(inputs[0].shape, np.float32)
    return [inputs[0] + np.nan_to_num(jitter * (np.abs(inputs[0]) * 1e-6 + 1e-30), posinf=0), *inputs[1:]]


def _declaration(name: str, value: Array | list[Array]) -> ValueInfoProto:
    helper = import_onnx().helper
    if not isinstance(value, list):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), None)
    dtype = value[0].dtype if value else np.dtype(np.float32)
    return helper.make_tensor_sequence_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)


def session_for(model: ModelProto, is_heavy: bool = False) -> Callable[..., Arrays]:
    """Returns a session for a small model: ONNX Runtime's, or else onnx's reference evaluator."""
    with suppress(Exception):  # it is not installed, or lacks this kernel. onnx's evaluator is slower, but equivalent
        from ...optional import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.enable_cpu_mem_arena, options.intra_op_num_threads = 4, False, 1 - is_heavy
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"]).run
    from onnx.reference import ReferenceEvaluator

    node = model.graph.node[0]
    if node.op_type.endswith("uantizeLinear") and model.opset_import[0].version < 19:
        model.opset_import[0].version = 19  # it has them only from there on, with the same meaning
    if node.op_type == "MaxPool" and len(node.output) == 1 and _is_plain_pool(node):
        return lambda _, feed: [_max_pool(node, feed["in0"])]
    return ReferenceEvaluator(model).run


def _is_plain_pool(node: NodeProto) -> bool:
    is_dense = set(graphs.attribute(node, "dilations", [1])) == {1}
    return (
        is_dense
        and not graphs.attribute(node, "ceil_mode")
        and graphs.attribute(node, "auto_pad", b"NOTSET") == b"NOTSET"
    )


def _max_pool(node: NodeProto, x: Array) -> Array:
    """Computes MaxPool with NumPy. onnx's evaluator loops over every value in Python, which is very slow."""
    window = graphs.attribute(node, "kernel_shape")
    pads = graphs.attribute(node, "pads", [0, 0] * len(window))
    strides = graphs.attribute(node, "strides", [1] * len(window))
    padded = np.pad(x, [(0, 0), (0, 0), *zip(pads, pads[len(window) :])], constant_values=x.min(initial=0))
    views: Any = np.lib.stride_tricks.sliding_window_view(padded, window, tuple(range(2, x.ndim)))
    strided = views[(..., *(slice(None, None, step) for step in strides), *[slice(None)] * len(window))]
    return strided.max(tuple(range(x.ndim, views.ndim)))
