"""`benchmark`: the figures that trtexec reports, for engines and torch modules."""

from __future__ import annotations

import ctypes
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Mapping, Sequence, Union

import numpy as np

from .. import __version__
from ..builder.inputs.batches import to_arrays
from ..errors import InputError
from ..foreign import Array, Arrays
from ..kinds import Batch, ModuleLike, Path
from ..loader.checks import driver_cuda_version
from ..runtime import driver, tensorrt
from ..runtime.engine import Engine, load
from ..runtime.inputs import shapes_of
from ..runtime.memory import Memory
from ..runtime.signature import Shape, TensorSpec
from .events import Options, measure
from .inputs import GivenShapes, random_arrays
from .report import Report, Timings

_PROFILED_RUNS = 20
Contender = Union[Engine, Path, ModuleLike]


def benchmark(
    *subjects: Contender | Mapping[str, Contender] | Sequence[Contender],
    shapes: GivenShapes | None = None,
    inputs: Batch | None = None,
    seconds: float = 1.0,
    warm_up: float = 0.2,
    graphs: bool = True,
    transfers: bool = True,
    threads: int | None = None,
    layers: int = 0,
) -> Report:
    """Times engines, plan files and torch modules. A compiled module or a `TRTModule` is timed as it is called.

    A compiled module is first warmed up, and its builds are waited for.

    Args:
        subjects: What to time. One dict of them gives them names. A plain module gets the inputs of the first subject
            that holds an engine.
        shapes: For random inputs: each one's shape, by name or in order. Default: the first profile's opt shapes.
        inputs: One call's arguments, in place of random ones: a list, a dict by name, or a lone tensor. They are
            needed where no engine tells what the inputs are.
        seconds: How long to measure each.
        warm_up: How long to run each before.
        graphs: Whether engines and plan files replay CUDA graphs.
        transfers: Whether copies to and from the host count.
        threads: Also measures this many threads that call each engine with NumPy arrays.
        layers: Also lists this many of each engine's slowest layers.
    """
    if not 0 < seconds <= 3600 or not 0 <= warm_up <= 3600:
        raise InputError("seconds must be above 0, warm_up at least 0, and neither above 3600.")
    if not (threads is None or 1 <= threads <= 256) or layers < 0:
        raise InputError("threads must be from 1 to 256, and layers at least 0.")
    if shapes and inputs is not None:
        raise InputError("benchmark() takes shapes= or inputs=, not both.")
    options = Options(seconds, warm_up, graphs, transfers, threads, layers)
    with ExitStack() as stack:
        named = {
            name: stack.enter_context(load(subject)) if isinstance(subject, (str, os.PathLike)) else subject
            for name, subject in _named(subjects).items()
        }
        if not named:
            raise InputError("benchmark() needs something to time: an engine, a plan file or a torch module.")
        results, device = _time_all(named, shapes, inputs, options)
        cuda = ".".join(map(str, driver_cuda_version() or ()))
        versions = {"tensorrt": tensorrt.title(), "driver_cuda": cuda, "trtsafe": __version__}
        return Report(driver.device(device).name, versions, results)


def _time_all(
    named: Mapping[str, Any], shapes: GivenShapes | None, inputs: Batch | None, options: Options
) -> tuple[list[Timings], int]:
    """Returns the figures, and the first GPU on which they were measured."""

    def time_engine(name: str, engine: Engine, batch: Batch | None) -> Timings:
        arrays = random_arrays(engine, shapes) if batch is None else to_arrays(engine.inputs, batch)
        return _time_engine(name, engine, arrays, options)

    if all(isinstance(subject, Engine) for subject in named.values()):  # which needs no torch
        return [time_engine(*item, inputs) for item in named.items()], next(iter(named.values())).device
    from .modules import Calls

    calls, results = Calls(named, shapes, inputs), []
    for name, subject in named.items():
        if isinstance(subject, Engine):
            results.append(time_engine(name, subject, inputs))
            continue
        results.append(calls.time(name, options))
        if (options.threads or options.layers) and name in calls.holders:
            inner = time_engine(name, calls.holders[name].engine, calls.engine_inputs(name))
            results[-1] = replace(results[-1], threaded=inner.threaded, layers=inner.layers)
    return results, calls.device


