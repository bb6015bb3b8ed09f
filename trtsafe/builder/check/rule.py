"""The accuracy rule: an engine may err as much as its reference does with `GAIN` times the precision's rounding error.

`disturbed(gain)` returns the reference's output with every intermediate rounding error multiplied by `gain`. A gain of
0 only breaks exact ties differently. It returns None if the reference cannot be run that way.
"""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, NamedTuple, Optional, TypeVar

import numpy as np

from ...foreign import Array

TOLERANCES = {"fp32": 5e-3, "fp16": 3e-2, "bf16": 1e-1, "int8": 3e-1}
BITS = {"fp32": 10, "fp16": 10, "bf16": 7, "int8": 6}  # of the mantissa. fp32's are TF32's, which torch itself uses
GAIN = 8
_SLACK = 3  # the worst of thousands of slices strays further than their average
_JUMP, _MOST_JUMPS = 0.3, 0.1  # an error this large means a flipped decision; this share of values may flip
_LONE = 3  # so few flipped decisions cannot be estimated from two runs
_CHUNK, _MOST_PAIRS = 1 << 16, 1 << 32
Disturbed = Callable[[float], Optional[Array]]
Values = TypeVar("Values", bound=Any)  # an array or a tensor


class Finding(NamedTuple):
    """The result of comparing one output."""

    error: float  # relative; for integers, the share that differs
    fault: str | None = None  # completes "output 'y' ..."
    ties: int = 0  # values that depend on an exact tie in the reference


class Rule(NamedTuple):
    """The error that an output may have in a given precision."""

    precision: str
    own_tolerance: float | None = None  # the user's, up to which any error passes

    @property
    def tolerance(self) -> float:
        return TOLERANCES[self.precision] if self.own_tolerance is None else self.own_tolerance

    @property
    def _share(self) -> float:
        """The largest share of decisions, such as argmax results, that may flip."""
        return max(_MOST_JUMPS, self.tolerance)

    def judge(self, got: Array, exact: Array, disturbed: Disturbed = lambda _: None) -> Finding:
        """Compares one output. It asks for runs with noise only as needed, which is seldom more than once."""
        got, exact = np.asarray(got), np.asarray(exact)
        finding = self._measure(got, exact, exact) if _is_float(exact) else _count(got, exact, self.own_tolerance or 0)
        noisy = disturbed(GAIN) if finding.fault and got.ndim == exact.ndim else None
        if noisy is None:
            return finding
        measured = self._measure(got, exact, noisy)
        finding = measured if _is_float(exact) else finding
        if not finding.fault:
            return finding
        if got.shape != exact.shape:
            return self._as_a_selection(got, exact, noisy, disturbed) or finding
        # The rest are decisions, such as a threshold or an argmax. They may flip as often as the reference's do.
        jumps, most = _jumps(got, exact), max(self._share * _informative(exact), 1)
        is_as_often = _flips_as_often(jumps, partial(_jumps, exact=exact), disturbed)
        if is_as_often and not measured.fault:  # such as a uint8 image
            return measured
        ties = 0 if is_as_often and jumps <= most else _jumps(disturbed(0), exact)
        if jumps <= most * is_as_often + 2 * ties:
            rest = self._measure(np.where(_has_jumped(got, exact), exact, got), exact, noisy)
            if not rest.fault:
                return Finding(rest.error if _is_float(exact) else finding.error, None, ties)
        return (is_as_often and self._as_a_selection(got, exact, noisy, disturbed)) or finding

    def _as_a_selection(self, got: Array, exact: Array, noisy: Array, disturbed: Disturbed) -> Finding | None:
        """Compares rows that are selected by value, as by NMS, in any order.

        Returns None if that fails or does not apply.
        """
        results = (got, noisy, disturbed(-GAIN))
        resizes = any(getattr(result, "shape", ()) not in ((), exact.shape) for result in results)
        reorders = not _is_float(exact) or (exact.ndim > 1 and _jumps(noisy, exact) > self._share * exact.size / GAIN)
        if not (resizes or (reorders and _jumps(got, exact))):
            return None
        paired, lost, rows = _paired(got, exact)
        is_few = lost <= max(2 * self._share * rows, 2)
        if not (is_few and _flips_as_often(lost, lambda run: _paired(run, exact)[1], disturbed)):
            return None
        rest = self._measure(paired, exact, _paired(noisy, exact)[0])
        return None if rest.fault else rest

    def _measure(self, got: Array, exact: Array, noisy: Array) -> Finding:
        """Compares the norms of the error, the noise and the values: overall, and in each slice along each axis."""
        if got.shape != exact.shape or not exact.size:
            return _count(got, exact, 0)
        got, exact, noisy = np.atleast_1d(got, exact, noisy if noisy.shape == exact.shape else exact)
        small = _small_size(exact)
        slices = _sums_of_squares(got, exact, noisy, small)
        error, noise, size = np.sqrt(slices[0].sum(1))
        if not np.isfinite(error):
            return Finding(np.inf, "differs from the model's in NaN or infinity")
        is_bound_by_noise, unit = self.own_tolerance is None and self.precision != "int8", exact.size**0.5
        # An output that is only rounding error has no scale.
        size = max(size, unit * (1 if noise > GAIN * size else 1e-6))
        step = 2.0 ** (1 - BITS[self.precision]) + noise / size
        allowed = min(self.tolerance, step) if is_bound_by_noise else self.tolerance
        if error > allowed * size:
            return Finding(error / size, f"has a relative error of {error / size:.3g}, where {allowed:.3g} is allowed")
        floor = max(small, min(size / unit, 1))  # a slice may happen to be near zero
        for axis, sums in enumerate(slices):
            errors, noises = np.sqrt(sums[:2]) / (np.sqrt(sums[2]) + floor)
            limits = np.maximum(_SLACK * self.tolerance, noises + step)
            is_off = errors > (np.minimum(limits, _SLACK * (noises + step)) if is_bound_by_noise else limits)
            # Which slices are unstable differs between runs, so the worst are compared with the reference's worst.
            worst = np.sort(errors[is_off])[::-1]
            if (worst > np.sort(noises)[::-1][: len(worst)]).any():
                index = int(np.argmax(errors * is_off)) * exact.shape[axis] // len(errors)
                return Finding(error / size, f"has a relative error of {worst[0]:.3g} in [{':, ' * axis}{index}]")
        return Finding(float(error / size))


