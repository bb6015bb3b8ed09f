"""Calls with NumPy arrays, through a lane's pinned memory."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ..foreign import Array, Arrays
from . import driver, dtypes, inputs
from .copying import HUGE, copy_in_parts
from .cuda_graphs import Key
from .lane import MOST_LAYOUTS, Lane
from .layout import Layout
from .memory import Memory, as_bytes
from .results import pack

LARGE = 2 << 20  # arrays of this size are copied separately, outside the CUDA graph
_POLLS = 100
_Array = np.ndarray


class Views(NamedTuple):
    """The NumPy views of one layout in the pinned buffer."""

    layout: Layout
    inputs: list[Array]
    outputs: list[tuple[Array, np.dtype[Any]]]  # each with the dtype that the caller gets
    key: Key  # of the graph that holds both copies


class ArrayFastPath:
    """One lane's fast path for calls with NumPy arrays."""

    def __init__(self, lane: Lane) -> None:
        self._lane, self._names = lane, [spec.name for spec in lane.loaded.signature.outputs]
        self._pinned = Memory(lane.device, pinned=True)
        self._views: dict[Layout, Views] = {}
        self._checked: dict[tuple[object, ...], Views] = {}  # by each input's shape and dtype
        self._started: tuple[Views, list[Array | None]] | None = (
            None  # and the pinned memory that the GPU may be filling
        )
        self._poll = driver.library().cuStreamQueryWithGil

    def replay(self, arrays: Arrays, out: Arrays | None, stream: int | None, is_guarded: bool) -> object:
        """The fast path, for inputs like some that have passed `start`. Returns None for any others."""
        key: list[object] = []
        for array in arrays:
            if type(array) is not _Array:
                return None
            key += (array.shape, array.dtype)
        lane, views = self._lane, self._checked.get(tuple(key))
        graph = views and lane.graphs.get(views.key)
        if not graph or not views or lane.last is not None or (out is not None and not _fit(out, views)):
            return None
        for view, array in zip(views.inputs, arrays):
            view[...] = array  # puts any order of axes right
        stream, is_host_bound = lane.stream, views.layout.is_host_bound()
        lane.launch(graph, stream, is_host_bound)
        results = out or [np.empty(view.shape, dtype) for view, dtype in views.outputs]  # while the GPU works
        for _ in range(_POLLS if is_host_bound else 0):
            if not self._poll(stream):
                break
        else:
            with lane.device:
                driver.synchronize(stream)
        for result, (view, _) in zip(results, views.outputs):
            result[...] = view
        return results[0] if len(results) == 1 else pack(self._names, results)

    def start(self, layout: Layout, arrays: Arrays, out: Arrays | None = None, waits: bool = False) -> None:
        """Starts a call with converted inputs.

        Unless the caller `waits` for `finish`, they have been read when this returns.
        """
        lane, count = self._lane, layout.input_count
        for spec, shape, target in zip(layout.specs[count:], layout.shapes[count:], out or ()):
            inputs.check_target(spec, shape, target.dtype.name, target.shape)
        lane.settle()
        addresses = lane.staging(layout)
        views, stream = self._views.get(layout) or self._make_views(layout), lane.stream
        self._started = views, []
        try:
            if layout.total < LARGE:
                self._checked[tuple(part for array in arrays for part in (array.shape, array.dtype))] = views
                for view, array in zip(views.inputs, arrays):
                    view[...] = array
                lane.run(layout, stream, self._pinned.address)
                return
            for view, array, address in zip(views.inputs, arrays, addresses):
                # The driver is quickest with pageable memory, but then overlaps nothing. Pinned memory it reads later.
                if waits and array.nbytes >= LARGE and (array.nbytes < HUGE or driver.is_pinned(array.ctypes.data)):
                    driver.copy(address, array.ctypes.data, array.nbytes, stream)
                    continue
                for start, size in copy_in_parts(view, array):  # the first parts travel while threads fill the rest
                    driver.copy(address + start, view.ctypes.data + start, size, stream)
            lane.run(layout, stream)
            for (view, dtype), address in zip(views.outputs, addresses[count:]):
                lends = view.nbytes >= LARGE and dtype == view.dtype and not out
                lent = lane.loaded.pinned_pool.lend(view.nbytes) if lends else None
                self._started[1].append(lent)
                driver.copy((view if lent is None else lent).ctypes.data, address, view.nbytes, stream)
        finally:
            lane.end(stream)

    def finish(self, out: Arrays | None = None) -> object:
        """Waits for the call that was started, and returns results that belong to the caller."""
        self._lane.settle()
        assert self._started
        (views, loans), self._started, results = self._started, None, []
        for index, (view, dtype) in enumerate(views.outputs):
            lent = loans[index] if loans else None
            if lent is not None:
                results.append(lent.view(dtype).reshape(view.shape))
            else:
                results.append(out[index] if out else np.empty(view.shape, dtype))
                for _ in copy_in_parts(results[-1], view):
                    pass
        return pack(self._names, results)

    def _make_views(self, layout: Layout) -> Views:
        """Lays arrays for a layout's inputs and outputs over the pinned block."""
        if layout.total > self._pinned.size or len(self._views) >= MOST_LAYOUTS:
            self._lane.drop_graphs()
            self._views.clear()
            self._checked.clear()
            self._pinned.reserve(layout.total)
        block, count = as_bytes(self._pinned), layout.input_count
        arrays = [
            block[offset : offset + size].view(dtypes.for_numpy(spec.stored)).reshape(shape)
            for spec, shape, offset, size in zip(layout.specs, layout.carried, layout.offsets, layout.sizes)
        ]
        outputs = [(view, dtypes.for_numpy(spec.dtype)) for view, spec in zip(arrays[count:], layout.specs[count:])]
        self._views[layout] = Views(layout, arrays[:count], outputs, (layout, self._pinned.address, ()))
        return self._views[layout]


def _fit(out: Arrays, views: Views) -> bool:
    return len(out) == len(views.outputs) and all(
        type(target) is _Array and target.shape == view.shape and target.dtype == dtype and target.flags.writeable
        for target, (view, dtype) in zip(out, views.outputs)
    )
