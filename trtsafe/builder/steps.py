"""A build's steps, in order: from an ONNX graph to an engine that agrees with its original."""

from __future__ import annotations

import json
import warnings
from contextlib import suppress

from ..errors import BuildError, EngineError
from ..runtime import cache
from ..runtime.engine import Engine
from ..runtime.results import Check
from . import fp32, precision
from .attempt import Attempt
from .blueprint import Blueprint
from .check.inputs import Case, is_constant, is_within, numbered, propose, with_shorter_lengths
from .check.rule import Rule
from .explanation import explain
from .onnx import repair
from .runners import graph_runner
from .settings import Settings
from .transient import as_transient


class TooImprecise(BuildError):
    """An engine is too far off in its precision. Building it in pieces would only split the error."""


def build_engine(blueprint: Blueprint) -> Engine:
    """Takes a checked plan from the cache, or else makes one."""
    engine = _remembered(blueprint) or _built_and_checked(blueprint)
    for note in engine.check.notes:
        warnings.warn(f"trtsafe: {blueprint.source.label}: {note}", RuntimeWarning, stacklevel=4)
    return engine


def _built_and_checked(blueprint: Blueprint) -> Engine:
    """Proposes the cases, builds and checks, refuses a wrong engine, and caches the verdict on a right one."""
    cases = _cases(blueprint) if blueprint.job.check else []
    if blueprint.rule.precision == "int8":
        cases = _for_int8(blueprint, cases)
    attempt, verdict, faults = fp32.choose(blueprint, cases)
    if faults:
        is_imprecise = blueprint.rule.precision != "fp32" and not faults[0].is_refusal
        raise (TooImprecise if is_imprecise else BuildError)(explain(faults[0], attempt))
    report = verdict.report(blueprint.rule, "engine" if blueprint.gpu else "graph") if verdict else Check()
    report = report._replace(kept_fp32=repair.in_users_words(blueprint.source, attempt.repaired))
    _remember(attempt, report)
    return _engine_of(attempt, report)


def _engine_of(attempt: Attempt, report: Check) -> Engine:
    engine = attempt.engine()
    engine.check, attempt.blueprint.job.plan_name = report, attempt.name
    return engine


def _cases(blueprint: Blueprint) -> list[Case]:
    """Proposes the cases. Calibration data stands in for examples that are missing or constant."""
    original, profiles = blueprint.original, blueprint.profiles
    specs = [spec._replace(rows=blueprint.source.table_rows.get(spec.name)) for spec in blueprint.specs]
    given = numbered(original.batches, "on the examples")
    if blueprint.batches and all(is_constant(specs, batch) for batch in original.batches):
        given["on the calibration data"] = blueprint.batches[0]
    cases = propose(specs, profiles, given, original.checks_sizes)
    sized = [case for case in cases if case.shapes]
    if original.sweep and sized:
        checked = [[array.shape for array in original.batches[0]], *(case.shapes or () for case in sized)]
        cases += [sized[0].at(shapes, is_promised=False) for shapes in original.sweep.unusual_shapes(profiles, checked)]
    if original.batches and blueprint.source.has_packed_sequences():
        cases.append(with_shorter_lengths(specs, original.batches[0]))
    return [case for case in cases if case.shapes or is_within(specs, profiles, case.values)]


def _for_int8(blueprint: Blueprint, cases: list[Case]) -> list[Case]:
    """Keeps int8 to real values, as it knows only those. The export is checked on the others, in its own precision."""
    source, original = blueprint.source, blueprint.original
    if original.blame and any(case.roles for case in cases):
        blueprint.require_readable()
        rule = Rule(precision.loosest(source, Settings()))
        with original.running() as reference:
            original.blame([case for case in cases if case.roles], graph_runner(source), reference, rule)
    return [case if case.is_made_up else case.repeated() for case in cases if not case.is_optional]


def _verdict_name(blueprint: Blueprint) -> str:
    original = blueprint.original
    given = (array.tobytes() + repr(array.shape).encode() for batch in original.batches for array in batch)
    terms = repr((blueprint.key, blueprint.rule, original.checks_sizes)).encode()
    return cache.key(None, [terms, original.identity, *given]) + ".verdict"


def _remember(attempt: Attempt, report: Check) -> None:
    fp32.remember(attempt)
    if attempt.blueprint.key and report and not as_transient(BuildError(*report.notes)):
        cache.write(_verdict_name(attempt.blueprint), json.dumps([sorted(attempt.repaired), report]).encode())


def _remembered(blueprint: Blueprint) -> Engine | None:
    """Loads the engine that has passed the check on this data before, if its plan is still there and still loads."""
    content = cache.read(_verdict_name(blueprint)) if blueprint.key and blueprint.job.check else None
    if not content:
        return None
    repaired, (ran, tolerance, errors, kept, notes) = json.loads(content)
    attempt = Attempt(blueprint, set(repaired))
    with suppress(EngineError):
        if attempt.is_cached:
            engine = _engine_of(attempt, Check(ran, tolerance, errors, tuple(kept), tuple(notes)))
            if blueprint.gpu:
                engine.open()
            return engine
    return None
