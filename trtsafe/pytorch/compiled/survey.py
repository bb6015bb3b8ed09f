"""Runs a model on its examples, to derive each submodule's ranges and calibration data from the model's."""

from __future__ import annotations

from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial, wraps
from itertools import product
from typing import Any, Callable, Iterable, Mapping, Sequence

from ... import trees
from ...builder.inputs import shapes
from ...builder.inputs.batches import to_host
from ...builder.inputs.ranges import NamedShapes
from ...errors import BuildError, InputError
from ...foreign import Array, Module, Operator, Tensor
from ...kinds import Args, Kwargs
from ...optional import torch
from ...torch_private import DispatchMode
from ..export.target import Arguments, ExportTarget, named_arguments
from ..export.value_tracker import ValueTracker
from ..state import copies
from ..state.objects import submodule
from .calls import Call


@dataclass
class PartInputs:
    """The inputs of one submodule.

    Attributes:
        shapes: At the corners of the whole model's ranges.
        calibration: For the whole model's calibration data.
        follows_a_selection: Whether its inputs are picked by value, so that other data gives them other shapes.
    """

    shapes: list[NamedShapes] = field(default_factory=list)
    calibration: list[dict[str, Array]] = field(default_factory=list)
    follows_a_selection: bool = False


def survey(
    target: ExportTarget, parts: Iterable[str], samples: Sequence[Sequence[Tensor]], options: Mapping[str, Any]
) -> dict[str, PartInputs]:
    """Returns the inputs of each named submodule."""
    found = {name: PartInputs() for name in parts}
    names, real = options.get("input_names") or target.input_names, [target.examples, *samples]
    profiles = shapes.profiles_for(options.get("shapes"), names, real, bool(samples), target.label)
    corners = [
        [
            shapes.resized(tensor.cpu(), profile[name][end]) if name in profile else tensor
            for name, tensor in zip(names, target.examples)
        ]
        for profile, end in product(filter(None, profiles), range(3))
    ]
    tracker = ValueTracker()

    def note_selection(name: str, tensors: dict[str, Tensor]) -> None:
        found[name].follows_a_selection |= tracker.follows_a_selection(list(tensors.values()))

    def note_shapes(name: str, tensors: dict[str, Tensor]) -> None:
        found[name].shapes.append({key: tuple(tensor.shape) for key, tensor in tensors.items()})

    def note_calibration(name: str, tensors: dict[str, Tensor]) -> None:
        found[name].calibration.append({key: to_host(tensor.clone()) for key, tensor in tensors.items()})

    _record(target, found, note_selection, [target.examples], tracker=tracker)
    _record(target, found, note_shapes, corners)
    _record(target, found, note_calibration, [target.tensors_of(batch) for batch in options.get("calibration") or ()])
    return found


def _record(
    target: ExportTarget,
    names: Iterable[str],
    note: Callable[[str, dict[str, Tensor]], None],
    batches: Sequence[Sequence[Tensor]],
    tracker: ValueTracker | None = None,
) -> None:
    """Runs a copy of the model on the batches, and shows `note` the tensors that each named part gets."""

    def recorded(name: str, part: Module, forward: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        with suppress(InputError):  # then it cannot be built anyway
            note(name, dict(trees.flatten(named_arguments(part, Arguments(args, kwargs))[0])[1]))
        return forward(*args, **kwargs)

    def run(module: Module, /, *args: object, **kwargs: object) -> None:
        with tracker.over(Call(args, kwargs).tensors) if tracker else nullcontext():
            module(*args, **kwargs)

    if not batches:
        return
    with target.running() as reference:
        for name in names:
            part = submodule(reference.module, name)
            vars(part)["forward"] = wraps(part.forward)(partial(recorded, name, part, part.forward))
        reference.module = partial(run, reference.module)
        for batch in batches:
            try:
                reference(list(map(to_host, batch)))
            except Exception as error:
                where = [tuple(tensor.shape) for tensor in batch]
                raise BuildError(f"{target.label} fails at the shapes {where}: {error}") from error


def call_with(target: ExportTarget, module: Module, tensors: Sequence[Tensor]) -> None:
    """Calls the module on copies of the tensors, and turns its failure into a `BuildError`."""
    args, kwargs = target.arguments_with([tensor.detach().clone() for tensor in tensors])
    try:
        module(*args, **{name: kwargs[name] for name in target.keywords})
    except Exception as error:
        what = (
            "its examples"
            if tensors is target.examples
            else f"the shapes {[tuple(tensor.shape) for tensor in tensors]}"
        )
        raise BuildError(f"{target.label} fails on {what}: {type(error).__name__}: {error}") from error


def weights_used_outside(model: Module, names: Iterable[str], target: ExportTarget) -> set[int]:
    """Returns the ids of the tensors that the code around the named parts computes with."""
    used: set[int] = set()
    within: list[Module] = []  # the parts that are running

    class Uses(DispatchMode):
        def __torch_dispatch__(
            self, operator: Operator, types: object, args: Args = (), kwargs: Kwargs | None = None
        ) -> object:
            used.update(() if within else map(id, trees.tensors_in((args, kwargs))))
            return operator(*args, **(kwargs or {}))

    with ExitStack() as stack:
        stack.enter_context(copies.private_hooks(model))
        for part in (submodule(model, name) for name in names):
            stack.callback(part.register_forward_pre_hook(lambda module, _: within.append(module)).remove)
            stack.callback(part.register_forward_hook(lambda *_: within.__delitem__(-1)).remove)
        with torch.no_grad(), Uses():
            call_with(target, model, target.examples)
    return used
