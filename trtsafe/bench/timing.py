"""`benchmark`: the figures that trtexec reports, for engines and torch modules."""

from __future__ import annotations

import ctypes
import inspect
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, Callable, Mapping, NamedTuple, Sequence, Union

import numpy as np

from .. import __version__
from ..errors import InputError
from ..foreign import Array, Arrays, Module
from ..kinds import ModuleLike, Path
from ..loader.checks import driver_cuda_version
from ..runtime import driver, dtypes, inputs, tensorrt
from ..runtime.engine import Engine, load
from ..runtime.memory import Memory
from ..runtime.signature import Shape, TensorSpec
from .report import Report, Timings

_QUEUED = 32  # calls queued at once, so that the GPU does not wait for Python between the events
_PROFILED_RUNS = 20
Contender = Union[Engine, Path, ModuleLike]
GivenShapes = Union[Mapping[str, Sequence[int]], Sequence[Sequence[int]]]
_Step = Callable[[], None]


class _Options(NamedTuple):
    seconds: float
    warm_up: float
    graphs: bool
    transfers: bool
    threads: int | None
    layers: int


def benchmark(
    *subjects: Contender | Mapping[str, Contender] | Sequence[Contender],
    shapes: GivenShapes | None = None,
    seconds: float = 1.0,
    warm_up: float = 0.2,
    graphs: bool = True,
    transfers: bool = True,
    threads: int | None = None,
    layers: int = 0,
) -> Report:
    """Times engines, plan files and torch modules on random data.

    Args:
        subjects: At least one engine or plan file. One dict of them gives them names. A module gets the first
            engine's inputs.
        shapes: Each input's, by name or in order. Default: the first profile's usual ones.
        seconds: How long to measure each.
        warm_up: How long to run each before.
        graphs: Whether engines replay CUDA graphs.
        transfers: Whether copies to and from the host count.
        threads: Also measures this many threads that call each engine with NumPy arrays.
        layers: Also lists this many of each engine's slowest layers.
    """
    if not 0 < seconds <= 3600 or not 0 <= warm_up <= 3600:
        raise InputError("seconds must be above 0, warm_up at least 0, and neither above 3600.")
    if not (threads is None or 1 <= threads <= 256) or layers < 0:
        raise InputError("threads must be from 1 to 256, and layers at least 0.")
    options = _Options(seconds, warm_up, graphs, transfers, threads, layers)
    with ExitStack() as stack:
        named = {
            name: stack.enter_context(load(subject)) if isinstance(subject, (str, os.PathLike)) else subject
            for name, subject in _named(subjects).items()
        }
        first = next((subject for subject in named.values() if isinstance(subject, Engine)), None)
        if first is None:
            raise InputError("benchmark() needs at least one engine: it says what the inputs are.")
        results = [
            _time_engine(name, subject, _random_inputs(subject, shapes), options)
            if isinstance(subject, Engine)
            else _time_module(name, subject, first, _random_inputs(first, shapes), options)
            for name, subject in named.items()
        ]
        cuda = ".".join(map(str, driver_cuda_version() or ()))
        versions = {"tensorrt": tensorrt.title(), "driver_cuda": cuda, "trtsafe": __version__}
        return Report(first.open().device.name, versions, results)


def _named(subjects: Sequence[Any]) -> dict[str, Any]:
    """Gives each subject a name: its key, its path or its class."""
    if len(subjects) == 1 and isinstance(subjects[0], Mapping):
        return dict(subjects[0])
    named: dict[str, Any] = {}
    for subject in subjects[0] if len(subjects) == 1 and isinstance(subjects[0], (list, tuple)) else subjects:
        name = os.fspath(subject) if isinstance(subject, (str, os.PathLike)) else type(subject).__name__
        named[f"{name} {len(named) + 1}" if name in named else name] = subject
    return named


def _random_inputs(engine: Engine, shapes: GivenShapes | None) -> list[Array]:
    """Makes valid inputs of the given shapes, or of the first profile's usual ones."""
    specs = engine.open().signature.inputs
    given: Mapping[Any, Sequence[int]] = shapes if isinstance(shapes, Mapping) else dict(enumerate(shapes or ()))
    unknown = set(given) - {spec.name for spec in specs} - set(range(len(specs)))
    if unknown:
        raise InputError(f"There is no input {unknown.pop()!r}. The inputs are {'; '.join(map(str, specs))}.")
    usual = {name: bounds[1] for name, bounds in engine.profiles[0].items()}
    wanted = [
        tuple(given.get(spec.name, given.get(index, usual.get(spec.name, spec.shape))))
        for index, spec in enumerate(specs)
    ]
    values = {spec.name: sizes for spec, sizes in zip(specs, wanted) if spec.on_host}
    # Refuse a wrong shape before making data for it.
    engine.open().signature.choose_profile(
        [spec.shape if spec.on_host else sizes for spec, sizes in zip(specs, wanted)], values
    )
    random, arrays = np.random.default_rng(0), []
    for spec, shape in zip(specs, wanted):
        if spec.on_host:
            arrays.append(np.array(shape, spec.stored).reshape(spec.shape))
            continue
        shape = dtypes.carried_shape(spec.stored, shape)
        # Integers are often indices, for which only 0 and 1 are sure to be valid.
        data = random.standard_normal(shape) if dtypes.kind(spec.stored) == "float" else random.integers(0, 2, shape)
        arrays.append(np.asarray(data).astype(dtypes.for_numpy(spec.stored)))
    return arrays


