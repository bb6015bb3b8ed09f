"""Why a call of a compiled module falls back to PyTorch."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple


class Reason(Enum):
    """A reason for a fallback. Its value is a sentence, and its name in lower case is its code in `as_dict()`."""

    # These are temporary.
    WARMING_UP = "Warming up:"
    BUILDING = "Its engine is being built."
    COMPARING = "The call is compared with the engine, which has no cache entry for it yet."
    CHECKING_PARTS = "The model's result is checked, because a submodule has a new engine."
    CONSTANT_INPUTS = "The inputs are constant, so a comparison on them cannot show that the engine is right."
    AUDIT = "The call is an audit, which compares the engine with PyTorch."
    NEW_VALUES = "The inputs have NaN, or much larger values than the engine was compared on."
    CHANGED = "The module has changed during the call."
    # How it is called.
    CAPTURING = "The call is being captured in a CUDA graph, whose replays would skip the guards."
    GLOBAL_HOOK = "A global forward hook is registered."
    ON_CPU = "It runs on the CPU."
    OVERFLOW = "Its fp16 engine has given NaN or infinity for a call."
    RECORDED = "The parent model collects its intermediate results, as for output_hidden_states."
    REQUIRES_GRAD = "An input or a weight requires grad."
    TORCH_MODE = "It runs under a TorchDispatchMode or a TorchFunctionMode."
    TRACING = "It is being traced or transformed."
    UNLIKE_EXAMPLES = "The call does not match the examples or their shape ranges."
    UNSUPPORTED_ARGUMENT = "An engine cannot take its arguments."
    # What the module is.
    ALWAYS_CHANGING = "The module's state changes at every call."
    HOLDS_ENGINE = "It holds an engine already."
    HOOK = "A submodule has a hook, which has to run at every call:"
    SPLIT = "parts= names its parts."
    UNREADABLE_STATE = "Its state cannot be read."
    # What its `forward` does.
    DATA_DEPENDENT_SHAPES = "Its inputs have data-dependent shapes."
    KEEPS_STATE = "It keeps state in"
    MUTATES_ARGUMENT = "It changes an argument in place."
    NESTED_TENSORS = (
        "Its TransformerEncoder zeroes the padding, which it does not do in a trace. "
        "Make it with enable_nested_tensor=False."
    )
    RANDOM = "It draws random numbers."
    SHARED_MEMORY = "Its result aliases memory in a way that cannot be reproduced."
    STATEFUL_ARGUMENT = "It keeps state in an argument, such as a KV cache."
    UNSUPPORTED_RESULT = "An engine cannot give its result."
    # The outcome of its build.
    BUILD_FAILED = "Its build has failed."
    BUILD_INTERRUPTED = "Its build was interrupted, and will be tried again."
    ENGINE_FAILED = "Its engine has failed on some calls."
    IMPRECISE = "Its engine has failed the accuracy check."
    NO_FASTER = "Its engine was no faster than eager PyTorch."
    OPTION_NOT_SAVED = "No engine takes the call, and a build needs an option that was not saved with the module:"
    PARTS_IMPRECISE = "With engines for its submodules, its result fails the accuracy check."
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
    """A reason, with its details."""

    reason: Reason
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.reason.value} {self.detail}".rstrip()
