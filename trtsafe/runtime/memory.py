"""Device and pinned memory, from pycuda where it is installed."""

from __future__ import annotations

import sys
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, Iterator

import numpy as np

from ..errors import EngineError
from ..foreign import Array
from . import driver, tensorrt

MOST_LENT = 512 << 20  # pinned bytes that one engine's results may hold
# pycuda's allocations by address. Python must never destroy one that is not freed: in a forked child, that aborts.
_allocations: dict[int, Any] = tensorrt.keep_forever({})


@lru_cache(maxsize=None)
def _pycuda(index: int) -> tuple[Any, Any]:
    """Returns pycuda's driver module and its handle on the primary context, or two Nones."""
    try:
        import pycuda.driver as cuda
    except (ImportError, OSError):
        return None, None
    cuda.init()
    return cuda, tensorrt.keep_forever(cuda.Device(index).retain_primary_context())


@contextmanager
def _allocating(device: driver.Device) -> Iterator[Any]:
    """Makes the context current, for pycuda too. Its push replaces the top of the driver's stack, so ours is first."""
    cuda, context = _pycuda(device.index)
    with device, driver.beside_capture():
        if context:
            context.push()
        try:
            yield cuda
        finally:
            if context:
                context.pop()


class Memory:
    """A growable buffer. Whoever grows or frees it must first wait for the work that uses it."""

    def __init__(self, device: driver.Device, pinned: bool = False) -> None:
        self.address = self.size = 0
        self._device, self._pinned = device, pinned

    def reserve(self, size: int) -> int:
        """Makes room, and returns the address.

        The first allocation is exact. Later ones have spare room, so that it rarely has to grow.
        """
        if size > self.size or not self.address:
            size = max(size, self.size + self.size // 2, driver.ALIGNMENT)
            self.free()
            with _allocating(self._device) as cuda:
                self.address, self.size = self._allocate(cuda, size), size
        return self.address

    def _allocate(self, cuda: Any, size: int) -> int:
        if not cuda:
            return driver.create("cuMemAllocHost_v2" if self._pinned else "cuMemAlloc_v2", size)
        try:
            if self._pinned:
                array = cuda.pagelocked_empty(size, np.uint8)
                address, allocation = array.ctypes.data, array.base
            else:
                allocation = cuda.mem_alloc(size)
                address = int(allocation)
        except cuda.MemoryError as error:
            raise driver.out_of_memory(f"allocating {size >> 20} MiB") from error
        _allocations[address] = allocation
        return address

    def free(self) -> None:
        address, self.address, self.size = self.address, 0, 0
        if not address or driver.forked() or sys.is_finalizing():  # the parent's, or the system takes it back
            return
        with suppress(EngineError), _allocating(self._device) as cuda:  # without it, pycuda leaks on any other thread
            if cuda:
                _allocations.pop(address).free()
            else:
                driver.call("cuMemFreeHost" if self._pinned else "cuMemFree_v2", address)

    def __del__(self) -> None:
        with suppress(Exception):  # after a fault on the GPU, or as Python exits
            self.free()


class _Bytes:
    """Pinned memory as NumPy sees it. It goes back to `home` when the last array on it dies."""

    _home: list[Memory] | None = None  # for one whose making was interrupted

    def __init__(self, memory: Memory, size: int, home: list[Memory] | None) -> None:
        self.__array_interface__ = {"data": (memory.address, False), "shape": (size,), "typestr": "|u1", "version": 3}
        self._memory, self._home = memory, home

    def __del__(self) -> None:
        if self._home is not None:
            self._home.append(self._memory)


def as_bytes(memory: Memory) -> Array:
    return np.asarray(_Bytes(memory, memory.size, None))


def claim(shared: list[Any], item: object) -> bool:
    """Takes an item off a list, and tells whether this thread got it. That is atomic, so it needs no lock."""
    try:
        shared.remove(item)
    except ValueError:  # another thread was quicker
        return False
    return True


class PinnedPool:
    """Pinned memory for large results, which the GPU then fills with no copy on the host. Safe from any thread."""

    def __init__(self, device: driver.Device) -> None:
        self._device = device
        self._returned: list[Memory] = []
        self._sizes: list[int] = []

    def lend(self, size: int) -> Array | None:
        """Returns an array of bytes, or None if too much is lent already."""
        for memory in self._returned[::-1]:
            if size <= memory.size <= 2 * size and claim(self._returned, memory):
                return np.asarray(_Bytes(memory, size, self._returned))
        for memory in self._returned[:]:
            if sum(self._sizes) + size > MOST_LENT and claim(self._returned, memory):
                self._sizes.remove(memory.size)
        self._sizes.append(size)
        with suppress(EngineError):
            if sum(self._sizes) <= MOST_LENT:
                memory = Memory(self._device, pinned=True)
                memory.reserve(size)
                return np.asarray(_Bytes(memory, size, self._returned))
        self._sizes.remove(size)
        return None

    def close(self) -> None:
        """Frees what has come back. What is still lent is freed when its arrays die."""
        returned, self._returned = self._returned, []
        returned.clear()
