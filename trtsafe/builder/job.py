"""One build: export, rewrite, convert, compile, check and repair, through the cache."""

from __future__ import annotations

import json
import tempfile
import warnings
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Sequence

from ..errors import BuildError, EngineError, InputError
from ..runtime import api, driver, inputs
from ..runtime.engine import Engine, device_index
from ..runtime.results import Check
from ..runtime.signature import Profile, TensorSpec
from . import cache, calibration, cases, checking, graphs, precision, repair, rewrite, typed
from . import compile as compiler
from .cases import Case
from .settings import Settings, require_tolerance
from .source import Source
from .verify import Fault, Judge, Run

if TYPE_CHECKING:
    from .subject import Subject

_MOST_WATCHED = 400  # values that a build to find the wrong layer returns
_ADVICE = {
    "fp16": 'Try keep_fp32= on it and on what leads up to it, or precision="bf16" or "fp32".',
    "bf16": 'bf16 keeps about 3 digits. Try keep_fp32=, or precision="fp32".',
    "int8": "Calibrate on data like the examples, keep sensitive layers in fp32 with keep_fp32=, or use fp16.",
    "fp32": "TensorRT computes it otherwise than the source. Spell it in other operators, or try a later TensorRT.",
}


class TooImprecise(BuildError):
    """Building it in pieces would only split the error into some that each pass."""


@dataclass
class Job:
    settings: Settings
    calibration: Any = None
    check: bool = True
    tolerance: float | None = None
    cache: bool = True
    progress: bool | None = None
    device: object = None
    source: Source = field(init=False)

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

    def from_module(
        self,
        subject: Subject,
        profiles: Sequence[Profile],
        output_names: Sequence[str] | None,
        opset: int | None,
        samples: Sequence[Sequence[Any]] = (),
    ) -> Engine:
        from .export import export

        given = checking.given_cases([subject.examples, *samples])
        found, takes = checking.run_module(subject, given, self.check), subject.input_names
        outputs = list(output_names or found)
        if len(outputs) != len(found) or len({*outputs, *takes}) != len(found) + len(subject.examples):
            raise BuildError(
                f"{subject.label} has {len(subject.examples)} inputs and {len(found)} outputs, and each needs a "
                f"name of its own. The names are {takes} and {outputs}."
            )
        with tempfile.TemporaryDirectory(prefix="trtsafe-") as folder:
            self.source = export(subject, profiles, outputs, folder, opset, self.check)
            if len(self.source.outputs) != len(outputs):
                raise BuildError(f"{subject.label} returns other tensors when it is traced than its {outputs}.")
            rewrite.mend_export(self.source)
            build = _Build(self, profiles, subject.examples, folder, subject)
            if self.check:
                build.check_on(given + checking.further_module_cases(subject, build.specs, profiles, given))
            return build.run()

    def from_onnx(self, source: Source, profiles: Sequence[Profile], batches: Sequence[Any]) -> Engine:
        self.source = source
        given = checking.given_cases([calibration.to_arrays(source.inputs, batch) for batch in batches])
        if self.device is None and batches:
            self.device = _device_of(batches[0] if isinstance(batches[0], (list, tuple)) else batches[:1])
        with tempfile.TemporaryDirectory(prefix="trtsafe-") as folder:
            build = _Build(self, profiles, given[0].arrays if given else [], folder, None)
            if self.check:
                given = given or checking.given_cases(build.batches[:1], "on the calibration data")
                build.check_on(checking.onnx_cases(source, build.specs, profiles, given))
            return build.run()


