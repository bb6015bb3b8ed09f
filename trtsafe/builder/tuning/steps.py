"""Decides which graphs are tuned, and runs the passes in order."""

from __future__ import annotations

from typing import Collection

from ...runtime import tensorrt
from ..onnx.source import Source
from . import attention, folding, masks, rows
from .graph_pass import GraphPass


def applies_to(source: Source) -> bool:
    """Whether a graph has attention, fixed shapes, and no quantized layer."""
    softmaxed = {node.output[0] for node in source.model.graph.node if node.op_type == "Softmax"}
    attends = any(node.op_type == "MatMul" and node.input[0] in softmaxed for node in source.model.graph.node)
    is_fixed = all(-1 not in spec.shape for spec in source.inputs)
    return attends and is_fixed and source.opset >= 13 and not source.is_quantized()


def tuned(source: Source, kept: Collection[str]) -> Source:
    """Returns a tuned copy. The nodes named in `kept` stay as they are."""
    source = source.copy()
    del source.model.graph.value_info[:]
    folding.fold_shapes(source)
    steps = [masks.leave_out_repeats, masks.zero_rows_after_the_projection]
    if tensorrt.is_before(9):
        steps.append(attention.unpack)
    steps += [rows.embed_patches, rows.drop_unread, rows.flatten]
    for step in steps:
        graph_pass = GraphPass(source, kept)
        step(graph_pass)
        graph_pass.finish()
    return source
