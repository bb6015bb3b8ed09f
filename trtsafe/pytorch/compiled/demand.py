"""Counts the calls that torch had to serve, and decides when they are worth an engine, and for which shapes."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence, TypeVar

from ...builder.ranges import NamedShapes, generous, spanned_by, with_fixed
from ...runtime.signature import Profile
from ..export.subject import Arguments
from .calls import CallKey

BUILD_SECONDS = 30.0  # what a build is taken to cost. A constant, so that a second run decides as the first did
_CALLS_FOR_ONE_SHAPE, _CALLS_FOR_A_RANGE = 3, 8
_BUILDS_WITHOUT_DELAY = 4
CALLS_PER_REVIEW = 1000  # of an engine. A shape that had most of them gets a fixed profile
_MOST_FIXED_PROFILES = 3
_MOST_SHAPES, _MOST_KEYS = 1024, 8192
Key = TypeVar("Key")
Value = TypeVar("Value")


class Refusal(NamedTuple):
    """Why a module gets no engine for a form of call."""

    reason: str
    allows_parts: bool = True


class Demand:
    """The calls of one form: the same arguments, but for their tensors' shapes and values."""

    def __init__(self) -> None:
        self.refusal: Refusal | None = None
        self.shapes: dict[CallKey, NamedShapes] = {}  # all that were seen, by a call's key
        self.unserved: set[CallKey] = set()  # the keys since the last build
        self.samples: dict[CallKey, Arguments] = {}  # the arguments of two calls, by key
        self.dominant: dict[CallKey, bool] = {}  # the keys that have had most calls, and whether each has had its build
        self.is_new = True  # no call has been looked at for effects yet
        self.is_ripe = False  # `compile` has seen all that the examples bring
        self._builds, self._seconds, self._in_a_row, self._served = 0, 0.0, 0, 0

    def add(self, key: CallKey, seconds: float, served: int) -> None:
        """Counts a call in torch. `served` is the running total of the calls that engines took."""
        self._in_a_row = self._in_a_row + 1 if served == self._served else 1
        self._seconds, self._served = self._seconds + seconds, served
        if key in self.shapes:
            self.unserved.add(key)

    def has_room(self) -> bool:
        return len(self.shapes) < _MOST_SHAPES

    def is_due(self, key: CallKey, module_builds: int) -> bool:
        """Whether to build at this call: the work has moved to these calls, or they have cost a build's time.

        It takes four times as many calls after each build for this form, and twice as many after each for this module
        beyond the first few. So a program that never settles builds ever more rarely.
        """
        calls = _CALLS_FOR_ONE_SHAPE if self.unserved <= {key} else _CALLS_FOR_A_RANGE
        patience = calls * 4**self._builds * 2 ** max(module_builds + 1 - _BUILDS_WITHOUT_DELAY, 0)
        return self._in_a_row + 1 >= patience or self._seconds >= BUILD_SECONDS

    def profiles(self, latest: NamedShapes) -> list[list[Profile]]:
        """Returns the profiles for each build to try, from the widest range to the `latest` call's own shapes.

        If the work has moved to that call, its shapes get a fixed profile beside the range.
        """
        seen = [latest, *self.shapes.values()]
        ranges = [generous(seen, 2), generous(seen, 1), spanned_by(seen), {}]
        ranges = [profile for place, profile in enumerate(ranges) if profile not in ranges[:place]]
        return [with_fixed([profile], latest) if len(self.unserved) == 1 else [profile] for profile in ranges]

    def note_dominant(self, key: CallKey, profiles: Sequence[Profile]) -> bool:
        """Asks for a fixed profile for a key, beside the `profiles` of its engine. False if it is not to get one."""
        if key in self.dominant or not any(profiles) or len(profiles) > _MOST_FIXED_PROFILES:
            return False
        self.dominant[key] = False
        return True

    def note_build(self) -> None:
        self._builds, self._seconds, self._in_a_row = self._builds + 1, 0.0, 0
        self.unserved = set()

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the user's data."""
        return {**vars(self), "samples": {}}


def remember(table: dict[Key, Value], key: Key, value: Value) -> Value:
    """Adds to a table of calls, which is kept from growing for ever. Returns `value`."""
    if len(table) >= _MOST_KEYS and key not in table:
        table.pop(next(iter(table.copy())), None)
    table[key] = value
    return value
