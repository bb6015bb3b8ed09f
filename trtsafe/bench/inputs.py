"""Makes random inputs that an engine takes."""

from __future__ import annotations

from typing import Any, Mapping, Sequence, Union

import numpy as np

from ..errors import InputError
from ..foreign import Array
from ..runtime import dtypes
from ..runtime.engine import Engine

GivenShapes = Union[Mapping[str, Sequence[int]], Sequence[Sequence[int]]]


def random_arrays(engine: Engine, shapes: GivenShapes | None) -> list[Array]:
    """Makes valid inputs of the given shapes, or of the first profile's opt shapes."""
    specs = engine.open().signature.inputs
    given: Mapping[Any, Sequence[int]] = shapes if isinstance(shapes, Mapping) else dict(enumerate(shapes or ()))
    unknown = set(given) - {spec.name for spec in specs} - set(range(len(specs)))
    if unknown:
        raise InputError(f"There is no input {unknown.pop()!r}. The inputs are {'; '.join(map(str, specs))}.")
    opt = {name: bounds[1] for name, bounds in engine.profiles[0].items()}
    wanted = [
        tuple(given.get(spec.name, given.get(index, opt.get(spec.name, spec.shape))))
        for index, spec in enumerate(specs)
    ]
    values = {spec.name: sizes for spec, sizes in zip(specs, wanted) if spec.on_host}
    # Refuse a wrong shape before making data for it.
    engine.open().signature.choose_profile(
        [spec.shape if spec.on_host else sizes for spec, sizes in zip(specs, wanted)], values
    )
    random, arrays = np.random.default_rng(0), []
    for spec, shape in zip(specs, wanted):
        if spec.on_host:
            arrays.append(np.array(shape, spec.stored).reshape(spec.shape))
            continue
        shape = dtypes.carried_shape(spec.stored, shape)
        # Integers are often indices, for which only 0 and 1 are sure to be valid.
        data = random.standard_normal(shape) if dtypes.kind(spec.stored) == "float" else random.integers(0, 2, shape)
        arrays.append(np.asarray(data).astype(dtypes.for_numpy(spec.stored)))
    return arrays
