"""Nested lists, tuples and dicts as a flat list and back, in the form that torch2trt's checkpoints store."""

from __future__ import annotations

from itertools import count
from typing import Any, Callable, Mapping

from ..errors import InputError
from ..optional import torch


def _rebuild(structure: Any, leaf: Callable[[Any], Any], is_leaf: Callable[[Any], bool]) -> Any:
    if is_leaf(structure):
        return leaf(structure)
    if isinstance(structure, Mapping):
        return {key: _rebuild(structure[key], leaf, is_leaf) for key in sorted(structure)}
    if isinstance(structure, (list, tuple)):
        items = [_rebuild(item, leaf, is_leaf) for item in structure]
        return tuple(items) if isinstance(structure, tuple) else items
    return None


class Flattener:
    """`schema` mirrors the structure, with each tensor's place in the flat list, and None for anything else."""

    def __init__(self, schema: Any, size: int) -> None:
        self.schema, self.size = schema, size

    @staticmethod
    def from_value(value: Any, condition: Callable[[Any], bool] = torch.is_tensor) -> Flattener:
        places = count()
        schema = _rebuild(value, lambda _: next(places), condition)
        return Flattener(schema, next(places))

    @staticmethod
    def from_dict(x: Mapping[str, Any]) -> Flattener:
        return Flattener(x["schema"], x["size"])

    def dict(self) -> Mapping[str, Any]:
        return {"schema": self.schema, "size": self.size}

    def __len__(self) -> int:
        return self.size

    def flatten(self, value: Any) -> list[Any]:
        flat: list[Any] = [None] * self.size
        pending = [(self.schema, value)]
        while pending:
            schema, item = pending.pop()
            if isinstance(schema, int):
                flat[schema] = item
            elif isinstance(schema, Mapping) and isinstance(item, Mapping) and schema.keys() <= item.keys():
                pending += [(schema[key], item[key]) for key in schema]
            elif isinstance(schema, (list, tuple)) and _fills(item, schema):
                pending += zip(schema, item)
            elif schema is not None:
                got = _rebuild(item, lambda _: "tensor", torch.is_tensor)
                wanted = _rebuild(schema, lambda _: "tensor", lambda place: isinstance(place, int))
                raise InputError(f"The inputs are nested as {got}, but the engine was built for {wanted}.")
        return flat

    def unflatten(self, flattened: Any) -> Any:
        return _rebuild(self.schema, flattened.__getitem__, lambda place: isinstance(place, int))


def _fills(item: Any, schema: Any) -> bool:
    """Arguments at the end that were constants may be left out."""
    return (
        isinstance(item, (list, tuple)) and len(item) <= len(schema) and all(it is None for it in schema[len(item) :])
    )
