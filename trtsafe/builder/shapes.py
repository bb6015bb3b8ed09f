"""`shapes=` as users write it, turned into profiles."""

from __future__ import annotations

import operator
from typing import Any, Mapping, Sequence

import numpy as np

from ..errors import BuildError
from ..runtime.inputs import is_tensor
from ..runtime.signature import Profile, Shape


def parse(shapes: Any, names: Sequence[str], label: str) -> list[Profile]:
    """One profile is a dict by input name, or a list in input order. Several are a list of those."""
    if shapes is None:
        return [{}]
    if not isinstance(shapes, (Mapping, list, tuple)):
        raise BuildError("shapes= takes a dict, such as {'x': (lowest, usual, highest)}, or a list in input order.")
    several = not isinstance(shapes, Mapping) and (any(isinstance(it, Mapping) for it in shapes) or _depth(shapes) > 3)
    return [_profile(each, names, label) for each in (shapes if several else [shapes])]


def _depth(value: Any) -> int:
    return 1 + max(map(_depth, value), default=0) if isinstance(value, (list, tuple)) else 0


def _profile(ranges: Any, names: Sequence[str], label: str) -> Profile:
    if not isinstance(ranges, Mapping):
        if len(names) == 1 and len(ranges) == 3 and _depth(ranges) == 2:
            ranges = [ranges]
        if len(ranges) != len(names):
            raise BuildError(f"shapes= has {len(ranges)} entries, but the inputs of {label} are {list(names)}.")
        ranges = dict(zip(names, ranges))
    for name in ranges:
        if name not in names:
            raise BuildError(f"shapes= names {name!r}, but the inputs of {label} are {list(names)}.")
    return {name: _range(name, ranges[name]) for name in names if ranges.get(name) is not None}


def _range(name: str, given: Any) -> tuple[Shape, ...]:
    try:
        bounds = [given] * 3 if _depth(given) == 1 else given
        low, usual, high = (tuple(map(operator.index, bound)) for bound in bounds)
    except (TypeError, ValueError) as error:
        raise BuildError(
            f"shapes= for {name!r} must be one shape, or (lowest, usual, highest), not {given}."
        ) from error
    if not len(low) == len(usual) == len(high) or not all(
        0 <= a <= b <= c < 1 << 31 for a, b, c in zip(low, usual, high)
    ):
        raise BuildError(f"shapes= for {name!r} needs 0 <= lowest <= usual <= highest < 2**31 on every axis: {given}.")
    return low, usual, high


def varying_axes(profiles: Sequence[Profile], name: str, example: Shape) -> list[int]:
    seen = [bound for profile in profiles for bound in profile.get(name, ())]
    if any(len(bound) != len(example) for bound in seen):
        raise BuildError(f"shapes= for {name!r} must have {len(example)} axes, like its example {example}.")
    return [axis for axis, size in enumerate(example) if any(bound[axis] != size for bound in seen)]


def resized(value: Any, shape: Shape) -> Any:
    """Cropped or repeated along each axis, so that its values stay valid ones, such as token numbers."""
    for axis, size in enumerate(shape):
        if size != value.shape[axis]:
            indices = np.arange(size) % max(value.shape[axis], 1)
            value = value[(slice(None),) * axis + (indices.tolist() if is_tensor(value) else indices,)]
    return value
