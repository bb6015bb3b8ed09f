"""The one place where tests and benchmarks run an engine's ONNX graph on the CPU, in the engine's place."""

from __future__ import annotations

from typing import Any, Protocol, Sequence


class Emulator(Protocol):
    """Replaces the GPU. It has to pickle, as a builder's subprocess gets its parent's."""

    def add(self, plan: bytes, graph: Any) -> None:
        """Receives each plan that TensorRT has built, with the `Source` that it was built from."""

    def run(self, engine: Any, inputs: Sequence[Any]) -> Any:
        """Returns what a call of the `Engine` would."""


emulator: Emulator | None = None
