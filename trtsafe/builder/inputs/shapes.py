"""Parses `shapes=` into optimization profiles."""

from __future__ import annotations

import operator
from typing import Any, Mapping, Sequence, TypeVar

import numpy as np

from ...errors import BuildError
from ...kinds import Shaped, Shapes
from ...runtime.inputs import is_tensor
from ...runtime.signature import Profile, Shape
from .ranges import spanned_by

_MOST_SAMPLES_CHECKED = 8
Values = TypeVar("Values", bound=Any)  # an array or a tensor
Batched = TypeVar("Batched", bound=Sequence[Shaped])


def profiles_for(
    shapes: Shapes | None, names: Sequence[str], batches: Sequence[Sequence[Shaped]], sampled: bool, label: str
) -> list[Profile]:
    """Returns the profiles that `shapes=` names, and with `sampled` the ranges that the batches span."""
    if len(names) != len(batches[0]):
        raise BuildError(f"{label} has {len(batches[0])} inputs, and input_names= has {len(names)}.")
    calls = [{name: tuple(value.shape) for name, value in zip(names, batch)} for batch in batches]
    measured = spanned_by(calls) if sampled else {}
    return [{**measured, **named} for named in parse(shapes, calls[0], label)]


def spread(batches: Sequence[Batched]) -> list[Batched]:
    """Picks a few batches, from the smallest to the largest."""
    ordered = sorted(batches, key=lambda batch: [tuple(value.shape) for value in batch])
    steps = min(len(ordered), _MOST_SAMPLES_CHECKED)
    return [ordered[step * (len(ordered) - 1) // max(steps - 1, 1)] for step in range(steps)]


def parse(shapes: Shapes | None, inputs: Mapping[str, Shape], label: str) -> list[Profile]:
    """Reads `shapes=`. One profile is a dict by input name, or a list in input order. Several are a list of those.

    `inputs` has each one's shape in the examples, or as ONNX declares it.
    """
    if shapes is None:
        return [{}]
    if not isinstance(shapes, (Mapping, list, tuple)):
        raise BuildError("shapes= takes a dict, such as {'x': (min, opt, max)}, or a list in input order.")
    several = not isinstance(shapes, Mapping) and (
        any(isinstance(entry, Mapping) for entry in shapes) or _depth(shapes) > 3
    )
    return [_profile(ranges, inputs, label) for ranges in (shapes if several else [shapes])]


def _depth(value: object) -> int:
    return 1 + max(map(_depth, value), default=0) if isinstance(value, (list, tuple)) else 0


def _profile(ranges: Any, inputs: Mapping[str, Shape], label: str) -> Profile:
    """Reads one profile, in any of its forms."""
    names = list(inputs)
    if not isinstance(ranges, Mapping):
        is_one_range = len(ranges) == 3 and all(_depth(bound) == 1 and len(bound) == len(ranges[0]) for bound in ranges)
        rises = is_one_range and ranges[0] != ranges[2] and all(low <= opt <= high for low, opt, high in zip(*ranges))
        if is_one_range and len(names) == 1:
            ranges = [ranges]
        elif rises and list(map(tuple, ranges)) != list(inputs.values()):
            raise BuildError(
                f"shapes= looks like one range, and the inputs of {label} are {names}. For all of them, write "
                f"shapes={{'*': {tuple(ranges)}}}. For a fixed shape each, give them by name."
            )
        if len(ranges) != len(names):
            raise BuildError(f"shapes= has {len(ranges)} entries, but the inputs of {label} are {names}.")
        ranges = dict(zip(names, ranges))
    for name in ranges:
        if name not in (*names, "*"):
            raise BuildError(f"shapes= names {name!r}, but the inputs of {label} are {names}.")
    profile = {name: _range(name, ranges[name]) for name in names if ranges.get(name) is not None}
    for name in (name for name in names if "*" in ranges and name not in ranges and inputs[name]):
        # "*" gives the leading axes, and the others keep the input's own sizes.
        own = inputs[name]
        profile[name] = _range(name, [(*bound[: len(own)], *own[len(bound) :]) for bound in _range("*", ranges["*"])])
    return {name: profile[name] for name in names if name in profile}


def _range(name: str, given: Any) -> tuple[Shape, ...]:
    """Reads one shape, or a (min, opt, max) triple."""
    try:
        bounds = [given] * 3 if _depth(given) == 1 else given
        low, opt, high = (tuple(map(operator.index, bound)) for bound in bounds)
    except (TypeError, ValueError) as error:
        raise BuildError(f"shapes= for {name!r} must be one shape, or (min, opt, max), not {given}.") from error
    if not len(low) == len(opt) == len(high) or not all(
        0 <= least <= middle <= most < 1 << 31 for least, middle, most in zip(low, opt, high)
    ):
        raise BuildError(f"shapes= for {name!r} needs 0 <= min <= opt <= max < 2**31 on every axis: {given}.")
    return low, opt, high


def varying_axes(profiles: Sequence[Profile], name: str, example: Shape) -> list[int]:
    seen = [bound for profile in profiles for bound in profile.get(name, ())]
    if any(len(bound) != len(example) for bound in seen):
        raise BuildError(f"shapes= for {name!r} must have {len(example)} axes, like its example {example}.")
    return [axis for axis, size in enumerate(example) if any(bound[axis] != size for bound in seen)]


def resized(value: Values, shape: Shape) -> Values:
    """Crops or repeats along each axis, so that the values stay valid, as token ids must."""
    for axis, size in enumerate(shape):
        if size != value.shape[axis]:
            indices = np.arange(size) % max(value.shape[axis], 1)
            value = value[(slice(None),) * axis + (indices.tolist() if is_tensor(value) else indices,)]
    return value
