"""`torch2trt()`: its arguments, mapped onto trtsafe's builder."""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial
from typing import Any, Callable, Iterable, NoReturn, Sequence

from .. import trees
from ..builder import networks, shapes
from ..builder.job import Job
from ..builder.onnx.source import Source
from ..builder.settings import Settings, patterns
from ..errors import BuildError, InputError
from ..foreign import IBuilderConfig, INetworkDefinition, Module, Tensor
from ..optional import torch
from ..pytorch.export.steps import build_module
from ..pytorch.export.subject import Subject
from ..runtime import driver, tensorrt
from .dataset import Dataset, ListDataset
from .flattener import Flattener
from .module import TRTModule

trt = tensorrt.bindings()
SizeWrapper = torch.Size  # what `Tensor.size()` returns during conversion

_METHODS = {"ENTROPY_CALIBRATION": "entropy", "ENTROPY_CALIBRATION_2": "entropy2", "MINMAX_CALIBRATION": "minmax"}
# Where TensorRT has no calibrators, and so no names for them, the names serve as text.
DEFAULT_CALIBRATION_ALGORITHM = getattr(
    getattr(trt, "CalibrationAlgoType", None), "ENTROPY_CALIBRATION_2", "ENTROPY_CALIBRATION_2"
)
_GPU = getattr(getattr(trt, "DeviceType", None), "GPU", None)
_DEFAULT_WORKSPACE = 1 << 25
_OUR_OPTIONS = {"check", "tolerance", "keep_fp32", "optimization_level", "plugins", "cache", "progress"}


def tensorrt_converter(method: object, *args: object, **kwargs: object) -> NoReturn:
    raise BuildError(
        f"A custom converter for {method} cannot be used: trtsafe converts through ONNX. Try without it. If it is "
        "needed, convert with torch2trt itself and pass the result to trtsafe.wrap()."
    )


