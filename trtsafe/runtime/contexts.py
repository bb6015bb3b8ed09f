"""One TensorRT execution context, with every return value checked, and the layout of one set of shapes."""

from __future__ import annotations

import math
from typing import Any, Collection, Sequence

import numpy as np

from ..errors import EngineError, InputError
from . import api, driver, dtypes
from .signature import Shape, Signature


class Layout:
    """All that follows from a call's shapes. Sizes, offsets and addresses run over the inputs, then the outputs."""

    def __init__(self, signature: Signature, shapes: Sequence[Shape], values: dict[str, Shape]) -> None:
        self.profile = signature.choose_profile(shapes, values)
        self.specs = signature.inputs + signature.outputs
        self.input_count = len(shapes)
        self.shapes = list(shapes)
        # Shape tensors live here, on the host, for as long as a context points at them.
        self.host = {
            spec.name: np.array(values.get(spec.name, [0] * max(math.prod(spec.shape), 1)), spec.stored)
            for spec in self.specs
            if spec.on_host
        }
        self.graphs: dict[tuple[int, ...], Any] = {}
        self.staged: Any = None  # the one among `graphs` that works on the executor's staging memory
        self.due: tuple[tuple[int, ...], ...] = ()  # addresses that get a graph of their own when next seen
        self.failed_captures = 0

    def complete(self, output_shapes: Sequence[Shape]) -> None:
        self.shapes += output_shapes
        self.data_dependent = [index for index, shape in enumerate(self.shapes) if -1 in shape]
        self.plain = not self.data_dependent and not self.host
        self.sizes = [
            0 if -1 in shape else dtypes.byte_size(spec.stored, shape) for spec, shape in zip(self.specs, self.shapes)
        ]
        self.offsets = [0]
        for size in self.sizes:  # an empty tensor needs an address of its own too
            self.offsets.append(self.offsets[-1] + -(-max(size, 1) // driver.ALIGNMENT) * driver.ALIGNMENT)
        self.total = self.offsets.pop()
        self.split = self.offsets[self.input_count]
        outputs = zip(self.specs[self.input_count :], output_shapes)
        self.carried_outputs = [dtypes.carried_shape(spec.stored, shape) for spec, shape in outputs]

    def addresses_at(self, base: int) -> tuple[int, ...]:
        return tuple(base + offset for offset in self.offsets)

    def usable_in_place(self, addresses: Sequence[int]) -> bool:
        """Whether TensorRT may be given these: each aligned, and no output on top of another tensor."""
        if any(not address or address % driver.ALIGNMENT for address in addresses):
            return False
        return not any(
            addresses[other] < addresses[output] + self.sizes[output]
            and addresses[output] < addresses[other] + self.sizes[other]
            for output in range(self.input_count, len(addresses))
            for other in range(output)
        )


class Context:
    def __init__(self, engine: Any, workspace: driver.Memory, old_plan: bool) -> None:
        with api.Listening() as heard:
            self.trt = api.create_context(engine, old_plan)
            if self.trt is not None:
                api.set_workspace(self.trt, workspace.address, workspace.size, old_plan)
        if self.trt is None or heard.errors:
            if "out of memory" in str(heard).lower():
                raise driver.out_of_memory("creating an execution context")
            raise EngineError(f"An execution context could not be created. {heard}")
        self.layout: Layout | None = None

    def select_profile(self, profile: int, stream: int) -> None:
        """The context must be idle."""
        self.layout = None
        with api.Listening() as heard:
            if not self.trt.set_optimization_profile_async(profile, stream):
                raise EngineError(f"Profile {profile} could not be selected. {heard}")
        driver.synchronize(stream)

    def set_shapes(self, layout: Layout) -> None:
        self.layout = None
        with api.Listening() as heard:
            for spec, shape in zip(layout.specs[: layout.input_count], layout.shapes):
                if -1 in spec.shape and not self.trt.set_input_shape(spec.name, shape):
                    raise InputError(f"Input {spec.name!r} cannot have shape {shape}. {heard}")
            for name, array in layout.host.items():
                if not self.trt.set_tensor_address(name, array.ctypes.data):
                    raise EngineError(f"The address of {name!r} was refused. {heard}")
        self.layout = layout

    def output_shapes(self, layout: Layout, data_dependent: Collection[str] = ()) -> list[Shape]:
        with api.Listening() as heard:
            shapes = [
                (-1,) if spec.name in data_dependent else api.shape_of(self.trt.get_tensor_shape(spec.name))
                for spec in layout.specs[layout.input_count :]
            ]
        if heard.errors:
            self.layout = None
            given = {spec.name: shape for spec, shape in zip(layout.specs, layout.shapes)}
            raise InputError(f"The inputs' shapes {given} do not fit each other or the model. {heard}")
        return shapes

    def enqueue(self, layout: Layout, addresses: Sequence[int], stream: int) -> None:
        context = self.trt
        with api.Listening() as heard:
            for spec, shape, address in zip(layout.specs, layout.shapes, addresses):
                if not (spec.on_host or -1 in shape or context.set_tensor_address(spec.name, address)):
                    raise EngineError(f"The address of {spec.name!r} was refused. {heard}")
            # A plugin that fails is only logged, and the call still returns True.
            if not context.execute_async_v3(stream) or heard.errors:
                self.layout = None
                if "out of memory" in str(heard).lower():
                    raise driver.out_of_memory("running the engine")
                raise EngineError(f"The engine failed to run. {heard}")