def _shapes(specs: Sequence[TensorSpec], arrays: Arrays) -> dict[str, Shape]:
    return {spec.name: array.shape for spec, array in zip(specs, arrays)}


def _time_engine(name: str, given: Engine, arrays: list[Array], options: _Options) -> Timings:
    """Times a twin of the engine, so that the caller's keeps its graphs and buffers."""
    state, specs = given.__getstate__(), given.inputs
    engine = Engine.__new__(Engine)
    engine.__setstate__({**state, "graphs": state["graphs"] and options.graphs})
    values = {spec.name: tuple(array.ravel().tolist()) for spec, array in zip(specs, arrays) if spec.on_host}
    with engine:
        pool = engine.open()
        with pool.using(pool.take()) as lane, pool.device:
            layout, stream = lane.layout(inputs.shapes_of(specs, arrays), values), lane.stream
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
            throughput, samples = _measure(upload, compute, download, stream, options)
            times = lane.layer_times(layout, _PROFILED_RUNS) if options.layers and not layout.data_dependent else {}
            replayed = bool(lane.graphs)
        layers = _by_time(times)[: options.layers]
        threaded = _time_threads(engine, arrays, options) if options.threads else None
    return Timings(name, _shapes(specs, arrays), replayed, options.transfers, throughput, samples, threaded, layers)


def _by_time(times: dict[str, list[float]]) -> list[dict[str, Any]]:
    """Lists the layers from the slowest on, each with its median time and its share."""
    medians = sorted(((float(np.median(runs)), layer) for layer, runs in times.items()), reverse=True)
    total = sum(ms for ms, _ in medians) or 1
    return [{"name": layer, "ms": ms, "share": ms / total} for ms, layer in medians]


def _time_threads(engine: Engine, arrays: list[Array], options: _Options) -> dict[str, float]:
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


def _time_module(name: str, module: Module, engine: Engine, arrays: list[Array], options: _Options) -> Timings:
    """Times a torch module on the engine's inputs."""
    from .. import trees
    from ..optional import torch

    if not callable(module):
        raise InputError(f"benchmark() takes engines, plan files and torch modules, not {type(module).__name__}.")
    specs, device = engine.inputs, engine.open().device
    hosts = [
        torch.from_numpy(array.astype("float32" if dtypes.kind(spec.dtype) == "float" else spec.dtype))
        .to(dtypes.for_torch(spec.dtype))
        .pin_memory()
        for spec, array in zip(specs, arrays)
    ]
    with device, torch.no_grad():
        tensors = [host.to(f"cuda:{device.index}") for host in hosts]
        results: list[object] = []
        named = {spec.name: tensor for spec, tensor in zip(specs, tensors)}
        by_name = hasattr(module, "forward") and set(named) <= set(inspect.signature(module.forward).parameters)

        def upload() -> None:
            for tensor, host in zip(tensors, hosts):
                tensor.copy_(host, non_blocking=True)

        def compute() -> None:
            results[:] = [module(**named) if by_name else module(*tensors)]

        def download() -> None:
            for _, output in trees.flatten(results)[1]:
                output.to("cpu", non_blocking=True)

        stream = torch.cuda.current_stream(device.index).cuda_stream
        throughput, samples = _measure(upload, compute, download, stream, options)
    return Timings(name, _shapes(specs, arrays), False, options.transfers, throughput, samples)


def _measure(
    upload: _Step, compute: _Step, download: _Step, stream: int, options: _Options
) -> tuple[float, dict[str, list[float]]]:
    """Calls per second, and each call's times in milliseconds."""
    steps = (upload, compute, download) if options.transfers else (None, compute, None)
    events = [[driver.create_event(timed=True) for _ in range(4)] for _ in range(_QUEUED)]
    try:
        for duration in (options.warm_up, options.seconds):
            samples: dict[str, list[float]] = {key: [] for key in ("latency", "enqueue", "h2d", "compute", "d2h")}
            busy, queued = 0.0, 4  # few at first: one call may take seconds
            while not busy or busy < duration:
                start = time.perf_counter()
                for marks in events[:queued]:
                    driver.call("cuEventRecord", marks[0], stream)
                    for step, mark in zip(steps, marks[1:]):
                        before = time.perf_counter()
                        if step:
                            step()
                            if step is steps[1]:
                                samples["enqueue"].append((time.perf_counter() - before) * 1e3)
                            driver.call("cuEventRecord", mark, stream)
                driver.synchronize(stream)
                busy += time.perf_counter() - start
                for first, uploaded, computed, downloaded in events[:queued]:
                    times = (
                        driver.milliseconds(first, uploaded) if steps[0] else 0.0,
                        driver.milliseconds(uploaded if steps[0] else first, computed),
                        driver.milliseconds(computed, downloaded) if steps[2] else 0.0,
                    )
                    for key, value in zip(("h2d", "compute", "d2h", "latency"), (*times, sum(times))):
                        samples[key].append(value)
                queued = _QUEUED if busy / len(samples["latency"]) * _QUEUED < duration else 4
        return len(samples["latency"]) / busy, samples
    finally:
        for event in (event for marks in events for event in marks):
            driver.library().cuEventDestroy_v2(event)
