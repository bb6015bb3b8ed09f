"""Builds at once, by calling a new compiled module with its examples until there is nothing more to learn."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial, wraps
from itertools import product
from typing import Any, Callable, Iterable, Iterator, Mapping, Sequence

from ... import trees
from ...builder import shapes
from ...builder.batches import to_host
from ...errors import BuildError, InputError
from ...foreign import Module, Operator, Tensor
from ...kinds import Args, Batch, Kwargs
from ...optional import torch
from ...runtime.engine import Engine
from ..export.operators import DispatchMode
from ..export.subject import Arguments, Subject, named_arguments
from ..export.watch import Watch
from ..state import copies
from ..state.objects import submodule
from .calls import Call
from .dispatcher import PASSING_REASONS, TOO_FAR_OFF, Dispatcher
from .interface import Interface
from .sealed import Sealed, hollow_out
from .substitutes import Borrowing

_MOST_ROUNDS = 50


def rehearse(fast: Module, dispatchers: Mapping[str, Dispatcher], examples: Batch, options: Mapping[str, Any]) -> None:
    """Calls the module in rounds. Each goes a step further in all parts: it learns, builds, or checks the whole."""
    subject = Borrowing(fast, examples)
    samples = [subject.tensors_of(batch) for batch in options.get("samples") or ()]
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(copies.private_hooks(fast))
        stack.enter_context(subject.without_autocast())
        for dispatcher in dispatchers.values():
            dispatcher.learner.recipe.takes_cpu_calls = not any(tensor.is_cuda for tensor in subject.examples)
        stack.enter_context(_random_state_kept(dispatchers[""], subject))
        has_surveyed = False
        for _ in range(_MOST_ROUNDS):
            progress = _progress(dispatchers)
            for tensors in (subject.examples, *shapes.spread(samples)):
                _call(subject, fast, tensors)
            if not has_surveyed and any(dispatcher.reasons for name, dispatcher in dispatchers.items() if name):
                _survey_parts(subject, dispatchers, samples, options)
                has_surveyed = True
            if _progress(dispatchers) == progress:
                return
            for dispatcher in dispatchers.values():
                for family in dispatcher.learner.history.families():
                    for demand in family.demands.values():
                        demand.is_ripe = True


@contextmanager
def _random_state_kept(whole: Dispatcher, subject: Subject) -> Iterator[None]:
    """Puts the random state back afterwards, unless the whole is an engine: then only other threads have drawn."""
    restore = subject.random_state_restorer()
    try:
        yield
    finally:
        if not whole.learner.recipe.templates:
            restore()


def _progress(dispatchers: Mapping[str, Dispatcher]) -> int:
    """Grows with each call that torch has served only for now."""
    passing = (
        dispatcher.reasons.get(reason, ("", 0))[1] for dispatcher in dispatchers.values() for reason in PASSING_REASONS
    )
    return sum(passing) + sum(dispatcher.learner.first_calls for dispatcher in dispatchers.values())


def _call(subject: Subject, module: Module, tensors: Sequence[Tensor]) -> None:
    """Calls the module on copies of the tensors, and turns its failure into a `BuildError`."""
    args, kwargs = subject.arguments_with([tensor.detach().clone() for tensor in tensors])
    try:
        module(*args, **{name: kwargs[name] for name in subject.keywords})
    except Exception as error:
        what = (
            "its examples"
            if tensors is subject.examples
            else f"the shapes {[tuple(tensor.shape) for tensor in tensors]}"
        )
        raise BuildError(f"{subject.label} fails on {what}: {type(error).__name__}: {error}") from error


def _survey_parts(
    subject: Subject,
    dispatchers: Mapping[str, Dispatcher],
    samples: Sequence[Sequence[Tensor]],
    options: Mapping[str, Any],
) -> None:
    """Tells each part what the whole model's ranges and calibration data amount to for it."""
    recipes = {name: dispatcher.learner.recipe for name, dispatcher in dispatchers.items() if name}
    names, real = options.get("input_names") or subject.input_names, [subject.examples, *samples]
    profiles = shapes.profiles_for(options.get("shapes"), names, real, bool(samples), subject.label)
    corners = [
        [
            shapes.resized(tensor.cpu(), profile[name][end]) if name in profile else tensor
            for name, tensor in zip(names, subject.examples)
        ]
        for profile, end in product(filter(None, profiles), range(3))
    ]
    watch = Watch()

    def note_selection(name: str, tensors: dict[str, Tensor]) -> None:
        recipes[name].follows_a_selection |= watch.follows_a_selection(list(tensors.values()))

    def note_shapes(name: str, tensors: dict[str, Tensor]) -> None:
        recipes[name].further_shapes.append({key: tuple(tensor.shape) for key, tensor in tensors.items()})

    def note_calibration(name: str, tensors: dict[str, Tensor]) -> None:
        recipes[name].options.setdefault("calibration", []).append(
            {key: to_host(tensor.clone()) for key, tensor in tensors.items()}
        )

    _record(subject, recipes, note_selection, [subject.examples], watch=watch)
    _record(subject, recipes, note_shapes, corners)
    _record(
        subject, recipes, note_calibration, [subject.tensors_of(batch) for batch in options.get("calibration") or ()]
    )


