"""Applies a selection to this process, and to the environment that its children inherit."""

from __future__ import annotations

import ctypes
import json
import os
import sys
from contextlib import suppress
from typing import Iterator

from .. import FLAVOURS
from . import discover, pins, survey, system
from .catalog import WINDOWS, group_of, numbers
from .checks import builder_resource, damaged_files
from .choose import Selection
from .packages import ONNX_RUNTIME
from .problems import UNSOUND, Problem, pip, reinstall, wheel


def load_for(selection: Selection, name: str) -> list[Problem]:
    """Preloads a package's libraries, and returns the problems. The package may still load in a way of its own."""
    copies = selection.copies_for(name)
    for copy in copies:
        survey.preloaded.setdefault((copy.group, copy.folder), copy.origin)
    if name not in FLAVOURS:
        # These load their own, unless another copy could get in the way. ONNX Runtime may never need them at all.
        contested = {group for group, found in selection.survey.copies.items() if found[1:] and name != ONNX_RUNTIME}
        copies = [copy for copy in copies if copy.group in contested or not selection.found_unaided(name, copy)]
    if copies:
        system.add_folders(folders_for(selection, name))
    groups = {copy.group for copy in copies}
    problems: list[Problem] = []
    for member, path in _dependencies_first(selection, name):
        try:
            if group_of(member) in groups:
                problems += _older_than_bindings(selection, name, path, system.preload(path))
        except OSError as error:
            if member in selection.files(name, optional=False):
                fix = reinstall(selection.admitted[name], path)
                unexplained = Problem((name,), f"{path} could not be loaded: {error}", fix)
                return list(damaged_files(selection, name, after_failure=True)) or [unexplained]
    return problems


def folders_for(selection: Selection, name: str) -> list[str]:
    chosen = [copy.folder for copy in selection.copies_for(name)]
    pinned = [folder for pin in selection.survey.pins.paths.values() for folder in pin.folders]
    for_tensorrt = (*selection.outcome.path_order,) if name in FLAVOURS else ()
    return list(dict.fromkeys(filter(None, (*for_tensorrt, *chosen, builder_resource(selection, name)[0], *pinned))))


def _dependencies_first(selection: Selection, package: str) -> Iterator[tuple[str, str]]:
    """Yields a package's libraries, each after those that it needs. Else the system might find another copy."""
    pending = dict(selection.files(package))

    def visit(name: str) -> Iterator[tuple[str, str]]:
        path = pending.pop(name, None)
        if path:
            for demand in selection.survey.read(path).demands:
                for needed in demand.names:
                    yield from visit(needed)
            yield name, path

    for name in list(pending):
        yield from visit(name)


def _older_than_bindings(selection: Selection, name: str, path: str, library: ctypes.CDLL) -> Iterator[Problem]:
    """Yields a problem if a loaded TensorRT is older than its bindings. Some builds tell only once loaded."""
    package, core = selection.admitted[name], selection.in_use(name)
    if not core or path != core.main_file or selection.survey.read(path).version:
        return
    packed = library.getInferLibVersion() if hasattr(library, "getInferLibVersion") else 0
    major, rest = divmod(packed, 10000 if packed >= 10000 else 1000)
    have, want = (major, *divmod(rest, 100)), numbers(package.version)[:3]
    if want and major == want[0] and have < want:
        cause = f"{path} is version {'.'.join(map(str, have))}, but the Python bindings are {package.version}."
        yield Problem((name,), cause, pip(f"install {wheel(package, 'libs')}"), UNSOUND)


def export_to_children(selection: Selection) -> None:
    """Puts the pins and the choice into the environment, so that child processes load the same."""
    pinned, flavours = selection.survey.pins, selection.survey.flavours
    for kind, pin in pinned.paths.items():
        if pin.source != pinned.file:
            os.environ[pins.variable(kind)] = pin.path
    if pinned.file:
        os.environ[pins.INHERITED_FILE] = pinned.file
    if flavours and flavours[0] != min(flavours, key=FLAVOURS.index):
        os.environ[survey.FLAVOUR_VARIABLE] = flavours[0]
    chosen = {str(group): copy.folder for group, copy in selection.choice.items() if copy}
    os.environ[survey.CHOSEN_VARIABLE] = json.dumps({sys.prefix: chosen})
    if not WINDOWS and flavours:
        # For children that never import trtsafe. These folders hold far more than CUDA, and would change what
        # unrelated programs load.
        shared = (discover.SYSTEM, discover.CONDA, "torch's own", f"{flavours[0]}'s own")
        copies = selection.copies_for(flavours[0], optional=False)
        prepend_to(system.SEARCH_VARIABLE, [copy.folder for copy in copies if copy.origin not in shared])


def prepend_to(variable: str, entries: list[str]) -> None:
    if entries:
        rest = os.environ[variable].split(os.pathsep) if os.environ.get(variable) else []
        os.environ[variable] = os.pathsep.join(dict.fromkeys([*entries, *rest]))


def repair_cuda_path(selection: Selection) -> None:
    """Repairs `CUDA_PATH`. On Windows `pycuda.driver` fails if it names a missing toolkit, and warns if it is unset."""
    if os.path.isdir(os.path.join(os.environ.get("CUDA_PATH", os.devnull), "bin")):
        return
    os.environ.pop("CUDA_PATH", None)
    with suppress(StopIteration):
        curand = next(copy for copy in selection.copies_for("pycuda") if f"{os.sep}bin" in copy.folder)
        os.environ["CUDA_PATH"] = curand.folder.rpartition(f"{os.sep}bin")[0]
