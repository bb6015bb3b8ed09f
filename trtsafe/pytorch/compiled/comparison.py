"""Compares an engine with a call that has just run eagerly, to approve its shapes and values, or as an audit."""

from __future__ import annotations

from contextlib import nullcontext
from itertools import chain, repeat
from typing import Mapping, Sequence

import numpy as np

from ... import trees
from ...builder.check import values
from ...builder.check.cases import is_constant
from ...builder.check.comparison import compare
from ...builder.check.rule import BITS, GAIN, Finding, Rule
from ...builder.inputs.batches import to_host
from ...errors import InputError
from ...foreign import Array, Module, Tensor
from ...optional import torch
from ..export import draws
from ..export.operator_monitor import OperatorMonitor
from ..reasons import Fallback, Reason
from ..state import copies, output_attributes
from ..state.objects import wrapper_of
from .calls import Call
from .entries import CacheEntry, CompiledEngine
from .extents import Extent
from .shared import lock

_SYNTHETIC = 1.0  # the magnitude of the random floats that a build checks instead of constant ones
_USUAL_ERRORS = 2  # times the worst approved error. An audit passes smaller errors without a run with noise
_FEWEST_OFF, _SHARE_OFF = 3, 0.1  # of an output's values. This many may differ because an argmax has flipped


