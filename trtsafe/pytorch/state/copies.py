"""Copies a module, so that nothing which happens to the copy can reach the original."""

from __future__ import annotations

import copy
import weakref
from contextlib import contextmanager, suppress
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any, Callable, Iterable, Iterator

from ...errors import BuildError
from ...foreign import Module, Tensor
from ...optional import torch
from ...torch_private import BACKWARD_HOOKS, COMPILED_CALL
from . import objects
from .guards import is_library_hook
from .weights import ORDINARY_TENSORS

_LARGEST_COPIED_BUFFER = 1 << 20  # items


@torch.no_grad()  # or the copies of TorchScript's weights would have a history
def copy_of(value: Any, shares_weights: bool = False, memo: dict[int, Any] | None = None) -> Any:
    """Makes a deep copy. Only what cannot be copied at all, such as a lock or an open file, is shared.

    Hooks and closures keep their outside references, so a hook still reports to its owner. Where they hold a part of
    the original, they get the copy's.
    With `shares_weights`, it shares the memory of the weights. `memo` is as for `copy.deepcopy`.
    """
    duplicates = {} if memo is None else memo
    own = {id(held): held for _, held, _ in objects.reachable(value, duplicates, enter_outside=False)}
    modules = [held for key, held in own.items() if _is_python_module(held) and key not in duplicates]
    duplicates.update({id(module): object.__new__(type(module)) for module in modules})
    functions = [held for held in own.values() if isinstance(held, FunctionType)]
    hooks = [hook for table in _hook_tables(modules) for hook in table.values() if not is_library_hook(hook)]

    def duplicate_of(held: object) -> object:
        return copy.deepcopy(held, duplicates) if id(held) in own else held

    try:
        for key, held in own.items():
            if key not in duplicates and isinstance(held, torch.Tensor):
                duplicates[key] = _tensor_copy(held, shares_weights, duplicates)
            elif key not in duplicates and not can_be_copied(held):
                duplicates[key] = held
        for wrapper in filter(None, map(objects.wrapper_of, modules)):
            if wrapper.has_weights:
                duplicates[id(wrapper)] = _rebound(wrapper.torch_forward, duplicate_of)
        for reference in (held for held in own.values() if type(held) is weakref.ref and id(held()) in own):
            duplicates[id(reference)] = weakref.ref(duplicate_of(reference()))
        for function in (*functions, *hooks):
            duplicates[id(function)] = _rebound(function, duplicate_of)
        for module in modules:
            vars(duplicates[id(module)]).update(copy.deepcopy(_own_attributes(module), duplicates))
        return copy.deepcopy(value, duplicates)
    except Exception as error:
        is_memory = isinstance(error, MemoryError) or "out of memory" in str(error)
        reason = "there is no memory for another. Move it to the CPU." if is_memory else repr(error)
        raise BuildError(f"The {type(value).__name__} cannot be copied: {reason}") from error


def frozen(module: Module) -> Module:
    """Makes a copy that shares the weights, and has the module's own `forward`."""
    wrapper = objects.wrapper_of(module)
    if vars(module).get("forward") is wrapper:
        return copy_of(module, shares_weights=True)
    duplicate, forward = copy_of((module, wrapper), shares_weights=True)
    vars(duplicate)["forward"] = forward
    return duplicate


@contextmanager
def private_hooks(module: Module) -> Iterator[None]:
    """A context in which the module's hooks report to copies of their owners, so that the user sees no calls."""
    memo = {id(held): held for _, held, _ in objects.reachable(module, enter_outside=False)}
    tables = [(table, dict(table)) for table in _hook_tables(module.modules())]
    try:
        for table, hooks in tables:
            for key, hook in hooks.items():
                if not is_library_hook(hook):
                    table[key] = _rebound(hook, partial(copy_of, memo=memo))
        yield
    finally:
        for table, hooks in tables:
            table.update({key: hook for key, hook in hooks.items() if key in table})


def _is_python_module(value: object) -> bool:
    return isinstance(value, torch.nn.Module) and not isinstance(value, torch.jit.ScriptModule)


def _hook_tables(modules: Iterable[Module]) -> list[dict[int, Callable[..., object]]]:
    names = (*objects.FORWARD_HOOKS, *BACKWARD_HOOKS)
    return [vars(module)[name] for module in modules for name in names if name in vars(module)]


def _own_attributes(module: Module) -> dict[str, object]:
    """Returns a module's attributes, without `torch.compile`'s and trtsafe's wrappers, which run the original."""
    attributes, wrapper = dict(vars(module)), objects.wrapper_of(module)
    attributes.pop(COMPILED_CALL, None)
    if wrapper and wrapper.has_weights:
        del attributes["_apply"]
        if not wrapper.replaced and attributes.get("forward") is wrapper:
            del attributes["forward"]
    return attributes


def _tensor_copy(tensor: Tensor, shares_weights: bool, duplicates: dict[int, Any]) -> Tensor:
    """Copies a tensor. With `shares_weights`, a weight or a large buffer shares its memory."""
    if type(tensor) not in ORDINARY_TENSORS:
        return copy.deepcopy(tensor)
    values, is_weight = torch.Tensor.detach(tensor), isinstance(tensor, torch.nn.Parameter)
    if not (shares_weights and (is_weight or tensor.numel() > _LARGEST_COPIED_BUFFER)):
        values = copy.deepcopy(values, duplicates) if is_weight else values.clone()  # weights may share their memory
    duplicate = torch.nn.Parameter(values, tensor.requires_grad) if is_weight else values
    vars(duplicate).update(vars(tensor))
    return duplicate


def can_be_copied(value: object) -> bool:
    if isinstance(value, (FunctionType, MethodType, objects.ForwardWrapper)) or hasattr(type(value), "__deepcopy__"):
        return True
    try:
        return bool(value.__reduce_ex__(4))
    except Exception:
        return False


def _rebound(value: object, duplicate_of: Callable[[object], object], above: tuple[int, ...] = ()) -> Any:
    """Returns the same callable, with `duplicate_of` each object that it holds."""

    def inner(held: object) -> Any:
        return held if id(held) in above else _rebound(held, duplicate_of, (*above, id(value)))

    if isinstance(value, MethodType):
        return MethodType(value.__func__, inner(value.__self__))
    if isinstance(value, partial):
        keywords = {name: inner(held) for name, held in value.keywords.items()}
        return partial(inner(value.func), *map(inner, value.args), **keywords)
    if not isinstance(value, FunctionType):
        return duplicate_of(value)
    cells = list(value.__closure__ or ())
    for index, cell in enumerate(cells):
        with suppress(ValueError):  # an empty cell
            contents = inner(cell.cell_contents)
            cells[index] = cell if contents is cell.cell_contents else CellType(contents)
    defaults = tuple(map(inner, value.__defaults__ or ()))
    if list(map(id, (*cells, *defaults))) == list(map(id, (*(value.__closure__ or ()), *(value.__defaults__ or ())))):
        return value  # which pickle finds by its name
    function = FunctionType(value.__code__, value.__globals__, value.__name__, defaults, tuple(cells))
    function.__kwdefaults__, function.__dict__ = value.__kwdefaults__, value.__dict__
    function.__qualname__ = value.__qualname__
    return function
