"""What is known of one library file without loading it."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Iterable, Iterator

from .named_tuple import NamedTuple

if TYPE_CHECKING:
    import mmap

CUT_OFF = "it is cut off"  # Linux maps such a file all the same, and the process dies of SIGBUS


class Demand(NamedTuple):
    """A dependency of the file `by` on the files `names`, and on `symbols` from them."""

    by: str
    names: tuple[str, ...]
    symbols: tuple[str, ...] = ()
    optional: bool = False
    version: str | None = None  # this version, or a later one with the same major
    guessed: bool = False  # a symbol may come from elsewhere, so it counts only if some copy exports it


class Exports(str):
    """Sorted names in one string, as building sets of them would take longer than all else in a warm start."""

    @classmethod
    def of(cls, names: Iterable[str]) -> Exports:
        return cls(" ".join(["", *sorted(names), ""]))

    def __iter__(self) -> Iterator[str]:
        return iter(self.split())

    @lru_cache(maxsize=256)  # noqa: B019 (each package's admission asks again)
    def issuperset(self, names: tuple[str, ...]) -> bool:
        place = 0
        return all((place := self.find(f" {name} ", place)) >= 0 for name in sorted(names))


class Library(NamedTuple):
    """One file's imports, exports and version."""

    demands: tuple[Demand, ...] = ()  # only those on libraries in the catalog
    exports: Exports = Exports()
    version: str | None = None
    soname: str | None = None
    runpath: tuple[str, ...] = ()
    runpath_first: bool = False  # DT_RPATH comes before LD_LIBRARY_PATH, and DT_RUNPATH after it
    other_needs: tuple[str, ...] = ()  # outside the catalog and the C library
    cuda: int | None = None  # the CUDA major version that a TensorRT was built for
    interface: tuple[str, ...] = ()  # its symbol versions; without those, its exports if they are few
    version_needs: tuple[tuple[str, str], ...] = ()  # each a name in `other_needs`, and a symbol version
    has_executable_stack: bool = False
    defect: str | None = None  # why it cannot be loaded


class Defect(Exception):
    """The file is no library that this process can load."""


def tensorrt_version(exports: Iterable[str]) -> str | None:
    """Reads the version that TensorRT exports as a name, such as `tensorrt_version_8_6_0_12`."""
    prefix = "tensorrt_version_"
    return next((name[len(prefix) :].replace("_", ".") for name in exports if name.startswith(prefix)), None)


def built_for_cuda(data: mmap.mmap, start: int, size: int, nvrtc: bytes) -> int | None:
    """Reads TensorRT's CUDA major version from the name of the NVRTC that it would open. It links CUDA statically."""
    majors, end = set(), start + size
    while (found := data.find(nvrtc, start, end)) >= 0:
        start = found + len(nvrtc)
        majors.add(data[start : start + 2])
    known = [int(major) for major in majors if major.isdigit()]
    return known[0] if len(known) == 1 else None
