"""Manages one module's builds, from the call that starts one to the installation of its engine."""

from __future__ import annotations

import hashlib
import logging
import weakref
from typing import Any, Callable, Mapping, Sequence, cast

from .... import trees
from ....builder.check.rule import TOLERANCES, Rule
from ....builder.inputs.ranges import NamedShapes
from ....builder.transient import OutOfMemory, TransientFailure, as_transient
from ....errors import TrtsafeError
from ....foreign import DType, Module
from ....runtime.engine import Engine, device_index
from ....runtime.signature import Shape
from ...export.target import Arguments, positional_names, signature_of
from ...reasons import Fallback, Reason
from ...state import copies
from ...state.guards import Guards
from ..binding import Interface
from ..calls import Call, CallShapes, is_on_gpu
from ..config import Config
from ..entries import CompiledEngine, Inputs, covers, own_tree
from ..shared import lock
from ..states import State, StateGroup, States
from . import queue
from .index import Index, Record
from .queue import Outcome, Phase, Task
from .request import Built, ForwardTarget, Refused, Request

# transformers takes these from the model's configuration, even where `forward` does not name them.
_CONFIGURED = ("return_dict", "use_cache", "output_attentions", "output_hidden_states")


class Build:
    """The parent process's record of one build, until its outcome is installed. It copies nothing large.

    Attributes:
        work: The request to build, or the cached engine to load.
        compiled: The resulting engine.
    """

    def __init__(self, module: Module, state: State, guards: Guards, call: Call, device: object) -> None:
        target = ForwardTarget(module, Arguments(call.args, call.kwargs))
        self.state, self.guards, self.key, self.autocast = state, guards, call.key, call.autocast
        self.signature = state.group.signature_of(call)
        self.label, self.interface = target.label, _interface(target)
        self.kinds = [(tensor.dtype, tensor.device) for tensor in target.examples]
        self.device = _device_for(call, device)
        self.types = {name: type(value) for name, value in target.arguments.items()}
        self.replaces: CompiledEngine | None = None
        self.work: Request | Record | None = None
        self.compiled: CompiledEngine | None = None
        self._names, self._positions = target.input_names, _positions_in(call, target)

    def named(self, shapes: CallShapes) -> NamedShapes:
        """Names the shapes of a call with this signature, in the order of the engine's inputs."""
        return {name: tuple(shapes[position]) for name, position in zip(self._names, self._positions)}


