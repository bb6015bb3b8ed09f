"""The plan: which file serves each library, why, and what cannot work. Making one loads none of them."""

from __future__ import annotations

import json
import os
import sys
from contextlib import suppress
from functools import lru_cache
from typing import Any, Iterator, Mapping, Sequence

from .. import FLAVOURS
from ..errors import LoadError
from . import checks, discover, pins, problems
from .binaries import read
from .catalog import FAMILIES, Group, group_of, numbers
from .discover import Copy, version_of
from .folders import listing
from .library import Demand
from .packages import Package, installed
from .problems import Problem
from .resolve import Choice, Machine, Outcome, resolve, walk

FLAVOUR_VARIABLE = "TRTSAFE_FLAVOUR"


class Plan:
    """What `trtsafe.status()` returns. Print it, or take `as_dict()`.

    Packages are admitted one at a time, torch first, so that a broken one takes no other down with it.
    """

    def __init__(
        self, wanted: str | None = None, preloaded: Mapping[str, str] | None = None, program: Package | None = None
    ) -> None:
        listing.cache_clear()
        self._read = lru_cache(maxsize=None)(read)  # each file is looked at once
        self.packages = {program.name: program} if program else installed()
        self.problems: list[Problem] = []
        self.drift: list[Problem] = []  # those among them that are only versions outside `[versions]`
        try:
            self.pins = pins.current()
        except LoadError as error:
            self.pins = pins.Pins({}, {}, None)
            self.problems.append(Problem((*FLAVOURS, "pycuda", *([program.name] if program else [])), str(error)))
        self.pin_problems = list(self.problems)
        owners = installed() if program else self.packages
        self._folders = list(discover.search_folders(owners.values(), self.pins))
        if program:
            self._folders += [(folder, f"{program.name}'s own") for folder in program.own_folders]
        self.copies = discover.find_copies(self._folders)
        self._loaded = {} if program else discover.loaded_copies()
        for group, copy in self._loaded.items():
            self._loaded[group] = copy._replace(origin=(preloaded or {}).get(copy.folder + str(group), copy.origin))
        self._machine = self._machine_with(self.pins.paths, self._loaded)
        self._files: dict[tuple[str, bool], dict[str, str]] = {}
        self._admitted: list[Package] = []
        self._outcome = Outcome({}, (), [])
        self.resource_folder: str | None = None

        preferred = [wanted, *(name for name in sys.modules if name.startswith(FLAVOURS))]
        preferred = [flavour_of(name) for name in (*preferred, os.environ.get(FLAVOUR_VARIABLE), *FLAVOURS) if name]
        flavours = [name for name in dict.fromkeys(preferred) if name in self.packages]
        if "torch" in self.packages:
            self._admit_torch(self.packages["torch"])
        for name in dict.fromkeys((*flavours, *self.packages)):
            if name != "torch":
                self._admit(self.packages[name])
        # The first is the one in use, even if broken: another flavour cannot run its engines.
        self.flavour: str | None = flavours[0] if flavours else None
        self._check()

    @property
    def choice(self) -> Choice:
        return self._outcome.choice or {}

    @property
    def path_order(self) -> tuple[str, ...]:
        return self._outcome.path_order

    @property
    def ok(self) -> bool:
        """Whether TensorRT is installed and nothing stands in its way, or torch's."""
        return bool(self.flavour) and not self.blocking(str(self.flavour), "torch", problems.BUILDER)

    def blocking(self, *names: str) -> list[Problem]:
        return [problem for problem in self.problems if set(names) & set(problem.blocks)]

    def files(self, name: str, optional: bool = True) -> dict[str, str]:
        """The libraries that a package loads, by name."""
        if (name, optional) not in self._files:
            demands = (demand for package in self._admitted if package.name == name for demand in package.demands)
            wanted = [demand for demand in demands if optional or not demand.optional]
            self._files[name, optional] = walk(self._machine, wanted, self.choice).files
        return self._files[name, optional]

    def still_holds_for(self, name: str) -> bool:
        """Whether it covers a package, and the process has loaded nothing since that it did not choose."""
        chosen = {group: os.path.normcase(copy.folder) for group, copy in self.choice.items() if copy}
        loaded = ((group, os.path.normcase(copy.folder)) for group, copy in discover.loaded_copies().items())
        return name in self.packages and all(chosen.get(group, folder) == folder for group, folder in loaded)

    def copies_for(self, name: str, optional: bool = True) -> list[Copy]:
        groups = dict.fromkeys(map(group_of, self.files(name, optional)))
        return [copy for copy in (self.choice[group] for group in groups if group) if copy]

    def in_use(self, family: str) -> Copy | None:
        """TensorRT's copy of a family, else torch's or pycuda's: their major versions may differ."""
        copies = (copy for name in (self.flavour, *self.packages) if name for copy in self.copies_for(name))
        return next((copy for copy in copies if copy.group.family == family), None)

    def versions(self) -> dict[str, str | None]:
        versions = {name: package.version for name, package in self.packages.items() if name not in FLAVOURS}
        for key, family in (("tensorrt", self.flavour), ("cuda", "cuda"), ("cudnn", "cudnn"), ("cublas", "cublas")):
            copy = self.in_use(family) if family else None
            if copy:
                versions[key] = version_of(copy)
        if self.flavour and not versions.get("tensorrt"):
            versions["tensorrt"] = self.packages[self.flavour].version
        return versions

    def passed_over(self) -> Iterator[tuple[str, str]]:
        """Each other copy of a chosen library, with the reason."""
        for group, chosen in self.choice.items():
            for copy in self.copies.get(group, ()):
                if chosen and os.path.normcase(copy.folder) == os.path.normcase(chosen.folder):
                    continue
                flaws = (flaw for tried, flaw in self._outcome.rejected if tried is copy)
                defects = (f"{path}: {read(path).defect}" for path in copy.files.values() if read(path).defect)
                reason = next(map(problems.describe, flaws), None) or next(defects, None)
                outranked = f"{copy.origin}; the chosen copy is {chosen.origin}" if chosen else "not needed"
                yield copy.files[min(copy.files, key=len)], reason or outranked

    def as_dict(self) -> dict[str, Any]:
        used = {name: self.files(name) for name in self.packages}
        chosen = [
            {
                "library": str(copy.group),
                "version": version_of(copy),
                "folder": copy.folder,
                "files": [path for name, path in copy.files.items() if any(name in files for files in used.values())],
                "why": copy.origin,
                "for": [name for name, files in used.items() if files.keys() & copy.files.keys()],
            }
            for copy in self.choice.values()
            if copy
        ]
        return {
            "ok": self.ok,
            "flavour": self.flavour,
            "packages": {name: {"version": it.version, "folder": it.folder} for name, it in self.packages.items()},
            "versions": self.versions(),
            "pin_file": self.pins.file,
            "pins": {kind: {"path": pin.path, "source": pin.source} for kind, pin in self.pins.paths.items()},
            "chosen": [entry for entry in chosen if entry["files"]],
            "passed_over": [{"file": file, "why": why} for file, why in self.passed_over()],
            "problems": [problem._asdict() for problem in self.problems],
        }

    def __str__(self) -> str:
        from .report import render

        return render(self.as_dict())

    __repr__ = __str__

    def _machine_with(self, paths: Mapping[str, pins.Pin], loaded: Mapping[Group, Copy]) -> Machine:
        ranked: dict[Group, Sequence[Copy]] = {}
        inherited = _inherited_choice()

        def options(group: Group) -> Sequence[Copy]:
            if group in loaded:
                return [loaded[group]]
            if group not in ranked:
                copies, pin = self.copies.get(group, []), paths.get(FAMILIES[group.family].pin)
                copies = [copy for copy in copies if pin and copy.folder in pin.folders] or copies
                if len(copies) > 1:
                    copies = sorted(copies, key=lambda copy: self._demerits(copy, inherited))
                ranked[group] = copies
            return ranked[group]

        return Machine(options, self.copies, self._read, version_of)

    def _demerits(self, copy: Copy, inherited: Mapping[str, str]) -> tuple[bool, ...]:
        """What outranks the search order."""
        family = copy.group.family
        specifier = self.pins.versions.get("tensorrt" if family in FLAVOURS else family)
        bindings = self.packages[family].version if family in self.packages else None
        return (
            inherited.get(str(copy.group)) != copy.folder,
            bool(specifier) and not pins.allows(str(specifier), version_of(copy)),
            bool(bindings) and numbers(version_of(copy) or bindings)[:3] != numbers(bindings)[:3],
            # People copy some of an install's files into the toolkit's folder, and forget the rest.
            family == "tensorrt" and not checks.holds_builder_resource(copy.folder, bindings),
            family == "cudnn" and len(copy.files) == 1 and copy.origin != "torch's own",
        )

    def _resolve(self, machine: Machine, package: Package) -> Outcome:
        packages = [*self._admitted, package]
        demands = [demand for each in packages for demand in each.demands]
        return resolve(machine, demands, [name for each in packages for name in each.from_path])

    def _admit(self, package: Package) -> None:
        if package.fault:
            self.problems.append(Problem((package.name,), *package.fault))
            return
        outcome = self._resolve(self._machine, package)
        if outcome.choice is None:
            self.problems.append(problems.conflict(package, outcome.rejected, self.copies, self.pins))
        else:
            self._admitted.append(package)
            self._outcome = outcome

    def _admit_torch(self, torch: Package) -> None:
        # What torch needs and nobody has, it finds in some way of its own or reports by itself.
        torch = torch._replace(demands=tuple(filter(self._has_copies, torch.demands)))
        self._admit(torch)
        if self._admitted:
            return
        problem = self.problems.pop()
        unpinned = self._machine_with({}, self._loaded)
        if self._resolve(unpinned, torch).choice is not None:  # the pin is at fault, and torch can do without it
            self.problems.append(problem._replace(blocks=(*FLAVOURS, "pycuda")))
            self._machine = unpinned
            self._admit(torch)
        elif "torch._C" not in sys.modules and self._resolve(self._machine_with({}, {}), torch).choice is not None:
            self.problems.append(problem)

    def _has_copies(self, demand: Demand) -> bool:
        return all(group in self.copies or group in self._loaded for group in map(group_of, demand.names))

    def _check(self) -> None:
        for package in self._admitted if self.pins.paths else ():
            needed = self.copies_for(package.name, optional=package.name == "torch")
            for problem in checks.ignored_pins(package, needed, self.copies, self.pins):
                self.problems.append(problem._replace(blocks=FLAVOURS) if package.name == "torch" else problem)
        if "torch" in self.packages and "torch._C" not in sys.modules:
            self.problems += checks.old_cpp_runtime(self.packages["torch"])
        if not self.flavour:
            return
        package, core = self.packages[self.flavour], self.in_use(self.flavour)
        self.problems += checks.old_driver(package)
        if core:
            folders = (folder for folder, _ in self._folders)
            version = version_of(core) or package.version
            self.resource_folder, missing = checks.builder_resource(package, core, version, folders)
            self.problems += [missing] if missing else []
        if self.pins.versions and not self.blocking(self.flavour):
            self.drift = list(checks.drift(self.pins, self.versions()))
            self.problems += self.drift


def flavour_of(module: str) -> str:
    """`tensorrt_lean_bindings.plugin` belongs to `tensorrt_lean`."""
    name = module.partition(".")[0]
    return name.rpartition("_")[0] if name.endswith(("_libs", "_bindings")) else name


def _inherited_choice() -> dict[str, str]:
    """The parent process's folders, unless it ran in another environment."""
    with suppress(KeyError, TypeError, ValueError):
        return dict(json.loads(os.environ[discover.CHOSEN_VARIABLE])[sys.prefix])
    return {}
