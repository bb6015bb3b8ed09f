"""Carries a plan out: in this process, and in the environment that its children inherit."""

from __future__ import annotations

import ctypes
import json
import os
import sys
from contextlib import suppress
from typing import Iterator

from .. import FLAVOURS
from ..errors import LoadError
from . import discover, pins, system
from .binaries import read
from .catalog import DRIVER, WINDOWS, group_of, numbers
from .checks import open_driver
from .packages import Package, install_command
from .plan import FLAVOUR_VARIABLE, Plan
from .problems import Problem

preloaded: dict[str, str] = {}  # why each copy was chosen, before "already loaded" became the reason


def load_for(plan: Plan, name: str) -> None:
    copies = plan.copies_for(name)
    system.add_folders(folders_for(plan, name))
    if name == "torch":  # it loads its own, unless another copy could get in the way
        copies = [copy for copy in copies if len(plan.copies.get(copy.group, ())) > 1 or copy.origin != "torch's own"]
    groups = {copy.group for copy in copies}
    required = plan.files(name, optional=False)
    for member, path in _dependencies_first(plan.files(name)):
        if group_of(member) not in groups:
            continue
        try:
            library = system.preload(path)
        except OSError as error:
            if name != "torch" and member in required:
                raise LoadError(str(_load_failure(path, error))) from error
        else:
            if name in FLAVOURS:
                _check_version(plan.packages[name], member, path, library)
    for copy in plan.copies_for(name):
        preloaded.setdefault(copy.folder + str(copy.group), copy.origin)


def folders_for(plan: Plan, name: str) -> list[str]:
    chosen = [copy.folder for copy in plan.copies_for(name)]
    pinned = [folder for pin in plan.pins.paths.values() for folder in pin.folders]
    return list(dict.fromkeys(filter(None, (*plan.path_order, *chosen, plan.resource_folder, *pinned))))


def _dependencies_first(files: dict[str, str]) -> Iterator[tuple[str, str]]:
    """Otherwise the system's loader would go looking for a dependency, and might find another copy."""
    pending = dict(files)

    def visit(name: str) -> Iterator[tuple[str, str]]:
        path = pending.pop(name, None)
        if path:
            for demand in read(path).demands:
                for needed in demand.names:
                    yield from visit(needed)
            yield name, path

    for name in files:
        yield from visit(name)


def _load_failure(path: str, error: OSError) -> Problem:
    if read(path).needs_driver and not open_driver():
        return Problem((), f"{path} needs {DRIVER}, which was not found.", "Install the NVIDIA driver.")
    return Problem(
        (), f"{path} could not be loaded: {error}", "Run `trtsafe doctor` to see where each library is from."
    )


def _check_version(package: Package, name: str, path: str, library: ctypes.CDLL) -> None:
    """Some builds tell their version only once they are loaded."""
    group = group_of(name)
    if not group or group.family != package.name or not hasattr(library, "getInferLibVersion") or read(path).version:
        return
    packed = library.getInferLibVersion()
    major, rest = divmod(packed, 10000 if packed >= 10000 else 1000)
    have, want = (major, *divmod(rest, 100)), numbers(package.version)[:3]
    if want and major == want[0] and have < want:
        cause = f"{path} is version {'.'.join(map(str, have))}, but the Python bindings are {package.version}."
        raise LoadError(str(Problem((), cause, install_command(package, "libs"))))


def export_to_children(plan: Plan) -> None:
    for kind, pin in plan.pins.paths.items():
        if pin.source != plan.pins.file:
            os.environ[pins.variable(kind)] = pin.path
    if plan.pins.file:
        os.environ[pins.INHERITED_FILE] = plan.pins.file
    if plan.flavour and plan.flavour != next(name for name in FLAVOURS if name in plan.packages):
        os.environ[FLAVOUR_VARIABLE] = plan.flavour
    chosen = {str(group): copy.folder for group, copy in plan.choice.items() if copy}
    os.environ[discover.CHOSEN_VARIABLE] = json.dumps({sys.prefix: chosen})
    if not WINDOWS and plan.flavour:
        # For children that never import trtsafe. A conda or system folder holds far more than CUDA, and
        # would change what unrelated programs load.
        findable = (discover.SYSTEM, discover.CONDA, f"{plan.flavour}'s own")
        copies = plan.copies_for(plan.flavour, optional=False)
        prepend_to(system.SEARCH_VARIABLE, [copy.folder for copy in copies if copy.origin not in findable])


def prepend_to(variable: str, entries: list[str]) -> None:
    if entries:
        rest = os.environ[variable].split(os.pathsep) if os.environ.get(variable) else []
        os.environ[variable] = os.pathsep.join(dict.fromkeys([*entries, *rest]))


def repair_cuda_path(plan: Plan) -> None:
    """On Windows `pycuda.driver` fails if `CUDA_PATH` names a toolkit that is gone, and warns if it is unset."""
    if os.path.isdir(os.path.join(os.environ.get("CUDA_PATH", os.devnull), "bin")):
        return
    os.environ.pop("CUDA_PATH", None)
    with suppress(StopIteration):
        curand = next(copy for copy in plan.copies_for("pycuda") if f"{os.sep}bin" in copy.folder)
        os.environ["CUDA_PATH"] = curand.folder.rpartition(f"{os.sep}bin")[0]
