"""Collects the data from which int8 ranges are measured, and feeds it to TensorRT."""

from __future__ import annotations

from typing import Iterable, Mapping, Sequence

import numpy as np

from ...errors import BuildError, InputError
from ...foreign import Arrays, IInt8Calibrator
from ...kinds import Batch
from ...runtime import driver, tensorrt
from ...runtime.memory import Memory
from ...runtime.signature import Shape, TensorSpec
from .batches import to_arrays
from .shapes import resized

MOST_BATCHES = 100_000
MOST_BYTES = 8 << 30


def collect(data: Iterable[Batch], specs: Sequence[TensorSpec], wanted: Sequence[Shape]) -> list[Arrays]:
    """Reads the data once, into batches of the `wanted` shapes, so that the cache key covers exactly what the build
    sees.
    """
    if isinstance(data, (str, bytes)) or not (isinstance(data, Iterable) or hasattr(data, "__getitem__")):
        raise BuildError("calibration= takes batches of inputs: a list, an array or any other iterable.")
    stacked = hasattr(data, "shape") and len(data.shape) == len(wanted[0])
    batches: list[Arrays] = []
    size = 0
    for number, batch in enumerate([data] if stacked or isinstance(data, Mapping) else data):
        try:
            arrays = to_arrays(specs, batch)
        except InputError as error:
            raise BuildError(
                f"Calibration batch {number} is refused; it holds inputs only, no labels. {error}"
            ) from error
        for spec, array, shape in zip(specs, arrays, wanted):
            fixed = zip(spec.shape[1:], array.shape[1:])
            if array.ndim != len(shape) or not array.size or any(want not in (-1, got) for want, got in fixed):
                raise BuildError(f"Calibration batch {number} has shape {array.shape} for {spec.name!r}, not {shape}.")
            if not np.isfinite(array).all():
                raise BuildError(f"Calibration batch {number} holds NaN or infinity in {spec.name!r}.")
        # TensorRT calibrates at one shape. Longer batches are split, and a short one repeats its samples.
        rows, step = (len(arrays[0]), wanted[0][0]) if wanted[0] else (1, 1)
        for start in range(0, rows, step):
            parts = (array[start:] if array.shape[:1] == (rows,) else array for array in arrays)
            batches.append([np.array(resized(part, shape), order="C") for part, shape in zip(parts, wanted)])
            size += sum(array.nbytes for array in batches[-1])
            if len(batches) > MOST_BATCHES or size > MOST_BYTES:
                raise BuildError(
                    "Calibration data is limited to 100,000 batches and 8 GiB. A few hundred samples are enough."
                )
    if not batches:
        raise BuildError("calibration= holds no batches.")
    return batches


def calibrator(batches: Sequence[Arrays], names: Sequence[str], method: str | None, memory: Memory) -> IInt8Calibrator:
    """Makes a calibrator, for TensorRT versions that calibrate by themselves. The batches have the network's dtypes."""
    trt = tensorrt.bindings()
    bases = {"entropy": "IInt8EntropyCalibrator", "minmax": "IInt8MinMaxCalibrator"}
    remaining = iter(batches)

    class Calibrator(getattr(trt, bases.get(str(method), "IInt8EntropyCalibrator2"))):  # type: ignore[misc]
        error: BaseException | None = None

        def get_batch_size(self) -> int:
            return 1

        def get_batch(self, asked: Sequence[str]) -> list[int] | None:
            batch = next(remaining, None)
            if batch is None:
                return None
            try:
                room = -(-max(array.nbytes for array in batch) // driver.ALIGNMENT) * driver.ALIGNMENT
                base = memory.reserve(room * len(batch))
                for index, array in enumerate(batch):
                    driver.copy(base + index * room, array.ctypes.data, array.nbytes, 0)
                driver.synchronize(0)
                return [base + names.index(name) * room for name in asked]
            except Exception as error:  # TensorRT would swallow it, and go on with the batches that it has
                self.error = error
                return None

        def read_calibration_cache(self) -> None:
            """Reads nothing. The engine cache makes a calibration cache needless, as its key covers the data."""

        def write_calibration_cache(self, cache: object) -> None:
            """Writes nothing."""

    return Calibrator()
