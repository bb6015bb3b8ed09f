"""`report` and `engines`: what runs where in a compiled module, and why."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Iterator, Mapping, Sequence

from ..foreign import Module
from ..kinds import ModuleLike
from ..optional import torch
from ..runtime import signature, tensorrt
from ..runtime.engine import Engine
from ..runtime.signature import Signature
from .compiled.binding import Interface
from .compiled.dispatch import Dispatcher
from .compiled.no_fallback import DroppedWeight, EnginesOnly
from .compiled.signatures import CallSignature, Status
from .reasons import Fallback, Reason
from .state.objects import submodule, wrapper_of, wrappers

_MOST_NAMES = 4  # that the printed form lists for one reason


@dataclass(frozen=True, repr=False)
class Report:
    """The calls of a compiled module so far. Print it to see what runs where, or take `as_dict()`.

    Attributes:
        engine_calls: The calls that ran on engines, wholly or in parts.
        torch_calls: The calls that ran eagerly, without any engine.
        share_on_engines: The share of the model's weights that lies in modules with an engine, from 0 to 1.
        signatures: Each call signature of the present weights: its module, its text, its state and its reason's code.
        engines: A sentence for each engine, by its module's name. The whole model's name is "".
        fallbacks: Each reason for a fallback to PyTorch, with its count of calls by module.
    """

    engine_calls: int
    torch_calls: int
    share_on_engines: float
    signatures: Sequence[Mapping[str, str | None]]
    engines: Mapping[str, Sequence[str]]
    fallbacks: Mapping[Fallback, Mapping[str, int]]

    def as_dict(self) -> dict[str, Any]:
        """Returns the report as plain values that JSON can hold, as for a health check."""
        return {
            "engine_calls": self.engine_calls,
            "torch_calls": self.torch_calls,
            "share_on_engines": self.share_on_engines,
            "signatures": list(map(dict, self.signatures)),
            "fallbacks": [
                {"reason": fallback.reason.code, "text": str(fallback), "calls": dict(counts)}
                for fallback, counts in self.fallbacks.items()
            ],
        }

    def __repr__(self) -> str:
        lines = [
            f"{self.engine_calls} calls ran on engines, and {self.torch_calls} eagerly. "
            f"The engines hold {100 * self.share_on_engines:.3g}% of the model's weights."
        ]
        lines += [f"{name or 'The model'}: {text}" for name, texts in self.engines.items() for text in texts]
        for fallback, counts in self.fallbacks.items():
            names = [name or "the model" for name in counts]
            more = f" and {len(names) - _MOST_NAMES} more" if names[_MOST_NAMES:] else ""
            lines.append(
                f"{sum(counts.values())} calls of {', '.join(names[:_MOST_NAMES])}{more} ran eagerly. {fallback}"
            )
        return "\n".join(line.replace("\n", "\n    ") for line in lines)


def report(module: ModuleLike) -> Report:
    """Reports how many calls have run on engines and how many eagerly, and why.

    Args:
        module: What `compile` returned, a `TRTModule`, or any module that contains one.
    """
    dispatchers, fixed = wrappers(module, Dispatcher), wrappers(module, EnginesOnly)
    converted = {name: part for name, part in module.named_modules() if is_trt_module(part)}
    described = {
        name: [f"An engine in {_takes(each.inputs.signature)} served {each.calls} calls." for each in compiled]
        for name, dispatcher in dispatchers.items()
        if (compiled := dispatcher.controller.states.engines())
    }
    for name, wrapper in fixed.items():
        takes = " or ".join(_takes(bound.engine.signature) for bound in wrapper.bound_engines)
        described[name] = [f"An engine in {takes} served {wrapper.engine_calls} calls, without a fallback."]
    described.update({name: [_describe_converted(part)] for name, part in converted.items()})
    counts = [wrapper.engine_calls for wrapper in fixed.values()]
    counts += [part.served.calls for part in converted.values() if "served" in vars(part)]
    serving = [name for name, dispatcher in dispatchers.items() if _has_an_engine_now(dispatcher)]
    return Report(
        sum(dispatcher.engine_calls for dispatcher in dispatchers.values()) + max(counts, default=0),
        sum(dispatcher.torch_calls for dispatcher in dispatchers.values()),
        _share(module, [*serving, *fixed, *converted]),
        [*_signatures(dispatchers), *(_row(name, None, Status.READY, None) for name in fixed)],
        described,
        _fallbacks(dispatchers),
    )


def _has_an_engine_now(dispatcher: Dispatcher) -> bool:
    latest = dispatcher.controller.states.latest
    return bool(latest and latest.group.engines)


def _share(module: Module, names: Sequence[str]) -> float:
    """Returns the share of the weights that the named submodules hold. Without any weights, it is all or nothing."""

    def sizes(part: Module) -> dict[int, int]:
        tables = (table for inner in part.modules() for table in (inner._parameters, vars(inner)))
        weights = (
            each for table in tables for each in table.values() if isinstance(each, (torch.nn.Parameter, DroppedWeight))
        )
        return {id(each): each.shape.numel() for each in weights if not torch.nn.parameter.is_lazy(each)}

    total = sum(sizes(module).values())
    held = {key: size for name in names for key, size in sizes(submodule(module, name)).items()}
    return sum(held.values()) / total if total else float(bool(names))


def _signatures(dispatchers: Mapping[str, Dispatcher]) -> Iterator[dict[str, str | None]]:
    for name, dispatcher in dispatchers.items():
        latest = dispatcher.controller.states.latest
        found: list[CallSignature] = list(latest.group.signatures.copy().values()) if latest else []
        yield from (_row(name, each.text, each.status, each.fallback) for each in found)


def _row(module: str, text: str | None, status: Status, fallback: Fallback | None) -> dict[str, str | None]:
    return {"module": module, "signature": text, "state": status.value, "reason": fallback and fallback.reason.code}


def _fallbacks(dispatchers: Mapping[str, Dispatcher]) -> dict[Fallback, dict[str, int]]:
    """Lists each reason once, with the details from the outermost module that had it."""
    first: dict[Reason, Fallback] = {}
    found: dict[Fallback, dict[str, int]] = {}
    for name, dispatcher in dispatchers.items():
        for reason, (detail, count) in dispatcher.fallbacks.copy().items():
            found.setdefault(first.setdefault(reason, Fallback(reason, detail)), {})[name] = count
    return found


def is_trt_module(value: object) -> bool:
    """Whether it is a `TRTModule`, torch2trt's own or ours."""
    attributes = getattr(value, "__dict__", {}).keys()
    return attributes >= {"_modules", "input_names", "output_names"} and not attributes.isdisjoint(("engine", "runner"))


