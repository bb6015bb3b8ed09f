"""An engine on its GPU, and its execution contexts, with every return value checked."""

from __future__ import annotations

from typing import Any, Collection, Mapping, Sequence

from ..errors import EngineError, InputError
from ..foreign import Array, ICudaEngine, IRuntimeConfig
from . import driver, plans, signature, tensorrt
from .kernels import Kernels
from .layout import InputShapes, Layout
from .memory import PinnedPool
from .signature import Shape


class LoadedEngine:
    """A deserialized engine, which all lanes share. Each field is set once, or is a dict that any thread may add to."""

    def __init__(self, plan: bytes, device: driver.Device, options: Mapping[str, Any]) -> None:
        """Takes an `Engine`'s options."""
        self.device, self.old_plan = device, plans.is_old(plan)
        self._plan, self._label = plan, options["name"]
        self._runtime = tensorrt.create_runtime(options["allow_host_code"])
        self.engine = self.deserialize()
        self.signature = signature.of_engine(self.engine, self.old_plan)
        self.workspace_size = tensorrt.workspace_size(self.engine, self.old_plan)
        # TensorRT-RTX swaps in faster kernels for each shape as it goes, which a graph of ours would not see.
        specializes = tensorrt.is_rtx() and any(self.signature.profiles)
        self.use_graphs, self._has_own_graphs = options["graphs"] and not specializes, options["graphs"] and specializes
        self._specialization = options["specialization"]
        self.kernels = Kernels(self.engine, plan, device, options["cache"]) if tensorrt.is_rtx() else None
        names = [spec.name for spec in self.signature.inputs + self.signature.outputs]
        aliased = (
            (name, tensorrt.aliased_input(self.engine, name, self.old_plan))
            for name in names[len(self.signature.inputs) :]
        )
        self.aliases = {names.index(output): names.index(name) for output, name in aliased if name}
        self.pinned_pool = PinnedPool(device)
        self.layouts: dict[object, Layout] = {}
        self.data_dependent: set[str] | None = None
        self.recorded: dict[object, Context] = {}  # contexts within the caller's own graphs

    def deserialize(self) -> ICudaEngine:
        return plans.deserialize(self._runtime, self._plan, self._label, self.device)

    def runtime_config(self, engine: ICudaEngine, for_a_graph: bool) -> IRuntimeConfig | None:
        """Makes a context's config for TensorRT-RTX. A graph of the caller's would keep the fallback kernels."""
        if self.kernels and for_a_graph:
            return self.kernels.config(engine, "eager")
        return self.kernels and self.kernels.config(engine, self._specialization, self._has_own_graphs)


class Context:
    """One of TensorRT's execution contexts, with the shapes that it is set to."""

    def __init__(
        self, loaded: LoadedEngine, workspace: int, engine: ICudaEngine | None = None, for_a_graph: bool = False
    ) -> None:
        """Creates the context.

        With `for_a_graph`, it will run in the caller's CUDA graph, and captures none of its own.
        """
        engine = engine or loaded.engine
        config = loaded.runtime_config(engine, for_a_graph)
        with tensorrt.CapturedLog() as log:
            self.trt = tensorrt.create_context(engine, loaded.old_plan, config)
            if self.trt is not None:
                tensorrt.set_workspace(self.trt, workspace, loaded.workspace_size, loaded.old_plan)
        if self.trt is None or log.errors:
            if "out of memory" in str(log).lower():
                raise driver.out_of_memory("creating an execution context")
            raise EngineError(f"An execution context could not be created. {log}")
        if loaded.kernels:  # most are compiled by now, and a server may never close its engine
            loaded.kernels.save()
        self._outlives_it = (config, loaded.kernels, engine)  # attributes die in the order of their making
        self._has_one_profile = len(loaded.signature.profiles) == 1
        self.call: InputShapes | None = None
        self.host: dict[str, Array] = {}  # shape tensors, for as long as the context points at them
        self.allocators: set[object] = set()  # those that are attached

    def has_profile(self, call: InputShapes) -> bool:
        return self._has_one_profile or bool(self.trt.active_optimization_profile == call.profile)

    def set_to(self, call: InputShapes, stream: int) -> None:
        """Sets the profile, the shapes and the shape tensors. For another profile, the context must be idle."""
        self.call = None
        with tensorrt.CapturedLog() as log:
            if not self.has_profile(call):
                if not tensorrt.select_profile(self.trt, call.profile, stream):
                    raise EngineError(f"Profile {call.profile} could not be selected. {log}")
                driver.synchronize(stream)
            for spec, shape in zip(call.specs, call.input_shapes):
                if -1 in spec.shape and not self.trt.set_input_shape(spec.name, shape):
                    raise InputError(f"Input {spec.name!r} cannot have shape {shape}. {log}")
            self.host = call.host_arrays() if call.has_host_tensors else {}
            for name, array in self.host.items():
                if not self.trt.set_tensor_address(name, array.ctypes.data):
                    raise EngineError(f"The address of {name!r} was refused. {log}")
        self.call = call

    def output_shapes(self, call: InputShapes, data_dependent: Collection[str] = ()) -> list[Shape]:
        """Asks for the outputs' shapes, and raises `InputError` if the inputs' do not fit each other."""
        with tensorrt.CapturedLog() as log:
            shapes = [
                (-1,) if spec.name in data_dependent else tensorrt.shape_of(self.trt.get_tensor_shape(spec.name))
                for spec in call.specs[call.input_count :]
            ]
        if log.errors:
            self.call = None
            given = {spec.name: shape for spec, shape in zip(call.specs, call.input_shapes)}
            raise InputError(f"The inputs' shapes {given} do not fit each other or the model. {log}")
        return shapes

    def enqueue(self, layout: Layout, addresses: Sequence[int], stream: int) -> None:
        """Queues one run on these addresses."""
        context = self.trt
        with tensorrt.CapturedLog() as log:
            for spec, shape, address in zip(layout.specs, layout.shapes, addresses):
                if not (spec.on_host or -1 in shape or context.set_tensor_address(spec.name, address)):
                    raise EngineError(f"The address of {spec.name!r} was refused. {log}")
            # A plugin that fails is only logged, and the call still returns True.
            if not context.execute_async_v3(stream) or log.errors:
                self.call = None
                if "out of memory" in str(log).lower():
                    raise driver.out_of_memory("running the engine")
                raise EngineError(f"The engine failed to run. {log}")
