"""Detects the writes that a tensor's version counter misses, by sampling a few words of each weight at every call.

Such writes come from `_foreach` operators, collectives, CUDA graph replays, and other owners of the same memory.
"""

from __future__ import annotations

import ctypes
from typing import Sequence

import numpy as np

from ...foreign import Array, Tensor
from ...optional import torch
from ...runtime import torch_gpu
from ...runtime.scan import SampleTable, Scan, scanner_for

WEIGHTS = 0  # the flag that a scan sets for a change
_WORD, _WORDS_PER_TENSOR = 4, 32
# Multiples of the golden ratio spread evenly, and line up with no pattern of rows or columns.
_FRACTIONS = np.arange(_WORDS_PER_TENSOR) * 0.6180339887498949 % 1
_NONE = SampleTable()


class Samples:
    """The sampled words. They may be read only while each tensor is still at its address."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        by_device: dict[int, list[Tensor]] = {}
        for tensor in tensors:
            if tensor.numel() and tensor.data_ptr() and tensor.device.type in ("cpu", "cuda"):
                by_device.setdefault(tensor.get_device(), []).append(tensor)
        on_host = by_device.pop(-1, None)
        self._on_host = _HostSamples(on_host) if on_host else None
        self._tables: dict[int, tuple[Tensor, SampleTable]] = {}
        for index, group in by_device.items():
            addresses = _addresses(group)
            pairs = torch.from_numpy(np.stack([addresses, 0 * addresses], 1)).to(torch_gpu.device(index))
            self._tables[index] = pairs, SampleTable(WEIGHTS, pairs.data_ptr(), len(pairs))
            self._scan(index, records=True)

    def on_gpu(self, index: int) -> SampleTable:
        return self._tables[index][1] if index in self._tables else _NONE

    def lie_beside(self, gpu: int) -> bool:
        """Whether any samples are on the host, or on another GPU than this one."""
        return bool(self._on_host or self._tables.keys() - {gpu})

    def hold(self, but_on_gpu: int | None = None) -> bool:
        """Whether the words are unchanged. This synchronizes with the current stream of each GPU."""
        if self._on_host and not self._on_host.hold():
            return False
        return not any(self._scan(index) for index in self._tables if index != but_on_gpu)

    def _scan(self, index: int, records: bool = False) -> bool:
        scanner = scanner_for(index)
        scanner.start(Scan((), self.on_gpu(index), records), torch_gpu.current_stream(index))
        return scanner.first_flag() == WEIGHTS


class _HostSamples:
    """Samples of CPU tensors. It reads them in one gather, from an array that spans the first to the last."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        addresses = _addresses(tensors)
        first = int(addresses.min())
        self._tensors = list(map(torch.Tensor.detach, tensors))  # so that no other thread frees them meanwhile
        self._positions = (addresses - first) // _WORD
        start = ctypes.cast(first, ctypes.POINTER(ctypes.c_int32))
        self._memory = np.ctypeslib.as_array(start, (int(self._positions.max()) + 1,))
        self._words = self._read()

    def _read(self) -> bytes:
        return self._memory.take(self._positions).tobytes()

    def hold(self) -> bool:
        return self._read() == self._words


def _addresses(tensors: Sequence[Tensor]) -> Array:
    """Picks aligned words from all over each tensor. Of a small one, it picks each."""

    def words_of(tensor: Tensor) -> Array:
        last_item = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
        first, last = (tensor.data_ptr() + np.array([0, (last_item + 1) * tensor.element_size() - 1])) // _WORD
        count = last + 1 - first
        return first + (np.arange(count) if count <= _WORDS_PER_TENSOR else (_FRACTIONS * count).astype(np.int64))

    return np.concatenate(list(map(words_of, tensors))) * _WORD
