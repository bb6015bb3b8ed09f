"""Computes a call's cache key, and finds the conditions under which a call has to run eagerly."""

from __future__ import annotations

from itertools import chain, islice
from operator import attrgetter
from typing import Any, Iterable, Optional, Tuple

from ... import torch_private, trees
from ...foreign import Module, Tensor
from ...kinds import Args, Kwargs
from ...optional import torch
from ...runtime import dtypes, torch_gpu
from ...runtime.signature import Shape
from ...torch_private import (
    are_functorch_transforms_active,
    autocast_dtypes,
    dispatch_mode_count,
    function_mode_count,
    global_forward_hooks,
    global_forward_pre_hooks,
    is_autocast_enabled,
    is_forward_ad_active,
    tracing_state,
)
from ..export.effects import is_state_object
from ..reasons import Fallback, Reason
from ..state import objects
from ..state.weights import ORDINARY_TENSORS
from .views import axis_order

CallShapes = Tuple[Shape, ...]
CallKey = Tuple[Tuple[object, ...], CallShapes, CallShapes]
Autocast = Optional[Tuple[Any, Any]]
_PLAIN = frozenset((type(None), bool, int, float, str))
_TENSORS = frozenset(ORDINARY_TENSORS)
_STRIDED = torch.strided
_shape_of, _strides_of = attrgetter("shape"), torch.Tensor.stride
_is_grad_enabled, _requires_grad = torch.is_grad_enabled, attrgetter("requires_grad")


class Call:
    """One call's arguments.

    Attributes:
        tensors: The tensors among the arguments, at any depth.
        key: Equal for calls that differ only in their tensors' values. It has the call signature, shapes and strides.
        autocast: The autocast dtypes for the GPU and for the CPU. None if it is off for both.
        obstacle: Why no engine could take these arguments, if there is a reason.
    """

    __slots__ = ("args", "autocast", "key", "kwargs", "obstacle", "tensors")

    def __init__(self, args: Args, kwargs: Kwargs) -> None:
        self.args, self.kwargs = args, kwargs
        self.tensors: list[Tensor] = []
        self.obstacle: Fallback | None = None
        self.autocast: Autocast = autocast_dtypes() if is_autocast_enabled() else None
        layout: list[object] = [self.autocast, *kwargs]
        try:
            self._describe((*args, *kwargs.values()) if kwargs else args, layout)
        except RecursionError:
            self.obstacle, layout, self.tensors = _unsupported("One contains itself."), [], []
        if not self.tensors:
            self.obstacle, layout = self.obstacle or _unsupported("None is a tensor."), []
        self.key = tuple(layout), tuple(map(_shape_of, self.tensors)), tuple(map(_strides_of, self.tensors))

    def _describe(self, values: Iterable[Any], layout: list[object]) -> None:
        """Adds the values' types and constants to `layout`, and their tensors to the call's. It runs at every call."""
        for value in values:
            kind = type(value)
            if kind in _TENSORS and value.layout is _STRIDED and not value.is_nested:
                self.tensors.append(value)
                layout += (value.dtype, value.device, value.ndim)
            elif kind in _PLAIN or isinstance(value, objects.VALUES):
                layout += (kind, value)
            elif kind is tuple or kind is list:
                layout += (kind, len(value))
                self._describe(value, layout)
            else:
                is_opaque = callable(value) or isinstance(value, (torch.Tensor, set)) or not objects.members(value)
                if is_opaque and kind is not dict:
                    self.obstacle = _unsupported(f"One is a {kind.__name__}.")
                    layout.append(kind.__name__)
                    continue
                items, attributes = trees.items_of(value), trees.attributes_of(value)
                layout += (kind, tuple(items), tuple(attributes))
                self._describe((*items.values(), *attributes.values()), layout)

    def pattern(self) -> object:
        """Returns a key that is equal for calls that differ only in sizes above 1, and have the same memory formats."""
        return tuple(map(_pattern_of, self.tensors))

    def needs_torch(self) -> Reason | None:
        """Returns why this call has to run eagerly, even though an engine may run others with the same key."""
        if _is_grad_enabled() and any(map(_requires_grad, self.tensors)):
            return Reason.REQUIRES_GRAD
        if torch.cuda.is_initialized() and torch_gpu.is_capturing():
            return Reason.CAPTURING
        return None

    def state_objects(self) -> list[object]:
        """Lists the arguments that may carry state between calls, as a KV cache does."""
        return list(filter(is_state_object, (*self.args, *self.kwargs.values())))

    def signature_text(self) -> str:
        """Describes the call signature for a report. Strings are left out, as they may be a customer's data."""

        def shown(value: object) -> str:
            if isinstance(value, torch.Tensor):
                return f"{dtypes.name_of(value.dtype)}[{','.join('?' * value.ndim)}]"
            return repr(value) if isinstance(value, (type(None), bool, int, float)) else type(value).__name__

        named = (f"{name}={shown(value)}" for name, value in self.kwargs.items())
        under = [f"under autocast to {dtypes.name_of(dtype)}" for dtype in self.autocast or () if dtype]
        return ", ".join([*map(shown, self.args), *named, *under])

    def __str__(self) -> str:
        return ", ".join(str(tuple(shape)) for shape in self.key[1])


def _pattern_of(tensor: Tensor) -> object:
    sizes = tuple([min(size, 2) for size in tensor.shape])
    if tensor.is_contiguous():
        return sizes
    order = axis_order(tensor)
    return sizes, tuple(order), tensor.permute(order).is_contiguous() or (tensor.shape, tensor.stride())


def _unsupported(detail: str) -> Fallback:
    return Fallback(Reason.UNSUPPORTED_ARGUMENT, detail)


def is_on_gpu(module: Module, call: Call) -> bool:
    """Whether a GPU holds any of the call's tensors, or the module's first weight."""
    return any(tensor.is_cuda for tensor in chain(call.tensors, islice(module.parameters(), 1)))


def ambient_obstacle() -> Reason | None:
    """Returns why every call on this thread has to run eagerly now, such as an active trace, if there is a reason."""
    if tracing_state() or are_functorch_transforms_active() or is_forward_ad_active():
        return Reason.TRACING
    if global_forward_hooks or global_forward_pre_hooks:
        return Reason.GLOBAL_HOOK
    return None


def mode_obstacle(own_modes: int) -> Reason | None:
    """Returns a reason if a torch function or dispatch mode is active. trtsafe's `own_modes` do not count."""
    has_function_mode = function_mode_count() and not all(map(_only_sets_a_device, torch_private.function_modes()))
    return Reason.TORCH_MODE if has_function_mode or dispatch_mode_count() > own_modes else None


def _only_sets_a_device(mode: object) -> bool:
    return type(mode).__name__ == "DeviceContext"
