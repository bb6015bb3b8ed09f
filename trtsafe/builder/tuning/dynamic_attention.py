"""Rewrites self-attention with dynamic shapes into the form that TensorRT 8.6 fuses into one kernel.

That form has batch and heads in one axis, and no mask. So a padding mask becomes an extra feature of each head, which
is 1 in each query, and hugely negative in each masked key. The projections' weights are padded to make room for it.
"""

from __future__ import annotations

from typing import Collection

import numpy as np

from ...foreign import Array, NodeProto
from ..onnx import graphs
from ..onnx.graphs import Editor, import_onnx
from ..onnx.source import Source
from . import self_attention
from .self_attention import BY_HEAD, Projection, SelfAttention

_PADDED_HEAD_SIZES = {32: 40, 64: 80}  # the next that TensorRT has a kernel for
_MASKED = -1e30  # finite in TF32 too. In fp16, TensorRT clamps it
_LARGEST_SCALE = 0.5  # so that a masked score stays finite in fp16
_MOST_BYTES = 1 << 30  # as the padded weights stay within the model, which cannot exceed 2 GiB


def fusible(source: Source, kept: Collection[str]) -> dict[str, SelfAttention]:
    """Returns the self-attentions that can be rewritten, by the names of their output projections."""
    if source.external_files or source.model.ByteSize() > _MOST_BYTES:
        return {}
    return {
        name: attention
        for name, attention in self_attention.find(source, kept).items()
        if attention.queries.head_size in _PADDED_HEAD_SIZES and 0 < attention.scale <= _LARGEST_SCALE
    }


def rewrite(source: Source, kept: Collection[str]) -> None:
    """Edits the graph in place."""
    found, editor = fusible(source, kept), _AttentionEditor(source)
    queries = {attention.queries_by_head: attention.queries for attention in found.values()}
    for node in editor.graph.node:
        editor.beside = node.name
        if node.name in found:
            editor.add_attention(found[node.name], node)
        elif node.op_type == "Shape" and node.input[0] in queries and not node.attribute:
            editor.add_shape(queries[node.input[0]], node.output[0])  # or it would keep the old projection
        else:
            editor.keep(node)
    editor.finish()
    graphs.drop_unused_weights(editor.graph)


class _AttentionEditor(Editor):
    def __init__(self, source: Source) -> None:
        super().__init__(source.model.graph)
        self._source, self._known = source, graphs.constants(self.graph)

    def add_attention(self, attention: SelfAttention, output_projection: NodeProto) -> None:
        tokens, _, _, heads, size = attention.queries
        padded = _PADDED_HEAD_SIZES[size] if attention.key_mask else size
        extra = np.tile(np.arange(padded) == size, heads).astype(np.float32)
        queries = self._project(attention.queries, padded, extra)
        keys, values = (self._project(each, padded, 0 * extra) for each in (attention.keys, attention.values))
        if attention.key_mask:  # with zeros for the masked values, a sequence without any key gives zeros
            mask = self.add("Transpose", self.add("Squeeze", attention.key_mask, self.constant([1])), perm=[0, 2, 1])
            keys = self.add("Where", mask, keys, self.constant(_MASKED * extra, np.float32))
            values = self.add("Where", mask, values, self.constant(0, np.float32))
        batch, length = self._batch_and_length(tokens)
        all_heads = self.add("Mul", batch, self.constant([heads]))

        def by_head(rows: str) -> str:
            split = self._reshape(rows, batch, length, heads, padded)
            return self._reshape(self.add("Transpose", split, perm=BY_HEAD), all_heads, length, padded)

        scores = self.add("MatMul", by_head(queries), self.add("Transpose", by_head(keys), perm=[0, 2, 1]))
        weights = self.add("Softmax", self.add("Mul", scores, self.constant(attention.scale, np.float32)), axis=-1)
        attended = self._reshape(self.add("MatMul", weights, by_head(values)), batch, heads, length, padded)
        joined = self._reshape(self.add("Transpose", attended, perm=BY_HEAD), batch, length, heads * padded)
        weight = _with_padded_heads(self._array(output_projection.input[1]).T, heads, padded).T
        inputs = joined, self._initializer(weight)
        self.keep(output_projection).input[:] = inputs

    def add_shape(self, projection: Projection, output: str) -> None:
        """Computes the shape that a projection has by head, without the projection."""
        batch, length = self._batch_and_length(projection.tokens)
        heads, size = self.constant([projection.heads]), self.constant([projection.head_size])
        self.add("Concat", batch, heads, length, size, axis=0, output=output)

    def _project(self, projection: Projection, padded: int, extra: Array) -> str:
        """Adds a projection with padded heads, whose bias has `extra` added."""
        weight = _with_padded_heads(self._array(projection.weight), projection.heads, padded)
        bias = _with_padded_heads(self._array(projection.bias), projection.heads, padded) if projection.bias else 0
        product = self.add("MatMul", projection.tokens, self._initializer(weight))
        return self.add("Add", self._initializer(extra + bias), product)

    def _batch_and_length(self, tokens: str) -> list[str]:
        shape = self.add("Shape", tokens)
        return [self.add("Gather", shape, self.constant([axis])) for axis in (0, 1)]

    def _reshape(self, value: str, *sizes: str | int) -> str:
        names = [size if isinstance(size, str) else self.constant([size]) for size in sizes]
        return self.add("Reshape", value, self.add("Concat", *names, axis=0))

    def _array(self, name: str) -> Array:
        return self._source.array(self._known[name])

    def _initializer(self, values: Array) -> str:
        """Adds a weight as an initializer, which a refit can replace by its name."""
        self.graph.initializer.append(import_onnx().numpy_helper.from_array(values, self.new_name("weight")))
        return self.graph.initializer[-1].name


def _with_padded_heads(values: Array, heads: int, size: int) -> Array:
    """Pads each head along the last axis to `size` features, with zeros."""
    by_head = values.reshape(*values.shape[:-1], heads, -1)
    widths = [(0, 0)] * values.ndim + [(0, size - by_head.shape[-1])]
    return np.pad(by_head, widths).reshape(*values.shape[:-1], heads * size)
