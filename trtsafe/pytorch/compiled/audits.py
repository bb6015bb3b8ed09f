"""Schedules audits, which compare a live call with PyTorch to find what no guard sees."""

from __future__ import annotations

import time
from weakref import WeakSet

SHARE = 0.01  # the largest share that audits take: of the time, over all engines, and of each engine's calls
LEAST_SECONDS = 1.0  # between two audits of an engine
# A mismatch that rounding could have caused is followed by this many audits. Each further one adds as many.
_FOLLOW_UPS, _MOST_PENDING = 8, 28
_audited: WeakSet[Audits] = WeakSet()


class Audits:
    """The audit schedule of one engine. Its methods expect the shared lock to be held."""

    def __init__(self) -> None:
        self._calls_left, self._due_at, self._pending = round(1 / SHARE), 0.0, 0

    def is_due(self) -> bool:
        """Counts a call, and tells whether it is to be audited."""
        self._calls_left -= 1
        if self._pending:
            return True
        if self._calls_left > 0:
            return False
        if self not in _audited:
            _audited.add(self)
            self._due_at = time.monotonic() + LEAST_SECONDS
        if time.monotonic() < self._due_at:
            return False
        self._pending = 1
        return True

    def note(self, seconds: float, has_mismatched: bool) -> bool:
        """Records an audit's cost and outcome. Returns whether there are too many mismatches for chance."""
        pause = seconds * len(_audited) / SHARE
        self._due_at = max(max(self._due_at, time.monotonic()) + pause, time.monotonic() + LEAST_SECONDS)
        self._calls_left = max(self._calls_left, 0) + round(1 / SHARE)
        self._pending = max(self._pending - 1, 0) + _FOLLOW_UPS * has_mismatched
        return self._pending > _MOST_PENDING


def audit_all_next() -> None:
    """Audits every engine at its next call, since what made one engine wrong may affect others."""
    for audits in _audited:
        audits._pending = audits._pending or 1
