"""`build`: export, convert, compile and check, through the cache."""

from __future__ import annotations

import os
import sys
import tempfile
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Iterable, Sequence

from ..errors import BuildError, EngineError, InputError
from ..runtime import api, driver, inputs
from ..runtime.engine import Engine, Path, device_index
from ..runtime.signature import Profile
from . import cache as engine_cache
from . import calibration as calibration_data
from . import compile as compiler
from . import precision as precisions
from . import shapes as shape_ranges
from . import typed, verify
from .settings import Hook, Settings, patterns
from .source import Source

if TYPE_CHECKING:
    from .export import FlatModule


def build(
    model: Any,
    examples: Any = None,
    *,
    precision: str | None = None,
    shapes: Any = None,
    calibration: Iterable[Any] | None = None,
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
    device: object = None,
) -> Engine:
    """Builds an engine from a torch module with example inputs, or from an ONNX path, bytes or `ModelProto`.

    Given examples and a GPU, the engine is checked against its source. docs/building.md describes each option.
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
    torch = sys.modules.get("torch")
    if torch and isinstance(model, torch.nn.Module):
        from .export import FlatModule

        flat = FlatModule(model, examples)
        if input_names is not None:
            flat.input_names = list(input_names)
        return job.from_module(flat, shape_ranges.parse(shapes, flat.input_names, flat.label), output_names, opset)
    if (input_names, output_names, opset) != (None, None, None):
        raise BuildError("input_names=, output_names= and opset= are for torch modules. An ONNX model has its own.")
    return job.from_onnx(_read(model), examples, shapes)


def _read(model: Any) -> Source:
    if isinstance(model, (str, os.PathLike)):
        return Source.read(model)
    if hasattr(model, "SerializeToString"):
        model = model.SerializeToString()
    if not isinstance(model, (bytes, bytearray, memoryview)):
        raise BuildError(f"build() takes a torch module, or an ONNX path, bytes or model, not {type(model).__name__}.")
    return Source(bytes(model), "the ONNX model")


@dataclass
class Job:
    settings: Settings
    calibration: Any = None
    check: bool = True
    tolerance: float | None = None
    cache: bool = True
    progress: bool | None = None
    device: object = None
    exported: bytes | None = field(default=None, init=False)  # a module's ONNX, unless its weights lie outside it

    def __post_init__(self) -> None:
        if self.tolerance is not None and not self.tolerance >= 0:
            raise BuildError(f"tolerance={self.tolerance!r} must be 0 or more.")
        compiler.require_builder()
        if not api.is_rtx() and not driver.has_gpu():
            raise BuildError(
                f"{api.title()} times its kernels on a GPU, and there is none. TensorRT-RTX builds without one."
            )
        try:
            api.load_plugins(self.settings.plugins)
        except EngineError as error:
            raise BuildError(str(error)) from error

    def from_module(
        self, flat: FlatModule, profiles: Sequence[Profile], output_names: Sequence[str] | None, opset: int | None
    ) -> Engine:
        from .export import export

        def reference(tensors: Sequence[Any]) -> list[Any]:
            return [tensor for _, tensor in flat.evaluate(tensors)]

        with tempfile.TemporaryDirectory(prefix="trtsafe-") as folder:
            source = export(flat, profiles, folder, output_names, opset, self.check)
            self.exported = None if source.external_files else source.data
            return self._run(source, profiles, flat.examples, reference, folder, traced=True)

    def from_onnx(self, source: Source, examples: Any, shapes: Any) -> Engine:
        profiles = shape_ranges.parse(shapes, [spec.name for spec in source.inputs], source.label)
        if self.device is None:
            self.device = _device_of(examples if isinstance(examples, (list, tuple)) else [examples])
        try:
            arrays = [] if examples is None else calibration_data.to_arrays(source.inputs, examples)
        except InputError as error:
            raise BuildError(f"The examples do not fit {source.label}. {error}") from error
        with tempfile.TemporaryDirectory(prefix="trtsafe-") as folder:
            return self._run(source, profiles, arrays, verify.onnx_reference(source), folder, traced=False)

    def _run(
        self,
        source: Source,
        profiles: Sequence[Profile],
        examples: Sequence[Any],
        reference: verify.Reference,
        folder: str,
        traced: bool,
    ) -> Engine:
        settings = self.settings
        index = device_index(_device_of(examples) if self.device is None else self.device)
        gpu = driver.device(index) if driver.has_gpu() else None
        precisions.check(source, settings, self.calibration is not None, gpu)
        by_name = {spec.name: example for spec, example in zip(source.inputs, examples)}
        batches = self._batches(source, profiles[0], by_name)
        converts = precisions.needs_conversion(source, settings)
        name = self._cache_name(source, profiles, by_name, batches, gpu, converts)

        def engine_from(plan: bytes) -> Engine:
            label = f"The engine for {source.label}"
            embeds_code = settings.version_compatible or (settings.hook is not None and not settings.hook_key)
            engine = Engine(plan, device=index, plugins=settings.plugins, allow_host_code=embeds_code, name=label)
            if gpu and examples and self.check:
                _ = engine.executor
                loosest = _loosest_precision(source, settings)
                verify.verify(engine, source, reference, examples, loosest, self.tolerance, at_corners=traced)
            return engine

        with engine_cache.building(name) if name else nullcontext():
            plan = engine_cache.read(name) if name else None
            if plan:
                with suppress(EngineError):  # whole, yet it no longer loads: build it again
                    return engine_from(plan)
            graph = typed.convert(source, settings, batches, folder) if converts else source
            own_batches = () if converts else batches
            plan = compiler.compile_plan(
                graph, settings, profiles, by_name, own_batches, gpu, self.cache, self.progress
            )
            try:
                engine = engine_from(plan)
            except EngineError as error:
                raise BuildError(f"{error}\nTo build for another GPU than this one, pass check=False.") from error
            if name:
                engine_cache.write(name, plan)
            return engine

    def _batches(self, source: Source, profile: Profile, examples: dict[str, Any]) -> list[calibration_data.Batch]:
        if self.calibration is None:
            return []
        wanted = []
        for spec in source.inputs:
            shape = tuple(examples[spec.name].shape) if spec.name in examples else spec.shape
            wanted.append(profile[spec.name][1] if spec.name in profile and -1 in spec.shape else shape)
            if -1 in wanted[-1]:
                raise BuildError(f"Input {spec.name!r} of {source.label} is dynamic, and shapes= gives it no range.")
        return calibration_data.collect(self.calibration, source.inputs, wanted)

    def _cache_name(
        self,
        source: Source,
        profiles: Sequence[Profile],
        examples: dict[str, Any],
        batches: Sequence[calibration_data.Batch],
        gpu: driver.Device | None,
        converts: bool,
    ) -> str | None:
        """None where something that shapes the plan cannot be hashed: a hook, or a plugin that we did not load."""
        settings = self.settings
        if not self.cache or (settings.hook and settings.hook_key is None):
            return None
        if source.has_custom_operators() and not settings.plugins:
            return None
        engine_cache.limit()  # a wrong setting must show now, not after the build
        # An example stands in for a missing range: its shape, or for what may be a shape tensor its values.
        stand_ins = [
            (tuple(example.shape), example.tolist() if example.ndim < 2 and "int" in spec.dtype else None)
            for spec, example in zip(source.inputs, examples.values())
            if not all(spec.name in profile for profile in profiles)
        ]
        converter = typed.library_for(settings.precision).__version__ if converts else None
        arrays = (array.tobytes() for batch in batches for array in batch)
        parts = (repr((settings, profiles, stand_ins, converter)).encode(), source.data)
        files = (*source.external_files, *settings.plugins)
        return engine_cache.key(gpu, (part for group in (parts, arrays) for part in group), files) + ".plan"


def _device_of(examples: Sequence[Any]) -> object:
    return next((example.device for example in examples if inputs.is_tensor(example) and example.is_cuda), 0)


def _loosest_precision(source: Source, settings: Settings) -> str:
    if settings.precision == "int8" or source.is_quantized():
        return "int8"
    types = source.float_types()
    return settings.precision or ("bf16" if "bfloat16" in types else "fp16" if "float16" in types else "fp32")
