"""Configures TensorRT's builder for a graph, and makes its plan."""

from __future__ import annotations

import traceback
from contextlib import ExitStack
from typing import Collection, Mapping, NamedTuple, Sequence

from ...errors import BuildError
from ...foreign import Array, Arrays, IBuilderConfig, IInt8Calibrator, INetworkDefinition, ITensor, ITimingCache
from ...loader.binaries import read
from ...quiet import no_warnings
from ...runtime import cache, driver, dtypes, inputs, tensorrt
from ...runtime.memory import Memory
from ...runtime.signature import LONGEST_NAME, Profile, Signature, TensorSpec
from ..config import BuildConfig
from ..inputs import calibration
from ..onnx.exact_values import ExactValues
from ..onnx.source import Source
from . import networks, precision, profiles, progress, rounding

# NVIDIA's plugins that take a library's handle from TensorRT.
_HANDLE_USERS = {
    "CUDNN": ("InstanceNormalization", "InstanceNormalization_TRT", "GroupNormalizationPlugin"),
    "CUBLAS": ("CustomFCPluginDynamic", "CustomQKVToContextPluginDynamic", "Normalize_TRT"),
}
_TURING = (
    'On Turing GPUs it runs matmuls only in fp16, so pass precision="fp16". A plan without portable=True '
    "runs on Ampere and later."
)


class Request(NamedTuple):
    """Everything that affects a plan, besides its graph."""

    config: BuildConfig
    profiles: Sequence[Profile]
    examples: Mapping[str, Array]
    batches: Sequence[Arrays]  # for TensorRT's own calibration
    kept: Collection[str]  # nodes in fp32
    precision: str  # the lowest one in the plan
    refittable: bool = False
    protected: Collection[str] = ()  # foreign nodes and values that an earlier build may have rounded


def make_plan(source: Source, request: Request, device: driver.Device | None) -> bytes:
    """Parses a graph, and builds its plan."""
    try:
        return _compile_without_rounding(source, request, device)
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # or it would keep the parser, with the weights and their files
        raise


def _compile_without_rounding(source: Source, request: Request, device: driver.Device | None) -> bytes:
    """Builds again for as long as a plan may round another value that must stay in fp32."""
    plan, formats = _compile(source, request, device)
    while rounding.unprotected(formats, request.protected):
        request = request._replace(protected={*request.protected, *formats})
        plan, formats = _compile(source, request, device)
    rounding.require_none(formats, source.label)
    return plan


def _compile(source: Source, request: Request, device: driver.Device | None) -> tuple[bytes, dict[str, str]]:
    """Returns a plan, and the formats of the places in it that need fp32."""
    with ExitStack() as stack:
        stack.enter_context(no_warnings(DeprecationWarning))  # TensorRT 10 on the flags that it still has
        if device:
            stack.enter_context(device)
        planning = _Planning(source, request, device)
        if request.batches and device:
            memory = Memory(device)
            stack.callback(memory.free)
            planning.calibrate_in(memory)
        # TensorRT-RTX times nothing, and cannot even attach a cache without a GPU. An algorithm selector excludes one.
        takes_timings = not (tensorrt.is_rtx() or rounding.foreign_nodes_among(request.protected))
        has_timings = request.config.cache and device and takes_timings
        timing_name = cache.key(device, []) + ".timing" if has_timings else None
        timings = _attach_timings(planning.builder_config, timing_name) if timing_name else None
        planning.run_hook()
        planning.note_signature()
        planning.take_precautions()
        plan = planning.build()
        if timing_name and timings:
            _store_timings(planning.builder_config, timings, timing_name)
        return plan, planning.inspect(plan, device)


