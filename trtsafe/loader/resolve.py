"""Chooses one folder per group so that every import resolves. Pure: the machine is seen only through arguments."""

from __future__ import annotations

from collections import deque
from itertools import chain, permutations
from typing import Any, Callable, Dict, Iterable, Mapping, Optional, Sequence

from .catalog import FAMILIES, Group, group_of, numbers
from .discover import Copy
from .library import Demand, Library
from .named_tuple import NamedTuple

Choice = Dict[Group, Optional[Copy]]  # None: the group is not loaded at all


class Machine(NamedTuple):
    """All that the resolver may ask about the libraries."""

    options: Callable[[Group], Sequence[Copy]]  # best first
    copies: Mapping[Group, Sequence[Copy]]  # all that exist, allowed or not
    read: Callable[[str], Library]
    version: Callable[[Copy], str | None]


class Flaw(NamedTuple):
    """Why `copy` cannot satisfy `demand`. It stays true while the choices for the groups in `blame` are unchanged."""

    kind: str  # "absent", "defect", "version" or "symbol"
    demand: Demand
    name: str
    copy: Copy | None
    detail: str
    blame: frozenset[Group]


class Walk(NamedTuple):
    """The result of following the dependencies under one choice."""

    files: dict[str, str]  # what would load, by name
    flaw: Flaw | None
    undecided: tuple[Group, frozenset[Group]] | None  # a group that is needed, and the groups that led to it


class Outcome(NamedTuple):
    """The result of a search. `choice` is None if no choice works."""

    choice: Choice | None
    path_order: tuple[str, ...]
    rejected: list[tuple[Copy | None, Flaw]]  # each copy that was tried and failed


class _FirstChoices(Choice):
    """Decides each group, for its best copy, when it is first asked about."""

    def __init__(self, machine: Machine) -> None:
        self._options = machine.options

    def __contains__(self, group: Any) -> bool:
        self.setdefault(group, next(iter(self._options(group)), None))
        return True


def resolve(machine: Machine, demands: Sequence[Demand], from_path: Sequence[str] = ()) -> Outcome:
    """Finds the first working choice in order of preference.

    After a conflict it backjumps to the latest choice that was involved, so unrelated copies are never tried in
    combination.
    """
    rejected: list[tuple[Copy | None, Flaw]] = []

    def judge(choice: Choice) -> tuple[Walk, tuple[str, ...]]:
        """Walks a choice, and finds an order of `PATH` once nothing else is open or wrong."""
        walked = walk(machine, demands, choice)
        if walked.flaw or walked.undecided:
            return walked, ()
        order, flaw = _path_order(
            machine, dict(choice), {name: walked.files[name] for name in from_path if name in walked.files}
        )
        return walked._replace(flaw=flaw), order

    def search(choice: Choice, latest: Copy | None) -> Outcome | frozenset[Group]:
        (_, flaw, undecided), order = judge(choice)
        if flaw:
            rejected.append((latest, flaw))
            return flaw.blame
        if not undecided:
            return Outcome(choice, order, rejected)
        group, blame = undecided
        for copy in (*machine.options(group), None):
            result = search({**choice, group: copy}, copy)
            if isinstance(result, Outcome) or group not in result:
                return result
            blame |= result
        return blame - {group}

    # Nearly always every first choice works, which one walk shows. The search takes a walk for each group.
    first = _FirstChoices(machine)
    walked, order = judge(first)
    if not walked.flaw:
        return Outcome(dict(first), order, [])
    result = search({}, None)
    return result if isinstance(result, Outcome) else Outcome(None, (), rejected)


def walk(machine: Machine, demands: Iterable[Demand], choice: Choice) -> Walk:
    """Follows the demands through the chosen files, as the system's loader would."""
    files: dict[str, str] = {}
    undecided = None
    queue: deque[tuple[Demand, frozenset[Group]]] = deque((demand, frozenset()) for demand in demands)
    while queue:
        demand, via = queue.popleft()
        groups = {name: group for name in demand.names for group in [group_of(name)] if group}
        still_open = [group for group in groups.values() if group not in choice]
        if still_open:
            undecided = undecided or (still_open[0], via)
            continue
        blame = via.union(groups.values())
        providers = {}
        for name, group in groups.items():
            copy = choice[group]
            if copy is None or name not in copy.files:
                if demand.optional:
                    continue
                return Walk(files, Flaw("absent", demand, name, copy, "", blame), None)
            providers[name] = copy
            for member in copy.files if FAMILIES[group.family].together else (name,):
                if member not in files:
                    files[member] = copy.files[member]
                    library = machine.read(files[member])
                    if member in copy.loaded:  # its imports are bound already, and only need listing
                        queue.extend((Demand(bound.by, bound.names, optional=True), blame) for bound in library.demands)
                        continue
                    if library.defect:
                        return Walk(files, Flaw("defect", demand, member, copy, library.defect, blame), None)
                    queue.extend((further, blame) for further in library.demands)
        flaw = _mismatch(machine, demand, providers, blame)
        if flaw:
            return Walk(files, flaw, None)
    return Walk(files, None, undecided)


