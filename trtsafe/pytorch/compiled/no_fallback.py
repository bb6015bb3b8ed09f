"""`fallback=False`: a module without PyTorch's weights, which raises where it would otherwise fall back."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Collection, Iterable, NamedTuple, NoReturn, Sequence

from ... import trees
from ...errors import BuildError, EngineError, InputError
from ...foreign import DType, Module, TorchDevice
from ...kinds import Args, Kwargs
from ...optional import torch
from ...runtime import dtypes, torch_gpu
from ...runtime.engine import Engine
from ...runtime.results import unpack
from ...torch_private import is_autocast_enabled
from ..reasons import Reason
from ..state import objects
from ..state.guards import Guards, is_library_hook
from ..state.samples import Samples
from .binding import Interface, callers_own, quick_reader
from .calls import Call, ambient_obstacle
from .entries import CacheEntry, CompiledEngine
from .extents import ANY_FINITE, Extent
from .shared import lock
from .value_guard import Launch, ValueGuard, rejection_reason
from .views import Views, layout_of

_LARGEST_KEPT_BUFFER = 1 << 16  # items. Code around a model often reads its small buffers
_ADVICE = "It was compiled with fallback=False, so it cannot fall back to PyTorch."
_OVERFLOW = (
    "Its fp16 engine has given NaN or infinity. Unless the inputs hold those, it has overflowed: compile it with such "
    "inputs among samples=, or in another precision."
)
_NO_SAMPLES = Samples(())  # its weights are inside the engines


class BoundEngine(NamedTuple):
    """An engine, with the mapping from the module's arguments and to its results.

    Attributes:
        views: How the results lay in memory for each layout of the examples.
        outputs: For an engine that was lowered to fp16, what each of its outputs held on the examples.
        dtypes: The results' dtypes, if the engine's outputs have others.
    """

    engine: Engine
    interface: Interface
    views: Sequence[Views] = ()
    outputs: Sequence[Extent] | None = None
    dtypes: Sequence[DType] | None = None

    @classmethod
    def of(cls, compiled: CompiledEngine, entries: Iterable[CacheEntry]) -> BoundEngine:
        own = [entry for entry in entries if entry.compiled is compiled]
        if compiled.metadata.stands_for and not own:
            raise BuildError("Its engine has not agreed with the model on the examples. Leave precision= out.")
        views, result_types = [entry.views.without_weights() for entry in own], own[0].dtypes if own else None
        guard, engine = compiled.guard, compiled.engine
        outputs = guard.outputs.extents or [ANY_FINITE] * len(engine.outputs)
        return cls(engine, compiled.inputs.interface, views, outputs if guard.is_lowered else None, result_types)


class _Caller:
    """Calls one bound engine."""

    def __init__(self, bound: BoundEngine) -> None:
        self._engine, self._views = bound.engine, bound.views if any(not each.are_plain for each in bound.views) else ()
        self._read = quick_reader(bound.interface, len(bound.engine.inputs))
        self._fill = trees.filler(bound.interface.result, callers_own)
        self._dtypes = bound.dtypes
        self.guard = ValueGuard(is_lowered=bound.outputs is not None)
        if bound.outputs:
            self.guard.approve_outputs(bound.outputs, [dtypes.for_torch(spec.dtype) for spec in bound.engine.outputs])

    def launch(self, args: Args, kwargs: Kwargs) -> Launch:
        inputs = self._read(args, kwargs)
        results = outputs = unpack(self._engine(*inputs))
        if self._dtypes and torch.is_tensor(outputs[0]):
            results = list(map(torch.Tensor.to, outputs, self._dtypes))
        if self._views and all(map(torch.is_tensor, inputs)):
            same = (views for views in self._views if views.layout == layout_of(inputs))
            results = (next(same, None) or self._views[0].for_any_layout()).arrange(results, inputs, tuple)
        outputs = list(map(torch.as_tensor, outputs)) if self.guard.is_lowered else outputs
        gpu = outputs[0].get_device() if torch.is_tensor(outputs[0]) else -1
        return Launch(self._fill(results), gpu, (), outputs)


class EnginesOnly(objects.ForwardWrapper):
    """Replaces a module's `forward` with engines for its present state. There is no fallback."""

    __slots__ = ("_callers", "_fingerprint", "_guards", "bound_engines", "engine_calls")
    has_weights = False

    def __init__(self, bound_engines: Sequence[BoundEngine]) -> None:
        self.bound_engines, self.engine_calls = list(bound_engines), 0
        self._callers: list[_Caller] = []
        self._guards: Guards | None = None
        self._fingerprint: bytes | None = None

    def attach(self, module: Module) -> None:
        super().attach(module)
        for inner in module.modules():
            if any(isinstance(value, DroppedWeight) for part in inner.modules() for value in vars(part).values()):
                inner._state_dict_hooks["trtsafe"] = inner._load_state_dict_pre_hooks["trtsafe"] = RefuseStateDict()
        self.record_state()

    def record_state(self) -> None:
        """Records the module's present state as the one that the engines were built for, the first time."""
        if self._guards is None:
            guards = Guards(self.module)
            fingerprint = guards.fingerprint() if self._fingerprint is None else self._fingerprint
            with lock:
                self._callers = list(map(_Caller, self.bound_engines))
                self._fingerprint, self._guards = fingerprint, guards

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        self.record_state()
        if obstacle := ambient_obstacle():
            raise self._refusal(obstacle.value)
        if is_autocast_enabled():
            raise self._refusal("It runs under autocast.")
        caller, launch = self._launch(args, kwargs)
        if torch.is_grad_enabled() and self._requires_grad(Call(args, kwargs)):
            raise self._refusal(Reason.REQUIRES_GRAD.value)
        if self.called_module(sys._getframe(1)) is not self.module:
            raise self._refusal("It is a shallow copy, whose changes could not be seen.")
        if not self._is_unchanged():
            raise self._refusal(self._change())
        is_captured = launch.gpu >= 0 and torch_gpu.is_capturing()  # no value exists yet
        if not is_captured and rejection_reason(caller.guard.start(launch, _NO_SAMPLES)):
            raise self._refusal(_OVERFLOW)
        with lock:
            self.engine_calls += 1
        return launch.result

    def _refusal(self, reason: str) -> EngineError:
        return EngineError(f"{type(self.module).__name__} cannot be called. {reason} {_ADVICE}")

    def _launch(self, args: Args, kwargs: Kwargs) -> tuple[_Caller, Launch]:
        for caller in self._callers[:-1]:
            with suppress(InputError):
                return caller, caller.launch(args, kwargs)
        return self._callers[-1], self._callers[-1].launch(args, kwargs)

    def _requires_grad(self, call: Call) -> bool:
        return any(tensor.requires_grad for tensor in call.tensors) or bool(
            self._guards and self._guards.requires_grad()
        )

    def _is_unchanged(self) -> bool:
        """Whether the module is in the state that the engines were built for, or in an equal one."""
        if not self._fingerprint or not self._guards or self._guards.hold():
            return bool(self._fingerprint)
        now = Guards(self.module)
        now.checksums(self._guards)
        if now.fingerprint() != self._fingerprint:
            return False
        with lock:
            self._guards = now
        return True

    def _change(self) -> str:
        paths = [repr(change.path) for change in self._guards.changes()[:3]] if self._guards else []
        return f"It has changed since it was compiled{', in ' if paths else ''}{', '.join(paths)}."

    def release(self) -> None:
        for bound in self.bound_engines:
            bound.engine.unload()

    def has_changed(self) -> bool:
        self.record_state()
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
    """Drops a submodule's weights, except those whose ids are `needed`."""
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
        # Some modules, such as an LSTM, rebuild their list of weights when pickled. That must not count as a change.
        with suppress(Exception):
            inner.__reduce_ex__(2)


class DroppedWeight:
    """A placeholder for a weight that is inside an engine.

    It has a shape and a dtype, and raises when computed with.
    """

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
