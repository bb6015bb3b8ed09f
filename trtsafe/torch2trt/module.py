"""`TRTModule`, and `wrap`."""

from __future__ import annotations

import ast
import os
from typing import Any, Callable, Mapping, Sequence

from .. import trees
from ..errors import EngineError, InputError
from ..foreign import ICudaEngine, IExecutionContext, INetworkDefinition, Tensor
from ..kinds import ModuleLike
from ..optional import torch
from ..pytorch.compiled.binding import Bound, Interface, bind
from ..pytorch.report import is_trt_module
from ..runtime import tensorrt
from ..runtime.engine import Engine, load
from .flattener import Flattener

_FLATTENERS = ("input_flattener", "output_flattener")
_LEFT_OUT = object()


class _Shown:
    """A built-in argument, of which a checkpoint keeps the `repr`. Without one, as in torch2trt's own, any will do."""

    def __init__(self, text: str | None) -> None:
        self.text = text

    def __eq__(self, other: object) -> bool:
        return other is _LEFT_OUT or self.text in (None, repr(other))

    def __repr__(self) -> str:
        return self.text or "another value"


class Served:
    """Counts calls. Setting an attribute of a torch module would slow each one."""

    calls = 0


class TRTModule(torch.nn.Module):
    """An engine as a torch module. Its `state_dict` is the one that torch2trt reads and writes.

    Args:
        engine: TensorRT's `ICudaEngine`, a `trtsafe.Engine`, a plan's bytes or its path. `runner` is then the `Engine`.
        input_names: The engine's inputs, in the order of the module's tensors. Default: the engine's own order.
        output_names: The outputs to return, in order. Default: all.
        input_flattener: How the arguments are nested. Default: each is a tensor.
        output_flattener: How the results are nested. Default: one tensor, or a tuple.
    """

    def __init__(
        self,
        engine: Any = None,
        input_names: Sequence[str] | None = None,
        output_names: Sequence[str] | None = None,
        input_flattener: Flattener | None = None,
        output_flattener: Flattener | None = None,
    ) -> None:
        super().__init__()
        self.runner: Engine | None = None
        self.served = Served()
        self._call: Bound | None = None
        self.constants: dict[trees.Keys, str] = {}  # the `repr` of each built-in argument, by its keys
        self.parse_network: Callable[[], INetworkDefinition] | None = None
        self._network: INetworkDefinition | None = None
        self._context: IExecutionContext | None = None
        self._bound_for: object = None
        self.input_names, self.output_names = input_names, output_names
        self.input_flattener, self.output_flattener = input_flattener, output_flattener
        self.engine = engine

    @property
    def engine(self) -> ICudaEngine | None:
        """TensorRT's own `ICudaEngine`."""
        return getattr(self.runner.open().loaded, "engine", None) if self.runner else None

    @engine.setter
    def engine(self, engine: Any) -> None:
        if engine is None or isinstance(engine, Engine):
            self.runner = engine
        else:
            plan = engine.serialize() if hasattr(engine, "serialize") else engine
            device = torch.cuda.current_device() if torch.cuda.is_available() else 0
            self.runner = load(plan if isinstance(plan, (str, os.PathLike)) else bytes(plan), device)
        self._context = self._network = self.parse_network = self._call = None
        self.constants = {}

    @property
    def context(self) -> IExecutionContext:
        """TensorRT's own `IExecutionContext`. Once it has a profiler, every call runs on it."""
        if self.runner and self._context is None:
            self._context = self.runner.open().sole_context()
        return self._context

    @property
    def network(self) -> INetworkDefinition:
        """The network of a module that was built with `keep_network`."""
        if self._network is None and self.parse_network:
            self._network = self.parse_network()
        if self._network is None:
            raise AttributeError("network")
        return self._network

    def required_runner(self) -> Engine:
        if self.runner is None:
            raise EngineError("This TRTModule has no engine yet. Load one with load_state_dict().")
        return self.runner

    def enable_profiling(self) -> None:
        self.required_runner()
        if not self.context.profiler:
            self.context.profiler = tensorrt.bindings().Profiler()

    def forward(self, *inputs: object) -> Any:
        if self._context is not None and self._context.profiler:
            self.required_runner().open().stop_using_graphs()  # a replay reports no layers
        state = (self.input_names, self.output_names, self.input_flattener, self.output_flattener)
        if self._call is None or state != self._bound_for:  # programs set these at any time
            runner = self.required_runner()
            self._call = bind(self.call_interface(), len(runner.inputs), runner)
            self._bound_for = (*(names and names[:] for names in state[:2]), *state[2:])
        result = self._call(inputs, {})
        self.served.calls += 1
        return result

    def tensor_names(self) -> tuple[list[str], list[str]]:
        """Returns the engine's names for the tensors that the module takes, and for those that it returns."""
        runner = self.required_runner()
        return (
            list(self.input_names or (spec.name for spec in runner.inputs)),
            list(self.output_names or (spec.name for spec in runner.outputs)),
        )

    def could_take(self, arguments: Sequence[object]) -> bool:
        """Whether these are nested as one call's arguments are, and not as a list of calls."""
        flattener = self.input_flattener or Flattener.from_value([torch.empty(0)] * len(self.tensor_names()[0]))
        try:
            return all(map(torch.is_tensor, flattener.flatten(arguments)))
        except InputError:
            return False

    def example_arguments(self, tensors: Sequence[Tensor]) -> Sequence[object]:
        """Nests the engine's inputs as a call's arguments. Raises `InputError` if a built-in one is not known."""

        def value(shown: Any) -> object:
            try:
                return ast.literal_eval(shown.text or "None")
            except (ValueError, SyntaxError):
                raise InputError(f"The TRTModule has {shown} built in, which cannot be made again.") from None

        return [trees.filler(tree, value)(tensors) for tree in self.call_interface().arguments.values()]

    def call_interface(self) -> Interface:
        """Describes how the names and flatteners map to the engine, or raises if they do not."""
        runner = self.required_runner()
        takes, gives = [spec.name for spec in runner.inputs], [spec.name for spec in runner.outputs]
        given, returned = self.tensor_names()
        if sorted(given) != sorted(takes) or not set(returned) <= set(gives):
            raise EngineError(f"The names {given} and {returned} are not the engine's, {takes} and {gives}.")
        schema = self.input_flattener.schema if self.input_flattener else list(range(len(given)))
        positions = [takes.index(name) for name in given]
        arguments = {
            key: _tree(part, positions, self.constants, (key,)) for key, part in trees.items_of(schema).items()
        }
        plain = 0 if len(returned) == 1 else tuple(range(len(returned)))
        schema = self.output_flattener.schema if self.output_flattener else plain
        result = _tree(schema, [gives.index(name) for name in returned], None)
        return Interface(arguments, result, list(arguments), dict.fromkeys(arguments, _LEFT_OUT), {})

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self.runner is None:
            return
        destination[prefix + "engine"] = bytearray(self.runner.plan)
        destination[prefix + "input_names"], destination[prefix + "output_names"] = self.tensor_names()
        for key in _FLATTENERS:
            if getattr(self, key) is not None:
                destination[prefix + key] = getattr(self, key).dict()
        if self.constants:  # torch2trt reads only the flattener's own keys
            destination[prefix + "input_flattener"]["constants"] = list(self.constants.items())

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: object, strict: bool, missing: list[str], *problems: object
    ) -> None:
        absent = [prefix + key for key in ("engine", "input_names", "output_names") if prefix + key not in state]
        if absent:
            missing.extend(absent)
            return
        self.engine = state[prefix + "engine"]
        self.input_names, self.output_names = state[prefix + "input_names"], state[prefix + "output_names"]
        for key in _FLATTENERS:
            stored = state.get(prefix + key)
            setattr(self, key, Flattener.from_dict(stored) if stored else None)
        self.constants = dict((state.get(prefix + "input_flattener") or {}).get("constants", ()))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), **dict.fromkeys(("served", "_call", "_context", "_network", "parse_network"))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_call": None, "served": Served()})
        # Format 1 has each value itself, by position.
        pairs = state["constants"].items()
        self.constants = dict(((key,), repr(value)) if isinstance(key, int) else (key, value) for key, value in pairs)


