"""Lists the objects that a module refers to. The guards watch those, and a copy duplicates them."""

from __future__ import annotations

import copyreg
import logging
import weakref
from collections import deque
from contextlib import suppress
from enum import Enum
from functools import partial, reduce
from itertools import chain
from types import CellType, FrameType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, Callable, Collection, Iterator, TypeVar

from ...foreign import Module
from ...optional import torch
from ...runtime.engine import Engine

VALUES = (type(None), bool, int, float, complex, str, bytes, Enum, torch.dtype, torch.device)
FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_CLOSED = (*VALUES, type, ModuleType, logging.Logger, Engine, torch.Tensor, torch.fx.Graph, torch.fx.Node)
# What torch keeps in every module, and no call reads.
_BOOKKEEPING = {name for name in vars(torch.nn.Module()) if name.endswith(("_set", "_hook")) or "_hooks" in name}
Wrapper = TypeVar("Wrapper", bound="ForwardWrapper")


class ForwardWrapper:
    """Replaces a module's `forward` attribute. Only the function that it `replaced` belongs to the model."""

    __slots__ = ("module", "replaced")  # and no dict, which `functools.wraps` would copy into the model
    has_weights = True

    def attach(self, module: Module) -> None:
        own = module.forward  # which TorchScript only now puts among the attributes
        self.module, self.replaced = module, own if "forward" in vars(module) else None
        vars(module).update(forward=self, _apply=self.apply_to_weights)

    def detach(self) -> None:
        del vars(self.module)["forward"], vars(self.module)["_apply"]
        if self.replaced:
            vars(self.module)["forward"] = self.replaced
        self.module = self.replaced = None

    def apply_to_weights(self, *args: object, **kwargs: object) -> Module:
        """Replaces the module's `_apply`, which `to` and `cpu` call, so that engines leave the GPU with the weights."""
        was_on_gpu = self._is_on_gpu()
        result = type(self.module)._apply(self.module, *args, **kwargs)
        if was_on_gpu and not self._is_on_gpu():
            self.release()
        return result

    def _is_on_gpu(self) -> bool:
        return any(tensor.is_cuda for tensor in chain(self.module.parameters(), self.module.buffers()))

    def release(self) -> None:
        """Frees the engines' memory on the GPU."""
        raise NotImplementedError

    @property
    def torch_forward(self) -> Callable[..., Any]:
        """The module's own `forward`."""
        return self.forward_of(self.module)

    def forward_of(self, module: Module) -> Callable[..., Any]:
        return self.replaced or type(module).forward.__get__(module, type(module))

    def called_module(self, frame: FrameType) -> Module:
        """Returns the module that `frame` is calling: this wrapper's, or a shallow copy of that, which shares the
        wrapper.
        """
        caller = frame.f_locals.get("self")
        is_copy = (
            caller is not self.module and type(caller) is type(self.module) and vars(caller).get("forward") is self
        )
        return caller if is_copy else self.module

    def __getattr__(self, name: str) -> object:
        """Forwards the attributes that `inspect.signature` and similar functions read to the module's own `forward`."""
        if name == "__wrapped__":
            return self.torch_forward
        if name in ("__name__", "__qualname__", "__annotations__", "__code__", "__defaults__", "__self__"):
            return getattr(self.torch_forward, name)
        raise AttributeError(f"A compiled module's forward has no {name}. TorchScript needs the model itself.")


def submodule(root: Module, name: str) -> Module:
    """Finds a submodule by its dotted name, as `get_submodule` does, which TorchScript lacks."""
    return reduce(getattr, name.split("."), root) if name else root


def wrapper_of(module: Module) -> Any:
    """Returns a module's wrapper, or None. It is found by `_apply`, as another library may have wrapped `forward`."""
    wrapper = getattr(vars(module).get("_apply"), "__self__", None)
    return wrapper if isinstance(wrapper, ForwardWrapper) else None


def unwrap_shallow_copies(root: Module) -> None:
    """Takes the wrapper off each submodule that `copy.copy` has made. It would run the original."""
    for part in root.modules():
        wrapper = wrapper_of(part)
        if wrapper and wrapper.has_weights and wrapper.module is not part and vars(part).get("forward") is wrapper:
            del vars(part)["_apply"], vars(part)["forward"]
            vars(part).update({"forward": wrapper.replaced} if wrapper.replaced else {})


def wrappers(root: Module, kind: type[Wrapper]) -> dict[str, Wrapper]:
    """Returns the wrappers of a kind within a module, by their submodule's name."""
    return {name: wrapper_of(part) for name, part in root.named_modules() if isinstance(wrapper_of(part), kind)}


def members(value: object) -> list[tuple[Any, Any]]:
    """Lists what `value` holds directly, each with its key, position or name.

    An object's attributes come as one dict.
    """
    if isinstance(value, _CLOSED):
        return []
    if isinstance(value, ForwardWrapper):
        return [("", value.replaced)]
    if isinstance(value, FunctionType):
        return [("", held) for held in (*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__)]
    if isinstance(value, MethodType):
        is_ours = isinstance(value.__self__, ForwardWrapper)  # trtsafe's own code is no part of a saved state
        return [("", value.__self__)] if is_ours else [("", value.__func__), ("", value.__self__)]
    if isinstance(value, CellType):
        with suppress(ValueError):  # it is empty
            return [("", value.cell_contents)]
    if isinstance(value, weakref.ref):
        return [("", value())]
    found: list[tuple[Any, Any]] = []
    if isinstance(value, (dict, MappingProxyType)):
        found += value.items()
    elif isinstance(value, (list, tuple, deque)):
        found += enumerate(value)
    elif isinstance(value, (set, frozenset)):
        found += (("", item) for item in sorted(value, key=repr))
    elif isinstance(value, partial):
        found += (("", held) for held in (value.func, value.args, value.keywords))
    found += ((name, getattr(value, name, None)) for name in slot_names(value))
    if type(value).__dictoffset__:
        found.append(("", vars(value)))
    return found


def slot_names(value: object) -> list[str]:
    return copyreg._slotnames(type(value))  # type: ignore[attr-defined]


def reachable(
    root: object,
    skipped: Collection[int] = (),
    enter_outside: bool = True,
    skipped_attributes: Collection[tuple[int, str]] = (),
) -> Iterator[tuple[str, Any, list[tuple[Any, Any]]]]:
    """Yields each object under `root` once, with its dotted path and its members. Hooks are not entered.

    `enter_outside` follows closures and weak references, which may lead to what the root does not own.
    Each of the `skipped_attributes` is the id of a module's `__dict__`, and a name in it.
    """
    seen, attribute_tables = {id(root), *skipped}, set()
    pending = [] if id(root) in skipped else [("", root)]
    while pending:
        path, value = pending.pop()
        held = members(value) if enter_outside or not isinstance(value, (FunctionType, weakref.ref)) else []
        if isinstance(value, torch.nn.Module):
            attribute_tables.add(id(vars(value)))
        elif id(value) in attribute_tables:
            left_out = _BOOKKEEPING.union(name for table, name in skipped_attributes if table == id(value))
            held = sorted(pair for pair in held if pair[0] not in left_out)
        yield path, value, held
        for key, member in held:
            if not isinstance(member, VALUES) and id(member) not in seen:
                seen.add(id(member))
                pending.append((join(path, key), member))


def join(path: str, key: object) -> str:
    """Returns the path of a member, as a user would write it."""
    is_hidden = isinstance(key, str) and key in ("", "_modules", "_parameters", "_buffers")
    return path if is_hidden else f"{path}.{key}".lstrip(".")
