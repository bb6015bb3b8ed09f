"""Drives TensorRT's parser and builder."""

from __future__ import annotations

import os
import sys
import traceback
import weakref
from contextlib import ExitStack
from typing import Any, Collection, Mapping, NamedTuple, Sequence

import numpy as np

from ..errors import BuildError
from ..loader.activation import status
from ..loader.binaries import read
from ..loader.problems import BUILDER
from ..quiet import no_warnings
from ..runtime import driver, dtypes, inputs, tensorrt
from ..runtime.memory import Memory
from ..runtime.signature import LONGEST_NAME, Profile, Signature, TensorSpec
from . import cache, calibration, precision, progress
from .onnx import graphs, rewrite
from .onnx.source import ONNX_TYPES, Source
from .settings import Settings

# NVIDIA's plugins that take a library's handle from TensorRT.
_HANDLE_USERS = {
    "CUDNN": ("InstanceNormalization", "InstanceNormalization_TRT", "GroupNormalizationPlugin"),
    "CUBLAS": ("CustomFCPluginDynamic", "CustomQKVToContextPluginDynamic", "Normalize_TRT"),
}
_ADVICE = {
    "NonZero": "this TensorRT has no indexing by a mask, nor nonzero(). Keep the shape with torch.where or topk.",
    "Unique": "TensorRT has no unique(). Do that step outside, as trtsafe.compile would.",
    "TopK": "TensorRT sorts out at most 3,840 values, of a count that is fixed. Take the best few with topk().",
    "If": "TensorRT cannot build this branch on the input. Do that step outside, as trtsafe.compile would. It says: {}",
    "SequenceAt": "TensorRT has no lists whose length depends on the input. Index a stacked tensor instead.",
}
_TURING = (
    'On Turing GPUs it multiplies matrices only in fp16, so pass precision="fp16". A plan without portable=True '
    "runs on Ampere and later."
)
_first_builder: list[Any] = []


class Request(NamedTuple):
    settings: Settings
    profiles: Sequence[Profile]
    examples: Mapping[str, Any]
    batches: Sequence[calibration.Arrays]  # for TensorRT's own calibration
    kept: Collection[str]  # nodes in fp32
    precision: str  # the loosest in it
    refittable: bool = False


def require_builder() -> None:
    if not hasattr(tensorrt.bindings(), "Builder"):
        raise BuildError(f"{tensorrt.bindings().__name__} only runs engines. Building needs tensorrt or tensorrt_rtx.")


def create_builder() -> Any:
    with tensorrt.Listening() as heard:
        try:
            builder = tensorrt.bindings().Builder(tensorrt.logger())
        except TypeError as error:  # how the bindings report a null result
            known = "".join(f"\n{problem}" for problem in status().blocking(BUILDER))
            raise BuildError(f"TensorRT's builder cannot start. {heard}{known}") from error
    if not _first_builder:  # while one lives, the next starts at once, not in several seconds
        _first_builder.append(tensorrt.keep_forever(builder))
    return builder


def create_network(builder: Any, strongly_typed: bool) -> Any:
    kinds = tensorrt.bindings().NetworkDefinitionCreationFlag
    flag = getattr(kinds, "STRONGLY_TYPED" if strongly_typed else "EXPLICIT_BATCH", None)
    return builder.create_network(0 if flag is None else 1 << int(flag))


def parse(builder: Any, source: Source) -> Any:
    """The network. It keeps its parser, which owns the weights, alive."""
    network = create_network(builder, precision.is_strongly_typed(source))
    parser, data = tensorrt.bindings().OnnxParser(network, tensorrt.logger()), rewrite.for_old_parser(source)
    if tensorrt.native_instance_norm() is not None:
        parser.set_flag(tensorrt.native_instance_norm())
    with tensorrt.Listening() as heard:
        try:
            parsed = _parse_with_files(parser, data, source) if source.external_files else parser.parse(data)
        except Exception as error:  # as when it cannot open a library of plugins
            raise BuildError(f"{tensorrt.title()} cannot read {source.label}: {error}") from error
    if not parsed:
        faults = [_describe(parser.get_error(index), source) for index in range(parser.num_errors)]
        raise BuildError(
            "\n  ".join([f"{tensorrt.title()} cannot read {source.label}:", *(faults[:5] or [str(heard)])])
        )
    return network


