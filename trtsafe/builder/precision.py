"""Honours `precision=`, or refuses it."""

from __future__ import annotations

from math import prod
from typing import Any, Collection

from ..errors import BuildError
from ..runtime import driver, tensorrt
from .onnx import graphs
from .onnx.source import Source
from .settings import Settings

_DTYPES = {"fp16": "float16", "bf16": "bfloat16"}
_SMALLEST_HALF = 2.0**-14  # below it, a GPU's kernel may take a value for zero, and its inverse overflows
_CARRY_ON = ("Sqrt", "Reciprocal", "Pow", "Expand", "Reshape", "Unsqueeze", "Squeeze", "Transpose", "Identity", "Cast")


def check(source: Source, settings: Settings, has_calibration: bool, device: driver.Device | None) -> None:
    precision, quantized = settings.precision, source.is_quantized()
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
    if (
        (precision == "bf16" or "bfloat16" in narrow)
        and tensorrt.has_precision_flags()
        and not hasattr(tensorrt.bindings().BuilderFlag, "BF16")
    ):
        raise BuildError(f"{tensorrt.title()} has no bf16. Use fp16, or TensorRT 10 or later.")
    if precision == "bf16" and device and device.capability < (8, 0):
        raise BuildError(f"The {device.name} has no bf16, which came with Ampere. Use fp16.")
    if settings.portable and device and device.capability < (8, 0) and not tensorrt.is_rtx():
        raise BuildError(f"A portable plan is for Ampere and later, and cannot be built on the {device.name}.")
    if source.select(settings.keep_fp32) and narrow and is_strongly_typed(source):
        raise BuildError(
            f"keep_fp32 needs an fp32 model with {tensorrt.title()}, and {source.label} has {min(narrow)} in it."
        )


def is_strongly_typed(source: Source) -> bool:
    """With flags, TensorRT may ignore a model's own casts. So where it can, such a model goes without them."""
    has_own_types = bool(source.float_types() & set(_DTYPES.values())) or source.is_quantized()
    return not tensorrt.has_precision_flags() or (has_own_types and not tensorrt.is_before(10))


def needs_conversion(source: Source, settings: Settings) -> bool:
    if not is_strongly_typed(source) or settings.precision in (None, "fp32"):
        return False
    if settings.precision == "int8":
        return not source.is_quantized()
    return _DTYPES[str(settings.precision)] not in source.float_types() or "float32" in source.weight_types()


def wanted_in_fp32(source: Source, settings: Settings) -> set[str]:
    """The nodes that stay in fp32 from the start: the user's, those that a rewrite asks for, and epsilons."""
    return source.select(settings.keep_fp32) | source.needs_fp32 | guarded_by_epsilon(source, settings)


def guarded_by_epsilon(source: Source, settings: Settings) -> set[str]:
    """The nodes from an epsilon that fp16 cannot hold up to what it guards, as in `x / (total + 1e-6)`.

    No check can be relied on to find them: they fail only on a zero, such as padding gives.
    """
    if settings.precision != "fp16" or source.float_types() - {"float32"}:
        return set()
    known, found = graphs.constants(source.model.graph), set()
    extreme: set[str] = set()  # values that may be as small as an epsilon, or as large as its inverse
    for node in source.model.graph.node:
        follows = not extreme.isdisjoint(node.input)
        inverts = node.op_type == "Div" and node.input[0] in known
        if _applies_an_epsilon(node, source, known) or (follows and (inverts or node.op_type in _CARRY_ON)):
            extreme.update(node.output)
            found.add(node.name)
        elif follows and node.op_type in ("Div", "Mul", "Log"):
            found.add(node.name)
    return found


def _applies_an_epsilon(node: Any, source: Source, known: dict[str, Any]) -> bool:
    if node.op_type not in ("Add", "Max", "Clip"):
        return False
    scalars = [source.array(known[name]).item() for name in node.input if name in known and prod(known[name].dims) == 1]
    return any(0 < value < _SMALLEST_HALF for value in (*scalars, graphs.attribute(node, "min", 0)))


def loosest(source: Source, settings: Settings) -> str:
    if settings.precision == "int8" or source.is_quantized():
        return "int8"
    types = source.float_types()
    return settings.precision or ("bf16" if "bfloat16" in types else "fp16" if "float16" in types else "fp32")


def configure(network: Any, config: Any, source: Source, settings: Settings, kept: Collection[str]) -> None:
    """`kept` names the nodes that are to stay in fp32."""
    flags = tensorrt.bindings().BuilderFlag
    if settings.precision in (None, "fp32"):
        config.clear_flag(flags.TF32)  # on by default, and it keeps only 10 bits
    if is_strongly_typed(source):
        return
    in_fp32 = [name for node in source.model.graph.node if node.name in kept for name in node.output]
    types = source.float_types()
    wanted = {
        "FP16": settings.precision == "fp16" or "float16" in types,
        "BF16": settings.precision == "bf16" or "bfloat16" in types,
        "INT8": settings.precision == "int8" or source.is_quantized(),
    }
    for name in wanted:
        if wanted[name] and hasattr(flags, name):
            config.set_flag(getattr(flags, name))
    if in_fp32:
        _keep_in_fp32(network, source, in_fp32)
        config.set_flag(flags.OBEY_PRECISION_CONSTRAINTS)


def _keep_in_fp32(network: Any, source: Source, names: list[str]) -> None:
    """One node becomes several layers: those between its outputs and the values of other nodes."""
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
        if all(output.dtype == trt.float32 for output in outputs):
            layer.precision = trt.float32
            for index in range(len(outputs)):
                layer.set_output_type(index, trt.float32)
        taken = (layer.get_input(index) for index in range(layer.num_inputs))
        pending += [tensor.name for tensor in taken if tensor is not None and tensor.name not in values]
