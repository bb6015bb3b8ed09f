"""Replaces a module's `forward`, and sends each call to an engine if the guards pass, or else to PyTorch."""

from __future__ import annotations

import logging
import sys
import threading
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, Iterator

from ... import trees
from ...errors import TrtsafeError
from ...kinds import Args, Kwargs
from ...optional import torch
from ...runtime import emulation
from ...torch_private import is_compiling, tracing_state
from ..export import draws
from ..reasons import PASSING, RULE_OUT_PARTS, Fallback, Reason
from ..state import output_attributes
from ..state.objects import ForwardWrapper
from . import calls, signatures
from .calls import Call, ambient_obstacle, mode_obstacle
from .config import Config
from .controller import Controller
from .entries import CacheEntry, EngineCall
from .prediction import Predictor
from .shared import lock
from .states import State
from .submodules import Approvals, PartitionedCall
from .value_guard import Launch, rejection_reason

_ALL_IN_TORCH = object()
_BUILDING = Fallback(Reason.BUILDING)
_NEED_A_COMPARISON = (Reason.NEW_VALUES, Reason.OVERFLOW, Reason.AUDIT)
_is_grad_enabled = torch.is_grad_enabled


class _Thread(threading.local):
    outer: Any = None  # the call that this thread is within: a `PartitionedCall`, or `_ALL_IN_TORCH`
    is_quiet = False


_thread = _Thread()


@contextmanager
def within(outer: object) -> Iterator[None]:
    """A context in which this thread's calls count as submodule calls within `outer`."""
    before, _thread.outer = _thread.outer, outer
    try:
        yield
    finally:
        _thread.outer = before


@contextmanager
def quiet() -> Iterator[None]:
    """A context in which this thread's calls log nothing. `compile` logs one message for its own calls instead."""
    before, _thread.is_quiet = _thread.is_quiet, True
    try:
        yield
    finally:
        _thread.is_quiet = before


