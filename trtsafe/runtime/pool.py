"""The pool of an engine's lanes. A thread owns a lane by removing it from the idle list, which needs no lock.

Only that list and the owner refer to a lane. So a lane that is lost to an interrupt is collected, and closes itself.
"""

from __future__ import annotations

import time
import traceback
import weakref
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from threading import RLock, get_ident
from typing import Any, Iterator

from ..errors import EngineError, TrtsafeError
from ..foreign import IExecutionContext
from . import driver, tensorrt
from .contexts import LoadedEngine
from .cuda_graphs import Graph
from .lane import Lane
from .memory import claim

CLOSED = "This engine is closed."
_RESERVE = 0.1  # of the GPU's memory, which further lanes leave free


class Pool:
    """The lanes of one loaded engine. It makes them as they are needed."""

    def __init__(self, loaded: LoadedEngine, most: int) -> None:
        self.signature, self.device = loaded.signature, loaded.device
        self.has_shape_tensors = any(spec.on_host for spec in loaded.signature.inputs)
        self.loaded: LoadedEngine | None = loaded  # None once closed
        self._most = most if loaded.signature.shares_profiles else 1
        self._made: list[weakref.ref[Lane]] = []
        self._idle: list[Lane] = []  # the one used last comes first, so that a lone caller stays on warm graphs
        self._has_grown = self._is_short_of_memory = self._has_sole_lane_in_use = False
        # CUDA assigns its few hardware queues round-robin, also to TensorRT's streams. Consecutive streams get one
        # each.
        with self.device, driver.beside_capture():
            self._streams = [driver.create_stream() for _ in range(self._most)]
        # These are written in C, so an interrupt cannot leave one held, as it can a Condition.
        self._growing, self._narrowing = RLock(), RLock()
        self._returns: SimpleQueue[None] = SimpleQueue()
        self._waiting: dict[int, None] = {}  # by thread

    def take(self, stream: int | None = None, contend: bool = True) -> Any:
        """Takes a lane, for work on `stream` or on the lane's own stream. `give` or `abandon` must follow.

        It prefers a lane that has no other thread's work pending. Without `contend`, it returns None if no such lane is
        idle. A thread takes another's lane only when it has none, or it would hold two and leave the other thread to
        make a third.
        """
        thread = get_ident()
        for lane in self._idle[::-1]:
            if (lane.last == stream or lane.thread == thread) and claim(self._idle, lane):
                lane.thread = thread
                return lane
        return self._contend(stream) if contend else None

    def give(self, lane: Lane) -> None:
        self._idle.append(lane)
        if self._waiting:
            self._after_return()

    def abandon(self, lane: Lane, error: BaseException) -> None:
        """Ends a call that raised. A `TrtsafeError` leaves the lane usable, and after any other error it is closed."""
        if isinstance(error, TrtsafeError) or lane.is_exposed:
            self.give(lane)
        else:
            lane.close(interrupted=True)

    @contextmanager
    def using(self, lane: Lane) -> Iterator[Lane]:
        try:
            yield lane
        except BaseException as error:
            self.abandon(lane, error)
            raise
        self.give(lane)

    def lanes(self) -> list[Lane]:
        """Lists those that are open."""
        return [lane for lane in (reference() for reference in self._made[:]) if lane and lane.stream]

    def _lanes_for_calls(self) -> int:
        return sum(not lane.is_promised for lane in self.lanes())

    def take_to_park(self) -> Lane | None:
        """Takes a lane for a batch of `map`.

        One always stays free, as the body of the caller's loop may call the engine too.
        """
        with self._growing:
            free = 2 if len(self._idle) >= 2 else self._lanes_for_calls()  # counting would slow each batch
            while free < 2 and self._most > 1 and (new := self._grow()):
                self._idle.insert(0, new)
                free += 1
            for lane in self._idle[::-1] if free >= 2 else ():
                if claim(self._idle, lane):
                    lane.is_promised, lane.thread = True, get_ident()
                    return lane
        return None

    def can_park_another(self) -> bool:
        room = 0 if self._is_short_of_memory else self._most - len(self._made)
        return len(self._idle) + room >= 2

    def park(self, lane: Lane) -> None:
        """Marks a lane that `map` is not touching, so that `close` may take it."""
        lane.parking.append(True)
        if not self.loaded:
            self.release(lane)

    def release(self, lane: Lane) -> None:
        """Gives back a parked lane, unless another thread has."""
        with suppress(EngineError):
            self.give(self.unpark(lane))

    def has_finished(self, lane: Lane) -> bool:
        if not claim(lane.parking, True):
            return True
        try:
            return lane.has_idle_stream()
        finally:
            self.park(lane)

    def unpark(self, lane: Lane) -> Lane:
        if not claim(lane.parking, True):
            raise EngineError(CLOSED)
        lane.is_promised = False
        return lane

    def _contend(self, stream: int | None) -> Lane:
        """Waits for a lane to come back, or makes one."""
        try:
            self._waiting[get_ident()] = None
            while self.loaded:
                with self._growing:
                    lane = self.take(stream, contend=False) or self._finished_or_new()
                if lane:
                    lane.thread = get_ident()
                    return lane
                with suppress(Empty):  # not for ever: a lost lane leaves room, and tells no one
                    self._returns.get(timeout=0.05)
        finally:
            self._waiting.pop(get_ident(), None)
        raise EngineError(CLOSED)

    def _finished_or_new(self) -> Lane | None:
        """Returns a finished lane, else a new one, else the one that has been idle longest."""
        unused_first = sorted(self._idle, key=lambda lane: lane.last is not None)
        oldest = next((lane for lane in unused_first if claim(self._idle, lane)), None)
        new = None if oldest and oldest.is_finished() else self._grow()
        if new and oldest:
            self._idle.insert(0, oldest)
        return new or oldest

    def _grow(self) -> Lane | None:
        """Makes a lane, unless there are enough or memory is short."""
        loaded, is_needed = self.loaded, not self._lanes_for_calls()
        if not loaded or (len(self) >= self._most and not is_needed):
            return None
        with self.device, driver.beside_capture():
            free, total = driver.free_and_total_memory()
            if self._has_grown and not self.signature.shares_profiles:  # a traceback may keep the one context alive
                loaded.engine = loaded.deserialize()
        buffers = max((layout.total for layout in list(loaded.layouts.values())), default=0)
        self._is_short_of_memory = free - loaded.workspace_size - buffers < _RESERVE * total
        if self._is_short_of_memory and not is_needed:
            return None
        lane, self._has_grown = Lane(loaded, self._streams), True
        self._made.append(weakref.ref(lane, self._made.remove))
        return lane

    def _after_return(self) -> None:
        """Wakes a thread that waits for a lane, and closes the idle lanes that are no longer wanted."""
        if self._returns.qsize() < len(self._waiting):
            self._returns.put(None)
        while self._idle and (not self.loaded or self._has_sole_lane_in_use):
            with suppress(IndexError):
                self._idle.pop().close()

    def sole_context(self) -> IExecutionContext:
        """Returns TensorRT's own context, on which every call runs from now on."""
        with self._narrowing:  # or two threads could each hold a lane, and wait for the other's
            self._most = 1
            with self.using(self.take()) as lane:
                self._wait_until_the_others_are_closed()
                with self.device:
                    return lane.expose_context()

    def _wait_until_the_others_are_closed(self) -> None:
        """Waits until only the caller's lane is left. Whoever gives back another meanwhile closes it."""
        try:
            self._waiting[get_ident()], self._has_sole_lane_in_use = None, True
            while self._lanes_for_calls() > 1:
                self._after_return()
                time.sleep(0.001)
        finally:
            self._has_sole_lane_in_use = False
            self._waiting.pop(get_ident(), None)

    def stop_using_graphs(self) -> None:
        if self.loaded and self.loaded.use_graphs:
            self.loaded.use_graphs = False
            with self.using(self.take()) as lane, self.device:
                lane.drop_graphs()

    def graphs(self) -> list[Graph]:
        return [graph for lane in self.lanes() for graph in list(lane.graphs.values())]

    def __len__(self) -> int:
        return len(self.lanes())

    def close(self) -> None:
        """Frees all. A lane that is in use closes when it comes back."""
        if driver.forked():  # the parent's resources: touching them here would crash
            tensorrt.keep_forever(self)
            return
        with self._growing:
            loaded, self.loaded = self.loaded, None
            self._waiting[0] = None  # for good, so that every lane that comes back is attended to
        with suppress(EngineError), self.device, driver.beside_capture():
            for lane in self.lanes():
                self.release(lane)
            self._after_return()
            while self._streams:
                driver.call("cuStreamDestroy_v2", self._streams.pop())
            if loaded:
                if loaded.kernels:
                    loaded.kernels.save()
                loaded.recorded.clear()
                loaded.pinned_pool.close()
                del loaded


def release_lanes_in_traceback(error: BaseException) -> None:
    """Clears trtsafe's frames in a traceback. A prompt or a notebook keeps those, and with them any lane in transit."""
    for frame, _ in () if isinstance(error, TrtsafeError) else traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").startswith((f"{__package__}.", "contextlib")):
            with suppress(RuntimeError):  # it is still running
                frame.clear()
            frame.f_locals  # noqa: B018 (renews the copy that a debugger or a profiler has left)
