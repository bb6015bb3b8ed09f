"""A call signature's status, and the miss statistics that decide when it gets an engine, and for which shapes.

Calls have the same signature if they differ only in their tensors' shapes and values.
"""

from __future__ import annotations

import time
from enum import Enum
from typing import Sequence

from ...builder.inputs.ranges import NamedShapes, spanned_by, widened_range, with_fixed
from ...runtime.signature import Profile
from ..reasons import Fallback, Reason
from .calls import Call, CallKey, CallShapes

BUILD_SECONDS = 30.0  # the assumed cost of a build. It is constant, so that every run decides alike
RETRY_SECONDS = 30.0  # after a transient failure, and twice as long after each further one
CALLS_PER_REVIEW = 1000  # of an engine. A shape that had most of them gets a fixed profile
SECONDS_BETWEEN_GUARDS = 1.0  # during a first build. Eager calls need no guards, which would slow them by a tenth
_CALLS_FOR_ONE_SHAPE, _CALLS_FOR_A_RANGE = 3, 8
_BUILDS_WITHOUT_DELAY = 4
_MOST_FIXED_PROFILES = 3
_MOST_SHAPES = 1024
_LONGEST_RETRY_SECONDS = 3600.0


class Status(Enum):
    """A call signature's status.

    WARMING_UP becomes BUILDING, and that READY or EAGER. After a transient failure it is WARMING_UP again. A further
    build, as for a wider range, takes it from READY to BUILDING and back, and its engines go on serving meanwhile.
    """

    WARMING_UP = "warming_up"
    BUILDING = "building"
    READY = "ready"
    EAGER = "eager"


