"""The states that a module has been in, each with its engines and cache entries."""

from __future__ import annotations

import copy
from typing import Any, Callable, Sequence

from ...foreign import Module
from ..state.snapshot import Snapshot
from .calls import Call, CallKey
from .entries import CacheEntry, CompiledEngine
from .shared import lock, remember
from .signatures import CallSignature
from .submodules import Approvals

_MOST_STATES, _MOST_FAMILIES, _MOST_SIGNATURES = 256, 8, 256
MOST_ENGINES = 8  # in one family
_NEW_STATES_IN_A_ROW, _LONGEST_REST = 3, 64


class Family:
    """A state, and those to which the module's own calls lead from it by setting attributes.

    Attributes:
        index: The engines that earlier runs of the program have left in the cache for it, once that has been read.
        sets_attributes: Whether a call has been seen to.
    """

    def __init__(self) -> None:
        self.engines: list[CompiledEngine] = []
        self.signatures: dict[object, CallSignature] = {}  # by a call's layout
        self.approvals = Approvals()
        self.index: Any = None
        self.sets_attributes = False

    def signature_of(self, call: Call) -> CallSignature:
        layout = call.key[0]
        if layout in self.signatures:
            return self.signatures.get(layout) or self.signature_of(call)
        new = CallSignature(call)
        with lock:
            return remember(self.signatures, layout, self.signatures.get(layout, new), _MOST_SIGNATURES)

    def only_waits(self, call: Call) -> bool:
        """Whether torch may serve the call unobserved."""
        signature = self.signatures.get(call.key[0])
        return bool(signature and signature.only_waits(call.key[1])) and not self.sets_attributes

    def release(self) -> None:
        for compiled in self.engines:
            compiled.engine.unload()
            compiled.guard.release()


class State:
    """One set of weights and attributes.

    Attributes:
        snapshot: Its guards. None while it is not among the latest.
        entries: By a call's key. Those for other shapes go by its layout and pattern, and their engine's token.
        failures: Why an engine has disagreed, by a call's key and the engine's token.
    """

    def __init__(self, family: Family) -> None:
        self.family = family
        self.snapshot: Snapshot | None = None
        self.entries: dict[tuple[Any, ...], CacheEntry] = {}
        self.failures: dict[tuple[CallKey, bytes], str] = {}
        self.is_new = True
        self._fingerprints: dict[tuple[str, ...], bytes] = {}  # by the attributes that are left out

    def engines(self) -> list[CompiledEngine]:
        """Lists those of its family's that were built for this state, with the latest first."""
        return [each for each in self.family.engines[::-1] if each.fingerprint == self._fingerprint(each.writes)]

    def _fingerprint(self, ignoring: tuple[str, ...]) -> bytes | None:
        snapshot = self.snapshot
        if snapshot and ignoring not in self._fingerprints:
            remember(self._fingerprints, ignoring, snapshot.fingerprint(ignoring))
        return self._fingerprints.get(ignoring)

    def entry_for_new_shapes(self, call: Call) -> CacheEntry | None:
        """Returns a copy of an entry that may serve the call, if the engine's shape guards then hold."""
        compiled, signature = self.untried(call), self.family.signatures.get(call.key[0])
        if not compiled or (signature and signature.wants_fixed_profile(call.key)):
            return None
        return copy.copy(self.entries.get((call.key[0], call.pattern(), compiled.token)))

    def untried(self, call: Call) -> CompiledEngine | None:
        """Returns the latest engine that takes the call, and has not failed on one like it."""
        fresh = (compiled for compiled in self.engines() if (call.key, compiled.token) not in self.failures)
        return next((compiled for compiled in fresh if compiled.inputs.fit(call)), None)

    def release(self) -> None:
        """Lets go of the module's objects, and with them of tensors that it may no longer hold."""
        self.snapshot = None
        self.keep_entries(lambda entry: not entry.writes)

    def keep_entries(self, condition: Callable[[CacheEntry], bool]) -> None:
        with lock:
            self.entries = {key: entry for key, entry in self.entries.items() if condition(entry)}


