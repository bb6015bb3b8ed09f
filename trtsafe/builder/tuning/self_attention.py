"""Recognises multi-head self-attention in an fp32 graph with dynamic shapes, from its projections to its output's."""

from __future__ import annotations

from contextlib import suppress
from typing import Collection, NamedTuple

from ...foreign import NodeProto
from ..onnx import graphs
from ..onnx.flow import Flow
from ..onnx.graphs import attribute
from ..onnx.half import LARGEST_HALF
from ..onnx.source import ONNX_TYPES, Source

BY_HEAD = [0, 2, 1, 3]  # swaps the axes of tokens and heads


class Projection(NamedTuple):
    """`tokens @ weight + bias`, split into heads."""

    tokens: str
    weight: str
    bias: str | None
    heads: int
    head_size: int


class SelfAttention(NamedTuple):
    """Attention whose queries, keys and values are projections of the same tokens.

    Attributes:
        queries_by_head: The value with the axes of batch, heads, tokens and features.
        key_mask: Booleans of the shape (batch, 1, 1, tokens). A sequence without any key gives zeros.
    """

    queries: Projection
    keys: Projection
    values: Projection
    queries_by_head: str
    scale: float
    key_mask: str | None


class _Mismatch(Exception):
    """The graph has another pattern here."""


def find(source: Source, kept: Collection[str]) -> dict[str, SelfAttention]:
    """Returns each self-attention without a node in `kept`, by the name of its output projection."""
    matcher, found = _Matcher(source, kept), {}
    for node in source.model.graph.node:
        with suppress(_Mismatch):
            found[node.name] = matcher.attention_before(node.output[0])
    return found


def _require(condition: object) -> None:
    if not condition:
        raise _Mismatch


