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
from typing import Any, Iterator, Sequence

from ..optional import torch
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


def draws_random(operator: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in operator.__name__


class Watch:
    """Values are followed by storage, beneath all of Python, so no view, alias or spelling hides them."""

    def __init__(self, flipped: str | None = None) -> None:
        """On the line `flipped`, each yes or no that comes from a tensor is turned round."""
        self.steps: list[object] = []  # each operator that ran, with its operands by number
        self._flipped = flipped
        self._numbers: dict[int, tuple[int, Any]] = {}
        self.frozen: dict[str, bool] = {}  # where input values reached Python, and whether only as a yes or no
        self.decisions: list[tuple[str, Any]] = []  # every line that got a Python value from a tensor, sizes too
        self._derived: dict[int, Any] = {}  # a weak reference keeps each storage's address from being reused
        self._unsized: dict[int, tuple[Any, set[int]]] = {}  # tensors with axes whose length depends on values
        self._selected: dict[int, Any] = {}  # storages that hold anything made from those
        self._read = self._read_derived = False

    @contextmanager
    def over(self, inputs: Sequence[Any]) -> Iterator[None]:
        watch = self

        class Operators(DispatchMode):
            def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                result = operator(*args, **(kwargs or {}))
                with torch._C.DisableTorchFunction():
                    watch.steps.append((operator.__name__, watch._numbered((args, kwargs))))
                    watch._after_operator(operator.__name__, tensors_in((args, kwargs)), result)
                return result

        class Calls(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                watch._read = watch._read_derived = False
                result = function(*args, **(kwargs or {}))
                line = watch._after_call(name_of(function), (args, kwargs), result)
                return not result if line and line == watch._flipped and isinstance(result, bool) else result

        self._mark(inputs)
        with Calls(), Operators():
            yield

    def _numbered(self, value: Any) -> object:
        if isinstance(value, (list, tuple, dict)):
            return [self._numbered(item) for item in (value.values() if isinstance(value, dict) else value)]
        storage = _storage(value) if isinstance(value, torch.Tensor) else None
        return self._numbers.setdefault(storage.cdata, (len(self._numbers), storage))[0] if storage else str(value)

    def _mark(self, tensors: Sequence[Any]) -> None:
        self._derived.update(_storages(tensors))

    def any_derived(self, tensors: Sequence[Any]) -> bool:
        """Whether the values of any depend on those of the inputs."""
        return any(key in self._derived for key in _storages(tensors))

    def follows_a_selection(self, tensors: Sequence[Any]) -> bool:
        """Whether any comes from a step that picks items by value, so that other data may give it another shape."""
        with torch._C.DisableTorchFunction():
            return any(key in self._selected for key in _storages(tensors))

    def _axes(self, tensor: Any) -> set[int]:
        return self._unsized.get(id(tensor), (None, set()))[1]

    def _after_operator(self, name: str, given: list[Any], result: Any) -> None:
        made, stem = tensors_in(result), name.partition(".")[0]
        derived = self.any_derived(given)
        if result is not None and not made and not stem.startswith(("sym_", "is_same", "_fused_sdp", "_has_")):
            self._read, self._read_derived = True, self._read_derived or derived
        unsized = any(map(self._axes, given))
        if derived and (unsized or not (stem.endswith("_like") or stem.startswith("new_"))):
            self._mark(made)
        masks = [it for it in given[1:] if it.dtype in (torch.bool, torch.uint8)] if stem == "index" else []
        starts = self.any_derived(masks) or (derived and stem.startswith(_SIZED_BY_VALUES))
        if starts or (self._selected and self.follows_a_selection(given)):
            self._selected.update(_storages(made))
        if starts or unsized:
            # An axis is taken to be fixed if it is as long as a fixed one among the operands, and no other.
            varying = {it.shape[axis] for it in given for axis in self._axes(it)}
            fixed = {1, *(size for it in given for axis, size in enumerate(it.shape) if axis not in self._axes(it))}
            for tensor in (it for it in made if not any(it is operand for operand in given)):
                axes = {axis for axis, size in enumerate(tensor.shape) if size in varying or size not in fixed}
                self._unsized[id(tensor)] = (tensor, axes or ({0} if starts and tensor.dim() else set()))

    def _after_call(self, name: str, arguments: Any, result: Any) -> str | None:
        """Returns the line, if the call took a value to Python."""
        given, made = tensors_in(arguments), tensors_in(result)
        axes = self._axes(given[0]) if given else set()
        if name in _SIZES and axes and made:  # to the tracer, a size is a tensor
            asked = [*arguments[0][1:], *(arguments[1] or {}).values()]
            if name in ("shape", "size") and not asked:
                made = [made[axis] for axis in axes]
            self._mark(made if not asked or asked[0] % given[0].dim() in axes else [])
        if self._read_derived:  # as a size or scalar argument, which the tracer follows
            self._mark(made)
        listed = name in _FROM_LISTS and tensors_in([it for it in arguments[0] if isinstance(it, (list, tuple))])
        counted, axis = name in _COUNTS and bool(given), 0
        if counted and _COUNTS[name]:
            axis = [*arguments[0][_COUNTS[name] :], (arguments[1] or {}).get("dim", 0)][0] % given[0].dim()
        to_python = (self._read and not made and result is not None) or name in _READ_MEMORY
        if (to_python or listed or counted) and name not in ("__repr__", "__format__"):
            line = _line_unless_a_guard(sys._getframe())
            if line:
                self.decisions.append((line, result if isinstance(result, (int, float)) else len(made)))
                reads_values = self._read_derived if name not in _READ_MEMORY else self.any_derived(given)
                if axis in axes if counted else self.any_derived(listed) if listed else reads_values:
                    self.frozen[line] = self.frozen.get(line, True) and isinstance(result, bool)
            return line
        return None


def _storage(tensor: Any) -> Any:
    if tensor.layout != torch.strided:
        return None
    return _WeakStorage(tensor.untyped_storage() if hasattr(tensor, "untyped_storage") else tensor.storage())


def _storages(tensors: Sequence[Any]) -> dict[int, Any]:
    return {storage.cdata: storage for storage in filter(None, map(_storage, tensors))}


def _line_unless_a_guard(frame: FrameType | None) -> str | None:
    """The user's line. None if it only decides whether to raise, as an `assert` does."""
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
        if frame.f_code.co_name.startswith(("_assert", "_check")):
            return None
        frame = frame.f_back
    if frame is None:
        return None
    file, number = frame.f_code.co_filename, frame.f_lineno
    source = "".join(linecache.getlines(file, frame.f_globals))
    if number in _guard_lines(source) or (not source and _raises_on(frame, number)):
        return None
    return f"{file}:{number}: {linecache.getline(file, number).strip()}"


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
