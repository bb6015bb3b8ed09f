"""`torch2trt()`: its arguments, mapped onto trtsafe's builder."""

from __future__ import annotations

import inspect
import warnings
from contextlib import nullcontext
from functools import partial, wraps
from typing import Any, Callable, Iterable, Mapping, Sequence, TypeVar, cast

from .. import trees
from ..builder.config import BuildConfig
from ..builder.inputs import shapes
from ..builder.onnx.source import Source
from ..builder.plan import networks
from ..errors import BuildError, InputError
from ..foreign import IBuilderConfig, INetworkDefinition
from ..optional import torch
from ..pytorch.export.steps import build_module
from ..runtime import driver, tensorrt
from . import calibration, converters
from .arguments import InCheckpointOrder
from .calibration import DEFAULT_CALIBRATION_ALGORITHM
from .dataset import Dataset, ListDataset
from .flattener import Flattener
from .helpers import default_input_names
from .module import TRTModule

trt = tensorrt.bindings()
SizeWrapper = torch.Size  # what `Tensor.size()` returns during conversion
Function = TypeVar("Function", bound=Callable[..., Any])

_METHODS = {"ENTROPY_CALIBRATION": "entropy", "ENTROPY_CALIBRATION_2": "entropy2", "MINMAX_CALIBRATION": "minmax"}
_GPU = getattr(getattr(trt, "DeviceType", None), "GPU", None)
_DEFAULT_WORKSPACE = 1 << 25
_OUR_OPTIONS = {"check", "tolerance", "keep_fp32", "optimization_level", "plugins", "cache", "progress"}
_WITHOUT_EFFECT = {"int8_calib_batch_size", "qat_mode"}  # TensorRT calibrates at the opt shape
_SIXTH = 5


def _in_either_order(convert: Function) -> Function:
    """Also takes the arguments by position as torch2trt 0.3 and 0.4 do, with `max_batch_size` before `fp16_mode`."""
    older = list(inspect.signature(convert).parameters)
    older.insert(_SIXTH, "max_batch_size")
    older.insert(older.index("use_onnx"), "int8_calib_batch_size")

    @wraps(convert)
    def call(*args: object, **kwargs: object) -> object:
        sixth, seventh = (*args[_SIXTH:], None, None)[:2]
        if type(sixth) is int and (sixth > 1 or isinstance(seventh, bool) or "fp16_mode" in kwargs):
            args, kwargs = (), dict(zip(older, args), **kwargs)
        with converters.unused():
            return convert(*args, **kwargs)

    return cast(Function, call)


