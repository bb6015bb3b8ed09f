"""Handles the calls that run eagerly: counts them towards builds, and compares them with new engines."""

from __future__ import annotations

import time
from functools import partial
from typing import Any, Callable, NamedTuple, Sequence

from ...builder.inputs.ranges import with_fixed
from ...builder.transient import as_transient
from ...foreign import Module
from ..reasons import Fallback, Reason
from ..state.guards import Change, Guards, lies_within
from . import audits, signatures
from .building import queue
from .building.builds import Build, Builds
from .calls import Call
from .comparison import Comparison
from .config import Config
from .entries import CacheEntry, CompiledEngine
from .shared import lock, remember
from .signatures import CallSignature
from .states import MOST_ENGINES, State, States
from .views import Irreproducible

Run = Callable[[bool], object]  # runs a call eagerly, and is told whether an engine will be compared with it


class Outcome(NamedTuple):
    """The outcome of an eager call."""

    result: object
    fallback: Fallback  # why it ran eagerly
    entry: CacheEntry | None = None  # for the next such call


class EagerCall(NamedTuple):
    """An eager call's result, what it has changed in the module, and the resulting state."""

    result: object
    changes: list[Change]
    after: State


class Controller:
    """Owns a module's states and its builds."""

    def __init__(self, config: Config) -> None:
        self.states = States()
        self.builds = Builds(config, self.states)

    @property
    def config(self) -> Config:
        return self.builds.config

    def refusal(self, state: State, call: Call) -> Fallback | None:
        """Returns why such a call gets no engine in this state, if that is known."""
        signature, guards = state.group.signature_of(call), state.guards
        obstacle = Fallback(Reason.SPLIT) if self.config.is_split else call.obstacle or (guards and guards.obstacle)
        if not obstacle and self.config.examples == ():  # the examples have shown that, in any state
            obstacle = signature.refusal or self.config.refusal or Fallback(Reason.UNLIKE_EXAMPLES)
        with lock:
            if obstacle:
                signature.refuse(obstacle)
            return signature.refusal if obstacle or signature.status is signatures.Status.EAGER else None

    def observe(self, module: Module, state: State, call: Call, run: Run) -> Outcome:
        """Runs the call eagerly through `run`. It may start a build, or compare the result with an engine."""
        signature, guards = state.group.signature_of(call), state.guards or Guards(module)
        refusal = self.refusal(state, call)
        compiled = None if refusal else state.untried(call)
        unwanted = refusal or (None if compiled else self._note_miss(state, call, signature))
        build = None if unwanted else self._begin_build(module, state, guards, call, compiled)
        try:
            is_compared = bool(compiled or (build and not self.config.background))
            eager = self.run_eagerly(module, state, guards, call, partial(run, is_compared))
        except BaseException:
            if build:
                self.builds.cancel(build)
            raise
        if build:
            self.builds.note_result(build, eager.result)
            self.builds.submit(build)
        if self.builds.run_returned():
            compiled = state.untried(call) if is_compared else None
        if compiled:
            return self._compare(module, state, guards, call, eager, compiled)
        return Outcome(eager.result, unwanted or self._why_it_missed(state, call))

    def run_eagerly(
        self, module: Module, state: State, guards: Guards, call: Call, run: Callable[[], object]
    ) -> EagerCall:
        """Runs the call, and finds the state in which it leaves the module."""
        signature = state.group.signature_of(call)
        objects = [(value, _outline(value)) for value in call.state_objects()] if signature.may_keep_state else []
        start = time.perf_counter()
        result = run()
        seconds = time.perf_counter() - start
        grown = {type(value) for value, before in objects if _outline(value) != before}
        with lock:
            signature.may_keep_state = False
            signature.note_time(seconds if not state.entries.get(call.key) else 0)
            if grown:  # as a KV cache does. Seeing it here saves sending the model to a subprocess
                self.builds.stateful_types |= grown
                signature.refuse(Fallback(Reason.STATEFUL_ARGUMENT))
        changes = [] if guards.hold() else guards.changes()
        if not changes:
            return EagerCall(result, changes, state)
        sets_attributes = all(change.table is not None for change in changes)
        with lock:
            state.group.sets_attributes |= sets_attributes
        return EagerCall(result, changes, self.states.find(module, state.group if sets_attributes else None))

    def review(self, state: State, compiled: CompiledEngine) -> None:
        """Requests a fixed profile for a shape that has had most of an engine's recent calls.

        Its next call runs eagerly.
        """
        with lock:
            entries = {key: entry for key, entry in state.entries.items() if entry.compiled is compiled}
            key = max(entries, key=lambda key: entries[key].calls, default=None)
            signature = state.group.signatures.get(key[0]) if key and self.config.chooses_shapes else None
            dominates = key and signature and entries[key].calls > signatures.CALLS_PER_REVIEW / 2
            if (
                key
                and signature
                and dominates
                and signature.ask_for_fixed_profile(key, compiled.inputs.signature.profiles)
            ):
                del state.entries[key]
            for entry in entries.values():
                entry.calls = 0

    def sufficient_engines(self, module: Module) -> list[CompiledEngine]:
        """Returns the engines for the module's present state, if they cover all its calls so far."""
        state = self.states.find(module) if self.states.engines() else None
        if not state or any(signature.refusal for signature in state.group.signatures.values()):
            return []
        return state.engines()[::-1] if len(state.engines()) == len(self.states.engines()) else []

    def _note_miss(self, state: State, call: Call, signature: CallSignature) -> Fallback | None:
        """Counts a call that no engine accepts towards a build, or returns why there will be none."""
        present = state.engines()
        unwanted = self.config.obstacle(call, present)
        with lock:
            if not unwanted:
                served = None if self.config.background else sum(compiled.calls for compiled in present)
                signature.note_miss(call.key[1], served)
            elif signature.status is signatures.Status.WARMING_UP and not self._could_be_like_examples(call):
                signature.refuse(unwanted)
        return unwanted and (self._failure_of(state, call) or unwanted)

    def _could_be_like_examples(self, call: Call) -> bool:
        return any(inputs.fit(call, in_any_type=True, at_any_shape=True) for inputs in self.config.examples or ())

    def _misses_needed(self, state: State, call: Call) -> int:
        engines = sum(compiled.inputs.fit(call, at_any_shape=True) for compiled in state.engines())
        return state.group.signature_of(call).misses_needed(engines, self.builds.count, self.config.background)

    def _failure_of(self, state: State, call: Call) -> Fallback | None:
        failures = (state.failures.get((call.key, compiled.token)) for compiled in state.engines())
        return next((Fallback(Reason.ENGINE_FAILED, failure) for failure in failures if failure), None)

    def _why_it_missed(self, state: State, call: Call) -> Fallback:
        return self._failure_of(state, call) or state.group.signature_of(call).progress(
            self._misses_needed(state, call)
        )

    def _begin_build(
        self, module: Module, state: State, guards: Guards, call: Call, serving: CompiledEngine | None
    ) -> Build | None:
        """Starts a build if one is due, or if the cache has its engine.

        Given a `serving` engine, it adds a fixed profile.
        """
        signature = state.group.signature_of(call)
        if not signature.may_build or (serving and not signature.wants_fixed_profile(call.key)):
            return None
        if not serving and len(state.engines()) >= MOST_ENGINES:
            return None
        cached = None if serving else self.builds.cached_for(module, state, guards, call)
        if not (serving or cached or signature.is_due(self._misses_needed(state, call))):
            return None
        build = self.builds.begin(module, state, guards, call, replaces=serving)
        if build:
            self.builds.prepare(build, module, call, partial(self._shapes_to_try, build, call, serving), cached)
        return build if build and build.work else None

    def _shapes_to_try(self, build: Build, call: Call, serving: CompiledEngine | None) -> list[Any]:
        """Lists the `shapes=` of each build to try for a call, until one succeeds."""
        latest, example = build.named(call.key[1]), self.config.example_for(call)
        if serving:
            return [with_fixed(serving.inputs.signature.profiles, latest)]
        if example:
            return [list(example.signature.profiles) or None]
        if self.config.options.get("shapes") is not None:
            return [self.config.options["shapes"]]
        return build.signature.shapes_to_try(latest, list(map(build.named, build.signature.shapes.copy())))

    def _compare(
        self, module: Module, state: State, guards: Guards, call: Call, eager: EagerCall, compiled: CompiledEngine
    ) -> Outcome:
        """Compares the engine with the eager result.

        If they agree, it adds a cache entry and widens the value guard.
        """
        if not _are_its_own(eager.changes, guards, compiled):
            return Outcome(eager.result, Fallback(Reason.COMPARING))
        present = state.entries.get(call.key)
        has_approved_shapes = bool(present and present.compiled is compiled)
        try:
            if not (has_approved_shapes or compiled.is_shown_right_by(call)):
                return Outcome(eager.result, Fallback(Reason.CONSTANT_INPUTS))
            comparison = Comparison.after(module, compiled, call, eager.result, eager.after)
            entry = comparison.entry
            rejection_reason = comparison.approve(has_approved_shapes, self.config.fallback)
        except Irreproducible:
            return Outcome(eager.result, Fallback(Reason.SHARED_MEMORY))
        except Exception as error:  # whatever has failed, the eager result is right
            failure = f"At the shapes {call}: {error}"
            if _has_stayed(eager) and not as_transient(error):
                remember(state.failures, (call.key, compiled.token), failure)
            return Outcome(eager.result, Fallback(Reason.ENGINE_FAILED, failure))
        if rejection_reason:
            if comparison.is_repairable:
                self._count_towards_a_repair(state, call, compiled)
            return Outcome(eager.result, rejection_reason)
        general = entry.for_other_shapes(comparison.outputs)
        if eager.after is not state:
            entry.writes = eager.changes
        with lock:
            if compiled not in state.group.engines:  # another thread has withdrawn it meanwhile
                return Outcome(eager.result, Fallback(Reason.COMPARING))
            if compiled.replaces:  # each of its calls is then compared anew
                self.states.drop(state.group, compiled.replaces)
                compiled.calls, compiled.replaces = compiled.replaces.calls, None
            state.group.signature_of(call).note_agreement()
            remember(state.entries, call.key, entry)
            if general:
                remember(state.entries, (call.key[0], call.pattern(), compiled.token), general)
        queue.announce_serving(compiled.token)
        return Outcome(eager.result, Fallback(Reason.NEW_VALUES if has_approved_shapes else Reason.COMPARING), entry)

    def _count_towards_a_repair(self, state: State, call: Call, compiled: CompiledEngine) -> None:
        """Counts a call whose values overflow the engine.

        After enough of those, one is the example for another build.
        """
        signature = state.group.signature_of(call)
        if not self._note_miss(state, call, signature) and signature.is_due(self._misses_needed(state, call)):
            remember(
                state.failures, (call.key, compiled.token), f"At the shapes {call}, its activations overflow fp16."
            )

    def audit(self, module: Module, state: State, call: Call, run: Run, audited: CacheEntry) -> Outcome:
        """Runs the call eagerly through `run`, and withdraws the entry's engine if it disagrees."""
        start, compiled, guards = time.perf_counter(), audited.compiled, state.guards or Guards(module)
        eager = self.run_eagerly(module, state, guards, call, partial(run, True))
        mismatch, is_certain = None, False
        try:
            if _are_its_own(eager.changes, guards, compiled):
                mismatch, is_certain = Comparison.after(module, compiled, call, eager.result, eager.after).audit()
        except Exception as error:  # whatever has failed, the eager result is right
            mismatch = None if as_transient(error) else str(error)
        mismatch = mismatch if mismatch and _has_stayed(eager) else None
        with lock:
            is_certain |= compiled.audits.note(time.perf_counter() - start, bool(mismatch))
        if mismatch and is_certain and self._withdraw(state, guards, compiled):
            return Outcome(eager.result, Fallback(Reason.WITHDRAWN, f"At the shapes {call}: {mismatch}"))
        return Outcome(eager.result, Fallback(Reason.AUDIT))

    def _withdraw(self, state: State, guards: Guards, compiled: CompiledEngine) -> bool:
        """Drops an engine, so that later calls start another build. Returns False if another thread has dropped it."""
        with lock:
            if compiled not in state.group.engines:
                return False
            served = {key[0] for key, entry in state.entries.items() if entry.compiled is compiled}
            for layout in served & state.group.signatures.keys():
                state.group.signatures[layout].note_withdrawal()
            self.states.drop(state.group, compiled)
            self.states.forget_entries()
            audits.audit_all_next()
        if guards.verify():  # otherwise an uncounted write to the weights was the cause, and the engine itself is right
            self.builds.rule_out(state.group, compiled.engine)
        return True


def _are_its_own(changes: Sequence[Change], guards: Guards, compiled: CompiledEngine) -> bool:
    """Whether an engine's call makes these changes too. Any other change may be another thread's."""
    return all(
        change.table is not None and lies_within(guards.attribute_of(change), compiled.writes) for change in changes
    )


def _has_stayed(eager: EagerCall) -> bool:
    """Whether the module is still in the state in which the call has left it."""
    after = eager.after.guards
    return bool(after and after.hold() and after.samples_hold())


def _outline(value: object) -> object:
    """Returns an argument's structure and shapes, without its tensors' values."""
    return Call((value,), {}).key[:2]
