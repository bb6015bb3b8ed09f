"""Outputs whose shape depends on the data."""

from __future__ import annotations

from functools import lru_cache

from ..errors import EngineError
from ..foreign import Dims, IExecutionContext
from . import tensorrt
from .contexts import Context
from .memory import Memory
from .signature import Shape


class UnsizedOutput:
    """One such output's memory. TensorRT asks an allocator in mid-run, or else needs room for the largest result."""

    def __init__(self, name: str, memory: Memory, with_allocator: bool) -> None:
        self.name, self.memory = name, memory
        self._allocator = _allocator_class()(self.memory) if with_allocator else None

    @property
    def error(self) -> EngineError | None:
        return self._allocator.error if self._allocator else None

    def prepare(self, context: Context) -> None:
        """Tells the context where the output goes. It attaches an allocator only once, as the bindings keep each."""
        if self._allocator:
            self._allocator.shape = self._allocator.error = None
            attached = self in context.allocators or context.trt.set_output_allocator(self.name, self._allocator)
        else:
            size = context.trt.get_max_output_size(self.name)
            attached = size >= 0 and context.trt.set_tensor_address(self.name, self.memory.reserve(size))
        if not attached:
            raise EngineError(f"TensorRT refused memory for output {self.name!r}.")
        context.allocators.add(self)

    def result(self, context: IExecutionContext) -> tuple[Shape, int]:
        shape = self._allocator.shape if self._allocator else tensorrt.shape_of(context.get_tensor_shape(self.name))
        if shape is None or -1 in shape:
            raise EngineError(f"TensorRT reported no shape for output {self.name!r}.")
        return shape, self.memory.address


@lru_cache(maxsize=None)
def _allocator_class() -> type:
    class Allocator(tensorrt.bindings().IOutputAllocator):  # type: ignore[misc]
        def __init__(self, memory: Memory) -> None:
            super().__init__()
            self.memory = memory
            self.shape: Shape | None = None
            self.error: EngineError | None = None

        def reallocate_output(self, name: str, current: int, size: int, alignment: int) -> int:
            try:
                return self.memory.reserve(size)
            except EngineError as error:  # an exception cannot pass through TensorRT
                self.error = error
                return 0

        def reallocate_output_async(self, name: str, current: int, size: int, alignment: int, stream: int) -> int:
            return self.reallocate_output(name, current, size, alignment)

        def notify_shape(self, name: str, shape: Dims) -> None:
            self.shape = tuple(shape)

    return Allocator
