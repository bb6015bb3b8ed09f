"""Tells the user's own code from installed code, and describes it identically in any process of one Python."""

from __future__ import annotations

import glob
import os
import site
import sys
import sysconfig
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any, Iterable

from . import objects

_PACKAGE = __name__.partition(".")[0]


def is_own_file(file: str) -> bool:
    """Whether code is the program's own: typed at a prompt, or in a Python file that is not installed."""
    if file.startswith("<"):
        return not file.startswith(("<frozen", "<string>")) or (file == "<string>" and sys.argv[:1] == ["-c"])
    return not file.endswith((".so", ".pyd")) and not _real(file).startswith(_installed_folders())


@lru_cache(maxsize=4096)
def _real(file: str) -> str:
    return os.path.normcase(os.path.abspath(file))


@lru_cache(maxsize=None)
def _installed_folders() -> tuple[str, ...]:
    standard = [sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib")]
    on_path = [entry for entry in sys.path if entry and glob.glob(os.path.join(glob.escape(entry), "*.dist-info"))]
    ours = [os.path.dirname(str(sys.modules[name].__file__)) for name in (_PACKAGE, "torch", "numpy")]
    return tuple(_real(folder) + os.sep for folder in (*standard, *on_path, *ours, site.getusersitepackages()))


def own_classes(kinds: Iterable[type]) -> list[type]:
    """Lists the program's own among these classes and their bases."""
    bases = dict.fromkeys(base for kind in dict.fromkeys(kinds) for base in kind.__mro__)
    files = (getattr(sys.modules.get(base.__module__), "__file__", None) for base in bases)
    return [base for base, file in zip(bases, files) if base.__module__ == "__main__" or (file and is_own_file(file))]


def class_members(table: dict[str, Any]) -> dict[str, Any]:
    """Returns a class's attributes without Python's own, some of which appear only once they are accessed."""
    return {
        name: member
        for name, member in table.items()
        if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))
    }


def mark_of(member: Any, above: tuple[int, ...] = ()) -> object:
    """Describes a class's attribute. What is neither code nor plain data is known only by its address."""
    if isinstance(member, (*objects.VALUES, type)) or id(member) in above:
        return None if id(member) in above else member
    if isinstance(member, (property, staticmethod, classmethod)):
        return mark_of(member.fget if isinstance(member, property) else member.__func__, above)
    if isinstance(member, FunctionType):
        held = [content for cell in member.__closure__ or () for _, content in objects.members(cell)]
        plain = [each for each in held if isinstance(each, (*objects.VALUES, tuple, FunctionType))]
        return code_mark(member.__code__), mark_of((member.__defaults__, *plain), (*above, id(member)))
    if type(member) in (dict, list, set, tuple, frozenset):
        return [(key, mark_of(item, (*above, id(member)))) for key, item in objects.members(member)]
    return type(member) if hasattr(type(member), "__get__") else f"{type(member)} at {id(member):#x}"


def code_mark(code: CodeType) -> object:
    """Returns a function's bytecode, names and constants."""

    def mark(value: object) -> object:
        if isinstance(value, frozenset):  # whose order differs between processes
            return sorted(map(repr, value))
        return code_mark(value) if isinstance(value, CodeType) else value

    return code.co_code, code.co_names, list(map(mark, code.co_consts))
