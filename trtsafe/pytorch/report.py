"""`report` and `engines`: what runs where in a compiled module, and why."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple

from ..kinds import ModuleLike
from ..runtime import signature, tensorrt
from ..runtime.engine import Engine
from ..runtime.signature import Signature
from .compiled.dispatcher import Dispatcher
from .compiled.interface import Interface
from .compiled.sealed import Sealed
from .state.objects import wrapper_of, wrappers


class Report(NamedTuple):
    """The calls of a compiled module so far. Print it to see what runs where.

    Attributes:
        engine_calls: The calls that engines served, wholly or in parts.
        torch_calls: Those that torch served alone.
        lines: For the whole, whose name is "", and for each part: its engines, and each reason why torch ran.
    """

    engine_calls: int
    torch_calls: int
    lines: Mapping[str, list[str]]

    def __repr__(self) -> str:
        text = [f"Engines served {self.engine_calls} calls, and torch {self.torch_calls}."]
        for name, lines in self.lines.items():
            text += [f"{name or 'The whole'}:", *("  " + line.replace("\n", "\n    ") for line in lines)]
        return "\n".join(text)


def report(module: ModuleLike) -> Report:
    """Tells how many calls engines and torch have served, what runs where, and why.

    Args:
        module: What `compile` returned, a `TRTModule`, or any module that holds such.
    """
    dispatchers, sealed = wrappers(module, Dispatcher), wrappers(module, Sealed)
    lines: dict[str, list[str]] = {}
    for name, dispatcher in dispatchers.items():
        substitutes = [
            substitute for family in dispatcher.learner.history.families() for substitute in family.substitutes
        ]
        lines[name] = [
            f"An engine in {_takes(substitute.signature)} served {substitute.calls} calls."
            for substitute in substitutes
        ]
        for reason, (detail, count) in list(dispatcher.reasons.items()):
            lines[name].append(f"torch ran {count} calls: {reason} {detail}".rstrip())
    for name, wrapper in sealed.items():
        takes = " or ".join(_takes(engine.signature) for engine, _ in wrapper.forms)
        lines[name] = [f"An engine in {takes} served {wrapper.engine_calls} calls, without a fallback."]
    converted = {name: part for name, part in module.named_modules() if is_trt_module(part)}
    lines.update({name: [_describe_converted(part)] for name, part in converted.items()})
    counts = [part.served.calls for part in converted.values() if "served" in vars(part)]
    return Report(
        sum(dispatcher.engine_calls for dispatcher in dispatchers.values())
        + max((*(wrapper.engine_calls for wrapper in sealed.values()), *counts), default=0),
        sum(dispatcher.torch_calls for dispatcher in dispatchers.values()),
        {name: texts for name, texts in lines.items() if texts},
    )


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
    """Returns the engines within a module, by the name of the submodule that each stands for. The whole's is "".

    Where a submodule has several, this is the first for the weights that it was last called with, and the others have
    names such as "#2" and "decoder#2".

    Args:
        module: What `compile` returned, or any module that holds such or a `TRTModule`.
    """
    dispatchers, sealed, found = wrappers(module, Dispatcher), wrappers(module, Sealed), {}
    for name, part in module.named_modules():
        own = [engine for engine, _ in sealed[name].forms] if name in sealed else [vars(part).get("runner")]
        if name in dispatchers:
            families = reversed(dispatchers[name].learner.history.families())
            own = [substitute.engine for family in families for substitute in family.substitutes]
        for number, engine in enumerate((candidate for candidate in own if isinstance(candidate, Engine)), 1):
            found[f"{name}#{number}" if number > 1 else name] = engine
    return found


def whole_engine(module: ModuleLike) -> tuple[Engine, Interface] | None:
    """Returns the first engine that stands for a compiled module's whole `forward`, with how it is called."""
    wrapper = wrapper_of(module)
    if not isinstance(wrapper, Dispatcher):
        return wrapper.forms[0] if wrapper else None
    families = reversed(wrapper.learner.history.families())
    return next(((each.engine, each.interface) for family in families for each in family.substitutes), None)
