"""One build of a module's `forward`: a request that never changes, and the function that runs it in any process."""

from __future__ import annotations

import re
import time
from contextlib import ExitStack, suppress
from fnmatch import fnmatchcase
from typing import Any, Callable, Iterator, Mapping, NamedTuple, Sequence

from ....builder import shapes
from ....builder.batches import to_host
from ....builder.check.rule import TOLERANCES, Rule
from ....builder.job import Job
from ....builder.onnx.graphs import import_onnx
from ....builder.onnx.source import UnknownLayer, names_a_node
from ....builder.runners import serving_variants
from ....builder.settings import patterns
from ....builder.steps import TooImprecise
from ....builder.subprocesses import Unavailable, is_a_subprocess
from ....builder.transient import raise_if_transient
from ....errors import BuildError
from ....foreign import Arrays, DType, Module, Tensor
from ....optional import torch
from ....runtime.engine import Engine
from ....runtime.signature import Shape
from ...export.effects import Effects, find_effects
from ...export.steps import build_subject
from ...export.subject import Arguments, Subject
from ...reasons import Fallback, Reason
from ...state import copies, output_attributes
from ...state.snapshot import Snapshot
from ..entries import Facts
from . import ranges, variants

_OF_THE_MODEL = {"shapes", "samples", "input_names", "output_names", "opset"}


class Request(NamedTuple):
    """All that a build needs.

    Attributes:
        module: A copy that borrows the weights, as the module was before the call.
        arguments: A copy of the call's.
        expected: The tensors of the call's result in the program.
        name: The submodule's, within the model that the options describe.
        options: Those of `build`.
        candidates: The `shapes=` of each build to try, until one succeeds.
        other_shapes: Those of another call, if there was one.
        checks_sizes: Whether the check tries sizes from all over each range, as no call will be compared.
        is_asked_for: Whether examples have asked for it. If not, its engine has to pay, and may have another precision.
        is_at_compile: Whether `compile` is waiting for it, rather than a call.
        autocast: The type to which it is on for the call.
        unguarded: The output attributes that the module's guards leave out, and that no engine may therefore read.
    """

    module: Module
    arguments: Arguments
    expected: Sequence[Tensor]
    name: str
    options: Mapping[str, Any]
    candidates: Sequence[Any]
    other_shapes: Sequence[Shape] | None
    checks_sizes: bool
    is_asked_for: bool
    is_at_compile: bool = False
    autocast: DType | None = None
    unguarded: Sequence[str] = ()


class Built(NamedTuple):
    """A checked engine. As it may come from a subprocess, it holds nothing of the model's own."""

    engine: Engine
    plan_name: str | None  # in the cache
    facts: Facts


class Refused(NamedTuple):
    """Why there is no engine, and would be none another time."""

    fallback: Fallback
    stateful_arguments: Sequence[str] = ()


class Borrowing(Subject):
    """A module of our own, in the mode that it is in. Its copies share its weights."""

    def copy(self) -> Module:
        return copies.copy_of(self.module, borrows=True)


class Forward(Borrowing):
    """The `forward` of a compiled module or of a part, without its hooks."""

    def __init__(self, module: Module, arguments: Arguments, checks_sizes: bool = False) -> None:
        super().__init__(module, arguments)
        self.checks_sizes, self.has_optional_layers = checks_sizes, True
        self.returned: list[str] = []

    def entry(self, module: Module) -> Callable[..., object]:
        paths = self.effects.output_attributes if self.effects else ()
        return lambda *args, **kwargs: output_attributes.with_result(module, paths, module.forward(*args, **kwargs))

    def effects_on(self, module: Module) -> object:
        return Snapshot(module).fingerprint()

    def note_result(self, outputs: Sequence[tuple[str, Tensor]]) -> None:
        super().note_result(outputs)
        forms = {re.sub(r" at 0x\w+", "", repr(tree)) for tree in (self.first_result_tree, self.result_tree)}
        if self.checks_sizes and len(forms) > 1:
            raise BuildError(f"{self.label} returns Python values that change from call to call.")

    def name_outputs(self, result: object) -> list[tuple[str, Tensor]]:
        self.returned = self.returned or [name for name, _ in self._flatten(result, "The results")[1]]
        return super().name_outputs(result)


