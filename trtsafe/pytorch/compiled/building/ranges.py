"""Validates a range that was derived from calls: its memory before the build, and its shape guards after it."""

from __future__ import annotations

import math
from typing import Sequence

import numpy as np

from ....builder.check.cases import is_too_large, numbered, propose
from ....builder.check.comparison import check
from ....builder.check.rule import Rule
from ....builder.inputs import shapes
from ....builder.inputs.batches import to_host
from ....builder.transient import raise_if_transient
from ....errors import BuildError, EngineError, InputError
from ....foreign import Arrays
from ....optional import torch
from ....runtime import driver
from ....runtime.engine import Engine
from ....runtime.results import unpack
from ....runtime.signature import SIZES_OUTPUT, Profile, Shape
from ...export.target import ExportTarget
from .memory import free_bytes

_SHARE_OF_FREE_MEMORY = 0.25  # that a range's workspace may take
_LIVE_TENSORS = 3  # a layer's input and output, and a skip connection


def memory_for_a_range() -> float:
    """Returns the bytes that a workspace may take on the current GPU."""
    return _SHARE_OF_FREE_MEMORY * free_bytes(torch.cuda.current_device()) if driver.has_gpu() else math.inf


def is_worth_building(target: ExportTarget, profiles: Sequence[Profile]) -> bool:
    """Whether the activations at a range's max shapes would fit, and the model accepts its min and max shapes."""
    examples, profile = list(map(to_host, target.examples)), profiles[0]
    ranges = [profile.get(name, (array.shape,) * 3) for name, array in zip(target.input_names, examples)]
    growth = max(math.prod(bounds[2]) / max(array.size, 1) for bounds, array in zip(ranges, examples))
    with target.running() as reference:
        reference(examples)
        if _LIVE_TENSORS * reference.largest_activation * growth > memory_for_a_range():
            return False
        try:
            for end in (0, 2):
                reference([shapes.resized(array, bounds[end]) for array, bounds in zip(examples, ranges)])
        except Exception:  # also a lack of memory, which a narrower range may not have
            return False
    return True


def has_room(engine: Engine) -> bool:
    loaded = engine.open().loaded if driver.has_gpu() else None
    return not loaded or loaded.workspace_size <= memory_for_a_range()


def proven_sizes(engine: Engine, target: ExportTarget, tolerance: float | None) -> list[int] | None:
    """Returns the shape guards' values at the example, if the engine is right wherever they have those values.

    The exporter can freeze a size that Python never sees, so this checks shapes from all over the range.
    """
    examples, signature = list(map(to_host, target.examples)), engine.signature
    names = [spec.name for spec in signature.outputs]
    rule, count = Rule(signature.precision or "fp16", tolerance), len(target.output_names)

    def run(arrays: Arrays) -> Arrays:
        return unpack(engine(*arrays))

    def sizes_at(arrays: Arrays) -> list[int] | None:
        try:
            return dict(zip(names, run(arrays))).get(SIZES_OUTPUT, np.zeros(0)).tolist()
        except InputError:
            return None

    try:
        sizes, passed = sizes_at(examples), []
        cases = [
            case for case in propose(signature.inputs, signature.profiles, numbered([examples], "")) if case.shapes
        ]
        with target.running() as reference:
            for case in (case for case in cases if not is_too_large(case) and sizes_at(case.arrays()) == sizes):
                verdict = check(run, reference, [case], names[:count], rule)
                if verdict.faults or not verdict.errors:
                    return None
                passed.append(case.shapes or ())
    except (EngineError, BuildError) as error:  # there is no GPU, or the model fails at some shape
        raise_if_transient(error)
        return None
    return sizes if _have_moved_each_axis(passed, examples, engine) else None


def _have_moved_each_axis(passed: Sequence[Sequence[Shape]], examples: Arrays, engine: Engine) -> bool:
    return all(
        any(given[position][axis] != size for given in passed)
        for position, (spec, array) in enumerate(zip(engine.inputs, examples))
        for axis, size in enumerate(array.shape)
        if spec.shape[axis] == -1
    )
