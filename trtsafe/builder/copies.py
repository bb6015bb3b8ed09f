"""A module of our own to run, so that nothing can happen to the caller's."""

from __future__ import annotations

import copy
from contextlib import suppress
from types import CellType, FunctionType, MethodType
from typing import Any

from ..errors import BuildError
from ..optional import torch


class _Detaching(torch.overrides.TorchFunctionMode):
    """torch refuses to copy a computed tensor, such as the weight under `weight_norm`."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **(kwargs or {}))


def copy_of(value: Any, memo: dict[int, Any] | None = None) -> Any:
    """What cannot be copied, such as a lock or an open file, is shared."""
    try:
        with _Detaching():
            return copy.deepcopy(value, memo)
    except Exception as error:
        if isinstance(error, MemoryError) or "out of memory" in str(error):
            raise BuildError(
                "A build runs a copy of the module, and there is no memory for one. Move it to the CPU."
            ) from error
        return value


def copy_module(module: Any, to_cpu: bool = False) -> Any:
    """In eval mode. Its parts are copied one by one, so that one which cannot be costs no other."""
    memo: dict[int, Any] = {}
    for tensor in (*module.parameters(), *module.buffers()) if to_cpu else ():
        moved = tensor.detach().to("cpu", copy=True)
        memo[id(tensor)] = torch.nn.Parameter(moved, False) if isinstance(tensor, torch.nn.Parameter) else moved
    parts = [part for part in module.modules() if not isinstance(part, torch.jit.ScriptModule)]
    memo.update({id(part): object.__new__(type(part)) for part in parts})
    for part in parts:
        vars(memo[id(part)]).update({name: copy_of(value, memo) for name, value in vars(part).items()})
        vars(memo[id(part)]).pop("_compiled_call_impl", None)  # it runs the original
    for part in parts:
        own = vars(memo[id(part)])
        hooks = [value for name, value in own.items() if name.endswith("_hooks") and isinstance(value, dict)]
        for holder in (own, *hooks):
            holder.update({key: _rebound(value, memo) for key, value in holder.items()})
    copied = copy_of(module, memo)
    copied.eval()
    return copied


def _rebound(function: Any, memo: dict[int, Any]) -> Any:
    """A lambda or hook that closes over a part of the original gets the copy's."""
    if not isinstance(function, FunctionType):
        return function

    def moved(value: Any) -> Any:
        if isinstance(value, MethodType) and id(value.__self__) in memo:
            return MethodType(value.__func__, memo[id(value.__self__)])
        return memo.get(id(value), value)

    cells = list(function.__closure__ or ())
    for index, cell in enumerate(cells):
        with suppress(ValueError):  # an empty cell
            if moved(cell.cell_contents) is not cell.cell_contents:
                cells[index] = CellType(moved(cell.cell_contents))
    defaults = tuple(map(moved, function.__defaults__ or ()))
    rebound = FunctionType(function.__code__, function.__globals__, function.__name__, defaults, tuple(cells))
    rebound.__kwdefaults__, rebound.__dict__ = function.__kwdefaults__, function.__dict__
    return rebound
