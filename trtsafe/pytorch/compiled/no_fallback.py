"""`fallback=False`: a module without torch's weights, which raises wherever torch would have had to run."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Collection, NoReturn, Sequence

from ... import trees
from ...errors import EngineError, InputError
from ...foreign import DType, Module, TorchDevice
from ...kinds import Args, Kwargs
from ...optional import torch
from ...runtime.engine import Engine
from ..reasons import Reason
from ..state import objects
from ..state.snapshot import Snapshot, is_library_hook
from .binding import Bound, Interface, bind
from .calls import Call, ambient_obstacle
from .shared import lock

_LARGEST_KEPT_BUFFER = 1 << 16  # items. Code around a model often reads its small buffers
_ADVICE = "It was compiled with fallback=False, so torch cannot run it."


class EnginesOnly(objects.ForwardWrapper):
    """Stands in a module's `forward`, with engines for the one state that the module is in."""

    __slots__ = ("_bound", "_fingerprint", "_snapshot", "engine_calls", "forms")
    has_weights = False

    def __init__(self, forms: Sequence[tuple[Engine, Interface]]) -> None:
        self.forms, self.engine_calls = list(forms), 0
        self._bound: list[Bound] = []
        self._snapshot: Snapshot | None = None
        self._fingerprint: bytes | None = None

    def attach(self, module: Module) -> None:
        super().attach(module)
        for inner in module.modules():
            if any(isinstance(value, DroppedWeight) for part in inner.modules() for value in vars(part).values()):
                inner._state_dict_hooks["trtsafe"] = inner._load_state_dict_pre_hooks["trtsafe"] = RefuseStateDict()
        self.seal()

    def seal(self) -> None:
        """Takes the module's present state for the one that the engines stand for, unless that is known."""
        if self._snapshot is None:
            snapshot = Snapshot(self.module)
            fingerprint = snapshot.fingerprint() if self._fingerprint is None else self._fingerprint
            with lock:
                self._bound = [bind(interface, len(engine.inputs), engine) for engine, interface in self.forms]
                self._fingerprint, self._snapshot = fingerprint, snapshot

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        self.seal()
        obstacle = ambient_obstacle()
        reason = obstacle and obstacle.value
        result = None if reason else self._run(args, kwargs)
        if not reason and torch.is_grad_enabled() and self._wants_gradient(Call(args, kwargs)):
            reason = Reason.REQUIRES_GRAD.value
        if self.called_module(sys._getframe(1)) is not self.module:
            reason = "It is a shallow copy, whose changes could not be seen."
        if reason or not self._is_unchanged():
            raise EngineError(f"{type(self.module).__name__} cannot be called. {reason or self._change()} {_ADVICE}")
        with lock:
            self.engine_calls += 1
        return result

    def _run(self, args: Args, kwargs: Kwargs) -> object:
        for bound in self._bound[:-1]:
            with suppress(InputError):
                return bound(args, kwargs)
        return self._bound[-1](args, kwargs)

    def _wants_gradient(self, call: Call) -> bool:
        return any(tensor.requires_grad for tensor in call.tensors) or bool(
            self._snapshot and self._snapshot.wants_gradient()
        )

    def _is_unchanged(self) -> bool:
        """Whether the module is in the state that the engines stand for, or in an equal one."""
        if not self._fingerprint or not self._snapshot or self._snapshot.holds():
            return bool(self._fingerprint)
        now = Snapshot(self.module)
        now.checksums(self._snapshot)
        if now.fingerprint() != self._fingerprint:
            return False
        with lock:
            self._snapshot = now
        return True

    def _change(self) -> str:
        paths = [repr(change.path) for change in self._snapshot.changes()[:3]] if self._snapshot else []
        return f"It has changed since it was compiled{', in ' if paths else ''}{', '.join(paths)}."

    def release(self) -> None:
        for engine, _ in self.forms:
            engine.unload()

    def has_changed(self) -> bool:
        self.seal()
        return not self._is_unchanged()

    def mark_changed(self) -> None:
        """Makes every call raise, for a module that had changed before it was saved."""
        self._fingerprint = b""


class RefuseStateDict:
    """The hook by which a module without its weights refuses to give or take a `state_dict`."""

    def __call__(self, *_: object) -> NoReturn:
        raise EngineError(
            "This module's weights are inside its engines, as it was compiled with fallback=False. It has no "
            "state_dict. Store it with torch.save(module, path)."
        )


def drop_weights(part: Module, prefix: str, needed: Collection[int]) -> None:
    """Drops a part's weights, but for those whose ids are `needed`."""
    for path, inner in list(part.named_modules(prefix=prefix)):
        if isinstance(inner, torch.jit.ScriptModule):
            continue
        for table in (vars(inner)[name] for name in objects.FORWARD_HOOKS):
            for key in [key for key, hook in table.items() if is_library_hook(hook)]:
                del table[key]  # it would compute with the weights
        first = next(inner.parameters(recurse=False), None)
        for table in (inner._parameters, inner._buffers, vars(inner)):
            least = 0 if table is inner._parameters else _LARGEST_KEPT_BUFFER
            for name, tensor in list(table.items()):
                if torch.is_tensor(tensor) and tensor.numel() >= least and id(tensor) not in needed:
                    del table[name]
                    vars(inner)[name] = DroppedWeight(
                        f"{path}.{name}".lstrip("."), tensor.shape, tensor.dtype, tensor.device
                    )
        if first is not None and next(inner.parameters(recurse=False), None) is None:
            # Libraries ask a module's first parameter for its device and type.
            inner._parameters["trtsafe_marker"] = torch.nn.Parameter(first.new_empty(0), requires_grad=False)
        # A module may renew its own list of its weights when it is saved, as an LSTM does. That is to be no change.
        with suppress(Exception):
            inner.__reduce_ex__(2)


class DroppedWeight:
    """Stands for a weight that lives on in an engine. It tells its shape and type, and refuses to be computed with."""

    def __init__(self, name: str, shape: Sequence[int], dtype: DType, device: TorchDevice) -> None:
        self.name, self.shape, self.dtype, self.device = name, torch.Size(shape), dtype, device

    def size(self, axis: int | None = None) -> torch.Size | int:
        return self.shape if axis is None else self.shape[axis]

    def _refuse(self, *_: object) -> NoReturn:
        raise EngineError(
            f"The weight {self.name!r} is inside an engine now. Do this step before compiling, or leave fallback= on."
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __matmul__ = __rmatmul__ = __getitem__ = _refuse
    T = data = property(_refuse)

    @classmethod
    def __torch_function__(cls, function: object, types: object, args: object = (), kwargs: object = None) -> NoReturn:
        next(value for _, value in trees.walk((args, kwargs)) if isinstance(value, cls))._refuse()
