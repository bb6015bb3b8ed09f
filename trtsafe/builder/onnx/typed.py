"""Puts the precision into the ONNX graph, for a strongly typed network. Inputs and outputs keep their types."""

from __future__ import annotations

import os
from typing import Any, Collection, Sequence

import numpy as np

from ...errors import BuildError
from . import graphs
from .evaluate import Arrays, Evaluator
from .graphs import Editor, import_onnx
from .source import ONNX_TYPES, Source

LARGEST_HALF = 65504
_FLOAT = ONNX_TYPES["float32"]
_STAY_FP32 = ("Cast", "CastLike", "Shape", "Size", "Range", "CumSum", "RoiAlign", "QuantizeLinear", "DequantizeLinear")
_QUANTIZED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_BINS, _LEVELS = 2048, 128
_LARGEST_INLINE = 1024  # bytes


def narrowed(source: Source, precision: str, kept: Collection[str], folder: str) -> Source:
    """The graph in fp16 or bf16, but for the nodes named in `kept`, and for arithmetic on shapes and weights alone."""
    narrowing = _Narrowing(source, precision, kept)
    editor = narrowing.edit(source.model.graph, source.derived(), {})
    return _assemble(source, editor, narrowing.weights, folder)


class _Narrowing:
    """Gives each fp32 value a narrow twin where a node can take one. `weights` collects the twins of constants."""

    def __init__(self, source: Source, precision: str, kept: Collection[str]) -> None:
        self.weights: list[Any] = []
        self._source, self._precision, self._kept = source, precision, kept
        self._type = ONNX_TYPES["float16" if precision == "fp16" else "bfloat16"]
        self._types = {
            **source.parsed_types,
            **{name: kind for name, kind in graphs.types(source.model).items() if kind},
        }
        self._dequantized = {node.output[0] for node in source.nodes() if node.op_type == "DequantizeLinear"}

    def edit(self, graph: Any, derived: set[str], outer_constants: dict[str, Any], prefix: str = "") -> Editor:
        """Converts a graph, and those of its loops and branches. Each keeps the types of its inputs and outputs."""
        editor, known = Editor(graph), {**outer_constants, **graphs.constants(graph)}
        twins: dict[str, str] = {}

        def twin(name: str) -> str:
            if name not in twins and name in known:
                twins[name] = editor.new_name(self._precision)
                self.weights.append(_narrow_tensor(twins[name], self._source.array(known[name]), self._type))
            elif name not in twins:
                twins[name] = editor.add("Cast", name, to=self._type)
            return twins[name]

        for original in graph.node:
            editor.beside = prefix + original.name
            places = self._narrow_inputs(original, known) if not derived.isdisjoint(original.input) else []
            inputs = [twin(name) if place in places else name for place, name in enumerate(original.input)]
            node = editor.keep(original)
            node.input[:] = inputs
            for number, inner in enumerate(() if original.name in self._kept else graphs.subgraphs(node)):
                inside = graphs.derived(inner, (*derived, *(value.name for value in inner.input)))
                self.edit(inner, inside, known, f"{editor.beside}.{number}/").finish()
            for place, name in enumerate(original.output if places else ()):
                if self._types.get(name) == _FLOAT:
                    node.output[place] = twins[name] = editor.new_name(self._precision)
                    editor.add("Cast", twins[name], to=_FLOAT, output=name)  # dropped unless something reads it
        return editor

    def _narrow_inputs(self, node: Any, known: dict[str, Any]) -> list[int]:
        """The places of the inputs that are to be narrow. There are none if the node stays as it is."""
        places = [] if node.name in self._kept else _narrowable_inputs(node, self._types, self._source.opset)
        floats = [node.input[place] for place in places]
        constants = (self._source.array(known[name]) for name in floats if name in known)
        # What reads a dequantized value runs in int8, unless a cast comes between.
        stays = not self._dequantized.isdisjoint(floats) or (
            self._precision == "fp16" and any(map(is_beyond_fp16, constants))
        )
        return [] if stays else places


def is_beyond_fp16(values: Any) -> bool:
    """A hugely negative scalar is an attention mask's, and may be clamped."""
    beyond = values[np.abs(values) > LARGEST_HALF]
    return bool(np.isfinite(beyond).any()) and not (values.size == 1 and values.item() < 0)


def _narrowable_inputs(node: Any, types: dict[str, int], opset: int) -> list[int]:
    defs = import_onnx().defs
    unknown = not all(types.get(name) for name in (*node.input, *node.output) if name)
    if unknown or node.op_type in _STAY_FP32 or graphs.subgraphs(node) or node.domain:
        return []
    if not defs.has(node.op_type):  # a plugin's
        return []
    try:
        formal = defs.get_schema(node.op_type, opset).inputs
    except defs.SchemaError:  # one from a later opset, which TensorRT takes all the same
        formal = defs.get_schema(node.op_type).inputs
    floats = [place for place, name in enumerate(node.input) if types.get(name) == _FLOAT]
    places = [place for place in floats if "tensor(float16)" in formal[min(place, len(formal) - 1)].types]
    return [place for place in places if node.op_type != "Resize" or place == 0]


def _narrow_tensor(name: str, values: Any, kind: int) -> Any:
    if kind == ONNX_TYPES["float16"]:
        bits = np.where(np.isinf(values), values, np.clip(values, -LARGEST_HALF, LARGEST_HALF)).astype("<f2")
    else:  # the upper half, rounded to even, and short of infinity
        whole = np.where(np.isinf(values), values, np.clip(values, -3.38e38, 3.38e38)).astype("<f4").view("<u4")
        bits = ((whole + np.uint32(0x7FFF) + (whole >> 16 & 1)) >> 16).astype("<u2")
    return import_onnx().TensorProto(name=name, data_type=kind, dims=values.shape, raw_data=bits.tobytes())


