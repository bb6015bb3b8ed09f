"""Builds an engine for a module's `forward`, from a call that torch has just served."""

from __future__ import annotations

import pickle
import random
import re
import time
from fnmatch import fnmatchcase
from typing import Any, Callable, Iterator, Mapping, Sequence, cast

import numpy as np

from ... import trees
from ...builder.batches import to_host
from ...builder.check.rule import Rule
from ...builder.job import Job
from ...builder.onnx.graphs import import_onnx
from ...builder.onnx.source import UnknownLayer, names_a_node
from ...builder.steps import TooImprecise
from ...errors import BuildError
from ...foreign import Array, Module, Tensor
from ...optional import torch
from ..export.steps import build_subject
from ..export.subject import Arguments, Subject, positional_names, signature_of
from ..export.supervisor import Supervisor
from ..state import copies
from ..state.objects import wrapper_of
from ..state.snapshot import Snapshot
from .calls import Call
from .interface import Interface
from .routes import Route, Substitute

# transformers takes these from the model's configuration, even where `forward` does not name them.
_CONFIGURED = ("return_dict", "use_cache", "output_attentions", "output_hidden_states")
_OF_THE_MODEL = {"shapes", "samples", "input_names", "output_names", "opset"}


class HasEffects(BuildError):
    """The module does more than compute a result, which is no fault: torch serves it."""


FINAL = (TooImprecise, UnknownLayer)  # other shapes would not mend these, and parts would only hide them


class Borrowing(Subject):
    """A module of our own, in the mode that it is in. Its copies share its weights."""

    def copy(self) -> Module:
        return copies.copy_of(self.module, borrows=True)


class Forward(Borrowing):
    """The `forward` of a compiled module or of a part, without its hooks."""

    def __init__(self, module: Module, arguments: Arguments, checks_sizes: bool) -> None:
        super().__init__(module, arguments)
        self.checks_sizes, self.has_optional_layers = checks_sizes, True
        self.returned: list[str] = []

    def entry(self, module: Module) -> Callable[..., object]:
        return module.forward

    def require_no_effects(self) -> None:
        """Runs it twice, for the effects that one real call cannot show."""
        with self.copied() as module, torch.no_grad():
            fingerprints, dice, tensors = [], [], [tensor.clone() for tensor in self.examples]
            given = Snapshot(tensors)
            for _ in range(2):
                before = Snapshot(module)
                dice.append(_other_random_states())
                with self.supervised() as supervisor:
                    self.call(module, tensors)
                dice.append(_other_random_states())
                fingerprints.append(Snapshot(module).fingerprint())
        draws_elsewhere = dice[0] != dice[1] == dice[2] != dice[3]  # another thread's would not keep to the two runs
        if draws_elsewhere:
            random.setstate(dice[0][0])
            np.random.set_state(pickle.loads(dice[0][1]))
        if self.draws_random or draws_elsewhere:
            raise HasEffects("It draws random numbers.")
        if any(callable(value) and not isinstance(value, type) for value in trees.constants(self.result_tree)):
            raise HasEffects("It returns a function or a module, which may hold tensors.")
        if supervisor.has_nested:
            raise HasEffects(
                "Its TransformerEncoder zeroes the padding, which it does not do in a trace. "
                "Make it with enable_nested_tensor=False."
            )
        if not given.holds():
            raise HasEffects("It changes an argument in place.")
        if fingerprints[0] != fingerprints[1]:
            raise HasEffects(f"It keeps state in {', '.join(repr(change.path) for change in before.changes()[:3])}.")

    def effects_on(self, module: Module) -> object:
        return Snapshot(module).fingerprint()

    def note_result(self, outputs: Sequence[tuple[str, Tensor]]) -> None:
        super().note_result(outputs)
        forms = {re.sub(r" at 0x\w+", "", repr(tree)) for tree in (self.first_result_tree, self.result_tree)}
        if self.checks_sizes and len(forms) > 1:
            raise BuildError(f"{self.label} returns Python values that change from call to call.")

    def name_outputs(self, result: object) -> list[tuple[str, Tensor]]:
        self.returned = self.returned or [name for name, _ in self._flatten(result, "The results")[1]]
        return super().name_outputs(result)


