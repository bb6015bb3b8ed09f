"""TensorRT-RTX compiles an engine's kernels when it runs. They are shared between its contexts, and kept on disk."""

from __future__ import annotations

from typing import Any

from ..foreign import ICudaEngine, IRuntimeConfig
from . import cache, driver, tensorrt


class Kernels:
    """One engine's runtime cache. Its methods expect the device's context to be current."""

    def __init__(self, engine: ICudaEngine, plan: bytes, device: driver.Device, on_disk: bool) -> None:
        """Starts from the stored kernels, unless those are damaged or were compiled for another driver."""
        self._name = cache.key(device, [plan]) + ".kernels" if on_disk else None
        self._stored = cache.read(self._name) if self._name else None
        self._owner = engine.create_runtime_config()
        self._cache: Any = self._owner.create_runtime_cache()
        with tensorrt.CapturedLog():
            if self._stored and not self._cache.deserialize(self._stored):
                self._cache, self._stored = self._owner.create_runtime_cache(), None

    def config(self, engine: ICudaEngine, specialization: str, own_graphs: bool = False) -> IRuntimeConfig:
        """Makes the config for a context. `specialization` is as for `Engine`."""
        trt, config = tensorrt.bindings(), engine.create_runtime_config()
        config.set_runtime_cache(self._cache)
        config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        strategy = getattr(trt.DynamicShapesKernelSpecializationStrategy, specialization.upper())
        config.dynamic_shapes_kernel_specialization_strategy = strategy
        if own_graphs:
            config.cuda_graph_strategy = trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        return config

    def save(self) -> None:
        """Stores the kernels, if there are new ones."""
        with tensorrt.CapturedLog():
            serialized = self._cache.serialize() if self._name else None
        content = None if serialized is None else bytes(serialized)
        if self._name and content and content != self._stored:
            cache.write(self._name, content)
            self._stored = content
