"""Linux's side of loading. `windows` has the same names."""

from __future__ import annotations

import ctypes
import os
from contextlib import nullcontext
from typing import ContextManager, Iterator, Sequence

from .folders import absolute_entries, children, text_of

SEARCH_VARIABLE = "LD_LIBRARY_PATH"


class _Module(ctypes.Structure):
    _fields_ = (("address", ctypes.c_void_p), ("path", ctypes.c_char_p))


def loaded_files() -> list[str]:
    """In load order: among equal names, the first one serves."""
    paths: list[str] = []

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(_Module), ctypes.c_size_t, ctypes.c_void_p)
    def visit(module: ctypes._Pointer[_Module], size: int, data: int) -> int:
        paths.append(os.fsdecode(module.contents.path or b""))
        return 0

    # PyDLL keeps the GIL. Taking it back under the loader's lock deadlocks with a thread that imports.
    ctypes.PyDLL(None).dl_iterate_phdr(visit, None)
    return paths


def default_roots() -> Iterator[str]:
    yield "/usr/local/cuda"
    for parent in ("/usr/local", "/opt", "/opt/nvidia"):
        for start in ("cuda", "cudnn", "tensorrt"):
            yield from children(parent, start)
    yield "/usr/lib/cuda"


def system_folders() -> list[str]:
    """Where the loader looks unasked: Debian's packages, Jetson and WSL are all here."""
    configured = "\n".join(map(text_of, ["/etc/ld.so.conf", *sorted(children("/etc/ld.so.conf.d"))]))
    multiarch = f"/usr/lib/{os.uname().machine}-linux-gnu"
    listed = [line.strip() for line in configured.splitlines() if line.startswith("/")]
    return [*listed, multiarch, "/usr/lib64", "/usr/lib", f"{multiarch}/tegra", "/usr/lib/wsl/lib"]


def reachable_by_name(folder: str, runpath: Sequence[str]) -> bool:
    """Whether a library with this run path can open a file in `folder` by its bare name."""
    # The loader read the variable when the process started; later changes mean nothing to it.
    started_with = dict(item.partition("=")[::2] for item in text_of("/proc/self/environ").split("\0"))
    searched = [*runpath, *absolute_entries(started_with.get(SEARCH_VARIABLE, "")), *system_folders()]
    return folder in map(os.path.realpath, searched)


def add_folders(folders: Sequence[str]) -> None:
    """Nothing to do: a running process cannot change where the loader looks."""


def preload(path: str) -> ctypes.CDLL:
    """From now on this file serves its SONAME, whatever any run path says."""
    return ctypes.CDLL(path, mode=os.RTLD_LOCAL)


def importing_tensorrt(folders: Sequence[str]) -> ContextManager[None]:
    return nullcontext()


def owned_by_another_user(path: str) -> bool:
    return bool({os.lstat(path).st_uid, os.stat(path).st_uid} - {0, os.geteuid()})
