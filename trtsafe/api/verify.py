"""`verify`: runs `build`'s accuracy check on an existing engine."""

from __future__ import annotations

import os
from contextlib import ExitStack, nullcontext
from typing import TYPE_CHECKING, Any, ContextManager, Iterable, NamedTuple

from ..builder.check.cases import numbered, propose
from ..builder.check.comparison import Reference, Verdict, check
from ..builder.check.rule import Rule
from ..builder.check.runners import engine_runner, serving_variants
from ..builder.inputs.batches import batches_of, to_arrays, to_host
from ..builder.onnx.evaluate import GraphReference
from ..builder.onnx.source import Source, is_module
from ..errors import BuildError, EngineError
from ..foreign import Array
from ..kinds import Batch, Model, ModuleLike, Path
from ..runtime.engine import Engine, load
from ..runtime.results import Check

if TYPE_CHECKING:
    from ..pytorch.export.target import ExportTarget


class _Original(NamedTuple):
    """The reference model that an engine is compared with, and the user's data as arrays."""

    label: str
    input_names: list[str]
    output_names: list[str]
    batches: list[list[Array]]
    running: ContextManager[Reference]


def verify(
    engine: Engine | Path | ModuleLike, model: Model, data: Batch | Iterable[Batch], *, tolerance: float | None = None
) -> Check:
    """Checks an engine against its source, as `build` does, and raises `BuildError` if they disagree. Needs a GPU.

    Args:
        engine: An engine, the path of a saved one, or a `TRTModule`, torch2trt's own or ours.
        model: A torch module, or an ONNX path, bytes or `ModelProto`.
        data: One batch, given as `build`'s examples are, or an iterable of at most 1,000.
        tolerance: The relative error to allow. Default: that of the engine's precision, or fp16's if it is unknown.
    """
    if isinstance(engine, (str, os.PathLike)):
        with load(engine) as opened:
            return verify(opened, model, data, tolerance=tolerance)
    if not isinstance(engine, Engine):
        return _verify(*_open_converted(engine, model, data), tolerance)
    given = batches_of(data, len(engine.inputs), "data")
    if not is_module(model):
        return _verify(engine, _open_graph(model, given), tolerance)
    from ..pytorch.export.target import ExportTarget

    return _verify(engine, _open_module(ExportTarget(model, given[0]), given), tolerance)


def _verify(engine: Engine, original: _Original, tolerance: float | None) -> Check:
    label, takes, gives, batches, running = original
    specs = {spec.name: spec for spec in engine.inputs}
    if len(specs) != len(takes):
        raise EngineError(f"{label} takes {takes}, and the engine {list(specs)}.")
    if len(engine.outputs) != len(gives) and not _one_has_the_other({spec.name for spec in engine.outputs}, {*gives}):
        raise EngineError(f"{label} returns {gives}, and the engine {[spec.name for spec in engine.outputs]}.")
    in_order = [specs[name] for name in takes] if set(specs) == set(takes) else list(specs.values())
    rule, verdict = Rule(engine.signature.precision or "fp16", tolerance), Verdict({}, [], [])
    cases = propose(in_order, engine.profiles, numbered(batches, "on batch 0"))
    with running as reference, ExitStack() as stack:
        for run in (engine_runner(variant, takes, gives) for variant in serving_variants(engine, stack)):
            check(run, reference, [case for case in cases if not case.shapes], gives, rule, verdict)
            # If the precision cannot hold synthetic values at the data's shapes, a mismatch at other shapes means
            # nothing.
            lacks_range = rule.precision != "fp32" and any(fault.case.is_optional for fault in verdict.faults)
            resized = [case.repeated() if lacks_range else case for case in cases if case.shapes]
            check(run, reference, resized, gives, rule, verdict)
    for fault in verdict.faults:
        if not (fault.case.is_optional and lacks_range):
            raise BuildError(f"The engine for {label} is wrong {fault.case.where}: {fault.message}")
    has_skipped = any(case.is_given and not case.is_constant and case.where not in verdict.errors for case in cases)
    if has_skipped or not verdict.errors:
        raise BuildError(f"{label} cannot be compared with the engine on this data. {' '.join(verdict.notes)}")
    engine.check = verdict.report(rule, "engine")
    return engine.check


def _one_has_the_other(names: set[str], others: set[str]) -> bool:
    return names <= others or others <= names


def _open_converted(module: ModuleLike, model: Model, data: Any) -> tuple[Engine, _Original]:
    """Returns a `TRTModule`'s engine, and the model with its tensors in that module's order and under its names."""
    from ..pytorch.report import is_trt_module
    from ..torch2trt.arguments import InCheckpointOrder
    from ..torch2trt.module import wrap

    if not is_trt_module(module):
        raise EngineError(
            f"verify() takes an engine, a plan's path or a TRTModule, not {type(module).__name__}. For a compiled "
            "module, take the engine from trtsafe.engines()."
        )
    converted = wrap(module)
    engine, (takes, gives) = converted.required_runner(), converted.tensor_names()
    is_one_call = isinstance(data, (list, tuple)) and converted.could_take(data)
    given = [data] if is_one_call else batches_of(data, len(takes), "data")
    if not callable(model):
        return engine, _open_graph(model, given)
    original = _open_module(InCheckpointOrder(model, given[0]), given)
    if (len(original.input_names), len(original.output_names)) != (len(takes), len(gives)):
        raise EngineError(
            f"{original.label} takes {len(original.input_names)} tensors and returns {len(original.output_names)}, "
            f"and the TRTModule takes {takes} and returns {gives}."
        )
    return engine, original._replace(input_names=takes, output_names=gives)


def _open_module(target: ExportTarget, given: list[Batch]) -> _Original:
    """Runs a module once for its outputs' names, and refuses it if it keeps state."""
    from ..pytorch.export.effects import find_effects
    from ..pytorch.export.steps import output_names_of

    batches = [list(map(to_host, target.tensors_of(batch))) for batch in given]
    gives = output_names_of(target, batches[0])
    find_effects(target, batches[:1]).require_repeatable(target.label)
    return _Original(target.label, target.input_names, gives, batches, target.running())


def _open_graph(model: Model, given: list[Batch]) -> _Original:
    source = Source.of(model)
    takes, gives = [spec.name for spec in source.inputs], [spec.name for spec in source.outputs]
    batches = [to_arrays(source.inputs, batch) for batch in given]
    return _Original(source.label, takes, gives, batches, nullcontext(GraphReference(source)))
