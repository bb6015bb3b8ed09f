"""Finds a selection's problems: why packages were refused, and the faults that no import table shows."""

from __future__ import annotations

import ctypes
import os
import sys
from typing import Collection, Iterator, Mapping

from .. import FLAVOURS
from . import cpp_runtime, dependencies, linux, system
from .catalog import BUILDER_RESOURCE, BUILDER_RESOURCE_SINCE, DRIVER, FAMILIES, OLDEST_DRIVER, WINDOWS, numbers
from .choose import Selection
from .folders import listing
from .library import CUT_OFF, Library
from .packages import ONNX_RUNTIME, Package
from .pins import Pins, allows
from .problems import BUILDER, FORBIDDEN, PREDICTED, UNSOUND, Problem, conflict, pip, reinstall, wheel


def problems_of(selection: Selection, user: str | None) -> Iterator[Problem]:
    """Yields all that is wrong. `user` is the package that calls TensorRT: a flavour, or ONNX Runtime."""
    survey = selection.survey
    if survey.pin_fault:
        yield Problem(tuple({*FLAVOURS, *survey.packages} - {"torch"}), survey.pin_fault, "", FORBIDDEN)
    torch_is_loaded = "torch._C" in sys.modules
    for package, outcome, blocks in selection.refusals:
        # If no other package's library is loaded, the problem lies within torch, which reports it itself.
        if package.name != "torch" or "torch" not in blocks or (survey.loaded and not torch_is_loaded):
            yield conflict(package, outcome.rejected, survey.copies, survey.pins)._replace(blocks=blocks)
    for package in selection.admitted.values() if survey.pins.paths else ():
        yield from _ignored_pins(selection, package)
    if "torch" in survey.packages and not torch_is_loaded:
        yield from cpp_runtime.too_old_for(survey.packages["torch"])
    for flavour in survey.flavours:
        yield from _incomplete(survey.packages[flavour])
    if user:
        yield from damaged_files(selection, user)
        yield from _old_driver(selection, survey.packages[user])
        yield from builder_resource(selection, user)[1]


def _incomplete(package: Package) -> Iterator[Problem]:
    """Yields a problem for a flavour that a module of the user's hides, or that lacks its bindings."""
    name = package.name
    if package.hidden_by:
        cause = f"{package.hidden_by} hides the real {name} package in {package.folder}."
        yield Problem((name,), cause, f"Rename {package.hidden_by}.")
    if package.lacks_bindings:
        title = f"{name} {package.version or ''}".strip()
        cause = f"{title} in {package.folder} lacks its bindings package, {name}_bindings."
        yield Problem((name,), cause, pip(f"install {wheel(package, 'bindings')}"))


def damaged_files(selection: Selection, name: str, after_failure: bool = False) -> Iterator[Problem]:
    """Checks everything that the package loads outside the catalog, which the resolver ignores.

    A file that is not found may lie where only the system looks, so it counts only after a real failure.
    """
    package, read = selection.survey.packages[name], selection.survey.read
    files = dependencies.files_of(selection, name)
    needs = [] if WINDOWS else list(dependencies.needs_of(files, read))
    blamed = {
        flaw.name for refusal in selection.refusals for _, flaw in refusal.outcome.rejected if flaw.kind == "defect"
    }
    for path in dict.fromkeys([*files, *filter(None, (need.path for need in needs))]):
        library = read(path)
        if library.defect and os.path.normcase(os.path.basename(path)) not in blamed:
            verdict = FORBIDDEN if library.defect == CUT_OFF and not WINDOWS else PREDICTED
            yield Problem((name,), f"{path} cannot be loaded: {library.defect}.", reinstall(package, path), verdict)
        if after_failure:
            yield from _not_found(name, path, library, {need.name for need in needs if need.path})
            yield from _executable_stack(name, path, library)


def _not_found(name: str, path: str, library: Library, found: Collection[str]) -> Iterator[Problem]:
    """Yields a problem for each library outside the catalog that a file needs, and that is nowhere to be seen."""
    for needed in (needed for needed in library.other_needs if needed not in found):
        places = (os.path.join(folder, needed) for folder in system.search_order(path, library))
        if needed == DRIVER and not open_driver():
            yield Problem((name,), f"{path} needs {DRIVER}, which was not found.", "Install the NVIDIA driver.")
        elif needed != DRIVER and not any(map(os.path.exists, places)):
            fix = f"Install {needed}, or add its folder to {system.SEARCH_VARIABLE}."
            yield Problem((name,), f"{path} needs {needed}, which was not found.", fix)


def _executable_stack(blocked: str, path: str, library: Library) -> Iterator[Problem]:
    if library.has_executable_stack and linux.refuses_executable_stacks():
        cause = f"{path} asks for an executable stack, which glibc refuses from version 2.41 on."
        fix = "Start the program with GLIBC_TUNABLES=glibc.rtld.execstack=2, or install a later TensorRT."
        yield Problem((blocked,), cause, fix)


def open_driver() -> ctypes.CDLL | None:
    """Opens the driver by name, as TensorRT and torch do, unless that would mean the working folder."""
    try:
        return None if system.working_folder_offers(DRIVER) else ctypes.CDLL(DRIVER)
    except OSError:
        return None


