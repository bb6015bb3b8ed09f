"""Applies `precision=`, or refuses it."""

from __future__ import annotations

from typing import Collection

from ...errors import BuildError
from ...foreign import IBuilderConfig, INetworkDefinition, NodeProto
from ...runtime import driver, tensorrt
from ..config import BuildConfig
from ..onnx.graphs import attribute
from ..onnx.source import ONNX_TYPES, Source

_DTYPES = {"fp16": "float16", "bf16": "bfloat16"}
_JETSONS = ((5, 3), (6, 2), (7, 2), (8, 7), (10, 1), (11, 0))  # compute capabilities


def check(source: Source, config: BuildConfig, device: driver.Device | None) -> None:
    """Raises unless the precision suits the calibration data, the model's own types, this TensorRT and the GPU."""
    precision, quantized = config.precision, source.is_quantized()
    has_calibration = config.calibration is not None
    calibrates = precision == "int8" and not quantized
    if calibrates and not has_calibration:
        raise BuildError('precision="int8" needs calibration=, a few hundred real inputs in batches.')
    if has_calibration and not calibrates:
        raise BuildError(
            f"{source.label} is quantized already, so it takes no calibration=."
            if quantized
            else 'calibration= is used only with precision="int8".'
        )
    narrow = source.float_types() & set(_DTYPES.values())
    if calibrates and narrow and is_strongly_typed(source):
        raise BuildError(
            f"int8 is calibrated from an fp32 model with {tensorrt.title()}, and {source.label} has {min(narrow)}."
        )
    clashing = narrow - {_DTYPES.get(str(precision))} if precision in ("fp32", "fp16", "bf16") else set()
    if clashing or (quantized and precision == "fp32"):
        raise BuildError(
            f"{source.label} has {min(clashing, default='quantized')} weights or values, so it cannot be built in "
            f"{precision}. Leave precision= out to keep its own types, or start from the fp32 model."
        )
    _check_machine(config, _uses("bf16", source, config), device)
    if source.select(config.keep_fp32) and narrow and is_strongly_typed(source):
        raise BuildError(
            f"keep_fp32 needs an fp32 model with {tensorrt.title()}, and {source.label} has {min(narrow)} in it."
        )


def _uses(precision: str, source: Source, config: BuildConfig) -> bool:
    """Whether a build has fp16 or bf16 in it, by request or from the model's own types."""
    return config.precision == precision or _DTYPES[precision] in source.float_types()


def has_bf16() -> bool:
    return not tensorrt.has_precision_flags() or hasattr(tensorrt.bindings().BuilderFlag, "BF16")


def _check_machine(config: BuildConfig, needs_bf16: bool, device: driver.Device | None) -> None:
    if needs_bf16 and not has_bf16():
        raise BuildError(f"{tensorrt.title()} has no bf16. Use fp16, or TensorRT 10 or later.")
    unsupported = device and tensorrt.unsupported_gpu(device.name, device.capability)
    if unsupported:
        raise BuildError(unsupported)
    if device and config.portable and device.capability in _JETSONS:
        raise BuildError(
            f"JetPack has no hardware compatibility, so a portable plan cannot be built on the {device.name}."
        )
    if device and device.capability < (8, 0):
        if config.precision == "bf16":
            raise BuildError(f"The {device.name} has no bf16, which came with Ampere. Use fp16.")
        if config.portable and not tensorrt.is_rtx():
            raise BuildError(f"A portable plan is for Ampere and later, and cannot be built on the {device.name}.")


def is_strongly_typed(source: Source) -> bool:
    """Whether to build without precision flags. With them, TensorRT may ignore a model's own casts."""
    has_own_types = bool(source.float_types() & set(_DTYPES.values())) or source.is_quantized()
    return not tensorrt.has_precision_flags() or (has_own_types and not tensorrt.is_before(10))


def needs_conversion(source: Source, config: BuildConfig) -> bool:
    if not is_strongly_typed(source) or config.precision in (None, "fp32"):
        return False
    if config.precision == "int8":
        return not source.is_quantized()
    return not source.is_half()


def lowers_to_fp16(source: Source, config: BuildConfig) -> bool:
    """Whether the engine may overflow where the model would not."""
    return config.precision == "fp16" and not source.is_half()


def may_round_fp32_values(source: Source, config: BuildConfig) -> bool:
    """Whether TensorRT may round to fp16 what a layer with an fp32 constraint reads."""
    return tensorrt.is_before(10) and _uses("fp16", source, config)


def loosest(source: Source, config: BuildConfig) -> str:
    if config.precision == "int8" or source.is_quantized():
        return "int8"
    types = source.float_types()
    return config.precision or ("bf16" if "bfloat16" in types else "fp16" if "float16" in types else "fp32")


def configure(
    network: INetworkDefinition,
    builder_config: IBuilderConfig,
    source: Source,
    config: BuildConfig,
    kept: Collection[str],
) -> None:
    """Sets the precision flags, and constrains the `kept` nodes to fp32."""
    flags = tensorrt.bindings().BuilderFlag
    if config.precision in (None, "fp32"):
        builder_config.clear_flag(flags.TF32)  # on by default, and it keeps only 10 bits
    if is_strongly_typed(source):
        return
    nodes = (node for node in source.model.graph.node if node.name in kept and not _casts_from_fp32(node))
    in_fp32 = [name for node in nodes for name in node.output]
    wanted = {
        "FP16": _uses("fp16", source, config),
        "BF16": _uses("bf16", source, config),
        "INT8": config.precision == "int8" or source.is_quantized(),
    }
    for name in wanted:
        if wanted[name] and hasattr(flags, name):
            builder_config.set_flag(getattr(flags, name))
    if in_fp32:
        _keep_in_fp32(network, source, in_fp32)
        builder_config.set_flag(flags.OBEY_PRECISION_CONSTRAINTS)


def _casts_from_fp32(node: NodeProto) -> bool:
    """Whether a node casts to less than fp32. TensorRT 8 reports such a result as fp32 until it builds."""
    return node.op_type == "Cast" and attribute(node, "to") not in (ONNX_TYPES["float32"], ONNX_TYPES["float64"])


def _keep_in_fp32(network: INetworkDefinition, source: Source, names: list[str]) -> None:
    """Constrains to fp32 the layers that the parser has made for the nodes that produce the named values."""
    trt = tensorrt.bindings()
    nodes = source.model.graph.node
    values = {name for node in nodes if node.op_type != "Constant" for name in node.output}
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    producers = {layer.get_output(index).name: layer for layer in layers for index in range(layer.num_outputs)}
    pending = list(names)
    while pending:
        layer = producers.pop(pending.pop(), None)
        if layer is None:
            continue
        outputs = [layer.get_output(index) for index in range(layer.num_outputs)]
        for index, output in enumerate(outputs):
            if output.dtype == trt.float32:
                layer.precision = trt.float32
                layer.set_output_type(index, trt.float32)
        taken = (layer.get_input(index) for index in range(layer.num_inputs))
        pending += [tensor.name for tensor in taken if tensor is not None and tensor.name not in values]


def keep_following_activations(network: INetworkDefinition) -> None:
    """Constrains to fp32 each activation after an fp32 layer. TensorRT 8.6.0 may fuse the two, and find no kernel."""
    trt = tensorrt.bindings()
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    in_fp32 = {layer.get_output(0).name for layer in layers if layer.precision_is_set}
    for layer in layers:
        if layer.type == trt.LayerType.ACTIVATION and layer.get_input(0).name in in_fp32:
            layer.precision = trt.float32
            layer.set_output_type(0, trt.float32)
