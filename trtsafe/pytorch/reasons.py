"""Why a call of a compiled module falls back to PyTorch."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple


class Reason(Enum):
    """Each has a sentence for people. In lower case, its name is its code in `report().as_dict()`."""

    # These pass by themselves.
    WARMING_UP = "It is warming up."
    BUILDING = "Its engine is being built."
    COMPARING = "It is compared with its engine, as at the first call with a shape that its guards cannot vouch for."
    CHECKING_PARTS = "Its result is checked, as after each new engine."
    CONSTANT_INPUTS = "Its inputs are constant, so agreeing on them would not show that the engine is right."
    AUDIT = "It is compared with its engine, as one call is now and then."
    NEW_VALUES = "Its inputs hold NaN, or values far beyond those on which its engine has agreed."
    CHANGED = "It has changed during the call."
    # How it is called.
    CAPTURING = "It is captured in a CUDA graph, whose replays could not notice a change."
    GLOBAL_HOOK = "A hook is registered for all modules."
    ON_CPU = "It runs on the CPU."
    OVERFLOW = "Its fp16 engine has given NaN or infinity for a call."
    RECORDED = "The model around it collects its inner results, as for output_hidden_states."
    REQUIRES_GRAD = "An input or a weight requires grad."
    TORCH_MODE = "It runs under a TorchDispatchMode or a TorchFunctionMode."
    TRACING = "It is being traced or transformed."
    UNLIKE_EXAMPLES = "No engine takes the call, as it is unlike the examples."
    UNSUPPORTED_ARGUMENT = "An engine cannot take its arguments."
    # What the module is.
    ALWAYS_CHANGING = "It changes at every call."
    HOLDS_ENGINE = "It holds an engine already."
    HOOK = "A submodule has a hook, which has to run at every call:"
    SPLIT = "parts= names its parts."
    UNREADABLE_STATE = "Its state cannot be read."
    # What its `forward` does.
    DATA_DEPENDENT_SHAPES = "Its inputs are picked by value, so other data may give them other shapes."
    KEEPS_STATE = "It keeps state in"
    MUTATES_ARGUMENT = "It changes an argument in place."
    NESTED_TENSORS = (
        "Its TransformerEncoder zeroes the padding, which it does not do in a trace. "
        "Make it with enable_nested_tensor=False."
    )
    RANDOM = "It draws random numbers."
    SHARED_MEMORY = "Its result is a view that cannot be made again, as of one of several arguments in one storage."
    STATEFUL_ARGUMENT = "It keeps state in an argument, as a model that generates does."
    UNSUPPORTED_RESULT = "An engine cannot give its result."
    # What came of its build.
    BUILD_FAILED = "Its build has failed."
    BUILD_INTERRUPTED = "Its build was interrupted, and will be tried again."
    ENGINE_FAILED = "Its engine has failed on some calls."
    IMPRECISE = "Its engine would be too far off."
    NO_FASTER = "Its engine was no faster than torch."
    OPTION_NOT_SAVED = "No engine takes the call, and a build needs an option that was not saved with the module:"
    PARTS_IMPRECISE = "With its parts' engines, it would be too far off."
    UNKNOWN_LAYER = "keep_fp32= names a layer that it lacks."
    WITHDRAWN = "An audit has found its engine wrong, so the engine is withdrawn. Earlier results may have been wrong."
    WITHDRAWN_AGAIN = "Its build has given an engine that an audit withdrew before."

    @property
    def code(self) -> str:
        return self.name.lower()


PASSING = frozenset(
    (
        *(Reason.WARMING_UP, Reason.BUILDING, Reason.COMPARING, Reason.CHECKING_PARTS),
        *(Reason.CONSTANT_INPUTS, Reason.AUDIT, Reason.NEW_VALUES, Reason.CHANGED),
    )
)
# Engines for the submodules would not help with these, or would hide the fault.
RULE_OUT_PARTS = frozenset((Reason.IMPRECISE, Reason.NO_FASTER, Reason.STATEFUL_ARGUMENT, Reason.UNKNOWN_LAYER))


class Fallback(NamedTuple):
    """A reason, with its particulars."""

    reason: Reason
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.reason.value} {self.detail}".rstrip()
