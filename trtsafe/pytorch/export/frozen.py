"""Finds where a trace would freeze what the module's inputs, or its dice, decide."""

from __future__ import annotations

from contextlib import nullcontext
from itertools import combinations
from operator import not_
from typing import Any, Callable, ContextManager, Mapping, Sequence

from ...builder.batches import to_host
from ...builder.transient import raise_if_transient
from ...errors import BuildError
from ...foreign import Arrays, Module, Tensor
from ...optional import torch
from ...torch_private import get_trace_graph
from .places import Place
from .subject import Subject
from .tracing import Flat, copies_of, has_scripts
from .watch import Watch

_MOST_FLAGS = 4  # that may each be either way. Every combination is a trace
_EXTREMES = (lambda _: 1 << 60, lambda _: -1 << 60)
_RAISED = None


def refuse_frozen_values(subject: Subject) -> None:
    """Raises if an input's value reaches Python, unless any other would lead to the same work or a guard's error."""
    watch, usual = _trace(subject, subject.examples)
    if watch.has_read_random:
        raise BuildError(f"{subject.label} draws random numbers, which an engine cannot. Pass them as inputs.")
    flags = [place for place, is_flag in watch.frozen.items() if is_flag and not place.is_guard]
    for place, is_flag in watch.frozen.items():
        if not place.is_guard and (not is_flag or usual is _RAISED or len(flags) > _MOST_FLAGS):
            raise _refusal(subject, place)
    if usual is _RAISED:
        _require_a_fault_of_the_modules(subject)
    for place in (place for place in watch.frozen if place.is_guard):  # unless what it raises is caught
        for change in [not_] if watch.frozen[place] else _EXTREMES:
            if _trace(subject, subject.examples, {place: change})[1] not in (usual, _RAISED):
                raise _refusal(subject, place)
    for several in (group for count in range(len(flags)) for group in combinations(flags, count + 1)):
        if _trace(subject, subject.examples, dict.fromkeys(several, not_))[1] != usual:
            raise _refusal(subject, several[0])


def _require_a_fault_of_the_modules(subject: Subject) -> None:
    """Raises if the trace fails only when it is watched. If it fails anyway, the export will say why."""
    try:
        _run(subject, subject.examples, lambda _: nullcontext())
    except Exception as error:
        return raise_if_transient(error)
    try:
        _run(subject, subject.examples, Watch().over)
    except Exception as error:
        raise BuildError(
            f"{subject.label} cannot be checked for values that an export would freeze: {error!r}\n"
            "If it has none, pass check=False."
        ) from error


def _refusal(subject: Subject, place: Place) -> BuildError:
    return BuildError(
        f"{subject.label} turns values of its input into Python ones, and the engine would keep the example's for "
        f"every input:\n  {place.line}\nStay with tensors, as with torch.where. If it is the same for all your "
        "inputs, pass check=False."
    )


def line_that_differs(subject: Subject, one: Arrays, other: Arrays) -> str | None:
    """Finds the first line that gets another Python value from a tensor or its size, for two sets of arrays."""
    runs = (_trace(subject, subject.tensors_from(arrays))[0].decisions for arrays in (one, other))
    return next((first[0] for first, second in zip(*runs) if first != second), None)


def _trace(
    subject: Subject, tensors: Sequence[Tensor], changed: Mapping[Place, Callable[[Any], object]] | None = None
) -> tuple[Watch, object]:
    """Returns the watch, and a record of the work that was done.

    It is a trace, since libraries take other paths there. That is thrown away: under a watch it misses convolutions.
    """
    watch = Watch(changed)
    try:
        flat, module = _run(subject, tensors, watch.over)
    except Exception as error:  # a guard's; or else the export will say why
        raise_if_transient(error)
        return watch, _RAISED
    watch.has_read_random |= watch.random.any(flat.outputs)
    values = [hash(to_host(tensor).tobytes()) for tensor in flat.outputs] if watch.frozen else []
    return watch, (watch.steps, repr(subject.result_tree), values, subject.effects_on(module) if values else None)


def _run(
    subject: Subject, tensors: Sequence[Tensor], around: Callable[[Sequence[Tensor]], ContextManager[None]]
) -> tuple[Flat, Module]:
    with subject.copied() as module, torch.no_grad(), subject.supervised():
        flat = Flat(subject, module, around)
        if has_scripts(flat):
            torch.jit.trace(flat, copies_of(tensors), check_trace=False)
        else:
            get_trace_graph(flat, copies_of(tensors))
    return flat, module
