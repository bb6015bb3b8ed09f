"""Stands in a module's `forward`, and sends each call to an engine that has agreed with it, or else to torch."""

from __future__ import annotations

import logging
import sys
import threading
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

from ... import trees
from ...errors import TrtsafeError
from ...foreign import Module
from ...kinds import Args, Kwargs
from ...optional import torch
from ..state.objects import ForwardWrapper
from . import calls, demand
from .calls import Call, CallKey, ambient_obstacle, is_compiling, mode_obstacle
from .history import State
from .learner import COMPARING, FAILED, WAITING, Learner
from .parts import Approvals, Whole
from .routes import Route

CHECKING = "Its result is checked, as after each new shape or engine."
TOO_FAR_OFF = "With its parts' engines, it would be too far off."
PASSING_REASONS = (COMPARING, WAITING, CHECKING)
_MISSED, _ALL_IN_TORCH = object(), object()
_REPEATS_FOR_A_HABIT = 16  # a wrong guess costs one run of the engine
_is_grad_enabled = torch.is_grad_enabled


class _Habit(NamedTuple):
    """The call that a module keeps getting."""

    key: CallKey
    route: Route
    state: State


class _Thread(threading.local):
    outer: Any = None  # the call that this thread is within: a `Whole`, or `_ALL_IN_TORCH`


_thread = _Thread()


