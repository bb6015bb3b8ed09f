"""`build`: its arguments, checked and handed to a job."""

from __future__ import annotations

from typing import Any, Iterable, Sequence, TypedDict

from ..errors import BuildError, InputError
from ..kinds import Batch, Device, Model, Path, Precision, Shapes
from ..runtime import api
from ..runtime.engine import Engine
from . import shapes as ranges
from .calibration import to_arrays
from .checking import batches_of
from .job import Job
from .settings import Hook, Settings, patterns
from .source import Source, is_module

_MOST_SAMPLES_CHECKED = 8


class BuildOptions(TypedDict, total=False):
    """`build`'s keywords, for the functions that pass them on."""

    precision: Precision | None
    shapes: Shapes | None
    samples: Iterable[Batch] | None
    calibration: Iterable[Batch] | None
    keep_fp32: str | Iterable[str]
    check: bool
    tolerance: float | None
    input_names: Sequence[str] | None
    output_names: Sequence[str] | None
    opset: int | None
    plugins: Path | Iterable[Path]
    workspace: int | None
    optimization_level: int | None
    version_compatible: bool
    hook: Hook | None
    cache: bool
    progress: bool | None
    device: Device | None


def build(
    model: Model,
    examples: Batch | None = None,
    *,
    precision: Precision | None = None,
    shapes: Shapes | None = None,
    samples: Iterable[Batch] | None = None,
    calibration: Iterable[Batch] | None = None,
    keep_fp32: str | Iterable[str] = (),
    check: bool = True,
    tolerance: float | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    opset: int | None = None,
    plugins: Path | Iterable[Path] = (),
    workspace: int | None = None,
    optimization_level: int | None = None,
    version_compatible: bool = False,
    hook: Hook | None = None,
    cache: bool = True,
    progress: bool | None = None,
    device: Device | None = None,
) -> Engine:
    """Builds an engine, and checks it against its source. Every failure is a `BuildError`.

    Args:
        model: A torch module, or an ONNX path, bytes or `ModelProto`. It is left as it was.
        examples: One call's arguments: a list, a dict by name, or a lone tensor. A module needs them, or `samples`.
        precision: Default: the model's own types. In fp16, layers that would overflow stay in fp32.
        shapes: Ranges as `{name: (lowest, usual, highest)}`, where "*" serves every other input, or as a list in input
            order. A list of those makes several profiles. Default: the examples' shapes.
        samples: Real batches, each like `examples`. They give the ranges, and the engine is checked on them.
        calibration: For int8: batches of real inputs, without labels.
        keep_fp32: Submodules, their classes, ONNX nodes or operators to keep in fp32. `*` is a wildcard.
        check: False skips every check, and with it the repair of fp16.
        tolerance: The relative error to allow. Default: 0.005 in fp32, 0.03 in fp16, 0.1 in bf16 and 0.3 in int8.
        input_names: For a module. Default: the names of `forward`'s parameters.
        output_names: For a module. Default: the keys and fields of what it returns.
        opset: The ONNX version to export a module in.
        plugins: Plugin libraries to load.
        workspace: The most scratch memory that TensorRT may use, in bytes.
        optimization_level: From 0, the quickest build, to 5.
        version_compatible: Embeds a runtime, for later versions of TensorRT.
        hook: Called with TensorRT's network and config, just before the build.
        cache: False neither reads nor writes the cache of engines.
        progress: Whether to show progress. Default: on a terminal.
        device: The GPU, such as 1 or "cuda:1". Default: the examples', else 0.
    """
    settings = Settings(
        precision,
        patterns(keep_fp32),
        api.plugin_paths(plugins),
        workspace,
        optimization_level,
        bool(version_compatible),
        hook=hook,
    )
    job = Job(settings, calibration, check, tolerance, cache, progress, device)
    batches = [] if examples is None else [examples]
    batches += [] if samples is None else batches_of(samples, None, "samples=")
    if is_module(model):
        from .subject import Subject

        # `compile` brings its own, from which it then learns what the module returns.
        subject = examples if isinstance(examples, Subject) else Subject(model, next(iter(batches), None))
        if input_names is not None:
            subject.input_names = list(input_names)
        tensors = [subject.examples, *map(subject.tensors_of, batches[1:])]
        profiles = profiles_for(shapes, subject.input_names, tensors, samples is not None, subject.label)
        return job.from_module(subject, profiles, output_names, opset, spread(tensors[1:]))
    if (input_names, output_names, opset) != (None, None, None):
        raise BuildError("input_names=, output_names= and opset= are for torch modules. An ONNX model has its own.")
    source = Source.of(model)
    try:
        arrays = [to_arrays(source.inputs, batch) for batch in batches]
    except InputError as error:
        raise BuildError(f"The examples do not fit {source.label}. {error}") from error
    names = [spec.name for spec in source.inputs]
    profiles = profiles_for(shapes, names, arrays or [source.inputs], samples is not None, source.label)
    return job.from_onnx(source, profiles, batches[:1] + spread(arrays[1:]))


def profiles_for(shapes: Any, names: Sequence[str], batches: Sequence[Any], sampled: bool, label: str) -> list[Any]:
    if len(names) != len(batches[0]):
        raise BuildError(f"{label} has {len(batches[0])} inputs, and input_names= has {len(names)}.")
    seen = {name: [tuple(batch[index].shape) for batch in batches] for index, name in enumerate(names)}
    measured = ranges.from_samples(seen) if sampled else {}
    return [{**measured, **each} for each in ranges.parse(shapes, {name: it[0] for name, it in seen.items()}, label)]


def spread(batches: Sequence[Any]) -> list[Any]:
    """A few, from the smallest to the largest."""
    ordered = sorted(batches, key=lambda batch: [tuple(value.shape) for value in batch])
    steps = min(len(ordered), _MOST_SAMPLES_CHECKED)
    return [ordered[step * (len(ordered) - 1) // max(steps - 1, 1)] for step in range(steps)]
