"""One graph for TensorRT, and its plan: from the cache, by a refit, or from the builder."""

from __future__ import annotations

import logging
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from typing import AbstractSet, Sequence

from ..errors import BuildError, EngineError
from ..runtime import cache, tensorrt
from ..runtime.engine import Engine, device_index
from . import apart, networks, planner, precision, refit
from .blueprint import Blueprint
from .check.comparison import Run, Verdict, check
from .check.inputs import Case
from .onnx import half, int8
from .onnx.source import Source
from .runners import CannotRun, engine_runner, graph_runner, serving_variants
from .subprocesses import Unavailable
from .transient import raise_if_transient
from .tuning.steps import tuned

_log = logging.getLogger("trtsafe")


class Unbuildable(BuildError):
    """TensorRT refuses a graph that we have converted to fp16 or bf16."""


class Attempt:
    """The graph and the plan for one set of `repaired` nodes in fp32. Each is made only when it is asked for.

    A probe is built quickly, only to learn something from it. Tuning and refitting only ever save time: where either
    goes wrong, the plan is made without it.

    Attributes:
        name: The plan's in the cache, if it is cached.
    """

    def __init__(self, blueprint: Blueprint, repaired: AbstractSet[str], is_a_probe: bool = False) -> None:
        self.blueprint, self.repaired, self.kept = blueprint, set(repaired), blueprint.wanted | repaired
        self._settings, self._is_a_probe = blueprint.settings, is_a_probe
        if is_a_probe and hasattr(tensorrt.bindings().IBuilderConfig, "builder_optimization_level"):
            self._settings = replace(self._settings, optimization_level=0)
        terms = repr((blueprint.key, sorted(self.kept), is_a_probe, len(blueprint.source.outputs))).encode()
        self.name = blueprint.key and cache.key(None, [terms]) + ".plan"
        self._plan = cache.read(self.name) if self.name else None
        self._graph: Source | None = None
        self.is_cached = self._plan is not None
        self._is_for_refitting = False
        self._is_tuned = blueprint.can_be_tuned and not (repaired or is_a_probe)

    def graph(self) -> Source:
        """Returns the graph that TensorRT gets. For a strongly typed network, the precision is in it."""
        if self._graph is None:
            self._graph = self._converted()
        return self._graph

    def _converted(self) -> Source:
        blueprint, wanted = self.blueprint, str(self._settings.precision)
        source = tuned(blueprint.source, self.kept) if self._is_tuned else blueprint.source
        if not precision.needs_conversion(source, self._settings):
            return source
        if wanted == "int8":
            blueprint.require_readable()
            entropy = self._settings.calibration_method in ("entropy", "entropy2")
            return int8.quantized(source, self.kept, blueprint.batches, entropy, blueprint.folder)
        networks.learn_missing_types(source)
        return half.narrowed(source, wanted, self.kept, blueprint.folder)

    def plan(self) -> bytes:
        if self._plan is None:
            with cache.building(self.name) if self.name else nullcontext():  # another process may be at it
                cached = cache.read(self.name) if self.name else None
                self._plan = cached or self._by_precedent() or self._stored(self.compiled())
        return self._plan

    def engine(self) -> Engine:
        """Returns a new engine with the plan."""
        settings = self._settings
        return Engine(
            self.plan(),
            device=device_index(self.blueprint.job.device or 0),
            plugins=settings.plugins,
            allow_host_code=settings.version_compatible or settings.has_users_hook,
            cache=self.blueprint.job.cache,
            name=f"The engine for {self.blueprint.source.label}",
        )

    def verdict(self, cases: Sequence[Case]) -> Verdict:
        """Checks it. If a refitted or a tuned plan fails, a plainer one takes its place, and is checked in turn."""
        try:
            verdict = self._check(cases)
        except BuildError as error:
            raise_if_transient(error)
            if not self._is_tuned:
                raise
            return self._verdict_on_a_plainer_plan(cases, str(error))
        is_usable = verdict.errors and all(fault.case.is_optional for fault in verdict.faults)
        if (self._is_for_refitting and not is_usable) or (self._is_tuned and verdict.faults):
            found = [fault.words for fault in verdict.faults] or verdict.notes
            return self._verdict_on_a_plainer_plan(cases, " ".join(found))
        if self._is_for_refitting:
            self._stored(self.plan())
        return verdict

    def _verdict_on_a_plainer_plan(self, cases: Sequence[Case], reason: str) -> Verdict:
        if self._is_for_refitting:
            _log.info("A plan for refitting is dropped: %s", reason)
        else:
            self._give_up_tuning(reason)
        self._plan, self._is_for_refitting = self._stored(self.compiled()), False
        return self.verdict(cases)

    def runners(self, stack: ExitStack) -> list[Run]:
        """Runs the engine with each set of its kernels, or without a GPU the graph that TensorRT gets.

        `stack` closes them.
        """
        source = self.blueprint.source
        if not self.blueprint.gpu:
            self.plan()  # a graph that does not build must not be checked first, which can take minutes
            return [graph_runner(self.graph())]
        engines = serving_variants(stack.enter_context(self.engine().copy(graphs=False)), stack)
        try:
            engines[0].open()
        except EngineError as error:
            raise_if_transient(error)
            if not self.is_cached:
                raise
            self._plan, self.is_cached = self._stored(self.compiled()), False
            return self.runners(stack)
        names = [spec.name for spec in source.inputs], [spec.name for spec in source.outputs]
        return [engine_runner(engine, *names) for engine in engines]

    def _check(self, cases: Sequence[Case]) -> Verdict:
        """Runs the cases through the plan and the original."""
        blueprint, names = self.blueprint, [spec.name for spec in self.blueprint.source.outputs]
        with ExitStack() as stack:
            try:
                runs = self.runners(stack)
            except EngineError as error:
                if not blueprint.examples:  # it may be meant for another runtime
                    return Verdict({}, [], [str(error)])
                raise BuildError(f"{error}\nTo build for another GPU than this one, pass check=False.") from error
            try:
                verdict, reference = Verdict({}, [], []), stack.enter_context(blueprint.original.running())
                for run in runs:
                    check(run, reference, cases, names, blueprint.rule, verdict)
                return verdict
            except EngineError as error:
                raise BuildError(f"The engine for {blueprint.source.label} does not run. {error}") from error
            except CannotRun as error:
                raise_if_transient(error)
                return Verdict({}, [], [f"Its graph cannot run outside TensorRT: {error}"])

    def _by_precedent(self) -> bytes | None:
        """Makes the plan of a graph that has come before with other weights: by a refit, or else to be refitted."""
        blueprint, name = self.blueprint, self.name
        is_ordinary = blueprint.rule.precision != "int8" and not self._settings.version_compatible
        if not (name and blueprint.gpu and blueprint.job.check and is_ordinary) or self._is_a_probe:
            return None
        key = blueprint.key_for_any_weights(self.graph(), self.kept)
        precedent, plan = refit.Precedent.read(key), None
        if precedent is None or (precedent.plan == name and not precedent.digests):
            refit.Precedent.write(key, name, None)
        elif precedent.digests and (earlier := cache.read(precedent.plan)):
            plan = refit.refitted(earlier, precedent.digests, self._graph_to_refit(), blueprint.gpu)
        elif precedent.plan:
            graph = self._graph_to_refit()
            try:
                plan = self.compiled(to_refit=graph)
            except BuildError as error:
                raise_if_transient(error)
            refit.Precedent.write(key, name if plan else "", graph if plan else None)
        self._is_for_refitting = plan is not None
        return plan

    def _graph_to_refit(self) -> Source:
        graph = self.graph()
        has_fp16_flag = self.blueprint.rule.precision == "fp16" and not precision.is_strongly_typed(graph)
        return half.with_finite_masks(graph, self.kept) if has_fp16_flag else graph

    def compiled(self, to_refit: Source | None = None) -> bytes:
        """Has TensorRT's builder make a new plan, past the cache. With that graph, it is one for refitting."""
        blueprint, graph, job = self.blueprint, to_refit or self.graph(), self.blueprint.job
        workspace = job.most_workspace if self._settings.workspace is None else self._settings.workspace
        request = planner.Request(
            replace(self._settings, workspace=workspace),
            blueprint.profiles,
            blueprint.examples,
            blueprint.batches if graph is blueprint.source else (),
            self.kept,
            blueprint.rule.precision,
            refittable=bool(to_refit),
        )
        order = graph, request, blueprint.gpu, job.cache, job.progress
        try:
            if to_refit:  # TensorRT 8.6.0 crashes on some of these, such as a UNet's
                return apart.make_plan(*order)
            if job.isolates_builder:
                with suppress(Unavailable):
                    return apart.make_plan(*order)
            return planner.make_plan(*order)
        except BuildError as error:
            raise_if_transient(error)
            if self._is_tuned and not to_refit:
                self._give_up_tuning(str(error))
                return self.compiled()
            if graph is blueprint.source or self._settings.precision == "int8":
                raise
            raise Unbuildable(str(error)) from error

    def _give_up_tuning(self, reason: str) -> None:
        _log.info("The tuned graph of %s is dropped: %s", self.blueprint.source.label, reason)
        self._is_tuned, self._graph = False, None

    def _stored(self, plan: bytes) -> bytes:
        if self.name:
            cache.write(self.name, plan)
        return plan
