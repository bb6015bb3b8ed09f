"""The CUDA driver: the calls that pycuda lacks, or that must work without it. Nothing else talks to the GPU."""

from __future__ import annotations

import ctypes
import os
from ctypes import byref, c_float, c_int, c_size_t, c_uint, c_void_p
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, Iterable

from ..errors import EngineError
from ..loader.catalog import DRIVER
from ..loader.checks import open_driver

ALIGNMENT = 256  # what TensorRT asks of every address
FORKED = (
    "CUDA was started before this process was forked, and cannot be used in the child. Start workers with "
    '`multiprocessing.get_context("spawn")`; an Engine can be passed to them.'
)
PER_THREAD_STREAM = 2  # one handle, for another stream on each thread
NOT_READY = 600
_OUT_OF_MEMORY, _NOT_INITIALIZED = 2, 3
_NON_BLOCKING, _DISABLE_TIMING, _RELAXED, _MULTIPROCESSORS, _WITH_DEFAULT_STREAM = 1, 2, 2, 1, 1
_MEMORY_TYPE, _DEVICE_ORDINAL, _HOST = 2, 9, 1
_THREADS_PER_BLOCK = 256
# Each letter is an argument: a pointer or handle, a size, or an integer.
_SIGNATURES = """
    cuInit:i cuGetErrorString:ip cuDeviceGetCount:p cuDeviceGet:pi cuDeviceGetName:pii cuDeviceGetAttribute:pii
    cuDevicePrimaryCtxRetain:pi cuCtxPushCurrent_v2:p cuCtxPopCurrent_v2:p cuCtxGetCurrent:p cuCtxSetCurrent:p
    cuCtxGetDevice:p cuCtxSynchronize: cuMemGetInfo_v2:pp cuMemAlloc_v2:ps cuMemFree_v2:p
    cuMemAllocHost_v2:ps cuMemFreeHost:p cuMemcpyAsync:ppsp cuMemcpyDtoDAsync_v2:ppsp
    cuMemsetD8Async:pisp cuPointerGetAttribute:pip
    cuStreamCreate:pi cuStreamDestroy_v2:p cuStreamSynchronize:p cuStreamWaitEvent:ppi cuStreamIsCapturing:pp
    cuEventCreate:pi cuEventDestroy_v2:p cuEventRecord:pp cuEventQuery:p cuEventSynchronize:p cuEventElapsedTime:ppp
    cuStreamBeginCapture_v2:pi cuStreamEndCapture:pp
    cuStreamGetCaptureInfo_v2:pppppp cuStreamUpdateCaptureDependencies:ppsi cuGraphGetNodes:ppp cuGraphNodeGetType:pp
    cuGraphMemsetNodeGetParams:pp cuGraphNodeGetDependencies:ppp cuGraphNodeGetDependentNodes:ppp
    cuGraphAddDependencies:ppps cuGraphDestroyNode:p
    cuGraphInstantiateWithFlags:pps cuGraphDestroy:p cuGraphExecDestroy:p cuGraphLaunch:pp
    cuModuleLoadData:pp cuModuleGetFunction:ppp cuLaunchKernel:piiiiiiippp
    cuDeviceGetDevResource:ipi cuDevResourceGenerateDesc:ppi cuGreenCtxCreate:ppii cuGreenCtxStreamCreate:ppii
"""
_started_in: int | None = None


@lru_cache(maxsize=None)
def library() -> SimpleNamespace:
    """Opens the driver. Its functions take plain numbers, and return CUDA's error code. An older one lacks some."""
    driver, functions = open_driver(), SimpleNamespace()
    if driver is None:
        raise EngineError(f"Running an engine needs an NVIDIA GPU, and no driver ({DRIVER}) was found.")
    for name, letters in (entry.split(":") for entry in _SIGNATURES.split()):
        if hasattr(driver, name):
            setattr(functions, name, driver[name])
            getattr(functions, name).argtypes = [
                {"p": c_void_p, "s": c_size_t, "i": c_int}[letter] for letter in letters
            ]
    # These keep the GIL. For work of microseconds, handing it round between threads costs more than the work.
    counts = {"cuGraphLaunch": 2, "cuStreamQuery": 1, "cuCtxGetCurrent": 0, "cuThreadExchangeStreamCaptureMode": 0}
    for name, count in counts.items():
        if hasattr(driver, name):
            setattr(functions, f"{name}WithGil", ctypes.PYFUNCTYPE(c_int, *[c_void_p] * count)((name, driver)))
    return functions


