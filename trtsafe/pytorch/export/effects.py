"""Finds the side effects of a module's call, by running a copy several times."""

from __future__ import annotations

import pickle
import random
from contextlib import ExitStack, suppress
from typing import Any, Collection, Mapping, NamedTuple, Sequence

import numpy as np

from ... import trees
from ...builder.check.rule import TOLERANCES, Rule
from ...builder.inputs.batches import to_host
from ...builder.transient import raise_if_transient
from ...errors import BuildError
from ...foreign import Array, Arrays, Module
from ...optional import torch
from ..reasons import Fallback, Reason
from ..state import objects, output_attributes
from ..state.guards import Guards
from . import draws
from .target import ExportTarget
from .value_tracker import ValueTracker

_REPEATABLE = 1e-5  # the error between two calls with the same input, on the CPU


class Effects(NamedTuple):
    """What the runs have shown.

    Attributes:
        result: The outputs for the examples.
        is_repeatable: Whether the same input gave the same result again, after other calls.
        writes: The paths of the attributes that the calls have changed.
        obstacle: Why an engine could not replace such a call, even by setting those attributes.
        stateful_arguments: The names of the objects among the arguments that it has changed.
        unused_draws: The random numbers that each call draws, and does nothing with.
        output_attributes: The paths of those that each call sets to tensors before it reads them. They are no `writes`.
    """

    result: Arrays
    is_repeatable: bool
    writes: tuple[str, ...]
    obstacle: Fallback | None
    stateful_arguments: tuple[str, ...]
    unused_draws: Sequence[draws.Draw]
    output_attributes: tuple[str, ...]

    def require_repeatable(self, label: str) -> None:
        if not self.is_repeatable:
            cause = "It draws random numbers, or keeps state outside itself. Pass such values as inputs."
            if self.writes:
                cause = f"It keeps state in {_named(self.writes)}. Take that as an input and return it."
            raise BuildError(f"{label} gives another result when it is called again with the same input. {cause}")


def find_effects(target: ExportTarget, batches: Sequence[Arrays], unguarded: Sequence[str] | None = None) -> Effects:
    """Runs the examples, which come first among the batches, then the others, and then the examples again.

    With `unguarded`, the engine may have output attributes. It lists those that the module's guards leave out already.
    """
    with target.copied() as module, torch.no_grad():
        runs, rng = _Runs(target, module), _other_random_states()
        result, error = runs.drift(batches)
        outputs = () if unguarded is None else runs.take_output_attributes(batches, unguarded)
        obstacle, writes = runs.obstacle(batches, outputs), tuple(sorted(runs.writes.difference(outputs)))
        if all(runs.draws):
            random.setstate(rng[0])
            np.random.set_state(pickle.loads(rng[1]))
        # Some GPU kernels sum in a different order each time, so a small difference is checked again on the CPU.
        is_on_gpu = any(tensor.is_cuda for tensor in target.examples)
        if _REPEATABLE < error <= TOLERANCES["fp32"] and is_on_gpu and not runs.state:
            error = 0.0
            with suppress(Exception):  # it runs only on a GPU
                error = _Runs(target, module.cpu(), "cpu").drift(batches)[1]
    stateful = tuple(runs.stateful_arguments)
    return Effects(result, error <= _REPEATABLE, writes, obstacle, stateful, runs.unused_draws, outputs)


def is_state_object(argument: object) -> bool:
    """Whether an argument is an object that may be meant to be modified, such as a KV cache."""
    return not isinstance(argument, (*objects.VALUES, torch.Tensor, list, tuple, Mapping))


