"""`compile`: a module that stands in for the model, with engines in place of as much of it as can be."""

from __future__ import annotations

import inspect
import logging
import re
from fnmatch import fnmatchcase
from functools import partial
from typing import TYPE_CHECKING, Any, Iterable, Iterator, Sequence, TypeVar, cast

from . import submodules, trees
from .builder import pipeline
from .builder.checking import batches_of
from .builder.copies import copy_of
from .builder.job import TooImprecise
from .builder.settings import patterns
from .builder.source import is_module
from .builder.subject import Subject, positional_names, signature_of
from .errors import BuildError
from .kinds import Batch, Module
from .module import EngineModule, Interface, engines
from .optional import torch

if TYPE_CHECKING:
    from typing_extensions import Unpack

SameModule = TypeVar("SameModule", bound=Module)
_FOR_THE_WHOLE = ("shapes", "samples", "calibration", "input_names", "output_names")


def compile(
    model: SameModule,
    examples: Batch | None = None,
    *,
    parts: str | Iterable[str] | None = None,
    **options: Unpack[pipeline.BuildOptions],
) -> SameModule:
    """A module of the model's own class that takes and returns the same, but runs on checked engines.

    Where the whole cannot become an engine, its largest submodules do, and one log line says what runs where. The
    model is left as it was. `torch.save` stores the result, and `trtsafe.engines` lists its engines.

    Args:
        model: A torch module.
        examples: One call's arguments: a list, a dict by name, or a lone tensor. What is no tensor is built in.
        parts: The submodules to build, by name, in place of the whole.
        options: Those of `build`. `shapes`, `samples` and `calibration` describe the whole model's inputs.
    """
    if not is_module(model):
        raise BuildError(f"compile() takes a torch module, not {type(model).__name__}. For ONNX, use build().")
    inspect.signature(pipeline.build).bind(model, examples, **options)
    return _compile(model, examples, parts, dict(options))


def _compile(model: Any, examples: Any, chosen: Any, options: dict[str, Any]) -> Any:
    for name in ("samples", "calibration"):  # each is read more than once
        if options.get(name) is not None:
            options[name] = batches_of(options[name], None, f"{name}=")
    examples = options["samples"][0] if examples is None and options.get("samples") else examples
    subject = Subject(model, examples)
    if chosen is not None:
        return _in_parts(subject, _checked_names(subject, chosen), options, None)
    try:
        return _stand_in(subject, {"": _build(subject, options)}, ())
    except TooImprecise:
        raise
    except BuildError as error:
        refusal = error.with_traceback(None)
    return _in_parts(subject, list(submodules.worthwhile(subject.module)), options, refusal)


def _checked_names(subject: Subject, given: str | Iterable[str]) -> list[str]:
    names = [name for name, _ in subject.module.named_modules() if name]
    chosen = [given] if isinstance(given, str) else list(given)
    for name in set(chosen) - set(names):
        raise BuildError(f"parts= names {name!r}, but the submodules of {subject.label} are {names[:30]}.")
    if not chosen:
        raise BuildError("parts= names no submodule.")
    return [name for name in names if name in chosen]


def _in_parts(subject: Subject, names: list[str], options: dict[str, Any], refusal: BuildError | None) -> Any:
    """`names` has the outermost first. With the whole's `refusal`, they are our proposals, and any may fail."""
    try:
        recording = submodules.Recording(subject, names, options)
    except BuildError as error:
        raise refusal or error from None
    built: dict[str, EngineModule] = {}
    reasons = {"The whole": refusal}
    for name, calls in recording.calls.items():
        settled = [*built, *(outer for outer, reason in reasons.items() if isinstance(reason, TooImprecise))]
        if any(name.startswith(f"{outer}.") for outer in settled) or (refusal and not calls):
            continue
        try:
            if refusal and any(call.follows_a_selection for call in calls):
                raise BuildError("Its inputs are picked by value, so other data may give them other shapes.")
            recording.require_replaceable(name)
            built[name] = _build_part(subject, name, calls, options)
        except BuildError as error:
            if not refusal:
                raise BuildError(f"The part {name!r} cannot be built. {error}") from error
            reasons[name] = error.with_traceback(None)
    if refusal and not built:
        raise refusal
    if refusal:
        why = "".join(f"\n- {name}: {reason!s:.600}" for name, reason in reasons.items())
        message = f"trtsafe: in {subject.label}, TensorRT runs {', '.join(built)}, and torch the rest.{why}"
        logging.getLogger("trtsafe").warning(message)
    return _stand_in(subject, built, list(filter(recording.is_reached_into, built)))


