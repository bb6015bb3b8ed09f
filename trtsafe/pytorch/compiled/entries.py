"""A compiled engine, and the cache entries for the calls on which it has agreed with PyTorch."""

from __future__ import annotations

import copy
import os
from typing import Any, List, Mapping, NamedTuple, Sequence, Tuple

from ... import trees
from ...builder.check.cases import is_constant
from ...builder.check.rule import Finding, Rule
from ...builder.inputs.batches import to_host
from ...builder.transient import TransientFailure
from ...errors import InputError
from ...foreign import DType, Module, Tensor, TorchDevice
from ...kinds import Args, Kwargs
from ...optional import torch
from ...runtime import dtypes
from ...runtime.engine import Engine
from ...runtime.results import unpack
from ...runtime.signature import Signature
from ..export.draws import Draw
from ..state import output_attributes
from ..state.guards import Change
from .audits import Audits
from .binding import Interface, callers_own, input_reader, quick_reader
from .calls import Autocast, Call
from .value_guard import Launch, ValueGuard
from .views import Views

EngineCall = Tuple[Sequence[Tensor], List[Tensor]]  # the engine's inputs and outputs


class Inputs(NamedTuple):
    """The calls that an engine accepts: their arguments, their tensors' dtypes and devices, and their shapes."""

    interface: Interface
    kinds: Sequence[tuple[DType, TorchDevice]]
    signature: Signature
    autocast: Autocast = None

    def tensors_in(self, call: Call) -> list[Tensor]:
        return input_reader(self.interface, len(self.kinds))(call.args, call.kwargs)

    def fit(self, call: Call, in_any_type: bool = False, at_any_shape: bool = False) -> bool:
        if call.autocast != self.autocast and not in_any_type:
            return False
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


class EngineMetadata(NamedTuple):
    """What a build has found out about its engine, as plain data.

    Attributes:
        outputs: The names of the result's tensors.
        writes: The attributes that the module's call sets, from the shapes alone, such as YOLO's anchors.
        checked_shapes: The inputs' shapes at which it was checked on random values.
        is_lowered: Whether it has fp16 where the model has a wider range.
        sizes: The values of its shape guards, with which it is right at any shape. None if that could not be shown.
        stands_for: The precision in which the model computes, if the engine's outputs are cast to its types.
        unused_draws: The random numbers that the module's call draws, and does nothing with.
        output_attributes: Those that the module's call sets to tensors, which the engine returns after the result's.
    """

    outputs: Sequence[str]
    writes: Sequence[str] = ()
    checked_shapes: Sequence[Sequence[int]] = ()
    is_lowered: bool = False
    sizes: Sequence[int] | None = None
    stands_for: str | None = None
    unused_draws: Sequence[Draw] = ()
    output_attributes: Sequence[str] = ()


class CompiledEngine:
    """An engine, with the calls and the state of the module that it was built for.

    Attributes:
        rule: The error that its results may have. None with `check=False`.
        fingerprint: A digest of the module's state, without the attributes that it `writes`.
        replaces: The engine that it replaces once it has agreed on a call.
        token: Identifies it without keeping it alive.
        calls: How many calls it has run.
        worst_errors: By output, among the calls on which it was approved.
    """

    def __init__(self, engine: Engine, inputs: Inputs, rule: Rule | None, metadata: EngineMetadata) -> None:
        self.engine, self.inputs, self.rule, self.metadata = engine, inputs, rule, metadata
        self.outputs, self.writes, self.fingerprint = list(metadata.outputs), tuple(metadata.writes), b""
        self.replaces: CompiledEngine | None = None
        self.token, self.calls = os.urandom(8), 0
        self.guard, self.audits = ValueGuard(metadata.is_lowered), Audits()
        self.worst_errors: dict[str, float] = {}

    def outputs_of(self, module: Module, result: object) -> object:
        """Returns what it has to give for the eager call that has just returned `result`."""
        return output_attributes.with_result(module, self.metadata.output_attributes, result)

    def note_errors(self, findings: Mapping[str, Finding]) -> None:
        for name, finding in findings.items():
            self.worst_errors[name] = max(finding.error, self.worst_errors.get(name, 0))

    def has_traced_sizes(self, outputs: Sequence[Tensor]) -> bool:
        """Whether the shape guards among a call's outputs hold."""
        sizes = self.metadata.sizes
        return sizes is not None and (not sizes or outputs[len(self.outputs)].tolist() == list(sizes))

    def is_shown_right_by(self, call: Call) -> bool:
        """Whether agreeing on a call is evidence for its shapes. On constant inputs, a frozen size may not show."""
        tensors, signature = self.inputs.tensors_in(call), self.inputs.signature
        checked_shapes = list(map(tuple, self.metadata.checked_shapes))
        is_checked = not any(signature.profiles) or [tensor.shape for tensor in tensors] == checked_shapes
        return is_checked or not self.rule or not is_constant(signature.inputs, list(map(to_host, tensors)))