@_in_either_order
def torch2trt(
    module: Callable[..., object],
    inputs: Sequence[object] | Dataset,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    log_level: Any = trt.Logger.ERROR,
    fp16_mode: bool = False,
    max_workspace_size: int = _DEFAULT_WORKSPACE,
    strict_type_constraints: bool = False,
    keep_network: bool = True,
    int8_mode: bool = False,
    int8_calib_dataset: Dataset | Iterable[object] | None = None,
    int8_calib_algorithm: Any = DEFAULT_CALIBRATION_ALGORITHM,
    use_onnx: bool = False,
    default_device_type: Any = _GPU,
    dla_core: int = 0,
    gpu_fallback: bool = True,
    device_types: dict[Any, Any] = {},  # noqa: B006 (torch2trt's default; never changed)
    min_shapes: Sequence[object] | None = None,
    max_shapes: Sequence[object] | None = None,
    opt_shapes: Sequence[object] | None = None,
    onnx_opset: int | None = None,
    max_batch_size: int | None = None,
    avg_timing_iterations: int | None = None,
    **kwargs: Any,
) -> TRTModule:
    """Converts a module, with torch2trt's arguments. The engine is cached and checked, as by `trtsafe.build`.

    Args:
        module: A torch module, or any function of tensors.
        inputs: A list of one call's arguments, or a `Dataset` of such, which then gives the ranges too.
        input_names: The engine's names for the tensors. Default: input_0 and so on.
        output_names: The same for the results.
        log_level: A `trt.Logger` severity, down to which TensorRT's messages are shown.
        fp16_mode: Builds in fp16. Layers that would overflow stay in fp32.
        max_workspace_size: Bytes of scratch memory. From TensorRT 10 on, the default means no limit.
        strict_type_constraints: Makes TensorRT obey each layer's precision.
        keep_network: Whether the result can give its `network`.
        int8_mode: Builds in int8.
        int8_calib_dataset: Calls or lone inputs to calibrate on, with or without the batch axis. Default: `inputs`.
        int8_calib_algorithm: A `trt.CalibrationAlgoType`, or its name. Legacy calibration is refused.
        use_onnx: Makes no difference, as all conversion goes through ONNX.
        default_device_type: A `trt.DeviceType`.
        dla_core: The core to use, if that is DLA.
        gpu_fallback: Lets the GPU run what the DLA cannot.
        device_types: May name only `default_device_type`.
        min_shapes: Each input's min shape, nested as the arguments are. Default: from `inputs`.
        max_shapes: The max shapes, likewise.
        opt_shapes: The opt shapes, likewise.
        onnx_opset: The ONNX version to export in.
        max_batch_size: Lets every input's first axis range from 1 to this. A larger example is cropped.
        avg_timing_iterations: How many runs TensorRT averages as it times a kernel.
        kwargs: `build`'s check, tolerance, keep_fp32, optimization_level, plugins, cache and progress. Any other is
            meant for converters, and is ignored with a warning.
    """
    method = _METHODS.get(getattr(int8_calib_algorithm, "name", int8_calib_algorithm))
    if int8_mode and not method:
        raise BuildError(f"int8_calib_algorithm={int8_calib_algorithm} is not one of {', '.join(_METHODS)}.")
    if any(kind != default_device_type for kind in device_types.values()):
        raise BuildError("device_types= is not supported. Use default_device_type=, or trtsafe.build(hook=...).")
    calibrates, options = int8_mode and "qat_mode" not in kwargs, _our_options(kwargs)
    dataset, arguments = _dataset_and_first_example(inputs)
    flat = InCheckpointOrder(module, arguments)
    flat.input_names = list(input_names or default_input_names(len(flat.examples)))
    ranges = _ranges(dataset, flat.input_flattener, min_shapes, opt_shapes, max_shapes, max_batch_size)
    flat.examples = [tensor[:max_batch_size] if tensor.ndim else tensor for tensor in flat.examples]

    tuning = (fp16_mode, strict_type_constraints, default_device_type, dla_core, gpu_fallback, avg_timing_iterations)
    # torch2trt applies its 32 MiB only before TensorRT 10, and later versions often need more.
    unlimited = max_workspace_size == _DEFAULT_WORKSPACE and not tensorrt.is_before(10)
    data = dataset if int8_calib_dataset is None else int8_calib_dataset
    config = BuildConfig.of(
        precision="int8" if int8_mode else "fp16" if fp16_mode else None,
        workspace=None if unlimited else int(max_workspace_size),
        calibration=calibration.batches(data, flat.input_flattener, flat.examples) if calibrates else None,
        calibration_method=method if int8_mode else None,
        hook=partial(_tune, *tuning),
        hook_key=repr(tuning),
        **options,
    )
    config.require_builder()
    profiles = shapes.parse(
        ranges, {name: tuple(tensor.shape) for name, tensor in zip(flat.input_names, flat.examples)}, flat.label
    )
    with tensorrt.CapturedLog(echo_level=int(log_level)):
        runner, _, context = build_module(config, flat, profiles, (), output_names, onnx_opset)

    outputs = [spec.name for spec in runner.outputs]
    converted = TRTModule(runner, flat.input_names, outputs, flat.input_flattener, flat.output_flattener)
    converted.constants = _constants(arguments)
    if keep_network:
        model = None if context.source.external_files else context.source.data
        converted.parse_network = partial(_parse, model, flat.label, runner.device)
    return converted