def _build(subject: Subject, options: dict[str, Any]) -> EngineModule:
    if engines(subject.module):
        raise BuildError(f"{subject.label} holds an engine already.")
    engine = pipeline.build(subject.module, cast(Batch, subject), **options)
    _require_one_form(subject.result_trees, f"{subject.label} returns")
    return EngineModule(engine, _interface(subject))


def _require_one_form(found: Iterable[Any], who: str) -> None:
    """But for addresses, and for devices: some of our calls run on the CPU."""
    if len({re.sub(r" at 0x\w+|device\(type=.*?\)", "", repr(tree)) for tree in found}) > 1:
        raise BuildError(f"{who} Python values that change from call to call.")


def _build_part(subject: Subject, name: str, calls: Sequence[submodules.Call], options: dict[str, Any]) -> EngineModule:
    part, samples = subject.module.get_submodule(name), [call.arguments for call in calls]
    own = {key: value for key, value in options.items() if key not in _FOR_THE_WHOLE}
    own["keep_fp32"] = list(_patterns_within(part, name, patterns(options.get("keep_fp32", ()))))
    if options.get("calibration"):
        batches = list(map(subject.tensors_of, options["calibration"]))
        seen = submodules.calls_of(subject, [name], batches, on_cpu=False)[name]
        own["calibration"] = [Subject(part, call.arguments).examples for call in seen]
    subjects = [Subject(part, sample) for sample in samples]
    _require_one_form((it.tree for it in subjects), f"{subjects[0].label} takes")
    return _build(subjects[0], {**own, "samples": samples[1:] or None})


def _patterns_within(part: Any, prefix: str, wanted: Sequence[str]) -> Iterator[str]:
    """The part's submodules that `keep_fp32` names, from the whole model's point of view."""
    for path, inner in part.named_modules():
        names = (f"{prefix}.{path}".rstrip("."), type(inner).__name__)
        if any(fnmatchcase(name, pattern) for name in names for pattern in wanted):
            yield path or "*"


def _interface(subject: Subject) -> Interface:
    module = subject.module
    parameters, positions = signature_of(module).parameters.values(), positional_names(module, subject.positional)
    defaults = {it.name: it.default for it in parameters if it.default is not it.empty}
    # transformers takes what an argument leaves at None from the model's configuration.
    config = getattr(module, "config", None)
    names = {*defaults, *subject.arguments, "return_dict", "use_cache", "output_attentions", "output_hidden_states"}
    settings = {name: getattr(config, name) for name in names if isinstance(getattr(config, name, None), bool)}
    own = trees.flatten(trees.filler(subject.tree, copy_of)(subject.examples))[0]  # the caller may change theirs
    arguments = {
        name: trees.Constant(settings.get(name)) if isinstance(tree, trees.Constant) and tree.value is None else tree
        for name, tree in own.items.items()
    }
    return Interface(arguments, subject.result_trees[0], positions, defaults, settings)


def _stand_in(subject: Subject, built: dict[str, EngineModule], needed: Sequence[str]) -> Any:
    """The `needed` parts keep their weights."""
    with subject.copied() as shell:
        if isinstance(shell, torch.jit.ScriptModule):
            return built[""]
        for name, engine in built.items():
            part, signature = shell.get_submodule(name), signature_of(shell.get_submodule(name))
            if name not in needed:
                submodules.hollow_out(part, name)
            forward: Any = partial(EngineModule.forward, engine)
            forward.__signature__, vars(part)["forward"] = signature, forward
            containers = (torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ModuleDict)
            home = next((it for it in part.modules() if not isinstance(it, containers)), part)
            home.add_module("trtsafe_engine", engine.eval())
        return shell
