"""Nested lists, tuples and dicts as a flat list and back, in the form that torch2trt's checkpoints store."""

from __future__ import annotations

from functools import reduce
from itertools import count
from operator import getitem
from typing import Any, Callable, Mapping, Sequence

from .. import trees
from ..errors import InputError
from ..foreign import Module
from ..optional import torch


def _rebuild(structure: object, leaf: Callable[[Any], Any], is_leaf: Callable[[Any], bool]) -> Any:
    """Mirrors a structure, with dicts by sorted key, `leaf` of each leaf, and None for anything else."""
    if is_leaf(structure):
        return leaf(structure)
    if isinstance(structure, Mapping):
        return {key: _rebuild(structure[key], leaf, is_leaf) for key in sorted(structure)}
    if isinstance(structure, (list, tuple)):
        items = [_rebuild(item, leaf, is_leaf) for item in structure]
        return tuple(items) if isinstance(structure, tuple) else items
    return None


class Flattener:
    """A structure as a checkpoint has it. `schema` mirrors it, with each tensor's place, and None for anything else."""

    def __init__(self, schema: Any, size: int) -> None:
        self.schema, self.size = schema, size

    @staticmethod
    def from_value(value: object, condition: Callable[[object], bool] = torch.is_tensor) -> Flattener:
        positions = count()
        schema = _rebuild(value, lambda _: next(positions), condition)
        return Flattener(schema, next(positions))

    @staticmethod
    def from_dict(x: Mapping[str, Any]) -> Flattener:
        return Flattener(x["schema"], x["size"])

    def dict(self) -> Mapping[str, Any]:
        return {"schema": self.schema, "size": self.size}

    def __len__(self) -> int:
        return self.size

    def flatten(self, value: Any) -> list[Any]:
        """Lists what lies at the tensors' places in a value, or raises `InputError` if it is nested otherwise."""
        flat: list[Any] = [None] * self.size
        for keys, part in trees.walk(self.schema):
            item: Any = None if part is None else reduce(getitem, keys, value)
            if isinstance(part, int):
                flat[part] = item
            elif part is not None and not _fits(item, part):
                got = _rebuild(item, lambda _: "tensor", torch.is_tensor)
                wanted = _rebuild(part, lambda _: "tensor", lambda position: isinstance(position, int))
                raise InputError(f"The inputs are nested as {got}, but the engine was built for {wanted}.")
        return flat

    def unflatten(self, flattened: Sequence[object]) -> Any:
        return _rebuild(self.schema, flattened.__getitem__, lambda position: isinstance(position, int))


def _fits(item: object, container: Any) -> bool:
    """Whether an item is a container like the schema's. Constants at the end of a list may be left out."""
    if isinstance(container, Mapping):
        return isinstance(item, Mapping) and container.keys() <= item.keys()
    if not isinstance(item, (list, tuple)) or len(item) > len(container):
        return False
    return all(left_out is None for left_out in container[len(item) :])


class _Flattening(torch.nn.Module):
    """A module, with a flattener for its arguments and one for its result."""

    def __init__(
        self, module: Module, input_flattener: Flattener | None = None, output_flattener: Flattener | None = None
    ) -> None:
        super().__init__()
        self.module, self.input_flattener, self.output_flattener = module, input_flattener, output_flattener


class Flatten(_Flattening):
    """Gives a module a flat list of tensors for its arguments, and one for its result."""

    def forward(self, *args: Any) -> Any:
        tensors = args[0] if len(args) == 1 and isinstance(args[0], (list, tuple)) else args
        result = self.module(*(args if self.input_flattener is None else self.input_flattener.unflatten(tensors)))
        return result if self.output_flattener is None else self.output_flattener.flatten(result)


class Unflatten(_Flattening):
    """Gives a module that takes and returns flat tensors its nested arguments and result again."""

    def forward(self, *args: Any) -> Any:
        result = self.module(*(args if self.input_flattener is None else self.input_flattener.flatten(args)))
        return result if self.output_flattener is None else self.output_flattener.unflatten(result)
