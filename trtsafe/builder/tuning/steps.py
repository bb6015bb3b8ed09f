"""Decides which graphs are tuned, and runs the passes in order."""

from __future__ import annotations

from typing import Collection

from ...runtime import tensorrt
from ..onnx.source import Source
from . import attention, dynamic_attention, folding, gelu, masks, rows
from .graph_pass import GraphPass


def applies_to(source: Source, precision: str | None) -> bool:
    """Whether a graph has attention and no quantized layer. With dynamic shapes, only TensorRT 8 in fp16 gains."""
    softmaxed = {node.output[0] for node in source.model.graph.node if node.op_type == "Softmax"}
    attends = any(node.op_type == "MatMul" and node.input[0] in softmaxed for node in source.model.graph.node)
    if not attends or source.opset < 13 or source.is_quantized():
        return False
    if _has_fixed_shapes(source):
        return True
    return precision == "fp16" and tensorrt.is_before(9) and bool(dynamic_attention.fusible(source, ()))


def _has_fixed_shapes(source: Source) -> bool:
    return all(-1 not in spec.shape for spec in source.inputs)


def tuned(source: Source, kept: Collection[str]) -> Source:
    """Returns a tuned copy. The nodes named in `kept` stay as they are."""
    source = source.copy()
    del source.model.graph.value_info[:]
    if not _has_fixed_shapes(source):
        dynamic_attention.rewrite(source, kept)
        return source
    folding.fold_shapes(source)
    steps = [masks.leave_out_repeats, masks.zero_rows_after_the_projection]
    if tensorrt.is_before(9):
        steps += [attention.unpack, gelu.avoid_division]
    steps += [rows.embed_patches, rows.drop_unread, rows.flatten]
    for step in steps:
        graph_pass = GraphPass(source, kept)
        step(graph_pass)
        graph_pass.finish()
    return source
