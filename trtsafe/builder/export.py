"""A torch module as ONNX. The caller's module and examples are left as they were."""

from __future__ import annotations

import inspect
import os
import warnings
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from ..errors import BuildError
from ..loader.catalog import numbers
from ..optional import torch
from ..runtime import api
from . import corrections, frozen, shapes
from .source import WRAPPED, Source, import_onnx


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The tensors within nested lists, tuples and dicts, each with a name."""
    if torch.is_tensor(value):
        yield path, value
    elif isinstance(value, (Mapping, list, tuple)):
        keys = value._fields if hasattr(value, "_fields") else count()
        for key, item in value.items() if isinstance(value, Mapping) else zip(keys, value):
            yield from leaves(item, f"{path}_{key}" if path else str(key))


def with_leaves(value: Any, tensors: Iterator[Any]) -> Any:
    if torch.is_tensor(value):
        return next(tensors)
    if isinstance(value, Mapping):
        return {key: with_leaves(item, tensors) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        items = [with_leaves(item, tensors) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


class FlatModule(torch.nn.Module):
    """Takes and returns only tensors. Other arguments keep the values that they have in the examples."""

    def __init__(self, module: Any, examples: Any) -> None:
        super().__init__()
        setattr(self, WRAPPED, module)
        self.label = type(module).__name__
        self.by_keyword = isinstance(examples, Mapping)
        if self.by_keyword:
            self.arguments = dict(examples)
        else:
            values = list(examples) if isinstance(examples, (list, tuple)) else [examples]
            self.arguments = dict(zip(_argument_names(module, len(values)), values))
        for name, value in self.arguments.items():
            if isinstance(value, np.ndarray):
                raise BuildError(f"The example for {name!r} is a {type(value).__name__}. A module takes torch tensors.")
        self.input_names = [name for name, _ in leaves(self.arguments)]
        self.examples = [tensor for _, tensor in leaves(self.arguments)]
        if not self.examples:
            raise BuildError(f"{self.label} needs example tensors: trtsafe.build(model, [x]).")

    def call(self, tensors: Sequence[Any]) -> Any:
        arguments, module = with_leaves(self.arguments, iter(tensors)), getattr(self, WRAPPED)
        return module(**arguments) if self.by_keyword else module(*arguments.values())

    def flatten_result(self, result: Any) -> list[tuple[str, Any]]:
        named = list(leaves(result))
        return [(name if name[:1].isalpha() else f"output_{name}".rstrip("_"), tensor) for name, tensor in named]

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        outputs = self.flatten_result(self.call(tensors))
        return tuple(tensor.clone() for _, tensor in outputs)  # ONNX needs each output to be a value of its own

    def evaluate(self, tensors: Sequence[Any]) -> list[tuple[str, Any]]:
        with self.borrowed(), torch.no_grad():
            return [(name, it.clone()) for name, it in self.flatten_result(self.call(_copies(tensors)))]

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """In eval mode, and afterwards with every mode and buffer as before."""
        modes = [(module, module.training) for module in self.modules()]
        buffers = [
            (module, name, buffer, buffer.clone())
            for module in self.modules()
            for name, buffer in module.named_buffers(recurse=False)
        ]
        try:
            self.eval()
            yield
        finally:
            for module, training in modes:
                module.training = training
            for module, name, buffer, before in buffers:
                if getattr(module, name) is not buffer:
                    setattr(module, name, buffer)
                if not torch.equal(buffer, before):  # a needless write would break a pending backward pass
                    buffer.data.copy_(before)


def _argument_names(module: Any, total: int) -> list[str]:
    try:
        parameters = inspect.signature(module.forward).parameters.values()
        names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    except ValueError:  # TorchScript
        names = []
    return [*names, *(f"input_{index}" for index in range(len(names), total))][:total]


def _copies(tensors: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(tensor.detach().clone() for tensor in tensors)


def export(
    flat: FlatModule,
    profiles: Sequence[Any],
    folder: str,
    output_names: Sequence[str] | None,
    opset: int | None,
    check: bool,
) -> Source:
    onnx = import_onnx()
    try:
        found = [name for name, _ in flat.evaluate(flat.examples)]
    except Exception as error:
        raise BuildError(f"{flat.label} fails on its examples: {type(error).__name__}: {error}") from error
    if not found:
        raise BuildError(f"{flat.label} returns no tensor. It may return them in lists, tuples and dicts.")
    outputs = list(output_names or (f"output_{name}" if name in flat.input_names else name for name in found))
    if len(outputs) != len(found) or len({*outputs, *flat.input_names}) != len(found) + len(flat.examples):
        raise BuildError(
            f"{flat.label} has {len(flat.examples)} inputs and {len(found)} outputs, and each needs a name of its "
            f"own. The names are {flat.input_names} and {outputs}."
        )
    axes = {
        name: shapes.varying_axes(profiles, name, tuple(example.shape))
        for name, example in zip(flat.input_names, flat.examples)
    }
    path = os.path.join(folder, "model.onnx")
    names = {"input_names": flat.input_names, "output_names": outputs}
    with torch.inference_mode(False), flat.borrowed(), _exportable():
        try:
            warned = _trace(flat, path, axes, opset or (17 if api.is_rtx() or api.version() >= (8, 6) else 16), names)
        except Exception as error:
            warned = []
            try:
                _export_with_dynamo(flat, path, axes, opset, names)
            except Exception as second:
                tried = f"\ntorch's newer exporter failed too: {str(second).strip().splitlines()[0][:300]}"
                raise BuildError(f"{flat.label} cannot be exported to ONNX: {str(error)[:2000]}{tried}") from error
    line = frozen.find(flat.evaluate, flat.examples, warned) if check else None
    if line:
        raise BuildError(
            f"{flat.label} turns values of its input into Python ones, and the engine would keep the example's for "
            f"every input:\n  {line}\nStay with tensors, as with torch.where. If it is the same for all your inputs, "
            "pass check=False."
        )
    for each in {(it.filename, it.lineno, str(it.message)): it for it in warned}.values():
        warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
    source = Source.read(path, flat.label)
    if [spec.name for spec in source.inputs] == flat.input_names:
        return source
    # The exporter drops unused inputs, which would shift the positions of the others.
    graph = source.model.graph
    kept = {value.name: value for value in graph.input}
    values = [
        kept.get(name)
        or onnx.helper.make_tensor_value_info(
            name,
            onnx.helper.np_dtype_to_tensor_dtype(torch.empty(0, dtype=example.dtype).numpy().dtype),
            [f"{name}_{axis}" if axis in axes[name] else size for axis, size in enumerate(example.shape)],
        )
        for name, example in zip(flat.input_names, flat.examples)
    ]
    values = [type(value).FromString(value.SerializeToString()) for value in values]
    del graph.input[:]
    graph.input.extend(values)
    return Source(source.model.SerializeToString(), flat.label, path)


@contextmanager
def _exportable() -> Iterator[None]:
    """Without gradients, torch's transformer layers take a fused path that has no ONNX form."""
    with ExitStack() as stack:
        stack.enter_context(torch.enable_grad())
        stack.enter_context(warnings.catch_warnings())
        for category in (DeprecationWarning, FutureWarning):  # about the exporter, which is our choice
            warnings.simplefilter("ignore", category)
        attention = getattr(torch.backends, "mha", None)
        if attention:
            stack.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
            attention.set_fastpath_enabled(False)
        yield