def run(request: Request, **job: Any) -> Built | Refused:
    """Exports, builds, repairs and checks. `job` has further fields of `Job`.

    It raises `TransientFailure`, or in a subprocess `Unavailable`, where that may say nothing about the module.
    """
    try:
        return _build(request, job)
    except Unavailable:
        raise
    except Exception as error:
        raise_if_transient(error)
        reasons: dict[type, Reason] = {TooImprecise: Reason.IMPRECISE, UnknownLayer: Reason.UNKNOWN_LAYER}
        detail = str(error) if isinstance(error, BuildError) else repr(error)
        return Refused(Fallback(reasons.get(type(error), Reason.BUILD_FAILED), detail))


def _build(request: Request, job: Mapping[str, Any]) -> Built | Refused:
    if request.autocast:
        arguments = variants.arguments_without_autocast(Forward(request.module, request.arguments))
        request = request._replace(arguments=arguments)
    subject = Forward(request.module, request.arguments)
    other = _call_at_other_shapes(subject, request.other_shapes)
    effects = _effects_of(subject, other, request)
    if effects.obstacle:
        return Refused(effects.obstacle, effects.stateful_arguments)
    if effects.unused_draws and request.checks_sizes:  # without a fallback, only engines run
        return Refused(Fallback(Reason.RANDOM))
    subject.effects = effects
    module = request.module
    if other and effects.writes:  # it may cache something for its last shape, and then compute it only for another
        with subject.isolated(), torch.no_grad():
            module = subject.copy()
            subject.call(module, subject.tensors_from(other))
    wanted = patterns(request.options.get("keep_fp32", ()))
    keep_fp32 = list(patterns_within(module, request.name, wanted))
    options = {**request.options, **job, "keep_fp32": keep_fp32, "part": request.name, "shows_overflow": True}
    built = _first_that_builds(request._replace(module=module, options=options), effects)
    if not request.is_asked_for and not pays(built.engine, subject):
        return Refused(Fallback(Reason.NO_FASTER))
    return built


def _call_at_other_shapes(subject: Forward, other_shapes: Sequence[Shape] | None) -> Arrays | None:
    """Returns the examples at those shapes, if the module takes that."""
    if other_shapes:
        arrays = list(map(shapes.resized, map(to_host, subject.examples), other_shapes))
        with suppress(Exception), subject.running() as reference:
            reference(arrays)
            return arrays
    return None


def _effects_of(subject: Forward, other: Arrays | None, request: Request) -> Effects:
    """Finds the effects. In a subprocess, it raises `Unavailable` unless the module does what it did in the program."""
    batches = [list(map(to_host, subject.examples)), *filter(None, [other])]
    has_fixed_outputs = request.checks_sizes or request.options.get("output_names")
    try:
        effects = find_effects(subject, batches, None if has_fixed_outputs else request.unguarded)
    except BuildError as error:
        raise_if_transient(error)
        if is_a_subprocess():
            raise Unavailable(f"It does not run in another process. {error}") from error
        raise
    if is_a_subprocess() and not effects.obstacle and effects.is_repeatable and not _agree(effects.result, request):
        raise Unavailable("It gives another result in another process, so it depends on more than could be sent.")
    return effects


def _agree(result: Arrays, request: Request) -> bool:
    def is_off(array: Any, tensor: Tensor) -> bool:
        precision = variants.NARROW.get(request.autocast or tensor.dtype, "fp32")
        error = Rule(precision, TOLERANCES[precision]).judge(array, to_host(tensor)).error
        return not error <= TOLERANCES[precision]

    return len(result) == len(request.expected) and not any(map(is_off, result, request.expected))


def _first_that_builds(request: Request, effects: Effects) -> Built:
    """Tries the candidates in turn, and raises the last one's error if none succeeds."""
    subject, (*wider, narrowest) = Forward(request.module, request.arguments), request.candidates
    subject.effects = effects
    for candidate in wider:
        try:
            if ranges.is_worth_building(subject, candidate):
                built = _first_variant_that_holds(request, candidate, effects)
                if ranges.has_room(built.engine):
                    return built
                built.engine.close()
        except (TooImprecise, UnknownLayer, Unavailable):
            raise
        except BuildError as error:
            raise_if_transient(error)
    return _first_variant_that_holds(request, narrowest, effects)