class _Planning:
    """TensorRT's builder, network and config for one plan.

    The constructor parses the graph, and applies the request.
    """

    def __init__(self, source: Source, request: Request, device: driver.Device | None) -> None:
        config, kept, self._precautions = request.config, request.kept, None
        if kept and precision.may_round_fp32_values(source, config) and (exact := ExactValues(source, kept)).names:
            self._precautions = rounding.Precautions(exact, request.protected)
            source, kept = self._precautions.source, self._precautions.kept
        self._source, self._request = source, request
        self._builder = networks.create_builder()
        self._network = networks.parse(self._builder, source)
        # Only now: a parser whose network inherited a recorder crashes when it is destroyed.
        self._builder.error_recorder = tensorrt.error_recorder()
        self.builder_config = builder_config = self._builder.create_builder_config()
        self._calibrator: IInt8Calibrator | None = None
        precision.configure(self._network, builder_config, source, config, kept)
        _apply_settings(builder_config, config)
        set_gpus(builder_config, config.portable, device)
        if request.refittable:
            builder_config.set_flag(tensorrt.bindings().BuilderFlag.REFIT)
        self._library_tactics = _set_tactics(self._network, builder_config, source, config)
        self._ranges = self._completed_ranges(lenient=config.hook is not None)  # a hook may add profiles of its own
        for ranges in filter(None, self._ranges):
            builder_config.add_optimization_profile(profiles.for_tensorrt(self._builder, self._network, ranges))

    def _completed_ranges(self, lenient: bool) -> list[Profile]:
        request = self._request
        return profiles.completed(self._network, self._source.label, request.profiles, request.examples, lenient)

    def calibrate_in(self, memory: Memory) -> None:
        """Has TensorRT calibrate on the request's batches, which pass through `memory`."""
        specs, request = _specs(self._network, self._source)[0], self._request
        stored = [[inputs.as_array(spec, array) for spec, array in zip(specs, batch)] for batch in request.batches]
        names = [spec.name for spec in specs]
        self._calibrator = calibration.calibrator(stored, names, request.config.calibration_method, memory)
        self.builder_config.int8_calibrator = self._calibrator
        if self._ranges[0]:
            opt: Profile = {name: (bounds[1],) * 3 for name, bounds in self._ranges[0].items()}
            self.builder_config.set_calibration_profile(profiles.for_tensorrt(self._builder, self._network, opt))

    def run_hook(self) -> None:
        """Calls the user's hook, if there is one, and raises if a range is still missing after it."""
        if self._request.config.hook:
            self._request.config.hook(self._network, self.builder_config)
            if not self.builder_config.num_optimization_profiles:
                self._completed_ranges(lenient=False)

    def note_signature(self) -> None:
        """Stores the signature in the network's name, as a plan keeps neither the outputs' order nor, in TensorRT 8,
        int64.
        """
        network, builder_config, label = self._network, self.builder_config, self._source.label
        try:
            specs = _specs(network, self._source)
        except RuntimeError as error:  # how the bindings report an output whose shape TensorRT cannot work out
            raise BuildError(f"{tensorrt.title()} cannot build {label}: {error}") from error
        sharing = _profile_sharing()
        shares = sharing is not None and builder_config.get_preview_feature(sharing)
        own = "" if network.name.startswith("Unnamed Network") else network.name
        # Only TensorRT can tell what profiles a hook has added.
        are_all_ours = builder_config.num_optimization_profiles == len(list(filter(None, self._ranges)))
        signature = Signature(*specs, tuple(self._ranges) if are_all_ours else (), shares, self._request.precision)
        name = f"{own} {signature.encode()} ".lstrip()
        if len(name.encode()) > LONGEST_NAME:
            raise BuildError(f"{label} has too many inputs and outputs: their description must compress to 3 kB.")
        network.name = name

    def take_precautions(self) -> None:
        if self._precautions:
            self._precautions.configure(self.builder_config)

    def inspect(self, plan: bytes, device: driver.Device | None) -> dict[str, str]:
        return self._precautions.inspect(plan, self._network, device) if self._precautions and device else {}

    def build(self) -> bytes:
        """Runs the builder.

        Where a layer has no kernel, it retries with cuBLAS and cuDNN tactics, or with more in fp32.
        """
        builder_config, label, calibrator = self.builder_config, self._source.label, self._calibrator
        with progress.monitored(builder_config, label, self._request.config.progress), tensorrt.CapturedLog() as log:
            plan = self._builder.build_serialized_network(self._network, builder_config)
            lacks_a_kernel = plan is None and "could not find any impl" in str(log).lower()
            if lacks_a_kernel and self._library_tactics and not self._request.batches:
                builder_config.set_tactic_sources(builder_config.get_tactic_sources() | self._library_tactics)
                plan = self._builder.build_serialized_network(self._network, builder_config)
            if plan is None and self._request.kept and "no supported formats" in str(log).lower():
                precision.keep_following_activations(self._network)
                plan = self._builder.build_serialized_network(self._network, builder_config)
        if calibrator and calibrator.error:
            raise BuildError(f"Calibration of {label} failed: {calibrator.error}") from calibrator.error
        if plan is None:
            advice = f"\n{_TURING}" if "for Turing" in str(log) else ""
            raise BuildError(f"{tensorrt.title()} cannot build {label}. {log}{advice}")
        return bytes(plan)


