"""Checks a call's arguments, and converts them where that loses nothing."""

from __future__ import annotations

import sys
from typing import Any, Mapping, Sequence

import numpy as np

from ..errors import InputError
from ..foreign import Array, DType, Tensor
from ..kinds import Shaped
from . import dtypes
from .signature import Shape, TensorSpec


def arrange(specs: Sequence[TensorSpec], values: Sequence[Any], named: Mapping[str, object], role: str) -> list[Any]:
    """Puts the values in the engine's order, or says which one is missing or unknown."""
    if len(values) == 1 and isinstance(values[0], Mapping):
        values, named = [], {**values[0], **named}
    names = [spec.name for spec in specs]
    rest = names[len(values) :]
    if len(values) > len(names):
        fault = f"{len(values)} {role}s were given"
    elif set(named) - set(rest):
        name = next(name for name in named if name not in rest)
        fault = f"{role} {name!r} was given twice" if name in names else f"there is no {role} {name!r}"
    elif set(rest) - set(named):
        fault = f"{role} {next(name for name in rest if name not in named)!r} is missing"
    else:
        return [*values, *(named[name] for name in rest)]
    raise InputError(f"{fault[0].upper()}{fault[1:]}. The engine's {role}s are {'; '.join(map(str, specs))}.")


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_gpu_tensor(value: Any) -> bool:
    return is_tensor(value) and value.is_cuda


def _check_kind(spec: TensorSpec, got: str) -> None:
    """Raises unless an input is of the engine's kind: float, integer or boolean."""
    takes = dtypes.carrier(spec.dtype)
    if dtypes.kind(got) != dtypes.kind(takes) or (spec.dtype in dtypes.PACKED and got != takes):
        packed = f", two {spec.dtype} values to a byte" if spec.dtype in dtypes.PACKED else ""
        raise InputError(
            f"Input {spec.name!r} is {got}, but the engine takes {takes}{packed}. Convert it yourself, with any "
            "scaling that the model expects."
        )


def _does_not_fit(spec: TensorSpec, got: str, value: object) -> InputError:
    return InputError(f"Input {spec.name!r} is {got} and holds {value}, which does not fit the engine's {spec.stored}.")


def _check_range(spec: TensorSpec, got: str, low: int, high: int) -> None:
    limits = np.iinfo(spec.stored)
    if low < limits.min or high > limits.max:
        raise _does_not_fit(spec, got, low if low < limits.min else high)


def as_array(spec: TensorSpec, value: object) -> Array:
    """Converts a value to a row-major array of the engine's type, or raises if that would lose something."""
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise InputError(f"Input {spec.name!r} has masked values. Fill them first, with .filled().")
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"Input {spec.name!r} is a {type(value).__name__} that is no array: {error}") from error
    if spec.rows and array.size and array.dtype.kind in "iu" and array.max() >= spec.rows:
        raise InputError(
            f"Input {spec.name!r} holds {array.max()}, and the embedding table that it indexes has {spec.rows} rows."
        )
    target = dtypes.for_numpy(spec.stored)
    if array.dtype == target:
        return np.asarray(array, order="C")
    got = type(value).__name__ if array.dtype == object and not isinstance(value, np.ndarray) else array.dtype.name
    _check_kind(spec, got)
    narrows = array.size and not np.can_cast(array.dtype, target)
    if narrows and dtypes.kind(got) == "integer":
        _check_range(spec, got, int(array.min()), int(array.max()))
    with np.errstate(over="ignore"):
        converted = array.astype(target, order="C")
    if narrows and dtypes.kind(got) == "float" and not np.isfinite(converted).all():
        lost = np.isfinite(array) & ~np.isfinite(converted)
        if lost.any():
            raise _does_not_fit(spec, got, array[lost][0])
    return converted


def as_tensor(spec: TensorSpec, tensor: Tensor, device: int, capturing: bool = False) -> Tensor:
    """Converts a tensor to a contiguous one of the engine's type, where it is. A narrowing waits for the GPU."""
    torch, where = sys.modules["torch"], tensor.device
    if where.type != "cpu" and (where.type, where.index) != ("cuda", device):
        raise InputError(f"Input {spec.name!r} is on {where}, and the engine on cuda:{device}.")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise InputError(f"Input {spec.name!r} is sparse, nested or quantized. The engine takes dense tensors.")
    if type(tensor) is not torch.Tensor or tensor.requires_grad or tensor.is_neg():
        tensor = tensor.detach().as_subclass(torch.Tensor).resolve_neg()
    if spec.rows and where.type == "cpu":
        as_array(spec, tensor.numpy())
    target = dtypes.for_torch(spec.stored)
    if tensor.dtype == target:
        return tensor.contiguous()
    got = dtypes.name_of(tensor.dtype)
    _check_kind(spec, got)
    if dtypes.kind(got) == "integer":
        narrows = not np.can_cast(got, spec.stored)
    else:
        narrows = torch.finfo(tensor.dtype).max > torch.finfo(target).max
    if narrows and tensor.numel():
        if capturing:
            raise InputError(
                f"Input {spec.name!r} is {got}, and within a graph capture its values cannot be checked to fit "
                f"{spec.stored}. Convert it yourself."
            )
        _check_values(spec, tensor, target)
    return tensor.to(target, memory_format=torch.contiguous_format).contiguous()


def _check_values(spec: TensorSpec, tensor: Tensor, target: DType) -> None:
    """Raises if a tensor holds a value that the narrower `target` type cannot."""
    torch, got = sys.modules["torch"], dtypes.name_of(tensor.dtype)
    if dtypes.kind(got) == "integer":
        wide = tensor.long() if got in ("uint16", "uint32") else tensor
        _check_range(spec, got, *torch.stack(torch.aminmax(wide)).tolist())
    else:
        largest = tensor.abs().nan_to_num(0, 0).max()
        if not largest.to(target).float().isfinite():
            raise _does_not_fit(spec, got, f"a value of size {largest.item():g}")


def shapes_of(specs: Sequence[TensorSpec], values: Sequence[Shaped]) -> list[Shape]:
    return [dtypes.logical_shape(spec.stored, value.shape) for spec, value in zip(specs, values)]


def check_target(spec: TensorSpec, shape: Shape, got_dtype: str, got_shape: Sequence[int]) -> None:
    """Raises unless `out=` has exactly the result's type and shape: a conversion or a broadcast would surprise."""
    takes = (dtypes.carrier(spec.dtype), dtypes.carried_shape(spec.dtype, shape))
    if (got_dtype, tuple(got_shape)) != takes:
        raise InputError(
            f"out= for {spec.name!r} is {got_dtype} {tuple(got_shape)}, but the result is {takes[0]} {takes[1]}."
        )
