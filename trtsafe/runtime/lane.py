"""A lane is what one call needs: execution contexts, a stream, buffers and CUDA graphs.

It has one owner at a time, so nothing here needs a lock. Work lies between `begin` and `end`, which make it wait for
the lane's previous work. A lane keeps no handle of the caller's, since a stream may be destroyed before the next call.
"""

from __future__ import annotations

import math
import threading
import time
import weakref
from contextlib import suppress
from typing import Any, Callable, Sequence, TypeVar

from ..errors import EngineError, InputError, TrtsafeError
from ..foreign import Array, IExecutionContext
from . import cuda_graphs, driver, memset_nodes, tensorrt
from .contexts import Context, LoadedEngine
from .copying import HELPER_THREADS
from .cuda_graphs import Graph, Key, Policy
from .layout import InputShapes, Layout
from .memory import Memory, as_bytes
from .narrowing import narrow
from .signature import Shape
from .unsized import UnsizedOutput

MOST_LAYOUTS = 8192
TINY = 4 << 10  # bytes of results, which a kernel writes to pinned memory sooner than a copy would start
MOST_READ = 1 << 18  # bytes, for `read_at_mark`
_ROOM_FOR_OTHERS = 32 << 20  # bytes
_FastPath = TypeVar("_FastPath")


