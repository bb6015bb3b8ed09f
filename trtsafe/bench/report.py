"""A benchmark's figures, as text and as JSON."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any, Sequence

import numpy as np

from ..kinds import Path
from ..runtime.signature import Shape
from ..storage import write_atomically

_PERCENTILES = {"min": 0, "median": 50, "mean": None, "p90": 90, "p95": 95, "p99": 99, "max": 100}
_TITLES = {
    "latency": "Latency",
    "enqueue": "Enqueue",
    "h2d": "Host to device",
    "compute": "Compute",
    "d2h": "Device to host",
}
_BINS, _BAR = 10, 40


@dataclass(frozen=True, repr=False)
class Timings:
    """The figures of one engine or module."""

    name: str
    shapes: dict[str, Shape]
    graphs: bool  # whether a graph was really replayed
    transfers: bool
    throughput: float  # calls per second
    samples: dict[str, list[float]]  # milliseconds, call by call
    threaded: dict[str, float] | None = None  # threads, lanes, throughput, median_ms and p99_ms
    layers: Sequence[dict[str, Any]] = ()  # the slowest, each with its name, ms and share

    def summary(self, metric: str = "latency") -> dict[str, float]:
        values = self.samples[metric]
        return {
            key: float(np.mean(values) if rank is None else np.percentile(values, rank))
            for key, rank in _PERCENTILES.items()
        }

    def as_dict(self) -> dict[str, Any]:
        fields = {key: value for key, value in vars(self).items() if key != "samples"}
        times = {f"{metric}_ms": self.summary(metric) for metric in _TITLES}
        return {**fields, "calls": len(self.samples["latency"]), **times}

    def __str__(self) -> str:
        shapes = ", ".join(f"{name} {shape}" for name, shape in self.shapes.items())
        lines = [
            f"{self.name}: {shapes}; graphs {_on(self.graphs)}, transfers {_on(self.transfers)}",
            f"  Throughput: {self.throughput:,.1f} calls/s over {len(self.samples['latency']):,} calls",
            f"  {'ms':<15}" + "".join(f"{key:>9}" for key in _PERCENTILES),
        ]
        for metric, title in _TITLES.items():
            lines.append(f"  {title:<15}" + "".join(f"{value:9.4f}" for value in self.summary(metric).values()))
        # One outlier would squeeze the rest into a single bar, so the last bar takes all above p99.
        latency = self.summary()
        counts, edges = np.histogram(np.minimum(self.samples["latency"], latency["p99"]), _BINS)
        lines.append("  Latency, ms")
        for count, edge in zip(counts, edges):
            lines.append(f"  {edge:9.4f}+ {'#' * int(np.ceil(count / counts.max() * _BAR)):<{_BAR}} {count}")
        if self.threaded:
            text = "  {threads} threads with NumPy, on {lanes} lanes: {throughput:,.1f} calls/s"
            lines.append((text + ", median {median_ms:.4f} ms, p99 {p99_ms:.4f} ms").format(**self.threaded))
        lines += ["  Slowest layers, ms, without graphs"] if self.layers else []
        lines += ["  {ms:9.4f} {share:4.0%} {name:.100}".format(**layer) for layer in self.layers]
        return "\n".join(lines)

    __repr__ = __str__


@dataclass(frozen=True, repr=False)
class Report:
    """What `benchmark` returns. Print it, or take `as_dict()`."""

    gpu: str
    versions: dict[str, str]
    results: list[Timings]

    def as_dict(self) -> dict[str, Any]:
        return {"gpu": self.gpu, "versions": self.versions, "results": [result.as_dict() for result in self.results]}

    def save(self, path: Path) -> None:
        """Writes `as_dict()` as JSON."""
        write_atomically(path, json.dumps(self.as_dict(), indent=2).encode())

    def __str__(self) -> str:
        versions = self.versions
        parts = [
            f"{self.gpu}, {versions['tensorrt']}, CUDA {versions['driver_cuda']} driver, trtsafe {versions['trtsafe']}"
        ]
        parts += map(str, self.results)
        if len(self.results) > 1:
            first = self.results[0]
            parts.append(
                "\n".join(
                    f"{result.name}: {result.throughput / first.throughput:.2f} times the throughput of {first.name}"
                    for result in self.results[1:]
                )
            )
        return "\n\n".join(parts)

    __repr__ = __str__


def _on(flag: bool) -> str:
    return "on" if flag else "off"