class Builds:
    """Starts, submits and installs one module's builds.

    Attributes:
        count: How many have given an engine.
        has_begun: Whether any has begun.
        stateful_types: The types of arguments that carry state, such as a KV cache. Calls with one run eagerly.
    """

    def __init__(self, config: Config, states: States) -> None:
        self.config, self._states = config, states
        self.count, self.has_begun = 0, False
        self.stateful_types: frozenset[type] = frozenset()
        self._withdrawn: frozenset[bytes] = frozenset()  # digests of plans
        self._pending: dict[Task, Build] = {}
        self._tasks: list[Task] = []  # the same, for the finalizer, which must not reach the module
        weakref.finalize(self, _cancel, self._tasks).atexit = False

    def tasks(self) -> list[Task]:
        return self._tasks[:]

    def cached_for(self, module: Module, state: State, guards: Guards, call: Call) -> Record | None:
        """Finds an engine in the on-disk cache whose range covers the call."""
        group = state.group
        try:
            if group.index is None:
                index = Index(module, guards, self.config, _device_for(call, self.config.options.get("device")))
                with lock:
                    group.index = group.index or index
            records = [] if self._withdrawn else group.index.matching(guards, call)
            tensors = ForwardTarget(module, Arguments(call.args, call.kwargs)).examples if records else ()
            return next((record for record in records if covers(record.decoded(), tensors)), None)
        except Exception:  # its build will say why
            return None

    def rule_out(self, group: StateGroup, engine: Engine) -> None:
        """Keeps a withdrawn engine from being installed again.

        It also resets the index, as the code may have changed.
        """
        digest = _digest_of(engine)
        with lock:
            self._withdrawn, group.index = self._withdrawn | {digest}, None

    def begin(
        self, module: Module, state: State, guards: Guards, call: Call, replaces: CompiledEngine | None = None
    ) -> Build | None:
        """Sets the call signature to BUILDING, unless another thread has. Call it before the module runs."""
        signature = state.group.signature_of(call)
        try:
            build = Build(module, state, guards, call, self.config.options.get("device"))
        except TrtsafeError as error:
            with lock:
                signature.refuse(Fallback(Reason.UNSUPPORTED_ARGUMENT, str(error)))
            return None
        with lock:
            if not signature.may_build:
                return None
            signature.begin_build(call.key, is_for_a_fixed_profile=bool(replaces))
            self.has_begun = True
        build.replaces = replaces
        return build

    def prepare(
        self, build: Build, module: Module, call: Call, shapes_to_try: Callable[[], list[Any]], cached: Record | None
    ) -> None:
        """Makes the build's request, with copies of the module and the arguments. Call it before the module runs."""
        index, config = build.state.group.index, self.config
        if cached:
            with lock:
                index.records = [record for record in index.records if record is not cached]
        if cached and index.is_exact:
            build.work = cached
            return
        try:
            frozen, arguments = copies.frozen(module), copies.copy_of(Arguments(call.args, call.kwargs))
            shapes = [list(cached.decoded().profiles) or None] if cached else shapes_to_try()
            build.work = Request(
                module=frozen,
                arguments=arguments,
                expected=(),
                name=config.name,
                options=config.options,
                shapes_to_try=shapes,
                other_shapes=None,
                checks_sizes=not config.fallback,
                is_asked_for=config.examples is not None,
                autocast=_autocast_for(module, call),
                unguarded=build.guards.unguarded,
            )
        except TrtsafeError as error:
            self._conclude(build, as_transient(error) or Refused(Fallback(Reason.BUILD_FAILED, str(error))))
        except BaseException:
            self.cancel(build)
            raise

    def note_result(self, build: Build, result: object) -> None:
        """Adds the result of the eager call to its build."""
        try:
            tree, named = trees.flatten(result)
        except TrtsafeError as error:
            build.work = None
            return self._conclude(build, Refused(Fallback(Reason.UNSUPPORTED_RESULT, str(error))))
        tensors = [tensor for _, tensor in named]
        build.interface = build.interface._replace(result=own_tree(tree, tensors))
        if isinstance(build.work, Request):
            others = (shapes for shapes in build.signature.shapes.copy() if shapes != build.key[1])
            other: list[Shape] | None = next((list(build.named(shapes).values()) for shapes in others), None)
            build.work = build.work._replace(expected=[each.detach().clone() for each in tensors], other_shapes=other)

    def submit(self, build: Build, is_quiet: bool = False) -> None:
        """Hands a build to the queue, or with `background=False` keeps it for `run_returned`."""
        work, build.work, name = build.work, None, self.config.name
        if work is None or build.signature.refusal:
            return self.cancel(build)
        label = f"{name!r} ({build.label})" if name else build.label
        is_quiet = is_quiet or self.config.options.get("progress") is False or not self.config.background
        task = Task(work, label, build.device, self._install, is_quiet or isinstance(work, Record))
        task.memory_failures = build.signature.memory_failures
        with lock:
            self._pending[task] = build
            self._tasks.append(task)
            if not self.config.background:
                task.phase = Phase.RETURNED
        if self.config.background:
            queue.submit(task)

    def run_returned(self) -> bool:
        """Runs the builds that no subprocess takes, on this thread. Returns whether there were any."""
        returned = [(task, build) for task, build in self._pending.copy().items() if task.phase is Phase.RETURNED]
        for _, build in returned:
            self._states.release(keeping=(build.state.group,))
        return any([task.run_in_process() for task, _ in returned])  # noqa: C419 (each is to run)

    def cancel(self, build: Build) -> None:
        self._conclude(build, None)

    def cancel_outdated(self) -> None:
        """Cancels the builds whose weights have been written to since they started."""
        _cancel([task for task, build in self._pending.copy().items() if not build.guards.weights_hold()])

    def cancel_all(self) -> None:
        _cancel(self._tasks)

    def _install(self, task: Task, outcome: Outcome) -> None:
        build = self._pending[task]
        try:
            if isinstance(outcome, Built) and self._withdrawn and _digest_of(outcome.engine) in self._withdrawn:
                self._conclude(build, Refused(Fallback(Reason.WITHDRAWN_AGAIN)))
            elif isinstance(outcome, Built) and _is_unchanged(build.guards):
                self._add_engine(build, outcome, task)
            else:
                self._conclude(build, None if isinstance(outcome, Built) else outcome)
        finally:
            with lock:
                del self._pending[task]
                self._tasks.remove(task)

    def _add_engine(self, build: Build, built: Built, task: Task) -> None:
        group, options, signature = build.state.group, self.config.options, built.engine.signature
        precision = max(signature.precision or "fp16", built.metadata.stands_for or "fp32", key=TOLERANCES.__getitem__)
        rule = Rule(precision, options.get("tolerance")) if options.get("check", True) else None
        inputs = Inputs(build.interface, build.kinds, signature, build.autocast)
        compiled = CompiledEngine(built.engine, inputs, rule, built.metadata)
        compiled.replaces = build.replaces
        if group.index:
            group.index.add(build.guards, build.key[0], built)
        if not build.state.guards:  # the module has left that state
            built.engine.unload()
        queue.expect_to_serve(compiled.token, task)
        self._states.add(group, build.guards, compiled)
        with lock:
            self.count += 1
            build.compiled = compiled
            build.signature.finish_build()
            if build.replaces:  # the next such call is compared with the new engine
                build.state.entries.pop(build.key, None)
        for note in built.engine.check.notes if self.config.background else ():
            logging.getLogger("trtsafe").warning("trtsafe: %s: %s", task.label, note)

    def _conclude(self, build: Build, outcome: Refused | TransientFailure | None) -> None:
        with lock:
            if isinstance(outcome, Refused):
                self.stateful_types |= {build.types[name] for name in outcome.stateful_arguments}
                build.signature.refuse(outcome.fallback)
            elif outcome:
                fallback = Fallback(Reason.BUILD_INTERRUPTED, str(outcome))
                build.signature.postpone(fallback, isinstance(outcome, OutOfMemory))
            else:
                build.signature.cancel_build()


