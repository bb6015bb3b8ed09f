"""Exports a torch module to ONNX."""

from __future__ import annotations

import inspect
import os
from contextlib import ExitStack, nullcontext
from typing import Callable, ContextManager, Sequence

from ...builder.inputs import shapes
from ...builder.onnx import rewrite, size_guards
from ...builder.onnx.graphs import import_onnx
from ...builder.onnx.source import ONNX_TYPES, WRAPPED, Source
from ...builder.transient import raise_if_transient
from ...errors import BuildError
from ...foreign import Module, Tensor
from ...loader.catalog import numbers
from ...optional import torch
from ...quiet import no_warnings
from ...runtime import dtypes, tensorrt
from ...runtime.signature import Profile
from ...torch_private import onnx_loggers
from .corrections import Corrections
from .decompositions import Unfaithful
from .locations import users_line
from .size_reads import SizeReads
from .target import ExportTarget

_PACKED = (
    "a packed sequence has to go from pack_padded_sequence through a recurrent layer to pad_packed_sequence. "
    "For the final state, take each sequence's last step from the padded output."
)


class Flat(torch.nn.Module):
    """Wraps a module, so that it takes and returns only tensors. With `reads`, those follow the module's own."""

    def __init__(
        self,
        target: ExportTarget,
        module: Module,
        mode: Callable[[Sequence[Tensor]], ContextManager[object]],
        reads: SizeReads | None = None,
    ) -> None:
        super().__init__()
        setattr(self, WRAPPED, module)
        self.target, self.mode, self.reads, self.training = target, mode, reads, False
        self.outputs: list[Tensor] = []  # of the latest call
        self._has_run = False

    def train(self, mode: bool = True) -> Flat:
        """Does nothing: the exporter calls it, and each submodule is to keep the mode that it has."""
        return self

    def state_dict(
        self, destination: dict[str, Tensor] | None = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Tensor]:
        """Gives the exporter the weights. It folds them after the trace, and is to do that on the CPU."""
        named = {prefix + name: tensor for name, tensor in (*self.named_parameters(), *self.named_buffers())}
        if self._has_run:
            named = {name: tensor.detach().cpu() for name, tensor in named.items()}
        if destination is not None:
            destination.update(named)
        return named

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        with self.reads.over(tensors) if self.reads else nullcontext(), self.mode(tensors):
            outputs = self.target.call(getattr(self, WRAPPED), tensors)
        self.outputs[:] = [tensor for _, tensor in outputs] if torch.jit.is_tracing() else []
        self._has_run = torch.onnx.is_in_onnx_export() and torch.jit.is_tracing()
        # In training mode, the exporter deduplicates only identical weights. Finding equal ones can take it seconds.
        self.training = self._has_run
        # To the tracer a returned size is a tensor too. And ONNX needs each output to be a value of its own.
        own = [tensor.clone() for name, tensor in outputs if name in self.target.output_names]
        if self.reads:
            self.reads.note([tensor for name, tensor in outputs if name not in self.target.output_names])
        return (*own, *(self.reads.tensors if self.reads else ()))


def export(
    target: ExportTarget,
    profiles: Sequence[Profile],
    outputs: Sequence[str],
    folder: str,
    opset: int | None,
    with_size_guards: bool,
) -> Source:
    """Exports a copy of the module into `folder`: by tracing, or else with torch's dynamo exporter."""
    import_onnx()
    axes = {
        name: shapes.varying_axes(profiles, name, tuple(example.shape))
        for name, example in zip(target.input_names, target.examples)
    }
    path, failure, where = os.path.join(folder, "model.onnx"), None, ""
    corrections, with_size_guards = Corrections(), with_size_guards and any(axes.values())
    names = {"input_names": target.input_names, "output_names": list(outputs)}
    try:
        with target.copied() as module:
            default_opset = 17 if tensorrt.is_rtx() or tensorrt.version() >= (8, 6) else 16
            with no_warnings() as log:
                reads = SizeReads(log) if with_size_guards else None
                _trace(Flat(target, module, lambda _: corrections, reads), path, axes, opset or default_opset, names)
            corrections.require_all_fixed(log)
    except Unfaithful as error:
        raise BuildError(f"{target.label} cannot be exported to ONNX: {error}") from None
    except Exception as error:
        raise_if_transient(error)
        where = _where_it_failed(error)
        failure = error.with_traceback(None)  # which would keep the copy alive
    if failure and with_size_guards:  # a shape guard may have no ONNX form
        return export(target, profiles, outputs, folder, opset, with_size_guards=False)
    if failure and "_pack_padded_sequence" in corrections.called:
        raise BuildError(f"{target.label} cannot be exported to ONNX: {_PACKED}") from failure
    if failure:
        try:
            with target.copied() as module:
                _export_with_dynamo(Flat(target, module, lambda _: Corrections()), path, axes, opset, names)
        except Exception as second:
            raise_if_transient(second)
            reasons = _reasons(failure, where, second)
            raise BuildError(f"{target.label} cannot be exported to ONNX: {reasons}") from failure
    module = None  # before the weights are read in again
    source = Source.read(path, target.label)
    source.classes = {name: type(part).__name__ for name, part in target.module.named_modules() if name}
    source.has_optional_layers = target.has_optional_layers
    _restore_unused_inputs(source, target, axes)
    rewrite.fix_export(source)
    if with_size_guards and reads:
        size_guards.join(source, len(source.outputs) - len(reads.tensors))
    return source


