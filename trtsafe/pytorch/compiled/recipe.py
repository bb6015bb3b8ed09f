"""Turns `compile`'s options, which describe the whole model, into those of each build."""

from __future__ import annotations

from typing import Any, Iterator, Mapping, Sequence

from ...builder.ranges import NamedShapes, spanned_by, with_fixed
from ...builder.settings import patterns
from ...foreign import Module
from ...runtime.signature import Profile
from .calls import Call
from .demand import Demand
from .routes import Substitute
from .substitutes import patterns_within

_FOR_THE_WHOLE = ("shapes", "samples", "calibration", "input_names", "output_names")


class Recipe:
    """How to build for one module, which is the whole model if `name` is empty.

    Attributes:
        is_rehearsing: Whether `compile` is running the examples now.
        templates: The engines that were built from examples, which later builds follow. None if there were no examples.
        is_split: Whether `parts=` has ruled out an engine for this module.
        takes_cpu_calls: Whether the examples were on the CPU, so that engines are wanted for such calls too.
        follows_a_selection: Whether the examples showed that the shapes which a part gets depend on values.
        further_shapes: What a part gets at the corners of the whole model's ranges.
    """

    def __init__(
        self, name: str, options: Mapping[str, Any], has_examples: bool, fallback: bool, is_split: bool
    ) -> None:
        self.name, self.fallback, self.is_split = name, fallback, is_split
        self.options = {key: value for key, value in options.items() if not (name and key in _FOR_THE_WHOLE)}
        self.is_rehearsing = has_examples
        self.templates: list[Substitute] | None = [] if has_examples else None
        self.further_shapes: list[NamedShapes] = []
        self.takes_cpu_calls = self.follows_a_selection = False
        self.lost_option: str | None = None

    def obstacle(self, call: Call, present: Sequence[Substitute]) -> str | None:
        """Tells why no engine will be built for such a call beside the `present` ones, if there is a reason."""
        if self.lost_option:
            return f"No engine takes the call, and {self.lost_option}= was not saved with the module."
        if self.follows_a_selection:
            return "Its inputs are picked by value, so other data may give them other shapes."
        if self.templates is None:
            return None
        is_wanted = self.is_rehearsing or self._template_for(call)
        if not is_wanted or any(substitute.takes(call, in_any_type=not self.is_rehearsing) for substitute in present):
            return "No engine takes the call, as it is unlike the examples."
        return None

    @property
    def chooses_shapes(self) -> bool:
        """Whether they are learnt from the calls, as neither examples nor `shapes=` have named them."""
        return self.templates is None and self.options.get("shapes") is None

    def _template_for(self, call: Call) -> Substitute | None:
        return next((template for template in self.templates or () if template.takes(call, in_any_type=True)), None)

    def attempts(
        self, module: Module, call: Call, demand: Demand, shapes: NamedShapes, serving: Substitute | None
    ) -> Iterator[dict[str, Any]]:
        """Yields the options of each build to try for a call, until one succeeds.

        `serving` takes it with a range already.
        """
        wanted = patterns(self.options.get("keep_fp32", ()))
        options = {**self.options, "keep_fp32": list(patterns_within(module, self.name, wanted)), "part": self.name}
        if not self.is_rehearsing:  # the user is waiting for a call, not a build
            options.update(is_within_a_call=True, progress=options.get("progress") in (None, True))
        template = None if self.is_rehearsing else self._template_for(call)
        profiles: list[Any]
        if serving:
            profiles = [with_fixed(serving.signature.profiles, shapes)]
        elif template:
            profiles = [list(template.signature.profiles)]
        elif not self.name and (self.is_rehearsing or options.get("shapes") is not None):
            profiles = [options.get("shapes")]
        elif self.is_rehearsing:
            profiles = [self._range_for(demand, shapes)]
        else:
            profiles = demand.profiles(shapes)
        return ({**options, "shapes": profile} for profile in profiles)

    def _range_for(self, demand: Demand, shapes: NamedShapes) -> Profile:
        def ranks(named: NamedShapes) -> dict[str, int]:
            return {name: len(shape) for name, shape in named.items()}

        further = [named for named in self.further_shapes if ranks(named) == ranks(shapes)]
        return spanned_by([shapes, *demand.shapes.values(), *further])

    def end_rehearsal(self) -> None:
        self.is_rehearsing = False
        self.options.pop("samples", None)

    def __getstate__(self) -> dict[str, object]:
        """Leaves out the user's data, and a function that may not pickle."""
        lost = [name for name in ("calibration", "hook") if self.options.get(name) is not None]
        options = {key: value for key, value in self.options.items() if key not in lost}
        return {**vars(self), "options": options, "lost_option": next(iter(lost), self.lost_option)}
