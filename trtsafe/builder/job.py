"""One build: rewrite, convert, compile, check and repair, through the cache."""

from __future__ import annotations

import json
import warnings
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any, Callable, ContextManager, NamedTuple, Sequence

from ..errors import BuildError, EngineError, InputError
from ..runtime import api, driver, inputs
from ..runtime.engine import Engine, device_index
from ..runtime.results import Check, unpack
from ..runtime.signature import Profile, TensorSpec
from . import cache, calibration, precision
from . import compile as compiler
from .check.driver import Fault, Reference, Run, Verdict, check
from .check.inputs import Case, is_within, propose
from .check.rule import GAIN, Rule
from .onnx import graphs, repair, rewrite, typed
from .onnx.evaluate import Evaluator
from .onnx.source import Source
from .settings import Settings, patterns, require_tolerance

_MOST_WATCHED = 400  # values that a build to find the wrong layer returns
_ADVICE = {
    "fp16": 'Try keep_fp32= on it and on what leads up to it, or precision="bf16" or "fp32".',
    "bf16": 'bf16 keeps about 3 digits. Try keep_fp32=, or precision="fp32".',
    "int8": "Calibrate on data like the examples, keep sensitive layers in fp32 with keep_fp32=, or use fp16.",
    "fp32": "TensorRT computes it otherwise than the source. Spell it in other operators, or try a later TensorRT.",
}


class TooImprecise(BuildError):
    """Building it in pieces would only split the error into some that each pass."""


class Original(NamedTuple):
    """What an engine has to agree with.

    Attributes:
        batches: The user's inputs for it, as arrays.
        running: Opens it for the check.
        identity: All that it has beyond the exported graph, for the key of a cached verdict.
        blame: Raises if a fault is the export's. It gets the graph, run on the CPU.
        checks_sizes: Whether to try sizes from all over each range.
    """

    batches: Sequence[Sequence[Any]]
    running: Callable[[], ContextManager[Reference]]
    identity: bytes = b""
    blame: Callable[[Sequence[Fault], Run, Reference, Rule], None] | None = None
    checks_sizes: bool = True


@dataclass
class Job:
    """How to build, whatever the model."""

    settings: Settings
    calibration: Any = None
    check: bool = True
    tolerance: float | None = None
    cache: bool = True
    progress: bool | None = None
    device: object = None

    @classmethod
    def of(cls, *, keep_fp32: Any = (), plugins: Any = (), version_compatible: bool = False, **options: Any) -> Job:
        """From `build`'s options, but for those that describe the model's inputs and outputs."""
        own = {name: options.pop(name, None) for name in ("precision", "workspace", "optimization_level", "hook")}
        own.update(keep_fp32=patterns(keep_fp32), plugins=api.plugin_paths(plugins))
        return cls(Settings(version_compatible=bool(version_compatible), **own), **options)

    def __post_init__(self) -> None:
        require_tolerance(self.tolerance)
        compiler.require_builder()
        if not api.is_rtx() and not driver.has_gpu():
            raise BuildError(
                f"{api.title()} times its kernels on a GPU, and there is none. TensorRT-RTX builds without one."
            )
        try:
            api.load_plugins(self.settings.plugins)
            device_index(self.device or 0)
        except (EngineError, InputError) as error:
            raise BuildError(str(error)) from error

    def use_device_of(self, examples: Sequence[Any]) -> None:
        if self.device is None:
            self.device = next((example.device for example in examples if inputs.is_gpu_tensor(example)), None)

    def run(self, source: Source, profiles: Sequence[Profile], original: Original, folder: str) -> Engine:
        """`folder` is for temporary files."""
        return _Build(self, source, profiles, original, folder).run()


