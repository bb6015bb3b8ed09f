"""When to capture a CUDA graph, and which to give up. Pure policy: it never touches the GPU."""

from __future__ import annotations

from typing import Any, Collection, Tuple

from .layout import Layout

MOST_GRAPHS = 32  # in each lane
MOST_IN_PLACE = 16  # of those, on the caller's own addresses
_SIGHTINGS_STAGED, _SIGHTINGS_IN_PLACE = 2, 4
_MISSES_PER_SWEEP = 1024
_MISSES_PER_RETRY = 256
# What runs, and where: the pinned block that it copies from and to, or 0; and the caller's own addresses for the last
# of its tensors. The others lie in the lane's staging memory.
Key = Tuple[Layout, int, Tuple[int, ...]]


class Graph:
    """TensorRT leaves a graph undefined once its context changes, so each one holds its context."""

    __slots__ = ("context", "handle", "key", "used")

    def __init__(self, handle: int, context: Any, key: Key) -> None:
        self.handle, self.context, self.key, self.used = handle, context, key, True

    @property
    def in_place(self) -> bool:
        return bool(self.key[2])


class Policy:
    """A capture costs milliseconds, so only what recurs gets one, and only an idle graph gives way to another."""

    def __init__(self) -> None:
        self._sightings: dict[Key, int] = {}
        self._misses = self._not_before = self._failures = self._swept_at = 0

    def wants(self, key: Key, graphs: Collection[Graph]) -> bool:
        """Counts a call that found no graph."""
        self._misses += 1
        in_place = bool(key[2])
        seen = self._sightings[key] = self._sightings.get(key, 0) + 1
        recurs = seen >= (_SIGHTINGS_IN_PLACE if in_place else _SIGHTINGS_STAGED)
        return recurs and self._misses >= self._not_before and _has_room(graphs, in_place)

    def idle(self, graphs: Collection[Graph]) -> list[Graph]:
        """Now and then, where room is short, those that have not run since the last time."""
        if self._misses - self._swept_at < _MISSES_PER_SWEEP:
            return []
        self._swept_at = self._misses
        self._sightings.clear()
        unused = [] if _has_room(graphs, in_place=True) else [graph for graph in graphs if not graph.used]
        for graph in graphs:
            graph.used = False
        return unused

    def postpone(self) -> None:
        self._not_before = self._misses + _MISSES_PER_RETRY

    def failed(self) -> None:
        """Once may be bad luck. Loops, conditions and some plugins fail every time, so the pauses double."""
        self._not_before = self._misses + (_MISSES_PER_RETRY << self._failures if self._failures else 0)
        self._failures += 1


def _has_room(graphs: Collection[Graph], in_place: bool) -> bool:
    return len(graphs) < MOST_GRAPHS and not (in_place and sum(it.in_place for it in graphs) >= MOST_IN_PLACE)