def _mismatch(machine: Machine, demand: Demand, providers: dict[str, Copy], blame: frozenset[Group]) -> Flaw | None:
    """Finds why the copies that provide a demand's files do not meet it: by their version, or their symbols."""
    if not providers:
        return None
    name, copy = next(iter(providers.items()))
    if demand.version:
        version = machine.version(copy)
        have, want = numbers(version)[:3], numbers(demand.version)[:3]
        if have and want and (have[0] != want[0] or have < want[: len(have)]):
            return Flaw("version", demand, name, copy, str(version), blame)
    missing = _missing_symbols(machine, demand, providers)
    damaged = [member for member, path in copy.files.items() if missing and machine.read(path).defect]
    if damaged and ".so" in name and not demand.guessed:  # the symbols may well be that file's
        return Flaw("defect", demand, damaged[0], copy, str(machine.read(copy.files[damaged[0]]).defect), blame)
    if missing and demand.guessed:
        homes = _homes_in_other_copies(machine, missing, providers)
        missing = set(homes)
        if missing and homes[min(missing)] in providers:  # blame the file that should have it
            name = homes[min(missing)]
            copy = providers[name]
    if not missing:
        return None
    more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
    return Flaw("symbol", demand, name, copy, min(missing) + more, blame)


def _missing_symbols(machine: Machine, demand: Demand, providers: dict[str, Copy]) -> set[str]:
    name, copy = next(iter(providers.items()))
    if machine.read(copy.files[name]).exports.issuperset(demand.symbols):
        return set()
    paths: Iterable[str] = [provider.files[named] for named, provider in providers.items()]
    if ".so" in name:  # ELF takes a symbol from any loaded file; PE only from the one named
        paths = chain(paths, *(provider.files.values() for provider in providers.values()))
    missing = set(demand.symbols)
    for path in paths:
        if not missing:
            break
        library = machine.read(path)
        if library.defect and name in copy.loaded:  # replaced on disk since it loaded
            return set()
        missing.difference_update(library.exports)
    return missing


def _homes_in_other_copies(machine: Machine, symbols: set[str], providers: dict[str, Copy]) -> dict[str, str]:
    """Returns the name of the file that has each symbol in any copy of the providers' groups, if one does."""
    rivals = (rival for provider in providers.values() for rival in machine.copies.get(provider.group, ()))
    files = (item for rival in rivals for item in rival.files.items())
    return {symbol: name for name, path in files for symbol in symbols.intersection(machine.read(path).exports)}


def _path_order(machine: Machine, choice: Choice, files: dict[str, str]) -> tuple[tuple[str, ...], Flaw | None]:
    """Finds an order of `PATH` under which all that TensorRT's own search loads still resolves."""
    flaw = None
    for order, strays in search_orders(machine.copies, choice, files):
        extra = [(name, machine.read(copy.files[name]), copy) for name, copy in strays.items()]
        blame = frozenset(choice)
        defects = [
            Flaw("defect", Demand("TensorRT", (name,)), name, copy, library.defect, blame)
            for name, library, copy in extra
            if library.defect
        ]
        demands = (demand for _, library, _ in extra for demand in library.demands)
        flaw = defects[0] if defects else walk(machine, demands, choice).flaw
        if not flaw:
            return order, None
        flaw = flaw._replace(blame=blame)
    return (), flaw


def search_orders(
    copies: Mapping[Group, Sequence[Copy]], choice: Choice, names: Iterable[str]
) -> list[tuple[tuple[str, ...], dict[str, Copy]]]:
    """Orders of the chosen folders, each with the unchosen copies that a search would meet first; fewest first."""
    chosen = {name: copy for name in names for group in [group_of(name)] if group for copy in [choice[group]] if copy}
    folders = list(dict.fromkeys(copy.folder for copy in chosen.values()))
    rivals = {
        (other.folder, name): other
        for name, copy in chosen.items()
        for other in copies.get(copy.group, ())
        if other.folder != copy.folder and other.folder in folders and name in other.files
    }
    contested = [folder for folder in folders if any(folder == place for place, _ in rivals)]
    orders = []
    for tail in permutations(contested):
        order = (*(folder for folder in folders if folder not in contested), *tail)
        strays = {
            name: rivals[folder, name]
            for name, copy in chosen.items()
            for folder in reversed(order[: order.index(copy.folder)])
            if (folder, name) in rivals
        }
        orders.append((order, strays))
    return sorted(orders, key=lambda item: len(item[1]))
