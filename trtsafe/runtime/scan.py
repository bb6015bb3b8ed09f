"""Scans values on the GPU for the guards of compiled modules, with one launch of the kernel in `scan_kernel.py`.

torch would need a reduction for each tensor and a copy to the host, which take longer than many an engine's layers.
"""

from __future__ import annotations

import ctypes
import struct
import threading
from contextlib import nullcontext
from typing import ContextManager, NamedTuple, Sequence

from . import driver
from .memory import Memory
from .scan_kernel import PTX

_FLAG_COUNT = 8
_MOST_TENSORS = 16  # in one launch
# The kernel's first parameter has the address of the flags, and then the tensors' addresses and counts of values.
_TENSORS = [struct.Struct(f"{2 * count}Q") for count in range(_MOST_TENSORS + 1)]
# Its second has the count of tensors, a `SampleTable`, whether to record, and then each tensor's flag and `Bounds`.
_HEADER, _CHECK = struct.Struct("5Q"), struct.Struct("7q")
_THREADS, _MOST_BLOCKS = 512, 256
_VALUES_PER_BLOCK = 4 * _THREADS  # a thread takes 16 bytes at a time
_NO_FLAGS = bytes(_FLAG_COUNT)


class Bounds(NamedTuple):
    """The values that pass, as bits. A magnitude is a value's bits within `mask`, or without a mask its absolute value.

    Attributes:
        size: The bytes of one value. With 0, the tensor is not looked at.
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


UNBOUNDED = Bounds(0, 0, 0)


class Scan:
    """The kernel's parameters that stay the same from call to call, packed once.

    Attributes:
        launches: For each, the indices of its tensors, the kernel's second parameter, and its least count of blocks.
    """

    def __init__(self, checks: Sequence[tuple[int, Bounds]], samples: SampleTable, records: bool = False) -> None:
        """Takes each tensor's flag and bounds. With `records`, the table takes the words as they are."""
        self.launches: list[tuple[slice, bytes, int]] = []
        for start in range(0, len(checks) or 1, _MOST_TENSORS):
            positions, table = slice(start, start + _MOST_TENSORS), SampleTable() if start else samples
            packed = _HEADER.pack(len(checks[positions]), *table, records)
            packed += b"".join(_CHECK.pack(flag, *bounds) for flag, bounds in checks[positions])
            size = _HEADER.size + _MOST_TENSORS * _CHECK.size
            self.launches.append((positions, packed.ljust(size, b"\0"), table.length // _THREADS + 1))


class Scanner:
    """One thread's stream, events and flags for scans, within one CUDA context.

    Attributes:
        side_stream: A scan on this stream waits only for the latest `mark`.
    """

    def __init__(self, device: driver.Device, is_current: bool) -> None:
        """With `is_current`, the current context is on that device, and torch and the scans both use it."""
        self._context: ContextManager[None] = nullcontext() if is_current else device
        self._pinned = Memory(device, pinned=True)
        self._flags = (ctypes.c_char * _FLAG_COUNT).from_address(self._pinned.reserve(_FLAG_COUNT))
        self._tensors = (ctypes.c_uint64 * (1 + 2 * _MOST_TENSORS))(self._pinned.address)
        self._parameters = (ctypes.c_char_p * 2)(ctypes.cast(self._tensors, ctypes.c_char_p))
        self._cuda, self._beside_capture = driver.library(), driver.beside_capture()
        with self._context, self._beside_capture:
            self._kernel = driver.kernel(driver.current_context(), PTX, b"scan")
            self.side_stream = driver.create_stream()
            self._mark, self._scanned = driver.create_event(), driver.create_event()

    def mark(self, stream: int) -> None:
        """Records an event on a stream, for the next scan on `side_stream`."""
        with self._context:
            driver.call("cuEventRecord", self._mark, stream)

    def start(self, scan: Scan, stream: int, addresses: Sequence[int] = (), counts: Sequence[int] = ()) -> None:
        """Queues a scan of the tensors at these addresses."""
        self._flags.raw = _NO_FLAGS
        with self._context:
            if stream == self.side_stream:
                driver.call("cuStreamWaitEvent", stream, self._mark, 0)
            for positions, checks, least_blocks in scan.launches:
                own = counts[positions]
                _TENSORS[len(own)].pack_into(self._tensors, 8, *addresses[positions], *own)
                self._parameters[1] = checks
                grid = min(max((0, *own)) // _VALUES_PER_BLOCK + least_blocks, _MOST_BLOCKS), len(own) + 1, 1
                if code := self._cuda.cuLaunchKernel(
                    self._kernel, *grid, _THREADS, 1, 1, 0, stream, self._parameters, None
                ):
                    raise driver.failure("scanning a call's values", code)
            driver.call("cuEventRecord", self._scanned, stream)

    def first_flag(self) -> int:
        """Waits for the scan, but not for later work on its stream. Returns the lowest flag that is set, or -1."""
        with self._beside_capture:
            code = self._cuda.cuEventSynchronize(self._scanned)
        if code:
            raise driver.failure("waiting for the GPU", code)
        return self._flags.raw.find(1)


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
    """Returns this thread's scanner for a GPU."""
    key, scanners = (index, driver.current_context()), _thread.scanners
    if key not in scanners:
        try:
            scanners[key] = _idle.setdefault(key, []).pop()
        except IndexError:
            device = driver.device(index)
            scanners[key] = Scanner(device, key[1] == device.context or device.has_foreign_context())
    return scanners[key]
