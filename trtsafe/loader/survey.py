"""Reads the machine: the packages, the pins, every copy of each library, and what the process holds already."""

from __future__ import annotations

import json
import os
import sys
from contextlib import suppress
from functools import lru_cache
from typing import Callable

from .. import FLAVOURS
from ..errors import LoadError
from . import discover, pins, system
from .binaries import read
from .catalog import Group
from .discover import Copy
from .folders import forget
from .library import Library
from .named_tuple import NamedTuple
from .packages import Package, installed

FLAVOUR_VARIABLE, CHOSEN_VARIABLE = "TRTSAFE_FLAVOUR", "TRTSAFE_CHOSEN"

preloaded: dict[tuple[Group, str], str] = {}  # why each folder was chosen, before "already loaded" became the reason


class Survey(NamedTuple):
    """What was found on the machine."""

    packages: dict[str, Package]
    flavours: list[str]  # the installed ones. The first is in use, even if broken: another cannot run its engines
    pins: pins.Pins
    pin_fault: str | None
    folders: list[str]  # all that were searched
    copies: dict[Group, list[Copy]]  # in the order of the search
    loaded: dict[Group, Copy]
    inherited: dict[str, str]  # the parent process's choice
    read: Callable[[str], Library]
    version: Callable[[Copy], str | None]
    can_build: Callable[[str, str | None], bool]  # whether a folder has the builder resource of a version
    unaided: Callable[[str], list[str]]  # the folders in which a package looks by itself


def survey(wanted: str | None = None, program: Package | None = None) -> Survey:
    """Reads the machine. `wanted` is a flavour to prefer. A native `program` stands in place of the Python packages."""
    forget()
    packages = installed()
    try:
        pinned, pin_fault = pins.current(), None
    except LoadError as error:
        pinned, pin_fault = pins.Pins({}, {}, None), str(error)
    folders = list(discover.search_folders(packages.values(), pinned))
    if program:
        packages = {program.name: program}
        folders += [(folder, f"{program.name}'s own") for folder in program.own_folders]
    loaded = {
        group: copy._replace(origin=preloaded.get((group, copy.folder), copy.origin))
        for group, copy in ({} if program else discover.loaded_copies()).items()
    }
    imported = [flavour_of(name) for name in list(sys.modules) if name.startswith(FLAVOURS)]
    genuine_first = sorted((name for name in FLAVOURS if name in packages), key=lambda name: not packages[name].genuine)
    preferred = dict.fromkeys((wanted, *imported, os.environ.get(FLAVOUR_VARIABLE), *genuine_first))
    read_once = lru_cache(maxsize=None)(read)

    @lru_cache(maxsize=None)
    def unaided(name: str) -> list[str]:
        places = (folder for path in packages[name].binaries for folder in system.search_order(path, read_once(path)))
        return list(map(os.path.realpath, dict.fromkeys(places)))

    return Survey(
        packages,
        [name for name in preferred if name in genuine_first],
        pinned,
        pin_fault,
        [folder for folder, _ in folders],
        discover.find_copies(folders),
        loaded,
        _inherited_choice(),
        read_once,
        lambda copy: discover.version_of(copy, read_once),
        discover.holds_builder_resource,
        unaided,
    )


def flavour_of(module: str) -> str:
    """Returns the package that a module belongs to: `tensorrt_lean` for `tensorrt_lean_bindings.plugin`."""
    name = module.partition(".")[0]
    return name.rpartition("_")[0] if name.endswith(("_libs", "_bindings")) else name


def _inherited_choice() -> dict[str, str]:
    """Returns the parent process's folders, unless it ran in another environment."""
    with suppress(KeyError, TypeError, ValueError):
        return dict(json.loads(os.environ[CHOSEN_VARIABLE])[sys.prefix])
    return {}
