"""One graph for TensorRT, and its plan: from the cache, by a refit, or from the builder."""

from __future__ import annotations

import logging
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from enum import Enum
from typing import AbstractSet, Sequence

from ..errors import BuildError, EngineError
from ..runtime import cache, driver, emulation, tensorrt
from ..runtime.engine import Engine, device_index
from .check.cases import Case
from .check.comparison import Run, Verdict, check
from .check.runners import CannotRun, engine_runner, graph_runner, serving_variants
from .config import BuildConfig
from .context import BuildContext
from .onnx import half, int8
from .onnx.source import Source
from .plan import in_subprocess, networks, planner, precision, refit
from .subprocesses import Unavailable
from .transient import raise_if_transient
from .tuning.steps import tuned

_log = logging.getLogger("trtsafe")


class Unbuildable(BuildError):
    """TensorRT refuses a graph that trtsafe has converted to fp16 or bf16."""


class Variant(Enum):
    """A way to get a plan."""

    CACHED = "cached"
    REFITTED = "refitted"  # or built so that it can be. It is cached only once it has passed the check
    TUNED = "tuned"
    PLAIN = "plain"
    UNOPTIMIZED = "unoptimized"  # the quickest to build


PROBE = (Variant.CACHED, Variant.UNOPTIMIZED)  # for a build that only serves to find something out


