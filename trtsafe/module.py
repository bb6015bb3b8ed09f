"""An engine as a torch module. `compile` and `TRTModule` share it."""

from __future__ import annotations

import copy
from typing import Any, Callable, Mapping, NamedTuple, NoReturn, Sequence

from . import trees
from .errors import EngineError, InputError
from .kinds import Module
from .optional import torch
from .runtime.engine import Engine, load
from .runtime.results import Outputs


class Interface(NamedTuple):
    """How a module's arguments and results map to an engine's tensors."""

    arguments: Mapping[Any, Any]  # each one's tree, by name; slots are numbered as the engine's inputs
    result: Any  # a tree, with slots numbered as the engine's outputs
    positions: Sequence[Any]  # the names of the arguments that may come by position
    defaults: Mapping[Any, Any]  # what an argument amounts to when it is left out
    settings: Mapping[str, Any]  # what one amounts to when it is None, as transformers' configuration says


class EngineModule(torch.nn.Module):
    """`runner` is the `trtsafe.Engine` behind it, and goes into its `state_dict` as "engine"."""

    def __init__(self, runner: Engine | None = None, interface: Interface | None = None) -> None:
        super().__init__()
        self.runner, self.interface = runner, interface
        self._call: Callable[..., Any] | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._call is None:
            assert self.interface
            self._call = bind(self.required_runner(), self.interface)
        return self._call(args, kwargs)

    def required_runner(self) -> Engine:
        if self.runner is None:
            raise EngineError(f"This {type(self).__name__} has no engine yet. Load one with load_state_dict().")
        return self.runner

    def set_plan(self, plan: Any) -> None:
        self.runner = load(plan, torch.cuda.current_device() if torch.cuda.is_available() else 0)
        self._call = None

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if self.runner is not None:
            destination[prefix + "engine"] = bytearray(self.runner.plan)

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *problems: Any
    ) -> None:
        key = prefix + "engine"
        if key in state:
            self.set_plan(bytes(state[key]))
        else:
            missing.append(key)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_call": None}


def bind(engine: Engine, interface: Interface) -> Callable[[Sequence[Any], Mapping[str, Any]], Any]:
    """All that can be worked out once is, as a call may cost only microseconds more than the engine's."""
    arguments, result, positions, defaults, settings = interface
    readers = {name: trees.reader(tree, str(name)) for name, tree in arguments.items()}
    fill, count, required = trees.filler(result, _callers_own), len(engine.inputs), len(arguments)

    def effective(name: Any, value: Any) -> Any:
        return settings.get(name) if value is None else value

    # Where the arguments are just the engine's inputs, they go straight to it.
    places = {name: tree.place for name, tree in arguments.items() if isinstance(tree, trees.Slot)}
    flat = sorted(places, key=places.__getitem__) if len(places) == required else None
    by_position, by_name = count if flat == list(positions[:count]) else None, set(places)

    def call(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if not args and flat and kwargs.keys() == by_name:
            outputs = engine(*map(kwargs.__getitem__, flat))
        else:
            outputs = engine(*(args if len(args) == by_position and not kwargs else tensors_of(args, kwargs)))
        return fill(tuple(outputs) if type(outputs) is Outputs else (outputs,))

    def tensors_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        given = dict(zip(positions, args), **kwargs)
        if len(given) != len(args) + len(kwargs):
            raise InputError(
                f"Too many arguments were given, or one twice. The engine was built for {list(arguments)}."
            )
        tensors, seen = [None] * count, 0
        for name, value in given.items():
            if name in readers:
                readers[name](effective(name, value), tensors)
                seen += 1
            elif value is not (default := defaults.get(name)):
                if name not in defaults and name not in settings:  # it went to **kwargs, whose defaults no one can tell
                    new = [key for key, it in given.items() if key not in readers and it is not defaults.get(key)]
                    raise InputError(f"The engine was built without {new}. Give them in the examples too, by name.")
                trees.reader(trees.Constant(effective(name, default)), str(name))(effective(name, value), tensors)
        for name in (name for name in arguments if name not in given) if seen < required else ():
            if not isinstance(arguments[name], trees.Constant):
                raise InputError(f"Argument {name} is missing. The engine was built for {list(arguments)}.")
            readers[name](effective(name, defaults.get(name)), tensors)
        return tensors

    return call


def _callers_own(value: Any) -> Any:
    try:
        return copy.copy(value)
    except TypeError:  # a lock, or an open file
        return value


class Hollow:
    """Stands for a weight that lives on in an engine. It tells its shape and type, and refuses to be computed with."""

    def __init__(self, name: str, tensor: Any) -> None:
        self.name, self.shape, self.dtype, self.device = name, tensor.shape, tensor.dtype, tensor.device

    def size(self, axis: int | None = None) -> Any:
        return self.shape if axis is None else self.shape[axis]

    def _refuse(self, *_: object) -> NoReturn:
        raise EngineError(
            f"The weight {self.name!r} is inside an engine now. Do this step before compiling, or choose other parts=."
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __matmul__ = __rmatmul__ = __getitem__ = _refuse
    T = data = property(_refuse)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        given = torch.utils._pytree.tree_flatten((args, kwargs))[0]
        next(value for value in given if isinstance(value, cls))._refuse()


def engines(module: Module) -> dict[str, Engine]:
    """The engines within a module, by the name of the submodule that each stands for. The whole's name is "".

    Args:
        module: What `compile` returned, or any module that holds such or a `TRTModule`.
    """
    found = {name: getattr(vars(part).get("forward"), "args", [part])[0] for name, part in module.named_modules()}
    homes = {id(held): name for name, held in reversed(found.items()) if isinstance(held, EngineModule)}
    return {name: held.runner for name, held in found.items() if homes.get(id(held)) == name and held.runner}
