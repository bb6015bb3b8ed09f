"""Chooses the layers that have to stay in fp32."""

from __future__ import annotations

import json
from contextlib import suppress
from typing import NamedTuple, Sequence

from ..errors import BuildError
from ..runtime import cache
from . import precision
from .attempt import Attempt, Unbuildable
from .blueprint import Blueprint
from .check.comparison import Fault, Verdict, check
from .check.inputs import Case
from .onnx import half, repair
from .runners import CannotRun, graph_runner
from .transient import raise_if_transient


class Outcome(NamedTuple):
    """The last attempt of a build, and what the check has found in it."""

    attempt: Attempt
    verdict: Verdict | None  # None without a check
    faults: list[Fault]  # those for which the engine has to be refused


def choose(blueprint: Blueprint, cases: Sequence[Case]) -> Outcome:
    """Builds with as few layers in fp32 as will do. An outcome without faults has its plan."""
    repaired = _from_the_start(blueprint, cases)
    try:
        return _repair(Attempt(blueprint, repaired), cases)
    except Unbuildable:
        return _repair(Attempt(blueprint, repaired | _lacking_in_tensorrt(blueprint)), cases)


def _repair(attempt: Attempt, cases: Sequence[Case]) -> Outcome:
    """Checks an attempt, and then others with ever more layers in fp32, for as long as that may help."""
    blueprint, faults = attempt.blueprint, []
    verdict = attempt.verdict(cases) if blueprint.job.check else None
    if verdict and verdict.faults:
        if blueprint.original.blame:
            with blueprint.original.running() as reference:
                failed = [fault.case for fault in verdict.faults]
                blueprint.original.blame(failed, graph_runner(blueprint.source), reference, blueprint.rule)
        overflowing = _beyond_fp16(blueprint, verdict.faults)
        last_resorts = [repair.all_but_products(blueprint.source)] if _can_repair(blueprint) else []
        for nodes in (*overflowing, *last_resorts):
            if verdict.faults and not nodes <= attempt.kept:
                attempt = Attempt(blueprint, attempt.repaired | nodes)
                verdict = attempt.verdict(cases)
        # What fp16 cannot hold of values that we made up says nothing about the user's.
        faults = [fault for fault in verdict.faults if not (fault.case.is_optional and overflowing)]
    if not faults:
        attempt.plan()
    return Outcome(attempt, verdict, faults)


def _from_the_start(blueprint: Blueprint, cases: Sequence[Case]) -> set[str]:
    """Returns the nodes for the first attempt: those that this graph has needed before, or that overflow on the CPU.

    With flags, TensorRT may hide an overflow by running all in fp32, slowly. So there the check alone would not tell.
    """
    source = blueprint.source
    remembered = cache.read(_name_of_kept(blueprint)) if blueprint.key else None
    if remembered:
        return {source.model.graph.node[place].name for place in json.loads(remembered)}
    if not (cases and _can_repair(blueprint)) or precision.is_strongly_typed(source):
        return set()
    blueprint.require_readable()
    run = graph_runner(half.narrowed(source, "fp16", blueprint.wanted, blueprint.folder))
    with blueprint.original.running() as reference, suppress(CannotRun):
        faults = check(run, reference, cases[:1], [spec.name for spec in source.outputs], blueprint.rule).faults
        return next(iter(_beyond_fp16(blueprint, faults)), set())
    return set()


def remember(attempt: Attempt) -> None:
    """Notes what an attempt has kept in fp32, for the next build of this graph, with any weights."""
    blueprint = attempt.blueprint
    if blueprint.key and blueprint.settings.precision in ("fp16", "bf16"):
        cache.write(_name_of_kept(blueprint), json.dumps(blueprint.source.places_of(attempt.repaired)).encode())


def _name_of_kept(blueprint: Blueprint) -> str:
    terms = blueprint.key_for_any_weights(blueprint.source, blueprint.wanted), blueprint.job.check, blueprint.rule
    return cache.key(None, [repr(terms).encode()]) + ".kept"


def _can_repair(blueprint: Blueprint) -> bool:
    return blueprint.settings.precision == "fp16" and not blueprint.source.float_types() & {"float16", "bfloat16"}


def _beyond_fp16(blueprint: Blueprint, faults: Sequence[Fault]) -> list[set[str]]:
    """Finds ever larger sets of the nodes that overflow, underflow or cancel on the faulty cases."""
    if not faults or not _can_repair(blueprint):
        return []
    batches = (fault.case.arrays() for fault in sorted(faults, key=lambda fault: fault.case.is_made_up)[:3])
    try:
        return repair.attempts(blueprint.source, batches)
    except Exception as error:  # it cannot run outside TensorRT
        raise_if_transient(error)
        return []


def _lacking_in_tensorrt(blueprint: Blueprint) -> set[str]:
    """Finds the nodes of each operator that TensorRT lacks in this precision, by quick builds of halves.

    Raises TensorRT's own error if it does not build the graph in fp32 either.
    """
    nodes = blueprint.source.model.graph.node

    def all_but(operators: Sequence[str]) -> set[str]:
        return {node.name for node in nodes if node.op_type not in operators}

    Attempt(blueprint, all_but([]), is_a_probe=True).compiled()
    accepted: list[str] = []
    pending = [sorted({node.op_type for node in nodes})]
    while pending:
        group = pending.pop()
        for tried in filter(None, (group[::2], group[1::2])):
            try:
                Attempt(blueprint, all_but(accepted + tried), is_a_probe=True).compiled()
                accepted += tried
            except BuildError as error:
                raise_if_transient(error)
                pending += [tried] if len(tried) > 1 else []
    return all_but(accepted)