def _parse_with_files(parser: Any, data: bytes, source: Source) -> bool:
    """On Windows the parser opens files by the ANSI code page, and holds on to them. Newer ones take memory instead."""
    if not hasattr(parser, "load_initializer"):
        return parser.parse(data, _for_narrow_calls(str(source.path)))
    external = (tensor for tensor in source.model.graph.initializer if tensor.data_location)
    arrays = {tensor.name: np.frombuffer(source.external_bytes(tensor), np.uint8) for tensor in external}
    weakref.finalize(parser, arrays.clear)  # they have to outlive it
    return (
        parser.load_model_proto(data, source.path)
        and all(parser.load_initializer(name, array.ctypes.data, array.size) for name, array in arrays.items())
        and parser.parse_model_proto()
    )


def _for_narrow_calls(path: str) -> bytes:
    try:
        return path.encode("mbcs") if sys.platform == "win32" else os.fsencode(path)
    except UnicodeEncodeError:
        raise BuildError(
            f"its parser cannot open files beside {path}, whose name lies outside the system's code page. Move the "
            "model, or set TEMP, to a folder with a plain name."
        ) from None


def learn_missing_types(source: Source) -> None:
    """Asks TensorRT's parser for the types that ONNX cannot tell, as of all that follows a plugin."""
    known = graphs.types(source.model)
    if source.parsed_types or all(known.get(name) for node in source.nodes() for name in node.output if name):
        return
    network = parse(create_builder(), source)
    for layer in map(network.get_layer, range(network.num_layers)):
        for tensor in filter(None, map(layer.get_output, range(layer.num_outputs))):
            source.parsed_types[tensor.name] = ONNX_TYPES.get(dtypes.from_tensorrt(tensor.dtype), 0)


def _describe(error: Any, source: Source) -> str:
    nodes = source.model.graph.node
    if hasattr(error, "node_name") and error.node_name():
        name, operator = error.node_name(), error.node_operator()
    elif 0 <= error.node() < len(nodes):
        name, operator = nodes[error.node()].name or f"number {error.node()}", nodes[error.node()].op_type
    else:
        return error.desc()
    node = next((node for node in nodes if node.name == name), None)
    where = source.describe(node) if node else f"node {source.plain_name(name)!r} ({operator})"
    if operator in _ADVICE:
        return f"{where}: {_ADVICE[operator].format(error.desc())}"
    if "plugin" in error.desc().lower():
        return f"{where}: operator {operator} is not supported. Rewrite it, or name a library in plugins=."
    return f"{where}: {error.desc()}"


def make_plan(
    source: Source, request: Request, device: driver.Device | None, use_cache: bool, show_progress: bool | None
) -> bytes:
    """Parses a graph, and builds its plan."""
    try:
        return _compile(source, request, device, use_cache, show_progress)
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # or it would keep the parser, with the weights and their files
        raise


def _compile(
    source: Source, request: Request, device: driver.Device | None, use_cache: bool, show_progress: bool | None
) -> bytes:
    settings, profiles, examples, batches = request[:4]
    with ExitStack() as stack:
        stack.enter_context(no_warnings(DeprecationWarning))  # TensorRT 10 on the flags that it still has
        if device:
            stack.enter_context(device)
        builder = create_builder()
        network = parse(builder, source)
        # Only now: a parser whose network inherited a recorder crashes when it is destroyed.
        builder.error_recorder = tensorrt.error_recorder()
        config = builder.create_builder_config()
        precision.configure(network, config, source, settings, request.kept)
        _apply_settings(config, settings)
        set_gpus(config, settings.portable, device)
        if request.refittable:
            config.set_flag(tensorrt.bindings().BuilderFlag.REFIT)
        library_tactics = _set_tactics(network, config, source, settings)
        ranges = _ranges(network, source, profiles, examples, lenient=settings.hook is not None)
        for each in filter(None, ranges):
            config.add_optimization_profile(_profile(builder, network, each))
        calibrator = None
        if batches and device:
            memory = Memory(device)
            stack.callback(memory.free)
            specs = _specs(network, source)[0]
            stored = [[inputs.as_array(spec, array) for spec, array in zip(specs, batch)] for batch in batches]
            names = [spec.name for spec in specs]
            calibrator = calibration.calibrator(stored, names, settings.calibration_method, memory)
            config.int8_calibrator = calibrator
            if ranges[0]:
                usual: Profile = {name: (bounds[1],) * 3 for name, bounds in ranges[0].items()}
                config.set_calibration_profile(_profile(builder, network, usual))
        # TensorRT-RTX times nothing, and cannot even attach a cache without a GPU.
        timing_name = cache.key(device, []) + ".timing" if use_cache and device and not tensorrt.is_rtx() else None
        timings = _attach_timings(config, timing_name) if timing_name else None
        if settings.hook:
            settings.hook(network, config)
            if not config.num_optimization_profiles:
                _ranges(network, source, profiles, examples, lenient=False)
        try:
            _name_network(network, config, source, ranges, request.precision)
        except RuntimeError as error:  # how the bindings report an output whose shape TensorRT cannot work out
            raise BuildError(f"{tensorrt.title()} cannot build {source.label}: {error}") from error

        with progress.monitored(config, source.label, show_progress), tensorrt.Listening() as heard:
            plan = builder.build_serialized_network(network, config)
            if plan is None and library_tactics and not batches and "could not find any impl" in str(heard).lower():
                config.set_tactic_sources(config.get_tactic_sources() | library_tactics)
                plan = builder.build_serialized_network(network, config)
        if calibrator and calibrator.error:
            raise BuildError(f"Calibration of {source.label} failed: {calibrator.error}") from calibrator.error
        if plan is None:
            advice = f"\n{_TURING}" if "for Turing" in str(heard) else ""
            raise BuildError(f"{tensorrt.title()} cannot build {source.label}. {heard}{advice}")
        if timing_name and timings:
            _store_timings(config, timings, timing_name)
        return bytes(plan)


