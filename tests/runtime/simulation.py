"""A simulated GPU, behind the three thin modules: the driver, TensorRT and torch's CUDA side.

Queued work is done as late as may be, in any order that streams and events allow. Its "device" memory is the host's.
"""

import collections
import ctypes
import gc
import itertools
import random
import struct
import sys
import threading
import weakref
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

from trtsafe.runtime import cuda_graphs, driver, inputs, memory, tensorrt, torch_gpu

import numpy as np
import torch

WIDTH = 64
# These only pass a wait on. A wait's place is the first line outside them.
_MESSENGERS = {"call", "synchronize", "begin", "settle", "_wait"}


def expected(x):
    return 2 * np.asarray(x) + 1


def floats(address, count, kind=ctypes.c_float):
    return np.ctypeslib.as_array((kind * count).from_address(address))


def plan(old=False):
    return struct.pack("<4s12xQ4B", b"ftrt", 32, *((8, 6, 0, 0) if old else (10, 16, 0, 0))) + bytes(4)


class Gpu:
    def __init__(self, seed, without_wait=None, has_green_contexts=True):
        self.rng, self.lock, self.handles = random.Random(seed), threading.RLock(), itertools.count(100)
        self.eagerness = self.rng.choice([0, 0, 0.3])
        self.streams, self.events, self.graphs, self.captures = {0: collections.deque()}, {}, {}, {}
        self.green, self.destroyed, self.blocks, self.freed, self.spare = (
            set(),
            set(),
            {},
            [],
            collections.defaultdict(list),
        )
        self.tensors, self.count = [], 1
        self.seconds = self.context_seconds = self.launch_seconds = 0.0  # its clock, and what advances that
        self.faults, self.without_wait = [], without_wait
        self.free_memory, self.interrupt_in, self.launches, self.local = 1 << 40, None, 0, threading.local()
        names = [name for name in dir(self) if name.startswith("cu") and name[2].isupper()]
        self.library = SimpleNamespace(
            **{name: self._entry(name) for name in names if has_green_contexts or "Green" not in name}
        )

    @contextmanager
    def _in_one_piece(self):
        """No collection starts within a real driver's call. Here a finalizer's wait would overtake the step at hand."""
        with self.lock:
            collects = gc.isenabled()
            gc.disable()
            try:
                yield
            finally:
                if collects:
                    gc.enable()

    def _entry(self, name):
        def function(*arguments):
            with self._in_one_piece():
                if self.interrupt_in is not None and name.startswith(
                    ("cuMemcpy", "cuGraphLaunch", "cuEventRecord", "cuMemFree")
                ):
                    self.interrupt_in -= 1
                    if self.interrupt_in < 0 and "__del__" not in _callers():
                        self.interrupt_in = None
                        getattr(self, name)(*arguments)
                        raise KeyboardInterrupt
                if name.endswith(("Synchronize", "WaitEvent")) and self._is_left_out():
                    return 0
                result = getattr(self, name)(*(getattr(it, "_obj", it) for it in arguments))
                while self.rng.random() < self.eagerness and self._step():
                    pass
                return result or 0

        return function

    def _is_left_out(self):
        frame = sys._getframe(2)
        while frame.f_code.co_name in _MESSENGERS and frame.f_globals["__name__"].endswith((".driver", ".lane")):
            frame = frame.f_back
        return (frame.f_globals["__name__"], frame.f_lineno) == self.without_wait

    def _step(self):
        ready = [queue for queue in self.streams.values() if queue and queue[0][0]()]
        if ready:
            self.rng.choice(ready).popleft()[1]()
        return bool(ready)

    def run_until(self, done):
        with self._in_one_piece():
            while not done():
                assert self._step(), "the streams wait for each other"

    def drain(self):
        self.run_until(lambda: not any(self.streams.values()))

    def queue(self, stream, work, ready=lambda: True):
        with self.lock:
            if stream in self.destroyed:
                self.faults.append("a destroyed stream was used")
            (self.captures[stream] if stream in self.captures else self.streams[stream or 0]).append((ready, work))

    def usable(self, *addresses):
        if any(start <= address < start + len(block) for start, block in self.freed for address in addresses):
            self.faults.append("freed memory was used")
        return True

    def _new(self, result, table=None, value=None):
        result.value = next(self.handles)
        if table is not None:
            table[result.value] = value

    def cuInit(self, *_):
        pass

    cuDeviceGet = cuDeviceGetName = cuDeviceGetAttribute = cuInit
    cuThreadExchangeStreamCaptureModeWithGil = cuGetErrorString = cuGraphDestroy = cuDeviceGetDevResource = cuInit
    cuDevResourceGenerateDesc = cuPointerGetAttribute = cuStreamGetCaptureInfo_v2 = cuInit

    def cuCtxGetDevice(self, result):
        result.value = self._is_stray()

    def cuDeviceGetCount(self, result):
        result.value = self.count

    def cuDevicePrimaryCtxRetain(self, result, *_):
        result.value = 1

    cuGreenCtxCreate = cuDevicePrimaryCtxRetain

    def cuCtxSetCurrent(self, _):
        self.local.stray_at = None

    def _is_stray(self):
        return getattr(self.local, "stray_at", None) == getattr(self.local, "depth", 0)

    def cuCtxPushCurrent_v2(self, _):
        self.local.depth = getattr(self.local, "depth", 0) + 1

    def cuCtxPopCurrent_v2(self, _):
        if self._is_stray():
            self.local.stray_at = None
        self.local.depth -= 1

    def _rival_stream(self):
        """The one stream of a second context, if that is current."""
        return None if getattr(self.local, "depth", 0) else getattr(self.local, "rival", None)

    def cuCtxGetCurrent(self, result):
        result.value = 2 if self._rival_stream() else 3 if self._is_stray() else 1

    cuCtxGetCurrentWithGil = cuCtxGetCurrent

    def cuCtxSynchronize(self):
        if self._rival_stream():
            return self.cuStreamSynchronize(self._rival_stream())
        if set(self.captures) - self.green:
            self.faults.append("a device-wide wait met a capture")
        rival = getattr(self.local, "rival", None)
        self.run_until(lambda: not any(queue for stream, queue in self.streams.items() if stream != rival))

    def cuMemGetInfo_v2(self, free, total):
        free.value, total.value = self.free_memory, 1 << 40

    def cuMemAlloc_v2(self, result, size):
        if size > self.free_memory:
            return 2
        block = np.full(size + 256, 0xFF, np.uint8)
        result.value = -(-block.ctypes.data // 256) * 256
        self.blocks[result.value] = block

    def cuMemFree_v2(self, address):
        block = self.blocks.pop(address)
        self.freed.append((block.ctypes.data, block))

    cuMemAllocHost_v2, cuMemFreeHost = cuMemAlloc_v2, cuMemFree_v2

    def cuMemcpyDtoDAsync_v2(self, target, source, size, stream):
        self.queue(stream, lambda: self.usable(target, source) and ctypes.memmove(target, source, size))

    def cuMemcpyAsync(self, target, source, size, stream):
        """Pageable memory is read at once."""
        ours = [*((block.ctypes.data, block) for block in self.blocks.values()), *self.freed, *self.tensors]
        if any(start <= source < start + len(block) for start, block in ours):
            return self.cuMemcpyDtoDAsync_v2(target, source, size, stream)
        data = ctypes.string_at(source, size)
        self.queue(stream, lambda: self.usable(target) and ctypes.memmove(target, data, size))

    cuModuleLoadData = cuModuleGetFunction = cuDevicePrimaryCtxRetain

    def cuLaunchKernel(self, _, blocks, *others):
        """Runs the kernel that narrows int64, for the one input that its engines have."""
        threads, stream, parameters = others[2], *others[-3:-1]
        target, source, size = floats(ctypes.cast(parameters, ctypes.POINTER(ctypes.c_void_p))[0], 3, ctypes.c_uint64)
        narrow, wide = (
            floats(int(address), min(int(size) // 4, blocks * threads), kind)
            for address, kind in ((target, ctypes.c_int32), (source, ctypes.c_int64))
        )
        self.queue(stream, lambda: self.usable(target, source) and np.copyto(narrow, wide, "unsafe"))

    def cuMemsetD8Async(self, address, value, size, stream):
        self.queue(stream, lambda: self.usable(address) and ctypes.memset(address, value, size))

    def cuStreamCreate(self, result, *_):
        self._new(result, self.streams, collections.deque())

    def cuGreenCtxStreamCreate(self, result, *_):
        self.cuStreamCreate(result)
        self.green.add(result.value)

    def cuStreamDestroy_v2(self, stream):
        self.destroyed.add(stream)

    def cuStreamSynchronize(self, stream):
        self.run_until(lambda: not self.streams[stream or 0])

    def cuStreamQueryWithGil(self, stream):
        return 600 if self.streams[stream] else 0

    def cuStreamIsCapturing(self, stream, result):
        result.value = stream in self.captures

    def cuEventCreate(self, result, _):
        self._new(result, self.events, [True])

    def cuEventDestroy_v2(self, event):
        del self.events[event]

    def cuEventRecord(self, event, stream):
        if self._is_stray():
            self.faults.append("another GPU's context was current")
        reached = self.events[event] = []
        self.queue(stream, lambda: reached.append(True))

    def cuStreamWaitEvent(self, stream, event, _):
        self.queue(stream, int, self.events[event].__len__)

    def cuEventQuery(self, event):
        return 0 if self.events[event] else 600

    def cuEventSynchronize(self, event):
        self.run_until(self.events[event].__len__)

    def cuEventElapsedTime(self, result, *_):
        result.value = 0.1

    def cuStreamBeginCapture_v2(self, stream, _):
        self.captures[stream] = []

    def cuStreamEndCapture(self, stream, result):
        self._new(result, self.graphs, self.captures.pop(stream))

    def cuGraphInstantiateWithFlags(self, result, graph, _):
        result.value = graph

    def cuGraphExecDestroy(self, graph):
        self.graphs.pop(graph, None)

    def cuGraphLaunch(self, graph, stream):
        self.launches += 1
        for ready, work in self.graphs[graph]:
            self.queue(stream, work, ready)

    cuGraphLaunchWithGil = cuGraphLaunch

    # torch's side.

    def new_stream(self):
        with self.lock:
            return driver.create_stream()

    def current_stream(self, _=0):
        return getattr(self.local, "stream", 0)

    def empty(self, shape, dtype=torch.float32, device=None):
        """As with torch's allocator, a dead tensor's memory goes at once to the next on its stream."""
        if self.count > 1:  # torch's current GPU is the other one
            self.local.stray_at = getattr(self.local, "depth", 0)
        size = int(np.prod(shape)) * torch.empty(0, dtype=dtype).element_size()
        with self.lock:
            spare = self.spare[self.current_stream(), size]
            if not spare:
                spare.append(np.full(size + 512, 0xFF, np.uint8))
                self.tensors.append((spare[0].ctypes.data, spare[0]))
            block = spare.pop()
        start = -block.ctypes.data % 256
        view = block[start : start + size]
        weakref.finalize(view, spare.append, block)
        return torch.from_numpy(view).view(dtype).view(shape)

    def write(self, tensor, values):
        address, values = tensor.data_ptr(), np.array(values, np.float32)
        self.queue(self.current_stream(), lambda: np.copyto(floats(address, values.size), values.ravel()))
        return tensor

    def expect(self, tensor, values):
        """When its stream gets there."""
        address, values = tensor.data_ptr(), np.array(values, np.float32).ravel()
        self.queue(self.current_stream(), lambda: self.compare(floats(address, values.size), values))

    def compare(self, got, values):
        if not np.array_equal(got, values):
            self.faults.append("a result is wrong")


def _callers():
    frame, names = sys._getframe(1), []
    while frame:
        names.append(frame.f_code.co_name)
        frame = frame.f_back
    return names


class Context:
    """Computes 2x + 1 by way of its workspace, in two steps between which anything may happen."""

    def __init__(self, engine):
        self.engine, self.gpu, self.active_optimization_profile = engine, engine.gpu, 0
        self.rows, self.addresses, self.workspace, self.allocators = None, {}, 0, {}
        self.state, self.profiler = SimpleNamespace(version=0, alive=True, switching=False), None
        self.gpu.seconds += engine.gpu.context_seconds
        engine.contexts.add(self)
        if not engine.shares and len(engine.contexts) > 1:
            self.gpu.faults.append("a second context on one profile")

    def __del__(self):
        self.state.alive = False

    def set_device_memory(self, address, size):
        self.workspace = address

    def set_optimization_profile_async(self, profile, stream):
        self.active_optimization_profile, self.rows = profile, None
        self.state.profile, self.state.switching = object(), True
        self.gpu.queue(stream, lambda state=self.state: setattr(state, "switching", False))

    def set_input_shape(self, name, shape):
        self.state.version += self.rows != shape[0]
        self.rows = shape[0]
        return True

    def get_tensor_shape(self, name):
        return (-1 if self.engine.unsized else self.rows, WIDTH)

    def set_tensor_address(self, name, address):
        self.addresses[name] = address
        return address % 256 == 0

    def get_max_output_size(self, name):
        return self.rows * WIDTH * 4

    def set_output_allocator(self, name, allocator):
        self.allocators[name] = allocator
        return True

    def execute_async_v3(self, stream):
        gpu, state, count, workspace = self.gpu, self.state, self.rows * WIDTH, self.workspace
        if self.engine.failing or (stream in gpu.captures and self.engine.has_loop):
            return False
        gpu.seconds += gpu.launch_seconds
        if stream == 0:
            gpu.faults.append("TensorRT was given the default stream")
        for name, allocator in self.allocators.items():
            self.addresses[name] = allocator.reallocate_output(name, 0, count * 4, 256)
            gpu.queue(stream, partial(allocator.notify_shape, name, (self.rows, WIDTH)))
        x, y = self.addresses["x"], self.addresses["y"]
        if self.engine.aliased and x != y:
            gpu.faults.append("an aliased output lies apart from its input")
        version, profile, in_graph = state.version, getattr(state, "profile", None), stream in gpu.captures

        def step(target, source, scale, shift, kind=ctypes.c_float):
            if (
                not state.alive
                or state.switching
                or profile is not getattr(state, "profile", None)
                or (in_graph and version != state.version)
            ):
                gpu.faults.append("a context was changed or destroyed under its work")
            if gpu.usable(target, source):
                floats(target, count)[:] = floats(source, count, kind) * scale + shift

        gpu.queue(stream, partial(step, workspace, x, 2, 0, ctypes.c_int32 if self.engine.tokens else ctypes.c_float))
        gpu.queue(stream, lambda: step(y, workspace, 1, 1))
        if self.profiler:
            for name, ms in (("double", 0.1), ("add", 0.3)):
                self.profiler.report_layer_time(name, ms)
        return True


class Engine:
    name, num_io_tensors, num_optimization_profiles = "", 2, 2
    device_memory_size_v2 = 64 * WIDTH * 4

    def __init__(self, gpu, shares, unsized=False, aliased=False, has_loop=False, tokens=False):
        self.gpu, self.shares, self.unsized, self.aliased, self.has_loop = gpu, shares, unsized, aliased, has_loop
        self.contexts, self.failing, self.tokens = weakref.WeakSet(), False, tokens

    def get_tensor_name(self, index):
        return "xy"[index]

    def get_tensor_shape(self, name):
        return (-1, WIDTH)

    def get_tensor_format_desc(self, *_):
        return "Row major linear FP32"

    def get_tensor_dtype(self, name):
        return SimpleNamespace(name="INT32" if self.tokens and name == "x" else "FLOAT")

    def get_tensor_location(self, name):
        return "device"

    def get_tensor_mode(self, name):
        return name

    def get_aliased_input_tensor(self, name):
        return "x" if self.aliased else None

    def get_tensor_profile_shape(self, name, profile):
        return [(rows, WIDTH) for rows in ((1, 2, 8), (9, 16, 64))[profile]]

    def create_execution_context(self, strategy):
        return Context(self)


class _Base:
    pass


def install(patch, gpu, **kind):
    """`kind` describes the engines that any plan then gives."""
    gpu.kind = kind
    runtime = SimpleNamespace(deserialize_cuda_engine=lambda plan: Engine(gpu, plan[24] >= 10, **kind))
    bindings = SimpleNamespace(
        __name__="tensorrt",
        __version__="10.16.0",
        TensorLocation=SimpleNamespace(HOST="host"),
        TensorIOMode=SimpleNamespace(INPUT="x"),
        ExecutionContextAllocationStrategy=SimpleNamespace(USER_MANAGED=2),
        IOutputAllocator=_Base,
        IProfiler=_Base,
    )
    replaced = {
        tensorrt: {"bindings": lambda: bindings, "create_runtime": lambda _: runtime, "load_plugins": lambda _: None},
        driver: {"library": lambda: gpu.library, "_devices": {}, "_started_in": None},
        cuda_graphs: {"now": lambda: gpu.seconds},
        memory: {"_pycuda": lambda _: (None, None)},
        inputs: {"is_gpu_tensor": inputs.is_tensor},
        torch_gpu: {
            "current_stream": gpu.current_stream,
            "is_capturing": lambda: gpu.current_stream() in gpu.captures,
            "empty": gpu.empty,
            "empty_like": lambda tensor: gpu.empty(tensor.shape, tensor.dtype),
            "device": lambda _: torch.device("cpu"),
        },
    }
    for module, values in replaced.items():
        for name, value in values.items():
            patch.setattr(module, name, value)