def failure(action: str, code: int) -> EngineError:
    text = ctypes.c_char_p()
    library().cuGetErrorString(code, byref(text))
    if code == _OUT_OF_MEMORY:
        return out_of_memory(action)
    return EngineError(f"CUDA failed in {action}: {(text.value or b'').decode()} (error {code}).")


def free_and_total_memory() -> tuple[int, int]:
    free, total = c_size_t(), c_size_t()
    library().cuMemGetInfo_v2(byref(free), byref(total))
    return free.value, total.value


def out_of_memory(action: str) -> EngineError:
    free, total = free_and_total_memory()
    return EngineError(
        f"Out of GPU memory in {action}: {free >> 20} of {total >> 20} MiB are free. Close other engines, "
        "call torch.cuda.empty_cache(), or use smaller shapes."
    )


def call(name: str, *arguments: object) -> None:
    code = getattr(library(), name)(*arguments)
    if code:
        raise failure(name, code)


def create(name: str, *arguments: object, kind: Any = c_void_p) -> Any:
    """Calls a function that gives its result through its first argument, and returns that."""
    result = kind()
    call(name, byref(result), *arguments)
    return result.value or 0


def current_context() -> int:
    return create("cuCtxGetCurrent")


def forked() -> bool:
    return _started_in not in (None, os.getpid())


def device_count() -> int:
    """Starts CUDA, and counts the GPUs."""
    global _started_in
    if forked():
        raise EngineError(FORKED)
    code = library().cuInit(0)
    if code == _NOT_INITIALIZED:  # someone else started CUDA in the parent
        raise EngineError(FORKED)
    if code:
        raise EngineError(f"Running an engine needs an NVIDIA GPU. {failure('cuInit', code)}")
    _started_in = os.getpid()
    return create("cuDeviceGetCount", kind=c_int)


def has_gpu() -> bool:
    """Whether CUDA sees a GPU. Asking starts CUDA, so do not fork afterwards."""
    try:
        return device_count() > 0
    except EngineError as error:
        if str(error) == FORKED:
            raise
        return False


class Device:
    """A GPU's primary context, the one that torch uses. `with device:` makes it current on this thread."""

    def __init__(self, index: int) -> None:
        self.index = index
        self._ordinal, name = create("cuDeviceGet", index, kind=c_int), ctypes.create_string_buffer(256)
        call("cuDeviceGetName", name, len(name), self._ordinal)
        self.name = name.value.decode()
        self.capability = tuple(
            create("cuDeviceGetAttribute", attribute, self._ordinal, kind=c_int) for attribute in (75, 76)
        )
        self.context = create("cuDevicePrimaryCtxRetain", self._ordinal)  # for the life of the process
        self._green: int | None = None

    def __enter__(self) -> None:
        call("cuCtxPushCurrent_v2", self.context)

    def __exit__(self, *error: object) -> None:
        library().cuCtxPopCurrent_v2(None)

    def has_foreign_context(self) -> bool:
        """Whether another context on this GPU is current, as after `import pycuda.autoinit`."""
        if current_context() in (0, self.context):
            return False
        return create("cuCtxGetDevice", kind=c_int) == self._ordinal

    def create_capture_stream(self) -> int:
        return (
            create("cuGreenCtxStreamCreate", self._green, _NON_BLOCKING, 0)
            if self.has_green_contexts()
            else create_stream()
        )

    def has_green_contexts(self) -> bool:
        """Whether captures are safe from other threads, which they are from CUDA 12.5 on.

        A device-wide wait fails if it meets a capture in its own context, and spoils that. So captures use a green
        context with all the multiprocessors, which shares the primary one's memory and code.
        """
        if self._green is None and hasattr(library(), "cuGreenCtxStreamCreate"):
            resource = ctypes.create_string_buffer(1024)
            try:
                call("cuDeviceGetDevResource", self._ordinal, resource, _MULTIPROCESSORS)
                description = create("cuDevResourceGenerateDesc", resource, 1)
                self._green = create("cuGreenCtxCreate", description, self._ordinal, _WITH_DEFAULT_STREAM)
            except EngineError:
                self._green = 0
        return bool(self._green)


