"""`compile`: a module that stands in for the model, with engines in place of as much of it as can be."""

from __future__ import annotations

import inspect
import logging
import re
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from itertools import product
from typing import TYPE_CHECKING, Any, Iterable, Iterator, NamedTuple, Sequence, TypeVar

from . import trees
from .builder import pipeline, shapes
from .builder.calibration import to_host
from .builder.checking import batches_of
from .builder.copies import copy_of
from .builder.settings import patterns
from .builder.source import is_module
from .builder.subject import Arguments, Subject, positional_names, signature_of
from .builder.watch import Watch, tensors_in
from .errors import BuildError
from .kinds import Batch, Module
from .module import EngineModule, Hollow, Interface
from .optional import torch

if TYPE_CHECKING:
    from typing_extensions import Unpack

SameModule = TypeVar("SameModule", bound=Module)
_SMALLEST_SHARE = 0.02  # of the weights; a smaller submodule is not worth an engine
_LARGEST_KEPT_BUFFER = 1 << 16  # items. Code around a model often reads its small buffers
_FOR_THE_WHOLE = ("shapes", "samples", "calibration", "input_names", "output_names")


class _Call(NamedTuple):
    arguments: Arguments
    result: Any
    follows_a_selection: bool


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


def _compile(model: Any, examples: Any, parts: str | Iterable[str] | None, options: dict[str, Any]) -> Any:
    for name in ("samples", "calibration"):  # each is read more than once
        if options.get(name) is not None:
            options[name] = batches_of(options[name], None, f"{name}=")
    examples = options["samples"][0] if examples is None and options.get("samples") else examples
    subject, reasons = Subject(model, examples), {}
    if parts is None:
        try:
            engine = pipeline.build(model, examples, **options)
            built = {"": EngineModule(engine, _interface(subject.module, _record(subject, options, [""])[""]))}
            return _stand_in(subject, built, {})
        except BuildError as error:
            reasons[""], refusal = str(error), error.with_traceback(None)
    names = [name for name, _ in subject.module.named_modules() if name]
    chosen = [parts] if isinstance(parts, str) else list(parts or ())
    for name in set(chosen) - set(names):
        raise BuildError(f"parts= names {name!r}, but the submodules of {subject.label} are {names[:30]}.")
    if parts is not None and not chosen:
        raise BuildError("parts= names no submodule.")
    try:
        calls = _record(subject, options, chosen or list(_worthwhile(subject.module)))
    except BuildError:
        if parts is None:
            raise refusal from None
        raise
    built = {}
    for name in calls:  # outermost first
        if not any(name.startswith(f"{outer}.") for outer in built) and (calls[name] or chosen):
            try:
                if not chosen and any(call.follows_a_selection for call in calls[name]):
                    raise BuildError("Its inputs are picked by value, so other data may give them other shapes.")
                built[name] = _build_part(subject, name, calls[name], options)
            except BuildError as error:
                if chosen:
                    raise BuildError(f"The part {name!r} cannot be built. {error}") from error
                reasons[name] = str(error)
    if not built:
        raise refusal
    if not chosen:
        why = "".join(f"\n- {name or 'The whole'}: {reason[:600]}" for name, reason in reasons.items())
        message = f"trtsafe: in {subject.label}, TensorRT runs {', '.join(built)}, and torch the rest.{why}"
        logging.getLogger("trtsafe").warning(message)
    return _stand_in(subject, built, calls)


def _worthwhile(module: Any) -> Iterator[str]:
    """A hook of its own would run twice: within the engine, and around it."""

    def size(part: Any) -> int:
        return sum(weight.numel() for weight in part.parameters())

    least = max(size(module) * _SMALLEST_SHARE, 1)
    for name, part in module.named_modules():
        if name and size(part) >= least and not (part._forward_hooks or part._forward_pre_hooks):
            yield name


def _record(subject: Subject, options: dict[str, Any], names: Sequence[str]) -> dict[str, list[_Call]]:
    """What each submodule gets and gives: on the examples, and at the ends of each range."""
    inputs, samples = options.get("input_names") or subject.input_names, options.get("samples") or ()
    real = [subject.examples, *map(subject.tensors_of, samples)]
    profiles = pipeline.profiles_for(options.get("shapes"), inputs, real, bool(samples), subject.label)
    calls = _calls(subject, names, real[:1], on_cpu=False)
    for profile, end in product(filter(None, profiles), (0,) if names == [""] else (0, 1, 2)):
        pairs = zip(inputs, subject.examples)
        corner = [shapes.resized(it.cpu(), profile[name][end]) if name in profile else it for name, it in pairs]
        with suppress(*[BuildError] * (names == [""])):  # the whole has its ranges, and has been checked on them
            for name, more in _calls(subject, names, [corner], on_cpu=True).items():
                calls[name] += more
    return calls