class Dispatcher(ForwardWrapper):
    """Serves the calls of the whole model, or of a part. A part's acts only where what is around it gets no engine.

    Attributes:
        reasons: Why torch has run, each with its details and a count of calls.
        engine_calls: Of the calls that came from outside the model, those in which an engine ran.
        torch_calls: The others.
    """

    __slots__ = (
        "_approvals",
        "_habit",
        "_last_key",
        "_logged",
        "_repeats",
        "engine_calls",
        "learner",
        "reasons",
        "torch_calls",
    )

    def __init__(self, module: Module, learner: Learner) -> None:
        self.learner = learner
        self.reasons: dict[str, tuple[str, int]] = {}
        self.engine_calls = self.torch_calls = 0
        self._approvals = Approvals()  # for as long as the module changes at every call
        self._logged: set[str] = set()
        self._habit: _Habit | None = None
        self._repeats = 0
        self._last_key: object = None
        self.attach(module)

    def release(self) -> None:
        self._habit = None
        self.learner.history.release()

    def detach(self) -> None:
        self.release()
        super().detach()

    def lasting_reasons(self) -> list[str]:
        lasting = {reason: detail for reason, (detail, _) in self.reasons.items() if reason not in PASSING_REASONS}
        return [f"{reason} {detail}".rstrip() for reason, detail in lasting.items()]

    def end_rehearsal(self) -> None:
        """Forgets the calls that `compile` has made."""
        self.learner.recipe.end_rehearsal()
        self.learner.error, self.engine_calls, self.torch_calls = None, 0, 0
        self.reasons = {
            reason: (detail, 0) for reason, (detail, _) in self.reasons.items() if reason not in PASSING_REASONS
        }
        for family in self.learner.history.families():
            for substitute in family.substitutes:
                substitute.calls = 0

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        if is_compiling():
            return self.torch_forward(*args, **kwargs)
        outer = _thread.outer
        if outer is _ALL_IN_TORCH:  # each part comes by here at each step of `generate`, so it is spelled out
            module = self.module
            return self.replaced(*args, **kwargs) if self.replaced else type(module).forward(module, *args, **kwargs)
        shadows = outer and outer.shadows
        reason = ambient_obstacle() or mode_obstacle(1 if shadows else 0)
        state, habit, carriers = self.learner.history.current, self._habit, self.learner.carriers
        if habit and habit.state is state and not (reason or outer or habit.route.is_being_captured()):
            result = self._launch_by_habit(habit, args, kwargs)
            if result is not _MISSED:
                return result
        called = self.called_module(sys._getframe(1))
        if called is not self.module:
            return self.forward_of(called)(*args, **kwargs)
        if carriers and not carriers.isdisjoint(map(type, (*args, *kwargs.values()))):
            reason = "It keeps state in an argument, as a model that generates does."
        if reason:
            self._note(reason, outer)
            return self.in_torch(args, kwargs)
        if shadows:
            with shadows.paused():
                return self._attend(Call(args, kwargs), outer)
        call = Call(args, kwargs)
        route = state and state.routes.get(call.key)
        if state and route and (outer is None or outer.allows(route)) and not call.needs_torch():
            result = self._launch(route, state, call, outer)
            if result is not _MISSED:
                return result
        return self._attend(call, outer)

    def _launch(self, route: Route, state: State, call: Call, outer: Whole | None) -> object:
        """Starts the engine, and compares the module with its snapshot while the GPU works."""
        try:
            result = route.run(call.args, call.kwargs)
        except TrtsafeError as error:
            self.reasons.setdefault(FAILED, (str(error), 0))
            return _MISSED
        if not self._confirm(route, state, outer):
            return _MISSED
        self._repeats, self._last_key = (self._repeats + 1) * (call.key == self._last_key), call.key
        if self._repeats >= _REPEATS_FOR_A_HABIT:
            self._habit = _Habit(call.key, route, state)
        return result

    def _launch_by_habit(self, habit: _Habit, args: Args, kwargs: Kwargs) -> object:
        """Starts the engine of the call that keeps coming, and looks at this call only while the GPU works."""
        try:
            result = habit.route.run(args, kwargs)
        except Exception:  # it is another kind of call
            result = _MISSED
        call = Call(args, kwargs)
        is_usual = result is not _MISSED and call.key == habit.key and not call.needs_torch()
        is_usual = is_usual and self.called_module(sys._getframe(2)) is self.module
        if is_usual and self._confirm(habit.route, habit.state, None):
            return result
        self._habit, self._repeats = None, 0
        return _MISSED

    def _confirm(self, route: Route, state: State, outer: Whole | None) -> bool:
        """Whether the module is still in `state`. If so, the engine's call counts, with its effects."""
        snapshot = state.snapshot
        if not (snapshot and snapshot.holds()) or (_is_grad_enabled() and snapshot.wants_gradient()):
            return False
        if route.writes and not self.learner.history.repeat(route, state):
            return False
        route.calls += 1
        route.substitute.calls += 1
        if not route.substitute.calls % demand.CALLS_PER_REVIEW and self.learner.review(state, route.substitute):
            self._habit, self._repeats = None, 0
        if outer is None:
            self.engine_calls += 1
        else:
            outer.has_used_an_engine = True
        return True

    def _attend(self, call: Call, outer: Whole | None) -> object:
        """Serves a call that the latest state has no engine for."""
        reason = call.needs_torch() or self._lasting_obstacle(call)
        if reason:
            self.learner.history.current = None  # or its engine would be launched in vain
            return self._decline(call, outer, reason)
        try:
            state = self.learner.history.state_for(self.module, call)
        except Exception as error:  # an attribute may be any object, and do anything when it is looked at
            return self._decline(call, outer, "Its state cannot be read.", repr(error))
        if not state:
            return self._in_parts(call, outer, "It changes at every call.", self._approvals)
        route, refusal = state.routes.get(call.key), self.learner.refusal(state, call)
        if _is_grad_enabled() and state.snapshot and state.snapshot.wants_gradient():
            return self._decline(call, outer, calls.GRADIENT)
        if route and (outer is None or outer.allows(route)):
            result = self._launch(route, state, call, outer)
            return self._decline(call, outer, FAILED) if result is _MISSED else result
        if route and outer:
            return self._follow(route, call, self._run_beside(call, outer, is_compared=True), outer)
        if refusal and not refusal.allows_parts:
            return self._decline(call, outer, refusal.reason)
        if refusal and not state.family.demand_for(call).is_new:
            return self._in_parts(call, outer, refusal.reason, state.family.approvals)
        lesson = self.learner.observe(self.module, state, call, partial(self._run_beside, call, outer))
        self._note(lesson.reason, outer, lesson.detail)
        if outer and lesson.route:
            return self._follow(lesson.route, call, lesson.result, outer)
        return lesson.result

    def _lasting_obstacle(self, call: Call) -> str | None:
        if not calls.is_on_gpu(self.module, call) and not self.learner.recipe.takes_cpu_calls:
            return "It runs on the CPU."
        if _is_grad_enabled() and any(weight.requires_grad for weight in self.module.parameters()):
            return calls.GRADIENT
        return None

    def _follow(self, route: Route, call: Call, result: object, whole: Whole) -> object:
        try:
            whole.follow(route, route.substitute.inputs_in(call), [tensor for _, tensor in trees.flatten(result)[1]])
        except TrtsafeError:
            whole.is_complete = False
        return result

    def _decline(self, call: Call, outer: Whole | None, reason: str, detail: str = "") -> object:
        self._note(reason, outer, detail)
        return self._run_beside(call, outer, is_compared=False)

    def _run_beside(self, call: Call, outer: Whole | None, is_compared: bool) -> object:
        """Runs it all in torch. Shadows go through it too, unless an engine is to give those of its result."""
        with outer.shadows if outer and outer.shadows and not is_compared else nullcontext():
            return self.in_torch(call.args, call.kwargs)

    def _in_parts(self, call: Call, outer: Whole | None, reason: str, approvals: Approvals) -> object:
        """Runs the module's own code, with engines for those of its parts that are approved at these shapes."""

        def run(whole: Whole) -> object:
            with whole.shadows or nullcontext():
                return self._run(call.args, call.kwargs, whole)

        if outer:
            self._note(reason, outer)
            return run(outer)
        fault = approvals.fault_at(call.key[1])
        if fault:
            return self._decline(call, None, TOO_FAR_OFF, f"At the shapes {call}, a result {fault}.")
        result, whole = approvals.run(call.key[1], run)
        self._note(reason, None, counts=not whole.has_used_an_engine)
        self.engine_calls += whole.has_used_an_engine
        if whole.shadows or whole.has_waiting_engines:
            self._note(CHECKING, None, counts=False)
        return result

    def in_torch(self, args: Args, kwargs: Kwargs) -> object:
        """Calls the module's own `forward`, with no engine for any part either."""
        return self._run(args, kwargs, _ALL_IN_TORCH)

    def _run(self, args: Args, kwargs: Kwargs, within: object) -> object:
        outer, _thread.outer = _thread.outer, within
        try:
            return self.torch_forward(*args, **kwargs)
        finally:
            _thread.outer = outer

    def _note(self, reason: str, outer: Whole | None, detail: str = "", counts: bool = True) -> None:
        """Records that torch runs, and logs each reason once."""
        recipe = self.learner.recipe
        first_detail, count = self.reasons.get(reason, (detail, 0))
        self.reasons[reason] = first_detail, count + 1
        self.torch_calls += counts and outer is None
        if reason not in self._logged:
            self._logged.add(reason)
            if recipe.is_rehearsing:  # `compile` says it all in one message
                return
            level = logging.INFO if reason in PASSING_REASONS else logging.WARNING
            who = f"{recipe.name!r} ({type(self.module).__name__})" if recipe.name else type(self.module).__name__
            logging.getLogger("trtsafe").log(
                level, "trtsafe: torch runs %s. %s", who, f"{reason} {first_detail}".rstrip()
            )

    def __getstate__(self) -> tuple[None, dict[str, object]]:
        slots = {name: getattr(self, name) for name in (*ForwardWrapper.__slots__, *self.__slots__)}
        return None, {**slots, "_habit": None}
