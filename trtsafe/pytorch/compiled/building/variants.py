"""Lists the precisions to try for a module, from its dtypes, the caller's autocast and `precision=`."""

from __future__ import annotations

from typing import NamedTuple

from .... import trees
from ....builder.plan.precision import has_bf16
from ....builder.transient import raise_if_transient
from ....foreign import DType, Module
from ....optional import torch
from ...export.target import Arguments, ExportTarget
from ...state import copies

NARROW = {torch.float16: "fp16", torch.bfloat16: "bf16"}


class Variant(NamedTuple):
    """One way to build.

    Attributes:
        precision: As for `build`.
        stands_for: The precision of the model's own call, if the engine's results have to be cast to that call's types.
        widens: Whether the engine is that of a copy in fp32.
    """

    precision: str | None
    stands_for: str | None = None
    widens: bool = False


def to_try(target: ExportTarget, wanted: str | None, autocast: DType | None, is_asked_for: bool) -> list[Variant]:
    """Lists the variants in order. Each is tried only if those before it fail the accuracy check."""
    weights = {weight.dtype for weight in target.module.parameters()}
    own = [Variant(None, NARROW.get(autocast))] if has_bf16() or torch.bfloat16 not in weights else []
    if torch.bfloat16 in weights and (wanted == "fp16" or autocast):
        if not _runs_in_fp32(target):
            return own or [Variant(None)]
        lowered = [Variant("fp16", "bf16", widens=True)] if wanted == "fp16" or not own else []
        return [*lowered, *(own or [Variant(None, "bf16", widens=True)])]
    if autocast and torch.float16 not in weights:
        named = NARROW[autocast] if has_bf16() else "fp16"
        return [Variant(wanted or named, NARROW[autocast]), *own]
    # Without examples there is no caller to raise to, and an engine in the model's dtypes may still beat eager.
    has_a_second = not is_asked_for and wanted not in (None, "fp32")
    return [Variant(wanted, NARROW.get(autocast)), *(own if has_a_second else ())]


def arguments_without_autocast(target: ExportTarget) -> Arguments:
    """Returns the examples as the module takes them without autocast, cast to its weights' dtype if necessary."""
    arguments = target.arguments_with(target.examples)
    narrow = next((weight.dtype for weight in target.module.parameters() if weight.dtype in NARROW), None)
    if narrow and _types_in_a_run(target, target.copy(), arguments) is not None:
        return arguments
    return _cast(arguments, narrow or torch.float32)


def in_fp32(module: Module, arguments: Arguments) -> tuple[Module, Arguments]:
    with torch.inference_mode(False):
        return copies.copy_of(module, shares_weights=True).float(), _cast(arguments, torch.float32)


def _cast(arguments: Arguments, dtype: DType) -> Arguments:
    tree, named = trees.flatten(tuple(arguments))
    tensors = [tensor.to(dtype) if tensor.dtype in (torch.float32, *NARROW) else tensor for _, tensor in named]
    return Arguments(*trees.filler(tree)(tensors))


def _runs_in_fp32(target: ExportTarget) -> bool:
    """Whether an fp32 copy of the module computes without bf16. It does not if its code casts to bf16."""
    types = _types_in_a_run(target, *in_fp32(target.module, target.arguments_with(target.examples)))
    return types is not None and torch.bfloat16 not in types


def _types_in_a_run(target: ExportTarget, module: Module, arguments: Arguments) -> set[DType] | None:
    """Returns the dtypes of all tensors that a call produces, or None if it raises."""
    args, kwargs = copies.copy_of(arguments)
    try:
        with target.isolated(), torch.no_grad(), target.monitored() as monitor:
            target.entry(module)(*args, **kwargs)
    except Exception as error:
        raise_if_transient(error)
        return None
    return monitor.dtypes