def driver_cuda_version() -> tuple[int, int] | None:
    """Returns the newest CUDA that the driver runs. This does not start CUDA, so forking stays safe."""
    driver, version = open_driver(), ctypes.c_int()
    if not hasattr(driver, "cuDriverGetVersion") or driver.cuDriverGetVersion(ctypes.byref(version)):  # type: ignore
        return None
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def _old_driver(selection: Selection, package: Package) -> Iterator[Problem]:
    """Yields a problem if TensorRT's CUDA is too new for the driver."""
    core = selection.in_use(_family(package.name))
    cuda = core and (selection.survey.read(core.main_file).cuda or package.cuda)  # its file counts before pip's records
    driver = driver_cuda_version() if cuda else None
    if core and cuda and driver and driver[0] < cuda:
        name = core.group.family.replace("_", "-")
        wheels = [f"{name}-cu{major}{part}" for major in (cuda, driver[0]) for part in ("", "-libs", "-bindings")]
        yield Problem(
            (package.name,),
            f"{core.main_file} is the CUDA {cuda} build, which needs driver "
            f"{OLDEST_DRIVER.get(cuda, 'for that CUDA')} or later. "
            f"This driver runs CUDA {driver[0]}.{driver[1]} at most.",
            f"Update the driver, or: {pip(' '.join(['uninstall', name, *wheels]))}\n"
            f"     and then: {pip(f'install {name}-cu{driver[0]}')}",
            UNSOUND,
        )


def builder_resource(selection: Selection, name: str) -> tuple[str | None, list[Problem]]:
    """Returns the folder that holds the library which `Builder()` opens by name, and why it will not be found."""
    survey = selection.survey
    core = selection.in_use("tensorrt") if _family(name) == "tensorrt" and name in selection.admitted else None
    version = core and (survey.version(core) or (survey.packages[name].version if name in FLAVOURS else None))
    if not core or numbers(version) < BUILDER_RESOURCE_SINCE:
        return None, []
    folder = next((place for place in (core.folder, *survey.folders) if survey.can_build(place, version)), None)
    if not folder:
        cause = f"TensorRT {version} in {core.folder} has no {BUILDER_RESOURCE} library, so it cannot build engines."
        return None, [Problem((BUILDER,), cause, "Reinstall TensorRT whole, or pin a complete install.")]
    folder = os.path.realpath(folder)
    if WINDOWS or folder in map(os.path.realpath, system.search_order(core.main_file, survey.read(core.main_file))):
        names = [] if WINDOWS or not linux.refuses_executable_stacks() else listing(folder)
        paths = (os.path.join(folder, name) for name in names if BUILDER_RESOURCE in name)
        return folder, [problem for path in paths for problem in _executable_stack(BUILDER, path, survey.read(path))][
            :1
        ]
    cause = (
        f"TensorRT opens lib{BUILDER_RESOURCE} by name, and {folder} was not on LD_LIBRARY_PATH when this process "
        "started. Its SONAME differs from its file name, so loading it first does not help."
    )
    return folder, [Problem((BUILDER,), cause, "Start the program with: trtsafe run YOUR_SCRIPT.py")]


def _family(name: str) -> str:
    return "tensorrt" if name == ONNX_RUNTIME else name


def _ignored_pins(selection: Selection, package: Package) -> Iterator[Problem]:
    """Yields a problem for each pin that one of the package's libraries does not come from."""
    pins, is_torch = selection.survey.pins, package.name == "torch"
    blocks = FLAVOURS if is_torch else (package.name,)
    for copy in selection.copies_for(package.name, optional=is_torch):
        family = FAMILIES[copy.group.family]
        pin = pins.paths.get(family.pin)
        allowed = list(map(os.path.normcase, pin.folders)) if pin else []
        strays = [path for path in copy.files.values() if os.path.normcase(os.path.dirname(path)) not in allowed]
        if not pin or not strays:
            continue
        pinned = [
            other.group for found in selection.survey.copies.values() for other in found if other.folder in pin.folders
        ]
        offered = [group for group in pinned if group.family == copy.group.family]
        what = f"{pin.source} pins {family.pin} to {pin.path}"
        if copy.group in offered:
            fix = "Make `import trtsafe` and the pin the program's first lines."
            yield Problem(blocks, f"{what}, but {strays[0]} is already loaded.", fix, FORBIDDEN)
        # CUDA comes in parts, so its pin may hold only some families.
        elif not is_torch and (offered or family.pin != "cuda"):
            cause = f"{what}, which holds {', '.join(map(str, offered or pinned))}. {package.name} needs {copy.group}."
            yield Problem(blocks, cause, f"Pin an install of {copy.group}, or remove the pin.", FORBIDDEN)


def drift(pins: Pins, versions: Mapping[str, str | None]) -> Iterator[Problem]:
    """Yields a problem for each version that `[versions]` does not allow."""
    for key, specifier in pins.versions.items():
        if not allows(specifier, versions.get(key)):
            found = versions.get(key) or (
                "of a version that its files do not tell" if key in versions else "not in use"
            )
            yield Problem(
                (*FLAVOURS, ONNX_RUNTIME),
                f'Drift: {pins.file} asks for {key} "{specifier}", but {key} is {found}.',
                "Install that version, or accept this one with: trtsafe pin",
                FORBIDDEN,
            )