class _Runs:
    """Calls one copy of the module, and collects what the calls do.

    Attributes:
        writes: The attributes that they have set or changed.
        state: Those among them that do not follow from the shapes alone.
        draws: For each call, whether Python's or NumPy's generator has moved. Another thread would miss some.
    """

    def __init__(self, target: ExportTarget, module: Module, device: str | None = None) -> None:
        self._target, self._module, self._device = target, module, device
        self.writes: set[str] = set()
        self.state: set[str] = set()
        self.stateful_arguments: dict[str, None] = {}
        self._has_mutated = self._has_nested = self._returns_code = self._uses_torchs_draws = False
        self._has_written_in_place = False
        self.draws: list[bool] = []
        self.unused_draws: Sequence[draws.Draw] = ()

    def drift(self, batches: Sequence[Arrays]) -> tuple[Arrays, float]:
        """Returns the examples' result, and how far a second call differs from it after the other batches have run."""
        first = self._call(batches[0], "its examples")
        for number, batch in enumerate(batches[1:], 1):
            self._call(batch, f"batch {number}")
        with suppress(Exception):  # zeros may leave a state as it was
            self._run([array + 1 if array.dtype.kind == "f" else array for array in batches[0]], is_tracked=True)
        again = self._call(batches[0], "its examples")
        errors = (Rule("fp32", _REPEATABLE).judge(*pair).error for pair in zip(again, first))
        return first, max(errors, default=0) if len(again) == len(first) else np.inf

    def take_output_attributes(self, batches: Sequence[Arrays], unguarded: Sequence[str]) -> tuple[str, ...]:
        """Returns the `writes`, if an engine can return them. Any other use of an `unguarded` attribute is state."""
        writes = tuple(sorted(self.writes))
        may_be_outputs = (self.state or self.writes.intersection(unguarded)) and not self._has_written_in_place
        outputs = writes if may_be_outputs and output_attributes.hold_tensors(self._module, writes) else ()
        accesses = [self._first_accesses(batch, {*outputs, *unguarded}) for batch in batches if outputs or unguarded]
        if not all(was_set_first.get(path) for was_set_first in accesses for path in outputs):
            outputs = ()
        self.state.update(path for was_set_first in accesses for path in was_set_first if path not in outputs)
        return outputs

    def _first_accesses(self, arrays: Arrays, paths: Collection[str]) -> dict[str, bool]:
        args, kwargs = self._target.arguments_with(self._target.tensors_from(arrays))
        try:
            with output_attributes.first_accesses(self._module, paths) as was_set_first, self._target.monitored():
                self._target.entry(self._module)(*args, **kwargs)
        except Exception as error:
            raise_if_transient(error)
            return dict.fromkeys(paths, False)
        return was_set_first

    def obstacle(self, batches: Sequence[Arrays], outputs: Sequence[str]) -> Fallback | None:
        """Repeats the last call without tracking, and returns why no engine can replace it.

        No attribute may change now.
        """
        before = Guards(self._module) if self.writes else None
        fingerprint = before and before.fingerprint()
        self._call(batches[0], "its examples", is_tracked=False)
        if before and Guards(self._module).fingerprint() != fingerprint:
            self.state.update(change.path for change in before.changes())
        is_random = (self._target.draws_random or all(self.draws)) and not self._are_draws_unused(batches)
        self.state.difference_update(outputs)
        found = [
            (self.stateful_arguments, Fallback(Reason.STATEFUL_ARGUMENT)),
            (self._has_mutated, Fallback(Reason.MUTATES_ARGUMENT)),
            (is_random, Fallback(Reason.RANDOM)),
            (self.state, Fallback(Reason.KEEPS_STATE, f"{_named(sorted(self.state))}.")),
            (self._returns_code, Fallback(Reason.UNSUPPORTED_RESULT, "A function or a module may hold tensors.")),
            (self._has_nested, Fallback(Reason.NESTED_TENSORS)),
        ]
        return next((fallback for is_found, fallback in found if is_found), None)

    def _are_draws_unused(self, batches: Sequence[Arrays]) -> bool:
        """Whether each call draws the same few numbers, and needs none."""
        found = []
        try:
            for batch in () if self._uses_torchs_draws else batches:
                with draws.skipped() as skipped:
                    self._run(batch, is_tracked=False)
                found.append(None if self.draws.pop() else skipped)
        except Exception as error:
            raise_if_transient(error)
            return False
        self.unused_draws = found[0] if found and found[0] and found.count(found[0]) == len(found) else ()
        return bool(self.unused_draws)

    def _call(self, arrays: Arrays, what: str, is_tracked: bool = True) -> list[Array]:
        with self._target.failing_on(what):
            return self._run(arrays, is_tracked)

    def _run(self, arrays: Arrays, is_tracked: bool) -> list[Array]:
        """Makes one call.

        While it is tracked, torch's transformer layers leave their fused path, as they do when traced.
        """
        target, tracker = self._target, ValueTracker()
        tensors = target.tensors_from(arrays, self._device)
        args, kwargs = target.arguments_with(tensors)
        arguments = dict(zip(target.arguments, (*args, *kwargs.values())))
        given = {name: Guards(value) for name, value in arguments.items() if not isinstance(value, objects.VALUES)}
        before, rng = Guards(self._module), _other_random_states()
        with ExitStack() as stack:
            monitor = stack.enter_context(target.monitored())
            if is_tracked:
                stack.enter_context(tracker.over(tensors))
            result = target.entry(self._module)(*args, **kwargs)
        self.draws.append(_other_random_states() != rng)
        self._note_changes(before, tracker)
        changed = [name for name, guards in given.items() if guards.changes()]
        self.stateful_arguments.update(dict.fromkeys(name for name in changed if is_state_object(arguments[name])))
        self._has_mutated |= bool(changed)
        self._has_nested |= monitor.has_nested
        outputs = target.name_outputs(result)
        kept = (value for _, value, _ in objects.reachable((result, self._module)) if torch.is_tensor(value))
        self._uses_torchs_draws |= (
            is_tracked and monitor.has_drawn and (tracker.has_read_random or tracker.random.any(list(kept)))
        )
        constants = trees.constants(target.result_tree)
        self._returns_code |= any(callable(value) and not isinstance(value, type) for value in constants)
        return [to_host(tensor).copy() for _, tensor in outputs]

    def _note_changes(self, before: Guards, tracker: ValueTracker) -> None:
        changes = before.changes()
        self.writes.update(map(before.attribute_of, changes))
        self._has_written_in_place |= any(change.table is None for change in changes)
        reads_values = (
            any(not location.is_guard for location in tracker.frozen) and not before.hold()
        )  # or all is equal
        follows_values = changes and (reads_values or tracker.derived.any(Guards(self._module).tensors))
        self.state.update(change.path for change in changes if follows_values or change.table is None)


def _named(paths: Sequence[str]) -> str:
    return ", ".join(map(repr, paths[:3]))


def _other_random_states() -> tuple[Any, bytes]:
    """Returns the states of Python's and NumPy's generators."""
    return random.getstate(), pickle.dumps(np.random.get_state())
