"""Times torch modules as they are called: plain ones, compiled ones and `TRTModule`s."""

from __future__ import annotations

from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np

from .. import trees
from ..errors import InputError
from ..foreign import Module, Tensor
from ..kinds import Batch
from ..optional import torch
from ..pytorch.compile import wait
from ..pytorch.compiled.binding import Interface, input_reader
from ..pytorch.compiled.dispatch import Dispatcher
from ..pytorch.export.target import Arguments, named_arguments, signature_of
from ..pytorch.report import engines, is_trt_module, whole_engine
from ..pytorch.state.objects import wrappers
from ..runtime import driver, dtypes
from ..runtime.engine import Engine
from .events import Options, measure
from .inputs import GivenShapes, random_arrays
from .report import Timings

_MOST_ROUNDS, _CALLS_PER_ROUND = 16, 16  # a model in parts takes a round for each level
_ADVICE = "Pass one call's arguments as inputs=, such as inputs=[x]."


class Holder(NamedTuple):
    """An engine, and how a module's arguments map to its inputs."""

    engine: Engine
    interface: Interface | None  # None for a bare engine
    arguments: Callable[[Sequence[Tensor], Module], Arguments]  # for a module, from the engine's inputs


class Calls:
    """The call on which each subject is timed.

    Attributes:
        holders: The subjects that hold one engine for their whole call, by name.
        device: The GPU's number.
    """

    def __init__(self, named: Mapping[str, Any], shapes: GivenShapes | None, inputs: Batch | None) -> None:
        for subject in named.values():
            if not callable(subject):
                kind = type(subject).__name__
                raise InputError(f"benchmark() takes engines, plan files and torch modules, not {kind}.")
        self._named, self._shapes, self._given = named, shapes, None if inputs is None else _as_arguments(inputs)
        self.holders = {name: holder for name, subject in named.items() if (holder := _holder(subject))}
        if inputs is None and not self.holders:
            raise InputError(f"There is no engine to infer the inputs of {', '.join(named)} from. {_ADVICE}")
        on_gpu = (tensor.device.index for tensor in trees.tensors_in(self._given) if tensor.is_cuda)
        self.device: int = [*(holder.engine.device for holder in self.holders.values()), *on_gpu, 0][0]

    def engine_inputs(self, name: str) -> list[Tensor] | None:
        """Returns the given inputs as a subject's engine takes them."""
        engine, interface, _ = self.holders[name]
        return input_reader(interface, len(engine.inputs))(*self._given) if interface and self._given else None

    def time(self, name: str, options: Options) -> Timings:
        module, device = self._named[name], driver.device(self.device)
        tree, named = trees.flatten(tuple(self._arguments(name)))
        has_own_places = any(tensor.is_cuda for _, tensor in named)
        tensors = [tensor.detach().clone() if has_own_places else tensor.to(device.index) for _, tensor in named]
        copies = [(tensor, tensor.cpu().pin_memory()) for tensor in tensors if tensor.is_cuda]
        args, kwargs = trees.filler(tree)(tensors)
        results: list[object] = []

        def upload() -> None:
            for tensor, host in copies:
                tensor.copy_(host, non_blocking=True)

        def compute() -> None:
            results[:] = [module(*args, **kwargs)]

        def download() -> None:
            for _, output in trees.flatten(results)[1]:
                output.to("cpu", non_blocking=True)

        with device, torch.no_grad():
            self._try(name, compute)
            _settle(module, compute)
            stream = torch.cuda.current_stream(device.index).cuda_stream
            throughput, samples = measure(upload, compute, download, stream, options)
        shapes = _shapes(module, Arguments(args, kwargs))
        return Timings(name, shapes, _replays_graphs(module), options.transfers, throughput, samples)

    def _arguments(self, name: str) -> Arguments:
        """Returns the given arguments, or random ones: for the subject's own engine, or else for the first."""
        if self._given:
            return self._given
        engine, _, arguments = self.holders.get(name) or next(iter(self.holders.values()))
        tensors = [
            torch.from_numpy(array.astype("float32" if dtypes.kind(spec.dtype) == "float" else spec.dtype)).to(
                dtypes.for_torch(spec.dtype)
            )
            for spec, array in zip(engine.inputs, random_arrays(engine, self._shapes))
        ]
        try:
            return arguments(tensors, self._named[name])
        except InputError as error:
            raise InputError(f"{error} {_ADVICE}") from error

    def _try(self, name: str, call: Callable[[], None]) -> None:
        try:
            call()
        except Exception as error:
            advice = "" if self._given else f"\nThose were random inputs with the engine's shapes and dtypes. {_ADVICE}"
            raise InputError(f"{name} fails on the inputs: {type(error).__name__}: {error}{advice}") from error


def _settle(module: Any, call: Callable[[], None]) -> None:
    """Warms a compiled module up until its calls start no further build, and waits for each build."""
    for _ in range(_MOST_ROUNDS if isinstance(module, torch.nn.Module) and wrappers(module, Dispatcher) else 0):
        before = len(engines(module))
        for _ in range(_CALLS_PER_ROUND):
            call()
        if wait(module, 0) and len(engines(module)) == before:
            return
        wait(module)


def _as_arguments(inputs: Any) -> Arguments:
    def as_tensor(value: object) -> object:
        return torch.from_numpy(np.array(value)) if isinstance(value, np.ndarray) else value

    if isinstance(inputs, Mapping):
        return Arguments((), {name: as_tensor(value) for name, value in inputs.items()})
    return Arguments(list(map(as_tensor, inputs if isinstance(inputs, (list, tuple)) else [inputs])), {})


def _holder(subject: Any) -> Holder | None:
    """Finds the engine that replaces a subject's entire `forward`."""
    if isinstance(subject, Engine):
        return Holder(subject, None, lambda tensors, module: _flat_arguments(subject, tensors, module))
    if is_trt_module(subject):
        from ..torch2trt.module import wrap

        converted = wrap(subject)
        engine, interface = converted.required_runner(), converted.call_interface()
        return Holder(engine, interface, lambda tensors, _: Arguments(converted.example_arguments(tensors), {}))
    whole = whole_engine(subject) if isinstance(subject, torch.nn.Module) else None
    return Holder(*whole, lambda tensors, _: _nested_arguments(whole[1], tensors)) if whole else None


def _flat_arguments(engine: Engine, tensors: Sequence[Tensor], module: Module) -> Arguments:
    """Passes an engine's inputs by name, if `forward` has those names."""
    named = {spec.name: tensor for spec, tensor in zip(engine.inputs, tensors)}
    by_name = hasattr(module, "forward") and named.keys() <= signature_of(module).parameters.keys()
    return Arguments((), named) if by_name else Arguments(tensors, {})


def _nested_arguments(interface: Interface, tensors: Sequence[Tensor]) -> Arguments:
    """Makes the call that a compiled module's engine was built for, by position as far as that goes."""
    values = {name: trees.filler(tree)(tensors) for name, tree in interface.arguments.items()}
    args = []
    for name in interface.positions:
        if name not in values:
            break
        args.append(values.pop(name))
    return Arguments(args, values)


def _shapes(module: Any, arguments: Arguments) -> dict[str, tuple[int, ...]]:
    by_name = named_arguments(module, arguments)[0] if hasattr(module, "forward") else list(arguments.args)
    return {name: tuple(tensor.shape) for name, tensor in trees.flatten(by_name)[1]}


def _replays_graphs(module: Any) -> bool:
    held = engines(module).values() if isinstance(module, torch.nn.Module) else ()
    return any(engine.open().graphs() for engine in held)
