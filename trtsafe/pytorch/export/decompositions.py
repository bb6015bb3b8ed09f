"""Decompositions into operators that export correctly for all values. If one returns None, the operator stays."""

from __future__ import annotations

import math
from functools import reduce
from typing import Any, Callable, NoReturn, Optional, Sequence

from ...foreign import Tensor
from ...optional import torch

Decomposition = Callable[..., Optional[Tensor]]
_SPLIT = 4097.0  # Veltkamp's constant, which splits an fp32 value into halves whose products are exact


class Unfaithful(Exception):
    """An operator would be wrong for some values, with either exporter."""


def with_plain_indices(tensor: Tensor, index: Any, is_a_list: bool) -> tuple[Any, int]:
    """Rewrites an index without negative values, which the exporter misreads. Also counts the tensors in it."""
    entries = list(index) if is_a_list or isinstance(index, tuple) else [index]

    def axes_of(entry: Any) -> int:
        is_mask = torch.is_tensor(entry) and entry.dtype in (torch.bool, torch.uint8)
        return entry.dim() if is_mask else int(is_a_list or not (entry is None or entry is ... or type(entry) is bool))

    axis = count = 0
    for position, entry in enumerate(entries):
        if isinstance(entry, list) and len(entries) > 1 and entry and all(type(item) is int for item in entry):
            entry = torch.tensor(entry, device=tensor.device)
        if torch.is_tensor(entry) and entry.dim():
            count += 1
            if entry.dtype in (torch.int32, torch.int64):
                entries[position] = torch.where(entry < 0, entry + tensor.size(axis), entry)
        axis += tensor.dim() - sum(map(axes_of, entries)) if entry is ... else axes_of(entry)
    return (entries if is_a_list else tuple(entries)) if count else index, count


