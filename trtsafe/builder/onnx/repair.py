"""Finds the layers that overflow or lose accuracy in fp16, from the values that flow through them."""

from __future__ import annotations

from typing import Collection, Iterable

import numpy as np

from ...foreign import Array, Arrays, NodeProto
from ..check.rule import Rule
from . import graphs
from .evaluate import Evaluator
from .half import LARGEST_HALF, is_beyond_fp16
from .source import Source

_MASKED = -1e4  # a value this low only has to stay low
# For each candidate: the error that one node may add, and how near to overflow a cheap node and a matmul may come.
_ATTEMPTS = ((1e-2, 0.25, 1.0), (2e-3, 0.05, 0.25))


def candidates(source: Source, batches: Iterable[Arrays]) -> list[set[str]]:
    """Finds ever larger sets of nodes to keep in fp32.

    Each node is tried in fp16 on the exact values of its inputs. That finds overflow, underflow and cancellation alike,
    at the node that causes it, and leaves alone a huge value that does no harm, such as an attention mask's.
    """
    evaluator, graph = Evaluator(source), source.model.graph
    derived = source.derived()
    found: list[set[str]] = [set() for _ in _ATTEMPTS]
    makers = {name: node for node in graph.node for name in node.output}

    def try_in_fp16(node: NodeProto, inputs: Arrays, outputs: Arrays) -> None:
        if derived.isdisjoint(node.input) or graphs.subgraphs(node) or not any(map(graphs.is_fp32, inputs)):
            return
        floats = [value for value in (*inputs, *outputs) if graphs.is_fp32(value) and value.size]
        error, peak = _error_in_fp16(evaluator, node, inputs, outputs, floats), _peak(floats)
        for nodes, (allowed, cheap, costly) in zip(found, _ATTEMPTS):
            if error > allowed or peak > LARGEST_HALF * (costly if node.op_type in graphs.PRODUCTS else cheap):
                nodes.add(node.name)
            if error > allowed and np.isfinite(error):  # digits were lost before it, when its inputs were rounded
                lost = (makers[name] for name in node.input if name in makers and name in derived)
                nodes.update(maker.name for maker in lost)

    for arrays in batches:
        evaluator(arrays, try_in_fp16)
    widened = [_with_same_class(source, nodes) for nodes in found]
    return [nodes for index, nodes in enumerate(widened) if nodes and nodes not in widened[:index]]


def _error_in_fp16(evaluator: Evaluator, node: NodeProto, inputs: Arrays, outputs: Arrays, floats: Arrays) -> float:
    """Measures the relative error that fp16 adds at one node. `floats` are its fp32 inputs and outputs."""
    if node.op_type in ("Shape", "Size") or not all(map(graphs.is_fp32, outputs[:1])):
        # An argmax may flip at any precision, so only an overflow counts.
        overflows = node.op_type != "Shape" and any(map(is_beyond_fp16, floats)) and _peak(floats) > LARGEST_HALF
        return np.inf if overflows else 0.0
    narrow_count = 1 if node.op_type == "Resize" else len(inputs)  # its scales stay in fp32
    halves = [_half(value) if graphs.is_fp32(value) else value for value in inputs[:narrow_count]]
    return _local_error(evaluator.compute(node, [*halves, *inputs[narrow_count:]])[0], outputs[0])


def all_but_matmuls(source: Source) -> set[str]:
    """Returns all nodes except the matmuls with weights.

    That avoids TensorRT's own errors, as in its fused attention.
    """
    graph = source.model.graph
    derived = source.derived()
    return {
        node.name for node in graph.node if node.op_type not in graphs.PRODUCTS or derived.issuperset(node.input[:2])
    }


def _half(values: Array) -> Array:
    """Rounds to fp16. A finite scalar is kept from minus infinity, as a mask's is in the converted graph."""
    clamped = np.maximum(values, -LARGEST_HALF) if values.size == 1 else values
    return np.where(np.isinf(values), values, clamped).astype(np.float16)


def _peak(arrays: Arrays) -> float:
    """Returns the largest magnitude, ignoring an attention mask's values."""
    peaks = (np.abs(array[np.isfinite(array) & (array > -1e8) & (array != _MASKED)]).max(initial=0) for array in arrays)
    return float(max(peaks, default=0))


def _local_error(half: Array, exact: Array) -> float:
    half = np.where((exact <= -1e8) & (half <= _MASKED), exact, half.astype(np.float32))
    finite = np.isfinite(exact) & (exact > -1e8)
    if (~np.isfinite(half) & np.isfinite(exact)).any():
        return np.inf
    off, size = (np.linalg.norm(values[finite].astype(np.float64)) for values in (half - exact, exact))
    return float(off / size) if size else 0.0


def _with_same_class(source: Source, names: set[str]) -> set[str]:
    """Adds the rest of each small layer, and the other layers of its class.

    Other data may make those overflow, and they cost little in fp32.
    """
    members: dict[str, list[NodeProto]] = {}
    for node in source.model.graph.node:
        members.setdefault(source.owner(node), []).append(node)
    parents = {path.rpartition(".")[0] for path in source.classes}
    small = {
        path: source.classes.get(path, path)
        for path, nodes in members.items()
        if path and path not in parents and not any(node.op_type in graphs.PRODUCTS for node in nodes)
    }
    kinds = {kind for path, kind in small.items() if any(node.name in names for node in members[path])}
    return names | {node.name for path, kind in small.items() if kind in kinds for node in members[path]}


def user_facing_names(source: Source, names: Collection[str]) -> tuple[str, ...]:
    """Names nodes as `keep_fp32` entries, by their submodule where all of its nodes are included."""
    graph = source.model.graph
    derived = source.derived()
    nodes = [node for node in graph.node if node.output[0] in derived]
    partly = {path for node in nodes if node.name not in names for path in source.owners(node)}
    owners = ((source.owner(node), node.name) for node in nodes if node.name in names)
    return tuple(
        dict.fromkeys(owner if owner and owner not in partly else source.plain_name(name) for owner, name in owners)
    )


def first_wrong_node(source: Source, arrays: Arrays, seen: dict[str, Array], tolerance: float) -> NodeProto | None:
    """Finds the first node whose output differs from the engine's. `seen` holds those by name."""
    wrong: list[NodeProto] = []

    def compare(node: NodeProto, _: Arrays, outputs: Arrays) -> None:
        for name, exact in zip(node.output, outputs):
            if not wrong and name in seen and graphs.is_fp32(exact):
                got = np.asarray(seen[name])
                if got.shape != exact.shape or _local_error(got, exact) > tolerance:
                    wrong.append(node)
            elif not wrong and name in seen and Rule("fp32", 10 * tolerance).judge(seen[name], exact).fault:
                wrong.append(node)

    Evaluator(source)(arrays, compare)
    return wrong[0] if wrong else None
