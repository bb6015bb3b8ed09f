"""Looks at values on the GPU for the guards of compiled modules, with one launch of the kernel in `scan.ptx`.

torch would need a reduction for each tensor and a copy to the host, which take longer than many an engine's layers.
"""

from __future__ import annotations

import ctypes
import struct
import threading
from contextlib import nullcontext
from functools import lru_cache
from pathlib import Path
from typing import ContextManager, NamedTuple, Sequence, Tuple

from . import driver
from .memory import Memory

FLAG_COUNT = 8
_HEADER = struct.Struct("5Q")  # the count of spans; and for the samples their flag, table, count, and whether to record
_SPAN = struct.Struct("3Q6q")  # its flag, address and count, and its `Bounds`
_MOST_SPANS = 16  # in one launch
_THREADS, _MOST_BLOCKS, _CHUNK = 512, 256, 16  # a thread takes one chunk of bytes, or one sample, at a time
_NO_FLAGS = bytes(FLAG_COUNT)


class Bounds(NamedTuple):
    """The values that pass, as bits. A magnitude is a value's bits within `mask`, or without a mask its absolute value.

    Attributes:
        size: The bytes of one value.
        limit: Magnitudes up to this pass.
        top: So do those above this. It is taken as unsigned.
        exempt: So does this value, and `also_exempt`.
    """

    size: int
    mask: int
    limit: int
    top: int = -1
    exempt: int = 0
    also_exempt: int = 0


class SampleTable(NamedTuple):
    """Pairs of int64 on the GPU: the address of a word of 4 bytes, and what it is to hold."""

    flag: int = 0
    address: int = 0
    length: int = 0


Span = Tuple[int, int, int, Bounds]  # the flag that it sets, its address, and its count of values


class Scanner:
    """One thread's means to scan, within one context."""

    def __init__(self, device: driver.Device, is_current: bool) -> None:
        """If the context that `is_current` is on that device, torch works in it, and so does this."""
        self._context: ContextManager[None] = nullcontext() if is_current else device
        self._request = ctypes.create_string_buffer(_HEADER.size + _MOST_SPANS * _SPAN.size)
        self._parameters = (ctypes.c_void_p * 1)(ctypes.addressof(self._request))
        self._pinned = Memory(device, pinned=True)
        self._flags = (ctypes.c_char * FLAG_COUNT).from_address(self._pinned.reserve(FLAG_COUNT))
        with self._context, driver.beside_capture():
            self._kernel = _kernel_in(driver.current_context())
            self._side_stream = driver.create_stream()
            self._mark, self._end = driver.create_event(), driver.create_event()

    def mark(self, stream: int) -> int:
        """Notes a place in a stream. Returns the stream for a scan that is not to wait for what is queued after it."""
        with self._context:
            driver.call("cuEventRecord", self._mark, stream)
        return self._side_stream

    def scan(self, stream: int, spans: Sequence[Span], samples: SampleTable, records: bool = False) -> bytes:
        """Returns the flags, once the GPU has got that far. With `records`, the table takes the words as they are."""
        self._flags.raw = _NO_FLAGS
        with driver.beside_capture():
            with self._context:
                if stream == self._side_stream:
                    driver.call("cuStreamWaitEvent", stream, self._mark, 0)
                self._launch(stream, spans[:_MOST_SPANS], samples, records)
                for start in range(_MOST_SPANS, len(spans), _MOST_SPANS):
                    self._launch(stream, spans[start : start + _MOST_SPANS], SampleTable(), False)
                driver.call("cuEventRecord", self._end, stream)
            driver.call("cuEventSynchronize", self._end)
        return self._flags.raw

    def _launch(self, stream: int, spans: Sequence[Span], samples: SampleTable, records: bool) -> None:
        request, flags, longest = self._request, self._pinned.address, samples.length
        _HEADER.pack_into(request, 0, len(spans), flags + samples.flag, samples.address, samples.length, records)
        for row, (flag, address, count, bounds) in enumerate(spans):
            _SPAN.pack_into(request, _HEADER.size + row * _SPAN.size, flags + flag, address, count, *bounds)
            longest = max(longest, count * bounds.size // _CHUNK)
        grid = min(longest // _THREADS + 1, _MOST_BLOCKS), len(spans) + 1, 1
        driver.call("cuLaunchKernel", self._kernel, *grid, _THREADS, 1, 1, 0, stream, self._parameters, None)


@lru_cache(maxsize=None)
def _kernel_in(context: int) -> int:
    """Has the driver compile it, for the current context."""
    module = driver.create("cuModuleLoadData", Path(__file__).with_suffix(".ptx").read_bytes())
    return driver.create("cuModuleGetFunction", module, b"scan")


_idle: dict[tuple[int, int], list[Scanner]] = {}  # by device and current context


class _Borrowed(dict):  # type: ignore[type-arg]
    """A thread's scanners. They outlive it, as a server may start a thread for each request."""

    def __del__(self, idle: dict[tuple[int, int], list[Scanner]] = _idle) -> None:
        for key, scanner in self.items():
            idle[key].append(scanner)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.scanners = _Borrowed()


_thread = _Thread()


def scanner_for(index: int) -> Scanner:
    """Returns this thread's for a GPU."""
    key, scanners = (index, driver.current_context()), _thread.scanners
    if key not in scanners:
        try:
            scanners[key] = _idle.setdefault(key, []).pop()
        except IndexError:
            device = driver.device(index)
            scanners[key] = Scanner(device, key[1] == device.context or device.has_rival_context())
    return scanners[key]
