"""The range of a tensor's values: measured with torch, and encoded as bounds for the scan kernel."""

from __future__ import annotations

import math
from typing import NamedTuple

from ...foreign import DType, Tensor
from ...optional import torch
from ...runtime.scan import UNBOUNDED, Bounds

_SAME_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Extent(NamedTuple):
    """The largest finite magnitude in a tensor, and which non-finite values it has."""

    largest: float = 0
    has_nan: bool = False
    has_infinity: bool = False
    has_minus_infinity: bool = False

    @classmethod
    def of(cls, tensor: Tensor) -> Extent:
        """Measures a tensor, which waits for the GPU."""
        if not tensor.numel() or tensor.dtype is torch.bool:
            return cls()
        low, high = tensor.min().item(), tensor.max().item()
        if math.isfinite(low) and math.isfinite(high):
            return cls(max(-low, high))
        found = (bool(test(tensor).any()) for test in (torch.isnan, torch.isposinf, torch.isneginf))
        return cls(tensor.nan_to_num(0, 0, 0).abs().max().item(), *found)

    @property
    def is_finite(self) -> bool:
        return not any(self[1:])

    @property
    def may_be_an_overflow(self) -> bool:
        """Whether it has NaN or infinity. Minus infinity does not count, as masks have it."""
        return self.has_nan or self.has_infinity

    def covers(self, other: Extent) -> bool:
        return all(ours >= theirs for ours, theirs in zip(self, other))

    def joined(self, other: Extent) -> Extent:
        return Extent._make(map(max, self, other))

    def times(self, factor: float) -> Extent:
        return self._replace(largest=self.largest * factor)

    def bounds(self, dtype: DType) -> Bounds:
        """Returns the scan kernel's bounds that accept exactly the values within this extent."""
        if dtype is torch.bool:
            return UNBOUNDED
        if not dtype.is_floating_point:
            limits = torch.iinfo(dtype)
            is_covered = self.largest >= max(limits.max, -limits.min - 1)
            return (
                UNBOUNDED
                if is_covered
                else Bounds(limits.bits // 8, 0 if limits.min else limits.max, int(self.largest))
            )
        size, largest = torch.finfo(dtype).bits // 8, min(self.largest, torch.finfo(dtype).max)
        values = torch.tensor([largest, math.inf, -math.inf], dtype=dtype, device="cpu")
        limit, infinity, minus_infinity = values.view(_SAME_SIZE[size]).tolist()
        return Bounds(
            size,
            mask=2 ** (8 * size - 1) - 1,
            limit=limit,
            top=infinity if self.has_nan else -1,
            exempt=infinity if self.has_infinity else 0,
            also_exempt=minus_infinity if self.has_minus_infinity else 0,
        )


ANY_FINITE = Extent(math.inf)
