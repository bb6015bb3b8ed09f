"""Finds every copy of each library, best place first."""

from __future__ import annotations

import os
import re
import sys
from typing import Callable, Iterable, Iterator

from .. import FLAVOURS
from . import system
from .binaries import read
from .catalog import BUILDER_RESOURCE, FAMILIES, NAME_STARTS, WINDOWS, Group, group_of, normal, numbers
from .folders import (
    absolute_entries,
    children,
    distributions,
    from_variables,
    identity,
    libraries_in,
    library_folders,
    listing,
    modules_in,
    text_of,
)
from .library import Library
from .named_tuple import NamedTuple
from .packages import Package
from .pins import Pins

SYSTEM, CONDA = "a system folder", "the conda environment"
_ROOT_VARIABLES = (
    *("TENSORRT_ROOT", "TENSORRT_HOME", "TENSORRT_PATH", "TRT_ROOT", "TRT_LIBPATH"),
    *("CUDNN_PATH", "CUDNN_HOME", "CUDA_PATH", "CUDA_HOME", "CUDA_ROOT"),
)


class Copy(NamedTuple):
    """One folder's files of one group."""

    group: Group
    folder: str
    files: dict[str, str]
    origin: str
    loaded: frozenset[str] = frozenset()  # the names among `files` that the process already holds

    @property
    def main_file(self) -> str:
        return self.files[min(self.files, key=len)]


def search_folders(packages: Iterable[Package], pins: Pins) -> Iterator[tuple[str, str]]:
    """Yields each folder with the reason that it is searched. docs/loading.md lists this order."""
    for pin in pins.paths.values():
        yield from ((folder, f"pinned by {pin.source}") for folder in pin.folders)
    sites = []
    for package in packages:
        sites.append(os.path.dirname(package.folder))
        yield from ((folder, f"{package.name}'s own") for folder in package.own_folders)
    if getattr(sys, "frozen", False):
        bundle = getattr(sys, "_MEIPASS", os.path.dirname(sys.executable))
        sites.append(bundle)
        yield from _installs([bundle, os.path.dirname(sys.executable)], "the application's bundle")
    # Python puts the working folder, or the script's, first on its path.
    others = (entry for entry in sys.path[1:] if os.path.isabs(entry) and _has_wheels(entry))
    sites += [entry for entry in others if identity(entry) != identity(".")]
    for site in dict.fromkeys(sites):
        wheels = children(os.path.join(site, "nvidia")) if "nvidia" in modules_in(site) else []
        yield from _installs(wheels, "a pip wheel")
        yield from ((folder, "a pip wheel") for folder in children(site, "tensorrt") if folder.endswith("_libs"))
    prefixes = (sys.prefix, sys.base_prefix, *(folder for folder, _ in from_variables("CONDA_PREFIX")))
    yield from _installs(
        [root for root in dict.fromkeys(prefixes) if os.path.isdir(os.path.join(root, "conda-meta"))], CONDA
    )
    for entry in absolute_entries(os.environ.get(system.SEARCH_VARIABLE, "")):
        yield entry, f"on {system.SEARCH_VARIABLE}"
    side_by_side = sorted((name for name in os.environ if name.startswith("CUDA_PATH_V")), reverse=True)
    for root, name in from_variables(*_ROOT_VARIABLES, *side_by_side):
        yield from _installs([root], name)
    for entry in absolute_entries(os.environ.get("PATH", "")):
        root = os.path.dirname(os.path.normpath(entry))
        if os.path.basename(root).lower().startswith(("cuda", "cudnn", "tensorrt")):
            yield from _installs([root], "an install on PATH")
    yield from ((folder, SYSTEM) for folder in system.system_folders())
    yield from _installs(system.default_roots(), "a default install folder")


def _has_wheels(site: str) -> bool:
    return not modules_in(site).isdisjoint(("nvidia", *(f"{flavour}_libs" for flavour in FLAVOURS)))


def _installs(roots: Iterable[str], origin: str) -> Iterator[tuple[str, str]]:
    return ((folder, origin) for root in roots for folder in library_folders(root))


def find_copies(folders: Iterable[tuple[str, str]]) -> dict[Group, list[Copy]]:
    """Lists each group's copies, in the folders' order."""
    copies: dict[Group, list[Copy]] = {}
    seen = set()
    for folder, origin in folders:
        files = libraries_in(folder)
        real = os.path.realpath(folder) if files else ""
        # The toolkit's `stubs` folder is for linking only.
        if not files or os.path.normcase(real) in seen or os.path.basename(real) == "stubs":
            continue
        seen.add(os.path.normcase(real))
        for group, members in _by_group(files).items():
            members = {name: os.path.join(real, os.path.basename(path)) for name, path in members.items()}
            copies.setdefault(group, []).append(Copy(group, real, members, origin))
    return copies


def _by_group(files: dict[str, str]) -> dict[Group, dict[str, str]]:
    groups: dict[Group, dict[str, str]] = {}
    for name, path in files.items():
        group = group_of(name)
        if group:
            groups.setdefault(group, {})[name] = path
    return groups


def loaded_copies() -> dict[Group, Copy]:
    """Returns what the process holds of each group, with the files that lie beside it."""
    files: dict[str, str] = {}
    for path in system.loaded_files():
        folder, name = os.path.split(path)
        if normal(name).startswith(NAME_STARTS):
            path = os.path.join(os.path.realpath(folder), name)
            files.setdefault(normal(name) if WINDOWS else read(path).soname or name, path)
    copies = {}
    for group, held in _by_group(files).items():
        folder = os.path.dirname(next(iter(held.values())))
        beside = _by_group(libraries_in(folder)).get(group, {})
        copies[group] = Copy(group, folder, {**beside, **held}, "already loaded", frozenset(held))
    return copies


def version_of(copy: Copy, read: Callable[[str], Library]) -> str | None:
    """Reads a copy's version from its files, or else from the wheel or the headers that they came with."""
    version = read(copy.main_file).version
    if version:
        return version
    site, wheel = os.path.split(copy.folder)
    if wheel.endswith("_libs"):
        records = distributions(site, wheel)
    else:
        site = copy.folder.rpartition(f"{os.sep}nvidia{os.sep}")[0]
        name = FAMILIES[copy.group.family].wheel.replace("-", "_")
        records = distributions(site, name) if site and name else []
    if len(records) > 1:  # wheels for two CUDA versions
        records = [record for record in records if record.version.startswith(copy.group.tag[:2])]
    if records:
        return records[0].version
    if copy.group.family == "cudnn":
        header = text_of(os.path.join(os.path.dirname(copy.folder), "include", "cudnn_version.h"))
        parts = re.findall(r"#define CUDNN_(?:MAJOR|MINOR|PATCHLEVEL) +(\d+)", header)
        return ".".join(parts) if parts[:1] == [copy.group.tag] else None
    return None


def holds_builder_resource(folder: str, version: str | None) -> bool:
    """Whether a folder has the library that this version's builder opens."""
    major = ".".join(map(str, numbers(version)[:1]))
    names = (name.lower() for name in listing(folder) if BUILDER_RESOURCE in name.lower())
    if WINDOWS:
        ending = f"_{major}.dll" if numbers(version) >= (10,) else "resource.dll"
        return any(name.endswith(ending) for name in names)
    wanted = ".so." + ".".join(map(str, numbers(version)[:2]))
    return any(wanted in name for name in names)
