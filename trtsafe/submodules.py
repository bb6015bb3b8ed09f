"""What a model's submodules get and give, and whether the model would notice engines in their place."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np

from . import trees
from .builder import pipeline, shapes
from .builder.calibration import to_host
from .builder.copies import copy_of
from .builder.measure import error_of
from .builder.subject import Arguments, Subject
from .builder.verify import TOLERANCES
from .builder.watch import Watch
from .errors import BuildError, InputError
from .module import Hollow
from .optional import torch

_SMALLEST_SHARE = 0.02  # of the weights; a smaller submodule is not worth an engine
_LARGEST_KEPT_BUFFER = 1 << 16  # items. Code around a model often reads its small buffers


class Call(NamedTuple):
    arguments: Arguments
    result: Any
    follows_a_selection: bool


def worthwhile(module: Any) -> Iterator[str]:
    """A hook of its own would run twice: within the engine, and around it."""

    def size(part: Any) -> int:
        return sum(weight.numel() for weight in part.parameters())

    least = max(size(module) * _SMALLEST_SHARE, 1)
    for name, part in module.named_modules():
        if name and size(part) >= least and not (part._forward_hooks or part._forward_pre_hooks):
            yield name


class Recording:
    """Each named submodule's calls: on the examples, and then at the ends and middle of each range."""

    def __init__(self, subject: Subject, names: Sequence[str], options: dict[str, Any]) -> None:
        inputs, samples = options.get("input_names") or subject.input_names, options.get("samples") or ()
        real = [subject.examples, *map(subject.tensors_of, samples)]
        profiles = pipeline.profiles_for(options.get("shapes"), inputs, real, bool(samples), subject.label)
        self._subject, self.calls = subject, calls_of(subject, names, real[:1], on_cpu=False)
        for profile, end in product(filter(None, profiles), range(3)):
            pairs = zip(inputs, subject.examples)
            corner = [shapes.resized(it.cpu(), profile[name][end]) if name in profile else it for name, it in pairs]
            for name, more in calls_of(subject, names, [corner], on_cpu=True).items():
                self.calls[name] += more
        self._expected = self._results()
        self._steady = self._agreeing(self._results())  # what differs by itself says nothing about a part

    def require_replaceable(self, name: str) -> None:
        if not self.calls[name]:
            raise BuildError("The examples never call it.")
        if not self._is_the_same_without(name, hollow=False):
            raise BuildError("The model relies on more than its result, such as a change to an argument or attribute.")

    def is_reached_into(self, name: str) -> bool:
        """Whether the code around it computes with its weights."""
        return not self._is_the_same_without(name, hollow=True)

    def _is_the_same_without(self, name: str, hollow: bool) -> bool:
        with suppress(Exception):
            return self._agreeing(self._results(name, hollow)) >= self._steady
        return False

    def _agreeing(self, results: Sequence[Any]) -> set[int]:
        pairs = enumerate(zip(results, self._expected))
        return {place for place, pair in pairs if error_of(*pair).size <= TOLERANCES["fp32"]}

    def _results(self, replaced: str | None = None, hollow: bool = False) -> list[Any]:
        """On the examples. The `replaced` part only hands back what it returned before, as an engine would."""
        with self._subject.running(on_cpu=False) as reference:
            if replaced:
                part, calls = reference.module.get_submodule(replaced), iter(self.calls[replaced])
                if hollow:
                    hollow_out(part, replaced)
                vars(part)["forward"] = lambda *args, **kwargs: _snapshot(next(calls).result)
            reference.module = partial(_numbers_from, reference.module)
            return reference(list(map(to_host, self._subject.examples)))


def calls_of(subject: Subject, names: Sequence[str], batches: Sequence[Any], on_cpu: bool) -> dict[str, list[Call]]:
    calls: dict[str, list[Call]] = {name: [] for name in names}
    watch = Watch()

    def recorded(name: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        arguments, selected = Arguments(*_snapshot((args, kwargs))), False
        with suppress(InputError):  # then it cannot be built anyway
            selected = watch.follows_a_selection([tensor for _, tensor in trees.flatten((args, kwargs))[1]])
        result = forward(*args, **kwargs)
        calls[name].append(Call(arguments, _snapshot(result), selected))
        return result

    def watched(module: Any, /, *args: Any, **kwargs: Any) -> None:
        with watch.over([tensor for _, tensor in trees.flatten((args, kwargs))[1]]):
            module(*args, **kwargs)

    with subject.running(on_cpu) as reference:
        for name in names:
            part = reference.module.get_submodule(name)
            vars(part)["forward"] = partial(recorded, name, part.forward)
        reference.module = partial(watched, reference.module)
        for batch in batches:
            try:
                reference(list(map(to_host, batch)))
            except Exception as error:
                where = [tuple(tensor.shape) for tensor in batch]
                raise BuildError(f"{subject.label} fails at the shapes {where}: {error}") from error
    return calls


def _numbers_from(module: Any, /, *args: Any, **kwargs: Any) -> list[Any]:
    """All those in its result, which may hold what no engine could return."""
    found = []
    for leaf in torch.utils._pytree.tree_flatten(module(*args, **kwargs))[0]:
        with suppress(InputError, TypeError):
            is_plain = isinstance(leaf, (np.ndarray, int, float))
            found += [torch.from_numpy(np.array(leaf))] if is_plain else [it for _, it in trees.flatten(leaf)[1]]
    return found


def _snapshot(value: Any) -> Any:
    """The module may go on to change it."""
    with suppress(Exception):
        tree, tensors = trees.flatten(value)
        return trees.filler(tree, copy_of)([tensor.clone() for _, tensor in tensors])
    return value


def hollow_out(part: Any, prefix: str) -> None:
    """Hooks go too: they ran as the engine was built, and are in it."""
    for path, inner in list(part.named_modules(prefix=prefix)):
        if isinstance(inner, torch.jit.ScriptModule):
            continue
        inner._forward_hooks.clear()
        inner._forward_pre_hooks.clear()
        first = next(inner.parameters(recurse=False), None)
        for table, least in (
            (inner._parameters, 0),
            (inner._buffers, _LARGEST_KEPT_BUFFER),
            (vars(inner), _LARGEST_KEPT_BUFFER),
        ):
            for name, tensor in list(table.items()):
                if torch.is_tensor(tensor) and tensor.numel() >= least:
                    del table[name]
                    vars(inner)[name] = Hollow(f"{path}.{name}".lstrip("."), tensor)
        if first is not None:  # libraries ask a module's first parameter for its device and type
            inner._parameters["trtsafe_marker"] = torch.nn.Parameter(first.new_empty(0), requires_grad=False)