def _tree(
    schema: Any, positions: Sequence[int], constants: Mapping[trees.Keys, str] | None, path: trees.Keys = ()
) -> trees.Tree:
    """Turns a checkpoint's schema into a tree: for arguments, with their `constants`, or for results."""
    if constants is not None and (schema is None or path in constants):
        return trees.Constant(_Shown(constants.get(path)))
    if schema is None or isinstance(schema, int):
        return trees.Constant(None) if schema is None else trees.Slot(positions[schema])
    items = {key: _tree(item, positions, constants, (*path, key)) for key, item in trees.items_of(schema).items()}
    return trees.Branch(type(schema), items, {})


TRTModule.__module__ = "trtsafe.torch2trt"  # pickles name the public class


def wrap(module: ModuleLike) -> TRTModule:
    """Returns a `TRTModule` with trtsafe's runner. The original still works.

    Args:
        module: A `TRTModule` that torch2trt itself made.
    """
    if isinstance(module, TRTModule):
        return module
    engine = getattr(module, "engine", None)
    if engine is None or not is_trt_module(module):
        raise EngineError(f"wrap() takes a torch2trt TRTModule that has an engine, not this {type(module).__name__}.")
    theirs = [getattr(module, key, None) for key in _FLATTENERS]
    ours = [None if flattener is None else Flattener.from_dict(flattener.dict()) for flattener in theirs]
    return TRTModule(engine, vars(module)["input_names"], vars(module)["output_names"], *ours)
