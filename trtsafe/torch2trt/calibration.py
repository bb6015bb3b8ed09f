"""Calibration data in each form that torch2trt 0.3 to 0.5 take, and their calibrator."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Iterator, Sequence

from ..errors import BuildError, InputError
from ..foreign import Tensor
from ..optional import torch
from ..runtime import tensorrt
from .flattener import Flattener
from .shim import with_calibration_names

trt = with_calibration_names(tensorrt.bindings())
DEFAULT_CALIBRATION_ALGORITHM = trt.CalibrationAlgoType.ENTROPY_CALIBRATION_2


def batches(data: Any, flattener: Flattener, examples: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Yields each item's tensors, with the examples' types and number of axes.

    An item is a call's arguments or a lone input, with or without the batch axis. What follows them, such as a label,
    is left out.
    """
    is_indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__")  # and may not end with an IndexError
    for number, item in enumerate(map(data.__getitem__, range(len(data))) if is_indexed else data):
        arguments = item[: len(flattener.schema)] if isinstance(item, (list, tuple)) else [item]
        try:
            yield list(map(_like, flattener.flatten(arguments), examples))
        except (InputError, TypeError, ValueError, RuntimeError) as error:
            raise BuildError(f"Item {number} of int8_calib_dataset does not match the inputs. {error}") from error


def _like(value: object, example: Tensor) -> Tensor:
    tensor = torch.as_tensor(value)
    while tensor.ndim > example.ndim and len(tensor) == 1:
        tensor = tensor[0]
    return (tensor[None] if tensor.ndim == example.ndim - 1 else tensor).to(example.dtype)


class DatasetCalibrator(getattr(trt, "IInt8Calibrator", object)):  # type: ignore[misc]
    """Feeds a dataset to a builder of your own, on a TensorRT that has calibrators.

    It takes `(dataset, algorithm, cache_file, flattener)`, as in torch2trt 0.5, or `(inputs, dataset, batch_size,
    algorithm)`, as before.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        has_inputs = "inputs" in kwargs or (len(args) + ("dataset" in kwargs) > 1 and not _is_algorithm(args[1:2]))
        older, newer = (
            ("inputs", "dataset", "batch_size", "algorithm"),
            ("dataset", "algorithm", "cache_file", "flattener"),
        )
        given = dict(zip(older if has_inputs else newer, args), **kwargs)
        self.dataset, self.batch_size = given["dataset"], given.get("batch_size", 1)
        self.algorithm, self.cache_file = given.get("algorithm", DEFAULT_CALIBRATION_ALGORITHM), given.get("cache_file")
        example = given["inputs"] if has_inputs else self.dataset[0]
        flattener = given.get("flattener") or Flattener.from_value(example)
        self._items = batches(self.dataset, flattener, flattener.flatten(example))
        self._on_gpu: list[Tensor] = []

    def get_batch(self, *args: object, **kwargs: object) -> list[int]:
        """Returns the addresses of the next batch. A last one that is short repeats its items."""
        items = [item for _, item in zip(range(self.batch_size), self._items)]
        columns = zip(*(items * self.batch_size)[: self.batch_size])
        self._on_gpu = [torch.cat(column).cuda() for column in columns]
        torch.cuda.synchronize()
        return [tensor.data_ptr() for tensor in self._on_gpu]

    def get_algorithm(self) -> object:
        return self.algorithm

    def get_batch_size(self) -> int:
        return self.batch_size

    def read_calibration_cache(self, *args: object, **kwargs: object) -> bytes | None:
        return Path(self.cache_file).read_bytes() if self.cache_file and Path(self.cache_file).exists() else None

    def write_calibration_cache(self, cache: bytes, *args: object, **kwargs: object) -> None:
        if self.cache_file:
            Path(self.cache_file).write_bytes(cache)


def _is_algorithm(values: Sequence[object]) -> bool:
    return any(isinstance(value, trt.CalibrationAlgoType) for value in values)
