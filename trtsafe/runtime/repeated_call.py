"""Runs an engine again on GPU tensors like the last ones, with as little work as possible before the launch.

The host's time before a launch adds to a call's latency, while the GPU's work hides the host's time after it.
"""

from __future__ import annotations

from contextlib import suppress
from ctypes import byref, c_void_p
from operator import attrgetter
from typing import List, Sequence, Tuple

from ..foreign import Tensor
from ..optional import torch
from . import driver, dtypes, torch_gpu
from .layout import Layout
from .pool import Pool, release_lanes_in_traceback
from .tensors import LARGEST_PREALLOCATION, TensorFastPath

_Tensor = torch.Tensor
_in_inference_mode, _shape_of = torch.is_inference_mode_enabled, attrgetter("shape")
# A stream, inference mode, the results and their addresses, and a place for the current context with its pointer.
_Preallocated = Tuple[int, bool, List[Tensor], List[int], c_void_p, object]


class RepeatedCall:
    """Holds all that a call's shapes decide. Each `preallocate` allows one `launch`."""

    def __init__(self, pool: Pool, layout: Layout, narrowed: Sequence[int], tensors: Sequence[Tensor]) -> None:
        self._pool, self._layout, self._gpu = pool, layout, pool.device.index
        self._shapes = list(map(_shape_of, tensors))
        self._inputs = [
            (tensor.numel(), tensor.dtype, tensor.get_device(), -1 if position in narrowed else 1)
            for position, tensor in enumerate(tensors)
        ]
        stored = (dtypes.for_torch(spec.stored) for spec in pool.signature.outputs)
        self._outputs = list(zip(layout.carried[layout.input_count :], stored))
        self._device = torch_gpu.device(self._gpu)
        self._preallocated: list[_Preallocated] = []  # at most one, which `pop` gives to one thread
        self._get_context = driver.library().cuCtxGetCurrentWithGil

    @classmethod
    def like(cls, pool: Pool, tensors: Sequence[Tensor], is_guarded: bool) -> RepeatedCall | None:
        """Returns None if such calls need more than a launch. `is_guarded` is as for `TensorFastPath.replay`."""
        if pool.has_shape_tensors or any(spec.dtype != spec.stored for spec in pool.signature.outputs):
            return None
        with pool.using(pool.take(torch_gpu.current_stream(pool.device.index))) as lane, pool.device:
            checked = lane.fast_path(TensorFastPath).check(tensors)
        if not checked:
            return None
        layout, narrowed = checked
        if (narrowed and not is_guarded) or layout.total - layout.split > LARGEST_PREALLOCATION:
            return None
        return cls(pool, layout, narrowed, tensors)

    def preallocate(self) -> None:
        """Allocates the next call's results, unless memory is short."""
        stream, context = torch_gpu.current_stream(self._gpu), c_void_p()
        with suppress(torch.cuda.OutOfMemoryError):
            outputs = [torch_gpu.empty(shape, dtype=dtype, device=self._device) for shape, dtype in self._outputs]
            addresses = [output.data_ptr() for output in outputs]
            self._preallocated = [(stream, _in_inference_mode(), outputs, addresses, context, byref(context))]

    def launch(self, tensors: Sequence[Tensor]) -> list[Tensor] | None:
        """Launches the engine and returns its outputs, or None if this call differs. It runs no operator of torch's.

        Only what keeps the launch safe is checked before it.
        """
        try:
            stream, is_inference, outputs, output_addresses, context, context_pointer = self._preallocated.pop()
        except IndexError:
            return None
        addresses = []
        for tensor, (count, dtype, gpu, sign) in zip(tensors, self._inputs):
            if type(tensor) is not _Tensor or tensor.dtype is not dtype or tensor.numel() != count:
                return None
            if tensor.get_device() != gpu or not tensor.is_contiguous():
                return None
            addresses.append(sign * tensor.data_ptr())
        if torch_gpu.current_stream(self._gpu) != stream or (stream and torch_gpu.is_capturing()):
            return None
        pool = self._pool
        if self._get_context(context_pointer) or context.value != pool.device.context:
            return None
        try:
            lane = pool.take(stream)
            try:
                lane.run_in_place(self._layout, (*addresses, *output_addresses), stream)
            except BaseException as error:
                pool.abandon(lane, error)
                raise
            pool.give(lane)
        except BaseException as error:
            lane = None
            release_lanes_in_traceback(error)
            raise
        are_alike = list(map(_shape_of, tensors)) == self._shapes and not any(map(_Tensor.is_neg, tensors))
        return outputs if are_alike and _in_inference_mode() == is_inference else None