def _describe_converted(module: Any) -> str:
    if vars(module).get("runner"):
        return f"An engine in {_takes(module.runner.signature)} served {module.served.calls} calls."
    if vars(module).get("engine") is None:
        return "This TRTModule has no engine yet."
    takes = _takes(signature.of_engine(module.engine, tensorrt.is_before(10)))
    return f"An engine in {takes} runs under torch2trt, which counts no calls. After trtsafe.wrap(), they are counted."


def _takes(signature: Signature) -> str:
    """Describes an engine's precision and inputs."""

    def shapes(name: str, fixed: object) -> str:
        ranges = [f"{profile[name][0]} to {profile[name][2]}" for profile in signature.profiles if name in profile]
        return " or ".join(ranges) or str(fixed)

    return f"{signature.precision or 'its own types'} for " + ", ".join(
        f"{spec.name} {spec.dtype} {shapes(spec.name, spec.shape)}" for spec in signature.inputs
    )


def engines(module: ModuleLike) -> dict[str, Engine]:
    """Returns the engines within a module, by the name of the submodule that each replaces, or "" for the model.

    Where a submodule has several, this is the first for the weights that it was last called with, and the others have
    names such as "#2" and "decoder#2".

    Args:
        module: What `compile` returned, or any module that contains one or a `TRTModule`.
    """
    dispatchers, fixed, found = wrappers(module, Dispatcher), wrappers(module, EnginesOnly), {}
    for name, part in module.named_modules():
        own = [bound.engine for bound in fixed[name].bound_engines] if name in fixed else [vars(part).get("runner")]
        if name in dispatchers:
            own = [compiled.engine for compiled in dispatchers[name].controller.states.engines()]
        for number, engine in enumerate((candidate for candidate in own if isinstance(candidate, Engine)), 1):
            found[f"{name}#{number}" if number > 1 else name] = engine
    return found


def whole_engine(module: ModuleLike) -> tuple[Engine, Interface] | None:
    """Returns the first engine that replaces a compiled module's entire `forward`, with its interface."""
    wrapper = wrapper_of(module)
    if not isinstance(wrapper, Dispatcher):
        return wrapper.bound_engines[0][:2] if wrapper else None
    return next(((each.engine, each.inputs.interface) for each in wrapper.controller.states.engines()), None)
