"""`build`: its arguments, checked and handed to the builder."""

from __future__ import annotations

import tempfile
from contextlib import nullcontext
from typing import Iterable, Sequence

from ..builder.check.reference import ReferenceModel
from ..builder.config import BuildConfig, Hook
from ..builder.context import BuildContext
from ..builder.inputs.batches import batches_of, to_arrays
from ..builder.inputs.shapes import profiles_for, spread
from ..builder.onnx.evaluate import GraphReference
from ..builder.onnx.source import Source, is_module
from ..builder.steps import build_engine
from ..errors import BuildError, InputError
from ..kinds import Batch, Device, Model, Path, Precision, Shapes
from ..runtime.engine import Engine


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
    portable: bool = False,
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
        shapes: Ranges as `{name: (min, opt, max)}`, where "*" applies to every other input, or as a list in input
            order. A list of those makes several optimization profiles. Default: the examples' shapes.
        samples: Real batches, each like `examples`. They give the ranges, and the engine is checked on them.
        calibration: For int8: batches of real inputs, without labels.
        keep_fp32: Submodules, their classes, ONNX nodes or operators to keep in fp32. `*` is a wildcard.
        check: False skips the accuracy check, and with it the repair of layers that overflow fp16.
        tolerance: The relative error to allow. Default: 0.005 in fp32, 0.03 in fp16, 0.1 in bf16 and 0.3 in int8.
        input_names: For a module. Default: the names of `forward`'s parameters.
        output_names: For a module. Default: the keys and fields of what it returns.
        opset: The ONNX version to export a module in.
        plugins: Plugin libraries to load.
        workspace: The most scratch memory that TensorRT may use, in bytes.
        optimization_level: From 0, the quickest build, to 5.
        version_compatible: Embeds a runtime, for later versions of TensorRT.
        portable: Makes a plan that runs on any GPU from Ampere on, and with TensorRT-RTX on Turing too.
        hook: Called with TensorRT's network and config, just before the build.
        cache: False neither reads nor writes the cache of engines.
        progress: Whether to show progress. Default: on a terminal.
        device: The GPU, such as 1 or "cuda:1". Default: the examples', else 0.
    """
    config = BuildConfig.of(
        precision=precision,
        calibration=calibration,
        keep_fp32=keep_fp32,
        check=check,
        tolerance=tolerance,
        plugins=plugins,
        workspace=workspace,
        optimization_level=optimization_level,
        version_compatible=version_compatible,
        portable=portable,
        hook=hook,
        cache=cache,
        progress=progress,
        device=device,
    )
    config.require_builder()
    batches = [] if examples is None else [examples]
    batches += [] if samples is None else batches_of(samples, None, "samples=")
    if is_module(model):
        from ..pytorch.export.steps import build_target
        from ..pytorch.export.target import ExportTarget

        target = ExportTarget(model, next(iter(batches), None))
        further = None if samples is None else batches[1:]
        return build_target(config, target, shapes, further, input_names, output_names, opset).engine
    if (input_names, output_names, opset) != (None, None, None):
        raise BuildError("input_names=, output_names= and opset= are for torch modules. An ONNX model has its own.")
    return _build_graph(config, Source.of(model), batches, shapes, has_samples=samples is not None)


def _build_graph(
    config: BuildConfig, source: Source, batches: list[Batch], shapes: Shapes | None, has_samples: bool
) -> Engine:
    """Builds an ONNX model, which is checked against its own graph on the CPU."""
    try:
        arrays = [to_arrays(source.inputs, batch) for batch in batches]
    except InputError as error:
        raise BuildError(f"The examples do not fit {source.label}. {error}") from error
    names = [spec.name for spec in source.inputs]
    profiles = profiles_for(shapes, names, arrays or [source.inputs], has_samples, source.label)
    config = config.on_device_of(batches[0] if batches and isinstance(batches[0], (list, tuple)) else batches[:1])
    reference_model = ReferenceModel(arrays[:1] + spread(arrays[1:]), lambda: nullcontext(GraphReference(source)))
    with tempfile.TemporaryDirectory(prefix="trtsafe-") as folder:
        return build_engine(BuildContext(config, source, profiles, reference_model, folder)).engine
