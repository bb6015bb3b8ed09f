"""`verify`: the check of `build`, for an engine that exists."""

from __future__ import annotations

import os
from contextlib import nullcontext
from typing import ContextManager, Iterable, NamedTuple

from ..builder.batches import batches_of, to_arrays, to_host
from ..builder.check.comparison import Reference, check
from ..builder.check.inputs import propose
from ..builder.check.rule import Rule
from ..builder.onnx.evaluate import GraphReference
from ..builder.onnx.source import Source, is_module
from ..builder.runners import engine_runner
from ..errors import BuildError, EngineError
from ..foreign import Array, Module
from ..kinds import Batch, Model, Path
from ..runtime.engine import Engine, load
from ..runtime.results import Check


class _Original(NamedTuple):
    """The model that an engine is held against, with the user's data as arrays."""

    label: str
    input_names: list[str]
    output_names: list[str]
    batches: list[list[Array]]
    running: ContextManager[Reference]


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
    given = batches_of(data, len(engine.inputs), "data")
    label, takes, gives, batches, running = (_open_module if is_module(model) else _open_graph)(model, given)
    specs = {spec.name: spec for spec in engine.inputs}
    if len(specs) != len(takes):
        raise EngineError(f"{label} takes {takes}, and the engine {list(specs)}.")
    if len(engine.outputs) != len(gives) and not {spec.name for spec in engine.outputs} <= set(gives):
        raise EngineError(f"{label} returns {gives}, and the engine {[spec.name for spec in engine.outputs]}.")
    in_order = [specs[name] for name in takes] if set(specs) == set(takes) else list(specs.values())
    rule = Rule(engine.signature.precision or "fp16", tolerance)
    cases = propose(in_order, engine.profiles, batches, "on batch 0")
    with running as reference:
        verdict = check(engine_runner(engine, takes, gives), reference, cases, gives, rule)
    for fault in verdict.faults:
        if not fault.case.is_made_up or rule.precision == "fp32":
            raise BuildError(f"The engine for {label} is wrong {fault.case.where}: {fault.words}")
    if any(case.is_given and case.where not in verdict.errors for case in cases):
        raise BuildError(f"{label} cannot be compared with the engine on this data. {' '.join(verdict.notes)}")
    engine.check = verdict.report(rule, "engine")
    return engine.check


def _open_module(module: Module, given: list[Batch]) -> _Original:
    """Runs a module once for its outputs' names, and refuses it if it keeps state."""
    from ..pytorch.export.steps import output_names_of, refuse_state
    from ..pytorch.export.subject import Subject

    subject = Subject(module, given[0])
    batches = [list(map(to_host, subject.tensors_of(batch))) for batch in given]
    gives = output_names_of(subject, batches[0])
    refuse_state(subject, batches[:1])
    return _Original(subject.label, subject.input_names, gives, batches, subject.running())


def _open_graph(model: Model, given: list[Batch]) -> _Original:
    source = Source.of(model)
    takes, gives = [spec.name for spec in source.inputs], [spec.name for spec in source.outputs]
    batches = [to_arrays(source.inputs, batch) for batch in given]
    return _Original(source.label, takes, gives, batches, nullcontext(GraphReference(source)))
