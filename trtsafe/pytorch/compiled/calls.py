"""Describes a call, so that one like it can be recognised, and tells when only torch can serve it."""

from __future__ import annotations

from itertools import chain, islice
from operator import attrgetter
from typing import Any, Iterable, Tuple

from ... import trees
from ...foreign import Module, Tensor
from ...kinds import Args, Kwargs
from ...optional import torch
from ...runtime import torch_gpu
from ...runtime.signature import Shape
from ..state import objects
from ..state.weights import ORDINARY_TENSORS

CallShapes = Tuple[Shape, ...]
CallKey = Tuple[Tuple[object, ...], CallShapes]
GRADIENT = "An input or a weight wants a gradient."
_PLAIN = frozenset((type(None), bool, int, float, str))
_TENSORS = frozenset(ORDINARY_TENSORS)
_STRIDED = torch.strided
_is_grad_enabled, _wants_gradient = torch.is_grad_enabled, attrgetter("requires_grad")
_global_hooks = torch.nn.modules.module._global_forward_hooks, torch.nn.modules.module._global_forward_pre_hooks
_tracing_state, _forward_ad = torch._C._get_tracing_state, torch.autograd.forward_ad
_is_autocast_on = getattr(
    torch._C, "_is_any_autocast_enabled", lambda: torch.is_autocast_enabled() or torch.is_autocast_cpu_enabled()
)
_is_transformed = getattr(torch._C, "_are_functorch_transforms_active", bool)
_dispatch_modes, _function_modes = torch._C._len_torch_dispatch_stack, torch._C._len_torch_function_stack
is_compiling = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", bool)


class Call:
    """One call's arguments.

    Attributes:
        tensors: Those among the arguments, at any depth.
        key: Equal for calls that differ only in their tensors' values. It is their layout, and then the shapes.
        obstacle: Why no engine could take these arguments, if there is a reason.
    """

    __slots__ = ("args", "key", "kwargs", "obstacle", "tensors")

    def __init__(self, args: Args, kwargs: Kwargs) -> None:
        self.args, self.kwargs = args, kwargs
        self.tensors: list[Tensor] = []
        self.obstacle: str | None = None
        layout: list[object] = [*kwargs]
        try:
            self._describe((*args, *kwargs.values()) if kwargs else args, layout)
        except RecursionError:
            self.obstacle, layout, self.tensors = "An argument contains itself.", [], []
        if not self.tensors:
            self.obstacle, layout = self.obstacle or "It takes no tensor.", []
        self.key = tuple(layout), tuple([tensor.shape for tensor in self.tensors])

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
                    self.obstacle = f"It takes a {kind.__name__}, which an engine cannot."
                    layout.append(kind.__name__)
                    continue
                items, attributes = trees.items_of(value), trees.attributes_of(value)
                layout += (kind, tuple(items), tuple(attributes))
                self._describe((*items.values(), *attributes.values()), layout)

    def needs_torch(self) -> str | None:
        """Tells why torch has to serve this call, although an engine may serve one with the same key."""
        if _is_grad_enabled() and any(map(_wants_gradient, self.tensors)):
            return GRADIENT
        if self.tensors and self.tensors[0].is_cuda and torch_gpu.is_capturing():
            return "It is captured in a CUDA graph, whose replays could not notice a change."
        return None

    def __str__(self) -> str:
        return ", ".join(str(tuple(shape)) for shape in self.key[1])


def is_on_gpu(module: Module, call: Call) -> bool:
    """Whether a GPU holds any of the call's tensors, or the module's first weight."""
    return any(tensor.is_cuda for tensor in chain(call.tensors, islice(module.parameters(), 1)))


def ambient_obstacle() -> str | None:
    """Tells why only torch can give the right result for whatever this thread calls now, if there is a reason."""
    if _is_autocast_on():
        return "It runs under autocast."
    if _tracing_state() or _is_transformed() or _forward_ad._current_level >= 0:
        return "It is being traced or transformed."
    if _global_hooks[0] or _global_hooks[1]:
        return "A hook is registered for all modules."
    return None


def mode_obstacle(own_modes: int) -> str | None:
    """Tells whether one of torch's modes wants to see each operator, and which. Our `own_modes` do not count."""
    if _dispatch_modes() > own_modes:
        return "It runs under a TorchDispatchMode."
    if _function_modes() and not all(map(_only_sets_a_device, torch.overrides._get_current_function_mode_stack())):
        return "It runs under a TorchFunctionMode."
    return None


def _only_sets_a_device(mode: object) -> bool:
    return type(mode).__name__ == "DeviceContext"