class States:
    """A module's states by their fingerprints, with the latest last.

    Attributes:
        current: The state whose engines are launched without looking first. The module may have left it.
        latest: The one in which it was last seen.
        saved: Engines from a file, each group with a function that recognises the snapshots that it is for.
        unguarded: The paths of all its engines' output attributes, which the snapshots leave out.
    """

    def __init__(self) -> None:
        self.current: State | None = None
        self.latest: State | None = None
        self.saved: list[tuple[Callable[[Snapshot], bool], Sequence[CompiledEngine]]] = []
        self.unguarded: Sequence[str] = ()
        self._states: dict[tuple[bytes, object], State] = {}
        self._previous: State | None = None  # the latest of another family
        self._keys: dict[CallKey, None] = {}
        self._new_in_a_row = self._rest = 0

    def state_for(self, module: Module, call: Call, has_begun_a_build: bool) -> State | None:
        """Returns the state that the module is in. None if it is in a new one at every call, which no engine serves.

        Attributes that its own calls set count only at a shape that has come before, as they may be a cache for each
        shape; and only after a build, which tells whether an engine can set them too.
        """
        with lock:
            if self._rest:  # looking costs milliseconds each time
                self._rest, self.current = self._rest - 1, None
                return None
        state = self.find(module)
        with lock:
            if not (state.is_new and self._keys):
                self._new_in_a_row = 0
            elif not state.family.sets_attributes or (has_begun_a_build and call.key in self._keys):
                self._new_in_a_row += 1
            state.is_new = False
            remember(self._keys, call.key, None)
            if self._new_in_a_row < _NEW_STATES_IN_A_ROW:
                return state
            if self._new_in_a_row % 2:  # it takes two looks in a row to see that it has settled
                self._rest = min(2 ** (self._new_in_a_row // 2), _LONGEST_REST)
        return None

    def find(self, module: Module, family: Family | None = None) -> State:
        """Returns the state that the module is in. One that is not known yet joins `family`, or begins its own.

        Its tensors are watched only once it has an engine, so that torch is as fast as ever during the first build.
        """
        latest, needs_watching = self.latest, bool(self.saved or any(family.engines for family in self.families()))
        for state in (latest, self._previous):
            snapshot = state and state.snapshot
            is_usable = (
                snapshot and (snapshot.is_watched or not needs_watching) and snapshot.unguarded == self.unguarded
            )
            if state and snapshot and is_usable and snapshot.holds() and snapshot.samples_hold():
                return self._enter(state, snapshot)
        snapshot = Snapshot(module, needs_watching, self.unguarded)
        snapshot.take_samples()
        snapshot.checksums(latest.snapshot if latest else None)
        key = snapshot.fingerprint(), snapshot.placement()
        saved = [group for group in self.saved if group[0](snapshot)]
        with lock:
            elsewhere = (other.family for (fingerprint, _), other in self._states.items() if fingerprint == key[0])
            state = self._states.pop(key, None) or State(next(elsewhere, None) or family or Family())
            self._states[key] = state
            for group in (group for group in saved if group in self.saved):
                self.saved.remove(group)
                for compiled in group[1]:
                    self.add(state.family, snapshot, compiled)
            self._trim()
        return self._enter(state, snapshot)

    def add(self, family: Family, snapshot: Snapshot, compiled: CompiledEngine) -> None:
        """Gives a family an engine for the snapshot's state. If it has too many, the oldest goes."""
        if not set(compiled.facts.output_attributes) <= set(snapshot.unguarded):
            return self._start_anew(snapshot, compiled)
        compiled.fingerprint = snapshot.fingerprint(compiled.writes)
        with lock:
            family.engines = [*family.engines, compiled]
            for old in family.engines[:-MOST_ENGINES]:
                self.drop(family, old)

    def _start_anew(self, snapshot: Snapshot, compiled: CompiledEngine) -> None:
        """Leaves an engine's output attributes out of all guards, and drops the other engines, which may read them."""
        paths = compiled.facts.output_attributes
        fingerprint = snapshot.fingerprint(paths)
        with lock:
            self.unguarded = tuple(sorted({*self.unguarded, *paths}))
            self._states, self._new_in_a_row, self._rest = {}, 0, 0
            self.current = self.latest = self._previous = None
            self.saved = [(lambda seen: seen.fingerprint(paths) == fingerprint, [compiled])]

    def drop(self, family: Family, old: CompiledEngine) -> None:
        with lock:
            family.engines = [other for other in family.engines if other is not old]
            for state in self._states.values():
                state.keep_entries(lambda entry: entry.compiled is not old)

    def forget_entries(self) -> None:
        """Has each kind of call compared anew."""
        with lock:
            for state in self._states.values():
                state.keep_entries(lambda _: False)

    def repeat(self, entry: CacheEntry, state: State) -> bool:
        """Sets the attributes that the entry's call would have set. False if they are no longer known."""
        before, after = state.snapshot, entry.after.snapshot
        tables: list[Any] = [change.table for change in entry.writes]
        if not (before and after and all(before.copy_of(table) and after.copy_of(table) for table in tables)):
            state.keep_entries(lambda other: not other.writes)
            return False
        with lock:
            for table, change in zip(tables, entry.writes):
                table[change.key] = after.copy_of(table)[change.key]
            self.current = self.latest = entry.after
        return True

    def _enter(self, state: State, snapshot: Snapshot) -> State:
        with lock:
            left = self.latest if self.latest and self.latest.family is not state.family else None
            state.snapshot, self._previous = snapshot, left or self._previous
            self.current = self.latest = state
        if left:
            self.release(keeping=(state.family, left.family))
        return state

    def pause(self) -> None:
        """Keeps the current state's engines from being launched in vain."""
        with lock:
            self.current = None

    def release(self, keeping: tuple[Family, ...] = ()) -> None:
        """Frees what the other families hold on the GPU. Their plans stay, so that going back needs no build."""
        with lock:
            others = [state for state in self._states.values() if state.family not in keeping]
            others = [state for state in others if state.snapshot or not keeping]
            for state in others:
                state.release()
            self.current = self.current if keeping else None
        for family in {state.family for state in others}:  # which waits for the GPU
            family.release()

    def _trim(self) -> None:
        in_order = dict.fromkeys(state.family for state in reversed(self._states.values()))
        dropped = [family for family in in_order if family.engines][_MOST_FAMILIES:]
        idle = [key for key, state in self._states.items() if not state.family.engines]
        for key in (*idle, *self._states)[: max(len(self._states) - _MOST_STATES, 0)]:
            self._states.pop(key, None)
        self._states = {key: state for key, state in self._states.items() if state.family not in dropped}

    def families(self) -> list[Family]:
        """Lists them, with the latest first."""
        with lock:
            states = [*self._states.values(), *filter(None, [self.latest])]
        return list(dict.fromkeys(state.family for state in reversed(states)))

    def engines(self) -> list[CompiledEngine]:
        """Lists those of all states, with the latest state's first."""
        own = [compiled for family in self.families() for compiled in family.engines]
        return own + [compiled for _, group in self.saved for compiled in group]
