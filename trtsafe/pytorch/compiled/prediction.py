"""Predicts that a call is like the calls before it, so that it can be checked while the GPU already works on it."""

from __future__ import annotations

from contextlib import suppress
from typing import Sequence

from ...errors import TrtsafeError
from ...foreign import Tensor
from ...kinds import Args, Kwargs
from ...runtime.repeated_call import RepeatedCall
from .entries import CacheEntry, EngineCall
from .shared import lock

REPEATS_FOR_A_PREDICTION = 16  # a wrong prediction costs one run of the engine


class Predictor:
    """Follows one module's calls on engines."""

    def __init__(self) -> None:
        self._last: CacheEntry | None = None
        self._repeats = 0
        self._predicted: tuple[CacheEntry, RepeatedCall] | None = None

    def launch(self, args: Args, kwargs: Kwargs) -> tuple[CacheEntry, EngineCall] | tuple[None, None]:
        """Launches the predicted entry's engine, if the tensors fit. The caller has to check the prediction."""
        if predicted := self._predicted:
            entry, repeated = predicted
            try:
                inputs = entry.tensors_in(args, kwargs)
                entry.compiled.guard.mark_inputs(entry.gpu)
                if outputs := repeated.launch(inputs):
                    return entry, (inputs, outputs)
            except Exception:  # it is another kind of call
                self.reset()
        return None, None

    def note(self, entry: CacheEntry, inputs: Sequence[Tensor]) -> None:
        """Counts a call whose engine is running, and uses that time to prepare the next one."""
        with lock:
            if entry is not self._last:
                self._last, self._repeats, self._predicted = entry, 0, None
            self._repeats += 1
            is_due, predicted = self._repeats == REPEATS_FOR_A_PREDICTION, self._predicted
        if is_due and entry.gpu >= 0 and entry.are_inputs_plain:
            with suppress(TrtsafeError):  # another thread has unloaded the engine
                compiled = entry.compiled
                repeated = RepeatedCall.like(compiled.engine.open(), inputs, bool(compiled.guard.inputs.extents))
                with lock:
                    predicted = self._predicted = (entry, repeated) if repeated and entry is self._last else None
        if predicted:
            predicted[1].preallocate()

    def reset(self) -> None:
        with lock:
            self._last = self._predicted = None