class Lane:
    """Runs one call at a time.

    Its methods expect the device's context to be current, except those that only wait, query or launch.
    """

    def __init__(self, loaded: LoadedEngine, streams: list[int]) -> None:
        """Takes one of `streams` for its own."""
        self.loaded, self.device = loaded, loaded.device
        self.last: int | None = None  # the stream of its last work, if that may still run; only ever compared
        self.thread = 0  # that took it from the pool last
        self.graphs: dict[Key, Graph] = {}
        self.fast_paths: dict[object, Any] = {}  # by their class
        self.is_exposed = False
        self.is_promised = False  # reserved for a batch of `map`
        self.parking: list[bool] = []  # has an entry while `map` is not touching it. Whoever takes that owns the lane
        self._has_one_context = not loaded.signature.shares_profiles
        self._policy = Policy()
        self._workspace, self._staging = Memory(self.device), Memory(self.device)
        self._pinned = Memory(self.device, pinned=True)
        self._pinned_bytes: Array | None = None
        self._unsized: dict[str, UnsizedOutput] = {}
        self._context: Context | None = None
        self._ran_unsized: Layout | None = None
        self._capture_streams: list[int] = []
        cuda = driver.library()
        self._launch, self._record, self._copy = cuda.cuGraphLaunch, cuda.cuEventRecord, cuda.cuMemcpyDtoDAsync_v2
        self._launch_with_gil, self._query = cuda.cuGraphLaunchWithGil, cuda.cuStreamQueryWithGil
        self.stream = self._event = self._mark = self._side_stream = 0
        with self.device, driver.beside_capture():
            self._workspace.reserve(loaded.workspace_size)
            self._event, self._mark = driver.create_event(), driver.create_event()
            self.stream = streams.pop() if streams else driver.create_stream()

    def fast_path(self, kind: Callable[[Lane], _FastPath]) -> _FastPath:
        return self.fast_paths.get(kind) or self.fast_paths.setdefault(kind, kind(weakref.proxy(self)))

    def begin(self, stream: int) -> None:
        if self.last is not None and (stream != self.last or stream == driver.PER_THREAD_STREAM):
            driver.call("cuStreamWaitEvent", stream, self._event, 0)

    def end(self, stream: int) -> None:
        code = self._record(self._event, stream)
        self.last = stream
        if code:
            raise driver.failure("running the engine", code)

    def is_finished(self) -> bool:
        with self.device, driver.beside_capture():
            return self.last is None or driver.has_happened(self._event)

    def has_idle_stream(self) -> bool:
        """Whether its own stream is idle, which is quicker to ask. An error counts, as the next wait reports it."""
        return self._query(self.stream) != driver.NOT_READY

    def settle(self) -> None:
        """Waits on the host for the lane's last work."""
        if self.last is not None:
            driver.call("cuEventSynchronize", self._event)
            self.last = None

    def mark(self, stream: int) -> None:
        """Records an event on a stream, for `read_at_mark`."""
        driver.call("cuEventRecord", self._mark, stream)

    def read_at_mark(self, spans: Sequence[tuple[int, int]]) -> Array:
        """Reads device memory, by addresses and sizes, without waiting for what was queued after the mark."""
        if self._pinned_bytes is None:
            self._pinned.reserve(MOST_READ)
            self._side_stream, self._pinned_bytes = driver.create_stream(), as_bytes(self._pinned)
        side, length = self._side_stream, 0
        driver.call("cuStreamWaitEvent", side, self._mark, 0)
        for address, size in spans:
            driver.copy(self._pinned.address + length, address, size, side)
            length += size
        self.mark(side)
        driver.call("cuEventSynchronize", self._mark)
        return self._pinned_bytes[:length]

    def launch(self, graph: Graph, stream: int, keep_gil: bool = False) -> None:
        graph.used = True
        if (self._launch_with_gil if keep_gil else self._launch)(graph.handle, stream):
            with self.device:  # some drivers want the stream's context to be current
                driver.call("cuGraphLaunch", graph.handle, stream)

    def layout(self, shapes: Sequence[Shape], values: dict[str, Shape] | None = None) -> Layout:
        """Checks the shapes, or raises `InputError`. Not between `begin` and `end`."""
        loaded, key = self.loaded, (*shapes, *(values or {}).values())
        layout = loaded.layouts.get(key)
        if layout is None:
            call, data_dependent = InputShapes(loaded.signature, shapes, values or {}), self._find_data_dependent()
            layout = Layout(call, self._context_for(call).output_shapes(call, data_dependent), loaded.aliases)
            if len(loaded.layouts) >= MOST_LAYOUTS:
                loaded.layouts = {known: kept for known, kept in list(loaded.layouts.items()) if kept.seconds}
            layout = loaded.layouts.setdefault(key, layout)
        return layout

    def _find_data_dependent(self) -> set[str]:
        """Names the outputs whose shape depends on the data. After a run, TensorRT 8 would give the last shape."""
        signature = self.loaded.signature
        if self.loaded.data_dependent is None:
            found = {spec.name for spec in signature.outputs if -1 in spec.shape}
            given = {name: bounds[1] for name, bounds in signature.profiles[0].items()}
            shapes = [spec.shape if spec.on_host else given.get(spec.name, spec.shape) for spec in signature.inputs]
            values = {spec.name: _filled(given[spec.name], spec.shape) for spec in signature.inputs if spec.on_host}
            with suppress(InputError):  # then all count as data-dependent, which is only slower
                call = InputShapes(signature, shapes, values)
                results = zip(signature.outputs, self._context_for(call).output_shapes(call) if found else ())
                found = {spec.name for spec, shape in results if -1 in shape}
            self.loaded.data_dependent = found
        return self.loaded.data_dependent

    def staging(self, layout: Layout) -> tuple[int, ...]:
        """Returns the addresses of the lane's own memory for a call. Not between `begin` and `end`."""
        if layout.total > self._staging.size:
            self.drop_graphs()
            # Growing costs all graphs, so it makes room for the other shapes so far too.
            others = (known.total for known in list(self.loaded.layouts.values()) if known.total <= _ROOM_FOR_OTHERS)
            self._staging.reserve(max(layout.total, *others, 0))
        return layout.addresses_at(self._staging.address)

    def run(self, layout: Layout, stream: int, pinned: int = 0) -> None:
        """Runs on the staging memory.

        Given a `pinned` host buffer with the same layout, it copies in before and out after.
        """
        key = (layout, pinned, ())
        if key in self.graphs:
            return self.launch(self.graphs[key], stream)
        self._run_without_graph(key, stream)
        if self._wants_graph(key):
            self._capture(key, stream)

    def _run_without_graph(self, key: Key, stream: int) -> None:
        start = cuda_graphs.now()
        self._enqueue(self._context_for(key[0].call, stream), key, stream)
        self._policy.spent((key[0], key[1], ()), cuda_graphs.now() - start)

    def run_in_place(self, layout: Layout, addresses: tuple[int, ...], stream: int) -> None:
        """Runs on the caller's device memory, from `begin` to `end`. `Key` tells what a negative address means."""
        key = (layout, 0, addresses)
        graph = self.graphs.get(key)
        has_graph = graph or (layout, 0, ()) in self.graphs
        runs_in_place = not has_graph and self._prepare_without_graph(key)
        self.begin(stream)
        try:
            if graph:
                self.launch(graph, stream)
            elif has_graph:
                self._run_through_staging(layout, addresses, stream)
            elif runs_in_place:
                self._run_without_graph(key, stream)
            else:
                self.copy_in(layout, addresses, stream)
                self._run_without_graph((layout, 0, ()), stream)
                self.copy_out(layout, addresses[layout.input_count :], stream)
        finally:
            self.end(stream)
        if not has_graph and self._wants_graph((layout, 0, ())):  # only now, while the GPU works, is there time
            self._capture_staged(layout, addresses, stream)

    def _prepare_without_graph(self, key: Key) -> bool:
        """Reserves the staging memory if the call needs any. Returns whether it can do without copies."""
        layout, _, addresses = key
        if layout.usable_in_place(addresses):
            return True
        self.staging(layout)
        return layout.usable_in_place(self._addresses(key))  # once its int64 inputs are narrowed

    def _capture_staged(self, layout: Layout, addresses: tuple[int, ...], stream: int) -> None:
        """Gives a shape its first graph, with the inputs of the call that the lane has just queued on `stream`."""
        self.staging(layout)
        try:
            self.copy_in(layout, addresses, stream)
            self._capture((layout, 0, ()), stream)
        finally:
            self.end(stream)

    def _run_through_staging(self, layout: Layout, addresses: tuple[int, ...], stream: int) -> None:
        """Runs a CUDA graph on the staging memory. The copies cost less than launching kernel by kernel.

        Inputs are often new each time, while torch hands out the same few addresses for results.
        """
        self.copy_in(layout, addresses, stream)
        outputs = addresses[layout.input_count :]
        graph = self.graphs.get((layout, 0, outputs))
        self.launch(graph or self.graphs[layout, 0, ()], stream)
        if not graph:
            self.copy_out(layout, outputs, stream)
        for theirs in (addresses,) if graph else (addresses, outputs):
            key = (layout, 0, theirs)
            if self._wants_graph(key) and layout.usable_in_place(self._addresses(key)):
                return self._capture(key, stream)

    def _addresses(self, key: Key) -> tuple[int, ...]:
        layout, _, theirs = key
        if len(theirs) == len(layout.specs) and min(theirs) > 0:
            return theirs
        own, count = layout.addresses_at(self._staging.address), len(layout.specs) - len(theirs)
        return own[:count] + tuple(ours if given < 0 else given for ours, given in zip(own[count:], theirs))

    def copy_in(self, layout: Layout, addresses: Sequence[int], stream: int) -> None:
        if min(addresses, default=0) < 0:
            self._narrow(layout, addresses, stream)
        for position, offset, size in layout.input_spans:
            source = addresses[position]
            if source >= 0 and (code := self._copy(self._staging.address + offset, source, size, stream)):
                raise driver.failure("copying on the GPU", code)

    def _narrow(self, layout: Layout, addresses: Sequence[int], stream: int) -> None:
        """Narrows the int64 inputs, whose addresses are negative, into the staging memory."""
        staging = self._staging.address
        copies = [
            (staging + offset, -addresses[position], size)
            for position, offset, size in layout.input_spans
            if addresses[position] < 0
        ]
        narrow(self.device, copies, stream)

    def copy_out(self, layout: Layout, addresses: Sequence[int], stream: int) -> None:
        for position, offset, size in layout.output_spans:
            code = self._copy(addresses[position], self._staging.address + offset, size, stream)
            if code:
                raise driver.failure("copying on the GPU", code)

    def _enqueue(self, context: Context, key: Key, stream: int) -> None:
        """Queues a call kernel by kernel, with its copies."""
        if stream <= driver.PER_THREAD_STREAM:  # on a default stream, TensorRT waits for the GPU
            self._hand_over(stream, self.stream)
            try:
                return self._enqueue(context, key, self.stream)
            finally:
                self._hand_over(self.stream, stream)
        (layout, pinned, theirs), addresses = key, self._addresses(key)
        if min(theirs, default=0) < 0:
            self._narrow(layout, theirs, stream)
        if pinned:
            driver.copy(addresses[0], pinned, layout.split, stream)
        writes_to_host = pinned and layout.total - layout.split <= TINY
        if writes_to_host:
            addresses = (*addresses[: layout.input_count], *layout.addresses_at(pinned)[layout.input_count :])
        context.enqueue(layout, addresses, stream)
        if pinned and not writes_to_host:
            driver.copy(pinned + layout.split, addresses[0] + layout.split, layout.total - layout.split, stream)

    def _hand_over(self, earlier: int, later: int) -> None:
        self.end(earlier)
        self.begin(later)

    def _wait(self, stream: int | None) -> None:
        """Waits for all of the lane's work, with what it has just queued on `stream`."""
        if stream is not None:
            self.end(stream)
        self.settle()

    def _wants_graph(self, key: Key) -> bool:
        """Whether to capture this call now. It also drops the graphs that have been idle."""
        layout, _, theirs = key
        if not (self.loaded.use_graphs and layout.plain) or (self._has_one_context and (theirs or self.is_exposed)):
            return False
        idle = self._policy.idle(self.graphs.values())
        if idle:
            self.drop_graphs(idle)
        return self._policy.wants(key, self.graphs.values(), len(self.loaded.layouts))

    def _capture(self, key: Key, stream: int) -> None:
        """Captures a call's graph.

        A new context finishes its lazy set-up on the inputs that the staging memory holds.
        """
        layout, _, theirs = key
        self._wait(stream)
        handle = None
        with driver.beside_capture(), suppress(TrtsafeError):  # as for want of memory: calls work without
            if not self._can_capture():
                return self._policy.postpone()
            context, start = self._context, cuda_graphs.now()
            if not (self._has_one_context and context):
                context = self._new_context(layout.call)
                context.enqueue(layout, layout.addresses_at(self._staging.address), self.stream)
                self._wait(self.stream)
            main, *others = self._capture_streams
            if not tensorrt.is_capturable(context.trt, main):
                return self._policy.failed()
            tensorrt.set_aux_streams(context.trt, others)
            driver.begin_capture(main)
            try:
                self._enqueue(context, key, main)
                memsets = memset_nodes.capture_as_kernels(self.device, main)
            except BaseException:
                driver.library().cuGraphExecDestroy(driver.end_capture(main))
                raise
            handle = driver.end_capture(main, memsets)
        if not handle:
            return self._policy.failed()
        self.graphs[key] = Graph(handle, context, key)
        self._policy.captured(key, cuda_graphs.now() - start)
        if not layout.seconds and not theirs:
            layout.seconds = min(self._time(self.graphs[key]) for _ in range(3))

    def _time(self, graph: Graph) -> float:
        start = time.perf_counter()
        self.launch(graph, self.stream)
        self._wait(self.stream)
        return time.perf_counter() - start

    def _can_capture(self) -> bool:
        """Whether a capture is safe.

        Without green contexts, no other thread may exist, as its wait could spoil it.
        """
        while len(self._capture_streams) <= tensorrt.aux_stream_count(self.loaded.engine):
            self._capture_streams.append(self.device.create_capture_stream())
        # Neither our helpers nor the monitor that any tqdm bar leaves running ever touch the GPU.
        threads = (thread for thread in threading.enumerate() if not thread.name.startswith(HELPER_THREADS))
        return self.device.has_green_contexts() or sum(type(thread).__name__ != "TMonitor" for thread in threads) == 1

    def drop_graphs(self, graphs: Sequence[Graph] | None = None) -> None:
        """Destroys these graphs, or all. Not between `begin` and `end`."""
        self.settle()
        for graph in list(self.graphs.values()) if graphs is None else graphs:
            del self.graphs[graph.key]
            driver.library().cuGraphExecDestroy(graph.handle)

    def _new_context(self, call: InputShapes, for_a_graph: bool = False) -> Context:
        engine = self.loaded.deserialize() if self._has_one_context else None  # whose one context may be taken
        context = Context(self.loaded, self._workspace.address, engine, for_a_graph)
        context.set_to(call, self.stream)
        return context

    def _context_for(self, call: InputShapes | None, stream: int | None = None) -> Context:
        """Returns the context for calls without a graph. `stream` has work of this call's already."""
        if self._context is None:
            start = cuda_graphs.now()
            self._context = Context(self.loaded, self._workspace.address)
            self._policy.capture_seconds = max(self._policy.capture_seconds, cuda_graphs.now() - start)
        if self.graphs and self._has_one_context:  # the only context was lent to a graph
            self._wait(stream)
            self.drop_graphs()
            self._policy.postpone()
        if call and (self._context.call is not call or self.is_exposed):
            if self._ran_unsized and call is not self._ran_unsized.call:
                self._ran_unsized = None
            if not self._context.has_profile(call):
                self._wait(stream)
            self._context.set_to(call, self.stream)
        return self._context

    def expose_context(self) -> IExecutionContext:
        """Hands out TensorRT's own context, whose state is therefore set anew for every call."""
        self._find_data_dependent()
        self.is_exposed = True
        return self._context_for(None).trt

    def run_and_wait(self, layout: Layout) -> dict[int, tuple[Shape, int]]:
        """Runs a layout that needs a sync.

        Returns, by index, the shape and address of outputs outside the staging memory.
        """
        # A TensorRT 8 plan crashes on calling the allocator of a later runtime. And it sizes its results by what its
        # context ran before, and then writes past the end, so other shapes need a new context.
        with_allocator = not self.loaded.old_plan or tensorrt.is_before(10)
        if layout.data_dependent and self.loaded.old_plan and layout is not self._ran_unsized:
            if self.is_exposed:
                raise EngineError("This TensorRT 8 plan needs a new context for each shape, and its context is in use.")
            self._context, self._ran_unsized = None, layout
        context = self._context_for(layout.call, self.stream)
        names = {index: layout.specs[index].name for index in layout.data_dependent}
        for name in names.values():
            if name not in self._unsized:
                self._unsized[name] = UnsizedOutput(name, Memory(self.device), with_allocator)
            self._unsized[name].prepare(context)
        try:
            context.enqueue(layout, layout.addresses_at(self._staging.address), self.stream)
        finally:
            self._wait(self.stream)
            for output in self._unsized.values():
                if output.error:
                    raise output.error
        on_host = {index: spec.name for index, spec in enumerate(layout.specs) if spec.on_host}
        found = {index: (layout.shapes[index], context.host[name].ctypes.data) for index, name in on_host.items()}
        return {**found, **{index: self._unsized[name].result(context.trt) for index, name in names.items()}}

    def record(self, layout: Layout, addresses: tuple[int, ...], workspace: int, stream: int) -> None:
        """Adds the engine to a graph that the caller is capturing. Its context then stays as it is until `close`."""
        loaded, key = self.loaded, (layout, addresses, workspace)
        if key not in loaded.recorded:
            context = self._new_context(layout.call, for_a_graph=True)
            # TensorRT needs one real run first, and the caller's inputs do not exist yet.
            staging = self.staging(layout)
            self.begin(self.stream)
            driver.call("cuMemsetD8Async", staging[0], 0, layout.total, self.stream)
            context.enqueue(layout, staging, self.stream)
            self._wait(self.stream)
            if not tensorrt.is_capturable(context.trt, stream):
                raise EngineError("TensorRT-RTX cannot run this engine within a CUDA graph. Call it outside the graph.")
            tensorrt.set_workspace(context.trt, workspace, loaded.workspace_size, loaded.old_plan)
            loaded.recorded[key] = context
        loaded.recorded[key].enqueue(layout, addresses, stream)

    def layer_times(self, layout: Layout, runs: int) -> dict[str, list[float]]:
        """Measures each layer's milliseconds, run by run, on what the staging memory holds."""
        context = self._new_context(layout.call)
        times = tensorrt.attach_profiler(context.trt)
        self.settle()
        for _ in range(runs):
            context.enqueue(layout, layout.addresses_at(self._staging.address), self.stream)
            self._wait(self.stream)
        return times

    def close(self, interrupted: bool = False) -> None:
        """Frees everything. An interrupted lane cannot tell what it has queued, so it synchronizes the whole device."""
        stream, self.stream = self.stream, 0
        if not stream or driver.forked():
            return
        # After a fault on the GPU every call fails, and there is nothing left to free.
        with suppress(EngineError), self.device, driver.beside_capture():
            if interrupted:
                driver.call("cuCtxSynchronize")
            self.drop_graphs()
            self.fast_paths.clear()
            self._context = None
            if self.is_exposed and interrupted:  # the caller still has the context that works in it
                tensorrt.keep_forever(self._workspace)
                self._workspace = Memory(self.device)
            unsized = (output.memory for output in self._unsized.values())
            for memory in (self._workspace, self._staging, self._pinned, *unsized):
                memory.free()
            for event in (self._event, self._mark):
                driver.call("cuEventDestroy_v2", event)
            for own_stream in filter(None, (stream, self._side_stream, *self._capture_streams)):
                driver.call("cuStreamDestroy_v2", own_stream)
        del self.loaded

    def __del__(self) -> None:
        """Closes a lane that a KeyboardInterrupt has left with neither the pool nor an owner."""
        with suppress(Exception):
            self.close(interrupted=True)


def _filled(values: Shape, shape: Shape) -> Shape:
    """Repeats a shape tensor's first value, which is all that TensorRT 8 tells."""
    return values if len(values) == math.prod(shape) else values[:1] * math.prod(shape)
