"""The arguments of `compile`, as they apply to one module: the whole model, or a submodule."""

from __future__ import annotations

from typing import Any, Mapping, NamedTuple, Sequence

from ..reasons import Fallback, Reason
from .calls import Call
from .entries import CompiledEngine, Inputs

FOR_THE_WHOLE = ("shapes", "samples", "calibration", "input_names", "output_names")


class Config(NamedTuple):
    """One module's immutable config.

    Attributes:
        name: The submodule's name, which is empty for the whole model.
        options: The options of `build`.
        examples: The inputs of the engines built from examples, which later builds follow. None without examples.
        refusal: Why the build for the examples has given no engine.
        is_split: Whether `parts=` has ruled out an engine for this module.
        takes_cpu_calls: Whether the examples were on the CPU, so that engines are wanted for such calls too.
        lost_option: An option that builds need, and that was not saved with the module.
    """

    name: str
    options: Mapping[str, Any]
    fallback: bool = True
    background: bool = True
    examples: Sequence[Inputs] | None = None
    refusal: Fallback | None = None
    is_split: bool = False
    takes_cpu_calls: bool = False
    lost_option: str | None = None

    def obstacle(self, call: Call, present: Sequence[CompiledEngine]) -> Fallback | None:
        """Returns why no engine will be built for such a call besides the `present` ones, if there is a reason."""
        if self.lost_option:
            return Fallback(Reason.OPTION_NOT_SAVED, f"{self.lost_option}=.")
        if self.examples is None:
            return None
        alike = (compiled.inputs for compiled in present if compiled.inputs.autocast == call.autocast)
        if not self.example_for(call) or any(inputs.fit(call, in_any_type=True) for inputs in alike):
            return Fallback(Reason.UNLIKE_EXAMPLES)
        return None

    @property
    def chooses_shapes(self) -> bool:
        """Whether the ranges come from the calls, because neither examples nor `shapes=` were given."""
        return self.examples is None and self.options.get("shapes") is None

    def example_for(self, call: Call) -> Inputs | None:
        return next((inputs for inputs in self.examples or () if inputs.fit(call, in_any_type=True)), None)
