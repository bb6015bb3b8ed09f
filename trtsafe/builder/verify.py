"""Checks an engine against its source."""

from __future__ import annotations

import warnings
from typing import Any, Callable, Iterator, Sequence

import numpy as np

from ..errors import BuildError, InputError, TrtsafeError
from ..runtime import general
from ..runtime.engine import Engine
from ..runtime.results import unpack
from ..runtime.signature import Shape
from .calibration import to_host
from .shapes import resized
from .source import Source

# Relative error. fp32's allows for torch, whose own convolutions use TF32.
TOLERANCES = {"fp32": 5e-3, "fp16": 3e-2, "bf16": 1e-1, "int8": 3e-1}
_LARGEST_CORNER = 1 << 26  # items; beyond that the source may not fit in memory
_ZERO = 1e-6
Reference = Callable[[Sequence[Any]], Sequence[Any]]


def onnx_reference(source: Source) -> Reference:
    def run(arrays: Sequence[Any]) -> Sequence[Any]:
        feed = {spec.name: array for spec, array in zip(source.inputs, arrays)}
        model = source.path if source.external_files else source.data
        try:
            from ..optional import onnxruntime
        except ModuleNotFoundError:  # onnx's own is slower, and gives the same
            from onnx.reference import ReferenceEvaluator

            with np.errstate(all="ignore"):
                return ReferenceEvaluator(model).run(None, feed)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"]).run(None, feed)

    return run


def verify(
    engine: Engine,
    source: Source,
    reference: Reference,
    examples: Sequence[Any],
    precision: str,
    tolerance: float | None,
    at_corners: bool,
) -> None:
    tolerance = TOLERANCES[precision] if tolerance is None else tolerance
    names = [spec.name for spec in source.outputs]
    for number, (where, values) in enumerate(_cases(engine, examples, at_corners)):
        try:
            expected = list(map(_comparable, reference(values)))
        except Exception as error:
            if number:  # the model itself does not take this corner, so there is nothing to agree with
                continue
            expected = []
            message = f"trtsafe: {source.label} cannot run outside TensorRT, so its engine is checked only for NaN"
            warnings.warn(f"{message}: {error}", RuntimeWarning, stacklevel=4)
        try:
            # This path needs neither pycuda nor a CUDA build of torch.
            results = dict(
                zip((spec.name for spec in engine.outputs), unpack(general.call(engine.executor, values, None)))
            )
        except TrtsafeError as error:
            raise BuildError(f"The engine for {source.label} does not run {where}. {error}") from error
        for index, name in enumerate(names):
            if name not in results:  # a hook replaced it
                continue
            got = _comparable(results[name])
            fault = _fault(got, expected[index] if expected else None, tolerance)
            if fault:
                raise BuildError(
                    f"The {precision} engine for {source.label} is wrong {where}: output {name!r} {fault}\n"
                    f"{_advice(precision, traced_corner=number > 0)}"
                )


def _cases(engine: Engine, examples: Sequence[Any], at_corners: bool) -> Iterator[tuple[str, Sequence[Any]]]:
    """The examples. For a traced module also each range's ends, where a size that was frozen in would show."""
    signature = engine.executor.signature
    given = [tuple(example.shape) for example in examples]
    values = {it.name: tuple(ex.reshape(-1).tolist()) for it, ex in zip(signature.inputs, examples) if it.on_host}

    def at(profile: Any, bound: int) -> list[Shape]:
        return [
            profile[spec.name][bound] if spec.name in profile and not spec.on_host else shape
            for spec, shape in zip(signature.inputs, given)
        ]

    try:
        signature.choose_profile(given, values)
        first = given
    except InputError:
        first = at(signature.profiles[0], 1)
    corners = [at(profile, bound) for profile in signature.profiles for bound in (0, 2)] if at_corners else []
    for shapes in dict.fromkeys(map(tuple, (first, *corners))):
        if list(shapes) == given:
            yield "on the examples", examples
        elif list(shapes) == first or sum(np.prod(shape, dtype=float) for shape in shapes) <= _LARGEST_CORNER:
            yield f"at the shapes {list(shapes)}", [resized(example, shape) for example, shape in zip(examples, shapes)]


def _comparable(value: Any) -> Any:
    array = np.asarray(to_host(value))
    return array if array.dtype.kind in "biu" else array.astype(np.float64)


def _fault(got: Any, expected: Any, tolerance: float) -> str | None:
    if expected is None:
        return f"has {np.isnan(got).sum()} NaN among {got.size} values." if np.isnan(got).any() else None
    if got.shape != expected.shape:
        return f"has the shape {got.shape}, and the source's has {expected.shape}."
    if expected.dtype.kind in "biu":
        wrong = int((got != expected).sum())
        share = f"differs in {wrong} of {got.size} values, where {tolerance:.1%} may."
        return share if wrong > tolerance * got.size else None
    finite = np.isfinite(expected)
    broken = np.where(finite, ~np.isfinite(got), (got != expected) & ~(np.isnan(got) & np.isnan(expected)))
    if broken.any():
        return f"differs from the source in NaN or infinity, at {broken.sum()} of {got.size} values."
    difference, size = (got - expected)[finite], np.linalg.norm(expected[finite])
    error = np.linalg.norm(difference) / max(float(size), _ZERO * max(difference.size, 1) ** 0.5)
    if error <= tolerance:
        return None
    return (
        f"has a relative error of {error:.3g}, where {tolerance:g} is allowed. The largest difference is "
        f"{np.abs(difference).max():.3g}, and the source's values reach {np.abs(expected[finite]).max():.3g}."
    )


def _advice(precision: str, traced_corner: bool) -> str:
    if traced_corner:
        advice = (
            "It is right on the examples, so export may have frozen a size: look for int(), len() or an `if` on one."
        )
    elif precision == "fp16":
        advice = (
            "fp16 overflows above 65504, most often in a normalisation. Keep such layers in fp32, with "
            'keep_fp32=["submodule, node or operator"], or use precision="bf16" or "fp32".'
        )
    elif precision == "int8":
        advice = "Calibrate on data like the examples, keep sensitive layers in fp32 with keep_fp32=, or use fp16."
    elif precision == "bf16":
        advice = 'bf16 keeps about 3 digits. Keep sensitive layers in fp32 with keep_fp32=, or use precision="fp32".'
    else:
        advice = "Look for randomness or state in the model, or an operator that exports inexactly."
    return f"{advice} If this is acceptable, raise tolerance= or pass check=False."