def _apply_settings(builder_config: IBuilderConfig, config: BuildConfig) -> None:
    """Sets the workspace, the optimization level and the flags, or raises for one that this TensorRT lacks."""
    trt = tensorrt.bindings()
    if config.workspace is not None:
        builder_config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, config.workspace)
    if config.optimization_level is not None:
        if not hasattr(builder_config, "builder_optimization_level"):
            raise BuildError(f"{tensorrt.title()} has no optimization levels. They came with 8.6.")
        builder_config.builder_optimization_level = config.optimization_level
    if config.version_compatible:
        if tensorrt.is_rtx() or not hasattr(trt.BuilderFlag, "VERSION_COMPATIBLE"):
            raise BuildError(
                f"version_compatible needs the lean runtime of TensorRT 8.6 or later, not {tensorrt.title()}."
            )
        builder_config.set_flag(trt.BuilderFlag.VERSION_COMPATIBLE)
    if _profile_sharing() is not None:  # so that each shape can have its own context and CUDA graph
        builder_config.set_preview_feature(_profile_sharing(), True)


def _profile_sharing() -> object:
    """Returns TensorRT 8.6's and 9's preview feature. From 10 on it is always on, and naming it logs a warning."""
    features = getattr(tensorrt.bindings(), "PreviewFeature", None) if tensorrt.is_before(10) else None
    return getattr(features, "PROFILE_SHARING_0806", None)


def set_gpus(builder_config: IBuilderConfig, portable: bool, device: driver.Device | None) -> None:
    """Sets the GPUs that the plan is for. By default, TensorRT takes the current one, and RTX all from Ampere on."""
    trt = tensorrt.bindings()
    if tensorrt.is_rtx():
        known = {name: kind for name, kind in trt.ComputeCapability.__members__.items() if name.startswith("SM")}
        is_turing = device is not None and device.capability < (8, 0)
        wanted = list(known.values()) if portable else [known["SM75"]] if is_turing else []
        if wanted:
            builder_config.num_compute_capabilities = len(wanted)
        for index, capability in enumerate(wanted):
            builder_config.set_compute_capability(capability, index)
    elif portable:
        if not hasattr(trt, "HardwareCompatibilityLevel"):
            raise BuildError(f"portable needs TensorRT 8.6 or later, not {tensorrt.title()}.")
        builder_config.hardware_compatibility_level = trt.HardwareCompatibilityLevel.AMPERE_PLUS


def _set_tactics(
    network: INetworkDefinition, builder_config: IBuilderConfig, source: Source, config: BuildConfig
) -> int:
    """Turns off cuBLAS and cuDNN, which cost memory and bring the conflicts back. Returns the mask of those tactics.

    A plugin gets a library's handle only while its tactics are on, and one that uses the handle links to the library.
    """
    has_plugins = any("PLUGIN" in network.get_layer(index).type.name for index in range(network.num_layers))
    linked = " ".join(demand.names[0] for path in config.plugins for demand in read(path).demands).upper()
    operators = {node.op_type for node in source.nodes()}
    used = [name for name, users in _HANDLE_USERS.items() if name in linked or operators.intersection(users)]
    sources = tensorrt.bindings().TacticSource
    names = [name for name in ("CUBLAS", "CUBLAS_LT", "CUDNN") if not (has_plugins and name in used)]
    mask = sum(1 << int(getattr(sources, name)) for name in names if hasattr(sources, name))
    if mask:
        builder_config.set_tactic_sources(builder_config.get_tactic_sources() & ~mask)
    return mask


def _specs(network: INetworkDefinition, source: Source) -> tuple[tuple[TensorSpec, ...], tuple[TensorSpec, ...]]:
    """Describes a network's inputs and outputs."""
    declared = {spec.name: spec.dtype for spec in source.inputs + source.outputs}

    def spec(tensor: ITensor, is_input: bool) -> TensorSpec:
        stored, on_host = dtypes.from_tensorrt(tensor.dtype), is_input and tensor.is_shape_tensor
        dtype = dtypes.widened(stored, declared.get(tensor.name))
        return TensorSpec(
            tensor.name, dtype, tensorrt.shape_of(tensor.shape), stored, on_host, source.embedding_rows.get(tensor.name)
        )

    return (
        tuple(spec(network.get_input(index), True) for index in range(network.num_inputs)),
        tuple(spec(network.get_output(index), False) for index in range(network.num_outputs)),
    )


def _attach_timings(builder_config: IBuilderConfig, name: str) -> ITimingCache:
    with tensorrt.CapturedLog():
        timings = builder_config.create_timing_cache(cache.read(name) or b"")
        if not timings or not builder_config.set_timing_cache(timings, False):
            timings = builder_config.create_timing_cache(b"")
            builder_config.set_timing_cache(timings, False)
    return timings


def _store_timings(builder_config: IBuilderConfig, timings: ITimingCache, name: str) -> None:
    with tensorrt.CapturedLog():
        stored = cache.read(name)  # another process may have added to it meanwhile
        others = builder_config.create_timing_cache(stored) if stored else None
        if others:
            timings.combine(others, False)
        cache.write(name, bytes(timings.serialize()))
