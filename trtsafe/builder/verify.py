"""Holds an engine, or the graph that it was built from, against its source."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

from ..errors import InputError
from . import graphs
from .cases import Case
from .evaluate import Arrays, Evaluator
from .measure import Error, comparable, error_of, typical
from .source import Source

# Relative error. fp32's allows for torch, whose own convolutions use TF32.
TOLERANCES = {"fp32": 5e-3, "fp16": 3e-2, "bf16": 1e-1, "int8": 3e-1}
_RARE = 0.05  # of an output's values. Each of a detector's 100 queries is 0.01
_DECISIONS = ("ArgMax", "ArgMin", "TopK", "NonMaxSuppression", "Floor", "Ceil", "Round", "Sign", "Greater", "Less")
Run = Callable[[Arrays], Sequence[Any]]  # None stands for an output that a hook replaced


class Fault(NamedTuple):
    case: Case
    words: str
    refused: bool = False

    def note(self) -> str:
        return f"It differs {self.case.where}: {self.words}"


class Judge:
    def __init__(
        self, names: Sequence[str], precision: str, tolerance: float | None, graph: Callable[[], Source]
    ) -> None:
        """`graph` is asked for only to learn what rounding and ties can explain."""
        self.precision, self.tolerance = precision, TOLERANCES[precision] if tolerance is None else tolerance
        self.errors: dict[str, dict[str, float]] = {}
        self._names, self._graph = names, graph

    def faults(self, run: Run, cases: Sequence[Case]) -> list[Fault]:
        return list(filter(None, (self.fault(run, case) for case in cases)))

    def fault(self, run: Run, case: Case) -> Fault | None:
        self.errors.pop(case.where, None)
        try:
            results = run(case.arrays)
        except InputError as error:
            return Fault(case, f"it refuses them. {error}", refused=True)
        errors = self._errors(results, case, ())
        if case.expected and any(error.size > self.tolerance for error in errors.values()):
            case.leeway = self._leeway(case) if case.leeway is None else case.leeway
            errors = self._errors(results, case, case.leeway)
        name = max(errors, key=errors.__getitem__, default=None)
        if name and errors[name].size > self.tolerance:
            return Fault(case, f"output {name!r} {errors[name].words}, where {self.tolerance:g} is allowed.")
        self.errors[case.where] = {name: error.size for name, error in errors.items()}
        return None

    def _errors(self, results: Sequence[Any], case: Case, leeways: Arrays) -> dict[str, Error]:
        errors = {}
        for index, (name, got) in enumerate(zip(self._names, results)):
            leeway = leeways[index] if leeways else 0.0
            if got is None or leeway is None:
                continue
            if case.expected is None:
                count = int(np.isnan(comparable(got)).sum())
                errors[name] = Error(np.inf if count else 0.0, f"has {count} NaN among {np.size(got)} values")
                continue
            expected = comparable(case.expected[index])
            if leeways and np.shape(got) == expected.shape:
                leeway = self._bounded(leeway, comparable(got), expected)
            if case.made_up:  # where the source itself gives up, anything goes
                leeway = np.where(np.isfinite(expected), leeway, np.inf)
            errors[name] = error_of(got, expected, leeway)
        return errors

    def _bounded(self, leeway: Any, got: Any, expected: Any) -> Any:
        """Rounding excuses what is small or rare. Otherwise a sum that cancels would pass with any result."""
        small = np.where(np.isinf(leeway), leeway, np.minimum(leeway, self.tolerance * max(typical(expected), 1)))
        with np.errstate(all="ignore"):
            is_rare = (
                expected.dtype.kind == "f"
                and np.mean(np.abs(got - expected) > small + self.tolerance * np.abs(expected)) < _RARE
            )
        return leeway if is_rare else small

    def _leeway(self, case: Case) -> list[Any]:
        """What the graph's own results do under errors of the precision's size.

        A value that turns on a near tie is left out, and so is an output whose shape does: None.
        """
        try:
            source = self._graph()
            evaluator = Evaluator(source)
            exact = list(map(comparable, evaluator(case.arrays)))
            if [it.shape for it in exact] != [np.shape(it) for it in case.expected or ()]:
                return []
            derived = graphs.derived(source.model.graph, (spec.name for spec in source.inputs))
            decides = any(_decides(node) and node.output[0] in derived for node in source.model.graph.node)
            seeds = [(seed, sign) for seed in range(3) for sign in (1, -1)]
            tied = [evaluator(case.arrays, before=self._tipping(derived, *seed)) for seed in seeds if decides]
            rounded = [evaluator(case.arrays, self._rounding(derived, *seed)) for seed in seeds[::2]]
        except Exception:  # it cannot run here, so nothing is excused
            return []
        return [
            self._leeway_of(value, *([comparable(run[index]) for run in runs] for runs in (tied, rounded)))
            for index, value in enumerate(exact)
        ]

    def _leeway_of(self, exact: Any, tied: list[Any], rounded: list[Any]) -> Any:
        if any(other.shape != exact.shape for other in tied):
            return None
        leeway, unstable = np.zeros(exact.shape), np.zeros(exact.shape, bool)
        with np.errstate(all="ignore"):
            for other in tied:
                near = exact.dtype.kind == "f" and np.abs(other - exact) <= self.tolerance * np.abs(exact)
                unstable |= (other != exact) & ~np.asarray(near)
            for other in (it for it in rounded if it.shape == exact.shape and exact.dtype.kind == "f"):
                leeway = np.fmax(leeway, 2 * np.abs(other - exact))
            drowned = leeway > np.abs(exact)  # a few runs say little of each such value, and more of them all
        leeway = np.where(drowned, leeway[drowned].max(initial=0), leeway)
        return np.where(unstable, np.inf, leeway)

    def _rounding(self, derived: set[str], seed: int, sign: int) -> Callable[..., Arrays]:
        random, size = np.random.default_rng(seed), self.tolerance / 16

        def disturb(node: Any, inputs: Arrays, outputs: Arrays) -> Arrays:
            # A product's error goes with its operands, also where its own value is small.
            level = (1 if self.precision == "int8" else 0.25) * (node.op_type in graphs.PRODUCTS)
            return [
                _disturbed(value, size * sign, level, random) if name in derived else value
                for name, value in zip(node.output, outputs)
            ]

        return disturb

    def _tipping(self, derived: set[str], seed: int, sign: int) -> Callable[..., Arrays | None]:
        random, size = np.random.default_rng(seed), self.tolerance / 4

        def disturb(node: Any, inputs: Arrays, _: Arrays) -> Arrays | None:
            if not _decides(node):
                return None
            return [
                _disturbed(value, size * sign, 1, random) if name in derived else value
                for name, value in zip(node.input, inputs)
            ]

        return disturb


def _decides(node: Any) -> bool:
    """Whether its result jumps with a small change of its input."""
    is_float_to_integer = node.op_type == "Cast" and graphs.attribute(node, "to") in (2, 3, 6, 7)
    return is_float_to_integer or node.op_type.startswith(_DECISIONS)


def _disturbed(value: Any, size: float, level: float, random: np.random.Generator) -> Any:
    """By `size` of each value, and by `level` times as much of the typical one."""
    if not isinstance(value, np.ndarray) or "float" not in value.dtype.name:
        return value
    wide, noise = comparable(value), random.random(value.shape, np.float32)  # in place, as these can be large
    scale = np.abs(wide)
    is_ordinary = scale < 1e30
    scale += level * (typical(wide) or 1e-9) if level else 1e-4
    noise -= 0.5
    noise *= 2 * size
    scale *= noise
    return np.add(wide, scale, out=wide, where=is_ordinary).astype(value.dtype, copy=False)