class CallSignature:
    """One call signature of a module. Its methods that write expect the shared lock to be held.

    Attributes:
        fallback: Why it is EAGER, or why its last build has failed. Unless that was transient, no other is tried.
        may_keep_state: Whether it has an object among its arguments, and no call has shown yet whether that changes.
        memory_failures: How many of its builds have lacked memory.
    """

    def __init__(self, call: Call) -> None:
        self.text = call.signature_text()
        self.status = Status.WARMING_UP
        self.fallback: Fallback | None = None
        self.may_keep_state = bool(call.state_objects())
        self.memory_failures = 0
        self.shapes: dict[CallShapes, None] = {}  # of all calls that no engine has accepted
        self._has_an_engine = False
        self._missed: set[CallShapes] = set()  # since the last build
        self._wants_fixed: dict[CallKey, bool] = {}  # the keys that have had most calls. False once it has been built
        self._seconds, self._misses = 0.0, 0
        self._served: int | None = None
        self._failures, self._retry_at, self._guards_at = 0, 0.0, 0.0

    def begin_build(self, key: CallKey, is_for_a_fixed_profile: bool) -> None:
        self.status = Status.BUILDING
        if is_for_a_fixed_profile or len(self._missed) == 1:
            self._wants_fixed[key] = False

    def finish_build(self) -> None:
        self.fallback, self._has_an_engine, self._failures = None, True, 0
        self._seconds, self._misses, self._missed = 0.0, 0, set()
        self._settle()

    def cancel_build(self) -> None:
        self._settle()

    def postpone(self, fallback: Fallback, lacked_memory: bool) -> None:
        """Ends a build that has failed for a transient reason, and schedules a retry."""
        self.fallback, self.memory_failures = fallback, self.memory_failures + lacked_memory
        self._retry_at = time.monotonic() + min(RETRY_SECONDS * 2**self._failures, _LONGEST_RETRY_SECONDS)
        self._failures += 1
        self._wants_fixed.clear()
        self._settle()

    def refuse(self, fallback: Fallback) -> None:
        """Rules out further builds."""
        self.fallback = fallback
        self._settle()

    def note_agreement(self) -> None:
        """Records that an engine runs it. That engine may have been loaded, or built for another signature."""
        self._has_an_engine = True
        if self.status is not Status.BUILDING:
            self._settle()

    def note_withdrawal(self) -> None:
        """Records that its engine may have been withdrawn. Any other engine has to be compared again."""
        self._has_an_engine = False
        if self.status is not Status.BUILDING:
            self._settle()

    def _settle(self) -> None:
        self.status = Status.READY if self._has_an_engine else Status.EAGER if self.refusal else Status.WARMING_UP

    @property
    def refusal(self) -> Fallback | None:
        """Why it gets no further build, if there is a lasting reason."""
        return None if not self.fallback or self.fallback.reason is Reason.BUILD_INTERRUPTED else self.fallback

    @property
    def may_build(self) -> bool:
        return self.status is not Status.BUILDING and not self.refusal and time.monotonic() >= self._retry_at

    def can_skip_guards(self, shapes: CallShapes) -> bool:
        """Whether such a call may skip the guards, because the first engine is still being built."""
        is_waiting = self.status is Status.BUILDING and not self._has_an_engine
        return is_waiting and shapes in self.shapes and time.monotonic() < self._guards_at

    def note_miss(self, shapes: CallShapes, served: int | None) -> None:
        """Counts a call that no engine accepts.

        Given the count of calls that engines `served`, only consecutive misses count.
        """
        self._misses, self._served = self._misses + 1 if served == self._served else 1, served
        self._guards_at = time.monotonic() + SECONDS_BETWEEN_GUARDS
        if shapes in self.shapes or len(self.shapes) < _MOST_SHAPES:
            self.shapes[shapes] = None
            self._missed.add(shapes)

    def note_time(self, seconds: float) -> None:
        self._seconds += seconds

    def misses_needed(self, engines: int, module_builds: int, is_in_background: bool) -> int:
        """Returns how many misses start a build.

        It grows with each engine that the signature has, faster where a call has to wait for the build, and doubles for
        each build of this module beyond the first few. So a program that never settles builds ever more rarely.
        """
        calls = _CALLS_FOR_ONE_SHAPE if len(self._missed) <= 1 else _CALLS_FOR_A_RANGE
        return (
            calls * (2 if is_in_background else 4) ** engines * 2 ** max(module_builds + 1 - _BUILDS_WITHOUT_DELAY, 0)
        )

    def is_due(self, misses_needed: int) -> bool:
        """Whether enough calls have missed, or the misses have cost as much time as a build."""
        return self._misses >= misses_needed or self._seconds >= BUILD_SECONDS

    def progress(self, misses_needed: int) -> Fallback:
        """Returns why a call that misses has no engine yet."""
        if self.status is Status.BUILDING:
            return Fallback(Reason.BUILDING)
        return self.fallback or Fallback(Reason.WARMING_UP, f"{self._misses} of {misses_needed} calls.")

    def shapes_to_try(self, latest: NamedShapes, seen: Sequence[NamedShapes]) -> list[list[Profile]]:
        """Returns the profiles for each build to try, from the widest range to the `latest` call's own shapes.

        If all recent misses had that call's shapes, those get a fixed profile besides the range.
        """
        seen = [latest, *seen]
        widened = [widened_range(seen, room, reaches_down) for room in (2, 1) for reaches_down in (True, False)]
        ranges = [*widened, spanned_by(seen), {}]
        ranges = [profile for position, profile in enumerate(ranges) if profile not in ranges[:position]]
        return [with_fixed([profile], latest) if len(self._missed) == 1 else [profile] for profile in ranges]

    def ask_for_fixed_profile(self, key: CallKey, profiles: Sequence[Profile]) -> bool:
        """Requests a fixed profile for a key, besides its engine's `profiles`. Returns False if it cannot get one."""
        if key in self._wants_fixed or not any(profiles) or len(profiles) > _MOST_FIXED_PROFILES or not self.may_build:
            return False
        self._wants_fixed[key] = True
        return True

    def wants_fixed_profile(self, key: CallKey) -> bool:
        return self._wants_fixed.get(key, False)
