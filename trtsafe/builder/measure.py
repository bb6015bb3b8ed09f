"""How far one output is from what it should be, such that no large part of it hides a wrong small one."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

_SLACK = 3  # one channel among thousands strays further than their average does
_FEW = 16  # values, below which a channel's own size says little


class Error(NamedTuple):
    size: float  # comparable to a tolerance
    words: str  # completes "output 'y' ..."


def comparable(value: Any) -> Any:
    array = np.asarray(value)
    return array if array.dtype.kind in "biu" else array.astype(np.float64 if array.dtype == np.float64 else np.float32)


def typical(values: Any) -> float:
    """The middle size of those that are neither zero nor infinite."""
    sizes = np.abs(values.ravel()[:: max(values.size >> 16, 1) | 1])
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(np.median(sizes)) if sizes.size else 0.0


def error_of(got: Any, expected: Any, leeway: Any = 0.0) -> Error:
    """`leeway` is how far each value may be off without counting; infinity leaves it out."""
    got, expected = comparable(got), comparable(expected)
    if got.shape != expected.shape:
        return Error(np.inf, f"has the shape {got.shape}, and the source's has {expected.shape}")
    counts = np.broadcast_to(~np.isinf(leeway), expected.shape)
    if expected.dtype.kind in "biu":
        return _discrete_error(got, expected, counts)
    finite = np.isfinite(expected)
    broken = counts & np.where(finite, ~np.isfinite(got), (got != expected) & ~(np.isnan(got) & np.isnan(expected)))
    if broken.any():
        return Error(np.inf, f"differs from the source in NaN or infinity, at {broken.sum()} of {got.size} values")
    with np.errstate(all="ignore"):
        size = np.where(finite, np.abs(expected), 0).astype(np.float64)
        off = np.where(finite & counts, np.maximum(np.abs(got.astype(np.float64) - expected) - leeway, 0), 0)
    if not off.any():
        return Error(0.0, "is right")
    # A mask's -1e9 would drown all else, so such values are judged apart.
    huge = size >= max(1e4, 1e3 * float(np.quantile(size[size > 0], 0.1)) if size.any() else 0)
    errors = [_relative(off[huge], size[huge], " in its largest values")] if huge.any() else []
    off, size = np.where(huge, 0, off), np.where(huge, 0, size)
    errors.append(_relative(off, size, ""))
    return max([*errors, *(_worst_channel(off, size, axis) for axis in range(size.ndim) if size.shape[axis] > 1)])


def _discrete_error(got: Any, expected: Any, counts: Any) -> Error:
    """Against the values that are not the commonest one, so that a sparse mask cannot pass by being empty."""
    wrong = int(((got != expected) & counts).sum())
    if not wrong:
        return Error(0.0, "is right")
    telling = max(expected.size - int(np.unique(expected, return_counts=True)[1].max()), 1)
    return Error(wrong / telling, f"differs in {wrong} of {got.size} values, of which {telling} stand out")


def _relative(off: Any, size: Any, where: str) -> Error:
    error = float(np.linalg.norm(off) / max(float(np.linalg.norm(size)), 1e-6 * off.size**0.5))
    return Error(error, f"has a relative error of {error:.3g}{where}")


def _worst_channel(off: Any, size: Any, axis: int) -> Error:
    others = tuple(other for other in range(size.ndim) if other != axis)
    offs, sizes = (np.sqrt(np.mean(np.square(values), others)) for values in (off, size))
    # A channel that happens to be near zero is held to the others' size, though never to one above 1.
    floor = min(float(np.sqrt(np.mean(np.square(sizes)))), 1.0) * (1 if size.size < _FEW * len(sizes) else 0.01)
    errors = offs / np.maximum(sizes, max(floor, 1e-6))
    index = int(errors.argmax())
    place = ", ".join([":"] * axis + [str(index)] + ["..."] * (axis < size.ndim - 1))
    return Error(float(errors[index]) / _SLACK, f"has a relative error of {errors[index]:.3g} in [{place}]")
