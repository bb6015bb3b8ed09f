"""An engine on its GPU: runs it on given addresses, through a graph where it has one.

Every method but `close` expects the caller to hold `lock`, with the device's context current.
"""

from __future__ import annotations

import math
import threading
from contextlib import suppress
from ctypes import c_size_t, c_void_p
from typing import Any, Callable, Sequence

from ..errors import EngineError, InputError
from . import api, driver, plans, signature
from .contexts import Context, Layout
from .graphs import Graph, GraphCache
from .signature import Shape
from .unsized import UnsizedOutput

MOST_LAYOUTS = 8192
CLOSED = "This engine is closed."


class Executor:
    def __init__(self, plan: bytes, label: str, device: driver.Device, allow_host_code: bool, graphs: bool) -> None:
        self.device = device
        self.lock = threading.RLock()
        self.use_graphs = graphs
        self.closed = False
        self.cache = GraphCache(self.wait)
        self.workspace, self.staging = driver.Memory(), driver.Memory()
        self.on_close: list[Callable[[], None]] = []
        self.unsized: dict[str, UnsizedOutput] = {}
        self._plan, self._label = plan, label
        self._copy = driver.bind("cuMemcpyDtoDAsync_v2", c_void_p, c_void_p, c_size_t, c_void_p)
        self._launch = driver.bind("cuGraphLaunch", c_void_p, c_void_p)
        self._old_plan = plans.is_old(plan)
        self._data_dependent: set[str] | None = None
        self._ran_unsized: Layout | None = None
        self._layouts: dict[object, Layout] = {}
        self._context: Context | None = None
        self._context_is_exposed = False
        self._recorded: dict[object, tuple[Context, Any]] = {}
        with device:
            self._runtime = api.create_runtime(allow_host_code)
            self.engine = plans.deserialize(self._runtime, plan, label, device)
            self.signature = signature.of_engine(self.engine, self._old_plan)
            self.stream = self.last_stream = driver.create_stream()
            self.event = driver.create_event()

    def layout(self, shapes: Sequence[Shape], values: dict[str, Shape] | None = None) -> Layout:
        """Checks the shapes, or raises `InputError`."""
        if self.closed:
            raise EngineError(CLOSED)
        key = (*shapes, *(values or {}).values())
        layout = self._layouts.get(key)
        if layout is None:
            layout = Layout(self.signature, shapes, values or {})
            data_dependent = self._find_data_dependent()
            layout.complete(self._shared_context(layout).output_shapes(layout, data_dependent))
            if len(self._layouts) >= MOST_LAYOUTS:
                self._layouts = {known: kept for known, kept in self._layouts.items() if kept.graphs}
            self._layouts[key] = layout
        return layout

    def _find_data_dependent(self) -> set[str]:
        """Asked before the first run. Afterwards TensorRT 8 gives the last result's shape, as if it were certain."""
        if self._data_dependent is None:
            found = {spec.name for spec in self.signature.outputs if -1 in spec.shape}
            if found:
                specs, usual = self.signature.inputs, self.signature.profiles[0]
                given = {name: bounds[1] for name, bounds in usual.items()}
                shapes = [spec.shape if spec.on_host else given.get(spec.name, spec.shape) for spec in specs]
                values = {spec.name: _filled(given[spec.name], spec.shape) for spec in specs if spec.on_host}
                layout = Layout(self.signature, shapes, values)
                with suppress(InputError):  # then all count as data-dependent, which is only slower
                    results = zip(self.signature.outputs, self._shared_context(layout).output_shapes(layout))
                    found = {spec.name for spec, shape in results if -1 in shape}
            self._data_dependent = found
        return self._data_dependent

    def follow(self, stream: int) -> None:
        """All calls share one workspace, so each waits for the one before, on whichever stream that ran."""
        if stream != self.last_stream:
            if not driver.is_capturing(self.last_stream):  # torch waits for the GPU before it captures
                driver.order(self.last_stream, stream, self.event)
            self.last_stream = stream

    def wait(self) -> None:
        self.follow(self.stream)
        driver.synchronize(self.stream)

    def staged_addresses(self, layout: Layout) -> tuple[int, ...]:
        if layout.total > self.staging.size:
            self.forget_graphs()
            self.staging.reserve(roomy(layout.total, self.staging.size))
        return layout.addresses_at(self.staging.address)

    def forget_graphs(self) -> None:
        """Before buffers that graphs point at are freed."""
        self.wait()
        self.cache.drop(self.cache.graphs)

    def stop_using_graphs(self) -> None:
        """Takes the lock and the context itself."""
        if self.use_graphs:
            with self.lock, self.device:
                self.use_graphs = False
                self.forget_graphs()

    def launch(self, graph: Graph, stream: int) -> None:
        graph.used = True
        driver.call("cuGraphLaunch", graph.handle, c_void_p(stream))

    def run(self, layout: Layout, addresses: tuple[int, ...], stream: int, mirror: int = 0) -> None:
        """Runs on buffers of ours. With `mirror`, a pinned twin of them, it copies in before and out after."""
        key = (*addresses, mirror)
        self.follow(stream)
        graph = layout.graphs.get(key)
        if graph:
            self.launch(graph, stream)
        elif not self._run_and_capture(layout, addresses, stream, key, mirror, in_place=False):
            _enqueue(self._shared_context(layout), layout, addresses, stream, mirror)

    def run_in_place(self, layout: Layout, addresses: tuple[int, ...], stream: int) -> None:
        """Runs on the caller's device memory, for which there is no graph yet."""
        self.follow(stream)
        if layout.staged and addresses not in layout.due:
            self._run_staged(layout, addresses, stream)
            # Only now, while the GPU works, is there time to count.
            if self._wants_graph(layout, addresses, in_place=True) and layout.usable_in_place(addresses):
                layout.due = (addresses, *layout.due[:7])
            return
        layout.due = tuple(key for key in layout.due if key != addresses)
        usable = layout.usable_in_place(addresses)
        if usable and self._run_and_capture(layout, addresses, stream, addresses):
            return
        key = (*self.staged_addresses(layout), 0) if self.use_graphs or not usable else ()
        if usable and key not in layout.graphs and not self._wants_graph(layout, key, in_place=False):
            context = self._shared_context(layout)
            self.follow(stream)
            context.enqueue(layout, addresses, stream)
            return
        self.follow(stream)
        self._run_staged(layout, addresses, stream, key[:-1])
        layout.staged = layout.graphs.get(key)

    def _run_staged(self, layout: Layout, addresses: tuple[int, ...], stream: int, staged: Sequence[int] = ()) -> None:
        """Two copies on the device cost less than launching kernel by kernel."""
        graph = None if staged else layout.staged
        ours, sizes, count, copy = graph.key if graph else staged, layout.sizes, layout.input_count, self._copy
        code = 0
        for index in range(count):
            code = code or (sizes[index] and copy(ours[index], addresses[index], sizes[index], stream))
        if graph:
            graph.used = True
            code = code or self._launch(graph.handle, stream)
        elif not code:
            self.run(layout, tuple(staged), stream)
        for index in range(count, len(addresses)):
            code = code or (sizes[index] and copy(addresses[index], ours[index], sizes[index], stream))
        if code:
            raise driver.failure("running the engine", code)

    def _wants_graph(self, layout: Layout, key: tuple[int, ...], in_place: bool) -> bool:
        if not (self.use_graphs and layout.plain) or (self._context_is_exposed and not self.signature.shares_profiles):
            return False
        if in_place and not self.signature.shares_profiles:
            return False
        return self.cache.worth_capturing(layout, key, in_place)

    def _run_and_capture(
        self,
        layout: Layout,
        addresses: tuple[int, ...],
        stream: int,
        key: tuple[int, ...],
        mirror: int = 0,
        in_place: bool = True,
    ) -> bool:
        """Returns whether it ran the call."""
        if not self._wants_graph(layout, key, in_place):
            return False
        if self.signature.shares_profiles:
            try:
                context = self._new_context(self.engine, layout)
            except EngineError:  # no memory for one more: the shared context can still run the call
                self.cache.postpone()
                return False
        else:  # the only context is lent to the graph, until another shape needs it
            context = self._shared_context(layout)
        self.follow(stream)
        _enqueue(context, layout, addresses, stream, mirror)
        self.cache.capture(context, layout, key, in_place, lambda on: _enqueue(context, layout, addresses, on, mirror))
        self.follow(stream)
        return True

    def _new_context(self, engine: Any, layout: Layout) -> Context:
        context = Context(engine, self.workspace, self._old_plan)
        if context.trt.active_optimization_profile != layout.profile:
            context.select_profile(layout.profile, self.stream)
        context.set_shapes(layout)
        return context

    def _own_context(self) -> Context:
        if self._context is None:
            self.workspace.reserve(api.workspace_size(self.engine, self._old_plan))
            self._context = Context(self.engine, self.workspace, self._old_plan)
        if self.cache.graphs and not self.signature.shares_profiles:
            stream = self.last_stream
            self.cache.drop(self.cache.graphs)
            self.cache.postpone()
            self.follow(stream)
        return self._context

    def _shared_context(self, layout: Layout) -> Context:
        """The context for calls without a graph, set to these shapes."""
        context = self._own_context()
        if context.layout is not layout or self._context_is_exposed:
            if layout is not self._ran_unsized:
                self._ran_unsized = None
            if context.trt.active_optimization_profile != layout.profile:
                stream = self.last_stream
                self.wait()
                context.select_profile(layout.profile, self.stream)
                self.follow(stream)
            context.set_shapes(layout)
        return context

    def expose_context(self) -> Any:
        """Hands out TensorRT's own context, whose state is therefore set anew for every call."""
        self._find_data_dependent()
        self._context_is_exposed = True
        return self._own_context().trt

    def run_data_dependent(
        self, layout: Layout, addresses: tuple[int, ...], stream: int
    ) -> dict[int, tuple[Shape, int]]:
        """Runs and waits. Returns the shape and address of each output of unknown size, by its place."""
        # A TensorRT 8 plan crashes on calling the allocator of a later runtime. Without an allocator it keeps the
        # input shapes of its context's first run, so other shapes need a new context.
        with_allocator = not self._old_plan or api.version() < (10,)
        if not with_allocator and layout is not self._ran_unsized:
            if self._context_is_exposed:
                raise EngineError("This TensorRT 8 plan needs a new context for each shape, and its context is in use.")
            self.wait()
            self._context, self._ran_unsized = None, layout
        context = self._shared_context(layout)
        names = {index: layout.specs[index].name for index in layout.data_dependent}
        for name in names.values():
            if name not in self.unsized:
                self.unsized[name] = UnsizedOutput(name, with_allocator)
            self.unsized[name].prepare(context.trt)
        self.follow(stream)
        try:
            context.enqueue(layout, addresses, stream)
        finally:
            for output in self.unsized.values():
                if output.error:
                    raise output.error
        driver.synchronize(stream)
        return {index: self.unsized[name].result(context.trt) for index, name in names.items()}

    def record(self, layout: Layout, addresses: tuple[int, ...], workspace: int, stream: int) -> None:
        """Adds the engine to a graph that the caller is capturing. Its context then stays as it is until `close`."""
        key = (layout, addresses, workspace)
        if key not in self._recorded:
            engine = self.engine
            if not self.signature.shares_profiles:
                engine = plans.deserialize(self._runtime, self._plan, self._label, self.device)
            context = self._new_context(engine, layout)
            # TensorRT needs one real run first, and the caller's inputs do not exist yet.
            scratch = driver.Memory()
            try:
                self.wait()
                driver.zero(scratch.reserve(layout.total), layout.total, self.stream)
                context.enqueue(layout, layout.addresses_at(scratch.address), self.stream)
                self.wait()
            finally:
                scratch.free()
            api.set_workspace(context.trt, workspace, self.workspace.size, self._old_plan)
            self._recorded[key] = (context, engine)
        self._recorded[key][0].enqueue(layout, addresses, stream)

    def close(self) -> None:
        if driver.forked():  # the parent's resources: touching them here would crash
            api.keep_forever(self)
            return
        with self.lock:
            if self.closed:
                return
            self.closed = True
            # After a fault on the GPU every call fails, and there is nothing left to free.
            with suppress(EngineError), self.device, driver.beside_capture():
                self.forget_graphs()
                while self.on_close:
                    self.on_close.pop()()
                for context, _ in self._recorded.values():
                    context.trt = None  # a context must go before its engine
                self._recorded.clear()
                self._layouts.clear()
                self._context = self.engine = self._runtime = None
                for memory in (self.workspace, self.staging, *(each.memory for each in self.unsized.values())):
                    memory.free()
                driver.destroy_event(self.event)
                driver.destroy_stream(self.stream)
            self._plan = b""


def _filled(values: Shape, shape: Shape) -> Shape:
    """TensorRT 8 tells only the first of a shape tensor's values."""
    return values if len(values) == math.prod(shape) else values[:1] * math.prod(shape)


def roomy(needed: int, held: int) -> int:
    """Exact at first, which suits a fixed shape; then with room, so that rising shapes rarely reallocate."""
    return max(needed, held + held // 2)


def _enqueue(context: Context, layout: Layout, addresses: tuple[int, ...], stream: int, mirror: int) -> None:
    if mirror:
        driver.copy(addresses[0], mirror, layout.split, stream)
    context.enqueue(layout, addresses, stream)
    if mirror:
        driver.copy(mirror + layout.split, addresses[0] + layout.split, layout.total - layout.split, stream)
