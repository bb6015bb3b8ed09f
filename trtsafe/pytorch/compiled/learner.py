"""Learns from a module's calls in torch: what they change, which engine agrees with them, and when to build one."""

from __future__ import annotations

import threading
import time
from contextlib import nullcontext
from functools import partial
from typing import Callable, NamedTuple

from ... import trees
from ...builder.onnx.source import UnknownLayer
from ...builder.ranges import NamedShapes
from ...builder.steps import TooImprecise
from ...errors import BuildError
from ...foreign import Module
from ..export.subject import Arguments, named_arguments
from ..state import copies
from ..state.snapshot import Change, Snapshot
from . import demand as demand_module
from . import substitutes
from .calls import Call
from .demand import Demand, Refusal, remember
from .effects import Observer, carries_state
from .history import History, State
from .recipe import Recipe
from .routes import Route, Substitute

COMPARING = "It is compared with its engine, as at each first call of a kind."
WAITING = "It is waiting until an engine would pay."
FAILED = "Its engine has failed on some calls."
_NO_FASTER = "Its engine was no faster than torch."
_MOST_ENGINES = 8  # for one set of weights
Run = Callable[[bool], object]  # makes a call in torch, and is told whether an engine will be held to its result


class Lesson(NamedTuple):
    """What came of a call in torch."""

    result: object
    reason: str  # why torch served it
    detail: str = ""
    route: Route | None = None  # for the next such call


class _Outcome(NamedTuple):
    """A call in torch: its result, its time, and what it has changed."""

    result: object
    seconds: float
    changes: list[Change]
    after: State