def quantized(source: Source, kept: Collection[str], batches: Sequence[Arrays], entropy: bool, folder: str) -> Source:
    """With the operands of each convolution and matrix product quantized: weights by channel, others as a whole."""
    graph, types = source.model.graph, graphs.types(source.model)
    nodes = [it for it in graph.node if it.op_type in _QUANTIZED and types.get(it.input[0]) == _FLOAT]
    chosen = {node.name for node in nodes if node.name not in kept}
    if not chosen:
        raise BuildError(f"{source.label} has no convolution or matrix product to run in int8.")
    if source.opset < 10:
        raise BuildError(f"int8 needs opset 10 or later, and {source.label} has {source.opset}.")
    editor, known = Editor(graph), graphs.constants(graph)
    measured = {name for node in nodes if node.name in chosen for name in node.input[:2] if name not in known}
    limits, restored = _limits(source, measured, batches, entropy), {}
    for original in graph.node:
        editor.beside, inputs = original.name, list(original.input)
        for place, name in enumerate(inputs[:2] if original.name in chosen else ()):
            limit: Any = limits.get(name)
            axis: dict[str, Any] = {}
            if name in known:
                values = np.abs(source.array(known[name]))
                outer = original.op_type == "Conv" or graphs.attribute(original, "transB")
                channel = 0 if outer else values.ndim - 1 if original.op_type == "MatMul" else 1
                axis = {"axis": channel} if place and values.ndim > 1 and source.opset >= 13 else {}
                limit = values.max(tuple(set(range(values.ndim)) - set(axis.values())))
            if name in known or name not in restored:
                scale = np.maximum(limit, 1e-12) / 127
                ends = editor.constant(scale, np.float32), editor.constant(np.zeros_like(scale), np.int8)
                restored[name] = editor.add(
                    "DequantizeLinear", editor.add("QuantizeLinear", name, *ends, **axis), *ends, **axis
                )
            inputs[place] = restored[name]
        editor.keep(original).input[:] = inputs
    return _assemble(source, editor, [], folder)


def _limits(source: Source, names: set[str], batches: Sequence[Arrays], entropy: bool) -> dict[str, float]:
    """The size at which each value is clipped."""
    evaluator, largest = Evaluator(source), dict.fromkeys(names, 0.0)
    counts = {name: np.zeros(_BINS) for name in names}

    def measure(node: Any, inputs: Arrays, _: Arrays) -> None:
        for name, value in zip(node.input, inputs):
            if name in names and value.size and node.op_type in _QUANTIZED:
                if counting:
                    counts[name] += np.histogram(np.abs(value[value != 0]), _BINS, (0, largest[name] or 1))[0]
                else:
                    largest[name] = max(largest[name], float(np.abs(value).max()))

    for counting in (False, True)[: 1 + entropy]:  # noqa: B007 (`measure` reads it)
        for batch in batches:
            try:
                evaluator(batch, measure)
            except Exception as error:
                raise BuildError(f"{source.label} cannot be run on the CPU to calibrate it: {error}") from error
    return {name: largest[name] * (_least_divergent(counts[name]) if entropy else 1) for name in names}


def _least_divergent(counts: Any) -> float:
    """The share of the range whose 128 levels lose the least information."""
    divergences = {}
    for end in range(_BINS, _LEVELS - 1, -_LEVELS // 2):
        clipped, level = counts[:end].copy(), np.arange(end) * _LEVELS // end
        clipped[-1] += counts[end:].sum()
        filled = clipped > 0
        coarse = (np.bincount(level, counts[:end]) / np.maximum(np.bincount(level, filled), 1))[level][filled] + 1e-3
        divergences[end] = np.sum(clipped[filled] * np.log(clipped[filled] / coarse))
    return min(divergences, key=divergences.__getitem__) / _BINS


def _assemble(source: Source, editor: Editor, weights: list[Any], folder: str) -> Source:
    onnx, old = import_onnx(), source.model
    model = onnx.ModelProto(ir_version=max(old.ir_version, 4), opset_import=old.opset_import, functions=old.functions)
    names = {spec.name for spec in source.inputs}
    model.graph.name = old.graph.name
    model.graph.input.extend(value for value in old.graph.input if value.name in names)
    model.graph.output.extend(old.graph.output)
    editor.finish(model.graph)
    used = {name for node in model.graph.node for name in graphs.reads(node)} | {it.name for it in old.graph.output}
    model.graph.initializer.extend(tensor for tensor in old.graph.initializer if tensor.name in used)
    while weights:
        model.graph.initializer.append(weights.pop())
    if not source.external_files:
        return source.with_model(model, None)
    path = os.path.join(folder, f"{len(os.listdir(folder))}.onnx")
    with open(f"{path}.data", "wb") as file:  # a model cannot hold more than 2 GiB itself
        for tensor in graphs.tensors(model.graph):
            data = source.external_bytes(tensor) if tensor.data_location else tensor.raw_data
            if tensor.data_location or len(data) > _LARGEST_INLINE:
                entry = {"location": os.path.basename(file.name), "offset": file.tell(), "length": file.write(data)}
                tensor.CopyFrom(onnx.TensorProto(name=tensor.name, data_type=tensor.data_type, dims=list(tensor.dims)))
                tensor.data_location = onnx.TensorProto.EXTERNAL
                for key, value in entry.items():
                    tensor.external_data.add(key=key, value=str(value))
    return source.with_model(model, path)
