"""Times a call's copies and its compute with CUDA events."""

from __future__ import annotations

import time
from typing import Callable, NamedTuple

from ..runtime import driver

_QUEUED = 32  # calls queued at once, so that the GPU does not wait for Python between the events
_Step = Callable[[], None]


class Options(NamedTuple):
    """The options of `benchmark`."""

    seconds: float
    warm_up: float
    graphs: bool
    transfers: bool
    threads: int | None
    layers: int


def measure(
    upload: _Step, compute: _Step, download: _Step, stream: int, options: Options
) -> tuple[float, dict[str, list[float]]]:
    """Returns the calls per second, and each call's times in milliseconds."""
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