def _other_random_states() -> tuple[Any, bytes]:
    """Returns the states of Python's and NumPy's generators."""
    return random.getstate(), pickle.dumps(np.random.get_state())


def build(subject: Forward, options: Mapping[str, Any]) -> Substitute:
    """Builds the engine. `options` are those of `trtsafe.build`."""
    of_model = {name: options[name] for name in options.keys() & _OF_THE_MODEL}
    job = Job.of(**{name: value for name, value in options.items() if name not in of_model})
    engine = build_subject(job, subject, **of_model)
    rule = Rule(engine.signature.precision or "fp16", job.tolerance) if job.check else None
    return Substitute(engine, _interface(subject), subject.examples, subject.returned, rule)


def disturbed(module: Module, call: Call, noise: tuple[int, float]) -> list[Array]:
    """Repeats a call that has no effects, with the rounding errors of a lower precision."""
    with torch.inference_mode(False), torch.no_grad():
        args, kwargs = copies.copy_of((call.args, call.kwargs))
        with Supervisor(Call(args, kwargs).tensors, noise):
            result = wrapper_of(module).in_torch(args, kwargs)
    return [to_host(tensor) for _, tensor in trees.flatten(result)[1]]


def _interface(subject: Subject) -> Interface:
    """Describes how the subject's arguments and results map to its engine."""
    module = subject.module
    parameters, positions = signature_of(module).parameters.values(), positional_names(module, subject.positional)
    defaults = {
        parameter.name: parameter.default for parameter in parameters if parameter.default is not parameter.empty
    }
    config, names = getattr(module, "config", None), {*defaults, *subject.arguments, *_CONFIGURED}
    settings = {name: getattr(config, name) for name in names if isinstance(getattr(config, name, None), bool)}
    own = trees.flatten(trees.filler(subject.tree, copies.copy_of)(subject.examples))[0]  # the caller may change theirs
    arguments = {
        name: trees.Constant(settings.get(name)) if isinstance(tree, trees.Constant) and tree.value is None else tree
        for name, tree in cast(trees.Branch, own).items.items()
    }
    return Interface(arguments, subject.first_result_tree, positions, defaults, settings)


def patterns_within(part: Module, prefix: str, wanted: Sequence[str]) -> Iterator[str]:
    """Translates `keep_fp32` for a part: yields its own paths for the submodules that are meant, and the operators."""
    yield from (pattern for pattern in wanted if names_an_operator(pattern) or (not prefix and names_a_node(pattern)))
    outer = [".".join(prefix.split(".")[:end]) for end in range(1, prefix.count(".") + 1)]
    for path, inner in part.named_modules():
        names = (f"{prefix}.{path}".strip("."), type(inner).__name__, *(() if path else outer))
        if any(fnmatchcase(name, pattern) for name in names for pattern in wanted):
            yield path or "*"


def names_an_operator(pattern: str) -> bool:
    return any(fnmatchcase(schema.name, pattern) for schema in import_onnx().defs.get_all_schemas())


def pays(route: Route, snapshot: Snapshot, module: Module, call: Call) -> bool:
    """Whether the engine is faster than torch, at the best of a few runs. It needs more, to get its CUDA graph."""
    stream = torch.cuda.current_stream(route.substitute.engine.device)

    def best(run: Callable[[], object], count: int) -> float:
        times = []
        for _ in range(count):
            stream.synchronize()
            start = time.perf_counter()
            run()
            stream.synchronize()
            times.append(time.perf_counter() - start)
        return min(times)

    with_engine = best(lambda: (route.run(call.args, call.kwargs), snapshot.holds()), 12)
    return with_engine < best(lambda: module.forward(*call.args, **call.kwargs), 3)
