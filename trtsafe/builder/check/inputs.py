"""The inputs on which an engine is checked: the user's, others like them, and sizes from all over each range."""

from __future__ import annotations

from math import prod
from typing import Iterator, NamedTuple, Sequence

import numpy as np

from ...foreign import Array, Arrays
from ...runtime.signature import Profile, Shape, TensorSpec, within
from ..shapes import resized

LARGEST = 1 << 27  # items in one case's inputs; beyond that the source may not fit in memory
_MOST_AXES_APART = 16


class Case(NamedTuple):
    """One set of inputs to check on."""

    where: str  # completes "the engine is wrong ..."
    values: Arrays
    shapes: Sequence[Shape] | None = None  # to crop or repeat the values to
    is_given: bool = False
    is_made_up: bool = False  # its values are ours, so the model may never have been meant for them
    is_promised: bool = False  # the user has named these shapes

    def arrays(self) -> Arrays:
        return list(map(resized, self.values, self.shapes)) if self.shapes else self.values


def propose(
    specs: Sequence[TensorSpec], profiles: Sequence[Profile], batches: Sequence[Arrays], first: str, sizes: bool = True
) -> list[Case]:
    """Makes cases of the `batches`, and others like the first. A shape tensor is `on_host`, and stays."""
    dice = np.random.default_rng(0)
    example = batches[0] if batches else [_blank(spec, profiles[0]) for spec in specs]
    masks = [_is_mask(spec, array, len(specs)) for spec, array in zip(specs, example)]
    padded = [_padded(array) if is_mask and array.all() else array for array, is_mask in zip(example, masks)]
    others = [_varied(*traits, len(specs), dice) for traits in zip(specs, padded, masks)]
    is_dull = not batches or any(
        _is_dull(array) and array.dtype.kind == "f" and not is_mask for array, is_mask in zip(example, masks)
    )
    cases = [
        Case(f"on batch {number}" if number else first, batch, is_given=True) for number, batch in enumerate(batches)
    ]
    cases.append(Case("on random values", others, is_made_up=True))
    if not is_dull and any(one is not other for one, other in zip(padded, example)):
        cases.append(Case("with padding", padded))  # real batches have it, so a fault there is not put down to us
    fits = is_within(specs, profiles, example)
    cases = [case for case in cases if fits or case.is_given]
    own = [array.shape for array in example]
    seen = [own] if fits else []
    for shapes, is_promised in (sizes for profile in profiles for sizes in _sizes(specs, profile, own, masks)):
        if shapes not in seen and (sizes or not seen):
            seen.append(shapes)
            cases.append(
                Case(f"at the shapes {shapes}", others if is_dull else example, shapes, False, is_dull, is_promised)
            )
    return cases


def is_too_large(case: Case) -> bool:
    return sum(map(prod, case.shapes or ())) > LARGEST


def is_within(specs: Sequence[TensorSpec], profiles: Sequence[Profile], arrays: Arrays) -> bool:
    given = {spec.name: tuple(array.flat) if spec.on_host else array.shape for spec, array in zip(specs, arrays)}
    return any(all(within(given[name], bounds) for name, bounds in profile.items()) for profile in profiles)


def _sizes(
    specs: Sequence[TensorSpec], profile: Profile, own: list[Shape], masks: list[bool]
) -> Iterator[tuple[list[Shape], bool]]:
    """Yields the ends of the ranges, odd sizes, and then each axis at its highest: with its like, and alone."""
    axes, leader = [], 0  # for each input, each axis's bounds and a name, which a mask's shares with what it masks
    for place, (spec, shape) in enumerate(zip(specs, own)):
        ranges = list(zip(*(profile[spec.name] if spec.name in profile and not spec.on_host else (shape,) * 3)))
        leader = leader if masks[place] else place
        axes.append([(bounds, (leader, bounds, ranges[:axis].count(bounds))) for axis, bounds in enumerate(ranges)])

    def odd(low: int, usual: int, high: int) -> int:
        return min(max(low + 1, 3) | 1 if low % 2 == 0 or low < 3 else low + 1, high)

    for end in range(3):
        yield [tuple(bounds[end] for bounds, _ in of_an_input) for of_an_input in axes], True
    varying = [axis for of_an_input in axes for axis in of_an_input if axis[0][0] < axis[0][2]]
    alike, alone = (list(dict.fromkeys(axis[kind] for axis in varying)) for kind in (0, 1))
    for moving in (None, *alike, *alone[:_MOST_AXES_APART]):
        yield (
            [tuple(axis[0][2] if moving in axis else odd(*axis[0]) for axis in of_an_input) for of_an_input in axes],
            False,
        )


def _blank(spec: TensorSpec, profile: Profile) -> Array:
    usual = profile[spec.name][1] if spec.name in profile else tuple(max(size, 1) for size in spec.shape)
    dtype = "float32" if spec.dtype in ("", "bfloat16") else spec.dtype
    if spec.on_host:
        return np.array(usual, dtype).reshape(spec.shape)
    return np.full(usual, "mask" in spec.name.lower() or spec.dtype == "bool", dtype)


def _is_mask(spec: TensorSpec, array: Array, input_count: int) -> bool:
    could_be = "mask" in spec.name.lower() or (array.dtype.kind != "f" and array.ndim > 1 and input_count > 1)
    return could_be and array.size > 1 and bool(((array == 0) | (array == 1)).all())


def _is_dull(array: Array) -> bool:
    return array.size > 1 and not (np.isfinite(array).any() and np.nanmin(array) < np.nanmax(array))


def _padded(mask: Array) -> Array:
    return mask * (np.arange(mask.shape[-1]) < 0.75 * mask.shape[-1]).astype(mask.dtype)


def _varied(spec: TensorSpec, array: Array, is_mask: bool, input_count: int, dice: np.random.Generator) -> Array:
    """Makes other values of the same kind. Integers may be indices, of which only the given ones, 0 and 1 are safe."""
    is_float = array.dtype.kind not in "biu"
    if spec.on_host or (is_mask and array.any()) or (not is_float and array.ndim < 2 and input_count > 1):
        return array  # sizes and lengths stay too
    if _is_dull(array) or not array.any():
        highest = 256 if array.dtype == np.uint8 and not is_mask else 2
        values = dice.random(array.shape) * 2 - 0.5 if is_float else dice.integers(0, highest, array.shape)
        return np.asarray(values).astype(array.dtype)
    shuffled = dice.permutation(array.ravel()).reshape(array.shape)
    return np.asarray(shuffled * 0.875, array.dtype) if is_float and (array != np.round(array)).any() else shuffled
