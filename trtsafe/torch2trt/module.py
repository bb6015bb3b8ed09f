"""`TRTModule`, and `wrap`."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any, Callable, Sequence

from ..errors import EngineError, InputError
from ..optional import torch
from ..runtime import api
from ..runtime.engine import Engine, load
from ..runtime.results import unpack
from .flattener import Flattener

_FLATTENERS = ("input_flattener", "output_flattener")


class TRTModule(torch.nn.Module):
    """An engine as a torch module. Its `state_dict` is the one that torch2trt reads and writes.

    `runner` is the `trtsafe.Engine` behind it.
    """

    def __init__(
        self,
        engine: Any = None,
        input_names: Sequence[str] | None = None,
        output_names: Sequence[str] | None = None,
        input_flattener: Any = None,
        output_flattener: Any = None,
    ) -> None:
        super().__init__()
        self.runner: Engine | None = None
        self.constants: dict[tuple[Any, ...], str] = {}  # the `repr` of each built-in argument, by its keys
        self.parse_network: Callable[[], Any] | None = None
        self._network: Any = None
        self._context: Any = None
        self._places: tuple[Any, list[int], list[int]] = (None, [], [])
        self.input_names, self.output_names = input_names, output_names
        self.input_flattener, self.output_flattener = input_flattener, output_flattener
        self.engine = engine

    @property
    def engine(self) -> Any:
        """TensorRT's own `ICudaEngine`."""
        return getattr(self.runner.open().loaded, "engine", None) if self.runner else None

    @engine.setter
    def engine(self, engine: Any) -> None:
        if engine is not None and not isinstance(engine, Engine):
            if not isinstance(engine, (str, os.PathLike)):
                engine = bytes(engine.serialize() if hasattr(engine, "serialize") else engine)
            engine = load(engine, torch.cuda.current_device() if torch.cuda.is_available() else 0)
        self.runner, self._context, self._network, self.parse_network = engine, None, None, None
        self._places = (None, [], [])
        self.constants = {}

    @property
    def context(self) -> Any:
        """TensorRT's own `IExecutionContext`. Once it has a profiler, every call runs on it."""
        if self.runner and self._context is None:
            self._context = self.runner.open().sole_context()
        return self._context

    @property
    def network(self) -> Any:
        """The network of a module that was built with `keep_network`."""
        if self._network is None and self.parse_network:
            self._network = self.parse_network()
        if self._network is None:
            raise AttributeError("network")
        return self._network

    def enable_profiling(self) -> None:
        self._require_runner()
        if not self.context.profiler:
            self.context.profiler = api.tensorrt().Profiler()

    def _require_runner(self) -> Engine:
        if self.runner is None:
            raise EngineError("This TRTModule has no engine yet. Load one with load_state_dict().")
        return self.runner

    def forward(self, *inputs: Any) -> Any:
        runner = self._require_runner()
        if self._context is not None and self._context.profiler:
            runner.open().stop_using_graphs()  # a replay reports no layers
        for path, value in self.constants.items():
            with suppress(LookupError, TypeError):  # it was left out
                given = repr(reduce(getitem, path, inputs))
                if given != value:
                    name = str(path[0]) + "".join(f"[{key!r}]" for key in path[1:])
                    raise InputError(f"Argument {name} is {given}, but the engine has {value} built in.")
        names, from_given, to_returned = self._places
        if names != (self.input_names, self.output_names):
            names, from_given, to_returned = self._places = self._find_places(runner)
        flat = inputs if self.input_flattener is None else self.input_flattener.flatten(inputs)
        if len(flat) != len(from_given):
            raise InputError(f"{len(flat)} inputs were given, and the engine takes {len(from_given)}.")
        results = unpack(runner(*[flat[place] for place in from_given]))
        outputs = [results[place] for place in to_returned]
        if self.output_flattener is not None:
            return self.output_flattener.unflatten(outputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _names(self, runner: Engine) -> tuple[list[str], list[str]]:
        return (
            list(self.input_names or (spec.name for spec in runner.inputs)),
            list(self.output_names or (spec.name for spec in runner.outputs)),
        )

    def _find_places(self, runner: Engine) -> tuple[Any, list[int], list[int]]:
        signature = runner.signature
        takes, gives = [spec.name for spec in signature.inputs], [spec.name for spec in signature.outputs]
        given, returned = self._names(runner)
        if sorted(given) != sorted(takes) or not set(returned) <= set(gives):
            raise EngineError(f"The names {given} and {returned} are not the engine's, {takes} and {gives}.")
        names = tuple(each and each[:] for each in (self.input_names, self.output_names))
        return names, [given.index(name) for name in takes], [gives.index(name) for name in returned]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.runner is None:
            return
        destination[prefix + "engine"] = bytearray(self.runner.plan)
        destination[prefix + "input_names"], destination[prefix + "output_names"] = self._names(self.runner)
        for key in _FLATTENERS:
            if getattr(self, key) is not None:
                destination[prefix + key] = getattr(self, key).dict()
        if self.constants:  # torch2trt reads only the flattener's own keys
            destination[prefix + "input_flattener"]["constants"] = list(self.constants.items())

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *problems: Any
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
        return {**self.__dict__, "_context": None, "_network": None, "parse_network": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # Format 1 has each value itself, by position.
        self.constants = dict(
            ((key,), repr(it)) if isinstance(key, int) else (key, it) for key, it in state["constants"].items()
        )


TRTModule.__module__ = "trtsafe.torch2trt"  # pickles name the public class


def wrap(module: Any) -> TRTModule:
    """A `TRTModule` with trtsafe's runner, for one that torch2trt itself made. The original still works."""
    if isinstance(module, TRTModule):
        return module
    if getattr(module, "engine", None) is None or not hasattr(module, "input_names"):
        raise EngineError(f"wrap() takes a torch2trt TRTModule that has an engine, not this {type(module).__name__}.")
    theirs = [getattr(module, key, None) for key in _FLATTENERS]
    ours = [None if flattener is None else Flattener.from_dict(flattener.dict()) for flattener in theirs]
    return TRTModule(module.engine, module.input_names, module.output_names, *ours)
