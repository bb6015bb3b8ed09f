"""An engine that stands in for a module's `forward`, and the cache entries of the calls on which it has agreed."""

from __future__ import annotations

import os
from typing import Any, Mapping, NamedTuple, Sequence

from ... import trees
from ...builder.batches import to_host
from ...builder.check.inputs import is_constant
from ...builder.check.rule import Finding, Rule
from ...builder.transient import TransientFailure
from ...errors import InputError
from ...foreign import DType, Tensor, TorchDevice
from ...kinds import Args, Kwargs
from ...optional import torch
from ...runtime import torch_gpu
from ...runtime.engine import Engine
from ...runtime.results import unpack
from ...runtime.signature import Shape, Signature
from ..state.snapshot import Change
from .audits import Audits
from .binding import Interface, callers_own, input_reader, quick_reader
from .calls import Call
from .value_guard import Launch, ValueGuard
from .views import Views


class Inputs(NamedTuple):
    """The calls that an engine takes: their arguments, their tensors' types and devices, and their shapes."""

    interface: Interface
    kinds: Sequence[tuple[DType, TorchDevice]]
    signature: Signature

    def tensors_in(self, call: Call) -> list[Tensor]:
        return input_reader(self.interface, len(self.kinds))(call.args, call.kwargs)

    def fit(self, call: Call, in_any_type: bool = False, at_any_shape: bool = False) -> bool:
        try:
            tensors = self.tensors_in(call)
            if not all(map(torch.is_tensor, tensors)):
                return False
        except InputError:
            return False
        has_types = in_any_type or [(tensor.dtype, tensor.device) for tensor in tensors] == list(self.kinds)
        return has_types and (at_any_shape or covers(self.signature, tensors))


def covers(signature: Signature, tensors: Sequence[Any]) -> bool:
    """Whether an engine's profiles take these inputs."""
    values = {spec.name: tuple(each.view(-1).tolist()) for spec, each in zip(signature.inputs, tensors) if spec.on_host}
    try:
        signature._replace(profiles=signature.profiles or ({},)).choose_profile(
            [tuple(tensor.shape) for tensor in tensors], values
        )
    except InputError:
        return False
    return True


class CompiledEngine:
    """An engine, with the calls and the state of the module that it was built for.

    Attributes:
        outputs: The names of the result's tensors.
        rule: What its results are held to. None if they are not to be compared.
        writes: The attributes that the module's call sets, from the shapes alone, as YOLO's does its anchors.
        fingerprint: Of the module's state, without those attributes.
        checked_shapes: The inputs' shapes at which its build has checked it on random values.
        replaces: The engine that it takes the place of, once it has agreed on a call.
        token: Names it without keeping it alive.
        calls: How many it has served.
        worst_errors: By output, among the calls on which it was approved.
    """

    def __init__(
        self,
        engine: Engine,
        inputs: Inputs,
        outputs: Sequence[str],
        rule: Rule | None,
        writes: Sequence[str],
        is_lowered: bool,
    ) -> None:
        self.engine, self.inputs, self.outputs, self.rule = engine, inputs, list(outputs), rule
        self.writes, self.fingerprint = tuple(writes), b""
        self.checked_shapes: Sequence[Shape] = ()
        self.replaces: CompiledEngine | None = None
        self.token, self.calls = os.urandom(8), 0
        self.guard, self.audits = ValueGuard(is_lowered), Audits()
        self.worst_errors: dict[str, float] = {}

    def note_errors(self, findings: Mapping[str, Finding]) -> None:
        for name, finding in findings.items():
            self.worst_errors[name] = max(finding.error, self.worst_errors.get(name, 0))

    def is_shown_right_by(self, call: Call) -> bool:
        """Whether agreeing on a call is evidence for its shapes. On constant inputs, a frozen size may not show."""
        tensors, signature = self.inputs.tensors_in(call), self.inputs.signature
        is_checked = not any(signature.profiles) or [tensor.shape for tensor in tensors] == list(self.checked_shapes)
        return is_checked or not self.rule or not is_constant(signature.inputs, list(map(to_host, tensors)))


class CacheEntry:
    """Serves the calls of one key, with results of the very form that torch gave for such a call.

    Attributes:
        writes: The entries of the module's dicts that such a call sets.
        after: The state in which such a call leaves the module.
        calls: How many it has served since its engine's last review.
    """

    def __init__(self, compiled: CompiledEngine, call: Call, result: object, after: Any) -> None:
        """Raises `InputError` or `Irreproducible` if the engine's outputs cannot make up torch's `result`."""
        tree, named = trees.flatten(result)
        if [name for name, _ in named] != compiled.outputs:
            raise InputError(f"It returns {[name for name, _ in named]}, and the engine {compiled.outputs}.")
        tensors = [tensor for _, tensor in named]
        self.compiled, self.after = compiled, after
        self.writes: list[Change] = []
        self.calls = 0
        devices = [device for _, device in compiled.inputs.kinds]
        self._device = next((device for device in devices if device.type != "cpu"), devices[0])
        self._gpu = self._device.index if self._device.type == "cuda" else -1
        inputs, interface = compiled.inputs.tensors_in(call), compiled.inputs.interface
        self.views = Views.of(tensors, inputs, self._weights(), self._device)
        self._are_inputs_plain = len(set(devices)) == 1 and all(tensor.is_contiguous() for tensor in inputs)
        self._are_results_plain = self.views.are_plain and len(compiled.engine.outputs) == len(tensors)
        self._read = quick_reader(interface, len(devices))
        self._fill = trees.filler(own_tree(tree, tensors), callers_own)

    def is_being_captured(self) -> bool:
        return self._gpu >= 0 and torch_gpu.is_capturing()

    def launch(self, args: Args, kwargs: Kwargs) -> Launch:
        """Runs the engine. The result is not to be handed out before the guards have passed."""
        given, compiled = self._read(args, kwargs), self.compiled
        inputs = given if self._are_inputs_plain else self._as_engine_inputs(given)
        stream = compiled.guard.stream_for_scan(self._gpu)
        outputs = unpack(compiled.engine(*inputs, _is_guarded=bool(compiled.guard.inputs.extents)))
        results = outputs if self._are_results_plain else self.views.arrange(outputs, given, self._weights)
        return Launch(self._fill(results), self._gpu, stream, inputs, outputs)

    def _weights(self) -> Sequence[Tensor]:
        snapshot = self.after.snapshot
        if not snapshot:
            raise TransientFailure("The module has left the state in which it was compared.")
        return snapshot.tensors

    def _as_engine_inputs(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor.to(self._device).contiguous() for tensor in tensors]

    def outputs_for(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Runs the engine, for the values alone. A lowered one may have one output more than the model."""
        return unpack(self.compiled.engine(*self._as_engine_inputs(tensors)))


def own_tree(tree: trees.Tree, tensors: Sequence[Tensor]) -> trees.Tree:
    """Returns a result's tree with values of its own, as the caller may change theirs."""
    return trees.flatten(trees.filler(tree, callers_own)(tensors))[0]