def _our_options(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Picks out `build`'s options. torch2trt hands all further keywords to the converters."""
    unknown = sorted(keywords.keys() - _OUR_OPTIONS - _WITHOUT_EFFECT)
    if unknown:
        message = f"trtsafe: {', '.join(unknown)}: torch2trt() has no such argument, and calls no converter to read it."
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    return {name: value for name, value in keywords.items() if name in _OUR_OPTIONS}


def _dataset_and_first_example(inputs: Any) -> tuple[Dataset, Sequence[Any]]:
    """Takes one call's arguments, or a dataset of ours or of torch2trt's own."""
    dataset: Dataset = inputs if hasattr(inputs, "median_numel_shapes") else ListDataset([inputs])
    if not len(dataset):
        raise InputError("The dataset is empty: it needs at least one example.")
    first = dataset[0]
    if not isinstance(first, (list, tuple)):
        raise BuildError("inputs= must be a list of the module's arguments, such as [x].")
    return dataset, first


def _constants(arguments: Sequence[object]) -> dict[trees.Keys, str]:
    """Returns the `repr` of each largest part of the arguments that holds no tensor, by its keys."""
    parts = dict(trees.walk(arguments))
    holders = {keys for keys, part in parts.items() if not keys or trees.tensors_in(part)}
    shown = {keys: repr(part) for keys, part in parts.items() if keys not in holders and keys[:-1] in holders}
    return {keys: text for keys, text in shown.items() if " at 0x" not in text}  # an address says nothing of a value


def _ranges(
    dataset: Dataset, flattener: Flattener, low: object, opt: object, high: object, batch: int | None
) -> list[Any]:
    """Returns each input's range: from the given shapes, or else from the dataset."""
    lows = dataset.min_shapes(flat=True) if low is None else flattener.flatten(low)
    opts = dataset.median_numel_shapes(flat=True) if opt is None else flattener.flatten(opt)
    highs = dataset.max_shapes(flat=True) if high is None else flattener.flatten(high)
    if batch is not None:
        lows = [(1, *shape[1:]) if shape else () for shape in lows]
        highs = [(batch, *shape[1:]) if shape else () for shape in highs]
    if opt is None or batch is not None:  # the example may lie outside the range
        opts = [tuple(sorted(sizes)[1] for sizes in zip(*bounds)) for bounds in zip(lows, opts, highs)]
    return [tuple(map(tuple, bounds)) if bounds[0] else None for bounds in zip(lows, opts, highs)]


def _tune(
    fp16: bool,
    strict: bool,
    device_type: object,
    dla_core: int,
    gpu_fallback: bool,
    timing_iterations: int | None,
    network: INetworkDefinition,
    config: IBuilderConfig,
) -> None:
    """Sets the builder's options that only torch2trt's arguments reach."""
    flags = trt.BuilderFlag
    config.set_flag(flags.TF32)  # torch2trt leaves it on
    # Otherwise the types are in the graph, and always strict.
    if tensorrt.has_precision_flags() and not tensorrt.is_strongly_typed(network):
        if fp16:
            config.set_flag(flags.FP16)
        if strict:
            config.set_flag(flags.OBEY_PRECISION_CONSTRAINTS)
    if timing_iterations is not None:
        config.avg_timing_iterations = timing_iterations
    if device_type != _GPU:
        if dla_core >= network.builder.num_DLA_cores:
            raise BuildError(f"default_device_type={device_type} is not supported: there is no DLA core {dla_core}.")
        config.default_device_type, config.DLA_core = device_type, dla_core
        if gpu_fallback:
            config.set_flag(flags.GPU_FALLBACK)


def _parse(model: bytes | None, label: str, device: int) -> INetworkDefinition:
    """Parses the network when it is first asked for, since a cached build parses nothing."""
    if model is None:
        raise BuildError(f"The network of {label} was not kept: its weights are over 2 GiB.")
    with driver.device(device) if driver.has_gpu() else nullcontext():
        return networks.parse(networks.create_builder(), Source(model, label))