class CacheEntry:
    """Runs the calls with one key on an engine, and gives the results the structure and strides that PyTorch's had.

    Attributes:
        writes: The entries of the module's dicts that such a call sets.
        after: The state in which such a call leaves the module.
        calls: How many calls it has run since its engine's last review.
        gpu: The index of the GPU that has its tensors, or -1.
        are_inputs_plain: Whether the engine takes the call's tensors as they are.
    """

    def __init__(self, compiled: CompiledEngine, call: Call, result: object, after: Any) -> None:
        """Raises `InputError` or `Irreproducible` if PyTorch's `result` cannot be made from the engine's outputs."""
        tree, named = trees.flatten(result)
        if [name for name, _ in named] != compiled.outputs:
            raise InputError(f"It returns {[name for name, _ in named]}, and the engine {compiled.outputs}.")
        tensors = [tensor for _, tensor in named]
        self.compiled, self.after = compiled, after
        self.writes: list[Change] = []
        self.calls = 0
        devices = [device for _, device in compiled.inputs.kinds]
        self._device = next((device for device in devices if device.type != "cpu"), devices[0])
        self.gpu = self._device.index if self._device.type == "cuda" else -1
        inputs, interface = compiled.inputs.tensors_in(call), compiled.inputs.interface
        self.views = Views.of(tensors, inputs, self._weights(), self._device)
        self.dtypes = [tensor.dtype for tensor in tensors] if compiled.metadata.stands_for else None
        self._takes = [dtypes.for_torch(spec.dtype) for spec in compiled.inputs.signature.inputs]
        are_converted = len(set(devices)) > 1 or [tensor.dtype for tensor in inputs] != self._takes
        self.are_inputs_plain = not are_converted and all(tensor.is_contiguous() for tensor in inputs)
        self._are_results_plain = self.views.are_plain and not self.dtypes
        self._axes_of_one = _axes_of_one(tensors)
        self.tensors_in = quick_reader(interface, len(devices))
        self._fill = trees.filler(own_tree(tree, tensors), callers_own)

    def launch(self, args: Args, kwargs: Kwargs, running: EngineCall | None = None) -> Launch:
        """Launches the engine, unless it is `running`. The result must not be returned before the guards pass."""
        given = self.tensors_in(args, kwargs)
        inputs, outputs = running or self._run(given)
        results = outputs if self._are_results_plain else self.views.arrange(self.cast(outputs), given, self._weights)
        return Launch(self._fill(results), self.gpu, inputs, outputs)

    def _run(self, given: Sequence[Tensor]) -> EngineCall:
        inputs, guard = given if self.are_inputs_plain else self.as_engine_inputs(given), self.compiled.guard
        guard.mark_inputs(self.gpu)
        return inputs, unpack(self.compiled.engine(*inputs, _is_guarded=bool(guard.inputs.extents)))

    def cast(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Casts the outputs to the dtypes of the model's results."""
        return list(map(torch.Tensor.to, outputs, self.dtypes)) if self.dtypes else outputs

    def for_other_shapes(self, outputs: Sequence[Tensor]) -> CacheEntry | None:
        """Returns an entry for the calls with the same `Call.pattern`, if the guards hold in its call's `outputs`."""
        return copy.copy(self) if not self.compiled.writes and self.compiled.has_traced_sizes(outputs) else None

    def launch_at_new_shapes(self, call: Call) -> Launch | None:
        """Launches the engine, and adapts this entry to the call's shapes, or returns None if it cannot."""
        given, count = self.tensors_in(call.args, call.kwargs), len(self._axes_of_one)
        inputs, outputs = self._run(given)
        results = self.cast(outputs)
        views = self.views.for_shapes_of(results) if _axes_of_one(outputs[:count]) == self._axes_of_one else None
        if views is None:
            return None
        self.views = views
        result = self._fill(views.arrange(results, given, self._weights))
        return Launch(result, self.gpu, inputs, outputs, call.key)

    def _weights(self) -> Sequence[Tensor]:
        guards = self.after.guards
        if not guards:
            raise TransientFailure("The module has left the state in which it was compared.")
        return guards.tensors

    def as_engine_inputs(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor.to(self._device, dtype).contiguous() for tensor, dtype in zip(tensors, self._takes)]

    def outputs_for(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Runs the engine and returns its raw outputs. Those for the guards follow the model's."""
        return unpack(self.compiled.engine(*self.as_engine_inputs(tensors)))


def _axes_of_one(tensors: Sequence[Tensor]) -> list[list[int]]:
    """Marks the axes of size 0 or 1, for which torch's strides and views are special."""
    return [[min(size, 2) for size in tensor.shape] for tensor in tensors]


def own_tree(tree: trees.Tree, tensors: Sequence[Tensor]) -> trees.Tree:
    """Returns a result's tree with copies of its constants, as the caller may modify the originals."""
    return trees.flatten(trees.filler(tree, callers_own)(tensors))[0]