def _first_variant_that_holds(request: Request, candidate: Any, effects: Effects) -> Built:
    subject, wanted = Forward(request.module, request.arguments), request.options.get("precision")
    *earlier, last = variants.to_try(subject, wanted, request.autocast, request.is_asked_for)
    for variant in earlier:
        with suppress(TooImprecise):
            return _build_variant(request, candidate, variant, effects)
    return _build_variant(request, candidate, last, effects)


def _build_variant(request: Request, candidate: Any, variant: variants.Variant, effects: Effects) -> Built:
    module, arguments = request.module, request.arguments
    if variant.widens:
        module, arguments = variants.in_fp32(module, arguments)
    subject = Forward(module, arguments, request.checks_sizes)
    subject.effects = effects
    options = {**request.options, "shapes": candidate, "precision": variant.precision}
    of_model = {name: options[name] for name in options.keys() & _OF_THE_MODEL}
    job = Job.of(**{name: value for name, value in options.items() if name not in of_model})
    engine = _with_or_without_size_guards(job, subject, of_model)
    checked_shapes = [tuple(tensor.shape) for tensor in subject.examples]
    sizes = ranges.proven_sizes(engine, subject, job.tolerance) if subject.has_size_guards else None
    facts = Facts(
        subject.returned,
        effects.writes,
        checked_shapes,
        job.is_lowered,
        sizes,
        variant.stands_for,
        effects.unused_draws,
        effects.output_attributes,
    )
    return Built(engine, job.plan_name, facts)


def _with_or_without_size_guards(job: Job, subject: Forward, options: Mapping[str, Any]) -> Engine:
    """They only save comparisons, so they are not to cost an engine where TensorRT refuses their output."""
    try:
        return build_subject(job, subject, **options)
    except (TooImprecise, UnknownLayer, Unavailable):
        raise
    except BuildError as error:
        raise_if_transient(error)
        if not subject.has_size_guards:
            raise
    subject.wants_size_guards = False
    return build_subject(job, subject, **options)


def patterns_within(part: Module, prefix: str, wanted: Sequence[str]) -> Iterator[str]:
    """Translates `keep_fp32` for a part: yields its own paths for the submodules that are meant, and the operators."""
    yield from (pattern for pattern in wanted if names_an_operator(pattern) or (not prefix and names_a_node(pattern)))
    outer = [".".join(prefix.split(".")[:end]) for end in range(1, prefix.count(".") + 1)]
    for path, inner in part.named_modules():
        names = (f"{prefix}.{path}".strip("."), type(inner).__name__, *(() if path else outer))
        if any(fnmatchcase(name, pattern) for name in names for pattern in wanted):
            yield path or "*"


def names_an_operator(pattern: str) -> bool:
    return any(fnmatchcase(schema.name, pattern) for schema in import_onnx().defs.get_all_schemas())


def pays(engine: Engine, subject: Forward) -> bool:
    """Whether the engine, with the guards, is faster than torch at the best of a few runs.

    The engine needs more runs, to get its CUDA graph.
    """
    stream, tensors = torch.cuda.current_stream(engine.device), [each.to(engine.device) for each in subject.examples]

    def best(call: Callable[[], object], count: int) -> float:
        times = []
        for _ in range(count):
            stream.synchronize()
            start = time.perf_counter()
            call()
            stream.synchronize()
            times.append(time.perf_counter() - start)
        return min(times)

    with subject.copied() as module, torch.no_grad(), subject.without_unused_draws(), ExitStack() as stack:
        final, guards = serving_variants(engine, stack)[0], Snapshot(module)
        args, kwargs = subject.arguments_with(subject.examples)
        guards.take_samples()
        ours = best(lambda: (final(*tensors), guards.holds(), guards.samples.hold()), 16)
        return ours < best(lambda: module.forward(*args, **kwargs), 6)