class _InCheckpointOrder(Subject):
    """Numbers the tensors as the flatteners do: dicts by sorted key."""

    def __init__(self, module: Module, arguments: Sequence[object]) -> None:
        super().__init__(module, arguments)
        self.input_flattener = self._flattener(arguments, self.input_names)
        self.output_flattener = Flattener(None, 0)
        self.examples = self.input_flattener.flatten(arguments)
        places = dict(trees.walk(self.input_flattener.schema))
        self._places = [places[keys] for keys, item in trees.walk(arguments) if torch.is_tensor(item)]

    def call(self, module: Module, tensors: Sequence[Tensor]) -> list[tuple[str, Tensor]]:
        return super().call(module, [tensors[place] for place in self._places])

    def name_outputs(self, result: object) -> list[tuple[str, Tensor]]:
        flattener = self._flattener(result, [name for name, _ in super().name_outputs(result)])
        if not self.output_flattener.size:
            self.output_flattener = flattener
        return [(f"output_{index}", tensor) for index, tensor in enumerate(flattener.flatten(result))]

    def _flattener(self, value: object, names: Sequence[str]) -> Flattener:
        flattener = Flattener.from_value(value)
        if flattener.size != len(names):
            raise BuildError(
                f"Some of {list(names)} lie in objects, and torch2trt's checkpoints hold only lists, tuples and dicts. "
                "Use trtsafe.compile."
            )
        return flattener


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
    int8_calib_dataset: Dataset | Sequence[Sequence[object]] | None = None,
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
        int8_calib_dataset: Calls to calibrate on. Default: `inputs`.
        int8_calib_algorithm: A `trt.CalibrationAlgoType`, or its name. Legacy calibration is refused.
        use_onnx: Makes no difference, as all conversion goes through ONNX.
        default_device_type: A `trt.DeviceType`.
        dla_core: The core to use, if that is DLA.
        gpu_fallback: Lets the GPU run what the DLA cannot.
        device_types: Must be empty.
        min_shapes: Each input's lowest shape, nested as the arguments are. Default: from `inputs`.
        max_shapes: The highest.
        opt_shapes: The usual.
        onnx_opset: The ONNX version to export in.
        max_batch_size: Lets every input's first axis range from 1 to this.
        avg_timing_iterations: How many runs TensorRT averages as it times a kernel.
        kwargs: `build`'s check, tolerance, keep_fp32, optimization_level, plugins, cache and progress.
    """
    method = _METHODS.get(getattr(int8_calib_algorithm, "name", int8_calib_algorithm))
    _refuse_what_cannot_be_honoured(kwargs, device_types, int8_mode and fp16_mode)
    if int8_mode and not method:
        raise BuildError(f"int8_calib_algorithm={int8_calib_algorithm} is not one of {', '.join(_METHODS)}.")
    dataset, arguments = _dataset_and_first_example(inputs)
    flat = _InCheckpointOrder(module if isinstance(module, torch.nn.Module) else _Function(module), arguments)
    flat.input_names = list(input_names or (f"input_{index}" for index in range(len(flat.examples))))
    ranges = _ranges(dataset, flat.input_flattener, min_shapes, opt_shapes, max_shapes, max_batch_size)

    tuning = (fp16_mode, strict_type_constraints, default_device_type, dla_core, gpu_fallback, avg_timing_iterations)
    # torch2trt applies its 32 MiB only before TensorRT 10, and later versions often need more.
    unlimited = max_workspace_size == _DEFAULT_WORKSPACE and not tensorrt.is_before(10)
    settings = Settings(
        "int8" if int8_mode else "fp16" if fp16_mode else None,
        patterns(kwargs.pop("keep_fp32", ())),
        tensorrt.plugin_paths(kwargs.pop("plugins", ())),
        None if unlimited else int(max_workspace_size),
        kwargs.pop("optimization_level", None),
        calibration_method=method if int8_mode else None,
        hook=partial(_tune, *tuning),
        hook_key=repr(tuning),
    )
    data = dataset if int8_calib_dataset is None else int8_calib_dataset
    batches = (flat.input_flattener.flatten(data[index]) for index in range(len(data))) if int8_mode else None
    job = Job(settings, batches, **kwargs)
    profiles = shapes.parse(
        ranges, {name: tuple(tensor.shape) for name, tensor in zip(flat.input_names, flat.examples)}, flat.label
    )
    with tensorrt.Listening(echo_level=int(log_level)):
        runner, source = build_module(job, flat, profiles, (), output_names, onnx_opset)

    outputs = [spec.name for spec in runner.outputs]
    converted = TRTModule(runner, flat.input_names, outputs, flat.input_flattener, flat.output_flattener)
    converted.constants = _constants(arguments)
    if keep_network:
        model = None if source.external_files else source.data
        converted.parse_network = partial(_parse, model, flat.label, runner.device)
    return converted


def _refuse_what_cannot_be_honoured(keywords: Iterable[str], device_types: object, mixes_int8_and_fp16: bool) -> None:
    unknown = set(keywords) - _OUR_OPTIONS
    if unknown:
        raise BuildError(f"{min(unknown)}= cannot be honoured: only torch2trt's converters read it.")
    if device_types:
        raise BuildError("device_types= cannot be honoured. Use default_device_type=, or trtsafe.build(hook=...).")
    if mixes_int8_and_fp16 and not tensorrt.has_precision_flags():
        raise BuildError(f"int8_mode with fp16_mode cannot be honoured with {tensorrt.title()}. Choose one.")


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


class _Function(torch.nn.Module):
    """Makes a module of a function, as torch2trt takes any callable."""

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__()
        self.function = function
        self.owner = getattr(function, "__self__", None)  # a method's module, so that its weights are exported

    def forward(self, *arguments: object) -> object:
        return self.function(*arguments)


def _ranges(
    dataset: Dataset, flattener: Flattener, low: object, usual: object, high: object, batch: int | None
) -> list[Any]:
    """Returns each input's range: from the given shapes, or else from the dataset."""
    lows = dataset.min_shapes(flat=True) if low is None else flattener.flatten(low)
    usuals = dataset.median_numel_shapes(flat=True) if usual is None else flattener.flatten(usual)
    highs = dataset.max_shapes(flat=True) if high is None else flattener.flatten(high)
    if batch is not None:
        lows = [(1, *shape[1:]) if shape else () for shape in lows]
        highs = [(batch, *shape[1:]) if shape else () for shape in highs]
    return [tuple(map(tuple, bounds)) if bounds[0] else None for bounds in zip(lows, usuals, highs)]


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
            raise BuildError(f"default_device_type={device_type} cannot be honoured: there is no DLA core {dla_core}.")
        config.default_device_type, config.DLA_core = device_type, dla_core
        if gpu_fallback:
            config.set_flag(flags.GPU_FALLBACK)


def _parse(model: bytes | None, label: str, device: int) -> INetworkDefinition:
    """Parses the network when it is first asked for, since a cached build parses nothing."""
    if model is None:
        raise BuildError(f"The network of {label} was not kept: its weights are over 2 GiB.")
    with driver.device(device) if driver.has_gpu() else nullcontext():
        return networks.parse(networks.create_builder(), Source(model, label))
