"""Sends a request to a subprocess, and runs it there."""

from __future__ import annotations

import gc
import io
import marshal
import os
import pydoc
import sys
import threading
from contextlib import ExitStack
from contextvars import ContextVar
from importlib import import_module
from types import CellType, FunctionType, ModuleType
from typing import Any, Mapping, NoReturn

import cloudpickle

from ....builder.subprocesses import Unavailable
from ....builder.transient import raise_if_transient
from ....optional import torch
from ....torch_private import custom_onnx_symbolics
from ...state import copies, objects
from ...state.guards import is_library_hook
from ...state.own_code import is_own_file
from . import memory, request
from .code import Code
from .request import Built, Refused, Request

_LOCK, _REENTRANT_LOCK = type(threading.Lock()), type(threading.RLock())


def write(sent: Request, path: str) -> None:
    """Pickles a request, or raises `Unavailable`. The user's own code is pickled by value, as it is in this process."""
    if sent.options.get("hook"):
        raise Unavailable("hook= cannot run in a subprocess.")
    symbolics = (getattr(function, "__code__", None) for function in custom_onnx_symbolics())
    if any(code and is_own_file(code.co_filename) for code in symbolics):
        raise Unavailable("The program has registered ONNX symbolics of its own.")
    try:
        code = Code((sent.module, sent.arguments))
        for table in (vars(sent.module).get(name, {}) for name in objects.FORWARD_HOOKS):
            for key in [key for key, hook in table.items() if not is_library_hook(hook)]:
                del table[key]  # these run outside `forward`, and may hold anything
        with ExitStack() as stack, open(path, "wb") as file:
            for name in code.own_modules.keys() - cloudpickle.list_registry_pickle_by_value() - {"__main__"}:
                cloudpickle.register_pickle_by_value(code.own_modules[name])
                stack.callback(cloudpickle.unregister_pickle_by_value, code.own_modules[name])
            torch.save((code.patches, _torch_settings(), sent), file, pickle_module=_PICKLE, pickle_protocol=4)
    except Exception as error:
        raise_if_transient(error)
        raise Unavailable(f"It cannot be pickled: {error!r}") from error


def run_in_subprocess(path: str, share: memory.Share | None, isolates_builder: bool) -> Built | Refused:
    """Reads a request and runs it. This runs in the subprocess."""
    try:
        with memory.kept_within(share):
            default_workspace = share and share.budget // 2
            overrides = {
                "progress": False,
                "default_workspace": default_workspace,
                "isolates_builder": isolates_builder,
            }
            outcome = request.run(_read(path), **overrides)
            if isinstance(outcome, Built):
                outcome.engine.unload()
            return outcome
    finally:
        gc.collect()
        torch.cuda.empty_cache()


def _read(path: str) -> Request:
    try:
        patches, settings, sent = torch.load(path, weights_only=False)
    except Exception as error:
        raise_if_transient(error)
        raise Unavailable(f"It cannot be unpickled in another process: {error!r}") from error
    os.unlink(path)
    for kind, name, function in patches:
        setattr(kind, name, function)
    torch.set_default_dtype(settings["dtype"])
    torch.set_num_threads(settings["threads"])
    return sent


def _torch_settings() -> Mapping[str, Any]:
    return {
        "dtype": torch.get_default_dtype(),
        "threads": min(torch.get_num_threads(), max((os.cpu_count() or 1) // 2, 1)),
    }


class _Unpicklable:
    """Replaces an object that cannot be pickled, such as a socket. A module that uses it is built in the parent."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"A {vars(self).get('_kind')} cannot be sent to another process, and it needs its {name}.")


class _Pickler(cloudpickle.CloudPickler):
    """Pickles modules as `copies.copy_of` copies them, ignoring their own `__getstate__`."""

    def reducer_override(self, value: Any) -> Any:
        kind: Any = type(value)
        if kind in (_LOCK, _REENTRANT_LOCK):
            return _new_lock, (kind is _REENTRANT_LOCK,)
        if issubclass(kind, ModuleType) and kind is not ModuleType:  # as `torch.backends.cudnn` and `transformers` are
            return pydoc.locate, (value.__name__,)
        if kind is ContextVar:
            return _new_variable, (value.name, *filter(lambda held: held is not self, [_current(value, self)]))
        if isinstance(value, torch.jit.ScriptModule):
            file = io.BytesIO()
            torch.jit.save(value, file)
            return _load_script, (file.getvalue(),)
        if isinstance(value, torch.nn.Module) and kind.__reduce__ is object.__reduce__:
            return object.__new__, (kind,), dict(vars(value)), None, None, _set_attributes
        if isinstance(value, FunctionType) and _is_an_installed_closure(value):
            cells = [[content for _, content in objects.members(cell)] for cell in value.__closure__ or ()]
            state = cells, value.__defaults__, value.__kwdefaults__, vars(value), value.__qualname__
            return (
                _new_function,
                (marshal.dumps(value.__code__), value.__globals__["__name__"]),
                state,
                None,
                None,
                _fill,
            )
        reduced = super().reducer_override(value)
        is_known = reduced is not NotImplemented or kind in self.dispatch_table or isinstance(value, (type, ModuleType))
        if is_known or torch.is_tensor(value) or copies.can_be_copied(value):
            return reduced
        return _Unpicklable, (kind.__name__,)


_PICKLE = ModuleType("cloudpickle")  # as `torch.save` takes one
vars(_PICKLE).update(Pickler=_Pickler, dump=cloudpickle.dump)


def _is_an_installed_closure(function: FunctionType) -> bool:
    """Whether it is a library's local function. cloudpickle would give it copies of that library's globals."""
    home = sys.modules.get(function.__globals__.get("__name__", ""))
    is_installed = home and vars(home) is function.__globals__ and not is_own_file(function.__code__.co_filename)
    return bool(is_installed) and "<" in function.__qualname__ and function.__globals__["__name__"] != "__main__"


def _current(variable: ContextVar[Any], unset: object) -> object:
    try:
        return variable.get()
    except LookupError:
        return unset


def _new_lock(is_reentrant: bool) -> object:
    return threading.RLock() if is_reentrant else threading.Lock()


def _new_variable(name: str, *default: object) -> ContextVar[Any]:
    return ContextVar(name, default=default[0]) if default else ContextVar(name)


def _load_script(content: bytes) -> object:
    return torch.jit.load(io.BytesIO(content))


def _set_attributes(module: object, attributes: Mapping[str, object]) -> None:
    vars(module).update(attributes)


def _new_function(code: bytes, home: str) -> FunctionType:
    loaded = marshal.loads(code)
    return FunctionType(loaded, vars(import_module(home)), closure=tuple(CellType() for _ in loaded.co_freevars))


def _fill(function: FunctionType, state: Any) -> None:
    cells, function.__defaults__, function.__kwdefaults__, attributes, function.__qualname__ = state
    vars(function).update(attributes)
    for cell, contents in zip(function.__closure__ or (), cells):
        for content in contents:
            cell.cell_contents = content