class _Build:
    def __init__(self, job: Job, source: Source, profiles: Sequence[Profile], original: Original, folder: str) -> None:
        self.job, self.source, self.settings = job, source, job.settings
        self.profiles, self.original, self.folder = profiles, original, folder
        self.index = device_index(job.device or 0)
        try:
            self.gpu = driver.device(self.index) if driver.has_gpu() else None
        except EngineError as error:
            raise BuildError(str(error)) from error
        precision.check(source, self.settings, job.calibration is not None, self.gpu)
        self.specs = [spec._replace(on_host=_has_range_of_values(spec, profiles)) for spec in source.inputs]
        self.examples = {spec.name: array for spec, array in zip(self.specs, next(iter(original.batches), ()))}
        self.batches = self._calibration_batches()
        self.rule = Rule(precision.loosest(source, self.settings), job.tolerance)
        rewrite.rewrite(source)
        nodes = source.model.graph.node
        self.wanted = {nodes[place].name for place in source.select(self.settings.keep_fp32)} | source.needs_fp32
        self.wanted |= precision.guarded_by_epsilon(source, self.settings)
        self.key = self._cache_key()

    def run(self) -> Engine:
        if not self.job.check:
            return _Attempt(self, set()).engine()
        given = (array.tobytes() + repr(array.shape).encode() for batch in self.original.batches for array in batch)
        terms = repr((self.key, self.rule, self.original.checks_sizes)).encode()
        name = self.key and cache.key(None, [terms, self.original.identity, *given]) + ".verdict"
        remembered = cache.read(name) if name else None
        if remembered:
            repaired, found = json.loads(remembered)
            attempt, report = _Attempt(self, set(repaired)), Check(*found[:3], *map(tuple, found[3:]))
        if not (remembered and attempt.is_cached()):
            attempt, report = self._checked()
            if name and report:
                cache.write(name, json.dumps([sorted(attempt.repaired), report]).encode())
        for note in report.notes:
            warnings.warn(f"trtsafe: {self.source.label}: {note}", RuntimeWarning, stacklevel=5)
        engine = attempt.engine()
        engine.check = report
        return engine

    def _checked(self) -> tuple[_Attempt, Check]:
        """Builds and checks, with ever more layers in fp32 for as long as that may help."""
        first = "on the examples" if self.original.batches else "on the calibration data"
        batches = self.original.batches or self.batches[:1]
        cases = propose(self.specs, self.profiles, batches, first, self.original.checks_sizes)
        cases = [case for case in cases if case.shapes or is_within(self.specs, self.profiles, case.values)]
        if self.rule.precision == "int8":  # it knows only the range that it was calibrated on
            cases = [case for case in cases if not case.is_made_up]
        remembered = cache.read(f"{self.key}.kept") if self.key else None
        attempt = _Attempt(self, set(json.loads(remembered)) if remembered else self._foreseen(cases))
        verdict = attempt.verdict(cases)
        if verdict.faults and self.original.blame:
            with self.original.running() as reference:
                self.original.blame(verdict.faults, _graph_runner(self.source), reference, self.rule)
        ladder = self._repairs(verdict.faults)
        last_resort = [repair.all_but_products(self.source)] if verdict.faults and self._can_repair() else []
        for nodes in [*ladder, *last_resort][:2]:
            if verdict.faults and not nodes <= attempt.kept:
                attempt = _Attempt(self, attempt.repaired | nodes)
                verdict = attempt.verdict(cases)
        if self.key and self.settings.precision == "fp16":
            cache.write(f"{self.key}.kept", json.dumps(sorted(attempt.repaired)).encode())
        # What fp16 cannot hold of values that we made up says nothing about the user's.
        for fault in (fault for fault in verdict.faults if not (fault.case.is_made_up and ladder)):
            kind = BuildError if self.rule.precision == "fp32" or fault.is_refusal else TooImprecise
            raise kind(self._refusal(fault, attempt))
        kept = repair.in_users_words(self.source, attempt.repaired)
        return attempt, report_of(verdict, self.rule, "engine" if self.gpu else "graph", kept)

    def _can_repair(self) -> bool:
        return self.settings.precision == "fp16" and not self.source.float_types() & {"float16", "bfloat16"}

    def _foreseen(self, cases: Sequence[Case]) -> set[str]:
        """With flags, TensorRT may hide an overflow by running all in fp32, slowly. So we try fp16 on the CPU first."""
        if not self._can_repair() or precision.is_strongly_typed(self.source):
            return set()
        run = _graph_runner(typed.narrowed(self.source, "fp16", self.wanted, self.folder))
        with self.original.running() as reference, suppress(CannotRun):
            faults = check(run, reference, cases[:1], [spec.name for spec in self.source.outputs], self.rule).faults
            return next(iter(self._repairs(faults)), set())
        return set()

    def _repairs(self, faults: Sequence[Fault]) -> list[set[str]]:
        if not faults or not self._can_repair():
            return []
        batches = (fault.case.arrays() for fault in sorted(faults, key=lambda fault: fault.case.is_made_up)[:3])
        try:
            return repair.attempts(self.source, batches)
        except Exception:  # it cannot run outside TensorRT
            return []

    def _refusal(self, fault: Fault, attempt: _Attempt) -> str:
        source, precision = self.source, self.rule.precision
        lines = [f"The {precision} engine for {source.label} is wrong {fault.case.where}: {fault.words}"]
        if attempt.repaired:
            lines.append(
                f"Keeping {', '.join(repair.in_users_words(source, attempt.repaired)[:6])} in fp32 did not help."
            )
        node = None
        with suppress(Exception):  # the fault stands, with or without its place
            node = None if fault.is_refusal else self._first_wrong_node(fault.case.arrays(), attempt.repaired)
        lines += [f"The first layer that goes wrong is {source.describe(node)}."] if node else []
        return "\n".join([*lines, f"{_ADVICE[precision]} If the error is acceptable, raise tolerance=."])

    def _first_wrong_node(self, arrays: Sequence[Any], repaired: set[str]) -> Any:
        """Builds once more, with the values inside as further outputs."""
        graph, types = self.source.model.graph, graphs.types(self.source.model)
        own, derived = {value.name for value in graph.output}, graphs.derived(graph, (it.name for it in self.specs))
        inner = [name for node in graph.node for name in node.output if name in derived - own and types.get(name)]
        inner = inner[:: len(inner) // _MOST_WATCHED + 1]
        helper = graphs.import_onnx().helper
        graph.output.extend(helper.make_tensor_value_info(name, types[name], None) for name in inner)
        try:
            with ExitStack() as stack:
                run = _Attempt(self, repaired, is_a_probe=True).runner(stack)
                seen = dict(zip((value.name for value in graph.output), run(arrays)))
        finally:
            del graph.output[len(own) :]
        limits = self.rule.tolerance, self.rule.tolerance / GAIN  # an engine can be refused within the tolerance
        return next(filter(None, (repair.first_wrong_node(self.source, arrays, seen, limit) for limit in limits)), None)

    def _calibration_batches(self) -> list[calibration.Batch]:
        if self.job.calibration is None:
            return []
        wanted, profile = [], self.profiles[0]
        for spec in self.specs:
            shape = tuple(self.examples[spec.name].shape) if spec.name in self.examples else spec.shape
            wanted.append(profile[spec.name][1] if spec.name in profile and -1 in spec.shape else shape)
            if -1 in wanted[-1]:
                raise BuildError(
                    f"Input {spec.name!r} of {self.source.label} is dynamic, and shapes= gives it no range."
                )
        return calibration.collect(self.job.calibration, self.specs, wanted)

    def _cache_key(self) -> str | None:
        """None where something that shapes the plan cannot be hashed: a hook, or a plugin that we did not load."""
        source, settings = self.source, self.settings
        if not self.job.cache or (settings.hook and settings.hook_key is None):
            return None
        if source.has_custom_operators() and not settings.plugins:
            return None
        cache.limit()  # a wrong setting must show now, not after the build
        # An example stands in for a missing range: its shape, or for what may be a shape tensor its values.
        stand_ins = [
            (tuple(example.shape), example.tolist() if example.ndim < 2 and "int" in spec.dtype else None)
            for spec, example in zip(self.specs, self.examples.values())
            if not all(spec.name in profile for profile in self.profiles)
        ]
        arrays = (array.tobytes() for batch in self.batches for array in batch)
        parts = (repr((settings, self.profiles, stand_ins)).encode(), source.data)
        files = (*source.external_files, *settings.plugins)
        return cache.key(self.gpu, (part for group in (parts, arrays) for part in group), files)


class _Attempt:
    """The graph and the plan for one set of nodes that a repair keeps in fp32. Each is made only if it is asked for."""

    def __init__(self, build: _Build, repaired: set[str], is_a_probe: bool = False) -> None:
        self.build, self.repaired, self.kept = build, repaired, frozenset(build.wanted | repaired)
        self._settings = build.settings
        if is_a_probe and hasattr(api.tensorrt().IBuilderConfig, "builder_optimization_level"):
            self._settings = replace(self._settings, optimization_level=0)
        self._name = (
            build.key and cache.key(None, [repr((build.key, sorted(self.kept), is_a_probe)).encode()]) + ".plan"
        )
        self._plan = cache.read(self._name) if self._name else None
        self._graph: Source | None = None

    def graph(self) -> Source:
        build, wanted = self.build, str(self._settings.precision)
        if self._graph is None and not precision.needs_conversion(build.source, self._settings):
            self._graph = build.source
        elif self._graph is None and wanted == "int8":
            entropy = self._settings.calibration_method in ("entropy", "entropy2")
            self._graph = typed.quantized(build.source, self.kept, build.batches, entropy, build.folder)
        elif self._graph is None:
            self._graph = typed.narrowed(build.source, wanted, self.kept, build.folder)
        return self._graph

    def is_cached(self) -> bool:
        return self._plan is not None

    def engine(self, graphs: bool = True) -> Engine:
        if self._plan is None:
            with cache.building(self._name) if self._name else ExitStack():  # another process may be at it
                self._plan = (cache.read(self._name) if self._name else None) or self._compile()
        settings = self._settings
        embeds_code = settings.version_compatible or (settings.hook is not None and not settings.hook_key)
        options: dict[str, Any] = {"plugins": settings.plugins, "allow_host_code": embeds_code, "graphs": graphs}
        return Engine(self._plan, device=self.build.index, name=f"The engine for {self.build.source.label}", **options)

    def _compile(self) -> bytes:
        build, graph = self.build, self.graph()
        batches = build.batches if graph is build.source else ()
        request = compiler.Request(
            self._settings, build.profiles, build.examples, batches, self.kept, build.rule.precision
        )
        plan = compiler.compile_plan(graph, request, build.gpu, build.job.cache, build.job.progress)
        if self._name:
            cache.write(self._name, plan)
        return plan

    def runner(self, stack: ExitStack) -> Run:
        """The engine, or without a GPU the graph that TensorRT gets."""
        source, was_cached = self.build.source, self.is_cached()
        if not self.build.gpu:
            return _graph_runner(self.graph())
        engine = stack.enter_context(self.engine(graphs=False))
        try:
            engine.open()
        except EngineError:
            if not was_cached:
                raise
            self._plan = self._compile()  # it is whole, yet no longer loads
            engine = stack.enter_context(self.engine(graphs=False))
        return engine_runner(engine, [spec.name for spec in source.inputs], [spec.name for spec in source.outputs])

    def verdict(self, cases: Sequence[Case]) -> Verdict:
        build = self.build
        with ExitStack() as stack:
            try:
                run = self.runner(stack)
            except EngineError as error:
                if not build.examples:  # it may be meant for another runtime
                    return Verdict({}, [], [str(error)])
                raise BuildError(f"{error}\nTo build for another GPU than this one, pass check=False.") from error
            reference = stack.enter_context(build.original.running())
            try:
                return check(run, reference, cases, [spec.name for spec in build.source.outputs], build.rule)
            except EngineError as error:
                raise BuildError(f"The engine for {build.source.label} does not run. {error}") from error
            except CannotRun as error:
                return Verdict({}, [], [f"Its graph cannot run outside TensorRT: {error}"])


class CannotRun(Exception):
    """A graph does not run on the CPU at all, as with a plugin's operator."""


def _graph_runner(graph: Source) -> Run:
    evaluator, has_run = Evaluator(graph), False

    def run(arrays: Sequence[Any]) -> Sequence[Any]:
        nonlocal has_run
        try:
            results = evaluator(arrays)
        except Exception as error:
            kind = InputError if has_run else CannotRun
            raise kind(str(error).rpartition("Status Message:")[2].strip()[:300]) from error
        has_run = True
        return results

    return run


def engine_runner(engine: Engine, input_names: Sequence[str], output_names: Sequence[str]) -> Run:
    """Calls an engine with a source's arrays, and orders its results as the source's: by name, where names agree."""
    takes, gives = [spec.name for spec in engine.inputs], [spec.name for spec in engine.outputs]

    def run(arrays: Sequence[Any]) -> list[Any]:
        results = unpack(engine(dict(zip(input_names, arrays))) if set(takes) == set(input_names) else engine(*arrays))
        if len(gives) == len(output_names) and set(gives) != set(output_names):
            return results
        return list(map(dict(zip(gives, results)).get, output_names))

    return run


def report_of(verdict: Verdict, rule: Rule, ran: str, kept: tuple[str, ...] = ()) -> Check:
    """What `engine.check` tells."""
    notes = [*verdict.notes, *(f"It differs {fault.case.where}: {fault.words}" for fault in verdict.faults)]
    if not verdict.errors:
        return Check(notes=(" ".join(["The engine is not checked.", *(notes or ["That takes examples."])]),))
    return Check(ran, rule.tolerance, verdict.errors, kept, tuple(notes))


def _has_range_of_values(spec: TensorSpec, profiles: Sequence[Profile]) -> bool:
    is_small = spec.dtype in ("int32", "int64") and len(spec.shape) < 2 and -1 not in spec.shape
    return is_small and any(bound != spec.shape for profile in profiles for bound in profile.get(spec.name, ()))
