"""Chooses the submodules that may get engines, and checks their combined effect on the model's result."""

from __future__ import annotations

from typing import Any, Callable, Iterator, Mapping

from ...builder.check.rule import Rule
from ...builder.inputs.batches import to_host
from ...foreign import Module, Tensor
from ...optional import torch
from ..reasons import Fallback, Reason
from ..state import objects
from .calls import Call
from .entries import CacheEntry
from .shadow import Shadows
from .shared import lock, remember

_SMALLEST_SHARE = 0.02  # of the weights
_FEWEST_LAYERS = 4


def eligible_submodules(model: Module, lone_layers: bool) -> Iterator[str]:
    """Yields the submodules that may get an engine: those of several layers, or with a fair share of the weights."""

    def size(part: Module) -> int:
        return sum(weight.numel() for weight in part.parameters() if not torch.nn.parameter.is_lazy(weight))

    least = max(size(model) * _SMALLEST_SHARE, 1)
    closed: tuple[str, ...] = ()  # TorchScript does not call its submodules through Python
    for name, part in model.named_modules():
        layers, weights = len(list(part.modules())) - 1, size(part)
        is_large = weights >= least and (layers or lone_layers)
        is_sealed = objects.wrapper_of(part) and not objects.wrapper_of(part).has_weights
        if name and not (is_sealed or name.startswith(closed)) and (is_large or (weights and layers >= _FEWEST_LAYERS)):
            yield name
        if is_sealed or isinstance(part, torch.jit.ScriptModule):
            closed += (f"{name}." if name else "",)


class PartitionedCall:
    """One call of a module that runs eagerly, with engines for its submodules.

    Attributes:
        shadows: Set if this call is a check. Everything then runs eagerly, and the engines compute shadows.
        engine_calls: How many of its parts' calls engines have served.
        has_waiting_engines: Whether a part has one that is not approved for such a call yet.
        recorded: Set while `compile` runs its examples. It has what serves each dispatcher whose calls it records.
    """

    def __init__(self, approved: frozenset[bytes], is_a_check: bool) -> None:
        self.approved = approved
        self.shadows = Shadows(self._difference) if is_a_check else None
        self.engine_calls, self.has_waiting_engines = 0, False
        self.is_complete = True
        self.recorded: Mapping[Any, Callable[[Any, Call], object]] | None = None
        self._rule: Rule | None = None

    def allows(self, entry: CacheEntry) -> bool:
        return not self.shadows and (entry.compiled.token in self.approved or entry.compiled.rule is None)

    def follow(self, entry: CacheEntry, inputs: list[Tensor], results: list[Tensor]) -> None:
        """Records an engine that could have run a submodule, for which PyTorch has computed `results`."""
        if not self.shadows:
            self.has_waiting_engines = True
            return
        self.approved |= {entry.compiled.token}
        rules = filter(None, (self._rule, entry.compiled.rule))
        self._rule = max(rules, key=lambda rule: rule.tolerance, default=None)
        outputs = entry.cast(entry.outputs_for(list(map(self.shadows.of, inputs))))
        self.shadows.attach(results, [output.to(result.device) for output, result in zip(outputs, results)])
        self.shadows.check(results)

    def _difference(self, shadow: Tensor, real: Tensor) -> str | None:
        """Returns how a shadow exceeds the tolerance.

        Each engine has passed the stricter rule on its own submodule already.
        """
        rule = self._rule and self._rule._replace(own_tolerance=self._rule.tolerance)
        return rule.judge(to_host(shadow), to_host(real)).fault if rule else None


class Approvals:
    """The submodules' engines with which a module's result was right, for each `Call.pattern`."""

    def __init__(self) -> None:
        self._approved: dict[object, frozenset[bytes]] = {}
        self._faults: dict[object, str] = {}
        self._waiting: dict[object, None] = {}
        self._has_seen_an_engine = False

    def fault_at(self, call: Call) -> Fallback | None:
        fault = self._faults.get(call.pattern())
        return Fallback(Reason.PARTS_IMPRECISE, f"At shapes like {call}, a result {fault}.") if fault else None

    def run(self, pattern: object, call: Callable[[PartitionedCall], object]) -> tuple[object, PartitionedCall]:
        """Runs the call, and checks its result if a check is due."""
        is_new = self._has_seen_an_engine and pattern not in self._approved
        whole = PartitionedCall(self._approved.get(pattern, frozenset()), is_new or pattern in self._waiting)
        try:
            result = call(whole)
            if whole.shadows:
                whole.shadows.check([value for _, value, _ in objects.reachable(result) if torch.is_tensor(value)])
                self._conclude(pattern, whole, whole.shadows)
        finally:
            if whole.shadows:
                whole.shadows.close()
        if whole.has_waiting_engines:
            with lock:
                self._has_seen_an_engine = True
                remember(self._waiting, pattern, None)
        return result, whole

    def _conclude(self, pattern: object, whole: PartitionedCall, shadows: Shadows) -> None:
        if shadows.fault:
            remember(self._faults, pattern, shadows.fault)
        elif whole.is_complete:
            with lock:
                remember(self._approved, pattern, whole.approved)
                self._waiting.pop(pattern, None)
