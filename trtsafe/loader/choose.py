"""Decides which packages can load together, and from which copies. It sees the machine only through a survey."""

from __future__ import annotations

import os
from functools import lru_cache
from typing import Iterable, Mapping, Sequence

from .. import FLAVOURS
from . import pins
from .catalog import FAMILIES, Group, group_of, numbers
from .discover import Copy
from .named_tuple import NamedTuple
from .packages import ONNX_RUNTIME, Package
from .resolve import Choice, Machine, Outcome, resolve, walk
from .survey import Survey


class Refusal(NamedTuple):
    """A package for which no choice works, and the imports that this stops."""

    package: Package
    outcome: Outcome
    blocks: tuple[str, ...]


class Selection:
    """The packages that can load together.

    They are added one by one, so that a broken one does not block the others.
    """

    def __init__(self, survey: Survey, names: Iterable[str], guest: str | None) -> None:
        self.survey = survey
        self.admitted: dict[str, Package] = {}
        self.refusals: list[Refusal] = []
        self.outcome = Outcome({}, (), [])
        self._guest = guest
        self._machine = self._machine_with(survey.pins.paths, survey.loaded)
        self._files: dict[tuple[str, bool], dict[str, str]] = {}
        for package in (survey.packages[name] for name in names if name in survey.packages):
            if package.name == "torch":
                self._admit_torch(package)
            elif not package.hidden_by and not package.lacks_bindings:
                self._admit(package)

    @property
    def choice(self) -> Choice:
        return self.outcome.choice or {}

    def files(self, name: str, optional: bool = True) -> dict[str, str]:
        """Returns the libraries that a package loads, by name."""
        if (name, optional) not in self._files:
            demands = self.admitted[name].demands if name in self.admitted else ()
            wanted = [demand for demand in demands if optional or not demand.optional]
            self._files[name, optional] = walk(self._machine, wanted, self.choice).files
        return self._files[name, optional]

    def copies_for(self, name: str, optional: bool = True) -> list[Copy]:
        groups = dict.fromkeys(map(group_of, self.files(name, optional)))
        return [copy for copy in (self.choice[group] for group in groups if group) if copy]

    def in_use(self, family: str) -> Copy | None:
        """Returns TensorRT's copy of a family, else another package's: their major versions may differ."""
        copies = (copy for name in (*self.survey.flavours[:1], *self.admitted) for copy in self.copies_for(name))
        return next((copy for copy in copies if copy.group.family == family), None)

    def found_unaided(self, name: str, copy: Copy) -> bool:
        """Whether the package would find this same copy without trtsafe."""
        present = {other.folder for other in self.survey.copies.get(copy.group, ())}
        return next((folder for folder in self.survey.unaided(name) if folder in present), None) == copy.folder

    def replaces_own_libraries(self, name: str) -> bool:
        """Whether the flavour's `_libs` package would load other copies than the chosen ones."""
        paths = self.admitted[name].self_loaded if name in self.admitted else ()
        own = {(group_of(file), folder) for folder, file in map(os.path.split, paths)}
        chosen = {group: copy.folder for group, copy in self.choice.items() if copy}
        return any(group and chosen.get(group) != folder for group, folder in own)

    def _machine_with(self, paths: Mapping[str, pins.Pin], loaded: Mapping[Group, Copy]) -> Machine:
        """Returns the resolver's view: each group's allowed copies, best first."""

        @lru_cache(maxsize=None)
        def options(group: Group) -> Sequence[Copy]:
            copies, pin = self.survey.copies.get(group, []), paths.get(FAMILIES[group.family].pin)
            copies = [copy for copy in copies if pin and copy.folder in pin.folders] or copies
            copies = sorted(copies, key=self._penalties) if len(copies) > 1 else copies
            return _completions(loaded[group], copies) if group in loaded else copies

        return Machine(options, self.survey.copies, self.survey.read, self.survey.version)

    def _penalties(self, copy: Copy) -> tuple[bool, ...]:
        """Returns what counts against a copy, the most serious first. All of it outranks the search order."""
        survey, family = self.survey, copy.group.family
        specifier = survey.pins.versions.get("tensorrt" if family in FLAVOURS else family)
        bindings = survey.packages[family].version if family in survey.packages else None
        return (
            survey.inherited.get(str(copy.group)) != copy.folder,
            bool(specifier) and not pins.allows(str(specifier), survey.version(copy)),
            bool(self._guest) and not self.found_unaided(str(self._guest), copy),
            bool(bindings) and numbers(survey.version(copy) or bindings)[:3] != numbers(bindings)[:3],
            # People copy some of an install's files into the toolkit's folder, and forget the rest.
            family == "tensorrt" and not survey.can_build(copy.folder, bindings or survey.version(copy)),
            family == "cudnn" and len(copy.files) == 1 and copy.origin != "torch's own",
        )

    def _resolve(self, machine: Machine, package: Package) -> Outcome:
        packages = [*self.admitted.values(), package]
        demands = [demand for member in packages for demand in member.demands]
        return resolve(machine, demands, [name for member in packages for name in member.from_path])

    def _admit(self, package: Package) -> None:
        outcome = self._resolve(self._machine, package)
        if outcome.choice is None:
            self.refusals.append(Refusal(package, outcome, (package.name,)))
        else:
            self.admitted[package.name], self.outcome = package, outcome

    def _admit_torch(self, torch: Package) -> None:
        # What torch needs and nobody has, it finds in some way of its own or reports by itself.
        known = {*self.survey.copies, *self.survey.loaded}
        torch = torch._replace(
            demands=tuple(demand for demand in torch.demands if known.issuperset(map(group_of, demand.names)))
        )
        self._admit(torch)
        unpinned = self._machine_with({}, self.survey.loaded)
        if not self.admitted and self._resolve(unpinned, torch).choice is not None:
            # The pin is at fault, and torch can do without it.
            self.refusals[-1] = self.refusals[-1]._replace(blocks=(*FLAVOURS, "pycuda", ONNX_RUNTIME))
            self._machine = unpinned
            self._admit(torch)


def choose(survey: Survey, lead: str | None = None) -> Selection:
    """Chooses the copies for `lead`, the package that is being imported, so that the others can load later if possible.

    TensorRT follows the search order. Any other lead keeps the copies that it finds by itself, unless those fail.
    """
    lead = lead or next(iter(survey.flavours), "torch")
    with_tensorrt = lead in FLAVOURS or (lead == "torch" and survey.flavours)
    guest = lead if lead in survey.packages and not with_tensorrt else None
    together = Selection(survey, dict.fromkeys(("torch", *survey.flavours, "pycuda", lead)), guest)
    if together.admitted and any(refusal.package.name == lead for refusal in together.refusals):
        alone = Selection(survey, [lead], guest)  # the program may never import the others
        if alone.admitted:
            clash = next(refusal for refusal in together.refusals if refusal.package.name == lead)
            alone.refusals.append(clash._replace(blocks=tuple(together.admitted)))
            return alone
    return together


def _completions(loaded: Copy, copies: Sequence[Copy]) -> list[Copy]:
    """Lists a loaded copy, and then its files with the rest of the group from each folder that has more."""
    held = {name: loaded.files[name] for name in loaded.loaded}
    fuller = (copy for copy in copies if copy.files.keys() - loaded.files.keys())
    return [loaded, *(copy._replace(files={**copy.files, **held}, loaded=loaded.loaded) for copy in fuller)]
