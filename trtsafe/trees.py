"""Takes the tensors out of nested containers and objects, and puts others in their places."""

from __future__ import annotations

import copyreg
import gc
from collections import OrderedDict, UserDict, deque
from enum import Enum
from types import FunctionType, MethodType, ModuleType
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import numpy as np

from .errors import InputError
from .optional import torch

_ATOMS = (type(None), bool, int, float, str, bytes, Enum, type, FunctionType, MethodType, ModuleType)


class Slot(NamedTuple):
    """Where a tensor was."""

    place: int


class Constant(NamedTuple):
    value: Any


class Branch(NamedTuple):
    kind: type
    items: dict[Any, Any]  # by key or position
    attributes: dict[str, Any]


def flatten(value: Any) -> tuple[Any, list[tuple[str, Any]]]:
    """The tree, and each tensor with a name. Raises `InputError` for a tensor that could not be put back."""
    tensors: list[tuple[str, Any]] = []

    def visit(value: Any, path: str, above: tuple[int, ...]) -> Any:
        if torch.is_tensor(value):
            tensors.append((path, value))
            return Slot(len(tensors) - 1)
        if isinstance(value, np.ndarray):
            raise InputError(f"{path!r} is a NumPy ndarray, and a module takes and returns torch tensors.")
        # A module without weights may only hold tensors, as some versions of transformers' cache do.
        is_layer = isinstance(value, torch.nn.Module) and any(True for _ in value.parameters())
        if isinstance(value, _ATOMS) or is_layer or id(value) in above:
            return Constant(value)

        def child(key: object, item: Any) -> Any:
            is_own_dict = isinstance(value, UserDict) and key == "data"
            return visit(item, path if is_own_dict else f"{path}_{key}" if path else str(key), (*above, id(value)))

        before, given, labels = len(tensors), items_of(value), getattr(value, "_fields", None)
        items = {key: child(labels[key] if labels else key, item) for key, item in given.items()}
        attributes = {
            # transformers' outputs hold each tensor both ways.
            name: items[name] if name in items and given[name] is item else child(name, item)
            for name, item in attributes_of(value).items()
        }
        if len(tensors) > before or type(value) in (list, tuple, dict):
            is_view = isinstance(value, Mapping) and not isinstance(value, (dict, UserDict))
            return Branch(dict, items, {}) if is_view else Branch(type(value), items, attributes)
        if any(map(torch.is_tensor, gc.get_referents(value, *gc.get_referents(value)))):
            raise InputError(f"{path!r} is a {type(value).__name__} with tensors in it. Use a list, dict or dataclass.")
        return Constant(value)

    return visit(value, "", ()), tensors


def constants(tree: Any) -> list[Any]:
    """The values in a tree that are no tensors."""
    if isinstance(tree, Branch):
        return [value for inner in (*tree.items.values(), *tree.attributes.values()) for value in constants(inner)]
    return [tree.value] if isinstance(tree, Constant) else []


def items_of(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return {} if isinstance(value, UserDict) else dict(value)
    return dict(enumerate(value)) if isinstance(value, (list, tuple, deque)) else {}


def attributes_of(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping) and not isinstance(value, (dict, UserDict)):
        return {}
    slots = copyreg._slotnames(type(value))  # type: ignore[attr-defined]
    own = {**getattr(value, "__dict__", {}), **{name: getattr(value, name) for name in slots if hasattr(value, name)}}
    # A tokenizer's batch also holds the text, unless that is None. Without it, a model that needs it fails to build.
    return {**own, "_encodings": None} if isinstance(value, UserDict) and "_encodings" in own else own


def filler(tree: Any, constant: Callable[[Any], Any] | None = None) -> Callable[[Sequence[Any]], Any]:
    """A function that makes the value anew from tensors. No constructor runs: it might compute, or be slow."""
    if isinstance(tree, Slot):
        place = tree.place
        return lambda tensors: tensors[place]
    if isinstance(tree, Constant):
        value = tree.value
        return (lambda _: constant(value)) if constant and not _is_atom(tree) else (lambda _: value)
    kind: Any = tree.kind
    items = [(key, filler(item, constant)) for key, item in tree.items.items()]
    base: Any = next((base for base in (OrderedDict, dict, list, deque, tuple) if issubclass(kind, base)), object)
    is_dict, new, assign = issubclass(base, dict), base.__new__, object.__setattr__
    # Most of a transformers output's attributes are None, or its items again, which stay one object.
    plain = {name: it.value for name, it in tree.attributes.items() if _is_atom(it) and not _is_managed(kind, name)}
    attributes = [
        (name, None if tree.items.get(name) is item else filler(item, constant))
        for name, item in tree.attributes.items()
        if name not in plain
    ]

    def fill(tensors: Sequence[Any]) -> Any:
        if base is tuple:
            values = [make(tensors) for _, make in items]
            value = kind(values) if hasattr(kind, "n_fields") else new(kind, values)  # torch.max's, or any
        else:
            value = new(kind)
            for key, make in items:
                base.__setitem__(value, key, make(tensors)) if is_dict else value.append(make(tensors))
        if plain:
            vars(value).update(plain)
        for name, own in attributes:
            assign(value, name, own(tensors) if own else base.__getitem__(value, name))
        return value

    return fill


def _is_atom(tree: Any) -> bool:
    return isinstance(tree, Constant) and isinstance(tree.value, (*_ATOMS, torch.nn.Module))


def _is_managed(kind: type, name: str) -> bool:
    """As a slot is."""
    return hasattr(getattr(kind, name, None), "__set__")


def reader(tree: Any, path: str) -> Callable[[Any, list[Any]], None]:
    """A function that puts a value's tensors in their places, and raises `InputError` if the rest of it differs."""
    if isinstance(tree, Slot):
        place = tree.place
        return lambda value, tensors: tensors.__setitem__(place, value)
    if isinstance(tree, Constant):

        def compare(value: Any, _: list[Any]) -> None:
            if value is not tree.value and not same(tree.value, value):
                shown = "a tensor" if torch.is_tensor(value) else f"{value!r:.80}"
                raise InputError(f"Argument {path} is {shown}, but the engine has {tree.value!r:.80} built in.")

        return compare
    items = {key: reader(item, f"{path}[{key!r}]") for key, item in tree.items.items()}
    attributes = {name: reader(item, f"{path}.{name}") for name, item in tree.attributes.items() if name not in items}

    def read(value: Any, tensors: list[Any]) -> None:
        for readers, found in ((items, items_of(value)), (attributes, attributes_of(value) if attributes else {})):
            if found.keys() != readers.keys():
                raise InputError(
                    f"Argument {path} is nested otherwise than the engine was built for: it is a "
                    f"{type(value).__name__} with {list(found)}, not a {tree.kind.__name__} with {list(readers)}."
                )
            for key, item in found.items():
                readers[key](item, tensors)

    return read


def same(built_in: Any, given: Any) -> bool:
    """Objects that define no equality are the same if their attributes are."""
    if torch.is_tensor(given) or isinstance(given, np.ndarray):
        return False
    if built_in == given:
        return True
    is_plain = (
        type(built_in) is type(given)
        and not any("__eq__" in vars(it) for it in type(given).__mro__[:-1])
        and not isinstance(given, (*_ATOMS, torch.nn.Module))
    )
    ours, theirs = (attributes_of(built_in), attributes_of(given)) if is_plain else ({}, {})
    return is_plain and ours.keys() == theirs.keys() and all(same(ours[name], theirs[name]) for name in ours)
