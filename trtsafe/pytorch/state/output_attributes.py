"""Attributes that a call sets to new tensors before it reads them, as RAFT does with its correlation pyramid.

Their earlier values cannot affect a result. So the guards leave them out, and an engine returns them as outputs.
"""

from __future__ import annotations

from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Iterable, Iterator, Sequence

from ... import trees
from ...errors import InputError
from ...foreign import Module
from ...optional import torch
from .objects import submodule


def locate(root: Module, paths: Iterable[str]) -> dict[str, tuple[Module, str]]:
    """Returns the submodule and the name for each dotted path. It leaves out a path that leads to no submodule."""
    found = {}
    for path in paths:
        prefix, _, name = path.rpartition(".")
        with suppress(AttributeError):
            if isinstance(owner := submodule(root, prefix), torch.nn.Module):
                found[path] = owner, name
    return found


def values_of(root: Module, paths: Iterable[str]) -> dict[str, Any]:
    return {path: vars(owner)[name] for path, (owner, name) in locate(root, paths).items() if name in vars(owner)}


def assign(root: Module, values: dict[str, Any]) -> None:
    for path, (owner, name) in locate(root, values).items():
        vars(owner)[name] = values[path]


def with_result(root: Module, paths: Sequence[str], result: object) -> object:
    """Returns what an engine has to give for the call that has just returned `result`."""
    return {"result": result, "attributes": values_of(root, paths)} if paths else result


def assign_from(root: Module, outputs: Any) -> object:
    """Undoes `with_result`: sets the attributes, and returns the result."""
    assign(root, outputs["attributes"])
    return outputs["result"]


def hold_tensors(root: Module, paths: Sequence[str]) -> bool:
    """Whether each path leads to a submodule's attribute that an engine could return."""
    try:
        found = [trees.flatten(value) for value in values_of(root, paths).values()]
    except InputError:
        return False
    is_plain = (tensors and not any(map(callable, trees.constants(tree))) for tree, tensors in found)
    return len(found) == len(paths) and all(is_plain)


@contextmanager
def first_accesses(root: Module, paths: Iterable[str]) -> Iterator[dict[str, bool]]:
    """Records for each attribute that is used meanwhile whether it was set before it was read.

    It changes the classes of the submodules for that time, so `root` has to be a copy.
    """
    was_set_first: dict[str, bool] = {}

    def recording(path: str, name: str) -> property:
        def get(owner: Module) -> object:
            was_set_first.setdefault(path, False)
            return vars(owner).get(name)

        def set_to(owner: Module, value: object) -> None:
            was_set_first.setdefault(path, True)
            vars(owner)[name] = value

        return property(get, set_to)

    with ExitStack() as stack:
        for path, (owner, name) in locate(root, paths).items():
            kind = type(owner)
            stack.callback(setattr, owner, "__class__", kind)
            owner.__class__ = type(kind.__name__, (kind,), {name: recording(path, name)})
        yield was_set_first
