"""Describes torch's operators, for the dispatch modes."""

from __future__ import annotations

from typing import Any, Sequence

from ...foreign import Operator, Tensor
from ...kinds import Args, Kwargs
from ...optional import torch
from ...torch_private import StorageWeakRef
from ...trees import tensors_in

FROM_LISTS = {"as_tensor", "asarray", "new_tensor", "tensor"}  # these read the values of the tensors in a list


def stem_of(operator: Operator) -> str:
    return operator.__name__.partition(".")[0]


def _by_name(operator: Operator, args: Args, kwargs: Kwargs | None) -> dict[str, Any]:
    formal = operator._schema.arguments
    defaults = {argument.name: argument.default_value for argument in formal}
    return {**defaults, **dict(zip(defaults, args)), **(kwargs or {})}


def written_by(operator: Operator, args: Args, kwargs: Kwargs | None) -> list[Tensor]:
    """Returns the operands that an operator changes."""
    names = [
        argument.name for argument in operator._schema.arguments if argument.alias_info and argument.alias_info.is_write
    ]
    if "batch_norm" in operator.__name__ and _by_name(operator, args, kwargs).get("training"):
        names += ["running_mean", "running_var"]  # which its schema does not admit
    return tensors_in([_by_name(operator, args, kwargs).get(name) for name in names]) if names else []


def returns_an_operand(operator: Operator) -> bool:
    """Whether its result is one of its operands, or a view of one."""
    return any(result.alias_info for result in operator._schema.returns)


def draws_random(operator: Operator, args: Args, kwargs: Kwargs | None) -> bool:
    """Whether a call draws random numbers. Attention and recurrent layers do so only with dropout in training."""
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return False
    given = _by_name(operator, args, kwargs)
    return all(given.get(name, True) not in (False, 0) for name in ("train", "training", "dropout", "dropout_p"))


class Derived:
    """The tensors whose values depend on some given ones. They are tracked by storage, so views and aliases count."""

    def __init__(self, tensors: Sequence[Tensor] = ()) -> None:
        self._storages = _storages(tensors)  # a weak reference keeps each one's address from being reused

    def add(self, tensors: Sequence[Tensor]) -> None:
        self._storages.update(_storages(tensors))

    def any(self, tensors: Sequence[Tensor]) -> bool:
        return bool(self._storages) and not self._storages.keys().isdisjoint(_storages(tensors))

    def follow(self, stem: str, operands: Sequence[Tensor], results: Sequence[Tensor]) -> bool:
        """Adds an operator's results if they depend on tracked values, and returns whether.

        Some use only a shape or a dtype.
        """
        if stem.endswith("_like") or stem.startswith("new_"):
            return False
        is_derived = self.any(operands[:1] if stem.endswith("_as") or stem == "to" else operands)
        self.add(results if is_derived else ())
        return is_derived


def storage_of(tensor: Tensor) -> Any:
    if tensor.layout != torch.strided:
        return None
    return StorageWeakRef(tensor.untyped_storage() if hasattr(tensor, "untyped_storage") else tensor.storage())


def _storages(tensors: Sequence[Tensor]) -> dict[int, object]:
    return {storage.cdata: storage for storage in filter(None, map(storage_of, tensors))}
