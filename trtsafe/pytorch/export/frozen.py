"""Finds where a trace would freeze a value that depends on the module's inputs, or on random numbers."""

from __future__ import annotations

from contextlib import nullcontext
from itertools import combinations
from operator import not_
from typing import Any, Callable, ContextManager, Mapping, Sequence

from ...builder.inputs.batches import to_host
from ...builder.transient import raise_if_transient
from ...errors import BuildError
from ...foreign import Arrays, Module, Tensor
from ...optional import torch
from ...torch_private import get_trace_graph
from .locations import Location
from .target import ExportTarget
from .tracing import Flat, copies_of, has_scripts
from .value_tracker import ValueTracker

_MOST_FLAGS = 4  # that may each be either way. Every combination is a trace
_EXTREMES = (lambda _: 1 << 60, lambda _: -1 << 60)
_RAISED = None


def refuse_frozen_values(target: ExportTarget) -> None:
    """Raises if an input's value reaches Python, unless any other value would give the same trace or an assertion
    error.
    """
    tracker, baseline = _trace(target, target.examples)
    if tracker.has_read_random:
        raise BuildError(f"{target.label} draws random numbers, which an engine cannot. Pass them as inputs.")
    flags = [location for location, is_flag in tracker.frozen.items() if is_flag and not location.is_guard]
    for location, is_flag in tracker.frozen.items():
        if not location.is_guard and (not is_flag or baseline is _RAISED or len(flags) > _MOST_FLAGS):
            raise _refusal(target, location)
    if baseline is _RAISED:
        _require_a_fault_of_the_modules(target)
    for location in (location for location in tracker.frozen if location.is_guard):  # unless what it raises is caught
        for change in [not_] if tracker.frozen[location] else _EXTREMES:
            if _trace(target, target.examples, {location: change})[1] not in (baseline, _RAISED):
                raise _refusal(target, location)
    for several in (group for count in range(len(flags)) for group in combinations(flags, count + 1)):
        if _trace(target, target.examples, dict.fromkeys(several, not_))[1] != baseline:
            raise _refusal(target, several[0])


def _require_a_fault_of_the_modules(target: ExportTarget) -> None:
    """Raises if the trace fails only under the value tracker. If it fails anyway, the export will say why."""
    try:
        _run(target, target.examples, lambda _: nullcontext())
    except Exception as error:
        return raise_if_transient(error)
    try:
        _run(target, target.examples, ValueTracker().over)
    except Exception as error:
        raise BuildError(
            f"{target.label} cannot be checked for values that an export would freeze: {error!r}\n"
            "If it has none, pass check=False."
        ) from error


def _refusal(target: ExportTarget, location: Location) -> BuildError:
    return BuildError(
        f"{target.label} converts a tensor to a Python value, and the engine would keep the example's value for "
        f"every input:\n  {location.line}\nStay with tensors, as with torch.where. If it is the same for all your "
        "inputs, pass check=False."
    )


def line_that_differs(target: ExportTarget, one: Arrays, other: Arrays) -> str | None:
    """Finds the first line that gets another Python value from a tensor or its size, for two sets of arrays."""
    runs = (_trace(target, target.tensors_from(arrays))[0].decisions for arrays in (one, other))
    return next((first[0] for first, second in zip(*runs) if first != second), None)


def _trace(
    target: ExportTarget, tensors: Sequence[Tensor], changed: Mapping[Location, Callable[[Any], object]] | None = None
) -> tuple[ValueTracker, object]:
    """Returns the tracker, and a record of the operators that ran.

    It runs as a trace, since libraries take other paths there. The trace is discarded, as it misses convolutions under
    the tracker.
    """
    tracker = ValueTracker(changed)
    try:
        flat, module = _run(target, tensors, tracker.over)
    except Exception as error:  # a guard's; or else the export will say why
        raise_if_transient(error)
        return tracker, _RAISED
    tracker.has_read_random |= tracker.random.any(flat.outputs)
    values = [hash(to_host(tensor).tobytes()) for tensor in flat.outputs] if tracker.frozen else []
    return tracker, (tracker.steps, repr(target.result_tree), values, target.effects_on(module) if values else None)


def _run(
    target: ExportTarget, tensors: Sequence[Tensor], around: Callable[[Sequence[Tensor]], ContextManager[None]]
) -> tuple[Flat, Module]:
    with target.copied() as module, torch.no_grad(), target.monitored():
        flat = Flat(target, module, around)
        if has_scripts(flat):
            torch.jit.trace(flat, copies_of(tensors), check_trace=False)
        else:
            get_trace_graph(flat, copies_of(tensors))
    return flat, module
