"""Linux libraries outside the catalog, such as libstdc++. The first copy of a name to load serves the whole process."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import lru_cache
from typing import Callable, Iterable, Iterator

from . import linux
from .catalog import DRIVER
from .choose import Selection
from .folders import identity, listing
from .library import Library
from .named_tuple import NamedTuple
from .packages import Package
from .problems import Problem

Read = Callable[[str], Library]


class Need(NamedTuple):
    """A library that the file `by` names, and where the system's loader would find it unaided."""

    by: str
    name: str
    path: str | None
    searched: list[str]


def needs_of(files: Iterable[str], read: Read) -> Iterator[Need]:
    """Follows the files' needs breadth first, as the loader does. A name keeps the first copy that is found for it."""
    pending: list[tuple[str, tuple[str, ...]]] = [(path, ()) for path in files]
    found: dict[str, str] = {}
    for by, inherited in pending:
        library = read(by)
        inherited = inherited if library.runpath_first else ()  # DT_RPATH also serves what its file loads
        searched = linux.search_order(by, library._replace(runpath=(*library.runpath, *inherited)))
        for name in library.other_needs:
            if name not in found and name != DRIVER:
                for path in filter(os.path.exists, (os.path.join(folder, name) for folder in searched)):
                    found[name] = path
                    pending.append((path, (*library.runpath, *inherited) if library.runpath_first else ()))
                    break
            yield Need(by, name, found.get(name), searched)


def files_of(selection: Selection, name: str) -> list[str]:
    """Lists the files that a package loads itself, and its libraries from the catalog."""
    package = selection.survey.packages[name]
    own = () if selection.replaces_own_libraries(name) else package.self_loaded
    return list(dict.fromkeys([*package.binaries, *own, *selection.files(name).values()]))


def load_torchs_newer_copies(selection: Selection, flavour: str, torch_follows: bool) -> None:
    """Preloads torch's copy of each library that TensorRT would otherwise shadow with a copy from elsewhere.

    TensorRT's copy stays if it has every symbol version of torch's. If each has something that the other lacks, torch's
    is loaded only where `torch_follows`, so that a program without torch is unaffected.
    """
    torch, read = selection.survey.packages.get("torch"), selection.survey.read
    tensorrts = {need.name: need.path for need in needs_of(files_of(selection, flavour), read) if need.path}
    unloaded = {name: path for name, path in tensorrts.items() if not linux.loaded_as(name)}
    if not (torch and unloaded):
        return
    torchs = {need.name: need.path for need in needs_of(_entry_points(torch), read) if need.path}
    for name, own in reversed(torchs.items()):  # each before those that need it
        other = unloaded.get(name, own)
        if identity(other) != identity(own) and not read(own).defect:
            offered, rival = set(read(own).interface), set(read(other).interface)
            if offered > rival or (torch_follows and not (offered and offered <= rival)):
                with suppress(OSError):  # then torch cannot load it either
                    linux.preload(own)


def missing_versions(torch: Package, read: Read) -> Iterator[Problem]:
    """Yields a problem for each library that lacks a symbol version which torch needs of it, such as GLIBCXX_3.4.32."""
    named, loaded_as = set(), lru_cache(maxsize=None)(linux.loaded_as)  # each search covers all of LD_LIBRARY_PATH
    for need in needs_of(_entry_points(torch), read):
        wanted = [version for name, version in read(need.by).version_needs if name == need.name]
        path = (loaded_as(need.name) or need.path) if wanted else None
        lacking = [version for version in wanted if path and version not in read(path).interface]
        if path and lacking and need.name not in named and not read(path).defect:
            named.add(need.name)
            cause = f"{need.by} needs {lacking[0]} of {need.name}, which {path} lacks."
            yield Problem((), cause, _fix(need, path, lacking[0], read))


def _fix(need: Need, serving: str, version: str, read: Read) -> str:
    """Says how to get a copy that has the version: one may lie on the search path under its full name."""
    if need.path and identity(need.path) != identity(serving):
        return f"Import torch before whatever loads that copy. It then takes {need.path}."
    for folder in need.searched:
        for file in (file for file in listing(folder) if file.startswith(f"{need.name}.")):
            link = os.path.join(folder, need.name)
            if version in read(os.path.join(folder, file)).interface and not os.path.exists(link):
                return f"The link {link} to {file} is gone. Make it again, or reinstall the package that has that file."
    return f"Install a newer {need.name}, or a build of torch for this system."


def _entry_points(torch: Package) -> list[str]:
    """Lists the files that `import torch` opens: its extension, and any of its libraries that need CUDA's."""
    extensions = [name for name in listing(torch.folder) if name.startswith("_C.") and name.endswith(".so")]
    return [*(os.path.join(torch.folder, name) for name in extensions), *torch.binaries]
