"""Constant-folds the sizes, indices and scales that an exporter computes at each call, so that all shapes are known."""

from __future__ import annotations

from contextlib import suppress
from math import prod

import numpy as np

from ...foreign import Array
from ..onnx import graphs
from ..onnx.evaluate import Evaluator
from ..onnx.graphs import Editor, import_onnx
from ..onnx.source import ONNX_TYPES, Source

# In one constant, by its type. More floats may be weights, which a refit replaces.
_MOST_VALUES = {ONNX_TYPES["float32"]: 1, **{ONNX_TYPES[name]: 1 << 16 for name in ("int32", "int64", "bool")}}


def fold_shapes(source: Source) -> None:
    """Replaces each node by a constant if its few values follow from shapes and constants alone."""
    evaluator, graph = Evaluator(source), source.model.graph
    most = {name: _MOST_VALUES[kind] for name, kind in graphs.types(source.model).items() if kind in _MOST_VALUES}
    while folded := _foldable(source, evaluator, most):  # each round may tell ONNX further shapes
        editor = Editor(graph)
        for node in graph.node:
            editor.beside, name = node.name, node.output[0]
            if name in folded:
                editor.add("Constant", value=import_onnx().numpy_helper.from_array(folded[name]), output=name)
            else:
                editor.keep(node)
        editor.finish()
    graphs.drop_unused_weights(graph)


def _foldable(source: Source, evaluator: Evaluator, most: dict[str, int]) -> dict[str, Array]:
    """Computes the values that follow from what is known now, and have no more elements than `most` allows."""
    known, shapes = graphs.constants(source.model.graph), graphs.fixed_shapes(source.model)
    small = (name for name, tensor in known.items() if prod(tensor.dims) <= most.get(name, -1))
    values = {name: source.array(known[name]) for name in small}
    for node in source.model.graph.node:
        result, *others = node.output
        if others or result in known or result not in most or node.domain or graphs.subgraphs(node):
            continue
        with suppress(Exception):  # an input is not known, or there is no kernel
            operands = [
                np.empty(shapes[name], bool) if node.op_type == "Shape" else values[name] for name in node.input
            ]
            value = evaluator.compute(node, operands)[0]
            if value.size <= most[result] and np.isfinite(value).all():  # NaN and infinity stay as they are spelled
                values[result] = value
    return {name: value for name, value in values.items() if name not in known}
