"""Finds the layers that have to stay in fp32, and explains an engine that is wrong all the same."""

from __future__ import annotations

import json
from contextlib import ExitStack, suppress
from typing import Any, Sequence

from ..errors import BuildError
from . import cache, precision
from .attempt import Attempt
from .blueprint import Blueprint
from .check.driver import Fault, check
from .check.inputs import Case
from .check.rule import GAIN
from .onnx import graphs, repair, typed
from .runners import CannotRun, graph_runner

_MOST_WATCHED = 400  # values that a build to find the wrong layer returns
_ADVICE = {
    "fp16": 'Try keep_fp32= on it and on what leads up to it, or precision="bf16" or "fp32".',
    "bf16": 'bf16 keeps about 3 digits. Try keep_fp32=, or precision="fp32".',
    "int8": "Calibrate on data like the examples, keep sensitive layers in fp32 with keep_fp32=, or use fp16.",
    "fp32": "TensorRT computes it otherwise than the source. Spell it in other operators, or try a later TensorRT.",
}


def from_the_start(blueprint: Blueprint, cases: Sequence[Case]) -> set[str]:
    """The nodes for the first attempt: those that this graph has needed before, or that overflow on the CPU.

    With flags, TensorRT may hide an overflow by running all in fp32, slowly. So there the check alone would not tell.
    """
    source = blueprint.source
    remembered = cache.read(_name_of_kept(blueprint)) if blueprint.key else None
    if remembered:
        return {source.model.graph.node[place].name for place in json.loads(remembered)}
    if not (cases and _can_repair(blueprint)) or precision.is_strongly_typed(source):
        return set()
    run = graph_runner(typed.narrowed(source, "fp16", blueprint.wanted, blueprint.folder))
    with blueprint.original.running() as reference, suppress(CannotRun):
        faults = check(run, reference, cases[:1], [spec.name for spec in source.outputs], blueprint.rule).faults
        return next(iter(beyond_fp16(blueprint, faults)), set())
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


def beyond_fp16(blueprint: Blueprint, faults: Sequence[Fault]) -> list[set[str]]:
    """Ever larger sets of the nodes that overflow, underflow or cancel on the faulty cases."""
    if not faults or not _can_repair(blueprint):
        return []
    batches = (fault.case.arrays() for fault in sorted(faults, key=lambda fault: fault.case.is_made_up)[:3])
    try:
        return repair.attempts(blueprint.source, batches)
    except Exception:  # it cannot run outside TensorRT
        return []


def last_resorts(blueprint: Blueprint) -> list[set[str]]:
    """What to keep where no layer shows the cause."""
    return [repair.all_but_products(blueprint.source)] if _can_repair(blueprint) else []


def lacking_in_tensorrt(blueprint: Blueprint) -> set[str]:
    """The nodes of each operator that TensorRT does not have in this precision. Quick builds find those, by halves.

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
        for half in filter(None, (group[::2], group[1::2])):
            try:
                Attempt(blueprint, all_but(accepted + half), is_a_probe=True).compiled()
                accepted += half
            except BuildError:
                pending += [half] if len(half) > 1 else []
    return all_but(accepted)


def explain(fault: Fault, attempt: Attempt) -> str:
    """The message for an engine that is refused."""
    source, precision = attempt.blueprint.source, attempt.blueprint.rule.precision
    lines = [f"The {precision} engine for {source.label} is wrong {fault.case.where}: {fault.words}"]
    if attempt.repaired:
        lines.append(f"Keeping {', '.join(repair.in_users_words(source, attempt.repaired)[:6])} in fp32 did not help.")
    with suppress(Exception):  # the fault stands, with or without its place
        node = None if fault.is_refusal else _first_wrong_node(attempt, fault.case.arrays())
        lines += [f"The first layer that goes wrong is {source.describe(node)}."] if node else []
    return "\n".join([*lines, f"{_ADVICE[precision]} If the error is acceptable, raise tolerance=."])


def _first_wrong_node(attempt: Attempt, arrays: Sequence[Any]) -> Any:
    """Builds once more, with the values inside as further outputs."""
    blueprint, source = attempt.blueprint, attempt.blueprint.source
    graph, types = source.model.graph, graphs.types(source.model)
    own, derived = {value.name for value in graph.output}, source.derived()
    inner = [name for node in graph.node for name in node.output if name in derived - own and types.get(name)]
    inner = inner[:: len(inner) // _MOST_WATCHED + 1]
    helper = graphs.import_onnx().helper
    graph.output.extend(helper.make_tensor_value_info(name, types[name], None) for name in inner)
    try:
        with ExitStack() as stack:
            run = Attempt(blueprint, attempt.repaired, is_a_probe=True).runner(stack)
            seen = dict(zip((value.name for value in graph.output), run(arrays)))
    finally:
        del graph.output[len(own) :]
    limits = blueprint.rule.tolerance, blueprint.rule.tolerance / GAIN  # an engine can be refused within the tolerance
    return next(filter(None, (repair.first_wrong_node(source, arrays, seen, limit) for limit in limits)), None)
