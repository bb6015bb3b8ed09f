"""Chooses the layers that have to stay in fp32."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import NamedTuple, Sequence

from ..errors import BuildError
from ..runtime import cache
from .candidate import PROBE, Candidate, Unbuildable
from .check.cases import Case
from .check.comparison import Fault, Verdict, check
from .check.runners import CannotRun, graph_runner
from .context import BuildContext
from .onnx import half, repair
from .plan import precision
from .transient import raise_if_transient


class Outcome(NamedTuple):
    """The last candidate of a build, and what the check has found in it."""

    candidate: Candidate
    verdict: Verdict | None  # None without a check
    faults: list[Fault]  # those for which the engine has to be refused


def choose(context: BuildContext, cases: Sequence[Case]) -> Outcome:
    """Builds with as few layers in fp32 as possible. An outcome without faults has its plan."""
    repaired = _initial_fp32_nodes(context, cases)
    try:
        return _repair(Candidate(context, repaired), cases)
    except Unbuildable:
        return _repair(Candidate(context, repaired | _lacking_in_tensorrt(context)), cases)


def _repair(candidate: Candidate, cases: Sequence[Case]) -> Outcome:
    """Checks a candidate, and then others with more and more layers in fp32, for as long as that may help."""
    context, faults = candidate.context, []
    verdict = candidate.verdict(cases) if context.config.check else None
    if verdict and verdict.faults:
        if context.reference_model.check_export:
            with context.reference_model.running() as reference:
                failed = [fault.case for fault in verdict.faults]
                context.reference_model.check_export(failed, graph_runner(context.source), reference, context.rule)
        overflowing = _beyond_fp16(context, verdict.faults)
        last_resorts = [repair.all_but_matmuls(context.source)] if _can_repair(context) else []
        for nodes in (*overflowing, *last_resorts):
            if verdict.faults and not nodes <= candidate.kept:
                candidate = Candidate(context, candidate.repaired | nodes)
                verdict = candidate.verdict(cases)
        # An fp16 overflow on synthetic values says nothing about the user's data.
        faults = [fault for fault in verdict.faults if not (fault.case.is_optional and overflowing)]
    if not faults:
        candidate.plan()
    return Outcome(candidate, verdict, faults)


def _initial_fp32_nodes(context: BuildContext, cases: Sequence[Case]) -> set[str]:
    """Returns the first candidate's fp32 nodes: those that this graph has needed before, or that overflow on the CPU.

    With precision flags, TensorRT may hide an overflow by running everything in fp32, slowly. The check alone would
    miss that.
    """
    source = context.source
    remembered = cache.read(_name_of_kept(context)) if context.key else None
    if remembered:
        return {source.model.graph.node[position].name for position in json.loads(remembered)}
    if not (cases and _can_repair(context)) or precision.is_strongly_typed(source):
        return set()
    context.require_readable()
    run = graph_runner(half.narrowed(source, "fp16", context.wanted, context.folder))
    with context.reference_model.running() as reference, suppress(CannotRun):
        faults = check(run, reference, cases[:1], [spec.name for spec in source.outputs], context.rule).faults
        return next(iter(_beyond_fp16(context, faults)), set())
    return set()


def remember(candidate: Candidate) -> None:
    """Caches which nodes a candidate has kept in fp32, for the next build of this graph with any weights."""
    context = candidate.context
    if context.key and context.config.precision in ("fp16", "bf16"):
        cache.write(_name_of_kept(context), json.dumps(context.source.positions_of(candidate.repaired)).encode())


def _name_of_kept(context: BuildContext) -> str:
    terms = context.key_for_any_weights(context.source, context.wanted), context.config.check, context.rule
    return cache.key(None, [repr(terms).encode()]) + ".kept"


def _can_repair(context: BuildContext) -> bool:
    return context.config.precision == "fp16" and not context.source.float_types() & {"float16", "bfloat16"}


def _beyond_fp16(context: BuildContext, faults: Sequence[Fault]) -> list[set[str]]:
    """Finds ever larger sets of the nodes that overflow, underflow or cancel on the faulty cases."""
    if not faults or not _can_repair(context):
        return []
    batches = (fault.case.arrays() for fault in sorted(faults, key=lambda fault: fault.case.is_synthetic)[:3])
    try:
        return repair.candidates(context.source, batches)
    except Exception as error:  # it cannot run outside TensorRT
        raise_if_transient(error)
        return []


def _lacking_in_tensorrt(context: BuildContext) -> set[str]:
    """Finds the nodes whose operators TensorRT lacks in this precision, by bisecting with quick builds.

    It raises TensorRT's own error if the graph does not build in fp32 either.
    """
    nodes = context.source.model.graph.node

    def all_but(operators: Sequence[str]) -> set[str]:
        return {node.name for node in nodes if node.op_type not in operators}

    Candidate(context, all_but([]), PROBE).build()
    accepted: list[str] = []
    pending = [sorted({node.op_type for node in nodes})]
    while pending:
        group = pending.pop()
        for tried in filter(None, (group[::2], group[1::2])):
            try:
                Candidate(context, all_but(accepted + tried), PROBE).build()
                accepted += tried
            except BuildError as error:
                raise_if_transient(error)
                pending += [tried] if len(tried) > 1 else []
    return all_but(accepted)
