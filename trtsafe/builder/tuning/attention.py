"""Spells the attention of a few images in the form for which TensorRT 8.6 has the fewest and quickest kernels."""

from __future__ import annotations

import numpy as np

from ..onnx import graphs
from ..onnx.source import ONNX_TYPES
from .draft import Draft

_MOST_IMAGES, _MOST_TOKENS = 8, 256  # with some 200 tokens, it pays for 1 and 8 images, and not for 32


def unpack(draft: Draft) -> None:
    """Cuts a packed projection along its features, and scales after the product, which spares a copy.

    It also adds a mask of zeros, since the kernel for masked attention is the quicker one.
    """
    types = graphs.types(draft.flow.source.model)
    for node in draft.each_node():
        is_wide = types.get(node.output[0]) == ONNX_TYPES["float32"]  # in fp16, the product would overflow sooner
        weights = draft.maker(node.input[0], "Softmax") if is_wide and node.op_type == "MatMul" else None
        scores = weights and draft.maker(weights.input[0], "MatMul")
        if not (weights and scores):
            draft.keep(node)
            continue
        (left, left_scale), (right, right_scale) = (_before_scaling(draft, name) for name in scores.input)
        unturned = draft.before_transpose(right, [0, 1, 3, 2])
        queries = _cut_anew(draft, left)
        keys = unturned and _cut_anew(draft, unturned)
        values = _cut_anew(draft, node.input[1])
        if not (queries and keys and values):
            draft.keep(node)  # what was cut for it is dropped, as nothing reads that
            continue
        product = draft.add("MatMul", queries, draft.add("Transpose", keys, perm=[0, 1, 3, 2]))
        scaled = draft.add("Mul", product, draft.constant(left_scale * right_scale, np.float32))
        mask = draft.constant(np.zeros((1, 1, 1, draft.shapes[right][3])), np.float32)
        inputs = draft.keep_on(weights, [draft.add("Add", scaled, mask)]), values
        draft.keep(node).input[:] = inputs


def _before_scaling(draft: Draft, name: str) -> tuple[str, float]:
    """Returns a value as it was before it was multiplied by a constant number, and that number, or else 1."""
    scaling = draft.maker(name, "Mul")
    factor = scaling and draft.flow.known.get(scaling.input[1])
    if scaling and factor and list(factor.dims) in ([], [1]):
        return scaling.input[0], draft.flow.source.array(factor).item()
    return name, 1


def _cut_anew(draft: Draft, name: str) -> str | None:
    """Slices heads from `x`, if they are one of `x.reshape(b, n, 3, heads, -1).permute(2, 0, 3, 1, 4).unbind()`."""
    squeeze = draft.maker(name, "Squeeze")
    split = squeeze and draft.maker(squeeze.input[0], "Split")
    by_token = split and len(split.output) == 3 and draft.before_transpose(split.input[0], [2, 0, 3, 1, 4])
    stacking = by_token and draft.maker(by_token, "Reshape")
    if not (squeeze and split and stacking and draft.shapes[split.input[0]] == (3, *draft.shapes[name])):
        return None
    batch, heads, length, width = draft.shapes[name]
    packed, features = stacking.input[0], heads * width
    if draft.shapes[packed] != (batch, length, 3 * features) or batch > _MOST_IMAGES or length > _MOST_TOKENS:
        return None
    start = list(split.output).index(squeeze.input[0]) * features
    part = draft.add("Slice", packed, *(draft.constant([bound]) for bound in (start, start + features, 2)))
    return draft.add("Transpose", draft.reshape(part, batch, length, heads, width), perm=[0, 2, 1, 3])