def _apply_settings(config: Any, settings: Settings) -> None:
    trt = tensorrt.bindings()
    if settings.workspace is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, settings.workspace)
    if settings.optimization_level is not None:
        if not hasattr(config, "builder_optimization_level"):
            raise BuildError(f"{tensorrt.title()} has no optimization levels. They came with 8.6.")
        config.builder_optimization_level = settings.optimization_level
    if settings.version_compatible:
        if tensorrt.is_rtx() or not hasattr(trt.BuilderFlag, "VERSION_COMPATIBLE"):
            raise BuildError(
                f"version_compatible needs the lean runtime of TensorRT 8.6 or later, not {tensorrt.title()}."
            )
        config.set_flag(trt.BuilderFlag.VERSION_COMPATIBLE)
    if hasattr(getattr(trt, "PreviewFeature", None), "PROFILE_SHARING_0806"):  # for a graph per shape
        config.set_preview_feature(trt.PreviewFeature.PROFILE_SHARING_0806, True)


def set_gpus(config: Any, portable: bool, device: driver.Device | None) -> None:
    """Says which GPUs the plan is for. TensorRT takes the one at hand, and TensorRT-RTX all from Ampere on."""
    trt = tensorrt.bindings()
    if tensorrt.is_rtx():
        known = {name: kind for name, kind in trt.ComputeCapability.__members__.items() if name.startswith("SM")}
        is_turing = device is not None and device.capability < (8, 0)
        wanted = list(known.values()) if portable else [known["SM75"]] if is_turing else []
        if wanted:
            config.num_compute_capabilities = len(wanted)
        for index, capability in enumerate(wanted):
            config.set_compute_capability(capability, index)
    elif portable:
        if not hasattr(trt, "HardwareCompatibilityLevel"):
            raise BuildError(f"portable needs TensorRT 8.6 or later, not {tensorrt.title()}.")
        config.hardware_compatibility_level = trt.HardwareCompatibilityLevel.AMPERE_PLUS


def _set_tactics(network: Any, config: Any, source: Source, settings: Settings) -> int:
    """cuBLAS and cuDNN cost memory and bring the conflicts back. Returns the tactics that were turned off.

    A plugin gets a library's handle only while its tactics are on, and one that uses the handle links to the library.
    """
    has_plugins = any("PLUGIN" in network.get_layer(index).type.name for index in range(network.num_layers))
    linked = " ".join(demand.names[0] for path in settings.plugins for demand in read(path).demands).upper()
    operators = {node.op_type for node in source.nodes()}
    used = [name for name, users in _HANDLE_USERS.items() if name in linked or operators.intersection(users)]
    sources = tensorrt.bindings().TacticSource
    names = [name for name in ("CUBLAS", "CUBLAS_LT", "CUDNN") if not (has_plugins and name in used)]
    mask = sum(1 << int(getattr(sources, name)) for name in names if hasattr(sources, name))
    if mask:
        config.set_tactic_sources(config.get_tactic_sources() & ~mask)
    return mask