class Candidate:
    """The graph and the plan for one set of `repaired` nodes in fp32. Each is made only when it is needed.

    Its variants are tried in order. All but the last only save time, so one that fails gives way to the next.

    Attributes:
        name: The plan's name in the cache, or None if it is not to be cached.
    """

    def __init__(self, context: BuildContext, repaired: AbstractSet[str], variants: Sequence[Variant] = ()) -> None:
        self.context, self.repaired, self.kept = context, set(repaired), context.wanted | repaired
        self._variants = list(variants or _default_variants(context, repaired))
        terms = repr((context.key, sorted(self.kept), self._variants[-1], len(context.source.outputs))).encode()
        self.name = context.key and cache.key(None, [terms]) + ".plan"
        self._plan = self._cached_plan()
        self._graph: Source | None = None

    @property
    def is_cached(self) -> bool:
        return self._plan is not None and self._variants[0] is Variant.CACHED

    def graph(self) -> Source:
        """Returns the graph that TensorRT gets. For a strongly typed network, its types carry the precision."""
        if self._graph is None:
            self._graph = self._converted()
        return self._graph

    def _converted(self) -> Source:
        context, config = self.context, self.context.config
        source = tuned(context.source, self.kept) if Variant.TUNED in self._variants else context.source
        if not precision.needs_conversion(source, config):
            return source
        if config.precision == "int8":
            context.require_readable()
            entropy = config.calibration_method in ("entropy", "entropy2")
            return int8.quantized(source, self.kept, context.batches, entropy, context.folder)
        networks.learn_missing_types(source)
        return half.narrowed(source, str(config.precision), self.kept, context.folder)

    def plan(self) -> bytes:
        """Returns the plan of the first variant that gives one."""
        if self._plan is None:
            with cache.building(self.name) if self.name else nullcontext():  # another process may be building it
                while self._plan is None:
                    self._try(self._variants[0])
        return self._plan

    def _try(self, variant: Variant) -> None:
        """Sets the plan, or else drops the variant."""
        if variant in (Variant.CACHED, Variant.REFITTED):
            self._plan = self._cached_plan() if variant is Variant.CACHED else self._refitted_plan()
            if self._plan is None:
                self._drop(variant)
            return
        try:
            self._plan = self._stored(self.build())
        except BuildError as error:
            raise_if_transient(error)
            if variant is self._variants[-1]:
                raise
            self._drop(variant, str(error))

    def _drop(self, variant: Variant, reason: str | None = None) -> None:
        """Gives up a variant, and those before it."""
        if reason is not None:
            _log.info("The %s plan for %s is dropped: %s", variant.value, self.context.source.label, reason)
        del self._variants[: self._variants.index(variant) + 1]
        self._plan = None
        if variant is Variant.TUNED:
            self._graph = None

    def engine(self) -> Engine:
        """Returns a new engine with the plan."""
        config = self.context.config
        return Engine(
            self.plan(),
            device=device_index(config.device or 0),
            plugins=config.plugins,
            allow_host_code=config.version_compatible or config.has_users_hook,
            cache=config.cache,
            name=f"The engine for {self.context.source.label}",
        )

    def verdict(self, cases: Sequence[Case]) -> Verdict:
        """Checks the plan. If refitting or tuning may have made it fail, the next variant is checked in its place."""
        while True:
            try:
                verdict = self._check(cases)
            except BuildError as error:
                raise_if_transient(error)
                suspect, reason = self._suspect_variant(None), str(error)
                if not suspect:
                    raise
            else:
                suspect = self._suspect_variant(verdict)
                reason = " ".join([fault.message for fault in verdict.faults] or verdict.notes)
                if not suspect:
                    break
            self._drop(suspect, reason)
        if self._plan and self._variants[0] is Variant.REFITTED:
            self._stored(self._plan)
        return verdict

    def _suspect_variant(self, verdict: Verdict | None) -> Variant | None:
        """Returns the variant that may be the cause of a verdict's faults. Without a verdict, the check has raised."""
        tuning_may_be_wrong = Variant.TUNED in self._variants and (verdict is None or bool(verdict.faults))
        is_usable = verdict is not None and verdict.errors and all(fault.case.is_optional for fault in verdict.faults)
        if self._plan and self._variants[0] is Variant.REFITTED and (tuning_may_be_wrong or not is_usable):
            return Variant.REFITTED
        return Variant.TUNED if tuning_may_be_wrong else None

    def runners(self, stack: ExitStack) -> list[Run]:
        """Returns functions that run the engine with each set of its kernels, or without a GPU its graph.

        `stack` closes them.
        """
        source = self.context.source
        if not self.context.gpu:
            self.plan()  # a graph that does not build must not be checked first, which can take minutes
            return [graph_runner(self.graph())]
        engines = serving_variants(stack.enter_context(self.engine().copy(graphs=False)), stack)
        try:
            engines[0].open()
        except EngineError as error:
            raise_if_transient(error)
            if not self.is_cached:
                raise
            self._drop(Variant.CACHED, str(error))
            return self.runners(stack)
        names = [spec.name for spec in source.inputs], [spec.name for spec in source.outputs]
        return [engine_runner(engine, *names) for engine in engines]

    def _check(self, cases: Sequence[Case]) -> Verdict:
        """Runs the cases through the plan and the reference model."""
        context, names = self.context, [spec.name for spec in self.context.source.outputs]
        with ExitStack() as stack:
            try:
                runs = self.runners(stack)
            except EngineError as error:
                if not context.examples:  # it may be meant for another runtime
                    return Verdict({}, [], [str(error)])
                raise BuildError(f"{error}\nTo build for another GPU than this one, pass check=False.") from error
            try:
                verdict, reference = Verdict({}, [], []), stack.enter_context(context.reference_model.running())
                for run in runs:
                    check(run, reference, cases, names, context.rule, verdict)
                return verdict
            except EngineError as error:
                raise BuildError(f"The engine for {context.source.label} does not run. {error}") from error
            except CannotRun as error:
                raise_if_transient(error)
                return Verdict({}, [], [f"Its graph cannot run outside TensorRT: {error}"])

    def _cached_plan(self) -> bytes | None:
        return cache.read(self.name) if self.name else None

    def _refitted_plan(self) -> bytes | None:
        """If this graph was built before with other weights, refits that plan, or builds one that can be refitted."""
        context, name = self.context, self.name
        assert name and context.gpu
        key = context.key_for_any_weights(self.graph(), self.kept)
        record, plan = refit.RefitRecord.read(key), None
        if record is None or (record.plan == name and not record.digests):
            refit.RefitRecord.write(key, name, None)
        elif record.digests and (earlier := cache.read(record.plan)):
            plan = refit.refitted(earlier, record.digests, self._graph_to_refit(), context.gpu)
        elif record.plan:
            graph = self._graph_to_refit()
            try:
                plan = self.build(to_refit=graph)
            except BuildError as error:
                raise_if_transient(error)
            refit.RefitRecord.write(key, name if plan else "", graph if plan else None)
        return plan

    def _graph_to_refit(self) -> Source:
        graph = self.graph()
        has_fp16_flag = self.context.rule.precision == "fp16" and not precision.is_strongly_typed(graph)
        return half.with_finite_masks(graph, self.kept) if has_fp16_flag else graph

    def build(self, to_refit: Source | None = None) -> bytes:
        """Runs TensorRT's builder, without looking in the cache. Given a graph `to_refit`, the plan is refittable."""
        context, graph = self.context, to_refit or self.graph()
        request = planner.Request(
            self._planner_config(),
            context.profiles,
            context.examples,
            context.batches if graph is context.source else (),
            self.kept,
            context.rule.precision,
            refittable=bool(to_refit),
        )
        try:
            plan = make_plan(graph, request, context.gpu)
        except BuildError as error:
            raise_if_transient(error)
            if graph is context.source or context.config.precision == "int8":
                raise
            raise Unbuildable(str(error)) from error
        if emulation.emulator:
            emulation.emulator.add(plan, graph)
        return plan

    def _planner_config(self) -> BuildConfig:
        config = self.context.config
        if config.workspace is None:
            config = replace(config, workspace=config.default_workspace)
        has_levels = hasattr(tensorrt.bindings().IBuilderConfig, "builder_optimization_level")
        return replace(config, optimization_level=0) if has_levels and Variant.UNOPTIMIZED in self._variants else config

    def _stored(self, plan: bytes) -> bytes:
        if self.name:
            cache.write(self.name, plan)
        return plan


def _default_variants(context: BuildContext, repaired: AbstractSet[str]) -> list[Variant]:
    config = context.config
    is_refittable = context.rule.precision != "int8" and not config.version_compatible
    applies = {
        Variant.CACHED: context.key,
        Variant.REFITTED: context.key and context.gpu and config.check and is_refittable,
        Variant.TUNED: context.can_be_tuned and not repaired,
        Variant.PLAIN: True,
    }
    return [variant for variant in applies if applies[variant]]


def make_plan(graph: Source, request: planner.Request, gpu: driver.Device | None) -> bytes:
    """Runs TensorRT's builder, in a subprocess where the request calls for one."""
    if request.refittable:  # TensorRT 8.6.0 crashes on some of these, such as a UNet's
        return in_subprocess.make_plan(graph, request, gpu)
    if request.config.isolates_builder:
        with suppress(Unavailable):
            return in_subprocess.make_plan(graph, request, gpu)
    return planner.make_plan(graph, request, gpu)
