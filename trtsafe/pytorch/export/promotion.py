"""Applies torch's type promotion explicitly to pointwise operators. The tracing exporter does so only for some."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, Callable

from ...kinds import Args, Kwargs
from ...optional import torch

_PROMOTED_BY_THE_EXPORTER = ("add", "sub", "mul", "div", "true_divide", "pow", "where", "masked_fill", "clone")
# The exporter decomposes these, some with fp32 constants. torch rounds only once, at the end.
_SEVERAL_STEPS = ("addcdiv", "addcmul", "log10", "round", "softplus")
_UNTAGGED = ("clamp", "clamp_max", "clamp_min", "clip", *_SEVERAL_STEPS)  # in some versions of torch
_NARROW = {torch.float16, torch.bfloat16}


def with_promotion(name: str, call: Callable[[Args, Kwargs], Any], args: Args, kwargs: Kwargs) -> Any:
    """Makes a call. If it is pointwise and gives floats, its operands are cast to the type that torch computes in."""
    result = call(args, kwargs)
    if not (_needs_promotion(name) and torch.is_tensor(result) and result.is_floating_point()) or "out" in kwargs:
        return result
    dtype = torch.float32 if result.dtype in _NARROW and name in _SEVERAL_STEPS else result.dtype

    def cast(value: Any) -> Any:
        return value.to(dtype) if torch.is_tensor(value) and value.dtype != dtype else value

    if all(value.dtype == dtype for value in (*args, *kwargs.values()) if torch.is_tensor(value)):
        return result
    # The exporter drops the first call, which has only told the type.
    return call(tuple(map(cast, args)), {key: cast(value) for key, value in kwargs.items()}).to(result.dtype)


@lru_cache(maxsize=None)
def _needs_promotion(name: str) -> bool:
    if name.endswith("_") or name in _PROMOTED_BY_THE_EXPORTER:
        return False
    packet: Any = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()
    return name in _UNTAGGED or any("pointwise" in str(getattr(packet, overload).tags) for overload in overloads)