class _Matcher:
    """Follows values backwards. Its methods raise `_Mismatch` where they find something else than they expect."""

    def __init__(self, source: Source, kept: Collection[str]) -> None:
        self._flow, self._kept = Flow(source), kept
        self._shapes, self._types = graphs.symbolic_shapes(source.model), graphs.types(source.model)

    def attention_before(self, projected: str) -> SelfAttention:
        joined, _ = self._linear(projected)
        reshaped = self._before_transpose(self._inputs(joined, "Reshape")[0], BY_HEAD)
        attended = self._inputs(reshaped, "Reshape")[0] if self._maker(reshaped, "Reshape") else reshaped
        heads, has_keys = self._inputs(attended, "Mul") if self._maker(attended, "Mul") else (attended, None)
        weights, values_by_head = self._inputs(heads, "MatMul")
        softmax = self._flow.sole(weights, "Softmax")
        _require(softmax and attribute(softmax, "axis", -1) in (-1, 3))
        scores, key_mask = self._inputs(weights, "Softmax")[0], None
        if has_keys:
            scores, bias = self._inputs(scores, "Add")
            key_mask = self._without_repeats(self._boolean_mask(bias, has_keys))
        product, scale = self._before_scaling(scores)
        (by_head, query_scale), (turned, key_scale) = map(self._before_scaling, self._inputs(product, "MatMul"))
        queries, values = self._projection(by_head, BY_HEAD), self._projection(values_by_head, BY_HEAD)
        keys, scale = self._projection(turned, [0, 2, 3, 1]), scale * query_scale * key_scale
        _require(len({(each.tokens, each.heads, each.head_size) for each in (queries, keys, values)}) == 1)
        _require(self._shapes.get(joined, ())[:-1] == self._shapes[queries.tokens][:-1])
        _require(reshaped == attended or self._keeps_its_shape(attended, reshaped, self._shapes[by_head]))
        return SelfAttention(queries, keys, values, by_head, scale, key_mask)

    def _keeps_its_shape(self, heads: str, reshaped: str, queries_shape: tuple[object, ...]) -> bool:
        """Whether this is transformers' `heads.reshape(len(heads), -1, tokens, features)`, which changes nothing."""
        before, after = self._shapes.get(heads, ()), self._shapes.get(reshaped, ())
        return before[:1] == after[:1] and after[2:] == queries_shape[2:]

    def _projection(self, by_head: str, order: list[int]) -> Projection:
        split = self._before_transpose(by_head, order)
        product, bias = self._inputs(split, "Reshape")[0], None
        if self._maker(product, "Add"):
            product, bias = sorted(self._inputs(product, "Add"), key=self._flow.known.__contains__)
        tokens, weight = self._linear(product)
        shape, features = self._shapes.get(split, ()), self._flow.known[weight].dims[1]
        _require(len(shape) == 4 and shape[:2] == self._shapes.get(tokens, ())[:-1])
        _require(bias is None or (bias in self._flow.known and self._flow.known[bias].dims == [features]))
        head_size = shape[3]
        if not isinstance(head_size, int):
            raise _Mismatch
        return Projection(tokens, weight, bias, features // head_size, head_size)

    def _linear(self, product: str) -> list[str]:
        """Returns the input and the weight of a matmul with a constant fp32 matrix."""
        inputs = self._inputs(product, "MatMul")
        weight = self._flow.known.get(inputs[1])
        _require(weight and len(weight.dims) == 2 and weight.data_type == ONNX_TYPES["float32"])
        return inputs

    def _boolean_mask(self, bias: str, has_keys: str) -> str:
        """Returns the mask of `scaled_dot_product_attention`, from the two values into which the export turns it."""
        blocking, factor = self._inputs(bias, "Mul")
        blocked, lowest = self._inputs(blocking, "Mul")
        (mask,) = self._inputs(self._inputs(blocked, "Cast")[0], "Not")
        allowed, *axes = self._inputs(has_keys, "ReduceMax")
        reduction = self._flow.makers[has_keys]
        _require(factor == has_keys and (self._flow.scalar(lowest) or 0) <= -LARGEST_HALF)
        _require(self._inputs(allowed, "Cast") == [mask] and attribute(reduction, "keepdims", 1))
        _require((self._constant(axes[0]) if axes else attribute(reduction, "axes")) == [-1])
        return mask

    def _without_repeats(self, mask: str) -> str:
        """Returns a mask with one row for each sequence, which broadcasts to this one."""
        shape = self._shapes.get(mask, ())
        _require(self._types.get(mask) == ONNX_TYPES["bool"])
        if len(shape) == 4 and shape[1:3] == (1, 1):
            return mask
        if not self._maker(mask, "And"):
            return self._without_repeats(self._inputs(mask, "Expand", "Cast")[0])
        needed = [name for name in self._inputs(mask, "And") if not self._is_always_true(name)]
        _require(len(needed) == 1)
        return self._without_repeats(needed[0])

    def _is_always_true(self, name: str) -> bool:
        """Knows the form in which transformers says that each query attends: `True & (arange(length) >= 0)`."""
        if node := self._maker(name, "And", "Cast"):
            return all(map(self._is_always_true, node.input))
        if node := self._maker(name, "GreaterOrEqual"):
            return self._constant(node.input[1]) == 0 and self._counts_from_zero(node.input[0])
        filling = (node := self._maker(name, "ConstantOfShape")) and attribute(node, "value")
        return (self._flow.source.array(filling).item() if filling else self._constant(name)) is True

    def _counts_from_zero(self, name: str) -> bool:
        if node := self._maker(name, "Unsqueeze"):
            return self._counts_from_zero(node.input[0])
        node = self._maker(name, "Range")
        return bool(node and (self._constant(node.input[0]), self._constant(node.input[2])) == (0, 1))

    def _before_scaling(self, name: str) -> tuple[str, float]:
        node = self._maker(name, "Mul")
        factor = node and self._flow.scalar(node.input[1])
        return (node.input[0], factor) if node and factor else (name, 1)

    def _before_transpose(self, name: str, order: list[int]) -> str:
        (before,) = self._inputs(name, "Transpose")
        _require(attribute(self._flow.makers[name], "perm") == order)
        return before

    def _constant(self, name: str) -> object:
        tensor = self._flow.known.get(name)
        return tensor and self._flow.source.array(tensor).tolist()

    def _inputs(self, name: str, *operators: str) -> list[str]:
        node = self._maker(name, *operators)
        if not node:
            raise _Mismatch
        return list(node.input)

    def _maker(self, name: str, *operators: str) -> NodeProto | None:
        node = self._flow.makers.get(name)
        return node if node and node.op_type in operators and not node.domain and node.name not in self._kept else None
