"""Faults that no import table shows."""

from __future__ import annotations

import ctypes
import os
from typing import Iterable, Iterator, Mapping, Sequence

from .. import FLAVOURS
from . import system
from .binaries import read
from .catalog import BUILDER_RESOURCE, BUILDER_RESOURCE_SINCE, DRIVER, FAMILIES, OLDEST_DRIVER, WINDOWS, Group, numbers
from .discover import Copy
from .folders import listing
from .packages import Package
from .pins import Pins, allows
from .problems import BUILDER, Problem


def open_driver() -> ctypes.CDLL | None:
    """By name, as TensorRT and torch find it, unless that would mean the working folder."""
    entries = os.environ.get("LD_LIBRARY_PATH", "/").split(":")
    if not WINDOWS and any(
        not os.path.isabs(entry) and os.path.exists(os.path.join(entry, DRIVER)) for entry in entries
    ):
        return None
    try:
        return ctypes.CDLL(DRIVER)
    except OSError:
        return None


def driver_cuda_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver runs. This does not start CUDA, so forking stays safe."""
    driver, version = open_driver(), ctypes.c_int()
    if not hasattr(driver, "cuDriverGetVersion") or driver.cuDriverGetVersion(ctypes.byref(version)):  # type: ignore
        return None
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def old_driver(package: Package) -> Iterator[Problem]:
    driver = driver_cuda_version() if package.cuda else None
    if package.cuda and driver and driver[0] < package.cuda:
        name = package.name.replace("_", "-")
        wrong = " ".join([name, *(f"{name}-cu{package.cuda}{part}" for part in ("", "-libs", "-bindings"))])
        yield Problem(
            (package.name,),
            f"{package.name} in {package.folder} is the CUDA {package.cuda} build, which needs driver "
            f"{OLDEST_DRIVER.get(package.cuda, 'for that CUDA')} or later. "
            f"This driver runs CUDA {driver[0]}.{driver[1]} at most.",
            f"Update the driver, or: pip uninstall {wrong}\n     and then: pip install {name}-cu{driver[0]}",
        )


def old_cpp_runtime(torch: Package) -> Iterator[Problem]:
    """torch 2.9 is built with a compiler whose mutexes crash in older runtimes, as WinError 1114."""
    if not WINDOWS or numbers(torch.version) < (2, 9):
        return
    name = "msvcp140.dll"
    loaded = [path for path in system.loaded_files() if os.path.basename(path).lower() == name]
    folders = (*torch.own_folders, *system.system_folders())
    path = next(filter(os.path.isfile, [*loaded, *(os.path.join(folder, name) for folder in folders)]), None)
    version = read(path).version if path else None
    if version and numbers(version) < (14, 40):
        fix = "Install the current Microsoft Visual C++ Redistributable (x64)."
        if os.path.basename(os.path.dirname(str(path))).lower() != "system32":
            fix = "Update the package that brought this copy" + (", or import torch before it." if loaded else ".")
        cause = f"{path} is version {version}, and torch {torch.version} needs 14.40 or later (WinError 1114)."
        yield Problem(("torch",), cause, fix)


def holds_builder_resource(folder: str, version: str | None) -> bool:
    major = ".".join(map(str, numbers(version)[:1]))
    names = (name.lower() for name in listing(folder) if BUILDER_RESOURCE in name.lower())
    if WINDOWS:
        ending = f"_{major}.dll" if numbers(version) >= (10,) else "resource.dll"
        return any(name.endswith(ending) for name in names)
    wanted = ".so." + ".".join(map(str, numbers(version)[:2]))
    return any(wanted in name for name in names)


def builder_resource(
    package: Package, core: Copy, version: str | None, folders: Iterable[str]
) -> tuple[str | None, Problem | None]:
    """The folder that holds the library which `Builder()` opens by name, or why it will not be found."""
    if package.name != "tensorrt" or numbers(version) < BUILDER_RESOURCE_SINCE:
        return None, None
    folder = next((place for place in (core.folder, *folders) if holds_builder_resource(place, version)), None)
    if not folder:
        cause = f"TensorRT {version} in {core.folder} has no {BUILDER_RESOURCE} library, so it cannot build engines."
        return None, Problem((BUILDER,), cause, "Reinstall TensorRT whole, or pin a complete install.")
    folder = os.path.realpath(folder)
    if system.reachable_by_name(folder, read(core.files[min(core.files, key=len)]).runpath):
        return folder, None
    return folder, Problem(
        (BUILDER,),
        f"TensorRT opens lib{BUILDER_RESOURCE} by name, and {folder} was not on LD_LIBRARY_PATH when this process "
        "started. Its SONAME differs from its file name, so loading it first does not help.",
        "Start the program with: trtsafe run YOUR_SCRIPT.py",
    )


def ignored_pins(
    package: Package, needed: Iterable[Copy], copies: Mapping[Group, Sequence[Copy]], pins: Pins
) -> Iterator[Problem]:
    for copy in needed:
        family = FAMILIES[copy.group.family]
        pin = pins.paths.get(family.pin)
        if not pin or os.path.normcase(copy.folder) in map(os.path.normcase, pin.folders):
            continue
        pinned = [other.group for found in copies.values() for other in found if other.folder in pin.folders]
        offered = [group for group in pinned if group.family == copy.group.family]
        what = f"{pin.source} pins {family.pin} to {pin.path}"
        if copy.group in offered:
            cause = f"{what}, but {next(iter(copy.files.values()))} is already loaded."
            yield Problem((package.name,), cause, "Make `import trtsafe` and the pin the program's first lines.")
        # CUDA comes in parts, so its pin may hold only some families.
        elif package.name != "torch" and (offered or family.pin != "cuda"):
            cause = f"{what}, which holds {', '.join(map(str, offered or pinned))}. {package.name} needs {copy.group}."
            yield Problem((package.name,), cause, f"Pin an install of {copy.group}, or remove the pin.")


def drift(pins: Pins, versions: Mapping[str, str | None]) -> Iterator[Problem]:
    for key, specifier in pins.versions.items():
        if not allows(specifier, versions.get(key)):
            found = versions.get(key) or (
                "of a version that its files do not tell" if key in versions else "not in use"
            )
            yield Problem(
                FLAVOURS,
                f'Drift: {pins.file} asks for {key} "{specifier}", but {key} is {found}.',
                "Install that version, or accept this one with: trtsafe pin",
            )
