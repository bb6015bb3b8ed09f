"""Builds an engine from a torch module: refuses what no engine could honour, exports, and hands over to the builder."""

from __future__ import annotations

import inspect
import os
import tempfile
from contextlib import contextmanager, suppress
from functools import partial
from typing import Callable, ContextManager, Iterator, Sequence

import numpy as np

from ... import trees
from ...builder.batches import to_host
from ...builder.blueprint import Blueprint
from ...builder.check.comparison import Reference, Run, check
from ...builder.check.inputs import SHORTER_LENGTHS, Case
from ...builder.check.rule import TOLERANCES, Rule
from ...builder.job import Job, Original
from ...builder.onnx import size_guards
from ...builder.onnx.source import Source
from ...builder.runners import CannotRun
from ...builder.shapes import profiles_for, spread
from ...builder.steps import build_engine
from ...errors import BuildError
from ...foreign import Arrays, Module, Tensor
from ...kinds import Batch, Shapes
from ...runtime import cache
from ...runtime.engine import Engine
from ...runtime.signature import Profile
from ..state.snapshot import Snapshot
from .effects import find_effects
from .frozen import line_that_differs, refuse_frozen_values
from .subject import Subject
from .tracing import export


def build_subject(
    job: Job,
    subject: Subject,
    shapes: Shapes | None = None,
    samples: Sequence[Batch] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    opset: int | None = None,
) -> Engine:
    """Takes `shapes` and `samples` as `build` does."""
    if input_names is not None:
        subject.input_names = list(input_names)
    batches = [subject.examples, *map(subject.tensors_of, samples or ())]
    profiles = profiles_for(shapes, subject.input_names, batches, samples is not None, subject.label)
    return build_module(job, subject, profiles, spread(batches[1:]), output_names, opset)[0]


def build_module(
    job: Job,
    subject: Subject,
    profiles: Sequence[Profile],
    samples: Sequence[Sequence[Tensor]] = (),
    output_names: Sequence[str] | None = None,
    opset: int | None = None,
) -> tuple[Engine, Source]:
    """Returns the engine, and the graph that it was built from."""
    batches = [list(map(to_host, batch)) for batch in (subject.examples, *samples)]
    found = output_names_of(subject, batches[0])
    identity = _identity(subject) if job.check and job.cache else None
    outputs = _checked_names(subject, found, output_names)
    running = _vetted(subject, batches, identity) if job.check else subject.running
    job.use_device_of(subject.examples)
    with tempfile.TemporaryDirectory(prefix="trtsafe-") as folder:
        source = export(
            subject, profiles, outputs, folder, opset, with_size_guards=job.check and subject.wants_size_guards
        )
        if len(source.outputs) != len(outputs):
            raise BuildError(f"{subject.label} returns other tensors when it is traced than its {outputs}.")
        sweep = size_guards.split_off(source) if subject.checks_sizes else None
        subject.has_size_guards = source.has_size_guards and not subject.checks_sizes
        blame = partial(_blame_export, subject, outputs)
        original = Original(batches, running, identity or os.urandom(16), blame, subject.checks_sizes, sweep)
        return build_engine(Blueprint(job, source, profiles, original, folder)), source


def _checked_names(subject: Subject, found: list[str], given: Sequence[str] | None) -> list[str]:
    """Returns the outputs' names, and raises unless each input and output has one of its own."""
    outputs, takes = list(given or found), subject.input_names
    if len(outputs) != len(found) or len({*outputs, *takes}) != len(found) + len(subject.examples):
        raise BuildError(
            f"{subject.label} has {len(subject.examples)} inputs and {len(found)} outputs, and each needs a "
            f"name of its own. The names are {takes} and {outputs}."
        )
    return outputs


def _vetted(
    subject: Subject, batches: Sequence[Arrays], identity: bytes | None
) -> Callable[[], ContextManager[Reference]]:
    """Vets the module, and returns what opens it for the check.

    One that has passed before is vetted again only if its engine has to be checked.
    """
    mark = identity and cache.key(None, [identity, *(array.tobytes() for array in batches[0])]) + ".verdict"
    is_vetted = not (mark and cache.read(mark))
    if is_vetted:
        vet(subject, batches)
        if mark:
            cache.write(mark, b"vetted")

    @contextmanager
    def running() -> Iterator[Reference]:
        nonlocal is_vetted
        if not is_vetted:
            vet(subject, batches)
            is_vetted = True
        with subject.running() as reference:
            yield reference

    return running


def _identity(subject: Subject) -> bytes | None:
    """Returns a digest of the module's state and code. None if some attribute cannot be read."""
    constants = trees.constants(subject.tree), subject.checks_sizes, type(subject)
    with subject.copied() as module, suppress(Exception):
        return cache.key(None, [Snapshot((module, constants)).fingerprint()], _source_files(module)).encode()
    return None


def output_names_of(subject: Subject, arrays: Arrays) -> list[str]:
    """Runs the examples, and names the outputs."""
    with subject.running() as reference, subject.failing_on("its examples"):
        reference(arrays)
    if not subject.output_names:
        raise BuildError(f"{subject.label} returns no tensor.")
    return [f"output_{name}" if name in subject.input_names else name for name in subject.output_names]


def _source_files(module: Module) -> list[str]:
    """Lists the files of a module's classes. A branch that the examples do not take is in no exported graph."""
    files = set()
    for kind in {type(part) for part in module.modules()}:
        with suppress(TypeError, OSError):
            files.add(inspect.getfile(kind))
    return sorted(filter(os.path.isfile, files))


def vet(subject: Subject, batches: Sequence[Arrays]) -> None:
    """Raises unless the module is a fixed function of its inputs, which a trace can capture."""
    refuse_frozen_values(subject)
    (subject.effects or find_effects(subject, batches)).require_repeatable(subject.label)


def _blame_export(
    subject: Subject, names: Sequence[str], cases: Sequence[Case], graph: Run, reference: Reference, rule: Rule
) -> None:
    """Raises if the exported graph is wrong already, before TensorRT or a lower precision had a part."""
    examples = list(map(to_host, subject.examples))
    if rule.own_tolerance is not None:
        rule = rule._replace(own_tolerance=max(rule.own_tolerance, TOLERANCES["fp32"]))
    try:
        graph(examples)
    except CannotRun:
        return
    for fault in check(graph, reference, cases, names, rule).faults[:1]:
        line = line_that_differs(subject, examples, fault.case.arrays())
        if fault.case.shapes:
            cause = "Export has frozen a size" + (f", at\n  {line}" if line else ": look for int(), len() or a cache.")
            cause += "\nCompute with x.size(i) as it is, without int(), len() or `if`; or narrow shapes=."
        elif fault.case.where == SHORTER_LENGTHS:
            cause = "An export pads to the input's length, not the longest sequence's. "
            cause += "Give pad_packed_sequence total_length=x.size(1), so that torch does too."
        elif all(map(np.array_equal, fault.case.arrays(), examples)):
            cause = "The exported graph is wrong already: one of the module's operators does not export faithfully."
        else:
            cause = "Export has frozen a value that comes from the examples" + (f", at\n  {line}" if line else ".")
        raise BuildError(f"An engine for {subject.label} would be wrong {fault.case.where}: {fault.words}\n{cause}")
