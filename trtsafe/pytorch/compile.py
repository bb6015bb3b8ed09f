"""`compile`: a copy of a model whose calls go to engines wherever those have agreed with it."""

from __future__ import annotations

import gc
import logging
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, Iterable, Mapping, TypeVar

from ..builder.batches import batches_of
from ..builder.onnx.source import UnknownLayer, is_module, names_a_node
from ..builder.settings import BuildOptions, Settings, patterns, require_tolerance
from ..errors import BuildError
from ..foreign import Module
from ..kinds import Batch, ModuleLike
from ..optional import torch
from ..runtime import driver
from .compiled import rehearsal, substitutes
from .compiled.dispatcher import Dispatcher
from .compiled.learner import Learner
from .compiled.parts import worthwhile
from .compiled.recipe import Recipe
from .compiled.sealed import Sealed
from .export.subject import in_eval_mode
from .report import engines
from .state import copies
from .state.objects import submodule, wrappers
from .state.snapshot import Snapshot

if TYPE_CHECKING:
    from typing_extensions import Unpack

SameModule = TypeVar("SameModule", bound=ModuleLike)


def compile(
    model: SameModule,
    examples: Batch | None = None,
    *,
    parts: str | Iterable[str] | None = None,
    fallback: bool = True,
    **options: Unpack[BuildOptions],
) -> SameModule:
    """Returns a copy of the model that gives what the model would give, only faster.

    Engines serve the calls on which they have agreed with it, and torch serves the rest. The copy is in eval mode, and
    its weights want no gradient. The model is left as it was. `trtsafe.report` tells what runs where.

    Args:
        model: A torch module.
        examples: One call's arguments, to build for at once: a list, a dict by name, or a lone tensor. Without them,
            the module learns from its calls, and builds where that pays.
        parts: The submodules to build, by name. Default: the whole, or else its largest submodules.
        fallback: False drops the weights that went into engines, and raises wherever torch would have had to run.
        options: Those of `build`. `shapes`, `samples` and `calibration` describe the whole model's inputs.
    """
    if not is_module(model):
        raise BuildError(f"compile() takes a torch module, not {type(model).__name__}. For ONNX, use build().")
    for name in options.keys() - BuildOptions.__annotations__.keys():
        raise TypeError(f"compile() got an unexpected keyword argument {name!r}")
    original = getattr(model, "_orig_mod", model)  # from under `torch.compile`
    checked = _checked_options(original, options)
    if examples is None and checked.get("samples"):
        examples = checked["samples"][0]
    if examples is None and (not fallback or checked.get("calibration")):
        needs = "calibration=" if fallback else "fallback=False"
        raise BuildError(f"{needs} needs examples: trtsafe.compile(model, [x], ...).")
    if "" in wrappers(original, Sealed):
        raise BuildError(f"{type(original).__name__} holds an engine already, and has no weights.")
    with torch.inference_mode(False):
        return _compiled_copy(original, examples, parts, fallback, checked)


def _compiled_copy(
    original: Module, examples: Batch | None, parts: str | Iterable[str] | None, fallback: bool, options: dict[str, Any]
) -> Module:
    """Gives a copy of the model its dispatchers, and with examples its engines."""
    fast = _working_copy(original)
    named = None if parts is None else _checked_names(fast, parts)
    names = named or worthwhile(fast, lone_layers=examples is not None)
    dispatchers = {}
    for name in ("", *names):
        recipe = Recipe(name, options, examples is not None, fallback, is_split=bool(named) and not name)
        dispatchers[name] = Dispatcher(submodule(fast, name), Learner(recipe))
    if examples is None:
        return fast
    has_changed = _build_at_once(fast, dispatchers, examples, options, named or ())
    if not fallback:
        return rehearsal.seal(fast, dispatchers, examples)
    if has_changed:  # the examples were no calls of the user's, so they are to leave no trace
        for dispatcher in dispatchers.values():
            dispatcher.detach()
        del fast
        gc.collect()
        fast = _working_copy(original)
        for name, dispatcher in dispatchers.items():
            dispatcher.attach(submodule(fast, name))
    return fast


def _working_copy(model: Module) -> Module:
    fast = in_eval_mode(copies.copy_of(model))
    for weight in fast.parameters():
        weight.requires_grad = False
    return fast


def _build_at_once(
    fast: Module,
    dispatchers: Mapping[str, Dispatcher],
    examples: Batch,
    options: Mapping[str, Any],
    named: Iterable[str],
) -> bool:
    """Raises if what was asked for cannot be built. Returns whether the examples have changed the module."""
    before = Snapshot(fast)
    rehearsal.rehearse(fast, dispatchers, examples, options)
    built = {name: dispatcher.learner.recipe.templates for name, dispatcher in dispatchers.items()}
    for name in named:
        if not built[name]:
            reasons = " ".join(dispatchers[name].lasting_reasons()) or "The examples never call it."
            raise BuildError(f"The part {name!r} cannot be built. {reasons}")
    error = dispatchers[""].learner.error
    if error and not any(built.values()):
        if isinstance(error, BuildError):
            raise error
        raise BuildError(f"{type(fast).__name__} cannot be built: {error!r}")
    if not named and (driver.has_gpu() or not built[""]):
        _log_what_stays_in_torch(fast, dispatchers)
    for dispatcher in dispatchers.values():
        dispatcher.end_rehearsal()
    return bool(before.changes())


def _log_what_stays_in_torch(fast: Module, dispatchers: Mapping[str, Dispatcher]) -> None:
    why = "".join(
        f"\n- {name or 'The whole'}: {reason:.600}"
        for name, dispatcher in dispatchers.items()
        for reason in dispatcher.lasting_reasons()
    )
    if why:
        where = ", ".join(name or "the whole" for name in engines(fast)) or "nothing"
        message = f"trtsafe: in {type(fast).__name__}, TensorRT runs {where}, and torch the rest.{why}"
        logging.getLogger("trtsafe").warning(message)


def _checked_options(model: Module, given: Mapping[str, Any]) -> dict[str, Any]:
    """Raises for a mistake in the options. In a later build, one would only send the calls to torch."""
    options = {**given, "keep_fp32": patterns(given.get("keep_fp32", ()))}
    Settings.of(options)
    require_tolerance(options.get("tolerance"))
    for name in ("samples", "calibration"):  # each is read more than once
        if options.get(name) is not None:
            options[name] = batches_of(options[name], None, f"{name}=")
    layers = {label for name, part in model.named_modules() for label in (name, type(part).__name__)}
    for pattern in options["keep_fp32"]:
        is_layer = any(fnmatchcase(layer, pattern) for layer in layers)
        if not (is_layer or names_a_node(pattern) or substitutes.names_an_operator(pattern)):
            raise UnknownLayer.among(layers, pattern, type(model).__name__)
    return options


def _checked_names(model: Module, given: str | Iterable[str]) -> list[str]:
    """Returns the outermost of the named submodules, and raises for a name that is none."""
    names = [name for name, _ in model.named_modules() if name]
    chosen = [given] if isinstance(given, str) else list(given)
    for name in set(chosen) - set(names):
        raise BuildError(f"parts= names {name!r}, but the submodules of {type(model).__name__} are {names[:30]}.")
    if not chosen:
        raise BuildError("parts= names no submodule.")
    return [name for name in names if name in chosen and not name.startswith(tuple(f"{outer}." for outer in chosen))]
