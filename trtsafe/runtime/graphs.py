"""CUDA graphs: when to capture one, and how many to keep."""

from __future__ import annotations

import sys
import threading
import time
from ctypes import c_void_p
from typing import Callable

from ..errors import TrtsafeError
from . import driver
from .contexts import Context, Layout

MOST_GRAPHS = 32
MOST_IN_PLACE = 8  # of those, on the caller's own addresses
_SIGHTINGS_STAGED, _SIGHTINGS_IN_PLACE = 2, 4
_MISSES_PER_SWEEP = 1024
_MISSES_PER_RETRY = 256


class Graph:
    """TensorRT leaves a graph undefined once its context changes, so each one holds its context."""

    __slots__ = ("context", "handle", "in_place", "key", "layout", "used")

    def __init__(
        self, handle: c_void_p, context: Context, layout: Layout, key: tuple[int, ...], in_place: bool
    ) -> None:
        self.handle, self.context, self.layout, self.key, self.in_place = handle, context, layout, key, in_place
        self.used = True


class GraphCache:
    """A capture costs milliseconds, so only what recurs gets one, and only an idle graph gives way to another."""

    def __init__(self, wait_for_gpu: Callable[[], None]) -> None:
        self.graphs: list[Graph] = []
        self._wait_for_gpu = wait_for_gpu
        self._sightings: dict[tuple[Layout, tuple[int, ...]], int] = {}
        self._misses = self._not_before = 0

    def worth_capturing(self, layout: Layout, key: tuple[int, ...], in_place: bool) -> bool:
        """Counts a call that found no graph."""
        self._misses += 1
        if self._misses % _MISSES_PER_SWEEP == 0:
            self._sweep()
        seen = self._sightings[layout, key] = self._sightings.get((layout, key), 0) + 1
        return (
            seen >= (_SIGHTINGS_IN_PLACE if in_place else _SIGHTINGS_STAGED)
            and layout.failed_captures < 2  # once may be bad luck
            and self._misses >= self._not_before
            and self._has_room(in_place)
        )

    def _has_room(self, in_place: bool) -> bool:
        if len(self.graphs) >= MOST_GRAPHS:
            return False
        return not in_place or sum(graph.in_place for graph in self.graphs) < MOST_IN_PLACE

    def _sweep(self) -> None:
        self._sightings.clear()
        if not self._has_room(in_place=True):
            self.drop([graph for graph in self.graphs if not graph.used])
        for graph in self.graphs:
            graph.used = False

    def postpone(self) -> None:
        self._not_before = self._misses + _MISSES_PER_RETRY

    def capture(
        self, context: Context, layout: Layout, key: tuple[int, ...], in_place: bool, work: Callable[[int], None]
    ) -> None:
        """`work` has just run for real on this context, which lets TensorRT finish its lazy set-up."""
        self._wait_for_gpu()
        if not _other_threads_are_still():
            self.postpone()
            return
        stream = driver.create_stream()
        try:
            driver.begin_capture(stream)
            recorded = False
            try:
                work(stream)
                recorded = True
            except TrtsafeError:
                pass  # loops, conditions and some plugins cannot be captured; they run without a graph
            finally:
                handle = driver.end_capture(stream)
        finally:
            driver.destroy_stream(stream)
        if handle and recorded:
            layout.graphs[key] = Graph(handle, context, layout, key, in_place)
            self.graphs.append(layout.graphs[key])
        else:
            layout.failed_captures += 1
            if handle:
                driver.library().cuGraphExecDestroy(handle)

    def drop(self, graphs: list[Graph]) -> None:
        if graphs:
            self._wait_for_gpu()
        for graph in list(graphs):
            del graph.layout.graphs[graph.key]
            if graph.layout.staged is graph:
                graph.layout.staged = None
            self.graphs.remove(graph)
            self._sightings.pop((graph.layout, graph.key), None)
            driver.library().cuGraphExecDestroy(graph.handle)


def _other_threads_are_still() -> bool:
    """CUDA fails another thread's `torch.cuda.synchronize()` if it falls within a capture.

    So wait for a moment when no other thread moves. Those that call this engine soon stop at its lock.
    """

    def positions() -> dict[int, object]:
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        return {thread: (frame, frame.f_lasti) for thread, frame in frames.items()}

    before = positions()
    for _ in range(5):
        if not before:
            return True
        time.sleep(0.002)
        earlier, before = before, positions()
        if earlier == before:
            return True
    return False
