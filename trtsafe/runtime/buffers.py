"""pycuda's pinned and device buffers, through which NumPy arrays travel."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np

from ..errors import EngineError
from . import api, driver, dtypes
from .contexts import Layout
from .executor import MOST_LAYOUTS, Executor, roomy

LARGE = 2 << 20  # from here on, one thread's copy takes longer than waking several
_CHUNKS = 8


def pycuda() -> Any:
    try:
        import pycuda.driver
    except ModuleNotFoundError as error:
        raise EngineError("NumPy inputs need pycuda: pip install pycuda\ntorch tensors work without it.") from error
    return pycuda.driver


@lru_cache(maxsize=None)
def _primary_context(index: int) -> Any:
    pycuda().init()
    return api.keep_forever(pycuda().Device(index).retain_primary_context())


@contextmanager
def _pycuda_context(device: driver.Device) -> Iterator[None]:
    """pycuda keeps a stack of its own. Its push replaces the top of the driver's, so give it one of ours."""
    context = _primary_context(device.index)
    with device:
        context.push()
        try:
            yield
        finally:
            context.pop()


@lru_cache(maxsize=None)
def _copiers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(_CHUNKS, os.cpu_count() or 1), "trtsafe-copy")


class Views(NamedTuple):
    """One layout's place in a lane."""

    layout: Layout
    addresses: tuple[int, ...]
    inputs: list[Any]
    outputs: list[tuple[Any, Any]]  # each with the dtype that the caller gets
    key: tuple[int, ...]  # of the graph that holds both copies


class Lane:
    """A pinned block and its twin on the device, with room for one call."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._pinned: Any = None
        self._device: Any = None
        self._views: dict[Layout, Views] = {}
        self.host = self.size = 0
        self.stream = driver.create_stream()

    def views(self, layout: Layout) -> Views:
        if layout.total > self.size:
            self._grow(roomy(layout.total, self.size))
        if layout not in self._views:
            if len(self._views) >= MOST_LAYOUTS:
                self._views.clear()
            arrays = [
                self._pinned[offset : offset + size]
                .view(dtypes.for_numpy(spec.stored))
                .reshape(dtypes.carried_shape(spec.stored, shape))
                for spec, shape, offset, size in zip(layout.specs, layout.shapes, layout.offsets, layout.sizes)
            ]
            count, addresses = layout.input_count, layout.addresses_at(int(self._device))
            outputs = [(view, dtypes.for_numpy(spec.dtype)) for view, spec in zip(arrays[count:], layout.specs[count:])]
            self._views[layout] = Views(layout, addresses, arrays[:count], outputs, (*addresses, self.host))
        return self._views[layout]

    def _grow(self, size: int) -> None:
        cuda = pycuda()
        self._free()
        with _pycuda_context(self._executor.device):
            try:
                self._device = cuda.mem_alloc(size)
                self._pinned = cuda.pagelocked_empty(size, np.uint8)
            except cuda.MemoryError as error:
                raise driver.out_of_memory(f"allocating {size >> 20} MiB of device and of pinned memory") from error
        self.host, self.size = self._pinned.ctypes.data, size

    def _free(self) -> None:
        self._views.clear()
        if self._device is not None:
            self._executor.forget_graphs()
            driver.synchronize(self.stream)
            with _pycuda_context(self._executor.device):  # without it, pycuda leaks on any other thread
                self._device.free()
                if self._pinned is not None:
                    self._pinned.base.free()
        self._pinned = self._device = None
        self.host = self.size = 0

    def close(self) -> None:
        self._free()
        driver.destroy_stream(self.stream)

    def upload(self, views: Views, arrays: Sequence[Any], stream: int) -> None:
        """Large arrays go in chunks: threads fill the pinned block while its first parts are on their way."""
        for view, array, address in zip(views.inputs, arrays, views.addresses):
            for start, size in _copy_in_chunks(view, array):
                driver.copy(address + start, view.ctypes.data + start, size, stream)

    def download(self, views: Views, stream: int) -> None:
        split = views.layout.split
        driver.copy(self.host + split, views.addresses[0] + split, views.layout.total - split, stream)


def results(views: Views) -> list[Any]:
    """Copies, which belong to the caller."""
    copies = []
    for view, dtype in views.outputs:
        if view.nbytes < LARGE or dtype != view.dtype:
            copies.append(view.astype(dtype))
        else:
            copies.append(np.empty_like(view))
            for _ in _copy_in_chunks(copies[-1], view):
                pass
    return copies


def _copy_in_chunks(target: Any, source: Any) -> Iterator[tuple[int, int]]:
    """Yields each byte range once it is copied."""
    if source.nbytes < LARGE or not source.flags.c_contiguous:
        target[...] = source
        yield 0, target.nbytes
        return
    to, origin = target.reshape(-1).view(np.uint8), source.reshape(-1).view(np.uint8)
    step = -(-to.size // _CHUNKS // 4096) * 4096
    starts = range(0, to.size, step)
    jobs = [
        _copiers().submit(np.copyto, to[start : start + step], origin[start : start + step]) for start in starts[1:]
    ]
    try:
        to[:step] = origin[:step]
        yield 0, step
        for start, job in zip(starts[1:], jobs):
            job.result()
            yield start, min(step, to.size - start)
    finally:
        wait(jobs)  # after an interrupt too: the block may be freed next
