"""Chooses the inputs for the check: the user's, similar random ones, and shapes from all over each range."""

from __future__ import annotations

from math import prod
from typing import Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from ...foreign import Array, Arrays
from ...runtime.signature import Profile, Shape, TensorSpec, within
from ..inputs.shapes import resized
from . import values
from .values import Role

LARGEST = 1 << 27  # elements in one case's inputs; beyond that, the reference may run out of memory
_MOST_AXES_APART = 16


class Case(NamedTuple):
    """One set of inputs to check on."""

    where: str  # completes "the engine is wrong ..."
    values: Arrays
    shapes: Sequence[Shape] | None = None  # to crop or grow the values to
    roles: Sequence[Role] = ()  # of the inputs. Without roles, a larger shape repeats the example
    is_given: bool = False
    is_constant: bool = False  # it can show a mismatch, but passing it is no evidence
    is_synthetic: bool = False  # the model may never have been meant for such values
    is_optional: bool = False  # it is synthetic and real data is checked too, so fp16 may overflow on it
    is_promised: bool = False  # the user has asked for these shapes
    has_shorter_lengths: bool = False  # every sequence is shorter than the padded length

    def arrays(self) -> Arrays:
        if not (self.shapes and self.roles):
            return list(map(resized, self.values, self.shapes)) if self.shapes else self.values
        rng = np.random.default_rng([size for shape in self.shapes for size in shape])
        return [values.grown(*traits, rng) for traits in zip(self.values, self.shapes, self.roles)]

    def at(self, shapes: Sequence[Shape], is_promised: bool) -> Case:
        return self._replace(where=f"at the shapes {shapes}", shapes=shapes, is_promised=is_promised)

    def repeated(self) -> Case:
        """Returns the case with only the example's values, repeated. Its rows are equal, so it finds fewer faults."""
        return self._replace(roles=())


def propose(
    specs: Sequence[TensorSpec], profiles: Sequence[Profile], given: Mapping[str, Arrays], sizes: bool = True
) -> list[Case]:
    """Makes a case of each of the `given` batches, whose keys become `Case.where`, and adds similar ones."""
    cases = [Case(where, batch, is_given=True, is_constant=is_constant(specs, batch)) for where, batch in given.items()]
    real = [case.values for case in cases if not case.is_constant]
    example = next(iter((*real, *given.values())), None) or [_blank(spec, profiles[0]) for spec in specs]
    roles, rng = values.roles_of(specs, example), np.random.default_rng(0)
    padded = [values.padded(array) if role.is_mask and array.all() else array for array, role in zip(example, roles)]
    others = [values.varied(*traits, rng) for traits in zip(padded, roles)]
    made_up = Case("on random values", others, is_synthetic=True, is_optional=bool(real))
    has_constant_floats = any(
        values.is_constant(array) and array.dtype.kind == "f" and not role.is_mask
        for array, role in zip(example, roles)
    )
    template = Case("with padding", padded) if real and not has_constant_floats else made_up
    fits = is_within(specs, profiles, example)
    if fits:
        cases.append(made_up)
        if template is not made_up and any(one is not other for one, other in zip(padded, example)):
            cases.append(template)  # real batches have padding, so this case does not count as synthetic
    template = template._replace(values=others if template is made_up else example, roles=roles)
    own = [array.shape for array in example]
    seen, masks = [own] if fits else [], [role.is_mask for role in roles]
    for shapes, is_promised in (sizes for profile in profiles for sizes in _sizes(specs, profile, own, masks)):
        if shapes not in seen and (sizes or not seen):
            seen.append(shapes)
            cases.append(template.at(shapes, is_promised))
    return cases


def with_shorter_lengths(specs: Sequence[TensorSpec], example: Arrays) -> Case:
    """Makes a case in which every sequence is shorter than the padded length."""
    are_lengths = (role.is_counts and not spec.on_host for spec, role in zip(specs, values.roles_of(specs, example)))
    shorter = [np.asarray(array - (array > 1)) if is_so else array for array, is_so in zip(example, are_lengths)]
    return Case(
        "with shorter lengths",
        shorter,
        is_constant=is_constant(specs, example),
        is_synthetic=True,
        has_shorter_lengths=True,
    )


def numbered(batches: Sequence[Arrays], first: str) -> dict[str, Arrays]:
    """Names the user's batches for `propose`."""
    return {f"on batch {number}" if number else first: batch for number, batch in enumerate(batches)}


def is_constant(specs: Sequence[TensorSpec], batch: Arrays) -> bool:
    return values.are_constant(batch, values.roles_of(specs, batch))


def is_too_large(case: Case) -> bool:
    return sum(map(prod, case.shapes or ())) > LARGEST


def is_within(specs: Sequence[TensorSpec], profiles: Sequence[Profile], arrays: Arrays) -> bool:
    given = {spec.name: tuple(array.flat) if spec.on_host else array.shape for spec, array in zip(specs, arrays)}
    return any(all(within(given[name], bounds) for name, bounds in profile.items()) for profile in profiles)


def _sizes(
    specs: Sequence[TensorSpec], profile: Profile, own: list[Shape], masks: list[bool]
) -> Iterator[tuple[list[Shape], bool]]:
    """Yields the min, opt and max shapes, some odd sizes, and then each axis at its max.

    An axis goes to its max together with the axes that have the same range, and then alone.
    """
    axes, leader = [], 0  # each axis's bounds and name; a mask shares the names of the input that it masks
    for position, (spec, shape) in enumerate(zip(specs, own)):
        ranges = list(zip(*(profile[spec.name] if spec.name in profile and not spec.on_host else (shape,) * 3)))
        leader = leader if masks[position] else position
        axes.append([(bounds, (leader, bounds, ranges[:axis].count(bounds))) for axis, bounds in enumerate(ranges)])

    def odd(low: int, opt: int, high: int) -> int:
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
    opt = profile[spec.name][1] if spec.name in profile else tuple(max(size, 1) for size in spec.shape)
    dtype = "float32" if spec.dtype in ("", "bfloat16") else spec.dtype
    if spec.on_host:
        return np.array(opt, dtype).reshape(spec.shape)
    return np.full(opt, "mask" in spec.name.lower() or spec.dtype == "bool", dtype)
