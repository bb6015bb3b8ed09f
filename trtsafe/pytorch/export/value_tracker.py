"""Tracks a module's values during a trace, to find where the inputs' values reach Python and would be frozen."""

from __future__ import annotations

import sys
from contextlib import contextmanager
from typing import Any, Callable, Iterator, Mapping, Sequence

from ... import trees
from ...foreign import Operator, Tensor
from ...kinds import Args, Kwargs
from ...optional import torch
from ...torch_private import DisableTorchFunction, DispatchMode
from ...trees import tensors_in
from .corrections import name_of
from .locations import Location, users_location
from .operators import FROM_LISTS, Derived, draws_random, stem_of, storage_of

# These read a tensor's memory without running an operator.
_READ_MEMORY = {"tolist", "numpy", "__array__", "__dlpack__", "__cuda_array_interface__", "__reduce_ex__"}
_SIZES = {"shape", "size", "numel", "nelement", "__len__"}
_COUNTS = {"__len__": 0, "__iter__": 0, "unbind": 1, "split": 2, "chunk": 2}  # with the index of their `dim` argument
_SIZED_BY_VALUES = ("nonzero", "masked_select", "unique", "_unique", "bincount", "nms")


class ValueTracker:
    """Tracks which tensors depend on the inputs' values, or on random numbers, at the level of torch's dispatcher.

    Attributes:
        steps: Each operator that ran, with its operands by number.
        frozen: Where the inputs' values reached Python, and whether only as a bool.
        decisions: Every line that got a Python value from a tensor or its size, with that value.
        derived: The tensors that come from the inputs.
        random: Those that come from random numbers.
    """

    def __init__(self, changes: Mapping[Location, Callable[[Any], object]] | None = None) -> None:
        """`changes` maps a line to a function, whose result Python gets there instead of the real value."""
        self.steps: list[object] = []
        self.frozen: dict[Location, bool] = {}
        self.decisions: list[tuple[str, float]] = []
        self.derived, self.random = Derived(), Derived()
        self.has_read_random = False
        self._changes = changes or {}
        self._numbers: dict[int, tuple[int, object]] = {}
        self._unsized: dict[int, tuple[Tensor, set[int]]] = {}  # tensors with axes whose length depends on values
        self._selected = Derived()  # anything made from those
        self._read = self._read_derived = False

    @contextmanager
    def over(self, inputs: Sequence[Tensor]) -> Iterator[None]:
        """A context that tracks everything that depends on these inputs."""
        tracker = self

        class Operators(DispatchMode):
            def __torch_dispatch__(
                self, operator: Operator, types: object, args: Args = (), kwargs: Kwargs | None = None
            ) -> object:
                result = operator(*args, **(kwargs or {}))
                with DisableTorchFunction():
                    tracker.steps.append((operator.__name__, tracker._numbered((args, kwargs))))
                    tracker._after_operator(stem_of(operator), tensors_in((args, kwargs)), result)
                    tracker.random.add(tensors_in(result) if draws_random(operator, args, kwargs) else ())
                return result

        class Calls(torch.overrides.TorchFunctionMode):
            def __torch_function__(
                self, function: Callable[..., object], types: object, args: Args = (), kwargs: Kwargs | None = None
            ) -> object:
                tracker._read = tracker._read_derived = False
                result = function(*args, **(kwargs or {}))
                location = tracker._after_call(name_of(function), (args, kwargs), result)
                return tracker._changes[location](result) if location and location in tracker._changes else result

        self.derived.add(inputs)
        with Calls(), Operators():
            yield

    def _numbered(self, operands: object) -> list[object]:
        """Describes an operator's operands, with a number for each tensor's storage."""
        leaves = ((keys, item) for keys, item in trees.walk(operands) if not isinstance(item, (list, tuple, dict)))
        return [(keys, self._number_of(item)) for keys, item in leaves]

    def _number_of(self, value: object) -> int | str:
        storage = storage_of(value) if isinstance(value, torch.Tensor) else None
        return self._numbers.setdefault(storage.cdata, (len(self._numbers), storage))[0] if storage else str(value)

    def follows_a_selection(self, tensors: Sequence[Tensor]) -> bool:
        """Whether any tensor comes from a selection by value, such as `nonzero`, and so has a data-dependent shape."""
        with DisableTorchFunction():
            return self._selected.any(tensors)

    def _axes(self, tensor: Tensor) -> set[int]:
        return self._unsized.get(id(tensor), (None, set()))[1]

    def _after_operator(self, stem: str, given: list[Tensor], result: object) -> None:
        """Notes what an operator's results come from, and whether it has read a value out."""
        made, derived = tensors_in(result), self.derived.any(given)
        self.random.follow(stem, given, made)
        if result is not None and not made and not stem.startswith(("sym_", "is_same", "_fused_sdp", "_has_")):
            self._read, self._read_derived = True, self._read_derived or derived
            self.has_read_random |= self.random.any(given)
        unsized = any(map(self._axes, given))
        if not self.derived.follow(stem, given, made) and derived and unsized:
            self.derived.add(made)
        self._follow_selections(stem, given, made, derived, unsized)

    def _follow_selections(
        self, stem: str, given: list[Tensor], made: list[Tensor], derived: bool, unsized: bool
    ) -> None:
        """Notes the results that come from picking items by value, and which of their axes depend on that."""
        masks = [index for index in given[1:] if index.dtype in (torch.bool, torch.uint8)] if stem == "index" else []
        starts = self.derived.any(masks) or (derived and stem.startswith(_SIZED_BY_VALUES))
        if starts or self._selected.any(given):
            self._selected.add(made)
        if starts or unsized:
            # An axis is taken to be fixed if it is as long as a fixed one among the operands, and no other.
            varying = {operand.shape[axis] for operand in given for axis in self._axes(operand)}
            fixed = {
                1,
                *(
                    size
                    for operand in given
                    for axis, size in enumerate(operand.shape)
                    if axis not in self._axes(operand)
                ),
            }
            for tensor in (result for result in made if not any(result is operand for operand in given)):
                axes = {axis for axis, size in enumerate(tensor.shape) if size in varying or size not in fixed}
                self._unsized[id(tensor)] = (tensor, axes or ({0} if starts and tensor.dim() else set()))

    def _after_call(self, name: str, arguments: tuple[Args, Kwargs | None], result: object) -> Location | None:
        """Returns the user's line, if the call has converted a tensor to a Python value."""
        given, made = tensors_in(arguments), tensors_in(result)
        axes = self._axes(given[0]) if given else set()
        if name in _SIZES and axes and made:  # to the tracer, a size is a tensor
            asked = [*arguments[0][1:], *(arguments[1] or {}).values()]
            if name in ("shape", "size") and not asked:
                made = [made[axis] for axis in axes]
            self.derived.add(made if not asked or asked[0] % given[0].dim() in axes else [])
        if self._read_derived:  # as a size or scalar argument, which the tracer follows
            self.derived.add(made)
        listed = name in FROM_LISTS and tensors_in([arg for arg in arguments[0] if isinstance(arg, (list, tuple))])
        counted, axis = name in _COUNTS and bool(given), 0
        if counted and _COUNTS[name]:
            axis = [*arguments[0][_COUNTS[name] :], (arguments[1] or {}).get("dim", 0)][0] % given[0].dim()
        to_python = (self._read and not made and result is not None) or name in _READ_MEMORY
        if (to_python or listed or counted) and name not in ("__repr__", "__format__"):
            location = users_location(sys._getframe())
            if location and not location.is_guard:
                self.decisions.append((location.line, result if isinstance(result, (int, float)) else len(made)))
            reads_values = self._read_derived if name not in _READ_MEMORY else self.derived.any(given)
            self.has_read_random |= name in _READ_MEMORY and self.random.any(given)
            is_frozen = axis in axes if counted else self.derived.any(listed) if listed else reads_values
            if location and is_frozen:
                self.frozen[location] = self.frozen.get(location, True) and isinstance(result, bool)
            return location
        return None
