"""An engine or a graph as a function of arrays, for the check."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, Sequence

from ..errors import InputError
from ..foreign import Arrays
from ..runtime import driver, tensorrt
from ..runtime.engine import Engine
from ..runtime.results import unpack
from ..runtime.signature import GUARD_OUTPUTS
from .check.comparison import Run
from .onnx.evaluate import Evaluator
from .onnx.source import Source


class CannotRun(Exception):
    """A graph does not run on the CPU at all, as with a plugin's operator."""


def graph_runner(graph: Source) -> Run:
    """Runs a graph on the CPU. Once it has run, a failure is put down to the inputs."""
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
    """Returns the engine with each set of kernels that will serve. `stack` closes the copies that this takes.

    For a range of shapes, TensorRT-RTX starts on fallback kernels, and goes on to ones compiled for each shape.
    """
    if not (tensorrt.is_rtx() and any(engine.signature.profiles) and driver.has_gpu()):
        return [engine]
    return [stack.enter_context(engine.copy(graphs=False, specialization=kind)) for kind in ("eager", "none")]


def engine_runner(engine: Engine, input_names: Sequence[str], output_names: Sequence[str]) -> Run:
    """Calls an engine with a source's arrays, and orders its results as the source's: by name, where names agree."""
    takes, gives = [spec.name for spec in engine.inputs], [spec.name for spec in engine.outputs]

    def run(arrays: Arrays) -> list[Any]:
        results = unpack(engine(dict(zip(input_names, arrays))) if set(takes) == set(input_names) else engine(*arrays))
        if len(gives) == len(output_names) and set(gives) != set(output_names):
            return results
        return list(map(dict(zip(gives, results)).get, output_names))

    return run
