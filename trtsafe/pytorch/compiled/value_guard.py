"""The value guard: the input values for which an engine is trusted, and the scan that checks them at each call."""

from __future__ import annotations

import math
from collections import deque
from itertools import repeat
from typing import NamedTuple, Sequence

from ...foreign import DType, Tensor
from ...optional import torch
from ...runtime import torch_gpu
from ...runtime.scan import UNBOUNDED, Scan, Scanner, scanner_for
from ..reasons import Reason
from ..state.samples import WEIGHTS, Samples
from .calls import CallKey
from .extents import ANY_FINITE, Extent

HEADROOM = 4  # times the largest magnitude on which an engine has agreed
_INPUTS, _OUTPUTS = WEIGHTS + 1, WEIGHTS + 2
_REASONS = {-1: None, WEIGHTS: Reason.CHANGED, _INPUTS: Reason.NEW_VALUES, _OUTPUTS: Reason.OVERFLOW}
_MOST_REJECTIONS = 16
_LARGEST_INT32 = 2**31 - 1
_address_of, _count_of = torch.Tensor.data_ptr, torch.Tensor.numel


class Launch(NamedTuple):
    """A launched engine call. Its tensors are contiguous.

    Attributes:
        new_key: The call's key, if its shapes are new, so that the shape guards among its outputs have to be read.
    """

    result: object
    gpu: int
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    new_key: CallKey | None = None


class Limits(NamedTuple):
    """An extent and a dtype for each of some tensors. Without extents, it covers all finite values."""

    extents: Sequence[Extent] = ()
    dtypes: Sequence[DType] = ()

    def cover(self, extents: Sequence[Extent]) -> bool:
        return all(map(Extent.covers, self.extents or repeat(ANY_FINITE), extents))

    def widened(self, extents: Sequence[Extent], dtypes: Sequence[DType]) -> Limits:
        return Limits(list(map(Extent.joined, extents, self.extents or extents)), dtypes)

    def pass_on_host(self, tensors: Sequence[Tensor]) -> bool:
        return not self.extents or self.cover(list(map(Extent.of, tensors)))


class _Prepared(NamedTuple):
    """The cached scan for one GPU, one set of weight samples and one set of limits.

    It is None if nothing needs scanning.
    """

    terms: tuple[object, ...]
    scan: Scan | None
    has_other_samples: bool


class ValueGuard:
    """One engine's value guard. Its methods that write expect the shared lock to be held.

    Attributes:
        is_lowered: Whether the engine has fp16 where the model has fp32. Only then does a call wait for its results.
        inputs: The limits for its inputs. There are none until a call has been compared.
        outputs: What a lowered engine may return.
    """

    def __init__(self, is_lowered: bool) -> None:
        self.is_lowered = is_lowered
        self.inputs = self.outputs = Limits()
        self._prepared = _Prepared((), None, False)
        self._rejected: deque[tuple[object, Sequence[Extent]]] = deque(maxlen=_MOST_REJECTIONS)

    def approve_inputs(self, extents: Sequence[Extent], dtypes: Sequence[DType]) -> None:
        self.inputs = self.inputs.widened(list(map(_with_headroom, extents, dtypes)), dtypes)

    def approve_outputs(self, extents: Sequence[Extent], dtypes: Sequence[DType]) -> None:
        if self.is_lowered:
            self.outputs = self.outputs.widened(list(map(ANY_FINITE.joined, extents)), dtypes)

    def reject(self, key: object, extents: Sequence[Extent]) -> None:
        """Notes inputs on which the engine was wrong. With a call's `key`, its shapes may be to blame instead."""
        self._rejected.append((key, [extent.times(1 / 2) for extent in extents]))

    def has_rejected(self, key: object, extents: Sequence[Extent]) -> bool:
        """Whether the engine was wrong on inputs no larger than these, so that another comparison would fail too."""
        return any(
            known in (None, key) and all(map(Extent.covers, extents, rejected))
            for known, rejected in self._rejected.copy()
        )

    def release(self) -> None:
        """Drops the reference to the weight samples."""
        self._prepared = _Prepared((), None, False)

    def mark_inputs(self, gpu: int) -> None:
        """Lets a scan that needs no outputs run beside the engine.

        Call it just before launching the engine. `gpu` is -1 for tensors on the host.
        """
        if not self.is_lowered and gpu >= 0:
            scanner_for(gpu).mark(torch_gpu.current_stream(gpu))

    def start(self, launch: Launch, samples: Samples) -> Scanner | Reason | None:
        """Starts a call's scan, and returns its scanner.

        Where no scan is needed, it returns the failed guard's reason or None.
        """
        _, gpu, inputs, outputs, _ = launch
        of_inputs, of_outputs, prepared = self.inputs, self.outputs, self._prepared
        if prepared.terms != (gpu, samples, of_inputs, of_outputs):
            prepared = self._prepared = _prepare(gpu, samples, of_inputs, of_outputs)
        if prepared.has_other_samples and not samples.hold(but_on_gpu=gpu):
            return Reason.CHANGED
        if gpu < 0 and not self.inputs.pass_on_host(inputs):
            return Reason.NEW_VALUES
        if gpu < 0 and not self.outputs.pass_on_host(outputs):
            return Reason.OVERFLOW
        if prepared.scan is None:
            return None
        tensors, scanner = (*inputs[: len(of_inputs.extents)], *outputs[: len(of_outputs.extents)]), scanner_for(gpu)
        stream = torch_gpu.current_stream(gpu) if self.is_lowered else scanner.side_stream
        scanner.start(prepared.scan, stream, [*map(_address_of, tensors)], [*map(_count_of, tensors)])
        return scanner


def _with_headroom(extent: Extent, dtype: DType) -> Extent:
    """Adds headroom, but keeps an int64 limit within int32 unless the compared values were beyond that."""
    most = _LARGEST_INT32 if dtype is torch.int64 and extent.largest <= _LARGEST_INT32 else math.inf
    return extent._replace(largest=min(extent.largest * HEADROOM, most))


def _prepare(gpu: int, samples: Samples, inputs: Limits, outputs: Limits) -> _Prepared:
    checks = [(_INPUTS, bounds) for bounds in map(Extent.bounds, *inputs)]
    checks += [(_OUTPUTS, bounds) for bounds in map(Extent.bounds, *outputs)]
    table = samples.on_gpu(gpu)
    is_needed = gpu >= 0 and (table.length or any(bounds != UNBOUNDED for _, bounds in checks))
    terms = gpu, samples, inputs, outputs
    return _Prepared(terms, Scan(checks, table) if is_needed else None, samples.lie_beside(gpu))


def rejection_reason(started: Scanner | Reason | None) -> Reason | None:
    """Waits for the scan that `ValueGuard.start` has begun, and returns the reason if a guard has failed."""
    return _REASONS[started.first_flag()] if isinstance(started, Scanner) else started