class _Build:
    def __init__(
        self, job: Job, profiles: Sequence[Profile], examples: Sequence[Any], folder: str, subject: Subject | None
    ) -> None:
        self.job, self.source, self.settings = job, job.source, job.settings
        self.profiles, self.folder, self.subject = profiles, folder, subject
        self.index = device_index(_device_of(examples) if job.device is None else job.device)
        try:
            self.gpu = driver.device(self.index) if driver.has_gpu() else None
        except EngineError as error:
            raise BuildError(str(error)) from error
        precision.check(self.source, self.settings, job.calibration is not None, self.gpu)
        self.specs = [spec._replace(on_host=_has_range_of_values(spec, profiles)) for spec in self.source.inputs]
        self.examples = {spec.name: example for spec, example in zip(self.specs, examples)}
        self.batches = self._calibration_batches()
        self.precision = precision.loosest(self.source, self.settings)
        self.cases: list[Case] = []
        self.first: Case | None = None
        self.obstacle: str | None = None  # why the engine cannot run here

    def check_on(self, proposed: Sequence[Case]) -> None:
        self.first = next(iter(proposed), None)
        fitting = [case for case in proposed if any(cases.within(self.specs, it, case.arrays) for it in self.profiles)]
        # int8 knows only the range that it was calibrated on.
        real = [case for case in fitting if not case.made_up]
        self.cases = real if self.precision == "int8" else fitting

    def run(self) -> Engine:
        source = self.source
        rewrite.rewrite(source)
        names = [node.name for node in source.model.graph.node]
        wanted = {names[place] for place in source.select(self.settings.keep_fp32)} | source.needs_fp32
        wanted |= precision.guarded_by_epsilon(source, self.settings)
        judge = Judge([it.name for it in source.outputs], self.precision, self.job.tolerance, lambda: source)
        key = self._cache_key()
        with ExitStack() as stack:
            if key:
                stack.enter_context(cache.building(key))
            remembered = cache.read(f"{key}.kept") if key and self.cases else None
            repaired = set(json.loads(remembered)) if remembered else self._foreseen(wanted)
            ladder: list[set[str]] | None = None
            while True:
                attempt = _Attempt(self, frozenset(wanted | repaired), key)
                faults = attempt.faults(judge)
                if faults and ladder is None:
                    if self.subject and self.first:
                        checking.blame_export(self.subject, source, judge, faults, self.first)
                    ladder = self._repairs(faults)
                larger = next((nodes for nodes in ladder or () if not nodes <= repaired | wanted), None)
                if not faults or not larger:
                    break
                repaired |= larger
            # What fp16 cannot hold of values that we made up says nothing about the user's.
            for fault in (fault for fault in faults if not (fault.case.made_up and ladder)):
                kind = BuildError if self.precision == "fp32" or fault.refused else TooImprecise
                raise kind(self._refusal(fault, attempt, judge, repaired))
            engine = attempt.finish()
            if key and self.cases and self.settings.precision == "fp16":
                cache.write(f"{key}.kept", json.dumps(sorted(repaired)).encode())
        engine.check = self._report(judge, faults, repair.in_users_words(source, repaired))
        return engine

    def _foreseen(self, wanted: set[str]) -> set[str]:
        """With flags, TensorRT may hide an overflow by running all in fp32, slowly. So we try fp16 on the CPU first."""
        source = self.source
        if not self.cases or self.settings.precision != "fp16" or precision.is_strongly_typed(source):
            return set()
        judge, case = Judge([it.name for it in source.outputs], "fp16", None, lambda: source), replace(self.cases[0])
        run = checking.graph_runner(typed.narrowed(source, "fp16", wanted, self.folder), case.arrays)
        return next(iter(self._repairs(judge.faults(run, [case]))), set()) if run else set()

    def _repairs(self, faults: Sequence[Fault]) -> list[set[str]]:
        if not faults or self.settings.precision != "fp16" or self.source.float_types() & {"float16", "bfloat16"}:
            return []
        batches = [fault.case.arrays for fault in sorted(faults, key=lambda fault: fault.case.made_up)[:3]]
        try:
            return repair.attempts(self.source, batches)
        except Exception:  # it cannot run outside TensorRT
            return []

    def _report(self, judge: Judge, faults: Sequence[Fault], kept: tuple[str, ...]) -> Check:
        label, notes = self.source.label, [fault.note() for fault in faults]
        compared = any(case.expected is not None and case.where in judge.errors for case in self.cases)
        if self.job.check and not compared:
            only_nan = ", but for NaN" if judge.errors and self.cases[0].expected is None else ""
            why = "its graph cannot run outside TensorRT" if self.cases or not self.first else "that takes examples"
            notes.append(f"The engine for {label} is not checked{only_nan}: {self.obstacle or why + '.'}")
        elif self.job.check and self.precision != "int8" and not any(it.made_up or it.resized for it in self.cases):
            notes.append(f"{label} was checked on your data alone, as it takes no other on the CPU.")
        for note in notes:
            warnings.warn(f"trtsafe: {note}", RuntimeWarning, stacklevel=5)
        ran = None if not compared else "engine" if self.gpu else "graph"
        return Check(ran, judge.tolerance if ran else None, judge.errors if ran else {}, kept, tuple(notes))

    def _refusal(self, fault: Fault, attempt: _Attempt, judge: Judge, repaired: set[str]) -> str:
        lines = [f"The {self.precision} engine for {self.source.label} is wrong {fault.case.where}: {fault.words}"]
        if repaired:
            lines.append(f"Keeping {', '.join(repair.in_users_words(self.source, repaired)[:6])} in fp32 did not help.")
        node = None
        with suppress(Exception):  # the fault stands, with or without its place
            node = self._first_wrong_node(fault.case, attempt.kept, judge.tolerance)
        lines += [f"The first layer that goes wrong is {self.source.describe(node)}."] if node else []
        return "\n".join([*lines, f"{_ADVICE[self.precision]} If the error is acceptable, raise tolerance=."])

    def _first_wrong_node(self, case: Case, kept: frozenset[str], tolerance: float) -> Any:
        """Builds once more, with the values inside as further outputs."""
        graph, types = self.source.model.graph, graphs.types(self.source.model)
        own, derived = {value.name for value in graph.output}, graphs.derived(graph, (it.name for it in self.specs))
        inner = [name for node in graph.node for name in node.output if name in derived - own and types.get(name)]
        inner = inner[:: len(inner) // _MOST_WATCHED + 1]
        helper = graphs.import_onnx().helper
        graph.output.extend(helper.make_tensor_value_info(name, types[name], None) for name in inner)
        try:
            with ExitStack() as stack:
                run = _Attempt(self, kept, None, quickly=True).runner(stack, case)
                seen = dict(zip((value.name for value in graph.output), run(case.arrays) if run else ()))
        finally:
            del graph.output[len(own) :]
        return repair.first_wrong_node(self.source, case.arrays, seen, tolerance)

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
    """The graph and the plan for one set of nodes in fp32. Each is made only if it is asked for."""

    def __init__(self, build: _Build, kept: frozenset[str], key: str | None, quickly: bool = False) -> None:
        self.build, self.kept = build, kept
        self._settings = build.settings
        if quickly and hasattr(api.tensorrt().IBuilderConfig, "builder_optimization_level"):
            self._settings = replace(self._settings, optimization_level=0)
        self._name = key and cache.key(None, [key.encode(), repr(sorted(kept)).encode()]) + ".plan"
        self._plan = cache.read(self._name) if self._name else None
        self._is_cached = bool(self._plan)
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

    def engine(self, graphs: bool = True) -> Engine:
        build, settings = self.build, self._settings
        if self._plan is None:
            graph = self.graph()
            batches = build.batches if graph is build.source else ()
            request = compiler.Request(settings, build.profiles, build.examples, batches, self.kept, build.precision)
            self._plan = compiler.compile_plan(graph, request, build.gpu, build.job.cache, build.job.progress)
        embeds_code = settings.version_compatible or (settings.hook is not None and not settings.hook_key)
        name = f"The engine for {build.source.label}"
        options: dict[str, Any] = {"plugins": settings.plugins, "allow_host_code": embeds_code, "graphs": graphs}
        return Engine(self._plan, device=build.index, name=name, **options)

    def runner(self, stack: ExitStack, trial: Case) -> Run | None:
        """The engine, or without a GPU the graph that TensorRT gets."""
        source = self.build.source
        if not self.build.gpu:
            return checking.graph_runner(self.graph(), trial.arrays)
        engine = stack.enter_context(self.engine(graphs=False))
        try:
            engine.open()
        except EngineError as error:
            if not self._is_cached and not self.build.examples:  # it may be meant for another runtime
                self.build.obstacle = str(error)
                return None
            if not self._is_cached:
                raise BuildError(f"{error}\nTo build for another GPU than this one, pass check=False.") from error
            self._plan, self._is_cached = None, False  # whole, yet it no longer loads
            return self.runner(stack, trial)
        return checking.engine_runner(engine, [it.name for it in source.inputs], [it.name for it in source.outputs])

    def faults(self, judge: Judge) -> list[Fault]:
        build = self.build
        if not build.cases:
            return []
        with ExitStack() as stack:
            run = self.runner(stack, build.first or build.cases[0])
            try:
                faults = judge.faults(run, build.cases) if run else []
            except EngineError as error:
                raise BuildError(f"The engine for {build.source.label} does not run. {error}") from error
        # Of inputs that we chose, a refusal is a fault only where it shows a size that tracing froze.
        return [
            it
            for it in faults
            if not it.refused or (build.subject and it.case.resized) or not (it.case.made_up or it.case.resized)
        ]

    def finish(self) -> Engine:
        engine = self.engine()
        if self._name and not self._is_cached:
            cache.write(self._name, engine.plan)
        return engine


def _has_range_of_values(spec: TensorSpec, profiles: Sequence[Profile]) -> bool:
    is_small = spec.dtype in ("int32", "int64") and len(spec.shape) < 2 and -1 not in spec.shape
    return is_small and any(bound != spec.shape for profile in profiles for bound in profile.get(spec.name, ()))


def _device_of(examples: Sequence[Any]) -> object:
    return next((example.device for example in examples if inputs.is_gpu_tensor(example)), 0)
