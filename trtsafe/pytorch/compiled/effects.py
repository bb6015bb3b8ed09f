"""Finds what a call in torch did besides returning its result."""

from __future__ import annotations

from contextlib import nullcontext
from typing import ContextManager, Mapping

from ...foreign import Module
from ...optional import torch
from ..export.watch import Watch
from ..state import objects
from ..state.snapshot import Change, Snapshot
from .calls import Call


class Observer:
    """Sees the effects of the call that follows its making.

    With `follows_values`, it follows the inputs' values too.
    """

    def __init__(self, snapshot: Snapshot, call: Call, follows_values: bool) -> None:
        self._snapshot, self._call = snapshot, call
        given = (*call.args, *call.kwargs.values())
        self._arguments = [
            (argument, Snapshot(argument, watch=False))
            for argument in given
            if not isinstance(argument, objects.VALUES)
        ]
        self._watch = Watch() if follows_values else None

    def watching(self) -> ContextManager[None]:
        return self._watch.over(self._call.tensors) if self._watch else nullcontext()

    def changed_arguments(self) -> list[object]:
        return [argument for argument, snapshot in self._arguments if snapshot.changes()]

    def obstacle(self, module: Module, changes: list[Change]) -> str | None:
        """Tells why the call's `changes` could not be repeated without running the module, if there is a reason."""
        lasting = [change for change in changes if change.table is None]
        tensors = Snapshot(module).tensors if changes else self._snapshot.tensors
        keeps_an_input = not set(map(id, self._call.tensors)).isdisjoint(map(id, tensors))
        watch = self._watch if changes else None
        follows_values = watch and (any(not place.is_guard for place in watch.frozen) or watch.derived.any(tensors))
        if lasting or keeps_an_input or follows_values:
            names = ", ".join(repr(change.path) for change in (lasting or changes)[:3])
            return f"It keeps state in {names or 'an attribute'}."
        return None


def carries_state(argument: object) -> bool:
    """Whether an argument that a call changed is an object made for that, as a cache of keys and values is."""
    return not isinstance(argument, (torch.Tensor, list, tuple, Mapping))
