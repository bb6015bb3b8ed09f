"""Runs an engine and its reference model on each case, and applies the rule to every output."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, Callable, NamedTuple, Protocol, Sequence

import numpy as np

from ...errors import BuildError, InputError
from ...foreign import Array, Arrays
from ...runtime.results import Check
from ..transient import raise_if_transient
from .cases import Case, is_too_large
from .rule import BITS, Finding, Rule

Run = Callable[[Arrays], Sequence[Any]]  # None stands for an output that a hook has replaced


class Reference(Protocol):
    """Runs the reference model.

    `noise` has the bits and the gain for `disturb`, which is applied after each operator.
    """

    def __call__(self, arrays: Arrays, noise: tuple[int, float] | None = None) -> Arrays: ...


class Fault(NamedTuple):
    """A case on which the engine is wrong, and how."""

    case: Case
    message: str
    is_refusal: bool = False  # the engine rejects the inputs


class Verdict(NamedTuple):
    """The result of checking all cases."""

    errors: dict[str, dict[str, float]]  # by case that counts as evidence, then by output
    faults: list[Fault]
    notes: list[str]  # what was not compared

    def report(self, rule: Rule, ran: str) -> Check:
        """Summarizes the verdict as an engine's `check`. `ran` is "engine" or "graph"."""
        notes = [*self.notes, *(f"It differs {fault.case.where}: {fault.message}" for fault in self.faults)]
        if not self.errors:
            return Check(
                notes=(
                    " ".join(
                        ["The engine is not checked.", *(notes or ["Checking needs examples whose values vary."])]
                    ),
                )
            )
        return Check(ran, rule.tolerance, self.errors, (), tuple(notes))


def check(
    run: Run,
    reference: Reference,
    cases: Sequence[Case],
    names: Sequence[str],
    rule: Rule,
    earlier: Verdict | None = None,
) -> Verdict:
    """Checks the cases one at a time, to limit memory. It adds to an `earlier` verdict, if there is one."""
    verdict = earlier or Verdict({}, [], [])
    for case in cases:
        if is_too_large(case):
            verdict.notes.append(f"It was not checked {case.where}, which are too large.")
        else:
            _check_case(run, reference, case, names, rule, verdict)
    verdict.notes[:] = dict.fromkeys(verdict.notes)
    return verdict


def _check_case(run: Run, reference: Reference, case: Case, names: Sequence[str], rule: Rule, verdict: Verdict) -> None:
    """Adds what one case shows to the verdict."""
    arrays = case.arrays()
    try:
        exact = reference(arrays)
    except BuildError:
        raise
    except Exception as error:
        if not case.shapes:  # the reference may well run out of memory at a range's max
            raise_if_transient(error)
        if not case.roles:
            return _note_failed_source(error, run, case, arrays, verdict)
        _check_case(run, reference, case.repeated(), names, rule, verdict)  # the reference may accept only some values
        if case.where in verdict.errors and case.is_promised:
            verdict.notes.append(f"The model accepts only the example's own values {case.where}: {str(error)[:200]}")
        return
    try:
        got = run(arrays)
    except InputError as error:
        if case.is_given or case.is_promised:
            verdict.faults.append(Fault(case, f"it refuses them. {error}", is_refusal=True))
        return
    if case.is_synthetic or case.roles:  # where the reference has NaN or infinity, any value passes
        got = [_where_defined(ours, theirs) for ours, theirs in zip(got, exact)]
    findings = compare(dict(zip(names, got)), exact, lambda noise: reference(arrays, noise), rule)
    faults = [f"output {name!r} {finding.fault}." for name, finding in findings.items() if finding.fault]
    notes = [f"Output {name!r} was not compared, as the engine lacks it." for name in names if name not in findings]
    notes += [
        f"Output {name!r} depends on exact ties {case.where}, so {finding.ties} of its values were not compared."
        for name, finding in findings.items()
        if finding.ties
    ]
    verdict.notes.extend(notes)
    if faults:
        verdict.faults.append(Fault(case, faults[0]))
    elif findings and not case.is_constant:
        verdict.errors[case.where] = {name: float(finding.error) for name, finding in findings.items()}


def _note_failed_source(error: Exception, run: Run, case: Case, arrays: Arrays, verdict: Verdict) -> None:
    """Notes a case on which the reference raises. For an index out of range within the user's shapes, it raises too."""
    is_lookup = isinstance(error, IndexError) or "out of bounds" in str(error)
    if case.is_promised and is_lookup and verdict.errors and all(array.size for array in arrays):
        advice = "where an engine would silently read zeros. Narrow shapes= to what the model accepts"
        raise BuildError(f"The model fails {case.where}, {advice}: {error}") from error
    if case.is_given or case.is_promised:
        verdict.notes.append(f"It was not checked {case.where}, where the model fails: {str(error)[:200]}")
    if case.is_given and any(output is not None and np.isnan(output).any() for output in run(arrays)):
        verdict.faults.append(Fault(case, "it gives NaN."))


def compare(
    got: dict[str, Array], exact: Arrays, disturbed: Callable[[tuple[int, float]], Arrays], rule: Rule
) -> dict[str, Finding]:
    """Judges the outputs of one call. They share the reference's runs with noise."""

    @lru_cache(maxsize=None)
    def noisy(gain: float) -> Sequence[Any]:
        try:
            return disturbed((BITS[rule.precision], gain))
        except Exception as error:  # then no error is excused as noise
            raise_if_transient(error)
        return [None] * len(exact)

    return {
        name: rule.judge(output, exact[position], lambda gain, position=position: noisy(gain)[position])  # type: ignore[misc]
        for position, (name, output) in enumerate(got.items())
        if output is not None
    }


def _where_defined(got: Array, exact: Array) -> Array:
    is_defined = np.isfinite(exact)
    return got if np.shape(got) != np.shape(exact) or np.all(is_defined) else np.where(is_defined, got, exact)
