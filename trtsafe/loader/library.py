"""What is known of one library file without loading it."""

from __future__ import annotations

from typing import Iterable, NamedTuple


class Demand(NamedTuple):
    """`by` needs the files `names`, and `symbols` from them."""

    by: str
    names: tuple[str, ...]
    symbols: tuple[str, ...] = ()
    optional: bool = False
    version: str | None = None  # this version, or a later one with the same major
    guessed: bool = False  # a symbol may come from elsewhere, so it counts only if some copy exports it


class Library(NamedTuple):
    demands: tuple[Demand, ...] = ()  # only those on libraries in the catalog
    exports: frozenset[str] = frozenset()
    version: str | None = None
    soname: str | None = None
    runpath: tuple[str, ...] = ()
    needs_driver: bool = False
    defect: str | None = None  # why it cannot be loaded


class Defect(Exception):
    """The file is no library that this process can load."""


def tensorrt_version(exports: Iterable[str]) -> str | None:
    """TensorRT exports its version as a name, such as `tensorrt_version_8_6_0_12`."""
    prefix = "tensorrt_version_"
    return next((name[len(prefix) :].replace("_", ".") for name in exports if name.startswith(prefix)), None)
