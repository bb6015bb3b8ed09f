"""Derives ranges from the shapes that have been seen: in samples, in a dataset, or in a module's calls."""

from __future__ import annotations

from typing import Dict, Sequence

from ...errors import BuildError
from ...runtime.signature import Profile, Shape, is_fixed

NamedShapes = Dict[str, Shape]  # one call's, by input name


def span(shapes: Sequence[Shape]) -> tuple[Shape, Shape, Shape]:
    """Returns the min, median and max size of each axis."""
    axes = [sorted(sizes) for sizes in zip(*shapes)]
    low, opt, high = (tuple(sizes[position] for sizes in axes) for position in (0, len(shapes) // 2, -1))
    return low, opt, high


def spanned_by(calls: Sequence[NamedShapes]) -> Profile:
    """Returns the range of each input that varies. A batch may always be smaller than those seen."""
    profile: Profile = {}
    for name in calls[0]:
        shapes = [call[name] for call in calls]
        if len(set(map(len, shapes))) > 1:
            raise BuildError(f"In samples=, {name!r} does not always have the same number of axes.")
        low, opt, high = span(shapes)
        if low != high:
            profile[name] = ((min(1, low[0]), *low[1:]) if low[0] < high[0] else low, opt, high)
    return profile


def widened_range(calls: Sequence[NamedShapes], room: int, reaches_down: bool) -> Profile:
    """Widens the calls' ranges to powers of two, and by the factor `room`. With `reaches_down`, min is far lower too.

    Other data of the same kind then gives the same ranges, and finds its plan in the cache.
    """
    exact, profile = spanned_by(calls), {}
    batch_sizes = {call[name][0] for name in exact for call in calls}
    for name, shape in calls[0].items():
        bounds = exact.get(name, (shape,) * 3)
        is_resized_image = room > 1 and len(shape) == 4 and shape[1] <= 4 and bounds[0][2:] != bounds[2][2:]
        axes = []
        for axis, (low, opt, high) in enumerate(zip(*bounds)):
            may_follow_others = low in batch_sizes if axis == 0 else is_resized_image and axis > 1
            if low == high and not may_follow_others:
                axes.append((low, opt, high))
            elif axis < 2:  # a batch or a length, which may be smaller
                lower = min(low, 1) if reaches_down or not axis else min(low, max(_rounded_up(low) // (4 * room), 1))
                axes.append((lower, _rounded_up(opt), _rounded_up(high * (room if low < high else 1))))
            else:
                lower = max(_rounded_up(low + 1) // (2 * room if reaches_down else room), 1)
                axes.append((min(low, lower), opt, _rounded_up(high + room - 1)))
        if any(low < high for low, _, high in axes):
            profile[name] = tuple(zip(*axes))
    return profile


def with_fixed(profiles: Sequence[Profile], shapes: NamedShapes) -> list[Profile]:
    """Adds a fixed profile (min = opt = max) for these shapes, for which TensorRT finds faster kernels."""
    fixed: Profile = {name: (shapes[name],) * 3 for name in profiles[0]}
    return [*profiles] if fixed in profiles or is_fixed(profiles[0]) else [*profiles, fixed]


def _rounded_up(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()
