"""An engine or a graph as a function of arrays, for the check."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, Sequence

from ...errors import InputError
from ...foreign import Arrays
from ...runtime import driver, tensorrt
from ...runtime.engine import Engine
from ...runtime.results import unpack
from ...runtime.signature import GUARD_OUTPUTS
from ..onnx.evaluate import Evaluator
from ..onnx.source import Source
from .comparison import Run


class CannotRun(Exception):
    """A graph cannot run on the CPU at all, as when it has a plugin's operator."""


def graph_runner(graph: Source) -> Run:
    """Returns a function that runs a graph on the CPU. After one successful run, a failure is blamed on the inputs."""
    evaluator, has_run = Evaluator(graph), False

    def run(arrays: Arrays) -> Sequence[Any]:
        nonlocal has_run
        try:
            results = evaluator(arrays)
        except Exception as error:
            kind = InputError if has_run else CannotRun
            raise kind(str(error).rpartition("Status Message:")[2].strip()[:300]) from error
        has_run = True
        return [result for result, value in zip(results, graph.model.graph.output) if value.name not in GUARD_OUTPUTS]

    return run


def serving_variants(engine: Engine, stack: ExitStack) -> list[Engine]:
    """Returns a copy of the engine for each set of kernels that it will use. `stack` closes the copies.

    For dynamic shapes, TensorRT-RTX starts on fallback kernels, and later switches to shape-specialized ones.
    """
    if not (tensorrt.is_rtx() and any(engine.signature.profiles) and driver.has_gpu()):
        return [engine]
    return [stack.enter_context(engine.copy(graphs=False, specialization=kind)) for kind in ("eager", "none")]


def engine_runner(engine: Engine, input_names: Sequence[str], output_names: Sequence[str]) -> Run:
    """Returns a function that calls an engine with arrays. It orders the results by `output_names` if those match."""
    takes, gives = [spec.name for spec in engine.inputs], [spec.name for spec in engine.outputs]

    def run(arrays: Arrays) -> list[Any]:
        results = unpack(engine(dict(zip(input_names, arrays))) if set(takes) == set(input_names) else engine(*arrays))
        if len(gives) == len(output_names) and set(gives) != set(output_names):
            return results
        return list(map(dict(zip(gives, results)).get, output_names))

    return run
