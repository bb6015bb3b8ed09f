"""Gathers what a source gives on each case, tells why an engine differs, and `verify`."""

from __future__ import annotations

import os
import tempfile
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import TYPE_CHECKING, Any, Iterable, Mapping, Sequence

import numpy as np

from ..errors import BuildError, EngineError, InputError, TrtsafeError
from ..kinds import Batch, Model, Path
from ..runtime import inputs
from ..runtime.engine import Engine, load
from ..runtime.results import Check, unpack
from ..runtime.signature import Profile, TensorSpec
from . import cases
from .calibration import to_arrays, to_host
from .cases import Case
from .evaluate import Arrays, Evaluator
from .measure import error_of
from .source import Source, is_module
from .verify import TOLERANCES, Fault, Judge, Run

if TYPE_CHECKING:
    from .subject import Reference, Subject

MOST_BATCHES = 1000


def given_cases(batches: Sequence[Arrays], first: str = "on the examples") -> list[Case]:
    arrays = ([np.array(to_host(value)) for value in batch] for batch in batches)
    return [Case(f"on batch {number}" if number else first, each) for number, each in enumerate(arrays)]


def run_module(subject: Subject, given: Sequence[Case], check: bool) -> list[str]:
    """Fills in the results for the user's own data, where the module lies. Returns the outputs' names."""
    with subject.running(on_cpu=False) as reference:
        for case in given if check else given[:1]:
            try:
                case.expected = reference(case.arrays)
            except TrtsafeError:
                raise
            except Exception as error:
                what = "its examples" if case is given[0] else case.where[3:]
                raise BuildError(f"{subject.label} fails on {what}: {type(error).__name__}: {error}") from error
        if not subject.output_names:
            raise BuildError(f"{subject.label} returns no tensor.")
        if check:
            _refuse_state(subject.label, reference, given[0], given[0].arrays, TOLERANCES["fp32"])
        return [f"output_{name}" if name in subject.input_names else name for name in subject.output_names]


def further_module_cases(
    subject: Subject, specs: Sequence[TensorSpec], profiles: Sequence[Profile], given: Sequence[Case]
) -> list[Case]:
    with subject.running(on_cpu=True) as reference:
        baseline = Case("", given[0].arrays)
        proposed = [case for case in cases.propose(specs, profiles, given) if subject.checks_sizes or not case.resized]
        further = cases.answer([baseline, *proposed], reference, subject.label)[1:]
        if baseline.expected is None:
            return []
        _refuse_state(subject.label, reference, baseline, (further or [baseline])[0].arrays, 1e-5)
        return further


def _refuse_state(label: str, reference: Reference, case: Case, between: Arrays, tolerance: float) -> None:
    """After other calls, the same input must give the same result."""
    from ..pytorch.snapshot import Snapshot

    before, results = Snapshot(reference.module), reference(case.arrays)
    wanted = case.expected or ()
    if len(results) == len(wanted) and all(error_of(*pair).size <= tolerance for pair in zip(results, wanted)):
        return
    with suppress(Exception):
        reference(between)
    changed = [repr(change.path) for change in before.changes()]
    cause = "It draws random numbers, or keeps state outside itself. Pass such values as inputs."
    if changed:
        cause = (
            f"It keeps state in {', '.join(changed[:3])}. Take that as an input and return it, as an engine has none."
        )
    raise BuildError(f"{label} gives another result when it is called again with the same input. {cause}")


def onnx_cases(
    source: Source, specs: Sequence[TensorSpec], profiles: Sequence[Profile], given: list[Case]
) -> list[Case]:
    """Where the graph cannot run outside TensorRT, the user's own are left, without results."""
    return cases.answer([*given, *cases.propose(specs, profiles, given)], Evaluator(source), source.label) or given


def engine_runner(engine: Engine, input_names: Sequence[str], output_names: Sequence[str]) -> Run:
    """By name, where the names agree."""
    takes, gives = [spec.name for spec in engine.inputs], [spec.name for spec in engine.outputs]

    def run(arrays: Arrays) -> list[Any]:
        results = unpack(engine(dict(zip(input_names, arrays))) if set(takes) == set(input_names) else engine(*arrays))
        if len(gives) == len(output_names) and set(gives) != set(output_names):
            return results
        return list(map(dict(zip(gives, results)).get, output_names))

    return run


def blame_export(subject: Subject, source: Source, judge: Judge, faults: Sequence[Fault], examples: Case) -> None:
    """Raises if the exported graph is wrong already, before TensorRT or a lower precision had a part."""
    from .export import line_that_differs

    exact = Judge(
        [spec.name for spec in source.outputs],
        judge.precision,
        max(judge.tolerance, TOLERANCES["fp32"]),
        lambda: source,
    )
    run = graph_runner(source, examples.arrays)
    fault = next(filter(None, (exact.fault(run, it.case) for it in faults)), None) if run else None
    if not fault:
        return
    line = line_that_differs(subject, examples.arrays, fault.case.arrays)
    if fault.case.resized:
        cause = "Export has frozen a size" + (f", at\n  {line}" if line else ": look for int(), len() or a cache.")
        cause += (
            "\nCompute with x.size(i) as it is, without int(), len() or `if`; or narrow shapes= to sizes that agree."
        )
    elif fault.case is examples:
        cause = "The exported graph is wrong already: one of the module's operators does not export faithfully."
    else:
        cause = "Export has frozen a value that comes from the examples" + (f", at\n  {line}" if line else ".")
    raise BuildError(f"An engine for {subject.label} would be wrong {fault.case.where}: {fault.words}\n{cause}")