_devices: dict[int, Device] = {}


def device(index: int) -> Device:
    count = device_count()
    if not 0 <= index < count:
        raise EngineError(f"There is no GPU {index}: this process sees {count}, numbered from 0.")
    return _devices.get(index) or _devices.setdefault(index, Device(index))


def device_of(address: int, default: int) -> int:
    ordinal = c_int(default)
    library().cuPointerGetAttribute(byref(ordinal), _DEVICE_ORDINAL, address)
    return ordinal.value


def is_pinned(address: int) -> bool:
    kind = c_uint()
    return not library().cuPointerGetAttribute(byref(kind), _MEMORY_TYPE, address) and kind.value == _HOST


def copy(target: int, source: int, size: int, stream: int) -> None:
    """Queues a copy between any two addresses, on the host or the device."""
    if size:
        call("cuMemcpyAsync", target, source, size, stream)


@lru_cache(maxsize=None)
def kernel(context: int, ptx: bytes, name: bytes) -> int:
    """Has the driver compile a kernel for the current context, which is `context`."""
    with beside_capture():
        return create("cuModuleGetFunction", create("cuModuleLoadData", ptx), name)


def launch_elementwise(kernel: int, count: int, parameters: bytes, stream: int, rows: int = 1) -> None:
    """Queues a kernel with a thread for each of `count` elements in each row. Its one parameter is a packed struct."""
    blocks, pointers = -(-count // _THREADS_PER_BLOCK), (ctypes.c_char_p * 1)(parameters)
    call("cuLaunchKernel", kernel, blocks, rows, 1, _THREADS_PER_BLOCK, 1, 1, 0, stream, pointers, None)


def create_stream() -> int:
    return create("cuStreamCreate", _NON_BLOCKING)


def synchronize(stream: int) -> None:
    call("cuStreamSynchronize", stream)


def create_event(timed: bool = False) -> int:
    return create("cuEventCreate", 0 if timed else _DISABLE_TIMING)


def has_happened(event: int) -> bool:
    """Whether an event has happened. An error counts, as the wait that follows reports it."""
    return library().cuEventQuery(event) != NOT_READY


def milliseconds(start: int, end: int) -> float:
    return create("cuEventElapsedTime", start, end, kind=c_float)


def is_capturing(stream: int) -> bool:
    status = c_int()
    library().cuStreamIsCapturing(stream, byref(status))
    return bool(status.value)


def begin_capture(stream: int) -> None:
    call("cuStreamBeginCapture_v2", stream, _RELAXED)


def end_capture(stream: int, redundant_nodes: Iterable[int] = ()) -> int | None:
    """Returns the executable graph without the redundant nodes, or None if the capture was spoilt."""
    graph, executable = c_void_p(), c_void_p()
    if library().cuStreamEndCapture(stream, byref(graph)) or not graph:
        return None
    for node in redundant_nodes:
        library().cuGraphDestroyNode(node)  # a graph that allocates memory refuses, and is right with them too
    code = library().cuGraphInstantiateWithFlags(byref(executable), graph.value, 0)
    library().cuGraphDestroy(graph.value)
    return None if code else executable.value


class beside_capture:
    """A context in which this thread may allocate, and wait on other streams, while a CUDA graph is being captured."""

    def __enter__(self) -> None:
        self._exchange, self._mode = library().cuThreadExchangeStreamCaptureModeWithGil, byref(c_uint(_RELAXED))
        if code := self._exchange(self._mode):
            raise failure("cuThreadExchangeStreamCaptureMode", code)

    def __exit__(self, *error: object) -> None:
        self._exchange(self._mode)
