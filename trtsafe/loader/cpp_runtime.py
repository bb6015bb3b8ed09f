"""Microsoft's C++ runtime. The first copy to load serves the whole process, and torch needs a recent one."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Iterable, Iterator

from . import packages, system
from .binaries import read
from .catalog import WINDOWS, numbers
from .folders import listing
from .packages import Package
from .problems import Problem

_MAIN = "msvcp140.dll"
_PARTS = ("vcruntime140_1.dll", _MAIN, "msvcp140_1.dll", "msvcp140_2.dll")


def prefer_newer_than_that_of(module: str) -> None:
    """Loads a newer copy than the one that a package brings, for torch's sake. Any newer one serves it too."""
    torch, spec = packages.find("torch"), packages.find(module)
    if not (torch and spec) or _loaded():
        return
    home = os.path.dirname(spec.origin)
    own = _newest([home, *(os.path.join(home, entry, "bin") for entry in listing(home) if entry.startswith("Qt"))])
    best = _newest([os.path.join(os.path.dirname(torch.origin), "lib"), *system.system_folders()])
    if own and best and _version(best) > _version(own):
        for part in (os.path.join(os.path.dirname(best), name) for name in _PARTS):
            with suppress(OSError):  # then the package's own serves, as it would have
                system.preload(part)


def too_old_for(torch: Package) -> Iterator[Problem]:
    """Yields a problem if the runtime is too old for torch 2.9, whose mutexes then crash as WinError 1114."""
    if not WINDOWS or numbers(torch.version) < (2, 9):
        return
    loaded = _loaded()
    path = next(iter([*loaded, *_copies((*torch.own_folders, *system.system_folders()))]), None)
    if path and () < _version(path) < (14, 40):
        fix = "Install the current Microsoft Visual C++ Redistributable (x64)."
        if os.path.basename(os.path.dirname(path)).lower() != "system32":
            fix = "Update the package that brought this copy" + (", or import torch before it." if loaded else ".")
        cause = (
            f"{path} is version {read(path).version}, and torch {torch.version} needs 14.40 or later (WinError 1114)."
        )
        yield Problem(("torch",), cause, fix)


def _loaded() -> list[str]:
    return [path for path in system.loaded_files() if os.path.basename(path).lower() == _MAIN]


def _copies(folders: Iterable[str]) -> list[str]:
    return list(filter(os.path.isfile, (os.path.join(folder, _MAIN) for folder in folders)))


def _newest(folders: Iterable[str]) -> str | None:
    return max(_copies(folders), key=_version, default=None)


def _version(path: str) -> tuple[int, ...]:
    return numbers(read(path).version)