def _embedding(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    """Moves a negative token id outside the embedding table. ONNX would count it from the end, which torch does not."""
    if input.is_floating_point():  # `torch.embedding`, which takes the weight first
        return None
    return torch.nn.functional.embedding(torch.where(input < 0, weight.size(0), input), weight, *args, **kwargs)


def _index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    """Adds by `scatter_add`. The exporter's own keeps only one of the values for an index that repeats."""
    spread = index.view([-1 if axis == dim % source.dim() else 1 for axis in range(source.dim())]).expand_as(source)
    return input.scatter_add(dim, spread, source if alpha == 1 else source * alpha)


def _index_put(input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> None:
    if accumulate and any(index is not None and index.dtype != torch.bool for index in indices):
        raise Unfaithful("index_put with accumulate=True would be wrong where an index repeats. Use a one-hot matrix.")


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """Gives zeros for a fully masked row, as torch does. The exporter detects one by a NaN, which TensorRT loses.

    TensorRT fuses this form, and without a mask the exporter's own.
    """
    if attn_mask is None or dropout_p or is_causal:
        return None
    if enable_gqa:
        key, value = (heads.repeat_interleave(int(query.size(-3)) // int(heads.size(-3)), -3) for heads in (key, value))
    scale, lowest = int(query.size(-1)) ** -0.5 if scale is None else scale, torch.finfo(query.dtype).min
    if query.dtype == torch.float16:  # nothing would repair an overflow of the matmul
        scores = (query * scale) @ key.transpose(-2, -1)
    else:
        scores = query @ key.transpose(-2, -1) * scale
    is_allowed = attn_mask if attn_mask.dtype == torch.bool else attn_mask > -math.inf
    is_open = is_allowed.to(query.dtype).amax(-1, keepdim=True)
    bias = (~attn_mask).to(query.dtype) * lowest if attn_mask.dtype == torch.bool else attn_mask.clamp(min=lowest)
    weights = (scores + bias * is_open).softmax(-1)
    return (weights @ value) * is_open


def _as_tensors(left: Any, right: Any) -> list[Tensor]:
    dtype, like = torch.result_type(left, right), left if torch.is_tensor(left) else right
    return [
        operand.to(dtype) if torch.is_tensor(operand) else torch.tensor(operand, dtype=dtype, device=like.device)
        for operand in (left, right)
    ]


def _divmod(left: Any, right: Any) -> tuple[Tensor, Tensor]:
    """Divides as Python and torch do. The exporter rounds integers towards zero, and computes `1.0 // 0.1` as 10."""
    is_exact = not torch.is_tensor(right) and abs(math.frexp(right)[0]) == 0.5  # a power of two
    left, right = _as_tensors(left, right)
    if not left.is_floating_point():
        quotient = torch.div(left, right, rounding_mode="trunc")
        rest = left - quotient * right
        is_over = torch.where(right < 0, -rest, rest) < 0
        return torch.where(is_over, quotient - 1, quotient), torch.where(is_over, rest + right, rest)
    dtype, left, right = left.dtype, left.float(), right.float()
    quotient = torch.floor(left / right)
    rest = left - quotient * right
    if not is_exact:
        lost = _error_of_product(quotient, right)
        rest = torch.where(lost.abs() < math.inf, rest - lost, rest)
        more = torch.floor(rest / right)
        more = torch.where(more.abs() < math.inf, more, torch.zeros_like(more))
        quotient, rest = quotient + more, rest - more * right
    return quotient.to(dtype), rest.to(dtype)


def _error_of_product(one: Tensor, other: Tensor) -> Tensor:
    """Computes the rounding error of `one * other`, by Dekker's method."""
    high, other_high = (factor * _SPLIT - (factor * _SPLIT - factor) for factor in (one, other))
    low, other_low = one - high, other - other_high
    return high * other_high - one * other + high * other_low + low * other_high + low * other_low


def _fmod(left: Any, right: Any) -> Tensor:
    left, right = _as_tensors(left, right)
    rest = _divmod(left.abs(), right.abs())[1]
    return torch.where(left < 0, -rest, rest)


def _in_place(function: Decomposition) -> Decomposition:
    """Makes a decomposition write to its first operand, unless that may be a traced size, which is shared."""

    def write(left: Tensor, *args: object, **kwargs: object) -> Tensor | None:
        result = function(left, *args, **kwargs)
        return left.copy_(result) if left.dim() and result is not None else result

    return write


def _power_of_two(like: Tensor, count: Any, beyond: int) -> Tensor:
    """Returns a shift's factor, which the exporter computes in floats. A count out of range gives `beyond`."""
    if not torch.is_tensor(count):
        return 1 << count
    powers = torch.tensor([*(1 << bits for bits in range(63)), beyond or -1 << 63, beyond], device=count.device)
    return powers[torch.where((count < 0) | (count > 63), 64, count).long()].to(torch.result_type(like, count))


def _power(input: Any, exponent: Any) -> Tensor | None:
    """Raises integers to a power by squaring. The exporter's goes through a float."""
    if torch.result_type(input, exponent) not in (torch.int32, torch.int64):
        return None
    if not torch.is_tensor(exponent):
        return reduce(torch.mul, [input] * exponent) if 0 < exponent < 64 else None
    base, exponent = _as_tensors(input, exponent)
    result = torch.where((exponent < 0) & (base.abs() != 1), 0, torch.ones_like(base + exponent))
    left = exponent.abs()
    left = torch.where(left > 63, 62 + _divmod(left, 2)[1], left)  # only 0, 1 and -1 have such powers
    for _ in range(6):
        left, bit = _divmod(left, 2)
        result, base = torch.where(bit > 0, result * base, result), base * base
    return result


def _signbit(input: Tensor) -> Tensor:
    return (input < 0) | (1 / input < 0)


def _atan2(input: Tensor, other: Tensor) -> Tensor:
    turn = torch.where(_signbit(input), -math.pi, math.pi)
    angle = torch.atan(torch.where(input == 0, torch.zeros_like(input / other), input / other))
    return torch.where(_signbit(other), angle + turn.to(angle.dtype), angle)


def _sinc(input: Tensor) -> Tensor:
    """Uses the series near zero, where the error of TensorRT's sine is large beside the angle that divides it."""
    dtype = torch.result_type(input, 1.0)
    angle = input.to(torch.promote_types(dtype, torch.float32)) * math.pi
    return torch.where(angle.abs() < 0.05, 1 - angle * angle / 6, angle.sin() / angle).to(dtype)


def _log_sigmoid(input: Tensor) -> Tensor:
    return input.clamp(max=0) - torch.log1p(torch.exp(-input.abs()))


def _softplus(input: Tensor, beta: float = 1, threshold: float = 20) -> Tensor | None:
    """Honours a low threshold, which the exporter ignores. The default one makes no difference."""
    return torch.where(input * beta > threshold, input, -_log_sigmoid(-input * beta) / beta) if threshold < 20 else None


def _log_add_exp(base: float) -> Decomposition:
    def add(input: Tensor, other: Tensor) -> Tensor:
        gap = torch.where(input == other, torch.zeros_like(input - other), (input - other).abs()) * math.log(base)
        return torch.maximum(input, other) + torch.log1p(torch.exp(-gap)) / math.log(base)

    return add


def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """Clamps each norm to the epsilon, as torch does. The exporter clamps only their product."""
    one, other = (
        vector / vector.norm(dim=dim, keepdim=True).clamp(min=eps) for vector in torch.broadcast_tensors(x1, x2)
    )
    return (one * other).sum(dim)


def _refused(name: str, when: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise Unfaithful(f"{name} would be wrong for {when}. Rewrite it with other operators, or use trtsafe.compile.")

    return refuse


def _narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    """Slices in two steps. The exporter's own is empty when a negative start reaches the end."""
    before = (slice(None),) * (dim % input.dim())
    return input[(*before, slice(start, None))][(*before, slice(None, length))]


def _unflatten(input: Tensor, dim: int, sizes: Sequence[Any]) -> Tensor:
    """Uses `reshape`. The exporter's own `unflatten` freezes the example's sizes."""
    shape, dim = list(input.shape), dim % input.dim()
    return input.reshape([*shape[:dim], *sizes, *shape[dim + 1 :]])


def _rms_norm(input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: Any = None) -> Tensor:
    """Computes in fp32, as torch does. Only some versions of the dynamo exporter have this operator."""
    wide, axes = input.float() if input.element_size() < 4 else input, list(range(-len(normalized_shape), 0))
    normal = wide * torch.rsqrt(
        (wide * wide).mean(axes, keepdim=True) + (torch.finfo(wide.dtype).eps if eps is None else eps)
    )
    return (normal if weight is None else normal * weight).to(input.dtype)


def _sign(input: Tensor) -> Tensor | None:
    """Compares integers, for which TensorRT 8 has no `Sign`."""
    is_an_integer = input.dtype in (torch.int32, torch.int64)
    return (input > 0).to(input.dtype) - (input < 0).to(input.dtype) if is_an_integer else None


def _adaptive_average(axes: int) -> Decomposition:
    """Pools by a matmul with each window's weights, which works for any size. The exporter needs equal windows."""

    def pool(input: Tensor, output_size: Any) -> Tensor | None:
        counts = list(output_size) if isinstance(output_size, (list, tuple)) else [output_size] * axes
        if all(not torch.is_tensor(count) and count == 1 for count in counts):
            return None
        for axis, count in zip(range(input.dim() - axes, input.dim()), counts):
            if count is not None:
                size = input.size(axis)
                position = torch.arange(size, device=input.device)[:, None] * count
                window = torch.arange(count, device=input.device)[None] * size
                inside = ((position + count > window) & (position < window + size)).float()
                weights = (inside / inside.sum(0, keepdim=True)).to(input.dtype)
                input = (input.transpose(axis, -1) @ weights).transpose(axis, -1)
        return input

    return pool


def _add_product(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Any = 1) -> Tensor | None:
    """Keeps integers exact. The exporter's `addcmul` goes through floats."""
    has_floats = any(tensor.is_floating_point() for tensor in (input, tensor1, tensor2))
    return None if has_floats else input + tensor1 * tensor2 * int(value)


def _floor_divide(input: Tensor, other: Tensor) -> Tensor:
    if isinstance(other, float) and input.dtype in (torch.float16, torch.bfloat16):  # torch keeps the number in fp32
        return _divmod(input.float(), other)[0].to(input.dtype)
    return _divmod(input, other)[0]


def _remainder(input: Tensor, other: Tensor) -> Tensor:
    return _divmod(input, other)[1]


def _divide(input: Tensor, other: Tensor, *, rounding_mode: str | None = None, **_: object) -> Tensor | None:
    return _floor_divide(input, other) if rounding_mode == "floor" else None


DECOMPOSITIONS: dict[str, Decomposition] = {
    "data": lambda tensor: tensor.detach(),  # the tracer loses sight of `.data`
    "addcmul": _add_product,
    "narrow": _narrow,
    "unflatten": _unflatten,
    "rms_norm": _rms_norm,
    **dict.fromkeys(("sign", "sgn"), _sign),
    "embedding": _embedding,
    "scaled_dot_product_attention": _attention,
    "index_add": _index_add,
    "index_add_": _in_place(_index_add),
    **dict.fromkeys(("index_put", "index_put_"), _index_put),
    **dict.fromkeys(("floor_divide", "__floordiv__"), _floor_divide),
    **dict.fromkeys(("floor_divide_", "__ifloordiv__"), _in_place(_floor_divide)),
    **dict.fromkeys(("div", "divide"), _divide),
    **dict.fromkeys(("div_", "divide_"), _in_place(_divide)),
    **dict.fromkeys(("remainder", "__mod__"), _remainder),
    **dict.fromkeys(("remainder_", "__imod__"), _in_place(_remainder)),
    "__rfloordiv__": lambda right, left: _floor_divide(left, right),
    "__rmod__": lambda right, left: _remainder(left, right),
    "fmod": _fmod,
    "fmod_": _in_place(_fmod),
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), lambda left, right: left * _power_of_two(left, right, 0)),
    **dict.fromkeys(
        ("bitwise_right_shift", "__rshift__"),
        lambda left, right: _floor_divide(left, _power_of_two(left, right, (1 << 63) - 1)),
    ),
    **dict.fromkeys(("pow", "__pow__"), _power),
    "__rpow__": lambda exponent, base: _power(base, exponent),
    "signbit": _signbit,
    **dict.fromkeys(("atan2", "arctan2"), _atan2),
    **dict.fromkeys(("sinc", "special_sinc"), _sinc),
    "sinc_": _in_place(_sinc),
    "softplus": _softplus,
    "log_sigmoid": _log_sigmoid,
    "logaddexp": _log_add_exp(math.e),
    "logaddexp2": _log_add_exp(2),
    "cosine_similarity": _cosine_similarity,
    **{f"adaptive_avg_pool{axes}d": _adaptive_average(axes) for axes in (1, 2, 3)},
    **{
        name: _refused(name, "large values")
        for name in ("logcumsumexp", "binary_cross_entropy_with_logits", "special_log_ndtr", "special_erfcx")
    },
    "float_power": _refused("float_power", "results beyond fp32"),
    "_unsafe_masked_index": _refused("_unsafe_masked_index", "negative indices"),
}
