"""An engine that stands in for a module's `forward`, and the calls on which it has agreed with it."""

from __future__ import annotations

import os
from typing import Any, Callable, Sequence

from ... import trees
from ...builder.batches import to_host
from ...builder.check.comparison import compare
from ...builder.check.rule import Rule
from ...errors import InputError
from ...foreign import Arrays, Tensor, TorchDevice
from ...optional import torch
from ...runtime import torch_gpu
from ...runtime.engine import Engine
from ...runtime.results import pack, unpack
from ..state.snapshot import Change
from .calls import Call
from .interface import Interface, bind, callers_own, input_reader


class Substitute:
    """An engine, with the form of call that it was built for.

    Attributes:
        rule: What its results are held to. None if they are not to be compared.
        token: Names it without keeping it alive.
        calls: How many it has served.
    """

    def __init__(
        self, engine: Engine, interface: Interface, examples: Sequence[Tensor], outputs: list[str], rule: Rule | None
    ) -> None:
        self.engine, self.interface, self.outputs, self.rule = engine, interface, outputs, rule
        self.signature = engine.signature._replace(profiles=engine.signature.profiles or ({},))
        self.kinds = [(tensor.dtype, tensor.device) for tensor in examples]
        self.token, self.calls = os.urandom(8), 0

    def inputs_in(self, call: Call) -> list[Tensor]:
        return input_reader(self.interface, len(self.kinds))(call.args, call.kwargs)

    def takes(self, call: Call, in_any_type: bool = False) -> bool:
        """Whether the call has the engine's form, with shapes that fit, and by default the examples' types."""
        try:
            tensors = self.inputs_in(call)
            if not all(map(torch.is_tensor, tensors)):
                return False
            pairs = zip(self.signature.inputs, tensors)
            values = {spec.name: tuple(tensor.view(-1).tolist()) for spec, tensor in pairs if spec.on_host}
            self.signature.choose_profile([tuple(tensor.shape) for tensor in tensors], values)
        except InputError:
            return False
        return in_any_type or [(tensor.dtype, tensor.device) for tensor in tensors] == self.kinds


class Route:
    """Serves the calls of one key, with results of the very form that torch gave for such a call.

    Attributes:
        writes: The entries of the module's dicts that such a call sets, as a cache of anchors is for each new size.
        after: The state that they lead to.
        calls: How many it has served since its engine's last review.
    """

    def __init__(self, substitute: Substitute, result: object) -> None:
        """Raises `InputError` if the engine's outputs cannot make up torch's `result`."""
        tree, named = trees.flatten(result)
        if [name for name, _ in named] != substitute.outputs:
            raise InputError(f"It returns {[name for name, _ in named]}, and the engine {substitute.outputs}.")
        tensors = [tensor for _, tensor in named]
        self.substitute = substitute
        self.writes: list[Change] = []
        self.after: Any = None
        self.calls = 0
        devices = [device for _, device in substitute.kinds]
        self._device = next((device for device in devices if device.type != "cpu"), devices[0])
        self._is_on_gpu = self._device.type == "cuda"
        self._layouts = [_layout_of(tensor, self._device) for tensor in tensors]
        is_plain = not any(self._layouts) and len(set(devices)) == 1
        own_result = trees.flatten(trees.filler(tree, callers_own)(tensors))[0]  # the caller may change theirs
        run = substitute.engine if is_plain else self._arranged
        self.run = bind(substitute.interface._replace(result=own_result), len(substitute.kinds), run)

    def is_being_captured(self) -> bool:
        return self._is_on_gpu and torch_gpu.is_capturing()

    def _arranged(self, *tensors: Tensor) -> object:
        return pack(self.substitute.outputs, self.outputs_for(tensors))

    def outputs_for(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Runs the engine. Each output lies where torch's did, with its axes in the same order in memory."""
        outputs = unpack(self.substitute.engine(*(tensor.to(self._device) for tensor in tensors)))
        for place, layout in enumerate(self._layouts):
            if layout:
                device, order = layout
                restored = sorted(range(len(order)), key=order.__getitem__)
                outputs[place] = outputs[place].to(device).permute(order).contiguous().permute(restored)
        return outputs

    def require_agreement(self, call: Call, result: object, disturbed: Callable[[tuple[int, float]], Arrays]) -> None:
        """Raises a `TrtsafeError` unless the engine gives torch's `result`. `disturbed` repeats the call with noise."""
        names, rule = self.substitute.outputs, self.substitute.rule
        got, exact = (
            self.outputs_for(self.substitute.inputs_in(call)),
            [tensor for _, tensor in trees.flatten(result)[1]],
        )
        faults = {
            name: f"is {ours.dtype}, and torch's is {theirs.dtype}"
            for name, ours, theirs in zip(names, got, exact)
            if ours.dtype != theirs.dtype
        }
        if rule and not faults:
            findings = compare(dict(zip(names, map(to_host, got))), list(map(to_host, exact)), disturbed, rule)
            faults = {name: finding.fault for name, finding in findings.items() if finding.fault}
        for name, fault in faults.items():
            raise InputError(f"The result {name!r} {fault}." if name else f"The result {fault}.")


def _layout_of(tensor: Tensor, usual_device: TorchDevice) -> tuple[TorchDevice, list[int]] | None:
    """Returns a tensor's device, and its axes from the outermost in memory. None if an engine's output is like that."""
    order = list(range(tensor.ndim))
    if not tensor.is_contiguous() and 0 not in tensor.stride():
        order.sort(key=lambda axis: -tensor.stride(axis))
    return None if tensor.device == usual_device and order == sorted(order) else (tensor.device, order)