class Dispatcher(ForwardWrapper):
    """Dispatches the calls of the model, or of a submodule. A submodule's engine runs only if its parent has none.

    Attributes:
        fallbacks: For each reason for a fallback, its first detail and its count of calls.
        engine_calls: Of the calls that came from outside the model, those in which an engine ran.
        torch_calls: The other calls from outside the model.
    """

    __slots__ = ("_approvals", "_predictor", "controller", "engine_calls", "fallbacks", "torch_calls")

    def __init__(self, config: Config) -> None:
        self.controller = Controller(config)
        self.fallbacks: dict[Reason, tuple[str, int]] = {}
        if config.refusal:  # `compile` has logged it
            self.fallbacks[config.refusal.reason] = config.refusal.detail, 0
        self.engine_calls = self.torch_calls = 0
        self._approvals = Approvals()  # used while the module changes at every call
        self._predictor = Predictor()

    def release(self) -> None:
        self._predictor.reset()
        self.controller.builds.cancel_all()
        self.controller.states.release()

    def detach(self) -> None:
        self.release()
        super().detach()

    def lasting_fallbacks(self) -> list[Fallback]:
        return [
            Fallback(reason, detail) for reason, (detail, _) in self.fallbacks.copy().items() if reason not in PASSING
        ]

    def forget_calls(self) -> None:
        """Resets the counts, after the calls that `compile` has made."""
        with lock:
            self.engine_calls = self.torch_calls = 0
            self.fallbacks = {reason: (detail, 0) for reason, detail in self.lasting_fallbacks()}
            for compiled in self.controller.states.engines():
                compiled.calls = 0

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        if is_compiling():
            return self.torch_forward(*args, **kwargs)
        outer = _thread.outer
        if outer is _ALL_IN_TORCH:  # every submodule passes here at each step of `generate`, so this is inlined
            module = self.module
            return self.replaced(*args, **kwargs) if self.replaced else type(module).forward(module, *args, **kwargs)
        predicted, running = (None, None) if outer or tracing_state() else self._predictor.launch(args, kwargs)
        shadows = outer and outer.shadows
        reason = ambient_obstacle() or mode_obstacle(1 if shadows else 0)
        called = self.called_module(sys._getframe(1))
        if called is not self.module:
            return self.forward_of(called)(*args, **kwargs)
        stateful = self.controller.builds.stateful_types
        if stateful and not stateful.isdisjoint(map(type, (*args, *kwargs.values()))):
            reason = Reason.STATEFUL_ARGUMENT
        if reason:
            self.note(Fallback(reason), outer)
            return self.in_torch(args, kwargs)
        if shadows:
            with shadows.paused():
                return self._slow_path(Call(args, kwargs), outer)
        call, state, launch = Call(args, kwargs), self.controller.states.current, None
        entry = state and state.entries.get(call.key)
        if state and not (entry or (outer and outer.recorded)):
            if state.group.can_skip_guards(call):
                return self._fall_back(call, outer, _BUILDING)
            entry, launch = (None, None) if call.needs_torch() else self._at_new_shapes(state, call)
        if state and entry and (outer is None or outer.allows(entry)) and not call.needs_torch():
            result = self._run_entry(entry, state, call, outer, launch, running if entry is predicted else None)
            if type(result) is not Reason:
                return result
        return self._slow_path(call, outer)

    def _at_new_shapes(self, state: State, call: Call) -> tuple[CacheEntry | None, Launch | None]:
        """Launches an engine whose range covers the call."""
        for entry in state.entries_for_new_shapes(call):
            with suppress(TrtsafeError):  # the call is outside its range, or else a comparison will tell
                launch = entry.launch_at_new_shapes(call)
                return launch and entry, launch
        return None, None

    def _run_entry(
        self,
        entry: CacheEntry,
        state: State,
        call: Call,
        outer: PartitionedCall | None,
        launch: Launch | None = None,
        running: EngineCall | None = None,
    ) -> object:
        """Returns the call's result, or the `Reason` why the entry cannot run it. It may have been launched already."""
        try:
            launch = launch or entry.launch(call.args, call.kwargs, running)
        except TrtsafeError as error:
            with lock:
                self.fallbacks.setdefault(Reason.ENGINE_FAILED, (str(error), 0))
            return Reason.ENGINE_FAILED
        reason = self._confirm(entry, state, launch, outer)
        if reason in _NEED_A_COMPARISON:
            return self._observe(state, call, outer, entry if reason is Reason.AUDIT else None)
        if not reason and entry.compiled.metadata.output_attributes:
            return output_attributes.assign_from(self.module, launch.result)
        return reason or launch.result

    def _confirm(self, entry: CacheEntry, state: State, launch: Launch, outer: PartitionedCall | None) -> Reason | None:
        """Checks the guards while the GPU works.

        Returns the reason if one fails, and otherwise counts the engine's call.
        """
        guards, compiled = state.guards, entry.compiled
        if not (guards and guards.is_watched and guards.hold()) or guards.needs_torch():
            return Reason.CHANGED
        started = compiled.guard.start(launch, guards.samples)
        if not outer:  # all this comes before the sync, as everything after it adds to the call's latency
            self._predictor.note(entry, launch.inputs)
        with lock:
            is_audited = compiled.rule and compiled.audits.is_due()
            self._count(entry, outer, 1)
            if not compiled.calls % signatures.CALLS_PER_REVIEW:
                self.controller.review(state, compiled)
        reason = rejection_reason(started) or (Reason.AUDIT if is_audited else None)
        if launch.new_key and not state.add_if_shape_guards_hold(launch.new_key, entry, launch.outputs):
            reason = Reason.COMPARING
        if not reason and entry.writes and not self.controller.states.repeat(entry, state):
            reason = Reason.CHANGED
        if reason:
            with lock:
                self._count(entry, outer, -1)
        elif compiled.metadata.unused_draws:
            draws.repeat(compiled.metadata.unused_draws)
        return reason

    def _count(self, entry: CacheEntry, outer: PartitionedCall | None, calls: int) -> None:
        entry.calls += calls
        entry.compiled.calls += calls
        (outer or self).engine_calls += calls

    def _slow_path(self, call: Call, outer: PartitionedCall | None) -> object:
        """Handles a call for which the current state has no cache entry."""
        controller, reason = self.controller, call.needs_torch() or self._lasting_obstacle(call)
        if reason:
            controller.states.pause()
            return self._fall_back(call, outer, Fallback(reason))
        if outer and outer.recorded is not None and self not in outer.recorded:
            return self.torch_forward(*call.args, **call.kwargs)
        try:
            state = controller.states.state_for(self.module, call, controller.builds.has_begun)
        except Exception as error:  # an attribute may be any object, and do anything when it is looked at
            return self._fall_back(call, outer, Fallback(Reason.UNREADABLE_STATE, repr(error)))
        controller.builds.cancel_outdated()
        if not state and controller.builds.tasks():  # its submodules need no engines if that build succeeds
            return self._fall_back(call, outer, _BUILDING)
        if not state:
            return self._in_parts(call, outer, Fallback(Reason.ALWAYS_CHANGING), self._approvals)
        if state.guards and (reason := state.guards.needs_torch()):
            return self._fall_back(call, outer, Fallback(reason))
        if outer and outer.recorded:
            return outer.recorded[self](state, call)
        return self._slow_path_in(state, call, outer)

    def _slow_path_in(self, state: State, call: Call, outer: PartitionedCall | None) -> object:
        entry, refusal = state.entries.get(call.key), self.controller.refusal(state, call)
        if entry and (outer is None or outer.allows(entry)):
            result = self._run_entry(entry, state, call, outer)
            return self._fall_back(call, outer, Fallback(result)) if type(result) is Reason else result
        if entry and outer:
            return self._follow(entry, call, self._run_eagerly(call, outer, is_compared=True), outer)
        if refusal and refusal.reason in RULE_OUT_PARTS:
            return self._fall_back(call, outer, refusal)
        if refusal and not state.group.signature_of(call).may_keep_state:
            return self._in_parts(call, outer, refusal, state.group.approvals)
        return self._observe(state, call, outer)

    def _observe(
        self, state: State, call: Call, outer: PartitionedCall | None, audited: CacheEntry | None = None
    ) -> object:
        """Runs a call eagerly, and counts it towards a build or compares it with an engine."""
        run = partial(self._run_eagerly, call, outer)
        if audited:
            outcome = self.controller.audit(self.module, state, call, run, audited)
        else:
            outcome = self.controller.observe(self.module, state, call, run)
        self.note(outcome.fallback, outer)
        if outer and outcome.entry and not outer.allows(outcome.entry):
            return self._follow(outcome.entry, call, outcome.result, outer)
        return outcome.result

    def _lasting_obstacle(self, call: Call) -> Reason | None:
        takes_cpu_calls = self.controller.config.takes_cpu_calls or emulation.emulator
        if not (takes_cpu_calls or calls.is_on_gpu(self.module, call)):
            return Reason.ON_CPU
        if _is_grad_enabled() and any(weight.requires_grad for weight in self.module.parameters()):
            return Reason.REQUIRES_GRAD
        return None

    def _follow(self, entry: CacheEntry, call: Call, result: object, whole: PartitionedCall) -> object:
        try:
            _, named = trees.flatten(entry.compiled.outputs_of(self.module, result))
            whole.follow(entry, entry.compiled.inputs.tensors_in(call), [tensor for _, tensor in named])
        except TrtsafeError:
            whole.is_complete = False
        return result

    def _fall_back(self, call: Call, outer: PartitionedCall | None, fallback: Fallback) -> object:
        self.note(fallback, outer)
        return self._run_eagerly(call, outer, is_compared=False)

    def _run_eagerly(self, call: Call, outer: PartitionedCall | None, is_compared: bool) -> object:
        """Runs the whole module eagerly. Shadow tensors pass through it too, unless an engine will compute them."""
        with outer.shadows if outer and outer.shadows and not is_compared else nullcontext():
            return self.in_torch(call.args, call.kwargs)

    def _in_parts(self, call: Call, outer: PartitionedCall | None, fallback: Fallback, approvals: Approvals) -> object:
        """Runs the module's own `forward`, with engines for the submodules that are approved for such a call."""

        def run(whole: PartitionedCall) -> object:
            with whole.shadows or nullcontext(), within(whole):
                return self.torch_forward(*call.args, **call.kwargs)

        if outer:
            self.note(fallback, outer)
            return run(outer)
        if fault := approvals.fault_at(call):
            return self._fall_back(call, None, fault)
        result, whole = approvals.run(call.pattern(), run)
        self.note(fallback, None, counts=not whole.engine_calls)
        with lock:
            self.engine_calls += bool(whole.engine_calls)
        if whole.shadows or whole.has_waiting_engines:
            self.note(approvals.fault_at(call) or Fallback(Reason.CHECKING_PARTS), None, counts=False)
        return result

    def in_torch(self, args: Args, kwargs: Kwargs) -> object:
        """Calls the module's own `forward` eagerly, without engines for its submodules either."""
        outer, _thread.outer = _thread.outer, _ALL_IN_TORCH
        try:
            return self.torch_forward(*args, **kwargs)
        finally:
            _thread.outer = outer

    def note(self, fallback: Fallback, outer: PartitionedCall | None, counts: bool = True) -> None:
        """Records a fallback to PyTorch, and logs each reason once."""
        self._predictor.reset()
        with lock:
            is_first = fallback.reason not in self.fallbacks
            detail, count = self.fallbacks.get(fallback.reason, (fallback.detail, 0))
            self.fallbacks[fallback.reason] = fallback.detail if fallback.reason in PASSING else detail, count + 1
            self.torch_calls += counts and outer is None
        if (is_first or fallback.reason is Reason.WITHDRAWN) and not _thread.is_quiet:
            level = logging.INFO if fallback.reason in PASSING else logging.WARNING
            logging.getLogger("trtsafe").log(level, "trtsafe: %s falls back to PyTorch. %s", self.label, fallback)

    @property
    def label(self) -> str:
        name, kind = self.controller.config.name, type(self.module).__name__
        return f"{name!r} ({kind})" if name else kind