def _trace(
    flat: FlatModule, path: str, axes: dict[str, list[int]], opset: int, names: dict[str, Any]
) -> list[warnings.WarningMessage]:
    """The tracing exporter is several times as fast as the newer one, and torch 1.13 has no other."""
    options = {"dynamo": False} if "dynamo" in inspect.signature(torch.onnx.export).parameters else {}
    # Names are the input's own: TensorRT takes axes with the same name to be equal.
    dynamic = {name: {axis: f"{name}_{axis}" for axis in varying} for name, varying in axes.items() if varying}
    with corrections.registered(opset), warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", torch.jit.TracerWarning)
        warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module=r"torch\.")  # as torch does
        examples = _copies(flat.examples)
        torch.onnx.export(flat, examples, path, opset_version=opset, dynamic_axes=dynamic, **names, **options)
    return warned


def _export_with_dynamo(
    flat: FlatModule, path: str, axes: dict[str, list[int]], opset: int | None, names: dict[str, Any]
) -> None:
    if numbers(torch.__version__) < (2, 6):
        raise BuildError("it needs torch 2.6 or later")
    # It takes an axis of size 1 for a fixed one.
    examples = [
        shapes.resized(it, tuple(max(size, 2) if axis in varying else size for axis, size in enumerate(it.shape)))
        for it, varying in zip(flat.examples, axes.values())
    ]
    dynamic = (tuple(dict.fromkeys(varying, torch.export.Dim.DYNAMIC) for varying in axes.values()),)
    options = {"opset_version": opset or 18, "dynamic_shapes": dynamic, "external_data": True, "verbose": False}
    torch.onnx.export(flat, _copies(examples), path, dynamo=True, **options, **names)