def _digest_of(engine: Engine) -> bytes:
    return hashlib.sha256(engine.plan).digest()


def _is_unchanged(guards: Guards) -> bool:
    try:
        return guards.verify()
    except RuntimeError:  # it lacks memory, or another thread is moving the weights
        return False


def _cancel(tasks: Sequence[Task]) -> None:
    for task in list(tasks):
        task.cancel()


def _autocast_for(module: Module, call: Call) -> DType | None:
    """Returns the autocast dtype for the device on which the module computes."""
    on_gpu, on_cpu = call.autocast or (None, None)
    return on_gpu if is_on_gpu(module, call) else on_cpu


def _device_for(call: Call, named: object) -> int:
    on_gpu = (tensor.device for tensor in call.tensors if tensor.is_cuda)
    return device_index(next(on_gpu, 0) if named is None else named)


def _positions_in(call: Call, target: ForwardTarget) -> list[int]:
    """Returns the index of each engine input among the call's tensors. A tensor that is passed twice gets both."""
    positions: list[int] = []
    for example in target.examples:
        found = [position for position, tensor in enumerate(call.tensors) if tensor is example]
        positions.append(next((position for position in found if position not in positions), found[0] if found else 0))
    return positions


def _interface(target: ForwardTarget) -> Interface:
    """Describes how the target's arguments map to its engine's inputs. The result is added once it is known."""
    module = target.module
    parameters, positions = signature_of(module).parameters.values(), positional_names(module, target.positional)
    defaults: Mapping[str, object] = {each.name: each.default for each in parameters if each.default is not each.empty}
    config, names = getattr(module, "config", None), {*defaults, *target.arguments, *_CONFIGURED}
    settings = {name: getattr(config, name) for name in names if isinstance(getattr(config, name, None), bool)}
    own = trees.flatten(trees.filler(target.tree, copies.copy_of)(target.examples))[0]  # the caller may change theirs
    arguments = {
        name: trees.Constant(settings.get(name)) if isinstance(tree, trees.Constant) and tree.value is None else tree
        for name, tree in cast(trees.Branch, own).items.items()
    }
    return Interface(arguments, trees.Constant(None), positions, defaults, settings)
