"""Opens compiled modules of the older formats, whose pickles name the classes here. Each becomes today's kind.

Format 1 names them in this module, and format 2 in modules of `trtsafe.pytorch.compiled`, which lead here.
"""

from __future__ import annotations

import gc
import hashlib
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType
from typing import Any, Collection, Sequence

from .foreign import Module
from .optional import torch
from .pytorch.compiled import dispatch
from .pytorch.compiled.binding import Interface as Interface
from .pytorch.compiled.config import Config
from .pytorch.compiled.entries import CompiledEngine, EngineMetadata, Inputs
from .pytorch.compiled.no_fallback import BoundEngine, DroppedWeight, EnginesOnly, RefuseStateDict
from .pytorch.state import objects
from .pytorch.state.guards import ANY_ATTRIBUTE, Guards, identity_of
from .runtime.engine import require_known_format
from .stored import after_loading, finish_engines_only

refuse_state_dict = RefuseStateDict()


class Hollow(DroppedWeight):
    """Formats 1 and 2: a weight that is inside an engine."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__class__ = DroppedWeight  # type: ignore[assignment]


class EngineModule(torch.nn.Module):
    """Format 1: it holds a `runner` and its `interface`. Its module has `partial(forward, self)` as `forward`."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        after_loading(state, self._upgrade)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._upgrade()(*args, **kwargs)

    def _upgrade(self) -> EnginesOnly:
        """Converts the module that this one replaced, as `fallback=False` would."""
        # Nothing in the pickle leads from here to that module. A TorchScript one was replaced by this altogether.
        modules = [value for value in gc.get_objects() if issubclass(type(value), torch.nn.Module)]
        owner: Any = next((module for module in modules if self._stands_for(module)), self)
        vars(owner).pop("forward", None)
        for inner in list(owner.modules()):
            inner._modules.pop("trtsafe_engine", None)
        for weight in _whole_model(owner, modules).parameters():  # format 1 left requires_grad set
            weight.requires_grad = False
        wrapper = EnginesOnly([BoundEngine(self.runner, self.interface)])
        wrapper.attach(owner)
        return wrapper

    def _stands_for(self, module: Module) -> bool:
        forward = vars(module).get("forward")
        return isinstance(forward, partial) and any(argument is self for argument in forward.args)


def _whole_model(part: Module, modules: list[Module]) -> Module:
    """Finds the module that was compiled: the one from which a dropped weight's name leads to that weight."""
    held = (value for inner in part.modules() for value in vars(inner).values())
    dropped = next((value for value in held if isinstance(value, DroppedWeight)), None)
    for module in modules:
        with suppress(Exception):
            if dropped and objects.submodule(module, dropped.name) is dropped:
                return module
    return part


class Sealed(EnginesOnly):
    """Format 2: a `forward` without a fallback."""

    __slots__ = ()

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_known_format(state["format"], 2, "compiled module")
        self.__class__ = EnginesOnly  # type: ignore[assignment]
        EnginesOnly.__init__(self, [BoundEngine(*form) for form in state["forms"]])
        finish_engines_only(self, state)


class _Fields:
    """Format 2: any of the objects that a `Dispatcher` held. It only keeps what the pickle gives it."""

    given: tuple[Any, ...]

    def __new__(cls, *given: object) -> _Fields:
        fields = super().__new__(cls)
        fields.given = given
        return fields


Approvals = Demand = Family = History = Learner = Recipe = Refusal = State = Substitute = _Fields


class Dispatcher(dispatch.Dispatcher):
    """Format 2: a `forward` with the engines of up to eight states, each known by a fingerprint of that format."""

    __slots__ = ()

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        learner, recipe = state[1]["learner"], state[1]["learner"].recipe
        examples = None if recipe.templates is None else tuple(map(_inputs_of, recipe.templates))
        config = Config(recipe.name, recipe.options, examples=examples, lost_option=recipe.lost_option)
        self.__class__ = dispatch.Dispatcher  # type: ignore[assignment]
        dispatch.Dispatcher.__init__(
            self, config._replace(is_split=recipe.is_split, takes_cpu_calls=recipe.takes_cpu_calls)
        )
        self.module, self.replaced = state[1]["module"], state[1]["replaced"]
        families: dict[Any, set[bytes]] = {}
        for (fingerprint, _), old in reversed(learner.history.given[0].items()):
            families.setdefault(old.family, set()).add(fingerprint)
        for family, fingerprints in families.items():
            engines = [_engine_of(each, sets_attributes=len(fingerprints) > 1) for each in family.substitutes]
            if engines:
                self.controller.states.saved.append((partial(_has_one_of, fingerprints), engines))


def _inputs_of(substitute: Any) -> Inputs:
    return Inputs(substitute.interface, substitute.kinds, substitute.signature)


def _engine_of(substitute: Any, sets_attributes: bool) -> CompiledEngine:
    """Converts an engine.

    Format 2 does not record which attributes a call sets, only that there were several states.
    """
    writes = [ANY_ATTRIBUTE] if sets_attributes else []
    inputs, is_lowered = _inputs_of(substitute), substitute.signature.precision == "fp16"  # even a half model's was
    return CompiledEngine(
        substitute.engine, inputs, substitute.rule, EngineMetadata(substitute.outputs, writes, (), is_lowered)
    )


def _has_one_of(fingerprints: Collection[bytes], guards: Guards) -> bool:
    """Computes a state's fingerprint as format 2 did, and looks it up."""
    numbers = {id(value): number for number, (_, value, _) in enumerate(guards.walk)}

    def reference(member: object) -> object:
        if isinstance(member, tuple) and all(isinstance(item, objects.VALUES) for item in member):
            return member
        return repr(member) if isinstance(member, objects.VALUES) else numbers.get(id(member))

    sums = zip(guards.tensors, guards.checksums())
    lines: list[object] = [(tensor.dtype, tensor.shape, checksum) for tensor, checksum in sums]
    lines += [list(map(type, table.values())) for table in guards.hooks]
    for _, value, members in guards.walk:
        lines.append((_identity(value, members), [(key, reference(member)) for key, member in members]))
    text = repr(lines)
    for kind, then in _NAMES_IN_FORMAT_2.items():
        text = text.replace(repr(kind), f"<class 'trtsafe.pytorch.compiled.{then}'>")
    return hashlib.sha256(text.encode(errors="replace")).digest() in fingerprints


_NAMES_IN_FORMAT_2 = {
    dispatch.Dispatcher: "dispatcher.Dispatcher",
    EnginesOnly: "sealed.Sealed",
    DroppedWeight: "sealed.Hollow",
}


def _identity(value: object, members: Sequence[object]) -> object:
    if isinstance(value, FunctionType):
        return value.__module__, value.__qualname__, _code_mark(value.__code__)
    return identity_of(value, members)


def _code_mark(code: CodeType) -> object:
    constants = [_code_mark(value) if isinstance(value, CodeType) else value for value in code.co_consts]
    return code.co_code, code.co_names, constants
