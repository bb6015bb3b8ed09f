"""TensorRT's data types, under NumPy's and torch's names."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

import numpy as np

from ..errors import EngineError
from ..foreign import DataType, DType

# By TensorRT's name: NumPy's or torch's name, and the bytes of one element.
_TYPES = {
    "FLOAT": ("float32", 4),
    "HALF": ("float16", 2),
    "BF16": ("bfloat16", 2),
    "FP8": ("float8_e4m3fn", 1),
    "E8M0": ("float8_e8m0fnu", 1),
    "INT8": ("int8", 1),
    "UINT8": ("uint8", 1),
    "INT32": ("int32", 4),
    "INT64": ("int64", 8),
    "BOOL": ("bool", 1),
    "INT4": ("int4", 1),
    "FP4": ("float4", 1),
}
_ITEM_SIZES = dict(_TYPES.values())
PACKED = ("int4", "float4")  # passed as uint8, two values to a byte along the last axis


def from_tensorrt(dtype: DataType) -> str:
    if dtype.name not in _TYPES:
        raise EngineError(f"This version of trtsafe does not know TensorRT's data type {dtype.name}.")
    return _TYPES[dtype.name][0]


def widened(stored: str, source: str | None) -> str:
    """Returns the source's type where TensorRT narrowed it."""
    return str(source) if (stored, source) in (("int32", "int64"), ("float32", "float64")) else stored


def carrier(name: str) -> str:
    return "uint8" if name in PACKED else name


def carried_shape(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-1], (shape[-1] + 1) // 2) if name in PACKED and shape else shape


def logical_shape(name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-1], shape[-1] * 2) if name in PACKED and shape else tuple(shape)


def byte_size(name: str, shape: tuple[int, ...]) -> int:
    return math.prod(carried_shape(name, shape)) * _ITEM_SIZES[name]


def kind(name: str) -> str:
    return "float" if "float" in name else "integer" if name.startswith(("int", "uint")) else name


@lru_cache(maxsize=None)
def for_numpy(name: str) -> np.dtype[Any]:
    if not name.startswith(("bfloat", "float8")):
        return np.dtype(carrier(name))
    try:
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name))
    except (ImportError, AttributeError) as error:
        raise EngineError(f"NumPy has no {name}. Pass torch tensors, or: pip install -U ml_dtypes") from error


@lru_cache(maxsize=None)
def for_torch(name: str) -> DType:
    from ..optional import torch

    if not hasattr(torch, carrier(name)):
        raise EngineError(f"torch {torch.__version__} has no {name}. Upgrade torch, or pass NumPy arrays.")
    return getattr(torch, carrier(name))


def name_of(dtype: object) -> str:
    """Returns the name of a NumPy or torch dtype."""
    return dtype.name if isinstance(dtype, np.dtype) else str(dtype).rpartition(".")[2]