def graph_runner(graph: Source, trial: Arrays) -> Run | None:
    """None if the graph cannot run on the CPU, as with a plugin's operator."""
    evaluator = Evaluator(graph)
    try:
        first = evaluator(trial)
    except Exception:
        return None

    def run(arrays: Arrays) -> Sequence[Any]:
        try:
            return first if arrays is trial else evaluator(arrays)
        except Exception as error:
            raise InputError(str(error).rpartition("Status Message:")[2].strip()[:300]) from error

    return run


def verify(
    engine: Engine | Path, model: Model, data: Batch | Iterable[Batch], *, tolerance: float | None = None
) -> Check:
    """Checks an engine against its source, as `build` does, and raises `BuildError` if they disagree. Needs a GPU.

    Args:
        engine: An engine, or the path of a saved one.
        model: A torch module, or an ONNX path, bytes or `ModelProto`.
        data: One batch, given as `build`'s examples are, or an iterable of at most 1,000.
        tolerance: The relative error to allow. Default: that of the engine's precision, or fp16's if it is unknown.
    """
    if isinstance(engine, (str, os.PathLike)):
        with load(engine) as opened:
            return verify(opened, model, data, tolerance=tolerance)
    engine.open()
    batches = batches_of(data, len(engine.inputs), "data")
    with tempfile.TemporaryDirectory(prefix="trtsafe-") as folder:
        if is_module(model):
            from .export import export
            from .subject import Subject

            subject = Subject(model, batches[0])
            label, takes = subject.label, subject.input_names
            given = given_cases([subject.tensors_of(batch) for batch in batches], "on batch 0")
            gives = run_module(subject, given, check=True)
            specs = _in_order(engine, takes, label)
            profiles = [
                {name: it[spec.name] for name, spec in zip(takes, specs) if spec.name in it} for it in engine.profiles
            ]
            all_cases = given + further_module_cases(
                subject, [it._replace(name=name) for it, name in zip(specs, takes)], profiles, given
            )
            graph = lru_cache(maxsize=None)(lambda: export(subject, profiles, gives, folder, None, check=False))
        else:
            source = Source.of(model)
            label, takes, gives = source.label, [it.name for it in source.inputs], [it.name for it in source.outputs]
            given = given_cases([to_arrays(source.inputs, batch) for batch in batches], "on batch 0")
            all_cases = onnx_cases(source, _in_order(engine, takes, label), engine.profiles, given)
            if any(case.expected is None for case in given):
                raise BuildError(f"{label} cannot be run on this data outside TensorRT, so nothing can be compared.")
            graph = lru_cache(maxsize=None)(lambda: source)
        if len(engine.outputs) != len(gives) and not {spec.name for spec in engine.outputs} <= set(gives):
            raise EngineError(f"{label} returns {gives}, and the engine {[spec.name for spec in engine.outputs]}.")
        judge = Judge(gives, engine.signature.precision or "fp16", tolerance, graph)
        faults = judge.faults(engine_runner(engine, takes, gives), all_cases)
    for fault in faults:
        if not fault.case.made_up or judge.precision == "fp32":
            raise BuildError(f"The engine for {label} is wrong {fault.case.where}: {fault.words}")
    engine.check = Check("engine", judge.tolerance, judge.errors, (), tuple(fault.note() for fault in faults))
    return engine.check


def _in_order(engine: Engine, names: Sequence[str], label: str) -> list[TensorSpec]:
    specs = {spec.name: spec for spec in engine.inputs}
    if len(specs) != len(names):
        raise EngineError(f"{label} takes {list(names)}, and the engine {list(specs)}.")
    return [specs[name] for name in names] if set(specs) == set(names) else list(specs.values())


def batches_of(data: Any, input_count: int | None, what: str) -> list[Any]:
    def is_array(value: Any) -> bool:
        return inputs.is_tensor(value) or isinstance(value, np.ndarray)

    is_arguments = isinstance(data, (list, tuple)) and len(data) == input_count and all(map(is_array, data))
    if is_array(data) or isinstance(data, Mapping) or is_arguments:
        return [data]
    batches = list(islice(data, MOST_BATCHES + 1)) if isinstance(data, Iterable) and not isinstance(data, str) else []
    if not 0 < len(batches) <= MOST_BATCHES:
        raise BuildError(f"{what} takes from 1 to {MOST_BATCHES:,} batches, in a list or any other iterable.")
    return batches
