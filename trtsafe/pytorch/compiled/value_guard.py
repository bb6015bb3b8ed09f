"""The values for which an engine's results are trusted, and the look at them that ends each of its calls."""

from __future__ import annotations

from collections import deque
from itertools import repeat
from typing import NamedTuple, Sequence

from ...foreign import DType, Tensor
from ...runtime import torch_gpu
from ...runtime.scan import Bounds, Span, scanner_for
from ..reasons import Reason
from ..state.samples import WEIGHTS, Samples
from .extents import ANY_FINITE, Extent

HEADROOM = 4  # times the largest magnitude on which an engine has agreed
_INPUTS, _OUTPUTS = WEIGHTS + 1, WEIGHTS + 2
_REASONS = {WEIGHTS: Reason.CHANGED, _INPUTS: Reason.NEW_VALUES, _OUTPUTS: Reason.OVERFLOW}
_MOST_REJECTIONS = 16


class Launch(NamedTuple):
    """A call that an engine has been given. Its tensors are contiguous, and `stream` is the one for their scan."""

    result: object
    gpu: int
    stream: int
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]


class Limits:
    """An extent for each of some tensors, with the bounds that follow for their types. It never changes."""

    def __init__(self, extents: Sequence[Extent] = (), dtypes: Sequence[DType] = ()) -> None:
        self.extents = extents
        found = enumerate(map(Extent.bounds, extents, dtypes))
        self._bounds: list[tuple[int, Bounds]] = [(place, bounds) for place, bounds in found if bounds]

    def cover(self, extents: Sequence[Extent]) -> bool:
        """Without any extents of its own, it covers all that is finite."""
        return all(map(Extent.covers, self.extents or repeat(ANY_FINITE), extents))

    def widened(self, extents: Sequence[Extent], dtypes: Sequence[DType]) -> Limits:
        return Limits(list(map(Extent.joined, extents, self.extents or extents)), dtypes)

    def add_spans(self, spans: list[Span], flag: int, tensors: Sequence[Tensor]) -> bool:
        """Adds those of the contiguous tensors on the GPU. It looks at any others now, and tells whether they pass."""
        for place, bounds in self._bounds:
            tensor = tensors[place]
            if tensor.is_cuda:
                spans.append((flag, tensor.data_ptr(), tensor.numel(), bounds))
            elif not self.extents[place].covers(Extent.of(tensor)):
                return False
        return True


class ValueGuard:
    """One engine's. Its methods that write expect the shared lock to be held.

    Attributes:
        is_lowered: Whether the engine has fp16 where the model has fp32. Only then does a call wait for its results.
        inputs: None are held to a limit until a call has been compared.
        outputs: What a lowered engine may return.
    """

    def __init__(self, is_lowered: bool) -> None:
        self.is_lowered = is_lowered
        self.inputs = self.outputs = Limits()
        self._rejected: deque[tuple[object, Sequence[Extent]]] = deque(maxlen=_MOST_REJECTIONS)

    def approve_inputs(self, extents: Sequence[Extent], dtypes: Sequence[DType]) -> None:
        self.inputs = self.inputs.widened([extent.times(HEADROOM) for extent in extents], dtypes)

    def approve_outputs(self, extents: Sequence[Extent], dtypes: Sequence[DType]) -> None:
        if self.is_lowered:
            self.outputs = self.outputs.widened(list(map(ANY_FINITE.joined, extents)), dtypes)

    def reject(self, key: object, extents: Sequence[Extent]) -> None:
        """Notes inputs on which the engine was wrong. With a call's `key`, its shapes may be to blame instead."""
        self._rejected.append((key, [extent.times(1 / 2) for extent in extents]))

    def has_rejected(self, key: object, extents: Sequence[Extent]) -> bool:
        """Whether it was wrong on inputs that reached no further, so that another comparison would be in vain."""
        return any(
            known in (None, key) and all(map(Extent.covers, extents, rejected))
            for known, rejected in self._rejected.copy()
        )

    def stream_for_scan(self, gpu: int) -> int:
        """Call it just before the engine is launched. `gpu` is -1 for tensors on the host."""
        if gpu < 0:
            return 0
        stream = torch_gpu.current_stream(gpu)
        return stream if self.is_lowered else scanner_for(gpu).mark(stream)

    def objection(self, launch: Launch, samples: Samples) -> Reason | None:
        """Tells why a call's results cannot be trusted, if there is a reason."""
        _, gpu, stream, inputs, outputs = launch
        spans: list[Span] = []
        if not samples.hold(but_on_gpu=gpu):
            return Reason.CHANGED
        if not self.inputs.add_spans(spans, _INPUTS, inputs):
            return Reason.NEW_VALUES
        if not self.outputs.add_spans(spans, _OUTPUTS, outputs):
            return Reason.OVERFLOW
        table = samples.on_gpu(gpu)
        if not (spans or table.length):
            return None
        return _REASONS.get(scanner_for(gpu).scan(stream, spans, table).find(1))
