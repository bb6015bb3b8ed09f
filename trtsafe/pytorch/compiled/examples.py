"""Builds from examples: for the whole model, and where that fails, for its submodules, level by level."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, Collection, Iterator, Mapping, Sequence

import numpy as np

from ...builder.check import values
from ...builder.inputs import shapes
from ...builder.inputs.batches import to_host
from ...builder.inputs.ranges import spanned_by
from ...builder.plan import progress
from ...errors import BuildError
from ...foreign import Module, Tensor
from ...kinds import Batch
from ...optional import torch
from ..export.target import ExportTarget
from ..reasons import RULE_OUT_PARTS, Fallback, Reason
from ..state import copies
from ..state.guards import Guards
from ..state.objects import wrapper_of
from . import dispatch
from .building import queue
from .building.builds import Build
from .building.request import Request, SharedWeightsTarget
from .calls import Call
from .dispatch import Dispatcher
from .shared import lock
from .states import State
from .submodules import PartitionedCall
from .survey import PartInputs, call_with, survey

_PASSES = 2  # one compares each engine with its own module, and the next checks a model that runs in parts


def build_from(
    examples: Batch, fast: Module, dispatchers: Mapping[str, Dispatcher], options: Mapping[str, Any]
) -> None:
    """Leaves each dispatcher with its engines, or with the reasons why it has none."""
    target = SharedWeightsTarget(fast, examples)
    samples = [target.tensors_of(batch) for batch in options.get("samples") or ()]
    batches = [target.examples, *shapes.spread(samples)]
    for dispatcher in dispatchers.values():
        _configure(dispatcher, takes_cpu_calls=not any(tensor.is_cuda for tensor in target.examples))
    with _without_side_effects(target, dispatchers[""]):
        waiting: dict[Dispatcher, PartInputs | None] = dict.fromkeys(dispatchers.values())
        level = _build_level(target, batches, dispatchers.values(), waiting)
        if any(map(_has_parts, level)):
            surveyed = survey(target, [name for name in dispatchers if name], samples, options)
            waiting = {dispatchers[name]: inputs for name, inputs in surveyed.items()}
        while any(map(_has_parts, level)):
            level = _build_level(target, batches, dispatchers.values(), waiting)
            waiting = {dispatcher: inputs for dispatcher, inputs in waiting.items() if dispatcher not in level}
        for tensors in (*_with_varied_values(target), *batches):
            for _ in range(_PASSES):
                call_with(target, fast, tensors)


@contextmanager
def _without_side_effects(target: ExportTarget, whole: Dispatcher) -> Iterator[None]:
    """Hides trtsafe's own calls from the user's hooks, log and random state."""
    restore = target.random_state_restorer()
    with ExitStack() as stack:
        for context in (torch.no_grad(), copies.private_hooks(target.module), dispatch.quiet()):
            stack.enter_context(context)
        stack.enter_context(target.without_autocast())
        try:
            yield
        finally:
            if not whole.controller.config.examples:
                restore()


def _configure(dispatcher: Dispatcher, **changes: Any) -> None:
    with lock:
        dispatcher.controller.builds.config = dispatcher.controller.config._replace(**changes)


def _has_parts(dispatcher: Dispatcher) -> bool:
    """Whether to build its submodules: some call of it gets no engine, for a reason that may not apply to them."""
    reasons = {fallback.reason for fallback in dispatcher.lasting_fallbacks()}
    return bool(reasons) and reasons.isdisjoint(RULE_OUT_PARTS)


def _with_varied_values(target: ExportTarget) -> list[list[Tensor]]:
    """Returns the examples with random floats in place of constant ones, if there are such."""
    role, rng = values.Role(False, False, None), np.random.default_rng(0)
    arrays = list(map(to_host, target.examples))
    are_constant = [array.dtype.kind == "f" and values.is_constant(array) for array in arrays]
    if any(are_constant) and all(are_constant[position] or array.size < 2 for position, array in enumerate(arrays)):
        varied = [
            values.varied(array, role, rng) if is_constant else array
            for array, is_constant in zip(arrays, are_constant)
        ]
        with suppress(BuildError), target.running() as reference, target.failing_on("random values"):
            reference(varied)
            return [target.tensors_from(varied)]
    return []


def _build_level(
    target: ExportTarget,
    batches: Sequence[Sequence[Tensor]],
    dispatchers: Collection[Dispatcher],
    waiting: Mapping[Dispatcher, PartInputs | None],
) -> list[Dispatcher]:
    """Runs the model eagerly, and builds for the outermost `waiting` modules that it calls. Returns those."""
    builds: dict[Dispatcher, list[Build]] = {}

    def serve(dispatcher: Dispatcher, state: State, call: Call) -> object:
        if dispatcher in waiting:
            return _record(dispatcher, waiting[dispatcher], builds.setdefault(dispatcher, []), state, call)
        return dispatcher.in_torch(call.args, call.kwargs)

    recording, config = PartitionedCall(frozenset(), is_a_check=False), wrapper_of(target.module).controller.config
    recording.recorded = {each: partial(serve, each) for each in dispatchers if each in waiting or not _has_parts(each)}
    try:
        with dispatch.within(recording):
            for tensors in batches:
                call_with(target, target.module, tensors)
        for dispatcher, own in builds.items():
            for build in own:
                _complete(build, dispatcher, waiting[dispatcher])
                dispatcher.controller.builds.submit(build, is_quiet=True)
        with progress.bar(target.label, config.options.get("progress") if config.background else False):
            queue.wait(lambda: [task for each in builds for task in each.controller.builds.tasks()], timeout=None)
    except BaseException:
        for dispatcher in builds:
            dispatcher.controller.builds.cancel_all()
        raise
    for dispatcher, own in builds.items():
        options = {name: value for name, value in dispatcher.controller.config.options.items() if name != "samples"}
        _configure(dispatcher, examples=tuple(each.compiled.inputs for each in own if each.compiled), options=options)
        for fallback in filter(None, (build.signature.fallback for build in own)):
            if fallback.reason is Reason.BUILD_INTERRUPTED:
                raise BuildError(f"{dispatcher.label} cannot be built now. {fallback.detail}")
            dispatcher.note(fallback, recording)
            _configure(dispatcher, refusal=fallback)
    return list(builds)


def _record(dispatcher: Dispatcher, inputs: PartInputs | None, builds: list[Build], state: State, call: Call) -> object:
    """Runs a call eagerly. The first with each call signature starts a build, and the others add their shapes."""
    controller, module, signature = dispatcher.controller, dispatcher.module, state.group.signature_of(call)
    guards, build = state.guards or Guards(module), None
    obstacle = Fallback(Reason.SPLIT) if controller.config.is_split else call.obstacle or guards.obstacle
    if inputs and inputs.follows_a_selection:
        obstacle = Fallback(Reason.DATA_DEPENDENT_SHAPES)
    if inputs and inputs.calibration:
        _configure(dispatcher, options={**controller.config.options, "calibration": inputs.calibration})
    with lock:
        signature.note_miss(call.key[1], 0)
        if obstacle:
            signature.refuse(obstacle)
    if signature.may_build:
        cached = controller.builds.cached_for(module, state, guards, call)
        build = controller.builds.begin(module, state, guards, call)
        if build:
            controller.builds.prepare(
                build, module, call, list, cached if cached and state.group.index.is_exact else None
            )
    eager = controller.run_eagerly(module, state, guards, call, partial(dispatcher.in_torch, call.args, call.kwargs))
    if build:
        controller.builds.note_result(build, eager.result)
        builds.append(build)
    if signature.refusal:
        dispatcher.note(signature.refusal, None)
    return eager.result


def _complete(build: Build, dispatcher: Dispatcher, inputs: PartInputs | None) -> None:
    """Sets a build's ranges.

    The model's are the user's, and a submodule's span the shapes that it gets within those.
    """
    if isinstance(build.work, Request):
        seen = list(map(build.named, build.signature.shapes))
        ranks = [(name, len(shape)) for name, shape in seen[0].items()]
        further = [
            named for named in (inputs.shapes if inputs else ()) if [(key, len(named[key])) for key in named] == ranks
        ]
        ranges = spanned_by([*seen, *further]) if inputs else dispatcher.controller.config.options.get("shapes")
        build.work = build.work._replace(shapes_to_try=[ranges], is_at_compile=True)
