"""The inputs on which an engine is checked: the user's, others like them, and sizes from all over each range."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Callable, Iterator, Sequence

import numpy as np

from ..errors import BuildError
from ..runtime import dtypes
from ..runtime.signature import Profile, Shape, TensorSpec
from .evaluate import Arrays
from .shapes import resized

LARGEST = 1 << 26  # items in one case's inputs; beyond that the source may not fit in memory


@dataclass
class Case:
    where: str  # completes "the engine is wrong ..."
    arrays: Arrays
    made_up: bool = False  # its values are ours, so the model may never have been meant for them
    resized: bool = False
    expected: Arrays | None = None
    leeway: Arrays | None = field(default=None, repr=False)


def propose(specs: Sequence[TensorSpec], profiles: Sequence[Profile], given: Sequence[Case]) -> list[Case]:
    """Further cases, beside the `given` ones. A shape tensor has `on_host` in its spec, and keeps its values."""
    random = np.random.default_rng(0)
    first = given[0].arrays if given else [_blank(spec, profiles[0]) for spec in specs]
    others = [_varied(spec, array, len(specs) == 1, random) for spec, array in zip(specs, first)]
    masks = ["mask" in spec.name.lower() and _is_full(array) for spec, array in zip(specs, first)]
    floats = (array for spec, array, is_mask in zip(specs, first, masks) if "float" in spec.dtype and not is_mask)
    is_dull = not given or any(map(_is_dull, floats))
    shapes = [array.shape for array in first]
    fits = any(within(specs, profile, first) for profile in profiles)
    cases = [Case("on random values", others, made_up=True)] if fits else []
    if fits and any(masks) and not is_dull:  # real batches have it, so a fault there is not put down to our values
        cases.append(Case("with padding", [_padded(it) if is_mask else it for it, is_mask in zip(first, masks)]))
    for wanted in dict.fromkeys(tuple(each) for profile in profiles for each in _sizes(specs, profile, shapes, fits)):
        if list(wanted) != shapes and sum(np.prod(shape, dtype=float) for shape in wanted) <= LARGEST:
            arrays = [resized(array, shape) for array, shape in zip(others if is_dull else first, wanted)]
            cases.append(Case(f"at the shapes {list(wanted)}", arrays, is_dull, resized=True))
    return cases


def within(specs: Sequence[TensorSpec], profile: Profile, arrays: Arrays) -> bool:
    return all(
        low <= size <= high
        for spec, array in zip(specs, arrays)
        if spec.name in profile
        for low, size, high in zip(
            profile[spec.name][0], array.flat if spec.on_host else array.shape, profile[spec.name][2]
        )
    )


def answer(cases: Sequence[Case], reference: Callable[[Arrays], Arrays], label: str) -> list[Case]:
    """The cases that the source takes, each with its results. Where it takes none, there is nothing to agree with."""
    for case in cases:
        try:
            case.expected = reference(case.arrays)
        except Exception as error:
            # Other sizes may fail for the model's own reasons, and the engine's with them. A lookup just reads zeros.
            is_lookup = isinstance(error, IndexError) or "out of bounds" in str(error)
            if (
                case.resized
                and is_lookup
                and any(other.expected is not None for other in cases)
                and case.arrays[0].size
            ):
                raise BuildError(
                    f"{label} fails {case.where}, where an engine would read zeros without a word: {error}\n"
                    "Narrow shapes= to what the model takes."
                ) from error
    return [case for case in cases if case.expected is not None]


def _sizes(specs: Sequence[TensorSpec], profile: Profile, given: list[Shape], fits: bool) -> Iterator[list[Shape]]:
    """Axes with the same range move together, as those of tokens and their mask must.

    Each goes to its highest while the others stay low, which is far less work than all at once.
    """
    ranges = [
        list(zip(*(profile[spec.name] if spec.name in profile and not spec.on_host else (shape,) * 3)))
        for spec, shape in zip(specs, given)
    ]

    def each(choose: Callable[[int, int, int], int]) -> list[Shape]:
        return [tuple(choose(*bounds) for bounds in axes) for axes in ranges]

    if not fits:
        yield each(lambda low, usual, high: usual)
    yield each(lambda low, usual, high: low)
    yield each(lambda low, usual, high: min(max(low + 1, 3) | 1 if low % 2 == 0 or low < 3 else low + 1, high))
    for moving in dict.fromkeys(bounds for axes in ranges for bounds in axes if bounds[0] < bounds[2]):
        yield each(lambda *bounds: bounds[2] if bounds == moving else max(bounds[0], min(1, bounds[2])))  # noqa: B023


def _blank(spec: TensorSpec, profile: Profile) -> Any:
    usual = profile[spec.name][1] if spec.name in profile else tuple(max(size, 1) for size in spec.shape)
    dtype = "float32" if spec.dtype in ("", "bfloat16") else spec.dtype
    if spec.on_host:
        return np.array(usual, dtype).reshape(spec.shape)
    return np.full(usual, "mask" in spec.name.lower() or spec.dtype == "bool", dtype)


def _is_dull(array: Any) -> bool:
    return array.size > 1 and not (np.isfinite(array).any() and np.nanmin(array) < np.nanmax(array))


def _is_full(mask: Any) -> bool:
    return bool(mask.size > 1 and (mask == 1).all())


def _padded(mask: Any) -> Any:
    return mask * (np.arange(mask.shape[-1]) < 0.75 * mask.shape[-1]).astype(mask.dtype)


def _varied(spec: TensorSpec, array: Any, alone: bool, random: np.random.Generator) -> Any:
    """Other values of the same kind. Integers are often indices, of which only the given ones, 0 and 1 are safe."""
    is_float = dtypes.kind(array.dtype.name) == "float"
    if spec.on_host or (not is_float and array.ndim < 2 and not alone):  # sizes and lengths
        return array
    if _is_full(array) and not alone:
        return _padded(array)
    if _is_dull(array) or not array.any():
        highest = 256 if array.dtype == np.uint8 and "mask" not in spec.name else 2
        values = random.random(array.shape) * 2 - 0.5 if is_float else random.integers(0, highest, array.shape)
        return np.asarray(values).astype(array.dtype)
    if np.isin(array, (0, 1)).all() and not alone:
        return array
    shuffled = random.permutation(array.ravel()).reshape(array.shape)
    return np.asarray(shuffled * 0.875, array.dtype) if is_float and (array != np.round(array)).any() else shuffled