def _record(
    subject: Subject,
    names: Iterable[str],
    note: Callable[[str, dict[str, Tensor]], None],
    batches: Sequence[Sequence[Tensor]],
    watch: Watch | None = None,
) -> None:
    """Runs a copy of the model on the batches, and shows `note` the tensors that each named part gets."""

    def recorded(name: str, part: Module, forward: Callable[..., object], /, *args: object, **kwargs: object) -> object:
        with suppress(InputError):  # then it cannot be built anyway
            note(name, dict(trees.flatten(named_arguments(part, Arguments(args, kwargs))[0])[1]))
        return forward(*args, **kwargs)

    def run(module: Module, /, *args: object, **kwargs: object) -> None:
        with watch.over(Call(args, kwargs).tensors) if watch else nullcontext():
            module(*args, **kwargs)

    if not batches:
        return
    with subject.running() as reference:
        for name in names:
            part = submodule(reference.module, name)
            vars(part)["forward"] = wraps(part.forward)(partial(recorded, name, part, part.forward))
        reference.module = partial(run, reference.module)
        for batch in batches:
            try:
                reference(list(map(to_host, batch)))
            except Exception as error:
                where = [tuple(tensor.shape) for tensor in batch]
                raise BuildError(f"{subject.label} fails at the shapes {where}: {error}") from error


def seal(fast: Module, dispatchers: Mapping[str, Dispatcher], examples: Batch) -> Module:
    """Turns a rehearsed module into one for `fallback=False`."""
    label = type(fast).__name__
    forms: dict[str, list[tuple[Engine, Interface]]] = {}
    for name, dispatcher in dispatchers.items():
        substitutes = dispatcher.learner.sufficient_engines(dispatcher.module)
        if substitutes and not any(name.startswith(f"{outer}.") or not outer for outer in forms):
            forms[name] = [(substitute.engine, substitute.interface) for substitute in substitutes]
    reasons = " ".join(dispatchers[""].lasting_reasons())
    if not forms or TOO_FAR_OFF in dispatchers[""].reasons:
        raise BuildError(f"{label} cannot be compiled with fallback=False. {reasons}")
    for dispatcher in dispatchers.values():
        dispatcher.detach()
    needed = set() if "" in forms else _weights_used_outside(fast, forms, Borrowing(fast, examples))
    if isinstance(fast, torch.jit.ScriptModule):  # which cannot give up its weights
        fast = torch.nn.Module().eval()
    for name in forms:
        hollow_out(submodule(fast, name), name, needed)
    for name, engines in forms.items():
        Sealed(submodule(fast, name), engines).seal()
    return fast


def _weights_used_outside(model: Module, names: Iterable[str], subject: Subject) -> set[int]:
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
            _call(subject, model, subject.examples)
    return used
