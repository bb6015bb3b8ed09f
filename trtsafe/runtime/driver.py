"""The CUDA driver calls that pycuda lacks, or that must work without it."""

from __future__ import annotations

import ctypes
import os
from contextlib import contextmanager
from ctypes import byref, c_float, c_int, c_size_t, c_uint, c_void_p
from functools import lru_cache
from typing import Any, Iterator

from ..errors import EngineError
from ..loader.catalog import DRIVER
from ..loader.checks import open_driver

ALIGNMENT = 256  # what TensorRT asks of every address
FORKED = (
    "CUDA was started before this process was forked, and cannot be used in the child. Start workers with "
    '`multiprocessing.get_context("spawn")`; an Engine can be passed to them.'
)
_OUT_OF_MEMORY, _NOT_INITIALIZED = 2, 3
_NON_BLOCKING, _DISABLE_TIMING, _RELAXED = 1, 2, 2
_started_in: int | None = None


@lru_cache(maxsize=None)
def library() -> Any:
    driver = open_driver()
    if driver is None:
        raise EngineError(f"Running an engine needs an NVIDIA GPU, and no driver ({DRIVER}) was found.")
    return driver


def failure(action: str, code: int) -> EngineError:
    text = ctypes.c_char_p()
    library().cuGetErrorString(code, byref(text))
    if code == _OUT_OF_MEMORY:
        return out_of_memory(action)
    return EngineError(f"CUDA failed in {action}: {(text.value or b'').decode()} (error {code}).")


def out_of_memory(action: str) -> EngineError:
    free, total = c_size_t(), c_size_t()
    library().cuMemGetInfo_v2(byref(free), byref(total))
    return EngineError(
        f"Out of GPU memory in {action}: {free.value >> 20} of {total.value >> 20} MiB are free. Close other engines, "
        "call torch.cuda.empty_cache(), or use smaller shapes."
    )


def call(name: str, *arguments: object) -> None:
    code = getattr(library(), name)(*arguments)
    if code:
        raise failure(name, code)


def bind(name: str, *argument_types: Any) -> Any:
    """A function that takes plain numbers, for the hot path. The caller checks its result."""
    function = library()[name]
    function.argtypes = argument_types
    return function


def _create(name: str, *arguments: object) -> int:
    handle = c_void_p()
    call(name, byref(handle), *arguments)
    return handle.value or 0


def forked() -> bool:
    return _started_in not in (None, os.getpid())


def device_count() -> int:
    global _started_in
    if forked():
        raise EngineError(FORKED)
    code = library().cuInit(0)
    if code == _NOT_INITIALIZED:  # someone else started CUDA in the parent
        raise EngineError(FORKED)
    if code:
        raise EngineError(f"Running an engine needs an NVIDIA GPU. {failure('cuInit', code)}")
    _started_in = os.getpid()
    count = c_int()
    call("cuDeviceGetCount", byref(count))
    return count.value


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
        self._ordinal = c_int()
        call("cuDeviceGet", byref(self._ordinal), index)
        name, major, minor = ctypes.create_string_buffer(256), c_int(), c_int()
        call("cuDeviceGetName", name, len(name), self._ordinal)
        call("cuDeviceGetAttribute", byref(major), 75, self._ordinal)
        call("cuDeviceGetAttribute", byref(minor), 76, self._ordinal)
        self.name = name.value.decode()
        self.capability = (major.value, minor.value)
        self.context = c_void_p(_create("cuDevicePrimaryCtxRetain", self._ordinal))  # for the life of the process

    def __enter__(self) -> None:
        call("cuCtxPushCurrent_v2", self.context)

    def __exit__(self, *error: object) -> None:
        library().cuCtxPopCurrent_v2(None)

    def has_rival_context(self) -> bool:
        """Whether another context on this GPU is current, as after `import pycuda.autoinit`."""
        if _create("cuCtxGetCurrent") in (0, self.context.value):
            return False
        ordinal = c_int()
        call("cuCtxGetDevice", byref(ordinal))
        return ordinal.value == self._ordinal.value


_devices: dict[int, Device] = {}


def device(index: int) -> Device:
    count = device_count()
    if not 0 <= index < count:
        raise EngineError(f"There is no GPU {index}: this process sees {count}, numbered from 0.")
    return _devices.get(index) or _devices.setdefault(index, Device(index))


class Memory:
    """Device memory that grows when asked. Whoever grows or frees it has waited for its users."""

    def __init__(self) -> None:
        self.address = self.size = 0

    def reserve(self, size: int) -> int:
        if size > self.size or not self.address:
            self.free()
            size = max(size, ALIGNMENT)
            pointer = c_void_p()
            code = library().cuMemAlloc_v2(byref(pointer), c_size_t(size))
            if code:
                raise failure(f"allocating {size >> 20} MiB", code)
            self.address, self.size = pointer.value or 0, size
        return self.address

    def free(self) -> None:
        if self.address:
            library().cuMemFree_v2(c_void_p(self.address))
        self.address = self.size = 0


@contextmanager
def pinned_memory(size: int) -> Iterator[int]:
    address = _create("cuMemAllocHost_v2", c_size_t(max(size, 1)))
    try:
        yield address
    finally:
        library().cuMemFreeHost(c_void_p(address))


def copy(target: int, source: int, size: int, stream: int) -> None:
    """Between any two addresses, on the host or the device."""
    if size:
        call("cuMemcpyAsync", c_void_p(target), c_void_p(source), c_size_t(size), c_void_p(stream))


def zero(address: int, size: int, stream: int) -> None:
    call("cuMemsetD8Async", c_void_p(address), 0, c_size_t(size), c_void_p(stream))


def create_stream() -> int:
    return _create("cuStreamCreate", _NON_BLOCKING)


def destroy_stream(stream: int) -> None:
    library().cuStreamDestroy_v2(c_void_p(stream))


def synchronize(stream: int) -> None:
    call("cuStreamSynchronize", c_void_p(stream))


def create_event(timed: bool = False) -> int:
    return _create("cuEventCreate", 0 if timed else _DISABLE_TIMING)


def destroy_event(event: int) -> None:
    library().cuEventDestroy_v2(c_void_p(event))


def record(event: int, stream: int) -> None:
    call("cuEventRecord", c_void_p(event), c_void_p(stream))


def milliseconds(start: int, end: int) -> float:
    elapsed = c_float()
    call("cuEventElapsedTime", byref(elapsed), c_void_p(start), c_void_p(end))
    return elapsed.value


def order(earlier: int, later: int, event: int) -> None:
    """Makes stream `later` wait for what stream `earlier` holds now."""
    record(event, earlier)
    call("cuStreamWaitEvent", c_void_p(later), c_void_p(event), 0)


def is_capturing(stream: int) -> bool:
    status = c_int()
    library().cuStreamIsCapturing(c_void_p(stream), byref(status))
    return bool(status.value)


def begin_capture(stream: int) -> None:
    call("cuStreamBeginCapture_v2", c_void_p(stream), _RELAXED)


def end_capture(stream: int) -> c_void_p | None:
    """The executable graph, or None if the capture was spoilt."""
    graph, executable = c_void_p(), c_void_p()
    if library().cuStreamEndCapture(c_void_p(stream), byref(graph)) or not graph:
        return None
    code = library().cuGraphInstantiateWithFlags(byref(executable), graph, ctypes.c_ulonglong(0))
    library().cuGraphDestroy(graph)
    return None if code else executable


@contextmanager
def beside_capture() -> Iterator[None]:
    """Lets this thread allocate and wait on other streams while someone captures a graph."""
    mode = c_uint(_RELAXED)
    call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", byref(mode))