class Comparison:
    """One comparison. The constructor runs the engine, and raises `InputError` if its dtypes differ from PyTorch's.

    Attributes:
        entry: The cache entry that would serve such calls.
        outputs: The engine's outputs, including those for its guards.
        is_repairable: Whether the engine has failed on values that one with more layers in fp32 might hold.
    """

    def __init__(self, module: Module, entry: CacheEntry, call: Call, result: object) -> None:
        self._module, self.entry, self._compiled, self._call = module, entry, entry.compiled, call
        self._inputs = entry.as_engine_inputs(entry.compiled.inputs.tensors_in(call))
        self.outputs = entry.outputs_for(self._inputs)
        self._results = entry.cast(self.outputs)
        self._exact = [tensor for _, tensor in trees.flatten(result)[1]]
        self.is_repairable = False
        for name, ours, theirs in zip(self._compiled.outputs, self._results, self._exact):
            if ours.dtype != theirs.dtype:
                raise InputError(_sentence(name, f"is {ours.dtype}, and PyTorch's is {theirs.dtype}"))

    @classmethod
    def after(cls, module: Module, compiled: CompiledEngine, call: Call, result: object, state: object) -> Comparison:
        """Compares an eager call that has just returned `result`, and left the module in `state`, with a new entry."""
        expected = compiled.outputs_of(module, result)
        return cls(module, CacheEntry(compiled, call, expected, state), call, expected)

    def approve(self, has_approved_shapes: bool, has_fallback: bool) -> Fallback | None:
        """Widens the value guard to cover this call, or returns why not. A mismatch on approved values raises."""
        guard, rule = self._compiled.guard, self._compiled.rule
        inputs, exact = list(map(Extent.of, self._inputs if rule else ())), list(map(Extent.of, self._exact))
        outputs = list(map(Extent.of, self.outputs if guard.is_lowered else ()))
        are_new, are_finite = not guard.inputs.cover(inputs), all(extent.is_finite for extent in inputs)
        is_defined = not any(extent.may_be_an_overflow for extent in exact)
        self.is_repairable = guard.is_lowered and are_finite and is_defined
        if has_fallback and are_new and (guard.has_rejected(self._call.key, inputs) or not (are_finite or is_defined)):
            return Fallback(Reason.NEW_VALUES)
        if has_fallback and _have_overflowed(outputs, exact, inputs):
            return Fallback(Reason.OVERFLOW)
        findings = self._findings(rule) if rule else {}
        if fault := _first_fault(findings) or (has_fallback and self._fault_on_nan(inputs)):
            if not are_new:
                raise InputError(fault)
            with lock:
                guard.reject(None if has_approved_shapes else self._call.key, inputs)
            return Fallback(Reason.NEW_VALUES, fault)
        shown = self._shown(inputs)
        with lock:
            guard.approve_inputs(shown, [tensor.dtype for tensor in self._inputs])
            guard.approve_outputs(outputs, [tensor.dtype for tensor in self.outputs])
            self._compiled.note_errors(findings)
        return None

    def audit(self) -> tuple[str | None, bool]:
        """Returns the mismatch, if there is one, and whether it is too large for rounding to explain."""
        rule, errors = self._compiled.rule, self._compiled.worst_errors
        assert rule

        def is_usual(name: str, ours: Tensor, theirs: Tensor) -> bool:
            usual = min(_USUAL_ERRORS * errors.get(name, 0), rule.tolerance) if ours.is_floating_point() else 0
            return not rule._replace(own_tolerance=usual).judge(to_host(ours), to_host(theirs)).fault

        if all(map(is_usual, self._compiled.outputs, self._results, self._exact)):
            return None, False
        findings = self._findings(rule)
        faulty = [position for position, finding in enumerate(findings.values()) if finding.fault]
        return _first_fault(findings), any(self._is_beyond_rounding(position, rule) for position in faulty)

    def _findings(self, rule: Rule) -> dict[str, Finding]:
        got = dict(zip(self._compiled.outputs, map(to_host, self._results)))
        return compare(got, list(map(to_host, self._exact)), self._with_noise, rule)

    @np.errstate(all="ignore")
    def _is_beyond_rounding(self, position: int, rule: Rule) -> bool:
        """Whether many of an output's values are further off than the model's own with far worse rounding."""
        got, exact = (to_host(tensors[position]).astype(float) for tensors in (self._results, self._exact))
        try:
            noisy = [self._with_noise((BITS[rule.precision], gain))[position] for gain in (GAIN**2, -(GAIN**2))]
        except Exception:  # the model does not take such values
            return False
        if any(array.shape != exact.shape for array in (got, *noisy)):
            return False
        size = np.sqrt(np.square(exact[np.isfinite(exact)]).mean()) if self._exact[position].is_floating_point() else 0
        is_off = np.abs(got - exact) > np.maximum(*(np.abs(array - exact) for array in noisy)) + rule.tolerance * size
        return bool(is_off.sum() > max(_FEWEST_OFF, _SHARE_OFF * exact.size))

    def _shown(self, inputs: Sequence[Extent]) -> Sequence[Extent]:
        """Returns the input extents that this call is evidence for.

        Constant floats show no more than the build's check did.
        """
        arrays = list(map(to_host, self._inputs if any(extent.largest > _SYNTHETIC for extent in inputs) else ()))
        if not (arrays and is_constant(self._compiled.inputs.signature.inputs, arrays)):
            return inputs
        are_constant = (array.dtype.kind == "f" and values.is_constant(array) for array in arrays)
        return [
            extent._replace(largest=min(extent.largest, _SYNTHETIC)) if is_so else extent
            for extent, is_so in zip(inputs, are_constant)
        ]

    def _fault_on_nan(self, inputs: Sequence[Extent]) -> str | None:
        """Fills each input that has a NaN with NaN, and compares.

        TensorRT may lose a NaN, so the model has to replace it.
        """
        if not any(extent.has_nan for extent in inputs):
            return None
        with torch.inference_mode(False), torch.no_grad():
            call = Call(*copies.copy_of((self._call.args, self._call.kwargs)))
            for tensor, extent in zip(self._compiled.inputs.tensors_in(call), inputs):
                if extent.has_nan:
                    tensor.fill_(np.nan)
            filled = Comparison(self._module, self.entry, call, self._in_torch(call, None))
        if any(Extent.of(tensor).has_nan for tensor in filled._exact):
            return "A NaN can reach its result."
        return _first_fault(filled._findings(self._compiled.rule)) if self._compiled.rule else None

    def _with_noise(self, noise: tuple[int, float]) -> list[Array]:
        """Repeats the eager call, which has no side effects, with the rounding errors of a lower precision."""
        with torch.inference_mode(False), torch.no_grad():
            result = self._in_torch(Call(*copies.copy_of((self._call.args, self._call.kwargs))), noise)
        return [to_host(tensor) for _, tensor in trees.flatten(result)[1]]

    def _in_torch(self, call: Call, noise: tuple[int, float] | None) -> object:
        module, metadata = self._module, self._compiled.metadata
        attributes = output_attributes.values_of(module, metadata.output_attributes)
        try:
            with draws.skipped() if metadata.unused_draws else nullcontext(), OperatorMonitor(call.tensors, noise):
                return self._compiled.outputs_of(module, wrapper_of(module).in_torch(call.args, call.kwargs))
        finally:
            output_attributes.assign(module, attributes)


def load_kernels(tensors: Sequence[Tensor]) -> None:
    """Runs the operators that a comparison needs. CUDA loads each kernel at its first use, which is slow."""
    for tensor in tensors:
        Extent.of(tensor)
    floats = [torch.ones(8, dtype=dtype, device=tensors[0].device) for dtype in (torch.float32, torch.float16)]
    OperatorMonitor(floats, (BITS["fp16"], GAIN))


def _have_overflowed(outputs: Sequence[Extent], exact: Sequence[Extent], inputs: Sequence[Extent]) -> bool:
    """Whether an output shows an overflow.

    Minus infinity is a mask's if PyTorch's result, or else an input, has it too.
    """
    has_masks = chain(
        (each.has_minus_infinity for each in exact), repeat(any(each.has_minus_infinity for each in inputs))
    )
    return any(
        extent.may_be_an_overflow or (extent.has_minus_infinity and not has_a_mask)
        for extent, has_a_mask in zip(outputs, has_masks)
    )


def _first_fault(findings: Mapping[str, Finding]) -> str | None:
    return next((_sentence(name, finding.fault) for name, finding in findings.items() if finding.fault), None)


def _sentence(name: str, fault: str) -> str:
    return f"The result {name!r} {fault}." if name else f"The result {fault}."
