"""Turns the user's batches into arrays on the host."""

from __future__ import annotations

from itertools import islice
from typing import Any, Iterable, Mapping, Sequence

import numpy as np

from ...errors import BuildError
from ...foreign import Array
from ...kinds import Batch
from ...runtime import inputs
from ...runtime.signature import TensorSpec

_MOST_SAMPLES = 1000


def batches_of(data: Any, input_count: int | None, what: str) -> list[Batch]:
    """Turns one batch, or an iterable of them, into a list."""

    def is_array(value: object) -> bool:
        return inputs.is_tensor(value) or isinstance(value, np.ndarray)

    is_arguments = isinstance(data, (list, tuple)) and len(data) == input_count and all(map(is_array, data))
    if is_array(data) or isinstance(data, Mapping) or is_arguments:
        return [data]
    batches = list(islice(data, _MOST_SAMPLES + 1)) if isinstance(data, Iterable) and not isinstance(data, str) else []
    if not 0 < len(batches) <= _MOST_SAMPLES:
        raise BuildError(f"{what} takes from 1 to {_MOST_SAMPLES:,} batches, in a list or any other iterable.")
    return batches


def to_arrays(specs: Sequence[TensorSpec], batch: object) -> list[Array]:
    """Converts one call's inputs to arrays of the source's types."""
    values = inputs.arrange(specs, batch if isinstance(batch, (list, tuple)) else [batch], {}, "input")
    values = [to_host(value) for value in values]
    return [inputs.as_array(spec, value) if spec.dtype else np.asarray(value) for spec, value in zip(specs, values)]


def to_host(value: Any) -> Array:
    if not inputs.is_tensor(value):
        return value
    value = value.detach().cpu().resolve_neg()
    return (value.float() if "bfloat" in str(value.dtype) or "float8" in str(value.dtype) else value).numpy()