def _named(subjects: Sequence[Any]) -> dict[str, Any]:
    """Gives each subject a name: its key, its path or its class."""
    if len(subjects) == 1 and isinstance(subjects[0], Mapping):
        return dict(subjects[0])
    named: dict[str, Any] = {}
    for subject in subjects[0] if len(subjects) == 1 and isinstance(subjects[0], (list, tuple)) else subjects:
        name = os.fspath(subject) if isinstance(subject, (str, os.PathLike)) else type(subject).__name__
        named[f"{name} {len(named) + 1}" if name in named else name] = subject
    return named


def _shapes(specs: Sequence[TensorSpec], arrays: Arrays) -> dict[str, Shape]:
    return {spec.name: array.shape for spec, array in zip(specs, arrays)}


def _time_engine(name: str, given: Engine, arrays: list[Array], options: Options) -> Timings:
    """Times a copy of the engine, so that the caller's engine keeps its CUDA graphs and buffers."""
    specs, has_graphs = given.inputs, given.__getstate__()["graphs"] and options.graphs
    engine = given.copy(graphs=has_graphs, specialization="eager")
    values = {spec.name: tuple(array.ravel().tolist()) for spec, array in zip(specs, arrays) if spec.on_host}
    with engine:
        pool = engine.open()
        with pool.using(pool.take()) as lane, pool.device:
            layout, stream = lane.layout(shapes_of(specs, arrays), values), lane.stream
            addresses, pinned = lane.staging(layout), Memory(pool.device, pinned=True)
            host = pinned.reserve(layout.total)
            for array, offset in zip(arrays, layout.offsets):
                ctypes.memmove(host + offset, array.ctypes.data, array.nbytes)

            def upload() -> None:
                driver.copy(addresses[0], host, layout.split, stream)

            def compute() -> None:
                lane.run(layout, stream) if layout.plain else lane.run_and_wait(layout)

            def download() -> None:
                driver.copy(host + layout.split, addresses[0] + layout.split, layout.total - layout.split, stream)

            upload()
            throughput, samples = measure(upload, compute, download, stream, options)
            times = lane.layer_times(layout, _PROFILED_RUNS) if options.layers and not layout.data_dependent else {}
            replayed = bool(lane.graphs)
        layers = _by_time(times)[: options.layers]
        threaded = _time_threads(engine, arrays, options) if options.threads else None
    return Timings(name, _shapes(specs, arrays), replayed, options.transfers, throughput, samples, threaded, layers)


def _by_time(times: dict[str, list[float]]) -> list[dict[str, Any]]:
    """Lists the layers, slowest first, each with its median time and its share of the total."""
    medians = sorted(((float(np.median(runs)), layer) for layer, runs in times.items()), reverse=True)
    total = sum(ms for ms, _ in medians) or 1
    return [{"name": layer, "ms": ms, "share": ms / total} for ms, layer in medians]


def _time_threads(engine: Engine, arrays: list[Array], options: Options) -> dict[str, float]:
    """Measures the throughput and the latency of several threads that call with arrays."""

    def serve(until: float) -> list[float]:
        moments = [time.perf_counter()]
        while moments[-1] < until or len(moments) < 4:
            engine(*arrays)
            moments.append(time.perf_counter())
        return list(np.diff(moments) * 1e3)

    count = options.threads or 1
    with ThreadPoolExecutor(count) as workers:
        for duration in (options.warm_up, options.seconds):
            start = time.perf_counter()
            latencies = [ms for of_a_thread in workers.map(serve, [start + duration] * count) for ms in of_a_thread]
            throughput = len(latencies) / (time.perf_counter() - start)
    median, p99 = map(float, np.percentile(latencies, (50, 99)))
    return {"threads": count, "lanes": len(engine.open()), "throughput": throughput, "median_ms": median, "p99_ms": p99}
