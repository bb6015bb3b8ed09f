"""The states that a module has been in, and what was learnt in each."""

from __future__ import annotations

import threading
from typing import Any

from ...foreign import Module
from ..state.snapshot import Snapshot
from .calls import Call, CallKey
from .demand import Demand, remember
from .parts import Approvals
from .routes import Route, Substitute

_MOST_STATES, _MOST_FAMILIES = 256, 8
_NEW_STATES_IN_A_ROW, _LONGEST_REST = 3, 64


class Family:
    """States that differ only in attributes which the module's own calls set. They share their engines."""

    def __init__(self) -> None:
        self.substitutes: list[Substitute] = []
        self.demands: dict[object, Demand] = {}  # by a call's layout
        self.approvals = Approvals()

    def demand_for(self, call: Call) -> Demand:
        return self.demands.get(call.key[0]) or remember(self.demands, call.key[0], Demand())

    def release(self) -> None:
        for substitute in self.substitutes:
            substitute.engine.unload()
        for demand in list(self.demands.values()):
            demand.samples = {}


class State:
    """One set of weights and attributes. `snapshot` is None while it is not among the latest."""

    def __init__(self, family: Family) -> None:
        self.family = family
        self.snapshot: Snapshot | None = None
        self.routes: dict[CallKey, Route] = {}  # by a call's key
        self.failures: dict[tuple[CallKey, bytes], str] = {}  # by a call's key and an engine's token
        self.followed: dict[
            CallKey, None
        ] = {}  # the keys of calls whose changes are known not to come from their values
        self.is_new = True

    def untried(self, call: Call) -> Substitute | None:
        """Returns the latest engine that takes the call, and has not failed on one like it."""
        fresh = (
            substitute
            for substitute in reversed(self.family.substitutes)
            if (call.key, substitute.token) not in self.failures
        )
        return next((substitute for substitute in fresh if substitute.takes(call)), None)

    def release(self) -> None:
        """Lets go of the module's objects, and with them of tensors that it may no longer hold."""
        self.snapshot, self.routes = None, self.lasting_routes()

    def lasting_routes(self) -> dict[CallKey, Route]:
        return {key: route for key, route in list(self.routes.items()) if not route.writes}

    def __getstate__(self) -> dict[str, object]:
        """Leaves out the routes. Wherever it is loaded, the model's classes may have other code."""
        return {**vars(self), "snapshot": None, "routes": {}}


class History:
    """A module's states by their fingerprints, with the latest last.

    Attributes:
        current: The state whose engines are launched without looking first. The module may have left it.
    """

    def __init__(self, states: dict[object, State] | None = None) -> None:
        self.current: State | None = None
        self._states = states or {}
        self._latest: State | None = None
        self._previous: State | None = None  # the latest of another family
        self._keys: dict[CallKey, None] = {}
        self._new_in_a_row = self._rest = 0
        self._lock = threading.RLock()

    def state_for(self, module: Module, call: Call) -> State | None:
        """Returns the state that the module is in.

        None if it is in a new one at every call, so that no engine could serve.
        """
        if self._rest:  # looking costs milliseconds each time
            self._rest, self.current = self._rest - 1, None
            return None
        state = self.find(module)
        self._new_in_a_row = self._new_in_a_row + 1 if state.is_new and call.key in self._keys else 0
        state.is_new = False
        remember(self._keys, call.key, None)
        if self._new_in_a_row < _NEW_STATES_IN_A_ROW:
            return state
        if self._new_in_a_row % 2:  # it takes two looks in a row to see that it has settled
            self._rest = min(2 ** (self._new_in_a_row // 2), _LONGEST_REST)
        return None

    def find(self, module: Module, family: Family | None = None, is_known_to_differ: bool = False) -> State:
        """Returns the state that the module is in. One that is not known yet joins `family`, or begins its own."""
        with self._lock:
            earlier = self._latest.snapshot if self._latest else None
            for state in (self._latest, self._previous):
                if state and state.snapshot and not is_known_to_differ and state.snapshot.holds():
                    return self._enter(state)
            snapshot = Snapshot(module)
            key = snapshot.fingerprint(earlier), snapshot.devices()
            state = self._states.pop(key) if key in self._states else State(family or Family())
            self._states[key] = state
            state.snapshot = snapshot
            self._enter(state)
            self._trim()
            return state

    def repeat(self, route: Route, state: State) -> bool:
        """Sets the attributes that the route's call would have set. False if they are no longer known."""
        before, after = state.snapshot, route.after.snapshot
        tables: list[Any] = [change.table for change in route.writes]
        if not (before and after and all(before.copy_of(table) and after.copy_of(table) for table in tables)):
            state.routes = state.lasting_routes()
            return False
        for table, change in zip(tables, route.writes):
            table[change.key] = after.copy_of(table)[change.key]
        self.current = self._latest = route.after
        return True

    def _enter(self, state: State) -> State:
        if self._latest and state.family is not self._latest.family:
            self.release(keeping=(state.family, self._latest.family))
            self._previous = self._latest
        self.current = self._latest = state
        return state

    def release(self, keeping: tuple[Family, ...] = ()) -> None:
        """Frees what the other families hold on the GPU. Their plans stay, so that going back needs no build."""
        with self._lock:
            for state in self._states.values():
                if state.family not in keeping and (state.snapshot or not keeping):
                    state.release()
                    state.family.release()
            self.current = self.current if keeping else None

    def replace(self, family: Family, old: Substitute, new: Substitute) -> None:
        """Drops an engine for one that takes all its calls. Each of those is then compared anew."""
        with self._lock:
            family.substitutes = [other for other in family.substitutes if other is not old] + [new]
            for state in self._states.values():
                state.routes = {key: route for key, route in list(state.routes.items()) if route.substitute is not old}
        new.calls = old.calls

    def _trim(self) -> None:
        with_engines = [family for family in self.families() if family.substitutes]
        dropped = with_engines[:-_MOST_FAMILIES]
        idle = [key for key, state in self._states.items() if not state.family.substitutes]
        for key in (*idle, *self._states)[: max(len(self._states) - _MOST_STATES, 0)]:
            self._states.pop(key, None)
        self._states = {key: state for key, state in self._states.items() if state.family not in dropped}

    def families(self) -> list[Family]:
        """Lists them, with the latest last."""
        with self._lock:
            states = [*self._states.values(), *filter(None, [self._latest])]
        return list(dict.fromkeys(state.family for state in reversed(states)))[::-1]

    def __reduce__(self) -> tuple[object, ...]:
        with self._lock:
            return History, (dict(self._states),)
