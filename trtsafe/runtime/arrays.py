"""Calls with NumPy arrays: one at a time, or overlapped."""

from __future__ import annotations

from ctypes import c_void_p
from typing import Any, Sequence

import numpy as np

from ..errors import EngineError
from . import buffers, driver, inputs
from .buffers import LARGE, Lane, Views
from .contexts import Layout
from .executor import CLOSED, MOST_LAYOUTS, Executor
from .results import pack

IN_FLIGHT = 3  # one batch being staged, one computing, one being read


class ArrayRoute:
    def __init__(self, executor: Executor) -> None:
        buffers.pycuda()
        self._executor = executor
        self._names = [spec.name for spec in executor.signature.outputs]
        self._checked: dict[tuple[Any, ...], Views] = {}  # by each input's shape and dtype
        cuda = driver.library()
        self._push, self._pop = cuda.cuCtxPushCurrent_v2, cuda.cuCtxPopCurrent_v2
        self._launch, self._synchronize = cuda.cuGraphLaunch, cuda.cuStreamSynchronize
        self._stream = c_void_p(executor.stream)
        with executor.lock, executor.device:
            self._lane = Lane(executor)
        self._lanes = [self._lane]
        self._idle: list[Lane] = []
        executor.on_close.append(self._close)

    def _close(self) -> None:
        self._checked.clear()
        while self._lanes:
            self._lanes.pop().close()

    def replay(self, arrays: Sequence[Any]) -> Any:
        """The hot path, for inputs just like some that passed `call`. Returns None for any others."""
        key: list[Any] = []
        for array in arrays:
            if type(array) is not np.ndarray:
                return None
            key += (array.shape, array.dtype)
        executor = self._executor
        with executor.lock:
            views = self._checked.get(tuple(key))
            graph = views and views.layout.graphs.get(views.key)
            if not graph or not views or executor.last_stream != executor.stream:
                return None
            for view, array in zip(views.inputs, arrays):
                view[...] = array  # puts any order of axes right
            code = self._push(executor.device.context)
            if not code:
                try:
                    code = self._launch(graph.handle, self._stream)
                    graph.used = True
                    results = [np.empty(view.shape, dtype) for view, dtype in views.outputs]  # while the GPU works
                finally:
                    code = self._synchronize(self._stream) or code
                    self._pop(None)
            if code:
                raise driver.failure("running the engine", code)
            for result, (view, _) in zip(results, views.outputs):
                result[...] = view
        return pack(self._names, results)

    def _layout(self, arrays: Sequence[Any]) -> Layout:
        return self._executor.layout(inputs.shapes_of(self._executor.signature.inputs, arrays))

    def call(self, arrays: Sequence[Any], out: Sequence[Any] | None) -> Any:
        """Takes inputs that are converted already. Returns None if the outputs' shapes depend on the data."""
        executor, lane, stream = self._executor, self._lane, self._executor.stream
        with executor.lock, executor.device:
            layout = self._layout(arrays)
            if not layout.plain:
                return None
            count = layout.input_count
            for spec, shape, target in zip(layout.specs[count:], layout.shapes[count:], out or ()):
                inputs.check_target(spec, shape, target.dtype.name, target.shape)
            if layout.total > lane.size or len(self._checked) >= MOST_LAYOUTS:
                self._checked.clear()
            views = lane.views(layout)
            try:
                if layout.total < LARGE:
                    self._checked[tuple(part for array in arrays for part in (array.shape, array.dtype))] = views
                    for view, array in zip(views.inputs, arrays):
                        view[...] = array
                    executor.run(layout, views.addresses, stream, lane.host)
                else:
                    lane.upload(views, arrays, stream)
                    executor.run(layout, views.addresses, stream)
                    lane.download(views, stream)
            finally:
                driver.synchronize(stream)
            for target, (view, _) in zip(out or (), views.outputs):
                target[...] = view
            return pack(self._names, out or buffers.results(views))

    def start(self, arrays: Sequence[Any]) -> tuple[Lane, Views] | None:
        """Stages a batch on a lane of its own and returns at once. `finish` or `abandon` must follow."""
        executor = self._executor
        with executor.lock, executor.device:
            layout = self._layout(arrays)
            if not layout.plain:
                return None
            if not self._idle:
                self._idle.append(Lane(executor))
                self._lanes.append(self._idle[0])
            lane = self._idle.pop()
            try:
                views = lane.views(layout)
                lane.upload(views, arrays, lane.stream)
                driver.order(lane.stream, executor.stream, executor.event)
                executor.run(layout, views.addresses, executor.stream)
                driver.order(executor.stream, lane.stream, executor.event)
                lane.download(views, lane.stream)
            except BaseException:
                self.abandon(lane)
                raise
            return lane, views

    def finish(self, lane: Lane, views: Views) -> Any:
        executor = self._executor
        with executor.lock:
            if executor.closed:
                raise EngineError(CLOSED)
            try:
                with executor.device:
                    driver.synchronize(lane.stream)
                return pack(self._names, buffers.results(views))
            finally:
                self.abandon(lane)

    def abandon(self, lane: Lane) -> None:
        executor = self._executor
        with executor.lock:
            if executor.closed or driver.forked():
                return
            with executor.device:
                driver.synchronize(lane.stream)
                if len(self._idle) < IN_FLIGHT:
                    self._idle.append(lane)
                else:
                    self._lanes.remove(lane)
                    lane.close()
