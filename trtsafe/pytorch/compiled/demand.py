"""Counts the calls that torch had to serve, and decides when they are worth an engine, and for which shapes."""

from __future__ import annotations

from typing import Any, Dict, NamedTuple, Sequence

from ...builder.shapes import from_samples
from ...runtime.signature import Profile, Shape, is_fixed

BUILD_SECONDS = 30.0  # what a build is taken to cost. A constant, so that a second run decides as the first did
_CALLS_FOR_ONE_SHAPE, _CALLS_FOR_A_RANGE = 3, 8
_BUILDS_WITHOUT_DELAY = 4
CALLS_PER_REVIEW = 1000  # of an engine. A shape that had most of them gets a fixed profile
_MOST_FIXED_PROFILES = 3
_MOST_SHAPES, _MOST_KEYS = 1024, 8192
NamedShapes = Dict[str, Shape]


class Refusal(NamedTuple):
    """Why a module gets no engine for a form of call."""

    reason: str
    allows_parts: bool = True


class Demand:
    """The calls of one form: the same arguments, but for their tensors' shapes and values."""

    def __init__(self) -> None:
        self.refusal: Refusal | None = None
        self.shapes: dict[Any, NamedShapes] = {}  # all that were seen, by a call's key
        self.unserved: set[Any] = set()  # the keys since the last build
        self.samples: dict[Any, Any] = {}  # the arguments of two calls, by key
        self.dominant: dict[Any, bool] = {}  # the keys that have had most calls, and whether each has had its build
        self.is_new = True  # no call has been looked at for effects yet
        self.is_ripe = False  # `compile` has seen all that the examples bring
        self._builds, self._seconds, self._in_a_row, self._served = 0, 0.0, 0, 0

    def add(self, key: Any, seconds: float, served: int) -> None:
        """Counts a call in torch. `served` is the running total of the calls that engines took."""
        self._in_a_row = self._in_a_row + 1 if served == self._served else 1
        self._seconds, self._served = self._seconds + seconds, served
        if key in self.shapes:
            self.unserved.add(key)

    def has_room(self) -> bool:
        return len(self.shapes) < _MOST_SHAPES

    def is_due(self, key: Any, module_builds: int) -> bool:
        """Whether to build at this call: the work has moved to these calls, or they have cost a build's time.

        It takes four times as many calls after each build for this form, and twice as many after each for this module
        beyond the first few. So a program that never settles builds ever more rarely.
        """
        calls = _CALLS_FOR_ONE_SHAPE if self.unserved <= {key} else _CALLS_FOR_A_RANGE
        patience = calls * 4**self._builds * 2 ** max(module_builds + 1 - _BUILDS_WITHOUT_DELAY, 0)
        return self._in_a_row + 1 >= patience or self._seconds >= BUILD_SECONDS

    def profiles(self, latest: NamedShapes) -> list[list[Profile]]:
        """The profiles for each build to try, from the widest range to the `latest` call's own shapes.

        If the work has moved to that call, its shapes get a fixed profile beside the range.
        """
        seen = [latest, *self.shapes.values()]
        ranges = [_generous(seen, 2), _generous(seen, 1), as_seen(seen), {}]
        ranges = [profile for place, profile in enumerate(ranges) if profile not in ranges[:place]]
        return [with_fixed([profile], latest) if len(self.unserved) == 1 else [profile] for profile in ranges]

    def note_dominant(self, key: Any, profiles: Sequence[Profile]) -> bool:
        """Asks for a fixed profile for a key, beside the `profiles` of its engine. False if it is not to get one."""
        if key in self.dominant or not any(profiles) or len(profiles) > _MOST_FIXED_PROFILES:
            return False
        self.dominant[key] = False
        return True

    def note_build(self) -> None:
        self._builds, self._seconds, self._in_a_row = self._builds + 1, 0.0, 0
        self.unserved = set()

    def __getstate__(self) -> dict[str, Any]:
        """Without the user's data."""
        return {**vars(self), "samples": {}}


def with_fixed(profiles: Sequence[Profile], shapes: NamedShapes) -> list[Profile]:
    """The profiles and one more for just these shapes, for which TensorRT finds faster kernels than for a range."""
    fixed: Profile = {name: (shapes[name],) * 3 for name in profiles[0]}
    return [*profiles] if fixed in profiles or is_fixed(profiles[0]) else [*profiles, fixed]


def as_seen(seen: Sequence[NamedShapes]) -> Profile:
    return from_samples({name: [shapes[name] for shapes in seen] for name in seen[0]})


def _generous(seen: Sequence[NamedShapes], room: int) -> Profile:
    """Ranges between powers of two, so that other data of the same kind gives the same ones, and finds them cached."""
    exact, profile = as_seen(seen), {}
    batches = {shapes[name][0] for name in exact for shapes in seen}
    for name, shape in seen[0].items():
        is_image = (
            room > 1
            and name in exact
            and len(shape) == 4
            and shape[1] <= 4
            and exact[name][0][2:] != exact[name][2][2:]
        )
        axes = []
        for axis, (low, usual, high) in enumerate(zip(*exact.get(name, (shape,) * 3))):
            if low == high and not (low in batches if axis == 0 else is_image and axis > 1):
                axes.append((low, usual, high))
            elif axis < 2:  # a batch or a length, which may always be smaller
                axes.append((min(low, 1), _rounded_up(usual), _rounded_up(high * (room if low < high else 1))))
            else:
                axes.append((min(low, max(_rounded_up(low + 1) // (2 * room), 1)), usual, _rounded_up(high + room - 1)))
        if any(low < high for low, _, high in axes):
            profile[name] = tuple(zip(*axes))
    return profile


def _rounded_up(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def remember(table: dict[Any, Any], key: Any, value: Any) -> Any:
    """Adds to a table of calls, which is kept from growing for ever. Returns `value`."""
    if len(table) >= _MOST_KEYS and key not in table:
        table.pop(next(iter(table.copy())), None)
    table[key] = value
    return value