def _calls(subject: Subject, names: Sequence[str], batches: Sequence[Any], on_cpu: bool) -> dict[str, list[_Call]]:
    calls: dict[str, list[_Call]] = {name: [] for name in names}
    watch = Watch()

    def recorded(name: str, forward: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = Arguments(*_snapshot((args, kwargs)))
        result = forward(*args, **kwargs)
        calls[name].append(_Call(arguments, _snapshot(result), watch.follows_a_selection(tensors_in((args, kwargs)))))
        return result

    def watched(module: Any, *args: Any, **kwargs: Any) -> Any:
        with watch.over([tensor for _, tensor in trees.flatten((args, kwargs))[1]]):
            return module(*args, **kwargs)

    with subject.running(on_cpu) as reference:
        for name in filter(None, names):
            part = reference.module.get_submodule(name)
            vars(part)["forward"] = partial(recorded, name, part.forward)
        around_its_hooks: Any = partial(recorded, "") if "" in names else watched
        reference.module = partial(around_its_hooks, reference.module)
        for batch in batches:
            try:
                reference(list(map(to_host, batch)))
            except Exception as error:
                where = [tuple(tensor.shape) for tensor in batch]
                raise BuildError(f"{subject.label} fails at the shapes {where}: {error}") from error
    return calls


def _snapshot(value: Any) -> Any:
    """The module may go on to change it."""
    with suppress(Exception):
        tree, tensors = trees.flatten(value)
        return trees.filler(tree, copy_of)([tensor.clone() for _, tensor in tensors])
    return value


def _build_part(subject: Subject, name: str, calls: Sequence[_Call], options: dict[str, Any]) -> EngineModule:
    if not calls:
        raise BuildError("The examples never call it.")
    part = subject.module.get_submodule(name)
    own = {key: value for key, value in options.items() if key not in _FOR_THE_WHOLE}
    own["keep_fp32"] = list(_patterns_within(part, name, patterns(options.get("keep_fp32", ()))))
    if options.get("calibration"):
        batches = list(map(subject.tensors_of, options["calibration"]))
        own["calibration"] = [
            Subject(part, it.arguments).examples for it in _calls(subject, [name], batches, False)[name]
        ]
    interface, samples = _interface(part, calls), [call.arguments for call in calls]
    return EngineModule(pipeline.build(part, samples[0], samples=samples, **own), interface)


def _patterns_within(part: Any, prefix: str, wanted: Sequence[str]) -> Iterator[str]:
    """The part's submodules that `keep_fp32` names, from the whole model's point of view."""
    for path, inner in part.named_modules():
        names = (f"{prefix}.{path}".rstrip("."), type(inner).__name__)
        if any(fnmatchcase(name, pattern) for name in names for pattern in wanted):
            yield path or "*"


def _interface(module: Any, calls: Sequence[_Call]) -> Interface:
    subjects = [Subject(module, call.arguments) for call in calls]
    forms = [(repr(it.tree), repr(trees.flatten(call.result)[0])) for it, call in zip(subjects, calls)]
    if len({re.sub(r" at 0x\w+", "", str(form)) for form in forms}) > 1:
        raise BuildError(f"{subjects[0].label} takes or returns Python values that change from call to call.")
    parameters, positions = signature_of(module).parameters.values(), positional_names(module, subjects[0].positional)
    defaults = {it.name: it.default for it in parameters if it.default is not it.empty}
    # transformers takes what an argument leaves at None from the model's configuration.
    config = getattr(module, "config", None)
    names = {*defaults, *subjects[0].arguments, "return_dict", "use_cache", "output_attentions", "output_hidden_states"}
    settings = {name: getattr(config, name) for name in names if isinstance(getattr(config, name, None), bool)}
    arguments = {
        name: trees.Constant(settings.get(name)) if isinstance(tree, trees.Constant) and tree.value is None else tree
        for name, tree in subjects[0].tree.items.items()
    }
    return Interface(arguments, trees.flatten(calls[0].result)[0], positions, defaults, settings)


def _stand_in(subject: Subject, built: dict[str, EngineModule], calls: dict[str, list[_Call]]) -> Any:
    """A part keeps its weights only if the code around it computes with them."""
    needed = [name for name in built if name and _is_reached_into(subject, name, calls[name])]
    with subject.copied() as shell:
        if isinstance(shell, torch.jit.ScriptModule):
            return built[""]
        for name, engine in built.items():
            part, signature = shell.get_submodule(name), signature_of(shell.get_submodule(name))
            # Libraries ask a model's first parameter for its device and type.
            first = next(part.parameters(), None)
            if first is not None and first.is_floating_point():
                engine.marker = torch.nn.Parameter(first.new_empty(0), requires_grad=False)
            if name not in needed:
                _hollow_out(part, name)
            forward: Any = partial(EngineModule.forward, engine)
            forward.__signature__, vars(part)["forward"] = signature, forward
            containers = (torch.nn.Sequential, torch.nn.ModuleList, torch.nn.ModuleDict)
            home = next((it for it in part.modules() if not isinstance(it, containers)), part)
            home.add_module("trtsafe_engine", engine.eval())
        return shell


def _hollow_out(part: Any, prefix: str) -> None:
    """Hooks go too: they ran as the engine was built, and are in it."""
    for path, inner in list(part.named_modules(prefix=prefix)):
        if isinstance(inner, torch.jit.ScriptModule):
            continue
        inner._forward_hooks.clear()
        inner._forward_pre_hooks.clear()
        for table, least in (
            (inner._parameters, 0),
            (inner._buffers, _LARGEST_KEPT_BUFFER),
            (vars(inner), _LARGEST_KEPT_BUFFER),
        ):
            for name, tensor in list(table.items()):
                if torch.is_tensor(tensor) and tensor.numel() >= least:
                    del table[name]
                    vars(inner)[name] = Hollow(f"{path}.{name}".lstrip("."), tensor)


def _is_reached_into(subject: Subject, name: str, calls: Sequence[_Call]) -> bool:
    results = (_snapshot(call.result) for call in calls)
    with subject.running(on_cpu=False) as reference:
        part = reference.module.get_submodule(name)
        _hollow_out(part, name)
        vars(part)["forward"] = lambda *args, **kwargs: next(results)
        try:
            reference(list(map(to_host, subject.examples)))
        except Exception:
            return True
    return False
