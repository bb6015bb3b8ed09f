"""Generates values like an example's, so that no two rows, tokens or pixels of a case are equal."""

from __future__ import annotations

from typing import NamedTuple, Sequence

import numpy as np

from ...foreign import Array, Arrays
from ...runtime.signature import Shape, TensorSpec
from ..inputs.shapes import resized

_FEW = 16  # an input with this few distinct values holds labels or sentinels, so none are interpolated
_SAMPLE = 1 << 12
_MASKED = -1e3  # an additive attention mask has values this low


class Role(NamedTuple):
    """What an input is used for, as far as that limits its values."""

    is_mask: bool  # of zeros and ones
    is_counts: bool  # sizes or lengths, on which the other inputs' meaning depends
    rows: int | None  # of the embedding table in which it is looked up


def roles_of(specs: Sequence[TensorSpec], arrays: Arrays) -> list[Role]:
    """Infers each input's role from its name, dtype and values."""

    def role(spec: TensorSpec, array: Array) -> Role:
        is_side_input = not _is_float(array) and len(specs) > 1
        could_be_mask = "mask" in spec.name.lower() or (is_side_input and array.ndim > 1)
        is_mask = could_be_mask and array.size > 1 and bool(((array == 0) | (array == 1)).all())
        return Role(is_mask, spec.on_host or (is_side_input and array.ndim < 2), spec.rows)

    return list(map(role, specs, arrays))


def is_constant(array: Array) -> bool:
    return array.size > 1 and not _varies(array)


def are_constant(arrays: Arrays, roles: Sequence[Role]) -> bool:
    """Whether a call's data is all constant, as `torch.ones` is. An engine can be right on that by accident."""
    data = [array for array, role in zip(arrays, roles) if not (role.is_mask or role.is_counts)] or arrays
    return any(map(is_constant, data)) and not any(map(_varies, data))


def padded(mask: Array) -> Array:
    return mask * (np.arange(mask.shape[-1]) < 0.75 * mask.shape[-1]).astype(mask.dtype)


def varied(array: Array, role: Role, rng: np.random.Generator) -> Array:
    """Makes other values of the same shape and kind."""
    if role.rows and is_constant(array):
        return _drawn(array, array.shape, role, rng)
    if role.is_counts or (role.is_mask and array.any()):
        return array
    if is_constant(array) or not array.any():
        return _drawn(array, array.shape, role, rng)
    shuffled = rng.permutation(array.ravel()).reshape(array.shape)
    return shuffled if _is_whole(array) else np.asarray(shuffled * 0.875, array.dtype)


def grown(array: Array, shape: Shape, role: Role, rng: np.random.Generator) -> Array:
    """Resizes an example to a shape. Where the shape is larger, each further element gets a new random value."""
    axes = [axis for axis, size in enumerate(shape) if size > array.shape[axis]]
    if not axes or _is_additive_mask(array):
        return resized(array, shape)
    if role.is_counts and not role.rows:
        return _counts(array, shape[0], rng)
    if role.is_mask and not role.rows:
        values = _with_own_padding(resized(array, shape), rng)
    else:
        values = _with_own_statistics(_drawn(array, shape, role, rng), axes, rng)
    corner = tuple(slice(min(sizes)) for sizes in zip(array.shape, shape))
    values[corner] = array[corner]
    return values


def _is_float(array: Array) -> bool:
    return array.dtype.kind not in "biu"


def _varies(array: Array) -> bool:
    return bool(np.isfinite(array).any() and np.nanmin(array) < np.nanmax(array))


def _is_whole(array: Array) -> bool:
    return not _is_float(array) or bool((array == np.round(array)).all())


def _has_few_values(array: Array) -> bool:
    return len(np.unique(array.flat[:: array.size // _SAMPLE | 1])) <= _FEW


def _is_additive_mask(array: Array) -> bool:
    return _is_float(array) and array.size > 1 and array.min() <= _MASKED and array.max() == 0


def _drawn(array: Array, shape: Shape, role: Role, rng: np.random.Generator) -> Array:
    """Draws from the example's values, or from a safe range if it has just one. Integers may be indices."""
    if _varies(array):
        return rng.choice(array.ravel(), shape)
    value = array.flat[0] if array.size else 0
    values: Array
    if not _is_float(array):
        is_bytes = array.dtype == np.uint8 and not role.is_mask
        values = rng.integers(0, role.rows or (256 if is_bytes else max(int(value), 1) + 1), shape)
    elif array.size == 1 and value:  # a timestep or a scale, whose magnitude matters
        values = float(value) * rng.uniform(0.25, 1, shape)
    else:
        values = rng.random(shape, np.float32) * 2 - 0.5
    return np.asarray(values).astype(array.dtype)


def _with_own_statistics(values: Array, axes: Sequence[int], rng: np.random.Generator) -> Array:
    """Gives each slice along the axes a different mean. Otherwise large random slices have equal means and maxima."""
    if _has_few_values(values) or not np.isfinite(values).all():
        return values
    blended = values.astype(np.result_type(values.dtype, np.float32))
    for axis in axes:
        per_slice = [size if other == axis else 1 for other, size in enumerate(values.shape)]
        share = rng.uniform(0, 0.5, per_slice)
        blended *= 1 - share
        blended += share * rng.choice(values.ravel(), per_slice)
    return (np.round(blended) if _is_whole(values) else blended).astype(values.dtype)


def _with_own_padding(mask: Array, rng: np.random.Generator) -> Array:
    """Pads each row of a mask to a different length. An input of all zeros may not be a mask, and is left alone."""
    length = mask.shape[-1]
    ends = rng.integers((length + 1) // 2, length + 1, (*mask.shape[:-1], 1))
    return np.where((np.arange(length) >= ends) & (mask[..., :1] == 1), np.zeros_like(mask), mask)


def _counts(array: Array, count: int, rng: np.random.Generator) -> Array:
    """Adds lengths no greater than the example's last, so that they stay sorted for `pack_padded_sequence`."""
    last = int(array[-1]) if array.size else 1
    more = rng.integers(min(last, 1), last + 1, count - len(array))
    return np.concatenate([array, np.sort(more)[::-1].astype(array.dtype)])