def _where_it_failed(error: Exception) -> str:
    """Names the module's line that raised, and the fix if it passed a traced size for a Python value."""
    line = users_line(error.__traceback__, Flat.forward.__code__)
    where = f"\n  {line}" if line else ""
    if isinstance(error, TypeError) and "not Tensor" in str(error):
        where += (
            "\nIn a trace, a size is a tensor, and so is a comparison with one. Pass a value that does not depend on "
            "it, such as is_causal=mask is not None. If the size is fixed, wrap it in bool() or int()."
        )
    return where


def _reasons(first: Exception, where: str, second: Exception) -> str:
    """Says briefly why each of torch's two exporters has failed."""
    reason = str(first).partition("[Caused by")[0].strip()[:1000]
    cause = str(second.__cause__ or second).strip() or "?"  # its own text is a coloured list of next steps
    return f"{reason}{where}\ntorch's dynamo exporter failed too: {cause.splitlines()[0][:300]}"


def _restore_unused_inputs(source: Source, target: ExportTarget, axes: dict[str, list[int]]) -> None:
    """Puts back the inputs that the exporter has dropped, which would shift the positions of the others."""
    graph, helper = source.model.graph, import_onnx().helper
    kept = {value.name: type(value).FromString(value.SerializeToString()) for value in graph.input}
    del graph.input[:]
    for name, example in zip(target.input_names, target.examples):
        shape = [f"{name}_{axis}" if axis in axes[name] else size for axis, size in enumerate(example.shape)]
        kind = ONNX_TYPES.get(dtypes.name_of(example.dtype))
        if name not in kept and not kind:
            raise BuildError(f"Input {name!r} of {target.label} is {example.dtype}, which TensorRT does not have.")
        graph.input.append(kept.get(name) or helper.make_tensor_value_info(name, kind, shape))


def has_scripts(module: Module) -> bool:
    """Whether a module has TorchScript in it, which only `torch.jit.trace` takes."""
    return any(isinstance(part, torch.jit.ScriptModule) for part in module.modules())


def copies_of(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return tuple(tensor.detach().clone() for tensor in tensors)


def _trace(flat: Flat, path: str, axes: dict[str, list[int]], opset: int, names: dict[str, list[str]]) -> None:
    """Exports by tracing. That is several times as fast as the dynamo exporter, and torch 1.13 has no other."""
    options = {"dynamo": False} if "dynamo" in inspect.signature(torch.onnx.export).parameters else {}
    # Names are the input's own: TensorRT takes axes with the same name to be equal.
    dynamic = {name: {axis: f"{name}_{axis}" for axis in varying} for name, varying in axes.items() if varying}
    examples = copies_of(flat.target.examples)
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        for home, name in onnx_loggers():
            stack.callback(setattr, home, name, getattr(home, name))
            setattr(home, name, lambda *_: None)
        if has_scripts(flat):
            flat = torch.jit.trace(flat, examples, check_trace=False)
        torch.onnx.export(flat, examples, path, opset_version=opset, dynamic_axes=dynamic, **names, **options)


def _export_with_dynamo(
    flat: Flat, path: str, axes: dict[str, list[int]], opset: int | None, names: dict[str, list[str]]
) -> None:
    if numbers(torch.__version__) < (2, 6):
        raise BuildError("it needs torch 2.6 or later")
    # It takes an axis of size 1 for a fixed one.
    examples = [
        shapes.resized(
            example, tuple(max(size, 2) if axis in varying else size for axis, size in enumerate(example.shape))
        )
        for example, varying in zip(flat.target.examples, axes.values())
    ]
    dynamic = (tuple(dict.fromkeys(varying, torch.export.Dim.DYNAMIC) for varying in axes.values()),)
    options = {"opset_version": opset or 18, "dynamic_shapes": dynamic, "external_data": True, "verbose": False}
    with torch.enable_grad():  # without, torch's transformer layers take a fused path that has no ONNX form
        torch.onnx.export(flat, copies_of(examples), path, dynamo=True, **options, **names)
