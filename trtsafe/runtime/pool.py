"""Lends an engine's lanes. Whoever takes one off a list owns it. That is atomic, so a call takes no lock."""

from __future__ import annotations

from contextlib import contextmanager, suppress
from threading import Condition, get_ident
from typing import Any, Iterator
from weakref import WeakSet

from ..errors import EngineError, TrtsafeError
from . import api, driver
from .contexts import Loaded
from .graphs import Graph
from .lane import Lane
from .memory import claim

CLOSED = "This engine is closed."
_RESERVE = 0.1  # of the GPU's memory, which further lanes leave free


class Pool:
    def __init__(self, loaded: Loaded, most: int) -> None:
        self.signature, self.device = loaded.signature, loaded.device
        self.has_shape_tensors = any(spec.on_host for spec in loaded.signature.inputs)
        self.loaded: Loaded | None = loaded  # None once closed
        self._most = most if loaded.signature.shares_profiles else 1
        self._lanes: WeakSet[Lane] = WeakSet()  # so that one which gets lost leaves room
        self._idle: list[Lane] = []  # the one used last comes first, so that a lone caller stays on warm graphs
        self._promised: list[Lane] = []  # those that hold a batch of `map`'s
        self._parked: list[Lane] = []  # of those, the ones that it is not touching
        self._is_short_of_memory = False
        # CUDA deals out its few hardware queues in turn, to TensorRT's streams too. Those made in a row get one each.
        with self.device, driver.beside_capture():
            self._streams = [driver.create_stream() for _ in range(self._most)]
        self._waiting = 0
        self._changed = Condition()

    def take(self, stream: int | None = None, contend: bool = True) -> Any:
        """A lane, for work on `stream` or on its own. `give` or `abandon` must follow.

        It is one on which no other thread's work holds ours up. If none is idle, and not `contend`, it is None.
        """
        for lane in self._idle[::-1]:
            if (lane.last == stream or lane.last is None or lane.thread == get_ident()) and claim(self._idle, lane):
                return lane
        return self._contend(stream) if contend else None

    def give(self, lane: Lane) -> None:
        self._idle.append(lane)
        if self._waiting:
            self._attend()

    def abandon(self, lane: Lane, error: BaseException) -> None:
        """Our own errors leave a lane in order. After any other, such as Ctrl-C, nothing in it can be trusted."""
        claim(self._promised, lane)
        if isinstance(error, TrtsafeError) or lane.is_exposed:
            return self.give(lane)
        claim(self._idle, lane)
        lane.close(interrupted=True)
        self._lanes.discard(lane)

    @contextmanager
    def using(self, lane: Lane) -> Iterator[Lane]:
        try:
            yield lane
        except BaseException as error:
            self.abandon(lane, error)
            raise
        self.give(lane)

    def take_to_park(self) -> Lane | None:
        """For `map`. One lane always stays free, since the body of the caller's loop may call the engine too."""
        with self._changed:
            free = len(self._lanes) - len(self._promised)
            while free < 2 and self._most > 1 and (new := self._grow()):
                self._idle.insert(0, new)
                free += 1
            for lane in self._idle[::-1] if free >= 2 else ():
                if claim(self._idle, lane):
                    self._promised.append(lane)
                    return lane
        return None

    def can_park_another(self) -> bool:
        return len(self._promised) + 2 <= (len(self._lanes) if self._is_short_of_memory else self._most)

    def park(self, lane: Lane) -> None:
        """While `map` is suspended, `close` may take the lane."""
        self._parked.append(lane)
        if not self.loaded:
            self.release(lane)

    def release(self, lane: Lane) -> None:
        if claim(self._parked, lane):
            claim(self._promised, lane)
            self.give(lane)

    def has_finished(self, lane: Lane) -> bool:
        if not claim(self._parked, lane):
            return True
        try:
            return lane.has_idle_stream()
        finally:
            self.park(lane)

    def unpark(self, lane: Lane) -> Lane:
        if not claim(self._parked, lane):
            raise EngineError(CLOSED)
        claim(self._promised, lane)
        return lane

    def _contend(self, stream: int | None) -> Lane:
        with self._changed:
            self._waiting += 1
            try:
                while self.loaded:
                    lane = self.take(stream, contend=False) or self._finished_or_new()
                    if lane:
                        return lane
                    self._changed.wait(0.05)  # not for ever: a discarded lane leaves room, and tells no one
            finally:
                self._waiting -= 1
        raise EngineError(CLOSED)

    def _finished_or_new(self) -> Lane | None:
        """Failing both, the one that has been idle longest, behind whose work ours then waits."""
        oldest = next((lane for lane in self._idle[:] if claim(self._idle, lane)), None)
        new = None if oldest and oldest.is_finished() else self._grow()
        if new and oldest:
            self._idle.insert(0, oldest)
        return new or oldest

    def _grow(self) -> Lane | None:
        with self._changed:
            loaded, is_needed = self.loaded, len(self._lanes) <= len(self._promised)
            if not loaded or (len(self._lanes) >= self._most and not is_needed):
                return None
            with self.device, driver.beside_capture():
                free, total = driver.free_and_total_memory()
            buffers = max((layout.total for layout in list(loaded.layouts.values())), default=0)
            self._is_short_of_memory = free - loaded.workspace_size - buffers < _RESERVE * total
            if self._is_short_of_memory and not is_needed:
                return None
            self._lanes.add(lane := Lane(loaded, self._streams))
            return lane

    def _attend(self) -> None:
        with self._changed:
            self._changed.notify()
        while not self.loaded and self._idle:
            with suppress(IndexError):
                lane = self._idle.pop()
                self._lanes.discard(lane)
                lane.close()

    def sole_context(self) -> Any:
        """TensorRT's own context, on which every call runs from now on."""
        with self._changed:
            self._most = 1
        lane = self.take()
        while len(self._lanes) - len(self._promised) > 1:
            other = self.take()
            self._lanes.discard(other)
            other.close()
        with self.using(lane), self.device:
            return lane.expose_context()

    def stop_using_graphs(self) -> None:
        if self.loaded and self.loaded.use_graphs:
            self.loaded.use_graphs = False
            with self.using(self.take()) as lane, self.device:
                lane.drop_graphs()

    def graphs(self) -> list[Graph]:
        return [graph for lane in list(self._lanes) for graph in list(lane.graphs.values())]

    def __len__(self) -> int:
        return len(self._lanes)

    def close(self) -> None:
        """A lane that is in use closes when it comes back."""
        if driver.forked():  # the parent's resources: touching them here would crash
            api.keep_forever(self)
            return
        with self._changed:
            loaded, self.loaded = self.loaded, None
            self._waiting += 1  # for good, so that every lane that comes back is attended to
            self._changed.notify_all()
        with suppress(EngineError), self.device, driver.beside_capture():
            for lane in self._parked[:]:
                self.release(lane)
            self._attend()
            while self._streams:
                driver.call("cuStreamDestroy_v2", self._streams.pop())
            if loaded:
                loaded.recorded.clear()
                loaded.lender.close()
                del loaded
