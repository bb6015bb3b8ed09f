"""Finds the Python code that a module runs, which of it is the user's own, and a digest that changes with it."""

from __future__ import annotations

import hashlib
import logging
import os
import sys
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Iterator

from ....foreign import Module
from ...state import objects
from ...state.own_code import class_members, code_mark, is_own_file


class Code:
    """What a module's classes and functions refer to, as far as that is the program's own.

    Attributes:
        own_modules: The Python modules that are not installed. Importing one elsewhere could start the program again.
        patches: The program's functions on installed classes, each as its class, its name and itself.
        is_complete: Whether the digest covers all of it. It cannot see into a global object, such as a tensor.
    """

    def __init__(self, module: Module) -> None:
        self.own_modules: dict[str, ModuleType] = {}
        self.patches: list[tuple[type, str, FunctionType]] = []
        self.is_complete = True
        self._marks: list[object] = []
        self._seen: dict[int, object] = {}
        for _, value, _ in objects.reachable(module):
            self._visit(value if isinstance(value, (type, FunctionType, ModuleType)) else type(value))

    @property
    def digest(self) -> bytes:
        return hashlib.sha256(repr(self._marks).encode(errors="replace")).digest()

    def _visit(self, value: Any) -> None:
        if isinstance(value, objects.VALUES):
            self._marks.append(value)
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            for inner in self._refers_to(value):
                self._visit(inner)

    def _refers_to(self, value: Any) -> Iterator[object]:
        """Adds a value to the digest, and yields the values that it refers to."""
        if isinstance(value, type):
            yield from self._within_class(value)
        elif isinstance(value, FunctionType):
            yield from self._within_function(value)
        elif isinstance(value, ModuleType):
            self._is_own(value.__name__)
        elif isinstance(value, property):
            yield value.fget
        elif isinstance(value, (staticmethod, classmethod)):
            yield value.__func__
        elif type(value) in (dict, list, set) or isinstance(value, (tuple, frozenset, partial, MethodType)):
            yield from (item for pair in objects.members(value) for item in pair)
        elif callable(value) and hasattr(value, "__wrapped__"):  # as by `lru_cache`
            yield value.__wrapped__
        elif not _has_no_state(value):
            self.is_complete = False
            yield type(value)

    def _within_class(self, kind: type) -> Iterator[object]:
        is_own = self._is_own(kind.__module__)
        self._marks.append(kind.__qualname__)
        yield from kind.__bases__
        for name, member in class_members(dict(vars(kind))).items():
            is_function = isinstance(member, FunctionType)
            if not is_own and is_function and is_own_file(member.__code__.co_filename):
                self.patches.append((kind, name, member))
                yield from (name, member)
            elif is_own:
                yield from (name, member)

    def _within_function(self, function: FunctionType) -> Iterator[object]:
        self._is_own(function.__module__)
        self._marks.append(code_mark(function.__code__))
        held = [content for _, cell in objects.members(function) for _, content in objects.members(cell)]
        if not is_own_file(function.__code__.co_filename):  # but it may wrap a function of the program's
            yield from (value for value in held if isinstance(value, FunctionType))
            return
        names = sorted(_names_in(function.__code__))
        found = [function.__globals__.get(name, sys.modules.get(name)) for name in names]
        for value in found:  # the list grows by what is read from the program's own modules
            if isinstance(value, ModuleType) and self._is_own(value.__name__):
                inner = (vars(value).get(name) for name in names)
                found += [each for each in inner if not any(each is other for other in found)]
        yield from (*held, *found)

    def _is_own(self, name: str | None) -> bool:
        """Whether a Python module is the user's own. An installed one enters the digest by its file's size and time."""
        module = sys.modules.get(name or "")
        file = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
        if name == "__main__" or (module and file and is_own_file(file)):
            self.own_modules[str(name)] = sys.modules[str(name)]
            return True
        with suppress(OSError, TypeError):
            self._marks.append((name, os.path.getsize(file), os.path.getmtime(file)))  # type: ignore[arg-type]
        return False


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(value) for value in code.co_consts if isinstance(value, CodeType))
    return set(code.co_names).union(*inner)


def _has_no_state(value: object) -> bool:
    """Whether it is a compiled function, a descriptor or a logger, none of which changes a result."""
    is_descriptor = hasattr(type(value), "__get__") and not hasattr(value, "__dict__")
    return is_descriptor or isinstance(value, (type(len), logging.Logger)) or type(value).__module__ == "typing"