def disturb(values: Values, bits: int, gain: float) -> Values:
    """Adds `gain` times the rounding error of a narrower mantissa to fp32 values. Their range stays that of fp32."""

    def rounded(exact: Values) -> Values:
        spread = exact * (2.0 ** (23 - bits) + 1)
        return spread - (spread - exact)

    return rounded(values + gain * (rounded(values) - values))


def _is_float(array: Array) -> bool:
    return array.dtype.kind not in "biu"


def _count(got: Array, exact: Array, tolerance: float) -> Finding:
    if got.shape != exact.shape:
        return Finding(np.inf, f"has the shape {got.shape}, and the model's has {exact.shape}")
    wrong = _jumps(got, exact)
    share = wrong and wrong / _informative(exact)
    return Finding(share, f"differs in {wrong} of {got.size} values" if share > tolerance else None)


def _sample(values: Array) -> Array:
    return values.flat[:: max(values.size // _CHUNK, 1) | 1]


def _informative(exact: Array) -> float:
    """Counts the values that are not the commonest one, so that a sparse mask cannot pass by being empty."""
    counts = np.unique(_sample(exact), return_counts=True)[1]
    return max(exact.size * (1 if _is_float(exact) else 1 - counts.max(initial=0) / max(counts.sum(), 1)), 1)


def _small_size(exact: Array) -> float:
    """Returns the 10th percentile of the nonzero magnitudes."""
    sizes = np.abs(_sample(exact).astype(float))
    sizes = np.sort(sizes[np.isfinite(sizes) & (sizes > 0)])
    return float(sizes[len(sizes) // 10]) if len(sizes) else 0.0


def _sums_of_squares(got: Array, exact: Array, noisy: Array, small: float) -> list[Array]:
    """Sums the squares of the error, the noise and the values, in each slice along each axis, chunk by chunk."""
    cut = next((axis for axis, size in enumerate(exact.shape) if size * _CHUNK >= exact.size), np.argmax(exact.shape))
    step = max(_CHUNK * exact.shape[cut] // exact.size, 1)
    sums: list[list[Array]] = [[] for _ in exact.shape]
    for start in range(0, exact.shape[cut], step):
        where = (slice(None),) * cut + (slice(start, start + step),)
        squares = _squares(np.array([got[where], noisy[where], exact[where]], float), small)
        for axis, found in enumerate(sums):
            total = np.einsum(squares, list(range(squares.ndim)), [0, axis + 1])
            if axis == cut:
                found.append(total.sum(1, keepdims=True) if exact.shape[cut] > _CHUNK else total)
            else:
                found[:] = [total + sum(found)]
    return [np.concatenate(found, 1) for found in sums]


@np.errstate(all="ignore")
def _squares(chunk: Array, small: float) -> Array:
    """Turns the engine's, the noisy and the exact values into the squares of the error, the noise and the values."""
    huge = max(1e4, 1e3 * small)  # such as a mask's -1e9, which would dominate the norm
    if -huge < chunk.min() and chunk.max() < huge:
        chunk[:2] -= chunk[2]
    else:
        is_same = (chunk[:2] == chunk[2]) | (np.isnan(chunk[:2]) & np.isnan(chunk[2]))
        chunk[:2] = np.where(is_same, 0, chunk[:2] - chunk[2])
        chunk[1:][~np.isfinite(chunk[1:])] = 0
        chunk *= np.where(np.abs(chunk[2]) < huge, 1, 10 * small / np.abs(chunk[2]))
    return np.square(chunk, out=chunk)


def _has_jumped(candidate: Array, exact: Array) -> Array:
    """Marks the values that are so far off that a decision must have flipped."""
    if not _is_float(exact):
        return candidate != exact
    return ~np.isclose(candidate, exact, _JUMP, _JUMP * _small_size(exact), equal_nan=True) & np.isfinite(candidate)


def _jumps(candidate: Array | None, exact: Array) -> int:
    if candidate is None or candidate.shape != exact.shape:
        return 0 if candidate is None else exact.size
    chunks = (np.array_split(values.reshape(-1), values.size // _CHUNK + 1) for values in (candidate, exact))
    return sum(int(_has_jumped(*pair).sum()) for pair in zip(*chunks))


def _flips_as_often(needed: float, count: Callable[[Array], float], disturbed: Disturbed) -> bool:
    """Whether the runs with noise flip as many decisions as the engine.

    A single near-tie takes several runs to find.
    """
    seen = 0.0
    for gain in (GAIN, -GAIN, 4 * GAIN, -4 * GAIN, 8 * GAIN, -8 * GAIN):
        noisy = disturbed(gain) if seen < needed and (abs(gain) == GAIN or needed - seen <= _LONE) else None
        seen += 0 if noisy is None else count(noisy) if abs(gain) == GAIN else min(count(noisy), 1)
    return seen >= needed


def _paired(candidate: Array, exact: Array) -> tuple[Array, int, int]:
    """Reorders the engine's selected rows to match the nearest rows of the reference.

    It also returns the counts of unmatched rows and of the reference's rows. Indices are matched one by one, within
    their row.
    """
    ours, theirs = (
        values.reshape(-1, values.shape[-1] or 1) if values.ndim > 1 else values.reshape(-1, 1)
        for values in (candidate, exact)
    )
    is_indices = not _is_float(exact) and candidate.shape == exact.shape and exact.ndim > 1
    if is_indices:
        return exact, sum(len(np.setxor1d(*rows)) for rows in zip(ours, theirs)), exact.size
    if ours.shape[1] != theirs.shape[1] or not 0 < ours.size * len(theirs) <= _MOST_PAIRS:
        return exact, len(ours) + len(theirs), len(theirs)
    scale = np.abs(theirs).mean(0, float) + 1e-30

    def distances(rows: Array, row: Array) -> Array:
        return np.abs((rows - row.astype(float)) / scale).mean(-1)

    nearest = ours[[distances(ours, row).argmin() for row in theirs]]
    gaps = distances(nearest, theirs)
    is_lost = ~(gaps <= (_JUMP if _is_float(exact) else 0))
    if ours.shape[1] > 1:  # the nearest row may be matched already. Scalars lie too close to tell
        is_lost |= gaps > [2 * distances(theirs, row).min() for row in nearest]
    lost = is_lost.sum() + abs(len(ours) - (~is_lost).sum())
    return np.where(is_lost[:, None], theirs, nearest).reshape(exact.shape), int(lost), len(theirs)