class Learner:
    """Knows a module's states, and the engines for each.

    Attributes:
        carriers: The types of arguments that carry state from call to call. torch serves all calls with one.
        first_calls: How many calls were the first of their form in a family of states.
        error: Why the builder has failed on the examples, if it has.
    """

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.history = recipe, History()
        self.carriers: set[type] = set()
        self.error: Exception | None = None
        self.first_calls = 0
        self._builds, self._changes_itself = 0, False
        self._building = threading.Lock()

    def refusal(self, state: State, call: Call) -> Refusal | None:
        """Tells why no engine can serve such a call in this state, as far as is known."""
        obstacle = call.obstacle or (state.snapshot and state.snapshot.obstacle)
        if self.recipe.is_split:
            obstacle = "parts= names its parts."
        return Refusal(obstacle) if obstacle else state.family.demand_for(call).refusal

    def observe(self, module: Module, state: State, call: Call, run: Run) -> Lesson:
        """Has `run` serve the call in torch, and learns what there is to learn from it."""
        is_possible = not self.refusal(state, call)
        substitute = state.untried(call) if is_possible else None
        wants_build = is_possible and self._is_due(state, call, substitute)
        if wants_build and self._building.acquire(blocking=False):  # other threads go on in torch meanwhile
            try:
                return self._build_after(module, state, call, run, substitute)
            finally:
                self._building.release()
        outcome = self._run(module, state, call, run, is_compared=bool(substitute))
        if not substitute or self.refusal(state, call):
            return self._count(module, state, call, outcome)
        if outcome.after is not state and call.key not in state.followed:  # the next such call will be followed
            return Lesson(outcome.result, COMPARING)
        return self._compare(module, state, call, outcome, substitute)

    def review(self, state: State, substitute: Substitute) -> bool:
        """Sends the next call at a shape to torch, for a build, if that has had most of an engine's latest calls."""
        routes = {key: route for key, route in list(state.routes.items()) if route.substitute is substitute}
        counts = {key: route.calls for key, route in routes.items()}
        for route in routes.values():
            route.calls = 0
        key = max(counts, key=counts.__getitem__, default=None)
        demand = state.family.demands.get(key[0]) if key and self.recipe.chooses_shapes else None
        if not (key and demand) or counts[key] <= demand_module.CALLS_PER_REVIEW / 2:
            return False
        return demand.note_dominant(key, substitute.signature.profiles) and bool(state.routes.pop(key, None))

    def _is_due(self, state: State, call: Call, serving: Substitute | None) -> bool:
        """Whether to build at this call. Where an engine is `serving` it already, that is only for a fixed profile."""
        demand = state.family.demand_for(call)
        if serving:
            return demand.dominant.get(call.key) is False
        if self.recipe.obstacle(call, state.family.substitutes) or len(state.family.substitutes) >= _MOST_ENGINES:
            return False
        if self.recipe.is_rehearsing:
            return demand.is_ripe or not self.recipe.name
        return demand.is_due(call.key, self._builds)

    def _run(
        self, module: Module, state: State, call: Call, run: Run, is_compared: bool, builds: bool = False
    ) -> _Outcome:
        """Makes the call, and looks for its effects: closely if an engine is to serve such calls from now on."""
        demand, before = state.family.demand_for(call), state.snapshot or Snapshot(module)
        follows_values = builds or (self._changes_itself and call.key not in state.followed)
        observer = Observer(before, call, follows_values) if is_compared or follows_values or demand.is_new else None
        self.first_calls += demand.is_new
        demand.is_new, start = False, time.perf_counter()
        with observer.watching() if observer else nullcontext():
            result = run(is_compared)
        seconds = time.perf_counter() - start
        changes = before.changes() if observer or not before.holds() else []
        obstacle = None
        if observer:
            changed = observer.changed_arguments()
            self.carriers = self.carriers | {type(argument) for argument in changed if carries_state(argument)}
            obstacle = "It changes an argument in place." if changed else observer.obstacle(module, changes)
        if obstacle:
            demand.refusal = Refusal(obstacle)
        elif follows_values:
            remember(state.followed, call.key, None)
        after = state
        if changes:
            family = state.family if call.key in state.followed else None
            after = self.history.find(module, family, is_known_to_differ=True)
            self._changes_itself |= after is not state
        return _Outcome(result, seconds, changes, after)

    def _count(self, module: Module, state: State, call: Call, outcome: _Outcome) -> Lesson:
        """Adds a call that no engine could take to the demand for one."""
        refusal, demand = self.refusal(state, call), state.family.demand_for(call)
        present = state.family.substitutes
        if refusal:
            return Lesson(outcome.result, refusal.reason)
        unwanted = self.recipe.obstacle(call, present)
        if not unwanted:
            if call.key not in demand.shapes and demand.has_room():
                demand.shapes[call.key] = _named_shapes(module, call)
            if self.recipe.templates is None and len(demand.samples) < 2 and call.key not in demand.samples:
                demand.samples[call.key] = copies.copy_of(Arguments(call.args, call.kwargs))
            demand.add(call.key, outcome.seconds, sum(substitute.calls for substitute in present))
        failures = (state.failures.get((call.key, substitute.token)) for substitute in reversed(present))
        failure = next(filter(None, failures), None)
        if failure:
            return Lesson(outcome.result, FAILED, failure)
        return Lesson(outcome.result, unwanted or WAITING)

    def _compare(self, module: Module, state: State, call: Call, outcome: _Outcome, substitute: Substitute) -> Lesson:
        """Gives the call's key a route, if the engine agrees with torch."""
        try:
            route = Route(substitute, outcome.result)
            route.require_agreement(call, outcome.result, partial(substitutes.disturbed, module, call))
        except Exception as error:  # whatever it is, torch's result stands
            remember(state.failures, (call.key, substitute.token), f"At the shapes {call}: {error}")
            return self._count(module, state, call, outcome)
        if outcome.after is not state:
            route.writes, route.after = outcome.changes, outcome.after
        return Lesson(outcome.result, COMPARING, route=remember(state.routes, call.key, route))

    def _build_after(self, module: Module, state: State, call: Call, run: Run, serving: Substitute | None) -> Lesson:
        """Has torch serve the call, and then builds for it: in place of the engine that is `serving` it, if one is.

        A failure to build never reaches the caller. It becomes the reason why torch serves this form of call.
        """
        demand, borrowed = state.family.demand_for(call), state.snapshot or Snapshot(module)
        if serving or len(demand.unserved) == 1:
            demand.dominant[call.key] = True
        try:
            frozen = copies.frozen(module)
        except BuildError as error:
            demand.refusal = Refusal(str(error))
        outcome = self._run(module, state, call, run, is_compared=True, builds=True)
        if demand.refusal:
            return self._count(module, state, call, outcome)
        self.history.release(keeping=(state.family,))
        try:
            substitute = self._first_that_builds(frozen, demand, call, outcome.after is not state, serving)
        except Exception as error:
            if serving:
                return self._compare(module, state, call, outcome, serving)
            demand.refusal = Refusal(str(error), allows_parts=not isinstance(error, substitutes.FINAL))
            if self.recipe.is_rehearsing and not isinstance(error, substitutes.HasEffects):
                self.error = error.with_traceback(None)
            return self._count(module, state, call, outcome)
        self._builds += 1
        demand.note_build()
        if not borrowed.weights_hold():  # another thread has written to them meanwhile
            return Lesson(outcome.result, WAITING)
        if self.recipe.is_rehearsing and self.recipe.templates is not None:
            self.recipe.templates.append(substitute)
        lesson = self._compare(module, state, call, outcome, substitute)
        if not serving:
            return self._adopt(
                substitute, state, call, lesson, lambda route: substitutes.pays(route, borrowed, frozen, call)
            )
        if lesson.route:
            self.history.replace(state.family, serving, substitute)
        return lesson

    def _adopt(
        self, substitute: Substitute, state: State, call: Call, lesson: Lesson, pays: Callable[[Route], bool]
    ) -> Lesson:
        """Keeps a new engine, unless no examples have asked for it and it is no faster than torch."""
        if lesson.route and self.recipe.templates is None and not pays(lesson.route):
            state.routes.pop(call.key, None)
            refusal = state.family.demand_for(call).refusal = Refusal(_NO_FASTER, allows_parts=False)
            return Lesson(lesson.result, refusal.reason)
        state.family.substitutes.append(substitute)
        return lesson

    def _first_that_builds(
        self, frozen: Module, demand: Demand, call: Call, has_changed: bool, serving: Substitute | None
    ) -> Substitute:
        """Tries the recipe's builds in turn, and raises the last one's error if none succeeds."""
        latest, shapes = Arguments(call.args, call.kwargs), _named_shapes(frozen, call)
        demand.shapes.setdefault(call.key, shapes)
        substitutes.Forward(frozen, latest, checks_sizes=False).require_no_effects()
        earlier = next((sample for key, sample in list(demand.samples.items()) if key != call.key), None)
        failure = BuildError()
        for options in self.recipe.attempts(frozen, call, demand, shapes, serving):
            examples = latest
            if earlier and options["shapes"] not in (None, [{}]):
                # A module that caches something for its last shape only computes it, in a trace, for another.
                examples, other = (latest, earlier) if has_changed else (earlier, latest)
                options = {**options, "samples": [other]}
            try:
                return substitutes.build(substitutes.Forward(frozen, examples, not self.recipe.fallback), options)
            except TooImprecise:
                if self.recipe.templates is not None or options.get("precision") in (None, "fp32"):
                    raise
                # No one is there to be told, and an engine in the model's own types may still beat torch.
                return substitutes.build(substitutes.Forward(frozen, examples, False), {**options, "precision": None})
            except UnknownLayer:
                raise
            except BuildError as error:
                failure = error.with_traceback(None)
        raise failure

    def sufficient_engines(self, module: Module) -> list[Substitute]:
        """Returns the engines for the module's present state, if all of its calls so far can do with those."""
        families = [family for family in self.history.families() if family.substitutes]
        if len(families) != 1 or self.history.find(module).family is not families[0]:
            return []
        return [] if any(demand.refusal for demand in families[0].demands.values()) else families[0].substitutes

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_building": None, "carriers": set(), "error": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _building=threading.Lock())


def _named_shapes(module: Module, call: Call) -> NamedShapes:
    arguments = named_arguments(module, Arguments(call.args, call.kwargs))[0]
    return {name: tuple(tensor.shape) for name, tensor in trees.flatten(arguments)[1]}
