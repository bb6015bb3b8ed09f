"""Explains why an engine is refused, with the first layer that goes wrong."""

from __future__ import annotations

from contextlib import ExitStack, suppress

from ..foreign import Arrays, NodeProto
from .candidate import PROBE, Candidate
from .check.comparison import Fault
from .check.rule import GAIN
from .onnx import graphs, repair

_MOST_WATCHED = 400  # intermediate values that are marked as outputs, to find the first wrong layer
_ADVICE = {
    "fp16": 'Try keep_fp32= on it and on what leads up to it, or precision="bf16" or "fp32".',
    "bf16": 'bf16 keeps about 3 digits. Try keep_fp32=, or precision="fp32".',
    "int8": "Calibrate on data like the examples, keep sensitive layers in fp32 with keep_fp32=, or use fp16.",
    "fp32": "TensorRT computes it differently from the model. Use other operators, or try a later TensorRT.",
}


def explain(fault: Fault, candidate: Candidate) -> str:
    """Writes the message for an engine that is refused."""
    source, precision = candidate.context.source, candidate.context.rule.precision
    lines = [f"The {precision} engine for {source.label} is wrong {fault.case.where}: {fault.message}"]
    if candidate.repaired:
        lines.append(
            f"Keeping {', '.join(repair.user_facing_names(source, candidate.repaired)[:6])} in fp32 did not help."
        )
    if fault.case.is_synthetic and not fault.case.is_optional:
        lines.append("Those values are random, as the examples are missing or constant. Real ones may well pass.")
    with suppress(Exception):  # the error stands even if the layer cannot be found
        node = None if fault.is_refusal else _first_wrong_node(candidate, fault.case.arrays())
        lines += [f"The first layer that goes wrong is {source.describe(node)}."] if node else []
    return "\n".join([*lines, f"{_ADVICE[precision]} If the error is acceptable, raise tolerance=."])


def _first_wrong_node(candidate: Candidate, arrays: Arrays) -> NodeProto | None:
    """Builds once more with intermediate values as outputs, and returns the first node that differs."""
    context, source = candidate.context, candidate.context.source
    graph, types = source.model.graph, graphs.types(source.model)
    own = {value.name for value in graph.output}
    hidden = source.derived() - own
    inner = [name for node in graph.node for name in node.output if name in hidden and types.get(name)]
    inner = inner[:: len(inner) // _MOST_WATCHED + 1]
    helper = graphs.import_onnx().helper
    graph.output.extend(helper.make_tensor_value_info(name, types[name], None) for name in inner)
    try:
        with ExitStack() as stack:
            run = Candidate(context, candidate.repaired, PROBE).runners(stack)[0]
            seen = dict(zip((spec.name for spec in source.outputs), run(arrays)))
    finally:
        del graph.output[len(own) :]
    limits = context.rule.tolerance, context.rule.tolerance / GAIN  # an engine can be refused within the tolerance
    return next(filter(None, (repair.first_wrong_node(source, arrays, seen, limit) for limit in limits)), None)
