"""Calls that torch's tracing exporter gets wrong or refuses, spelled in ones that it gets right.

They are replaced as they are made, on this thread alone, so the exporter's own registry stays as the user left it.
"""

from __future__ import annotations

from typing import Any, Callable

from ..optional import torch


class Corrections(torch.overrides.TorchFunctionMode):
    """Under any such mode, torch's transformer layers also leave their fused path, which has no ONNX form."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        correction = _CORRECTIONS.get(name_of(function))
        result = correction(*args, **(kwargs or {})) if correction else None
        return function(*args, **(kwargs or {})) if result is None else result


def name_of(function: Any) -> str:
    """Of a function, a method or a property."""
    name = getattr(function, "__name__", "")
    return getattr(function.__self__, "__name__", name) if name == "__get__" else name


def _floor_divide(left: Any, right: Any, **_: Any) -> Any:
    """The exporter's own `//` rounds towards zero."""
    left = left if torch.is_tensor(left) else torch.full_like(right, left, dtype=torch.result_type(left, right))
    if torch.result_type(left, right).is_floating_point:
        return torch.floor(left / right)
    quotient = torch.div(left, right, rounding_mode="trunc")
    rest = left - quotient * right
    signed = torch.where(right < 0, -rest, rest) if torch.is_tensor(right) else rest if right > 0 else -rest
    return torch.where(signed < 0, quotient - 1, quotient)


def _narrow(input: Any, dim: int, start: Any, length: Any) -> Any:
    """The exporter's own is empty when a negative start reaches the end."""
    before = (slice(None),) * (dim % input.dim())
    return input[(*before, slice(start, None))][(*before, slice(None, length))]


def _adaptive_average(axes: int) -> Callable[..., Any]:
    """As a product with each window's weights, which takes any size. The exporter takes only even windows."""

    def pool(input: Any, output_size: Any) -> Any:
        counts = list(output_size) if isinstance(output_size, (list, tuple)) else [output_size] * axes
        if all(not torch.is_tensor(count) and count == 1 for count in counts):
            return None
        for axis, count in zip(range(input.dim() - axes, input.dim()), counts):
            if count is not None:
                size = input.size(axis)
                place = torch.arange(size, device=input.device)[:, None] * count
                window = torch.arange(count, device=input.device)[None] * size
                inside = ((place + count > window) & (place < window + size)).float()
                weights = (inside / inside.sum(0, keepdim=True)).to(input.dtype)
                input = (input.transpose(axis, -1) @ weights).transpose(axis, -1)
        return input

    return pool


_CORRECTIONS: dict[str, Callable[..., Any]] = {
    "data": lambda tensor: tensor.detach(),  # the tracer loses sight of `.data`
    "narrow": _narrow,
    "floor_divide": _floor_divide,
    "__floordiv__": _floor_divide,
    "__rfloordiv__": lambda right, left: _floor_divide(left, right),
    "__ifloordiv__": lambda left, right: (
        left.copy_(_floor_divide(left, right)) if left.dim() else _floor_divide(left, right)
    ),
    **{f"adaptive_avg_pool{axes}d": _adaptive_average(axes) for axes in (1, 2, 3)},
}
