"""The Linux-specific part of loading. `windows` has the same functions, as far as they apply there."""

from __future__ import annotations

import ctypes
import os
from contextlib import nullcontext, suppress
from functools import lru_cache
from typing import ContextManager, Iterator, Sequence

from .catalog import NAME_STARTS, group_of, numbers
from .folders import absolute_entries, children, means_working_folder, text_of
from .library import Library

SEARCH_VARIABLE = "LD_LIBRARY_PATH"


def loaded_files() -> list[str]:
    """Returns the catalog's loaded libraries. Among equal names, the first one serves.

    The kernel's list is used, since `dl_iterate_phdr` would run Python under the loader's lock, and can deadlock.
    """
    files = dict.fromkeys(line[line.find("/") :] for line in text_of("/proc/self/maps").split("\n") if ".so" in line)
    mapped = [path for path in files if os.path.basename(path).startswith(NAME_STARTS)]
    sonames = [".".join(os.path.basename(path).split()[0].split(".")[:parts]) for path in mapped for parts in (3, 4)]
    names = [*filter(group_of, sonames), *mapped]
    return list(dict.fromkeys(filter(None, map(loaded_as, dict.fromkeys(names)))))


def loaded_as(name: str) -> str | None:
    """Returns the path of the loaded file that serves a name."""
    try:
        handle = ctypes.CDLL(name, mode=os.RTLD_NOLOAD)._handle
    except OSError:
        return None
    # A handle is a `link_map`, whose second field is the path that the file was opened by.
    return os.fsdecode(ctypes.c_char_p.from_address(handle + ctypes.sizeof(ctypes.c_void_p)).value or b"")


def default_roots() -> Iterator[str]:
    yield "/usr/local/cuda"
    for parent in ("/usr/local", "/opt", "/opt/nvidia"):
        for start in ("cuda", "cudnn", "tensorrt"):
            yield from children(parent, start)
    yield "/usr/lib/cuda"


@lru_cache(maxsize=None)
def system_folders() -> list[str]:
    """Lists where the loader looks unasked: Debian's packages, Jetson and WSL are all here."""
    configured = "\n".join(map(text_of, ["/etc/ld.so.conf", *sorted(children("/etc/ld.so.conf.d"))]))
    multiarch = f"/usr/lib/{os.uname().machine}-linux-gnu"
    listed = [line.strip() for line in configured.splitlines() if line.startswith("/")]
    folders = [*listed, multiarch, "/usr/lib64", "/usr/lib", f"{multiarch}/tegra", "/usr/lib/wsl/lib"]
    merged = os.path.islink("/lib")  # then each of these large folders has two names
    return list(dict.fromkeys(f"/usr{folder}" if merged and folder[:5] == "/lib/" else folder for folder in folders))


@lru_cache(maxsize=None)
def _path_at_start() -> str:
    """Returns the search path as the loader read it when the process started. Later changes mean nothing to it."""
    return dict(item.partition("=")[::2] for item in text_of("/proc/self/environ").split("\0")).get(SEARCH_VARIABLE, "")


def search_order(path: str, library: Library) -> list[str]:
    """Lists where the system's loader looks, unaided, for what this library needs."""
    listed = absolute_entries(_path_at_start())
    return [*((*library.runpath, *listed) if library.runpath_first else (*listed, *library.runpath)), *system_folders()]


def working_folder_offers(name: str) -> bool:
    """Whether asking for this name might load it from the working folder."""
    entries = (os.environ.get(SEARCH_VARIABLE) or "/").split(":")
    return any(map(means_working_folder, entries)) and os.path.exists(name)


def add_folders(folders: Sequence[str]) -> None:
    """Does nothing: a running process cannot change where the loader looks."""


def preload(path: str) -> ctypes.CDLL:
    """Loads a file, which from now on serves its SONAME, whatever any run path says."""
    return ctypes.CDLL(path, mode=os.RTLD_LOCAL)


def refuses_executable_stacks() -> bool:
    """Whether a library that asks for one fails to load. From glibc 2.41 on, the stack has to be so from the start."""
    stack = next((line for line in text_of("/proc/self/maps").splitlines() if line.endswith("[stack]")), "")
    return " rw-p " in stack and numbers(_glibc_version()) >= (2, 41)


def _glibc_version() -> str:
    with suppress(OSError, ValueError):  # another C library
        return (os.confstr("CS_GNU_LIBC_VERSION") or "").rpartition(" ")[2]
    return ""


def importing_tensorrt(folders: Sequence[str]) -> ContextManager[None]:
    return nullcontext()


def owned_by_another_user(path: str) -> bool:
    return bool({os.lstat(path).st_uid, os.stat(path).st_uid} - {0, os.geteuid()})
