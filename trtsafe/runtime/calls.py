"""Checks a call's arguments, and routes it to the right path: alone, or as one of `map`'s batches."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from functools import lru_cache
from types import ModuleType
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Sequence

import numpy as np

from ..errors import InputError
from . import driver, general, inputs
from .arrays import LARGE, ArrayFastPath
from .lane import Lane
from .layout import Layout
from .pool import Pool

_IN_FLIGHT_BYTES, _FEWEST_IN_FLIGHT = 16 << 20, 3  # one batch being staged, one computing, one being read
_OVERLAP_BYTES = 4 << 20  # GPU tensors beyond this lose more to the copies than overlap gains


@lru_cache(maxsize=None)
def torch_side() -> tuple[type, ModuleType]:
    """Returns the fast path for tensors, and `torch_gpu`. They import torch, so they are loaded at the first tensor."""
    from . import tensors, torch_gpu

    return tensors.TensorFastPath, torch_gpu


def call(pool: Pool, values: Sequence[object], named: Mapping[str, object], out: object) -> object:
    """Checks one call in full, and runs it."""
    specs = pool.signature.inputs
    values = inputs.arrange(specs, values, named, "input")
    targets = None if out is None else _targets(pool, out)
    kind, converted, stream = _converted(pool, values, targets or ())
    with pool.using(pool.take(stream)) as lane:
        if kind:
            with pool.device, driver.beside_capture():
                layout = lane.layout(inputs.shapes_of(specs, converted))
                if layout.plain and kind is ArrayFastPath:
                    lane.fast_path(ArrayFastPath).start(layout, converted, targets, waits=True)
                    return lane.fast_path(ArrayFastPath).finish(targets)
                if layout.plain:
                    return lane.fast_path(kind).call(layout, converted, targets, stream)
        return general.call(lane, converted, targets)


def _converted(pool: Pool, values: Sequence[object], targets: Sequence[Any]) -> tuple[Any, Sequence[Any], int | None]:
    """Returns the fast path for these values, if there is one, the converted values, and the stream to run on."""
    specs, everything = pool.signature.inputs, [*values, *targets]
    if all(map(general.is_for_numpy, everything)):
        return None if pool.has_shape_tensors else ArrayFastPath, list(map(inputs.as_array, specs, values)), None
    if pool.has_shape_tensors or not all(map(inputs.is_gpu_tensor, everything)) or pool.device.has_foreign_context():
        return None, values, None
    (kind, torch_gpu), index = torch_side(), pool.device.index
    capturing = torch_gpu.is_capturing()
    tensors = [inputs.as_tensor(spec, value, index, capturing) for spec, value in zip(specs, values)]
    return kind, tensors, torch_gpu.current_stream(index)


def _targets(pool: Pool, out: object) -> list[Any]:
    """Checks `out=`, and lists it in the outputs' order."""
    specs, home = pool.signature.outputs, f"cuda:{pool.device.index}"
    targets = inputs.arrange(specs, out if isinstance(out, (list, tuple)) else [out], {}, "output")
    for spec, target in zip(specs, targets):
        if inputs.is_tensor(target):
            usable = not target.is_sparse and not target.is_neg() and str(target.device) in ("cpu", home)
        else:
            usable = general.on_gpu(target) or (isinstance(target, np.ndarray) and target.flags.writeable)
        if not usable:
            raise InputError(f"out= for {spec.name!r} must be a writable array or tensor, on {home} or the CPU.")
    return targets


class _Started(NamedTuple):
    """A batch of `map` that is running on a parked lane."""

    lane: Lane
    layout: Layout
    kind: Any


def map_batches(
    pool: Pool, batches: Iterable[object], call_alone: Callable[..., object], ahead: bool
) -> Iterator[object]:
    """Yields each batch's result. With `ahead`, it starts further batches while earlier ones run."""
    pending: deque[_Started] = deque()

    def drain(keep: int) -> Iterator[object]:
        """Yields all but `keep` results, and any that are finished: reading a batch may take a camera's whole frame."""
        while pending and (len(pending) > keep or pool.has_finished(pending[0].lane)):
            yield _finish(pool, pending.popleft())

    source = iter(batches)
    try:
        while True:
            try:
                batch = next(source)
                values = list(batch) if isinstance(batch, (tuple, list)) else [batch]
                started = _start(pool, values) if ahead else None
            except Exception as error:
                yield from drain(0)
                if isinstance(error, StopIteration):
                    return
                raise
            if not started:
                yield from drain(0) if pending else ()
                yield call_alone(*values)
                continue
            pending.append(started)
            most = max(_IN_FLIGHT_BYTES // started.layout.total, _FEWEST_IN_FLIGHT)
            yield from drain(min(most - 1, len(pending) - (not pool.can_park_another())))
    finally:
        while pending:  # nothing waits here, since the collector may run this within any other call
            pool.release(pending.popleft().lane)


def _start(pool: Pool, values: list[Any]) -> _Started | None:
    """Starts a batch on a lane of its own. Returns None if it gains nothing by that, or finds no lane."""
    specs, loaded = pool.signature.inputs, pool.loaded
    if len(values) != len(specs) or isinstance(values[0], Mapping):
        values = inputs.arrange(specs, values, {}, "input")
    layout = loaded and loaded.layouts.get(tuple([getattr(value, "shape", None) for value in values]))
    if layout and layout.is_host_bound() and layout.total < LARGE:
        return None
    if inputs.is_tensor(values[0]) and not (layout and layout.seconds and layout.total < _OVERLAP_BYTES):
        return None
    kind, converted, stream = _converted(pool, values, ())
    lane = pool.take_to_park() if kind and not (stream and driver.is_capturing(stream)) else None
    if lane is None:
        return None
    try:
        with pool.device:
            layout = lane.layout(inputs.shapes_of(specs, converted))
            if layout.plain:
                lane.fast_path(kind).start(layout, converted, *(() if stream is None else (stream,)))
    except BaseException as error:
        lane.is_promised = False
        pool.abandon(lane, error)
        raise
    pool.park(lane)
    if not layout.plain:
        pool.release(lane)
        return None
    return _Started(lane, layout, kind)


def _finish(pool: Pool, started: _Started) -> object:
    lane, layout, kind = started
    with pool.using(pool.unpark(lane)):
        if kind is ArrayFastPath:
            return lane.fast_path(ArrayFastPath).finish()
        with pool.device:
            return lane.fast_path(kind).finish(layout, torch_side()[1].current_stream(pool.device.index))
