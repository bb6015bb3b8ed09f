"""Watches a module as it is traced, for the places where its input's values reach Python and would be frozen."""

from __future__ import annotations

import ast
import dis
import linecache
import os
import sys
from contextlib import contextmanager, suppress
from functools import lru_cache
from importlib import import_module
from types import FrameType
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

from ...optional import torch
from .corrections import name_of

DispatchMode: Any = import_module("torch.utils._python_dispatch").TorchDispatchMode
_WeakStorage = import_module("torch.multiprocessing.reductions").StorageWeakRef
_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__)))

# These read a tensor's memory without running an operator.
_READ_MEMORY = {"tolist", "numpy", "__array__", "__dlpack__", "__cuda_array_interface__", "__reduce_ex__"}
_FROM_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor"}
_SIZES = {"shape", "size", "numel", "nelement", "__len__"}
_COUNTS = {"__len__": 0, "__iter__": 0, "unbind": 1, "split": 2, "chunk": 2}  # with the place of their `dim`
_SIZED_BY_VALUES = ("nonzero", "masked_select", "unique", "_unique", "bincount", "nms")


def tensors_in(value: Any) -> list[Any]:
    if isinstance(value, (list, tuple, dict)):
        return [it for item in (value.values() if isinstance(value, dict) else value) for it in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def stem_of(operator: Any) -> str:
    return operator.__name__.partition(".")[0]


def _by_name(operator: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    formal = operator._schema.arguments
    defaults = {argument.name: argument.default_value for argument in formal}
    return {**defaults, **dict(zip(defaults, args)), **(kwargs or {})}


def written_by(operator: Any, args: Any, kwargs: Any) -> list[Any]:
    """The operands that an operator changes."""
    names = [each.name for each in operator._schema.arguments if each.alias_info and each.alias_info.is_write]
    if "batch_norm" in operator.__name__ and _by_name(operator, args, kwargs).get("training"):
        names += ["running_mean", "running_var"]  # which its schema does not admit
    return tensors_in([_by_name(operator, args, kwargs).get(name) for name in names])


def draws_random(operator: Any, args: Any, kwargs: Any) -> bool:
    """Attention and recurrent layers do so only with dropout, and dropout only in training."""
    if torch.Tag.nondeterministic_seeded not in operator.tags:
        return False
    given = _by_name(operator, args, kwargs)
    return all(given.get(name, True) not in (False, 0) for name in ("train", "training", "dropout", "dropout_p"))


class Derived:
    """The tensors whose values depend on some first ones. They are known by storage, so no view or alias hides one."""

    def __init__(self, tensors: Sequence[Any] = ()) -> None:
        self._storages = _storages(tensors)  # a weak reference keeps each one's address from being reused

    def add(self, tensors: Sequence[Any]) -> None:
        self._storages.update(_storages(tensors))

    def any(self, tensors: Sequence[Any]) -> bool:
        return bool(self._storages) and not self._storages.keys().isdisjoint(_storages(tensors))

    def follow(self, stem: str, operands: Sequence[Any], results: Sequence[Any]) -> bool:
        """Adds an operator's results if they are derived, and tells whether. Some take only a shape or a type."""
        if stem.endswith("_like") or stem.startswith("new_"):
            return False
        is_derived = self.any(operands[:1] if stem.endswith("_as") or stem == "to" else operands)
        self.add(results if is_derived else ())
        return is_derived


class Place(NamedTuple):
    """Where the user's code takes a value to Python."""

    line: str
    instruction: int
    is_guard: bool  # it is a condition under which there is only a `raise`


class Watch:
    """Follows the inputs' values, and random ones, beneath all of Python.

    Attributes:
        steps: Each operator that ran, with its operands by number.
        frozen: Where the inputs' values reached Python, and whether only as a yes or no.
        decisions: Every line that got a Python value from a tensor or its size, with that value.
        derived: The tensors that come from the inputs.
        random: Those that come from random numbers.
    """

    def __init__(self, changes: Mapping[Place, Callable[[Any], Any]] | None = None) -> None:
        """At each place in `changes`, Python gets that function of the real value."""
        self.steps: list[object] = []
        self.frozen: dict[Place, bool] = {}
        self.decisions: list[tuple[str, Any]] = []
        self.derived, self.random = Derived(), Derived()
        self.has_read_random = False
        self._changes = changes or {}
        self._numbers: dict[int, tuple[int, Any]] = {}
        self._unsized: dict[int, tuple[Any, set[int]]] = {}  # tensors with axes whose length depends on values
        self._selected = Derived()  # anything made from those
        self._read = self._read_derived = False

    @contextmanager
    def over(self, inputs: Sequence[Any]) -> Iterator[None]:
        watch = self

        class Operators(DispatchMode):
            def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                result = operator(*args, **(kwargs or {}))
                with torch._C.DisableTorchFunction():
                    watch.steps.append((operator.__name__, watch._numbered((args, kwargs))))
                    watch._after_operator(stem_of(operator), tensors_in((args, kwargs)), result)
                    watch.random.add(tensors_in(result) if draws_random(operator, args, kwargs) else ())
                return result

        class Calls(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                watch._read = watch._read_derived = False
                result = function(*args, **(kwargs or {}))
                place = watch._after_call(name_of(function), (args, kwargs), result)
                return watch._changes[place](result) if place and place in watch._changes else result

        self.derived.add(inputs)
        with Calls(), Operators():
            yield

    def _numbered(self, value: Any) -> object:
        if isinstance(value, (list, tuple, dict)):
            return [self._numbered(item) for item in (value.values() if isinstance(value, dict) else value)]
        storage = _storage(value) if isinstance(value, torch.Tensor) else None
        return self._numbers.setdefault(storage.cdata, (len(self._numbers), storage))[0] if storage else str(value)

    def follows_a_selection(self, tensors: Sequence[Any]) -> bool:
        """Whether any comes from a step that picks items by value, so that other data may give it another shape."""
        with torch._C.DisableTorchFunction():
            return self._selected.any(tensors)

    def _axes(self, tensor: Any) -> set[int]:
        return self._unsized.get(id(tensor), (None, set()))[1]

    def _after_operator(self, stem: str, given: list[Any], result: Any) -> None:
        made, derived = tensors_in(result), self.derived.any(given)
        self.random.follow(stem, given, made)
        if result is not None and not made and not stem.startswith(("sym_", "is_same", "_fused_sdp", "_has_")):
            self._read, self._read_derived = True, self._read_derived or derived
            self.has_read_random |= self.random.any(given)
        unsized = any(map(self._axes, given))
        if not self.derived.follow(stem, given, made) and derived and unsized:
            self.derived.add(made)
        masks = [it for it in given[1:] if it.dtype in (torch.bool, torch.uint8)] if stem == "index" else []
        starts = self.derived.any(masks) or (derived and stem.startswith(_SIZED_BY_VALUES))
        if starts or self._selected.any(given):
            self._selected.add(made)
        if starts or unsized:
            # An axis is taken to be fixed if it is as long as a fixed one among the operands, and no other.
            varying = {it.shape[axis] for it in given for axis in self._axes(it)}
            fixed = {1, *(size for it in given for axis, size in enumerate(it.shape) if axis not in self._axes(it))}
            for tensor in (it for it in made if not any(it is operand for operand in given)):
                axes = {axis for axis, size in enumerate(tensor.shape) if size in varying or size not in fixed}
                self._unsized[id(tensor)] = (tensor, axes or ({0} if starts and tensor.dim() else set()))

    def _after_call(self, name: str, arguments: Any, result: Any) -> Place | None:
        """Returns the place, if the call took a value to Python."""
        given, made = tensors_in(arguments), tensors_in(result)
        axes = self._axes(given[0]) if given else set()
        if name in _SIZES and axes and made:  # to the tracer, a size is a tensor
            asked = [*arguments[0][1:], *(arguments[1] or {}).values()]
            if name in ("shape", "size") and not asked:
                made = [made[axis] for axis in axes]
            self.derived.add(made if not asked or asked[0] % given[0].dim() in axes else [])
        if self._read_derived:  # as a size or scalar argument, which the tracer follows
            self.derived.add(made)
        listed = name in _FROM_LISTS and tensors_in([it for it in arguments[0] if isinstance(it, (list, tuple))])
        counted, axis = name in _COUNTS and bool(given), 0
        if counted and _COUNTS[name]:
            axis = [*arguments[0][_COUNTS[name] :], (arguments[1] or {}).get("dim", 0)][0] % given[0].dim()
        to_python = (self._read and not made and result is not None) or name in _READ_MEMORY
        if (to_python or listed or counted) and name not in ("__repr__", "__format__"):
            place = _users_place(sys._getframe())
            if place and not place.is_guard:
                self.decisions.append((place.line, result if isinstance(result, (int, float)) else len(made)))
            reads_values = self._read_derived if name not in _READ_MEMORY else self.derived.any(given)
            self.has_read_random |= name in _READ_MEMORY and self.random.any(given)
            if place and (axis in axes if counted else self.derived.any(listed) if listed else reads_values):
                self.frozen[place] = self.frozen.get(place, True) and isinstance(result, bool)
            return place
        return None


def _storage(tensor: Any) -> Any:
    if tensor.layout != torch.strided:
        return None
    return _WeakStorage(tensor.untyped_storage() if hasattr(tensor, "untyped_storage") else tensor.storage())


def _storages(tensors: Sequence[Any]) -> dict[int, Any]:
    return {storage.cdata: storage for storage in filter(None, map(_storage, tensors))}


def _users_place(frame: FrameType | None) -> Place | None:
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
        if frame.f_code.co_name.startswith(("_assert", "_check")):
            return None
        frame = frame.f_back
    if frame is None:
        return None
    file, number = frame.f_code.co_filename, frame.f_lineno
    source = "".join(linecache.getlines(file, frame.f_globals))
    is_guard = number in _guard_lines(source) if source else _raises_on(frame, number)
    return Place(f"{file}:{number}: {linecache.getline(file, number).strip()}", frame.f_lasti, is_guard)


@lru_cache(maxsize=16)
def _guard_lines(source: str) -> set[int]:
    """Those of each `assert`, and of each condition under which there is only a `raise`."""
    guards: set[int] = set()
    others: set[int] = set()
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Assert) or (isinstance(node, ast.If) and _only_raises(node)):
                guards.update(range(node.lineno, (node.test.end_lineno or 0) + 1))
            elif isinstance(node, (ast.Assign, ast.AugAssign, ast.Return, ast.NamedExpr)):
                others.add(node.lineno)
    return guards - others


def _only_raises(branch: ast.If) -> bool:
    leaves = (ast.Return, ast.Break, ast.Continue)
    return any(
        arm
        and isinstance(arm[-1], ast.Raise)
        and not any(isinstance(it, leaves) for step in arm for it in ast.walk(step))
        for arm in (branch.body, branch.orelse)
    )


def _raises_on(frame: FrameType, number: int) -> bool:
    """For code that was typed at a prompt, and has no source."""
    line = None
    for step in dis.get_instructions(frame.f_code):
        line = getattr(step, "line_number", step.starts_line) or line
        if step.opname == "RAISE_VARARGS" and line == number:
            return True
    return False
