"""Maps a module's arguments and results to the tensors of a torch2trt checkpoint."""

from __future__ import annotations

from typing import Callable, Sequence

from .. import trees
from ..errors import BuildError
from ..foreign import Module, Tensor
from ..optional import torch
from ..pytorch.export.target import Arguments, ExportTarget, named_arguments
from .flattener import Flattener


class InCheckpointOrder(ExportTarget):
    """Numbers the tensors as the flatteners do: dicts by sorted key."""

    def __init__(self, module: Callable[..., object], examples: object) -> None:
        super().__init__(module if isinstance(module, torch.nn.Module) else _Function(module), examples)
        arguments = _in_order(self.module, examples)
        self.input_flattener = self._flattener(arguments, self.input_names)
        self.output_flattener = Flattener(None, 0)
        self.examples = self.input_flattener.flatten(arguments)
        positions = dict(trees.walk(self.input_flattener.schema))
        self._positions = [positions[keys] for keys, item in trees.walk(arguments) if torch.is_tensor(item)]

    def tensors_of(self, batch: object) -> list[Tensor]:
        return [tensor for _, tensor in sorted(zip(self._positions, super().tensors_of(batch)))]

    def arguments_with(self, tensors: Sequence[Tensor]) -> Arguments:
        return super().arguments_with([tensors[position] for position in self._positions])

    def name_outputs(self, result: object) -> list[tuple[str, Tensor]]:
        flattener = self._flattener(result, [name for name, _ in super().name_outputs(result)])
        if not self.output_flattener.size:
            self.output_flattener = flattener
        return [(f"output_{index}", tensor) for index, tensor in enumerate(flattener.flatten(result))]

    def _flattener(self, value: object, names: Sequence[str]) -> Flattener:
        flattener = Flattener.from_value(value)
        if flattener.size != len(names):
            raise BuildError(
                f"Some of {list(names)} lie in objects, and torch2trt's checkpoints hold only lists, tuples and dicts. "
                "Use trtsafe.compile."
            )
        return flattener


def _in_order(module: Module, examples: object) -> Sequence[object]:
    return examples if isinstance(examples, (list, tuple)) else list(named_arguments(module, examples)[0].values())


class _Function(torch.nn.Module):
    """Makes a module of a function, as torch2trt takes any callable."""

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__()
        self.function = function
        self.owner = getattr(function, "__self__", None)  # a method's module, so that its weights are exported

    def forward(self, *arguments: object) -> object:
        return self.function(*arguments)