def _ranges(
    network: Any, source: Source, profiles: Sequence[Profile], examples: Mapping[str, Any], lenient: bool
) -> list[Profile]:
    """Each profile, with a range for exactly the inputs that vary. An example stands in for a missing one."""
    ranges: list[Profile] = [{} for _ in profiles]
    for tensor in map(network.get_input, range(network.num_inputs)):
        name, shape, of_values = tensor.name, tuple(tensor.shape), tensor.is_shape_tensor
        for given, complete in zip(profiles, ranges):
            bounds = given.get(name)
            if bounds is None and name in examples:
                example = examples[name]
                bounds = (tuple(example.reshape(-1).tolist() if of_values else example.shape),) * 3
            if bounds is None and (of_values or -1 in shape):
                if lenient:  # the hook may add profiles of its own
                    return [{}]
                what = "is a shape tensor" if of_values else f"has the dynamic shape {shape}"
                raise BuildError(
                    f"Input {name!r} of {source.label} {what}, and no range. Give its "
                    f"{'values' if of_values else 'shapes'}: shapes={{{name!r}: (lowest, usual, highest)}}"
                )
            for bound in bounds if bounds and not of_values else ():
                if len(bound) != len(shape) or any(want not in (-1, got) for want, got in zip(shape, bound)):
                    raise BuildError(
                        f"Input {name!r} of {source.label} has the shape {shape}, where only -1 may vary, so it "
                        f"cannot be {bound}."
                    )
            if bounds and (of_values or -1 in shape):
                complete[name] = bounds
    return ranges


def _profile(builder: Any, network: Any, ranges: Profile) -> Any:
    profile = builder.create_optimization_profile()
    for tensor in map(network.get_input, range(network.num_inputs)):
        if tensor.name in ranges:
            try:
                (profile.set_shape_input if tensor.is_shape_tensor else profile.set_shape)(
                    tensor.name, *ranges[tensor.name]
                )
            except (RuntimeError, ValueError) as error:
                raise BuildError(f"The range of input {tensor.name!r} is refused: {error}") from error
    return profile


def _specs(network: Any, source: Source) -> tuple[tuple[TensorSpec, ...], tuple[TensorSpec, ...]]:
    declared = {spec.name: spec.dtype for spec in source.inputs + source.outputs}

    def spec(tensor: Any, is_input: bool) -> TensorSpec:
        stored, on_host = dtypes.from_tensorrt(tensor.dtype), is_input and tensor.is_shape_tensor
        dtype = dtypes.widened(stored, declared.get(tensor.name))
        return TensorSpec(
            tensor.name, dtype, tensorrt.shape_of(tensor.shape), stored, on_host, source.table_rows.get(tensor.name)
        )

    return (
        tuple(spec(network.get_input(index), True) for index in range(network.num_inputs)),
        tuple(spec(network.get_output(index), False) for index in range(network.num_outputs)),
    )


def _name_network(network: Any, config: Any, source: Source, ranges: Sequence[Profile], precision: str) -> None:
    """A plan forgets the order of its outputs and, in TensorRT 8, that they were int64. Its name remembers."""
    sharing = getattr(getattr(tensorrt.bindings(), "PreviewFeature", None), "PROFILE_SHARING_0806", None)
    shares = sharing is not None and config.get_preview_feature(sharing)
    own = "" if network.name.startswith("Unnamed Network") else network.name
    # Only TensorRT can tell what profiles a hook has added.
    complete = config.num_optimization_profiles == len(list(filter(None, ranges)))
    signature = Signature(*_specs(network, source), tuple(ranges) if complete else (), shares, precision)
    name = f"{own} {signature.encode()} ".lstrip()
    if len(name.encode()) > LONGEST_NAME:
        raise BuildError(f"{source.label} has too many inputs and outputs: their description must compress to 3 kB.")
    network.name = name


def _attach_timings(config: Any, name: str) -> Any:
    with tensorrt.Listening():
        timings = config.create_timing_cache(cache.read(name) or b"")
        if not timings or not config.set_timing_cache(timings, False):
            timings = config.create_timing_cache(b"")
            config.set_timing_cache(timings, False)
    return timings


def _store_timings(config: Any, timings: Any, name: str) -> None:
    with tensorrt.Listening():
        stored = cache.read(name)  # another process may have added to it meanwhile
        others = config.create_timing_cache(stored) if stored else None
        if others:
            timings.combine(others, False)
        cache.write(name, bytes(timings.serialize()))
