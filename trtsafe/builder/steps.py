"""A build's steps, in order: from an ONNX graph to an engine that agrees with its original."""

from __future__ import annotations

import json
import warnings
from contextlib import suppress
from typing import Sequence

from ..errors import BuildError, EngineError
from ..runtime.engine import Engine
from ..runtime.results import Check
from . import cache, fp32
from .attempt import Attempt, Unbuildable
from .blueprint import Blueprint
from .check.inputs import Case, is_within, propose
from .onnx import repair
from .runners import graph_runner


class TooImprecise(BuildError):
    """An engine is too far off in its precision. Building it in pieces would only split the error."""


def build_engine(blueprint: Blueprint) -> Engine:
    """Takes a checked plan from the cache, or else makes one."""
    engine = _remembered(blueprint)
    if engine is None:
        cases = _cases(blueprint) if blueprint.job.check else []
        repaired = fp32.from_the_start(blueprint, cases)
        try:
            attempt, report = _first_that_is_right(blueprint, repaired, cases)
        except Unbuildable:
            repaired |= fp32.lacking_in_tensorrt(blueprint)
            attempt, report = _first_that_is_right(blueprint, repaired, cases)
        _remember(attempt, report)
        engine = attempt.engine()
        engine.check = report
    for note in engine.check.notes:
        warnings.warn(f"trtsafe: {blueprint.source.label}: {note}", RuntimeWarning, stacklevel=4)
    return engine


def _first_that_is_right(blueprint: Blueprint, repaired: set[str], cases: Sequence[Case]) -> tuple[Attempt, Check]:
    """Builds and checks, with ever more layers in fp32 for as long as that may help."""
    source, rule, attempt = blueprint.source, blueprint.rule, Attempt(blueprint, repaired)
    report = Check()
    if blueprint.job.check:
        verdict = attempt.verdict(cases)
        if verdict.faults and blueprint.original.blame:
            with blueprint.original.running() as reference:
                blueprint.original.blame(verdict.faults, graph_runner(source), reference, rule)
        overflowing = fp32.beyond_fp16(blueprint, verdict.faults)
        for nodes in (*overflowing, *fp32.last_resorts(blueprint)) if verdict.faults else ():
            if verdict.faults and not nodes <= attempt.kept:
                attempt = Attempt(blueprint, attempt.repaired | nodes)
                verdict = attempt.verdict(cases)
        # What fp16 cannot hold of values that we made up says nothing about the user's.
        for fault in (fault for fault in verdict.faults if not (fault.case.is_made_up and overflowing)):
            kind = BuildError if rule.precision == "fp32" or fault.is_refusal else TooImprecise
            raise kind(fp32.explain(fault, attempt))
        report = verdict.report(rule, "engine" if blueprint.gpu else "graph")
    attempt.plan()
    return attempt, report._replace(kept_fp32=repair.in_users_words(source, attempt.repaired))


def _cases(blueprint: Blueprint) -> list[Case]:
    original, specs, profiles = blueprint.original, blueprint.specs, blueprint.profiles
    first = "on the examples" if original.batches else "on the calibration data"
    cases = propose(specs, profiles, original.batches or blueprint.batches[:1], first, original.checks_sizes)
    cases = [case for case in cases if case.shapes or is_within(specs, profiles, case.values)]
    # int8 knows only the range that it was calibrated on.
    return [case for case in cases if not (case.is_made_up and blueprint.rule.precision == "int8")]


def _verdict_name(blueprint: Blueprint) -> str:
    original = blueprint.original
    given = (array.tobytes() + repr(array.shape).encode() for batch in original.batches for array in batch)
    terms = repr((blueprint.key, blueprint.rule, original.checks_sizes)).encode()
    return cache.key(None, [terms, original.identity, *given]) + ".verdict"


def _remember(attempt: Attempt, report: Check) -> None:
    fp32.remember(attempt)
    if attempt.blueprint.key and report:
        cache.write(_verdict_name(attempt.blueprint), json.dumps([sorted(attempt.repaired), report]).encode())


def _remembered(blueprint: Blueprint) -> Engine | None:
    """The engine that has passed the check on this data before, if its plan is still there and still loads."""
    content = cache.read(_verdict_name(blueprint)) if blueprint.key and blueprint.job.check else None
    if not content:
        return None
    repaired, (ran, tolerance, errors, kept, notes) = json.loads(content)
    attempt = Attempt(blueprint, set(repaired))
    with suppress(EngineError):
        if attempt.is_cached:
            engine = attempt.engine()
            engine.check = Check(ran, tolerance, errors, tuple(kept), tuple(notes))
            if blueprint.gpu:
                engine.open()
            return engine
    return None
